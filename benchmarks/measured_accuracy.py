"""Errors on the steps that we measured on H100s and an H200. Each is predicted with its model family left out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from msgspec import structs

from emulator.common.units import MIB
from emulator.costs.constants import Constants
from emulator.prediction.memory import peaks_of
from emulator.prediction.resolve import resolve
from emulator.studies.runs import MeasuredRun
from emulator.studies.validation import judge
from tools.fit_host import Measured, host_constants_without, is_launch_bound, measured_steps, replica_errors
from tools.fit_kernels import kernel_constants_without, summed_operator_errors
from tools.pages import markdown_table


@cache
def _without(family: str) -> Constants:
    return structs.replace(host_constants_without(family), device=kernel_constants_without(family))


def _row(title: str, errors: Iterable[float], goal: str, covered: Iterable[bool] = ()) -> list[str]:
    sizes, inside = np.abs(list(errors)), list(covered)
    figures = (f"{figure:.1%}" for figure in np.percentile(sizes, (50, 90)))
    return [title, str(len(sizes)), *figures, goal, f"{np.mean(inside):.0%}" if inside else ""]


def _step_rows(title: str, runs: list[Measured], goals: tuple[str, str, str]) -> Iterator[list[str]]:
    outcomes, memory = {}, []
    for run in runs:
        scenario, constants = run.row.scenario, _without(run.family)
        outcomes[run] = judge(MeasuredRun(run.machine, scenario, run.seconds("measured_ms")[0]), constants)
        peak = peaks_of(resolve(scenario, constants).job)[0].total
        memory.append(peak / MIB / float(run.row.carried["measured_memory_mib"]) - 1)
    parts = {
        "GPU-bound": [outcomes[run] for run in runs if not is_launch_bound(run)],
        "launch-bound": [outcomes[run] for run in runs if is_launch_bound(run)],
        "all": list(outcomes.values()),
    }
    for (name, own), goal in zip(parts.items(), (*goals[:2], ""), strict=True):
        inside = (outcome.low <= outcome.run.seconds <= outcome.high for outcome in own)
        yield _row(f"{title}: step, {name}", (outcome.error for outcome in own), goal, inside)
    yield _row(f"{title}: peak memory", memory, goals[2])


@cache
def measured_rows() -> list[list[str]]:
    runs = list(measured_steps())
    vision = [run for run in runs if (run.row.scenario.model or "").startswith("torchvision:")]
    return [
        _row("A step's real operators, summed", summed_operator_errors().values(), "2.5%; 10%"),
        *_step_rows("torchvision", vision, ("5%; 15%", "15%", "1.5%; 5%")),
        *_step_rows("All models", runs, ("4%; 10%", "15%", "2%; 6%")),
        _row("DataParallel's replicate plus forward", (error for _, error in replica_errors()), "12%"),
    ]


def measured_table() -> str:
    return markdown_table(
        [["What is predicted", "Rows", "Median", "90th", "Goal", "Covered"], *measured_rows()], "lrrrrr"
    )
