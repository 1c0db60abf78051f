"""Whatever goes wrong, measuring stops, leaves no process, keeps its readings and harms no earlier file."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from emulator.calibrate.probe import processes as probe_processes
from emulator.hardware.calibration import read_calibration

ROOT = Path(__file__).resolve().parents[2]
SCRIPTED = "tests.probes.scripted_stages"


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    pids, folder = tmp_path / "pids", tmp_path / "work"
    pids.mkdir()
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PROBE_PIDS", str(pids))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(probe_processes, "STAGES", SCRIPTED)
    yield folder
    deadline = time.monotonic() + 10
    while left := [each.name for each in pids.iterdir() if is_running(each.name)]:
        assert time.monotonic() < deadline, f"still running: {left}"
        time.sleep(0.05)


def in_a_process(fault, *arguments):
    """The command in a process of its own, which its workers may signal."""
    start = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"from emulator.calibrate.probe import processes as p; p.STAGES = {SCRIPTED!r};"
        "from emulator.cli.main import main; main()"
    )
    environment = {**os.environ, "PROBE_FAULT": fault, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", start, "calibrate", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=50)


def assert_kept(path):
    calibration = read_calibration(path)
    assert (calibration.host.launch_seconds, calibration.curves[0].bytes) == (6e-6, (2**10, 2**26))
    return " ".join(calibration.notes)


def test_without_a_fault_it_says_what_it_measures_and_what_to_run_next(cli):
    outcome = cli("calibrate", "-o", "box.yaml")
    assert (outcome.status, assert_kept("box.yaml")) == (0, "")
    assert "2 × NVIDIA A40" in outcome.err
    assert "--calibration box.yaml --gpus 2" in outcome.out


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [("hang", 3, "nothing happened for"), ("death", 50, "rank 1 died"), ("memory", 50, "out of memory")],
)
def test_a_failure_keeps_the_readings_beside_the_earlier_file(
    cli, folder, monkeypatch, fault, timeout, cause
):
    monkeypatch.setenv("PROBE_FAULT", fault)
    (folder / "box.yaml").write_text("earlier")
    outcome = cli("calibrate", "-o", "box.yaml", "--force", "--timeout", timeout)
    assert (outcome.status, cause in outcome.err, cause in assert_kept("box-partial.yaml")) == (1, True, True)
    assert (folder / "box.yaml").read_text() == "earlier"


def test_a_failure_keeps_the_end_of_nccls_message_and_the_logs(cli, monkeypatch):
    monkeypatch.setenv("PROBE_FAULT", "nccl")
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    outcome = cli("calibrate", "-o", "box.yaml")
    assert re.search("NCCL error.*No space left.*--shm-size", assert_kept("box.yaml"))
    log = Path(re.search(r"logs are in (\S+)\.", outcome.err)[1]).read_text()
    assert "NCCL WARN from rank 1" in log and log.count("and so on") >= 200


def test_a_card_without_kernels_ends_measuring_at_once(cli, folder, monkeypatch):
    monkeypatch.setenv("PROBE_FAULT", "kernel")
    outcome = cli("calibrate")
    assert (outcome.status, outcome.err.count("no kernels"), list(folder.iterdir())) == (1, 1, [])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interruption_keeps_the_readings(name):
    done = in_a_process(name, "-o", "box.yaml")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "interrupted" in assert_kept("box.yaml")


def test_workers_end_with_a_supervisor_that_is_killed(folder):
    assert in_a_process("SIGKILL").returncode == -9
    assert not list(folder.iterdir())


@pytest.mark.parametrize(("fault", "cause"), [("busy", "GPU 1 at 90%"), ("driver", "driver initialization")])
def test_a_machine_that_cannot_be_measured_gets_no_file(cli, folder, monkeypatch, fault, cause):
    monkeypatch.setenv("PROBE_FAULT", fault)
    outcome = cli("calibrate")
    assert (outcome.status, cause in outcome.err, list(folder.iterdir())) == (1, True, [])


def test_a_busy_gpu_can_be_left_out_or_put_up_with(cli, monkeypatch):
    monkeypatch.setenv("PROBE_FAULT", "busy")
    assert "notes" not in cli("calibrate", "--gpus", 1, "--json").json
    assert "too slow" in cli("calibrate", "--allow-busy", "--json").json["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--gpus 3", "only 2 GPUs"),
        ("--nodes 2", "torchrun"),
        ("--collective allreduce", "--from"),
        ("--timeout nan", "--timeout"),
        ("--timeout 0", "--timeout"),
        ("--from a.txt --quick", "--quick"),
        ("--from a.txt --runs b.csv", "--runs"),
        ("--runs b.csv --gpus 2", "--gpus"),
        ("--runs b.csv -o b.png --plot b.png", "two outputs"),
    ],
)
def test_flags_that_do_not_apply_are_refused(cli, folder, arguments, cause):
    outcome = cli("calibrate", *arguments.split())
    assert (outcome.status, cause in outcome.err, list(folder.iterdir())) == (2, True, [])


@pytest.mark.parametrize("mode", ["--runs", "--from"])
def test_the_output_never_replaces_the_input(cli, tmp_path, mode):
    (path := tmp_path / "mine.csv").write_text("gpus,measured_ms\n2,50\n")
    outcome = cli("calibrate", mode, path, "-o", path, "--force")
    assert (outcome.status, "is also an input" in outcome.err) == (2, True)
    assert path.read_text() == "gpus,measured_ms\n2,50\n"
