"""A decoder's trace, for one rank of one pipeline stage, without torch."""

from __future__ import annotations

from functools import lru_cache
from typing import cast

from emulator.common.errors import InputError
from emulator.models.decoders.layers.loss import returns_logits
from emulator.models.decoders.model import write_stage
from emulator.models.decoders.rank import Rank
from emulator.models.decoders.spec import Decoder, Implementation, Part, Runs, Split
from emulator.models.decoders.splits import check_split
from emulator.trace.schema import Loop, Precision, Trace

__all__ = ["check_split", "decoder_trace"]
_UNSPLIT = Split()


def decoder_trace(
    decoder: Decoder, implementation: Implementation, split: Split = _UNSPLIT, part: Part | None = None
) -> Trace:
    """One sample's step, with one block of each kind; of the whole model if there is no `part`.

    Equal arguments give the same object.

    A stage without the embedding has one input, the activation that it receives, and computes its gradient. One
    without the head has one output, from whose gradient its backward starts. The head's weight is the last
    parameter, unless the embedding that it is tied to is on the same stage.
    """
    part = part or Part(decoder.layers)
    if not (0 if part.embedding or part.head else 1) <= part.layers <= decoder.layers - part.first:
        raise InputError(f"a stage cannot hold {part.layers} of {decoder.layers} layers. Use fewer stages.")
    return _trace(
        decoder, implementation, split, decoder.runs(part.first, part.layers), part.embedding, part.head
    )


@lru_cache(maxsize=256)
def _trace(
    decoder: Decoder, implementation: Implementation, split: Split, runs: Runs, embedding: bool, head: bool
) -> Trace:
    check_split(decoder, implementation.length, split)
    if split.context > 1 and implementation.attention == "unfused":
        raise InputError("context parallelism needs fused attention. Set attention to flash, or cp to 1.")
    rank = Rank(decoder, implementation, split)
    write_stage(rank, runs, embedding, head)
    return rank.graph.trace(
        name=decoder.name,
        family="transformer",
        batch=1,
        input=f"seq:{implementation.length}",
        precision=cast(Precision, implementation.dtype),
        loop=Loop(loss_in_model=True) if head and not returns_logits(rank) else Loop(),
        warnings=(*decoder.warnings, *rank.notes, *_warnings(rank)),
    )


def _warnings(rank: Rank) -> tuple[str, ...]:
    d, tensor, length = rank.decoder, rank.split.tensor, rank.implementation.length
    notes = []
    if 0 < d.positions < length:
        notes.append(
            f"{d.name} has {d.positions:,} learned positions. Its table is taken to grow to {length:,}."
        )
    if tensor > d.kv_heads:
        notes.append(
            f"With {d.kv_heads} key and value heads on {tensor} tensor ranks, each rank is taken to hold a copy of "
            "one. Keeping the copies equal is not counted, and not every framework can do it."
        )
    if tensor > 1 and rank.code.hub_code and (rank.name("qkv") or d.experts):
        notes.append(
            f"The tensor plan of transformers does not divide all of {d.name}'s layers, but they are taken to be "
            "divided like Llama's."
        )
    return tuple(notes)
