"""What a live emulation found, for the terminal."""

from __future__ import annotations

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.live.summary import NOTHING_COMPUTED, Report
from emulator.report import wording
from emulator.report.text.table import bar, format_table

_NOTICED = 0.01
"""The share of the run from which a stall or a lag is worth a sentence."""


def live_title(report: Report) -> str:
    """Without the data set, which the script chooses."""
    parts = wording.title_parts(report.prediction)[:4] if report.prediction else []
    return " · ".join([*parts, f"{report.mode} mode"])


def _result(r: Report) -> str:
    rate = f", {r.samples / r.seconds:,.0f} samples/s" if r.samples else ""
    rows = [["emulated", format_seconds(r.seconds), plural(r.steps, "step") + rate]]
    if r.step_seconds and (p := r.prediction):
        interval = wording.step_range_text(p)
        alone = f"predict gives {format_seconds(p.step_seconds)} ({interval}) per micro-batch, for the models alone"
        rows.append(["step", format_seconds(r.step_seconds), alone])
    if r.batches:
        share = (
            f"{r.stall_seconds / r.seconds:.0%} of the run, over {r.batches:,} batch{'es' * (r.batches > 1)}"
        )
        rows.append(["loader stalls", format_seconds(r.stall_seconds), share])
    if r.memory_bytes:
        others = f", {format_bytes(max(r.memory_bytes[1:]))} on the others," if r.memory_bytes[1:] else ""
        capacity = format_bytes(r.memory_capacity_bytes)
        rows.append(["peak memory", format_bytes(r.memory_bytes[0]), f"on GPU 0{others} of {capacity}"])
    return format_table(rows, "lrl")


def _phases(r: Report) -> str:
    longest = max(r.phases.values())
    rows = [
        [name, bar(seconds / longest), format_seconds(seconds), f"{seconds / r.seconds:.0%}"]
        for name, seconds in r.phases.items()
        if seconds > 5e-4 * r.seconds
    ]
    return format_table(rows, "llrr")


def format_report(report: Report) -> str:
    if not report.prediction or not report.seconds:
        return "No model ran on an emulated GPU. Does the script use .cuda(), .to('cuda') or nn.DataParallel?"
    notes = ["The GPUs are simulated; the loader and your own code (script) ran on this host."]
    if report.stall_seconds > 10 * _NOTICED * report.seconds:
        notes.append("The GPUs wait for the loader. Try more workers, or cheaper decoding.")
    if report.phases.get("script", 0.0) > 25 * _NOTICED * report.seconds:
        notes.append("The GPUs wait for your own code, which another host may run faster or slower.")
    if report.behind_seconds > _NOTICED * report.seconds:
        notes.append(
            f"This host fell {format_seconds(report.behind_seconds)} behind, which is not counted above."
        )
    if report.mode == "time":
        notes.append(NOTHING_COMPUTED)
    return "\n\n".join([live_title(report), _result(report), _phases(report), "\n".join(notes)])
