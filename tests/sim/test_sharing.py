"""Work that shares a link or a GPU. Booking it in the order in which Python reaches it gets each of these wrong."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator.costs.segments import Folded, even_segment
from emulator.costs.split import Price, folded
from emulator.graph.autograd import Graph
from emulator.sim.device import Device
from emulator.sim.world import Stream, Thread, World
from emulator.strategies.simulate import simulate_whole
from emulator.trace.schema import Collective
from tests.strategies.jobs import job_of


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


def beside_layers(background, own_load, slowdown, folds):
    """When 200 layers end, each a kernel of 3 and a blocking collective of 1, and when each other transfer does."""
    world = World()
    device, link = Device(world, "GPU"), world.links["node"]
    others = [
        queued(world, 0, seconds, (link, load), (device.multiprocessors, slowdown))
        for seconds, load in background
    ]
    if folds:
        segment = even_segment("forward", "layers", 0.0, 800.0, 1)
        segment.folded = (
            Folded(Price(1.0, 0.0, 0.0, "tensor-parallel", "link", (("node", own_load),)), 0.25, 0.25, 0.0),
        )
        world.run(device.play(Thread(world, "host"), segment))
    for _ in range(0 if folds else 200):
        device.kernel("forward", "kernel", 3.0)
        device.main.run("tensor-parallel", "link", "allreduce", 1.0, claims=((link, own_load),))
    world.env.run()
    return [work.end for work in (*device.main.mark, *others)]


@pytest.mark.parametrize("slowdown", [0.0, 0.2])
@pytest.mark.parametrize("own_load", [1.0, 0.5])
@pytest.mark.parametrize("background", [[(400, 1.0)], [(2000, 1.0)], [(300, 1.0), (500, 1.0)], [(500, 0.3)]])
def test_folded_collectives_contend_as_they_would_one_by_one(background, own_load, slowdown):
    folded, one_by_one = (beside_layers(background, own_load, slowdown, folds) for folds in (True, False))
    assert folded == pytest.approx(one_by_one, rel=0.005)


def test_a_transfer_beside_every_layer_doubles_their_collectives():
    assert beside_layers([(2000, 1.0)], 1.0, 0.0, folds=True) == pytest.approx([1000, 2200])


@pytest.mark.parametrize(("second_link", "seconds"), [("node", 12), ("adapters", 10)])
def test_two_sends_beside_one_kernel_take_turns_on_a_link(second_link, seconds):
    g = Graph()
    for size in (1, 2):
        g.run("send", "collective", (), collective=Collective("send", size, 2, axis="context", beside=1))
    g.run("attention", "attention", ())
    prices = [Price(6.0, 0.0, 0.0, "", "", ((link, 1.0),)) for link in ("node", second_link)]
    assert (
        folded(g.trace(name="", family="mlp", batch=1), np.zeros(3), np.array([0, 0, 10.0]), prices)[1].sum()
        == seconds
    )


SPLIT = {
    "model": "llama-3.2-1b",
    "layers": 4,
    "gpu": "h100",
    "gpus": 8,
    "framework": "torchtitan",
    "link": "pcie3",
}


def idle_seconds(job, *names):
    """What the step's transfers of these names would take one after another, each with its link to itself."""
    return sum(span.seconds for span in simulate_whole(job).spans if span.name in names)


@pytest.mark.parametrize(
    "split", [{"tp": 2}, {"cp": 2, "seq_len": 16384}, {"experts": 8, "top_k": 2, "ep": 4}]
)
def test_one_link_carries_a_split_layers_traffic_and_the_strategys_no_faster_than_its_rate(split):
    job = job_of(**SPLIT | split, batch_per_gpu=4).slowed(device=0.01, host=0.01)
    folded_seconds = sum(
        own.running * span.seconds for span in simulate_whole(job).spans for own in span.folded
    )
    gathers = idle_seconds(job, "allgather", "reduce-scatter")
    assert min(folded_seconds, gathers) > 0.03 * (folded_seconds + gathers)
    assert simulate_whole(job).step_seconds == pytest.approx(folded_seconds + gathers, rel=0.02)


@pytest.mark.parametrize(("link", "slower"), [("pcie4", True), ("nvlink", False)])
def test_offloaded_weights_share_the_pcie_lanes_with_collectives(link, slower):
    spans = simulate_whole(job_of(**SPLIT | {"link": link}, offload="all")).spans
    copies = [span for span in spans if span.name in ("to host", "from host")]
    assert (
        sum(span.end - span.start for span in copies) > 1.01 * sum(span.seconds for span in copies)
    ) == slower
