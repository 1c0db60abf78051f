"""One prediction, or two side by side, for the terminal: the result, then why, then what it rests on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, money, rates, titles, wording
from emulator.report.text.advice import format_advice, format_observation
from emulator.report.text.launch import format_advice_keys, format_reading
from emulator.report.text.table import bar, format_table
from emulator.report.text.what_if import format_what_if
from emulator.studies.advice import Advice
from emulator.studies.variations import time_ratio

if TYPE_CHECKING:
    from emulator.studies.observed import Observation

_CLOSE = 0.05
_MOST_STAGES = 8


def result_rows(p: Prediction) -> list[list[str]]:
    """Gives each figure's name, value and interval, and a note."""

    def row(name: str, seconds: float, note: str) -> list[str]:
        low, high = (seconds * bound / p.step_seconds for bound in (p.step_seconds_low, p.step_seconds_high))
        return [name, format_seconds(seconds), f"({wording.range_text(low, high, seconds)})", note]

    rows = []
    if p.goodput and p.real_seconds:
        rows.append(row("with failures", p.real_seconds, f"goodput {p.goodput:.1%}"))
    if p.step_cost is not None:
        rows.append(money.cost_row(p))
    if p.total_seconds and (p.scenario["epochs"] or 1) > 1:
        rows.append(row("total", p.total_seconds, plural(p.scenario["epochs"], "epoch")))
    language, gpus = rates.in_tokens(p), p.scenario["gpus"]
    if p.epoch_seconds and p.steps_per_epoch:
        hours = f", {rates.rate_figure(p.epoch_seconds * gpus / 3600)} GPU-hours" * (language and gpus > 1)
        rows.append(row(rates.period_name(p), p.epoch_seconds, plural(p.steps_per_epoch, "step") + hours))
    note = wording.rate_text(p.samples_per_second) if p.batch_known else ""
    if language:
        note = plural(p.job.step_samples * rates.tokens_per_sample(p), "token")
    rows.append(row("step", p.step_seconds, note))
    if (tokens := p.tokens_per_second) and (language or p.mfu):
        slow, fast = (tokens * p.step_seconds / bound for bound in (p.step_seconds_high, p.step_seconds_low))
        notes = [f"{rates.rate_figure(tokens / gpus)} per GPU"] * (gpus > 1)
        notes += [f"MFU {rates.mfu_text(p)}"] * bool(p.mfu)
        interval = f"({rates.rate_figure(slow)} to {rates.rate_figure(fast)})"
        rows.append(["tokens/s", rates.rate_figure(tokens), interval, ", ".join(notes)])
    if p.scenario["gpus"] > 1 and p.speedup:
        interval = f"({p.speedup_low:,.1f} to {p.speedup_high:,.1f})"
        rows.append(["speedup", f"{p.speedup:,.2f}×", interval, f"efficiency {p.efficiency:.0%}"])
    return rows


def _memory(p: Prediction) -> str:
    lines = [memory.memory_text(p), memory.reserved_text(p)]
    groups = [each for each in memory.telling_groups(p, _MOST_STAGES) if each[1]]
    if p.stage_memory_bytes:
        parts = [name for name in groups[0][1] if any(each.get(name) for _, each in groups)]
        rows = [
            [name, *map(format_bytes, [sum(held.values()), *(held[part] for part in parts)])]
            for name, held in groups
        ]
        lines += format_table([["", "peak", *parts], *rows], "l" + "r" * (len(parts) + 1)).split("\n")
    else:
        alike = p.memory_bytes and max(p.memory_bytes) < 1.2 * min(p.memory_bytes)
        for name, held in groups[: 1 if alike else 2]:
            ranked = sorted(held.items(), key=lambda each: -each[1])
            shown = [
                f"{part} {format_bytes(size)}" for part, size in ranked if size > 0.01 * sum(held.values())
            ]
            lines.append(f"{name}: " * (not alike) + ", ".join(shown))
    if most := p.max_batch_per_gpu:
        size = titles.batch_size_text(p, most)
        lines.append(f"the largest batch that fits is {size} per {titles.batch_holder(p)}")
    return "memory  " + "\n        ".join(filter(None, [*lines, memory.host_text(p)]))


def _phases(p: Prediction) -> str:
    longest, rows, like = max(phase.seconds for phase in p.phases.values()), [], p.step_seconds
    # In a pipeline, some stage or other is nearly always in a pass.
    plain = ("loss", "optimizer", *("forward", "backward") * (p.job.pipeline.ranks > 1))
    for name in wording.in_step_order(p.phases) if p.job.pipeline.ranks > 1 else p.phases:
        if (each := p.phases[name]).busy_seconds > 5e-4 * like:
            overlapped = each.busy_seconds - each.seconds > 0.02 * like and name not in plain
            note = f"runs for {format_seconds(each.busy_seconds, like)}, partly overlapped" * overlapped
            if name == "bubble":
                note = "the busiest stage waits for the others"
            rows.append([name, bar(each.seconds / longest), format_seconds(each.seconds, like), note])
    return "\n".join([format_table(rows, "llrl"), *causes.traffic_sentences(p)])


