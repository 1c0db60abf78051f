import csv
import json
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import pytest

import emulator
from emulator.common.units import format_seconds


def line(text, start):
    return next(each for each in text.splitlines() if each.startswith(start))


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_answer_comes_first_then_why_then_what_it_rests_on(cli):
    p = emulator.predict(gpus=4, link="nvlink", epochs=90)
    text = cli("predict", "--gpus", 4, "--link", "nvlink", "--epochs", 90).out
    assert text.startswith("resnet18 · DataParallel · 4 × A100, NVLink")
    starts = ["total", "epoch", "step", "speedup", "scatter", "backward", "memory", "Bound by", "Compute is"]
    places = [text.index(f"\n{each}") for each in starts]
    assert places == sorted(places)
    for name in ("total", "epoch", "step"):
        assert format_seconds(getattr(p, f"{name}_seconds")) in line(text, name)
    assert format_seconds(p.phases["replicate"].seconds, p.step_seconds) in line(text, "replicate")
    assert str(p) == text.rstrip("\n")


def test_without_an_epoch_it_names_the_flag(cli):
    for text in (
        cli("predict", "--model", "bert-base").out,
        cli("sweep", "--model", "bert-base", "--gpus", "1,2").out,
    ):
        assert text.count("epoch") == 1
        assert "For an epoch time, add --samples or --dataset." in text


def test_gpu_0_gets_its_own_memory_line_when_it_holds_more(cli):
    text = cli("predict", "--model", "gpt2", "--gpus", 4, "--batch-per-gpu", 16).out
    assert "does not fit" in line(text, "memory")
    assert "gathered" in line(text, "        GPU 0:")
    assert "gathered" not in line(text, "        GPUs 1 to 3:")


def test_versus_sets_both_side_by_side(cli):
    flags = ("predict", "--gpus", 2, "--versus", "strategy=ddp")
    one, two = (emulator.predict(gpus=2, strategy=each) for each in ("dp", "ddp"))
    text, like = cli(*flags).out, two.step_seconds
    cells = " ".join(line(text, "step").split())
    assert cells.startswith(f"step {format_seconds(one.step_seconds, like)} {format_seconds(like)} -")
    assert text.index("\nreplicate") < text.index("\nallreduce") < text.index("\noptimizer")
    assert f"With ddp, the same samples take {two.epoch_seconds / one.epoch_seconds:.2f}× the time" in text
    assert cli(*flags, "--json").json["versus"] == two.to_dict()


def test_a_comparison_is_surer_than_its_two_sides(cli):
    text = cli("predict", "--model", "vgg16", "--gpus", 2, "--versus", "slow_gpu=1.5").out
    assert "too close" not in text
    assert "too close to call" in cli("predict", "--gpus", 2, "--versus", "slow_gpu=1.001").out


def test_a_sweep_has_a_row_for_each_point(cli, tmp_path):
    text = cli("sweep", "--gpus", "1,2", "--strategy", "dp,ddp", "--csv", tmp_path / "a.csv").out
    answers, rows = emulator.sweep(gpus=[1, 2], strategy=["dp", "ddp"]), read_csv(tmp_path / "a.csv")
    for p, shown, row in zip(answers, text.splitlines()[3:7], rows, strict=True):
        assert (
            shown.split()[:2]
            == [row["strategy"], row["gpus"]]
            == [p.scenario["strategy"], str(p.scenario["gpus"])]
        )
        assert format_seconds(p.epoch_seconds) in shown
        assert float(row["step_seconds"]) == p.step_seconds
        assert sum(float(row[f"{name}_seconds"]) for name in p.phases) == pytest.approx(p.step_seconds)


def test_a_sweeps_warning_names_its_point(cli):
    warnings = cli("sweep", "--gpu", "t4", "--batch-per-gpu", "8,4096").err
    assert warnings.startswith("warning: batch per GPU 4096: This does not fit")


