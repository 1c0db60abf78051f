import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from emulator.calibrate.findings import Findings, Hints
from emulator.calibrate.importers.outputs import assemble, read_output
from emulator.common.errors import InputError
from emulator.hardware.calibration import write_calibration
from emulator.hardware.names import RINGS
from emulator.report.text.calibration import format_calibration
from tests.calibrate.outputs import BANDWIDTH, NVBANDWIDTH, P2P, TOPOLOGY, sweep


def imported(text, **hints):
    findings = Findings()
    read_output(text, "pasted.txt", Hints(**hints), findings)
    return assemble(findings, Hints(**hints))


def series(text, **hints):
    return [(each.op, each.gpus, each.nodes) for each in imported(text, **hints).curves]


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("gpus", [2, 8])
def test_columns_tell_the_collectives_apart(gpus, old):
    text = "".join(sweep(op, gpus, 2, old=old) for op in RINGS)
    assert series(text) == [(op, gpus, 2) for op in sorted(RINGS)]


def test_what_is_uncertain_is_asked_for():
    for text, flag, hints, found in (
        (
            sweep("allreduce", 2, checked=False),
            "--collective",
            {"collective": "allreduce"},
            ("allreduce", 2, 1),
        ),
        (sweep("allgather", checked=False), "--collective", {"collective": "allgather"}, ("allgather", 4, 1)),
        (sweep("broadcast", devices=False), "--gpus", {"gpus": 4, "nodes": 1}, ("broadcast", 4, 1)),
        (sweep("allreduce", 8, devices=False), "--nodes", {"nodes": 2}, ("allreduce", 8, 2)),
        (
            sweep("allreduce", 64, devices=False, rate=1e9),
            "--gpus",
            {"gpus": 64, "nodes": 8},
            ("allreduce", 64, 8),
        ),
    ):
        with pytest.raises(InputError, match=flag):
            imported(text)
        assert series(text, **hints) == [found]


def test_a_pasted_command_line_names_the_collective():
    assert series("$ ./build/all_gather_perf -c 0\n" + sweep("allgather", checked=False)) == [
        ("allgather", 4, 1)
    ]


def test_the_file_outranks_a_flag_and_says_so():
    calibration = imported(sweep(), collective="reduce", gpus=8)
    assert (calibration.curves[0].op, calibration.curves[0].gpus) == ("allreduce", 4)
    assert sum("does not apply" in note for note in calibration.notes) == 2


def test_all_to_all_and_send_are_told_from_their_lookalikes():
    text = "".join(sweep(op, 2) for op in ("alltoall", "allgather", "sendrecv", "allreduce"))
    assert series(text) == [(op, 2, 1) for op in ("all-to-all", "allgather", "allreduce", "send")]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(".", ","),
        lambda text: text.replace("  ", "\t"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: "".join(f" 12: [1,0]<stdout>:{line}\n" for line in text.splitlines()),
        str.upper,
    ],
)
def test_pasting_changes_nothing(change):
    text = sweep() + P2P + BANDWIDTH
    clean, changed = imported(text), imported(change(text))
    assert (changed.curves, changed.topology, changed.gpu) == (clean.curves, clean.topology, clean.gpu)


def test_the_link_follows_from_what_was_measured():
    assert imported(sweep(gpus=2, gpu="NVIDIA GeForce RTX 3090", rate=40e9)).link == "nvlink"
    assert imported(sweep(gpu="NVIDIA A100-SXM4-40GB")).link == "pcie4"
    assert imported(P2P + BANDWIDTH).link == "pcie3-nop2p"
    assert imported(TOPOLOGY).topology.form == "pairs"
    assert imported(BANDWIDTH).topology.pcie_bandwidth == approx(11000 * 2**20, rel=1e-3)
    assert imported(NVBANDWIDTH).topology.pcie_bandwidth == approx(25e9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hello", "holds no results"),
        (sweep().replace(" 20.20 ", " nan "), "line 7.*finite"),
        (sweep().replace(" 53707.09 ", " 5370.09 "), "line 16.*does not match"),
        (TOPOLOGY.rpartition("GPU3\tSYS")[0], "incomplete"),
        (P2P.replace("8.00", "-8.00"), "line 8"),
        (P2P.replace("   9.00", ""), "incomplete"),
        (TOPOLOGY + TOPOLOGY.replace("NV4", "PIX"), "second topology"),
    ],
)
def test_damage_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        imported(text)


@settings(max_examples=200)
@given(st.data())
def test_any_damage_gives_a_calibration_or_our_error(tmp_path_factory, data):
    text = data.draw(
        st.sampled_from([sweep(), sweep("reduce", old=True), TOPOLOGY, P2P, BANDWIDTH, NVBANDWIDTH])
    )
    words = text.replace("\t", " ").replace("\n", " \n ").split(" ")
    filled = [index for index, word in enumerate(words) if word]
    odd = st.sampled_from(["", "0", "1", "-1", "9" * 18, "9" * 5000, "1e-300", "inf", "N/A", "\n", "²", "X"])
    for _ in range(data.draw(st.integers(1, 3))):
        words[data.draw(st.sampled_from(filled))] = data.draw(odd | st.text(max_size=5))
    try:
        calibration = imported(" ".join(words))
        write_calibration(calibration, tmp_path_factory.getbasetemp() / "damaged.yaml", overwrite=True)
    except InputError:
        return
    assert "predict" in format_calibration(calibration, "damaged.yaml")
