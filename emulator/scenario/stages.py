"""The traces that a completed scenario's ranks run, and the types that its loop keeps beside them."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, cast

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.common.units import MIB
from emulator.frameworks.record import transformers_release
from emulator.models.decoders.spec import Decoder, Implementation
from emulator.parallel.split import Split
from emulator.scenario.completed import DEGREES, Completed
from emulator.strategies.job import LoopPrecision
from emulator.strategies.registry import STRATEGIES, strategy_kind
from emulator.trace.blocks import repeated_blocks
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Dtype, Trace
from emulator.transforms.casts import NARROW
from emulator.transforms.layout import with_layout
from emulator.transforms.precision import AUTOCAST, with_precision
from emulator.transforms.recipe import Recipe, prepared, recomputed_and_compiled, tuned

if TYPE_CHECKING:
    from emulator.parallel.plan import SplitPlan

_IN_FP32 = ("default", "fp32", "tf32")


class Types(NamedTuple):
    model: Dtype
    """Of the weights that the model computes with."""
    autocast: Dtype | None
    precision: LoopPrecision


def types_of(scenario: Completed) -> Types:
    """Gives the types in which the scenario's framework stores, computes and reduces."""
    name, tuning = scenario.precision, scenario.tuning
    spec, language = scenario.framework_spec, scenario.is_language
    if name not in AUTOCAST:
        whole = "fp32" if name in _IN_FP32 else cast(Dtype, name)
        # Trainer's bf16=True turns autocast on, as does every QLoRA recipe, so fp32 adapters compute in 16 bits.
        asked = tuning == "qlora" or (whole == "bf16" and (language or tuning == "lora"))
        casts = asked and spec.autocast and whole in AUTOCAST.values()
        kept = (
            LoopPrecision(whole, "fp32", "own", "fp32") if scenario.mixed_precision else LoopPrecision(whole)
        )
        return Types(whole, whole if casts else None, kept)
    half, offload, scaler = AUTOCAST[name], scenario.offloaded_state, name == "amp"
    autocast, plain = half if spec.autocast else None, LoopPrecision(half, scaler=scaler)
    sharded = "gradients" in STRATEGIES[scenario.strategy].shards and (scenario.gpus > 1 or offload == "all")
    if tuning == "lora" and spec.loads_fp32 and not sharded:
        return Types("fp32", half, plain)
    if tuning != "full":  # frozen weights have no master copy
        return Types(half, autocast, plain)
    if spec.engine == "zero":  # it casts the model, and accelerate then leaves autocast off
        return Types(half, None, LoopPrecision(half, optimizer="fp32", scaler=scaler))
    if (sharded and (language or not scaler)) or (language and spec.engine != "torch"):
        mixed = LoopPrecision(
            half,
            weights="fp32" if sharded and offload != "optimizer" else "own",
            reduction="own" if not spec.reduces_in_fp32 else "fp16" if scaler else "fp32",
            optimizer="fp32",
            scaler=scaler,
        )
        return Types(half, autocast, mixed)
    return Types("fp32", half, plain)


def stages_of(scenario: Completed, trace: Trace) -> list[Trace]:
    """Gives a trace for each stage, in the model's order. `trace` stands in if the model has none of its own."""
    decoder, plan = scenario.sources.model.decoder, None
    if decoder:
        trace, plan, recipe = _written(scenario, decoder)
    else:
        trace, recipe = _typed(scenario, trace)
    stages = _split_stages(scenario, trace, plan, recipe) if scenario.is_split else [prepared(trace, recipe)]
    if scenario.objective == "dpo":
        from emulator.transforms.preference import with_preferences

        return list(map(with_preferences, stages))
    return stages


def whole_model(scenario: Completed) -> Trace:
    """Gives a captured or recorded model in the scenario's precision, layout and tuning, before any split."""
    return prepared(*_typed(scenario, scenario.sources.trace))


def _split(scenario: Completed) -> Split:
    return Split(
        tensor=scenario.tp,
        sequence_parallel=bool(scenario.sequence_parallel),
        tensor_overlap=bool(scenario.tp_overlap),
        context=scenario.cp,
        expert=scenario.ep,
        expert_tensor=scenario.etp or 1,
        deepep=scenario.dispatcher == "deepep",
        imbalance=scenario.expert_imbalance or 1.0,
    )


def _split_stages(scenario: Completed, trace: Trace, plan: SplitPlan | None, recipe: Recipe) -> list[Trace]:
    """A written model brings its `plan`, and any other's is found."""
    from emulator.parallel.layers import with_shares
    from emulator.parallel.plan import found_plan
    from emulator.parallel.stages import cut_into_stages

    model, count = scenario.sources.model, scenario.pp * (scenario.virtual_stages or 1)
    if trace.measurements or trace.origin == "imported":
        degree = next(name for name in DEGREES if getattr(scenario, name) > 1)
        raise InputError(
            "a recording's times are those of the whole model. Split it as a --model.", f"--{degree}"
        )
    split, sample = _split(scenario), parse_input(scenario.input or 1)
    split.check(sample.size if sample.kind == "sequence" else 0)
    if plan is None and split.tensor * split.expert_tensor > 1:
        declared = tuple(model.traits.plan.items())
        plan = found_plan(trace, declared, scenario.vocab or 0, scenario.kv_heads or 0)
    own = tuned(with_shares(trace, plan, split, scenario.framework_spec.layers), recipe)
    stages = cut_into_stages(own, count, scenario.framework, model.decoder.places if model.decoder else ())
    ends = [stage for stage in stages if count > 1 and not repeated_blocks(stage)]
    if ends and recipe.tuning != "full":
        raise InputError(
            f"{count} stages leave one with no layer, and so with no adapter to train. "
            "Use a smaller --pp, or fewer --virtual-stages.",
            "--tuning",
        )
    plain = replace(recipe, recompute="none")
    return [recomputed_and_compiled(stage, plain if stage in ends else recipe) for stage in stages]


