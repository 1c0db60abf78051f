"""The `trace` commands. Each imports its way of making a trace only when it runs, since two of them need torch."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from typing import Any

import click

from emulator.cli.options import Command, Decorator, Flags, file_option, option
from emulator.cli.output import Output, announce, note, progress
from emulator.cli.script_line import printing_to_stderr, split_script
from emulator.common.errors import InputError, blaming
from emulator.common.files import is_stream, rereadable
from emulator.common.text import plural
from emulator.common.units import parse_count
from emulator.hardware.gpus import find_gpu
from emulator.models.builtin import load_builtin
from emulator.models.decoders.names import named_trace
from emulator.prediction.resolve import resolve
from emulator.report.text.trace import format_recorded, format_trace
from emulator.report.wording import flags_text
from emulator.scenario.fields import flag
from emulator.scenario.parsing import make_scenario
from emulator.studies.trace_summary import summarize
from emulator.trace.file import is_our_trace, read_trace, write_trace
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace

_DEFAULT_NAME, _STEPS = "trace.json.gz", click.IntRange(1, 10_000)
_BATCH_HELP = "The script's batch size, if neither a DataLoader nor the input's first dimension gives it."


def _output_option(default: str = _DEFAULT_NAME) -> Decorator:
    return file_option("trace", "F", f"Where to write it.  [default: {default}]", "-o --output")


def _known_model(name: str) -> Trace:
    return read_trace(name) if os.path.isfile(name) else load_builtin(name)


def _gpu_name(name: str) -> str:
    gpu = find_gpu(name)
    return gpu.label if gpu.name.lower().endswith((".yaml", ".yml")) else gpu.name  # a trace holds no path


_LACKING: dict[str, tuple[str, Callable[[str], object], str]] = {
    "model": ("NAME", _known_model, "A built-in model or a trace: its parameters and modules."),
    "batch_per_gpu": ("N", parse_count, "The recorded batch size, if shapes were not recorded."),
    "gpu": ("NAME", _gpu_name, "The GPU that it ran on, if the file does not say."),
    "rank": ("N", parse_count, "The rank whose step to keep.  [default: the lowest]"),
}


def _lacking_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags that supply what a profiler file lacks."""
    for name, (metavar, read, text) in reversed(_LACKING.items()):
        option(flag(name), metavar, text, read)(function)
    return function


