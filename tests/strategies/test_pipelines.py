"""Pipelines of made-up stages, against torch.distributed.pipelining and the published formulas."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from emulator.costs.workload import workload_of
from emulator.strategies.job import Pipeline
from emulator.strategies.schedules import actions, places_of
from emulator.strategies.simulate import peak_memory, simulate, simulate_whole
from emulator.trace.schema import FORMAT, Parameter, Primitive, Tensor, Trace
from tests.strategies.jobs import job_of

SAVED = 10**9


def stage(seconds, sent=1):
    """Forward, the input's gradient and the weight's each take `seconds`. Forward saves a gigabyte."""
    per_sample = {"dtype": "int8", "scale": (1, 0)}
    tensors = (
        *(Tensor((size,), role=role, **per_sample) for size, role in ((sent, "input"), (sent, "output"))),
        Tensor((SAVED,), **per_sample),
        *(Tensor((1,), role=role) for role in ("parameter", "gradient")),
        Tensor((1,), **per_sample),
    )
    timed = {"host_seconds": (0.0,), "device_seconds": (seconds,)}
    primitives = (
        Primitive(0, "forward", "matmul", "forward", reads=(0, 3), writes=(1, 2), **timed),
        Primitive(1, "input", "matmul", "backward", reads=(3,), writes=(5,), partner=0, **timed),
        Primitive(2, "weight", "matmul", "backward", reads=(2,), writes=(4,), partner=0, **timed),
        Primitive(3, "accumulate", "accumulate", "backward", writes=(4,), host_seconds=(0.0,)),
    )
    parts = {"tensors": tensors, "primitives": primitives, "parameters": (Parameter("weight", 3, 4),)}
    return Trace(format=FORMAT, version=1, name="stage", origin="family", family="mlp", batch=1, **parts)


def pipeline_job(seconds, ranks, micro_batches, schedule, sent=1, exchange="overlapped"):
    fields = {
        "optimizer": "none",
        "input_on": "device",
        "jitter": 0,
        "link": "1GB/s",
        "accumulation": micro_batches,
    }
    job = job_of(trace=stage(1), strategy="ddp", gpus=ranks, **fields)
    own = job.workload
    stages = tuple(
        workload_of(stage(each, sent), own.gpu, 1.0, 1.0, own.device_constants, own.host_constants)
        for each in seconds
    )
    return replace(job, workload=stages[0], pipeline=Pipeline(stages, ranks, schedule, exchange))


def hollow_stages(places, ranks):
    from torch.distributed.pipelining.stage import _PipelineStageBase

    hollow = type(
        "Hollow", (_PipelineStageBase,), {"__init__": lambda self, **given: vars(self).update(given)}
    )
    hollow.__abstractmethods__ = frozenset()
    place = {
        "num_stages": ranks * len(places),
        "group_size": ranks,
        "group_rank": 0,
        "group": None,
        "submod": None,
    }
    return [hollow(stage_index=index, **place) for index in places]


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 4), (3, 7), (4, 8), (5, 13), (8, 20)])
def test_dualpipe_v_is_pytorchs(ranks, micro_batches):
    from torch.distributed.pipelining.schedules import ScheduleDualPipeV

    real = ScheduleDualPipeV(hollow_stages((0, 2 * ranks - 1), ranks), micro_batches, loss_fn=max)
    for rank, order in real.pipeline_order.items():
        theirs = [
            (part.computation_type.value, part.stage_index, part.microbatch_index, bool(step.sub_actions))
            for step in filter(None, order)
            for part in step.sub_actions or [step]
        ]
        places = places_of("dualpipe-v", rank, ranks, 2)
        letters = {"forward": "FF", "backward": "BI", "weights": "WW"}
        ours = [
            (letters[action.kind][action.defers], places[action.stage], action.micro_batch, action.paired)
            for action in actions("dualpipe-v", rank, ranks, 2, micro_batches)
        ]
        assert ours == theirs


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 2), (4, 8), (3, 8), (4, 5)])
@pytest.mark.parametrize(
    ("schedule", "name", "stages"),
    [
        ("gpipe", "ScheduleGPipe", 1),
        ("1f1b", "Schedule1F1B", 1),
        ("interleaved", "ScheduleInterleaved1F1B", 2),
        ("interleaved", "ScheduleInterleaved1F1B", 3),
        ("zero-bubble", "ScheduleInterleavedZeroBubble", 1),
        ("zero-bubble", "ScheduleInterleavedZeroBubble", 2),
    ],
)
def test_action_lists_are_pytorchs(schedule, name, stages, ranks, micro_batches):
    from torch.distributed.pipelining import schedules

    own = hollow_stages(range(0, ranks * stages, ranks), ranks)
    real = getattr(schedules, name)(own if "Interleaved" in name else own[0], micro_batches, loss_fn=max)
    kinds = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}
    for rank, order in real.pipeline_order.items():
        steps = [(kinds.get(e.computation_type.value), e.stage_index, e.microbatch_index) for e in order if e]
        first = min(index for kind, _, index in steps if kind == "forward")  # 1F1B's last rank counts from 1
        steps = [(kind, at, index - first * (kind == "forward")) for kind, at, index in steps if kind]
        ours = actions(schedule, rank, ranks, stages, micro_batches)
        assert [(each.kind, rank + each.stage * ranks, each.micro_batch) for each in ours] == steps


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 4), (4, 8), (8, 32), (4, 4000)])
@pytest.mark.parametrize(
    ("schedule", "stages", "over"),
    [("gpipe", 1, 1), ("1f1b", 1, 1), ("interleaved", 3, 3), ("zero-bubble", 2, 6), ("dualpipe-v", 2, 6)],
)
def test_bubbles_equal_the_formulas(schedule, stages, over, ranks, micro_batches):
    run = simulate(pipeline_job([1] * ranks * stages, ranks, micro_batches, schedule))
    busy = 3 * stages * micro_batches
    bubble = busy * (ranks - 1) / (over * micro_batches)
    assert run.step_seconds == pytest.approx(busy + bubble, rel=1e-3)
    assert run.phases["bubble"].seconds == pytest.approx(bubble, rel=0.01)
    assert sum(each.seconds for each in run.phases.values()) == pytest.approx(run.step_seconds)


@pytest.mark.parametrize(
    ("schedule", "stages", "in_flight"),
    [("gpipe", 1, [40] * 4), ("1f1b", 1, [4, 3, 2, 1]), ("interleaved", 2, [11, 9, 7, 5])],
)
def test_activations_in_flight_on_each_rank(schedule, stages, in_flight):
    peaks = peak_memory(pipeline_job([1] * 4 * stages, 4, 40, schedule))
    assert [each.total / SAVED for each in peaks] == pytest.approx(in_flight, rel=1e-3)


def test_the_slowest_stage_sets_the_pace():
    assert simulate(pipeline_job([1, 1, 1, 2], 4, 100, "1f1b")).step_seconds == pytest.approx(609, rel=1e-3)


@pytest.mark.parametrize("exchange", ["overlapped", "blocking", "synchronized"])
def test_a_send_delays_its_receiver_and_unless_overlapped_its_sender(exchange):
    seconds = simulate(pipeline_job([1, 1], 2, 3, "gpipe", 10**9 // 2, exchange)).step_seconds
    assert seconds == pytest.approx(12 + 2 * 0.5 * (1 if exchange == "overlapped" else 3), rel=1e-3)


@settings(max_examples=25)
@given(
    st.sampled_from([("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("zero-bubble", 1)]),
    st.lists(st.sampled_from([1, 1.1, 1.5]), min_size=8, max_size=8),
    st.sampled_from([1, 3 * 10**8]),
    st.sampled_from([28, 48]),
)
def test_many_micro_batches_take_what_playing_each_one_would(kind, seconds, sent, count):
    job = pipeline_job(seconds[: 4 * kind[1]], 4, count, kind[0], sent)
    assert simulate(job).step_seconds == pytest.approx(simulate_whole(job).step_seconds, rel=0.015)


def test_a_slow_network_takes_nothing_from_the_passes():
    job = {"model": "llama-3.1-8b", "layers": 8, "gpu": "h100", "gpus": 32, "gpus_per_node": 2, "pp": 4}
    job |= {"framework": "torchtitan", "accumulation": 8, "seq_len": 4096}
    fast, slow = (emulator.predict(**job, network=name).phases for name in ("ib-8x400g", "eth-100g"))
    assert slow["reduce-scatter"].seconds > 3 * fast["reduce-scatter"].seconds
    assert slow["backward"].seconds == pytest.approx(fast["backward"].seconds, rel=0.2)
