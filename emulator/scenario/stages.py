"""The traces that a completed scenario's ranks run, and the types that its loop keeps beside them."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, get_args

from msgspec import structs

from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.frameworks.record import transformers_release
from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.spec import Decoder, Implementation, Part
from emulator.models.quantized import Stored
from emulator.parallel.stages import cut_into_stages, stage_layers
from emulator.scenario.completed import Completed
from emulator.scenario.language import split_of
from emulator.scenario.model import Model
from emulator.strategies.job import Precision
from emulator.strategies.registry import STRATEGIES, strategy_kind
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Dtype, Trace
from emulator.transforms.fp8 import NARROW
from emulator.transforms.layout import with_layout
from emulator.transforms.precision import AUTOCAST, with_precision
from emulator.transforms.preference import with_preferences
from emulator.transforms.recipe import Recipe, prepared

_WHOLE: dict[str, Dtype] = {"default": "fp32", "tf32": "fp32", **{name: name for name in get_args(Dtype)}}


class Types(NamedTuple):
    model: Dtype
    """Of the weights that the model computes with."""
    autocast: Dtype | None
    precision: Precision


def types_of(s: Completed, decoder: bool) -> Types:
    """Gives the types in which the scenario's framework stores, computes and reduces."""
    name, scaler, stack = s.precision or "fp32", s.precision == "amp", s.stack
    if name not in AUTOCAST:
        whole = _WHOLE[name]
        # Trainer's bf16=True turns autocast on, as does every QLoRA recipe, so fp32 adapters compute in 16 bits.
        asked = s.tuning == "qlora" or (whole == "bf16" and (decoder or s.tuning == "lora"))
        casts = asked and stack.autocast and whole in AUTOCAST.values()
        kept = Precision(whole, "fp32", "own", "fp32") if s.mixed_precision else Precision(whole)
        return Types(whole, whole if casts else None, kept)
    half, offload = AUTOCAST[name], s.offloaded_state
    autocast = half if stack.autocast else None
    sharded = "gradients" in STRATEGIES[s.strategy or "dp"].shards and ((s.gpus or 1) > 1 or offload == "all")
    if s.tuning == "lora" and stack.loads_fp32 and not sharded:
        return Types("fp32", half, Precision(half, scaler=scaler))
    if s.tuning != "full":  # frozen weights have no master copy
        return Types(half, autocast, Precision(half, scaler=scaler))
    if stack.engine == "zero":  # it casts the model, and accelerate then leaves autocast off
        return Types(half, None, Precision(half, optimizer="fp32", scaler=scaler))
    if (sharded and (decoder or not scaler)) or (decoder and stack.engine != "torch"):
        return Types(
            half,
            autocast,
            Precision(
                half,
                weights="fp32" if sharded and offload != "optimizer" else "own",
                reduction="own" if not stack.reduces_in_fp32 else "fp16" if scaler else "fp32",
                optimizer="fp32",
                scaler=scaler,
            ),
        )
    return Types("fp32", half, Precision(half, scaler=scaler))


def _recipe(s: Completed, autocast: Dtype | None, fp8: bool, stored: Stored | None = None) -> Recipe:
    packed = stored and stored.packed_bytes(s.tuning or "full")
    options = strategy_kind(s.strategy or "dp", s.framework or "").options()
    cut = (s.gpus or 1) > 1 and "bucket_mb" in options and s.compile != "no"
    recipe = Recipe(
        framework=s.framework,
        torch=s.torch,
        autocast=autocast,
        fp8=fp8,
        fp4=s.precision == "nvfp4",
        tuning=s.tuning or "full",
        lora_rank=s.lora_rank or 16,
        lora_targets=tuple((s.lora_targets or "q v").split()),
        recompute=s.recompute or "none",
        upcasts=s.precision in AUTOCAST and s.stack.upcasts_quantized,
        packs_stacks=s.stack.packs_stacks or bool(stored and stored.method == "fp8"),
        compile=s.compile or "no",
        compile_blocks=s.compile != "no"
        and (s.gpus or 1) > 1
        and "shard_units" in STRATEGIES[s.strategy or "dp"].options(),
        compile_cut_bytes=(s.bucket_mb or 25) * MIB if cut else None,
    )
    return replace(recipe, tuning="qlora", packed_bytes=packed) if packed else recipe


