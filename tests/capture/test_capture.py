"""Capture on the meta device, against autograd and torch's FLOP counter running the same model for real."""

import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from emulator.capture.meta.capture import capture
from emulator.common.errors import InputError
from emulator.models.configs import local_config
from emulator.trace.file import check_trace, read_trace
from emulator.transforms.freeze import with_frozen
from emulator.transforms.precision import with_precision
from tests.capture.models import Text, flops, saved_bytes, scaled, small_cnn


def frozen_convolutions():
    """Nothing else saves what the later three read, and the last still trains its bias."""
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3) for _ in range(4)))
    model[1:].requires_grad_(False)
    model[3].bias.requires_grad_()
    return model


class Gathers(nn.Conv2d):
    """Backward needs only the shape of what it picks from, and autograd saves all of that."""

    def forward(self, images):
        return super().forward(images).gather(1, torch.zeros_like(images[:, :1], dtype=torch.int64))


@pytest.mark.parametrize("make", [small_cnn, frozen_convolutions, lambda: Gathers(3, 8, 1)])
def test_saved_bytes_and_flops_match_a_real_run(make):
    model, images = make(), torch.randn(4, 3, 16, 16)
    own = {each.untyped_storage().data_ptr() for each in model.state_dict().values()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = model(images).sum()
        loss.backward()
    trace = capture(model, images, loss=torch.sum)
    check_trace(trace)
    assert saved_bytes(trace) == sum(size for key, size in saved.items() if key not in own)
    assert flops(trace) == counter.get_total_flops()


@pytest.mark.parametrize(("dtype", "copies"), [(torch.bfloat16, 2), (torch.float32, 1)])
def test_attention_in_16_bits_lays_its_result_out_like_its_queries(dtype, copies):
    """Whisper makes its heads contiguous, and on an H200 then had to copy the result back."""

    class Attends(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).unflatten(-1, (2, 8)).transpose(1, 2).contiguous()
            return nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)

    trace = capture(Attends(16, 16, dtype=dtype), torch.ones(2, 6, 16, dtype=dtype), loss=torch.sum)
    assert sum(row.name == "aten::clone" and row.phase == "forward" for row in trace.primitives) == copies


def test_gradients_become_ready_in_autograds_order():
    model, order = Text(), []
    for name, each in model.named_parameters():
        each.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    tokens = torch.ones(2, 12, dtype=torch.int64)
    model(tokens).sum().backward()
    trace = capture(model, tokens)
    names = {each.gradient: each.name for each in trace.parameters}
    assert [names[p.writes[0]] for p in trace.primitives if p.kind == "accumulate"] == order
    assert order[-1] == "embedding.weight"
    written = {i for p in trace.primitives if p.kind != "accumulate" for i in p.writes}
    assert set(names) <= written


@pytest.mark.parametrize(
    ("make", "small", "large", "ratio"), [(small_cnn, "3x16x16", "3x48x48", 9), (Text, "seq:12", "seq:60", 5)]
)
def test_rescaling_gives_what_capturing_at_that_size_does(make, small, large, ratio):
    trace, other = capture(make(), input=small, batch=2), capture(make(), input=large, batch=14)
    assert scaled(trace, 7, ratio) == pytest.approx(scaled(other, 1, 1), rel=1e-9)


def test_attention_and_dropout_are_fused_as_on_cuda():
    trace = capture(Text(dropout=0.1), input="seq:20", batch=3)
    assert [p.scale for p in trace.primitives if p.kind == "attention"] == [(1, 2), (1, 2)]
    assert all(each.shape[-2:] != (20, 20) for each in trace.tensors)
    masks = [p.reads[1] for p in trace.primitives if p.name == "aten::native_dropout_backward"]
    assert [trace.tensors[each].dtype for each in masks] == ["bool"] * 3
    assert trace.family == "transformer"


def test_an_lstm_is_one_primitive_each_way():
    model = nn.LSTM(8, 16, num_layers=2, bidirectional=True, batch_first=True)
    trace = capture(model, torch.randn(4, 10, 8))
    forward, backward = (p for p in trace.primitives if p.kind == "recurrent")
    assert forward.flops == 2 * 4 * 10 * 2 * (64 * (8 + 16) + 64 * (32 + 16))
    assert (backward.partner, backward.scale, trace.input) == (forward.id, (1, 1), "seq:10")
    assert all(each.gradient is not None for each in trace.parameters)


