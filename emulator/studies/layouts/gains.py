"""The changes to a language model's layout that promise to speed it up, judged by their floors alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from emulator.common.errors import InputError
from emulator.prediction.predict import Prediction
from emulator.studies.layouts.bounds import Bounds
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.space import Space

Promise = tuple[float, dict[str, Any]]
"""Some changes, after the share of the step that they may save."""


def _kinds(answer: Prediction, own: Layout) -> dict[tuple[str, ...], float]:
    """Gives each kind of change, as its field and any that may have to follow, and the most that it can save."""

    def share(*phases: str) -> float:
        return (
            sum(answer.phases[name].seconds for name in phases if name in answer.phases) / answer.step_seconds
        )

    joining = share("allreduce", "allgather", "reduce-scatter")
    return {
        ("strategy",): 1.0,
        ("sharding",): joining,
        ("recompute", "fused_loss"): share("backward") * (own.recompute != "none"),
        ("offload", "recompute"): own.offload != "none",
        ("batch_per_gpu", "accumulation"): 1.0,
        ("overlap",): joining,
        ("fused_loss",): 4 * share("loss"),  # with its backward, and the casts of the logits
        ("tp_overlap", "sequence_parallel"): 1.0,
        ("virtual_stages", "pp_schedule"): 1.0,
    }


def promises(answer: Prediction, least: float) -> Iterator[Promise]:
    """Gives the best form of each kind that could save the share `least`, and is not sure to run out of memory."""
    setup, full, own = answer.setup, answer.completed, Layout.of(answer.completed)

    def bounds_with(**changes: Any) -> Bounds:
        # Without a pipeline, the whole model's traces serve the simulations too.
        return Bounds(Space(answer.asked.updated(**changes), setup=setup), shortens=own.pp > 1)

    bounds = bounds_with()
    now = bounds.of(own).seconds

    def gain(layout: Layout, bounds: Bounds = bounds) -> float:
        with suppress(InputError):
            if bounds.holds_weights(layout) and (bound := bounds.of(layout)).bytes <= bounds.usable:
                return (now - bound.seconds) / answer.step_seconds
        return 0.0

    for fields in (fields for fields, most in _kinds(answer, own).items() if most >= least):
        space = Space.around(answer.asked, own, fields, setup)
        forms = (
            form
            for form in space.leaves(space.roots())
            if getattr(form, fields[0]) != getattr(own, fields[0])
        )
        # The floors do not see where small micro-batches wait for the host.
        forms = (form for form in forms if 0.5 <= form.batch_per_gpu / own.batch_per_gpu <= 8)
        gains = {form: saved for form in forms if (saved := gain(form)) > 0}
        # A form that needs a second change is only for where the others do not fit.
        plain = {form: saved for form, saved in gains.items() if form.fused_loss == own.fused_loss} or gains
        # The plainest comes first, and a later one must add something to be worth it.
        if layout := next((form for form in plain if plain[form] > 0.8 * max(plain.values())), None):
            yield plain[layout], bounds.space.changes(layout)
    if full.attention == "unfused" and not answer.asked.attention:  # transformers' default for this model
        yield gain(own, bounds_with(attention="flash")), {"attention": "flash"}
    if full.compile == "no" and full.framework_spec.compiles != "nothing":
        yield gain(own, bounds_with(compile="yes")), {"compile": "yes"}
