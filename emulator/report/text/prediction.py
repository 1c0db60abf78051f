"""One prediction, or two side by side, for the terminal: the result, then why, then what it rests on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, wording
from emulator.report.text.advice import format_advice, format_observation
from emulator.report.text.table import bar, format_table
from emulator.report.text.what_if import format_what_if
from emulator.studies.advice import Advice
from emulator.studies.variations import time_ratio

if TYPE_CHECKING:
    from emulator.studies.observed import Observation

_CLOSE = 0.05


def result_rows(p: Prediction) -> list[list[str]]:
    """Each figure's name, value and interval, and a note."""

    def row(name: str, seconds: float, note: str) -> list[str]:
        low, high = (seconds * each / p.step_seconds for each in (p.step_seconds_low, p.step_seconds_high))
        return [name, format_seconds(seconds), f"({wording.range_text(low, high, seconds)})", note]

    rows = []
    if p.total_seconds and (p.scenario["epochs"] or 1) > 1:
        rows.append(row("total", p.total_seconds, plural(p.scenario["epochs"], "epoch")))
    if p.epoch_seconds and p.steps_per_epoch:
        rows.append(row("epoch", p.epoch_seconds, plural(p.steps_per_epoch, "step")))
    rate = wording.rate_text(p.samples_per_second) if p.batch_known else ""
    rows.append(row("step", p.step_seconds, rate))
    if p.scenario["gpus"] > 1 and p.speedup:
        interval = f"({p.speedup_low:,.1f} to {p.speedup_high:,.1f})"
        rows.append(["speedup", f"{p.speedup:,.2f}×", interval, f"efficiency {p.efficiency:.0%}"])
    return rows


def _memory(p: Prediction) -> str:
    lines = [wording.memory_text(p)]
    groups = [(f"{name}: ", parts) for name, parts in wording.memory_groups(p) if parts]
    if p.memory_bytes and max(p.memory_bytes) < 1.2 * min(p.memory_bytes):
        groups = [("", groups[0][1])]
    for name, parts in groups[:2]:
        ranked = sorted(parts.items(), key=lambda each: -each[1])
        shown = [f"{part} {format_bytes(size)}" for part, size in ranked if size > 0.01 * sum(parts.values())]
        lines.append(name + ", ".join(shown))
    if p.max_batch_per_gpu:
        lines.append(f"the largest batch that fits is {p.max_batch_per_gpu:,} per GPU")
    return "memory  " + "\n        ".join(lines)


def _phases(p: Prediction) -> str:
    longest, rows, like = max(each.seconds for each in p.phases.values()), [], p.step_seconds
    for name, each in p.phases.items():
        if each.busy_seconds > 5e-4 * like:
            overlapped = each.busy_seconds - each.seconds > 0.02 * like and name not in ("loss", "optimizer")
            ran = f"runs for {format_seconds(each.busy_seconds, like)}, partly overlapped" * overlapped
            rows.append([name, bar(each.seconds / longest), format_seconds(each.seconds, like), ran])
    return format_table(rows, "llrl")


def format_prediction(p: Prediction, advice: Advice | None = None, seen: Observation | None = None) -> str:
    blocks = [
        wording.title(p),
        "\n".join([format_table(result_rows(p), "lrll"), *causes.speedup_sentences([p])]),
        format_observation(p, seen) if seen else "",
        format_what_if(p),
        _phases(p),
        _memory(p),
        format_advice(p, advice) if advice else causes.bottleneck_text(p),
        "\n".join(wording.basis_sentences([p])),
    ]
    return "\n\n".join(filter(None, blocks))


def versus_rows(first: Prediction, second: Prediction, changed: Sequence[str]) -> list[list[str]]:
    pair, like = (first, second), min(first.step_seconds, second.step_seconds)

    def row(name: str, one: float, two: float, like: float) -> list[str]:
        difference = ("+" if two >= one else "-") + format_seconds(abs(two - one), like)
        same = abs(two - one) < 1e-4 * like
        return [name, format_seconds(one, like), format_seconds(two, like), "" if same else difference]

    rows = [["", *(wording.point_name(each, changed) for each in pair), "change"]]
    for phase in wording.in_step_order({**first.phases, **second.phases}):
        one, two = (each.phases[phase].seconds if phase in each.phases else 0.0 for each in pair)
        if max(one, two) > 1e-5 * like:
            rows.append(row(phase, one, two, like))
    rows += [[""] * 4, row("step", first.step_seconds, second.step_seconds, like)]
    rows.append(
        ["", *(f"({wording.range_text(p.step_seconds_low, p.step_seconds_high, like)})" for p in pair), ""]
    )
    if first.epoch_seconds and second.epoch_seconds:
        rows.append(
            row(
                "epoch",
                first.epoch_seconds,
                second.epoch_seconds,
                max(first.epoch_seconds, second.epoch_seconds),
            )
        )
    totals = first.total_seconds, second.total_seconds
    if totals[0] and totals[1] and totals != (first.epoch_seconds, second.epoch_seconds):
        rows.append(row("total", totals[0], totals[1], totals[0]))
    gain = second.samples_per_second / first.samples_per_second - 1
    if all(each.batch_known for each in pair):
        rates = (wording.rate_text(each.samples_per_second).split()[0] for each in pair)
        rows.append(["samples/s", *rates, f"{gain:+.0%}"])
    rows.append(["memory", *map(wording.peak_text, pair), ""])
    return [*rows, ["bound by", *map(causes.bound_by, pair), ""]]


def versus_sentence(first: Prediction, second: Prediction, changed: Sequence[str]) -> str:
    """The two ranges overlap even where the gain is sure, so the ratio has a range of its own."""
    ratio, low, high = time_ratio(second, first)
    sentence = (
        f"With {wording.point_name(second, changed)}, the same samples take {ratio:.2f}× the time "
        f"({low:.2f} to {high:.2f})"
    )
    if not low < 1 < high:
        return f"{sentence}."
    likely = f"probably {'faster' if ratio < 1 else 'slower'}, but not surely"
    return f"{sentence}: {likely if abs(ratio - 1) > _CLOSE else 'too close to call'}."


def format_versus(
    first: Prediction, second: Prediction, changed: Sequence[str], seen: Observation | None = None
) -> str:
    table = format_table(versus_rows(first, second, changed), "lrrr")
    pair = first, second
    if any(e.busy_seconds - e.seconds > 0.1 * p.step_seconds for p in pair for e in p.phases.values()):
        table += "\n\nWhere phases overlap, the time counts for the one that the step waits for."
    if moved := wording.knock_on_fields(pair, changed):
        before, after = (wording.point_name(each, moved) for each in pair)
        table += f"\n\nThat also changes {before} to {after}."
    blocks = [
        wording.title(first),
        table,
        "\n".join([versus_sentence(first, second, changed), *wording.p2p_sentences(pair)]),
        format_observation(first, seen) if seen else "",
        format_what_if(first),
        "\n".join(wording.basis_sentences(pair)),
    ]
    return "\n\n".join(filter(None, blocks))
