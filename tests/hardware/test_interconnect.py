from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from emulator.common.errors import InputError
from emulator.common.units import GIB, MIB
from emulator.hardware.calibration import Adjust, Calibration, Curve, Topology
from emulator.hardware.gpus import all_gpus, find_gpu
from emulator.hardware.interconnect import build_interconnect
from emulator.hardware.mesh import Placement
from emulator.hardware.names import COLLECTIVES, LINKS, NETWORKS, OPERATIONS, check_link, check_network

SIZES = [0, *(int(1.7**power) for power in range(1, 50, 2))]
NAMED_LINKS = [name for name in LINKS if name != "calibrated"]


def machine(gpu="a100", link=None, gpus=4, nodes=1, network=None, **more):
    return build_interconnect(find_gpu(gpu), link, (gpus,) * nodes, network, **more)


def times(interconnect, op):
    return [interconnect.collective_seconds(op, size) for size in SIZES]


def assert_no_slower(faster, slower, ops):
    for op in ops:
        assert all(a <= b * 1.0001 for a, b in zip(times(faster, op), times(slower, op), strict=True)), op


def planted(op, gpus, latency, rate, **more):
    sizes = tuple(4**power for power in range(5, 15))
    return Curve(op, gpus, sizes, tuple(latency + size / rate for size in sizes), **more)


@given(
    st.sampled_from([gpu.name for gpu in all_gpus()]),
    st.sampled_from([*NAMED_LINKS, "3GB/s"]),
    st.integers(2, 20),
    st.sampled_from([1, 1, 2, 3, 100]),
    st.sampled_from(list(NETWORKS)),
    st.sampled_from(["nccl", "gloo"]),
)
def test_time_rises_with_size_and_no_link_beats_its_rate(gpu, link, gpus, nodes, kind, backend):
    interconnect = machine(gpu, link, gpus, nodes, f"{kind}-2x100g", backend=backend)
    for op in OPERATIONS if nodes == 1 else COLLECTIVES:
        assert all(0 <= a <= b * (1 + 1e-12) for a, b in pairwise(times(interconnect, op)))
    for op in ("allreduce", "broadcast"):  # each byte must leave a GPU at least once
        assert interconnect.collective_seconds(op, GIB) >= GIB / interconnect.nominal_bandwidth * 0.999


@pytest.mark.parametrize("gpus", [2, 3, 4, 5, 8, 16])
@pytest.mark.parametrize("nodes", [1, 2, 5])
def test_a_faster_link_is_never_slower(gpus, nodes):
    pairs = [("a100", f"pcie{n + 1}{end}", f"pcie{n}{end}") for n in (3, 4) for end in ("", "-nop2p")]
    pairs += [("a100", f"pcie{n}", f"pcie{n}-nop2p") for n in (3, 4, 5)]
    pairs += [
        (gpu, "nvlink", "pcie") for gpu in ("p100", "v100", "2080ti", "3090", "a100", "h100-pcie", "b200")
    ]
    for gpu, faster, slower in pairs:
        both = (machine(gpu, link, gpus, nodes, "ib-2x200g") for link in (faster, slower))
        assert_no_slower(*both, OPERATIONS if nodes == 1 else COLLECTIVES)


@pytest.mark.parametrize("nodes", [2, 3, 64])
def test_a_faster_network_is_never_slower(nodes):
    names = ["ib-8x200g", "ib-200g", "ib-100g", "roce-100g", "eth-100g", "eth-10g", "eth-625m"]
    for faster, slower in pairwise(machine(gpus=8, nodes=nodes, network=name) for name in names):
        assert_no_slower(faster, slower, COLLECTIVES)


def test_an_own_link_is_the_textbook_ring():
    own = machine(link="40GB/s+5us")
    assert own.collective_seconds("allreduce", 4e8) == approx(6 * (5e-6 + 1e8 / 40e9))
    assert own.collective_seconds("allgather", 4e8) == approx(3 * (5e-6 + 1e8 / 40e9))
    assert own.collective_seconds("scatter", 4e8) == approx(3 * (5e-6 + 1e8 / 40e9))
    assert own.collective_seconds("allreduce", 4e8, Placement.in_one_node(2)) == approx(
        2 * (5e-6 + 2e8 / 40e9)
    )
    assert own.collective_seconds("allreduce", 4e8, Placement.in_one_node(1)) == 0
    assert own.basis == "estimated"


