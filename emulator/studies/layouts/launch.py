"""A layout as the flags of the framework that runs it. They cover the layout only, not the model or the data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from emulator.parallel.stages import stage_layers
from emulator.prediction.predict import Prediction
from emulator.scenario.fields import Scenario
from emulator.strategies.job import Job
from emulator.trace.inputs import parse_input

_TORCH_SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zero-bubble": "InterleavedZeroBubble",
}


def launch_of(p: Prediction) -> dict[str, Any] | None:
    """`flags` has an option with its value in each item. `notes` say what has no flag."""
    s = p.estimate.setup.scenario
    if not s.is_language:
        return None
    name, write = {
        "megatron": ("Megatron-LM", _megatron),
        "torchtitan": ("torchtitan", _torchtitan),
        "transformers": ("Hugging Face's Trainer", _trainer),
    }[s.framework or "transformers"]
    items = list(write(s, p.job))
    return {
        "framework": name,
        "flags": [each for each in items if each.startswith("--")],
        "notes": [each for each in items if not each.startswith("--")],
    }


def _megatron(s: Scenario, job: Job) -> Iterator[str]:
    degrees = {"tensor-model": s.tp, "pipeline-model": s.pp, "context": s.cp, "expert-model": s.ep}
    yield from (
        f"--{name}-parallel-size {each}"
        for name, each in degrees.items()
        if each != 1 or ("model" in name and name != "expert-model")
    )
    if s.ep != 1 and s.tp != 1:
        yield "--expert-tensor-parallel-size 1"
    if s.ep != 1:
        yield "--moe-token-dispatcher-type alltoall"
    counts = stage_layers(s.layers or 0, (s.pp or 1) * (s.virtual_stages or 1), "megatron")
    if len(set(counts)) > 1:
        yield f"--pipeline-model-parallel-layout 'E{'|'.join('t' * each for each in counts)}L'"
    elif (s.virtual_stages or 1) > 1:
        yield f"--num-virtual-stages-per-pipeline-rank {s.virtual_stages}"
    if s.pp_schedule in ("gpipe", "zero-bubble"):
        yield f"Megatron-LM itself has no {s.pp_schedule} schedule."
    yield f"--micro-batch-size {s.batch_per_gpu}"
    yield f"--global-batch-size {s.global_batch}"
    yield f"--seq-length {parse_input(s.input).size}"
    switches = {
        "--sequence-parallel": s.sequence_parallel,
        "--tp-comm-overlap": s.tp_overlap,
        "--use-distributed-optimizer": s.strategy == "zero1",
        f"--num-distributed-optimizer-instances {job.mesh.replica}": s.strategy == "zero1"
        and s.sharding == "hybrid",
        "--overlap-grad-reduce": s.overlap and s.strategy in ("ddp", "zero1"),
        "--overlap-param-gather": s.overlap and s.strategy == "zero1",
        f"--recompute-granularity {s.recompute}": s.recompute != "none",
        "--recompute-method uniform": s.recompute == "full",
        "--recompute-num-layers 1": s.recompute == "full",
        "--cross-entropy-loss-fusion": s.fused_loss,
        "--cross-entropy-fusion-impl te": s.fused_loss,
        "--optimizer-cpu-offload": s.offload != "none",
        "--use-precision-aware-optimizer": s.offload != "none",
        f"No flag is given for {s.strategy}.": s.strategy not in ("ddp", "zero1"),
    }
    yield from (each for each, wanted in switches.items() if wanted)


def _torchtitan(s: Scenario, job: Job) -> Iterator[str]:
    mesh, pipelined = job.mesh, s.pp != 1
    yield f"--parallelism.data_parallel_shard_degree {mesh.shard}"
    degrees = {"data_parallel_replicate": mesh.replica, "tensor_parallel": s.tp, "pipeline_parallel": s.pp}
    degrees |= {"context_parallel": s.cp, "expert_parallel": s.ep}
    yield from (f"--parallelism.{name}_degree {each}" for name, each in degrees.items() if each != 1)
    if pipelined:
        yield f"--parallelism.pipeline_parallel_schedule {_TORCH_SCHEDULES[s.pp_schedule or '1f1b']}"
        yield f"--parallelism.num_pp_microbatches {s.accumulation}"
    if s.strategy == "zero2":
        yield "--parallelism.fsdp_reshard_after_forward never"
    wishes = {
        f"{s.virtual_stages} stages on each pipeline rank": s.pp_schedule in ("interleaved", "zero-bubble"),
        f"micro-batches of {s.batch_per_gpu} and a global batch of {s.global_batch} sequences": True,
        f"activation checkpointing: {s.recompute}": True,
        "async tensor parallelism": s.tp_overlap,
        "no sequence parallelism": s.tp != 1 and not s.sequence_parallel,
        "the chunked loss": s.fused_loss,
        "CPU offload": s.offload != "none",
    }
    yield f"In its config, set {'; '.join(each for each, wanted in wishes.items() if wanted)}."


def _trainer(s: Scenario, job: Job) -> Iterator[str]:
    yield f"--per_device_train_batch_size {s.batch_per_gpu}"
    yield f"--gradient_accumulation_steps {s.accumulation}"
    sharded = "gradients" in job.strategy.shards and (s.gpus != 1 or s.offload == "all")
    words = [f"sharding {'inside each node' if s.sharding == 'hybrid' else 'over all GPUs'}"]
    words += ["without resharding after forward"] * (s.strategy == "zero2")
    words += ["with CPU offload"] * (s.offload == "all")
    switches = {
        "--gradient_checkpointing": s.recompute == "full",
        f"Turn on FSDP, {', '.join(words)}.": sharded,
        "Shard the optimizer with ZeroRedundancyOptimizer.": s.strategy == "zero1" and s.gpus != 1,
        "Checkpoint only the attention of each layer, which the Trainer has no flag for.": s.recompute
        == "selective",
        "Use a fused linear cross-entropy, such as Liger's.": s.fused_loss,
        "Offload the optimizer, as DeepSpeed's offload_optimizer does.": s.offload == "optimizer",
    }
    yield from (each for each, wanted in switches.items() if wanted)
