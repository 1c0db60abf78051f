"""Finds the model, trace, calibration and GPU that a scenario names."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct, structs

from emulator.common.errors import InputError, blaming
from emulator.common.files import files_of, rereadable, unreadable
from emulator.common.progress import Progress
from emulator.common.text import fold
from emulator.frameworks import CURRENT_TORCH
from emulator.hardware.calibration import Calibration, Device, read_calibration
from emulator.hardware.gpus import Gpu, find_gpu, gpu_of
from emulator.scenario.fields import Scenario
from emulator.scenario.kinds import parse_version
from emulator.scenario.model import Model, model_of, named_model
from emulator.trace.file import is_our_trace, read_trace
from emulator.trace.schema import Trace
from emulator.transforms.measured import unmeasured

DEFAULT_GPU = "a100"
_IDENTITY = attrgetter("st_ino", "st_mtime_ns", "st_ctime_ns", "st_size")


class Sources(Struct, frozen=True):
    """What the scenario's fields of the same names stand for."""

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
    gpu = _find_gpu(asked, trace, calibration, warnings)
    return Sources(model, trace, gpu, calibration and _applicable(calibration, gpu.is_cpu))


def gpu_name(asked: Scenario, trace: Trace | None, calibration: Calibration | None) -> str | None:
    in_files = (measured.gpu for measured in (trace, calibration) if measured)
    return next(filter(None, (asked.gpu, *in_files, asked.baseline_gpu)), None)


def _find_gpu(asked: Scenario, trace: Trace, calibration: Calibration | None, warnings: list[str]) -> Gpu:
    """A GPU that the catalogue lacks will do if its speed was measured. The default then stands in for it."""
    name, default = gpu_name(asked, trace, calibration) or DEFAULT_GPU, DEFAULT_GPU.upper()
    try:
        gpu = gpu_named(name, calibration=calibration)
    except InputError as error:
        measured = trace.measurements or (asked.has_baseline and asked.baseline_gpu in (None, name))
        if asked.gpu and (not measured or name.lower().endswith((".yaml", ".yml"))):
            raise
        warnings.append(
            f"{error.message[0].upper()}{error.message[1:]} "
            f"Its memory is unknown. Its usual link and any rescaling are taken to be an {default}'s."
        )
        return gpu_named(DEFAULT_GPU)
    if calibration and gpu.name == calibration.gpu and not gpu_of(calibration):
        warnings.append(
            f"The catalogue lacks the calibration's GPU, {gpu.name!r}. Its memory is unknown, and any rate "
            f"that was not measured is taken to be an {default}'s."
        )
    return gpu


@lru_cache(maxsize=256)
def _applicable(calibration: Calibration, on_cpu: bool) -> Calibration:
    """Between a CPU and a GPU only Python's own costs carry over: a CPU's operators launch no kernels."""
    if calibration.gpu is None or (calibration.gpu == "cpu") == on_cpu:
        return calibration
    host = structs.replace(calibration.host, launch_seconds=None, gil_handoff_seconds=None)
    return structs.replace(calibration, host=host, device=Device())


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
    """Gives the place for a file's trace, which is empty until it is read. A progress callback is no key."""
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
    """Beside a profiler's file, `model` supplies what the file lacks."""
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


@lru_cache(maxsize=16)
def calibrated_card(calibration: Calibration) -> Gpu | None:
    """Gives the GPU that a calibration was made on. The default GPU supplies what it does not say about its own."""
    if not (name := calibration.gpu):
        return None
    return gpu_of(calibration) or structs.replace(find_gpu(DEFAULT_GPU), name=name, label=name)


def gpu_named(name: str, where: str = "--gpu", calibration: Calibration | None = None) -> Gpu:
    """A calibration adds its own card to the catalogue."""
    with blaming(where):
        return known_gpu(name, calibration) or find_gpu(name)


def known_gpu(name: str | None, calibration: Calibration | None = None) -> Gpu | None:
    """Gives the catalogue's entry, or the calibration's own card, for a name that a file gives."""
    try:
        return find_gpu(name) if name else None
    except InputError:
        return calibrated_card(calibration) if calibration and fold(name) == fold(calibration.gpu) else None


def unknown_gpu(asked: Scenario, sources: Sources) -> str | None:
    """Gives the name of the scenario's GPU, if neither the catalogue nor a calibration describes it."""
    name, calibration = gpu_name(asked, sources.trace, sources.calibration), sources.calibration
    described = known_gpu(name) or (calibration and known_gpu(name, calibration) and gpu_of(calibration))
    return None if described else name
