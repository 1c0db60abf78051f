"""`trace capture`: makes a trace from a model's code, with no GPU and no weights."""

from __future__ import annotations

import re
import sys
from contextlib import redirect_stdout

import click

from emulator.cli.output import force_option, json_option
from emulator.cli.trace.output import announce
from emulator.common.errors import InputError
from emulator.common.files import check_writable
from emulator.trace.inputs import parse_input


@click.command("capture")
@click.argument("model")
@click.option("-o", "--output", metavar="F", help="Where to write it.  [default: NAME.json.gz]")
@click.option("--input", "sample", metavar="SHAPE", help="One sample: 3x224x224, seq:384 or a feature count.")
@click.option(
    "--batch-per-gpu", type=click.IntRange(1, 2**24), metavar="N", help="The trace's default batch."
)
@force_option
@json_option
def command(
    model: str, output: str | None, sample: str | None, batch_per_gpu: int | None, force: bool, as_json: bool
) -> None:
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
    try:
        shape = None if sample is None else parse_input(sample)
    except InputError as error:
        raise error.at("--input") from None
    if output is not None:
        check_writable(output, force, "trace")

    from emulator.capture.meta.capture import capture_subject
    from emulator.capture.meta.specs import load_subject
    from emulator.trace.file import write_trace

    with redirect_stdout(sys.stderr):
        subject = load_subject(model)
        output = output or re.sub(r"[^\w.-]", "_", subject.name) + ".json.gz"
        check_writable(output, force, "trace")
        trace = capture_subject(subject, shape, batch_per_gpu)
    write_trace(trace, output, force)
    announce(trace, output, as_json)
