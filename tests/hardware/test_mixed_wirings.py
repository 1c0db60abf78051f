"""Where fast and slow links mix, the slowest hop bounds every collective."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from emulator.common.units import GIB
from emulator.hardware.calibration import Calibration, Topology
from emulator.hardware.mesh import Mesh, Nodes, Placement
from emulator.hardware.names import COLLECTIVES, bus_factor
from tests.hardware.test_interconnect import machine, planted

SIZE = 4 * GIB
# The pairs of a DGX-1 with V100s that two NVLinks join, and those that one does. With P100s, all have one.
DOUBLE = {(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)}
SINGLE = {(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)}


def seconds(interconnect, op, group=None):
    return interconnect.collective_seconds(op, SIZE, group)


@given(st.sampled_from(["rtx-2080-ti", "rtx-3090"]), st.integers(3, 10), st.sampled_from(COLLECTIVES))
def test_bridges_do_not_speed_up_a_ring_through_host_memory(gpu, gpus, op):
    assert seconds(machine(gpu, "nvlink", gpus), op) == approx(seconds(machine(gpu, "pcie", gpus), op))


@given(
    st.sampled_from(["rtx-3090", "quadro-rtx-8000", "rtx-a6000", "a100-pcie", "h100-pcie"]),
    st.integers(3, 10),
    st.sampled_from(COLLECTIVES),
)
def test_no_collective_beats_a_lone_copy_between_two_pairs(gpu, gpus, op):
    bridged = machine(gpu, "nvlink", gpus)
    assert seconds(bridged, op) >= bus_factor(op, gpus) * bridged.peer_copy(1, 2, SIZE).seconds
    if gpus % 2 or op == "all-to-all":  # some GPU loads its lanes both ways, as without bridges
        assert seconds(bridged, op) == approx(seconds(machine(gpu, "pcie", gpus), op))


@pytest.mark.parametrize("gpus", range(2, 9))
@pytest.mark.parametrize(("gpu", "double", "rate"), [("v100", 2, 25e9), ("p100", 1, 20e9)])
def test_no_collective_beats_the_narrowest_cut_of_a_cube_mesh(gpu, double, rate, gpus):
    mesh, links = machine(gpu, "nvlink", gpus), np.zeros((8, 8))
    for pair in DOUBLE | SINGLE:
        links[pair] = links[pair[::-1]] = double if pair in DOUBLE else 1
    for count in range(1, gpus):
        sides = ((side, sorted({*range(gpus)} - {*side})) for side in combinations(range(gpus), count))
        cut = rate * min(links[np.ix_(*both)].sum() for both in sides)
        leaving = {"allreduce": 1, "broadcast": 1, "reduce": 1, "allgather": count / gpus}
        leaving |= {"reduce-scatter": count / gpus, "all-to-all": count * (gpus - count) / gpus}
        for op, share in leaving.items():
            assert seconds(mesh, op) >= share * SIZE / cut, op


@given(st.tuples(*[st.integers(1, 4)] * 2), st.sampled_from(COLLECTIVES))
def test_only_a_group_that_is_a_bridged_pair_gets_the_bridge(degrees, op):
    tensor, pipeline = degrees
    gpus = tensor * pipeline
    mesh = Mesh(Nodes((gpus,)), tensor=tensor, pipeline=pipeline)
    bridged, ranks = machine("rtx-3090", "nvlink", gpus), np.arange(gpus).reshape(pipeline, tensor)
    cases = [(mesh.placement("tensor"), ranks), (mesh.placement("pipeline"), ranks.T)]
    cases += [(mesh.between_stages(i, i + 1), ranks[i : i + 2].T) for i in range(pipeline - 1)]
    for group, members in cases:
        if group.ranks > 1:
            on_bridge = all(len(set(row // 2)) == 1 for row in members)
            alike = machine("rtx-3090", "nvlink" if on_bridge else "pcie-server", group.ranks)
            assert seconds(bridged, op, group) == approx(seconds(alike, op))


def test_a_group_spread_over_a_cube_mesh_gets_one_link():
    group = Mesh(Nodes((8,)), tensor=2, replica=4).placement("replica")
    assert 1 < seconds(machine("v100", gpus=8), "allreduce", group) / (1.5 * SIZE / 25e9) < 1.3


def test_a_pair_without_its_bridge_is_priced_from_the_sweep_that_crossed_pcie():
    curves = (planted("allreduce", 2, 1e-5, 4e10), planted("allreduce", 4, 1e-5, 2e9))
    paths = ("X NV4 SYS SYS", "NV4 X SYS SYS", "SYS SYS X SYS", "SYS SYS SYS X")
    for seen, scattered, rate in (((), False, 4e10), ((), True, 3e9), (paths, False, 3e9)):
        calibration = Calibration(gpu="rtx-3090", link="nvlink", topology=Topology(paths=seen), curves=curves)
        group = Placement.in_one_node(2, scattered)
        assert seconds(machine("3090", calibration=calibration), "allreduce", group) == approx(
            SIZE / rate, 0.01
        )
