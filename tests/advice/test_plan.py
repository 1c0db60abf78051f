import csv
import shlex
from itertools import product
from pathlib import Path

import pytest

import emulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "prices.yaml"
PRICES = """
currency: EUR
machines:
  - {name: small, gpu: t4, gpus: 2, link: pcie, price_per_gpu_hour: 0.2}
  - {name: large, gpu: a100, gpus: 2, link: nvlink, price_per_hour: 9, max_nodes: 2, network: eth-25g}
"""
JOB = {"model": "resnet50", "dataset": "imagenet", "epochs": 3}
SPACE = {"strategy": ["dp", "ddp"], "batch_per_gpu": [32, 256]}
FLAGS = ("--model", "resnet50", "--dataset", "imagenet", "--epochs", 3)


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "prices.yaml"
    path.write_text(PRICES)
    return path


@pytest.fixture(scope="module")
def brute_force():
    """Seconds, cost and global batch of everything in the file, from `predict` alone."""
    small, large = {"gpu": "t4", "link": "pcie"}, {"gpu": "a100", "link": "nvlink"}
    machines = [
        (small | {"gpus": 1}, 0.2),
        (small | {"gpus": 2}, 0.4),
        (large | {"gpus": 1}, 9),
        (large | {"gpus": 2}, 9),
        (large | {"gpus": 4, "nodes": 2, "network": "eth-25g"}, 18),
    ]
    found = []
    for (machine, hourly), strategy, batch in product(machines, *SPACE.values()):
        if strategy == "ddp" or "nodes" not in machine:
            p = emulator.predict(strategy=strategy, batch_per_gpu=batch, **machine, **JOB)
            if p.fits_memory:
                found.append((p.total_seconds, p.total_seconds / 3600 * hourly, p.scenario["global_batch"]))
    assert 8 < len(found) < 18  # some do not fit
    return found


def figures(option):
    return pytest.approx((option.seconds, option.cost), rel=1e-9)


@pytest.mark.parametrize("rank", [1, 4, -1])
@pytest.mark.parametrize("most", [None, 64])
def test_it_finds_the_optimum_that_brute_force_finds(prices, brute_force, rank, most):
    allowed = [(seconds, cost) for seconds, cost, batch in brute_force if batch <= (most or batch)]
    deadline, budget = (sorted(column)[rank] * 1.001 for column in zip(*allowed, strict=True))
    cheapest = emulator.plan(prices, deadline=deadline, max_global_batch=most, **JOB, **SPACE)
    assert min((e for e in allowed if e[0] <= deadline), key=lambda e: e[1]) == figures(cheapest.recommended)
    fastest = emulator.plan(prices, budget=budget, max_global_batch=most, **JOB, **SPACE)
    assert min(e for e in allowed if e[1] <= budget) == figures(fastest.recommended)
    unbeaten = {e for e in allowed if not any(o != e and o[0] <= e[0] and o[1] <= e[1] for o in allowed)}
    assert sorted(unbeaten) == [figures(each) for each in fastest.frontier]


def test_the_printed_command_gives_the_recommended_time(cli, prices):
    baseline = ("--baseline-ms", 400, "--baseline-gpu", "v100", "--baseline-batch", 64)
    plan = cli("plan", "--prices", prices, *FLAGS, *baseline, "--budget", 1e6, "--json").json
    text = cli("plan", "--prices", prices, *FLAGS, *baseline, "--budget", 1e6).out
    command = next(line for line in text.splitlines() if "gpu-emulator predict" in line)
    answer = cli(*shlex.split(command)[1:], "--json").json
    assert answer["total_seconds"] == pytest.approx(plan["recommended"]["seconds"], rel=1e-9)
    assert (answer["scenario"]["gpu"], answer["scenario"]["baseline_gpu"]) == ("a100", "v100")
    assert answer["scenario"]["baseline_batch"] == 64


def test_it_says_when_two_options_are_too_close(tmp_path):
    def plan(price):
        path = tmp_path / "two.yaml"
        path.write_text(
            "machines:\n- {name: one, gpu: a100, gpus: 1, price_per_hour: 1}\n"
            f"- {{name: two, gpu: a100-pcie, gpus: 1, price_per_hour: {price}}}"
        )
        return emulator.plan(path, **JOB)

    assert len(plan(1.02).too_close) == 1
    assert "Too close to call" in str(plan(1.02))
    assert plan(5).too_close == ()
    assert "Too close" not in str(plan(5))


