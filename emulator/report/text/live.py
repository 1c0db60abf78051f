"""What a live emulation found, for the terminal."""

from collections.abc import Iterator

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.live.summary import NOTHING_COMPUTED, Report
from emulator.report.text.table import bar, format_table, paragraphs
from emulator.report.titles import named_parts
from emulator.report.wording import range_text


def live_title(report: Report) -> str:
    """It leaves out the data set, which the script chooses."""
    parts = named_parts(report.prediction) if report.prediction else {}
    return " · ".join([*(text for name, text in parts.items() if name != "data"), f"{report.mode} mode"])


def _result_rows(report: Report) -> Iterator[tuple[str, str, str]]:
    rate = f", {report.samples / report.seconds:,.0f} samples/s" if report.samples else ""
    yield "emulated", format_seconds(report.seconds), plural(report.steps, "step") + rate
    if report.step_seconds and (answer := report.prediction):
        alone = f"{format_seconds(answer.step_seconds)} {range_text(answer)} per micro-batch, for the models alone"
        yield "step", format_seconds(report.step_seconds), f"predict gives {alone}"
    if report.batches:
        stalled, batches = report.stall_seconds, f"{report.batches:,} batch{'es' * (report.batches > 1)}"
        share = f"{stalled / report.seconds:.0%} of the run"
        yield "loader stalls", format_seconds(stalled), f"{share}, over {batches}"
    if peaks := report.memory_bytes:
        others = f", {format_bytes(max(peaks[1:]))} on the others," if peaks[1:] else ""
        capacity = format_bytes(report.memory_capacity_bytes)
        yield "peak memory", format_bytes(peaks[0]), f"on GPU 0{others} of {capacity}"


def _notes(report: Report) -> Iterator[str]:
    yield "The GPUs are simulated; the loader and your own code (script) ran on this host."
    if report.stall_seconds > 0.1 * report.seconds:
        yield "The GPUs wait for the loader. Try more workers, or cheaper decoding."
    if report.phases.get("script", 0.0) > 0.25 * report.seconds:
        yield "The GPUs wait for your own code, which another host may run faster or slower."
    if report.behind_seconds > 0.01 * report.seconds:
        yield f"This host fell {format_seconds(report.behind_seconds)} behind, which is not counted above."
    if report.mode == "time":
        yield NOTHING_COMPUTED


def format_report(report: Report) -> str:
    if not report.prediction or not report.seconds:
        return "No model ran on an emulated GPU. Does the script use .cuda(), .to('cuda') or nn.DataParallel?"
    longest = max(report.phases.values())
    phases = [
        [name, bar(seconds / longest), format_seconds(seconds), f"{seconds / report.seconds:.0%}"]
        for name, seconds in report.phases.items()
        if seconds > 5e-4 * report.seconds
    ]
    result = format_table(list(_result_rows(report)), "lrl")
    return paragraphs(live_title(report), result, format_table(phases, "llrr"), _notes(report))