def _recipe(scenario: Completed, autocast: Dtype | None, fp8: bool) -> Recipe:
    stored, spec = scenario.sources.model.stored, scenario.framework_spec
    packed = stored and stored.packed_bytes(scenario.tuning)
    is_wrapped = scenario.gpus > 1 or scenario.offloaded_state == "all"
    compiles_apart = is_wrapped and scenario.compile != "no"
    kind = strategy_kind(scenario.strategy, scenario.framework)
    has_buckets = compiles_apart and "bucket_mb" in kind.options()
    recipe = Recipe(
        framework=scenario.framework,
        torch=scenario.torch,
        autocast=autocast,
        fp8=fp8,
        fp4=scenario.precision == "nvfp4",
        tuning=scenario.tuning,
        lora_rank=scenario.lora_rank or 16,
        lora_targets=tuple((scenario.lora_targets or "q v").split()),
        lora_dropout=bool(scenario.lora_dropout),
        recompute=scenario.recompute,
        upcasts=scenario.precision in AUTOCAST and spec.upcasts_quantized,
        packs_stacks=spec.packs_stacks or bool(stored and stored.method == "fp8"),
        compile=scenario.compile,
        compile_blocks=compiles_apart and "shard_units" in STRATEGIES[scenario.strategy].options(),
        compile_cut_bytes=(scenario.bucket_mb or 25) * MIB if has_buckets else None,
    )
    return replace(recipe, tuning="qlora", packed_bytes=packed) if packed else recipe


def _masks(scenario: Completed) -> bool:
    """Compiled, transformers cannot look at a batch, and so masks attention as if it had padding."""
    return bool(scenario.padding) or scenario.compile != "no"


def _written(scenario: Completed, decoder: Decoder) -> tuple[Trace, SplitPlan, Recipe]:
    from emulator.models.decoders.build import trace_to_split

    types = types_of(scenario)
    implementation = Implementation(
        length=parse_input(scenario.input).size,
        framework=scenario.framework,
        torch=scenario.torch,
        release=transformers_release(scenario.torch),
        dtype=types.model,
        autocast=types.autocast,
        attention=scenario.attention or "flash",
        kernels=scenario.kernels or "eager",
        fused_loss=bool(scenario.fused_loss),
        padding=_masks(scenario),
        document=scenario.document_len or 0,
        keeps_logits=STRATEGIES[scenario.strategy].one_process and scenario.gpus > 1,
    )
    trace, plan = trace_to_split(decoder, implementation, _split(scenario), scenario.pp > 1)
    trace = with_precision(trace, "tf32") if scenario.precision == "tf32" else trace
    return trace, plan, _recipe(scenario, types.autocast, scenario.precision in NARROW)


def _typed(scenario: Completed, given: Trace) -> tuple[Trace, Recipe]:
    """Gives the trace in the scenario's types and layout, and what remains to be done to it."""
    model, name = scenario.sources.model, scenario.precision
    types, trace = types_of(scenario), model.trace or given
    recipe = _recipe(scenario, types.autocast, name in NARROW)
    # Adapters are added under autocast, so a model that gets them is captured without it.
    autocast = types.autocast if scenario.tuning == "full" else None
    if model.request and (model.has_config or (autocast and types.model == "fp32" and not trace.precision)):
        trace = model.captured_in(types.model, autocast, _masks(scenario))
        trace = with_precision(trace, name) if name in _IN_FP32 else trace
    elif name in AUTOCAST and types.model != "fp32" and name != trace.precision:
        trace = with_precision(trace, "fp16" if name == "amp" else "bf16")
    else:
        trace = with_precision(trace, name)
        recipe = replace(recipe, autocast=None if name in AUTOCAST else types.autocast, fp8=False)
    if model.request and not (scenario.strategy == "dp" and scenario.gpus > 1):
        trace = _with_only_a_loss(trace)
    recipe = replace(recipe, compile="no") if trace.loop.compile else recipe
    return with_layout(trace, scenario.layout), recipe


@lru_cache(maxsize=64)
def _with_only_a_loss(trace: Trace) -> Trace:
    """A loop keeps the loss and lets go of the model's outputs, unless DataParallel has to gather them."""
    tensors = (
        replace(tensor, role="activation") if tensor.role == "output" and tensor.shape else tensor
        for tensor in trace.tensors
    )
    return replace(trace, tensors=tuple(tensors))
