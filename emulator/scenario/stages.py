"""The traces that a completed scenario's ranks run, and the types that its loop keeps beside them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, get_args

from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.spec import Decoder, Implementation, Part
from emulator.scenario.fields import Scenario
from emulator.scenario.language import split_of
from emulator.scenario.libraries import libraries_of
from emulator.strategies.job import Precision
from emulator.strategies.registry import STRATEGIES
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Dtype, Trace
from emulator.transforms.layout import with_layout
from emulator.transforms.precision import with_precision
from emulator.transforms.recipe import Recipe, prepared

_MIXED: dict[str, Dtype] = {"amp": "fp16", "bf16-mixed": "bf16", "fp8": "bf16"}
_WHOLE: dict[str, Dtype] = {"default": "fp32", "tf32": "fp32", **{each: each for each in get_args(Dtype)}}


class Types(NamedTuple):
    model: Dtype
    """Of the weights that the model computes with."""
    autocast: Dtype | None
    precision: Precision


def types_of(s: Scenario, decoder: bool) -> Types:
    """How each framework carries out mixed precision."""
    name, scaler = s.precision or "fp32", s.precision == "amp"
    if name not in _MIXED:
        whole = _WHOLE[name]
        # Trainer's bf16=True turns autocast on, as does every QLoRA recipe, so fp32 adapters compute in 16 bits.
        asked = s.tuning == "qlora" or (whole == "bf16" and (decoder or s.tuning == "lora"))
        casts = asked and s.framework == "transformers" and whole in _MIXED.values()
        kept = Precision(whole, "fp32", "own", "fp32") if s.mixed_precision else Precision(whole)
        return Types(whole, whole if casts else None, kept)
    half = _MIXED[name]
    autocast = half if s.framework == "transformers" else None
    if s.tuning != "full":  # frozen weights have no master copy
        return Types(half, autocast, Precision(half, scaler=scaler))
    sharded = "gradients" in STRATEGIES[s.strategy or "dp"].shards and (
        (s.gpus or 1) > 1 or s.offload == "all"
    )
    if (sharded and (decoder or not scaler)) or (decoder and s.framework == "megatron"):
        return Types(
            half,
            autocast,
            Precision(
                half,
                weights="fp32" if sharded and s.offload != "optimizer" else "own",
                reduction="own" if not libraries_of(s).reduces_in_fp32 else "fp16" if scaler else "fp32",
                optimizer="fp32",
                scaler=scaler,
            ),
        )
    return Types("fp32", half, Precision(half, scaler=scaler))


def stage_layers(layers: int, stages: int, framework: str) -> list[int]:
    """Megatron splits the layers alone, if they divide. torchtitan counts the embedding and the head as one each."""
    if stages == 1 or (framework == "megatron" and layers % stages == 0):
        return [layers // stages] * stages
    each, extra = divmod(layers + 2, stages)
    return [each + (index < extra) - (index == 0) - (index == stages - 1) for index in range(stages)]


def _recipe(s: Scenario, autocast: Dtype | None, fp8: bool) -> Recipe:
    cut = (s.gpus or 1) > 1 and "bucket_mb" in STRATEGIES[s.strategy or "dp"].options() and s.compile != "no"
    return Recipe(
        framework=s.framework or "transformers",
        autocast=autocast,
        fp8=fp8,
        tuning=s.tuning or "full",
        lora_rank=s.lora_rank or 16,
        lora_targets=tuple((s.lora_targets or "q v").split()),
        recompute=s.recompute or "none",
        stops_early=libraries_of(s).stops_early,
        upcasts=s.precision in _MIXED,
        compile=s.compile or "no",
        compile_blocks=s.compile != "no"
        and (s.gpus or 1) > 1
        and "shard_units" in STRATEGIES[s.strategy or "dp"].options(),
        compile_cut_bytes=(s.bucket_mb or 25) * MIB if cut else None,
    )


def decoder_stages(s: Scenario, decoder: Decoder) -> list[Trace]:
    """In the model's order. Without a pipeline there is one."""
    types, framework = types_of(s, decoder=True), s.framework or "transformers"
    implementation = Implementation(
        length=parse_input(s.input).size,
        framework=framework,
        release=libraries_of(s).transformers,
        dtype=types.model,
        autocast=types.autocast,
        attention=s.attention or "flash",
        kernels=s.kernels or "eager",
        fused_loss=bool(s.fused_loss),
        padding=bool(s.padding),
        keeps_logits=STRATEGIES[s.strategy or "dp"].one_process and (s.gpus or 1) > 1,
    )
    counts = stage_layers(decoder.layers, (s.pp or 1) * (s.virtual_stages or 1), framework)
    recipe, traces = _recipe(s, types.autocast, s.precision == "fp8"), []
    if packed := decoder.stored and decoder.stored.packed_bytes(recipe.tuning):
        recipe = replace(recipe, tuning="qlora", packed_bytes=packed)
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
        traces.append(prepared(with_precision(trace, "tf32") if s.precision == "tf32" else trace, own))
    return traces


def as_asked(s: Scenario, trace: Trace) -> Trace:
    """Any other model's trace, in the scenario's precision, layout and way of training."""
    types, name = types_of(s, decoder=False), s.precision or "fp32"
    if name in _MIXED and types.model != "fp32" and name != trace.precision:
        cast, recipe = (
            with_precision(trace, "fp16" if name == "amp" else "bf16"),
            _recipe(s, types.autocast, name == "fp8"),
        )
    else:
        autocast = None if name in _MIXED else types.autocast
        cast, recipe = with_precision(trace, name), _recipe(s, autocast, False)
    recipe = replace(recipe, compile="no") if trace.loop.compile else recipe
    return prepared(with_layout(cast, s.layout or trace.layout), recipe)
