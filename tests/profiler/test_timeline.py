"""A trace imported from one run must predict a run that was made under other conditions."""

from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from emulator.capture.profiler.importer import import_profile
from emulator.common.errors import InputError
from emulator.models.builtin import load_builtin
from emulator.sim.replay import replay
from tests.profiler.synthetic import Loop


@pytest.fixture
def imported(tmp_path):
    def run(*loops, **flags):
        return import_profile([each.write(tmp_path / f"{i}.json") for i, each in enumerate(loops)], **flags)

    return run


def true_step(loop):
    marks = [each for each in loop.document()["traceEvents"] if each["name"].startswith("ProfilerStep")]
    return marks[-1]["dur"] * 1e-6


LOOPS = {
    "gpu-bound": Loop(),
    "host-bound": Loop(host=1500),
    "loader": Loop(loader=4000, item=False),
    "full launch queue": Loop(item=False, layers=60, queue=200, host=100, kernel=400),
    "ddp": Loop(world_size=2, allreduce=2500),
    "all-to-all": Loop(world_size=2, all_to_all=3000),
}


@pytest.mark.parametrize("factor", [1, 0.5, 0.05, 3])
@pytest.mark.parametrize("name", LOOPS)
def test_replay_with_other_kernel_speeds_matches_a_run_at_that_speed(imported, name, factor):
    loop = LOOPS[name]
    trace = imported(loop)
    scaled = [
        replace(each, time_scale=factor) if each.kind == "matmul" else each for each in trace.primitives
    ]
    expected = true_step(changed(loop, kernel=loop.kernel * factor))
    assert replay(replace(trace, primitives=tuple(scaled))).step_seconds == pytest.approx(expected, rel=0.03)


def test_ddp_work_is_set_apart_and_waits_for_peers_come_from_the_fastest_rank(imported):
    slow, early = Loop(world_size=2, rank=1), Loop(world_size=2, peer_wait=700)
    trace = imported(slow, early)
    sent = [each for each in trace.primitives if each.collective]
    assert [each.owner for each in sent] == ["strategy"] * 4
    assert [each.device_seconds[0] for each in sent] == pytest.approx([300e-6] * 4)
    assert [each.collective.peer_wait_seconds for each in sent] == pytest.approx([700e-6] * 4)
    own = sum(each.device_seconds[0] for each in trace.primitives if each.owner == "model")
    assert own == pytest.approx(sum(each.device_seconds[0] for each in imported(Loop()).primitives), rel=1e-3)
    assert not any(
        each.collective.peer_wait_seconds
        for each in imported(slow, early, rank=1).primitives
        if each.collective
    )


def test_all_to_all_stays_with_a_warning(imported):
    trace = imported(LOOPS["all-to-all"])
    assert [each.collective.op for each in trace.primitives if each.collective and each.owner == "model"] == [
        "all-to-all"
    ]
    assert any("1 all-to-all" in each and "scaled to other links" in each for each in trace.warnings)


def test_shapes_give_batch_parameters_flops_and_the_loop(imported):
    trace = imported(Loop(loader=4000))
    assert (trace.batch, trace.input, trace.family, trace.parameter_count) == (16, "64", "mlp", 4 * 64 * 64)
    assert sum(each.flops for each in trace.primitives) == 3 * 4 * 2 * 16 * 64 * 64
    assert (trace.loop.optimizer, trace.loop.input_on, trace.loop.sync) == ("sgd", "host", "step")
    assert trace.loop.loader_ms_per_sample == pytest.approx(4 / 16, rel=0.01)
    ready = [tensor for each in trace.primitives if each.kind == "accumulate" for tensor in each.writes]
    assert ready == [each.gradient for each in reversed(trace.parameters)]


def test_without_shapes_it_says_what_is_missing_and_takes_flags(imported):
    bare = imported(Loop(shapes=False))
    assert (bare.batch, bare.batch_known, bare.parameters) == (1, False, ())
    assert sum("record_shapes=True" in each for each in bare.warnings) == 2
    model = load_builtin("resnet18")
    told = imported(Loop(shapes=False), batch=16, model=model)
    assert (told.batch, told.parameter_count, told.modules) == (16, model.parameter_count, model.modules)
    assert any("check --model" in each for each in told.warnings)
    assert [each.shape for each in told.tensors if each.role == "output"] == [(16, 1000)]


def test_ddp_copies_give_parameter_sizes_without_shapes(imported):
    trace = imported(Loop(shapes=False, world_size=2))
    assert [trace.tensors[each.tensor].elements for each in trace.parameters] == [64 * 64] * 4


def test_a_wrong_model_does_not_overrule_recorded_parameters(imported):
    trace = imported(Loop(), model=load_builtin("resnet18"))
    assert trace.parameter_count == 4 * 64 * 64
    assert any("are not those of resnet18" in each for each in trace.warnings)


def test_steps_are_found_without_marks(imported):
    measured = imported(Loop(marks=False)).measurements[0]
    assert (measured.steps, measured.step_seconds) == (5, pytest.approx(true_step(Loop()), rel=1e-3))


def test_micro_batches_share_their_parameters(imported):
    trace = imported(Loop(micro_batches=3))
    assert (trace.batch, len(trace.parameters)) == (48, 4)


@pytest.mark.parametrize(
    ("loops", "flags", "cause"),
    [
        ((Loop(), Loop()), {}, "second file of rank 0"),
        ((Loop(world_size=2), Loop(world_size=4, rank=1)), {}, "another number of GPUs"),
        ((Loop(),), {"rank": 3}, "Choose from 0"),
        ((Loop(),), {"batch": 0}, "--batch-per-gpu"),
    ],
)
def test_files_and_flags_that_do_not_fit_together_are_refused(imported, loops, flags, cause):
    with pytest.raises(InputError, match=cause):
        imported(*loops, **flags)
