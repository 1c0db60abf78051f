"""The layout to recommend for one job on one machine, and the best of the other kinds."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import attrgetter

from emulator.prediction.estimate import Estimate
from emulator.prediction.intervals import Uncertainty, link_spreads
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.scenario.fields import Scenario
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.preference import preferred
from emulator.studies.layouts.search import THOROUGH, Found, Search
from emulator.studies.layouts.space import Space

_MOST_OTHERS = 4
_REACH = 1.5
"""A layout that takes this many times as long as the best is no alternative."""
_DOUBT = 0.1
_STOPPED_EARLY = (
    "The search stopped early, and a faster layout may exist. Give --framework or --tp to narrow it."
)


def best_prediction(scenario: Scenario) -> Prediction:
    """Predicts the layout to recommend, or if none fits, the scenario as it is."""
    search = Search(space := Space(scenario), THOROUGH)
    space.setup.require_memory()
    if fastest := search.fastest():
        doubts = (_STOPPED_EARLY,) * (search.promised < (1 - _DOUBT) * fastest.seconds)
        p = predict_scenario(replace(space.asked, **space.changes(search.choice(fastest).layout)))
        p = replace(p, warnings=(*p.warnings, *doubts))
    else:
        search.check_possible()
        p = predict_scenario(scenario)
        p = replace(p, warnings=("No layout fits in memory, so the default one is shown.",))
    searched = " ".join(name for name in Layout._fields if getattr(scenario, name) is None)
    return replace(p, basis={**p.basis, "searched": searched})


def ranking(search: Search) -> tuple[list[Found], Found | None, float]:
    """Layouts, the fastest first; the one to recommend; and a step that no layout of the space can beat."""
    if (fastest := search.fastest()) is None:
        return [], None, math.inf
    found = {own.layout: own for own in (fastest, search.choice(fastest))}

    def is_new(layout: Layout) -> bool:
        # Offloading is no use to what fits without.
        useless = fastest.layout.offload == "none" != layout.offload
        return not useless and all(layout.family != other.family for other in found)

    for _ in range(_MOST_OTHERS):
        costly = len(found) > 1 and search.spent > 3 * search.effort
        if costly or not (other := search.fastest(_REACH * fastest.seconds, is_new)):
            break
        found[other.layout] = other
    ranked = sorted(found.values(), key=attrgetter("seconds"))
    return ranked, preferred(ranked, attrgetter("merits")), search.least_seconds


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
