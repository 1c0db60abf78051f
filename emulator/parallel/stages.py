"""Cuts a trace between its blocks into the stages of a pipeline."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.frameworks import framework_of
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import inside, lineage, outermost
from emulator.trace.repeats import with_repeats
from emulator.trace.schema import FLOATS, WEIGHT_ROLES, Primitive, Trace, repeats_of
from emulator.transforms.editor import Editor, swapped


def stage_layers(layers: int, stages: int, framework: str | None, mtp: int = 0) -> list[int]:
    """Megatron splits the layers alone, if they divide. torchtitan counts the embedding and the head as one each.

    Each depth of multi-token prediction adds a layer and a head to the last stage, which Megatron's recipes
    then give fewer layers.
    """
    if mtp and 1 < stages <= layers:
        last = max((layers + 1 + 2 * mtp) // stages - 1 - 2 * mtp, 0)
        each, extra = divmod(layers - last, stages - 1)
        return [each + (0 < index <= extra) for index in range(stages - 1)] + [last]
    if stages == 1 or (not framework_of(framework).counts_ends and layers % stages == 0):
        return [layers // stages] * stages
    each, extra = divmod(layers + 2, stages)
    return [each + (index < extra) - (index == 0) - (index == stages - 1) for index in range(stages)]


@lru_cache(maxsize=64)
def cut_into_stages(trace: Trace, count: int, framework: str | None) -> tuple[Trace, ...]:
    """A stage's inputs are what it receives, and its outputs are what it sends on."""
    if count == 1:
        return (trace,)
    rows = _forward_rows(trace)
    order = list(_in_order(trace, list(rows)))
    if len(order) < count:
        fix = f"Use at most {len(order)} stages." if order[1:] else "Leave this out."
        raise InputError(
            f"a pipeline is cut between blocks, and {trace.name} runs {len(order)}. {fix}", "--pp"
        )
    work = {block: sum(row.flops for row in own) for block, own in rows.items()}
    sizes = stage_layers(len(order), count, framework)
    if 0 in sizes or len({_numbered(block)[0] for block in order}) > 1:
        sizes = _balanced([work[block] for block in order], count)
    forward = [row.id for row in trace.primitives if row.phase != "backward"]
    starts = {block: forward.index(own[0].id) for block, own in rows.items()}
    ends = dict(zip(rows, [*list(starts.values())[1:], len(forward)], strict=True))
    stages = []
    for first, last in pairwise([0, *accumulate(sizes)]):
        held = Counter(order[first:last])
        start = min(map(starts.__getitem__, held)) if first else 0
        end = max(map(ends.__getitem__, held)) if last < len(order) else len(forward)
        within = [block for block in repeats_of(trace) if start <= starts.get(block, -1) < end]
        counted = with_repeats(trace, {block: held[block] for block in within})
        stages.append(_Stage(counted, set(forward[:start]), set(forward[start:end])).cut())
    return tuple(stages)


def _forward_rows(trace: Trace) -> dict[str, list[Primitive]]:
    """By block, in the order in which they run. A block that runs again after another is no place to cut."""
    blocks, rows, scattered = frozenset(repeated_blocks(trace)), defaultdict(list), set()
    latest = None
    for row in trace.primitives:
        if row.phase == "forward" and (block := outermost(row.layer, blocks)):
            scattered |= {block} if block != latest and block in rows else set()
            rows[latest := block].append(row)
    return {block: own for block, own in rows.items() if block not in scattered}


def _numbered(block: str) -> tuple[str, int]:
    stem = re.sub(r"\d+$", "", block)
    return stem, int(block[len(stem) :] or 0)


def _in_order(trace: Trace, blocks: list[str]) -> Iterator[str]:
    """Each block once for every copy. Kinds whose numbers overlap take turns in the model, and are spread evenly."""
    repeats, turns = repeats_of(trace), list[str]()
    for block, following in zip(blocks, [*blocks[1:], ""], strict=True):
        turns.append(block)
        (stem, first), (next_stem, number) = _numbered(turns[0]), _numbered(following)
        if next_stem != stem or number >= first + sum(repeats.get(kind, 1) for kind in turns):
            copies = ((kind, repeats.get(kind, 1)) for kind in turns)
            spread = sorted(((copy + 0.5) / total, kind) for kind, total in copies for copy in range(total))
            yield from (kind for _, kind in spread)
            turns = []


def _balanced(work: list[float], count: int) -> list[int]:
    """Blocks of several sizes are shared out by their arithmetic, at least one to a stage."""
    done, cuts = [0.0, *accumulate(work)], [0]
    for left in range(count - 1, 0, -1):
        aim = done[cuts[-1]] + (done[-1] - done[cuts[-1]]) / (left + 1)
        places = range(cuts[-1] + 1, len(work) - left + 1)
        cuts.append(min((abs(done[place] - aim), place) for place in places)[1])
    return [last - first for first, last in pairwise([*cuts, len(work)])]


