"""The closed form against a lock that is taken for every operator."""

import random

import pytest
import simpy

from emulator.sim.gil import gil_stretch

OPERATORS = 1500


def locked_stretch(threads, held, free, handoff):
    """Operators vary as widely as a model's do, from a view to a convolution with its module calls."""
    env, draw = simpy.Environment(), random.Random(0)
    lock = simpy.Resource(env)

    def stretches(mean):
        times = [draw.expovariate(1) for _ in range(OPERATORS)]
        scale = mean / sum(times)
        return [each * scale for each in times]

    def thread():
        for with_lock, without in zip(stretches(held), stretches(free), strict=True):
            with lock.request() as turn:
                yield turn
                yield env.timeout(with_lock + handoff / OPERATORS)
            yield env.timeout(without)

    env.run(env.all_of([env.process(thread()) for _ in range(threads)]))
    return env.now / (held + free)


@pytest.mark.parametrize("threads", [2, 4, 8])
@pytest.mark.parametrize(("held", "handoff"), [(0.1, 0), (0.3, 0), (0.3, 0.2), (0.6, 0), (0.95, 0.1)])
def test_within_four_percent_of_a_lock_per_operator(threads, held, handoff):
    expected = locked_stretch(threads, held, 1 - held, handoff)
    assert gil_stretch(threads, held, 1 - held, handoff) == pytest.approx(expected, rel=0.04)


def test_the_ends_of_the_range():
    assert gil_stretch(1, 0.5, 0.5, 0.2) == gil_stretch(8, 0.0, 1.0, 0.0) == 1
    assert gil_stretch(8, 1.0, 0.0, 0.0) == pytest.approx(8)
