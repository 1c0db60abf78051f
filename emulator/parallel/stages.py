"""Cuts a trace between its blocks into the stages of a pipeline."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.frameworks import framework_of
from emulator.trace.blocks import owning_blocks, repeated_blocks
from emulator.trace.paths import inside, lineage
from emulator.trace.repeats import with_repeats
from emulator.trace.schema import FIXED, FLOATS, WEIGHT_ROLES, Primitive, Trace, repeats_of
from emulator.transforms.editor import Editor, swapped


def stage_layers(layers: int, stages: int, framework: str | None, mtp: int = 0) -> list[int]:
    """Megatron splits the layers alone, if they divide. torchtitan counts the embedding and the head as one each.

    Each depth of multi-token prediction adds a layer and a head to the last stage, which Megatron's recipes
    then give fewer layers.
    """
    if mtp and 1 < stages <= layers:
        last = max((layers + 1 + 2 * mtp) // stages - 1 - 2 * mtp, 0)
        even, extra = divmod(layers - last, stages - 1)
        return [even + (0 < index <= extra) for index in range(stages - 1)] + [last]
    if stages == 1 or (not framework_of(framework).counts_ends and layers % stages == 0):
        return [layers // stages] * stages
    even, extra = divmod(layers + 2, stages)
    return [even + (index < extra) - (index == 0) - (index == stages - 1) for index in range(stages)]


@lru_cache(maxsize=256)
def cut_into_stages(
    trace: Trace, count: int, framework: str | None, places: tuple[int, ...] = ()
) -> tuple[Trace, ...]:
    """A stage's inputs are what it receives, and its outputs are what it sends on. Like stages are one object.

    `places` says where the trace lists each layer of a written model. The blocks after those predict further tokens.
    """
    if count == 1:
        return (trace,)
    rows = _forward_rows(trace)
    if places:
        listed = [block for block in rows for _ in range(trace.copies_of(block))]
        order = [listed[place] for place in places]
        sizes = stage_layers(len(order), count, framework, len(listed) - len(order))
    else:
        order = list(_in_order(trace, list(rows)))
        sizes = _captured_sizes(trace, order, count, framework)
    final = max(order, key=list(rows).index)
    return tuple(
        stage_of(trace, frozenset(Counter(order[first:last]).items()), final, index == 0, index == count - 1)
        for index, (first, last) in enumerate(pairwise([0, *accumulate(sizes)]))
    )


def _captured_sizes(trace: Trace, order: list[str], count: int, framework: str | None) -> list[int]:
    if len(order) < count:
        fix = f"Use at most {len(order)} stages." if order[1:] else "Leave this out."
        raise InputError(
            f"a pipeline is cut between blocks, and {trace.name} runs {len(order)}. {fix}", "--pp"
        )
    sizes = stage_layers(len(order), count, framework)
    if 0 in sizes or len({_numbered(block)[0] for block in order}) > 1:
        work = {block: sum(row.flops for row in own) for block, own in _forward_rows(trace).items()}
        return _balanced([work[block] for block in order], count)
    return sizes


@lru_cache(maxsize=1024)
def stage_of(trace: Trace, blocks: frozenset[tuple[str, int]], final: str, first: bool, last: bool) -> Trace:
    """It holds so many of each of `blocks`. What follows the `final` block of the model goes to the `last` stage."""
    rows, held = _forward_rows(trace), dict(blocks)
    forward = [row.id for row in trace.primitives if row.phase != "backward"]
    starts = {block: forward.index(own[0].id) for block, own in rows.items()}
    ends = dict(zip(rows, [*list(starts.values())[1:], len(forward)], strict=True))
    ends[final] = forward.index(rows[final][-1].id) + 1
    start = 0 if first else min((starts[block] for block in held), default=ends[final])
    end = len(forward) if last else max((ends[block] for block in held), default=min(starts.values()))
    others = [block for block in rows if block not in held and start <= starts[block] < min(end, ends[final])]
    counted = with_repeats(trace, dict.fromkeys(others, 0))
    modules = tuple(replace(own, repeats=held.get(own.path, own.repeats)) for own in counted.modules)
    return _Stage(replace(counted, modules=modules), set(forward[:start]), set(forward[start:end])).cut()


@lru_cache(maxsize=256)
def _forward_rows(trace: Trace) -> dict[str, list[Primitive]]:
    """By block, in the order in which they run. A block that runs again after another is no place to cut."""
    owners, rows, scattered = owning_blocks(trace), defaultdict(list), set()
    latest = None
    for row in trace.primitives:
        if row.phase == "forward" and (block := owners[row.layer]):
            scattered |= {block} if block != latest and block in rows else set()
            rows[latest := block].append(row)
    return {block: own for block, own in rows.items() if block not in scattered}


def _numbered(block: str) -> tuple[str, int]:
    stem = re.sub(r"\d+$", "", block)
    return stem, int(block[len(stem) :] or 0)


def _in_order(trace: Trace, blocks: list[str]) -> Iterator[str]:
    """Each block once for every copy. Kinds whose numbers overlap take turns in the model, and are spread evenly."""
    repeats, turns = repeats_of(trace), list[str]()
    for block, following in pairwise([*blocks, ""]):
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
        self.forward = [row for row in trace.primitives if row.phase != "backward"]

    def cut(self) -> Trace:
        trace, tensors, learned = self.trace, self.tensors, self._learned()
        after = {row.id for row in self.forward} - self.earlier - self.own
        before, later = self._touched(self.earlier), self._touched(after)
        remade = self._remake(learned)
        mine = self._touched(self.own)
        # Weights that no primitive touches, such as an idle tower's, stay with the first stage.
        weights = [
            weight
            for weight in trace.parameters + trace.buffers
            if weight.tensor in mine or not (self.earlier or weight.tensor in later)
        ]
        self._list_rows({weight.gradient for weight in weights if weight.gradient is not None})
        shared = before | later
        self._add_tied_gradients([weight.gradient for weight in weights if weight.tensor in shared])
        for index, tensor in enumerate(trace.tensors):
            if tensor.role in WEIGHT_ROLES or (tensor.role == "label" and index in mine):
                continue
            received = index in before and index not in remade and (index in mine or index in later)
            sent = index in later and index in learned and (index in before or index in mine)
            if received and sent:  # it passes through, as an encoder's output does
                tensors[index] = replace(tensor, role="input")
                self.hold(self.primitives[0], (self.tensor(tensor, role="output"),))
                self.primitives.insert(0, self.primitives.pop())
            elif index in mine and (received or sent):
                tensors[index] = replace(tensor, role="input" if received else "output")
            elif index not in mine and tensor.role != "activation":
                tensors[index] = replace(tensor, role="activation")
        names = {row.layer for row in self.primitives} | {weight.name for weight in weights}
        paths = {path for name in names for path in lineage(name)}
        blocks = paths.intersection(repeated_blocks(trace))
        return self.finish(
            modules=tuple(own for own in trace.modules if own.path in paths or inside(own.path, blocks)),
            parameters=tuple(weight for weight in trace.parameters if weight in weights),
            buffers=tuple(weight for weight in trace.buffers if weight in weights),
        )

    def _touched(self, ids: set[int]) -> set[int]:
        return {tensor for row in self.forward if row.id in ids for tensor in row.reads + row.writes}

    def _learned(self) -> set[int]:
        """The tensors that depend on the weights."""
        learned = {parameter.tensor for parameter in self.trace.parameters}
        for row in self.forward:
            if not learned.isdisjoint(row.reads):
                learned.update(tensor for tensor in row.writes if self.tensors[tensor].dtype in FLOATS)
        return learned

    def _remake(self, learned: set[int]) -> set[int]:
        """Every stage makes its masks and positions for itself. Returns those that this one makes again."""
        needed, remade, owners = self._touched(self.own), set[int](), owning_blocks(self.trace)
        for row in reversed(self.forward):
            made_before = row.id in self.earlier and not needed.isdisjoint(row.writes)
            if made_before and not owners[row.layer] and learned.isdisjoint(row.reads + row.writes):
                self.own.add(row.id)
                needed.update(row.reads)
                remade.update(row.writes)
        return remade

    def _list_rows(self, gradients: set[int]) -> None:
        """A row of backward goes with its partner, and one that has none goes with the row before it."""
        self.primitives = [row for row in self.forward if row.id in self.own]
        kept, touched, start = set(self.own), self._touched(self.own), len(self.primitives)
        keep, received = self.forward[-1].id in kept, list[int]()
        for row in self.trace.primitives:
            if row.kind == "accumulate":
                self.primitives += [row] * gradients.issuperset(row.writes)
            elif row.phase == "backward" and (keep := keep if row.partner is None else row.partner in kept):
                kept.add(row.id)
                is_sum = row.name in ("aten::add", "aten::add_")
                if is_sum and row.scale == FIXED and not touched.issuperset(row.reads):
                    continue  # the other gradient of a tied weight is another stage's
                if row.kind == "view":  # it must not hold another stage's tensors
                    row = replace(row, reads=tuple(tensor for tensor in row.reads if tensor in touched))
                received += [i for i in row.reads if i not in touched and self.tensors[i].scale[0]]
                touched.update(row.reads + row.writes)
                self.primitives.append(row)
        if received:
            arrival = Primitive(next(self.ids), "aten::empty", "copy", "backward", launches=0)
            self.primitives.insert(start, replace(arrival, writes=tuple(received)))

    def _add_tied_gradients(self, tied: list[int | None]) -> None:
        """A weight that another stage also uses has a copy here, with a gradient of its own."""
        for gradient in filter(None, tied):
            makers = [
                (place, tensor)
                for place, row in enumerate(self.primitives)
                for tensor in row.writes
                if row.phase == "backward"
                and row.kind != "accumulate"
                and self.size(tensor) == self.size(gradient)
            ]
            for place, tensor in makers[-1:]:
                self.primitives[place] = swapped(self.primitives[place], {tensor: gradient})
