"""Reorders against oneDNN's own log; layouts, precisions and fusion layer by layer."""

import pytest
import torch
from torch import nn

import emulator
from emulator.capture.meta.capture import capture
from emulator.strategies.simulate import simulate
from emulator.trace.file import check_trace
from tests.methods.networks import Residual, flops, job_of, plain_cnn, saved_bytes

FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def count(trace, kind):
    return sum(each.kind == kind for each in trace.primitives)


@pytest.fixture
def scheduled(tmp_path):
    def trace(text, **fields):
        (path := tmp_path / "schedule.yaml").write_text(text)
        result = job_of(**{"model": "resnet18", "schedule": path, **fields}).workload.trace
        check_trace(result)
        return result

    return trace


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "squeezenet1_1"])
def test_reorders_match_the_log_of_onednn(name, layout, capfd):
    models = pytest.importorskip("torchvision.models", reason="torchvision is not installed")
    model = getattr(models, name)().to(memory_format=FORMATS[layout])
    # On one thread, PyTorch keeps 1x1 convolutions of fewer than 16 samples away from oneDNN.
    x = torch.randn(16, 3, 48, 48).to(memory_format=FORMATS[layout])
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        model(x).sum().backward()
    log = capfd.readouterr().out
    trace = job_of(model=name, gpu="cpu", layout=layout).workload.trace
    assert count(trace, "convolution") == log.count("exec,cpu,convolution")
    assert count(trace, "reorder") == pytest.approx(log.count("exec,cpu,reorder"), rel=0.1)


def test_the_cpu_pays_for_its_reorders():
    plain, last = (emulator.predict(gpu="cpu", layout=each).step_seconds for each in FORMATS)
    assert last < plain


@pytest.mark.parametrize("make", [Residual, plain_cnn])
def test_a_layout_propagates_as_in_pytorch(make, scheduled):
    model, x, seen = make(), torch.randn(2, 3, 32, 32), {}
    layer = "blocks.1" if make is Residual else "3"
    trace = scheduled(f'"{layer}": {{layout: channels-last}}', model=None, trace=capture(model, x))
    model.get_submodule(layer).to(memory_format=torch.channels_last)
    for name, each in model.named_modules():
        if isinstance(each, nn.Conv2d):
            each.register_forward_hook(lambda _, __, y, name=name: seen.update({name: not y.is_contiguous()}))
    model(x)
    forward = [each for each in trace.primitives if each.convolution and each.phase == "forward"]
    assert {p.layer: trace.tensors[p.writes[0]].layout == "channels-last" for p in forward} == seen
    assert set(seen.values()) == {True, False}
    assert any(each.name == "aten::contiguous" for each in trace.primitives)


def test_scheduling_every_layer_is_like_the_scenario_s_own_layout(tmp_path):
    (path := tmp_path / "schedule.yaml").write_text('"*": {layout: channels-last}')
    whole = emulator.predict(precision="amp", layout="channels-last").step_seconds
    assert emulator.predict(precision="amp", schedule=path).step_seconds == pytest.approx(whole, rel=0.02)


def test_a_layer_s_precision_matches_a_really_cast_layer(scheduled):
    class Half(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner.half()

        def forward(self, x):
            return self.inner(x.half()).float()

    model, x = Residual(), torch.randn(8, 3, 96, 96)
    trace = scheduled("blocks: {precision: fp16}", model=None, trace=capture(model, x), gpu="gtx-1080-ti")
    model.blocks = Half(model.blocks)
    real = capture(model, x)
    weights = sum(each.numel() * 2 for each in model.blocks.parameters())  # cast at each step, and kept
    assert (flops(trace), saved_bytes(trace) - weights) == pytest.approx(
        (flops(real), saved_bytes(real)), rel=0.03
    )


def test_a_layer_can_leave_autocast(scheduled):
    trace = scheduled("layer1: {precision: fp32}", precision="amp")
    types = {p.layer: trace.tensors[p.reads[0]].dtype for p in trace.primitives if p.convolution}
    assert {dtype for layer, dtype in types.items() if layer.startswith("layer1")} == {"fp32"}
    assert {dtype for layer, dtype in types.items() if not layer.startswith("layer1")} == {"fp16"}
    inner = [p for p in trace.primitives if p.layer == "layer1.0.conv2" and p.name == "aten::_to_copy"]
    assert not inner


@pytest.mark.parametrize("model", ["resnet18", "bert-base"])
def test_fusion_saves_launches_and_traffic_but_no_arithmetic(model):
    plain, fused = (job_of(model=model, method=each).workload for each in (None, "fuse"))
    check_trace(fused.trace)
    assert flops(fused.trace) == flops(plain.trace)
    assert fused.table.launches.sum() < 0.9 * plain.table.launches.sum()
    assert fused.sizes(8)[1].sum() < plain.sizes(8)[1].sum()
    assert fused.weights.trained_bytes == plain.weights.trained_bytes
    written = set()
    for each in fused.trace.primitives:  # every result is still made before it is used
        activations = {i for i in each.reads if fused.trace.tensors[i].role == "activation"}
        assert each.kind in ("view", "reorder") or activations <= written
        written.update(each.writes)


def test_the_top_layer_of_a_fused_set_schedules_the_set(scheduled):
    def scales(text):
        return {p.layer: p.time_scale for p in scheduled(text, model="vgg11").primitives if p.convolution}

    assert scales("features.1: {time_scale: 0.5}")["features.0"] == 1
    fused = scales("features.1: {time_scale: 0.5, fuse: true}\nfeatures.0: {time_scale: 3, fuse: true}")
    assert (fused["features.0"], fused["features.3"]) == (0.5, 1)
    frozen = scheduled("features: {fuse: true}\nfeatures.1: {freeze: true}", model="vgg11")
    assert [p.name for p in frozen.parameters if p.gradient is None] == [
        "features.0.weight",
        "features.0.bias",
    ]


@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
def test_a_fused_kernel_is_timed_as_the_operator_that_leads_it(model):
    plain, fused = (job_of(model=model, precision="amp", method=name) for name in (None, "fuse"))
    assert 0.5 < simulate(fused).step_seconds / simulate(plain).step_seconds < 1
