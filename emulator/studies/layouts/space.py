"""The layouts that a question leaves open, as a tree: each level decides a few more fields."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from typing import Any

from emulator.common.errors import InputError
from emulator.frameworks import FRAMEWORKS, Framework, framework_of
from emulator.models.decoders.build import check_split
from emulator.parallel.split import Split
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.resolve import Setup, resolve
from emulator.scenario.completed import Completed
from emulator.scenario.defaults import STRATEGY_OPTIONS, complete
from emulator.scenario.fields import MAX_ACCUMULATION, Scenario
from emulator.scenario.language import refusal
from emulator.scenario.model import model_of
from emulator.strategies.registry import STRATEGIES, strategy_kind
from emulator.strategies.schedules import round_size
from emulator.studies.layouts.layout import Layout
from emulator.trace.blocks import repeated_blocks
from emulator.trace.inputs import parse_input

RECOMPUTE, OFFLOAD = ("none", "selective", "full"), ("none", "optimizer", "all")
"""Each saves more memory than the one before, and takes longer."""
Choices = Mapping[str, Sequence[Any] | None]
_DEGREES = ("tp", "pp", "cp", "ep")
_DETAILS = ("overlap", "tp_overlap", "fused_loss")
_PLAIN_STRATEGIES = ("ddp", "zero1", "zero2", "fsdp")
_MOST_VIRTUAL_STAGES = _MOST_TENSOR_RANKS = 8
_LEAST_CONTEXT_TOKENS, _LEAST_WITH_EXPERTS = 512, 2048
"""On one context rank. A model with experts has far more splits to try, so it has fewer of these."""
_LARGEST_ACTIVATION = 2**27
"""Tokens times width on one rank. Kernels are as efficient as they get well before that."""


@cache
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


class Space:
    """A field that the question gives stays as it is, unless `choices` lists values for it, or None to open it.

    `setup` is that of any question about the same model on the same machine, if one is at hand.
    """

    def __init__(self, asked: Scenario, choices: Choices | None = None, setup: Setup | None = None) -> None:
        self.asked = asked = pin_baseline(asked)
        given = {name: (value,) for name, value in asked.given().items()}
        if asked.offload:  # offloaded activations stay as they are, whatever else is offloaded
            given["offload"] = (asked.offloaded_state,)
        if asked.pp_schedule == "1f1b" and (asked.virtual_stages or 1) > 1:
            given["pp_schedule"] = ("interleaved",)
        self.choices = {name: each for name, each in {**given, **(choices or {})}.items() if each}
        self.decoder, self._heeds_options = model_of(asked).decoder, cache(self._has_options)
        self._options, self.efficient_batch = cache(self._options_of), cache(self._efficient_batch)
        self.recomputations, self._can_split = cache(self._recomputations), cache(self._is_possible)
        # What the question says of these may only make sense with a split or strategy that is still to be found.
        pending = ["pp_schedule", "virtual_stages", "global_batch"] * bool(self.decoder)
        plain = replace(asked, offload=None, **dict.fromkeys(pending))
        self.setup = setup or resolve(plain)
        self.full, self.gpus = self.completed(plain), self.setup.job.machine.gpus
        self._refused = self.full.is_language and refusal(self.full)
        self.length = parse_input(self.full.input).size if self.decoder else 1

    def _open(self, name: str, *usual: Any) -> Sequence[Any]:
        return self.choices.get(name, usual)

    def stack(self, framework: str) -> Framework:
        return framework_of(framework, self.full.torch)

    def completed(self, scenario: Scenario) -> Completed:
        return complete(scenario, self.setup.scenario.sources)

    @cached_property
    def global_batch(self) -> int:
        """This is as asked. If it is not, or no layout divides it, it is what `predict` would take, in equal shares."""
        asked = self.asked.global_batch
        if asked and next(self._stems(asked), None):
            return asked
        usual = self.completed(self.asked).global_batch or 1
        return usual if next(self._stems(usual), None) else -(-usual // self.gpus) * self.gpus

    def _stems(self, global_batch: int) -> Iterator[Layout]:
        """Gives each framework, split and strategy that can take the batch, with its largest micro-batch."""
        for framework in self._frameworks:
            for split in self._splits(framework):
                share, left = divmod(global_batch, self.gpus // (split.tp * split.pp * split.cp))
                for strategy in () if left else self._strategies(split):
                    if self._heeds_options(strategy, framework):
                        yield from self._batches(split._replace(strategy=strategy), share)[-1:]

    @cached_property
    def _roots(self) -> dict[Layout, list[Layout]]:
        """The stems that share a trace, since they differ only in their pipeline, have one root."""
        roots = defaultdict(list)
        for stem in self._stems(self.global_batch):
            roots[stem.root].append(stem)
        return dict(roots)

    @cached_property
    def _doubles(self) -> dict[Layout | None, list[Layout]]:
        """A split takes more GPU time than one of half the degree, so it goes under that one in the tree."""
        doubles = defaultdict(list)
        for root in self._roots:
            halves = root._replace(cp=root.cp // 2), root._replace(tp=root.tp // 2)
            doubles[next((half for half in halves if self.decoder and half in self._roots), None)].append(
                root
            )
        return doubles

    def roots(self) -> list[Layout]:
        return self._doubles[None]

    def _has_options(self, strategy: str, framework: str) -> bool:
        """Whether it has every option that the question sets and the search does not vary."""
        if len(self.choices.get("strategy", ())) == 1:
            return True
        own = self._options(strategy, framework)
        varied = [name for name, values in self.choices.items() if len(values) > 1]
        usual = {name: each for name, each in STRATEGY_OPTIONS.items() if name not in (*own, *varied)}
        return all(getattr(self.asked, name) in (None, each) for name, each in usual.items())

    @cached_property
    def _frameworks(self) -> Sequence[str]:
        """Each is tried with what it offers. Only PEFT and torchao train adapters on quantised weights."""
        if not self.decoder or self.gpus == 1:
            return self._open("framework", self.full.framework)
        packed = self.full.tuning == "qlora" or self.decoder.stored
        stacks = [stack for stack in map(self.stack, FRAMEWORKS) if not (packed and stack.adapters == "own")]
        stacks = [stack for stack in stacks if stack.searched and not (self.asked.is_split and stack.trainer)]
        if self.full.objective == "dpo" and not self.asked.is_split:  # only Trainer's family has its loop
            stacks = [stack for stack in stacks if stack.trainer]
        return self._open("framework", *(stack.name for stack in stacks))

    def _splits(self, framework: str) -> Iterator[Layout]:
        d, s, stack = self.decoder, self.full, self.stack(framework)
        trace = self.setup.trace
        # Trainer has no keys for most splits. A model that is not written follows it only if it is named.
        whole = bool(stack.trainer and (d or self.asked.framework))
        whole |= trace.family != "transformer" or trace.origin == "imported" or bool(trace.measurements)
        counts = [1] if whole or s.method or s.schedule else divisors(self.gpus)
        tokens = _LEAST_WITH_EXPERTS if s.experts else _LEAST_CONTEXT_TOKENS
        most = {
            "tp": min(self.setup.job.machine.node_gpus, s.kv_heads or _MOST_TENSOR_RANKS),
            "pp": min(s.layers or len(repeated_blocks(trace)) or 1, 256),
            "cp": max(1, self.length // tokens * (s.attention == "flash")),
            "ep": s.experts or 1,
        }
        schedule = self.asked.pp_schedule or (self.asked.virtual_stages or 1) > 1
        needs_pipeline = schedule and "pp" not in self.choices
        degrees = (self._open(name, *(count for count in counts if count <= most[name])) for name in most)
        for tp, pp, cp, ep in product(*degrees):
            if self.gpus % (tp * pp * cp) or self.gpus // pp % ep or (pp == 1 and needs_pipeline):
                continue
            if d is None:  # a trace that cannot be split so is refused when it is bounded
                yield Layout(framework, "", 1, 1, tp, pp, 1, ep)
                continue
            usual = stack.sequence_parallels[: 1 if d.experts else None]
            sequences = self._open("sequence_parallel", *usual) if tp > 1 else [False]
            for sequence in sequences:
                split = Layout(framework, "", 1, 1, tp, pp, cp, ep, sequence)
                if self._can_split(split._replace(pp=min(pp, 2))):
                    yield split._replace(**self._forced(split, "tp_overlap", "fused_loss"))

    def _is_possible(self, layout: Layout) -> bool:
        assert self.decoder
        split = Split(
            tensor=layout.tp,
            sequence_parallel=bool(layout.sequence_parallel),
            tensor_overlap=all(self._details(layout, "tp_overlap")),
            context=layout.cp,
            expert=layout.ep,
        )
        try:
            check_split(self.decoder, self.length, split)
        except InputError:
            return False
        fields = {name: getattr(layout, name) for name in ("framework", "sequence_parallel", *_DEGREES)}
        return not refusal(self.full.updated(pp_schedule=None, **fields))

    def _strategies(self, split: Layout) -> Sequence[str]:
        stack = self.stack(split.framework)
        usual = stack.strategies if self.full.is_language or stack.engine == "zero" else _PLAIN_STRATEGIES
        if self.gpus == 1:  # only FSDP's offload makes a difference
            return self._open("strategy", *dict.fromkeys((self.full.strategy, *{"fsdp"} & {*usual})))
        if "strategy" in self.choices:
            any_framework = len(self._frameworks) == 1
            return [each for each in self.choices["strategy"] if any_framework or each in usual]
        if not self.decoder:
            return (*usual, *["dp"] * (self.full.nodes == 1 and split.tp * split.pp * split.ep == 1))
        if split.tp * split.pp == self.gpus:  # there is nothing to join
            return usual[:1]
        if "weights" in STRATEGIES[usual[0]].shards and split.tp * split.pp * split.cp * split.ep > 1:
            return usual[: 1 if split.pp > 1 else 2]  # a pipeline keeps its weights gathered either way
        return usual

    def _efficient_batch(self, root: Layout) -> int:
        """Gives a micro-batch that takes no longer for each sample than any under this branch."""
        own = max(stem.batch_per_gpu for stem in self._roots[root])
        return max(
            own, *(self.efficient_batch(double) for double in self._doubles[root] if double.cp == root.cp), 1
        )

    def _largest_batch(self, layout: Layout) -> int:
        assert self.decoder
        # What is sent for every micro-batch keeps getting cheaper for longer.
        elements = _LARGEST_ACTIVATION * (4 if "gradients" in STRATEGIES[layout.strategy].shards else 1)
        size: int = max(
            self._open("batch_per_gpu", elements * layout.cp // (self.length * self.decoder.hidden))
        )
        return max(size, 1)

    def _batches(self, layout: Layout, share: int) -> list[Layout]:
        """Gives each way to cut a replica's share of the global batch, the smallest micro-batch first."""
        sizes = sorted(self._open("batch_per_gpu", *divisors(share)))
        if not self.setup.trace.batch_known:
            size = self.full.batch_per_gpu or 1
            return [layout._replace(batch_per_gpu=size, accumulation=share // size)]
        most = self._largest_batch(layout) if self.decoder else share
        counts = {size: share // size for size in sizes if size <= most and share % size == 0}
        if not self.choices.keys() & {"cp", "batch_per_gpu"}:
            # Two context ranks on two samples do what two replicas do on one each, and send more.
            counts = {size: count for size, count in counts.items() if math.gcd(size, layout.cp) == 1}
        return [
            layout._replace(batch_per_gpu=size, accumulation=count)
            for size, count in counts.items()
            if count <= MAX_ACCUMULATION and count in self._open("accumulation", count)
        ]

    def _details(self, layout: Layout, name: str) -> Sequence[bool | None]:
        """Gives the values of one of `_DETAILS`."""
        stack = self.stack(layout.framework)
        if name == "overlap":
            usual = self._options(layout.strategy, layout.framework).get(name)
            # Only Megatron does not overlap by default.
            lacking = [False] + [True] * (self.gpus > layout.tp * layout.pp)
            return [None] if usual is None else self._open(name, *([True] if usual else lacking))
        if not self.decoder:
            return [None]
        if name == "fused_loss":
            return self._open(name, *stack.fused_losses)
        values = self._open(name, *stack.tp_overlaps) if layout.tp > 1 else [False]
        return [False] if values[1:] and not layout.sequence_parallel else values

    def _forced(self, layout: Layout, *names: str) -> dict[str, Any]:
        """Gives those of the details that have only one value, so that the floors can count on it."""
        return {name: values[0] for name in names if len(values := self._details(layout, name)) == 1}

    def is_whole(self, layout: Layout) -> bool:
        if layout.recompute is None or (layout.pp > 1 and layout.pp_schedule is None):
            return False
        return all(
            getattr(layout, name) is not None or not self._details(layout, name)[1:] for name in _DETAILS
        )

    def children(self, layout: Layout) -> Iterable[Layout]:
        """Decides the next fields of a branch. It starts with the least offload and recomputation: see `heavier`."""
        if layout.offload is None:
            joinings = (joining for stem in self._roots[layout] for joining in self._joinings(stem))
            return *self._doubles[layout], *joinings
        if layout.recompute is None:
            least = layout._replace(recompute=self.recomputations(layout.framework)[0])
            return self._batches(least, self.global_batch * layout.tp * layout.pp * layout.cp // self.gpus)
        if layout.pp > 1 and layout.pp_schedule is None:
            return self._schedules(layout)
        details = product(*(self._details(layout, name) for name in _DETAILS))
        return (
            layout._replace(overlap=first, tp_overlap=second, fused_loss=third)
            for first, second, third in details
        )

    def heavier(self, layout: Layout) -> list[Layout]:
        """Gives the same with more recomputation or offload. Both only add time, so they are for want of memory."""
        kinds, offloads = self.recomputations(layout.framework), self._offloads(layout)
        later = kinds[kinds.index(layout.recompute) + 1 :] if layout.recompute else ()
        found = [layout._replace(recompute=recompute) for recompute in later[:1]]
        if layout.recompute in (None, kinds[0]) and [layout.offload] == offloads[:1]:
            found += [layout._replace(offload=offload) for offload in offloads[1:]]
        return found

    def leaves(self, layouts: Iterable[Layout]) -> Iterator[Layout]:
        """Gives every whole layout under these."""
        for layout in layouts:
            whole = self.is_whole(layout)
            yield from [layout] * whole
            yield from self.leaves(self.heavier(layout) if whole else self.children(layout))

    def _recomputations(self, framework: str) -> Sequence[str]:
        usual = self.stack(framework).recomputations if self.full.is_language else RECOMPUTE
        return sorted(self._open("recompute", *usual), key=RECOMPUTE.index)

    def _joinings(self, layout: Layout) -> Iterator[Layout]:
        options = self._options(layout.strategy, layout.framework)
        stage, node = self.gpus // layout.pp, self.setup.job.machine.node_gpus
        hybrid = ["hybrid"] * (stage > node > layout.tp * layout.cp and stage % node == 0)
        shardings = self._open("sharding", "full", *hybrid) if "sharding" in options else [None]
        for sharding, offload in product(shardings, self._offloads(layout)[:1]):
            yield layout._replace(sharding=sharding, offload=offload, **self._forced(layout, "overlap"))

    def _options_of(self, strategy: str, framework: str) -> dict[str, Any]:
        return strategy_kind(strategy, framework if self.decoder else "").options()

    def _offloads(self, layout: Layout) -> list[str]:
        shards = STRATEGIES[layout.strategy].shards
        usual = self.stack(layout.framework).offloads if shards else OFFLOAD[:1]
        offloads = self._open("offload", *(usual if self.full.is_language else OFFLOAD))
        possible: Sequence[str] = OFFLOAD if "weights" in shards else OFFLOAD[:2]
        if "weights" in shards and self.gpus == 1 and layout.strategy != self.full.strategy:
            possible = OFFLOAD[2:]
        return [offload for offload in possible if offload in offloads]

    def _schedules(self, layout: Layout) -> Iterator[Layout]:
        """GPipe has 1F1B's bubble and needs more memory. The floors cannot rank a trace's looped schedules."""
        looped = ["interleaved"] + ["zero-bubble"] * self.stack(layout.framework).zero_bubble
        usual = ["1f1b", *looped * bool(self.decoder or self.asked.virtual_stages)]
        rounds = round_size(layout.pp, layout.accumulation) or 0
        loops = rounds >= layout.pp or (rounds > 0 and "pp_schedule" in self.choices)
        loops &= rounds == layout.pp or not self.stack(layout.framework).limits.whole_rounds
        for schedule, stages in product(
            self._open("pp_schedule", *usual),
            self._open("virtual_stages", *range(1, _MOST_VIRTUAL_STAGES + 1)),
        ):
            if schedule in ("1f1b", "gpipe"):
                possible = stages == 1
            else:
                possible = loops and (stages > 1 or "pp_schedule" in self.choices)
            if possible and self._divides_layers(layout, stages):
                yield layout._replace(pp_schedule=schedule, virtual_stages=stages)

    def _divides_layers(self, layout: Layout, per_rank: int) -> bool:
        """Many small stages only pay if they are equal. The embedding and the head may each count as a layer."""
        layers, stages = self.full.layers or 0, layout.pp * per_rank
        if "virtual_stages" in self.choices:
            return stages <= layers + 2
        even = layers % stages == 0 and not self.stack(layout.framework).counts_ends
        return even or (layers + 2) % stages == 0 or (per_rank <= 2 and not 0 < layers < stages)

    def scenario(self, layout: Layout) -> Scenario:
        fields = layout.decided()
        # A split that its framework refuses is still answered as hypothetical, so long as none is named.
        if self._refused and all(
            getattr(self.full, name) == fields[name] for name in ("framework", *_DEGREES)
        ):
            fields["framework"] = self.asked.framework
        if self.asked.offloads_activations:
            fields["offload"] = f"{layout.offload or 'none'}+activations".removeprefix("none+")
        if self.asked.global_batch:
            fields["global_batch"] = self.global_batch
        if not self.decoder:
            fields |= {
                name: None for name in _DEGREES if fields[name] == 1 and getattr(self.asked, name) is None
            }
            if len(self._frameworks) == 1:  # unless it is named, a plain program runs the model
                fields["framework"] = self.asked.framework
        return replace(self.asked, **fields)

    def changes(self, layout: Layout) -> dict[str, Any]:
        """The fewest fields that turn the question into this layout."""
        scenario = self.scenario(layout)
        changes = {name: each for name, each in vars(scenario).items() if each != getattr(self.asked, name)}
        wanted = self.completed(scenario)
        for name in sorted(changes, key=lambda name: (name != "accumulation", name == "strategy")):
            others = {key: each for key, each in changes.items() if key != name}
            try:
                changes = others if self.completed(replace(self.asked, **others)) == wanted else changes
            except InputError:
                continue
        return changes


def around(asked: Scenario, own: Layout, opened: Iterable[str], setup: Setup | None = None) -> Space:
    """The part of the space in which only the `opened` fields differ from a layout."""
    pinned: Choices = {name: (value,) for name, value in own.decided().items()}
    return Space(asked, {**pinned, **dict.fromkeys(opened)}, setup)
