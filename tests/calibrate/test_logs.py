"""Logs as clusters leave them: behind prefixes, cut short, from other releases, and at odds with themselves."""

import random
import re

import pytest
from msgspec import to_builtins
from pytest import approx

from emulator.calibrate.findings import Hints
from emulator.calibrate.importers.outputs import import_calibration
from emulator.common.errors import InputError
from emulator.common.units import GIB
from emulator.hardware.gpus import find_gpu
from emulator.hardware.interconnect import build_interconnect
from tests.calibrate.outputs import (
    BANDWIDTH,
    NVBANDWIDTH,
    NVBANDWIDTH_JSON,
    P2P,
    TOPOLOGY,
    p2p_matrix,
    sweep,
    topology,
)
from tests.calibrate.test_imports import imported, series

OUTPUTS = [
    sweep(),
    sweep("allgather", 8, 2, old=True),
    TOPOLOGY,
    P2P,
    BANDWIDTH,
    NVBANDWIDTH,
    NVBANDWIDTH_JSON,
]
PIECES = [
    "[{n}]",
    "{n}:",
    "{n}",
    "node{n}:",
    "host",
    "gpu{n}",
    "[pod/train-{n}/main]",
    "|",
    ">",
    "#",
    "[1,{n}]<stdout>:",
]
PIECES += [
    "2025-03-0{d}T10:0{d}:11.{n}Z",
    "Mar {n} 10:11:12",
    "{d}.{n}",
    "INFO",
    "(Worker pid={n})",
    "-",
    "节点{n}:",
]


def measured(calibration):
    return {key: value for key, value in to_builtins(calibration).items() if key != "notes"}


def from_bytes(folder, content):
    (folder / "log.txt").write_bytes(content)
    return import_calibration([folder / "log.txt"], Hints())


@pytest.mark.parametrize("seed", range(60))
def test_no_prefix_changes_the_result(seed):
    chance = random.Random(seed)
    prefix = " ".join(chance.choices(PIECES, k=chance.randint(1, 3)))
    prefix += chance.choice([" ", "\t", ""] if prefix[-1] in ":]|>" else [" ", "\t"])
    for text in OUTPUTS:
        lines = text.replace("\n", "\n" * chance.randint(1, 2)).splitlines()
        logged = (
            prefix.format(n=chance.choice([0, 1, 7, 12, 4096]), d=chance.randint(1, 9)) + each
            for each in lines
        )
        assert to_builtins(imported("\n".join(logged) + "\n")) == to_builtins(imported(text)), prefix


@pytest.mark.parametrize("text", [sweep(gpus=2), P2P, BANDWIDTH + "   67108864\t12000.0\n", NVBANDWIDTH])
def test_a_log_cut_anywhere_gives_only_figures_of_the_whole(text):
    def figures(calibration):
        samples = {(each.op, each.gpus, sample) for each in calibration.curves for sample in each.samples}
        return samples | set(calibration.topology.peer_bandwidth)

    whole, kept = figures(imported(text)), 0
    for end in range(len(text)):
        try:
            assert figures(imported(text[:end])) <= whole, text[:end]
            kept += 1
        except InputError:
            continue
    assert kept


@pytest.mark.parametrize(
    "content",
    [
        sweep().encode() + bytes(4096),
        (sweep() + "# 节点").encode()[:-1],
        sweep().encode("utf-16")[:-1],
        sweep().encode("utf-16-le") + bytes(7),
        sweep().replace("\n#  size", "\n\0\0\0#  size").encode(),
        (
            sweep() + " 1073741824 268435456 float sum -1 21slurmstepd: error: JOB 7 CANCELLED AT 10:00\n"
        ).encode(),
    ],
)
def test_a_damaged_tail_costs_nothing_else(tmp_path, content):
    assert measured(from_bytes(tmp_path, content)) == measured(from_bytes(tmp_path, sweep().encode()))


@pytest.mark.parametrize(
    ("op", "name"), [("alltoall", "all-to-all"), ("sendrecv", "send"), ("allgather", "allgather")]
)
def test_columns_are_found_by_the_header(op, name):
    wide = sweep(op, 2).replace("#wrong", "#wrong i_min i_max i_p99 i_cv%")
    wide = re.sub(r"(\.\d\d +(?:0|N/A))(?= |\n)", r"\1 1.5 2.5 2.4 0.3", wide)
    assert series(wide) == [(name, 2, 1)]
    assert imported(wide).curves == imported(sweep(op, 2)).curves


def test_a_tests_name_outranks_its_error_columns():
    assert series("# Collective test starting: alltoall_perf\n" + sweep("allgather")) == [
        ("all-to-all", 4, 1)
    ]


def test_rates_from_a_thousand_have_one_decimal():
    text = re.sub(
        r" (\d{4}\.\d)\d(?= +(0|\d{4}\.))", lambda m: f" {float(m[0]):.1f}", sweep(gpus=8, rate=9e13)
    )
    assert series(text) == [("allreduce", 8, 1)]


