"""Turns a real call of a model into the job that times it. What the user gave overrules what is detected."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from emulator.capture.operators import tensors_in
from emulator.capture.record.loop import cuda_fp32_precision, cudnn_switches
from emulator.capture.record.sizes import batch_of, time_first_caution
from emulator.capture.subject import ModelCall
from emulator.capture.tracer import is_channels_last
from emulator.common.errors import InputError
from emulator.live.capturing import capture_call
from emulator.live.replicas import scatter
from emulator.prediction.memory import memory_use, usable_bytes
from emulator.prediction.resolve import resolve
from emulator.prediction.setup import Setup
from emulator.scenario.completed import DEGREES
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.sources import trace_of
from emulator.sim.ledger import Memory
from emulator.strategies.job import Job
from emulator.trace.inputs import InputShape
from emulator.trace.schema import Precision, Trace

_STORED: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
_PRODUCTS = ("linear", "conv", "matmul", "addmm", "bmm", "einsum", "multi_head_attention", "lstm", "gru")
_ANY_STEP_MS = 1e5
_BASELINE_CONDITIONS = ("baseline_batch", "baseline_input", "baseline_precision")
_FROM_THE_LOOP = ("accumulation", "workers", "loader_ms_per_sample", "prefetch_factor", "cpu_cores")


@dataclass(frozen=True, eq=False)
class CallJob:
    scenario: Scenario
    """Given to `predict`, it asks the same question."""
    job: Job
    memory: list[Memory] | None
    usable_bytes: float
    warnings: list[str]
    trace: Trace
    own: bool
    """Whether the trace is of the script's model, and not a stand-in."""
    fed: bool
    """Whether its input is another model's result."""

    @cached_property
    def input_bytes(self) -> float:
        return sum(self.job.workload.role_bytes("input", self.job.device_batch))


def check(scenario: Scenario) -> tuple[Setup, list[str]]:
    """Refuses a bad scenario before the script starts, as far as that can be done without its model."""
    for name in DEGREES:
        if getattr(scenario, name) not in (None, 1):
            raise InputError(
                "a running script's model cannot be split. Ask `predict` about that.", flag(name)
            )
    idle = [name for name in scenario.given() if name in _FROM_THE_LOOP]
    if not (scenario.model or scenario.trace):
        scenario = scenario.but(input=None, baseline_input=None, method=None, schedule=None)
        if scenario.has_baseline:  # it describes the script's model, not the default one
            scenario = scenario.but(baseline_ms=_ANY_STEP_MS, baseline_epoch=None, baseline_throughput=None)
    setup = resolve(scenario)
    setup.require_memory()
    return setup, [f"{flag(name)} has no effect: the real loop decides." for name in idle]


def with_defaults(scenario: Scenario, defaults: dict[str, Any]) -> Scenario:
    return Scenario(**{**defaults, **scenario.given()})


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


def detect_loop(weights: Sequence[Tensor], main: Tensor, autocast: torch.dtype | None) -> dict[str, Any]:
    """A call's precision and layout, from the model's parameters and its main input, and cuDNN's switches."""
    precision = _STORED.get(max(weights, key=torch.numel).dtype) if weights else None
    if autocast:
        precision = precision or ("bf16-mixed" if autocast == torch.bfloat16 else "amp")
    layout = "channels-last" if any(map(is_channels_last, (main, *weights[:1]))) else None
    return {"precision": precision or cuda_fp32_precision(), "layout": layout, **cudnn_switches()}


