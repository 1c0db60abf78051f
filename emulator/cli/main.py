"""The entry point: finds the command, and turns failures into messages and exit codes."""

from __future__ import annotations

import gc
import io
import os
import sys

import click

from emulator import __version__
from emulator.cli.group import LazyGroup
from emulator.cli.help import HELP_FLAGS
from emulator.common.errors import InputError, nearest
from emulator.common.files import guarding_inputs
from emulator.common.text import printable

_MODULES = {
    "predict": "predict",
    "sweep": "sweep",
    "plan": "plan",
    "collective": "collective",
    "trace": "trace.group",
    "calibrate": "calibrate",
    "validate": "validate",
    "schedule": "schedule",
    "run": "run",
    "list": "listing",
}


@click.group(
    cls=LazyGroup,
    modules=_MODULES,
    noun="command",
    context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 110},
)
@click.version_option(__version__, prog_name="gpu-emulator")
def cli() -> None:
    """Predict PyTorch training time on GPUs and interconnects that you do not have.

    \b
    Examples:
      gpu-emulator predict --gpus 4 --link nvlink
      gpu-emulator predict --model llama-3.1-8b --tuning lora --tokens 50M
      gpu-emulator sweep --gpus 1,2,4,8 --link pcie3,nvlink --plot scaling.png

    \b
    For completion with Tab, add this to ~/.bashrc (in zsh, write zsh_source):
      eval "$(_GPU_EMULATOR_COMPLETE=bash_source gpu-emulator)"
    """


def _fail(message: object) -> None:
    click.echo("error: " + "\n".join(map(printable, str(message).split("\n"))), err=True)


def _unknown_flag(error: click.NoSuchOption) -> str:
    """Another tool's term comes before a near spelling."""
    from emulator.scenario.fields import FIELDS, flag
    from emulator.scenario.mistakes import term_advice

    options = error.ctx.command.get_params(error.ctx) if error.ctx else []
    flags = [
        name
        for option in options
        if isinstance(option, click.Option) and not option.hidden
        for name in option.opts + option.secondary_opts
    ]
    typed = error.option_name[:80]
    advice = term_advice(typed, {name: field for name, field in FIELDS.items() if flag(name) in flags})
    if not advice and (near := nearest(typed.lstrip("-"), [name.lstrip("-") for name in flags])):
        advice = f"Did you mean --{near}?"
    return f"No such option {typed!r}. {advice or '--help-all lists the options.'}"


def run(arguments: list[str] | None = None) -> int:
    """Runs one command line. Returns 0 on success, 2 for bad input and 1 for anything else."""
    try:
        with guarding_inputs():
            status = cli.main(arguments, complete_var="_GPU_EMULATOR_COMPLETE", standalone_mode=False)
        if sys.stdout:  # None if it was closed before we started
            sys.stdout.flush()
    except InputError as error:
        _fail(error)
        return 2
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.NoSuchOption as error:
        _fail(_unknown_flag(error))
        return 2
    except click.ClickException as error:
        _fail(error.format_message())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted.")
        return 1
    except BrokenPipeError:
        # Python flushes stdout once more on exit; give it somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        _fail(error)
        return 1
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "torchvision", "transformers", "diffusers"):
            raise
        _fail(f"this command needs {error.name}. Install it with: pip install {error.name}")
        return 1
    return status if isinstance(status, int) else 0


def main() -> None:
    brief = sys.argv[1:2] not in (["run"], ["trace"], ["calibrate"])  # those time code, or run the user's
    if brief:  # starting BLAS threads and searching for cycles would take a third of a short command
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can draw the bars
    status = run()
    if brief:
        gc.freeze()  # or Python searches everything again on its way out
    sys.exit(status)
