"""One prediction, or two side by side, for the terminal: the result, then why, then what it rests on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from emulator.common.text import plural
from emulator.common.units import format_bytes, format_seconds, split_money
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, titles, wording
from emulator.report.basis import basis_sentences
from emulator.report.points import knock_on_fields, p2p_sentences, point_name
from emulator.report.text.advice import format_advice, format_observation
from emulator.report.text.launch import format_advice_keys, format_reading
from emulator.report.text.table import bar, format_table, paragraphs
from emulator.report.text.what_if import format_what_if
from emulator.report.wording import money, range_text, rate_figure
from emulator.studies.advice import Advice
from emulator.studies.variations import time_ratio

if TYPE_CHECKING:
    from emulator.studies.observed import Observation

_CLOSE = 0.05
_MOST_STAGES = 8


def result_rows(answer: Prediction) -> Iterator[list[str]]:
    """Gives each figure's name, value and interval, and a note."""

    def row(name: str, seconds: float, note: str) -> list[str]:
        return [name, format_seconds(seconds), range_text(answer, seconds), note]

    language, gpus, (low, high) = wording.in_tokens(answer), answer.scenario["gpus"], answer.interval_factors
    if answer.goodput and answer.real_seconds:
        yield row("with failures", answer.real_seconds, f"goodput {answer.goodput:.1%}")
    if answer.step_cost is not None:
        cost, price = wording.cost_of(answer), money(*split_money(answer.scenario["price"]))
        note = "for 1,000 steps " * (answer.cost is None) + f"at {price} a GPU-hour"
        yield ["cost", wording.cost_text(answer), f"({money(cost * low)} to {money(cost * high)})", note]
    if answer.total_seconds and (epochs := wording.epochs_of(answer)) > 1:
        yield row("total", answer.total_seconds, plural(epochs, "epoch"))
    if answer.epoch_seconds and answer.steps_per_epoch:
        hours = f", {rate_figure(answer.epoch_seconds * gpus / 3600)} GPU-hours" * (language and gpus > 1)
        steps = plural(answer.steps_per_epoch, "step")
        yield row(wording.period_name(answer), answer.epoch_seconds, steps + hours)
    note = f"{rate_figure(answer.samples_per_second)} samples/s" * answer.batch_known
    if language:
        note = plural(answer.job.step_samples * wording.tokens_per_sample(answer), "token")
    yield row("step", answer.step_seconds, note)
    if (rate := answer.tokens_per_second) and (language or answer.mfu):
        per_gpu = gpus > 1 and f"{rate_figure(rate / gpus)} per GPU"
        note = wording.joined(", ", per_gpu, answer.mfu and f"MFU {wording.mfu_text(answer)}")
        interval = f"({rate_figure(rate / high)} to {rate_figure(rate / low)})"
        yield ["tokens/s", rate_figure(rate), interval, note]
    if gpus > 1 and answer.speedup:
        interval = f"({answer.speedup_low:,.1f} to {answer.speedup_high:,.1f})"
        yield ["speedup", f"{answer.speedup:,.2f}×", interval, f"efficiency {answer.efficiency:.0%}"]


def _memory(answer: Prediction) -> str:
    lines = [memory.memory_text(answer)]
    if answer.fits_memory and answer.reserved_memory_bytes:
        lines.append(f"the allocator reserves about {format_bytes(answer.reserved_memory_bytes)}")
    groups = [(name, held) for name, held in memory.memory_groups(answer, _MOST_STAGES).items() if held]
    if answer.stage_memory_bytes:
        parts = [part for part in groups[0][1] if any(held.get(part) for _, held in groups)]
        rows = [["", "peak", *parts]]
        for name, held in groups:
            rows.append([name, *map(format_bytes, [sum(held.values()), *(held[part] for part in parts)])])
        lines += format_table(rows, "l" + "r" * (len(parts) + 1)).split("\n")
    else:
        alike = answer.memory_bytes and max(answer.memory_bytes) < 1.2 * min(answer.memory_bytes)
        for name, held in groups[: 1 if alike else 2]:
            ranked, least = sorted(held, key=held.__getitem__, reverse=True), 0.01 * sum(held.values())
            shown = [f"{part} {format_bytes(held[part])}" for part in ranked if held[part] > least]
            lines.append(f"{name}: " * (not alike) + ", ".join(shown))
    if most := answer.max_batch_per_gpu:
        lines.append(f"the largest batch that fits is {titles.batch_text(answer, most)}")
    return "memory  " + wording.joined("\n        ", *lines, memory.host_text(answer))


def _phases(answer: Prediction) -> str:
    phases, step, rows = answer.phases, answer.step_seconds, []
    longest, pipelined = max(phase.seconds for phase in phases.values()), answer.job.pipeline.ranks > 1
    # In a pipeline, some stage or other is nearly always in a pass.
    plain = ("loss", "optimizer", *("forward", "backward") * pipelined)
    for name in wording.in_step_order(phases) if pipelined else phases:
        if (phase := phases[name]).busy_seconds > 5e-4 * step:
            overlapped = phase.busy_seconds - phase.seconds > 0.02 * step and name not in plain
            note = f"runs for {format_seconds(phase.busy_seconds, step)}, partly overlapped" * overlapped
            if name == "bubble":
                note = "the busiest stage waits for the others"
            rows.append([name, bar(phase.seconds / longest), format_seconds(phase.seconds, step), note])
    return format_table(rows, "llrl")


