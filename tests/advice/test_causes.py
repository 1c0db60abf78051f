"""An answer agrees with itself: its bottleneck, its efficiency, its speedup and its advice."""

import pickle
import random

import pytest

import emulator
from emulator.costs.constants import default_constants
from emulator.hardware.calibration import Calibration, MeasuredDevice, MeasuredHost
from emulator.prediction import bottleneck, estimate, memory
from emulator.strategies.registry import STRATEGIES

LAUNCH = default_constants().host["launch_seconds"]


def on_machine(fields, rates, faster=None):
    """Each resource's speed is set as a user would set it, and not by the factors that the answer uses."""
    speed = {name: each * (2 if name == faster else 1) for name, each in rates.items()}
    host, device = MeasuredHost(launch_seconds=LAUNCH / speed["host"]), MeasuredDevice(speed=speed["compute"])
    return emulator.predict(
        **fields,
        calibration=Calibration(host=host, device=device),
        link=f"{speed['link']}GB/s+{40 / speed['link']}us",
        network=f"ib-{speed['network']}g",
        loader_ms_per_sample=1 / speed["loader"],
    )


def test_the_bottleneck_is_the_resource_whose_speed_up_helps_most():
    pick, named, not_largest = random.Random(3).choice, set(), 0
    for strategy in [*STRATEGIES] * 10:
        fields = {"model": pick(["resnet18", "alexnet"]), "batch_per_gpu": pick([8, 32, 128]), "gpus": 4}
        fields |= {"strategy": strategy, "input_on": "device", "workers": 4, "samples": 10**6}
        fields["nodes"] = 1 if STRATEGIES[strategy].one_process else pick([1, 2])
        rates = {"compute": pick([0.3, 1]), "host": pick([0.4, 1]), "link": pick([2, 16, 128])}
        # A network's name sets only its rate, so these are slow enough for latency not to count.
        rates |= {"network": pick([5, 25]), "loader": pick([0.4, 50, 50])}
        p = on_machine(fields, rates)
        steps = {name: on_machine(fields, rates, name).step_seconds for name in rates}
        assert steps[p.bottleneck] <= min(steps.values()) + 0.02 * p.step_seconds, (fields, rates, steps)
        named.add(p.bottleneck)
        not_largest += p.bottleneck != max(p.resources, key=p.resources.get)
    assert named == set(rates) and not_largest


def test_copies_from_the_host_are_told_from_the_link_between_gpus():
    copying = emulator.predict(model="alexnet", gpu="h100", gpus=8, link="nvlink", batch_per_gpu=1024)
    exchanging = emulator.predict(model="vgg16", gpus=4, strategy="ddp", link="1GB/s+5us", batch_per_gpu=8)
    assert "Bound by copies from the host" in str(copying)
    assert "Bound by the link between the GPUs" in str(exchanging)
    for p, cause in ((copying, "upload"), (exchanging, "link")):
        assert p.bottleneck == "link" and p.advice.most_saved_by_link > 0.3
        assert "next to nothing" not in str(p)
        assert next(iter(p.advice.efficiency_lost)) == cause


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"strategy": "ddp", "slow_gpu": 2}, "stragglers"),
        ({"strategy": "ddp", "nodes": 2, "network": "eth-1g"}, "network"),
        ({"strategy": "dp", "batch_per_gpu": 4}, "host"),
        ({"strategy": "ddp", "loader_ms_per_sample": 2, "workers": 8, "cpu_cores": 9}, "loader"),
        ({"strategy": "ddp", "samples": 600}, "start-up"),
    ],
)
def test_lost_efficiency_is_put_down_to_what_was_planted(fields, cause):
    p = emulator.predict(**{"gpus": 4, "link": "nvlink", "samples": 10**6} | fields)
    lost = p.advice.efficiency_lost
    assert max(lost, key=lost.get) == cause
    assert sum(lost.values()) == pytest.approx(1 - p.efficiency)
    assert f"{1 - p.efficiency:.0%} of the time is lost" in str(p)


