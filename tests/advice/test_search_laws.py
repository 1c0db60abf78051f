"""What `plan` and advice say must be true of what `predict` gives, on seeded random questions."""

import random
import re
from contextlib import suppress

import pytest

import emulator
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario
from emulator.studies.layouts.preference import Merits, preferred

DENSE = {"model": "mistral-7b", "layers": 4}
JOBS = {
    "dense": DENSE | {"gpu": "l4"},
    "adapters": DENSE | {"gpu": "t4", "layers": 24, "tuning": "lora", "seq_len": 1024},
    "experts": DENSE | {"gpu": "a100", "experts": 8, "top_k": 2, "layers": 2},
    "quantised": DENSE | {"gpu": "l4", "tuning": "qlora"},
    "not written": {"model": "bert-large", "gpu": "a100", "precision": "bf16-mixed"},
}


def drawn_machine(rng):
    slow = {"gpus_per_node": 2, "network": rng.choice(["eth-10g", "ib-100g"])}
    return {"gpus": 4, "global_batch": rng.choice([8, 16])} | rng.choice([slow, {"link": "pcie3"}])


def drawn_layout(rng, job):
    """It is drawn from `predict`'s fields, without a look at what the search tries."""
    values = {"tp": [1, 1, 2, 4], "pp": [1, 1, 2, 4], "strategy": ["ddp", "zero1", "zero2", "fsdp"]}
    values |= {"batch_per_gpu": [1, 2, 4], "recompute": ["none", "none", "full"]}
    values |= {"ep": [1, 2, 4]} if "experts" in job else {}
    values |= {"virtual_stages": [1, 2], "cp": [1, 1, 2]} if "layers" in job else {}
    return {name: rng.choice(choices) for name, choices in values.items()}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(JOBS)))
def test_no_layout_beats_the_plan_by_more_than_it_says(seed, name):
    rng = random.Random(seed)
    job = JOBS[name] | drawn_machine(rng)
    plan, steps = emulator.plan(**job), []
    stated = re.search(r"beats the recommended one(?: by more than ([\d.]+)%)?", str(plan))
    for _ in range(25):
        with suppress(emulator.InputError):
            answer = Estimate(resolve(make_scenario(job | drawn_layout(rng, job))))
            if answer.setup.job.step_samples == job["global_batch"] and answer.fits:
                steps.append(answer.step_seconds)
    margin = float(stated[1] or 0) / 100
    assert len(steps) >= 5
    assert min(steps) >= plan.recommended.prediction.step_seconds * (1 - margin) * (1 - 1e-9)
    assert plan.recommended.prediction.step_seconds <= 1.1 * min(steps)  # however wide that margin is


@pytest.mark.parametrize("seed", range(6))
def test_a_suggestion_is_described_as_the_job_that_it_makes(seed):
    rng = random.Random(seed)
    job = rng.choice([JOBS["dense"], JOBS["adapters"], JOBS["experts"]]) | drawn_machine(rng)
    job |= {"strategy": rng.choice(["ddp", "fsdp"]), "gpu": "t4"}
    p = emulator.predict(**job)
    assert p.advice.suggestions
    for suggestion in p.advice.suggestions:
        followed = emulator.predict(**job | suggestion.changes)
        assert followed.fits_memory
        assert followed.step_seconds == suggestion.step_seconds
        assert followed.peak_memory_bytes == suggestion.peak_memory_bytes
        assert followed.scenario["global_batch"] == suggestion.global_batch
        if not p.fits_memory and suggestion is p.advice.suggestions[0]:
            said = re.search(r"With the first, .* takes? (under 1%|\d+%) of the step(.*)", str(p))
            assert f"waits for traffic between the GPUs for {said[1]} of its time" in str(followed)
            assert ("Offloading" in said[2]) == ("offload" in followed.phases)
            assert "gathers the weights" not in said[2] or "weights" in followed.job.strategy.shards


def test_offloading_is_not_said_to_leave_the_links_idle():
    fields = {"model": "llama-3.1-8b", "gpu": "rtx-4090", "gpus": 2, "tp": 1, "pp": 1, "cp": 1}
    p = emulator.predict(**fields)
    followed = emulator.predict(**fields | p.advice.suggestions[0].changes)
    share = followed.phases["offload"].seconds / followed.step_seconds
    assert f"on the CPU, takes {share:.0%}." in str(p)
    assert "next to nothing" not in str(p)


def test_recomputation_is_offered_beside_offloading_and_more_gpus_are_not():
    advice = emulator.predict(model="gemma-3-4b", tuning="lora", gpu="l4").advice
    assert any("offload" not in suggestion.changes for suggestion in advice.suggestions)
    assert advice.more_gpus is None


def test_a_suggestion_names_no_degree_that_it_leaves_alone():
    advice = emulator.predict(model="resnet50", gpu="rtx-3060", batch_per_gpu=256).advice
    assert advice.suggestions[0].changes.keys() == {"batch_per_gpu", "accumulation"}


def test_experts_that_sharding_pads_are_explained_and_spread():
    fields = {"model": "mixtral-8x7b", "layers": 16, "gpu": "h100"}
    few, many = (emulator.predict(**fields, gpus=gpus) for gpus in (8, 64))
    assert many.peak_memory_bytes > few.peak_memory_bytes
    assert [any("first dimension" in line for line in p.warnings) for p in (few, many)] == [False, True]
    by_hand = emulator.predict(**fields, gpus=64, ep=8)
    assert many.advice.suggestions[0].step_seconds <= by_hand.step_seconds


def test_a_model_that_is_not_written_is_split_where_that_pays():
    fields = JOBS["not written"] | {"gpus": 2, "nodes": 2, "network": "eth-1g", "global_batch": 16}
    best = (plan := emulator.plan(**fields)).recommended
    assert "you would have to write it" in str(plan)
    assert best.layout.pp == 2
    assert best.prediction.step_seconds < emulator.predict(**fields, strategy="ddp").step_seconds / 2


@pytest.mark.parametrize(
    ("fastest", "other", "chosen"),
    [
        (Merits(1.0, 2, False), Merits(1.03, 0, False), "other"),
        (Merits(1.0, 1, False), Merits(1.03, 0, False), "fastest"),
        (Merits(1.0, 9, False), Merits(1.06, 0, False), "fastest"),
        (Merits(1.0, 0, True), Merits(1.08, 3, False), "other"),
        (Merits(1.0, 0, True), Merits(1.12, 0, False), "fastest"),
    ],
)
def test_simple_and_safe_win_only_if_they_are_nearly_as_fast(fastest, other, chosen):
    merits = {"fastest": fastest, "other": other}
    assert preferred(merits, merits.get) == chosen


def test_a_batch_at_the_edge_of_memory_is_not_recommended(tmp_path):
    fields = {"model": "resnet50", "gpu": "t4"}
    edge = emulator.predict(**fields).max_batch_per_gpu // 2 * 2
    plan = emulator.plan(**fields, global_batch=edge, batch_per_gpu=[edge, edge // 2], recompute="none")
    assert plan.recommended.layout.batch_per_gpu == edge // 2
    assert "faster, but it is a close call for memory" in str(plan)
    path = tmp_path / "prices.yaml"
    path.write_text("currency: USD\nmachines:\n- {name: one, gpu: t4, gpus: 1, price_per_gpu_hour: 1}")
    priced = emulator.plan(path, model="resnet50", samples=100_000, max_global_batch=edge)
    assert priced.recommended.prediction.memory_close_call is False
