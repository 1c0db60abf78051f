"""Work that shares a link or a GPU. Booking it in the order in which Python reaches it gets each of these wrong."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator.sim.device import Device
from emulator.sim.world import Stream, World


def queued(world, ready, seconds, *claims):
    stream = Stream(world, "queue")
    stream.run("wait", "link", "wait", ready)
    return stream.run("work", "link", "work", seconds, claims=claims)


def test_a_copy_that_is_ready_first_goes_first():
    world = World()
    late, early = (queued(world, ready, 5, (world.links["link"], 1.0)) for ready in (100, 1))
    world.env.run()
    assert (early.end, late.end) == (6, 105)


@pytest.mark.parametrize("kernel_first", [False, True])
@pytest.mark.parametrize(("start", "seconds", "end"), [(100, 5, 10), (0, 100, 20), (4, 6, 13)])
def test_a_collective_slows_a_kernel_only_while_both_run(start, seconds, end, kernel_first):
    world = World()
    device = Device(world, "GPU")
    kernel = kernel_first and device.kernel("forward", "kernel", 10)
    collective = queued(world, start, seconds, (device.multiprocessors, 0.5))
    kernel = kernel or device.kernel("forward", "kernel", 10)
    world.env.run()
    assert (kernel.end, kernel.slowed_seconds, collective.end) == (end, end - 10, start + seconds)


def test_two_queues_share_one_adapter():
    world = World()
    both = [queued(world, 0, 10, (world.links["adapter"], 1.0)) for _ in range(2)]
    elsewhere = queued(world, 0, 10, (world.links["other"], 1.0))
    world.env.run()
    assert [each.end for each in (*both, elsewhere)] == [20, 20, 10]


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(1, 6), st.sampled_from([0.3, 1.0])), min_size=1, max_size=5
    )
)
def test_a_shared_link_agrees_with_small_steps_of_time(users):
    world = World()
    works = [queued(world, ready, seconds, (world.links["link"], load)) for ready, seconds, load in users]
    world.env.run()
    ready, left, load = np.array(users, dtype=float).T
    ends, tick = np.zeros(len(users)), 1 / 64
    for now in np.arange(0, 45, tick):
        running = (ready <= now) & (left > 1e-9)
        left -= running * tick / max(1, load @ running)
        ends[running] = now + tick
        if left.max() <= 1e-9:
            break
    assert [each.end for each in works] == pytest.approx(ends, abs=0.1)
