"""Awkward requests: each is answered as its plain spelling is, or says why not."""

import csv
import signal
import subprocess
import sys
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

import emulator
from emulator.models.builtin import load_builtin
from emulator.trace.file import write_trace

NET = "--network eth-25g"


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(line):
        command, *rest = line.split()
        return cli(command, "--model", "alexnet", *rest)

    return invoke


def values(answers, *names):
    return [tuple(each["scenario"][name] for name in names) for each in answers]


@pytest.mark.parametrize(
    ("flags", "gpus", "nodes"),
    [
        ("--gpus-per-node 8 --versus nodes=2", 16, 2),
        ("--gpus 8 --gpus-per-node 8 --versus nodes=2", 8, 2),
        ("--gpus-per-node 4 --nodes 2 --versus nodes=4", 16, 4),
        ("--gpus-per-node 4 --nodes 2 --versus gpus=16", 16, 4),
        ("--gpus-per-node 4 --nodes 2 --versus gpus_per_node=8", 16, 2),
        ("--gpus-per-node 4+2 --versus nodes=3", 6, 3),
        ("--gpus 8 --nodes 2 --versus gpus_per_node=4+2", 6, 2),
        ("--gpus 8 --nodes 2 --versus gpus=1", 1, 1),
    ],
)
def test_versus_resizes_a_cluster(run, flags, gpus, nodes):
    assert values([run(f"predict {NET} {flags} --json").json["versus"]], "gpus", "nodes") == [(gpus, nodes)]


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("--versus gpu=h100", "--gpu h100 --baseline-gpu a100"),
        ("--gpu v100 --set gpu=h100", "--gpu h100 --baseline-gpu v100"),
        ("--batch-per-gpu 64 --set batch_per_gpu=256", "--batch-per-gpu 256 --baseline-batch 64"),
        ("--precision fp32 --set precision=amp", "--precision amp --baseline-precision fp32"),
    ],
)
def test_a_baseline_stays_as_it_was_measured(run, line, plain):
    answer, expected = (run(f"predict --baseline-ms 40 {each} --json").json for each in (line, plain))
    step = answer.get("versus", answer)["step_seconds"]
    assert step == pytest.approx(expected["step_seconds"])
    assert step != pytest.approx(0.040, rel=0.05)


@pytest.mark.parametrize("option", ["--set", "--versus"])
def test_dropping_a_baseline_drops_its_conditions(run, option):
    answer = run(f"predict --baseline-ms 40 --baseline-batch 8 {option} baseline_ms= --json").json
    assert answer.get("versus", answer)["step_seconds"] == run("predict --json").json["step_seconds"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --baseline-epoch 9s --versus dataset=imagenet", "Give it as --baseline-ms"),
        ("sweep --baseline-epoch 9s --drop-last yes,no", "Give it as --baseline-ms"),
        ("sweep --baseline-ms 40 --loader-ms-per-sample 0.1,0.2", "add --baseline-workers"),
        ("sweep --baseline-ms 40 --strategy fsdp --mixed-precision no,yes", "add --baseline-precision"),
        ("sweep --samples 1,281,167", "commas separate values"),
        (f"sweep --gpus 8 --nodes 1,2 --strategy dp {NET}", "cannot span nodes"),
        ("predict --gpu 4 --baseline-ms 40", "--gpus 4"),
        ("predict --batch 4", "--batch-per-gpu"),
    ],
)
def test_refusals(run, line, message):
    outcome = run(line)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--gpus 4 {NET}", "--network has no effect"),
        ("--dataset cifar10", "add --input 3x32x32"),
        ("--gpu cpu --gpus 2", "Use --strategy ddp"),
        ("--gpu cpu --backend nccl", "the backend is gloo"),
        ("--samples 1", "smaller than one step's batch"),
        ("--baseline-ms 40 --versus gpu=v100", "taken to be from an a100"),
        ("--baseline-ms 40 --set precision=amp", "add --baseline-precision"),
    ],
)
def test_warnings(run, flags, message):
    outcome = run(f"predict {flags}")
    assert outcome.status == 0
    assert message in outcome.err


def test_a_curve_over_nodes_starts_from_one_gpu(run):
    answers = run(f"sweep --gpus 1,2,4 --nodes 2 {NET} --json").json
    assert values(answers, "gpus", "nodes", "strategy") == [(1, 1, "ddp"), (2, 2, "ddp"), (4, 2, "ddp")]


def test_a_sweep_says_what_it_leaves_out(run):
    answers = run(f"sweep --strategy dp,ddp --gpus 2,4 --gpus-per-node 2 {NET} --json").json
    assert values(answers, "strategy", "gpus") == [("dp", 2), ("ddp", 2), ("ddp", 4)]
    assert all("Left out 1 point" in each["warnings"][-1] for each in answers)


