"""A trace's summary, for the terminal."""

from __future__ import annotations

from emulator.common.text import plural, printable
from emulator.common.units import format_bytes, format_count, format_seconds
from emulator.report.text.table import bar, format_table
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
    parts = [format_recorded(summary), _phases(summary), _verdict(summary), _layers(summary)]
    return "\n\n".join(part for part in (*parts, _collectives(summary)) if part)


def format_recorded(summary: TraceSummary) -> str:
    """What the trace is of, and how well it replays."""
    batches = " and ".join(map(str, summary.batches or [summary.batch or 1]))
    title = [
        summary.name,
        summary.gpu and (f"{summary.world_size} × {summary.gpu}" if summary.world_size > 1 else summary.gpu),
        not summary.gpu and summary.world_size > 1 and f"{summary.world_size} GPUs",
        f"batch {batches}" if summary.batch else "batch unknown",
        summary.input,
        summary.precision or "fp32",
        summary.layout == "channels-last" and summary.layout,
    ]
    model = [
        f"{format_count(summary.parameters)} parameters" if summary.parameters else "parameters unknown",
        plural(summary.modules, "module"),
        plural(summary.primitives, "primitive"),
    ]
    rows = [("model", ", ".join(model + ([f"{_flops(summary.flops)} a step"] if summary.flops else [])))]
    loop: dict[str, str | None] = {
        "optimizer": summary.loop.optimizer,
        "input on": summary.loop.input_on,
        "sync": summary.loop.sync,
    }
    loop |= {"strategy": summary.loop.strategy, "compile": summary.loop.compile}
    if summary.shares_model:
        rows.append(("ranks", "share one model; this is one rank's part"))
    if any(loop.values()):
        rows.append(("loop", ", ".join(f"{name} {value}" for name, value in loop.items() if value)))
    measured, replayed = summary.measured_step_seconds, summary.replayed_step_seconds
    if measured:
        steps = summary.steps or 0
        spread = f", spread {summary.step_spread or 0:.0%}" if steps > 1 else ""
        basis = f"median of {plural(steps, 'step')}" if steps > 1 else "one step"
        rows.append(("measured", f"{format_seconds(measured)} ({basis}{spread})"))
    if replayed is not None:
        error = f" ({replayed / measured - 1:+.1%})" if measured else ""
        rows.append(("replayed", format_seconds(replayed, measured) + error))
    if summary.device_busy_seconds and summary.gpu != "cpu":
        rows.append(("GPU busy", format_seconds(summary.device_busy_seconds, measured)))
    if summary.peak_memory_bytes:
        rows.append(("memory", f"{format_bytes(summary.peak_memory_bytes)} at its peak"))
    return printable(" · ".join(each for each in title if each)) + "\n\n" + format_table(rows, "ll")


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
        counted = [(name, each.flops) for name, each in summary.phases.items() if each.flops]
        return format_table(
            [(name, bar(flops / total, ""), _flops(flops)) for name, flops in counted if total], "llr"
        )
    rows = [("phase", "", "of the step", "host", _device(summary))]
    for name, each in summary.phases.items():
        own, host, device = (
            "" if time is None else format_seconds(time, step)
            for time in (each.seconds, each.host_seconds, each.device_seconds)
        )
        rows.append((name, bar((each.seconds or 0.0) / step, ""), own, host, device))
    return format_table(rows, "llrrr")


def _verdict(summary: TraceSummary) -> str:
    if not (summary.bottleneck and summary.resources and summary.replayed_step_seconds):
        return "Nothing was timed: `predict` estimates this trace's times, and `trace record` measures them."
    verdict = _VERDICTS[summary.bottleneck]
    if summary.gpu == "cpu" and summary.bottleneck in ("compute", "host"):
        verdict = "Bound by compute" if summary.bottleneck == "compute" else "Bound by Python and dispatch"
    if (
        (waited := summary.phases.get(UNEXPLAINED))
        and (waited.seconds or 0.0) > summary.resources[summary.bottleneck] / 2
        and summary.bottleneck == "host"
    ):
        verdict = "Bound by a wait whose cause the recording does not show, which counts as the host's"
    shares = {name: seconds / summary.replayed_step_seconds for name, seconds in summary.resources.items()}
    listed = ", ".join(
        f"{_device(summary) if name == 'compute' else name} {share:.0%}"
        for name, share in sorted(shares.items(), key=lambda each: -each[1])
        if share >= 0.005
    )
    return f"{verdict}.\nThe step's critical path: {listed}."


def _layers(summary: TraceSummary) -> str:
    if not summary.layers:
        return ""
    rows = [("costliest layers", "share", _device(summary) if summary.resources else "", "")]
    for each in summary.layers:
        seconds = "" if each.device_seconds is None else format_seconds(each.device_seconds)
        name = each.layer if len(each.layer) <= 70 else "…" + each.layer[-69:]
        rows.append((name, f"{each.share:.1%}", seconds, _flops(each.flops)))
    return format_table(rows, "lrrr")


def _collectives(summary: TraceSummary) -> str:
    if not summary.collectives:
        return ""
    rows = [("collectives", "calls", "size", "transfer", "waiting for peers", "in a prediction")]
    for each in summary.collectives:
        size = format_bytes(each.bytes) if each.bytes else "unknown"
        times = format_seconds(each.transfer_seconds), format_seconds(each.peer_wait_seconds)
        rows.append((each.op, str(each.count), size, *times, "scaled" if each.kept else "simulated"))
    return format_table(rows, "lrrrrl")
