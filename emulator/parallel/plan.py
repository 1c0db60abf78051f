"""Which weights tensor parallelism divides, and how."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import outermost
from emulator.trace.schema import Parameter, Primitive, Trace
from emulator.transforms.linears import LinearCall, all_linears

Style = Literal["column", "row", "gathered column", "sliced row", "vocabulary", "heads"]
"""A column divides its outputs, and a row its inputs. The gathered and sliced ones return and take a whole tensor.
The last two divide the first dimension of an embedding or head, and of any other weight that heads have."""
_TRANSFORMERS: dict[str, Style] = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "gathered column",
    "rowwise_split_input": "sliced row",
}


class SplitPlan(Struct, frozen=True, eq=False):
    styles: Mapping[str, Style]
    """By the path of a layer, or of a parameter that is not a layer's `weight`. Every rank holds all the others."""
    kv_heads: int = 0
    """The key and value heads that the ranks must share out, if they are known."""

    def style_of(self, weight: Parameter) -> Style | None:
        return self.styles.get(weight.name.removesuffix(".weight"))


@lru_cache(maxsize=64)
def found_plan(
    trace: Trace, declared: tuple[tuple[str, str], ...] = (), vocab: int = 0, kv_heads: int = 0
) -> SplitPlan:
    """The plan of a captured model. `declared` is its own, as transformers spells it."""
    if not (styles := _block_styles(trace, dict(declared))):
        raise InputError(
            f"{trace.name} has no block in which one linear layer feeds another, which is what tensor "
            "parallelism divides. Leave this out, and use --strategy fsdp or --pp.",
            "--tp",
        )
    hidden = all_linears(trace)[-1].in_features
    for weight in trace.parameters:
        if trace.tensors[weight.tensor].shape == (vocab, hidden):
            styles.setdefault(weight.name.removesuffix(".weight"), "vocabulary")
    return SplitPlan(styles, kv_heads)


def _block_styles(trace: Trace, declared: Mapping[str, str]) -> dict[str, Style]:
    """In a module that `declared` says nothing of, the dataflow decides."""
    blocks, linears = frozenset(repeated_blocks(trace)), defaultdict(list)
    for linear in all_linears(trace):
        linears[outermost(linear.name, blocks)].append(linear)
    plan: dict[str, Style] = {}
    for block, members in linears.items():
        if block is None:
            continue
        styles = {
            member.name: declared.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", member.name)) for member in members
        }
        given = {name: _TRANSFORMERS[style] for name, style in styles.items() if style in _TRANSFORMERS}
        covered = {name.rpartition(".")[0] for name in given}
        for group in _Flow(trace, block, members).groups():
            if covered.isdisjoint(name.rpartition(".")[0] for name in group):
                plan |= group
        plan |= given
    return plan


class _Flow:
    """The forward pass of one block."""

    def __init__(self, trace: Trace, block: str, linears: list[LinearCall]) -> None:
        forward = [primitive for primitive in trace.primitives if primitive.phase in ("forward", "loss")]
        own = [row for row, primitive in enumerate(forward) if outermost(primitive.layer, {block})]
        self.rows: list[Primitive] = forward[own[0] : own[-1] + 1] if own else []
        self.read_later = {tensor for primitive in forward[own[-1] + 1 :] for tensor in primitive.reads}
        self.read_later |= {index for index, tensor in enumerate(trace.tensors) if tensor.role == "output"}
        self.linears = {linear.forward.id: linear for linear in linears}

    def groups(self) -> Iterator[dict[str, Style]]:
        """Megatron's pairs: a row, and the columns whose results reach it and nothing else."""
        ends = {linear: self._ends(linear) for linear in self.linears.values()}
        taken: set[str] = set()
        for row in reversed(self.linears.values()):
            columns = {linear.name for linear, reached in ends.items() if reached == {row}}
            if columns and row.name not in taken:
                taken |= columns
                yield {**dict.fromkeys(columns, "column"), row.name: "row"}

    def _ends(self, start: LinearCall) -> set[LinearCall | None]:
        """The linear layers that its result flows into first. None stands for the rest of the model."""
        carried, ends = set(start.forward.writes), set[LinearCall | None]()
        for primitive in self.rows:
            if not carried.isdisjoint(primitive.reads):
                if primitive.id in self.linears:
                    ends.add(self.linears[primitive.id])
                else:
                    carried.update(primitive.writes)
        return ends if carried.isdisjoint(self.read_later) else ends | {None}
