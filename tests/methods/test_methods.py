"""Methods as users give them: names, parameters, their own classes, and change over training."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import emulator
from emulator import InputError
from emulator.methods import Event, Method
from emulator.methods.builtin import METHODS
from emulator.models.builtin import load_builtin
from emulator.trace.file import check_trace
from emulator.trace.schema import Measurement
from tests.methods.networks import flops, job_of

ROOT = Path(__file__).parents[2]
OWN = f"{ROOT}/examples/my_method.py:ProgressiveResizing"


class At(Method):
    def __init__(self, event, change):
        self.event, self.change = event, change

    def match(self, event, state):
        return self.event in (event, None)

    def apply(self, event, state):
        self.change(event, state)


def measured(trace):
    primitives = tuple(replace(p, host_seconds=(1e-5,), device_seconds=(1e-3,)) for p in trace.primitives)
    return replace(trace, primitives=primitives, gpu="a100", measurements=(Measurement(trace.batch),))


def without_tensors():
    trace = measured(load_builtin("resnet18"))
    bare = tuple(p if p.kind == "accumulate" else replace(p, reads=(), writes=()) for p in trace.primitives)
    return replace(trace, primitives=bare)


@pytest.mark.parametrize("strategy", ["dp", "ddp", "fsdp", "zero1", "zero2"])
def test_all_methods_together_work_under_every_strategy(strategy):
    p = emulator.predict(gpus=4, strategy=strategy, precision="amp", method=list(METHODS))
    check_trace(p.job.workload.trace)
    assert sum(each.seconds for each in p.phases.values()) == pytest.approx(p.step_seconds)


def test_the_output_compares_with_and_without(cli):
    flags = ("predict", "--gpus", 8, "--strategy", "ddp", "--link", "pcie3", "--json")
    plain, answer = cli(*flags).json, cli(*flags, "--method", "compress-gradients").json
    what_if = answer["what_if"]
    assert plain["what_if"] is None
    assert what_if["without"] == {key: plain[key] for key in what_if["without"]}
    assert what_if["gain"] == plain["step_seconds"] / answer["step_seconds"] > 1
    assert what_if["gain_low"] < what_if["gain"] < what_if["gain_high"]
    assert what_if["one_gpu_gain"] == 1
    text = cli(*flags[:-1], "--method", "colout:p_row=0.2", "--method", "blurpool").out
    assert "What if: colout:p_row=0.2 + blurpool" in text and "on one GPU" in text


def test_a_baseline_does_not_follow_the_what_if():
    p = emulator.predict(baseline_ms=100, method="sam")
    assert p.what_if.without.step_seconds == pytest.approx(0.1)
    assert p.step_seconds > 0.17


def test_measured_times_are_carried_into_copies():
    trace = measured(load_builtin("resnet18"))
    plain, p = (emulator.predict(trace=trace, method=each) for each in (None, "checkpointing"))
    again = [each for each in p.job.workload.trace.primitives if each.phase == "backward"]
    before = [each for each in plain.job.workload.trace.primitives if each.phase == "backward"]
    kernels = [sum(each.kind != "reorder" for each in rows) for rows in (again, before)]
    assert p.step_seconds - plain.step_seconds == pytest.approx((kernels[0] - kernels[1]) * 1e-3, rel=0.02)


@pytest.mark.parametrize("method", ["blurpool", "checkpointing", "fuse"])
def test_a_trace_without_tensors_is_refused_with_the_reason(method):
    with pytest.raises(InputError, match=r"needs to know .* `trace record`"):
        emulator.predict(trace=without_tensors(), method=method)


def test_without_tensors_only_the_first_layers_can_be_frozen():
    bare, whole = (
        job_of(trace=t, method="layer-freezing") for t in (without_tensors(), load_builtin("resnet18"))
    )
    assert bare.workload.weights.trained_bytes == whole.workload.weights.trained_bytes
    assert flops(bare.workload.trace) == pytest.approx(flops(whole.workload.trace), rel=0.05)
    with pytest.raises(InputError, match="how gradients flow"):
        job_of(trace=without_tensors(), method=At(Event.FIT_START, lambda _, state: state.freeze("layer3")))


def test_a_trace_without_layers_is_refused_with_the_reason():
    trace = load_builtin("resnet18")
    trace = replace(trace, primitives=tuple(replace(each, layer="") for each in trace.primitives))
    with pytest.raises(InputError, match="which layer each operator belongs to"):
        job_of(trace=trace, method="checkpointing")
    # A profiler names modules by their types, and parameters are then named otherwise.
    trace = replace(trace, primitives=tuple(replace(each, layer="Conv2d_0") for each in trace.primitives))
    with pytest.raises(InputError, match=r"no operator in 'layer1\.0'.* 'Conv2d_0'"):
        job_of(trace=trace, method="checkpointing")


def test_the_total_follows_methods_that_change_over_training():
    fields = {"epochs": 10, "samples": 128_000}
    plain = emulator.predict(**fields)
    p = emulator.predict(method="selective-backprop", **fields)
    always = emulator.predict(method="selective-backprop:start=0,end=1", **fields)
    assert [(each.first_epoch, each.last_epoch) for each in p.what_if.stages] == [(1, 5), (6, 9), (10, 10)]
    assert p.step_seconds == plain.step_seconds
    steps = 1000 * (6 * plain.step_seconds + 4 * always.step_seconds)
    warm_up = plain.total_seconds - 10_000 * plain.step_seconds
    # The half-size batch is a new shape, whose plans are made once; the last epoch's were made in the first.
    assert 1.5 * warm_up < p.total_seconds - steps < 2.5 * warm_up
    assert p.what_if.stages[-1].seconds == pytest.approx(1000 * plain.step_seconds)


def test_a_steady_method_has_one_stage_and_a_long_run_is_sampled():
    p = emulator.predict(method="colout", epochs=10**6)
    assert len(p.what_if.stages) == 1
    assert p.total_seconds == pytest.approx(10**6 * p.epoch_seconds, rel=0.5)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"method": "layer-freezing"}, "Add --epochs"),
        ({"method": "layer-freezing", "batch_per_gpu": 2500}, "In epoch 1 this does not fit"),
        ({"method": "compress-gradients", "gpus": 2}, "no effect under dp"),
        ({"method": "randaugment"}, "--loader-ms-per-sample"),
        ({"method": "blurpool", "model": "gpt2"}, "changes nothing"),
    ],
)
def test_warnings(fields, warning):
    assert any(warning in each for each in emulator.predict(**fields).warnings)


def test_randaugment_slows_a_loader_that_is_the_bottleneck():
    p = emulator.predict(method="randaugment:depth=3,ms_per_op=1", loader_ms_per_sample=2, workers=4)
    assert p.step_seconds == pytest.approx(128 * 5e-3 / 4)


def test_events_come_in_order_and_methods_in_the_order_given():
    seen = []
    job_of(method=[At(None, lambda event, _, name=name: seen.append((event, name))) for name in "ab"])
    assert seen == [(event, name) for event in Event for name in "ab"]


def test_your_own_method_from_a_file_and_as_an_object(cli):
    answer = cli("predict", "--method", f"{OWN}:initial_scale=0.5", "--epochs", 10, "--json").json
    assert answer["step_seconds"] == pytest.approx(emulator.predict(input="3x112x112").step_seconds)
    assert len(answer["what_if"]["stages"]) == 5
    faster = At(Event.FIT_START, lambda _, state: (state.scale_time("layer*", 0.5), state.freeze("conv1")))
    assert emulator.predict(method=faster).what_if.gain > 1.2
    lean = At(Event.FIT_START, lambda _, state: state.recompute("layer?.?"))
    assert emulator.predict(method=lean).memory_bytes == emulator.predict(method="checkpointing").memory_bytes


def test_a_mistake_in_your_own_method_gets_its_line(cli, tmp_path):
    (path := tmp_path / "my own.py").write_text("class M:\n  match = apply = lambda *_: 1 / 0\n")
    outcome = cli("predict", "--method", f"{path}:M")
    assert outcome.status == 2 and "line 2: M raised ZeroDivisionError" in outcome.err
    for name, value in (("input_ratio", math.nan), ("passes", 0), ("trace", None), ("typo", 1)):
        with pytest.raises(InputError, match=name):
            job_of(method=At(None, lambda _, state, name=name, value=value: setattr(state, name, value)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("colot", "Did you mean 'colout'?"),
        ("colout:prow2=0.1", "Did you mean 'p_row'?"),
        ("colout:p_row=1.5", "out of range"),
        ("colout:p_row=nan", "not a finite number"),
        ("colout:p_row=0,2", "point for decimals"),
        ("sam:rho=0.05", "takes no parameters"),
        ("checkpointing:layers=layr1", "Did you mean 'layer1'?"),
        ("missing.py:M", "cannot be read"),
        (OWN[:-3], "Did you mean 'ProgressiveResizing'?"),
    ],
)
def test_bad_methods(cli, spec, message):
    outcome = cli("predict", "--method", spec)
    assert outcome.status == 2 and message in outcome.err


def test_spelling_and_spacing_are_forgiven():
    assert job_of(method="ColOut: P_Row = 0.2, p_col=0.1  Blur_Pool") == job_of(
        method=["colout:p_row=0.2,p_col=0.1", "blurpool"]
    )


WORDS = [
    *METHODS,
    ":",
    ",",
    "=",
    " ",
    "keep",
    "p_row",
    "layers",
    "every",
    "0",
    "0.99",
    "1",
    "-1",
    "1e30",
    "*",
    "[",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(WORDS) | st.text("ab%\x00é", max_size=3), max_size=7).map("".join))
def test_any_text_gives_a_job_or_an_input_error(text):
    try:
        assert job_of(method=text).workload.trace.primitives
    except InputError as error:
        assert "raised" not in str(error)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "gpus,method\n1,{path}:M\n"),
        ("rows.csv", "gpus,method\n1,colout {path} : M\n"),
        ("rows.yaml", "- method: [sam, '{path}:M']\n"),
    ],
)
def test_a_scenario_file_cannot_run_code(cli, tmp_path, name, text):
    (path := tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (rows := tmp_path / name).write_text(text.format(path=path))
    outcome = cli("predict", "--scenarios", rows)
    assert outcome.status == 2 and "only built-in methods" in outcome.err
    assert not (tmp_path / "ran").exists()


def test_a_bad_method_in_a_file_gets_its_line(cli, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("gpus,method\n1,sam\n1,blurpol\n")
    outcome = cli("predict", "--scenarios", rows)
    assert "line 3" in outcome.err and "Did you mean 'blurpool'?" in outcome.err


def test_list_methods(cli):
    records = {each["name"]: each for each in cli("list", "methods", "--json").json}
    assert records["colout"]["parameters"]["p_row"] == 0.15
    assert "selective-backprop" in cli("list", "methods").out


def test_a_plain_prediction_imports_no_method():
    code = (
        "import sys; from emulator.cli.main import run; run(['predict', '--gpus', '2']);"
        "sys.exit(any(name.startswith('emulator.methods') for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0
