"""One rank's share of a decoder, and the graph into which its step is written."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

from emulator.frameworks import framework_of
from emulator.models.decoders.paths import names_of
from emulator.models.decoders.spec import Decoder, Implementation, Split
from emulator.models.graph import Graph, Value

_LAST = 1000
"""The place of a part that its framework does not list."""


class Rank:
    def __init__(self, decoder: Decoder, implementation: Implementation, split: Split) -> None:
        self.decoder, self.implementation, self.split = decoder, implementation, split
        self.code = framework_of(implementation.framework, implementation.torch).layers
        self.fused = implementation.kernels == "fused"
        self._names = names_of(self.code, self.fused, decoder.names)
        # Autocast's rewrite knows by the root's type that the loss upcasts the logits.
        self.graph = Graph(implementation.dtype, "DecoderForCausalLM")
        self.shared: dict[Hashable, tuple[Value, ...]] = {}
        """What the model computes once for all of its blocks: masks and rotary tables."""
        self.notes: dict[str, None] = {}
        """What the layers assume, as warnings."""
        self.sequence_parallel = split.sequence_parallel and split.tensor > 1
        self.tokens = implementation.length // split.context
        """Per sample, in attention and the MLP. Activations are (1, tokens, width)."""
        self.own_tokens = self.tokens // split.tensor if self.sequence_parallel else self.tokens
        """Per sample, in the residual stream."""
        self.heads = decoder.heads // split.tensor
        self.kv_heads = max(decoder.kv_heads // split.tensor, 1)
        multiple = self.code.vocab_multiple
        self.vocab = -(-decoder.vocab // (multiple * split.tensor)) * multiple

    def name(self, part: str) -> str:
        return self._names.get(part, (part,))[0]

    def module(
        self, part: str, kind: str, calls: int = 1, number: int | None = None, repeats: int = 1
    ) -> AbstractContextManager[None]:
        """It does nothing if the framework has no module for this part. A `number` picks one of a list."""
        name, place = self._names.get(part, (part, _LAST))
        name = name if number is None else f"{name}.{number}"
        return self.graph.module(name, kind, calls, place, repeats) if name else nullcontext()