def test_a_deadline_inside_the_interval_gets_a_safe_choice(prices):
    slowest = emulator.plan(prices, **JOB).recommended
    plan = emulator.plan(prices, deadline=slowest.seconds * 1.001, **JOB)
    assert plan.recommended.seconds == slowest.seconds
    assert plan.safe.to_dict()["seconds_high"] <= slowest.seconds * 1.001
    assert "It could miss" in str(plan)
    assert "could miss" not in str(emulator.plan(prices, deadline=slowest.seconds * 9, **JOB))


def test_limits_that_nothing_meets_are_an_answer(cli, prices, tmp_path):
    late = cli("plan", "--prices", prices, *FLAGS, "--deadline", "1s")
    assert late.status == 0
    assert "Nothing finishes within 1.00 s. The fastest takes" in late.out
    outputs = ("--plot", tmp_path / "a.png", "--html", tmp_path / "a.html")
    huge = cli(
        "plan", "--prices", prices, "--model", "llama-3.1-70b", "--samples", 99, "--gpu", "t4", *outputs
    )
    assert huge.status == 0
    assert "Nothing in the price file can run this" in huge.out
    assert [each.name for each in tmp_path.iterdir()] == ["a.html"]


def test_sharding_is_searched_only_where_memory_is_short(prices):
    def strategies(**job):
        return {each.asked.strategy for each in emulator.plan(prices, **job).options}

    assert strategies(batch_per_gpu=8) == {"ddp", "dp"}
    assert "fsdp" in strategies(model="transformer", params="1.2B", samples=999, gpu="t4", input="seq:128")


def test_the_default_batches_keep_under_the_cap(prices):
    plan = emulator.plan(prices, max_global_batch=6)
    batches = {each.asked.batch_per_gpu * each.gpus for each in plan.options}
    assert max(batches) == 6


def test_flags_narrow_the_search(prices):
    def sizes(**fields):
        return {
            (each.machine, each.gpus) for each in emulator.plan(prices, batch_per_gpu=8, **fields).options
        }

    assert sizes(gpu="Tesla T4") == sizes(link="pcie") == sizes(link="pcie3") == {("small", 1), ("small", 2)}
    assert sizes(gpus=[2, 3, 4, 64]) == {("small", 2), ("large", 2), ("large", 4)}
    assert sizes(nodes=2) == {("large", 4)}


def test_other_lists_are_searched_and_shown(prices):
    plan = emulator.plan(prices, gpus=1, batch_per_gpu=64, precision=["fp32", "amp"])
    assert plan.recommended.prediction.scenario["precision"] == "amp"
    assert "amp" in next(line for line in str(plan).splitlines() if line.endswith("recommended"))


def test_a_method_that_changes_over_training_is_priced_whole(prices):
    fields = {"gpu": "t4", "gpus": 1, "batch_per_gpu": 64, "epochs": 10, "method": "layer-freezing"}
    assert emulator.plan(prices, **fields).recommended.seconds == emulator.predict(**fields).total_seconds


def test_the_example_is_marked_and_gives_every_output(cli, tmp_path):
    outcome = cli(
        "plan",
        "--prices",
        EXAMPLE,
        "--gpus",
        "1,4",
        "--csv",
        tmp_path / "a.csv",
        "--plot",
        tmp_path / "a.pdf",
    )
    assert "example prices, not quotes" in outcome.out
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["recommended"] for row in rows] == ["no"] * (len(rows) - 1) + ["yes"]
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--deadline 18", "--deadline: '18' has no unit"),
        ("--budget -5", "--budget: '-5' is negative"),
        ("--max-global-batch 0", "--max-global-batch: 0 is out of range"),
        ("--model bert-base", "Add --samples or --dataset"),
        ("--baseline-ms 100", "--baseline-gpu: say which GPU"),
        ("--baseline-ms 100 --gpu t4 --batch-per-gpu 8,16", "add --baseline-batch"),
        ("--gpu h100", "no machine in it matches --gpu"),
        ("--gpu h1000", "Did you mean 'h100'"),
        ("--samples 1,281,167", "--samples: a plan is for one job"),
        ("--gpus-per-node 2", "comes from the price file"),
        ("--strategy ddp --gpus 4 --global-batch 2", "--global-batch: 2 samples"),
        ("--plot frontier.jpg", "End it in .png"),
    ],
)
def test_bad_questions_are_refused(cli, prices, flags, message):
    outcome = cli("plan", "--prices", prices, *flags.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_batch_that_fits_nowhere_gets_the_remedies(prices):
    plan = emulator.plan(prices, gpu="t4", gpus=1, global_batch=1024, **JOB)
    scenario = plan.recommended.prediction.scenario
    assert (plan.recommended.prediction.fits_memory, scenario["global_batch"]) == (True, 1024)
    assert scenario["accumulation"] > 1
