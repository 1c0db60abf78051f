"""Where groups sit, and what that does to their collectives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator.common.units import GIB
from emulator.hardware.mesh import AXES, Mesh, Nodes, Placement
from tests.strategies.jobs import job_of


@given(st.tuples(*[st.sampled_from([1, 2, 3, 4])] * 5), st.sampled_from([2, 4, 8]), st.integers(0, 4))
def test_a_placement_is_that_of_the_most_spread_group(degrees, per_node, axis):
    gpus = int(np.prod(degrees))
    full, rest = divmod(gpus, per_node)
    mesh = Mesh(Nodes((per_node,) * full + (rest,) * bool(rest)), *degrees)
    ranks = np.arange(gpus).reshape(degrees[::-1])  # as DeviceMesh lays them out
    groups = np.moveaxis(ranks, 4 - axis, -1).reshape(-1, degrees[axis])
    placement = mesh.placement(AXES[axis])
    assert (placement.ranks, placement.nodes) == (degrees[axis], max(len(set(g // per_node)) for g in groups))


@pytest.fixture(scope="module")
def cluster():
    return job_of(gpus=64, nodes=8, network="ib-200g", gpu="a100").machine


def test_half_the_ranks_of_a_cluster_still_cross_its_network(cluster):
    half, node = (cluster.traffic("allreduce", GIB, cluster.nodes.place(size)) for size in (32, 8))
    assert (half.resource, node.resource) == ("network", "link")
    assert half.seconds > GIB / 25e9 > 3 * node.seconds


def test_an_all_to_all_sends_each_nodes_outside_share_through_its_adapters(cluster):
    at_line_rate = 8 * GIB * (56 / 64) / 25e9
    assert 1 <= cluster.idle_seconds("all-to-all", GIB, cluster.nodes.everyone) / at_line_rate < 1.25


def test_a_send_gets_its_share_of_the_adapters(cluster):
    mesh = Mesh(cluster.nodes, tensor=8, pipeline=8)
    assert 1 <= cluster.idle_seconds("send", GIB, mesh.between_stages(0, 1)) / (8 * GIB / 25e9) < 1.25
    assert Mesh(cluster.nodes, tensor=2, pipeline=32).between_stages(1, 2) == Placement.in_one_node(2, True)
