"""What must hold under every strategy and option, whatever the constants are."""

from collections import defaultdict
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import emulator
from emulator.costs.constants import default_constants
from emulator.prediction import epoch
from emulator.prediction.memory import memory_use
from emulator.strategies.simulate import simulate, simulate_whole
from tests.strategies.jobs import job_of

STRATEGIES = ("dp", "ddp", "zero1", "zero2", "fsdp")
ROUNDING = 1e-9


def one_of(*values):
    return st.sampled_from(values)


LOOP = {
    "gpu": one_of("a100", "v100", "rtx-3090", "h100"),
    "precision": one_of(None, "amp", "fp16"),
    "optimizer": one_of(None, "sgd", "adam", "fused-adam", "lamb", "none"),
    "input_on": one_of("host", "pinned", "device"),
    "sync": one_of("step", "none", "phase"),
    "zero_grad": one_of("none", "keep"),
    "accumulation": one_of(1, 2),
}
WORKLOAD = {
    "model": one_of("resnet18", "alexnet", "bert-base"),
    "batch_per_gpu": one_of(1, 6, 32, 128),
    **LOOP,
}
DISTRIBUTED = {"overlap": st.booleans(), "sync_batchnorm": st.booleans(), "backend": one_of("nccl", "gloo")}
DDP = {"bucket_mb": one_of(None, 1, 200), "bucket_view": st.booleans(), "find_unused": st.booleans()}
FSDP = {
    "sharding": one_of("full", "hybrid"),
    "prefetch": one_of("backward", "none", "both"),
    "mixed_precision": st.booleans(),
}
OPTIONS = {
    "dp": {"loss_in_model": st.booleans()},
    **dict.fromkeys(("ddp", "zero1"), DISTRIBUTED | DDP),
    **dict.fromkeys(("fsdp", "zero2"), DISTRIBUTED | FSDP),
}


@st.composite
def scenarios(draw, strategies=STRATEGIES, gpus=(2, 3, 4, 8)):
    strategy = draw(one_of(*strategies))
    machine = {"gpus": one_of(*gpus), "link": one_of("pcie3", "pcie4-nop2p", "nvlink", "nvswitch")}
    fields = draw(st.fixed_dictionaries(WORKLOAD | machine | OPTIONS[strategy]))
    if strategy != "dp" and fields["gpus"] > 1 and draw(st.booleans()):
        fields |= {"nodes": 2, "network": draw(one_of("eth-10g", "ib-200g"))}
    if draw(st.booleans()):
        fields |= {"loader_ms_per_sample": draw(one_of(0.05, 4)), "workers": draw(one_of(0, 4))}
    return fields | {"strategy": strategy}


def step(job):
    return simulate(job).step_seconds


@settings(max_examples=50)
@given(scenarios(gpus=(1, 2, 3, 4, 8)))
def test_a_resources_share_is_what_slowing_it_a_little_costs(fields):
    job = job_of(**fields | {"sync": "step", "loader_ms_per_sample": None, "workers": None, "overlap": False})
    run, more = simulate(job), 1e-6
    assert sum(each.seconds for each in run.phases.values()) == pytest.approx(run.step_seconds)
    cost = (step(job.slowed(device=1 + more)) - run.step_seconds) / more
    assert run.resources["compute"] == pytest.approx(cost, abs=0.02 * run.step_seconds)


@given(scenarios(), st.floats(0.05, 1))
def test_a_faster_link_host_or_gpu_is_never_slower(fields, factor):
    job = job_of(**fields)
    limit = step(job) * (1 + ROUNDING)
    assert step(job.slowed(links=factor)) <= limit
    assert step(job.slowed(device=factor)) <= limit
    assert step(job.slowed(host=factor)) <= limit


@settings(max_examples=50)
@given(scenarios())
def test_a_link_with_more_bandwidth_is_never_slower(fields):
    steps = [step(job_of(**fields | {"link": f"{rate}GB/s+5us"})) for rate in (2, 12, 300)]
    assert all(faster <= slower * (1 + ROUNDING) for slower, faster in pairwise(steps))


@given(scenarios())
def test_every_weight_and_gradient_crosses_as_often_as_the_strategy_says(fields):
    job = job_of(**fields | {"sync_batchnorm": False, "find_unused": False, "input_on": "device"})
    sent = defaultdict(float)
    for span in simulate(job).spans:
        sent[span.name] += span.bytes
    weights, micro_batches = job.workload.weights, fields["accumulation"]
    size, buffers = weights.parameter_bytes, weights.buffer_bytes
    if fields["strategy"] == "dp":
        assert sent["broadcast"] == pytest.approx((size + buffers) * micro_batches)
        assert sent["reduce"] == pytest.approx(size * micro_batches)
    elif fields["strategy"] in ("ddp", "zero1"):
        stepped = fields["strategy"] == "zero1" and fields["optimizer"] != "none"
        assert (sent["allreduce"], sent["broadcast"]) == pytest.approx((size, buffers + size * stepped))
    elif fields["sharding"] == "hybrid" and job.machine.node_gpus == 1:  # each GPU holds every shard
        assert sent["reduce-scatter"] == sent["allgather"] == 0 and sent["allreduce"] >= size * (1 - ROUNDING)
    else:
        padded = sent["reduce-scatter"] / micro_batches
        assert size * (1 - ROUNDING) <= padded < 1.05 * size
        gathers = sent["allgather"] / micro_batches / padded
        assert gathers == pytest.approx(1) if fields["strategy"] == "zero2" else 1 - ROUNDING <= gathers <= 2


