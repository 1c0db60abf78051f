"""A decoder's trace without torch, and the plan by which tensor parallelism divides it."""

from __future__ import annotations

from functools import lru_cache
from typing import cast

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.frameworks import framework_of
from emulator.models.decoders.layers.experts import Mixture
from emulator.models.decoders.layers.loss import returns_logits
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.model import write_model
from emulator.models.decoders.spec import Decoder, Implementation
from emulator.models.decoders.writer import Writer
from emulator.parallel.plan import SplitPlan, Style
from emulator.parallel.split import Split, check_degree
from emulator.trace.schema import Loop, Precision, Trace

MAX_LENGTH = 2**24
_PARTS: dict[Style, str] = {
    "column": "q k v qkv q_proj q_b_proj kv_b_proj gate up gate_up expert_gate expert_up expert_gate_up "
    "in_proj in_proj_qkvz in_proj_ba in_proj_qkv in_proj_z in_proj_b in_proj_a",
    "row": "o o_proj out_proj down expert_down",
    "vocabulary": "embed head",
    "heads": "sinks dt_bias A_log D conv1d conv_bias group_norm",
}
"""Every tensor rank holds the whole of any other part, such as a router or the first projections of a latent."""
_STYLES = {part: style for style, parts in _PARTS.items() for part in parts.split()}


def decoder_trace(decoder: Decoder, implementation: Implementation) -> Trace:
    """One sample's step, with one block of each kind. Equal arguments give the same object."""
    return _written(decoder, implementation)[0]


@lru_cache(maxsize=256)
def _written(decoder: Decoder, implementation: Implementation) -> tuple[Trace, SplitPlan]:
    _check_length(length := implementation.length)
    g = Writer(decoder, implementation)
    g.backward(write_model(g))
    grown = f"{decoder.name} has {decoder.positions:,} learned positions. Its table is taken to grow to {length:,}."
    trace = g.trace(
        name=decoder.name,
        family="transformer",
        batch=1,
        input=f"seq:{length}",
        precision=cast(Precision, implementation.dtype),
        loop=Loop() if returns_logits(g) else Loop(loss_in_model=True),
        warnings=(*decoder.warnings, *g.notes, *[grown] * (0 < decoder.positions < length)),
    )
    return trace, SplitPlan({path: _STYLES[part] for path, part in g.parts.items() if part in _STYLES})


@lru_cache(maxsize=1024)
def trace_to_split(
    decoder: Decoder, implementation: Implementation, split: Split, pipeline: bool
) -> tuple[Trace, SplitPlan]:
    """The whole model as a framework builds it for this split.

    Each tensor rank needs a head of keys and values, and an equal part of the vocabulary. A pipeline's last stage
    has a copy of a tied embedding. Context ranks take no mask, and expert ranks only the tokens that chose them.
    """
    tensor, notes = split.tensor, []
    check_split(decoder, implementation.length, split)
    if tensor > decoder.kv_heads:
        notes.append(
            f"With {decoder.kv_heads} key and value heads on {tensor} tensor ranks, each rank is taken to hold a "
            "copy of one. Keeping the copies equal is not counted, and not every framework can do it."
        )
    code = framework_of(implementation.framework, implementation.torch).layers
    if tensor > 1 and code.hub_code and ("qkv=" in decoder.names or decoder.experts):
        notes.append(
            f"The tensor plan of transformers does not divide all of {decoder.name}'s layers, but they are taken to be "
            "divided like Llama's."
        )
    tied, warnings = decoder.tied and not pipeline, (*decoder.warnings, *notes)
    decoder = replace(decoder, kv_heads=max(decoder.kv_heads, tensor), tied=tied, warnings=warnings)
    chunks_loss = code.hub_code and implementation.fused_loss
    even = decoder.vocab % (code.vocab_multiple * tensor) == 0 and not chunks_loss
    own = replace(
        implementation,
        vocab_parts=1 if even else tensor,
        masks=split.context == 1 or not code.hub_code,
        dense_experts=split.expert == 1 or not code.hub_code,
    )
    return _written(decoder, own)


def _check_length(length: int) -> None:
    if not 1 <= length <= MAX_LENGTH:
        raise InputError(f"the sequence length must be from 1 to {MAX_LENGTH:,} tokens, not {length:,}.")


def check_split(decoder: Decoder, length: int, split: Split) -> None:
    """Refuses a split that cannot exist, naming the nearest degree that can."""
    layers = [layer for block in decoder.blocks for layer in block]
    divided = [Mlp()] * (split.expert == 1 and any(isinstance(layer, Mixture) for layer in layers)) + layers
    sizes = {what: size for layer in divided for what, size in layer.sizes(decoder).items()}

    def context_fault(degree: int) -> str | None:
        cause = f"dividing the sequence is not modelled for {decoder.name}'s recurrent layers"
        return cause if degree > 1 and any(layer.recurrent for layer in layers) else None

    def expert_fault(degree: int) -> str | None:
        if degree > 1 and not decoder.experts:
            return f"{decoder.name} has no experts"
        return f"it does not divide the {decoder.experts} experts" if decoder.experts % degree else None

    def expert_tensor_fault(degree: int) -> str | None:
        return f"it does not divide an expert's width of {decoder.ffn:,}" if decoder.ffn % degree else None

    def tensor_fault(degree: int) -> str | None:
        if decoder.heads % degree:
            return f"it does not divide the {decoder.heads} heads"
        if decoder.kv_heads % degree and degree % decoder.kv_heads:
            return f"the {decoder.kv_heads} key and value heads cannot be shared out equally"
        if what := next((what for what, size in sizes.items() if size % degree), None):
            return f"it does not divide {what}"
        if split.sequence_parallel and (tokens := length // split.context) % degree:
            return f"with sequence parallelism it must divide a rank's {tokens:,} tokens"
        return None

    _check_length(length)
    check_degree("cp", split.context, 1, context_fault)
    split.check(length)
    check_degree("ep", split.expert, max(decoder.experts, 1), expert_fault)
    check_degree("etp", split.expert_tensor, decoder.ffn, expert_tensor_fault)
    check_degree("tp", split.tensor, decoder.heads, tensor_fault)
