"""`trace import`: turns torch.profiler files into a trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from emulator.cli.output import force_option, json_option, progress
from emulator.cli.trace.output import announce
from emulator.common.errors import InputError
from emulator.common.files import check_writable
from emulator.common.units import parse_count
from emulator.trace.schema import Trace

_Command = TypeVar("_Command", bound=Callable[..., None])
_Value = TypeVar("_Value")


def import_options(function: _Command) -> _Command:
    """The flags that supply what a profiler file lacks."""
    options = (
        click.option(
            "--model", metavar="NAME", help="A built-in model or a trace: its parameters and modules."
        ),
        click.option(
            "--batch-per-gpu", metavar="N", help="The recorded batch size, if shapes were not recorded."
        ),
        click.option("--gpu", metavar="NAME", help="The GPU that it ran on, if the file does not say."),
        click.option("--rank", metavar="N", help="The rank whose step to keep.  [default: the lowest]"),
    )
    for option in reversed(options):
        function = option(function)
    return function


def _parsed(parse: Callable[[str], _Value], text: str | None, flag: str) -> _Value | None:
    try:
        return None if text is None else parse(text)
    except InputError as error:
        raise error.at(flag) from None


def import_files(
    files: Sequence[str], model: str | None, batch_per_gpu: str | None, gpu: str | None, rank: str | None
) -> Trace:
    from emulator.capture.profiler.importer import import_profile
    from emulator.models.builtin import load_builtin
    from emulator.trace.file import is_our_trace, read_trace

    for path in files:
        if os.path.isfile(path) and is_our_trace(path):
            raise InputError("is already a trace of ours. Give it alone to `trace show` or --trace.", path)
    known = _parsed(
        lambda name: read_trace(name) if os.path.isfile(name) else load_builtin(name), model, "--model"
    )
    batch, chosen = (
        _parsed(parse_count, batch_per_gpu, "--batch-per-gpu"),
        _parsed(parse_count, rank, "--rank"),
    )
    with progress("Reading the profile") as update:
        return import_profile(
            files,
            model=known,
            batch=batch,
            gpu=_parsed(_gpu_name, gpu, "--gpu"),
            rank=chosen,
            progress=update,
        )


def _gpu_name(name: str) -> str:
    from emulator.hardware.gpus import find_gpu

    gpu = find_gpu(name)
    return gpu.label if gpu.name.lower().endswith((".yaml", ".yml")) else gpu.name  # a trace holds no path


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "-o", "--output", default="trace.json.gz", show_default=True, metavar="F", help="Where to write it."
)
@import_options
@force_option
@json_option
def command(files: tuple[str, ...], output: str, force: bool, as_json: bool, **lacking: str | None) -> None:
    """Turn torch.profiler files into a trace.

    FILE is .json or .json.gz: one file, one per rank, a merged file, or a folder of them. DDP's communication
    and its waits for peers are set apart, so that the step can be played at another scale.

    \b
    Examples:
      gpu-emulator trace import profile.pt.trace.json -o mine.json.gz
      gpu-emulator trace import logs/rank*.json.gz --model resnet50 --batch-per-gpu 64
    """
    from emulator.trace.file import write_trace

    if os.path.exists(output) and any(
        os.path.exists(path) and os.path.samefile(path, output) for path in files
    ):
        raise InputError("is the profiler file itself. Choose another name with -o.", output)
    check_writable(output, force, "trace")
    trace = import_files(files, **lacking)
    write_trace(trace, output, force)
    announce(trace, output, as_json)
