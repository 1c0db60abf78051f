"""A stage of `make fit`: what no measured operator shows about older GPUs, from the published one-GPU runs."""

from __future__ import annotations

from collections import Counter
from functools import cache

from emulator.costs.constants import Constants, Group, constant_entries, default_constants
from emulator.costs.kernels import Floats
from tools.constant_files import write_group
from tools.device_errors import RunErrors
from tools.fit_kernels import kernel_constants_without
from tools.published import architecture, chip, one_gpu_runs
from tools.stage import Stage, priors_from, stage_of

_RUN_WEIGHT, _FEW_RUNS = 400.0, 20
"""A machine's weight against the priors. One with fewer runs counts for less: it shows few architectures."""
_UNFUSED = "bert", "gpt"
"""Their published runs stored the attention scores, which the traces do not. They are judged but teach nothing."""


def _run_stage(errors: RunErrors) -> Stage:
    machines = [run.machine for run in errors.runs]
    rows = Counter(machines)
    weights = [_RUN_WEIGHT / max(rows[machine], _FEW_RUNS) for machine in machines]
    stage = stage_of(priors_from("runs"), errors, machines, weights, smoothing=0.05, outlying=0.3)
    return stage.without(architecture(run) in _UNFUSED for run in errors.runs)


def _as_constants(values: Group) -> Constants:
    return default_constants().replaced(
        {f"device.{name}": values[name] for name in constant_entries("device")}
    )


@cache
def _shipped_stage() -> tuple[Stage, Floats]:
    stage = _run_stage(RunErrors.simulated(one_gpu_runs(), default_constants()))
    return stage, stage.slopes(default_constants().device)


@cache
def device_constants_without(name: str) -> Group:
    """The `device` group, fitted again without a GPU (as `chip` names it) or an architecture.

    It is left out of the kernel measurements as well as the runs, but our own H100s always stay in.
    """
    stage, slopes = _shipped_stage()
    others = stage.without(name in (chip(run), architecture(run)) for run in one_gpu_runs())
    return _as_constants(others.solved(kernel_constants_without(name), 4, slopes)).device


def write_device_constants() -> None:
    """From the priors. Of the later stages' values, only the host's bear on the result."""
    values = Group(
        default_constants().device | {name: prior[0] for name, prior in priors_from("runs").items()}
    )
    errors = RunErrors.simulated(one_gpu_runs(), _as_constants(values))
    values = _run_stage(errors).solved(values, 5)
    stage = _run_stage(errors.anchored(_as_constants(values)))
    values = stage.solved(values, 3)
    write_group("device", values, stage.remarks(values))
