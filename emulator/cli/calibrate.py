"""`calibrate`: makes a calibration file. Each mode returns a Calibration; saving and reporting are shared."""

import datetime
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import click
from msgspec import to_builtins

from emulator.calibrate.findings import Hints
from emulator.calibrate.importers.nccl_tests import TESTS
from emulator.calibrate.importers.outputs import import_calibration
from emulator.calibrate.probe.measure import DEFAULT_TIMEOUT_SECONDS, measure, torchrun_launch
from emulator.calibrate.probe.readings import FULL, QUICK
from emulator.cli.options import Command, Decorator, Flags, file_option, option
from emulator.cli.output import Output, note, progress, warn
from emulator.common.errors import InputError
from emulator.common.text import choose, fold
from emulator.common.units import parse_seconds
from emulator.hardware.calibration import FORMAT, VERSION, Calibration, write_calibration
from emulator.hardware.gpus import find_gpu
from emulator.report.text.calibration import format_calibration
from emulator.scenario.parsing import parse_field


def _field_option(name: str, metavar: str, text: str) -> Decorator:
    return option(f"--{name}", metavar, text, lambda value: parse_field(name, value))


def _timeout(text: str) -> float:
    if not 1 <= (seconds := parse_seconds(text, "s")) <= 86400:
        raise InputError(f"{text!r} is out of range. Give a time from 1s to 24h.")
    return seconds


def _test(name: str) -> str:
    return "sendrecv" if fold(name) == "send" else choose("collective", name, TESTS)


def _free_name(path: str, ending: str = "") -> str:
    """Gives `path` if no file is there, or else a new name beside it: with the `ending`, and then a number."""
    if not os.path.isfile(path):
        return path
    (stem, suffix), number = os.path.splitext(path), 1
    while os.path.lexists(name := f"{stem}{ending}{f'-{number}' if number > 1 else ''}{suffix}"):
        number += 1
    return name


def _refuse(flags: dict[str, object], reason: str) -> None:
    for name, value in flags.items():
        if value:
            raise InputError(f"{reason} Leave it out.", f"--{name}")


@click.command("calibrate", cls=Command)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--quick", is_flag=True, help="Measure fewer sizes, up to 64 MiB, and fewer times.")
@option(
    "--timeout",
    "TIME",
    f"Give up on a measurement that shows no sign of life for this long. [{DEFAULT_TIMEOUT_SECONDS:g}s]",
    _timeout,
)
@click.option("--allow-busy", is_flag=True, help="Measure even though another job is using a GPU.")
@option("--runs", "RUNS.csv", "Instead of measuring: fit step times of past runs on one machine.")
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="FILE...",
    help="Instead of measuring: output of nccl-tests, rccl-tests, nvidia-smi topo -m, "
    "p2pBandwidthLatencyTest, bandwidthTest or nvbandwidth, from one machine.",
)
@option("--collective", "OP", "With --from: what a sweep measured, where it does not say.", _test)
@_field_option("gpus", "N", "How many GPUs to measure. [all] With --from: a sweep's, over all nodes.")
@_field_option("nodes", "N", "With --from: a sweep's nodes.")
@option("--gpu", "NAME", "The GPU, if it is not recognised.", lambda name: find_gpu(name).name)
@_field_option("link", "NAME", "The link inside a node, likewise.")
@_field_option("network", "NAME", "The network, such as ib-8x200g.")
@file_option("calibration", "F.yaml", "[a new dated file in the current folder]", "-o --output")
@file_option("plot", "F.png", "Draw the samples and the fitted curves (.png, .svg or .pdf).")
def command(
    out: Output,
    files: Flags,
    quick: bool,
    timeout: float | None,
    allow_busy: bool,
    runs: str | None,
    sources: Flags,
    **hints: Any,
) -> int:
    """Make a calibration, so that predictions rest on your machine instead of presets.

    By default it measures this machine, as far as it allows, and then checks itself on a small model.

    \b
    Examples:
      gpu-emulator calibrate -o box.yaml --plot box.png
      torchrun --nnodes 2 --nproc-per-node 8 ... -m emulator calibrate --network ib-8x200g -o cluster.yaml
      gpu-emulator calibrate --runs runs.csv -o box.yaml
      gpu-emulator calibrate --from all_reduce.txt broadcast.txt topo.txt -o box.yaml --plot box.png
      gpu-emulator calibrate --from pasted.txt --collective allreduce --gpus 16 --nodes 2 -o cluster.yaml
    """
    if files and not sources:
        raise InputError("files need --from before them, as in `calibrate --from FILE...`.", files[0])
    if sources or runs:
        _refuse({"quick": quick, "timeout": timeout, "allow-busy": allow_busy}, "is only for measuring.")
    if runs:
        _refuse({"from": sources, **hints}, "does not go with --runs, whose file describes the machine.")
    elif not sources:
        _refuse({"collective": hints["collective"]}, "is only for --from; measuring covers every collective.")
        reason = "is only for --from; to measure across nodes, start under torchrun."
        _refuse({"nodes": hints["nodes"]}, reason)
    out.paths.setdefault("calibration", _free_name(f"calibration-{datetime.date.today()}.yaml"))
    launch = None if sources or runs else torchrun_launch()
    if writes := launch is None or launch.rank == 0:
        out.check(*sources, *files, *filter(None, [runs]))

    if sources:
        with progress("Reading"):
            calibration = import_calibration([*sources, *files], Hints(**hints))
        return _finish(out, calibration, calibration.notes)
    if runs:
        from emulator.calibrate.runs import calibrate_from_runs

        with progress("Fitting") as update:
            fitted = calibrate_from_runs(runs, update)
        return _finish(out, *fitted)
    effort, limit = QUICK if quick else FULL, timeout or DEFAULT_TIMEOUT_SECONDS
    with progress("Measuring") if writes else nullcontext(lambda done, total: None) as update:
        measured = measure(effort, Hints(**hints), limit, allow_busy, note, update)
    if measured.calibration is None:
        return 0
    if not measured.complete:  # --force meant a whole calibration
        out.paths = {kind: _free_name(path, "-partial") for kind, path in out.paths.items()}
    elif not out.force:  # the name may have been taken meanwhile
        out.paths["calibration"] = _free_name(out.paths["calibration"])
    return _finish(out, measured.calibration, measured.calibration.notes, measured.complete)


def _program() -> str:
    """Gives the command that starts us again. The environment that we run in may not be on the PATH."""
    if shutil.which("gpu-emulator"):
        return "gpu-emulator"
    return f"{shlex.quote(sys.executable.removeprefix(os.getcwd() + os.sep))} -m emulator"


def _finish(out: Output, calibration: Calibration, warnings: Sequence[str], complete: bool = True) -> int:
    write_calibration(calibration, path := out.paths["calibration"], out.force)
    warn(warnings)
    if "plot" in out.paths and calibration.curves:
        from emulator.report.plots.calibration import calibration_figure

        out.draw(lambda: calibration_figure(calibration))
    elif "plot" in out.paths:
        warn([f"The calibration has no curves to draw, so {out.paths['plot']} was not written."])
    record = {"file": path, "format": FORMAT, "version": VERSION, **to_builtins(calibration)}
    out.show(lambda: record, lambda: format_calibration(calibration, path, _program()))
    if not complete:
        note(f"error: measuring did not finish. {path} holds what was measured; the rest comes from presets.")
    return 0 if complete else 1
