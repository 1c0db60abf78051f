"""A shallow capture, unrolled, against the capture of the deep model itself."""

import pytest
from msgspec.structs import replace

from emulator.trace.file import check_trace
from emulator.trace.repeats import regrouped, unrolled, with_repeats
from emulator.transforms.precision import under_autocast
from emulator.transforms.recompute import with_recomputation

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, inner), nn.Linear(inner, 16)
        self.register_buffer("gain", torch.ones(16))

    def forward(self, x, mask, memory=None):
        x = x + self.down(self.up(self.norm(x) * mask).relu()) * self.gain
        return x if memory is None else x + self.norm(x) * memory


class Model(nn.Module):
    """Two kinds of block in an encoder, and a decoder that reads its output. The mask is as large as the stream."""

    def __init__(self, narrow, wide, decoding):
        super().__init__()
        self.source, self.target = nn.Linear(8, 16), nn.Linear(8, 16)
        self.encoder = nn.ModuleList([Block(24) for _ in range(narrow)] + [Block(40) for _ in range(wide)])
        self.decoder = nn.ModuleList([Block(32) for _ in range(decoding)])
        self.head = nn.Linear(16, 5)

    def forward(self, data):
        memory = self.source(data)
        mask = torch.ones_like(memory)
        for block in self.encoder:
            memory = block(memory, mask)
        x = self.target(data)
        for block in self.decoder:
            x = block(x, mask, memory)
        return self.head(x)


def captured(*depths):
    from emulator.capture.meta.capture import capture

    return capture(Model(*depths), input=8, batch=4)


def graph(trace):
    """The step with its tensors and primitives numbered as they come."""
    numbers, rows = {}, {primitive.id: row for row, primitive in enumerate(trace.primitives)}

    def named(tensors):
        return [(numbers.setdefault(tensor, len(numbers)), trace.tensors[tensor]) for tensor in tensors]

    steps = [
        (p.name, p.layer, p.flops, rows.get(p.partner), named(p.reads), named(p.writes))
        for p in trace.primitives
    ]
    weights = [
        (p.name, numbers.get(p.tensor), numbers.get(p.gradient)) for p in trace.parameters + trace.buffers
    ]
    return steps, weights, trace.modules


@pytest.fixture(scope="module")
def encoders():
    return with_repeats(captured(1, 1, 0), {"encoder.0": 2, "encoder.1": 3}), captured(2, 3, 0)


def test_unlike_blocks_unroll_to_the_deep_model(encoders):
    compact, deep = encoders
    check_trace(unrolled(compact))
    assert graph(unrolled(compact)) == graph(deep)
    assert compact.parameter_count == sum(weight.numel() for weight in Model(2, 3, 0).parameters())


def test_transforms_commute_with_unrolling(encoders):
    def changed(trace):
        blocks = frozenset(module.path for module in trace.modules if module.type == "Block")
        return with_recomputation(under_autocast(trace, "bf16"), blocks)

    def work(trace):
        steps, weights, _ = graph(trace)
        return [(*step[:3], sorted(step[4]), step[5]) for step in steps], weights

    compact, deep = encoders
    compact = regrouped(compact, {"encoder.0": (1, 1)})  # only the first block is handed a 16-bit stream
    assert work(unrolled(changed(compact))) == work(changed(deep))


def test_blocks_can_be_split_off_and_left_out(encoders):
    compact, deep = encoders
    split = regrouped(compact, {"encoder.2": (1, 2)})
    assert [(m.path, m.repeats) for m in split.modules if m.type == "Block"] == [
        ("encoder.0", 2),
        ("encoder.2", 1),
        ("encoder.3", 2),
    ]
    assert graph(unrolled(split)) == graph(deep)
    assert graph(unrolled(with_repeats(compact, {"encoder.2": 0}))) == graph(captured(2, 0, 0))


def test_an_encoders_output_stays_shared_and_its_gradients_are_summed():
    made, deep = unrolled(with_repeats(captured(1, 0, 1), {"decoder.0": 3})), captured(1, 0, 3)
    forward = [
        replace(t, primitives=tuple(p for p in t.primitives if p.phase == "forward")) for t in (made, deep)
    ]
    assert graph(forward[0])[0] == graph(forward[1])[0]
    names = [sorted(p.name.rstrip("_") for p in trace.primitives) for trace in (made, deep)]
    assert names[0] == names[1]
