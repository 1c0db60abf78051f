"""Finds the GPU that a scenario, its trace or its calibration names."""

from functools import lru_cache

from msgspec import structs

from emulator.common.errors import InputError, blaming
from emulator.common.text import fold
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu, find_gpu, gpu_of
from emulator.scenario.fields import Scenario
from emulator.trace.schema import Trace

DEFAULT_GPU = "a100"


def gpu_name(asked: Scenario, trace: Trace | None, calibration: Calibration | None) -> str | None:
    in_files = (measured.gpu for measured in (trace, calibration) if measured)
    return next(filter(None, (asked.gpu, *in_files, asked.baseline_gpu)), None)


def gpu_for(asked: Scenario, trace: Trace, calibration: Calibration | None, warnings: list[str]) -> Gpu:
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


def known_gpu(name: str | None, calibration: Calibration | None = None) -> Gpu | None:
    """Gives the catalogue's entry, or the calibration's own card, or None if the name is neither."""
    try:
        return find_gpu(name) if name else None
    except InputError:
        return calibrated_card(calibration) if calibration and fold(name) == fold(calibration.gpu) else None


def gpu_named(name: str, where: str = "--gpu", calibration: Calibration | None = None) -> Gpu:
    """This is `known_gpu`, but it refuses an unknown name, as a mistake in `where`."""
    with blaming(where):
        return known_gpu(name, calibration) or find_gpu(name)


@lru_cache(maxsize=16)
def calibrated_card(calibration: Calibration) -> Gpu | None:
    """Gives the GPU that a calibration was made on. The default GPU supplies what it does not say about its own."""
    if not (name := calibration.gpu):
        return None
    return gpu_of(calibration) or structs.replace(find_gpu(DEFAULT_GPU), name=name, label=name)
