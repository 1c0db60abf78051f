"""No output destroys an input, a trace, a calibration or a log."""

import json
import os
import shutil
import subprocess
import sys

import msgspec
import pytest

import emulator
from emulator.common.errors import InputError
from emulator.common.files import write_file
from emulator.hardware.calibration import Calibration, write_calibration
from emulator.models.families import family_trace
from emulator.report.plots.pictures import new_figure, render
from emulator.trace.file import read_trace, write_trace
from tests.project.checkout import ROOT

TRACE = family_trace("mlp", 2000, None, None, None)
METHOD = (
    "class M:\n    def match(self, event, state): return False\n    def apply(self, event, state): pass\n"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.yaml").write_text("fc: {freeze: true}\n")
    (tmp_path / "m.py").write_text(METHOD)
    (tmp_path / "rows.csv").write_text("gpus,schedule\n2,s.yaml\n")
    (tmp_path / "soft").symlink_to("s.yaml")
    (tmp_path / "hard").hardlink_to("s.yaml")
    write_trace(TRACE, "t.json.gz")
    write_calibration(Calibration(), "c.yaml")
    (tmp_path / "p.json").write_text('{"schemaVersion": 1, "traceEvents": []}')
    return tmp_path


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict --versus schedule=s.yaml --csv s.yaml", "also an input"),
        ("predict --set schedule=s.yaml --html soft", "also an input"),
        ("predict --schedule soft --csv hard", "also an input"),
        ("predict --scenarios rows.csv --csv s.yaml", "also an input"),
        ("sweep --method none,m.py:M --csv m.py", "also an input"),
        ("schedule --schedule s.yaml -o hard", "also an input"),
        ("predict --csv t.json.gz", "holds a trace"),
        ("predict --timeline p.json", "holds a profiler trace"),
        ("sweep --html c.yaml", "holds a calibration"),
        ("predict --csv soft --html s.yaml", "two outputs"),
        ("predict --csv - --json", "standard output"),
    ],
)
def test_nothing_is_lost(folder, cli, line, cause):
    def contents():
        return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}

    before, outcome = contents(), cli(*line.split(), "--force")
    assert (outcome.status, contents()) == (2, before)
    assert cause in outcome.err


OTHER_WORK = {
    "runs.csv": b"model,gpus,measured_ms,step_seconds\nresnet50,4,97,0.097\n",
    "config.json": b'{"model_type": "llama"}',
    "viewer.json": b'{"traceEvents":[{"ph":"M","name":"thread_name","pid":1}]}',
    "index.html": b"<!doctype html>\n<p>About gpu-emulator</p>",
    "photo.png": b"\x89PNG\r\n\x1a\n Software Matplotlib",
}


@pytest.mark.parametrize(
    "line",
    [
        "predict --csv runs.csv",
        "predict --scenarios rows.csv --csv runs.csv",
        "predict --timeline config.json",
        "predict --timeline viewer.json",
        "predict --html index.html",
        "sweep --gpus 1,2 --csv runs.csv",
        "sweep --gpus 1,2 --html config.json",
        "sweep --gpus 1,2 --plot photo.png",
        "plan --gpus 2 --csv runs.csv",
        "plan --gpus 2 --plot photo.png",
        "validate runs.csv --plot photo.png",
        "schedule -o config.json",
        "calibrate --runs runs.csv -o config.json",
        "calibrate --runs runs.csv -o new.yaml --plot photo.png",
        "run --timeline config.json -- m.py",
        "run -o config.json -- m.py",
        "trace capture torchvision:alexnet -o config.json",
        "trace import p.json -o config.json",
        "trace record -o config.json -- m.py",
    ],
)
def test_other_work_is_not_replaced_without_force(folder, cli, line):
    for name, content in OTHER_WORK.items():
        (folder / name).write_bytes(content)
    outcome = cli(*line.split())
    assert outcome.status == 2 and "add --force" in outcome.err
    assert {name: (folder / name).read_bytes() for name in OTHER_WORK} == OTHER_WORK


def test_a_report_replaces_its_own_kind_and_no_other(folder, cli):
    (folder / "bad.csv").write_text("gpus\nmany\n")
    (folder / "out.json").touch()
    for _ in range(2):
        assert cli("predict", "--csv", "out.csv", "--timeline", "out.json", "--html", "out.html").status == 0
        assert "--force" not in cli("predict", "--scenarios", "bad.csv", "--csv", "out.csv").err
    for flag, name in (("--csv", "out.json"), ("--timeline", "out.html"), ("--html", "out.csv")):
        assert "add --force" in cli("predict", flag, name).err


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_a_plot_replaces_a_plot_of_ours(folder, name):
    write_file(name, render(new_figure(1, 1), name[-3:]))
    first = (folder / name).read_bytes()
    write_file(name, render(new_figure(2, 1), name[-3:]))
    assert (folder / name).read_bytes() != first


def test_a_trace_and_a_calibration_replace_only_their_own_kind(folder):
    write_trace(TRACE, "t.json.gz", overwrite=True)
    with pytest.raises(InputError, match="holds a calibration"):
        write_trace(TRACE, "c.yaml", overwrite=True)
    with pytest.raises(InputError, match="holds a trace"):
        write_calibration(Calibration(), "t.json.gz", overwrite=True)


def test_what_one_command_read_the_next_may_replace(folder, cli):
    assert cli("predict", "--schedule", "s.yaml").status == 0
    for _ in range(2):
        assert cli("predict", "--csv", "s.yaml", "--timeline", "out.json", "--force").status == 0
    assert "step_seconds" in (folder / "s.yaml").read_text()


def test_a_session_sees_a_file_replaced_by_one_of_the_same_size_and_date(folder):
    for name in ("aaa", "bbb"):
        write_trace(msgspec.structs.replace(TRACE, name=name), "t.json", overwrite=True)
        os.utime("t.json", (1, 1))
        assert name in str(emulator.predict(trace="t.json"))
    assert read_trace("t.json").name == "bbb"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(folder, mode):
    (folder / "s.yaml").chmod(mode)
    write_file("soft", "new", force=True)
    assert ((folder / "s.yaml").stat().st_mode & 0o777, (folder / "s.yaml").read_text()) == (mode, "new")


def test_a_dash_is_standard_output_and_holds_nothing_else(folder, cli):
    outcome = cli("sweep", "--gpus", "1,2", "--csv", "-")
    assert len(outcome.out.splitlines()) == 3 and "step_seconds" in outcome.out
    assert "speedup" in outcome.err and not (folder / "-").exists()


@pytest.mark.skipif(not shutil.which("bash"), reason="needs a shell")
def test_pipes_in_and_a_redirected_log_out(folder):
    (folder / "all.log").write_text("earlier\n")
    ours = f"{sys.executable} -m emulator predict"
    script = (
        f"cat t.json.gz | {ours} --trace - --gpus 2 --csv /dev/stdout >> all.log && "
        f"{ours} --gpus 2 --schedule <(echo '\"*\": {{time_scale: 9}}') --json"
    )
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True
    )
    log = (folder / "all.log").read_text()
    assert log.startswith("earlier\n") and "step_seconds" in log and TRACE.name in log
    assert json.loads(done.stdout)["step_seconds"] > 3 * emulator.predict(gpus=2).step_seconds
