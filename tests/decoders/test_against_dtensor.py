"""Tensor parallelism's collectives against PyTorch's own, as rank 0 of a fake process group."""

import re
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from emulator.capture.operators import tensors_in
from emulator.models.decoders.spec import Implementation
from emulator.parallel.split import Split
from emulator.transforms.freeze import with_frozen
from emulator.transforms.recipe import Recipe, prepared
from tests.decoders.small import collectives, config_of, decoder_of, listed_trace, real_model
from tests.oracles.fake_ranks import fake_ranks

RANKS, LENGTH = 2, 24
CONFIG = config_of("llama")
OPS = {"all_reduce": "allreduce", "all_gather": "allgather", "reduce_scatter": "reduce-scatter"}


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:  # it lowers itself to local operators and collectives first
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for op in (
            op for part, op in OPS.items() if "c10d_functional" in func.namespace and part in func.__name__
        ):
            size = max(each.nbytes for each in tensors_in([args, result]))
            self.sent.append(
                (op, size, torch.distributed.distributed_c10d._resolve_process_group(args[-1]).size())
            )
        return result


def real_collectives(loss_of, context=nullcontext):
    with Log() as log, context():
        loss = loss_of(torch.zeros(1, LENGTH, dtype=torch.int64))
        forward = len(log.sent)
        loss.backward()
    return log.sent[:forward], log.sent[forward:]


def our_collectives(framework, change=lambda trace: trace, **split):
    implementation = Implementation(length=LENGTH, framework=framework, dtype="fp32")
    trace = change(listed_trace(decoder_of(CONFIG), implementation, Split(tensor=RANKS, **split)))
    assert {each.axis for each in collectives(trace)} == {"tensor"}
    forward, backward = (
        collectives(trace, "forward") + collectives(trace, "loss"),
        collectives(trace, "backward"),
    )
    return tuple([(each.op, each.bytes, each.ranks) for each in sent] for sent in (forward, backward))


def train_only(model, pattern):
    for name, each in model.named_parameters():
        each.requires_grad_(bool(re.search(pattern, name)))


def training_only(pattern):
    return lambda trace: with_frozen(
        trace, frozenset(each.name for each in trace.parameters if not re.search(pattern, each.name))
    )


def with_lora(framework):
    """Adapters on q and v need the gradients of the same activations as those layers' own weights."""
    return lambda trace: prepared(trace, Recipe(framework=framework, tuning="lora"))


@pytest.mark.parametrize(
    ("trained", "change"),
    [
        *((each, training_only(each)) for each in ("", r"layers\.1\.", "lm_head", "embed", "0.mlp.up")),
        ("[qv]_proj", with_lora("transformers")),
    ],
)
def test_the_plan_of_transformers(trained, change):
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    model = real_model(CONFIG, "cpu")
    with fake_ranks(2 * RANKS):
        mesh = init_device_mesh("cpu", (2, RANKS), mesh_dim_names=("dp", "tp"))["tp"]
        for path, module in model.named_modules():
            pattern = ".".join("*" if each.isdigit() else each for each in path.split("."))
            if style := ALL_PARALLEL_STYLES.get(model.tp_plan.get(pattern)):
                style.shard_param(module, "weight", mesh, config=model.config)
                style.install_forward(module, mesh, config=model.config)
        train_only(model, trained)
        real = real_collectives(lambda ids: model(input_ids=ids, labels=ids).loss)
    assert our_collectives("transformers", change) == real


class Attention(nn.Module):
    def __init__(self, real):
        super().__init__()
        self.q, self.k, self.v, self.o = real.q_proj, real.k_proj, real.v_proj, real.o_proj

    def forward(self, x):
        heads = (each(x).unflatten(-1, (-1, 16)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.o(
            functional.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(1, 2).flatten(2)
        )


class Block(nn.Module):
    def __init__(self, real):
        super().__init__()
        self.attention, self.mlp = Attention(real.self_attn), real.mlp
        self.first, self.second = nn.RMSNorm(64), nn.RMSNorm(64)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def titan_like(mesh, sequence_parallel):
    """Parallelised with the styles that torchtitan uses for Llama."""
    real, stream = real_model(CONFIG, "cpu"), Shard(1) if sequence_parallel else Replicate()
    blocks = nn.Sequential(*map(Block, real.model.layers))
    model = nn.Sequential(real.model.embed_tokens, blocks, nn.RMSNorm(64), real.lm_head)
    plan = {
        "0": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "3": styles.ColwiseParallel(input_layouts=stream, output_layouts=Shard(-1), use_local_output=False),
    }
    for half in ("attention", "mlp"):
        plan[f"1.*.{half}"] = styles.PrepareModuleInput(
            input_layouts=stream, desired_input_layouts=Replicate()
        )
    for path in ("attention.q", "attention.k", "attention.v", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"1.*.{path}"] = styles.ColwiseParallel()
    for path in ("attention.o", "mlp.down_proj"):
        plan[f"1.*.{path}"] = styles.RowwiseParallel(output_layouts=stream)
    for path in ("1.*.first", "1.*.second", "2") if sequence_parallel else ():
        plan[path] = styles.SequenceParallel(use_local_output=True)
    return styles.parallelize_module(model, mesh, plan, src_data_rank=None)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(
    ("trained", "change"),
    [
        ("", training_only("")),
        (r"^1\.1\.", training_only(r"layers\.1\.")),
        (r"attention\.[qv]", with_lora("torchtitan")),
    ],
)
def test_dtensor_under_fsdp(sequence_parallel, trained, change):
    """FSDP sums the norms' partial gradients. Its own collectives do not go through the functional operators."""
    from torch.distributed.fsdp import fully_shard

    with fake_ranks(4 * RANKS):
        mesh = init_device_mesh("cpu", (4, RANKS), mesh_dim_names=("dp", "tp"))
        model = titan_like(mesh["tp"], sequence_parallel)
        train_only(model, trained)
        fully_shard(model, mesh=mesh["dp"])
        real = real_collectives(
            lambda ids: functional.cross_entropy(model(ids)[0], ids[0]), styles.loss_parallel
        )
    real = [[each for each in sent if each[2] == RANKS] for sent in real]
    forward, backward = our_collectives("torchtitan", change, sequence_parallel=sequence_parallel)
    assert forward == real[0]
    assert Counter(backward) == Counter(real[1])
