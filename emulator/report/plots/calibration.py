"""Draws a calibration's samples and fitted curves: a row per operation, with time and bandwidth."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from emulator.common.units import format_bytes, format_seconds
from emulator.hardware.calibration import Calibration, Curve
from emulator.hardware.cost import completed
from emulator.hardware.names import OPERATIONS
from emulator.report.text.calibration import bus_bandwidth, machine_title, placement

_POINTS = 200


def calibration_figure(calibration: Calibration) -> Figure:
    ops = list(dict.fromkeys(curve.op for curve in calibration.curves))
    places = sorted(calibration.curves, key=lambda curve: (curve.gpus, curve.nodes))
    colours = {place: f"C{index}" for index, place in enumerate(dict.fromkeys(map(placement, places)))}
    figure = Figure(figsize=(11, 0.8 + 3.2 * len(ops)), layout="constrained")
    figure.suptitle(f"{machine_title(calibration)}\ndots are samples, lines are the fit", parse_math=False)
    for op, (time, rate) in zip(ops, figure.subplots(len(ops), 2, squeeze=False), strict=True):
        for curve in places:
            if curve.op == op:
                _draw(curve, time, rate, colours[placement(curve)])
        _label(op, time, rate)
    return figure


def _draw(curve: Curve, time: Any, rate: Any, colour: str) -> None:
    cost, (first, last) = completed(curve), (curve.bytes[0], curve.bytes[-1])
    sizes = sorted({*curve.bytes, *(first * (last / first) ** (i / _POINTS) for i in range(_POINTS))})
    time.plot(sizes, [cost.at(size) for size in sizes], color=colour, label=placement(curve))
    rate.plot(sizes, [bus_bandwidth(curve, size, cost.at(size)) / 1e9 for size in sizes], color=colour)
    sizes, seconds = [sample.bytes for sample in curve.samples], [sample.seconds for sample in curve.samples]
    spreads = [sample.seconds * min(sample.spread, 1) / 2 for sample in curve.samples]
    time.errorbar(sizes, seconds, spreads, fmt=".", color=colour)
    rates = [bus_bandwidth(curve, sample.bytes, sample.seconds) / 1e9 for sample in curve.samples]
    rate.plot(sizes, rates, ".", color=colour)


def _label(op: str, time: Any, rate: Any) -> None:
    time.set(yscale="log", ylabel="time", title=f"{op}: time")
    kind = "bus bandwidth" if op in OPERATIONS else "bandwidth"
    rate.set(ylim=(0, 1.1 * rate.dataLim.ymax), ylabel="GB/s", title=f"{op}: {kind}")
    low, high = time.get_ylim()
    time.set_ylim(min(low, high / 12), high * 1.2)  # always a labelled power of ten in view
    time.yaxis.set_major_formatter(lambda y, _: format_seconds(y).replace(".00", "").replace(".0 ", " "))
    time.yaxis.set_minor_formatter(NullFormatter())
    time.legend(frameon=False, loc="upper left")
    for axes in (time, rate):
        smallest, largest = axes.dataLim.intervalx
        base = 32 if largest / smallest > 2**12 else 4 if largest / smallest > 16 else 2
        axes.set(xscale="log", xlabel="message size", xlim=(smallest / 2, largest * 2))
        axes.xaxis.set_major_locator(LogLocator(base=base, numticks=12))
        axes.xaxis.set_minor_locator(LogLocator(base=2, numticks=64))
        axes.xaxis.set_major_formatter(lambda x, _: format_bytes(x))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