@pytest.mark.parametrize(
    ("gpu", "gpus", "published"),
    [("a100-pcie", 2, 196), ("a100-pcie", 4, 23.8), ("h100-pcie", 4, 48.8)],
)
def test_bridged_pairs_match_figures_that_no_preset_was_fitted_to(gpu, gpus, published):
    """Peak allreduce bus bandwidth in GB/s, from microsoft/vidur."""
    seconds = machine(gpu, "nvlink", gpus).collective_seconds("allreduce", GIB)
    assert 2 * (gpus - 1) / gpus * GIB / seconds / 1e9 == approx(published, rel=0.15)


def test_topologies_are_named_and_unsold_ones_flagged():
    pairs = machine("rtx-a6000", "nvlink", 8)
    assert pairs.description == "four bridged pairs, PCIe 4 between them, in a server"
    assert machine("v100").description == "NVLink 2 cube mesh"
    assert [machine("3090", "nvlink", n).transport for n in (2, 4)] == ["nvlink", "host-memory"]
    assert machine("rtx-4090", "pcie").link == "pcie4-nop2p"
    assert not machine().warnings
    assert "hypothetical" in machine("rtx-4090", "nvlink").warnings[0]
    assert any("hypothetical" in each for each in machine("l40s", gpus=16).warnings)
    far = machine("h100", gpus=8, nodes=2048, network="ib-8x400g")
    assert far.extrapolation == 6
    assert "2,048 nodes: collectives were timed on their own on at most 32" in far.warnings[0]


def test_copies_name_the_links_that_they_share():
    two, eight = machine("l40s", gpus=2), machine("l40s", gpus=8)
    assert two.host_copy(0, MIB, True).route != two.host_copy(1, MIB, True).route
    assert eight.host_copy(0, MIB, True).route == eight.host_copy(1, MIB, True).route
    assert two.host_copy(0, GIB, True).seconds < two.host_copy(0, GIB, False).seconds
    mesh = machine("v100", gpus=8)
    assert (
        mesh.peer_copy(0, 3, GIB).seconds
        < mesh.peer_copy(0, 1, GIB).seconds
        < mesh.peer_copy(0, 7, GIB).seconds
    )


def test_a_measured_scatter_shows_shared_uplinks():
    curves = (planted("copy-pinned", 1, 1e-5, 1e10), planted("scatter-pinned", 4, 1e-5, 2e10))
    measured = machine(calibration=Calibration(curves=curves))
    assert len({measured.host_copy(device, MIB, True).route for device in range(4)}) == 2


def test_tcp_is_far_below_a_fast_line_and_near_a_slow_one():
    def share(network, bits):
        return (
            GIB / machine(gpus=1, nodes=2, network=network).collective_seconds("allreduce", GIB) / (bits / 8)
        )

    assert share("eth-100g", 100e9) < 0.5
    assert share("eth-200m", 200e6) == approx(1448 / 1514, rel=0.02)


def test_groups_share_a_nodes_adapters_and_the_smallest_node_sets_the_pace():
    cluster = machine(gpus=8, nodes=4, network="ib-100g")
    alone = machine(gpus=1, nodes=4, network="ib-100g").collective_seconds("allreduce", GIB)
    assert cluster.collective_seconds("allreduce", GIB, Placement(4, 4, 1, 1, 8)) == approx(
        8 * alone, rel=0.05
    )
    assert cluster.collective_seconds("allgather", GIB, Placement.in_one_node(8)) == machine(
        gpus=8
    ).collective_seconds("allgather", GIB)
    even, uneven = (
        build_interconnect(find_gpu("a100"), None, sizes, "ib-8x200g") for sizes in ((5, 5), (8, 2))
    )
    assert uneven.collective_seconds("allgather", GIB) > 2 * even.collective_seconds("allgather", GIB)


