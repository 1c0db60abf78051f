"""`run`: an unmodified training script, on emulated GPUs."""

import linecache
import re
import traceback
from contextlib import nullcontext

import click

from emulator.cli.options import Flags, ScenarioCommand, file_option, flag_values, option
from emulator.cli.output import Output, announce, note, warn
from emulator.cli.script_line import printing_to_stderr, split_script
from emulator.cli.trace import next_step
from emulator.common.errors import InputError
from emulator.common.files import read_text
from emulator.scenario.parsing import make_scenario
from emulator.trace.file import write_trace

_NO_CUDA = re.compile(
    "no NVIDIA driver|CUDA driver version is insufficient|not compiled with CUDA|No CUDA GPUs are available"
    "|without ATen_cuda library|not linked with support for cuda"
)
_NOT_IN_A_TRACE = ("gpu", "strategy", "recompute", "tuning")
_RANK_VARIABLES = [(name,) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]


@click.command("run", cls=ScenarioCommand, context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- SCRIPT [ARGS]...")
@option(
    "--mode",
    "time|actual",
    "time: compute nothing, and take as long as the GPUs would. actual: compute everything here. [time]",
    default="time",
)
@option(
    "--out-of-memory",
    "warn|raise",
    "When an emulated GPU would run out: warn, or raise PyTorch's error. [warn]",
    default="warn",
)
@file_option("timeline", "OUT.json", "Write the first passes as a Chrome trace, for Perfetto.")
@file_option("trace", "TRACE", "Keep the script's usual iteration, for `predict --trace`.", "-o --output")
def command(out: Output, words: Flags, mode: str, out_of_memory: str, **flags: Flags) -> int:
    """Run a training script unchanged, as if this machine had the GPUs.

    The model, batch size, precision, optimizer and loader are the script's own. At its end comes a report of
    where the time went. With --json, what the script prints goes to stderr.

    \b
    Examples:
      gpu-emulator run --gpus 4 --link nvlink -- train.py --epochs 1
      gpu-emulator run -o mine.json.gz -- train.py
      gpu-emulator run --gpus 4 --mode actual --timeline run.json -- train.py
      gpu-emulator run --gpu h100 --gpus 16 --nodes 2 --network ib-8x400g -- train_ddp.py
    """
    script, arguments = split_script(words, "with --strategy ddp it stands for rank 0.")
    scenario = make_scenario(flag_values(flags))
    read_text(script)
    out.check()
    if "trace" in out.paths and (scenario.model or scenario.trace):
        raise InputError("keeps the script's own model. Leave out --model and --trace.", "-o")
    announce(f"Starting {script} on emulated GPUs.")

    from emulator.capture.record.children import ending_children
    from emulator.live.emulation import Emulation
    from emulator.live.script import emulating
    from emulator.report.text.live import format_report, live_title
    from emulator.report.timeline import spans_trace

    emulation = Emulation(scenario, mode, out_of_memory, lambda message: warn([message]))
    click.get_current_context().with_resource(ending_children())
    quiet = printing_to_stderr() if out.as_json or "-" in out.paths.values() else nullcontext()
    with quiet, emulating(emulation):
        status = _run(script, arguments)
    report = emulation.report()
    if report.prediction:
        out.write("timeline", lambda: spans_trace(emulation.playback.timeline(), live_title(report)))
    if out.as_json or report.prediction or not status:
        out.show(report.to_dict, lambda: "\n" + format_report(report))
    if not (path := out.paths.get("trace")):
        return status
    if (trace := emulation.trace()) is None or (usual := emulation.iterations.usual()) is None:
        note(f"error: no model was trained on an emulated GPU, so {path} was not written.")
        return status or 2
    write_trace(trace, path, out.force)
    ran = usual.main.timed.scenario.given()
    warn(warning for warning in trace.warnings if warning not in report.warnings)
    note(next_step(trace, path, {name: ran[name] for name in _NOT_IN_A_TRACE if name in ran}))
    return status


def _run(script: str, arguments: list[str]) -> int:
    """Gives the exit status. However the script ends, what it did until then is still reported."""
    from emulator.capture.record.script import run_as_main
    from emulator.live import NotEmulatedError

    try:
        run_as_main(script, arguments)
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            note(str(stop.code))
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        note("error: interrupted.")
        return 1
    except BrokenPipeError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
        if frames and _NO_CUDA.search(str(error)):  # it went past the stand-ins, to a GPU that is not there
            error = NotEmulatedError(f"The CUDA call in `{_innermost_line(error)}`")
        if frames and isinstance(error, KeyError) and error.args in _RANK_VARIABLES:
            error = InputError(f"the script reads {error}, which torchrun would set. Add --strategy ddp.")
        if isinstance(error, InputError | NotEmulatedError):
            note(f"error: {script}{f', line {frames[-1].lineno}' if frames else ''}: {error}")
            return 2
        own = error.__traceback__  # the script's own failure, shown as Python would show it
        while own and own.tb_frame.f_code.co_filename != script:
            own = own.tb_next
        traceback.print_exception(type(error), error, own)
        return 1
    return 0


def _innermost_line(error: Exception) -> str | None:
    """Finds the last line that ran outside PyTorch and this package."""
    lines = [
        linecache.getline(frame.f_code.co_filename, number).strip()
        for frame, number in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "emulator")
    ]
    return lines[-1] if lines else None
