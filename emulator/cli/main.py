"""The entry point: finds the command, and turns failures into messages and exit codes."""

from __future__ import annotations

import io
import os
import sys

import click

from emulator import __version__
from emulator.cli.group import LazyGroup
from emulator.common.errors import InputError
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
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="gpu-emulator")
def cli() -> None:
    """Predict PyTorch training time on GPUs and interconnects that you do not have.

    \b
    Examples:
      gpu-emulator predict --gpus 4 --link nvlink
      gpu-emulator sweep --gpus 1,2,4,8 --link pcie3,pcie4,nvlink --plot scaling.png
    """


def _fail(message: object) -> None:
    click.echo("error: " + "\n".join(map(printable, str(message).split("\n"))), err=True)


def run(arguments: list[str] | None = None) -> int:
    """Runs one command line. Returns 0 on success, 2 for bad input and 1 for anything else."""
    try:
        status = cli.main(arguments, standalone_mode=False)
        if sys.stdout:  # None if it was closed before we started
            sys.stdout.flush()
    except InputError as error:
        _fail(error)
        return 2
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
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
        if error.name not in ("torch", "torchvision", "transformers"):
            raise
        _fail(f"this command needs {error.name}. Install it with: pip install {error.name}")
        return 1
    return status if isinstance(status, int) else 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can draw the bars
    sys.exit(run())
