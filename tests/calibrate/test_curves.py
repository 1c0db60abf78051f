import random
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from emulator.calibrate.curves import fit_curve
from emulator.hardware.calibration import Sample
from emulator.hardware.cost import completed

SIZES = [2**power for power in range(10, 29)]


def truth(size):
    return 15e-6 + size / 8e9


def test_a_planted_link_is_recovered_through_noise_and_spikes():
    noise = random.Random(1)
    spikes = {SIZES[0]: 40, SIZES[3]: 6, SIZES[13]: 3, SIZES[15]: 0.6, SIZES[-1]: 2}
    samples = [Sample(size, truth(size) * noise.gauss(1, 0.01) * spikes.get(size, 1)) for size in SIZES]
    cost = completed(fit_curve("allreduce", 2, samples))
    for size in (0, *SIZES, 3e6, 1e10):
        assert cost.at(size) == approx(truth(size), rel=0.08)


def test_a_protocol_switch_is_kept():
    samples = [Sample(size, truth(size) + 40e-6 * (size > 2**15)) for size in SIZES]
    assert fit_curve("allreduce", 2, samples).seconds == approx([each.seconds for each in samples], rel=0.16)


@given(st.lists(st.builds(Sample, st.integers(1, 2**40), st.floats(1e-9, 1e3)), min_size=1, max_size=40))
def test_every_fit_rises(samples):
    curve = fit_curve("allreduce", 2, samples)
    assert all(a < b for a, b in pairwise(curve.bytes))
    assert all(0 < a <= b for a, b in pairwise(curve.seconds))
    assert len(curve.samples) == len(samples)
