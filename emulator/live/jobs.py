"""From a real call of a model to the job that times it. What the user gave overrules what is detected."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from emulator.capture.operators import tensors_in
from emulator.capture.record.engines import cuda_fp32_precision, cudnn_switches
from emulator.capture.record.sizes import batch_of, time_first_caution
from emulator.capture.subject import Call
from emulator.capture.tracer import is_channels_last
from emulator.common.errors import InputError
from emulator.live.capturing import capture_call
from emulator.live.replicas import scatter
from emulator.prediction.memory import memory_use, usable_bytes
from emulator.prediction.resolve import Setup, resolve
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.sources import trace_of
from emulator.sim.ledger import Memory
from emulator.strategies.job import Job
from emulator.trace.inputs import InputShape
from emulator.trace.schema import Precision, Trace

_STORED: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
_PRODUCTS = ("linear", "conv", "matmul", "addmm", "bmm", "einsum", "multi_head_attention", "lstm", "gru")
_ANY_STEP_MS = 1e5
_FROM_THE_LOOP = ("accumulation", "workers", "loader_ms_per_sample", "prefetch_factor", "cpu_cores")


@dataclass(frozen=True, eq=False)
class CallJob:
    scenario: Scenario
    """The same question, for `predict`."""
    job: Job
    memory: list[Memory] | None
    usable_bytes: float
    warnings: tuple[str, ...]
    trace: Trace
    own: bool
    """Whether the trace is of the script's model, and not a stand-in."""
    fed: bool = False
    """Whether its input is another model's result."""

    @cached_property
    def input_bytes(self) -> float:
        return sum(self.job.workload.role_bytes("input", self.job.device_batch))


def check(scenario: Scenario) -> tuple[Setup, list[str]]:
    """Refuses a bad scenario before the script starts, as far as that can be done without its model."""
    for name in ("tp", "pp", "cp", "ep"):
        if getattr(scenario, name, None) not in (None, 1):
            raise InputError(
                "a running script's model cannot be split. Ask `predict` about that.", flag(name)
            )
    idle = [
        f"{flag(name)} has no effect: the real loop decides."
        for name in scenario.given()
        if name in _FROM_THE_LOOP
    ]
    if not (scenario.model or scenario.trace):
        scenario = scenario.but(input=None, baseline_input=None, method=None, schedule=None)
        if (
            scenario.has_baseline
        ):  # it describes the script's model, so it must not be held against the default one
            scenario = scenario.but(baseline_ms=_ANY_STEP_MS, baseline_epoch=None, baseline_throughput=None)
    setup = resolve(scenario)
    setup.require_memory()
    return setup, idle


def autocast_type() -> torch.dtype | None:
    return next((torch.get_autocast_dtype(d) for d in ("cuda", "cpu") if torch.is_autocast_enabled(d)), None)


class AutocastWatch(TorchFunctionMode):
    """Sees the type that products run in. Accelerate turns autocast on only inside the model's `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self.dtype = autocast_type()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.dtype is None and getattr(func, "__name__", "").startswith(_PRODUCTS):
            self.dtype = autocast_type()
        return func(*args, **(kwargs or {}))


def detect_loop(
    weights: Sequence[torch.Tensor], main: torch.Tensor, autocast: torch.dtype | None
) -> dict[str, Any]:
    """A call's precision and layout, from the model's parameters and its main input, and cuDNN's switches."""
    precision = _STORED.get(max(weights, key=torch.numel).dtype) if weights else None
    if autocast:
        precision = precision or ("bf16-mixed" if autocast == torch.bfloat16 else "amp")
    last = any(is_channels_last(each) for each in (main, *weights[:1]))
    layout = "channels-last" if last else None
    return {"precision": precision or cuda_fp32_precision(), "layout": layout, **cudnn_switches()}


