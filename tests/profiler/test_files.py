"""Files as they really arrive: damaged, cut off, re-saved, or of something other than training."""

import gzip
import json
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator.capture.profiler import stream as profiler_json
from emulator.capture.profiler.events import read_recordings
from emulator.capture.profiler.importer import import_profile
from emulator.capture.profiler.pace import find_pace
from emulator.capture.profiler.steps import find_training
from emulator.common.errors import InputError
from emulator.report.text.trace import format_trace
from emulator.studies.trace_summary import summarize
from tests.profiler.synthetic import Loop

LOOP = Loop(world_size=2, loader=500, layers=2)
DOCUMENT, CLEAN = LOOP.document(), LOOP.text().encode()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("profiles") / "secret-host_1.pt.trace.json"

    def run(content):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return import_profile([path])

    return run


@pytest.fixture(params=[2**20, 1024], ids=["one piece", "many pieces"])
def _pieces(request, monkeypatch):
    monkeypatch.setattr(profiler_json, "_CHUNK", request.param)


RESAVED = {
    "gzip": gzip.compress(CLEAN),
    "two gzip members": gzip.compress(CLEAN[:5000]) + gzip.compress(CLEAN[5000:]),
    "BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "sorted keys": json.dumps(DOCUMENT, sort_keys=True, separators=(",", ":")).encode(),
    "header last": json.dumps(dict(reversed(DOCUMENT.items()))).encode(),
    "events reversed": json.dumps(DOCUMENT | {"traceEvents": DOCUMENT["traceEvents"][::-1]}).encode(),
    "log text in the header": CLEAN.replace(b'"schemaVersion": 1,', b'"INFO": ["a "b" \n c",], '),
}


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("form", RESAVED)
def test_resaved_files_give_the_same_trace(read, form):
    assert msgspec.json.encode(read(RESAVED[form])) == msgspec.json.encode(read(CLEAN))


def test_a_bare_array_lacks_only_its_header(read):
    trace = read(DOCUMENT["traceEvents"])
    assert (trace.gpu, trace.measurements) == (None, read(CLEAN).measurements)


FAULTS = {
    "inf": (b'"bytes":', b'"memory bandwidth (GB/s)": inf, "bytes":'),
    "N/A": (b'"bytes":', b'"occupancy": N/A, "bytes":'),
    "NaN": (b'"bytes":', b'"occupancy": NaN, "bytes":'),
    "hex": (b'"bytes":', b'"dst": 0x7fda0e81, "bytes":'),
    "backslashes": (b'"Input Dims":', rb'"Call stack": "C:\Users\new\x\", "Input Dims":'),
    "invalid UTF-8": (b'"sgemm"', b'"sgemm\xff\xfe"'),
    "control characters": (b'"sgemm"', b'"sgemm\x01\n"'),
    "quotes": (b'"sgemm"', b'"sgemm "x" y"'),
    "trailing comma": (b'"dtype": "Float",', b'"dtype": "Float", "x": {"y": 1,},'),
}


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("fault", FAULTS)
def test_malformed_events_are_repaired_with_a_warning(read, fault):
    trace, clean = read(CLEAN.replace(*FAULTS[fault])), read(CLEAN)
    assert (trace.primitives, trace.measurements) == (clean.primitives, clean.measurements)
    assert ["repaired" in each for each in trace.warnings if each not in clean.warnings] == [True]


def test_an_event_with_a_negative_time_is_left_out_with_a_warning(read):
    trace = read(CLEAN.replace(b'"dur": 1000,', b'"dur": -1000,', 1))
    assert "Left out 1 damaged event of the profiler file." in trace.warnings


@pytest.mark.parametrize("earlier", [0, 100])
def test_steps_that_the_gpu_finishes_out_of_order_are_refused(tmp_path, earlier):
    LOOP.write(tmp_path / "p.json")
    training = find_training(read_recordings(tmp_path / "p.json")[0])
    first, second, third = training.steps[:3]
    steps = first, replace(second, done=first.done - earlier), replace(third, done=2 * third.done)
    with pytest.raises(InputError, match="damaged times"):
        find_pace(replace(training, steps=steps), [])


