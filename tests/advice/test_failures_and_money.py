"""Goodput against a simulation of failures, and money against sums worked by hand."""

import csv
import random
import re

import pytest

import emulator
from emulator.prediction.failures import with_failures

JOB = {"model": "llama-3.2-1b", "gpu": "h100", "gpus": 8, "tokens": "500B"}
FAILING = {"mtbf": "30d", "checkpoint_write": "100MB/s"}
FLAGS = [word for name, value in (JOB | FAILING).items() for word in (f"--{name.replace('_', '-')}", value)]


def played(work, interval, apart, checkpoint, restart, runs):
    """Gives the mean duration of a job in which every failure is drawn."""
    draw, clock = random.Random(7), 0.0
    for _ in range(runs * round(work / interval)):
        needed, restarting = interval + checkpoint, False
        while (failure := draw.expovariate(1 / apart)) < (restart if restarting else needed) or restarting:
            survived = restarting and failure >= restart
            clock += restart if survived else failure
            restarting = not survived
        clock += needed
    return clock / runs


@pytest.mark.parametrize(
    ("work", "apart", "checkpoint", "restart", "runs"),
    [
        (3e6, 1e5, 60, 600, 30),
        (3e6, 3600, 120, 600, 15),
        (1e6, 900, 400, 700, 50),
        (2000, 5000, 300, 900, 30000),
    ],
)
def test_goodput_agrees_with_drawn_failures_and_no_other_interval_is_better(
    work, apart, checkpoint, restart, runs
):
    best = with_failures(work, 1.0, apart, checkpoint, restart)
    goodputs = [
        work
        / played(
            work,
            work / max(1, round(work / best.interval_seconds / factor)),
            apart,
            checkpoint,
            restart,
            runs,
        )
        for factor in (1, 0.5, 2)
    ]
    assert best.goodput == pytest.approx(goodputs[0], rel=0.01)
    assert max(goodputs) == goodputs[0]


def test_an_answer_counts_its_own_checkpoint_and_gpus():
    p = emulator.predict(**JOB, **FAILING, price="$2.50", restart="5min")
    assert p.checkpoint_seconds == pytest.approx(12 * p.parameters / 100e6)  # fp32 weights and two moments
    drawn = played(
        p.total_seconds,
        p.checkpoint_interval_seconds,
        30 * 86400 / 8,
        p.checkpoint_seconds,
        300 + p.checkpoint_seconds,
        300,
    )
    assert p.real_seconds == pytest.approx(drawn, rel=0.003)
    assert p.goodput == pytest.approx(p.total_seconds / p.real_seconds)
    assert p.cost == pytest.approx(2.5 * 8 * p.real_seconds / 3600)
    adapters = emulator.predict(**JOB, **FAILING, tuning="lora")
    assert adapters.checkpoint_seconds == pytest.approx(12 * adapters.trained_parameters / 100e6)


def test_a_job_of_days_says_that_failures_are_not_counted():
    def says(**fields):
        return any("not counted" in warning for warning in emulator.predict(**JOB | fields).warnings)

    assert (says(), says(tokens="1B"), says(**FAILING)) == (True, False, False)
    hopeless = emulator.predict(**JOB, mtbf="2min", checkpoint_write="1MB/s")
    assert 0 < hopeless.goodput < 1e-6
    assert any("hardly advance" in warning for warning in hopeless.warnings)


@pytest.mark.parametrize(
    ("flags", "fix"), [("--mtbf 5y", "--checkpoint-write"), ("--mtbf 5", "--mtbf"), ("--price -1", "--price")]
)
def test_incomplete_figures_are_refused(cli, flags, fix):
    answer = cli("predict", *flags.split())
    assert (answer.status, fix in answer.err) == (2, True)


def test_sweeps_and_plans_carry_the_cost(cli, tmp_path):
    cli("sweep", *FLAGS, "--price", "2,4", "--csv", tmp_path / "sweep.csv")
    cheap, dear = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert float(dear["cost"]) == pytest.approx(2 * float(cheap["cost"]))
    best = cli("plan", *FLAGS, "--price", "$2", "--html", tmp_path / "plan.html", "--json").json[
        "recommended"
    ]
    assert best["seconds"] == pytest.approx(best["prediction"]["real_seconds"])
    assert best["cost"] == pytest.approx(2 * 8 * best["seconds"] / 3600)
    lead = re.search('<p class="lead">(.*?)</p>', (tmp_path / "plan.html").read_text())[1]
    assert re.fullmatch(r"On 8 H100 GPUs, it takes about [\d.]+ days and costs about \$[\d,]+\.", lead)


PRICES = """
machines:
  - {name: rented, gpu: a100, gpus: 1, price_per_hour: 2}
  - {name: dear, gpu: a100, gpus: 1, price_per_hour: 3}
  - {name: bought, gpu: a100, gpus: 1, purchase_price: 15000, price_per_hour: 0.5, utilization: 20%}
  - {name: hungry, gpu: a100, gpus: 1, purchase_price: 1000, price_per_hour: 2.5}
  - {name: slow, gpu: t4, gpus: 1, price_per_hour: 0.01}
  - {name: small, gpu: gtx-1070, gpus: 1, price_per_hour: 0.01}
  - {name: other, gpu: h100, gpus: 1, price_per_hour: 0.01}
"""


def test_a_price_plan_judges_every_machine_and_says_when_buying_pays(cli, tmp_path):
    (tmp_path / "prices.yaml").write_text(PRICES)
    job = {"model": "resnet50", "batch_per_gpu": 128, "dataset": "imagenet"}
    deadline = 1.5 * emulator.predict(**job, gpu="a100").total_seconds
    fixed = [
        "--recompute",
        "none",
        "--offload",
        "none",
        "--gpu",
        "a100,t4,gtx-1070",
        "--deadline",
        f"{deadline}s",
    ]
    flags = [
        "plan",
        "--prices",
        tmp_path / "prices.yaml",
        "--model",
        "resnet50",
        "--batch-per-gpu",
        128,
        *fixed,
    ]
    machines = {
        row["machine"]: row for row in cli(*flags, "--dataset", "imagenet", "--json").json["machines"]
    }
    assert {name: row["verdict"] for name, row in machines.items()} == {
        **{"rented": "recommended", "dear": "dearer", "bought": "dearer", "hungry": "dearer"},
        **{"slow": "too slow", "small": "memory", "other": "not asked for"},
    }
    assert machines["bought"]["break_even_hours"] == pytest.approx(15000 / (2 - 0.5))
    assert (machines["hungry"]["break_even_hours"], machines["hungry"]["against"]) == (None, "rented")
    text = cli(*flags, "--dataset", "imagenet").out
    assert "after 10,000 hours" in text
    assert all(f"\n{name} " in text for name in machines)