class CallJobs:
    """Makes one model's jobs. It is captured once, and rescaled to the other batch and input sizes that it meets."""

    def __init__(self, given: Scenario, devices: int, dim: int) -> None:
        self.given, self.devices, self.dim = given, devices, dim
        self._traces: dict[Hashable, Trace] = {}
        self._baseline: dict[str, Any] = {}

    def job_for(self, module: nn.Module, call: ModelCall, detected: dict[str, Any]) -> CallJob:
        given, first, pieces = self.given, not self._baseline, scatter(call, self.devices, self.dim)
        batch, (per_gpu, sample) = batch_of(module, call, self.dim)[0], batch_of(module, pieces[0], self.dim)
        own = not (given.model or given.trace)
        trace = self._captured(module, call, pieces[0]) if own else trace_of(given)
        if own and self.dim:
            batch, per_gpu = trace.batch * len(pieces), trace.batch
        if not trace.batch_known:
            batch, per_gpu = self.devices, 1
        scenario = with_defaults(given, {**detected, "input": str(sample) if own else None})
        scenario = scenario.but(trace=trace, batch_per_gpu=per_gpu, accumulation=1)
        setup = resolve(self._with_baseline(scenario))
        if first:  # a baseline describes the first call, and does not follow a ragged batch or an evaluation
            self._baseline = {name: getattr(setup.scenario, name) for name in _BASELINE_CONDITIONS}
        job = setup.job.with_batch(size=batch).with_habits(loader=None, sync=given.sync or "none")
        scenario = self._with_baseline(scenario)
        if job.one_process and batch % self.devices:
            scenario = scenario.but(global_batch=batch)

        irrelevant = ["--loader-ms-per-sample", "Give --precision"]
        if setup.scenario.input == setup.trace.input:
            irrelevant.append("accepts only inputs of")
        warnings = [
            warning for warning in setup.warnings if not any(words in warning for words in irrelevant)
        ]
        for name, real in {"batch_per_gpu": job.device_batch, "global_batch": job.step_samples}.items():
            if first and getattr(given, name) not in (None, real):
                warnings.append(f"{flag(name)} has no effect: the loop's own is {real:,}.")
        if caution := not self.dim and time_first_caution(module, call):
            warnings.append(caution)
        memory = memory_use(job, setup.constants.overhead)
        usable = usable_bytes(job, setup.constants.overhead) - (memory.needed - memory.most if memory else 0)
        fed = any(tensor.grad_fn for tensor in tensors_in([call.args, call.kwargs]) if tensor.requires_grad)
        return CallJob(
            scenario, job, memory.per_gpu if memory else None, usable, warnings, setup.trace, own, fed
        )

    def _with_baseline(self, scenario: Scenario) -> Scenario:
        return with_defaults(scenario, self._baseline) if self.given.has_baseline else scenario

    def _captured(self, module: nn.Module, call: ModelCall, piece: ModelCall) -> Trace:
        trained = tuple(parameter.requires_grad for parameter in module.parameters())
        through = tuple(tensor.requires_grad for tensor in tensors_in([call.args, call.kwargs]))
        if not any(trained) and (self.given.gpus or 1) > 1:  # several GPUs need gradients to exchange
            through = ()
        per_gpu, sample = batch_of(module, piece, self.dim)
        sizes = (per_gpu, batch_of(module, piece)) if self.dim else _rescalable(call, sample)
        key = (len(call.args), *call.kwargs, trained, through, sizes)
        if key not in self._traces:
            self._traces[key] = capture_call(module, piece, through)
        return self._traces[key]


def _rescalable(call: ModelCall, sample: InputShape) -> Hashable:
    """Calls share this key if one trace can be rescaled to them: along dimension 0, and in its pixels or tokens.

    A second length, such as a decoder's, needs a new trace once it differs by a factor of 1.4.
    """
    others = {
        round(2 * math.log2(tensor.shape[1]))
        for tensor in tensors_in([call.args, call.kwargs])
        if tensor.dim() > 1 and tensor.shape[1] not in (0, *sample.dims)
        if sample.kind == "sequence" or (tensor.dim() == 2 and not tensor.is_floating_point())
    }
    return sample.kind, len(sample.dims), sample.dims[0] if sample.kind != "sequence" else 0, *sorted(others)
