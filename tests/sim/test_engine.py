"""Device.play, which solves whole segments at once, against launching one operator at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator.costs.segments import Segment
from emulator.sim.device import LAUNCH_QUEUE_DEPTH, Device
from emulator.sim.steady import run_steady
from emulator.sim.world import Stream, Thread, World
from emulator.trace.schema import Primitive

SECONDS = st.floats(0.01, 10)
SEGMENTS = st.lists(st.lists(st.tuples(SECONDS, SECONDS), min_size=1, max_size=8), min_size=1, max_size=6)
"""Host and device time of each operator."""


def segment_of(operators):
    host, device = np.array(operators).T
    primitives = [Primitive(index, "op", "other", "forward") for index in range(len(host))]
    remaining = np.cumsum(device[::-1])[::-1]
    return Segment("forward", np.cumsum(host), remaining, host.sum(), device.sum(), len(host), "", primitives)


def played(segments, slow=(0.0, 0.0), rate=1.0, factors=(1.0, 1.0), synchronous=False):
    """When the host is done, when the device is, and the device's spans. A collective runs over `slow`."""
    world = World()
    thread, device = Thread(world, "host", factors[0]), Device(world, "GPU", factors[1], synchronous)
    queue = Stream(world, "link")
    queue.run("allreduce", "link", "wait", slow[0])
    queue.run("allreduce", "link", "allreduce", slow[1], claims=((device.multiprocessors, 1 - rate),))

    def launch():
        for operators in segments:
            yield from device.play(thread, segment_of(operators))

    world.run(launch())
    world.env.run()
    return (
        thread.last.end,
        device.main.mark[0].end,
        [each for each in world.spans if each.resource == "compute"],
    )


def one_by_one(segments, slow=(0.0, 0.0), rate=1.0, factors=(1.0, 1.0)):
    """When the host is done, and when each operator ends."""
    clock, ends = 0.0, []
    for host, device in (operator for operators in segments for operator in operators):
        clock += host * factors[0]
        if len(ends) >= LAUNCH_QUEUE_DEPTH:
            clock = max(clock, ends[-LAUNCH_QUEUE_DEPTH])
        start, work = max([clock, *ends[-1:]]), device * factors[1]
        before = min(work, max(slow[0] - start, 0))
        done_slowly = min(work - before, max(sum(slow) - start - before, 0) * rate)
        ends.append(start + done_slowly / rate + work - done_slowly)
    return clock, ends


@given(SEGMENTS, st.tuples(st.floats(0.2, 5), st.floats(0.2, 5)))
def test_every_operator_ends_when_it_would_alone(segments, factors):
    host, device, spans = played(segments, factors=factors)
    clock, ends = one_by_one(segments, factors=factors)
    assert (host, device) == pytest.approx((clock, ends[-1]))
    assert [end for span in spans for *_, end in span.pieces()] == pytest.approx(ends)


@given(SEGMENTS, st.tuples(st.floats(0, 80), st.floats(0, 80)), st.floats(0.1, 1))
def test_compute_is_slowed_only_while_a_collective_runs(segments, slow, rate):
    clock, ends = one_by_one(segments, slow, rate)
    assert played(segments, slow, rate)[:2] == pytest.approx((clock, ends[-1]))


@pytest.mark.parametrize("length", [50, 700, 3000])
@pytest.mark.parametrize("device_seconds", [0.5, 1.5, 8])
def test_a_full_launch_queue_holds_the_host_back(length, device_seconds):
    times = np.random.default_rng(0).uniform(0.5, 1.5, (6000, 2)) * (1, device_seconds)
    segments = [times[start : start + length] for start in range(0, len(times), length)]
    clock, ends = one_by_one(segments)
    host, device, _ = played(segments)
    assert device == pytest.approx(ends[-1])
    assert host == pytest.approx(clock, rel=0.01)  # within a segment, kernels are taken to be alike


@given(SEGMENTS)
def test_a_cpu_does_the_work_on_the_launching_thread(segments):
    total = sum(host + device for operators in segments for host, device in operators)
    assert played(segments, synchronous=True)[:2] == pytest.approx((total, total))


@given(SEGMENTS)
def test_without_a_sync_the_steady_step_is_the_pace_of_a_long_run(segments):
    world = World()
    thread, device = Thread(world, "host"), Device(world, "GPU")

    def step():
        for operators in segments:
            yield from device.play(thread, segment_of(operators))

    _, ends = one_by_one(segments * 60)
    per_step = len(ends) // 60
    steady = run_steady([thread], [device], step, ("forward",)).step_seconds
    assert steady == pytest.approx(ends[-1] - ends[-1 - per_step], rel=1e-5)


def test_a_brief_collective_does_not_keep_the_host_waiting_for_room():
    segments = [np.full((3000, 2), (0.01, 1.0)), np.full((10, 2), (50.0, 1.0))]
    clock, ends = one_by_one(segments, (20, 20), 0.1)
    assert played(segments, (20, 20), 0.1)[:2] == pytest.approx((clock, ends[-1]), rel=0.01)
