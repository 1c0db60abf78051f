"""A scenario as resolved, in one line."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from emulator.common.text import plural, printable
from emulator.common.units import format_count
from emulator.prediction.predict import Prediction
from emulator.report.wording import in_tokens, joined, tokens_per_sample
from emulator.scenario.stages import types_of

_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B"}
_TUNINGS = {"lora": "LoRA", "qlora": "QLoRA"}
_COMPUTE = {"fp8": "fp8 and bf16", "nvfp4": "nvfp4 and bf16", "tf32": "tf32"}
_HABITS = {
    ("recompute", "selective"): "selective recomputation",
    ("recompute", "full"): "full recomputation",
    ("attention", "unfused"): "unfused attention",
    ("fused_loss", True): "fused loss",
    ("compile", "yes"): "compiled",
    ("compile", "cuda-graphs"): "compiled with CUDA graphs",
    ("optimizer", "adam-8bit"): "8-bit Adam",
    ("optimizer", "muon"): "Muon",
    ("offload", "optimizer"): "optimizer offloaded",
    ("offload", "activations"): "activations offloaded",
    ("offload", "optimizer+activations"): "optimizer and activations offloaded",
    ("offload", "all+activations"): "weights, optimizer and activations offloaded",
    ("objective", "dpo"): "DPO on pairs",
    ("offload", "all"): "weights and optimizer offloaded",
}


def precision_name(precision: str | None) -> str | None:
    return "fp32 with TF32 convolutions" if precision == "default" else precision


def named_parts(answer: Prediction) -> dict[str, str]:
    """Gives the title's parts in the order in which they are shown, without the empty ones."""
    fields, language = answer.scenario, in_tokens(answer)
    exact = language or fields["tuning"] != "full"
    length = tokens_per_sample(answer) // answer.completed.sequences
    parts = {
        "model": answer.model_name,
        "strategy": _strategy(answer),
        "layout": _layout(answer),
        "machine": _machine(answer),
        "batch": _batch(answer) + f", {precision_name(fields['precision'])}" * (not exact),
        "length": language and f"{length:,} tokens a sequence",
        "precision": exact and _precision(answer),
        "tuning": exact and _tuning(answer),
        "recompute": language and fields["recompute"] == "none" and "no recomputation",
        **{text: text for (name, value), text in _HABITS.items() if fields[name] == value},
        "framework": answer.completed.is_language and fields["framework"],
        "data": data_text(answer),
    }
    return {name: printable(text) for name, text in parts.items() if text}


def title(answer: Prediction) -> str:
    return " · ".join(named_parts(answer).values())


def title_lines(answer: Prediction) -> str:
    """Gives the terminal's title. A language model's takes three lines: the machine, the batch and the training."""
    parts = named_parts(answer)
    texts, cut = list(parts.values()), list(parts).index("batch")
    lines = [texts[:cut], texts[cut : cut + 3], texts[cut + 3 :]] if in_tokens(answer) else [texts]
    return "\n".join(map(" · ".join, lines))


def schedule_name(answer: Prediction) -> str:
    pipeline, name = answer.job.pipeline, answer.job.pipeline.schedule
    chunks = len(pipeline.stages) // pipeline.ranks
    return _SCHEDULES.get(name, name) + f" with {chunks} chunks a stage" * (chunks > 1)


def gpu_label(answer: Prediction) -> str:
    return answer.setup.unknown_gpu or answer.job.workload.gpu.label


def _strategy(answer: Prediction) -> str:
    """One GPU has no others to join, so no strategy is named for it."""
    job = answer.job
    if job.machine.gpus == 1:
        return ""
    if answer.scenario["sharding"] != "hybrid":
        return job.strategy.label
    group = getattr(job.strategy, "shard_group", 0)
    return job.strategy.label + (f" in groups of {group}" if group == job.mesh.shard else " inside each node")


def _machine(answer: Prediction) -> str:
    fields, machine = answer.scenario, answer.job.machine
    text = f"{fields['gpus']:,} × {gpu_label(answer)}"
    if fields["nodes"] > 1:
        text += f" in {fields['nodes']:,} {machine.interconnect.node_noun}s"
        if len(counts := Counter(machine.nodes.sizes)) > 1:
            text += f" ({' and '.join(f'{count:,} of {size}' for size, count in counts.items())})"
    return f"{text}, {answer.topology}" if fields["gpus"] > 1 else text


def degrees(fields: Mapping[str, Any], *names: str) -> str:
    return " × ".join(f"{name} {fields[name]}" for name in names if (fields[name] or 1) > 1)


def _layout(answer: Prediction) -> str:
    fields, split = answer.scenario, degrees(answer.scenario, "tp", "cp", "pp")
    replicas = split and f"{split} × {plural(answer.job.replicas, 'replica')}"
    options = fields["sequence_parallel"] and "sequence parallel", fields["tp_overlap"] and "tp overlap"
    schedule = fields["pp_schedule"] and schedule_name(answer)
    return joined(", ", replicas, degrees(fields, "ep"), schedule, *options)


def batch_text(answer: Prediction, samples: int) -> str:
    """Words a micro-batch of so many samples, and what gets one of its own."""
    noun = "pair" if answer.scenario["objective"] == "dpo" else "sequence"
    holder = "GPU" if answer.job.replicas == answer.job.machine.gpus else "replica"
    return f"{plural(samples, noun) if in_tokens(answer) else format(samples, ',')} per {holder}"


def _batch(answer: Prediction) -> str:
    text = batch_text(answer, answer.scenario["batch_per_gpu"]) if answer.batch_known else "batch as recorded"
    count = answer.job.batch.accumulation
    return text + f" × {answer.scenario['accumulation']:,} micro-batches" * (count > 1)


def _precision(answer: Prediction) -> str:
    """The same name stands for other types under another framework, strategy or way of tuning."""
    fields, kept = answer.scenario, answer.job.precision
    own = types_of(answer.completed).model
    weights = "nf4" if fields["tuning"] == "qlora" else own if kept.weights == "own" else kept.weights
    pieces = [f"{_COMPUTE.get(fields['precision'], kept.compute)} compute", f"{weights} weights"]
    if fields["tuning"] != "full":
        pieces += [f"{weight.dtype} adapters" for weight in answer.job.workload.weights.trained[:1]]
    elif kept.optimizer not in ("own", weights):
        pieces.append(f"{kept.optimizer} master copy")
    return ", ".join(pieces)


def _tuning(answer: Prediction) -> str:
    fields = answer.scenario
    if fields["tuning"] == "full":
        return "all weights trained"
    targets = "all linear layers" if fields["lora_targets"] == "all" else fields["lora_targets"]
    return f"{_TUNINGS[fields['tuning']]}, rank {fields['lora_rank']} on {targets}"


def data_text(answer: Prediction) -> str:
    fields = answer.scenario
    if fields["tokens"]:
        return f"{format_count(fields['tokens']).replace('.0', '')} tokens"
    samples = plural(fields["samples"], "sample") if fields["samples"] else ""
    return f"{fields['dataset']} ({samples})" if fields["dataset"] else samples
