"""`calibrate`: makes a calibration file. Each mode returns a Calibration; saving and reporting are shared."""

from __future__ import annotations

import datetime
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import click
from msgspec import to_builtins

from emulator.calibrate.findings import Hints
from emulator.calibrate.importers.nccl_tests import TESTS
from emulator.calibrate.importers.outputs import import_calibration
from emulator.calibrate.probe.measure import DEFAULT_TIMEOUT_SECONDS, measure, torchrun_launch
from emulator.calibrate.probe.readings import FULL, QUICK
from emulator.cli.help import BriefCommand
from emulator.cli.output import force_option, json_option, note, print_json, progress, warn
from emulator.common.errors import InputError
from emulator.common.files import check_writable
from emulator.common.text import choose, fold
from emulator.common.units import parse_seconds
from emulator.hardware.calibration import FORMAT, VERSION, Calibration, write_calibration
from emulator.hardware.gpus import find_gpu
from emulator.report.plots.calibration import write_calibration_plot
from emulator.report.plots.pictures import plot_format
from emulator.report.text.calibration import format_calibration
from emulator.scenario.fields import parse_field


def _checked(
    read: Callable[[str], object] | None = None,
) -> Callable[[click.Context, Any, str | None], object]:
    """A click callback that reads a flag with `read`, or else as the scenario field of that name."""

    def callback(context: click.Context, option: Any, value: str | None) -> object:
        try:
            return None if value is None else read(value) if read else parse_field(option.name, value)
        except InputError as error:
            raise error.at(option.opts[-1]) from None

    return callback


def _timeout(text: str) -> float:
    if not 1 <= (seconds := parse_seconds(text, "s")) <= 86400:
        raise InputError(f"{text!r} is out of range. Give a time from 1s to 24h.")
    return seconds


def _test(name: str) -> str:
    return "sendrecv" if fold(name) == "send" else choose("collective", name, TESTS)


def _new_name(stem: str, suffix: str = ".yaml") -> str:
    number = 1
    while os.path.lexists(name := f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"):
        number += 1
    return name


def _spare(path: str, ending: str) -> str:
    """`path` if it is free, else a new name beside it."""
    stem, suffix = os.path.splitext(path)
    return _new_name(stem + ending, suffix) if os.path.isfile(path) else path


def _refuse(flags: dict[str, object], reason: str) -> None:
    for name, value in flags.items():
        if value:
            raise InputError(f"{reason} Leave it out.", f"--{name}")


@click.command("calibrate", cls=BriefCommand)
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--quick", is_flag=True, help="Measure fewer sizes, up to 64 MiB, and fewer times.")
@click.option(
    "--timeout",
    metavar="TIME",
    callback=_checked(_timeout),
    help=f"Give up on a measurement that shows no sign of life for this long. [{DEFAULT_TIMEOUT_SECONDS:g}s]",
)
@click.option("--allow-busy", is_flag=True, help="Measure even though another job is using a GPU.")
@click.option(
    "--runs", metavar="RUNS.csv", help="Instead of measuring: fit step times of past runs on one machine."
)
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="FILE...",
    help="Instead of measuring: output of nccl-tests, rccl-tests, nvidia-smi topo -m, "
    "p2pBandwidthLatencyTest, bandwidthTest or nvbandwidth, from one machine.",
)
@click.option(
    "--collective",
    metavar="OP",
    callback=_checked(_test),
    help="With --from: what a sweep measured, where it does not say.",
)
@click.option(
    "--gpus",
    metavar="N",
    callback=_checked(),
    help="How many GPUs to measure. [all] With --from: a sweep's, over all nodes.",
)
@click.option("--nodes", metavar="N", callback=_checked(), help="With --from: a sweep's nodes.")
@click.option(
    "--gpu",
    metavar="NAME",
    callback=_checked(lambda name: find_gpu(name).name),
    help="The GPU, if it is not recognised.",
)
@click.option("--link", metavar="NAME", callback=_checked(), help="The link inside a node, likewise.")
@click.option("--network", metavar="NAME", callback=_checked(), help="The network, such as ib-8x200g.")
@click.option("-o", "--output", metavar="F.yaml", help="[a new dated file in the current folder]")
@click.option("--plot", metavar="F.png", help="Draw the samples and the fitted curves (.png, .svg or .pdf).")
@force_option
@json_option
def command(
    files: tuple[str, ...],
    quick: bool,
    timeout: float | None,
    allow_busy: bool,
    runs: str | None,
    sources: tuple[str, ...],
    output: str | None,
    plot: str | None,
    force: bool,
    as_json: bool,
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
        _refuse(
            {"nodes": hints["nodes"]}, "is only for --from; to measure across nodes, start under torchrun."
        )
    output = output or _new_name(f"calibration-{datetime.date.today().isoformat()}")
    launch = None if sources or runs else torchrun_launch()
    if writes := launch is None or launch.rank == 0:
        _check_targets([*sources, *files, *filter(None, [runs])], output, plot, force)

    complete, warnings = True, None
    if sources:
        calibration = import_calibration([*sources, *files], Hints(**hints))
    elif runs:
        from emulator.calibrate.runs import calibrate_from_runs

        with progress("Fitting") as update:
            calibration, warnings = calibrate_from_runs(runs, update)
    else:
        effort, limit = QUICK if quick else FULL, timeout or DEFAULT_TIMEOUT_SECONDS
        with progress("Measuring") if writes else nullcontext(lambda done, total: None) as update:
            measured = measure(effort, Hints(**hints), limit, allow_busy, note, update)
        if measured.calibration is None:
            return 0
        calibration, complete = measured.calibration, measured.complete
        if not complete:  # --force meant a whole calibration
            output, plot = _spare(output, "-partial"), plot and _spare(plot, "-partial")
        elif not force:  # the name may have been taken meanwhile
            output = _spare(output, "")
    _finish(calibration, calibration.notes if warnings is None else warnings, output, plot, force, as_json)
    if not complete:
        note(
            f"error: measuring did not finish. {output} holds what was measured; the rest comes from presets."
        )
    return 0 if complete else 1


def _check_targets(inputs: Sequence[str], output: str, plot: str | None, force: bool) -> None:
    check_writable(output, force, "calibration")
    if plot:
        plot_format(plot)
        check_writable(plot, force, "plot")
    paths = [os.path.realpath(path) for path in (*inputs, output, plot) if path]
    for target in filter(None, (output, plot)):
        if paths.count(os.path.realpath(target)) > 1:
            raise InputError("would overwrite another file of this command. Choose another name.", target)


def _program() -> str:
    """How to start us again. The environment that we run in may not be on the PATH."""
    if shutil.which("gpu-emulator"):
        return "gpu-emulator"
    return f"{shlex.quote(sys.executable.removeprefix(os.getcwd() + os.sep))} -m emulator"


def _finish(
    calibration: Calibration,
    warnings: Sequence[str],
    output: str,
    plot: str | None,
    force: bool,
    as_json: bool,
) -> None:
    write_calibration(calibration, output, force)
    warn(warnings)
    if plot and calibration.curves:
        write_calibration_plot(calibration, plot, force)
    elif plot:
        warn([f"The calibration has no curves to draw, so {plot} was not written."])
    if as_json:
        print_json({"file": output, "format": FORMAT, "version": VERSION, **to_builtins(calibration)})
    else:
        click.echo(format_calibration(calibration, output, _program()))
