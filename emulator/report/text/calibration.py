"""A calibration for the terminal: what was measured, what is derived, and what to run next."""

import shlex
from collections.abc import Iterator

from emulator.common.text import plural, printable
from emulator.common.units import format_bytes, format_seconds
from emulator.hardware.calibration import Calibration, Curve
from emulator.hardware.gpus import find_gpu, gpu_of
from emulator.hardware.interconnect import build_interconnect
from emulator.hardware.names import COLLECTIVES, bus_factor
from emulator.report.text.table import format_table, paragraphs
from emulator.report.wording import joined


def placement(curve: Curve) -> str:
    where = plural(curve.gpus, "rank" if curve.backend == "gloo" else "GPU")
    return where + (f" on {curve.nodes:,} nodes" if curve.nodes > 1 else "")


def bus_bandwidth(curve: Curve, size: float, seconds: float) -> float:
    """This is as nccl-tests defines it, and for a copy simply bytes over time."""
    plain = curve.op.startswith(("copy-", "scatter-"))
    return size / seconds * (1.0 if plain else bus_factor(curve.op, curve.gpus))


def _largest(calibration: Calibration) -> tuple[int, int]:
    """Gives the GPUs and nodes of the largest set-up that was seen."""
    seen = [(curve.gpus, curve.nodes) for curve in calibration.curves]
    return max([*seen, (calibration.topology.gpus or 1, 1)])


def machine_title(calibration: Calibration) -> str:
    gpus, nodes = _largest(calibration)
    known = gpu_of(calibration)
    gpu, label = known or find_gpu("a100"), known.label if known else calibration.gpu or "GPU not named"
    if gpus == 1:
        return printable(label)
    machine = build_interconnect(gpu, None, (gpus // nodes,) * nodes, None, calibration=calibration)
    link = machine.description if known else calibration.link  # the generation would be the stand-in's
    network = calibration.network and machine.network_description
    return printable(joined(" · ", label, gpus > nodes and link, network))


def _curve_table(calibration: Calibration) -> str:
    rows = [["measured", "on", "sizes", "shortest", "best rate", "left-out error, median", "worst"]]
    for curve in calibration.curves:
        name = curve.op + ", together" * (curve.op == "copy-peer" and curve.gpus > 2)
        sizes = [sample.bytes for sample in curve.samples] or curve.bytes
        ends = " to ".join(dict.fromkeys(map(format_bytes, (min(sizes), max(sizes)))))
        best = max(bus_bandwidth(curve, *point) for point in zip(curve.bytes, curve.seconds, strict=True))
        rate = f"{best / 1e9:,.2f} GB/s" if best >= 1e8 else f"{best / 1e6:.1f} MB/s"
        left_out = curve.median_error, curve.worst_error
        errors = ["" if error is None else f"{error:.1%}" for error in left_out]
        rows.append([name, placement(curve), ends, format_seconds(curve.seconds[0]), rate, *errors])
    return format_table(rows, "lllrrrr")


def _other_figures(calibration: Calibration) -> Iterator[tuple[str, str]]:
    host, device = calibration.host, calibration.device
    times = {
        "op launch": host.launch_seconds,
        "replicate, per module": host.clone_seconds,
        "thread start": host.thread_seconds,
        "GIL hand-off": host.gil_handoff_seconds,
        "a new thread's convolution plan": host.plan_seconds,
    }
    yield from ((name, format_seconds(seconds)) for name, seconds in times.items() if seconds is not None)
    for name, rates in (("matmul", device.matmul_flops), ("convolution", device.convolution_flops)):
        yield from ((f"{name}, {dtype}", f"{rate / 1e12:.3g} TFLOP/s") for dtype, rate in rates.items())
    if device.memory_bandwidth:
        yield "memory", f"{device.memory_bandwidth / 1e9:,.1f} GB/s"
    for name, seconds in device.kernel_seconds.items():
        yield name.replace("_", " "), format_seconds(seconds)
    if device.overlap_slowdown is not None:
        yield "compute lost under an allreduce", f"{device.overlap_slowdown:.0%}"
    matrix = calibration.topology.peer_bandwidth
    if peers := [rate for i, row in enumerate(matrix) for j, rate in enumerate(row) if i != j and rate]:
        ends = dict.fromkeys(f"{rate / 1e9:,.1f}" for rate in (min(peers), max(peers)))
        yield "copies between GPUs", f"{' to '.join(ends)} GB/s"


def _check_table(calibration: Calibration) -> str:
    rows = [("self-check", "devices", "predicted", "measured", "error")]
    for check in calibration.checks:
        times = format_seconds(check.predicted_seconds), format_seconds(check.measured_seconds)
        error = check.predicted_seconds / check.measured_seconds - 1
        rows.append((check.strategy, str(check.devices), *times, f"{error:+.1%}"))
    return format_table(rows, "lrrrr")


def _derived(calibration: Calibration) -> str:
    measured = {curve.op for curve in calibration.curves}
    missing = [op for op in COLLECTIVES if op not in measured]
    if len(missing) == len(COLLECTIVES):
        fitted = f", adjusted to {plural(calibration.runs, 'run')}" if calibration.runs else ""
        return f"No collective was measured, so their costs are the presets' for this link{fitted}."
    listed = f"{', '.join(missing)}, and " if missing else ""
    return f"Not measured, and so derived from the nearest curve and the topology: {listed}other GPU counts."


def format_calibration(calibration: Calibration, path: str, program: str = "gpu-emulator") -> str:
    gpus, nodes = _largest(calibration)
    flags = f"--gpus {gpus if gpus > 1 else 4}{f' --nodes {nodes}' if nodes > 1 else ''}"
    if calibration.gpu == "cpu":
        flags += " --strategy ddp"
    return paragraphs(
        machine_title(calibration),
        _curve_table(calibration) if calibration.curves else "",
        format_table(list(_other_figures(calibration)), "lr"),
        _check_table(calibration) if calibration.checks else "",
        map(printable, calibration.notes) if calibration.runs else "",
        _derived(calibration),
        f"Wrote {printable(path)}. It is used only where you name it. Next:\n"
        f"  {printable(program)} trace record -o step.json.gz -- train.py\n"
        f"  {printable(program)} predict --trace step.json.gz --calibration {printable(shlex.quote(path))} {flags}",
    )
