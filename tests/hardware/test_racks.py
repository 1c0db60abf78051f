"""Nodes, racks and the fabric above the leaf switches."""

import itertools
from collections import Counter

import pytest

import emulator
from emulator.hardware.gpus import find_gpu
from emulator.hardware.interconnect import build_interconnect
from emulator.hardware.mesh import Nodes
from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario
from emulator.sim.world import World
from emulator.strategies.process import Calls, Host
from emulator.strategies.simulate import simulate

SMALL = {"model": "llama", "layers": 4, "hidden": 2048, "heads": 16, "ffn": 8192, "vocab": 32000}
GIB = 2**30


def setup_of(**fields):
    return resolve(make_scenario(SMALL | fields))


def bus_rate(cli, op, *flags):
    return cli("collective", op, "--size", "1GiB", "--json", *flags).json[0]["bus_bandwidth"]


@pytest.mark.parametrize(
    ("gpu", "gpus", "sizes", "network"),
    [
        ("gb200", 72, (72,), None),
        ("gb200", 144, (72, 72), "ib-72x400g"),
        ("gb200", 256, (64,) * 4, "ib-64x400g"),
        ("gb300", 100, (72, 28), "ib-72x800g"),
        ("h100", 256, (8,) * 32, "ib-8x400g"),
        ("a100", 16, (8, 8), "ib-8x200g"),
        ("gh200", 8, (4, 4), "slingshot-4x200g"),
        ("mi300x", 16, (8, 8), "roce-8x400g"),
        ("v100-sxm3", 16, (16,), None),
        ("l40s", 16, (8, 8), "eth-100g"),
    ],
)
def test_a_gpu_count_alone_means_the_usual_nodes_and_says_so(gpu, gpus, sizes, network):
    setup = setup_of(gpu=gpu, gpus=gpus)
    assert (setup.job.machine.nodes.sizes, setup.scenario.network) == (sizes, network)
    assert any("as is usual" in warning for warning in setup.warnings) == bool(network)
    assert not any("hypothetical" in warning for warning in setup.warnings)


@pytest.mark.parametrize("fields", [{"nodes": 1}, {"gpus_per_node": 32}, {"link": "pcie5"}])
def test_an_imaginary_node_that_is_asked_for_is_answered(fields):
    setup = setup_of(gpu="h100", gpus=32, **fields)
    assert setup.job.machine.nodes.sizes == (32,)
    assert any("hypothetical" in warning for warning in setup.warnings)


def test_a_racks_network_counts_all_its_adapters(cli):
    named = setup_of(gpu="gb200", gpus=144, network="ib-72x400g")
    assert named.job.machine.nodes.sizes == (72, 72)
    assert not any("usual" in warning for warning in named.warnings)
    as_trays = setup_of(gpu="gb200", nodes=36, gpus_per_node=4, network="ib-72x400g")
    assert as_trays.job.machine.nodes.sizes == (72, 72)
    per_tray = setup_of(gpu="gb200", gpus=144, network="ib-4x400g")
    assert any("ib-72x400g" in warning for warning in per_tray.warnings)
    partly_used = ("all-to-all", "--gpu", "gb200", "--gpus", 256, "--network")
    assert bus_rate(cli, *partly_used, "ib-72x400g") == bus_rate(cli, *partly_used, "ib-64x400g")


def test_a_racks_launch_starts_a_process_on_each_tray(cli):
    fixed = ("--framework", "megatron", "--tp", 1, "--pp", 1, "--cp", 1)
    plan = cli("plan", "--model", "llama-3.2-1b", "--gpu", "gb200", "--gpus", 128, *fixed).out
    assert "--nproc-per-node 4 --nnodes 32" in plan


def test_an_800_gbit_adapter_is_not_held_to_the_hosts_pcie(cli):
    slow, fast = (
        bus_rate(cli, "all-to-all", "--gpu", "b300", "--gpus", 64, "--network", f"ib-8x{rate}g")
        for rate in (400, 800)
    )
    assert fast == pytest.approx(2 * slow, rel=0.02)


def test_each_tray_of_a_rack_is_a_host_of_its_own():
    fields = {"gpu": "gb200", "strategy": "ddp", "offload": "optimizer", "cpu_cores": 144}
    fields |= {"loader_ms_per_sample": 1, "workers": 4}
    tray, rack = (emulator.predict(**SMALL, **fields, gpus=gpus) for gpus in (4, 72))
    assert rack.host_memory_bytes == tray.host_memory_bytes
    assert rack.job.habits.loader == tray.job.habits.loader
    assert rack.job.machine.host_optimizer_bandwidth == 18 * tray.job.machine.host_optimizer_bandwidth
    routes = {rack.job.machine.interconnect.host_copy(gpu, 1.0, True).route for gpu in range(4)}
    assert len(routes) == 4
    assert emulator.predict(gpu="gb200", gpus=8).scenario["strategy"] == "ddp"


