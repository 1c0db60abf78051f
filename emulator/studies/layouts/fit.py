"""What would make a job fit in memory: first with its framework and split as they are, and then with others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import ne
from typing import Any, NamedTuple

from emulator.common.errors import InputError
from emulator.hardware.names import MAX_GPUS
from emulator.hardware.usual import usual_network, usual_node_gpus
from emulator.prediction.estimate import Estimate
from emulator.prediction.predict import Prediction
from emulator.prediction.resolve import Setup
from emulator.scenario.completed import Completed
from emulator.scenario.fields import Scenario
from emulator.scenario.nodes import node_sizes
from emulator.scenario.sources import calibration_of, gpu_named
from emulator.strategies.simulate import is_costly
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.search import QUICK, Filter, Found, Search
from emulator.studies.layouts.space import Space, around
from emulator.trace.inputs import parse_input

_REMEDIES = ("strategy", "batch_per_gpu", "sharding", "offload", "recompute", "fused_loss")
_MUCH_TRAFFIC, _WORTH_A_SPLIT = 0.25, 0.1
"""Shares of the step."""
_SHORTEST_SEQUENCE, _LONG_SEQUENCE = 256, 16_384
_MOST_DOUBLINGS = 7


class Remedy(NamedTuple):
    changes: dict[str, Any]
    estimate: Estimate


def _search(asked: Scenario, s: Completed, setup: Setup | None, offloads: bool = True) -> Search:
    """Keeps the framework and the split of `s`, the completed question."""
    own = Layout.of(s)
    kept = {"offload": not offloads, "fused_loss": own.fused_loss}
    opened = [name for name in (*_REMEDIES, "accumulation") if not kept.get(name)]
    return Search(around(asked, own, opened, setup), QUICK)


def _whole_search(asked: Scenario, s: Completed, setup: Setup | None = None) -> Search:
    """This is `plan`'s, but it may change the question's own batch, strategy and recomputation too.

    Each split has to be traced, so it leaves out those that seldom decide whether a job runs well.
    """
    choices: dict[str, Any] = dict.fromkeys(("strategy", "batch_per_gpu", "accumulation", "recompute"))
    choices |= {"offload": (s.offloaded_state,), "tp_overlap": (bool(s.tp_overlap),)}
    choices |= {"tp": (s.tp,)} if s.experts else {}
    if s.is_language and asked.sequence_parallel is None:
        choices["sequence_parallel"] = (True,)
    if s.is_language and parse_input(s.input).size < _LONG_SEQUENCE:
        choices["cp"] = (s.cp,)
    return Search(Space(asked, choices, setup), QUICK)


def _distance(layout: Layout, own: Layout) -> int:
    """Counts the fields to change. A branch has no micro-batch until it has a kind of recomputation."""
    changed = [name for name in _REMEDIES if getattr(layout, name) not in (None, getattr(own, name))]
    return len(changed) - ("batch_per_gpu" in changed and not layout.recompute)


def _best(search: Search, own: Layout, limit: float = math.inf, among: Filter | None = None) -> Found | None:
    fastest = search.fastest(limit, among)
    return fastest and search.choice(fastest, lambda way: _distance(way, own) + way.complexity, among)


def _remedy(search: Search, found: Found, first: dict[str, Any] | None = None) -> Remedy:
    return Remedy((first or {}) | search.space.changes(found.layout), found.estimate)


def ways_to_fit(p: Prediction) -> list[Remedy]:
    """The fastest that learns the same, and the fastest that offloads less, keeps the strategy or changes less."""
    setup = p.estimate.setup
    own, search = Layout.of(setup.scenario), _search(p.asked, setup.scenario, setup)
    if (best := _best(search, own)) is None:
        return []
    found, fewest = [_remedy(search, best)], _distance(best.layout, own)

    def is_modest(layout: Layout) -> bool:
        if best.layout.offload != own.offload:
            return True
        if best.layout.strategy != own.strategy:
            return layout.strategy == own.strategy
        return _distance(layout, own) < fewest

    # More offloading is far slower than anything that needs none.
    search = _search(p.asked, setup.scenario, setup, offloads=False)
    if not is_costly(setup.job) and (modest := _best(search, own, among=is_modest)):
        found.append(_remedy(search, modest))
    return found


def split_anew(p: Prediction, now: Estimate | None) -> list[Remedy]:
    """The best of all layouts, and the best that changes one degree, if they clearly beat `now`, the best so far.

    The search is slow, so it is made only where `now` offloads, waits long for traffic, or is None.
    """
    setup, limit = p.estimate.setup, math.inf
    if now:
        offloads = now.setup.scenario.offload != setup.scenario.offload
        if not offloads and (now.traffic_share < _MUCH_TRAFFIC or is_costly(now.setup.job)):
            return []
        limit = now.step_seconds * (1 - _WORTH_A_SPLIT)
    own, search = Layout.of(setup.scenario), _whole_search(p.asked, setup.scenario, setup)

    def is_modest(layout: Layout) -> bool:
        return sum(map(ne, layout.degrees, own.degrees)) == 1

    found = [best] if (best := _best(search, own, limit)) else []
    drastic = (
        best and best.layout.degrees != own.degrees and not (is_modest(best.layout) or is_costly(setup.job))
    )
    if drastic and (modest := _best(search, own, limit, is_modest)):
        found.append(modest)
    return [_remedy(search, way) for way in found]


def _compromises(p: Prediction) -> Iterator[list[dict[str, Any]]]:
    """Each kind, with its mildest form first."""
    s, trace = p.estimate.setup.scenario, p.estimate.setup.trace
    if s.tuning == "full" and s.optimizer in ("adam", "fused-adam"):
        yield [{"optimizer": "adam-8bit"}]
    if s.tuning != "qlora" and trace.family == "transformer" and s.stack.adapters != "own":
        yield [{"tuning": each} for each in ("lora", "qlora")[s.tuning == "lora" :]]
    if s.input and (shape := parse_input(s.input)).kind == "sequence":
        lengths = [shape.size // each for each in (2, 4) if shape.size // each >= _SHORTEST_SEQUENCE]
        yield [{"seq_len": each} if s.is_language else {"input": f"seq:{each}"} for each in lengths]
    if s.precision == "bf16-mixed" and s.tuning != "qlora" and p.job.workload.gpu.fp8_flops:
        yield [{"precision": "fp8"}]
    elif s.precision in ("default", "fp32", "tf32") and p.job.workload.gpu.half_flops:
        yield [{"precision": "bf16-mixed" if p.job.workload.gpu.bf16 else "amp"}]


def compromises(p: Prediction, to_beat: float) -> Iterator[Remedy]:
    """What changes the result, and with that fits without more offloading and beats a step of `to_beat`."""
    setup = p.estimate.setup
    s = setup.scenario
    for forms in _compromises(p):
        for change in forms:
            with suppress(InputError):  # such as LoRA on a model without the layers that it targets
                asked = p.asked.but(**change)
                search = _search(asked, s, setup, offloads=False)
                shorter = parse_input(asked.input).size / parse_input(s.input).size if asked.input else 1.0
                if found := _best(search, Layout.of(s), to_beat * shorter):
                    yield _remedy(search, found, change)
                    break


def on_more_gpus(asked: Scenario, s: Completed, any_layout: bool = False) -> Remedy | None:
    """The fewest GPUs, by doubling, that hold it without more offloading. `s` is the completed question."""
    gpus, gpu = s.gpus or 1, gpu_named(s.gpu or "", calibration=calibration_of(s))
    for count in (gpus << each for each in range(1, _MOST_DOUBLINGS + 1) if gpus << each <= MAX_GPUS):
        usual = usual_node_gpus(gpu, count)
        node = (
            node_sizes(s)[0]
            if s.nodes != 1 and (asked.nodes or asked.gpus_per_node)
            else max(gpus * (s.nodes == 1), usual)
        )
        sizes: dict[str, Any] = {"gpus": count}
        if count > node:
            sizes |= {"network": usual_network(gpu, node).name} if s.nodes == 1 and not asked.network else {}
            sizes |= {"nodes": -(-count // node)} if asked.nodes else {}
        implied = asked.gpus_per_node or (usual if count > node and not asked.nodes else None)
        if implied not in (None, min(node, count)):
            sizes["gpus_per_node"] = min(node, count)
        with suppress(InputError):  # such as a global batch that is too small for so many
            larger = replace(asked, **sizes)
            if any_layout:
                search = Search(Space(larger, {"offload": (s.offload,)}), QUICK)
            elif s.experts:  # which more GPUs do not hold unless they are spread
                search = _whole_search(larger, s)
            else:
                search = _search(larger, s, None, offloads=False)
            if found := _best(search, Layout.of(s)):
                return _remedy(search, found, sizes)
    return None
