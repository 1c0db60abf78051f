"""The fields of language models and fine-tuning: their defaults, and what cannot go together."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from emulator.common.errors import InputError
from emulator.frameworks import usual_framework
from emulator.frameworks.record import Defaults, transformers_release
from emulator.models.decoders.spec import Decoder, Split
from emulator.scenario.fields import SHAPE_FIELDS, Scenario, flag
from emulator.scenario.model import Model
from emulator.strategies.job import Strategy
from emulator.strategies.registry import STRATEGIES, strategy_kind
from emulator.strategies.schedules import round_size

_USUAL_IMBALANCE = 1.15
"""Real routing was 9 to 24% slower than forced even routing, in NVIDIA's published Megatron runs."""
_MICRO_BATCHES_PER_STAGE = 4
_WRITTEN = "the language models that are written without torch, which `list models` names"


def replica_gpus(s: Scenario) -> int:
    """Counts the GPUs that hold one copy of the model."""
    return (s.tp or 1) * (s.pp or 1) * (s.cp or 1)


def is_split(s: Scenario) -> bool:
    return replica_gpus(s) * (s.ep or 1) > 1


def strategy_of(s: Scenario, usual: str | None) -> str:
    """`usual` is for a model that follows no framework. What PyTorch calls FSDP, DeepSpeed calls stage 3."""
    zero = s.stack.engine == "zero"
    strategy = s.strategy or (usual if usual and not zero else s.stack.defaults.strategy)
    return ("zero3" if zero else "fsdp") if strategy in ("fsdp", "zero3") else strategy


def kind_of(s: Scenario) -> type[Strategy]:
    """DeepSpeed's engine takes any model, and Megatron's only a language model."""
    return strategy_kind(
        s.strategy or "dp", s.framework if s.is_language or s.stack.engine == "zero" else None
    )


def default_accumulation(s: Scenario) -> int:
    """One micro-batch would leave all but one stage of a pipeline idle."""
    return _MICRO_BATCHES_PER_STAGE * s.pp if s.pp and s.pp > 1 else 1


def check_degrees(s: Scenario, gpus: int) -> None:
    """Refuses a layout that these GPUs cannot hold, naming the nearest that they can."""
    each, stage = replica_gpus(s), gpus // (s.pp or 1)
    if gpus % each:
        degrees = {name: getattr(s, name) for name in ("tp", "pp", "cp") if (getattr(s, name) or 1) > 1}
        name = max(degrees, key=degrees.__getitem__)
        others, fixes = each // degrees[name], [f"--gpus {max(round(gpus / each), 1) * each}"]
        if gpus % others == 0:
            # Layers need not divide by the stages, but heads and tokens must by the other degrees.
            among = gpus // others if name == "pp" else math.gcd(gpus // others, degrees[name])
            fixes.append(f"--{name} {_nearest_divisor(among, degrees[name])}")
        product = " × ".join(f"{name} {value}" for name, value in degrees.items())
        raise InputError(
            f"{gpus:,} GPUs do not divide into copies of {product}. Use {' or '.join(fixes)}.", flag(name)
        )
    if s.ep and stage % s.ep:
        raise InputError(
            f"experts are spread over a stage's {stage:,} GPUs, which {s.ep} does not divide. "
            f"Use --ep {math.gcd(stage, s.ep)}.",
            "--ep",
        )
    if s.ep and s.ep > 1 and s.etp and stage // s.ep % s.etp:
        raise InputError(
            f"ep {s.ep} × etp {s.etp} does not divide a stage's {stage:,} GPUs. "
            f"Use --etp {math.gcd(stage // s.ep, s.etp)}.",
            "--etp",
        )


def _nearest_divisor(number: int, near: int) -> int:
    divisors = (count for count in range(1, min(number, 2 * near) + 1) if number % count == 0)
    return min(divisors, key=lambda each: abs(each - near))


