"""`time` mode, on a fake clock, against `predict`."""

import copy
import gc
import io
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, Dataset

import emulator
from emulator import InputError, live
from emulator.capture.meta.capture import capture
from emulator.capture.record.loop import WorkerTimer

pytestmark = pytest.mark.filterwarnings("ignore:In time mode")

# A built-in stands in for the module's time, which saves a capture per test.
MACHINE = {"model": "resnet50", "gpu": "v100", "gpus": 4, "link": "pcie3"}


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def batch(size):
    return torch.ones(size, 4), torch.zeros(size, dtype=torch.int64)


def train(wrapper, batches, wall, optimizer=torch.optim.SGD, reads=True, to_none=True, accumulation=1):
    """The wall time of each step."""
    optimizer, seconds, start = optimizer(wrapper.parameters(), lr=0.1), [], wall.now
    for index, (inputs, labels) in enumerate(batches, 1):
        last = index % accumulation == 0
        with nullcontext() if last or not hasattr(wrapper, "no_sync") else wrapper.no_sync():
            loss = nn.functional.cross_entropy(wrapper(inputs), labels)
            loss.backward()
        if last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=to_none)
            if reads:
                loss.item()
            seconds.append(wall.now - start)
            start = wall.now
    return seconds


@pytest.mark.parametrize("strategy", ["dp", "ddp", "zero1", "fsdp"])
@pytest.mark.parametrize(
    ("loop", "fields"),
    [
        ({}, {}),
        ({"reads": False}, {"sync": "none"}),
        ({"optimizer": torch.optim.AdamW}, {"optimizer": "adam"}),
        ({"to_none": False}, {"zero_grad": "keep"}),
        ({"accumulation": 3}, {"accumulation": 3}),
    ],
)
def test_wall_time_is_what_predict_says(wall, strategy, loop, fields):
    expected = emulator.predict(**MACHINE, **fields, strategy=strategy, batch_per_gpu=32).step_seconds
    kind, size = (live.DataParallel, 128) if strategy == "dp" else (live.DistributedDataParallel, 32)
    with kind(small(), **MACHINE, strategy=strategy) as wrapper:
        seconds = train(wrapper, [batch(size)] * 12, wall, **loop)
    assert seconds[-1] == pytest.approx(expected, rel=2e-3)


def test_a_captured_model_follows_its_batch_and_image_sizes(wall):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 3))
    trace, sizes = capture(model, torch.empty(16, 3, 64, 64)), [(64, 64), (64, 64), (37, 64), (64, 128)]
    with live.DataParallel(model, gpus=4) as wrapper:
        seconds = train(wrapper, [(torch.empty(n, 3, side, side), batch(n)[1]) for n, side in sizes], wall)
    asked = [{"global_batch": n, "input": f"3x{side}x{side}"} for n, side in sizes]
    assert seconds == pytest.approx(
        [emulator.predict(trace=trace, gpus=4, **each).step_seconds for each in asked]
    )


def test_a_baseline_stays_with_the_first_batch(wall):
    fields = {**MACHINE, "baseline_ms": 400}
    with live.DataParallel(small(), **fields) as wrapper:
        seconds = train(wrapper, [batch(256), batch(256), batch(40)], wall)
    expected = [emulator.predict(**fields, baseline_batch=64, global_batch=n).step_seconds for n in (256, 40)]
    assert seconds[1:] == pytest.approx(expected)


def test_calls_return_early_and_reading_waits(wall):
    with live.DataParallel(small(), **MACHINE, input_on="device") as wrapper:
        for read in (torch.Tensor.item, torch.Tensor.cpu, float, bool, repr, "{:.2f}".format):
            start = wall.now
            loss = wrapper(batch(512)[0]).detach().sum() * 2
            returned = wall.now - start
            read(loss)
            assert returned < 0.6 * (wall.now - start)
            assert wall.now == pytest.approx(wrapper.report().seconds)


