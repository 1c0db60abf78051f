"""What would make a job fit in memory: first with its framework and split as they are, and then with others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from operator import ne
from typing import Any, NamedTuple

from emulator.common.errors import InputError
from emulator.hardware.names import MAX_GPUS
from emulator.hardware.usual import usual_network, usual_node_gpus
from emulator.prediction.estimate import Estimate
from emulator.prediction.predict import Prediction
from emulator.prediction.setup import Setup
from emulator.scenario.completed import Completed
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import is_costly
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.search import QUICK, Filter, Found, Search
from emulator.studies.layouts.space import Space
from emulator.trace.inputs import parse_input, size_ratio

_REMEDIES = ("strategy", "batch_per_gpu", "sharding", "offload", "recompute", "fused_loss")
_SHORTEST_SEQUENCE, _LONG_SEQUENCE = 256, 16_384
_MOST_DOUBLINGS = 7


class Remedy(NamedTuple):
    changes: dict[str, Any]
    estimate: Estimate

    @classmethod
    def of(cls, found: Found, **first: Any) -> Remedy:
        """`first` are the changes that were made to the question before the search."""
        return cls(first | found.space.changes(found.layout), found.estimate)


def _near(asked: Scenario, full: Completed, setup: Setup | None, offloads: bool = False) -> Search:
    """Keeps the framework and the split of the completed question, and unless it `offloads`, its offload too."""
    own = Layout.of(full)
    kept = {"offload": not offloads, "fused_loss": own.fused_loss}
    opened = [name for name in (*_REMEDIES, "accumulation") if not kept.get(name)]
    return Search(Space.around(asked, own, opened, setup), QUICK)


def _wide(asked: Scenario, full: Completed, setup: Setup | None = None) -> Search:
    """This is `plan`'s search, but it may change the question's own batch, strategy and recomputation too.

    Each split has to be traced, so it leaves out those that seldom decide whether a job runs well.
    """
    choices: dict[str, Any] = dict.fromkeys(("strategy", "batch_per_gpu", "accumulation", "recompute"))
    choices |= {"offload": (full.offloaded_state,), "tp_overlap": (bool(full.tp_overlap),)}
    choices |= {"tp": (full.tp,)} if full.experts else {}
    if full.is_language and asked.sequence_parallel is None:
        choices["sequence_parallel"] = (True,)
    if full.is_language and parse_input(full.input).size < _LONG_SEQUENCE:
        choices["cp"] = (full.cp,)
    return Search(Space(asked, choices, setup), QUICK)


def _distance(layout: Layout, own: Layout) -> int:
    """Counts the fields to change. A branch has no micro-batch until it has a kind of recomputation."""
    changed = [name for name in _REMEDIES if getattr(layout, name) not in (None, getattr(own, name))]
    return len(changed) - ("batch_per_gpu" in changed and not layout.recompute)


def _best(
    search: Search, full: Completed, limit: float = math.inf, among: Filter | None = None
) -> Found | None:
    own, fastest = Layout.of(full), search.fastest(limit, among)
    return fastest and search.choice(
        fastest, among, lambda layout: _distance(layout, own) + layout.complexity
    )


def ways_to_fit(answer: Prediction) -> list[Remedy]:
    """Gives the fastest way that learns the same, and one that offloads less, keeps the strategy or changes less."""
    setup, full, own = answer.setup, answer.completed, Layout.of(answer.completed)
    if (best := _best(_near(answer.asked, full, setup, offloads=True), full)) is None:
        return []

    def is_modest(layout: Layout) -> bool:
        if best.layout.offload != own.offload:
            return True
        if best.layout.strategy != own.strategy:
            return layout.strategy == own.strategy
        return _distance(layout, own) < _distance(best.layout, own)

    modest = None if is_costly(answer.job) else _best(_near(answer.asked, full, setup), full, among=is_modest)
    return [Remedy.of(found) for found in (best, modest) if found]


def split_anew(answer: Prediction, limit: float) -> list[Remedy]:
    """Gives the best of all layouts, and the best that changes one degree, if their steps are under `limit`."""
    full, degrees = answer.completed, Layout.of(answer.completed).degrees
    if (best := _best(search := _wide(answer.asked, full, answer.setup), full, limit)) is None:
        return []

    def changed(layout: Layout) -> int:
        return sum(map(ne, layout.degrees, degrees))

    drastic = changed(best.layout) > 1 and not is_costly(answer.job)
    modest = _best(search, full, limit, lambda layout: changed(layout) == 1) if drastic else None
    return [Remedy.of(found) for found in (best, modest) if found]


def _compromises(answer: Prediction) -> Iterator[list[dict[str, Any]]]:
    """Gives each kind of compromise, with its mildest form first."""
    full, gpu = answer.completed, answer.job.workload.gpu
    if full.tuning == "full" and full.optimizer in ("adam", "fused-adam"):
        yield [{"optimizer": "adam-8bit"}]
    if (
        full.tuning != "qlora"
        and full.sources.trace.family == "transformer"
        and full.framework_spec.adapters != "own"
    ):
        yield [{"tuning": tuning} for tuning in ("lora", "qlora") if tuning != full.tuning]
    if full.input and (shape := parse_input(full.input)).kind == "sequence":
        lengths = [length for length in (shape.size // 2, shape.size // 4) if length >= _SHORTEST_SEQUENCE]
        yield [{"seq_len": length} if full.is_language else {"input": f"seq:{length}"} for length in lengths]
    if full.precision == "bf16-mixed" and full.tuning != "qlora" and gpu.fp8_flops:
        yield [{"precision": "fp8"}]
    elif full.precision in ("default", "fp32", "tf32") and gpu.half_flops:
        yield [{"precision": "bf16-mixed" if gpu.bf16 else "amp"}]


def compromises(answer: Prediction, limit: float) -> Iterator[Remedy]:
    """Gives what changes the result, and with that fits without more offloading, in a step under `limit`."""
    setup, full = answer.setup, answer.completed
    for forms in _compromises(answer):
        for change in forms:
            with suppress(InputError):  # such as LoRA on a model without the layers that it targets
                asked = answer.asked.but(**change)
                shorter = size_ratio(asked.input, full.input) if asked.input else 1.0
                if found := _best(_near(asked, full, setup), full, limit * shorter):
                    yield Remedy.of(found, **change)
                    break


def _grown(asked: Scenario, full: Completed, gpus: int) -> dict[str, Any]:
    """Gives the fields for the same kind of machine with more GPUs."""
    usual, sizes = usual_node_gpus(full.sources.gpu, gpus), dict[str, Any](gpus=gpus)
    node = max(full.gpus * (full.nodes == 1), usual)
    if full.nodes > 1 and (asked.nodes or asked.gpus_per_node):
        node = full.node_sizes[0]
    if gpus > node and full.nodes == 1 and not asked.network:
        sizes["network"] = usual_network(full.sources.gpu, node).name
    if gpus > node and asked.nodes:
        sizes["nodes"] = -(-gpus // node)
    implied = asked.gpus_per_node or (usual if gpus > node and not asked.nodes else None)
    return sizes if implied in (None, min(node, gpus)) else sizes | {"gpus_per_node": min(node, gpus)}


def on_more_gpus(asked: Scenario, full: Completed, any_layout: bool = False) -> Remedy | None:
    """Finds the fewest GPUs, by doubling, that hold the job without more offloading."""
    counts = (full.gpus << doublings for doublings in range(1, _MOST_DOUBLINGS + 1))
    for sizes in (_grown(asked, full, gpus) for gpus in counts if gpus <= MAX_GPUS):
        with suppress(InputError):  # such as a global batch that is too small for so many
            larger = asked.updated(**sizes)
            if any_layout:
                search = Search(Space(larger, {"offload": (full.offload,)}), QUICK)
            else:  # more GPUs do not hold experts unless they are spread
                search = (_wide if full.experts else _near)(larger, full, None)
            if found := _best(search, full):
                return Remedy.of(found, **sizes)
    return None
