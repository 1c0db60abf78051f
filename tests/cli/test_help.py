"""Help fits one screen, and the shell can complete a line."""

import os
import re
import subprocess
import sys

import click
import pytest

from emulator.cli.main import cli as root
from emulator.cli.main import run
from emulator.scenario.fields import FIELDS, flag


def commands(command=root, words=()):
    yield words, command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name), (*words, name))


def test_help_fits_a_screen_and_help_all_has_every_flag(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for words, command in commands():
        brief, whole = cli(*words, "--help").out, cli(*words, "--help-all").out
        assert sum(-(-len(line) // 80) or 1 for line in brief.splitlines()) <= 44, words
        assert "--help-all" in brief
        flags = {
            each.opts[-1] for each in command.params if isinstance(each, click.Option) and not each.hidden
        }
        assert flags <= set(re.findall(r"--[\w-]+", whole)), words
    assert {f"{each.metadata['group']}:" for each in FIELDS.values()} <= set(
        cli("predict", "--help-all").out.splitlines()
    )


@pytest.fixture
def complete(monkeypatch, capsys):
    """What bash is told for a line whose last word is being typed."""

    def offered(line):
        words = ["gpu-emulator", *line.split(" ")]
        monkeypatch.setenv("_GPU_EMULATOR_COMPLETE", "bash_complete")
        monkeypatch.setenv("COMP_WORDS", " ".join(words))
        monkeypatch.setenv("COMP_CWORD", str(len(words) - 1))
        with pytest.raises(SystemExit) as stop:
            run([])
        assert stop.value.code == 0
        return [each.removeprefix("plain,") for each in capsys.readouterr().out.split()]

    return offered


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("p", ["predict", "plan"]),
        ("trace ca", ["capture"]),
        ("list g", ["gpus"]),
        ("predict --lora-", ["--lora-rank", "--lora-targets", "--lora-dropout"]),
        ("predict --model llama-3.1-8", ["llama-3.1-8b"]),
        ("predict --model resnet5", ["resnet50"]),
        ("predict --model ./c", ["file,./c"]),
        ("predict --gpus x --batch-size 4 --gpu titan-r", ["titan-rtx"]),
        ("predict --tuning ", ["full", "lora", "qlora"]),
        ("predict --dataset cifar", ["cifar10", "cifar100"]),
        ("predict --versus pp_s", ["pp_schedule="]),
        ("predict --scenarios r", ["file,r"]),
        ("predict --gpus ", []),
        ("sweep --link pcie4,nvs", ["pcie4,nvswitch"]),
        ("collective allr", ["allreduce"]),
        ("calibrate --from ", ["file,"]),
        ("run --mode ", ["time", "actual"]),
        ("nonsense --gpu", []),
    ],
)
def test_completion(complete, line, offered):
    assert complete(line) == offered


def test_every_field_is_completed_and_every_offered_name_is_taken(complete):
    assert set(map(flag, FIELDS)) <= set(complete("predict --"))
    for name, field in FIELDS.items():
        if field.metadata["kind"].metavar != "FILE":
            for each in complete(f"predict {flag(name)} "):
                assert field.metadata["kind"].parse(each) is not None or each == "none"


def test_completing_a_command_loads_no_simulator():
    code = "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules)); "
    code += "from emulator.cli.main import main; main()"
    asked = {"_GPU_EMULATOR_COMPLETE": "bash_complete", "COMP_WORDS": "gpu-emulator s", "COMP_CWORD": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | asked, capture_output=True, text=True
    )
    assert done.stdout.split() == ["plain,sweep", "plain,schedule", "False"]