@settings(max_examples=50)
@given(scenarios(), one_of(9, 14, 40))
def test_many_micro_batches_take_what_playing_each_one_would(fields, count):
    job = job_of(**fields | {"accumulation": count, "model": "alexnet" if count > 20 else "resnet18"})
    short, whole = simulate(job), simulate_whole(job)
    assert short.step_seconds == pytest.approx(whole.step_seconds, rel=0.01)
    assert sum(each.seconds for each in short.phases.values()) == pytest.approx(short.step_seconds)


@pytest.mark.parametrize("strategy", ["dp", "ddp", "zero1", "zero2", "fsdp"])
@pytest.mark.parametrize("length", [128, 4096])
def test_micro_batches_that_the_host_waits_for_add_up_exactly(strategy, length):
    job = job_of(model="llama-3.1-8b", layers=3, seq_len=length, gpus=4, strategy=strategy, accumulation=9)
    short, whole = simulate(job), simulate_whole(job)
    assert len(short.spans) < len(whole.spans)
    for name, each in whole.phases.items():
        assert vars(short.phases[name]) == pytest.approx(vars(each), abs=1e-9)


def test_any_number_of_micro_batches_takes_the_same_work():
    few, many = (simulate(job_of(gpus=2, strategy="fsdp", accumulation=count)) for count in (16, 65_536))
    assert len(few.spans) == len(many.spans)
    assert many.step_seconds / few.step_seconds == pytest.approx(4096, rel=0.02)


@given(
    scenarios(strategies=("ddp",)),
    one_of("eth-10g", "eth-100g", "ib-200g", "ib-8x400g", "efa-4x100g"),
    one_of("resnet18", "bert-base"),
)
def test_more_nodes_never_shorten_a_ddp_step(fields, network, model):
    fields |= {"gpus_per_node": fields.pop("gpus"), "network": network, "model": model}
    steps = [step(job_of(**fields | {"nodes": nodes})) for nodes in (1, 2, 3, 4, 16)]
    assert all(fewer <= more * (1 + ROUNDING) for fewer, more in pairwise(steps))


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(WORKLOAD),
    one_of(*STRATEGIES),
    st.floats(0.7, 3),
    one_of("ms", "epoch", "throughput"),
)
def test_one_gpu_reproduces_its_baseline(fields, strategy, ratio, kind):
    def measures(prediction):
        seconds, rate = prediction.step_seconds, prediction.samples_per_second
        return {"ms": seconds * 1e3, "epoch": prediction.epoch_seconds, "throughput": rate}

    fields |= {"strategy": strategy, "samples": 5001}
    estimate = emulator.predict(**fields)
    assume(estimate.resources["link"] < estimate.step_seconds / 2)  # the input copy cannot be sped up
    measured = measures(estimate)[kind] * (1 / ratio if kind == "throughput" else ratio)
    answer = emulator.predict(**fields, **{f"baseline_{kind}": measured})
    assert measures(answer)[kind] == pytest.approx(measured, rel=1e-4)


@settings(max_examples=30)
@given(scenarios())
def test_an_epoch_takes_as_many_simulations_however_large_it_is(fields):
    job, overhead, simulations, epochs = job_of(**fields), default_constants().overhead, [], []
    steady = step(job)
    for steps in (100, 10**12):
        with mock.patch.object(epoch, "simulate", wraps=simulate) as counted:
            epochs.append(epoch.simulate_epoch(job, steady, steps * job.step_samples + 1, False, overhead))
        simulations.append(counted.call_count)
    assert simulations[0] == simulations[1] <= 3
    assert epochs[1].steps == 10**12 + 1
    assert epochs[1].seconds == pytest.approx(10**12 * steady, rel=0.01)


@settings(max_examples=50)
@given(scenarios(), st.floats(1, 50))
def test_no_step_is_shorter_than_its_slowest_gpu_needs(fields, factor):
    job = job_of(**fields, slow_gpu=factor, jitter=0)
    compute = [
        each for each in job.workload.segments(job.device_batch) if each.phase in ("forward", "backward")
    ]
    needed = sum(each.device_seconds for each in compute) * factor * fields["accumulation"]
    assert step(job) >= needed * (1 - ROUNDING)


@settings(max_examples=60)
@given(scenarios(gpus=(1, 2, 3, 8)), one_of("resnet18", "vgg16", "gpt2", "llama-1b"))
def test_the_largest_batch_fits_and_one_more_does_not(fields, model):
    fields["model"], overhead = model, default_constants().overhead

    def fits(batch):
        return memory_use(job_of(**fields | {"batch_per_gpu": batch}), overhead).fits

    use = memory_use(job_of(**fields), overhead)
    assert use.fits == (fields["batch_per_gpu"] <= use.max_batch_per_gpu)
    assert not fits(use.max_batch_per_gpu + 1)
    assert use.max_batch_per_gpu == 0 or fits(use.max_batch_per_gpu)
