"""Real files of every generation, against the figures that their manifest gives."""

import csv
import json
import statistics
from functools import cache

import msgspec
import pytest
from msgspec.structs import replace

from emulator.capture.profiler.importer import import_profile
from emulator.common.errors import InputError
from emulator.models.builtin import load_builtin
from emulator.sim.replay import replay


@pytest.fixture(scope="module")
def imported(samples):
    @cache
    def run(part, **flags):
        return import_profile(sorted((samples / "profiler").glob(f"*{part}*")), **flags)

    return run


def test_every_training_trace_agrees_with_the_manifest(samples, imported):
    with open(samples / "profiler" / "manifest.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["gpu_busy_ms_per_step"]]
    assert len(rows) >= 22
    for row in rows:
        trace = imported(row["file"], rank=int(row["rank"]))
        measured, busy = (
            trace.measurements[0],
            [each for each in json.loads(row["gpu_busy_ms_per_step"]) if each],
        )
        assert trace.world_size == int(row["world_size"]), row["file"]
        if int(row["steps"]):
            assert measured.steps == len(busy), row["file"]
        assert measured.device_busy_seconds * 1e3 == pytest.approx(statistics.median(busy), rel=0.02), row[
            "file"
        ]
        if sizes := row["collective_bytes_per_step"]:
            assert measured.collective_bytes == pytest.approx(statistics.median(json.loads(sizes)), rel=0.02)
        if steady := row["steady_step_ms"]:
            assert replay(trace).step_seconds * 1e3 == pytest.approx(float(steady), rel=0.03), row["file"]
        stored = msgspec.json.encode(trace)
        assert not any(private in stored for private in (b"/home", b"/tmp", b"node0", b".py")), row["file"]


@pytest.mark.parametrize(("part", "low", "high"), [("v100_ws1", 0.48, 0.53), ("a100_ws2", 0.98, 1.001)])
def test_twice_as_fast_kernels_halve_only_the_gpu_bound_step(imported, part, low, high):
    trace = imported(part)
    faster = replace(trace, primitives=tuple(replace(each, time_scale=0.5) for each in trace.primitives))
    assert low < replay(faster).step_seconds / replay(trace).step_seconds < high


def test_resnet50_has_its_known_size(imported):
    trace = imported("workers4")
    assert (trace.batch, trace.input, len(trace.parameters), len(trace.buffers)) == (
        32,
        "3x224x224",
        161,
        159,
    )
    assert trace.parameter_count == 25_557_032
    for phase, flops in (("forward", 8.18e9), ("backward", 16.12e9)):
        assert sum(each.flops for each in trace.primitives if each.phase == phase) / 32 == pytest.approx(
            flops, rel=0.01
        )
    made = {i for each in trace.primitives if each.phase in ("load", "forward") for i in each.writes}
    saved = {i for each in trace.primitives if each.phase == "backward" for i in each.reads} & made
    assert sum(trace.tensors[i].bytes for i in saved) / 32 == pytest.approx(85.9e6, rel=0.02)


def test_a_ddp_trace_without_shapes_gives_every_parameter_and_fits_its_model(imported):
    model = load_builtin("resnet50")
    sizes = [
        sorted(t.tensors[each.tensor].elements for each in t.parameters)
        for t in (imported("v100_ws1"), model)
    ]
    assert sizes[0] == sizes[1]
    named = imported("v100_ws1", model=model, batch=32)
    assert [each.name for each in named.parameters] == [each.name for each in model.parameters]
    assert named.warnings == ()


def test_waits_for_peers_are_taken_out_of_a_merged_file(imported):
    trace = imported("merged")
    sent = [each for each in trace.primitives if each.collective]
    assert (trace.precision, trace.batch, {each.owner for each in sent}) == ("amp", 256, {"strategy"})
    # The slowest rank, which waits for nobody, spends 1.2 ms a step in NCCL; this one 27.5 ms.
    assert sum(each.device_seconds[0] for each in sent) == pytest.approx(1.2e-3, rel=0.1)
    assert sum(each.collective.peer_wait_seconds for each in sent) == pytest.approx(26.3e-3, rel=0.02)


def test_the_gpu_only_file_says_so(imported):
    with pytest.raises(InputError, match="GPU-only"):
        imported("gpu_only")


def test_predict_reads_a_profiler_file_as_it_is(samples, cli):
    path = samples / "profiler" / "single_resnet50_v100_2021_workers4.json.gz"
    answers = [cli("predict", "--trace", path, "--gpus", gpus, "--json").json for gpus in (1, 2, 4, 8)]
    steps = [each["step_seconds"] for each in answers]
    assert steps[0] == pytest.approx(0.1265, rel=0.03)
    assert steps == sorted(steps)


def test_a_prediction_on_the_recorded_gpu_gives_the_recorded_step(samples, cli):
    answer = cli("predict", "--trace", samples / "profiler" / "single_vgg13_h100.json.gz", "--json").json
    assert answer["step_seconds"] == pytest.approx(0.3464, rel=0.02)
