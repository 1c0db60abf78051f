"""A small vision transformer with separate projections, which DTensor can divide as well."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

from emulator.capture.meta.capture import capture

BATCH, WIDTH, HEAD, PATCHES = 3, 32, 8, 4
IMAGE = (3, 8, 8)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.o(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(functional.gelu(self.up(self.second(x))))


class Vit(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2).contiguous()
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


@cache
def vit(depth=4):
    return capture(Vit(depth), torch.zeros(BATCH, *IMAGE))


def work(trace, phase=None):
    rows = (row for row in trace.primitives if phase in (None, row.phase))
    return sum(row.flops * trace.copies_of(row.layer) for row in rows)


def config(model_type, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"model_type": model_type, "num_hidden_layers": 8, **sizes, **tokens, **settings}
