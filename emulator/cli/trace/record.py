"""`trace record`: runs a training script for a few steps, and records them."""

from __future__ import annotations

import os

import click

from emulator.cli.output import force_option, json_option
from emulator.cli.script_line import printing_to_stderr, split_script
from emulator.cli.trace.output import announce
from emulator.common.errors import InputError
from emulator.common.files import check_writable


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- SCRIPT [ARGS]...")
@click.option(
    "-o", "--output", default="trace.json.gz", show_default=True, metavar="F", help="Where to write it."
)
@click.option(
    "--add", is_flag=True, help="Add this batch size to the trace that is already in the output file."
)
@click.option("--steps", type=click.IntRange(1, 10_000), default=10, show_default=True, help="Steps to time.")
@click.option(
    "--warmup", type=click.IntRange(1, 10_000), default=2, show_default=True, help="Steps to skip first."
)
@click.option(
    "--batch-per-gpu",
    type=click.IntRange(1, 2**40),
    metavar="N",
    help="The script's batch size, if neither a DataLoader nor the input's first dimension gives it.",
)
@force_option
@json_option
def command(
    words: tuple[str, ...],
    output: str,
    add: bool,
    steps: int,
    warmup: int,
    batch_per_gpu: int | None,
    force: bool,
    as_json: bool,
) -> None:
    """Run a training script unchanged, record a few steps, and stop it.

    It finds the model, optimizer and DataLoader by itself, on the CPU or on CUDA. What the script prints
    goes to stderr. Under torchrun, rank 0 writes the trace.

    \b
    Examples:
      gpu-emulator trace record -o mine.json.gz -- train.py --batch 32
      gpu-emulator trace record -o mine.json.gz --add -- train.py --batch 128
      torchrun --nproc-per-node 2 -m emulator trace record -- train.py
    """
    from emulator.trace.file import read_trace, write_trace

    script, arguments = split_script(
        words, "for several ranks, run `torchrun ... -m emulator trace record -- SCRIPT`."
    )
    if os.path.realpath(output) == os.path.realpath(script):
        raise InputError("is the script itself. Choose another name with -o.", output)
    check_writable(output, force or add, "trace")
    earlier = read_trace(output) if add and os.path.exists(output) else None
    if earlier and (earlier.origin != "recorded" or not earlier.measurements):
        raise InputError(
            "was not made by `trace record`, so nothing can be added to it. Choose another name.", output
        )

    from emulator.capture.record.children import ending_children
    from emulator.capture.record.merge import merge
    from emulator.capture.record.script import record_script

    # Children last until all is written: Lightning kills this process when it sees another rank die.
    click.get_current_context().with_resource(ending_children())
    with printing_to_stderr():
        trace = record_script(script, arguments, steps, warmup, batch_per_gpu)
    if os.environ.get("RANK", "0") != "0" and trace.world_size > 1:
        return
    if earlier:
        try:
            trace = merge(earlier, trace)
        except InputError as error:
            raise error.at(output) from None
    write_trace(trace, output, force or add)
    announce(trace, output, as_json)