@pytest.mark.parametrize("name", ["", "# Collective test starting: hypercube_perf\n"])
def test_hypercube_is_skipped(name):
    # Its algbw leaves out a rank's own share, and is its busbw.
    hypercube = re.sub(r"(\d+\.\d\d) +(\d+\.\d\d)( +0\b)(?!\.)", r"\2 \2\3", sweep("allgather"))
    calibration = imported(name + hypercube + sweep())
    assert [each.op for each in calibration.curves] == ["allreduce"]
    assert "hypercube" in calibration.notes[0]


def test_runs_on_several_counts_are_kept_apart():
    runs = (sweep(gpus=gpus, devices=False, rate=1e11).partition("\n")[2] for gpus in (8, 16, 32))
    text = "".join(runs)
    for hints in ({}, {"nodes": 4}):
        with pytest.raises(InputError, match="runs on 8, 16 and 32 GPUs"):
            imported(text, **hints)
    assert series(text, gpus=32, nodes=4) == [("allreduce", 8, 1), ("allreduce", 16, 2), ("allreduce", 32, 4)]


def test_ranks_need_no_gpu_name():
    assert series(sweep(nodes=2, gpu="")) == [("allreduce", 4, 2)]


def one_gpu_each(text, bus):
    return re.sub(r"device \d \[\S+\]", f"device 0 [{bus}]", text)


def test_like_bus_ids_may_be_other_gpus():
    assert series(one_gpu_each(sweep(), "0x01")) == [("allreduce", 4, 1)]
    assert series(one_gpu_each(sweep(), "0000:10:00").replace("nGpus 4", "nGpus 1"), nodes=4) == [
        ("allreduce", 4, 4)
    ]


LISTED = sweep().partition("#  size")[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (one_gpu_each(sweep(), "0000:10:00"), "line 3: two ranks have one host and bus id"),
        (
            LISTED + "host0: Test NCCL failure common.cu:9 'internal error'\n",
            "line 6: the run failed.*internal",
        ),
        (LISTED, "line 1: this run ends before its first result"),
        (LISTED + sweep(gpus=3, devices=False), "lists 4 ranks"),
        (sweep().replace("5.00    7.50    0", "5.00    8.75    0"), "line 16: busbw over algbw"),
        (TOPOLOGY + sweep(gpus=8), "shows 4 GPUs, but a measurement used 8"),
        (topology(2, lambda i, j: "NV2") + topology(4, lambda i, j: "NV2"), "line 5: is a second topology"),
        (P2P + p2p_matrix(2, lambda i, j: 50), "second bandwidth matrix"),
        (p2p_matrix(2, lambda i, j: 9, "Unidirectional P2P=Disabled Bandwidth"), "no whole P2P=Enabled"),
        (NVBANDWIDTH_JSON[:-20], "cut short"),
        ("8 2 float sum -1 9.00 0.00 0.00 0\n" * 50_001, "limit of 50,000 rows"),
    ],
    ids=range(11),
)
def test_a_refusal_names_the_real_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        imported(text)


def test_too_many_lines_are_refused_unread(tmp_path):
    with pytest.raises(InputError, match="500,000 lines"):
        from_bytes(tmp_path, b"\n" * 500_001)


def test_a_run_that_failed_late_keeps_its_rows_and_says_so():
    calibration = imported(sweep() + "host0: Test CUDA failure common.cu:9 'out of memory'\n")
    assert (calibration.curves, "out of memory" in calibration.notes[0]) == (imported(sweep()).curves, True)


@pytest.mark.parametrize(
    ("text", "gpu"),
    [
        (topology(8, lambda i, j: "NV18"), "h100"),
        (topology(8, lambda i, j: "NV12"), None),
        (topology(2, lambda i, j: "NV4"), "rtx-3090"),
        (topology(8, lambda i, j: "NV18") + p2p_matrix(8, lambda i, j: 740), "b200"),
        (sweep(gpus=8, gpu="", rate=270e9), "h100"),
        (sweep(gpus=8, gpu="", rate=130e9), None),
    ],
    ids=range(6),
)
def test_a_default_gpu_never_contradicts_the_output(text, gpu):
    calibration = imported(text)
    assert calibration.gpu == gpu
    assert any("assumed" in note for note in calibration.notes) == bool(gpu)


def test_collectives_follow_a_measured_nvlink_rate():
    def seconds(rate):
        calibration = imported(p2p_matrix(8, lambda i, j: rate), gpu="a100")
        machine = build_interconnect(find_gpu("a100"), None, (8,), None, calibration=calibration)
        return machine.collective_seconds("allreduce", 8 * GIB)

    assert seconds(270) == approx(740 / 270 * seconds(740), rel=0.02)


