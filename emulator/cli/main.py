"""The entry point: finds the command, and turns failures into messages and exit codes."""

import gc
import importlib
import io
import os
import sys
from typing import Any

import click

from emulator import __version__
from emulator.cli.help import HELP_FLAGS
from emulator.common.errors import InputError, nearest, unknown_name
from emulator.common.files import guarding_inputs
from emulator.common.text import printable


class _LazyGroup(click.Group):
    """Imports a command only when it is asked for. `places` has each one's `module:name` in this package."""

    def __init__(self, places: dict[str, str], noun: str, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.places, self.noun = places, noun

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.places)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.places:
            if ctx.resilient_parsing:  # the shell is completing the line
                return None
            raise unknown_name(self.noun, cmd_name, self.places)
        module, name = self.places[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(f"emulator.cli.{module}"), name)
        if ctx.resilient_parsing:
            from emulator.cli.completion import add_completions

            add_completions(command)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        """Offers the names without their descriptions, for which every command would be imported."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name) for name in self.places if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)


_COMMANDS = {
    **{name: f"{name}:command" for name in ("predict", "sweep", "plan", "collective")},
    "trace": "main:trace",
    **{name: f"{name}:command" for name in ("calibrate", "validate", "schedule", "run")},
    "list": "listing:command",
}
_TRACE_COMMANDS = {name: f"trace:{name}_command" for name in ("record", "capture", "import", "show")}
_SETTINGS = {"help_option_names": HELP_FLAGS, "max_content_width": 110}


@click.group(cls=_LazyGroup, places=_COMMANDS, noun="command", context_settings=_SETTINGS)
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


@click.group(cls=_LazyGroup, places=_TRACE_COMMANDS, noun="trace command")
def trace() -> None:
    """Make and inspect traces of your own training step.

    One trace from one device answers for any GPU count: give it to `predict --trace`.

    \b
    Examples:
      gpu-emulator trace record -o mine.json.gz -- train.py --epochs 1
      gpu-emulator trace import profile.pt.trace.json -o mine.json.gz
      gpu-emulator trace show mine.json.gz
    """


def _fail(message: object, status: int) -> int:
    click.echo("error: " + "\n".join(map(printable, str(message).split("\n"))), err=True)
    return status


def _unknown_flag(error: click.NoSuchOption) -> str:
    """Offers our flag for another tool's term, or else the nearest spelling."""
    from emulator.scenario.fields import FIELDS, flag
    from emulator.scenario.parsing import term_advice

    options = click.Command.get_params(error.ctx.command, error.ctx) if error.ctx else []
    shown = [option for option in options if isinstance(option, click.Option) and not option.hidden]
    flags = [name for option in shown for name in option.opts]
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
        return _fail(error, 2)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.NoSuchOption as error:
        return _fail(_unknown_flag(error), 2)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        return _fail("interrupted.", 1)
    except BrokenPipeError:
        # Python flushes stdout once more on exit; give it somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(error, 1)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "torchvision", "transformers", "diffusers"):
            raise
        return _fail(f"this command needs {error.name}. Install it with: pip install {error.name}", 1)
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
