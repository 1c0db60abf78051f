"""`calibrate --runs`: fits a few of one machine's constants to the times of its past runs."""

from __future__ import annotations

import datetime
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from emulator import __version__
from emulator.calibrate.factors import Factors, Presets
from emulator.calibrate.machine_fit import Trial, best_factors
from emulator.common.errors import InputError, blaming, blaming_row
from emulator.common.files import PathLike
from emulator.common.progress import Progress
from emulator.common.text import plural
from emulator.costs.constants import Constants, default_constants
from emulator.hardware.calibration import COSTS_EDITION, Calibration
from emulator.prediction.resolve import resolve
from emulator.prediction.setup import Setup
from emulator.scenario.file import read_scenarios, refusing_blanks
from emulator.studies.runs import MeasuredRun, measured_runs

_MOST_RUNS = 60
_FAR_BELOW = 0.4
_DEVIATIONS_OF_80 = 1.28
_SLOW_CAUSES = {
    "link": "cards in x4 or x8 slots or on risers (see nvidia-smi -q), peer-to-peer turned off by the driver, ACS "
    "or an IOMMU, or a container or VM per GPU that sends NCCL through sockets",
    "network": "TCP in place of RDMA, NCCL_SOCKET_IFNAME naming a slow interface, a cap on each flow, or other traffic",
}


def _resolved(run: MeasuredRun, constants: Constants, **changes: object) -> Setup:
    with blaming_row(run.where):
        return resolve(run.scenario.but(**changes), constants)


def _usual(run: MeasuredRun, constants: Constants) -> Setup:
    bare = dict.fromkeys(name for name in run.scenario.given() if name.startswith("baseline_"))
    return _resolved(run, constants, calibration=None, jitter=None, **bare)


def _one_machine(setups: Sequence[Setup]) -> Presets:
    """Takes a run on the commonest link, in one node if there is one, and a run on the commonest network."""
    if len(gpus := {setup.scenario.gpu for setup in setups}) > 1:
        names = ", ".join(sorted(map(str, gpus)))
        raise InputError(f"these runs are from several GPUs ({names}). Keep one machine's.")
    several = [setup for setup in setups if setup.job.machine.gpus > 1] or setups
    links = Counter(setup.scenario.link for setup in several)
    networks = Counter(setup.scenario.network for setup in several if setup.scenario.network)
    inside = max(several, key=lambda setup: (links[setup.scenario.link], -setup.job.machine.node_count))
    return Presets(inside, max(several, key=lambda setup: networks[setup.scenario.network or ""]))


def fit_machine(
    runs: Sequence[MeasuredRun], constants: Constants, progress: Progress | None = None
) -> tuple[Calibration, list[str]]:
    """Gives a calibration and warnings. Each factor is pulled to its preset, and moves as far as the runs insist."""
    setups = [_usual(run, constants) for run in runs]
    presets = _one_machine(setups)
    start = presets.tried(presets.prior)
    trials = [Trial(run, _resolved(run, constants, calibration=start), presets) for run in runs]
    before = [trial.log_error(presets.prior) for trial in trials]
    factors = best_factors(trials, presets, progress)
    errors = [trial.log_error(factors) for trial in trials]
    first, last = (float(np.median(np.abs(np.expm1(log_errors)))) for log_errors in (before, errors))
    fitted = presets.calibration(factors)
    notes = (
        f"Fitted to {plural(len(runs), 'run')}, not measured directly.",
        f"Median error on those same runs: {first:.1%} before the fit, {last:.1%} after it.",
        _changes(factors, fitted),
    )
    left = min(float(np.sqrt(np.mean(np.square(errors)))), 10.0)
    if all(setup.scenario.is_language for setup in setups):
        # A sweep of layouts has a few wild runs, as near a full GPU.
        left = min(left, float(np.percentile(np.abs(errors), 80)) / _DEVIATIONS_OF_80)
    fitted = replace(fitted, runs=len(runs), run_error=left, notes=notes)
    return fitted, _warnings(fitted, setups, last)


def _changes(factors: Factors, fitted: Calibration) -> str:
    logs = {
        "link bandwidth": factors.link_bandwidth if fitted.link else None,
        "network bandwidth": factors.network_bandwidth if fitted.network else None,
        "host time": factors.host,
        "compute time": -factors.device,
    }
    listed = (f"{name} × {math.exp(log):.2f}" for name, log in logs.items() if log is not None)
    return f"Against the presets: {', '.join(listed)}."


def _warnings(fitted: Calibration, setups: Sequence[Setup], error: float) -> list[str]:
    speeds = {"link": fitted.adjust.link_bandwidth, "network": fitted.adjust.network_bandwidth}
    warnings = [
        f"The {name} runs at about {speed:.0%} of a typical {getattr(fitted, name)}. "
        f"Likely causes: {_SLOW_CAUSES[name]}."
        for name, speed in speeds.items()
        if speed < _FAR_BELOW
    ]
    several = [setup.scenario for setup in setups if setup.job.machine.gpus > 1]
    if not several:
        warnings.append("Every run is on one GPU, so the link stays a preset.")
    if any(setup.link != fitted.link or setup.network not in (None, fitted.network) for setup in several):
        names = " and ".join(filter(None, (fitted.link, fitted.network)))
        warnings.append(f"The runs use several links or networks. Only {names} is fitted.")
    if error > 0.15:
        warnings.append(
            f"The fitted machine still misses these runs by {error:.0%}. Were some bound by their loader?"
        )
    return warnings


def calibrate_from_runs(path: PathLike, progress: Progress | None = None) -> tuple[Calibration, list[str]]:
    runs, errors = measured_runs(list(map(refusing_blanks, read_scenarios(path))), str(path))
    if errors:
        raise errors[0]
    if len(machines := {run.machine for run in runs}) > 1:
        names = ", ".join(sorted(machines)[:4])
        raise InputError(
            f"holds runs of {len(machines)} machines ({names}). Keep one machine's rows.", str(path)
        )
    used = [runs[index] for index in np.random.default_rng(0).permutation(len(runs))[:_MOST_RUNS]]
    with blaming(str(path)):
        calibration, warnings = fit_machine(used, default_constants(), progress)
    if len(used) < len(runs):
        warnings.append(
            f"{_MOST_RUNS} of the {len(runs):,} runs were drawn for the fit; more would add nothing."
        )
    today = datetime.date.today().isoformat()
    versions = {"gpu-emulator": __version__, "costs": COSTS_EDITION}
    return replace(calibration, date=today, versions=versions), warnings
