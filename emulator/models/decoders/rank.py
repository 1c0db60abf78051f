"""One rank's share of a decoder, and the graph into which its step is written."""

from __future__ import annotations

from emulator.models.decoders.graph import Graph
from emulator.models.decoders.paths import paths_of
from emulator.models.decoders.spec import Decoder, Implementation, Split

_VOCAB_MULTIPLE = 128
"""Megatron's make_vocab_size_divisible_by, for each tensor rank."""


class Rank:
    def __init__(self, decoder: Decoder, implementation: Implementation, split: Split) -> None:
        self.decoder, self.implementation, self.split = decoder, implementation, split
        self.framework = implementation.framework
        self.graph = Graph(paths_of(decoder, self.framework), implementation.dtype)
        self.megatron = self.framework == "megatron"
        self.fused = implementation.kernels == "fused"
        self.drops = self.framework != "torchtitan"
        """Whether it applies the model's dropout; torchtitan's models have none."""
        self.sequence_parallel = split.sequence_parallel and split.tensor > 1
        self.tokens = implementation.length // split.context
        """Per sample, in attention and the MLP."""
        self.own_tokens = self.tokens // split.tensor if self.sequence_parallel else self.tokens
        """Per sample, in the residual stream."""
        self.heads = decoder.heads // split.tensor
        self.kv_heads = max(decoder.kv_heads // split.tensor, 1)
        multiple = _VOCAB_MULTIPLE if self.megatron else 1
        self.vocab = -(-decoder.vocab // (multiple * split.tensor)) * multiple
