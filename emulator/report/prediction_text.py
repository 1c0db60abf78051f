"""One prediction, or two side by side, for the terminal: the result, then why, then what it rests on."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.analysis.prediction import Prediction
from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.report import wording
from emulator.report.table import format_table

_BAR_WIDTH = 24


def _bar(share: float) -> str:
    full, half = divmod(round(2 * _BAR_WIDTH * share), 2)
    return "█" * full + "▌" * half or "▏"


def _result(p: Prediction) -> str:
    def row(name: str, seconds: float, note: str) -> list[str]:
        low, high = (seconds * each / p.step_seconds for each in (p.step_seconds_low, p.step_seconds_high))
        return [name, format_seconds(seconds), f"({wording.range_text(low, high, seconds)})", note]

    rows = []
    if p.total_seconds and (p.scenario["epochs"] or 1) > 1:
        rows.append(row("total", p.total_seconds, plural(p.scenario["epochs"], "epoch")))
    if p.epoch_seconds and p.steps_per_epoch:
        rows.append(row("epoch", p.epoch_seconds, plural(p.steps_per_epoch, "step")))
    rate = f"{p.samples_per_second:,.{0 if p.samples_per_second > 20 else 2}f} samples/s"
    rows.append(row("step", p.step_seconds, rate if p._setup.trace.batch_known else ""))
    if p.scenario["gpus"] > 1:
        interval = f"({p.speedup_low:,.1f} to {p.speedup_high:,.1f})"
        rows.append(["speedup", f"{p.speedup:,.2f}×", interval, f"efficiency {p.efficiency:.0%}"])
    return format_table(rows, "lrll")


def _memory(p: Prediction) -> str:
    lines = [f"memory  {wording.memory_text(p)}"]
    if p.memory_parts and p.memory_bytes:
        if p.max_batch_per_gpu:
            lines[0] += f"; up to {p.max_batch_per_gpu:,} per GPU would fit"
        parts = sorted(p.memory_parts[0].items(), key=lambda each: -each[1])
        shown = [f"{name} {format_bytes(size)}" for name, size in parts if size > 0.01 * p.memory_bytes[0]]
        lines.append(" " * 8 + ", ".join(shown))
    return "\n".join(lines)


def _phases(p: Prediction) -> str:
    longest, rows = max(each.seconds for each in p.phases.values()), []
    for name, each in p.phases.items():
        if each.busy_seconds > 5e-4 * p.step_seconds:
            hidden = each.busy_seconds - each.seconds > 0.02 * p.step_seconds and name not in (
                "loss",
                "optimizer",
            )
            ran = (
                f"runs for {format_seconds(each.busy_seconds, p.step_seconds)}, partly hidden"
                if hidden
                else ""
            )
            bar = _bar(each.seconds / longest)
            rows.append([name, bar, format_seconds(each.seconds, p.step_seconds), ran])
    return format_table(rows, "llrl")


def format_prediction(p: Prediction) -> str:
    blocks = [wording.title(p), _result(p), _phases(p), _memory(p), wording.bottleneck_text(p)]
    return "\n\n".join([*blocks, "\n".join(wording.basis_sentences([p]))])


def format_versus(first: Prediction, second: Prediction, changed: Sequence[str]) -> str:
    pair, like = (first, second), min(first.step_seconds, second.step_seconds)

    def row(name: str, one: float, two: float, like: float) -> list[str]:
        difference = ("+" if two >= one else "-") + format_seconds(abs(two - one), like)
        return [name, format_seconds(one, like), format_seconds(two, like), difference]

    names = [", ".join(wording.field_text(name, each.scenario[name]) for name in changed) for each in pair]
    rows = [["", *names, "change"]]
    for phase in {**first.phases, **second.phases}:
        one, two = (each.phases[phase].seconds if phase in each.phases else 0.0 for each in pair)
        if max(one, two) > 1e-5 * like:
            rows.append(row(phase, one, two, like))
    rows += [[""] * 4, row("step", first.step_seconds, second.step_seconds, like)]
    rows.append(
        ["", *(f"({wording.range_text(p.step_seconds_low, p.step_seconds_high, like)})" for p in pair), ""]
    )
    if first.epoch_seconds and second.epoch_seconds:
        rows.append(row("epoch", first.epoch_seconds, second.epoch_seconds, first.epoch_seconds))
    gain = second.samples_per_second / first.samples_per_second - 1
    rows.append(["samples/s", *(f"{each.samples_per_second:,.1f}" for each in pair), f"{gain:+.0%}"])
    memory = [format_bytes(each.memory_bytes[0]) if each.memory_bytes else "unknown" for each in pair]
    rows += [["memory", *memory, ""], ["bound by", first.bottleneck, second.bottleneck, ""]]
    return "\n\n".join(
        [wording.title(first), format_table(rows, "lrrr"), "\n".join(wording.basis_sentences(pair))]
    )
