"""What decides a decoder's trace: its shape, whose code runs it, and the share of it that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from emulator.trace.schema import Dtype, Framework

Attention = Literal["flash", "unfused"]
Kernels = Literal["eager", "fused"]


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


@dataclass(frozen=True, kw_only=True)
class Split:
    """How each layer is divided among ranks."""

    tensor: int = 1
    sequence_parallel: bool = False
    tensor_overlap: bool = False
    context: int = 1
    expert: int = 1
    imbalance: float = 1.0
    """Tokens on the fullest expert rank, over the mean."""


@dataclass(frozen=True)
class Part:
    """One stage of a pipeline. Layers are numbered from 0 in every stage, so that like stages are equal."""

    layers: int
    embedding: bool = True
    head: bool = True
