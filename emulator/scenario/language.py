"""The fields of language models, fine-tuning and splitting: their defaults, and what cannot go together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from emulator.common.errors import InputError
from emulator.frameworks import usual_framework
from emulator.frameworks.record import Defaults, transformers_release
from emulator.scenario.completed import Completed
from emulator.scenario.fields import SHAPE_FIELDS, Scenario, flag
from emulator.scenario.model import Model
from emulator.strategies.registry import STRATEGIES
from emulator.strategies.schedules import round_size

_USUAL_IMBALANCE = 1.15
"""Real routing was 9 to 24% slower than forced even routing, in NVIDIA's published Megatron runs."""
_WRITTEN = "the language models that are written without torch, which `list models` names"


def follows_framework(asked: Scenario, model: Model) -> bool:
    """Tells whether the framework's defaults apply. An older name such as `llama-8b` has its own unless it is split."""
    return model.is_language and (asked.is_split or not (model.decoder and model.decoder.habits))


def check_degrees(asked: Scenario, gpus: int, shape: Mapping[str, int]) -> None:
    """Refuses a layout that these GPUs cannot hold, naming the nearest that suits them and the model's `shape`."""
    replica, stage, ep, etp = asked.replica_gpus, gpus // (asked.pp or 1), asked.ep or 1, asked.etp or 1
    if gpus % replica:
        degrees = {name: degree for name in ("tp", "pp", "cp") if (degree := getattr(asked, name) or 1) > 1}
        name, largest = max(degrees.items(), key=lambda item: item[1])
        others, fixes = replica // largest, []
        # Layers need not divide by the stages, but heads and tokens must by the other degrees.
        divided = {"tp": shape.get("kv_heads", largest), "pp": gpus // others, "cp": largest}[name]
        if name != "tp" or shape.get("heads", 0) % largest == 0 or gpus % others:
            fixes.append(f"--gpus {max(round(gpus / replica), 1) * replica}")
        if gpus % others == 0:
            among = math.gcd(gpus // others, divided)
            divisors = (count for count in range(1, min(among, 2 * largest) + 1) if among % count == 0)
            fixes.append(f"--{name} {min(divisors, key=lambda count: abs(count - largest))}")
        product, fix = " × ".join(f"{name} {degree}" for name, degree in degrees.items()), " or ".join(fixes)
        raise InputError(f"{gpus:,} GPUs do not divide into copies of {product}. Use {fix}.", flag(name))
    if stage % ep:
        cause = f"experts are spread over a stage's {stage:,} GPUs, which {ep} does not divide."
        raise InputError(f"{cause} Use --ep {math.gcd(stage, ep)}.", "--ep")
    if ep > 1 and stage // ep % etp:
        cause = f"ep {ep} × etp {etp} does not divide a stage's {stage:,} GPUs."
        raise InputError(f"{cause} Use --etp {math.gcd(stage // ep, etp)}.", "--etp")


def tuning_fields(asked: Scenario, full: Completed) -> dict[str, Any]:
    if full.offloaded_state == "all" and "weights" not in STRATEGIES[full.strategy].shards:
        fix = "Use --strategy fsdp, or --offload optimizer."
        raise InputError(f"only FSDP can keep weights on the host. {fix}", "--offload")
    if asked.optimizer == "muon" and full.offloaded_state != "none":
        fix = "Keep it on the GPU, or use --optimizer adam."
        raise InputError(f"Muon's matmuls on a CPU are not modelled. {fix}", "--offload")
    adapters = {"lora_rank": asked.lora_rank or 16, "lora_targets": asked.lora_targets or "q v"}
    adapters["lora_dropout"] = asked.lora_dropout or 0.0
    return dict.fromkeys(adapters) if full.tuning == "full" else adapters


def framework_fields(asked: Scenario, full: Completed) -> dict[str, Any]:
    """Settles the framework, and what it decides. Most of that stays empty unless the model is split or has a shape."""
    model = full.sources.model
    _check_model_has(asked, model)
    values = _expert_fields(asked) | _pipeline_fields(asked, full)
    if not (model.is_language or asked.is_split):
        return values | {"framework": asked.framework_spec.name}
    if asked.is_split and STRATEGIES[full.strategy].one_process:
        fix = "Use --strategy ddp, zero1 or fsdp."
        raise InputError(f"{full.strategy} cannot split a model. {fix}", "--strategy")
    full = full.updated(**values, **{name: model.traits.shape.get(name) for name in SHAPE_FIELDS})
    # Megatron has no quantised weights, so QLoRA is assumed to run where FSDP would.
    sharded = "weights" in STRATEGIES[full.strategy].shards or full.tuning == "qlora"
    usual = usual_framework(asked.is_split, sharded or not model.decoder)
    full = _under(asked.framework or usual, asked, full)
    refused = refusal(full) if model.decoder or not full.framework_spec.limits.splits else None
    if refused and not asked.framework:
        other = usual_framework(split=True, sharded=not sharded)
        assumed = f"{refused.message.partition('. Use')[0]}, so this assumes {other}."
        full = _under(other, asked, full).updated(warnings=(*full.warnings, assumed))
        refused = refusal(full)
    if refused:
        raise refused
    return vars(full)  # it is already updated, so every field is given back


def _under(framework: str, asked: Scenario, full: Completed) -> Completed:
    """Fills in this framework's defaults. A model that follows none gets a plain program's, unless one was named."""
    full = full.updated(framework=framework)
    spec, decoder = full.framework_spec, full.sources.model.decoder
    usual = spec.defaults if asked.framework or follows_framework(asked, full.sources.model) else Defaults()
    compiled = "no" if decoder and spec.compiles == "nothing" else asked.compile or "no"
    # Transformers stores the scores of a model that PyTorch's fused attention cannot run.
    lacking = decoder and decoder.unfused_since and transformers_release(full.torch) >= decoder.unfused_since
    attention = "unfused" if lacking and spec.layers.hub_code and full.cp == 1 else "flash"
    keeps_fp8 = asked.precision == "fp8" and spec.layers.transformer_engine

    def chosen(name: str) -> Any:
        return getattr(usual if getattr(asked, name) is None else asked, name)

    return full.updated(
        compile=compiled,
        recompute=chosen("recompute"),
        fp8_param_gather=keeps_fp8 and chosen("fp8_param_gather"),
        objective=asked.objective or "lm",
        dispatcher=chosen("dispatcher") if full.ep > 1 else None,
        attention=asked.attention or attention,
        # A compiler fuses eager kernels better than they come fused.
        kernels=asked.kernels or (usual.kernels if decoder and compiled == "no" else "eager"),
        fused_loss=chosen("fused_loss") if decoder else bool(asked.fused_loss),
        sequence_parallel=full.tp > 1
        and (chosen("sequence_parallel") if decoder else bool(asked.sequence_parallel)),
        tp_overlap=full.tp > 1 and bool(asked.tp_overlap),
    )


def refusal(full: Completed) -> InputError | None:
    """Gives the error for a layout that the framework would not run, or None."""
    limits, tp, pp, ep = full.framework_spec.limits, full.tp, full.pp, full.ep

    def refuse(name: str, what: str, fix: str) -> InputError:
        return InputError(f"{full.framework} does not run {what}. Use {fix}.", flag(name))

    if not limits.splits and pp * ep > 1:
        return refuse("pp" if pp > 1 else "ep", "--pp or --ep", "--framework torchtitan")
    if not limits.tied_pipeline and full.tied and pp > 1:
        return refuse("pp", "a tied head in a pipeline", "--framework megatron")
    if not limits.copies_kv_heads and tp > (full.kv_heads or tp):
        return refuse("tp", "more tensor ranks than key and value heads", f"--tp {full.kv_heads}")
    if not limits.ep_below_tp and 1 < ep < tp:
        return refuse("ep", "fewer expert ranks than tensor ranks", f"--ep {tp}")
    if limits.experts_need_sequence_parallel and full.experts and tp > 1 and not full.sequence_parallel:
        what = "experts under --tp without sequence parallelism"
        return refuse("sequence_parallel", what, "--sequence-parallel yes")
    if limits.whole_rounds and full.pp_schedule == "interleaved" and full.accumulation % pp:
        what = "interleaving with micro-batches that --pp does not divide"
        return refuse("accumulation", what, f"--accumulation {-(-full.accumulation // pp) * pp}")
    return None


def _check_model_has(asked: Scenario, model: Model) -> None:
    """Refuses the fields that this model cannot follow."""
    if asked.media and not model.has_config and asked.media != model.traits.media:
        raise InputError("is for a vision-language or speech model's config.json. Leave this out.", "--media")
    if model.decoder:
        return
    for name in SHAPE_FIELDS:
        if getattr(asked, name) not in (None, False, model.traits.shape.get(name)):
            raise InputError(f"is for {_WRITTEN}, and llama and gpt. Use one, or leave this out.", flag(name))
    if asked.objective == "dpo" or asked.document_len:
        name = "--document-len" if asked.document_len else "--objective"
        raise InputError(f"is only for {_WRITTEN}. Leave this out.", name)
    if model.has_config and model.is_language and asked.fused_loss and (asked.tp or 1) > 1:
        fix = "Leave out this or --tp."
        raise InputError(f"is Liger's here, which does not divide the vocabulary. {fix}", "--fused-loss")


def _expert_fields(asked: Scenario) -> dict[str, Any]:
    if asked.ep_overlap and asked.shared_overlap:
        cause = "cannot go with --ep-overlap, which hides the same traffic."
        raise InputError(f"{cause} Leave one out.", "--shared-overlap")
    values = {
        "etp": asked.etp or 1,
        "dispatcher": asked.dispatcher,
        "ep_overlap": bool(asked.ep_overlap),
        "shared_overlap": bool(asked.shared_overlap),
        "expert_imbalance": asked.expert_imbalance or _USUAL_IMBALANCE,
    }
    return values if (asked.ep or 1) > 1 else dict.fromkeys(values)


def refuse_pipeline(scenario: Scenario, asker: str) -> None:
    if (scenario.pp or 1) > 1:
        raise InputError(
            f"{asker} changes a whole model, and under a pipeline each rank holds only some of its layers. "
            "Leave one out. With --pp, use --recompute, --tuning, --precision or --bucket-mb instead.",
            "--pp",
        )


def _pipeline_fields(asked: Scenario, full: Completed) -> dict[str, Any]:
    ranks, count, decoder = full.pp, full.accumulation, full.sources.model.decoder
    if ranks == 1:
        return {"pp_schedule": None, "virtual_stages": None}
    if asked.method or asked.schedule:
        refuse_pipeline(asked, "--method" if asked.method else "--schedule")
    stages = asked.virtual_stages or (2 if asked.pp_schedule in ("interleaved", "dualpipe-v") else 1)
    schedule = asked.pp_schedule or "1f1b"
    if stages > 1 and schedule == "1f1b":
        schedule = "interleaved"
    if stages > 1 and schedule == "gpipe":
        fix = "Use --pp-schedule interleaved, or leave this out."
        raise InputError(f"gpipe has one stage per rank. {fix}", "--virtual-stages")
    if schedule == "dualpipe-v" and stages != 2:
        raise InputError("dualpipe-v has two stages per rank. Leave this out.", "--virtual-stages")
    if schedule == "dualpipe-v" and count < 2 * ranks:
        cause = f"dualpipe-v needs two micro-batches for each rank, and has {count}."
        raise InputError(f"{cause} Use {2 * ranks} or more.", "--accumulation")
    # The embedding and the head can each be a stage.
    if decoder and ranks * stages > (room := decoder.layers + 2):
        cause = f"{ranks * stages:,} stages are too many for {decoder.layers} layers."
        if ranks > room:
            raise InputError(f"{cause} Use --pp {room} or less.", "--pp")
        raise InputError(f"{cause} Use --virtual-stages {room // ranks}.", "--virtual-stages")
    if schedule in ("interleaved", "zero-bubble") and not round_size(ranks, count):
        nearest, derived = round(count / ranks) * ranks, asked.global_batch and not asked.accumulation
        raise InputError(
            f"{schedule} takes micro-batches in equal rounds, and {count:,} on {ranks} ranks make none. "
            f"Use {nearest * (full.global_batch // count if derived else 1):,}.",
            "--global-batch" if derived else "--accumulation",
        )
    return {"pp_schedule": schedule, "virtual_stages": stages}
