"""Writes the scores of `make accuracy` into the README and the two accuracy pages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from benchmarks.measured_accuracy import measured_rows, measured_table
from emulator.studies.validation import Score
from tools.pages import DOCS, README, markdown_table, write_block

PAGE = DOCS / "maintainers" / "accuracy.md"
LANGUAGE_PAGE = PAGE.with_name("language-accuracy.md")
_LANGUAGE = ("pre-training", "fine-tuning", "frontier")
Scores = Mapping[str, Score]
_BASELINE, _RUNS = "a one-GPU step time and the link's name", "that, and 3 to 12 past runs"
HEADLINES = {
    "DataParallel, baseline": (_BASELINE, "DataParallel"),
    "DDP, baseline": (_BASELINE, "DDP"),
    "DataParallel, --runs of any models": (_RUNS, "DataParallel"),
    "DDP, --runs of any models": (_RUNS, "DDP"),
    "1 GPU, gpu left out: single-gpu.csv": ("names alone", "one older GPU"),
    "fine-tuning": ("names alone", "fine-tuning language models"),
    "pre-training": ("names alone", "pre-training language models"),
    "frontier": ("names alone", "mixtures of experts, Blackwell and racks"),
}
"""The tables that the README shows, and its words for them."""
MEASURED_HEADLINES = {
    "All models: step, GPU-bound": "one H100 or H200, bound by the GPU",
    "All models: step, launch-bound": "one H100 or H200, bound by the host",
}
GOALS = {
    "DataParallel, baseline": "6%",
    "DDP, baseline": "3%",
    **{
        f"{runs}, --runs of {which} models": goal
        for runs, goal in (("DataParallel", "3.5%"), ("DDP", "1.8%"), ("off-nominal DDP", "9%"))
        for which in ("any", "other")
    },
    "1 GPU, gpu left out: single-gpu.csv": "10%",
    "1 GPU, architecture left out: single-gpu.csv": "12%",
    "fine-tuning": "8%",
    "pre-training": "10%",
    "pre-training with FSDP": "8%",
    "pre-training, --runs": "4%",
    "frontier": "12%",
    "frontier, --runs": "5%",
}


def _errors(s: Score) -> list[str]:
    return [f"{s.rows:,}", f"{s.median_error:.1%}", f"{s.p90_error:.1%}"]


def write_tables(means: Scores, pooled: Scores, machines: Mapping[str, Scores]) -> None:
    """Each is by a table's name: the mean over its machines, all its rows together, and each machine's score."""
    rows = [["You give", "Runs", "Median error", "Inside the 90% interval"]]
    for title, _, median, _, _, covered in measured_rows():
        if title in MEASURED_HEADLINES:
            rows.append(["names alone", MEASURED_HEADLINES[title], median, covered])
    for name in (each for each in HEADLINES if each in means):
        rows.append([*HEADLINES[name], f"{means[name].median_error:.1%}", f"{pooled[name].coverage:.0%}"])
    write_block(README, "accuracy", markdown_table(rows, "llrr"))

    write_block(PAGE, "measured", measured_table())
    write_block(PAGE, "summary", _summary([each for each in means if not _of_language(each)], means, pooled))
    write_block(PAGE, "machines", _by_machine("DataParallel, baseline", pooled, machines))
    write_language_tables(means, pooled, machines)


def write_language_tables(means: Scores, pooled: Scores, machines: Mapping[str, Scores]) -> None:
    write_block(LANGUAGE_PAGE, "summary", _summary(filter(_of_language, means), means, pooled))
    tables = (f"{name.capitalize()}:\n\n{_by_machine(name, pooled, machines)}" for name in _LANGUAGE)
    write_block(LANGUAGE_PAGE, "machines", "\n\n".join(tables))


def _of_language(table: str) -> bool:
    return table.startswith(_LANGUAGE)


def _summary(tables: Iterable[str], means: Scores, pooled: Scores) -> str:
    rows = [["Runs, and what you give", "Rows", "Median", "90th", "Goal", "Covered", "No overhead", "Ring"]]
    for name in tables:
        s = means[name]
        covered = f"{s.coverage:.0%}; {pooled[name].coverage:.0%}"
        naive = [f"{each:.1%}" for each in (s.no_overhead_error, s.ring_error)]
        rows.append([name, *_errors(s), GOALS.get(name, ""), covered, *naive])
    return markdown_table(rows, "lrrrrrrr")


def _by_machine(table: str, pooled: Scores, machines: Mapping[str, Scores]) -> str:
    rows = [["Machine", "Rows", "Median", "90th", "Bias", "Covered", "Interval"]]
    for name, s in {**machines[table], "all rows together": pooled[table]}.items():
        rows.append([name, *_errors(s), f"{s.bias:+.1%}", f"{s.coverage:.0%}", f"±{s.interval_width:.0%}"])
    return markdown_table(rows, "lrrrrrr")
