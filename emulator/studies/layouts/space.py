"""The layouts that a question leaves open, as a tree: each level decides a few more fields."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from typing import Any

from emulator.common.errors import InputError
from emulator.frameworks import FRAMEWORKS, Framework, framework_of
from emulator.models.decoders.spec import Split
from emulator.models.decoders.splits import check_split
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
_PLAIN_STRATEGIES = ("ddp", "zero1", "zero2", "fsdp")
_MOST_VIRTUAL_STAGES = _MOST_TENSOR_RANKS = 8
_LEAST_CONTEXT_TOKENS, _LEAST_WITH_EXPERTS = 512, 2048
"""On one context rank. A model with experts has far more splits to try, so it has fewer of these."""
_LARGEST_ACTIVATION = 2**27
"""Tokens times width on one rank. Kernels are as efficient as they get well before that."""


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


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
        self.recomputations = cache(self._recomputations)
        # What the question says of these may only make sense with a split or strategy that is still to be found.
        pending = ["pp_schedule", "virtual_stages", "global_batch"] * bool(self.decoder)
        plain = replace(asked, offload=None, **dict.fromkeys(pending))
        self.setup = setup or resolve(plain)
        self.full, self.gpus = self.completed(plain), self.setup.job.machine.gpus
        self._refused = self.full.is_language and refusal(self.full)
        self.length = parse_input(self.full.input).size if self.decoder else 1

    def _open(self, name: str, *usual: Any) -> Sequence[Any]:
        return self.choices.get(name, usual)

    def _stack(self, framework: str) -> Framework:
        return framework_of(framework, self.full.torch)

    def completed(self, scenario: Scenario) -> Completed:
        return complete(scenario, self.setup.scenario.sources)

    @cached_property
    def global_batch(self) -> int:
        """As asked. If that is not given, or no layout divides it, what `predict` would take, in equal shares."""
        asked = self.asked.global_batch
        if asked and next(self._roots(asked), None):
            return asked
        usual = self.completed(self.asked).global_batch or 1
        return usual if next(self._roots(usual), None) else -(-usual // self.gpus) * self.gpus

    def roots(self) -> Iterator[Layout]:
        """The framework, the split, the strategy and the micro-batch."""
        return self._roots(self.global_batch)

    def _roots(self, global_batch: int) -> Iterator[Layout]:
        for framework in self._frameworks():
            for split in self._splits(framework):
                replicas = self.gpus // (split.tp * split.pp * split.cp)
                if global_batch % replicas:
                    continue
                share = global_batch // replicas
                for strategy in self._strategies(split):
                    if self._heeds_options(strategy, framework):
                        for size in self._micro_batches(share, joined := split._replace(strategy=strategy)):
                            yield joined._replace(batch_per_gpu=size, accumulation=share // size)

    def _has_options(self, strategy: str, framework: str) -> bool:
        """Whether it has every option that the question sets and the search does not vary."""
        if len(self.choices.get("strategy", ())) == 1:
            return True
        own = strategy_kind(strategy, framework if self.decoder else "").options()
        varied = [name for name, values in self.choices.items() if len(values) > 1]
        usual = {name: each for name, each in STRATEGY_OPTIONS.items() if name not in (*own, *varied)}
        return all(getattr(self.asked, name) in (None, each) for name, each in usual.items())

    def _frameworks(self) -> Sequence[str]:
        """Each is tried with what it offers. Only PEFT and torchao train adapters on quantised weights."""
        if not self.decoder or self.gpus == 1:
            return self._open("framework", self.full.framework)
        packed = self.full.tuning == "qlora" or self.decoder.stored
        stacks = [stack for stack in map(self._stack, FRAMEWORKS) if not (packed and stack.adapters == "own")]
        stacks = [stack for stack in stacks if stack.searched and not (self.asked.is_split and stack.trainer)]
        if self.full.objective == "dpo" and not self.asked.is_split:  # only Trainer's family has its loop
            stacks = [stack for stack in stacks if stack.trainer]
        return self._open("framework", *(stack.name for stack in stacks))

    def _splits(self, framework: str) -> Iterator[Layout]:
        unsplit, d, s, stack = Layout(framework, "", 1, 1), self.decoder, self.full, self._stack(framework)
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
        for tp, pp, cp, ep in product(
            *(self._open(name, *(each for each in counts if each <= most[name])) for name in most)
        ):
            if self.gpus % (tp * pp * cp) or self.gpus // pp % ep or (pp == 1 and needs_pipeline):
                continue
            if d is None:  # a trace that cannot be split so is refused when it is bounded
                yield unsplit._replace(tp=tp, pp=pp, ep=ep)
                continue
            usual = stack.sequence_parallels[: 1 if d.experts else None]
            sequences = self._open("sequence_parallel", *usual) if tp > 1 else [False]
            overlaps = self._open("tp_overlap", *stack.tp_overlaps) if tp > 1 else [False]
            for sequence, overlap in product(sequences, overlaps):
                split = Split(
                    tensor=tp, sequence_parallel=sequence, tensor_overlap=overlap, context=cp, expert=ep
                )
                try:
                    check_split(d, self.length, split)
                except InputError:
                    continue
                degrees: dict[str, Any] = {
                    "tp": tp,
                    "pp": pp,
                    "cp": cp,
                    "ep": ep,
                    "sequence_parallel": sequence,
                }
                if not refusal(replace(self.full, framework=framework, pp_schedule=None, **degrees)):
                    yield unsplit._replace(tp_overlap=overlap, **degrees)

    def _strategies(self, split: Layout) -> Sequence[str]:
        stack = self._stack(split.framework)
        usual = stack.strategies if self.full.is_language or stack.engine == "zero" else _PLAIN_STRATEGIES
        if self.gpus == 1:  # only FSDP's offload makes a difference
            return self._open("strategy", *dict.fromkeys((self.full.strategy, *{"fsdp"} & {*usual})))
        if "strategy" in self.choices:
            any_framework = len(self._frameworks()) == 1
            return [each for each in self.choices["strategy"] if any_framework or each in usual]
        if not self.decoder:
            return (*usual, *["dp"] * (self.full.nodes == 1 and split.tp * split.pp * split.ep == 1))
        if split.tp * split.pp == self.gpus:  # there is nothing to join
            return usual[:1]
        if "weights" in STRATEGIES[usual[0]].shards and split.tp * split.pp * split.cp * split.ep > 1:
            return usual[: 1 if split.pp > 1 else 2]  # a pipeline keeps its weights gathered either way
        return usual

    def _micro_batches(self, share: int, split: Layout) -> Iterator[int]:
        """Of a replica's share of the global batch."""
        if not self.setup.trace.batch_known:
            yield self.full.batch_per_gpu or 1
            return
        most = share
        if self.decoder:  # what is sent for every micro-batch keeps getting cheaper for longer
            resends = split.pp == 1 and "gradients" in STRATEGIES[split.strategy].shards
            most = max(
                1,
                _LARGEST_ACTIVATION * split.cp * (4 if resends else 1) // (self.length * self.decoder.hidden),
            )
        for size in self._open("batch_per_gpu", *(each for each in divisors(share) if each <= most)):
            count, left = divmod(share, size)
            if not left and count <= MAX_ACCUMULATION and count in self._open("accumulation", count):
                yield size

    def children(self, layout: Layout) -> Iterator[Layout]:
        """For a layout whose `recompute` is undecided: that comes last."""
        if layout.offload is None:
            return self._joinings(layout)
        if layout.pp > 1 and layout.pp_schedule is None:
            return self._schedules(layout)
        losses = (
            self._open("fused_loss", *self._stack(layout.framework).fused_losses) if self.decoder else [None]
        )
        least = self.recomputations(layout.framework)[0]
        return (layout._replace(recompute=least, fused_loss=fused) for fused in losses)

    def leaves(self, layouts: Iterable[Layout]) -> Iterator[Layout]:
        """Every whole layout under these."""
        for layout in layouts:
            yield from [layout] * bool(layout.recompute)
            yield from self.leaves(self.heavier(layout) if layout.recompute else self.children(layout))

    def heavier(self, layout: Layout) -> list[Layout]:
        """The same with the next more recomputation. That only adds time, so it is for a layout that does not fit."""
        kinds = self.recomputations(layout.framework)
        later = kinds[kinds.index(layout.recompute) + 1 :] if layout.recompute else ()
        return [layout._replace(recompute=recompute) for recompute in later[:1]]

    def _recomputations(self, framework: str) -> Sequence[str]:
        usual = self._stack(framework).recomputations if self.full.is_language else RECOMPUTE
        return sorted(self._open("recompute", *usual), key=RECOMPUTE.index)

    def _joinings(self, layout: Layout) -> Iterator[Layout]:
        options = strategy_kind(layout.strategy, layout.framework if self.decoder else "").options()
        stage, node = self.gpus // layout.pp, self.setup.job.machine.node_gpus
        hybrid = ["hybrid"] * (stage > node > layout.tp * layout.cp and stage % node == 0)
        shardings = self._open("sharding", "full", *hybrid) if "sharding" in options else [None]
        # Only Megatron does not overlap by default.
        late = [False] * (options.get("overlap") is False)
        early = [True] * (stage > layout.tp or not late)
        overlaps = self._open("overlap", *late, *early) if "overlap" in options else [None]
        usual = self._stack(layout.framework).offloads if STRATEGIES[layout.strategy].shards else OFFLOAD[:1]
        offloads = self._open("offload", *(usual if self.full.is_language else OFFLOAD))
        if "weights" not in STRATEGIES[layout.strategy].shards:
            offloads = [each for each in offloads if each != "all"]
        elif self.gpus == 1 and layout.strategy != self.full.strategy:
            offloads = [each for each in offloads if each == "all"]
        for sharding, overlap, offload in product(shardings, overlaps, offloads):
            yield layout._replace(sharding=sharding, overlap=overlap, offload=offload)

    def _schedules(self, layout: Layout) -> Iterator[Layout]:
        """GPipe has 1F1B's bubble and needs more memory. The floors cannot rank a trace's looped schedules."""
        looped = ["interleaved"] + ["zero-bubble"] * self._stack(layout.framework).zero_bubble
        usual = ["1f1b", *looped * bool(self.decoder or self.asked.virtual_stages)]
        rounds = round_size(layout.pp, layout.accumulation) or 0
        loops = rounds >= layout.pp or (rounds > 0 and "pp_schedule" in self.choices)
        loops &= rounds == layout.pp or not self._stack(layout.framework).limits.whole_rounds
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
        even = layers % stages == 0 and not self._stack(layout.framework).counts_ends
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
            if len(self._frameworks()) == 1:  # unless it is named, a plain program runs the model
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
