"""A language-model run's error, and its slopes against the constants of `language`, in few simulations."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from emulator.scenario.tuned import decoder_constants
from msgspec import structs

from emulator.costs.constants import Constants, Group
from emulator.costs.table import Floats
from emulator.prediction.resolve import Setup, resolve
from emulator.scenario.build import build_job
from emulator.sim.timeline import Run
from emulator.strategies.simulate import simulate
from emulator.studies.runs import MeasuredRun
from tools.fitting import Watched

STEP = 0.08
_HIDDEN = 0.015
"""With less of the critical path than this, a resource's constants cannot move the run."""


def _kernel_seconds(setup: Setup, device: Group) -> Floats:
    """Of one pass through a stage in the middle and the last one, and of an optimizer's step."""
    job = setup.job
    stages = job.pipeline.stages or (job.workload,)
    middle, last = (replace(each, device_constants=device) for each in (stages[len(stages) // 2], stages[-1]))
    passes = last.times(job.batch.size)[1].sum()
    if stages[1:]:  # the last rank sets the pace
        passes += (len(stages) // job.pipeline.ranks - 0.99) * middle.times(job.batch.size)[1].sum()
    return np.array([passes, last.optimizer_step(1, 1, 1e10, "").device_seconds])


def _can_move(name: str, setup: Setup, step: Run) -> bool:
    shown = {resource for resource, each in step.resources.items() if each > _HIDDEN * step.step_seconds}
    medium = name.partition("_")[0]
    if medium in ("nvlink", "pcie"):
        return "link" in shown and (medium == "nvlink") == (
            setup.job.machine.interconnect.transport == "nvlink"
        )
    if name.endswith("_launches") and setup.scenario.framework != "transformers":
        return False
    if name == "node_jitter":
        return setup.job.machine.node_count > 1
    return ("network" if medium == "network" else "host") in shown


def error_and_slopes(
    run: MeasuredRun, here: Constants, moved: Mapping[str, Constants]
) -> tuple[float, Floats]:
    """`moved` has, by name, the constants with that one raised by `STEP`. Kernels' slopes need no simulation."""
    watched = Watched(here.language)
    setup = resolve(run.scenario, structs.replace(here, language=watched))
    step, job, s = simulate(setup.job), setup.job, setup.scenario
    optimizer = step.critical_path.get(("optimizer", "compute"), 0.0)
    shares = np.array([step.resources["compute"] - optimizer, optimizer]) / step.step_seconds
    usual, slopes = _kernel_seconds(setup, job.workload.device_constants), dict.fromkeys(moved, 0.0)
    for name in watched.read & moved.keys():
        device = decoder_constants(moved[name], s, job.workload.gpu).device
        if device is not job.workload.device_constants:
            slopes[name] = shares @ np.log(_kernel_seconds(setup, device) / usual)
        elif _can_move(name, setup, step):
            other = simulate(build_job(s.but(jitter=None), setup.trace, None, moved[name]))
            slopes[name] = math.log(other.step_seconds / step.step_seconds)
    return math.log(step.step_seconds / run.seconds), np.array(list(slopes.values())) / STEP
