"""The changes to a language model's layout that promise to speed it up, judged by their bounds alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from emulator.common.errors import InputError
from emulator.prediction.predict import Prediction
from emulator.studies.layouts.bounds import Bounds
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.space import Space, around

Promise = tuple[float, dict[str, Any]]
"""The share of the step that some changes may save."""
_KINDS = (
    "strategy",
    "sharding",
    "recompute fused_loss",
    "offload recompute",
    "batch_per_gpu accumulation",
    "overlap",
    "fused_loss",
    "tp_overlap sequence_parallel",
    "virtual_stages pp_schedule",
)
"""The field that a kind of change is about, and then another that may have to follow."""


def _forms(p: Prediction, own: Layout, fields: list[str]) -> list[Layout]:
    space = around(p.asked, own, fields, p.estimate.setup)
    # The bounds do not see where small micro-batches wait for the host.
    forms = (
        form for form in space.leaves(space.roots()) if 0.5 <= form.batch_per_gpu / own.batch_per_gpu <= 8
    )
    return [form for form in forms if getattr(form, fields[0]) != getattr(own, fields[0])]


def promises(p: Prediction) -> Iterator[Promise]:
    """The best form of each kind that is not sure to run out of memory."""
    setup, s = p.estimate.setup, p.estimate.setup.scenario
    own, bounds = Layout.of(s), Bounds(Space(p.asked, setup=setup))
    now = bounds.of(own).seconds

    def gain(layout: Layout, bounds: Bounds = bounds) -> float:
        with suppress(InputError):
            if (bound := bounds.of(layout)).bytes <= bounds.usable:
                return (now - bound.seconds) / p.step_seconds
        return 0.0

    for kind in _KINDS:
        gains = {form: saved for form in _forms(p, own, kind.split()) if (saved := gain(form)) > 0}
        # A form that needs a second change is only for where the others do not fit.
        plain = {each: saved for each, saved in gains.items() if each.fused_loss == own.fused_loss} or gains
        # The plainest comes first, and a later one must add something to be worth it.
        if layout := next((each for each in plain if plain[each] > 0.8 * max(plain.values())), None):
            yield plain[layout], bounds.space.changes(layout)
    if s.attention == "unfused" and not p.asked.attention:  # transformers' default for this model
        yield (
            gain(own, Bounds(Space(replace(p.asked, attention="flash"), setup=setup))),
            {"attention": "flash"},
        )
    if s.compile == "no":
        yield gain(own, Bounds(Space(replace(p.asked, compile="yes"), setup=setup))), {"compile": "yes"}
