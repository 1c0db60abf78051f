"""How a model is trained, as far as that changes its trace, and the order in which the rewrites apply."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from emulator.common.errors import InputError
from emulator.frameworks import CURRENT_TORCH, Version, framework_of
from emulator.trace.repeats import unrolled
from emulator.trace.schema import Dtype, Trace
from emulator.transforms.casts import HALVES
from emulator.transforms.checkpointing import with_checkpointing
from emulator.transforms.expert_loop import with_expert_loop
from emulator.transforms.fp8 import Scaling, with_fp8
from emulator.transforms.precision import NARROW, under_autocast
from emulator.transforms.quantize import NF4_BYTES
from emulator.transforms.tuning import Lora, with_lora

Tuning = Literal["full", "lora", "qlora"]
Recompute = Literal["none", "selective", "full"]
Compile = Literal["no", "yes", "cuda-graphs"]


class Recipe(Struct, frozen=True):
    framework: str | None = None
    torch: Version = CURRENT_TORCH
    autocast: Dtype | None = None
    """Over whatever types the trace's tensors have. None leaves a trace's own autocast as it is."""
    fp8: bool = False
    """Linear layers in fp8. Give the trace in 16 bits or with `autocast`, not already in fp8."""
    fp4: bool = False
    """They are in nvfp4 instead."""
    tuning: Tuning = "full"
    lora_rank: int = 16
    lora_targets: tuple[str, ...] = ("q", "v")
    packed_bytes: float = NF4_BYTES
    """Per quantised weight."""
    packs_stacks: bool = True
    """Whether stacked experts are quantised too."""
    frozen_dtype: Dtype | None = None
    """The type that the model is loaded in, for LoRA and QLoRA. None is the trace's."""
    upcasts: bool = True
    """Whether PEFT's prepare_model_for_kbit_training turns all that is not quantised into fp32."""
    recompute: Recompute = "none"
    compile: Compile = "no"
    compile_cut_bytes: float | None = None
    """DDP's bucket size, at which Dynamo cuts the graph."""
    compile_blocks: bool = False
    """Each repeated block is compiled alone. Set it under FSDP, whose hooks break the graph there. Some
    frameworks always do."""


@contextmanager
def _blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise error.at(flag) from None


def prepared(trace: Trace, recipe: Recipe) -> Trace:
    return scheduled(tuned(trace, recipe), recipe)


@lru_cache(maxsize=512)
def tuned(trace: Trace, recipe: Recipe) -> Trace:
    """Types and adapters, then fp8. These hold for a whole model, and each step has a cache of its own."""
    framework, compiled = framework_of(recipe.framework, recipe.torch), recipe.compile != "no"
    if recipe.autocast and recipe.autocast not in HALVES:
        raise InputError(f"autocast cannot compute in {recipe.autocast}. Use bf16 or fp16.", "--precision")
    if recipe.fp8 and recipe.tuning == "qlora":
        raise InputError("4-bit layers compute in 16 bits, not in fp8. Use bf16-mixed.", "--precision")
    if recipe.tuning == "full":
        trace = under_autocast(trace, recipe.autocast)
    else:
        # gradient_checkpointing_enable calls enable_input_require_grads.
        to_embeddings = recipe.recompute == "full" and framework.adapters == "peft"
        packed = recipe.packed_bytes if recipe.tuning == "qlora" else None
        options = Lora(
            recipe.lora_rank,
            recipe.lora_targets,
            packed,
            to_embeddings,
            recipe.upcasts,
            recipe.packs_stacks,
            not framework.loops_experts,
        )
        with _blaming("--tuning"):
            trace = with_lora(trace, options, framework.adapters, recipe.frozen_dtype, recipe.autocast)
    if recipe.fp8 and trace.precision not in NARROW:
        with _blaming("--precision"):
            own: Scaling = "compiled" if compiled else "eager"
            own = "transformer-engine" if framework.layers.transformer_engine else own
            trace = with_fp8(trace, own, "nvfp4" if recipe.fp4 else "fp8")
    return with_expert_loop(trace) if framework.loops_experts else trace


@lru_cache(maxsize=1024)
def scheduled(trace: Trace, recipe: Recipe) -> Trace:
    """Recomputation, then compilation, which each stage of a pipeline does for itself."""
    framework, compiled = framework_of(recipe.framework, recipe.torch), recipe.compile != "no"
    if recipe.recompute != "none":
        early = framework.stops_early or compiled  # a compiler removes what backward does not use
        with _blaming("--recompute"):
            trace = with_checkpointing(
                trace, recipe.recompute == "selective", framework.selects_operators, early
            )
    if compiled:
        from emulator.transforms.compiled.regions import Regions, with_compilation

        regions = Regions(
            blocks=recipe.compile_blocks or framework.compiles != "model",
            loss=not framework.layers.parallel_functions,  # such a loss works in place
            cut_bytes=recipe.compile_cut_bytes,
            whole_blocks=recipe.recompute != "none"
            and (recipe.recompute == "full" or framework.selects_operators),
        )
        if regions.cut_bytes or not regions.blocks:  # regions then reach from one block into the next
            trace = unrolled(trace)
        with _blaming("--compile"):
            trace = with_compilation(trace, regions, recipe.compile == "cuda-graphs")
    return trace
