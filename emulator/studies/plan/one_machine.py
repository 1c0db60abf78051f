"""`plan` without prices: the fastest layouts for a job on the machine that its fields name."""

from __future__ import annotations

import math
from operator import attrgetter

from emulator.common.errors import InputError
from emulator.common.progress import Progress
from emulator.common.units import split_money
from emulator.prediction.estimate import Estimate
from emulator.prediction.intervals import Uncertainty, link_spreads
from emulator.prediction.predict import rent
from emulator.scenario.fields import Scenario, flag
from emulator.studies.layouts.best import ranking
from emulator.studies.layouts.fit import on_more_gpus
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import preferred
from emulator.studies.layouts.search import THOROUGH, Found, Search
from emulator.studies.layouts.space import Space
from emulator.studies.plan.result import Layouts, Limits, Option, Plan
from emulator.studies.plan.space import Axes


def _space(axes: Axes, limits: Limits) -> Space:
    """A list narrows a field of the layout to its values."""
    for name, value in {"--deadline": limits.deadline_seconds, "--budget": limits.budget}.items():
        if value is not None:
            raise InputError("chooses between machines, so it needs their prices. Add --prices FILE.", name)
    if limits.max_global_batch:
        fix = "Without them the global batch is fixed: use --global-batch."
        raise InputError(f"is for --prices. {fix}", "--max-global-batch")
    lists = {name: [value for value in own if value is not None] for name, own in axes.items() if own[1:]}
    if other := next((name for name in lists if name not in Layout._fields), None):
        fix = "To compare several, use `sweep --best`."
        raise InputError(f"takes one value without --prices. {fix}", flag(other))
    return Space(Scenario(**{name: values[0] for name, values in axes.items() if name not in lists}), lists)


def search_layouts(axes: Axes, limits: Limits, progress: Progress | None = None) -> Plan:
    space = _space(axes, limits)
    space.setup.require_memory()
    # The bar cannot know where the search ends, so it slows as it fills.
    search = Search(space, THOROUGH, progress and (lambda spent: progress(spent, spent + THOROUGH)))
    ranked, chosen, larger = ranking(search), None, None
    if ranked:
        chosen = preferred(ranked, attrgetter("merits"))
    else:
        search.check_possible()
        larger = on_more_gpus(space.asked, space.full, any_layout=True)
    gpu, rate = space.setup.job.workload.gpu.label, rent(space.full, 1.0) or 0.0
    options = {
        found.layout: Option.of(gpu, rate, found.asked, found.estimate, searched=True) for found in ranked
    }
    return Plan(
        recommended=chosen and options[chosen.layout],
        too_close=tuple(options[found.layout] for found in ranked if chosen and _too_close(found, chosen)),
        frontier=tuple(options.values()),
        options=tuple(options.values()),
        left_out=dict(search.left_out),
        limits=limits,
        currency=split_money(space.full.price or 0)[1],
        layouts=Layouts(
            asked=space.full.updated(global_batch=space.global_batch),
            rounded=space.asked.global_batch not in (None, space.global_batch),
            considered=len(search.bounded),
            simulated=len(search.simulated),
            least_step_seconds=min(search.floors.values()) if chosen else None,
            more_gpus=larger and larger.changes,
        ),
    )


def _too_close(other: Found, chosen: Found) -> bool:
    """Tells whether the interval of the ratio of their steps takes in 1."""
    unsure = _rough_uncertainty(other.estimate).relative_to(_rough_uncertainty(chosen.estimate))
    return other is not chosen and unsure.interval(other.seconds / chosen.seconds)[0] < 1


def _rough_uncertainty(estimate: Estimate) -> Uncertainty:
    """Reads only the critical path, which is enough to compare layouts and takes no simulation."""
    setup, effects, (link, network) = estimate.setup, {}, link_spreads(estimate.setup)
    spreads = {"compute": setup.device_spread, "host": setup.host_spread, "link": link, "network": network}
    for name, own in spreads.items():
        share = estimate.resources.get(name, 0.0) / estimate.step_seconds
        effects[name] = math.log1p(share * math.expm1(-own)), math.log1p(share * math.expm1(own))
    return Uncertainty(effects, setup.constants.spread["floor"], setup.constants.spread["multiplier"])
