"""PCIe lanes, where the bridges are, and peer access against NCCL's P2P."""

from itertools import pairwise

import pytest
from pytest import approx

from emulator.common.errors import InputError
from emulator.common.units import GIB
from emulator.hardware.calibration import Calibration, Topology
from emulator.hardware.names import OPERATIONS, check_link
from tests.hardware.test_interconnect import assert_no_slower, machine, planted

CROSSED = ("X SYS NV4 SYS", "SYS X SYS NV4", "NV4 SYS X SYS", "SYS NV4 SYS X")
TWO_SWITCHES = ("X PIX SYS SYS", "PIX X SYS SYS", "SYS SYS X PIX", "SYS SYS PIX X")


def allreduce(interconnect):
    return interconnect.collective_seconds("allreduce", GIB)


def copy(interconnect, source=0, target=1):
    return interconnect.peer_copy(source, target, GIB).seconds


def calibrated(gpu, link, gpus, curves=(), **topology):
    return machine(
        gpu, None, gpus, calibration=Calibration(link=link, topology=Topology(**topology), curves=curves)
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("pcie3-nop2p-x4", "pcie3-x4-nop2p"),
        ("PCIe3_x4_noP2P", "pcie3-x4-nop2p"),
        ("PCIe 4.0 x16", "pcie4-x16"),
        ("PCI-E Gen5", "pcie5"),
        ("pcie-x1", "pcie-x1"),
        ("PCIe4 Desktop noP2P x8", "pcie4-x8-nop2p-desktop"),
        ("pcie-server", "pcie-server"),
    ],
)
def test_spellings_of_pcie(text, name):
    assert check_link(text) == name


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pcie4-x3", "3 lanes"),
        ("pcie4-x0", "0 lanes"),
        ("pcie2", "PCIe 2"),
        ("pcie4-x8-x4", "both x4 and x8"),
        ("pcie-server-desktop", "both desktop and server"),
    ],
)
def test_slots_that_do_not_exist(text, cause):
    with pytest.raises(InputError, match=cause):
        check_link(text)


@pytest.mark.parametrize("end", ["", "-nop2p"])
def test_fewer_lanes_are_slower(end):
    slots = [machine("l40s", f"pcie4-x{lanes}{end}") for lanes in (16, 8, 4, 2, 1)]
    for wide, narrow in pairwise(slots):
        assert_no_slower(wide, narrow, OPERATIONS)
        assert narrow.host_copy(0, GIB, True).seconds == approx(
            2 * wide.host_copy(0, GIB, True).seconds, 0.01
        )
        assert copy(narrow) == approx(2 * copy(wide), 0.01)
        assert allreduce(narrow) >= 1.5 * GIB / narrow.nominal_bandwidth
    assert allreduce(slots[1]) == approx(allreduce(machine("l40s", f"pcie3{end}")), rel=0.1)


@pytest.mark.parametrize(
    ("gpu", "link", "gpus", "host"),
    [
        ("rtx-4090", None, 2, "desktop with 8 lanes each"),
        ("rtx-4090", "pcie4", 2, "desktop with 8 lanes each"),
        ("rtx-4090", None, 3, "server"),
        ("rtx-4090", "pcie-server", 2, "server"),
        ("rtx-4090", "pcie4-x16-nop2p", 2, "server"),
        ("rtx-4090", "pcie-desktop", 4, "desktop with 4 lanes each"),
        ("rtx-4090", "pcie-x4", 2, "desktop"),
        ("rtx-2080-ti", None, 2, "desktop"),
        ("l40s", None, 2, "server"),
        ("l40s", "pcie4-nop2p", 2, "desktop with 8 lanes each"),
    ],
)
def test_the_host_follows_the_name_or_else_the_count(gpu, link, gpus, host, cli):
    out = cli("collective", "allreduce", "--gpu", gpu, "--gpus", gpus, *["--link", link] * bool(link)).out
    assert out.splitlines()[0].endswith(f", in a {host}")


@pytest.mark.parametrize(("gpus", "lanes"), [(2, 8), (3, 4), (4, 4)])
@pytest.mark.parametrize("end", ["", "-nop2p"])
def test_a_desktops_ring_has_its_share_of_sixteen_lanes(gpus, lanes, end):
    desktop, narrow, server = (
        machine("rtx-4090", f"pcie4{end}-{host}", gpus) for host in ("desktop", f"x{lanes}-server", "server")
    )
    assert allreduce(desktop) == approx(allreduce(narrow))
    assert_no_slower(server, desktop, OPERATIONS)


