"""The layouts that a question leaves open, as a tree.

A root has a framework, a strategy and a split of each layer. The levels below it decide the pipeline's ranks and the
sharding, then the micro-batch, then the pipeline's schedule, and last the details.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from typing import Any

from emulator.common.errors import InputError
from emulator.frameworks import FRAMEWORKS, Framework, framework_of
from emulator.models.decoders.build import check_split
from emulator.parallel.split import Split
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.resolve import resolve
from emulator.prediction.setup import Setup
from emulator.scenario.completed import DEGREES, Completed
from emulator.scenario.defaults import STRATEGY_OPTIONS, complete
from emulator.scenario.fields import Scenario
from emulator.scenario.kinds import MAX_ACCUMULATION
from emulator.scenario.language import refusal
from emulator.scenario.model import model_of
from emulator.strategies.registry import STRATEGIES, strategy_kind
from emulator.strategies.schedules import round_size
from emulator.studies.layouts.layout import Layout
from emulator.trace.blocks import repeated_blocks
from emulator.trace.inputs import parse_input

RECOMPUTE, OFFLOAD = ("none", "selective", "full"), ("none", "optimizer", "all")
"""Each saves more memory than the one before, and takes longer."""
_PLAIN_STRATEGIES = ("ddp", "zero1", "zero2", "fsdp")
_STAGES_PER_RANK = {"1f1b": 1, "gpipe": 1, "dualpipe-v": 2}
_MOST_VIRTUAL_STAGES = _MOST_TENSOR_RANKS = 8
_LEAST_CONTEXT_TOKENS, _LEAST_WITH_EXPERTS = 512, 2048
"""These are for one context rank. A model with experts has far more splits to try, so it has fewer of these."""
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

    def __init__(
        self, asked: Scenario, choices: Mapping[str, Any] | None = None, setup: Setup | None = None
    ) -> None:
        self.asked = asked = pin_baseline(asked)
        given = {name: (value,) for name, value in asked.given().items()}
        if asked.offload:  # offloaded activations stay as they are, whatever else is offloaded
            given["offload"] = (asked.offloaded_state,)
        if asked.pp_schedule == "1f1b" and (asked.virtual_stages or 1) > 1:
            given["pp_schedule"] = ("interleaved",)
        self.choices = {name: values for name, values in {**given, **(choices or {})}.items() if values}
        self.decoder, self._can_split = model_of(asked).decoder, cache(self._is_possible)
        # What the question says of these may only make sense with a split or strategy that is still to be found.
        pending = ["pp_schedule", "virtual_stages", "global_batch"] * bool(self.decoder)
        plain = asked.updated(offload=None, **dict.fromkeys(pending))
        self.setup = setup or resolve(plain)
        self.full, self.machine = self.completed(plain), self.setup.job.machine
        self.gpus, self.length = self.machine.gpus, parse_input(self.full.input).size if self.decoder else 1

    @classmethod
    def around(cls, asked: Scenario, own: Layout, opened: Iterable[str], setup: Setup | None) -> Space:
        """Gives the part of the space in which only the `opened` fields differ from a layout."""
        pinned = {name: (value,) for name, value in own.decided().items()}
        return cls(asked, pinned | dict.fromkeys(opened), setup)

    def framework_spec(self, layout: Layout) -> Framework:
        return framework_of(layout.framework, self.full.torch)

    def completed(self, scenario: Scenario) -> Completed:
        return complete(scenario, self.setup.scenario.sources)

    @cached_property
    def global_batch(self) -> int:
        """This is as asked, if a layout divides it. Otherwise it is what `predict` would take, in equal shares."""
        if (asked := self.asked.global_batch) and any(self._stems(asked)):
            return asked
        usual = self.completed(self.asked).global_batch
        return usual if any(self._stems(usual)) else -(-usual // self.gpus) * self.gpus

    # The tree.

    def roots(self) -> list[Layout]:
        return self._under[None]

    @cached_property
    def _under(self) -> dict[Layout | None, list[Layout]]:
        """Gives each root's children. A split goes under that of half its degree, which takes less GPU time."""
        under: dict[Layout | None, list[Layout]] = defaultdict(list)
        for stem in self._stems(self.global_batch):
            under[stem.root] += self._joinings(stem)
        for root in list(filter(None, under)):
            halves = root._replace(cp=root.cp // 2), root._replace(tp=root.tp // 2)
            under[next((half for half in halves if self.decoder and half in under), None)].append(root)
        return under

    def largest_batch(self, layout: Layout) -> int:
        """Gives the largest micro-batch under a branch's root, on as many context ranks."""
        own = (child for child in self._under[layout.root] if child.cp == layout.cp)
        return max(
            (child.batch_per_gpu if child.offload else self.largest_batch(child) for child in own),
            default=1,
        )

    def children(self, layout: Layout) -> Iterable[Layout]:
        """A whole layout has none. Children have the least offload and recomputation: `heavier` has more."""
        if layout.offload is None:
            return self._under[layout]
        if layout.recompute is None:
            return self._batches(layout._replace(recompute=self.recomputations(layout)[0]), self.global_batch)
        if layout.pp > 1 and layout.pp_schedule is None:
            return self._schedules(layout)
        undecided = {
            name: values for name, values in self._details(layout).items() if getattr(layout, name) is None
        }
        ways = (dict(zip(undecided, values, strict=True)) for values in product(*undecided.values()))
        return [layout.but(**way) for way in ways if way]

    def is_whole(self, layout: Layout) -> bool:
        scheduled = layout.recompute and (layout.pp == 1 or layout.pp_schedule)
        return bool(scheduled) and all(getattr(layout, name) is not None for name in self._details(layout))

    def heavier(self, layout: Layout) -> list[Layout]:
        """Gives the same with more recomputation or offload. Both only add time, so they are for want of memory."""
        kinds, offloads = self.recomputations(layout), self._offloads(layout)
        later = kinds[kinds.index(layout.recompute) + 1 :] if layout.recompute else ()
        found = [layout._replace(recompute=recompute) for recompute in later[:1]]
        if layout.recompute in (None, kinds[0]) and layout.offload == "none":
            found += [layout._replace(offload=offload) for offload in offloads[1:]]
        return found

    def spread(self, layout: Layout) -> list[Layout]:
        """Gives the same on twice the context ranks, with twice the samples. It is slower, but may hold less."""
        twice = layout._replace(cp=2 * layout.cp, batch_per_gpu=2 * layout.batch_per_gpu)
        tried = (child for children in self._under.values() for child in children if child.offload)
        exists = any(child.family == twice.family for child in tried)
        return [twice] * (exists and not self.choices.keys() & {"cp", "batch_per_gpu"})

    def leaves(self, layouts: Iterable[Layout]) -> Iterator[Layout]:
        """Gives every whole layout under these."""
        for layout in layouts:
            whole = self.is_whole(layout)
            yield from [layout] * whole
            yield from self.leaves(self.heavier(layout) if whole else self.children(layout))

    # The values of each field.

    def _open(self, name: str, *usual: Any) -> Sequence[Any]:
        values: Sequence[Any] = self.choices.get(name, usual)
        return values

    def _stems(self, global_batch: int) -> Iterator[Layout]:
        """Gives each framework, split and strategy that can take the batch, with its largest micro-batch."""
        # A strategy must have every option that the question sets and the search does not vary.
        chosen = len(self._open("strategy")) != 1
        needed = {
            name
            for name, usual in STRATEGY_OPTIONS.items()
            if chosen and getattr(self.asked, name) not in (None, usual) and len(self._open(name)) < 2
        }
        for split in (split for framework in self._frameworks for split in self._splits(framework)):
            for stem in (split._replace(strategy=strategy) for strategy in self._strategies(split)):
                if not needed or needed <= self._options(stem).keys():
                    yield from self._batches(stem, global_batch)[-1:]

    @cached_property
    def _frameworks(self) -> Sequence[str]:
        if not self.decoder or self.gpus == 1 or self.asked.strategy == "dp":
            return self._open("framework", self.full.framework)
        specs = [spec for name in FRAMEWORKS if (spec := framework_of(name, self.full.torch)).searched]
        if self.full.tuning == "qlora" or self.decoder.stored:  # only PEFT and torchao take quantised weights
            specs = [spec for spec in specs if spec.adapters != "own"]
        if self.asked.is_split or self.full.objective == "dpo":  # Trainer has the loop of DPO, and no splits
            specs = [spec for spec in specs if spec.trainer != self.asked.is_split]
        return self._open("framework", *(spec.name for spec in specs))

    def _splits(self, framework: str) -> Iterator[Layout]:
        full, trace, spec = self.full, self.setup.trace, framework_of(framework, self.full.torch)
        # Trainer has no keys for most splits. A model that is not written follows it only if it is named.
        whole = bool(spec.trainer and (self.decoder or self.asked.framework))
        whole |= trace.family != "transformer" or trace.origin == "imported" or bool(trace.measurements)
        counts = [1] if whole or full.method or full.schedule else divisors(self.gpus)
        tokens = _LEAST_WITH_EXPERTS if full.experts else _LEAST_CONTEXT_TOKENS
        most = {
            "tp": min(self.machine.node_gpus, full.kv_heads or _MOST_TENSOR_RANKS),
            "pp": min(full.layers or len(repeated_blocks(trace)) or 1, 256),
            "cp": max(1, self.length // tokens * (full.attention == "flash")),
            "ep": full.experts or 1,
        }
        schedule = self.asked.pp_schedule or (self.asked.virtual_stages or 1) > 1
        needs_pipeline = schedule and "pp" not in self.choices
        sequences = self._open("sequence_parallel", *spec.sequence_parallels[: 1 if full.experts else None])
        degrees = (self._open(name, *(count for count in counts if count <= most[name])) for name in most)
        for tp, pp, cp, ep in product(*degrees):
            expert_ranks = ep * (self.asked.etp or 1) if ep > 1 else 1
            if self.gpus % (tp * pp * cp) or self.gpus // pp % expert_ranks or (pp == 1 and needs_pipeline):
                continue
            if not self.decoder:  # a trace that cannot be split so is refused when it is bounded
                yield Layout(framework, "", 1, 1, tp, pp, 1, ep)
                continue
            for sequence in sequences if tp > 1 else [False]:
                split = Layout(framework, "", 1, 1, tp, pp, cp, ep, sequence)
                if self._can_split(split._replace(pp=min(pp, 2))):
                    yield self._with_forced(split)

    def _is_possible(self, layout: Layout) -> bool:
        assert self.decoder
        sequence, overlap = bool(layout.sequence_parallel), all(self._details(layout)["tp_overlap"])
        split = Split(
            tensor=layout.tp,
            sequence_parallel=sequence,
            tensor_overlap=overlap,
            context=layout.cp,
            expert=layout.ep,
        )
        try:
            check_split(self.decoder, self.length, split)
        except InputError:
            return False
        fields = {name: getattr(layout, name) for name in ("framework", "sequence_parallel", *DEGREES)}
        return not refusal(self.full.updated(pp_schedule=None, **fields))

    def _strategies(self, split: Layout) -> Sequence[str]:
        spec = self.framework_spec(split)
        usual = spec.strategies if self.full.is_language or spec.engine == "zero" else _PLAIN_STRATEGIES
        if self.gpus == 1:  # only FSDP's offload makes a difference
            return self._open("strategy", *dict.fromkeys((self.full.strategy, *{"fsdp"} & {*usual})))
        if "strategy" in self.choices:
            return [name for name in self.choices["strategy"] if name in usual or len(self._frameworks) == 1]
        if not self.decoder:
            return (*usual, *["dp"] * (self.full.nodes == 1 and max(split.degrees) == 1))
        if split.tp * split.pp == self.gpus:  # there is nothing to join
            return usual[:1]
        if "weights" in STRATEGIES[usual[0]].shards and max(split.degrees) > 1:
            return usual[: 1 if split.pp > 1 else 2]  # a pipeline keeps its weights gathered either way
        return usual

    def _options(self, layout: Layout) -> dict[str, Any]:
        return strategy_kind(layout.strategy, layout.framework if self.decoder else "").options()

    def _batches(self, layout: Layout, global_batch: int) -> list[Layout]:
        """Gives each way to cut a replica's share of the global batch, the smallest micro-batch first."""
        share, left = divmod(global_batch, self.gpus // (layout.tp * layout.pp * layout.cp))
        if left:
            return []
        if not self.setup.trace.batch_known:
            size = self.full.batch_per_gpu
            return [layout._replace(batch_per_gpu=size, accumulation=share // size)]
        sizes = divisors(share)
        if self.decoder:  # what is sent for every micro-batch keeps getting cheaper for longer
            resends = layout.pp == 1 and "gradients" in STRATEGIES[layout.strategy].shards
            most = (
                _LARGEST_ACTIVATION * layout.cp * (4 if resends else 1) // (self.length * self.decoder.hidden)
            )
            sizes = [size for size in sizes if size <= max(most, 1)]
        # Two context ranks on two samples do what two replicas do on one each, and send more. See `spread`.
        if "cp" not in self.choices:
            sizes = [size for size in sizes if math.gcd(size, layout.cp) == 1]
        cuts = (
            (size, share // size) for size in sorted(self._open("batch_per_gpu", *sizes)) if share % size == 0
        )
        return [
            layout._replace(batch_per_gpu=size, accumulation=count)
            for size, count in cuts
            if count <= MAX_ACCUMULATION and count in self._open("accumulation", count)
        ]

    def _joinings(self, stem: Layout) -> Iterator[Layout]:
        stage, node = self.gpus // stem.pp, self.machine.node_gpus
        hybrid = ["hybrid"] * (stage > node > stem.tp * stem.cp and stage % node == 0)
        shardings = self._open("sharding", "full", *hybrid) if "sharding" in self._options(stem) else [None]
        offloads = self._offloads(stem)  # which of the two kinds is the faster depends on the machine
        for sharding, offload in product(shardings, ["none"] if "none" in offloads else offloads):
            yield self._with_forced(stem._replace(sharding=sharding, offload=offload))

    def _offloads(self, layout: Layout) -> list[str]:
        shards = STRATEGIES[layout.strategy].shards
        usual = self.framework_spec(layout).offloads if shards else OFFLOAD[:1]
        offloads = self._open("offload", *(usual if self.full.is_language else OFFLOAD))
        possible: Sequence[str] = OFFLOAD if "weights" in shards else OFFLOAD[:2]
        if "weights" in shards and self.gpus == 1 and layout.strategy != self.full.strategy:
            possible = OFFLOAD[2:]
        if self.full.optimizer == "muon":  # its matmuls on a CPU are not modelled
            offloads = [offload for offload in offloads if offload == "none"]
        return [offload for offload in possible if offload in offloads]

    def recomputations(self, layout: Layout) -> list[str]:
        kinds = self._open(
            "recompute", *(self.framework_spec(layout).recomputations if self.full.is_language else RECOMPUTE)
        )
        return [kind for kind in RECOMPUTE if kind in kinds]

    def _details(self, layout: Layout) -> dict[str, Sequence[bool]]:
        """Gives the values of each field that is decided last, and applies."""
        details = {}
        if layout.offload and (overlaps := self._options(layout).get("overlap")) is not None:
            # Only Megatron does not overlap by default, and overlap needs replicas.
            usual = {overlaps, overlaps or self.gpus > layout.tp * layout.pp}
            details["overlap"] = self._open("overlap", *sorted(usual))
        if self.decoder:
            hiding = (
                self._open("tp_overlap", *self.framework_spec(layout).tp_overlaps)
                if layout.tp > 1
                else [False]
            )
            details["tp_overlap"] = hiding if layout.sequence_parallel else [all(hiding)]
            details["fused_loss"] = self._open("fused_loss", *self.framework_spec(layout).fused_losses)
        return details

    def _with_forced(self, layout: Layout) -> Layout:
        """Decides the details that have only one value, so that the floors can count on it."""
        return layout.but(**{name: own[0] for name, own in self._details(layout).items() if len(own) == 1})

    def _schedules(self, layout: Layout) -> Iterator[Layout]:
        """GPipe has 1F1B's bubble and needs more memory. The floors cannot rank a trace's looped schedules."""
        spec = self.framework_spec(layout)
        named = "pp_schedule" in self.choices
        layers = self.full.layers or 0
        looped = ["interleaved", *["zero-bubble"] * spec.zero_bubble] * bool(
            self.decoder or self.asked.virtual_stages
        )
        rounds = round_size(layout.pp, layout.accumulation) or 0
        loops = rounds == layout.pp if spec.limits.whole_rounds else rounds >= (1 if named else layout.pp)
        for per_rank in self._open("virtual_stages", *range(1, _MOST_VIRTUAL_STAGES + 1)):
            # Many small stages only pay if they are equal. The embedding and the head may each count as a layer.
            stages = layout.pp * per_rank
            even = (layers + 2) % stages == 0 or (layers % stages == 0 and not spec.counts_ends)
            few = per_rank <= 2 and not 0 < layers < stages
            if stages <= layers + 2 if "virtual_stages" in self.choices else even or few:
                for schedule in self._open("pp_schedule", "1f1b", *looped):
                    fixed = _STAGES_PER_RANK.get(schedule)
                    if per_rank == (fixed or per_rank) and (
                        fixed == 1 or (loops and (per_rank > 1 or named))
                    ):
                        yield layout._replace(pp_schedule=schedule, virtual_stages=per_rank)

    # From a layout to a question.

    def scenario(self, layout: Layout) -> Scenario:
        asked, fields = self.asked, layout.decided()
        # A split that its framework refuses is still answered as hypothetical, so long as none is named.
        same = all(getattr(self.full, name) == fields[name] for name in ("framework", *DEGREES))
        refused = same and self.full.is_language and refusal(self.full)
        # Unless a framework is named, a plain program runs a model that is not written.
        if refused or (not self.decoder and len(self._frameworks) == 1):
            fields["framework"] = asked.framework
        if asked.offloads_activations:
            fields["offload"] = f"{layout.offload or 'none'}+activations".removeprefix("none+")
        if asked.global_batch:
            fields["global_batch"] = self.global_batch
        if not self.decoder:
            fields |= {name: None for name in DEGREES if fields[name] == 1 and getattr(asked, name) is None}
        return asked.updated(**fields)

    def changes(self, layout: Layout) -> dict[str, Any]:
        """Gives the fewest fields that turn the question into this layout."""
        scenario = self.scenario(layout)
        changes = {
            name: value for name, value in vars(scenario).items() if value != getattr(self.asked, name)
        }
        wanted = self.completed(scenario)
        for name in sorted(changes, key=lambda name: (name != "accumulation", name == "strategy")):
            others = {other: value for other, value in changes.items() if other != name}
            with suppress(InputError):
                changes = others if self.completed(self.asked.updated(**others)) == wanted else changes
        return changes
