"""`plan` without prices: the fastest layouts for a job on the machine that its fields name."""

from __future__ import annotations

from dataclasses import replace

from emulator.common.errors import InputError
from emulator.common.units import split_money
from emulator.prediction.predict import rent
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.sources import Progress
from emulator.studies.layouts import best, fit
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.search import THOROUGH, Found, Search
from emulator.studies.layouts.space import Space
from emulator.studies.plan.result import Layouts, Limits, Option, Plan, real_seconds
from emulator.studies.plan.space import Axes

_EFFORT = 3 * THOROUGH


def _space(axes: Axes, limits: Limits) -> Space:
    """A list narrows a field of the layout to its values."""
    for name, value in {"deadline": limits.deadline_seconds, "budget": limits.budget}.items():
        if value is not None:
            raise InputError(
                "chooses between machines, so it needs their prices. Add --prices FILE.", flag(name)
            )
    if limits.max_global_batch:
        raise InputError(
            "is for --prices. Without them the global batch is fixed: use --global-batch.",
            "--max-global-batch",
        )
    lists = {
        name: [value for value in values if value is not None]
        for name, values in axes.items()
        if len(values) > 1
    }
    for name in lists:
        if name not in Layout._fields:
            raise InputError(
                "takes one value without --prices. To compare several, use `sweep --best`.", flag(name)
            )
    return Space(Scenario(**{name: values[0] for name, values in axes.items() if name not in lists}), lists)


def search_layouts(axes: Axes, limits: Limits, progress: Progress | None = None) -> Plan:
    space = _space(axes, limits)
    space.setup.require_memory()
    search = Search(
        space, THOROUGH, on_effort=progress and (lambda spent: progress(min(spent, _EFFORT), _EFFORT))
    )
    ranked, chosen, least = best.ranking(search)
    larger = None
    if not chosen:
        search.check_possible()
        larger = fit.on_more_gpus(space.asked, space.full, any_layout=True)
    machine = space.setup.job.workload.gpu.label

    def option(found: Found) -> Option:
        scenario = replace(space.asked, **space.changes(found.layout))
        seconds = real_seconds(scenario, found.estimate)
        return Option(
            machine, space.gpus, seconds, rent(space.full, seconds) or 0.0, scenario, found.estimate
        )

    options = {each.layout: option(each) for each in ranked}
    return Plan(
        recommended=options[chosen.layout] if chosen else None,
        safe=None,
        too_close=tuple(options[option.layout] for option in ranked if chosen and _too_close(option, chosen)),
        frontier=tuple(options.values()),
        options=tuple(options.values()),
        left_out=dict(+search.left_out),
        limits=limits,
        currency=split_money(space.full.price or 0)[1],
        note="",
        varied=(),
        layouts=Layouts(
            replace(space.full, global_batch=space.global_batch),
            space.asked.global_batch not in (None, space.global_batch),
            search.considered,
            len(search.simulated),
            least if chosen else None,
            larger and larger.changes,
        ),
    )


def _too_close(other: Found, chosen: Found) -> bool:
    """Whether the interval of the ratio of their steps takes in 1."""
    unsure = best.rough_uncertainty(other.estimate).relative_to(best.rough_uncertainty(chosen.estimate))
    return other is not chosen and unsure.interval(other.seconds / chosen.seconds)[0] < 1
