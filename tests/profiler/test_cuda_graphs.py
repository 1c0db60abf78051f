"""Profiles of steps that replay CUDA graphs: one launch, and many kernels with no operator of their own."""

from dataclasses import replace

import pytest

import emulator
from emulator.capture.profiler.importer import import_profile
from emulator.capture.profiler.operators import kind_of
from emulator.common.errors import InputError
from tests.profiler.synthetic import Loop

LAUNCHES = ("cudaGraphLaunch", "cuGraphLaunch", "hipGraphLaunch")


@pytest.fixture
def imported(tmp_path):
    return lambda loop: import_profile([loop.write(tmp_path / "profile.json")])


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("graphs", ["compiled", "callables"])
def test_graphed_passes_are_recognised_and_take_their_recorded_time(imported, graphs, launch):
    loop = Loop(graphs=graphs, graph_launch=launch)
    p = emulator.predict(trace=(trace := imported(loop)))
    assert (p.scenario["compile"], p.parameters) == ("cuda-graphs", loop.layers * loop.width**2)
    forward = loop.layers * loop.kernel * 1e-6
    seconds = [p.phases[each].seconds for each in ("forward", "backward")]
    assert seconds == pytest.approx([forward, 2 * forward], rel=0.05)
    with pytest.raises(InputError, match=r"without torch\.compile or CUDA graphs"):
        emulator.predict(trace=trace, compile="no")


@pytest.mark.parametrize("graphs", ["compiled", "callables"])
def test_each_kernel_of_a_graph_keeps_its_kind(imported, graphs):
    loop = Loop(graphs=graphs, gemm="sm80_xmma_fprop_implicit_gemm_bf16bf16_bf16f32")
    trace = imported(loop)
    assert (trace.family, trace.precision) == ("cnn", "bf16-mixed")
    convolving = sum(each.device_seconds[0] for each in trace.primitives if each.kind == "convolution")
    assert convolving == pytest.approx(3 * loop.layers * 0.75 * loop.kernel * 1e-6)
    assert imported(replace(loop, gemm="ampere_sgemm_128x64_tn")).family == "mlp"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("triton_poi_fused_convolution_relu_0", "elementwise"),
        ("triton_per_fused__scaled_dot_product_flash_attention_add_1", "reduction"),
        ("triton_tem_fused_addmm_2", "matmul"),
    ],
)
def test_inductors_loops_are_not_the_operators_that_they_are_named_after(imported, name, kind):
    trace = imported(Loop(graphs="compiled", gemm=name))
    assert {each.kind for each in trace.primitives if each.device_seconds[0] > 1e-4} == {kind, "elementwise"}
    assert kind_of(name) == kind


def test_a_graph_of_the_optimizer_alone_leaves_the_model_eager(imported):
    trace = imported(Loop(graphs="optimizer", optimizer=500))
    assert trace.loop.compile is None
    assert emulator.predict(trace=trace).phases["optimizer"].seconds == pytest.approx(5e-4, rel=0.05)


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_graph_of_the_whole_step_is_refused(imported, launch):
    with pytest.raises(InputError, match="with graphs turned off"):
        imported(Loop(graphs="step", graph_launch=launch))