def test_a_calibration_applies_to_its_own_link_only():
    calibration = Calibration(gpu="l40s", link="pcie4", curves=(planted("allreduce", 4, 3e-5, 2e9),))
    for gpu, link in (("l40s", None), ("l40s", "pcie"), ("h100", "pcie4"), ("h100", "calibrated")):
        measured = machine(gpu, link, calibration=calibration)
        assert measured.collective_seconds("allreduce", 3e7) == approx(3e-5 + 3e7 / 2e9)
        assert [measured.basis_of(op) for op in ("allreduce", "reduce")] == ["measured", "extrapolated"]
    swapped = machine("l40s", "pcie5", calibration=calibration)
    assert (swapped.basis, times(swapped, "reduce")) == ("preset", times(machine("l40s", "pcie5"), "reduce"))
    beyond = machine("l40s", gpus=8, calibration=calibration)
    assert (beyond.basis, beyond.extrapolation) == ("extrapolated", 1)
    assert beyond.collective_seconds("allreduce", GIB) == approx(GIB / 2e9 * 1.75 / 1.5, rel=0.01)


def test_a_bridge_says_nothing_about_the_pcie_beyond_it():
    calibration = Calibration(gpu="rtx-3090", link="nvlink", curves=(planted("allreduce", 2, 1e-5, 4e10),))
    four = machine("3090", calibration=calibration)
    assert (four.basis, times(four, "allreduce")) == ("preset", times(machine("3090", "nvlink"), "allreduce"))


def test_slow_slots_slow_the_presets():
    risers = Calibration(link="pcie3", topology=Topology(pcie_bandwidth=1.22e9))
    slow, usual = (
        machine("t4", **more).collective_seconds("allreduce", GIB) for more in ({"calibration": risers}, {})
    )
    assert slow == approx(10 * usual, rel=0.01)


def test_adjustments_scale_latency_and_bandwidth_apart():
    fitted = Calibration(link="pcie4", network="eth-10g", adjust=Adjust(0.5, 3.0, 0.25, 1.0))
    for size, factor in ((0, 3), (64 * GIB, 2)):
        adjusted = machine(calibration=fitted).collective_seconds("reduce", size)
        assert adjusted == approx(factor * machine(link="pcie4").collective_seconds("reduce", size), rel=0.01)
    for network, factor in ((None, 4), ("eth-10g", 4), ("eth-25g", 1)):
        plain = machine(gpus=1, nodes=4, network=network or "eth-10g").collective_seconds("allreduce", GIB)
        adjusted = machine(gpus=1, nodes=4, network=network, calibration=fitted)
        assert adjusted.collective_seconds("allreduce", GIB) == approx(factor * plain, rel=0.02)


def test_gloo_measured_across_nodes_follows_the_ring_to_more():
    curve = planted("allreduce", 2, 2e-4, 2.4e7, nodes=2, backend="gloo")
    four = machine("cpu", gpus=1, nodes=4, calibration=Calibration(gpu="cpu", curves=(curve,)))
    assert four.collective_seconds("allreduce", 1e8) == approx(1.5 * 1e8 / 2.4e7, rel=0.01)
    assert (four.network, four.transport) == ("calibrated", "host-memory")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"nodes": 2}, "need a network"),
        ({"link": "calibrated"}, "needs a calibration"),
        ({"link": "nvlnk"}, "Did you mean 'nvlink'"),
        ({"link": "0GB/s"}, "out of range"),
        ({"link": "40gb/s"}, "bits or bytes"),
        ({"network": "ib-0x200g"}, "out of range"),
        ({"network": "ib-200"}, "KIND-"),
    ],
)
def test_bad_machines_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        machine(**arguments)


PIECES = ["ib", "eth", "-", "8", "x", "2.5", "0", "g", "m", "GB/s", "+", "us", "e9", " ", "pcie", ","]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_any_spelling_is_normalised_for_good_or_refused(text):
    for check in (check_link, check_network):
        try:
            name = check(text)
        except InputError:
            continue
        assert check(name) == name