def test_a_bad_row_keeps_its_place(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("gpus,note\n1,=1+1\n0,bad\n2,fine\n")
    outcome = cli("predict", "--scenarios", tmp_path / "rows.csv", "--csv", tmp_path / "a.csv")
    rows = read_csv(tmp_path / "a.csv")
    assert outcome.status == 2
    assert outcome.out.splitlines()[4].split() == ["2", "error"]
    assert [bool(row["error"]) for row in rows] == [False, True, False]
    assert rows[0]["note"] == "'=1+1"


@pytest.mark.parametrize("strategy", ["dp", "ddp", "fsdp"])
def test_the_timeline_has_a_track_for_each_thread_stream_and_link(cli, tmp_path, strategy):
    p = cli("predict", "--gpus", 2, "--strategy", strategy, "--timeline", tmp_path / "t.json", "--json").json
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (each for each in events if each["ph"] == "X"):
        tracks[names[event["tid"]]].append((event["ts"], event["ts"] + event["dur"]))
    assert {"main thread", "GPU 0 compute", "link collectives"} <= tracks.keys()
    assert ("GPU 1 compute" in tracks) == (strategy == "dp")
    for slices in tracks.values():  # Perfetto drops a slice that overlaps its neighbour
        assert all(end <= start + 1e-6 for (_, end), (start, _) in pairwise(slices))
    end = max(slices[-1][1] for slices in tracks.values())
    assert end / 1e6 == pytest.approx(p["step_seconds"], rel=0.01)


@pytest.mark.parametrize("flag", ["--versus=gpus=1", "--timeline=t.json", "--observed=1s", "--html=a.html"])
def test_a_file_of_scenarios_refuses_flags_for_one(cli, flag):
    outcome = cli("predict", "--scenarios", "rows.csv", flag)
    assert outcome.status == 2
    assert flag.split("=")[0] in outcome.err


def test_a_bad_output_path_leaves_no_other_output(cli, tmp_path):
    assert cli("predict", "--csv", tmp_path / "a.csv", "--html", tmp_path / "no" / "a.html").status == 2
    assert "two outputs" in cli("sweep", "--csv", tmp_path / "a", "--html", tmp_path / "a").err
    assert not list(tmp_path.iterdir())


def test_text_and_notebook_answers_load_nothing_heavy():
    script = (
        "import sys, emulator; from emulator.cli.main import run; run(['predict', '--gpus', '4']);"
        "emulator.predict(gpus=2)._repr_html_(); assert not {'matplotlib', 'scipy', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_a_sweep_on_one_gpu_has_no_speedup_column(cli):
    assert "speedup" not in cli("sweep", "--gpu", "a100,h100").out
    assert "speedup" in cli("sweep", "--gpus", "1,2").out


def test_a_value_without_its_flag_is_told_where_it_goes(cli):
    outcome = cli("sweep", "--gpus", 1, 2)
    assert outcome.status == 2 and "'2' belongs to no flag" in outcome.err and "commas" in outcome.err


def test_a_schedule_that_does_not_fit_claims_no_gain(cli):
    text = cli("schedule", "--gpu", "t4", "--batch-per-gpu", 20_000).out
    assert "No schedule that the search tried fits" in text and "Throughput" not in text


def test_a_priced_plan_warns_of_adapters_that_its_launch_leaves_out(tmp_path):
    (prices := tmp_path / "p.yaml").write_text("machines:\n- {gpu: h100, gpus: 1, price_per_gpu_hour: 2}\n")
    job = {"model": "llama-3.2-1b", "tuning": "lora", "tokens": "1M", "global_batch": 1}
    assert "does not add the adapters" in str(emulator.plan(prices, framework="torchtitan", **job))
    assert "does not add the adapters" not in str(emulator.plan(prices, framework="transformers", **job))


def test_a_files_name_cannot_steer_the_terminal_from_a_launch(tmp_path):
    shape = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1000}
    (path := tmp_path / "a\x1b[31m.json").write_text(json.dumps({"model_type": "llama", **shape}))
    text = str(emulator.plan(model=str(path), global_batch=1, framework="transformers"))
    assert "To launch it" in text and "\x1b" not in text
