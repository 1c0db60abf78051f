"""A scenario as resolved, in one line."""

from __future__ import annotations

from collections import Counter

from emulator.common.text import plural, printable
from emulator.common.units import format_count
from emulator.prediction.predict import Prediction
from emulator.report.rates import in_tokens, tokens_per_sample
from emulator.scenario.stages import types_of

_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B"}
_TUNINGS = {"lora": "LoRA", "qlora": "QLoRA"}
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


def named_parts(p: Prediction) -> dict[str, str]:
    """Gives the title's parts in the order in which they are shown, without the empty ones."""
    s, language = p.scenario, in_tokens(p)
    machine = f"{s['gpus']:,} × {gpu_label(p)}"
    if s["nodes"] > 1:
        machine += f" in {s['nodes']:,} {p.job.machine.interconnect.node_noun}s"
        if len(counts := Counter(p.job.machine.nodes.sizes)) > 1:
            machine += f" ({' and '.join(f'{count:,} of {size}' for size, count in counts.items())})"
    sequences = p.estimate.setup.scenario.sequences
    exact = language or s["tuning"] != "full"
    habits = [text for (name, value), text in _HABITS.items() if s[name] == value]
    parts = {
        "model": p.model_name,
        "strategy": _strategy(p),
        "layout": _layout(p),
        "machine": f"{machine}, {p.topology}" if s["gpus"] > 1 else machine,
        "batch": _batch(p) + f", {precision_name(s['precision'])}" * (not exact),
        "length": f"{tokens_per_sample(p) // sequences:,} tokens a sequence" if language else "",
        "precision": _precision(p) if exact else "",
        "tuning": _tuning(p) if exact else "",
        "recompute": "no recomputation" * (language and s["recompute"] == "none"),
        **{name: name for name in habits},
        "framework": s["framework"] if s["layers"] else "",
        "data": _data(p),
    }
    return {name: printable(text) for name, text in parts.items() if text}


def title_lines(p: Prediction) -> str:
    """Gives the terminal's title. A language model's takes three lines: the machine, the batch and the training."""
    parts = named_parts(p)
    texts, cut = list(parts.values()), list(parts).index("batch")
    lines = [texts[:cut], texts[cut : cut + 3], texts[cut + 3 :]] if in_tokens(p) else [texts]
    return "\n".join(map(" · ".join, lines))


def schedule_name(p: Prediction) -> str:
    name, each = p.job.pipeline.schedule, len(p.job.pipeline.stages) // p.job.pipeline.ranks
    return _SCHEDULES.get(name, name) + f" with {each} chunks a stage" * (each > 1)


def gpu_label(p: Prediction) -> str:
    return p.estimate.setup.unknown_gpu or p.job.workload.gpu.label


def _strategy(p: Prediction) -> str:
    """One GPU has no others to join, so no strategy is named for it."""
    job = p.job
    if job.machine.gpus == 1:
        return ""
    if p.scenario["sharding"] != "hybrid":
        return job.strategy.label
    group = getattr(job.strategy, "shard_group", 0)
    return job.strategy.label + (f" in groups of {group}" if group == job.mesh.shard else " inside each node")


def _layout(p: Prediction) -> str:
    s = p.scenario
    degrees = [f"{name} {s[name]}" for name in ("tp", "cp", "pp") if (s[name] or 1) > 1]
    pieces = [
        " × ".join([*degrees, plural(p.job.replicas, "replica")]) if degrees else "",
        f"ep {s['ep']}" if (s["ep"] or 1) > 1 else "",
        schedule_name(p) if s["pp_schedule"] else "",
        "sequence parallel" * bool(s["sequence_parallel"]),
        "tp overlap" * bool(s["tp_overlap"]),
    ]
    return ", ".join(filter(None, pieces))


def batch_holder(p: Prediction) -> str:
    """Names what gets a micro-batch of its own."""
    return "GPU" if p.job.replicas == p.job.machine.gpus else "replica"


def batch_size_text(p: Prediction, samples: int) -> str:
    noun = "pair" if p.scenario["objective"] == "dpo" else "sequence"
    return plural(samples, noun) if in_tokens(p) else f"{samples:,}"


def _batch(p: Prediction) -> str:
    s = p.scenario
    size = batch_size_text(p, s["batch_per_gpu"])
    text = f"{size} per {batch_holder(p)}" if p.batch_known else "batch as recorded"
    return text + f" × {s['accumulation']:,} micro-batches" * (p.job.batch.accumulation > 1)


def _precision(p: Prediction) -> str:
    """The same name stands for other types under another framework, strategy or way of tuning."""
    s, kept = p.scenario, p.job.precision
    own = types_of(p.estimate.setup.scenario, decoder=bool(s["layers"])).model
    weights = "nf4" if s["tuning"] == "qlora" else own if kept.weights == "own" else kept.weights
    compute = {"fp8": "fp8 and bf16", "nvfp4": "nvfp4 and bf16", "tf32": "tf32"}.get(
        s["precision"], kept.compute
    )
    pieces = [f"{compute} compute", f"{weights} weights"]
    if s["tuning"] != "full":
        pieces += [f"{weight.dtype} adapters" for weight in p.job.workload.weights.trained[:1]]
    elif kept.optimizer not in ("own", weights):
        pieces.append(f"{kept.optimizer} master copy")
    return ", ".join(pieces)


def _tuning(p: Prediction) -> str:
    s = p.scenario
    if s["tuning"] == "full":
        return "all weights trained"
    targets = "all linear layers" if s["lora_targets"] == "all" else s["lora_targets"]
    return f"{_TUNINGS[s['tuning']]}, rank {s['lora_rank']} on {targets}"


def _data(p: Prediction) -> str:
    s = p.scenario
    if s["tokens"]:
        return f"{format_count(s['tokens']).replace('.0', '')} tokens"
    samples = plural(s["samples"], "sample") if s["samples"] else ""
    return f"{s['dataset']} ({samples})" if s["dataset"] else samples