@pytest.mark.parametrize("seen", [{"pcie_lanes": 16}, {"pcie_bandwidth": 26.2e9}, {"gpus": 8}])
def test_what_a_calibration_saw_replaces_the_guess_of_a_desktop(seen):
    found = machine(
        "rtx-4090", gpus=2, calibration=Calibration(link="pcie4-nop2p", topology=Topology(**seen))
    )
    assert allreduce(found) == approx(allreduce(machine("rtx-4090", "pcie-server", 2)))


def test_a_sweep_says_that_the_host_changes_with_the_count(cli):
    sweep = ("sweep", "--gpu", "rtx-4090", "--gpus", "2,4")
    assert "pcie4-nop2p-server" in cli(*sweep).out
    assert "desktop" not in cli(*sweep, "--link", "pcie-server").out
    assert "Its own is pcie4-nop2p-server." in cli(*sweep, "--link", "pcie4-server").err


def test_a_card_with_eight_lanes_keeps_them():
    assert machine("rtx-4060").link == "pcie4-x8-nop2p"
    assert machine("rtx-4060", "pcie3-nop2p").description == "PCIe 3 x8 without P2P, in a server"
    assert "hypothetical" in machine("rtx-4060", "pcie4-x16-nop2p").warnings[0]
    assert machine("rtx-4090", "pcie-x4").description == "PCIe 4 x4 without P2P, in a server"


@pytest.mark.parametrize(
    "seen",
    [
        {"paths": CROSSED},
        {
            "peer_bandwidth": tuple(
                tuple(5e10 if c == "NV4" else 1e10 for c in row.split()) for row in CROSSED
            )
        },
    ],
)
def test_bridges_are_where_the_calibration_saw_them(seen):
    two, four = (calibrated("rtx-3090", "nvlink", gpus, form="pairs", **seen) for gpus in (2, 4))
    assert copy(four, 0, 2) < copy(four, 0, 1) / 2
    assert four.peer_copy(0, 2, 1).route == ("link 0 to 2",)
    assert allreduce(four) == allreduce(machine("rtx-3090", "nvlink", 4))
    assert allreduce(two) == allreduce(machine("rtx-3090", "pcie", 2))
    assert "CUDA_VISIBLE_DEVICES=0,2" in two.warnings[0]


def test_one_bridge_among_four_leaves_the_ring_on_pcie():
    paths = ("X NV4 SYS SYS", "NV4 X SYS SYS", "SYS SYS X SYS", "SYS SYS SYS X")
    four = calibrated("rtx-3090", "nvlink", 4, form="pairs", paths=paths)
    assert four.description == "a bridged pair and 2 lone GPUs, PCIe 4 without P2P between them, in a server"
    assert allreduce(four) == approx(allreduce(machine("rtx-3090", "pcie", 4)))


def test_a_sweep_on_an_unbridged_pair_guides_more_gpus():
    curves = (planted("allreduce", 2, 1e-5, 1e9),)
    assert calibrated("rtx-3090", "nvlink", 4, curves, form="pairs", paths=CROSSED).basis == "extrapolated"


@pytest.mark.parametrize(
    ("gpus", "seen", "transport"),
    [
        (2, {"paths": TWO_SWITCHES}, "pcie"),
        (4, {"paths": TWO_SWITCHES}, "host-memory"),
        (4, {"paths": TWO_SWITCHES, "amd_host": True}, "host-memory"),
        (4, {"paths": TWO_SWITCHES, "nccl_p2p_level": "SYS"}, "pcie"),
        (2, {"paths": TWO_SWITCHES, "nccl_p2p_level": "LOC"}, "host-memory"),
        (2, {"nccl_p2p_level": "NVL"}, "host-memory"),
        (2, {"paths": ("X NODE", "NODE X")}, "host-memory"),
        (2, {"paths": ("X NODE", "NODE X"), "amd_host": True}, "pcie"),
        (2, {"paths": ("X NODE", "NODE X"), "amd_host": True, "nccl_p2p_level": "PXB"}, "host-memory"),
        (2, {"paths": ("X NODE", "NODE X"), "nccl_p2p_level": "PHB"}, "pcie"),
    ],
)
def test_nccl_may_go_through_the_host_while_copies_do_not(gpus, seen, transport):
    found = calibrated("l40s", "pcie4", gpus, p2p=True, **seen)
    like = machine("l40s", "pcie4" if transport == "pcie" else "pcie4-nop2p-server", gpus)
    assert (found.transport, allreduce(found)) == (transport, allreduce(like))
    assert copy(found) == copy(machine("l40s", "pcie4", gpus))


def test_without_p2p_nccl_leaves_nvlink_to_the_copies():
    found = calibrated("h100", "nvlink", 8, nccl_p2p_level="LOC")
    assert allreduce(found) == approx(allreduce(machine("h100", "pcie5-nop2p", 8)))
    assert copy(found) == copy(machine("h100", gpus=8))