def format_prediction(p: Prediction, advice: Advice | None = None, seen: Observation | None = None) -> str:
    blocks = [
        titles.title_lines(p),
        memory.verdict_text(p),
        "\n".join(
            [
                format_table(result_rows(p), "lrll"),
                *money.failure_sentences(p),
                *causes.speedup_sentences([p]),
            ]
        ),
        format_observation(p, seen) if seen else "",
        format_what_if(p),
        _phases(p),
        _memory(p),
        "\n".join(filter(None, (format_advice(p, advice), format_advice_keys(p, advice))))
        if advice
        else causes.bottleneck_text(p),
        format_reading(p.launch),
        "\n".join(wording.basis_sentences([p])),
    ]
    return "\n\n".join(filter(None, blocks))


def versus_rows(first: Prediction, second: Prediction, changed: Sequence[str]) -> list[list[str]]:
    pair, like = (first, second), min(first.step_seconds, second.step_seconds)

    def row(name: str, one: float, two: float, like: float) -> list[str]:
        difference = ("+" if two >= one else "-") + format_seconds(abs(two - one), like)
        same = abs(two - one) < 1e-4 * like
        return [name, format_seconds(one, like), format_seconds(two, like), "" if same else difference]

    rows = [["", *(wording.point_name(prediction, changed) for prediction in pair), "change"]]
    for phase in wording.in_step_order({**first.phases, **second.phases}):
        one, two = (
            prediction.phases[phase].seconds if phase in prediction.phases else 0.0 for prediction in pair
        )
        if max(one, two) > 1e-5 * like:
            rows.append(row(phase, one, two, like))
    rows += [[""] * 4, row("step", first.step_seconds, second.step_seconds, like)]
    rows.append(
        ["", *(f"({wording.range_text(p.step_seconds_low, p.step_seconds_high, like)})" for p in pair), ""]
    )
    if first.epoch_seconds and second.epoch_seconds:
        rows.append(
            row(
                rates.period_name(*pair),
                first.epoch_seconds,
                second.epoch_seconds,
                max(first.epoch_seconds, second.epoch_seconds),
            )
        )
    totals = first.total_seconds, second.total_seconds
    if totals[0] and totals[1] and totals != (first.epoch_seconds, second.epoch_seconds):
        rows.append(row("total", totals[0], totals[1], totals[0]))
    if first.real_seconds and second.real_seconds and (first.goodput or second.goodput):
        rows.append(row("with failures", first.real_seconds, second.real_seconds, first.real_seconds))
    if any(p.step_cost is not None for p in pair):
        rows.append([money.cost_name(*pair), *map(money.cost_text, pair), ""])
    unit = rates.work_unit(pair)
    if all(prediction.batch_known for prediction in pair):
        one, two = (rates.throughput(prediction, unit) for prediction in pair)
        rows.append([f"{unit}/s", rates.rate_figure(one), rates.rate_figure(two), f"{two / one - 1:+.0%}"])
    if unit == "tokens":
        rows.append(["MFU", *map(rates.mfu_text, pair), ""])
    rows.append(["memory", *map(memory.peak_text, pair), ""])
    if any(prediction.host_memory_bytes for prediction in pair):
        rows.append(
            ["host memory", *(format_bytes(prediction.host_memory_bytes or 0) for prediction in pair), ""]
        )
    return [*rows, ["bound by", *map(causes.bound_by, pair), ""]]


def work_ratio(first: Prediction, second: Prediction) -> tuple[float, float, float]:
    """Divides the second's time for the same samples or tokens by the first's, with its 90% interval."""
    lengths = rates.tokens_per_sample(first) / rates.tokens_per_sample(second)
    scale = lengths if rates.in_tokens(first, second) else 1.0
    ratio, low, high = time_ratio(second, first)
    return ratio * scale, low * scale, high * scale


def versus_sentence(first: Prediction, second: Prediction, changed: Sequence[str]) -> str:
    """The two ranges overlap even where the gain is sure, so the ratio has a range of its own."""
    (ratio, low, high), unit = work_ratio(first, second), rates.work_unit([first, second])
    sentence = (
        f"With {wording.point_name(second, changed)}, the same {unit} take {ratio:.2f}× the time "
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
        before, after = (wording.point_name(prediction, moved) for prediction in pair)
        table += f"\n\nThat also changes {before} to {after}."
    blocks = [
        titles.title_lines(first),
        memory.verdict_text(first),
        table,
        "\n".join([versus_sentence(first, second, changed), *wording.p2p_sentences(pair)]),
        format_observation(first, seen) if seen else "",
        format_what_if(first),
        format_reading(first.launch),
        "\n".join(wording.basis_sentences(pair)),
    ]
    return "\n\n".join(filter(None, blocks))
