"""Finds the trace, calibration and GPU that a scenario names."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from emulator.common.errors import InputError
from emulator.common.files import files_of, rereadable, unreadable
from emulator.common.text import fold
from emulator.hardware.calibration import Calibration, read_calibration
from emulator.hardware.gpus import Gpu, find_gpu, gpu_of
from emulator.scenario.fields import Scenario
from emulator.scenario.model import named_model
from emulator.trace.file import is_our_trace, read_trace
from emulator.trace.schema import Trace
from emulator.transforms.measured import unmeasured

DEFAULT_GPU = "a100"
Progress = Callable[[float, float], None]


def _stamp(path: str) -> tuple[object, ...]:
    """Files are cached by this, so that one that has changed is read again. It also marks them as inputs."""
    source = rereadable(path)
    try:
        return tuple(
            (os.path.abspath(path), status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
            for path in files_of(source)
            for status in [os.stat(path)]
        )
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


@lru_cache(maxsize=16)
def _calibration_file(path: str, stamp: object) -> Calibration:
    return read_calibration(path)


def calibration_of(scenario: Scenario) -> Calibration | None:
    given = scenario.calibration
    return _calibration_file(given, _stamp(given)) if isinstance(given, str) else given


@dataclass(frozen=True)
class _Reading:
    """Traces are cached by this, which leaves out the progress callback."""

    path: str
    stamp: object
    model: Trace | None
    progress: Progress | None = field(compare=False)


@lru_cache(maxsize=16)
def _trace_file(reading: _Reading) -> Trace:
    if os.path.isdir(reading.path) or not is_our_trace(reading.path):
        from emulator.capture.profiler.importer import import_profile

        source = rereadable(reading.path)
        try:
            return import_profile([source], model=reading.model, progress=reading.progress)
        except InputError as error:
            raise InputError(error.message, reading.path if error.where == source else error.where) from None
    if reading.model is not None:
        raise InputError("give a model or a trace, not both. Leave one out.", "--model")
    return read_trace(reading.path)


def trace_of(scenario: Scenario, progress: Progress | None = None) -> Trace:
    """Beside a profiler's file, `model` supplies what the file lacks."""
    if not scenario.trace:
        return named_model(scenario).description
    if not isinstance(trace := scenario.trace, Trace):
        model = named_model(scenario).listed if scenario.model else None
        trace = _trace_file(_Reading(trace, _stamp(trace), model, progress))
    if trace.gpu == "cpu" and trace.measurements and fold(scenario.gpu or "cpu") != "cpu":
        # By the ratio of the rooflines, a CPU's times can come to 30 times what a GPU takes.
        return unmeasured(trace) or trace
    return trace


@lru_cache(maxsize=16)
def calibrated_card(calibration: Calibration) -> Gpu | None:
    """Gives the GPU that a calibration was made on. The default GPU supplies what it does not say about its own."""
    if not calibration.gpu:
        return None
    return gpu_of(calibration) or replace(find_gpu(DEFAULT_GPU), name=calibration.gpu, label=calibration.gpu)


def gpu_named(name: str, where: str = "--gpu", calibration: Calibration | None = None) -> Gpu:
    """A calibration adds its own card to the catalogue."""
    try:
        return known_gpu(name, calibration) or find_gpu(name)
    except InputError as error:
        raise error.at(where) from None


def known_gpu(name: str | None, calibration: Calibration | None = None) -> Gpu | None:
    """Gives the catalogue's entry, or the calibration's own card, for a name that a file gives."""
    try:
        return find_gpu(name) if name else None
    except InputError:
        return calibrated_card(calibration) if calibration and fold(name) == fold(calibration.gpu) else None


def unknown_gpu(asked: Scenario, trace: Trace, calibration: Calibration | None) -> str | None:
    """Gives the name of the scenario's GPU, if neither the catalogue nor a calibration describes it."""
    name = asked.gpu or trace.gpu or (calibration and calibration.gpu) or asked.baseline_gpu
    described = known_gpu(name) or (calibration and known_gpu(name, calibration) and gpu_of(calibration))
    return None if described else name
