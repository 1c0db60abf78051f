"""Timelines follow the Trace Event format, and a pipeline's shows its schedule."""

import json
import math
from collections import defaultdict
from itertools import pairwise

import pytest
from matplotlib.figure import Figure

import emulator
from emulator.report.timeline import chrome_trace
from emulator.strategies.schedules import actions

PIPELINE = {"model": "llama", "layers": 8, "hidden": 1024, "heads": 8, "vocab": 1024, "pp": 2, "gpus": 4}
PIPELINE |= {"framework": "megatron", "accumulation": 6}
METADATA = {
    "process_name": {"name": str},
    "thread_name": {"name": str},
    "process_sort_index": {"sort_index": int},
}


def strictly_read(text):
    """By process and thread name, the complete events. Anything that the format does not define fails."""
    document = json.loads(text, parse_constant=pytest.fail)
    assert document.keys() == {"traceEvents", "displayTimeUnit", "otherData"}
    assert document["displayTimeUnit"] in ("ms", "ns")
    names, tracks = {}, defaultdict(list)
    for event in document["traceEvents"]:
        assert type(event["pid"]) is int and type(event["name"]) is str and event["name"]
        if event["ph"] == "M":
            assert event.keys() - {"tid"} == {"ph", "name", "pid", "args"}
            assert {key: type(value) for key, value in event["args"].items()} == METADATA[event["name"]]
            assert ("tid" in event) == (event["name"] == "thread_name")
            if "name" in event["args"]:
                assert (event["pid"], event.get("tid")) not in names
                names[event["pid"], event.get("tid")] = event["args"]["name"]
        else:
            assert event["ph"] == "X" and event.keys() == {
                "ph",
                "name",
                "cat",
                "pid",
                "tid",
                "ts",
                "dur",
                "args",
            }
            assert type(event["tid"]) is int and type(event["cat"]) is str and type(event["args"]) is dict
            assert all(math.isfinite(event[key]) and event[key] >= 0 for key in ("ts", "dur"))
            tracks[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    for events in tracks.values():  # in whole nanoseconds, as viewers count
        for one, two in pairwise(events):
            assert round(one["ts"] * 1e3) + round(one["dur"] * 1e3) <= round(two["ts"] * 1e3)
    return tracks


def test_data_parallel_is_well_formed():
    p = emulator.predict(gpus=2)
    tracks = strictly_read(chrome_trace(p)[0])
    assert {("GPUs", "GPU 0 compute"), ("GPUs", "GPU 1 compute"), ("Host", "main thread")} <= tracks.keys()


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_each_stage_shows_its_actions_in_order(schedule):
    p = emulator.predict(**PIPELINE, pp_schedule=schedule)
    tracks, chunks = strictly_read(chrome_trace(p)[0]), p.scenario["virtual_stages"]
    rows = [tracks["Pipeline schedule", f"stage {stage}"] for stage in range(2)]
    axes = p.plot("timeline", ax=Figure(figsize=(30, 3)).subplots())
    assert [each.get_text() for each in axes.get_yticklabels()] == ["stage 0", "stage 1"]
    for stage, events in enumerate(rows):
        expected = [(a.kind, a.micro_batch, a.stage) for a in actions(schedule, stage, 2, chunks, 6)]
        assert [(e["cat"], e["args"]["micro_batch"], e["args"]["chunk"]) for e in events] == expected
        numbers = sorted(
            (t.get_position(), t.get_text()) for t in axes.texts if round(t.get_position()[1]) == stage
        )
        assert [int(text) for _, text in numbers] == [each[1] for each in expected]
    assert rows[1][0]["ts"] >= rows[0][0]["ts"] + rows[0][0]["dur"]


@pytest.mark.parametrize("fields", [PIPELINE | {"layers": 2}, {"model": "alexnet", "gpus": 2}])
def test_a_shortened_step_says_so(cli, tmp_path, monkeypatch, fields):
    for module in ("strategies.simulate", "report.timeline"):
        monkeypatch.setattr(f"emulator.{module}.MOST_SHOWN", 4)
    for count, cut in ((4, False), (10, True)):
        asked, words = fields | {"accumulation": count}, f"cut to 4 of its {count} micro-batches"
        outcome = cli("predict", *(f"--{k}={v}" for k, v in asked.items()), "--timeline", tmp_path / "t.json")
        title = emulator.predict(**asked).plot("timeline", ax=Figure().subplots()).get_title("left")
        assert [words in each for each in (outcome.err, (tmp_path / "t.json").read_text(), title)] == [
            cut
        ] * 3
