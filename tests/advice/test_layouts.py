"""The search for the fastest layout: its bounds, and its answer against trying everything."""

import math
import random
import shlex
from contextlib import suppress
from itertools import product

import pytest

import emulator
from emulator.prediction.estimate import Estimate
from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario
from emulator.studies.layouts.bounds import Bounds
from emulator.studies.layouts.layout import Layout
from emulator.studies.layouts.search import QUICK, THOROUGH, Search
from emulator.studies.layouts.space import Space

SMALL = {
    "model": "llama",
    "layers": 4,
    "hidden": 4096,
    "heads": 32,
    "kv_heads": 8,
    "ffn": 14336,
    "vocab": 32000,
}
TWO_NODES = {"gpus": 8, "gpus_per_node": 4, "network": "ib-200g", "global_batch": 32}
QUESTIONS = {
    "two nodes": SMALL | TWO_NODES | {"layers": 6},
    "slow network": SMALL | TWO_NODES | {"layers": 8, "network": "eth-10g", "tied": True, "pp": 4},
    "experts": SMALL | TWO_NODES | {"experts": 4, "top_k": 2, "ffn": 4096},
    "paired experts": SMALL
    | TWO_NODES
    | {"experts": 4, "top_k": 2, "ffn": 4096, "ep": 4, "ep_overlap": True},
    "a V": SMALL | TWO_NODES | {"layers": 6, "pp": 2, "pp_schedule": "dualpipe-v"},
    "gpt": {
        "model": "gpt",
        "layers": 5,
        "hidden": 1024,
        "heads": 16,
        "vocab": 50304,
        "gpus": 4,
        "global_batch": 16,
    },
    "unlike blocks": {"model": "deepseek-v3", "layers": 8, "experts": 16, "gpu": "h100"} | TWO_NODES,
    "windows": {"model": "gemma-3-4b", "layers": 12, "seq_len": 8192, "gpus": 4, "global_batch": 8},
    "captured and split": {"model": "vit_b_16", "gpus": 8, "tp": 2, "pp": 2, "global_batch": 64},
    "slower for larger batches": {"model": "gpt-oss-20b", "layers": 2, "gpu": "h100", "seq_len": 4096}
    | {"framework": "transformers", "gpus": 2, "global_batch": 16},
    "adapters": SMALL | {"tuning": "qlora", "gpu": "rtx-4090", "gpus": 2, "global_batch": 8},
    "compiled": SMALL | {"compile": "yes", "gpus": 2, "global_batch": 4, "link": "pcie4"},
    "one GPU": {"model": "gemma-2-9b", "layers": 4, "seq_len": 8192, "global_batch": 2},
    "built in": {"model": "bert-base", "gpus": 4, "global_batch": 64, "link": "pcie4"},
}


def random_paths(space, count):
    """From the root of the tree to a leaf."""
    rng, roots = random.Random(0), list(space.roots())
    for _ in range(count):
        path = [rng.choice(roots)]
        while not space.is_whole(path[-1]) and (children := list(space.children(path[-1]))):
            path.append(rng.choice(children[: rng.choice([1, None])] if path[-1].offload else children))
        if space.is_whole(path[-1]):
            for _ in range(rng.randrange(3)):
                path += [rng.choice(heavier)] if (heavier := space.heavier(path[-1])) else []
            yield path


@pytest.mark.parametrize("fields", QUESTIONS.values(), ids=QUESTIONS)
def test_no_bound_is_above_what_the_simulator_gives(fields):
    space = Space(make_scenario(fields))
    bounds, tightest = Bounds(space), (0.0, 0.0)
    for path in random_paths(space, 8):
        try:
            answer = Estimate(resolve(space.scenario(path[-1])))
        except emulator.InputError:  # such as recomputation on a stage that holds only the head
            continue
        for layout in path:
            bound = bounds.of(layout)
            assert bounds.untraced(layout) <= bound.seconds
            lighter = layout.recompute not in (None, path[-1].recompute) or layout.offload != path[-1].offload
            shares = bound.seconds / answer.step_seconds, 0 if lighter else bound.bytes / answer.memory.most
            assert max(shares) <= 1, layout
        tightest = tuple(map(max, tightest, shares))
    assert min(tightest) > 0.65


