"""`make accuracy`: the tables of docs/maintainers/accuracy.md. Name sections to only print those."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO

from benchmarks import language_accuracy
from benchmarks.accuracy_pages import write_tables
from benchmarks.framework_accuracy import framework_table
from benchmarks.language_accuracy import Tables
from benchmarks.measured_accuracy import measured_rows, measured_table
from emulator.common.text import choose
from emulator.report.text.validation import format_scores
from emulator.studies.validation import Score, mean_over_machines, score, score_by_machine
from tools import cross_validation as unseen
from tools.fitting import collect_garbage_rarely
from tools.published import published

Scores = tuple[dict[str, Score], dict[str, Score], dict[str, dict[str, Score]]]


def with_a_baseline() -> Tables:
    both = unseen.on_unseen_machines(published("dp") + published("ddp"), unseen.shipped_folds())
    print(f"These errors ask for {unseen.interval_factor(both):.2f} times the shipped multiplier.\n")
    both = unseen.with_unseen_intervals(both)
    yield "DataParallel, baseline", [outcome for outcome in both if outcome.run.scenario.strategy == "dp"]
    yield "DDP, baseline", [outcome for outcome in both if outcome.run.scenario.strategy == "ddp"]
    yield "FSDP and ZeRO, baseline", unseen.on_unseen_machines(published("sharded"), unseen.shipped_folds())


def with_past_runs() -> Tables:
    for name, file in (("DataParallel", "dp"), ("DDP", "ddp"), ("off-nominal DDP", "off-nominal")):
        yield (
            f"{name}, --runs of any models",
            unseen.after_calibrating(published(file), unseen.shipped_folds(), False),
        )
        yield (
            f"{name}, --runs of other models",
            unseen.after_calibrating(published(file), unseen.shipped_folds(), True),
        )


def from_names() -> Tables:
    listed = set(published("single-gpu"))
    for name in ("gpu", "architecture"):
        outcomes = unseen.on_unseen_groups(unseen.shipped_folds().fit, name)
        yield (
            f"1 GPU, {name} left out: single-gpu.csv",
            [outcome for outcome in outcomes if outcome.run in listed],
        )
        yield f"1 GPU, {name} left out: with the baselines", outcomes


SECTIONS: dict[str, Callable[[], Tables]] = {
    "baseline": with_a_baseline,
    "runs": with_past_runs,
    "names": from_names,
    "language": language_accuracy.from_names,
    "language-runs": language_accuracy.with_past_runs,
}


def report(sections: Iterable[str]) -> Scores:
    """Prints the tables. Returns each one's mean over machines, its pooled score, and its machines' scores."""
    collect_garbage_rarely()
    summary, pooled, machines = {}, {}, {}
    for section in sections:
        for name, outcomes in SECTIONS[section]():
            scores = machines[name] = score_by_machine(outcomes)
            print(format_scores(scores, name), end="\n\n", flush=True)
            pooled[name] = score(outcomes)
            if mean := mean_over_machines(scores.values()):
                summary[name] = mean
    print(format_scores(pooled, "all rows together"), end="\n\n")
    print(format_scores(summary, "mean over machines with 5 or more rows"))
    return summary, pooled, machines


def _quietly(sections: Iterable[str]) -> tuple[str, Scores]:
    with redirect_stdout(StringIO()) as text:
        scores = report(sections)
    return text.getvalue(), scores


def main(names: list[str]) -> None:
    """The language models take as long as the rest, so they get a core of their own."""
    sections = [choose("section", name, ["measured", *SECTIONS]) for name in names]
    if "measured" in sections:
        print(measured_table(), end="\n\n")
        sections.remove("measured")
    if names:
        if sections:
            report(sections)
        return
    language = [name for name in SECTIONS if name.startswith("language")]
    with ProcessPoolExecutor(1) as pool:
        later = pool.submit(_quietly, language)
        blocks = {"measured": measured_table(), "frameworks": framework_table()}
        print(*blocks.values(), sep="\n\n", end="\n\n")
        own = report(name for name in SECTIONS if name not in language)
        text, theirs = later.result()
        checks = pool.submit(language_accuracy.other_checks).result()
    print(f"\n{text}", end="")
    blocks["checks"] = f"```text\n{checks}\n```"
    write_tables(measured_rows(), own[0] | theirs[0], own[1] | theirs[1], own[2] | theirs[2], **blocks)


if __name__ == "__main__":
    main(sys.argv[1:])
