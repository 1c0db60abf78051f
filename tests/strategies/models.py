"""Small real models, and the ways from a model or a scenario to what the simulator does with it."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from emulator.capture.meta.capture import capture
from tests.strategies.jobs import job_of as job_of


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        return functional.relu(x + self.body(x))


class Cnn(nn.Module):
    """Its widths do not divide by 8, so shards need padding."""

    def __init__(self, width=20, depth=3):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))

    def example(self, batch):
        return torch.ones(batch, 3, 4, 4)


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.before(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


class Transformer(nn.Module):
    """A language model whose head is tied to its embedding."""

    def __init__(self, width=32, depth=3, words=101, length=8):
        super().__init__()
        self.length = length
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.Sequential(*(Attending(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))

    def example(self, batch):
        return torch.zeros(batch, self.length, dtype=torch.int64)


def frozen_cnn(**sizes):
    """Fine-tuning: backward stops before it reaches the first block."""
    model = Cnn(**sizes)
    nn.ModuleList([model.stem, model.blocks[0]]).requires_grad_(False)
    return model


def cnn_with_unused_layer(**sizes):
    model = Cnn(**sizes)
    model.unused = nn.Linear(30, 30)
    return model


def sharded(model, strategy="fsdp", sharding="full", mixed_precision=False, units=None):
    """Wraps each block, or `units` innermost first, and then the root, over 8 ranks in nodes of 4."""
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this release of torch has no public fully_shard")
    shape = {"replicate": 2, "shard": 4} if sharding == "hybrid" else {"shard": 8}
    options = {
        "mesh": init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape)),
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16 if mixed_precision else None),
    }
    for norm in model.modules():
        if mixed_precision and isinstance(norm, nn.BatchNorm2d):  # the CPU's kernel cannot mix types
            norm.running_mean, norm.running_var = norm.running_mean.bfloat16(), norm.running_var.bfloat16()
    if strategy == "zero2":
        options["reshard_after_forward"] = False
    for module in (*(model.blocks if units is None else map(model.get_submodule, units)), model):
        fsdp.fully_shard(module, **options)
    return model


def loss_of(scores):
    scores = scores.flatten(0, -2)
    return functional.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.int64))


@cache
def trace_of(build, **sizes):
    model = build(**sizes)
    return capture(model, model.example(2))
