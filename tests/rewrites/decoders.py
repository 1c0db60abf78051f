"""Small decoders that need no torch."""

from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.names import find_decoder
from emulator.models.decoders.spec import Implementation, Split
from emulator.trace.repeats import unrolled

_SHAPE = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "ffn": 176, "vocab": 320}
LLAMA = find_decoder("llama", _SHAPE)
MIXTURE = find_decoder("llama", _SHAPE | {"experts": 4})
UNSPLIT = Split()


def small(decoder=LLAMA, split=UNSPLIT, part=None, **implementation):
    return unrolled(decoder_trace(decoder, Implementation(length=192, **implementation), split, part))
