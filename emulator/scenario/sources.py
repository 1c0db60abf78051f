"""Finds the model, trace, calibration and GPU that a scenario names."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct, structs

from emulator.common.errors import InputError
from emulator.common.files import files_of, rereadable, unreadable
from emulator.common.progress import Progress
from emulator.common.text import fold
from emulator.frameworks import CURRENT_TORCH
from emulator.hardware.calibration import Calibration, MeasuredDevice, read_calibration
from emulator.hardware.gpus import Gpu, gpu_of
from emulator.scenario.fields import Scenario
from emulator.scenario.gpu import gpu_for, gpu_name, known_gpu
from emulator.scenario.kinds import parse_version
from emulator.scenario.model import Model, model_of, named_model
from emulator.trace.file import is_our_trace, read_trace
from emulator.trace.schema import Trace
from emulator.transforms.measured import unmeasured

_IDENTITY = attrgetter("st_ino", "st_mtime_ns", "st_ctime_ns", "st_size")


class Sources(Struct, frozen=True):
    """These are the objects that the scenario's fields of the same names refer to."""

    model: Model
    trace: Trace
    """The trace as it was given, or the model's description, before any rescaling."""
    gpu: Gpu
    calibration: Calibration | None

    @property
    def recorded_gpu(self) -> Gpu:
        """The GPU that the trace was timed on. One that is unknown is taken to be the question's."""
        return known_gpu(self.trace.gpu, self.calibration) or self.gpu

    @property
    def crosses_devices(self) -> bool:
        """Whether times that were measured on a CPU answer for a GPU, or the reverse."""
        trace = self.trace
        return bool(trace.measurements and trace.gpu) and (trace.gpu == "cpu") != (self.gpu.name == "cpu")


def find_sources(asked: Scenario, known: Sources | None, warnings: list[str]) -> Sources:
    model = model_of(asked)
    trace = known.trace if known else trace_of(asked) if asked.trace else model.description
    calibration = known.calibration if known else calibration_of(asked)
    gpu = gpu_for(asked, trace, calibration, warnings)
    return Sources(model, trace, gpu, calibration and _applicable(calibration, gpu.is_cpu))


@lru_cache(maxsize=256)
def _applicable(calibration: Calibration, on_cpu: bool) -> Calibration:
    """Between a CPU and a GPU only Python's own costs carry over: a CPU's operators launch no kernels."""
    if calibration.gpu is None or (calibration.gpu == "cpu") == on_cpu:
        return calibration
    host = structs.replace(calibration.host, launch_seconds=None, gil_handoff_seconds=None)
    return structs.replace(calibration, host=host, device=MeasuredDevice())


def _stamp(path: str) -> tuple[object, ...]:
    """Files are cached by this, so that one that has changed is read again. It also marks them as inputs."""
    source = rereadable(path)
    try:
        return tuple((os.path.abspath(file), _IDENTITY(os.stat(file))) for file in files_of(source))
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


@lru_cache(maxsize=16)
def _calibration_file(path: str, stamp: object) -> Calibration:
    return read_calibration(path)


def calibration_of(scenario: Scenario) -> Calibration | None:
    given = scenario.calibration
    return _calibration_file(given, _stamp(given)) if isinstance(given, str) else given


@lru_cache(maxsize=16)
def _kept_trace(path: str, stamp: object, model: Trace | None) -> list[Trace]:
    """Gives a cached list for the caller to put the file's trace in. Caching the reader would key on its callback."""
    return []


def _read_any_trace(path: str, model: Trace | None, progress: Progress | None) -> Trace:
    if not os.path.isdir(path) and is_our_trace(path):
        if model is not None:
            raise InputError("give a model or a trace, not both. Leave one out.", "--model")
        return read_trace(path)
    from emulator.capture.profiler.importer import import_profile

    source = rereadable(path)
    try:
        return import_profile([source], model=model, progress=progress)
    except InputError as error:
        raise InputError(error.message, path if error.where == source else error.where) from None


def trace_of(scenario: Scenario, progress: Progress | None = None) -> Trace:
    """Gives the scenario's trace. If it has both a profiler's file and a `model`, that supplies what the file lacks."""
    if not scenario.trace:
        return named_model(scenario).description
    if not isinstance(trace := scenario.trace, Trace):
        model = named_model(scenario).listed if scenario.model else None
        if not (kept := _kept_trace(trace, _stamp(trace), model)):
            kept.append(_read_any_trace(trace, model, progress))
        trace = kept[0]
    if trace.gpu == "cpu" and trace.measurements and fold(scenario.gpu or "cpu") != "cpu":
        # By the ratio of the rooflines, a CPU's times can come to 30 times what a GPU takes.
        return unmeasured(trace) or trace
    return trace


def measured_version(*measurements: Trace | Calibration | None) -> str:
    """Gives PyTorch's version that the first of these states, or else the current one."""
    for measured in filter(None, measurements):
        with suppress(KeyError, InputError):
            return parse_version(measured.versions["torch"])
    return ".".join(map(str, CURRENT_TORCH))


def unknown_gpu(asked: Scenario, sources: Sources) -> str | None:
    """Gives the name of the scenario's GPU, if neither the catalogue nor a calibration describes it."""
    name, calibration = gpu_name(asked, sources.trace, sources.calibration), sources.calibration
    described = known_gpu(name) or (calibration and known_gpu(name, calibration) and gpu_of(calibration))
    return None if described else name
