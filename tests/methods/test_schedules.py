"""Schedule files, and the search that writes them."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator import InputError
from emulator.capture.meta.capture import capture
from emulator.common.documents import parse_yaml, read_yaml
from emulator.methods import State
from emulator.methods.schedule import Scheduled
from emulator.methods.schedule_file import DIRECTIVES, parse_schedule, read_schedule
from emulator.methods.specs import run_methods
from emulator.models.builtin import load_builtin
from emulator.report.text.schedule import pytorch_settings, schedule_yaml
from emulator.scenario.parsing import make_scenario
from emulator.strategies.simulate import simulate
from emulator.studies.schedule.search import search_schedule
from emulator.trace.file import check_trace
from tests.methods.networks import Residual, job_of
from tests.oracles.fake_ranks import CollectiveLog, allreduce_hook, fake_ranks

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1" / "schedule.yaml"


@pytest.fixture
def write(tmp_path):
    def written(text, encoding="utf-8"):
        (path := tmp_path / "schedule.yaml").write_bytes(text.encode(encoding))
        return str(path)

    return written


def test_format_1_opens():
    job = job_of(schedule=FORMAT_1, strategy="ddp", gpus=2)
    trace, options = job.workload.trace, job.strategy
    check_trace(trace)
    assert (options.bucket_mb, options.bucket_boundaries) == (10, {"layer3.0", "layer3.1"})
    units = job_of(schedule=FORMAT_1, strategy="fsdp", gpus=2).strategy.shard_units
    assert set(units) == {"layer4", *(f"layer{i}.{j}" for i in "123" for j in "01")}
    assert [each.name for each in trace.parameters if each.gradient is None] == ["conv1.weight"]
    convolutions = {each.layer[:6]: each for each in trace.primitives if each.convolution}
    assert [convolutions[f"layer{i}"].time_scale for i in "1234"] == [0.5, 0.5, 1, 1]
    operand = trace.tensors[convolutions["layer4"].reads[0]]
    assert (operand.dtype, operand.layout) == ("bf16", "channels-last")
    assert any((each.name, each.phase) == ("aten::convolution", "backward") for each in trace.primitives)


def test_a_time_scale_applies_once_and_the_nearest_holds(write):
    path = write('layer1.0.conv1: {time_scale: 3}\n"layer*": {time_scale: 0.5}')
    scales = {each.layer: each.time_scale for each in job_of(schedule=path).workload.trace.primitives}
    assert (scales["layer1.0.conv1"], scales["layer1.0.conv2"], scales["fc"]) == (3, 0.5, 1)


def test_halving_every_kernel_halves_a_step_that_the_device_bounds(write):
    p = emulator.predict(schedule=write('"*": {time_scale: 0.5}'), input_on="device", batch_per_gpu=512)
    assert p.what_if.gain == pytest.approx(2, rel=0.01)


def test_layers_that_are_left_out_stay_as_they_were(write):
    for text in ("", "version: 1", "fc: {}", "layer1.0: {shard_unit: true}"):
        assert emulator.predict(schedule=write(text), strategy="fsdp", gpus=4).what_if.gain == 1


def test_files_as_people_save_them(write):
    def directives(path):
        return [each.directives for each in read_schedule(path).entries]

    clean = directives(write("fc: {freeze: false, time_scale: 0.5, layout: channels-last}"))
    messy = "fc:\r\n  Freeze: no\r\n\r\n  Time Scale: 0,5\r\n  LAYOUT: Channels_Last\r\n"
    assert directives(write(messy, "utf-16")) == clean


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("fc:\n  freez: true", 2, "Did you mean 'freeze'?"),
        ("fc: {}\nlayr1*:\n  freeze: true", 2, "Did you mean 'layer1'?"),
        ("patterns:\n  fast: {fuse: yes}\nfc:\n  pattern: fst", 4, "Did you mean 'fast'?"),
        (
            "patterns:\n  a: {time_scale: factor}\nfc:\n  pattern: a\n  params: {factr: 2}",
            5,
            "mean 'factor'?",
        ),
        ("patterns:\n  a: {time_scale: factor}\nfc:\n  pattern: a", 4, "needs the parameter 'factor'"),
        ("patterns:\n  a: {time_scale: f}\nfc:\n  pattern: a\n  params:\n    f: -1", 6, "negative"),
        ("patterns:\n  a: {precision: fp61}\nfc:\n  pattern: a", 4, "Did you mean 'fp"),
        ("patterns:\n  a: {pattern: b}\n  b: {pattern: a}", 3, "refer to each other: a -> b -> a"),
        ("patterns:\n  unused:\n    fuze: true", 3, "Did you mean 'fuse'?"),
        ("paterns:\n  a: {fuse: true}", 1, "Did you mean 'patterns'?"),
        ("bucket_md: 4", 1, "Did you mean 'bucket_mb'?"),
        ("fc:\n  layout: channel-last", 2, "Did you mean 'channels-last'?"),
        ("fc:\n  time_scale: .nan", 2, "not a finite number"),
        ("fc: freeze", 1, "must hold entries"),
        ('"*": {freeze: true}', 1, "nothing is left to train"),
        ("layer1: {recompute: yes}\nlayer1.0: {recompute: no}", 1, "lies inside 'layer1'"),
        ("fc: !!python/object/apply:builtins.print [ran]", 1, "tags are not allowed"),
    ],
)
def test_mistakes_get_their_line_and_the_fix(cli, write, text, line, message):
    outcome = cli("predict", "--schedule", write(text))
    assert (outcome.status, outcome.out) == (2, "")
    assert f"schedule.yaml, line {line}: " in outcome.err and message in outcome.err


def test_limits_and_newer_formats(write):
    chain = "".join(f"  p{i}: {{pattern: p{i + 1}}}\n" for i in range(2000))
    for text, message in (
        ("version: 2", "Upgrade"),
        (f"patterns:\n{chain}  p2000: {{}}", "nest more than"),
        ("".join(f"l{i}: {{}}\n" for i in range(5001)), "up to 5,000"),
        (f'"{"*a" * 300}": {{}}', "limited to 500"),
    ):
        with pytest.raises(InputError, match=message):
            job_of(schedule=write(text))


LAYERS = st.sampled_from(["*", "fc", "layer1", "layer?.0", "*.relu", "*conv*", "[", "[z-a]", ""])
VALUES = st.sampled_from([True, False, None, 0, 0.5, "a", "fp16", "amp", "channels-last", "contiguous", [1]])
KEYS = LAYERS | st.sampled_from([*DIRECTIVES, "patterns", "pattern", "params", "a", "version", "bucket_mb"])
ANYTHING = st.recursive(VALUES, lambda inner: st.dictionaries(KEYS, inner, max_size=3), max_leaves=8)
SOUND = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("fuse", "freeze", "recompute", "shard_unit"), st.booleans()),
        "precision": st.sampled_from(["fp16", "amp", "fp64"]),
        "layout": st.sampled_from(["channels-last", "contiguous"]),
    },
)


@settings(max_examples=120)
@given(ANYTHING | st.dictionaries(LAYERS, SOUND, max_size=3))
def test_any_schedule_gives_a_sound_trace_or_an_input_error(data):
    state = State(trace=load_builtin("resnet18"))
    try:
        run_methods([Scheduled(parse_schedule(parse_yaml(json.dumps(data), "file")))], state)
    except InputError as error:
        assert error.where.startswith("file")
    else:
        check_trace(state.trace)


@pytest.mark.parametrize("strategy", ["dp", "ddp", "zero1", "fsdp", "zero2"])
@pytest.mark.parametrize("link", ["pcie3", "nvlink"])
def test_the_searched_schedule_is_never_slower_and_predicts_as_found(cli, tmp_path, strategy, link):
    flags = ("--strategy", strategy, "--gpus", 4, "--link", link, "--batch-per-gpu", 32, "--json")
    found = cli("schedule", *flags, "-o", tmp_path / "found.yaml").json
    assert found["searched"]["step_seconds"] <= cli("predict", *flags).json["step_seconds"]
    again = cli("predict", *flags, "--schedule", tmp_path / "found.yaml").json
    assert again["step_seconds"] == found["searched"]["step_seconds"]


def test_the_search_wins_on_a_slow_link_and_keeps_your_entries(cli, write, tmp_path):
    mine = write(
        "patterns:\n  f: {time_scale: x}\nlayer1: {pattern: f, params: {x: 0.5}, bucket_boundary: no}"
    )
    flags = ("schedule", "--strategy", "ddp", "--gpus", 8, "--link", "pcie3", "--schedule", mine)
    found = cli(*flags, "--json", "-o", tmp_path / "found.yaml").json
    assert found["gain"] > 1.005
    written = read_yaml(tmp_path / "found.yaml").data
    assert written.items() >= read_yaml(mine).data.items()
    assert not any(key.startswith("layer1.") for key in written)
    assert cli(*flags, "-o", mine).status == 2 and "pattern: f" in Path(mine).read_text()


def test_the_search_recomputes_only_what_it_must(cli):
    fields = {"model": "resnet50", "gpu": "rtx-3090", "batch_per_gpu": 320}
    found = search_schedule(make_scenario(fields))
    assert (found.default.fits_memory, found.searched.fits_memory) == (False, True)
    assert found.searched.step_seconds < emulator.predict(method="checkpointing", **fields).step_seconds
    outcome = cli("schedule", "--batch-per-gpu", 100_000)
    assert outcome.status == 0 and "No schedule fits" in outcome.err


def test_the_printed_settings_make_real_ddp_send_the_same_buckets(write):
    model, x = Residual(), torch.randn(2, 3, 32, 32)
    mine = write("bucket_mb: 0.1\nblocks.1: {bucket_boundary: yes, recompute: yes}")
    fields = {"trace": capture(model, x), "strategy": "ddp", "gpus": 4, "schedule": mine}
    found = search_schedule(make_scenario(fields))
    with fake_ranks(4):
        scope = {"model": model, "torch": torch}
        exec(pytorch_settings(found), scope)
        scope["model"].register_comm_hook(None, allreduce_hook)
        for _ in range(3):
            with CollectiveLog() as log:
                scope["model"](x).sum().backward()
    sent = [each.bytes for each in log.sent if each.op == "allreduce"]
    assert sent == [each.bytes for each in simulate(found.job).spans if each.name == "allreduce"]
    assert len(sent) > 2 and type(model.blocks[1]).__name__ == "CheckpointWrapper"


def test_the_printed_settings_make_real_fsdp_send_the_same_bytes(write):
    model, x = Residual(), torch.randn(2, 3, 32, 32)
    mine = write("blocks.0: {shard_unit: no}\nblocks.1: {shard_unit: yes, recompute: yes}")
    fields = {"trace": capture(model, x), "strategy": "fsdp", "gpus": 2, "schedule": mine}
    found = search_schedule(make_scenario(fields))
    with fake_ranks(2):
        exec(pytorch_settings(found), {"model": model})
        with CollectiveLog() as log:
            model(x).sum().backward()
    spans = [each for each in simulate(found.job).spans if each.name in ("allgather", "reduce-scatter")]
    assert sorted((each.op, each.bytes) for each in log.sent) == sorted((s.name, s.bytes) for s in spans)


def test_a_layers_precision_holds_for_what_it_sends(tmp_path):
    (tmp_path / "half.yaml").write_text('"*.mlp": {precision: bf16}')
    fields = {"model": "llama-3.1-8b", "layers": 2, "tp": 2, "framework": "transformers", "precision": "fp32"}
    trace = job_of(**fields, seq_len=128, schedule=tmp_path / "half.yaml").workload.trace
    sent = {
        (each.layer.rpartition(".")[2], each.collective.bytes)
        for each in trace.primitives
        if each.collective and each.phase == "forward" and ".layers." in each.layer
    }
    assert sent == {("o_proj", 128 * 4096 * 4), ("down_proj", 128 * 4096 * 2)}


def test_bf16_mixed_layers_compute_in_the_types_of_autocast(write):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    trace = capture(model, torch.ones(4, 8))
    changed = job_of(trace=trace, schedule=write('"1": {precision: bf16-mixed}')).workload.trace
    with torch.autocast("cpu", torch.bfloat16):
        assert (model[1](torch.ones(4, 8)).dtype, model[1].weight.dtype) == (torch.bfloat16, torch.float32)
    products = [each for each in changed.primitives if each.kind == "matmul" and each.phase == "forward"]
    assert [changed.tensors[each.writes[0]].dtype for each in products] == ["fp32", "bf16", "fp32"]
    assert {changed.tensors[each.tensor].dtype for each in changed.parameters} == {"fp32"}


@pytest.mark.parametrize("precision", ["fp8", "tf32"])
def test_a_precision_of_the_whole_model_is_refused_with_its_flag(write, precision):
    with pytest.raises(InputError, match=f"line 1.*for one layer: .* Use --precision {precision}"):
        read_schedule(write(f"fc: {{precision: {precision}}}"))


def test_a_pipeline_takes_no_what_if_and_is_not_searched_for_one(write):
    fields = {"model": "llama-3.1-8b", "layers": 2, "gpus": 4, "pp": 2}
    for ask in (
        lambda: job_of(**fields, method="checkpointing"),
        lambda: job_of(**fields, schedule=write("bucket_mb: 5")),
        lambda: search_schedule(make_scenario(fields)),
    ):
        with pytest.raises(InputError, match=r"only some of its layers.*--recompute"):
            ask()


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "gpt2", "gpu": "rtx-3090", "batch_per_gpu": 16},
        {"model": "llama-3.1-8b", "layers": 12, "gpu": "a100", "gpus": 8, "seq_len": 8192},
    ],
)
def test_a_schedule_that_is_searched_to_fit_does_fit_when_it_is_predicted(fields, tmp_path):
    found = search_schedule(make_scenario(fields))
    (path := tmp_path / "schedule.yaml").write_text(schedule_yaml(found))
    assert (found.default.fits_memory, found.searched.fits_memory) == (False, True)
    assert emulator.predict(**fields, schedule=path).fits_memory
