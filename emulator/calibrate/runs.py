"""`calibrate --runs`: fits a few of one machine's constants to the times of its past runs."""

from __future__ import annotations

import datetime
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from emulator import __version__
from emulator.analysis.calibrated import clone_seconds
from emulator.analysis.intervals import link_spread
from emulator.analysis.resolve import Setup, resolve
from emulator.analysis.runs import MeasuredRun, baseline_run, measured_runs
from emulator.analysis.scenario_file import read_scenarios
from emulator.calibrate.least_error import Problem
from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.common.text import plural
from emulator.hardware.calibration import Adjust, Calibration, Device, Host
from emulator.workload.constants import Constants, default_constants
from emulator.workload.table import Floats

_MOST_RUNS = 60
_ITERATIONS = 6
_STEP = 0.1
_RUN_WEIGHT, _BASELINE_WEIGHT = 1 / 0.04, 1 / 0.12
"""One over the error that is usual once the machine is known: with a baseline, and from names alone."""
_INDEPENDENT_RUNS = 8
"""Runs share the model's errors, so more than this many add no further weight against the priors."""
_FAR_BELOW = 0.4
_SLOW_CAUSES = {
    "link": "cards in x4 or x8 slots or on risers (see nvidia-smi -q), peer-to-peer turned off by the driver, ACS "
    "or an IOMMU, or a container or VM per GPU that sends NCCL through sockets",
    "network": "TCP in place of RDMA, NCCL_SOCKET_IFNAME naming a slow interface, a cap on each flow, or other traffic",
}


@dataclass(frozen=True)
class _Factors:
    """The logs of the fitted factors, on what the presets assume for this machine."""

    host: float = 0.0
    python: float = 0.0
    device: float = 0.0
    link_bandwidth: float = 0.0
    link_latency: float = 0.0
    network_bandwidth: float = 0.0
    network_latency: float = 0.0
    overlap: float = 0.0
    jitter: float = 0.0


def _calibration(factors: _Factors, usual: Setup, network: str | None) -> Calibration:
    """`usual` is a run on the machine's link, as the presets have it."""
    constants, machine = usual.constants, usual.job.machine
    python = machine.host_factor ** constants.parallel["python_exponent"] * math.exp(factors.python)
    odds = machine.overlap_slowdown / (1 - machine.overlap_slowdown) * math.exp(factors.overlap)
    return Calibration(
        gpu=usual.scenario.gpu,
        link=usual.scenario.link,
        network=network,
        runs=1,
        adjust=Adjust(*(math.exp(getattr(factors, name)) for name in Adjust.__struct_fields__)),
        host=Host(
            launch_seconds=constants.host["launch_seconds"] * machine.host_factor * math.exp(factors.host),
            clone_seconds=clone_seconds(constants) * python,
            thread_seconds=constants.parallel["thread_seconds"] * python,
            gil_handoff_seconds=constants.parallel["gil_handoff_seconds"] * python,
        ),
        device=Device(
            overlap_slowdown=odds / (1 + odds),
            jitter=machine.jitter * math.exp(factors.jitter),
            speed=math.exp(factors.device),
        ),
    )


def _usual(run: MeasuredRun, constants: Constants) -> Setup:
    try:
        bare = dict.fromkeys(name for name in run.scenario.given() if name.startswith("baseline_"))
        return resolve(run.scenario.but(calibration=None, jitter=None, **bare), constants)
    except InputError as error:
        raise InputError(str(error), run.where) from None