def decoder_stages(s: Completed, decoder: Decoder) -> list[Trace]:
    """Gives a trace for each stage, in the model's order. Without a pipeline there is one."""
    types, framework = types_of(s, decoder=True), s.framework
    implementation = Implementation(
        length=parse_input(s.input).size,
        framework=framework,
        torch=s.torch,
        release=transformers_release(s.torch),
        dtype=types.model,
        autocast=types.autocast,
        attention=s.attention or "flash",
        kernels=s.kernels or "eager",
        fused_loss=bool(s.fused_loss),
        padding=bool(s.padding),
        document=s.document_len or 0,
        keeps_logits=STRATEGIES[s.strategy or "dp"].one_process and (s.gpus or 1) > 1,
    )
    counts = stage_layers(decoder.layers, (s.pp or 1) * (s.virtual_stages or 1), framework, decoder.mtp)
    recipe, traces = _recipe(s, types.autocast, s.precision in NARROW, decoder.stored), []
    if 0 in counts and recipe.tuning != "full":
        raise InputError(
            f"{len(counts)} stages leave one with no layer, and so with no adapter to train. "
            "Use a smaller --pp, or fewer --virtual-stages.",
            "--tuning",
        )
    for index, layers in enumerate(counts):
        part = Part(layers, index == 0, index == len(counts) - 1, sum(counts[:index]))
        own = recipe if layers else replace(recipe, recompute="none", fp8=False)
        trace = decoder_trace(decoder, implementation, split_of(s), part)
        trace = prepared(with_precision(trace, "tf32") if s.precision == "tf32" else trace, own)
        traces.append(with_preferences(trace) if s.objective == "dpo" else trace)
    return traces


def traced_stages(s: Completed, model: Model, trace: Trace) -> list[Trace]:
    """Gives the stages of a captured or recorded model. `trace` stands in if the model has none of its own."""
    from emulator.parallel.layers import Shares, with_shares

    if s.is_split and (trace.measurements or trace.origin == "imported"):
        degree = next(name for name in ("tp", "pp", "ep") if getattr(s, name) > 1)
        raise InputError(
            "a recording's times are those of the whole model. Split it as a --model.", f"--{degree}"
        )
    shares = Shares(
        tensor=s.tp or 1,
        expert=s.ep or 1,
        imbalance=s.expert_imbalance or 1.0,
        declared=tuple(model.traits.plan.items()),
        vocab=s.vocab or 0,
        kv_heads=s.kv_heads or 0,
        as_transformers=s.stack.layers.hub_code,
    )
    typed, recipe = _typed(s, model, model.trace or trace)
    whole = prepared(with_shares(typed, shares), recipe)
    return list(cut_into_stages(whole, (s.pp or 1) * (s.virtual_stages or 1), s.framework))


def whole_model(s: Completed, model: Model, trace: Trace) -> Trace:
    """Gives a captured or recorded model in the scenario's precision, layout and tuning, before any split."""
    return prepared(*_typed(s, model, model.trace or trace))


def _typed(s: Completed, model: Model, trace: Trace) -> tuple[Trace, Recipe]:
    """Gives the trace in the scenario's types and layout, and what remains to be done to it."""
    types, name = types_of(s, s.is_language), s.precision or "fp32"
    recipe = _recipe(s, types.autocast, name in NARROW, model.stored)
    # Adapters are added under autocast, so a model that gets them is captured without it.
    autocast = types.autocast if s.tuning == "full" else None
    if model.request and (model.has_config or (autocast and types.model == "fp32" and not trace.precision)):
        trace = model.captured_in(types.model, autocast)
        trace = with_precision(trace, name) if name in ("default", "fp32", "tf32") else trace
    elif name in AUTOCAST and types.model != "fp32" and name != trace.precision:
        trace = with_precision(trace, "fp16" if name == "amp" else "bf16")
    else:
        trace, recipe = (
            with_precision(trace, name),
            _recipe(s, None if name in AUTOCAST else types.autocast, False),
        )
    if model.request and not (s.strategy == "dp" and (s.gpus or 1) > 1):
        trace = with_only_a_loss(trace)
    recipe = replace(recipe, compile="no") if trace.loop.compile else recipe
    return with_layout(trace, s.layout or trace.layout), recipe


@lru_cache(maxsize=64)
def with_only_a_loss(trace: Trace) -> Trace:
    """A loop keeps the loss and lets go of the model's outputs, unless DataParallel has to gather them."""
    tensors = (
        structs.replace(tensor, role="activation") if tensor.role == "output" and tensor.shape else tensor
        for tensor in trace.tensors
    )
    return structs.replace(trace, tensors=tuple(tensors))
