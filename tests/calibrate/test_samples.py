"""Real output of other tools, against the values in its manifest."""

import csv
import re
from statistics import median

import pytest
from msgspec import to_builtins
from pytest import approx

from benchmarks.collectives import calibrated_errors, errors
from emulator.calibrate.curves import fit_curve
from emulator.calibrate.findings import Hints
from emulator.calibrate.importers.outputs import import_calibration
from emulator.common.errors import InputError
from emulator.common.files import read_text
from emulator.common.text import fold
from emulator.common.units import KIB, MIB
from emulator.hardware.names import RINGS, bus_factor
from emulator.hardware.node import typical_cost
from emulator.hardware.presets import link_constants, preset
from tools.presets import fit_presets, pcie_shares, predicted_cost
from tools.sweeps import load_sweeps


@pytest.fixture(scope="module")
def sweeps(samples):
    return [each for each in load_sweeps(samples) if each.curve.op in RINGS]


def listed(samples, folder):
    rows = csv.DictReader((samples / "manifest.csv").read_text(encoding="utf-8").splitlines())
    return [row for row in rows if row["file"].startswith(folder) and row["file"].endswith(".txt")]


def test_every_sweep_is_identified_from_its_content(samples):
    for row in listed(samples, "nccl-tests"):
        path = samples / row["file"]
        hints = Hints(nodes=int(row["nodes"])) if "no device list" in row["quirks"] else Hints()
        if row["gpus"] == "1" or row["collective"] == "gather":
            with pytest.raises(
                InputError, match="one GPU" if row["gpus"] == "1" else f"NCCL's {row['collective']}"
            ):
                import_calibration([path], hints)
            continue
        (curve,) = import_calibration([path], hints).curves
        assert (fold(curve.op), curve.gpus, curve.nodes) == (
            fold(row["collective"]).removesuffix("recv"),
            int(row["gpus"]),
            int(row["nodes"]),
        )
        assert len(curve.samples) == float(row["rows"]) or "size-0 rows" in row["quirks"]
        assert curve.samples[0].seconds * 1e6 == approx(float(row["smallest_size_time_us"]))
        assert curve.samples[-1].bytes == float(row["largest_size_bytes"])
        assert curve.samples[-1].seconds * 1e6 == approx(float(row["largest_size_time_us"]))
        peak = max(each.bytes / each.seconds for each in curve.samples) * bus_factor(curve.op, curve.gpus)
        assert peak / 1e9 == approx(float(row["peak_busbw_gbs"]), abs=0.011, rel=1e-3)


def test_every_topology_is_as_printed(samples):
    for row in listed(samples, "topology"):
        topology = import_calibration([samples / row["file"]], Hints()).topology
        text = " ".join(read_text(samples / row["file"]).split())
        assert len(topology.paths) == int(row["gpus"])
        assert all(f"GPU{index} {path}" in text for index, path in enumerate(topology.paths))
        forms = {"cube mesh": "cube-mesh", "NVSwitch": "switch", "direct": "mesh", "PCIe": "pcie"}
        assert topology.form == next(form for words, form in forms.items() if words in row["link"])


def test_every_bandwidth_test_is_as_printed(samples):
    for row in listed(samples, "bandwidth"):
        calibration = import_calibration([samples / row["file"]], Hints())
        text = " ".join(read_text(samples / row["file"]).split())
        if "bandwidthTest" in row["file"]:
            (curve,) = calibration.curves
            assert (curve.op == "copy-pageable") == ("pageable" in row["file"])
            for size, seconds, _ in map(to_builtins, curve.samples):
                rate = f"{size / seconds / 1e9:.1f}"
                assert re.search(f"{size} {rate}|{rate} GB/s, Time = \\S+ s, Size = {size} ", text)
            continue
        matrix = calibration.topology.peer_bandwidth
        printed = [" ".join(f"{rate / 1e9:.2f}" if rate else "N/A" for rate in each) for each in matrix]
        assert len(matrix) == int(row["gpus"])
        assert " ".join(f"{index} {each}" for index, each in enumerate(printed)) in text


def test_every_other_size_predicts_the_rest(sweeps):
    medians = []
    for curve in (each.curve for each in sweeps):
        half = fit_curve(curve.op, curve.gpus, curve.samples[::2], curve.nodes)
        medians.append(median(map(abs, calibrated_errors("a100", [half], curve, curve.samples[1::2]))))
    assert median(medians) < 0.03


@pytest.mark.parametrize(
    ("machine", "gpu", "counts", "wanted", "smallest", "limit"),
    [
        ("a100-cw", "a100", (2, 4), 8, MIB, 0.10),
        ("gh200-alps", "gh200", (4, 8, 16, 32), 128, 512 * MIB, 0.05),
    ],
)
def test_small_counts_predict_large_ones(sweeps, machine, gpu, counts, wanted, smallest, limit):
    curves = [each.curve for each in sweeps if each.machine == machine]
    known = [each for each in curves if each.gpus in counts]
    found = [
        calibrated_errors(gpu, known, each, each.samples, smallest) for each in curves if each.gpus == wanted
    ]
    assert max(median(map(abs, each)) for each in found) < limit


@pytest.mark.parametrize("machine", ["a100-cw", "aic-a100", "aic-h100"])
def test_nvswitch_presets_hold_on_a_machine_left_out(sweeps, machine):
    presets = fit_presets([each for each in sweeps if each.machine != machine])
    own = [each for each in sweeps if each.machine == machine]
    found = [
        e for each in own for e in errors(predicted_cost(presets, each).at, each.curve.samples, 256 * KIB)
    ]
    assert median(map(abs, found)) < 0.15


def test_the_shipped_presets_are_what_the_sweeps_give(sweeps):
    for name, fitted in fit_presets(sweeps).items():
        assert tuple(each for each in preset(name).curves if each.op in RINGS) == fitted.curves
        if fitted.network_model:
            assert to_builtins(preset(name).network_model) == approx(
                to_builtins(fitted.network_model), rel=0.03
            )
    shares, constants = pcie_shares(sweeps), link_constants()
    for p2p, shipped in ((True, constants.pcie_ring_share), (False, (constants.staged_ring_share,) * 2)):
        assert shipped == approx((shares[p2p, False], shares[p2p, True]), abs=0.006)


def test_large_sends_and_all_to_alls_are_near_their_presets(samples):
    direct = [each for each in load_sweeps(samples) if each.curve.op not in RINGS]
    assert {each.curve.op for each in direct} == {"send", "all-to-all"}
    for each in direct:
        if each.wiring.form != "pcie" or each.curve.gpus == 2:
            cost = typical_cost(each.wiring, each.curve.op, 2 if each.curve.op == "send" else each.curve.gpus)
            assert median(map(abs, errors(cost.at, each.curve.samples, 64 * MIB))) < 0.35, each.machine