def test_a_speedup_above_the_gpu_count_comes_with_its_cause():
    fields = {
        "model": "llama-3.2-1b",
        "layers": 4,
        "seq_len": 512,
        "strategy": "zero2",
        "link": "9000GB/s+1us",
    }
    points = emulator.sweep(**fields, gpus=[1, 2], optimizer="adam", jitter=0, gpu="t4")
    assert points[1].speedup > 2
    for each in (points, points[1]):
        assert "because each GPU updates only its share" in str(each)


def test_ddps_interval_stops_at_the_gpu_count():
    for p in emulator.sweep(model="bert-large", strategy="ddp", gpus=[2, 8], link="nvlink"):
        assert p.speedup_low < p.speedup < p.speedup_high <= p.scenario["gpus"]


def test_there_is_no_speedup_over_a_gpu_that_cannot_hold_the_model():
    points = emulator.sweep(model="transformer", params="5B", strategy="fsdp", gpus=[1, 8], batch_per_gpu=1)
    assert points[1].fits_memory
    for p in points:
        assert [p.to_dict()[key] for key in ("speedup", "speedup_low", "speedup_high", "efficiency")] == [
            None
        ] * 4
    for text in (str(points), points._repr_html_(), str(points[1]), points[1]._repr_html_()):
        assert "one GPU cannot hold the model" in text and "efficiency" not in text
    with pytest.raises(emulator.InputError, match="no speedup to draw"):
        points.plot("speedup")
    large_batch = emulator.predict(gpu="t4", gpus=8, strategy="ddp", global_batch=2048)
    assert large_batch.speedup > 1 and "would need a smaller batch" in str(large_batch)


def test_an_observation_does_not_ask_for_the_baseline_that_it_has(cli):
    flags = "--model resnet50 --gpus 2 --baseline-ms 100 --baseline-batch 64 --batch-per-gpu 128"
    text = cli("predict", *flags.split(), "--observed", "500ms/step").out
    assert "GPUs that compute" in text and "--baseline-ms" not in text


def test_a_link_that_the_card_lacks_is_named_so(cli):
    swept = cli("sweep", "--gpu", "rtx-3090", "--gpus", 4, "--link", "pcie4,nvlink")
    assert "pcie4 (hypothetical P2P)" in swept.out and "use --link pcie." in swept.out
    assert swept.err.count("this one is hypothetical") == 1 and "cudnn" not in swept.err
    assert "P2P)" not in cli("sweep", "--gpus", 4, "--link", "pcie4,nvlink").out


def test_an_assumed_loader_is_sized():
    p = emulator.predict(gpus=4, strategy="ddp")
    cores = int(p.samples_per_second / 250) + 1
    assert f"{p.samples_per_second:,.0f} images a second: about {cores} CPU cores" in str(p)
    assert "CPU cores" not in str(emulator.predict(loader_ms_per_sample=1, workers=8))


def test_figures_are_worked_out_only_when_read_and_survive_pickling(monkeypatch):
    costly = ((estimate, "uncertainty"), (bottleneck, "simulate"), (memory, "_largest_batch"))
    with monkeypatch.context() as patch:
        for module, name in costly:
            patch.setattr(module, name, None)
        p = emulator.predict(gpus=4)
    unread = pickle.dumps(p)
    answer = p.to_dict()
    for copy in map(pickle.loads, (unread, pickle.dumps(p))):
        assert copy == p and copy.to_dict() == answer


def test_advice_and_plans_survive_pickling():
    advice = emulator.predict(gpus=4, baseline_ms=100).advice
    assert advice.suggestions and pickle.loads(pickle.dumps(advice)) == advice
    plan = emulator.plan(model="qwen2.5-0.5b", layers=2, gpus=2, framework="transformers")
    assert pickle.loads(pickle.dumps(plan)).to_dict() == plan.to_dict()
