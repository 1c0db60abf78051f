"""What the installed torch's profiler writes on the CPU, against torch's own counts."""

import json

import pytest
from msgspec.structs import replace

import emulator
from emulator.capture.profiler.importer import import_profile
from emulator.sim.replay import replay

torch = pytest.importorskip("torch")
nn = torch.nn


def set_even_clock(path):
    """Keeps the events' order and nesting, and drops their times: on a busy machine, any step may look like warm-up."""
    profile = json.loads(path.read_text())
    spans = [each for each in profile["traceEvents"] if "ts" in each]
    ends = [round(each["ts"] + each.get("dur", 0), 3) for each in spans]
    ticks = {time: tick for tick, time in enumerate(sorted({*ends, *(each["ts"] for each in spans)}))}
    for each, end in zip(spans, ends, strict=True):
        each["ts"] = ticks[each["ts"]]
        if "dur" in each:
            each["dur"] = ticks[end] - each["ts"]
    path.write_text(json.dumps(profile))


def profile(path, model, inputs, **options):
    labels = torch.zeros(len(inputs), dtype=torch.long)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), batch_size=6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
        record_shapes=True,
        **options,
    ) as profiler:
        for batch, target in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), target).backward()
            optimizer.step()
            profiler.step()
    set_even_clock(path)
    return import_profile([path])


def test_a_cnn_with_stacks(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    convolutions = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(4 * 6 * 6, 10))
    trace = profile(tmp_path / "cnn.json", model, torch.ones(24, 3, 16, 16), with_stack=True)
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(6, 3, 16, 16)).sum().backward()
    assert sum(each.flops for each in trace.primitives) == counter.get_total_flops()
    assert (trace.gpu, trace.batch, trace.input, trace.loop.workers) == ("cpu", 6, "3x16x16", 0)
    assert trace.parameter_count == sum(each.numel() for each in model.parameters())
    assert (len(trace.modules), len(trace.buffers)) == (
        len(list(model.modules())),
        len(list(model.buffers())),
    )
    assert [each.shape for each in trace.tensors if each.role == "output"] == [(6, 10)]
    measured = trace.measurements[0]
    assert (measured.steps, measured.step_seconds) == (3, pytest.approx(replay(trace).step_seconds, rel=0.01))


def test_a_transformer_under_autocast(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            )

        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16):
                return self.body(tokens).mean(1)

    model = Model()
    trace = profile(tmp_path / "transformer.json", model, torch.ones(24, 12, dtype=torch.long))
    assert (trace.family, trace.batch, trace.input, trace.precision) == (
        "transformer",
        6,
        "seq:12",
        "bf16-mixed",
    )
    assert trace.parameter_count == sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize("balanced", [False, True])
def test_a_cpus_times_say_less_about_a_gpu_than_an_estimate_does(tmp_path, balanced):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    trace = profile(tmp_path / "mlp.json", model, torch.ones(24, 8))
    slow = tuple(replace(each, host_seconds=(0.01,)) for each in trace.primitives)  # bound by the host
    untimed = replace(trace.measurements[0], step_seconds=None)
    trace = replace(
        trace, primitives=slow, measurements=(untimed,), parameters=()
    )  # so only its times can be used
    if balanced:  # the GPU is as busy as the host, so that a change in one alone can save little
        host, device = emulator.predict(trace=trace, gpu="a100").job.workload.times(6)
        quick = (replace(each, host_seconds=(float(device.sum() / len(host)),)) for each in slow)
        trace = replace(trace, primitives=tuple(quick))
    own, moved = (emulator.predict(trace=trace, gpu=each) for each in ("cpu", "a100"))
    estimated = emulator.predict(trace=emulator.capture(model, torch.ones(6, 8)), gpu="a100")
    widths = [each.step_seconds / each.step_seconds_low for each in (own, estimated, moved)]
    assert widths[2] > max(widths[:2])
    assert (own.basis["host"], moved.basis["host"]) == ("measured", "extrapolated")
    assert ["made on a CPU" in " ".join(each.warnings) for each in (own, moved)] == [False, True]


def test_on_a_gpu_a_cpus_profile_answers_as_a_capture_does(tmp_path):
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    trace = profile(tmp_path / "mlp.json", model, torch.ones(24, 512))
    slower = tuple(replace(each, device_seconds=(1.0,)) for each in trace.primitives)
    fields = {"gpu": "a100", "batch_per_gpu": 2**16, "optimizer": "sgd", "input_on": "device"}
    own, slow, captured = (
        emulator.predict(trace=each, **fields, loader_ms_per_sample=1e-9)
        for each in (trace, replace(trace, primitives=slower), emulator.capture(model, torch.ones(6, 512)))
    )
    assert own.step_seconds == slow.step_seconds == pytest.approx(captured.step_seconds, rel=0.1)
    assert own.basis == captured.basis and "made on a CPU" in " ".join(own.warnings)
