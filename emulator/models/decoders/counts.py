"""A decoder's parameters and FLOPs, counted in the trace of the whole model as transformers and peft build it."""

from __future__ import annotations

from functools import lru_cache

from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.spec import Decoder, Implementation
from emulator.transforms.recipe import Recipe, prepared

_SHORT = Implementation(length=1)
"""No table of positions has to grow for it."""


@lru_cache(maxsize=256)
def parameters(decoder: Decoder) -> int:
    return decoder_trace(decoder, _SHORT).parameter_count


@lru_cache(maxsize=64)
def adapter_parameters(decoder: Decoder, rank: int, targets: tuple[str, ...]) -> int:
    trace = decoder_trace(decoder, _SHORT)
    tuned = prepared(trace, Recipe(tuning="lora", lora_rank=rank, lora_targets=targets))
    return tuned.parameter_count - trace.parameter_count


@lru_cache(maxsize=64)
def model_flops_per_token(decoder: Decoder, length: int, frozen: bool, document: int = 0) -> float:
    """What MFU counts: no recomputation, no experts but the chosen, and only the scores that a mask leaves."""
    trace = decoder_trace(decoder, Implementation(length=length, document=document, framework="torchtitan"))
    passes = {"matmul": 2 if frozen else 3, "attention": 3}
    forward = (primitive for primitive in trace.primitives if primitive.phase == "forward")
    return sum(passes.get(one.kind, 0) * one.flops * trace.copies_of(one.layer) for one in forward) / length
