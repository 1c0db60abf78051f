"""What decides a decoder's trace: its blocks, and whose code runs them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from msgspec import Struct

from emulator.frameworks import CURRENT_TORCH, Version
from emulator.models.quantized import Stored
from emulator.trace.schema import Dtype

if TYPE_CHECKING:
    from emulator.graph.autograd import Value
    from emulator.models.decoders.writer import Writer

Objective = Literal["lm", "dpo"]
Attention = Literal["flash", "unfused"]
Kernels = Literal["eager", "fused"]
Activation = Literal["silu", "gelu", "gelu_new", "relu", "relu2", "clamped"]
"""`gelu_new` is GPT-2's, which transformers spells out in eight operators. `clamped` is gpt-oss's SwiGLU."""
Norm = Literal["layer", "rms", "wide", "centered"]
"""An RMSNorm applies its weight in the model's type, or in fp32 (`wide`), or there as 1 + weight (`centered`)."""
Shape = Mapping[str, int | bool]
"""Sizes by the names of the scenario's fields."""
Release = tuple[int, int]
LATEST: Release = (5, 27)
"""The last release of transformers that the layers were held against."""


class Layer(Struct, frozen=True):
    """A branch of the residual stream, which follows a norm."""

    half: ClassVar[str] = "attention"
    """It names the norms around the layer: `attention` or `mlp`."""
    recurrent: ClassVar[bool] = False
    """Whether it carries a state along the sequence."""

    def prepare(self, g: Writer) -> None:
        """Makes what the model computes once for all such layers."""

    def sizes(self, decoder: Decoder) -> dict[str, int]:
        """What a tensor degree must divide, beside the decoder's heads, by how a message names it."""
        return {}

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value | None]:
        """Its result, and any bias that is still to be added."""
        raise NotImplementedError


Block = tuple[Layer, ...]


class ModelDefaults(Struct, frozen=True):
    """The default batch of a named model that is trained as any other module is: in fp32, under DataParallel."""

    batch: int


class Decoder(Struct, frozen=True, kw_only=True, dict=True):
    name: str
    blocks: tuple[Block, ...]
    """One of each kind."""
    pattern: bytes
    """For each layer of the model, which of `blocks` it is."""
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    """In a mixture of experts, one expert's width."""
    vocab: int
    tied: bool
    experts: int = 0
    top_k: int = 0
    expert_groups: tuple[int, int] = (1, 1)
    """The groups of neighbouring experts that a token may use, and how many there are."""
    mtp: int = 0
    """Further tokens that are predicted, each by one more block like the last."""
    norm: Norm = "rms"
    activation: Activation = "silu"
    gated: bool = True
    """Whether an MLP has three matrices, not two."""
    extra_norms: bool = False
    """The result of each layer is normalised too."""
    scaled_embedding: bool = False
    logit_cap: bool = False
    positions: int = 0
    """Rows in the table of learned positions, if there is one."""
    residual_dropout: bool = False
    embedding_dropout: bool = False
    names: str = ""
    """What transformers calls the parts, where that is not as in Llama. See writer.py."""
    unfused_since: Release | None = None
    """From this release on, transformers runs the model with unfused attention by default."""
    tower: int = 0
    """The parameters of a vision tower, which is idle."""
    stored: Stored | None = None
    habits: ModelDefaults | None = None
    warnings: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.pattern)

    @cached_property
    def runs(self) -> list[tuple[Block, list[int]]]:
        """The blocks that a trace lists, each with the layers that it stands for, since their order costs nothing.

        Blocks before the first attention are listed apart: backward stops short of them if only attention trains.
        """
        attends = [
            any(own.half == "attention" and not own.recurrent for own in block) for block in self.blocks
        ]
        start = next((layer for layer, kind in enumerate(self.pattern) if attends[kind]), 0)
        runs = defaultdict(list)
        for layer, kind in enumerate(self.pattern):
            runs[layer < start, kind].append(layer)
        return [(self.blocks[kind], layers) for (_, kind), layers in runs.items()]

    @cached_property
    def places(self) -> tuple[int, ...]:
        """For each layer, its number in the trace."""
        listed = [layer for _, layers in self.runs for layer in layers]
        return tuple(sorted(range(self.layers), key=listed.__getitem__))


class Implementation(Struct, frozen=True, kw_only=True):
    length: int
    """Tokens per sample."""
    framework: str | None = None
    torch: Version = CURRENT_TORCH
    release: Release = LATEST
    """Of transformers."""
    dtype: Dtype = "bf16"
    """Of the weights that the model computes with. Autocast is a later rewrite of the trace."""
    autocast: Dtype | None = None
    """The type of that rewrite, if it follows."""
    attention: Attention = "flash"
    kernels: Kernels = "eager"
    fused_loss: bool = False
    padding: bool = False
    document: int = 0
    """The length of packed documents, at whose ends fused attention stops."""
    keeps_logits: bool = False
    """Whether the loop holds the logits through backward, and not only the loss."""
    vocab_parts: int = 1
    """The vocabulary is padded to so many equal parts, and a fused loss sizes its pieces for one of them."""
    masks: bool = True
    """Whether fused attention takes a mask for a window or for padding, where its code would."""
    dense_experts: bool = True
    """Whether every token goes through every expert, where the model's own code has it so."""