@pytest.mark.parametrize("share", [0.5, 2.0])
def test_own_overhead_comes_out_of_the_wait_until_it_cannot(wall, monkeypatch, recwarn, share):
    step = emulator.predict(**MACHINE, batch_per_gpu=32).step_seconds
    with live.DataParallel(small(), **MACHINE) as wrapper:
        playback = wrapper._machine.playback
        forward = playback.forward
        monkeypatch.setattr(playback, "forward", lambda *given: wall.sleep(share * step) or forward(*given))
        seconds = train(wrapper, [batch(128)] * 12, wall)
        report = wrapper.report()
    assert seconds[-1] == pytest.approx(max(share, 1) * step)
    assert report.step_seconds == pytest.approx(step)
    assert any("cannot keep up" in str(each.message) for each in recwarn) == (share > 1)
    assert (report.behind_seconds > 0) == (share > 1)


class Slow(Dataset):
    def __init__(self, wall, seconds, size):
        self.wall, self.seconds, self.size = wall, seconds, size

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.wall.sleep(self.seconds)
        return batch(self.size)


@pytest.mark.parametrize("mode", ["time", "actual"])
def test_a_slow_loader_is_a_stall_of_its_size(wall, mode):
    step = emulator.predict(**MACHINE, batch_per_gpu=32).step_seconds
    with live.DataParallel(small(), **MACHINE, mode=mode) as wrapper:
        train(wrapper, DataLoader(Slow(wall, 0.2, 128), None), wall)
        report = wrapper.report()
    assert (report.steps, report.samples, report.batches) == (10, 1280, 10)
    assert report.stall_seconds == pytest.approx(9 * 0.2)  # the clock starts once the first batch is there
    assert report.seconds == pytest.approx(10 * step + 9 * 0.2)


def test_a_loader_that_hides_behind_the_gpus_is_no_stall(wall):
    with live.DataParallel(small(), **MACHINE) as wrapper:
        train(wrapper, DataLoader(Slow(wall, 0.005, 512), None), wall, reads=False)
        assert wrapper.report().stall_seconds == 0


def test_actual_mode_queues_workers_on_the_emulated_clock(wall, monkeypatch):
    step = emulator.predict(**MACHINE, batch_per_gpu=32).step_seconds
    monkeypatch.setattr(WorkerTimer, "batch_seconds", lambda _: 3 * step)
    with live.DataParallel(small(), **MACHINE, mode="actual") as wrapper:
        train(wrapper, DataLoader(Slow(wall, 0, 128), None, num_workers=1), wall)
        assert wrapper.report().stall_seconds == pytest.approx(9 * 2 * step)


def test_a_long_run_keeps_its_totals_and_not_its_spans(wall):
    expected = emulator.predict(**MACHINE, batch_per_gpu=32)
    with live.DataParallel(small(), **MACHINE) as wrapper:
        train(wrapper, [batch(128)] * 150, wall)
        assert wrapper.report().phases == pytest.approx(
            {k: 150 * v.seconds for k, v in expected.phases.items()}
        )
        assert len(wrapper._machine.playback.world.spans) < 5000


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2**14)

    def forward(self, inputs, labels):
        assert inputs.is_meta
        scores = self.layer(inputs)
        return {"loss": nn.functional.cross_entropy(scores, labels), "rest": (scores, scores.argmax(1))}


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_outputs_have_their_shapes_and_nothing_is_computed():
    with live.DataParallel(Several(), gpus=4) as wrapper:
        before = copy.deepcopy(wrapper.state_dict())
        optimizer = torch.optim.AdamW(wrapper.parameters(), weight_decay=0.5)
        inputs, labels = batch(9)
        output = wrapper(inputs.requires_grad_(), labels=labels)
        scores, best = output["rest"]
        assert (output["loss"].shape, scores.shape, best.shape, best.dtype) == (
            (3,),
            (9, 2**14),
            (9,),
            torch.int64,
        )
        assert scores.topk(5).indices.shape == (9, 5)
        (nn.functional.cross_entropy(scores.mul_(2).view(9, -1), labels) + output["loss"].mean()).backward()
        nn.utils.clip_grad_norm_(wrapper.parameters(), 1.0)
        optimizer.step()
        assert all(each.grad.shape == each.shape for each in (inputs, *wrapper.parameters()))
        with torch.no_grad():
            assert not wrapper(inputs, labels=labels)["loss"].requires_grad
        with pytest.warns(live.EmulationWarning, match="never trained"):
            torch.testing.assert_close(wrapper.state_dict(), before)