@pytest.mark.parametrize(
    ("framework", "schedule", "stages"),
    [("megatron", "1f1b", 1), ("megatron", "interleaved", 2), ("torchtitan", "zero-bubble", 1)],
)
def test_a_bound_sees_a_slow_network_between_the_middle_stages(framework, schedule, stages):
    fields = SMALL | TWO_NODES | {"layers": 16, "network": "eth-1g", "framework": framework, "pp": 8}
    scenario = make_scenario(fields | {"pp_schedule": schedule, "virtual_stages": stages})
    answer = Estimate(resolve(scenario))
    bound = Bounds(Space(scenario)).of(Layout.of(answer.setup.scenario))
    assert answer.resources["network"] > 0.1 * answer.step_seconds
    assert 0.7 < bound.seconds / answer.step_seconds <= 1


def steps_that_fit(fields, axes):
    for values in product(*axes.values()):
        with suppress(emulator.InputError):
            answer = Estimate(resolve(make_scenario(fields | dict(zip(axes, values, strict=True)))))
            if answer.setup.job.step_samples == fields["global_batch"] and answer.fits:
                yield answer.step_seconds


@pytest.mark.parametrize(
    ("fields", "axes"),
    [
        (
            SMALL
            | {"framework": "megatron", "gpu": "l4", "gpus": 4, "global_batch": 4, "seq_len": 4096, "cp": 1},
            {"tp": [1, 2, 4], "pp": [1, 2, 4], "virtual_stages": [1, 2], "batch_per_gpu": [1, 2]}
            | {"strategy": ["ddp", "zero1"], "overlap": [False, True], "fused_loss": [False, True]},
        ),
        (
            SMALL
            | {"framework": "transformers", "gpu": "rtx-4080", "gpus": 2, "global_batch": 4, "layers": 3},
            {"strategy": ["ddp", "zero1", "zero2", "fsdp"], "batch_per_gpu": [1, 2]}
            | {"recompute": ["none", "full"], "fused_loss": [False, True]},
        ),
        (
            {
                "model": "deepseek-v3",
                "layers": 6,
                "experts": 8,
                "framework": "megatron",
                "gpu": "h100",
                "gpus": 4,
            }
            | {
                "global_batch": 8,
                "cp": 1,
                "tp": 1,
                "strategy": "zero1",
                "overlap": True,
                "batch_per_gpu": 1,
                "fused_loss": True,
            },
            {"pp": [1, 2, 4], "ep": [1, 2, 4], "virtual_stages": [1, 2], "recompute": ["none", "full"]},
        ),
        (
            {"model": "bert-large", "gpu": "t4", "gpus": 2, "global_batch": 32},
            {"strategy": ["dp", "ddp", "zero1", "zero2", "fsdp"], "batch_per_gpu": [1, 2, 4, 8, 16]},
        ),
    ],
    ids=["megatron", "transformers", "unlike blocks", "built in"],
)
def test_it_finds_what_brute_force_finds(fields, axes):
    everything = list(steps_that_fit(fields, axes))
    same_space = {"tp_overlap": False, "sequence_parallel": True} if "tp" in axes else {}
    plan = emulator.plan(
        **fields, **axes, **same_space, **{} if "recompute" in axes else {"recompute": "none"}, offload="none"
    )
    assert plan.frontier[0].prediction.step_seconds == pytest.approx(min(everything), rel=1e-9)
    assert plan.layouts.simulated < len(everything)
    assert emulator.plan(**fields).frontier[0].prediction.step_seconds <= min(everything) * (1 + 1e-9)


