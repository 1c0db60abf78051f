"""The built-in traces and the families, against published figures."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator.common.errors import InputError
from emulator.models.builtin import builtin_index, builtin_names, load_builtin
from emulator.models.decoders.names import named_trace
from emulator.models.families import FAMILIES, family_trace
from emulator.trace.file import check_trace
from emulator.trace.inputs import parse_input
from tests.capture.models import flops, saved_bytes, scaled


@pytest.mark.parametrize("make", [lambda: load_builtin("ResNet-50"), lambda: family_trace("cnn", 25_557_032)])
def test_resnet50_has_its_known_figures(make):
    trace = make()
    assert (len(trace.modules), len(trace.parameters), trace.parameter_count) == (151, 161, 25_557_032)
    assert flops(trace, "forward") / trace.batch == pytest.approx(8.18e9, rel=1e-3)
    assert flops(trace, "backward") / trace.batch == pytest.approx(16.12e9, rel=1e-3)
    assert saved_bytes(trace) / trace.batch == pytest.approx(85.9e6, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("bert-base", 108_893_186),
        ("resnet18-cifar", 11_173_962),
    ],
)
def test_parameter_counts_are_the_published_ones(name, count):
    assert load_builtin(name).parameter_count == count


def test_the_index_describes_every_trace():
    assert sorted(each.name for each in builtin_index()) == builtin_names()
    for each in builtin_index():
        trace = load_builtin(each.name)
        assert msgspec.structs.astuple(each)[:5] == (
            trace.name,
            trace.family,
            trace.parameter_count,
            trace.input,
            trace.batch,
        )
        assert not trace.warnings
        assert sum(p.kind == "accumulate" for p in trace.primitives) == sum(
            weight.gradient is not None for weight in trace.parameters
        )
        assert not any(weight.unused for weight in trace.parameters)


@pytest.mark.parametrize(("typed", "meant"), [("resnet5", "resnet50"), ("transfomer", "transformer")])
def test_a_misspelt_name_gets_the_nearest(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean '{meant}'"):
        load_builtin(typed)


def test_a_vision_transformer_rescales_to_its_published_cost_at_384_pixels():
    trace = load_builtin("vit_b_16")
    growth = scaled(trace, 1, (384 / 224) ** 2)[0] / flops(trace)
    assert growth == pytest.approx(55.48 / 17.56, rel=0.02)  # GFLOPS in torchvision's weight metadata


def test_a_recipe_rebuilds_its_trace():
    pytest.importorskip("torchvision", reason="torchvision is not installed")
    from tools.build_traces import build, read_recipes

    recipes = read_recipes()
    assert sorted(recipes) == builtin_names()
    built, shipped = build("resnet18-cifar", recipes["resnet18-cifar"]), load_builtin("resnet18-cifar")
    assert (flops(built), saved_bytes(built), built.modules) == (
        flops(shipped),
        saved_bytes(shipped),
        shipped.modules,
    )
    if built.versions == shipped.versions:
        assert msgspec.json.encode(built) == msgspec.json.encode(shipped)


def test_the_transformer_family_costs_what_gpt2_does_and_finishes_with_its_embedding():
    gpt2 = named_trace("gpt2")
    trace = family_trace("transformer", gpt2.parameter_count, None, None, parse_input(gpt2.input))
    assert flops(trace) / trace.batch == pytest.approx(flops(gpt2) / gpt2.batch, rel=0.03)
    assert [p.layer for p in trace.primitives if p.kind == "accumulate"][-1] == "embedding"
    longer = family_trace("transformer", gpt2.parameter_count, None, None, parse_input("seq:4096"))
    assert scaled(trace, 1, 4) == pytest.approx(scaled(longer, 1, 1))


def test_embedding_params_and_modules_shape_a_family():
    trace = family_trace("transformer", 191_950_298, 137_080_320, 200, parse_input("seq:192"))
    assert trace.tensors[trace.parameters[0].tensor].elements == pytest.approx(137_080_320, rel=1e-4)
    assert len(trace.modules) == 200


@settings(max_examples=200)
@given(
    st.sampled_from(FAMILIES),
    st.integers(0, 10**4) | st.integers(10**4, 10**10),
    st.none() | st.integers(0, 10**8),
    st.none() | st.integers(1, 300),
    st.none() | st.sampled_from(["2", "784", "seq:1", "seq:50", "3x224x224", "1x5x5", "8x100", "1x9x9x9"]),
)
def test_a_family_has_exactly_its_parameters_or_says_why_not(family, params, embedding, modules, sample):
    try:
        trace = family_trace(family, params, embedding, modules, sample and parse_input(sample))
    except InputError as error:
        assert params < 10**6 or embedding or "cannot take inputs" in str(error)
        return
    check_trace(trace)
    assert trace.parameter_count == params
    ready = [p.writes[0] for p in trace.primitives if p.kind == "accumulate"]
    assert sorted(ready) == sorted(each.gradient for each in trace.parameters)