def test_shapes_that_depend_on_data_come_from_one_real_pass():
    class Picky(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs[inputs[:, 0] > 0])

    with live.DataParallel(Picky(4, 2), gpus=2) as wrapper:
        with pytest.warns(live.EmulationWarning, match="run once on the CPU"):
            assert wrapper(batch(6)[0]).shape == (6, 2)
        assert wrapper.report().prediction.parameters == 10


def test_it_is_a_drop_in_that_says_its_numbers_mean_nothing(wall):
    with pytest.warns(live.EmulationWarning, match="losses, accuracies and saved weights mean nothing"):
        wrapper = live.DataParallel(small(), [0, 1], model="resnet18")
    with wrapper, live.DistributedDataParallel(small(), gpus=2, bucket_cap_mb=5) as rank:
        assert isinstance(wrapper, nn.DataParallel)
        assert (
            list(wrapper.state_dict())
            == list(rank.state_dict())
            == list(nn.DataParallel(small()).state_dict())
        )
        saved = io.BytesIO()
        torch.save(wrapper(batch(4)[0]), saved)
        assert type(torch.load(io.BytesIO(saved.getvalue()), weights_only=True)) is torch.Tensor
        with copy.deepcopy(wrapper) as twin:
            assert twin.report().seconds == 0 < wrapper.report().seconds
    assert wrapper(batch(4)[0]).abs().sum() > 0


def test_running_out_of_memory_warns_or_raises():
    most = emulator.predict(**MACHINE).max_batch_per_gpu
    with live.DataParallel(small(), **MACHINE, optimizer="sgd", out_of_memory="raise") as wrapper:
        with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory"):
            wrapper(batch(4 * most + 4)[0])
        wrapper(batch(4 * most)[0])
        assert wrapper.report().memory_bytes == emulator.predict(**MACHINE, batch_per_gpu=most).memory_bytes
    with (
        live.DataParallel(small(), **MACHINE) as wrapper,
        pytest.warns(live.EmulationWarning, match="out of memory"),
    ):
        wrapper(batch(8 * most)[0])


def test_hooks_go_when_the_wrapper_is_lost(wall):
    gc.collect()
    before = DataLoader.__iter__
    wrapper = live.DataParallel(small(), **MACHINE)
    train(wrapper, [batch(8)], wall)
    assert DataLoader.__iter__ is not before
    del wrapper
    gc.collect()
    assert DataLoader.__iter__ is before
    assert not optimizers._global_optimizer_pre_hooks


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (live.DataParallel, {"mode": "tim"}, "Did you mean 'time'"),
        (live.DataParallel, {"lnk": "nvlink"}, "Did you mean 'link'"),
        (live.DataParallel, {"gpus": 0}, "out of range"),
        (live.DataParallel, {"gpu": "a1000x"}, "--gpu"),
        (live.DataParallel, {"gpus": 4, "device_ids": [0, 1]}, "disagrees"),
        (live.DataParallel, {"strategy": "ddp"}, "DistributedDataParallel"),
        (live.DistributedDataParallel, {"gpus": 2, "mode": "actual"}, "DataParallel only"),
    ],
)
def test_bad_settings_are_refused_at_once(kind, fields, message):
    with pytest.raises(InputError, match=message):
        kind(small(), **fields)
