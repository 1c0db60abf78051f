"""`calibrate --runs`: fits a few of one machine's constants to the times of its past runs."""

from __future__ import annotations

import datetime
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from msgspec.structs import replace

from emulator import __version__
from emulator.calibrate.least_error import Problem
from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.common.text import plural
from emulator.costs.constants import Constants, default_constants
from emulator.costs.table import Floats
from emulator.hardware.calibration import Adjust, Calibration, Device, Host
from emulator.prediction.intervals import link_spread
from emulator.prediction.resolve import Setup, resolve
from emulator.scenario.calibrated import clone_seconds
from emulator.scenario.file import read_scenarios
from emulator.studies.runs import MeasuredRun, baseline_run, measured_runs

_MOST_RUNS = 60
_ITERATIONS = 6
_STEP = 0.1
_RUN_WEIGHT, _BASELINE_WEIGHT = 1 / 0.04, 1 / 0.12
"""One over the error that is usual once the machine is known: with a baseline, and from names alone."""
_INDEPENDENT_RUNS = 8
"""Runs share the model's errors, so more than this many add no further weight against the priors."""
_LINK_WIDTHS = (0.6, 3.0)
"""The prior of an ordinary and of an odd machine's bandwidth, in spreads of its preset."""
_ODD_COST = 3.0
"""Minus the log of the odds of an odd machine (one in five), and of its wider prior's lower density."""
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


_LIMITS = _Factors(2, 2, 4, 7, 7, 7, 7, 4, 3)
"""No log factor goes further from 0, which keeps a calibration within its format's bounds."""


def _calibration(factors: _Factors, usual: Setup, network: str | None) -> Calibration:
    """`usual` is a run on the machine's link, as the presets have it."""
    constants, machine = usual.constants, usual.job.machine
    python = machine.host_factor ** constants.parallel["python_exponent"] * math.exp(factors.python)
    return Calibration(
        gpu=usual.scenario.gpu,
        link=usual.scenario.link if machine.gpus > 1 else None,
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
            overlap_slowdown=machine.link.with_odds(math.exp(factors.overlap)).slowdown
            if machine.gpus > 1
            else None,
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


def _one_machine(setups: Sequence[Setup]) -> tuple[Setup, Setup]:
    """A run on the commonest link, in one node if there is one, and a run on the commonest network."""
    if len(gpus := {each.scenario.gpu for each in setups}) > 1:
        names = ", ".join(sorted(map(str, gpus)))
        raise InputError(f"these runs are from several GPUs ({names}). Keep one machine's.")
    several = [each for each in setups if each.job.machine.gpus > 1] or setups
    links = Counter(each.scenario.link for each in several)
    networks = Counter(each.scenario.network for each in several if each.scenario.network)
    inside = max(several, key=lambda each: (links[each.scenario.link], -each.job.machine.node_count))
    return inside, max(several, key=lambda each: networks[each.scenario.network or ""])


def _weights(runs: Sequence[MeasuredRun], baselines: Sequence[MeasuredRun]) -> Floats:
    own = [
        _RUN_WEIGHT if run.scenario.has_baseline or run.scenario.trace else _BASELINE_WEIGHT for run in runs
    ]
    return np.array(
        [
            each * min(1.0, _INDEPENDENT_RUNS / len(group))
            for group in (own, [_BASELINE_WEIGHT] * len(baselines))
            for each in group
        ]
    )


def _problem(weights: Floats, inside: Setup, across: Setup, link_width: float) -> Problem:
    s = inside.constants.spread
    spreads = _Factors(
        host=s["host"],
        python=s["python"],
        device=s["device"],
        link_bandwidth=link_width * link_spread(inside),
        link_latency=s["latency"],
        network_bandwidth=link_width * link_spread(across),
        network_latency=s["latency"],
        overlap=s["overlap"],
        jitter=1.0,
    )
    limits = np.array(astuple(_LIMITS), dtype=float)
    return Problem(weights, 0 * limits, np.array(astuple(spreads)), -limits, limits, outlying=1.0)


def _descend(problem: Problem, x: Floats, errors_at: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
    errors = errors_at(x)
    for _ in range(_ITERATIONS):
        slopes = np.array([(errors_at(x + step) - errors) / _STEP for step in np.eye(len(x)) * _STEP]).T
        previous, (x, errors) = x, problem.improve(x, errors, slopes, errors_at)
        if np.abs(x - previous).max() < 0.03:
            break
    return x, errors


def fit_machine(
    runs: Sequence[MeasuredRun], constants: Constants, progress: Callable[[float, float], None] | None = None
) -> tuple[Calibration, list[str]]:
    """The calibration, and warnings. Each factor is pulled towards 1, and moves only as far as the runs insist."""
    setups = [_usual(run, constants) for run in runs]
    inside, across = _one_machine(setups)
    network = across.scenario.network
    baselines = list(dict.fromkeys(filter(None, map(baseline_run, runs))))

    def errors_at(x: Floats) -> Floats:
        calibration = _calibration(_Factors(*x.tolist()), inside, network)
        return np.array([run.log_error(constants, calibration=calibration) for run in (*runs, *baselines)])

    # Most machines are near their preset and a few are far off, so both are tried, at a handicap to the second.
    ordinary, odd = (_problem(_weights(runs, baselines), inside, across, width) for width in _LINK_WIDTHS)
    x, errors = _descend(ordinary, ordinary.prior, errors_at)
    if progress:
        progress(1, 2)
    if ordinary.cost(x, errors) > odd.cost(odd.prior, 0 * errors) + _ODD_COST:
        other = _descend(odd, x, errors_at)
        if odd.cost(*other) + _ODD_COST < ordinary.cost(x, errors):
            x, errors = other

    factors, before, errors = (
        _Factors(*x.tolist()),
        errors_at(ordinary.prior)[: len(runs)],
        errors[: len(runs)],
    )
    first, last = (float(np.median(np.abs(np.expm1(each)))) for each in (before, errors))
    notes = (
        f"Fitted to {plural(len(runs), 'run')}, not measured directly.",
        f"Median error on those same runs: {first:.1%} with the presets, {last:.1%} fitted.",
        f"Against the presets: link bandwidth × {math.exp(factors.link_bandwidth):.2f}, "
        + (f"network bandwidth × {math.exp(factors.network_bandwidth):.2f}, " if network else "")
        + f"host time × {math.exp(factors.host):.2f}.",
    )
    left = min(float(np.sqrt(np.mean(errors**2))), 10.0)
    fitted = replace(_calibration(factors, inside, network), runs=len(runs), run_error=left, notes=notes)
    return fitted, _warnings(fitted, setups, last)


def _warnings(fitted: Calibration, setups: Sequence[Setup], error: float) -> list[str]:
    speeds = {"link": fitted.adjust.link_bandwidth, "network": fitted.adjust.network_bandwidth}
    warnings = [
        f"The {name} runs at about {speed:.0%} of a typical {getattr(fitted, name)}. "
        f"Likely causes: {_SLOW_CAUSES[name]}."
        for name, speed in speeds.items()
        if speed < _FAR_BELOW
    ]
    several = [each.scenario for each in setups if each.job.machine.gpus > 1]
    if not several:
        warnings.append("Every run is on one GPU, so the link stays a preset.")
    if any(each.link != fitted.link or each.network not in (None, fitted.network) for each in several):
        names = " and ".join(filter(None, (fitted.link, fitted.network)))
        warnings.append(f"The runs use several links or networks. Only {names} is fitted.")
    if error > 0.15:
        warnings.append(
            f"The fitted machine still misses these runs by {error:.0%}. Were some bound by their loader?"
        )
    return warnings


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
