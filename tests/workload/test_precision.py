"""with_precision against real autocast.

CUDA's rules run on fake CUDA tensors, forward only, since autograd wants a device. Backward is checked on the CPU,
with models on which the two sets of rules agree.
"""

from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from emulator.capture.meta.capture import capture
from emulator.capture.operators import describe
from emulator.costs.lifetimes import saved_tensors
from emulator.costs.table import ARITHMETIC, HOST_ONLY, table_of
from emulator.models.builtin import load_builtin
from emulator.models.decoders.names import named_trace
from emulator.trace.schema import DTYPE_BYTES, FLOATS
from emulator.transforms.casts import CAST
from emulator.transforms.precision import with_precision
from tests.strategies.models import Cnn, Transformer, loss_of, trace_of


class Eager(nn.Module):
    """Attention and GELU written out, as in GPT-2, with the norm after the sum, as in BERT."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.head = nn.Linear(width, 300)

    def forward(self, tokens):
        x = self.embed(tokens)
        for _ in range(2):  # the same weights twice, which autocast casts once
            weights = (self.query(x) @ self.key(x).transpose(1, 2)).softmax(-1)
            y = self.out(weights @ self.value(x))
            x = self.norm(x + 0.5 * y * (1 + torch.tanh(y + 0.04 * y.pow(3))))
        return self.head(x)

    def example(self, batch):
        return torch.zeros(batch, 48, dtype=torch.int64)


class Normed(Cnn):
    """A norm that is handed 16 bits, as in ConvNeXt."""

    def __init__(self):
        super().__init__()
        self.blocks[1].body[1] = nn.GroupNorm(4, 20)


class Operators(TorchDispatchMode):
    """Elements and width of the largest floating-point result of each operator that launches a kernel."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for work in describe(func, args, kwargs or {}, result) if func.namespace == "aten" else ():
            floats = [(each.numel(), each.element_size()) for each in work.writes if each.is_floating_point()]
            if floats and work.kind not in HOST_ONLY:
                self.results.append((CAST if work.name == CAST else work.kind, *max(floats)))
        return result


def results_of(trace, *phases):
    results = []
    for each in trace.primitives:
        written = [trace.tensors[tensor] for tensor in each.writes]
        floats = [
            (tensor.elements, DTYPE_BYTES[tensor.dtype]) for tensor in written if tensor.dtype in FLOATS
        ]
        if floats and each.phase in phases and each.kind not in HOST_ONLY:
            results.append((CAST if each.name == CAST else each.kind, *max(floats)))
    return results


def cuda_autocast_forward(build, batch):
    """The operators' results, and the bytes saved for backward besides weights, inputs and the model's output."""
    saved = {}

    def pack(tensor):
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    with FakeTensorMode(), torch.device("cuda"):
        model = build()
        example = model.example(batch)
        torch.set_autocast_enabled("cuda", True)  # torch.autocast itself gives up without a GPU
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), Operators() as seen:
                loss_of(output := model(example))
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()
        for each in (*model.parameters(), *model.buffers(), example, output):
            saved.pop(StorageWeakRef(each.untyped_storage()), None)
    return seen.results, sum(saved.values())


@pytest.mark.parametrize("build", [Cnn, Normed, Eager])
def test_forward_has_cudas_types_casts_and_saved_bytes(build):
    model = build()
    trace = with_precision(capture(model, model.example(16)), "amp")
    results, saved = cuda_autocast_forward(build, 16)
    assert Counter(results_of(trace, "forward", "loss")) == Counter(results)
    ours = sum(trace.tensors[each].bytes for each in saved_tensors(table_of(trace)))
    assert ours == pytest.approx(saved, rel=0.02)


@pytest.mark.parametrize("build", [Cnn, Transformer])
def test_backward_has_the_types_and_casts_of_real_autocast(build):
    model = build()
    trace = with_precision(capture(model, model.example(16), loss=torch.mean), "amp")
    with torch.autocast("cpu"):
        loss = model(model.example(16)).mean()
    with Operators() as seen:
        loss.backward()
    kinds = {CAST, "matmul", "convolution", "normalization"}
    ours, real = (
        Counter(r for r in each if r[0] in kinds) for each in (results_of(trace, "backward"), seen.results)
    )
    assert ours == real


@pytest.mark.parametrize("model", ["resnet18", "convnext_tiny", "bert-base", "gpt2", "llama-1b"])
def test_products_see_only_16_bits_and_weights_keep_32(model):
    trace = with_precision(named_trace(model) or load_builtin(model), "amp")
    read = {
        trace.tensors[i].dtype for each in trace.primitives if each.kind in ARITHMETIC for i in each.reads
    }
    assert read & FLOATS == {"fp16"}
    assert {each.dtype for each in trace.tensors if each.role in ("parameter", "gradient")} == {"fp32"}


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16), ("fp64", torch.double)]
)
def test_a_cast_model_has_the_sizes_that_module_to_gives(precision, dtype):
    trace, model = with_precision(trace_of(Cnn), precision), Cnn().to(dtype)
    ours = [trace.tensors[each.tensor].bytes for each in trace.parameters + trace.buffers]
    assert ours == [each.nbytes for each in (*model.parameters(), *model.buffers())]
