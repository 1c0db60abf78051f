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
from emulator.studies.layouts.space import RECOMPUTE, Space, divisors, strategies_of

Promise = tuple[float, dict[str, Any]]
"""The share of the step that some changes may save."""


def _neighbours(own: Layout, layers: int) -> Iterator[list[Layout]]:
    """For each kind of change, the forms that it can take. All keep the global batch."""
    yield [own._replace(strategy=each) for each in strategies_of(own.framework, True)]
    yield [own._replace(sharding="hybrid")]
    lighter = [own._replace(recompute=each) for each in RECOMPUTE[: RECOMPUTE.index(own.recompute)]]
    yield lighter + [each._replace(fused_loss=True) for each in lighter]
    yield [own._replace(offload="none"), own._replace(offload="none", recompute="full")]
    share = own.batch_per_gpu * own.accumulation
    sizes = [each for each in divisors(share) if each <= 8 * own.batch_per_gpu]
    # Only the next smaller one: the bounds do not see where small micro-batches wait for the host.
    sizes = sizes[max(sizes.index(own.batch_per_gpu) - 1, 0) :]
    yield [own._replace(batch_per_gpu=each, accumulation=share // each) for each in sizes]
    yield [own._replace(overlap=True)]
    yield [own._replace(fused_loss=True)]
    if own.tp > 1:
        yield [own._replace(tp_overlap=True, sequence_parallel=True)]
    if own.pp > 1 and own.accumulation % own.pp == 0:
        schedule = "zero-bubble" if own.pp_schedule == "zero-bubble" else "interleaved"
        counts = [each for each in (2, 3, 4) if (own.virtual_stages or 1) < each <= layers // own.pp]
        yield [own._replace(pp_schedule=schedule, virtual_stages=each) for each in counts]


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

    for forms in _neighbours(own, s.layers or 0):
        gains = {each: saved for each in forms if each != own and (saved := gain(each)) > 0}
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