@pytest.mark.parametrize(("rate", "nodes"), [(820e9, 1), (185e9, 18)])
def test_a_log_shows_by_its_pace_whether_nvlink_joins_its_hosts(cli, tmp_path, rate, nodes):
    lines = ["# Collective test starting: all_reduce_perf", "# Using devices"]
    lines += [
        f"#  Rank {rank} Group  0 Pid {rank + 9} on host{rank // 4} "
        f"device  {rank % 4} [000{rank % 4}:01:00] NVIDIA GB200"
        for rank in range(72)
    ]
    for size in (2**power for power in range(20, 34)):
        seconds = 60e-6 + size * 2 * 71 / 72 / rate
        figures = f"{seconds * 1e6:.1f} {size / seconds / 1e9:.2f} {size / seconds / 1e9 * 2 * 71 / 72:.2f} 0"
        lines.append(f"{size} {size // 4} float sum -1 {figures} {figures}")
    (tmp_path / "log.txt").write_text("\n".join(lines))
    cli("calibrate", "--from", tmp_path / "log.txt", "-o", tmp_path / "c.yaml")
    measured = bus_rate(cli, "all-to-all", "--gpus", 72, "--nodes", 18, "--calibration", tmp_path / "c.yaml")
    like = ("--nodes", nodes, "--network", "ib-4x400g") if nodes > 1 else ()
    assert measured == pytest.approx(
        bus_rate(cli, "all-to-all", "--gpu", "gb200", "--gpus", 72, *like), rel=0.2
    )


@pytest.mark.parametrize(
    ("per_switch", "size", "stride"), [(1, 96, 1), (4, 96, 1), (3, 32, 1), (4, 6, 8), (5, 12, 8)]
)
def test_no_uplink_carries_more_than_its_rate(per_switch, size, stride):
    """The bytes that leave each switch are counted here one pair of ranks at a time."""
    nodes, ratio = Nodes((8,) * 12, per_switch, 16.0), 16.0
    machine = build_interconnect(find_gpu("h100"), None, nodes.sizes, "ib-8x400g")
    starts = [block + offset for block in range(0, 96, size * stride) for offset in range(stride)]
    groups = [range(start, start + size * stride, stride) for start in starts]
    sends = {
        "all-to-all": [(pair, GIB / size) for group in groups for pair in itertools.permutations(group, 2)],
        "allgather": [
            (pair, GIB * (size - 1) / size)
            for group in groups
            for pair in itertools.pairwise([*group, group[0]])
        ],
    }
    for op, messages in sends.items():
        leaving = Counter()
        for (source, target), count in messages:
            leaving[source // 8 // per_switch] += count * (
                source // 8 // per_switch != target // 8 // per_switch
            )
        least = max(leaving.values()) / (per_switch * 8 * 50e9 / ratio)
        assert least <= machine.collective_seconds(op, GIB, nodes.place(size, stride)) < 1.25 * least, op


LAYOUTS = [
    {"strategy": "fsdp"},
    {"strategy": "zero1", "tp": 2, "pp": 4, "accumulation": 4},
    {"strategy": "zero1", "experts": 32, "top_k": 2, "ffn": 1024, "ep": 32, "overlap": True},
]


def step(**fields):
    return simulate(setup_of(gpu="h100", gpus=64, network="ib-8x100g", **fields).job).step_seconds


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_narrower_fabric_is_never_faster_and_is_free_under_one_switch(layout):
    steps = [step(**layout, oversubscription=ratio, nodes_per_switch=2) for ratio in (1, 1.5, 2, 4, 16)]
    assert steps == sorted(steps)
    assert steps[-1] > 1.05 * steps[0]
    assert step(**layout, oversubscription=16, nodes_per_switch=8) == steps[0]


def test_only_the_traffic_that_leaves_a_switch_pays():
    nodes = Nodes((8,) * 8, 4, 8.0)
    plain = Nodes(nodes.sizes)
    assert nodes.place(32) == plain.place(32)
    assert nodes.pair(0, 16, 16) == plain.pair(0, 16, 16)
    assert nodes.pair(16, 32, 16).uplink_demand("send") == 4  # two of a switch's four nodes send, at 8:1


def test_collectives_that_overlap_share_the_uplinks():
    """Each of the two needs only a quarter of the adapters' rate, but all of the uplinks'."""
    job = setup_of(gpu="h100", gpus=64, oversubscription=8, nodes_per_switch=2).job

    def seconds(queues):
        host = Host(World())
        calls = Calls(job, host)
        for name in queues:
            calls.collective("allgather", "allgather", 16 * GIB, job.machine.nodes.everyone, host.queue(name))
        host.world.run(host.main.wait(*(span for name in queues for span in host.queue(name).mark)))
        return host.world.env.now

    assert seconds("ab") == pytest.approx(2 * seconds("a"), rel=0.01)