class CallJobs:
    """For one model. It is captured once, and rescaled to the other batch and input sizes that it meets."""

    def __init__(self, given: Scenario, devices: int, dim: int) -> None:
        self.given, self.devices, self.dim = given, devices, dim
        self._traces: dict[Hashable, Trace] = {}
        self._baseline: dict[str, Any] = {}

    def job_for(self, module: nn.Module, call: Call, detected: dict[str, Any]) -> CallJob:
        given, pieces = self.given, scatter(call, self.devices, self.dim)
        batch, (per_gpu, shape) = batch_of(module, call, self.dim)[0], batch_of(module, pieces[0], self.dim)
        sample = None
        if given.model or given.trace:
            trace = trace_of(given)
        else:
            sample, trained = shape, tuple(parameter.requires_grad for parameter in module.parameters())
            through = tuple(tensor.requires_grad for tensor in tensors_in([call.args, call.kwargs]))
            if not any(trained) and (given.gpus or 1) > 1:  # several GPUs need gradients to exchange
                through = ()
            sizes = (per_gpu, batch_of(module, pieces[0])) if self.dim else _rescalable(call, sample)
            key = (len(call.args), *call.kwargs, trained, through, sizes)
            if key not in self._traces:
                self._traces[key] = capture_call(module, pieces[0], through)
            trace = self._traces[key]
            if self.dim:
                batch, per_gpu = trace.batch * len(pieces), trace.batch
        if not trace.batch_known:
            batch, per_gpu = self.devices, 1
        found = {**detected, "input": sample and str(sample)}
        scenario = Scenario(**{**found, **given.given()}).but(
            trace=trace, batch_per_gpu=per_gpu, accumulation=1
        )
        timed, caution = self._resolved(scenario, batch), not self.dim and time_first_caution(module, call)
        fed = any(tensor.grad_fn for tensor in tensors_in([call.args, call.kwargs]) if tensor.requires_grad)
        return replace(timed, warnings=(*timed.warnings, caution) if caution else timed.warnings, fed=fed)

    def _resolved(self, scenario: Scenario, batch: int) -> CallJob:
        given, first = self.given, not self._baseline
        setup = resolve(
            Scenario(**{**self._baseline, **scenario.given()}) if given.has_baseline else scenario
        )
        if first:  # a baseline describes the first call, and does not follow a ragged batch or an evaluation
            names = ("baseline_batch", "baseline_input", "baseline_precision")
            self._baseline = {name: getattr(setup.scenario, name) for name in names}
        job = setup.job.with_batch(size=batch).with_habits(loader=None, sync=given.sync or "none")
        irrelevant = ["--loader-ms-per-sample", "Give --precision"] + ["accepts only inputs of"] * (
            setup.scenario.input == setup.trace.input
        )
        warnings = [
            warning for warning in setup.warnings if not any(words in warning for words in irrelevant)
        ]
        asked = {"batch_per_gpu": job.device_batch, "global_batch": job.step_samples}
        for name, real in asked.items():
            if first and getattr(given, name) not in (None, real):
                warnings.append(f"{flag(name)} has no effect: the loop's own is {real:,}.")
        memory = memory_use(job, setup.constants.overhead)
        if given.has_baseline:
            scenario = Scenario(**{**self._baseline, **scenario.given()})
        if job.one_process and batch % self.devices:
            scenario = scenario.but(global_batch=batch)
        usable, own = usable_bytes(job, setup.constants.overhead), not (given.model or given.trace)
        usable -= memory.needed - memory.most if memory else 0
        return CallJob(
            scenario, job, memory.per_gpu if memory else None, usable, tuple(warnings), setup.trace, own
        )


def _rescalable(call: Call, sample: InputShape) -> Hashable:
    """Alike for calls that one trace can be rescaled to: along dimension 0, and in its pixels or tokens.

    A second length, such as a decoder's, needs a new trace once it differs by a factor of 1.4.
    """
    others = {
        round(2 * math.log2(tensor.shape[1]))
        for tensor in tensors_in([call.args, call.kwargs])
        if tensor.dim() > 1 and tensor.shape[1] not in (0, *sample.dims)
        if sample.kind == "sequence" or (tensor.dim() == 2 and not tensor.is_floating_point())
    }
    return sample.kind, len(sample.dims), sample.dims[0] if sample.kind != "sequence" else 0, *sorted(others)
