"""How a model is trained, as far as that changes its trace, and the order in which the rewrites apply.

Each rewrite is imported where it is used, since most questions need none.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from emulator.common.errors import InputError, blaming
from emulator.frameworks import CURRENT_TORCH, Version, framework_of
from emulator.trace.paths import outermost
from emulator.trace.schema import NF4_BYTES, Dtype, Primitive, Trace
from emulator.transforms.casts import HALVES, NARROW
from emulator.transforms.precision import under_autocast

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
    lora_dropout: bool = False
    packed_bytes: float = NF4_BYTES
    """Per quantised weight."""
    packs_stacks: bool = True
    """Whether stacked experts are quantised too."""
    upcasts: bool = True
    """Whether PEFT's prepare_model_for_kbit_training turns all that is not quantised into fp32."""
    recompute: Recompute = "none"
    compile: Compile = "no"
    compile_cut_bytes: float | None = None
    """DDP's bucket size, at which Dynamo cuts the graph."""
    compile_blocks: bool = False
    """Whether FSDP's hooks break the graph at each block. Some frameworks compile block by block anyway."""


def prepared(trace: Trace, recipe: Recipe) -> Trace:
    return recomputed_and_compiled(tuned(trace, recipe), recipe)


@lru_cache(maxsize=512)
def tuned(trace: Trace, recipe: Recipe) -> Trace:
    """Applies the rewrites that hold for a whole model: types and adapters, and then fp8."""
    framework = framework_of(recipe.framework, recipe.torch)
    if recipe.autocast and recipe.autocast not in HALVES:
        raise InputError(f"autocast cannot compute in {recipe.autocast}. Use bf16 or fp16.", "--precision")
    if recipe.fp8 and recipe.tuning == "qlora":
        raise InputError("4-bit layers compute in 16 bits, not in fp8. Use bf16-mixed.", "--precision")
    if recipe.tuning == "full":
        trace = under_autocast(trace, recipe.autocast)
    else:
        from emulator.transforms.lora import with_lora

        with blaming("--tuning"):
            trace = with_lora(trace, recipe, framework)
    if recipe.fp8 and trace.precision not in NARROW:
        from emulator.transforms.fp8 import Scaling, with_fp8

        torchao: Scaling = "eager" if recipe.compile == "no" else "compiled"
        scaling: Scaling = "transformer-engine" if framework.layers.transformer_engine else torchao
        with blaming("--precision"):
            trace = with_fp8(trace, scaling, "nvfp4" if recipe.fp4 else "fp8")
    return _with_expert_loop(trace) if framework.loops_experts else trace


@lru_cache(maxsize=1024)
def recomputed_and_compiled(trace: Trace, recipe: Recipe) -> Trace:
    """Each stage of a pipeline gets these two rewrites by itself."""
    framework, compiled = framework_of(recipe.framework, recipe.torch), recipe.compile != "no"
    selective, by_operator = recipe.recompute == "selective", framework.selects_operators
    if recipe.recompute != "none":
        from emulator.transforms.recompute import with_checkpointing

        with blaming("--recompute"):  # a compiler removes what backward does not use, and so stops early
            trace = with_checkpointing(trace, selective, by_operator, framework.stops_early or compiled)
    if compiled:
        from emulator.transforms.compiled.regions import Regions, with_compilation

        regions = Regions(
            blocks=recipe.compile_blocks or framework.compiles != "model",
            loss=framework.compiles == "blocks",  # torch.compile(model) does not reach it
            pads=recipe.torch >= (2, 4),  # steps that were published with early versions show no padding
            cut_bytes=recipe.compile_cut_bytes,
            whole_blocks=recipe.recompute == "full" or (selective and by_operator),
        )
        with blaming("--compile"):
            trace = with_compilation(trace, regions, recipe.compile == "cuda-graphs")
    return trace


@lru_cache(maxsize=64)
def _with_expert_loop(trace: Trace) -> Trace:
    """Transformers 4 runs every kernel of a stack once for each expert, at about a module's call each time."""
    grouped = {row.layer for row in trace.primitives if row.name == "aten::_grouped_mm"}
    owners = ((own.name.rpartition(".")[0], trace.tensors[own.tensor].shape) for own in trace.parameters)
    stacks = {path: shape[0] for path, shape in owners if path in grouped and len(shape) == 3}

    def repeated(row: Primitive) -> Primitive:
        if row.kind == "view" or (stack := outermost(row.layer, stacks)) is None:
            return row
        count = stacks[stack]
        return replace(row, launches=row.launches * count, module_calls=(row.module_calls + 1) * count - 1)

    return replace(trace, primitives=tuple(map(repeated, trace.primitives))) if stacks else trace
