"""`make accuracy`: the tables of docs/accuracy.md, with whole machines left out of the fit."""

from __future__ import annotations

from emulator.costs.constants import default_constants
from emulator.report.text.validation import format_scores
from emulator.studies.validation import Outcome, mean_over_machines, score, score_by_machine
from tools import cross_validation as unseen
from tools.fitting import start_fit
from tools.published import architecture, chip, published


def main() -> None:
    fit = start_fit(unseen.fitted_runs(), from_priors=False)
    folds = unseen.constants_without_each_machine(fit)
    summary, pooled = {}, {}

    def report(name: str, outcomes: list[Outcome]) -> None:
        scores = score_by_machine(outcomes)
        print(format_scores(scores, name), end="\n\n", flush=True)
        pooled[name] = score(outcomes)
        if mean := mean_over_machines(scores.values()):
            summary[name] = mean

    both = unseen.on_unseen_machines(published("dp") + published("ddp"), folds)
    print(f"These errors ask for {unseen.interval_factor(both):.2f} times the shipped multiplier.\n")
    both = unseen.with_unseen_intervals(both)
    report("DataParallel, baseline", [each for each in both if each.run.scenario.strategy == "dp"])
    report("DDP, baseline", [each for each in both if each.run.scenario.strategy == "ddp"])
    report("FSDP and ZeRO, baseline", unseen.on_unseen_machines(published("sharded"), folds))
    for name, key in (("GPU", chip), ("architecture", architecture)):
        outcomes = unseen.on_unseen_groups(fit, key)
        listed = set(published("single-gpu"))
        report(f"1 GPU, {name} left out: single-gpu.csv", [each for each in outcomes if each.run in listed])
        report(f"1 GPU, {name} left out: with the baselines", outcomes)
    for name, file in (("DataParallel", "dp"), ("DDP", "ddp"), ("off-nominal DDP", "off-nominal")):
        report(
            f"{name}, baseline and --runs",
            unseen.after_calibrating(published(file), folds, default_constants()),
        )
    print(format_scores(pooled, "all rows together"), end="\n\n")
    print(format_scores(summary, "mean over machines with 5 or more rows"))


if __name__ == "__main__":
    main()
