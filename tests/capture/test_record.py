"""Recording real loops on the CPU. Where time matters, the clock is a stand-in that only the test moves."""

import copy
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

import emulator
from emulator.capture.meta.capture import capture
from emulator.capture.record import engines, step, timed_tracer
from emulator.capture.record.recorder import record
from emulator.capture.record.sizes import over_shapes
from emulator.common.errors import InputError
from emulator.models.builtin import load_builtin
from emulator.trace.file import check_trace, read_trace
from emulator.trace.inputs import parse_input
from tests.capture.models import Text, flops, saved_bytes, scaled, small_cnn, train

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_small.py"


def images(batch=4, steps=9, **options):
    data = TensorDataset(torch.randn(batch * steps, 3, 16, 16), torch.randint(5, (batch * steps,)))
    return DataLoader(data, batch, **options)


def recorded(model, batches, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    with record(model, optimizer, steps=3) as recorder:
        train(model, optimizer, batches, **options)
    check_trace(recorder.trace)
    return recorder.trace


def hooks(model):
    return (
        [vars(each).get("__call__") for each in (nn.Module, nn.Sequential)],
        (
            torch.autograd.backward,
            torch.cuda.synchronize,
            nn.Module.zero_grad,
            torch.optim.Optimizer.zero_grad,
        ),
        (DataLoader.__iter__, _BaseDataLoaderIter.__next__, torch.optim.Optimizer.__init__),
        [len(getattr(module_hooks, f"_global_forward_{each}")) for each in ("hooks", "pre_hooks")],
        [len(getattr(optimizer_hooks, f"_global_optimizer_{each}_hooks")) for each in ("pre", "post")],
        [len(each._post_accumulate_grad_hooks or ()) for each in model.parameters()],
        torch._C._len_torch_dispatch_stack(),
    )


def test_a_recording_has_the_work_of_a_capture_and_describes_the_loop():
    model = small_cnn()
    trace, captured = recorded(model, images(drop_last=True)), capture(model, input="3x16x16", batch=4)
    assert (flops(trace), saved_bytes(trace), trace.modules) == (
        flops(captured),
        saved_bytes(captured),
        captured.modules,
    )
    assert (trace.gpu, trace.batch, trace.input, trace.measurements[0].steps) == ("cpu", 4, "3x16x16", 3)
    loop = trace.loop
    assert (loop.optimizer, loop.sync, loop.zero_grad, loop.accumulation) == ("sgd", "step", "none", 1)
    assert (loop.samples, loop.workers, loop.drop_last) == (36, 0, True)
    roles = {each.role: each.shape for each in trace.tensors}
    assert (roles["input"], roles["label"], roles["output"]) == ((4, 3, 16, 16), (4,), (4, 5))
    order = ["load", "forward", "loss", "backward", "optimizer"]
    phases = [order.index(each.phase) for each in trace.primitives]
    assert phases == sorted(phases)
    assert not any(each.kind == "sync" for each in trace.primitives)


@pytest.mark.parametrize("dropout", [0.0, 0.1])  # with dropout, the CPU stores the attention scores
def test_inferred_scales_give_what_recording_at_that_size_does(dropout):
    def at(batch, tokens):
        return recorded(Text(dropout), [(torch.ones(batch, tokens, dtype=torch.int64),) * 2] * 3)

    assert scaled(at(3, 11), 2, 3) == pytest.approx(scaled(at(6, 33), 1, 1), rel=0.01)


@pytest.mark.parametrize("make", [small_cnn, lambda: nn.Sequential(small_cnn(), nn.Dropout())])
def test_training_is_unchanged_to_the_bit(make):
    def run(watch):
        torch.manual_seed(0)
        model = make()
        optimizer = torch.optim.Adam(model.parameters())
        with record(model, optimizer) if watch else nullcontext():
            train(model, optimizer, images(shuffle=True))
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, run(False), run(True)))


@pytest.mark.parametrize("failing_call", [1, 4, 8])  # while warming up, tracing and timing
def test_no_hook_is_left_after_an_exception(failing_call):
    model, calls = small_cnn(), []

    def fail(*_):
        calls.append(1)
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    before = hooks(model)
    model[4].register_forward_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        recorded(model, images())
    assert hooks(model) == before


def test_a_model_that_is_saved_meanwhile_carries_nothing_of_ours():
    model, saved = small_cnn(), []
    recorded(model, images(), after=lambda: saved.append(pickle.dumps(copy.deepcopy(model))))
    assert not any(b"emulator" in each for each in saved)


def test_times_come_from_unwatched_steps_and_land_where_they_were_spent(monkeypatch):
    now = [1.0]
    for module in (step, timed_tracer):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(engines.Engine, "stamp", lambda _: now[0])
    monkeypatch.setattr("emulator.capture.record.recorder.measure_overhead", timed_tracer.Overhead)

    def spend(seconds):
        now[0] += seconds * (5 if torch._C._len_torch_dispatch_stack() else 1)

    class Slow(TensorDataset):
        def __getitem__(self, index):
            spend(0.5)
            return super().__getitem__(index)

    model = small_cnn()
    model[4].register_forward_pre_hook(lambda *_: spend(3))
    model[8].register_forward_pre_hook(lambda *_: spend(1))
    trace = recorded(model, DataLoader(Slow(*images().dataset.tensors), 4))
    spent = {p.layer: p.host_seconds[0] for p in trace.primitives if p.host_seconds[0] > 1e-6}
    assert spent == pytest.approx({"": 2, "4": 3, "8": 1})
    assert (trace.primitives[0].owner, trace.primitives[0].host_seconds) == ("loader", (2,))
    assert (trace.measurements[0].step_seconds, trace.loop.loader_ms_per_sample) == (6, 500)