@pytest.mark.parametrize("name", ["two nodes", "experts", "windows"])
def test_guessing_from_kin_loses_little_to_a_search_that_never_guesses(name):
    space = Space(make_scenario(QUESTIONS[name]))
    exact, usual = Search(space, math.inf), Search(space, THOROUGH)
    fastest = exact.fastest().seconds
    assert fastest <= usual.fastest().seconds <= 1.01 * fastest
    assert min(usual.floors.values()) <= fastest == min(exact.floors.values())
    assert len(usual.simulated) <= len(exact.simulated)


@pytest.mark.parametrize("name", ["two nodes", "unlike blocks", "windows"])
def test_one_block_of_each_kind_gives_the_floors_of_the_whole_model(name):
    space = Space(make_scenario(QUESTIONS[name]))
    short, whole = Bounds(space), Bounds(space, shortens=False)
    for *_, layout in random_paths(space, 5):
        assert short.of(layout).seconds == pytest.approx(whole.of(layout).seconds, rel=0.005)


def test_context_ranks_are_tried_where_replicas_narrowly_do_not_fit():
    fields = {"model": "llama-3.1-70b", "gpu": "a100", "gpus": 4, "tuning": "qlora", "global_batch": 16}
    fields |= {"framework": "torchtitan", "tp": 2, "pp": 1, "offload": "all", "recompute": "none"}
    fastest = emulator.plan(**fields).frontier[0].layout
    assert (fastest.cp, fastest.batch_per_gpu) == (2, 4)
    assert not emulator.predict(**fields | fastest.decided() | {"cp": 1, "batch_per_gpu": 2}).fits_memory


def test_experts_keep_the_ranks_that_their_own_tensor_degree_needs():
    plan = emulator.plan(**QUESTIONS["experts"], ep=2, etp=2, pp=[1, 2, 4])
    assert {option.layout.pp for option in plan.frontier} <= {1, 2}


def test_a_language_model_under_data_parallel_has_a_plan():
    plan = emulator.plan(**SMALL, gpus=2, strategy="dp", global_batch=4)
    assert plan.recommended.layout.strategy == "dp"


def test_on_a_slow_network_a_short_search_beats_a_plain_pipeline():
    fields = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 32, "network": "eth-100g", "seq_len": 4096}
    fields |= {"global_batch": 128}
    found = Search(Space(make_scenario(fields)), QUICK).fastest()
    for layout in ({"pp": 4, "strategy": "ddp"}, {"pp": 8, "virtual_stages": 2, "framework": "megatron"}):
        assert found.seconds <= emulator.predict(**fields, **layout).step_seconds


@pytest.fixture(scope="module")
def job():
    return SMALL | {"gpus": 4, "link": "pcie4-x8", "global_batch": 8, "cp": 1, "batch_per_gpu": 1}


def flags(fields):
    return [word for name, value in fields.items() for word in (f"--{name.replace('_', '-')}", value)]


def test_the_answer_is_what_predict_gives_and_keeps_what_is_learned(cli, job):
    plan, text = cli("plan", *flags(job), "--json").json, cli("plan", *flags(job)).out
    command = next(line for line in text.splitlines() if "gpu-emulator predict" in line)
    answer = cli(*shlex.split(command)[1:], "--json").json
    assert answer["step_seconds"] == plan["recommended"]["prediction"]["step_seconds"]
    steps = [each["prediction"]["step_seconds"] for each in plan["frontier"]]
    assert len(steps) > 2
    assert steps == sorted(steps)
    assert answer["step_seconds"] <= 1.05 * steps[0]
    assert plan["candidates"] > 3 * plan["simulated"]
    for each in (option["prediction"] for option in plan["frontier"]):
        kept = [
            each["scenario"][name] for name in ("global_batch", "precision", "tuning", "input", "optimizer")
        ]
        assert (each["fits_memory"], kept) == (
            True,
            [8, "bf16-mixed", "full", "seq:2048", answer["scenario"]["optimizer"]],
        )
    assert "each step saves" in text


