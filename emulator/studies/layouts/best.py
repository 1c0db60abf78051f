"""The layout to recommend for one job on one machine, and the best of the other kinds."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter

from emulator.prediction.predict import Prediction, predict_scenario
from emulator.scenario.fields import Scenario
from emulator.studies.layouts.layout import Layout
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
        answer = predict_scenario(search.choice(fastest).asked)
        warnings = (*answer.warnings, *doubts)
    else:
        search.check_possible()
        answer = predict_scenario(scenario)
        warnings = ("No layout fits in memory, so the default one is shown.",)
    searched = " ".join(name for name in Layout._fields if getattr(scenario, name) is None)
    return replace(answer, warnings=warnings, basis={**answer.basis, "searched": searched})


def ranking(search: Search) -> list[Found]:
    """Gives the fastest layout, the one to recommend and the best of a few other families, the fastest first."""
    if (fastest := search.fastest()) is None:
        return []
    found = {own.layout: own for own in (fastest, search.choice(fastest))}

    def is_new(layout: Layout) -> bool:
        useless = fastest.layout.offload == "none" != layout.offload  # it is no use to what fits without
        return not useless and all(layout.family != other.family for other in found)

    enough = search.spent + 4 * search.effort
    for _ in range(_MOST_OTHERS):
        # Where simulations are long, one alternative has to do.
        costly = search.spent > enough or max(map(search.effort_of, found)) > search.effort
        if (costly and len(found) > 1) or not (other := search.fastest(_REACH * fastest.seconds, is_new)):
            break
        found[other.layout] = other
    return sorted(found.values(), key=attrgetter("seconds"))