def test_accumulation_kept_gradients_and_a_loop_that_never_waits():
    model = small_cnn()
    optimizer = torch.optim.AdamW(model.parameters())
    trace = recorded(model, images(steps=18), optimizer, accumulation=2, keep=True, wait=False)
    loop = trace.loop
    assert (loop.optimizer, loop.sync, loop.zero_grad, loop.accumulation) == ("adam", "none", "keep", 2)
    assert flops(trace) == flops(capture(model, input="3x16x16", batch=4))
    assert sum(each.role == "gradient" for each in trace.tensors) == len(trace.parameters)
    assert not any(each.kind == "sync" for each in trace.primitives)


def test_a_wait_in_mid_step_and_autocast_are_seen():
    model = small_cnn()
    model[2].register_forward_hook(lambda _, __, output: output.max().item() and None)
    with torch.autocast("cpu", cache_enabled=False):
        trace = recorded(model, images(steps=3))
    assert [p.phase for p in trace.primitives if p.kind == "sync"] == ["forward"]
    assert trace.precision == "bf16-mixed" and "ended after 3 of the 9 steps" in trace.warnings[0]


def test_batch_sizes_share_a_trace_and_a_ragged_batch_is_not_one():
    model = small_cnn()
    trace = recorded(model, [*images(8), *images(3, steps=1), *images(2)])
    assert (trace.batch, [each.batch for each in trace.measurements]) == (8, [2, 8])


def test_a_recorder_can_be_entered_once_per_step():
    model = small_cnn()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    recorder = record(model, optimizer, steps=3)
    for batch in images():
        with recorder:
            train(model, optimizer, [batch])
    assert recorder.done and recorder.trace.loop.sync == "step"


def test_workers_are_timed_from_inside():
    loader = images(num_workers=1)
    loop = recorded(small_cnn(), loader).loop
    assert loop.workers == 1 and loop.loader_ms_per_sample > 0 and loader.worker_init_fn is None


def test_time_first_sequences_take_their_batch_from_the_loader():
    class Tagger(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][-1]

    def collate(rows):
        return torch.stack([row[0] for row in rows], 1), torch.zeros(len(rows), dtype=torch.int64)

    trace = recorded(Tagger(6, 5), DataLoader(TensorDataset(torch.randn(12, 7, 6)), 4, collate_fn=collate))
    assert (trace.batch, trace.input, trace.family) == (4, "seq:7", "rnn")


def test_loops_that_cannot_be_recorded_say_why():
    first = small_cnn()
    with pytest.raises(InputError, match="only 2 of the 9 steps"):
        recorded(first, images(steps=2))
    with pytest.raises(InputError, match="no training step ran"):
        recorded(first, [])
    with pytest.raises(InputError, match="already running"), record(first), record(first):
        pass
    with pytest.raises(InputError, match="steps must be"):
        record(first, steps=0)


def test_the_command_stops_a_script_and_adds_a_second_batch_size(cli, tmp_path):
    path = tmp_path / "t.json.gz"

    def run(batch, *flags):
        arguments = ("--batch", batch, "--samples", 64, "--epochs", 10**6)
        return cli("trace", "record", "-o", path, "--steps", 2, *flags, "--", EXAMPLE, *arguments)

    assert run(4).status == 0
    assert "--force" in run(2).err
    assert run(2, "--add", "--json").json
    trace = read_trace(path)
    assert (trace.name, trace.loop.samples, [each.batch for each in trace.measurements]) == (
        "SmallNet",
        64,
        [2, 4],
    )


def test_a_script_without_optimizer_or_loader_is_recorded_too(cli, tmp_path):
    (tmp_path / "s.py").write_text(
        "import torch\nbody, head = torch.nn.Linear(6, 7), torch.nn.Linear(7, 2)\n"
        "while True:\n  try:\n    head(body(torch.ones(3, 6))).sum().backward()\n  except Exception: break\n"
    )
    assert cli("trace", "record", "-o", tmp_path / "t.json", tmp_path / "s.py").status == 0
    trace = read_trace(tmp_path / "t.json")
    assert (trace.parameter_count, trace.batch, trace.loop.optimizer, trace.loop.workers) == (
        65,
        3,
        "none",
        None,
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "no training step ran"),
        ("\n1 / 0", "s.py, line 2: "),
        ("raise SystemExit(3)", "stopped (3)"),
        ("def", "SyntaxError"),
    ],
)
def test_a_script_that_does_not_train_leaves_no_file(cli, tmp_path, source, message):
    (tmp_path / "s.py").write_text(source)
    outcome = cli("trace", "record", "-o", tmp_path / "t.json", "--", "python", tmp_path / "s.py")
    assert outcome.status == 2 and message in outcome.err and not (tmp_path / "t.json").exists()


@pytest.mark.parametrize(("model", "size"), [("bert-base", "seq:480"), ("resnet18", "3x250x250")])
def test_a_trace_moved_to_the_mean_input_takes_what_predicting_at_that_input_does(model, size):
    trace, mean = load_builtin(model), parse_input(size)
    fields = {"gpu": "a100", "batch_per_gpu": 64, "input_on": "device"}
    moved = emulator.predict(trace=over_shapes(trace, mean, [mean]), **fields)
    assert moved.step_seconds == pytest.approx(
        emulator.predict(trace=trace, input=size, **fields).step_seconds, rel=0.03
    )