@click.command("record", cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- SCRIPT [ARGS]...")
@_output_option()
@click.option(
    "--add", is_flag=True, help="Add this batch size to the trace that is already in the output file."
)
@click.option("--steps", type=_STEPS, default=10, show_default=True, help="Steps to time.")
@click.option("--warmup", type=_STEPS, default=2, show_default=True, help="Steps to skip first.")
@option("--batch-per-gpu batch", "N", _BATCH_HELP, type=click.IntRange(1, 2**40))
def record_command(out: Output, words: Flags, add: bool, steps: int, warmup: int, batch: int | None) -> None:
    """Run a training script unchanged, record a few steps, and stop it.

    It finds the model, optimizer and DataLoader by itself, on the CPU or on CUDA. What the script prints
    goes to stderr. Under torchrun, rank 0 writes the trace.

    \b
    Examples:
      gpu-emulator trace record -o mine.json.gz -- train.py --batch 32
      gpu-emulator trace record -o mine.json.gz --add -- train.py --batch 128
      torchrun --nproc-per-node 2 -m emulator trace record -- train.py
    """
    for_ranks = "for several ranks, run `torchrun ... -m emulator trace record -- SCRIPT`."
    script, arguments = split_script(words, for_ranks)
    path, out.force = out.paths.setdefault("trace", _DEFAULT_NAME), out.force or add
    out.check(script)
    earlier = read_trace(path) if add and os.path.exists(path) else None
    if earlier and (earlier.origin != "recorded" or not earlier.measurements):
        cause = "was not made by `trace record`, so nothing can be added to it"
        raise InputError(f"{cause}. Choose another name.", path)
    announce(f"Running {script} to record {plural(steps, 'step')}, after {warmup:,} to warm up.")

    from emulator.capture.record.children import ending_children
    from emulator.capture.record.merge import merge
    from emulator.capture.record.script import record_script

    # Children last until all is written: Lightning kills this process when it sees another rank die.
    click.get_current_context().with_resource(ending_children())
    with printing_to_stderr():
        trace = record_script(script, arguments, steps, warmup, batch)
    if os.environ.get("RANK", "0") != "0" and trace.world_size > 1:
        return
    with blaming(path):
        trace = merge(earlier, trace) if earlier else trace
    _save(out, trace)


@click.command("capture", cls=Command)
@click.argument("model")
@_output_option("NAME.json.gz")
@option("--input", "SHAPE", "One sample: 3x224x224, seq:384 or a feature count.", parse_input)
@option("--batch-per-gpu", "N", "The trace's default batch.", type=click.IntRange(1, 2**24))
def capture_command(out: Output, model: str, input: Any, batch_per_gpu: int | None) -> None:
    """Make a trace from a model's code, with no GPU and no weights.

    `predict --model MODEL` does this by itself. Use this command to keep the trace, as for a machine without
    torch. MODEL is a config.json, transformers:TYPE, torchvision:NAME or file.py:factory, where factory()
    returns an nn.Module or (module, example inputs). The trace rescales to any batch and input size, and keeps
    the model's own types and frozen parameters.

    \b
    Examples:
      gpu-emulator trace capture torchvision:regnet_y_8gf
      gpu-emulator trace capture transformers:config.json --input seq:2048 -o mine.json.gz
      gpu-emulator trace capture model.py:build --input 3x64x64
    """
    out.check()
    with redirect_stdout(sys.stderr), progress(f"Capturing {model}"):
        from emulator.capture.meta.capture import capture_subject
        from emulator.capture.meta.specs import load_subject

        subject = load_subject(model)
        if not out.paths:
            out.paths["trace"] = re.sub(r"[^\w.-]", "_", subject.name) + ".json.gz"
            out.check()
        trace = capture_subject(subject, input, batch_per_gpu)
    _save(out, trace)


@click.command("import", cls=Command)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@_output_option()
@_lacking_options
def import_command(out: Output, files: Flags, **lacking: Any) -> None:
    """Turn torch.profiler files into a trace.

    FILE is .json or .json.gz: one file, one per rank, a merged file, or a folder of them. DDP's communication
    and its waits for peers are set apart, so that the step can be played at another scale.

    \b
    Examples:
      gpu-emulator trace import profile.pt.trace.json -o mine.json.gz
      gpu-emulator trace import logs/rank*.json.gz --model resnet50 --batch-per-gpu 64
    """
    out.paths.setdefault("trace", _DEFAULT_NAME)
    out.check(*files)
    _save(out, _import(files, **lacking))


@click.command("show", cls=Command)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@option("--layers", "N", "Layers to list.  [default: 10]", type=click.IntRange(min=0), default=10)
@_lacking_options
def show_command(out: Output, files: Flags, layers: int, **lacking: Any) -> None:
    """Show what a trace holds and where its step goes.

    FILE is a trace of ours, torch.profiler files as they are, or the name of a built-in model.

    \b
    Examples:
      gpu-emulator trace show mine.json.gz
      gpu-emulator trace show profile.pt.trace.json --json
      gpu-emulator trace show resnet50 --layers 20
    """
    files = tuple(map(rereadable, files))
    path = files[0]
    is_name = not os.path.exists(path) and not any(mark in path for mark in ("/", os.sep, ".json", ".gz"))
    if len(files) > 1 or not (is_name or (os.path.isfile(path) and is_our_trace(path))):
        trace = _import(files, **lacking)
    elif given := [name for name, value in lacking.items() if value is not None]:
        raise InputError("only applies to profiler files. Leave it out.", flag(given[0]))
    else:
        trace = (named_trace(path) or load_builtin(path)) if is_name else read_trace(path)
    with progress("Replaying the step"):
        summary = summarize(trace, layers)
    out.show(lambda: summary, lambda: format_trace(summary), summary.warnings)


def _import(files: Flags, batch_per_gpu: int | None, **lacking: Any) -> Trace:
    from emulator.capture.profiler.importer import import_profile

    for path in files:
        if os.path.isfile(path) and is_our_trace(path):
            raise InputError("is already a trace of ours. Give it alone to `trace show` or --trace.", path)
    with progress("Reading the profile") as update:
        return import_profile(files, batch=batch_per_gpu, progress=update, **lacking)


def _save(out: Output, trace: Trace) -> None:
    """Writes a new trace, and says what is in it and what to do with it."""
    write_trace(trace, out.paths["trace"], out.force)
    out.show(lambda: summarize(trace), lambda: format_recorded(summarize(trace)), trace.warnings)
    if not out.as_json:
        note(next_step(trace, out.paths["trace"], {}))


def next_step(trace: Trace, path: str, fields: Mapping[str, object]) -> str:
    """Says that the trace was written, with a command to try. `fields` are what the trace itself does not say."""
    if is_stream(path):
        return f"Wrote {path}."
    fields = {"gpu": "a100", **fields} if trace.gpu == "cpu" else dict(fields)
    if trace.world_size == 1:
        fields.setdefault("strategy", "ddp")
    typed = shlex.quote(f"./{path}" if path.startswith("-") else path)
    more = next((count for count in (4, 8) if count > trace.world_size), trace.world_size)
    for asked in ({**fields, "gpus": more}, {"gpus": trace.world_size}):
        # A trace without parameters, or of a model that is split, cannot be put on any number of GPUs.
        with suppress(InputError):
            resolve(make_scenario(asked).but(trace=trace))
            return f"Wrote {path}. Next: gpu-emulator predict --trace {typed} {flags_text(asked)}"
    return f"Wrote {path}. Next: gpu-emulator trace show {typed}"