def language_fields(
    s: Scenario,
    model: Model,
    strategy: str,
    accumulation: int,
    global_batch: int,
    follows: bool,
    warnings: list[str],
) -> dict[str, Any]:
    """Fills in the fields of splitting and tuning. Most stay empty unless the model is a language model or split.

    Unless the model `follows` its framework, the defaults are those of a plain program.
    """
    told = len(warnings)
    fields = _tuning(s, strategy, warnings)
    _check_model_has(s, model, warnings)
    if model.stored:
        warnings.append(model.stored.note(fields["tuning"]))
    if not (model.is_language or is_split(s)):
        return fields | {"framework": s.stack.name, "attention": s.attention}
    if is_split(s) and STRATEGIES[strategy].one_process:
        raise InputError(f"{strategy} cannot split a model. Use --strategy ddp, zero1 or fsdp.", "--strategy")
    # Megatron has no quantised weights, so QLoRA is assumed to run where FSDP would.
    sharded = "weights" in STRATEGIES[strategy].shards or fields["tuning"] == "qlora"
    named = bool(s.framework)
    s = replace(s, framework=s.framework or usual_framework(is_split(s), sharded or not model.decoder))
    usual = s.stack.defaults if follows or named else Defaults()
    if s.stack.compiles == "nothing" and model.decoder and fields["compile"] != "no":
        warnings.append(f"--compile has no effect under {s.framework}, whose kernels are fused already.")
        fields["compile"] = "no"
    tensor = (s.tp or 1) > 1
    for name, needs, there in (
        ("sequence_parallel", "--tp", tensor),
        ("tp_overlap", "--tp", tensor),
        ("expert_imbalance", "--ep", (s.ep or 1) > 1),
        *((name, "--ep", (s.ep or 1) > 1) for name in ("dispatcher", "ep_overlap", "shared_overlap")),
    ):
        if getattr(s, name) and not there:
            warnings.append(f"{flag(name)} has no effect without {needs}.")
    if (s.etp or 1) > 1 and (s.ep or 1) == 1 and s.etp != s.tp:
        warnings.append("--etp has no effect without --ep, since --tp then divides the experts.")
    if s.ep_overlap and s.shared_overlap:
        raise InputError(
            "cannot go with --ep-overlap, which hides the same traffic. Leave one out.", "--shared-overlap"
        )
    if tensor and (s.ep or 1) > 1 and not s.etp:
        warnings.append(
            "With --ep, each expert stays whole on its GPU, and --tp splits only the rest of a layer. "
            "--etp divides the experts."
        )
    if s.prefetch and (s.pp or 1) > 1:
        warnings.append(
            "--prefetch has little effect in a pipeline, whose stages gather their weights once a step."
        )
    if s.document_len and s.attention == "unfused":
        warnings.append("--document-len has no effect on unfused attention, which computes every score.")
    if s.padding and model.decoder and not s.stack.layers.hub_code:
        warnings.append(f"--padding has no effect under {s.framework}, whose attention takes no mask.")
    fields |= {name: model.traits.shape.get(name) for name in SHAPE_FIELDS}
    fields |= {name: getattr(s, name) or 1 for name in ("tp", "pp", "cp", "ep")}

    def chosen(name: str) -> Any:
        return getattr(usual if getattr(s, name) is None else s, name)

    written = model.decoder is not None
    keeps_fp8 = s.precision == "fp8" and s.stack.layers.transformer_engine
    if s.fp8_param_gather and not keeps_fp8:
        warnings.append("--fp8-param-gather has no effect without --precision fp8 and --framework megatron.")
    if usual.kernels == "fused" and model.is_language and not (written or s.kernels):
        warnings.append(
            f"The code of transformers is timed, though {s.framework} would fuse its kernels. For Liger's, which are "
            "like those, add --kernels fused."
        )
    fields |= {
        "framework": s.framework,
        "recompute": chosen("recompute"),
        "fp8_param_gather": keeps_fp8 and chosen("fp8_param_gather"),
        "objective": s.objective or "lm",
        "dispatcher": chosen("dispatcher") if fields["ep"] > 1 else None,
        "etp": s.etp or 1 if fields["ep"] > 1 else None,
        "ep_overlap": bool(s.ep_overlap) if fields["ep"] > 1 else None,
        "shared_overlap": bool(s.shared_overlap) if fields["ep"] > 1 else None,
        "attention": s.attention or _usual_attention(s, model.decoder),
        # A compiler fuses eager kernels better than they come fused.
        "kernels": s.kernels or (usual.kernels if written and fields["compile"] == "no" else "eager"),
        "fused_loss": chosen("fused_loss") if written else bool(s.fused_loss),
        "sequence_parallel": tensor and written and chosen("sequence_parallel"),
        "tp_overlap": tensor and bool(s.tp_overlap),
        "expert_imbalance": s.expert_imbalance or _USUAL_IMBALANCE if fields["ep"] > 1 else None,
        **_pipeline(s, model.decoder, accumulation, global_batch, warnings),
    }
    if fields["ep_overlap"] and (fields["recompute"] == "full" or fields["pp_schedule"] in ("1f1b", "gpipe")):
        warnings.append(
            "This overlap is hypothetical: frameworks pair micro-batches only without --recompute full, and "
            "under --pp only with --pp-schedule interleaved or dualpipe-v."
        )
    if (written or not s.stack.limits.splits) and (
        refused := refusal(replace(s, **fields, accumulation=accumulation))
    ):
        if named:
            raise refused
        other = replace(s, framework=usual_framework(split=True, sharded=not sharded))
        warnings[told:] = [f"{refused.message.partition('. Use')[0]}, so this assumes {other.framework}."]
        return language_fields(other, model, strategy, accumulation, global_batch, follows, warnings)
    return fields


