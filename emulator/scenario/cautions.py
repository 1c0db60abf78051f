"""Warnings about a job that can be answered, but perhaps not as its asker expects."""

from __future__ import annotations

from emulator.common.units import format_count
from emulator.costs.workload import first_convolutions
from emulator.scenario.fields import Scenario
from emulator.scenario.sources import known_gpu
from emulator.strategies.data_parallel import chunk_sizes
from emulator.strategies.job import Job
from emulator.strategies.shard_units import repeated_blocks
from emulator.trace.schema import Trace

_CHECKED_DATA_PARALLEL_GPUS = 4


def cautions_about(asked: Scenario, job: Job, trace: Trace) -> list[str]:
    cautions, gpus = [], job.machine.gpus
    if trace.origin != "family":
        if abs(job.workload.parameter_ratio - 1) > 0.2:
            cautions.append(
                f"{trace.name} has {format_count(trace.parameter_count)} parameters. --params changes only the bytes "
                f"sent and stored, not compute; for a model of another size, use --model {trace.family}."
            )
        if asked.modules or asked.embedding_params:
            cautions.append(
                "--modules and --embedding-params shape a family only, so they have no effect here."
            )
    if trace.measurements and asked.gpu and trace.gpu and not known_gpu(trace.gpu):
        cautions.append(
            f"The trace's GPU, {trace.gpu!r}, is not in the catalogue, so its times are not rescaled."
        )
    if job.options.find_unused and len(job.workload.weights.trained) < len(job.workload.weights.parameters):
        cautions.append(
            "Parameters without gradients are taken to be frozen. If they are only unused, DDP sends them too."
        )
    sharded = gpus > 1 and job.options.strategy in ("fsdp", "zero2")
    if sharded and job.options.shard_units is None and not repeated_blocks(job.workload.trace):
        cautions.append(
            "The model has no repeated blocks, so it is one shard unit: gathered whole, with no overlap."
        )
    if job.options.strategy == "dp":
        if idle := gpus - len(chunk_sizes(job.options.batch, gpus)):
            cautions.append(f"A batch of {job.options.batch:,} leaves {idle} of the {gpus} GPUs idle.")
        if gpus > 1 and job.options.replans and len(first_convolutions(job.workload.trace)):
            cautions.append(
                "Keep cudnn.benchmark off: from PyTorch 2.1 on, DataParallel would repeat its search in every "
                "step, at about 50 ms per distinct convolution."
            )
        if gpus > _CHECKED_DATA_PARALLEL_GPUS:
            cautions.append(
                f"Extrapolating: published DataParallel runs have at most {_CHECKED_DATA_PARALLEL_GPUS} GPUs."
            )
    return cautions
