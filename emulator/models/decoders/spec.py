"""What decides a decoder's trace: its shape, whose code runs it, and the share of it that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from emulator.trace.schema import Dtype, Framework

Attention = Literal["flash", "unfused"]
Kernels = Literal["eager", "fused"]
Activation = Literal["silu", "gelu", "gelu_new", "relu"]
"""`gelu_new` is GPT-2's, which transformers spells out in eight operators."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    name: str
    block: Literal["llama", "gpt"]
    layers: int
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
    model_type: str = ""
    """As in config.json. It decides which file of transformers is mirrored: Phi-3's fuses its projections."""
    activation: Activation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    """On the projection after attention."""
    mlp_bias: bool = False
    qk_norm: bool = False
    """Queries and keys are normalised, head by head."""
    extra_norms: bool = False
    """The results of attention and of the MLP are normalised too."""
    attention_cap: bool = False
    """Attention's scores go through a tanh."""
    logit_cap: bool = False
    window: int = 0
    """The keys that a query sees in a layer with a sliding window."""
    windowed_share: float = 1.0
    """Of the layers, if there is a window."""
    positions: int = 0
    """Rows in the table of learned positions, which `gpt` blocks have."""
    attention_dropout: bool = False
    residual_dropout: bool = False
    embedding_dropout: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def gated(self) -> bool:
        """Whether the MLP has three matrices, not two."""
        return self.block == "llama"

    @property
    def fused_projections(self) -> bool:
        """Whether transformers makes one matrix of q, k and v, and one of gate and up."""
        return self.block == "gpt" or self.model_type == "phi3"


@dataclass(frozen=True, kw_only=True)
class Implementation:
    length: int
    """Tokens per sample."""
    framework: Framework = "transformers"
    dtype: Dtype = "bf16"
    """Of the weights that the model computes with. Autocast is a later rewrite of the trace."""
    attention: Attention = "flash"
    kernels: Kernels = "eager"
    fused_loss: bool = False
    shifts_logits: bool = False
    """The loss as the models of transformers 4 wrote it, each for itself."""


@dataclass(frozen=True, kw_only=True)
class Split:
    """How each layer is divided among ranks."""

    tensor: int = 1
    sequence_parallel: bool = False
    tensor_overlap: bool = False
    context: int = 1
    expert: int = 1
    """Above 1, experts stay whole, and every tensor rank routes its own share of the tokens. Of a stage's ranks,
    one in `expert` then holds a given expert. At 1, tensor parallelism divides each expert like any MLP."""
    imbalance: float = 1.0
    """Tokens on the fullest expert rank, over the mean."""


@dataclass(frozen=True)
class Part:
    """One stage of a pipeline. Layers are numbered from 0 in every stage, so that like stages are equal."""

    layers: int
    embedding: bool = True
    head: bool = True