def refusal(s: Scenario) -> InputError | None:
    """Gives the error for a completed layout that the framework would not run, or None."""
    limits, tp, pp, ep = s.stack.limits, s.tp or 1, s.pp or 1, s.ep or 1
    rules = (
        (
            not limits.splits and pp * ep > 1,
            "pp" if pp > 1 else "ep",
            "--pp or --ep",
            "--framework torchtitan",
        ),
        (
            not limits.tied_pipeline and s.tied and pp > 1,
            "pp",
            "a tied head in a pipeline",
            "--framework megatron",
        ),
        (
            not limits.copies_kv_heads and tp > (s.kv_heads or tp),
            "tp",
            "more tensor ranks than key and value heads",
            f"--tp {s.kv_heads}",
        ),
        (not limits.ep_below_tp and 1 < ep < tp, "ep", "fewer expert ranks than tensor ranks", f"--ep {tp}"),
        (
            limits.experts_need_sequence_parallel and s.experts and tp > 1 and not s.sequence_parallel,
            "sequence_parallel",
            "experts under --tp without sequence parallelism",
            "--sequence-parallel yes",
        ),
        (
            limits.whole_rounds and s.pp_schedule == "interleaved" and (s.accumulation or 1) % pp,
            "accumulation",
            "interleaving with micro-batches that --pp does not divide",
            f"--accumulation {-(-(s.accumulation or 1) // pp) * pp}",
        ),
    )
    for broken, name, what, fix in rules:
        if broken:
            return InputError(f"{s.framework} does not run {what}. Use {fix}.", flag(name))
    return None


def _usual_attention(s: Scenario, decoder: Decoder | None) -> str:
    """Transformers stores the scores of a model that PyTorch's fused attention cannot run."""
    lacking = decoder and decoder.unfused_since and transformers_release(s.torch) >= decoder.unfused_since
    return "unfused" if lacking and s.stack.layers.hub_code and (s.cp or 1) == 1 else "flash"


def _check_model_has(s: Scenario, model: Model, warnings: list[str]) -> None:
    """Refuses the fields that this model cannot follow, and warns of those that change nothing."""
    if s.media and not model.has_config and s.media != model.traits.media:
        raise InputError("is for a vision-language or speech model's config.json. Leave this out.", "--media")
    if model.decoder:
        return
    for name in SHAPE_FIELDS:
        if getattr(s, name) not in (None, False, model.traits.shape.get(name)):
            raise InputError(f"is for {_WRITTEN}, and llama and gpt. Use one, or leave this out.", flag(name))
    if s.objective == "dpo" or s.document_len:
        name = "--document-len" if s.document_len else "--objective"
        raise InputError(f"is only for {_WRITTEN}. Leave this out.", name)
    for name in ("cp", "etp", "sequence_parallel", "tp_overlap"):
        if getattr(s, name) not in (None, 1 if name in ("cp", "etp") else False):
            raise InputError(
                f"is only for {_WRITTEN}. Leave this out; --tp, --pp and --ep split any model.", flag(name)
            )
    idle: dict[str, object] = {} if model.has_config else {"attention": s.attention, "padding": s.padding}
    if not (model.has_config and model.is_language):
        idle |= {"kernels": s.kernels == "fused", "fused_loss": s.fused_loss}
    elif s.fused_loss and (s.tp or 1) > 1:
        raise InputError(
            "is Liger's here, which does not divide the vocabulary. Leave out this or --tp.", "--fused-loss"
        )
    warnings += [
        f"{flag(name)} has no effect: this model runs the operators that its own code has."
        for name, given in idle.items()
        if given
    ]