def result_sentences(answer: Prediction) -> list[str]:
    return [*causes.failure_sentences(answer), *causes.speedup_sentences([answer])]


def format_prediction(answer: Prediction, advice: Advice, seen: Observation | None = None) -> str:
    return paragraphs(
        titles.title_lines(answer),
        memory.verdict_text(answer),
        [format_table(list(result_rows(answer)), "lrll"), *result_sentences(answer)],
        format_observation(answer, seen),
        format_what_if(answer),
        [_phases(answer), *causes.traffic_sentences(answer)],
        _memory(answer),
        [*format_advice(answer, advice), format_advice_keys(answer, advice)],
        format_reading(answer.launch),
        basis_sentences([answer]),
    )


def versus_rows(first: Prediction, second: Prediction, changed: Sequence[str]) -> Iterator[list[str]]:
    pair, step = (first, second), min(first.step_seconds, second.step_seconds)

    def row(name: str, one: float, two: float, like: float) -> list[str]:
        difference = ("+" if two >= one else "-") + format_seconds(abs(two - one), like)
        same = abs(two - one) < 1e-4 * like
        return [name, format_seconds(one, like), format_seconds(two, like), "" if same else difference]

    yield ["", *(point_name(answer, changed) for answer in pair), "change"]
    for phase in wording.in_step_order([*first.phases, *second.phases]):
        one, two = (answer.phases[phase].seconds if phase in answer.phases else 0.0 for answer in pair)
        if max(one, two) > 1e-5 * step:
            yield row(phase, one, two, step)
    yield [""] * 4
    yield row("step", first.step_seconds, second.step_seconds, step)
    yield ["", *(range_text(answer, like=step) for answer in pair), ""]
    epochs, totals = (first.epoch_seconds, second.epoch_seconds), (first.total_seconds, second.total_seconds)
    if epochs[0] and epochs[1]:
        yield row(wording.period_name(*pair), epochs[0], epochs[1], max(epochs[0], epochs[1]))
    if totals[0] and totals[1] and totals != epochs:
        yield row("total", totals[0], totals[1], totals[0])
    if first.real_seconds and second.real_seconds and (first.goodput or second.goodput):
        yield row("with failures", first.real_seconds, second.real_seconds, first.real_seconds)
    if any(answer.step_cost is not None for answer in pair):
        yield [wording.cost_name(pair), *map(wording.cost_text, pair), ""]
    unit = wording.work_unit(pair)
    if first.batch_known and second.batch_known:
        one, two = (wording.throughput(answer, unit) for answer in pair)
        yield [f"{unit}/s", rate_figure(one), rate_figure(two), f"{two / one - 1:+.0%}"]
    if unit == "tokens":
        yield ["MFU", *map(wording.mfu_text, pair), ""]
    yield ["memory", *map(memory.peak_text, pair), ""]
    if first.host_memory_bytes or second.host_memory_bytes:
        yield ["host memory", *(format_bytes(answer.host_memory_bytes or 0) for answer in pair), ""]
    yield ["bound by", *map(causes.bound_by, pair), ""]


def work_ratio(first: Prediction, second: Prediction) -> tuple[float, float, float]:
    """Divides the second's time for the same samples or tokens by the first's, with its 90% interval."""
    lengths = wording.tokens_per_sample(first) / wording.tokens_per_sample(second)
    scale = lengths if wording.in_tokens(first, second) else 1.0
    ratio, low, high = time_ratio(second, first)
    return ratio * scale, low * scale, high * scale


def versus_sentences(first: Prediction, second: Prediction, changed: Sequence[str]) -> list[str]:
    """The two ranges overlap even where the gain is sure, so the ratio has a range of its own."""
    (ratio, low, high), unit = work_ratio(first, second), wording.work_unit([first, second])
    text = f"the same {unit} take {ratio:.2f}× the time ({low:.2f} to {high:.2f})"
    if low < 1 < high:
        likely = f"probably {'faster' if ratio < 1 else 'slower'}, but not surely"
        text += f": {likely if abs(ratio - 1) > _CLOSE else 'too close to call'}"
    return [f"With {point_name(second, changed)}, {text}.", *p2p_sentences([first, second])]


def format_versus(
    first: Prediction, second: Prediction, changed: Sequence[str], seen: Observation | None = None
) -> str:
    pair, moved = (first, second), knock_on_fields([first, second], changed)
    phases = [(phase, answer.step_seconds) for answer in pair for phase in answer.phases.values()]
    overlap = any(phase.busy_seconds - phase.seconds > 0.1 * step for phase, step in phases)
    return paragraphs(
        titles.title_lines(first),
        memory.verdict_text(first),
        format_table(list(versus_rows(first, second, changed)), "lrrr"),
        "Where phases overlap, the time counts for the one that the step waits for." * overlap,
        f"That also changes {point_name(first, moved)} to {point_name(second, moved)}." * bool(moved),
        versus_sentences(first, second, changed),
        format_observation(first, seen),
        format_what_if(first),
        format_reading(first.launch),
        basis_sentences(pair),
    )
