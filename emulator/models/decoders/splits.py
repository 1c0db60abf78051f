"""Which splits of a decoder can exist."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from emulator.common.errors import InputError
from emulator.models.decoders.spec import Decoder, Split

MAX_LENGTH = 2**24
MAX_CONTEXT = 128


def check_split(decoder: Decoder, length: int, split: Split) -> None:
    """Refuses a split that cannot exist, naming the nearest degree that can."""
    d, layers = decoder, [layer for block in decoder.blocks for layer in block]
    if not 1 <= length <= MAX_LENGTH:
        raise InputError(f"the sequence length must be from 1 to {MAX_LENGTH:,} tokens, not {length:,}.")

    def context_fault(degree: int) -> str | None:
        if degree > MAX_CONTEXT:
            return f"the limit is {MAX_CONTEXT}"
        if degree > 1 and any(layer.recurrent for layer in layers):
            return f"dividing the sequence is not modelled for {d.name}'s recurrent layers"
        if degree > 1 and length % (2 * degree):
            return f"each rank takes two equal slices of the sequence, and {length:,} tokens do not make {2 * degree}"
        return None

    def expert_fault(degree: int) -> str | None:
        if degree > 1 and not d.experts:
            return f"{d.name} has no experts"
        return f"it does not divide the {d.experts} experts" if d.experts % degree else None

    def expert_tensor_fault(degree: int) -> str | None:
        return f"it does not divide an expert's width of {d.ffn:,}" if d.ffn % degree else None

    def tensor_fault(degree: int) -> str | None:
        if d.heads % degree:
            return f"it does not divide the {d.heads} heads"
        if d.kv_heads % degree and degree % d.kv_heads:
            return f"the {d.kv_heads} key and value heads cannot be shared out equally"
        for fault in filter(None, (layer.fault(d, replace(split, tensor=degree)) for layer in layers)):
            return fault
        if split.sequence_parallel and (tokens := length // split.context) % degree:
            return f"with sequence parallelism it must divide a rank's {tokens:,} tokens"
        return None

    _check_degree("cp", split.context, MAX_CONTEXT, context_fault)
    _check_degree("ep", split.expert, max(d.experts, 1), expert_fault)
    _check_degree("etp", split.expert_tensor, d.ffn, expert_tensor_fault)
    _check_degree("tp", split.tensor, d.heads, tensor_fault)
    if split.tensor > 1 and split.tensor_overlap and not split.sequence_parallel:
        raise InputError(
            "tp_overlap hides the collectives of sequence parallelism. Set sequence_parallel too."
        )
    if not split.imbalance >= 1:
        raise InputError(
            f"the fullest expert rank holds at least the mean, so {split.imbalance} must be 1 or more."
        )


def _check_degree(field: str, degree: int, most: int, fault: Callable[[int], str | None]) -> None:
    if cause := fault(degree) if degree >= 1 else "a degree is at least 1":
        nearest = min(
            (count for count in range(1, most + 1) if not fault(count)), key=lambda each: abs(each - degree)
        )
        raise InputError(
            f"{field}={degree} cannot exist: {cause}. The nearest that can is {field}={nearest}."
        )
