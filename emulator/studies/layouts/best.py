"""The layout to recommend for one job on one machine, and the best of the other kinds."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import attrgetter

from emulator.prediction.estimate import Estimate
from emulator.prediction.intervals import Uncertainty, link_spreads
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import is_costly
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import preferred
from emulator.studies.layouts.search import Found, Search
from emulator.studies.layouts.space import Space

FASTEST_EFFORT, SIMPLER_EFFORT, OTHER_EFFORT = 9_000, 4_000, 1_200
"""In the units of `effort_of`: about ten thousand a second."""
MOST_OTHERS = 4
_REACH = 1.5
"""A layout that takes this many times as long as the best is no alternative."""
_DOUBT = 0.1
_STOPPED_EARLY = (
    "The search stopped early, and a faster layout may exist. Give --framework or --tp to narrow it."
)


def _in_doubt(search: Search, found: Found) -> bool:
    return search.promised < (1 - _DOUBT) * found.seconds


def _fastest(search: Search, limit: float = math.inf) -> Found | None:
    """It tries harder where much may be left to gain, as where the host or shared links loosen the bounds."""
    found = search.fastest(FASTEST_EFFORT, limit)
    if found and _in_doubt(search, found):
        return search.fastest(3 * FASTEST_EFFORT, found.seconds) or found
    return found


def recommended(search: Search, limit: float = math.inf) -> Found | None:
    fastest = _fastest(search, limit)
    return fastest and search.choice(fastest, SIMPLER_EFFORT)[0]


def best_prediction(scenario: Scenario) -> Prediction:
    """If no layout fits, that of the scenario as it is."""
    search = Search(space := Space(scenario))
    space.setup.require_memory()
    if fastest := _fastest(search):
        doubts = (_STOPPED_EARLY,) * _in_doubt(search, fastest)
        found = search.choice(fastest, SIMPLER_EFFORT)[0]
        p = predict_scenario(replace(space.asked, **space.changes(found.layout)))
        p = replace(p, warnings=(*p.warnings, *doubts))
    else:
        search.check_possible()
        p = predict_scenario(scenario)
        p = replace(p, warnings=("No layout fits in memory, so the default one is shown.",))
    searched = " ".join(name for name in Layout._fields if getattr(scenario, name) is None)
    return replace(p, basis={**p.basis, "searched": searched})


def ranking(search: Search) -> tuple[list[Found], Found | None, float]:
    """Layouts, the fastest first; the one to recommend; and a step that no layout of the space can beat."""
    if (fastest := _fastest(search)) is None:
        return [], None, math.inf
    floor = min(search.unexplored, fastest.seconds)
    found = {own.layout: own for own in (fastest, search.choice(fastest, SIMPLER_EFFORT)[0])}

    def is_new(layout: Layout) -> bool:
        if layout.offload not in (None, fastest.layout.offload):  # it is no use to what fits without
            return False
        return all(layout.family != each.family for each in found)

    for _ in range(MOST_OTHERS - 2 * is_costly(fastest.estimate.setup.job)):
        if (other := search.fastest(OTHER_EFFORT, _REACH * fastest.seconds, is_new)) is None:
            break
        found[other.layout] = other
    ranked = sorted(found.values(), key=attrgetter("seconds"))
    return ranked, preferred(ranked, attrgetter("merits")), min(floor, ranked[0].seconds)


def rough_uncertainty(estimate: Estimate) -> Uncertainty:
    """From the critical path alone, which is enough to compare layouts and takes no simulation."""
    setup, spread = estimate.setup, estimate.setup.constants.spread
    link, network = link_spreads(setup)
    spreads = {"compute": setup.device_spread, "host": setup.host_spread, "link": link, "network": network}
    effects = {}
    for name, own in spreads.items():
        share = estimate.resources.get(name, 0.0) / estimate.step_seconds
        effects[name] = math.log1p(share * math.expm1(-own)), math.log1p(share * math.expm1(own))
    return Uncertainty(effects, spread["floor"], spread["multiplier"])