class _Stage(Editor):
    def __init__(self, trace: Trace, earlier: set[int], own: set[int]) -> None:
        """`earlier` and `own` hold the ids of the forward primitives of earlier stages and of this one."""
        super().__init__(trace)
        self.earlier, self.own = earlier, own

    def cut(self) -> Trace:
        trace, tensors = self.trace, self.tensors
        before, later = self._touched(self.earlier.__contains__), self._touched(self._is_later)
        mine = self._touched(self.own.__contains__)
        # Weights that no primitive touches, such as an idle tower's, stay with the first stage.
        weights = [p for p in trace.parameters + trace.buffers if p.tensor in mine or not self.earlier]
        weights = [p for p in weights if p.tensor in mine or p.tensor not in later]
        self._list_rows({p.gradient for p in weights if p.gradient is not None})
        self._add_tied_gradients({p.tensor: p.gradient for p in weights if p.tensor in before})
        learned = self._learned()
        for index, tensor in enumerate(trace.tensors):
            if tensor.role in WEIGHT_ROLES or (tensor.role == "label" and index in mine):
                continue
            received, sent = (
                index in before and index in mine | later,
                index in later and index in before | mine,
            )
            if received and sent and index in learned:  # it passes through, as an encoder's output does
                tensors[index] = replace(tensor, role="input")
                self.hold(self.primitives[0], (self.tensor(tensor, role="output"),))
                self.primitives.insert(0, self.primitives.pop())
            elif index in mine and (received or (sent and index in learned)):
                tensors[index] = replace(tensor, role="input" if received else "output")
            elif index not in mine and tensor.role != "activation":
                tensors[index] = replace(tensor, role="activation")
        paths = {path for row in self.primitives for path in lineage(row.layer)}
        paths |= {path for weight in weights for path in lineage(weight.name)}
        blocks = paths.intersection(repeated_blocks(trace))
        return self.finish(
            modules=tuple(m for m in trace.modules if m.path in paths or inside(m.path, blocks)),
            parameters=tuple(p for p in trace.parameters if p in weights),
            buffers=tuple(p for p in trace.buffers if p in weights),
        )

    def _is_later(self, primitive: int) -> bool:
        return primitive not in self.earlier and primitive not in self.own

    def _touched(self, wanted: Callable[[int], bool]) -> set[int]:
        rows = (row for row in self.trace.primitives if row.phase != "backward" and wanted(row.id))
        return {tensor for row in rows for tensor in row.reads + row.writes}

    def _learned(self) -> set[int]:
        """What depends on the weights. Every stage makes masks and positions for itself."""
        learned = {parameter.tensor for parameter in self.trace.parameters}
        for row in self.trace.primitives:
            if row.phase != "backward" and not learned.isdisjoint(row.reads):
                learned.update(tensor for tensor in row.writes if self.tensors[tensor].dtype in FLOATS)
        return learned

    def _list_rows(self, gradients: set[int]) -> None:
        """A row of backward goes with its partner, and one that has none goes with the row before it."""
        kept, touched = set(self.own), set[int]()
        forward = [row for row in self.trace.primitives if row.phase != "backward"]
        keep = forward[-1].id in kept
        for row in self.trace.primitives:
            if row.kind == "accumulate":
                self.primitives += [row] * gradients.issuperset(row.writes)
                continue
            if row.phase == "backward" and row.partner is not None:
                keep = row.partner in kept
            if row.id in kept or (row.phase == "backward" and keep):
                kept.add(row.id)
                if row.kind == "view" and row.phase == "backward":  # it must not hold another stage's tensors
                    row = replace(row, reads=tuple(tensor for tensor in row.reads if tensor in touched))
                touched.update(row.reads + row.writes)
                self.primitives.append(row)

    def _add_tied_gradients(self, tied: dict[int, int | None]) -> None:
        """A weight that an earlier stage also uses has a copy here, with a gradient of its own."""
        for gradient in filter(None, tied.values()):
            like = self.tensors[gradient].elements, self.tensors[gradient].scale
            makers = [
                (place, tensor)
                for place, row in enumerate(self.primitives)
                for tensor in row.writes
                if row.phase == "backward" and row.kind != "accumulate"
                if (self.tensors[tensor].elements, self.tensors[tensor].scale) == like
            ]
            for place, tensor in makers[-1:]:
                self.primitives[place] = swapped(self.primitives[place], {tensor: gradient})
