"""From a real call of a model to the job that times it. What the user gave overrules what is detected."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from emulator.capture.meta.capture import capture
from emulator.capture.record.engines import cuda_fp32_precision
from emulator.capture.subject import Call, shape_of, weightless_copy
from emulator.capture.tracer import is_channels_last
from emulator.common.errors import InputError
from emulator.live.hollow import shape_only
from emulator.live.replicas import scatter
from emulator.prediction.memory import memory_use
from emulator.prediction.resolve import Setup, resolve
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.sources import trace_of
from emulator.sim.ledger import Memory
from emulator.strategies.job import Job
from emulator.trace.schema import Precision, Trace

_STORED: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
_FROM_THE_LOOP = ("accumulation", "workers", "loader_ms_per_sample", "prefetch_factor", "cpu_cores")


@dataclass(frozen=True, eq=False)
class CallJob:
    scenario: Scenario
    """The same question, for `predict`."""
    job: Job
    memory: list[Memory] | None
    fits: bool
    warnings: tuple[str, ...]


def check(scenario: Scenario) -> tuple[Setup, list[str]]:
    """Refuses a bad scenario before the script starts, as far as that can be done without its model."""
    idle = [
        f"{flag(name)} has no effect: the real loop decides."
        for name in scenario.given()
        if name in _FROM_THE_LOOP
    ]
    if not (scenario.model or scenario.trace):
        scenario = scenario.but(input=None, baseline_input=None, method=None, schedule=None)
    return resolve(scenario), idle


def detect_loop(weight: torch.Tensor | None, main: torch.Tensor) -> dict[str, Any]:
    """The precision and layout of a call, from the model's first parameter and its main input."""
    precision = _STORED.get(weight.dtype) if weight is not None else None
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        precision = precision or "amp"
    last = any(is_channels_last(each) for each in (main, weight) if each is not None)
    return {"precision": precision or cuda_fp32_precision(), "layout": "channels-last" if last else None}


class CallJobs:
    """For one model. It is captured once, and rescaled to the other batch and input sizes that it meets."""

    def __init__(self, given: Scenario, devices: int, dim: int) -> None:
        self.given, self.devices, self.dim = given, devices, dim
        self._traces: dict[Hashable, Trace] = {}
        self._baseline: dict[str, Any] = {}

    def job_for(self, module: nn.Module, call: Call, detected: dict[str, Any]) -> CallJob:
        given, light = self.given, call.map(lambda t: shape_only(t) if t.is_floating_point() else t)
        pieces = scatter(light, self.devices, self.dim)
        whole, piece = light.main, pieces[0].main
        assert whole is not None and piece is not None
        batch, per_gpu = whole.shape[self.dim], piece.shape[self.dim]
        sample = None
        if given.model or given.trace:
            trace = trace_of(given)
        else:
            sample = shape_of(piece, module)
            # A trace can be rescaled only along dimension 0, and in its pixels or tokens.
            rescaled = (sample.kind, len(sample.dims), sample.dims[0] if sample.kind != "sequence" else 0)
            trained = tuple(each.requires_grad for each in module.parameters())
            key = (len(call.args), *call.kwargs, trained, piece.shape if self.dim else rescaled)
            if key not in self._traces:
                self._traces[key] = _capture(module, pieces[0], any(trained))
            trace = self._traces[key]
            if self.dim:
                batch, per_gpu = trace.batch * len(pieces), trace.batch
        if not trace.batch_known:
            batch, per_gpu = self.devices, 1
        found = {**detected, "input": sample and str(sample)}
        scenario = Scenario(**{**found, **given.given()}).but(
            trace=trace, batch_per_gpu=per_gpu, accumulation=1
        )
        return self._resolved(scenario, batch)

    def _resolved(self, scenario: Scenario, batch: int) -> CallJob:
        given, first = self.given, not self._baseline
        setup = resolve(
            Scenario(**{**self._baseline, **scenario.given()}) if given.has_baseline else scenario
        )
        if first:  # a baseline describes the first call, and does not follow a ragged batch or an evaluation
            names = ("baseline_batch", "baseline_input", "baseline_precision")
            self._baseline = {name: getattr(setup.scenario, name) for name in names}
        job = setup.job.with_batch(size=batch).with_habits(loader=None, sync=given.sync or "none")
        irrelevant = ["--loader-ms-per-sample"] + ["accepts only inputs of"] * (
            setup.scenario.input == setup.trace.input
        )
        warnings = [each for each in setup.warnings if not any(words in each for words in irrelevant)]
        asked = {"batch_per_gpu": job.device_batch, "global_batch": job.step_samples}
        for name, real in asked.items():
            if first and getattr(given, name) not in (None, real):
                warnings.append(f"{flag(name)} has no effect: the loop's own is {real:,}.")
        memory = memory_use(job, setup.constants.overhead)
        if given.has_baseline:
            scenario = Scenario(**{**self._baseline, **scenario.given()})
        if job.one_process and batch % self.devices:
            scenario = scenario.but(global_batch=batch)
        return CallJob(
            scenario, job, memory.per_gpu if memory else None, not memory or memory.fits, tuple(warnings)
        )


def _capture(module: nn.Module, call: Call, trained: bool) -> Trace:
    try:
        return capture(module if trained else weightless_copy(module).requires_grad_(), call)
    except InputError as error:
        raise InputError(
            f"{error.message} A trace or a built-in model can also be given to stand in for it: --trace or --model."
        ) from error
