"""Accuracy of collective costs against published sweeps: `python -m benchmarks.collectives FOLDER`.

FOLDER holds manifest.csv and nccl-tests/; calibration/sweeps.yaml lists the files.
"""

import sys
from pathlib import Path
from statistics import mean, median

from emulator.calibrate.curves import fit_curve
from emulator.common.units import KIB, MIB
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import find_gpu
from emulator.hardware.interconnect import build_interconnect
from emulator.report.text.table import format_table
from tools.presets import fit_presets, predicted_cost
from tools.sweeps import load_sweeps


def errors(seconds_at, samples, smallest=1):
    return [seconds_at(each.bytes) / each.seconds - 1 for each in samples if each.bytes >= smallest]


def summary(signed):
    sizes = sorted(map(abs, signed))
    return [f"{median(sizes):.1%}", f"{sizes[int(0.9 * len(sizes))]:.1%}", f"{median(signed):+.1%}"]


def calibrated_errors(gpu, known, wanted, samples, smallest=1):
    calibration = Calibration(gpu=gpu, curves=tuple(known))
    sizes = (wanted.gpus // wanted.nodes,) * wanted.nodes
    machine = build_interconnect(find_gpu(gpu), None, sizes, None, calibration=calibration)
    return errors(lambda size: machine.collective_seconds(wanted.op, size), samples, smallest)


def left_out(sweeps):
    classes = {}
    for machine in dict.fromkeys(each.machine for each in sweeps):
        own = [each for each in sweeps if each.machine == machine]
        presets = fit_presets([each for each in sweeps if each.machine != machine])
        for sweep in own:
            names = {"switch": "NVSwitch", "pcie": "PCIe"}
            name = "network" if sweep.network else names.get(sweep.wiring.form, "mesh")
            found = errors(predicted_cost(presets, sweep).at, sweep.curve.samples, 256 * KIB)
            classes.setdefault(name, {}).setdefault(machine, []).extend(found)
    rows = [["presets, machine left out, from 256 KiB", "median", "90th", "bias"]]
    for name, machines in classes.items():
        overall = mean(median(map(abs, each)) for each in machines.values())
        rows.append([f"{name}: mean of machines' medians", f"{overall:.1%}", "", ""])
        rows += [[f"  {machine}", *summary(each)] for machine, each in machines.items()]
    return rows


def calibrated(sweeps):
    rows = [["calibrated", "median", "90th", "bias"]]
    medians = []
    for curve in (each.curve for each in sweeps):
        half = fit_curve(curve.op, curve.gpus, curve.samples[::2], curve.nodes)
        medians.append(median(map(abs, calibrated_errors("a100", [half], curve, curve.samples[1::2]))))
    rows.append([f"every other size, over {len(medians)} sweeps' medians", *summary(medians)[:2], ""])
    for machine, gpu, most, smallest in (
        ("a100-cw", "a100", 4, MIB),
        ("aic-a100", "a100", 4, MIB),
        ("aic-h100", "h100", 4, MIB),
        ("aic-b200", "b200", 4, MIB),
        ("aic-rtx-pro-6000", "rtx-pro-6000-server", 4, MIB),
        ("aic-l40s", "l40s", 4, MIB),
        ("gh200-alps", "gh200", 32, 512 * MIB),
        ("gh200-alps", "gh200", 32, MIB),
        ("gh200-alps", "gh200", 8, 512 * MIB),
    ):
        curves = [each.curve for each in sweeps if each.machine == machine]
        known = [each for each in curves if each.gpus <= most and each.gpus != 3]
        largest = max(each.gpus for each in curves)
        wanted = [each for each in curves if each.gpus == largest]
        found = [e for each in wanted for e in calibrated_errors(gpu, known, each, each.samples, smallest)]
        rows.append([f"{machine}: {largest} GPUs from {most}, from {smallest // MIB} MiB", *summary(found)])
    return rows


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    loaded = load_sweeps(Path(sys.argv[1]))
    print(format_table(left_out(loaded), "lrrr"), format_table(calibrated(loaded), "lrrr"), sep="\n\n")
