"""Finds the trace, calibration and GPU that a scenario names."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import get_args

from emulator.common.errors import InputError, unknown_name
from emulator.common.files import files_of, rereadable, unreadable
from emulator.common.spelling import nearest
from emulator.common.text import fold, printable
from emulator.hardware.calibration import Calibration, read_calibration
from emulator.hardware.gpus import Gpu, find_gpu, gpu_of
from emulator.models.builtin import builtin_names, load_builtin
from emulator.models.decoders.names import BLOCKS, decoder_names, find_decoder, named_trace, usual_length
from emulator.models.decoders.spec import Decoder
from emulator.scenario.captures import request_of
from emulator.scenario.fields import SHAPE_FIELDS, Scenario
from emulator.trace.file import is_our_trace, read_trace
from emulator.trace.inputs import parse_input
from emulator.trace.schema import FORMAT, VERSION, Family, Trace
from emulator.transforms.measured import unmeasured

DEFAULT_MODEL = "resnet18"
DEFAULT_GPU = "a100"
Progress = Callable[[float, float], None]


def _stamp(path: str) -> tuple[object, ...]:
    """Files are cached by this, so that one that has changed is read again. It also marks them as inputs."""
    source = rereadable(path)
    try:
        return tuple(
            (os.path.abspath(each), status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
            for each in files_of(source)
            for status in [os.stat(each)]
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
    """What a trace is cached by. Who watches it being read is no part of that."""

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
        return _model(scenario)
    if not isinstance(trace := scenario.trace, Trace):
        model = _model(scenario) if scenario.model else None
        trace = _trace_file(_Reading(trace, _stamp(trace), model, progress))
    if trace.gpu == "cpu" and trace.measurements and fold(scenario.gpu or "cpu") != "cpu":
        # By the ratio of the rooflines, a CPU's times can come to 30 times what a GPU takes.
        return unmeasured(trace) or trace
    return trace


def decoder_of(scenario: Scenario) -> Decoder | None:
    """The language model that it names, if it names one."""
    if scenario.trace or not scenario.model or request_of(scenario):
        return None
    shape = {name: value for name in SHAPE_FIELDS if (value := getattr(scenario, name)) is not None}
    try:
        return find_decoder(scenario.model, shape)
    except InputError as error:
        raise error.at("--model") from None


@lru_cache(maxsize=256)
def _described(decoder: Decoder) -> Trace:
    """Without primitives: a decoder's depend on the rest of the scenario, and `stages` builds them."""
    return Trace(
        format=FORMAT,
        version=VERSION,
        name=decoder.name,
        origin="captured",
        family="transformer",
        batch=decoder.habits.batch if decoder.habits else 1,
        input=f"seq:{usual_length(decoder)}",
        precision=None if decoder.habits else "bf16-mixed",
        warnings=decoder.warnings,
    )


def _unknown_model(name: str, known: list[str]) -> InputError:
    """A list of the built-ins is no help to someone who typed a name on the Hub, a path or what `capture` takes."""
    if name.startswith("transformers:"):
        fix = f"Run `gpu-emulator trace capture {printable(name[:200])}`, and give the result as --trace."
    elif os.path.isfile(name):
        fix = "Give the model's config.json. A trace goes in --trace."
    elif "/" in name:
        near = nearest(name.rpartition("/")[2], known)
        fix = f"Did you mean {near!r}? " * bool(near) + (
            "It is not a local path, and nothing is downloaded. For a model on the Hugging Face Hub, give its "
            "config.json, which `hf download OWNER/NAME config.json` fetches."
        )
    else:
        return unknown_name("model", name, known)
    return InputError(f"unknown model {name[:200]!r}. {fix}")


def _model(scenario: Scenario) -> Trace:
    if decoder := decoder_of(scenario):
        return _described(decoder)
    name = fold(scenario.model or DEFAULT_MODEL)
    try:
        if request := request_of(scenario):
            if request.library == "torchvision" and fold(request.name) in map(fold, builtin_names()):
                return load_builtin(request.name)
            from emulator.capture.cache import captured

            return captured(request)
        if scenario.trace and (written := named_trace(scenario.model or "")):
            return written
        if name not in get_args(Family):
            if name not in map(fold, builtin_names()):
                known = [*builtin_names(), *decoder_names(), *BLOCKS, *get_args(Family)]
                raise _unknown_model(scenario.model or DEFAULT_MODEL, known)
            return load_builtin(scenario.model or DEFAULT_MODEL)
        if scenario.params is None:
            raise InputError(f"the family {name!r} needs a size. Add one, like --params 1.3B.")
        from emulator.models.families import family_trace

        # A family is shaped once, around the baseline's input, and rescaled from there like any trace.
        sample = scenario.baseline_input or scenario.input
        shape = parse_input(sample) if sample else None
        return family_trace(name, scenario.params, scenario.embedding_params or None, scenario.modules, shape)
    except InputError as error:
        raise error.at("--model") from None


@lru_cache(maxsize=16)
def calibrated_card(calibration: Calibration) -> Gpu | None:
    """The GPU that a calibration was made on. The default GPU supplies what it does not say about its own."""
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
    """The catalogue's entry, or the calibration's own card, for a name that a file gives."""
    try:
        return find_gpu(name) if name else None
    except InputError:
        return calibrated_card(calibration) if calibration and fold(name) == fold(calibration.gpu) else None