def test_of_two_that_tie_the_simpler_is_recommended():
    job = {"model": "bert-large", "gpus": 8, "batch_per_gpu": 32, "recompute": "none", "offload": "none"}
    plan = emulator.plan(**job, tp=1, pp=1, strategy=["ddp", "zero2"])
    assert [each.layout.strategy for each in plan.frontier] == ["zero2", "ddp"]
    assert plan.recommended is plan.frontier[1]
    assert "faster, but this one is simpler" in str(plan)


def test_a_batch_that_no_layout_divides_is_rounded_up_and_said_to_be():
    plan = emulator.plan(gpus=4, global_batch=30)
    assert plan.recommended.prediction.scenario["global_batch"] == 32
    assert "so it is 32" in str(plan)


def test_a_search_with_the_least_effort_still_finds_what_fits():
    fields = SMALL | {
        "experts": 4,
        "top_k": 2,
        "ep": 4,
        "gpus": 8,
        "gpu": "rtx-4080",
        "framework": "torchtitan",
    }
    search = Search(Space(make_scenario(fields | {"tp": 1, "pp": 1, "cp": 1})), effort=1)
    assert search.fastest().estimate.fits


def test_where_no_layout_fits_it_says_how_many_gpus_would():
    fields = SMALL | {"gpu": "t4", "offload": "none", "global_batch": 8, "layers": 8}
    plan = emulator.plan(**fields)
    gpus = plan.to_dict()["more_gpus"]["gpus"]
    assert plan.recommended is None
    assert f"{gpus} GPUs would hold it" in str(plan)
    assert emulator.predict(**fields | plan.layouts.more_gpus).fits_memory
    assert emulator.plan(**fields, gpus=gpus // 2).recommended is None


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--deadline 1h", "--deadline: chooses between machines"),
        ("--gpu a100,h100", "use `sweep --best`"),
        ("--tp 3", "do not divide into copies of tp 3. Use --tp 2"),
    ],
)
def test_bad_questions_are_refused(cli, job, extra, message):
    outcome = cli("plan", *flags(job), *extra.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_sweep_takes_the_best_layout_at_each_point(job):
    curve = emulator.sweep(best=True, **job | {"gpus": [2, 4]})
    assert curve[1].step_seconds == emulator.plan(**job).recommended.prediction.step_seconds
    assert curve[0].step_seconds < emulator.predict(**job | {"gpus": 2}).step_seconds
    header, *rows = str(curve).split("\n\n")[1].splitlines()
    assert header.split()[:2] == ["gpus", "step"]
    assert header.endswith("best layout")
    assert all("micro-batch" in row for row in rows)


def test_prices_choose_among_the_best_layout_of_each_machine(tmp_path):
    path = tmp_path / "prices.yaml"
    path.write_text(
        "currency: USD\nmachines:\n- {name: small, gpu: l4, gpus: 2, price_per_gpu_hour: 0.3}\n"
        "- {name: large, gpu: h100, gpus: 1, price_per_gpu_hour: 9}\n"
        "- {name: dear, gpu: a100, gpus: 1, price_per_gpu_hour: 90}"
    )
    fields = SMALL | {"tokens": "10M", "global_batch": 4}
    plan = emulator.plan(path, budget="$500", **fields)
    alone = emulator.plan(gpu="h100", **fields).recommended
    assert (plan.recommended.machine, plan.limits.budget) == ("large", 500)
    assert plan.recommended.cost == pytest.approx(alone.seconds / 3600 * 9, rel=0.02)
    assert plan.frontier[-1].machine == "small"
    assert all(each.prediction.fits_memory for each in plan.frontier)
    assert plan.left_out["beaten"] >= 1
    with pytest.raises(emulator.InputError, match="is in €, and the prices are in USD"):
        emulator.plan(path, budget="500 €", **fields)


def test_a_search_under_muon_saves_memory_without_offloading():
    job = SMALL | {"gpu": "rtx-4090", "layers": 4, "seq_len": 16384, "optimizer": "muon"}
    assert not emulator.predict(**job).fits_memory
    best = emulator.plan(**job, framework="transformers").recommended.prediction
    assert best.fits_memory and best.scenario["offload"] == "none"