def test_methods_are_listed_with_commas_and_stacked_by_repeating(run):
    answers = run("sweep --method none,colout:p_row=0.2,p_col=0.1 --method sam --json").json
    assert values(answers, "method") == [(["sam"],), (["colout:p_row=0.2,p_col=0.1", "sam"],)]


@pytest.mark.parametrize(
    ("flags", "columns"),
    [
        ("--gpu v100,a100", "gpu precision epoch"),
        ("--epochs 1,90", "epochs total epoch"),
        ("--baseline-ms 40 --baseline-batch 64,128", "baseline_batch epoch"),
    ],
)
def test_a_sweeps_table_shows_what_differs(run, flags, columns):
    assert " ".join(run(f"sweep {flags}").out.splitlines()[2].split()).startswith(columns)


def test_a_trace_of_several_ranks_defaults_to_ddp(cli, tmp_path):
    write_trace(msgspec.structs.replace(load_builtin("alexnet"), world_size=2), path := tmp_path / "t.json")
    assert cli("predict", "--trace", path, "--gpus", 2, "--json").json["scenario"]["strategy"] == "ddp"


def test_a_profile_is_read_once_under_a_progress_bar(cli, tmp_path, monkeypatch):
    seen = []

    @contextmanager
    def bar(description):
        yield lambda done, total: seen.append(description)

    def importer(paths, model, progress):
        progress(1, 1)
        return load_builtin("alexnet")

    monkeypatch.setattr("emulator.cli.options.progress", bar)
    monkeypatch.setattr("emulator.capture.profiler.importer.import_profile", importer)
    (path := tmp_path / "profile.json").write_text('{"traceEvents": []}')
    assert cli("predict", "--trace", path, "--gpus", 2).status == 0
    assert seen == [f"Reading {path}"]


def test_an_output_never_replaces_an_input(run, tmp_path):
    (path := tmp_path / "s.csv").write_text("gpus\n2\n")
    assert run("predict --scenarios s.csv --csv ./s.csv").status == 2
    assert path.read_text() == "gpus\n2\n"


def test_answers_are_refused_as_questions_and_the_fix_works(run, tmp_path):
    asked = run("sweep --gpus 1,2 --gpu v100 --baseline-epoch 9s --csv out.csv --json").json
    assert "keep only the scenario's columns" in run("predict --scenarios out.csv").err
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    (tmp_path / "in.csv").write_text(
        "\n".join(",".join(row[: rows[0].index("step_seconds")]) for row in rows)
    )
    again = run("predict --scenarios in.csv --json").json
    assert [each["step_seconds"] for each in again] == pytest.approx([each["step_seconds"] for each in asked])


def test_a_flag_gives_the_size_of_a_files_nodes(run, tmp_path):
    (tmp_path / "s.csv").write_text("nodes\n1\n2\n")
    answers = run(f"predict --scenarios s.csv --gpus-per-node 4 {NET} --json").json
    assert values(answers, "gpus", "nodes") == [(4, 1), (8, 2)]


def test_python_takes_numpy_values_and_any_iterable():
    plain = emulator.predict(gpus=2, baseline_epoch="8s", input="3x64x64")
    assert emulator.predict(gpus=np.int64(2), baseline_epoch=np.float32(8), input=(3, 64, 64)) == plain
    for counts in (np.arange(1, 3), iter([1, 2]), range(1, 3)):
        assert [each.scenario["gpus"] for each in emulator.sweep(gpus=counts)] == [1, 2]


@pytest.mark.parametrize("value", [True, np.True_, float("nan"), 2.5, []])
def test_python_refuses_what_is_no_count(value):
    with pytest.raises(emulator.InputError, match="gpus"):
        emulator.sweep(gpus=value)


def test_ctrl_c_leaves_no_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr("os.replace", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    outcome = run("sweep --csv out.csv")
    assert (outcome.status, outcome.err.strip(), list(tmp_path.iterdir())) == (1, "error: interrupted.", [])


@pytest.mark.parametrize("ending", ["| true", ">&-"])
def test_a_closed_output_ends_quietly(ending):
    line = f'"$0" -m emulator list datasets {ending}'
    assert subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, check=False).stderr == b""


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--baseline-gpu a100 --gpu v100,a100", "baseline_precision"),
        ("--global-batch 256 --baseline-accumulation 1 --accumulation 1,2", "baseline_batch"),
    ],
)
def test_a_baselines_defaults_are_the_same_at_every_point(run, flags, name):
    assert len(set(values(run(f"sweep --baseline-ms 40 {flags} --json").json, name))) == 1


def test_every_file_is_made_under_a_progress_bar(run, monkeypatch):
    seen = []
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("emulator.cli.output._draw_bar", lambda description, *_: seen.append(description))
    assert run("sweep --gpus 1,2 --csv a.csv --plot a.svg").err == "Wrote a.svg.\nWrote a.csv.\n"
    assert seen[:3] == ["Predicting", "Writing a.svg", "Writing a.csv"]
