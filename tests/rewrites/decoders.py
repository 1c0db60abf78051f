"""Small decoders that need no torch."""

from dataclasses import replace

from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.spec import Decoder, Implementation, Split

LLAMA = Decoder(
    name="small",
    block="llama",
    layers=2,
    hidden=64,
    heads=4,
    kv_heads=2,
    head_dim=16,
    ffn=176,
    vocab=320,
    tied=False,
)
MIXTURE = replace(LLAMA, experts=4, top_k=2)
UNSPLIT = Split()


def small(decoder=LLAMA, split=UNSPLIT, part=None, **implementation):
    return decoder_trace(decoder, Implementation(length=192, **implementation), split, part)