def test_a_packed_sequence_is_fused_too():
    class Packed(nn.GRU):
        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(x, [3] * len(x), batch_first=True)
            return super().forward(packed)[1][0]

    trace = capture(Packed(8, 16), torch.randn(4, 10, 8))
    assert flops(trace, "forward") == 2 * 4 * 3 * 48 * (8 + 16)


def test_a_convolution_passes_channels_last_on():
    class Permuting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.permute(0, 3, 1, 2))

    trace = capture(Permuting(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)), input="8x8x3")
    read = [trace.tensors[p.reads[0]] for p in trace.primitives if p.convolution and p.phase == "forward"]
    assert [each.layout for each in read] == ["channels-last"] * 2


def test_a_grouped_convolutions_backward_costs_twice_its_forward():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, groups=32))
    model[0].weight.requires_grad_(False)
    trace = capture(model, input="32x8x8", batch=2)
    first, grouped, data, weight = (p for p in trace.primitives if p.convolution)
    assert (first.layer, data.partner, weight.partner) == ("0", grouped.id, grouped.id)
    assert data.flops == weight.flops == grouped.flops == 2 * 2 * 32 * 36 * 9
    assert trace.parameters[0].gradient is None


def test_the_model_and_torch_are_left_as_they_were():
    model, calls = Text(dropout=0.5).eval(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        capture(model, input="seq:8")
    assert not calls and not model.training and torch.equal(random, torch.get_rng_state())
    assert all(torch.equal(before[name], each) for name, each in model.state_dict().items())
    assert all(each.grad is None for each in model.parameters())
    dropped = nn.functional.dropout(torch.ones(2, device="meta", requires_grad=True))
    assert "Native" not in dropped.grad_fn.name()


class Branching(nn.Linear):
    def forward(self, x, mask):
        y = super().forward(x)
        return (y if mask.all() else y.tanh()).sum() * (2 if self.peek and y.max() > 0 else 1)


@pytest.mark.parametrize(("fill", "peek"), [(0, False), (1, False), (1, True)])
def test_masks_keep_their_values_and_a_guess_is_reported(fill, peek):
    model = Branching(4, 4)
    model.peek = peek
    trace = capture(model, {"x": torch.randn(2, 4), "mask": torch.full((2, 4), fill)})
    assert any(p.name == "aten::tanh" for p in trace.primitives) == (not fill)
    assert sum(p.kind == "sync" for p in trace.primitives) == 1 + peek
    assert bool(trace.warnings) == peek
    assert trace.loop.loss_in_model


def test_a_model_of_one_size_says_that_other_sizes_are_assumed():
    trace = capture(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)), input="3x8x8")
    assert "accepts only inputs of 3x8x8" in trace.warnings[0]


class Adapted(nn.Module):
    """Frozen bf16 weights with an fp32 adapter, and a layer that forward never calls."""

    def __init__(self, casts=True):
        super().__init__()
        self.base, self.casts = nn.Linear(8, 16).bfloat16().requires_grad_(False), casts
        self.adapter, self.spare = nn.Linear(8, 1), nn.Linear(2, 2, bias=False)
        self.norm = nn.Conv1d(16, 16, 1, dtype=torch.bfloat16)

    def forward(self, x):
        y = self.base(x) + self.adapter(x.float() if self.casts else x)
        return self.norm((y.bfloat16() if self.casts else y)[..., None])


def test_a_model_keeps_its_own_types_and_shows_its_unused_parameters():
    model = Adapted()
    trace = capture(model, input=8)
    check_trace(trace)
    assert [trace.tensors[p.tensor].bytes for p in trace.parameters] == [p.nbytes for p in model.parameters()]
    assert trace.precision == "bf16"
    assert [p.name for p in trace.parameters if p.unused] == ["spare.weight"]
    assert with_precision(trace, "bf16").tensors == trace.tensors
    assert not any(p.unused for p in with_frozen(trace, frozenset({"spare.weight"})).parameters)


