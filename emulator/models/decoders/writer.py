"""The graph into which a decoder's layers write their step, under the names that a framework gives them."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

from emulator.frameworks import framework_of
from emulator.frameworks.record import Layers
from emulator.graph.autograd import Dims, Graph, Value
from emulator.models.decoders.spec import Decoder, Implementation

# Each entry is part=name, and names a child of the module around it. A part with an empty name is no module, and
# one that is not listed is its own name. Where `qkv` or `gate_up` has a name, those projections are one matrix.
# Only Megatron has a module for core attention; the others get its name too, for selective recomputation.
_COMMON = """
    body= embedding= qkv= gate_up= act= rotary= embed_drop= attention_drop= mlp_drop= core=core_attention
    conv_bias=bias group_norm=norm
"""
_LAST = 1000
"""The place of a part that its framework does not list."""


@lru_cache(maxsize=64)
def _names_of(layers: Layers, fused: bool, own: str) -> dict[str, tuple[str, int]]:
    """By part, its name and its place. `own` holds an architecture's entries for transformers, which come last."""
    entries = f"{_COMMON} {layers.names} {layers.fused_names * fused} {own * layers.hub_code}".split()
    return {part: (name, place) for place, (part, name) in enumerate(entry.split("=") for entry in entries)}


class Writer(Graph):
    """It writes the whole model for one sample, so activations are (1, tokens, width)."""

    container = "ModuleList"

    def __init__(self, decoder: Decoder, implementation: Implementation) -> None:
        # Autocast's rewrite knows by the root's type that the loss upcasts the logits.
        super().__init__(implementation.dtype, "DecoderForCausalLM")
        self.decoder, self.implementation, self.tokens = decoder, implementation, implementation.length
        self.code = framework_of(implementation.framework, implementation.torch).layers
        self.fused = implementation.kernels == "fused"
        multiple = self.code.vocab_multiple * implementation.vocab_parts
        self.vocab = -(-decoder.vocab // multiple) * multiple
        self.shared: dict[Hashable, tuple[Value, ...]] = {}
        """What the model computes once for all of its blocks: masks and rotary tables."""
        self.notes: dict[str, None] = {}
        """What the layers assume, as warnings."""
        self.parts: dict[str, str] = {}
        """By the path of a module or a bare parameter, which part of the model it is."""
        self._names = _names_of(self.code, self.fused, decoder.names)

    def name(self, part: str) -> str:
        return self._names.get(part, (part,))[0]

    def part(
        self, part: str, kind: str, calls: int = 1, number: int | None = None, repeats: int = 1
    ) -> AbstractContextManager[None]:
        """Calls the part's module, if the framework has one for it. A `number` picks one of a list."""
        name, place = self._names.get(part, (part, _LAST))
        if not name:
            return nullcontext()
        name = name if number is None else f"{name}.{number}"
        self.parts[self.path(name)] = part
        return self.module(name, kind, calls, place, repeats)

    def bare_parameter(self, part: str, shape: Dims) -> Value:
        """A part that is a parameter of the current module."""
        self.parts[self.path(self.name(part))] = part
        return self.parameter(self.name(part), shape)
