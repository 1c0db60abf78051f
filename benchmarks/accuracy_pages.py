"""Writes the scores of `make accuracy` into the README and the accuracy page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from emulator.report.text.table import format_table
from emulator.studies.validation import MIN_ROWS, Score
from tools.pages import DOCS, README, markdown_table, write_block

PAGE = DOCS / "maintainers" / "accuracy.md"
_BY_MACHINE = ("DataParallel, baseline", "pre-training", "fine-tuning", "frontier")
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
    "fine-tuning": "6%",
    "pre-training": "7%",
    "pre-training with FSDP": "8%",
    "pre-training, --runs": "4%",
    "frontier": "12%",
    "frontier, --runs": "5%",
}


def _errors(s: Score) -> list[str]:
    return [f"{s.rows:,}", f"{s.median_error:.1%}", f"{s.p90_error:.1%}"]


def write_tables(
    own_rows: Sequence[Sequence[str]],
    means: Scores,
    pooled: Scores,
    machines: Mapping[str, Scores],
    **blocks: str,
) -> None:
    """Writes the README's headlines and the page's blocks, of which `blocks` are given as text.

    `own_rows` holds the rows for our own GPUs. The scores are keyed by a table's name, and are the mean over its
    machines, that of all its rows, and each machine's.
    """
    rows = [["You give", "Runs", "Median error", "Inside the 90% interval"]]
    for title, _, median, _, _, covered in own_rows:
        if title in MEASURED_HEADLINES:
            rows.append(["names alone", MEASURED_HEADLINES[title], median, covered])
    for name in (name for name in HEADLINES if name in means):
        rows.append([*HEADLINES[name], f"{means[name].median_error:.1%}", f"{pooled[name].coverage:.0%}"])
    write_block(README, "accuracy", markdown_table(rows, "llrr"))

    blocks |= {"summary": _summary(means, pooled), "machines": _by_machine(machines)}
    for name, text in blocks.items():
        write_block(PAGE, name, text)


def _summary(means: Scores, pooled: Scores) -> str:
    rows = [["Runs, and what you give", "Rows", "Median", "90th", "Goal", "Covered", "No overhead", "Ring"]]
    for name, score in means.items():
        covered = f"{score.coverage:.0%}; {pooled[name].coverage:.0%}"
        naive = [f"{error:.1%}" for error in (score.no_overhead_error, score.ring_error)]
        rows.append([name, *_errors(score), GOALS.get(name, ""), covered, *naive])
    return markdown_table(rows, "lrrrrrrr")


def _by_machine(machines: Mapping[str, Scores]) -> str:
    """Lists the machines that the summary averages over. `make accuracy` prints the others too."""
    tables = []
    for name in _BY_MACHINE:
        rows = [[name, "rows", "median", "90th", "bias", "covered"]]
        for machine, score in machines[name].items():
            if score.rows >= MIN_ROWS:
                rows.append([machine, *_errors(score), f"{score.bias:+.1%}", f"{score.coverage:.0%}"])
        tables.append(format_table(rows, "lrrrrr"))
    return "```text\n" + "\n\n".join(tables) + "\n```"
