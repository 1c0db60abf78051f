"""Small decoders that need no torch."""

from emulator.models.decoders.names import find_decoder
from emulator.models.decoders.spec import Implementation
from emulator.parallel.split import Split
from tests.decoders.small import listed_trace

_SHAPE = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "ffn": 176, "vocab": 320}
LLAMA = find_decoder("llama", _SHAPE)
MIXTURE = find_decoder("llama", _SHAPE | {"experts": 4})
UNSPLIT = Split()


def small(decoder=LLAMA, split=UNSPLIT, part=None, **implementation):
    return listed_trace(decoder, Implementation(length=192, **implementation), split, part)
