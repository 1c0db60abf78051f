"""Warnings about a job that can be answered, but perhaps not as its asker expects, and refusals of some."""

from __future__ import annotations

from emulator.common.errors import InputError
from emulator.common.units import format_count
from emulator.hardware.calibration import Calibration
from emulator.hardware.choice import measured_only_gloo
from emulator.scenario.fields import Scenario
from emulator.scenario.sources import known_gpu
from emulator.strategies.job import Job
from emulator.trace.schema import Trace


def cautions_about(asked: Scenario, job: Job, trace: Trace, calibration: Calibration | None) -> list[str]:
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
    if trace.measurements and asked.gpu and trace.gpu and not known_gpu(trace.gpu, calibration):
        if known_gpu(asked.gpu) and not (asked.has_baseline or asked.gpu.lower().endswith((".yaml", ".yml"))):
            raise InputError(
                f"the trace's GPU, {trace.gpu!r}, is not in the catalogue, so its times cannot be rescaled. Give a "
                "--calibration that was made on it, or name a GPU that is like it in `trace import --gpu`.",
                "--gpu",
            )
        cautions.append(
            f"The trace's GPU, {trace.gpu!r}, is not in the catalogue, and is taken to be this one."
        )
    if (trace.origin, trace.gpu) == ("imported", "cpu") and not job.workload.gpu.is_cpu:
        cautions.append(
            "The profile was made on a CPU. Its times on a GPU are rough estimates, not measurements: profile it "
            "on any GPU, or give --baseline-ms."
        )
    convolves = any(primitive.convolution for primitive in trace.primitives)
    if asked.cudnn_v8 is False and job.precision.compute == "bf16" and convolves:
        raise InputError(
            "without its v8 API cuDNN takes no bf16 convolutions, and PyTorch's own slow ones are not modelled. "
            "Use --precision amp, or leave this out.",
            "--cudnn-v8",
        )
    if calibration and calibration.is_outdated:
        cautions.append(
            "The calibration was fitted by an earlier release, whose costs differ, so the range is wider. "
            "Run `calibrate --runs` again on the same runs."
        )
    links = job.machine.interconnect
    calibrated = links.network_calibrated or (links.link_calibrated and gpus > 1)
    if calibrated and getattr(job.strategy, "backend", None) == "nccl" and measured_only_gloo(calibration):
        cautions.append(
            "The calibration measured allreduce only on gloo, so NCCL's is an estimate. "
            "For what was measured, use --backend gloo."
        )
    return cautions + list(job.strategy.cautions(job) if gpus > 1 else ())
