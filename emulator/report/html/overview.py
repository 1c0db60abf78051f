"""The top of a page, for a reader who pays for the job and does not run it: days and money, in plain words."""

from __future__ import annotations

from emulator.common.text import plural
from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import titles
from emulator.report.html.markup import Markup, cards, join, paragraphs, tag
from emulator.report.money import failure_sentences, money


def heading(p: Prediction) -> Markup:
    epochs = p.scenario["epochs"] or 1
    data = titles.named_parts(p).get("data", "")
    return tag(
        "h1", f"Training {p.model_name}" + f" on {data}" * bool(data) + f", {epochs:,} epochs" * (epochs > 1)
    )


def overview(p: Prediction, cost: float | None, currency: str, offer: str = "") -> Markup:
    """`p` must have a duration. `offer` is the machine's name in a price file."""
    seconds, machine = p.real_seconds or 0.0, p.job.machine
    low, high = (end / p.step_seconds for end in (p.step_seconds_low, p.step_seconds_high))
    gpus = plural(machine.gpus, f"{p.job.workload.gpu.label} GPU")
    nodes = plural(machine.node_count, machine.interconnect.node_noun.replace("node", "server"))
    figures = [
        [
            "Time",
            format_seconds(seconds),
            f"likely {format_seconds(seconds * low)} to {format_seconds(seconds * high)}",
        ]
    ]
    lead = f"On {gpus}, it takes about {format_seconds(seconds)}"
    if cost is not None:
        lead += f" and costs about {money(cost, currency)}"
        figures.append(
            [
                "Cost",
                money(cost, currency),
                f"likely {money(cost * low, currency)} to {money(cost * high, currency)}",
            ]
        )
    figures.append(["Machine", plural(machine.gpus, "GPU"), f"in {nodes}", offer])
    if p.goodput:
        figures.append(
            ["Failures and checkpoints", format_seconds(seconds * (1 - p.goodput)), "counted in the time"]
        )
    left_out = (
        "test runs, evaluation, storage and staff"
        if p.goodput
        else "failures, test runs, evaluation, storage and staff"
    )
    notes = [
        *failure_sentences(p)[:1],
        f"These figures are simulated. Each range is meant to hold nine times in ten. They leave out {left_out}.",
    ]
    lead = (
        "This would not run: it does not fit in the GPUs' memory." if p.fits_memory is False else f"{lead}."
    )
    return join([paragraphs([lead], "lead"), cards(figures), paragraphs(notes)])
