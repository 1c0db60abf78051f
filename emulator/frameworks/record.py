"""What sets one release of a framework apart. A field's default is what a plain PyTorch program does."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Version = tuple[int, int]
CURRENT_TORCH: Version = (2, 14)


class Defaults(Struct, frozen=True, kw_only=True):
    """The values of the scenario's fields of the same names, where a question leaves them out."""

    strategy: str = "fsdp"
    optimizer: Literal["adam", "fused-adam"] = "adam"
    kernels: str = "eager"
    fused_loss: bool = False
    recompute: str = "none"
    sequence_parallel: bool = False
    dispatcher: str = "alltoall"
    sync_each_batch: bool = True
    fp8_param_gather: bool = False


class Layers(Struct, frozen=True, kw_only=True):
    """How it writes a decoder."""

    names: str
    """Entries of the form part=name, in the order in which it registers them. See models/decoders/writer.py."""
    fused_names: str = ""
    """Further entries, for fused kernels."""
    hub_code: bool = False
    """It runs each architecture's own file in transformers, with its masks, its loss and its tensor plan."""
    transformer_engine: bool = False
    """Its attention, grouped matmuls and fp8 are that library's, and context parallelism is a ring."""
    parallel_functions: bool = False
    """Its linear layers and loss are autograd Functions that hold their collectives, and leave biases for later."""
    dtensor: bool = False
    """Under tensor parallelism its divided layers compute on DTensors, whose dispatch is in Python."""
    gathers_once: bool = False
    """One gather serves all the projections of an input (PrepareModuleInput)."""
    complex_rotary: bool = False
    fused_norms: bool = False
    """RMSNorm is one kernel, even where the others are eager."""
    dropout: bool = True
    vocab_multiple: int = 1
    """Each tensor rank's share of the vocabulary is padded to a multiple of this."""
    tiled_loss: bool = False
    """Without fused kernels, its fused loss computes the head tile by tile, and again in backward."""


class LayoutLimits(Struct, frozen=True, kw_only=True):
    """What it refuses to run."""

    splits: bool = True
    """It takes `pp` and `ep` at all."""
    tied_pipeline: bool = True
    """It takes a tied head under a pipeline."""
    copies_kv_heads: bool = True
    """It takes more tensor ranks than key and value heads."""
    ep_below_tp: bool = True
    experts_need_sequence_parallel: bool = False
    whole_rounds: bool = False
    """Interleaving needs micro-batches that the pipeline's ranks divide."""


class Framework(Struct, frozen=True, kw_only=True):
    name: str
    launch_tool: str
    """The table in launch/tools/ that its launch is written from."""
    defaults: Defaults
    layers: Layers
    limits: LayoutLimits = LayoutLimits()
    strategies: tuple[str, ...]
    """Those that a search tries, the usual one for a split model first."""
    recomputations: tuple[str, ...] = ("none", "selective", "full")
    offloads: tuple[str, ...] = ("none", "optimizer", "all")
    fused_losses: tuple[bool, ...] = (False, True)
    sequence_parallels: tuple[bool, ...] = (True, False)
    tp_overlaps: tuple[bool, ...] = (False, True)
    """The values of these five fields that a search tries, which are those that its launch has settings for."""
    engine: Literal["torch", "gradient-buffer", "zero"] = "torch"
    """What joins replicas: PyTorch's wrappers, or an engine that keeps a 16-bit model beside fp32 masters."""
    searched: bool = True
    """Whether a search tries it where no framework is named."""
    zero_bubble: bool = False

    # Types.
    autocast: bool = False
    """16-bit weights compute under autocast."""
    reduces_in_fp32: bool = False
    loads_fp32: bool = False
    """Under mixed precision a frozen base stays in fp32, unless it is quantised."""

    # Adapters, recomputation and compilation.
    adapters: Literal["peft", "torchao", "own"] = "own"
    upcasts_quantized: bool = False
    """prepare_model_for_kbit_training turns all that is not quantised into fp32."""
    packs_stacks: bool = True
    """QLoRA quantises the experts too."""
    loops_experts: bool = False
    """Each expert is a module of its own, and a Python loop calls them."""
    stops_early: bool = False
    """Recomputation ends at the last saved tensor, which reentrant checkpoints do not."""
    selects_operators: bool = False
    """`selective` checkpoints whole blocks and saves chosen results. Otherwise it recomputes core attention."""
    compiles: Literal["model", "blocks", "nothing"] = "model"
    prefers_cudnn_on_blackwell: bool = False

    # The loop.
    trainer: bool = False
    """Trainer looks at every micro-batch's loss, and has DDP search for unused parameters."""
    waits_for_gathers: bool = False
    """FSDP hides no gather, and makes a unit of each adapter matrix."""
    more_units: tuple[str, ...] = ()
    """What FSDP wraps beside the blocks, unless the head is tied."""
    sums_copies_once: bool = False
    """Hybrid sharding sums across replicas only after the last micro-batch."""
    counts_ends: bool = True
    """The embedding and the head each take a layer's place in a pipeline, even if the layers divide evenly."""
    synchronizes_sends: bool = False
    overlaps_looped_sends: bool = True
    scatters_sends: bool = False
    """Each tensor rank sends its slice, and the next stage gathers them."""


def transformers_release(torch: Version) -> Version:
    """Gives the release of that day, as far as written models tell releases apart."""
    releases = {(2, 13): (5, 27), (2, 10): (5, 17), (2, 5): (4, 57)}
    return next((release for since, release in releases.items() if torch >= since), (4, 45))


def is_tuned(torch: Version) -> bool:
    """DeepEP and fp8 gathers are off by default, but the published recipes of these releases turned them on."""
    return (2, 7) <= torch < CURRENT_TORCH