def fit_machine(
    runs: Sequence[MeasuredRun], constants: Constants, progress: Callable[[float, float], None] | None = None
) -> tuple[Calibration, list[str]]:
    """The calibration, and warnings. Each factor is pulled towards 1, so few runs move it only as far as they must."""
    setups = [_usual(run, constants) for run in runs]
    if len(gpus := {each.scenario.gpu for each in setups}) > 1:
        raise InputError(
            f"these runs are from several GPUs ({', '.join(sorted(map(str, gpus)))}). Keep one machine's."
        )
    several = [each for each in setups if each.job.machine.gpus > 1] or setups
    links = Counter(each.scenario.link for each in several)
    networks = Counter(each.scenario.network for each in several if each.scenario.network)
    link, network = links.most_common(1)[0][0], max(networks, key=networks.__getitem__, default=None)
    usual = min(
        (each for each in several if each.scenario.link == link), key=lambda each: each.job.machine.nodes
    )
    across = next((each for each in several if network and each.scenario.network == network), usual)

    baselines = list(dict.fromkeys(filter(None, map(baseline_run, runs))))
    weights = [
        _RUN_WEIGHT if run.scenario.has_baseline or run.scenario.trace else _BASELINE_WEIGHT for run in runs
    ]
    weights = [each * min(1.0, _INDEPENDENT_RUNS / len(runs)) for each in weights]
    weights += [_BASELINE_WEIGHT * min(1.0, _INDEPENDENT_RUNS / len(baselines)) for _ in baselines]
    s = constants.spread
    spreads = _Factors(
        s["host"],
        s["python"],
        s["device"],
        2 * link_spread(usual),
        s["latency"],
        2 * link_spread(across),
        s["latency"],
        1.0,
        1.0,
    )
    limits = np.array(list(vars(_Factors(2, 2, 4, 7, 7, 7, 7, 4, 3)).values()), dtype=float)
    x = np.zeros(len(limits))
    problem = Problem(
        np.array(weights), x, np.array(list(vars(spreads).values())), -limits, limits, outlying=1.0
    )

    def errors_at(x: Floats) -> Floats:
        calibration = _calibration(_Factors(*x.tolist()), usual, network)
        return np.array([run.log_error(constants, calibration=calibration) for run in (*runs, *baselines)])

    before = errors = errors_at(x)
    for iteration in range(_ITERATIONS):
        slopes = np.array([(errors_at(x + step) - errors) / _STEP for step in np.eye(len(x)) * _STEP]).T
        previous, (x, errors) = x, problem.improve(x, errors, slopes, errors_at)
        if progress:
            progress(iteration + 1, _ITERATIONS)
        if np.abs(x - previous).max() < 0.03:
            break

    factors = _Factors(*x.tolist())
    first, last = (float(np.median(np.abs(np.expm1(each[: len(runs)])))) for each in (before, errors))
    notes = (
        f"Fitted to {plural(len(runs), 'run')}, not measured directly.",
        f"Median error on those same runs: {first:.1%} with the presets, {last:.1%} fitted.",
        f"Against the presets: link bandwidth × {math.exp(factors.link_bandwidth):.2f}, "
        + (f"network bandwidth × {math.exp(factors.network_bandwidth):.2f}, " if network else "")
        + f"host time × {math.exp(factors.host):.2f}.",
    )
    warnings = [
        f"The {name} runs at about {math.exp(factor):.0%} of a typical {which}. Likely causes: {_SLOW_CAUSES[name]}."
        for name, which, factor in (
            ("link", link, factors.link_bandwidth),
            ("network", network, factors.network_bandwidth),
        )
        if factor < math.log(_FAR_BELOW)
    ]
    if len(links) > 1 or len(networks) > 1:
        warnings.append(
            f"The runs use several links or networks. Only {' and '.join(filter(None, (link, network)))} is fitted."
        )
    if usual.job.machine.gpus == 1:
        warnings.append("Every run is on one GPU, so the link stays a preset.")
    if last > 0.15:
        warnings.append(
            f"The fitted machine still misses these runs by {last:.0%}. Were some bound by their loader?"
        )
    left = float(np.sqrt(np.mean(errors[: len(runs)] ** 2)))
    fitted = replace(
        _calibration(factors, usual, network), runs=len(runs), run_error=min(left, 10.0), notes=notes
    )
    return fitted, warnings


def calibrate_from_runs(
    path: PathLike, progress: Callable[[float, float], None] | None = None
) -> tuple[Calibration, list[str]]:
    runs, errors = measured_runs(read_scenarios(path), str(path))
    if errors:
        raise errors[0]
    if len(machines := {run.machine for run in runs}) > 1:
        names = ", ".join(sorted(machines)[:4])
        raise InputError(
            f"holds runs of {len(machines)} machines ({names}). Keep one machine's rows.", str(path)
        )
    used = [runs[index] for index in np.random.default_rng(0).permutation(len(runs))[:_MOST_RUNS]]
    try:
        calibration, warnings = fit_machine(used, default_constants(), progress)
    except InputError as error:
        raise error.at(str(path)) from None
    if len(used) < len(runs):
        warnings.append(
            f"{_MOST_RUNS} of the {len(runs):,} runs were drawn for the fit; more would add nothing."
        )
    today = datetime.date.today().isoformat()
    return replace(calibration, date=today, versions={"gpu-emulator": __version__}), warnings
