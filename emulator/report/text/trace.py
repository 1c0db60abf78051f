"""A trace's summary, for the terminal."""

from emulator.common.text import plural, printable
from emulator.common.units import format_bytes, format_count, format_seconds
from emulator.report.text.table import bar, format_table, paragraphs
from emulator.report.wording import joined
from emulator.studies.trace_summary import TraceSummary
from emulator.trace.schema import UNEXPLAINED

_VERDICTS = {
    "compute": "Bound by the GPU",
    "host": "Bound by the host, which launches work more slowly than the GPU runs it",
    "link": "Bound by copies and communication, waits for peers included",
    "network": "Bound by the network",
    "loader": "Bound by the data loader",
}


def format_trace(summary: TraceSummary) -> str:
    parts = format_recorded, _phases, _verdict, _layers, _collectives
    return paragraphs(*(part(summary) for part in parts))


def format_recorded(summary: TraceSummary) -> str:
    """Says what the trace is of, and how well it replays."""
    gpus, loop, precision = summary.gpu, summary.loop, summary.precision or "fp32"
    if summary.world_size > 1:
        gpus = f"{summary.world_size} × {gpus}" if gpus else f"{summary.world_size} GPUs"
    batch = joined(" and ", *summary.batches or [summary.batch]) if summary.batch else "unknown"
    layout = summary.layout == "channels-last" and summary.layout
    title = joined(" · ", summary.name, gpus, f"batch {batch}", summary.input, precision, layout)
    size = f"{format_count(summary.parameters)} parameters" if summary.parameters else "parameters unknown"
    counts = plural(summary.modules, "module"), plural(summary.primitives, "primitive")
    rows = [("model", joined(", ", size, *counts, summary.flops and f"{_flops(summary.flops)} a step"))]
    if summary.shares_model:
        rows.append(("ranks", "share one model; this is one rank's part"))
    habits = {name: getattr(loop, name) for name in ("optimizer", "input_on", "sync", "strategy", "compile")}
    if listed := [f"{name.replace('_', ' ')} {value}" for name, value in habits.items() if value]:
        rows.append(("loop", ", ".join(listed)))
    measured, replayed = summary.measured_step_seconds, summary.replayed_step_seconds
    if measured:
        steps, spread = summary.steps or 0, summary.step_spread or 0
        basis = f"median of {steps:,} steps, spread {spread:.0%}" if steps > 1 else "one step"
        rows.append(("measured", f"{format_seconds(measured)} ({basis})"))
    if replayed is not None:
        error = f" ({replayed / measured - 1:+.1%})" if measured else ""
        rows.append(("replayed", format_seconds(replayed, measured) + error))
    if summary.device_busy_seconds and summary.gpu != "cpu":
        rows.append(("GPU busy", format_seconds(summary.device_busy_seconds, measured)))
    if summary.peak_memory_bytes:
        rows.append(("memory", f"{format_bytes(summary.peak_memory_bytes)} at its peak"))
    return paragraphs(printable(title), format_table(rows, "ll"))


def _flops(flops: float | None) -> str:
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if flops and flops >= size:
            return f"{flops / size:,.1f} {prefix}FLOP"
    return f"{flops:.0f} FLOP" if flops else ""


def _device(summary: TraceSummary) -> str:
    return "compute" if summary.gpu == "cpu" else "GPU"


def _phases(summary: TraceSummary) -> str:
    step, total = summary.replayed_step_seconds, summary.flops
    if not step:
        counted = [(name, phase.flops) for name, phase in summary.phases.items() if phase.flops]
        bars = [(name, bar(flops / total, ""), _flops(flops)) for name, flops in counted if total]
        return format_table(bars, "llr")
    rows = [["phase", "", "of the step", "host", _device(summary)]]
    for name, phase in summary.phases.items():
        times = phase.seconds, phase.host_seconds, phase.device_seconds
        cells = ("" if time is None else format_seconds(time, step) for time in times)
        rows.append([name, bar((phase.seconds or 0.0) / step, ""), *cells])
    return format_table(rows, "llrrr")


def _verdict(summary: TraceSummary) -> str:
    bottleneck, resources, step = summary.bottleneck, summary.resources, summary.replayed_step_seconds
    if not (bottleneck and resources and step):
        return "Nothing was timed: `predict` estimates this trace's times, and `trace record` measures them."
    verdict, waited = _VERDICTS[bottleneck], summary.phases.get(UNEXPLAINED)
    if bottleneck == "host" and waited and (waited.seconds or 0.0) > resources["host"] / 2:
        verdict = "Bound by a wait whose cause the recording does not show, which counts as the host's"
    elif summary.gpu == "cpu" and bottleneck in ("compute", "host"):
        verdict = "Bound by compute" if bottleneck == "compute" else "Bound by Python and dispatch"
    listed = ", ".join(
        f"{_device(summary) if name == 'compute' else name} {resources[name] / step:.0%}"
        for name in sorted(resources, key=resources.__getitem__, reverse=True)
        if resources[name] >= 0.005 * step
    )
    return f"{verdict}.\nThe step's critical path: {listed}."


def _layers(summary: TraceSummary) -> str:
    rows = [("costliest layers", "share", _device(summary) if summary.resources else "", "")]
    for cost in summary.layers:
        seconds = "" if cost.device_seconds is None else format_seconds(cost.device_seconds)
        name = cost.layer if len(cost.layer) <= 70 else "…" + cost.layer[-69:]
        rows.append((name, f"{cost.share:.1%}", seconds, _flops(cost.flops)))
    return format_table(rows, "lrrr") if summary.layers else ""


def _collectives(summary: TraceSummary) -> str:
    rows = [("collectives", "calls", "size", "transfer", "waiting for peers", "in a prediction")]
    for calls in summary.collectives:
        size = format_bytes(calls.bytes) if calls.bytes else "unknown"
        times = format_seconds(calls.transfer_seconds), format_seconds(calls.peer_wait_seconds)
        rows.append((calls.op, str(calls.count), size, *times, "scaled" if calls.kept else "simulated"))
    return format_table(rows, "lrrrrl") if summary.collectives else ""