def test_other_matrices_stand_in_for_one_way_writes():
    both = p2p_matrix(2, lambda i, j: 40, "Bidirectional P2P=Enabled Bandwidth")
    reads = p2p_matrix(2, lambda i, j: 12, "Unidirectional P2P=Enabled Bandwidth (P2P Reads)")
    writes = p2p_matrix(2, lambda i, j: 25)
    rates = [
        imported(text).topology.peer_bandwidth[0][1] for text in (both, both + reads, writes + reads + both)
    ]
    assert rates == [20e9, 12e9, 25e9]


def test_nvbandwidths_json():
    calibration = imported(NVBANDWIDTH_JSON)
    assert (calibration.gpu, calibration.topology.gpus, calibration.topology.pcie_bandwidth) == (
        "l4",
        2,
        24.5e9,
    )
    assert calibration.topology.peer_bandwidth == ((0, 21e9), (22e9, 0))


@pytest.mark.parametrize(
    ("command", "status", "p2p"), [("-p2p r", "CNS", False), ("-p2p w", "OK", True), ("-p2p n", "NS", None)]
)
def test_the_p2p_matrix_of_nvidia_smi(command, status, p2p):
    text = f"{topology(2, lambda i, j: 'PHB')}$ nvidia-smi topo {command}\n{topology(2, lambda i, j: status)}"
    found = imported(text).topology
    assert (found.form, found.paths, found.p2p) == ("pcie", ("X PHB", "PHB X"), p2p)


def test_bridges_are_found_between_any_cards():
    crossed = p2p_matrix(4, lambda i, j: 52 if abs(i - j) == 2 else 11)
    found = imported(crossed, gpu="rtx-3090").topology
    assert (found.form, found.peer_bandwidth[0][2]) == ("pairs", 52e9)
    # A sweep at the bridge's rate shows that jobs on two GPUs are given a bridged pair.
    swept = imported(crossed + sweep(gpus=2, rate=40e9), gpu="rtx-3090").topology
    assert swept.peer_bandwidth[0][1] == swept.peer_bandwidth[2][3] == 52e9


@pytest.mark.parametrize(
    ("line", "level"),
    [
        ("box:1:1 [0] NCCL INFO NCCL_P2P_LEVEL set by environment to PHB", "PHB"),
        ("$ NCCL_P2P_DISABLE=1 ./all_reduce_perf -g 4", "LOC"),
        ("Should I try NCCL_P2P_DISABLE=1?", None),
    ],
)
def test_nccls_settings_are_read_from_the_log(line, level):
    assert imported(f"{line}\n{sweep()}").topology.nccl_p2p_level == level


@pytest.mark.parametrize("separator", [" | ", ",", '";"'])
def test_a_topology_may_have_been_made_a_table(separator):
    assert imported(TOPOLOGY.replace("\t", separator)).topology == imported(TOPOLOGY).topology


@pytest.mark.parametrize(("wrong", "warned"), [("1.6e+09", True), ("24", True), ("2e-07", False)])
def test_wrong_results_are_told_from_rounding_errors(wrong, warned):
    text = "all_reduce_perf\n" + sweep().replace("7.50    0", f"7.50 {wrong}")
    assert any("wrong results" in note for note in imported(text).notes) == warned


def read_log(tmp_path, text):
    (tmp_path / "log.txt").write_text(text)
    return import_calibration([tmp_path / "log.txt"], Hints())


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_rows_that_end_at_the_bus_bandwidth_are_whole(tmp_path, header, ending):
    whole = sweep(gpus=8)
    lines = [
        " ".join(line.split()[: 8 + ("#" in line)]) if "float" in line or "busbw" in line else line
        for line in whole.splitlines()
        if header or "busbw" not in line
    ]
    half = read_log(tmp_path, "\n".join(lines) + ending)
    assert half.curves == read_log(tmp_path, whole).curves and len(half.curves[0].samples) == 10


@pytest.mark.parametrize(
    ("gpus", "nodes", "shown", "found"),
    [
        (16, 2, (0, 7, 8, 15), 2),
        (32, 4, (0, 1, 30, 31), 4),
        (64, 16, (0, 1, 2, 3, 4, 63), 16),
        (16, 2, range(9), 2),
        (16, 2, range(8), None),
    ],
)
def test_a_device_list_with_ranks_left_out_shows_the_nodes(tmp_path, gpus, nodes, shown, found):
    size = gpus // nodes
    ranks = [
        f"# Rank {r} Group 0 Pid 7 on host{r // size} device {r % size} [0x1{r % size}] H100\n" for r in shown
    ]
    text = "".join(ranks) + sweep("allgather", gpus, nodes, devices=False)
    if found:
        assert [(curve.gpus, curve.nodes) for curve in read_log(tmp_path, text).curves] == [(gpus, found)]
    else:
        with pytest.raises(InputError, match="how many nodes"):
            read_log(tmp_path, text)
