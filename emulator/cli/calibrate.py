"""`calibrate`: makes a calibration file. Each mode returns a Calibration; saving and reporting are shared."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable
from typing import Any

import click
from msgspec import to_builtins

from emulator.analysis.scenario import parse_field
from emulator.calibrate.findings import Hints
from emulator.calibrate.imported import import_calibration
from emulator.calibrate.nccl_tests import TESTS
from emulator.cli.output import force_option, json_option, print_json, warn
from emulator.common.errors import InputError
from emulator.common.files import check_writable
from emulator.common.text import choose
from emulator.hardware.calibration import FORMAT, VERSION, Calibration, write_calibration
from emulator.hardware.gpus import find_gpu
from emulator.report.calibration_plot import plot_format, write_calibration_plot
from emulator.report.calibration_text import format_calibration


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


def _dated_name() -> str:
    stem, number = f"calibration-{datetime.date.today().isoformat()}", 1
    while os.path.lexists(name := f"{stem}{f'-{number}' if number > 1 else ''}.yaml"):
        number += 1
    return name


@click.command("calibrate")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="FILE...",
    help="Output of nccl-tests, rccl-tests, nvidia-smi topo -m, p2pBandwidthLatencyTest, bandwidthTest or "
    "nvbandwidth, from one machine.",
)
@click.option(
    "--collective",
    metavar="OP",
    callback=_checked(lambda name: choose("collective", name, TESTS)),
    help="With --from: what a sweep measured, where it does not say. So too the next five.",
)
@click.option("--gpus", metavar="N", callback=_checked(), help="GPUs over all nodes.")
@click.option("--nodes", metavar="N", callback=_checked(), help="Nodes.")
@click.option("--gpu", metavar="NAME", callback=_checked(lambda name: find_gpu(name).name), help="The GPU.")
@click.option("--link", metavar="NAME", callback=_checked(), help="The link inside a node.")
@click.option("--network", metavar="NAME", callback=_checked(), help="The network, such as ib-8x200g.")
@click.option("-o", "--output", metavar="F.yaml", help="[a new dated file in the current folder]")
@click.option("--plot", metavar="F.png", help="Draw the samples and the fitted curves (.png, .svg or .pdf).")
@force_option
@json_option
def command(
    files: tuple[str, ...],
    sources: tuple[str, ...],
    output: str | None,
    plot: str | None,
    force: bool,
    as_json: bool,
    **hints: Any,
) -> None:
    """Make a calibration, so that predictions rest on your machine instead of presets.

    \b
    Examples:
      gpu-emulator calibrate --from all_reduce.txt broadcast.txt topo.txt -o box.yaml --plot box.png
      gpu-emulator calibrate --from pasted.txt --collective allreduce --gpus 16 --nodes 2 -o cluster.yaml
    """
    if files and not sources:
        raise InputError("files need --from before them, as in `calibrate --from FILE...`.", files[0])
    output = output or _dated_name()
    check_writable(output, force)
    if plot:
        plot_format(plot)
        check_writable(plot)
    inputs = [*sources, *files]
    paths = [os.path.realpath(each) for each in (*inputs, output, plot) if each]
    for target in filter(None, (output, plot)):
        if paths.count(os.path.realpath(target)) > 1:
            raise InputError("would overwrite another file of this command. Choose another name.", target)

    if sources:
        calibration = import_calibration(inputs, Hints(**hints))
    else:
        raise InputError("nothing to calibrate from. Add --from FILE...")
    _finish(calibration, output, plot, force, as_json)


def _finish(calibration: Calibration, output: str, plot: str | None, force: bool, as_json: bool) -> None:
    write_calibration(calibration, output, force)
    warn(calibration.notes)
    if plot and calibration.curves:
        write_calibration_plot(calibration, plot)
    elif plot:
        warn([f"The calibration has no curves to draw, so {plot} was not written."])
    if as_json:
        print_json({"file": output, "format": FORMAT, "version": VERSION, **to_builtins(calibration)})
    else:
        click.echo(format_calibration(calibration, output))