@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content, 0)])
def test_a_cut_off_file_gives_whole_steps_or_says_that_it_is_cut_off(read, pack):
    clean, content, counts = read(CLEAN), pack(CLEAN), set()
    for length in range(len(content) // 40, len(content) - 100, len(content) // 40):
        try:
            trace = read(content[:length])
        except InputError as error:
            assert "cut off" in str(error)
            continue
        assert any("cut off" in each for each in trace.warnings)
        assert trace.measurements[0].device_busy_seconds == clean.measurements[0].device_busy_seconds
        counts.add(trace.measurements[0].steps)
    assert counts >= {1, 2, 3, 4}


def only(*categories):
    return DOCUMENT | {"traceEvents": [each for each in DOCUMENT["traceEvents"] if each["cat"] in categories]}


def on_two_devices():
    document = LOOP.document()
    for index, each in enumerate(document["traceEvents"]):
        if "device" in each["args"]:
            each["args"]["device"] = index // 2 % 2
    return document


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (Loop(backward=False).document(), "inference-only"),
        (only("kernel", "cuda_runtime"), "GPU-only"),
        (only("cpu_op", "user_annotation"), "none of its kernels"),
        (on_two_devices(), "2 GPUs from one process"),
        (only(), "empty trace"),
        (b"[]", "empty trace"),
        (b"", "is empty"),
        (b'{"nodes": []}', "no `traceEvents`"),
        (b"\x1f\x8bnot really gzip", "compression is damaged"),
        (gzip.compress(b" " * 40 * 2**20, 1), "no profiler event in 32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_get_a_message_that_says_what_they_are(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_no_user_name_host_name_or_path_is_kept(read):
    content = CLEAN.replace(b"aten::mse_loss", b"/home/secret-user/op.py(3): f")
    assert b"secret" not in msgspec.json.encode(read(content))


def test_progress_rises_to_the_size_of_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(profiler_json, "_CHUNK", 4096)
    paths = [Loop(world_size=2, rank=rank).write(tmp_path / f"{rank}.json") for rank in (0, 1)]
    seen = []
    import_profile([tmp_path], progress=lambda done, total: seen.append((done, total)))
    total = sum(each.stat().st_size for each in paths)
    assert len(seen) > 10 and seen == sorted(seen) and seen[-1] == (total, total)


def result_or_our_error(read, content):
    try:
        trace = read(content)
    except InputError:
        return
    stored = msgspec.json.decode(msgspec.json.encode(trace), type=type(trace))
    assert "phase" in format_trace(summarize(stored))


SMALL = Loop(world_size=2, loader=500, layers=2, steps=1)
SMALL_TEXT = json.dumps(SMALL.document()).encode()
NAMES = sorted({each["name"] for each in DOCUMENT["traceEvents"]})
NAMES += ["aten::conv2d", "aten::embedding", "aten::cat", "aten::batch_norm", "aten::convolution_backward"]
NAMES += [
    "cudaDeviceSynchronize",
    "cudaEventSynchronize",
    "aten::scaled_dot_product_attention",
    "gloo:all_reduce",
]
NUMBERS = st.sampled_from([0, 1, 2, 7, 16, 64, 100, 101, -1, 1e-9, 1_001_000, 2**40, 2**70, 1e300])
VALUES = st.recursive(
    NUMBERS | st.sampled_from([*NAMES, None, "", "kernel", "cpu_op"]), st.lists, max_leaves=6
)
SHAPES = st.lists(st.lists(st.sampled_from([0, 1, 16, 64, 2**20]), max_size=4), max_size=4)
EDITS = st.one_of(
    st.tuples(st.just("name"), st.sampled_from(NAMES)),
    st.tuples(st.just("Input Dims"), SHAPES),
    st.tuples(
        st.sampled_from(["ts", "dur", "tid", "pid", "correlation", "stream", "rank", "bytes"]), NUMBERS
    ),
    st.tuples(st.sampled_from(["cat", "ph", "args", "Input Dims", "Input type", "Sequence number"]), VALUES),
)


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, len(SMALL_TEXT)), st.integers(0, 40), st.binary(max_size=6)), max_size=6
    )
)
def test_any_bytes_give_a_result_or_our_error(read, edits):
    content = SMALL_TEXT
    for at, removed, added in edits:
        content = content[:at] + added + content[at + removed :]
    result_or_our_error(read, content)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 80), st.booleans(), EDITS), max_size=8))
def test_any_events_give_a_result_or_our_error(read, edits):
    events = SMALL.document()["traceEvents"]
    for index, all_alike, (key, value) in edits:
        chosen = events[index % len(events)]
        for each in [one for one in events if one["name"] == chosen["name"]] if all_alike else [chosen]:
            (each if key in each or not isinstance(each["args"], dict) else each["args"])[key] = value
    result_or_our_error(read, events)
