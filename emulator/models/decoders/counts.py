"""A decoder's parameters and FLOPs, counted in the whole model as transformers and peft build it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from emulator.graph.autograd import Value
from emulator.models.decoders.model import write_model
from emulator.models.decoders.spec import Decoder, Implementation
from emulator.models.decoders.writer import Writer
from emulator.trace.schema import Trace

_SHORT = Implementation(length=1, kernels="fused")
"""No table of positions has to grow for it, and it has the fewest operators."""


class _Counter(Writer):
    """Runs the layers for the parameters that they register, and writes no operators."""

    def run(self, *_: Any, **__: Any) -> None:
        pass

    def _append(self, *_: Any, **__: Any) -> None:
        pass

    def record(self, inputs: Any, outputs: Any, *_: Any, **__: Any) -> Value:
        first: Value = outputs[0]
        return first


@lru_cache(maxsize=256)
def parameters(decoder: Decoder) -> int:
    write_model(counter := _Counter(decoder, _SHORT))
    return counter.parameter_count


@lru_cache(maxsize=64)
def adapter_parameters(decoder: Decoder, rank: int, targets: tuple[str, ...]) -> int:
    from emulator.transforms.recipe import Recipe, tuned  # which loads numpy, and a list of models needs none

    trace = _trace(decoder, _SHORT, backward=True)
    adapted = tuned(trace, Recipe(tuning="lora", lora_rank=rank, lora_targets=targets))
    return adapted.parameter_count - trace.parameter_count


@lru_cache(maxsize=64)
def model_flops_per_token(decoder: Decoder, length: int, frozen: bool, document: int = 0) -> float:
    """What MFU counts: no recomputation, no experts but the chosen, and only the scores that a mask leaves."""
    implementation = Implementation(length=length, document=document, framework="torchtitan", kernels="fused")
    trace = _trace(decoder, implementation, backward=False)
    passes = {"matmul": 2 if frozen else 3, "attention": 3}
    rows = (row for row in trace.primitives if row.flops)
    return sum(passes[row.kind] * row.flops * trace.copies_of(row.layer) for row in rows) / length


def _trace(decoder: Decoder, implementation: Implementation, backward: bool) -> Trace:
    loss = write_model(g := Writer(decoder, implementation))
    if backward:
        g.backward(loss)
    return g.trace(name=decoder.name, family="transformer", batch=1)