def test_a_model_that_needs_autocast_is_captured_in_fp32_and_says_so():
    trace = capture(Adapted(casts=False), input=8)
    assert trace.precision is None and "captured in fp32" in trace.warnings[0]


FACTORIES = """
import torch
print("chatter")
def build(): return torch.nn.Sequential(torch.nn.Linear(6, 5))
def conv(): return torch.nn.Conv2d(3, 4, 3)
def pair(): return conv(), torch.randn(5, 3, 9, 9)
def number(): return 3
def broken(): raise KeyError("oops")
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(FACTORIES)


def test_the_command_captures_a_factory_and_keeps_an_existing_file(cli, factories):
    assert cli("trace", "capture", "m.py:pair", "--json").json
    trace = read_trace("pair.json.gz")
    assert (trace.batch, trace.input, trace.parameter_count) == (5, "3x9x9", 112)
    assert "--force" in cli("trace", "capture", "m.py:pair").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet18"], "torchvision:NAME"),
        (["gone.py:build"], "cannot be read"),
        (["m.py:biuld"], "Did you mean 'build'"),
        (["m.py:number"], "returned int"),
        (["m.py:broken"], "oops"),
        (["m.py:conv"], "--input"),
        (["m.py:conv", "--input", "5x9x9"], "failed on inputs of 5x9x9"),
        (["m.py:conv", "--input", "big"], "--input: "),
        (["transformers:someone/model"], "Check the name and the connection"),
    ],
)
def test_bad_models_get_a_message(cli, factories, arguments, message):
    outcome = cli("trace", "capture", *arguments)
    assert outcome.status == 2 and message in outcome.err


def test_a_transformers_config_cannot_bring_code(tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    settings = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16}
    settings |= {"attn_implementation": "no-such-kernel", "auto_map": {"AutoModel": "missing.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    trace = capture(f"transformers:{tmp_path}")
    assert (trace.name, trace.input) == ("gpt2", "seq:16")
    assert any(p.kind == "attention" for p in trace.primitives)


@pytest.mark.parametrize(("layers", "message"), [(10**9, "past the limit"), ("n/a", "cannot build it")])
def test_a_bad_layer_count_is_refused(tmp_path, layers, message):
    pytest.importorskip("transformers", reason="transformers is not installed")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": layers}))
    with pytest.raises(InputError, match=message):
        capture(f"transformers:{tmp_path}")


@settings(max_examples=50)
@given(
    st.binary(max_size=40)
    | st.builds(lambda v: json.dumps({"model_type": v}).encode(), st.none() | st.text())
)
def test_any_config_gives_settings_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "config.json"
    path.write_bytes(content)
    try:
        assert isinstance(local_config(str(path)).settings["model_type"], str)
    except InputError as error:
        assert error.where == str(path)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, mask: x[mask],
        lambda x, mask: x.masked_select(mask[..., None]).view(-1, 4),
        lambda x, mask: x.flatten(0, 1)[mask.flatten().nonzero()[:, 0]],
    ],
)
def test_labels_decide_how_many_rows_are_picked(pick):
    class Picking(nn.Sequential):
        def forward(self, x, labels):
            return self[1](pick(self[0](x), labels >= 0))

    labels = torch.tensor([[1, -100, 2], [-100, -100, 0]])
    trace = capture(Picking(nn.Linear(4, 4), nn.Linear(4, 7)), (torch.ones(2, 3, 4), labels))
    assert flops(trace, "forward") == 2 * (6 * 4 * 4 + 3 * 4 * 7)
    assert "picks elements by a mask" in trace.warnings[0]


class InChunks(nn.Linear):
    def forward(self, x):
        return torch.cat([chunk.tanh() for chunk in super().forward(x).split(8)])


@pytest.mark.parametrize("batch", [8, 16])
def test_work_that_a_model_does_in_chunks_grows_with_the_batch(batch):
    trace = capture(InChunks(4, 4), torch.zeros(batch, 4))
    rows = [row for row in trace.primitives if "tanh" in row.name]
    assert {(row.scale[0], trace.tensors[row.writes[0]].scale[0]) for row in rows} == {(1, 1)}