def _tuning(s: Scenario, strategy: str, warnings: list[str]) -> dict[str, Any]:
    tuning, offload = s.tuning or "full", s.offload or "none"
    adapters = {"lora_rank": s.lora_rank or 16, "lora_targets": s.lora_targets or "q v"}
    if tuning == "full":
        warnings += [
            f"{flag(name)} has no effect without --tuning lora or qlora."
            for name in adapters
            if getattr(s, name)
        ]
        adapters = dict.fromkeys(adapters)
    if s.offloaded_state == "all" and "weights" not in STRATEGIES[strategy].shards:
        raise InputError(
            "only FSDP can keep weights on the host. Use --strategy fsdp, or --offload optimizer.",
            "--offload",
        )
    if s.optimizer == "muon" and s.offloaded_state in ("optimizer", "all"):
        raise InputError(
            "Muon's matmuls on a CPU are not modelled. Keep it on the GPU, or use --optimizer adam.",
            "--offload",
        )
    return {
        "tuning": tuning,
        "offload": offload,
        "recompute": s.recompute or "none",
        "compile": s.compile or "no",
        **adapters,
    }


def refuse_pipeline(s: Scenario, asker: str) -> None:
    if (s.pp or 1) > 1:
        raise InputError(
            f"{asker} changes a whole model, and under a pipeline each rank holds only some of its layers. "
            "Leave one out. With --pp, use --recompute, --tuning, --precision or --bucket-mb instead.",
            "--pp",
        )


def _pipeline(
    s: Scenario, decoder: Decoder | None, micro_batches: int, global_batch: int, warnings: list[str]
) -> dict[str, Any]:
    ranks = s.pp or 1
    if ranks == 1:
        if (s.virtual_stages or 1) > 1 or s.pp_schedule not in (None, "1f1b"):
            warnings.append("--pp-schedule and --virtual-stages have no effect without --pp.")
        return {"pp_schedule": None, "virtual_stages": None}
    if s.method or s.schedule:
        refuse_pipeline(s, "--method" if s.method else "--schedule")
    each = s.virtual_stages or (2 if s.pp_schedule in ("interleaved", "dualpipe-v") else 1)
    schedule = s.pp_schedule or "1f1b"
    if each > 1 and schedule == "1f1b":
        schedule = "interleaved"
    if each > 1 and schedule == "gpipe":
        raise InputError(
            "gpipe has one stage per rank. Use --pp-schedule interleaved, or leave this out.",
            "--virtual-stages",
        )
    if schedule == "dualpipe-v" and each != 2:
        raise InputError("dualpipe-v has two stages per rank. Leave this out.", "--virtual-stages")
    if schedule == "dualpipe-v" and micro_batches < 2 * ranks:
        raise InputError(
            f"dualpipe-v needs two micro-batches for each rank, and has {micro_batches}. Use {2 * ranks} or more.",
            "--accumulation",
        )
    if decoder and ranks * each > (
        room := decoder.layers + 2
    ):  # the embedding and the head can each be a stage
        fix = f"--virtual-stages {room // ranks}" if ranks <= room else f"--pp {room} or less"
        raise InputError(
            f"{ranks * each:,} stages are too many for {decoder.layers} layers. Use {fix}.",
            "--virtual-stages" if ranks <= room else "--pp",
        )
    if schedule in ("interleaved", "zero-bubble") and not round_size(ranks, micro_batches):
        nearest, derived = round(micro_batches / ranks) * ranks, s.global_batch and not s.accumulation
        raise InputError(
            f"{schedule} takes micro-batches in equal rounds, and {micro_batches:,} on {ranks} ranks make none. "
            f"Use {nearest * (global_batch // micro_batches if derived else 1):,}.",
            "--global-batch" if derived else "--accumulation",
        )
    return {"pp_schedule": schedule, "virtual_stages": each}


def split_of(s: Scenario) -> Split:
    return Split(
        tensor=s.tp or 1,
        sequence_parallel=bool(s.sequence_parallel),
        tensor_overlap=bool(s.tp_overlap),
        context=s.cp or 1,
        expert=s.ep or 1,
        expert_tensor=s.etp or 1,
        deepep=s.dispatcher == "deepep",
        imbalance=s.expert_imbalance or 1.0,
    )
