"""Loader.finish_seconds against a queue that is played out batch by batch."""

import pytest
import simpy
from hypothesis import given
from hypothesis import strategies as st

from emulator.costs.loader import Loader


def played_out(workers, prefetch_factor, batch_seconds, use_seconds):
    """As _MultiProcessingDataLoaderIter: indices go to workers in turn, and each batch taken frees one more."""
    env = simpy.Environment()
    queues = [simpy.Store(env) for _ in range(workers)]
    ready = [env.event() for _ in batch_seconds]
    indices = iter(range(len(batch_seconds)))

    def put_index():
        if (index := next(indices, None)) is not None:
            queues[index % workers].put(index)

    def worker(queue):
        while True:
            index = yield queue.get()
            yield env.timeout(batch_seconds[index])
            ready[index].succeed()

    def loop():
        for _ in range(workers * prefetch_factor):
            put_index()
        for batch in ready:
            yield batch
            handed_over = env.now
            put_index()
            yield env.timeout(use_seconds)
        return handed_over

    for queue in queues:
        env.process(worker(queue))
    return env.run(env.process(loop()))


@given(
    workers=st.integers(1, 9),
    prefetch_factor=st.integers(1, 4),
    batches=st.integers(1, 400),
    last_batch=st.integers(1, 8),
    load=st.floats(0.01, 3),
)
def test_the_last_batch_arrives_when_the_queue_says(workers, prefetch_factor, batches, last_batch, load):
    sample_seconds = load * workers / 8  # so that the workers just keep up at a load of 1
    sizes = [8] * (batches - 1) + [last_batch]
    expected = played_out(workers, prefetch_factor, [size * sample_seconds for size in sizes], 1.0)
    ours = Loader(sample_seconds, workers, prefetch_factor).finish_seconds(batches, 8, last_batch, 1.0)
    assert ours == pytest.approx(expected)


def test_workers_beyond_the_cores_add_next_to_nothing():
    rates = [1 / Loader(0.01, workers, cores=4).period_seconds(1) for workers in (1, 3, 8, 64)]
    assert rates[:2] == pytest.approx([100, 300])
    assert rates == sorted(rates) and rates[-1] < 400
