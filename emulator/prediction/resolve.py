"""From a scenario to the job that answers it: defaults, then the job, then whatever was measured of it."""

from __future__ import annotations

import copyreg
import math
from collections.abc import Callable

from msgspec import structs

from emulator.common.errors import InputError
from emulator.costs.constants import Constants, default_constants
from emulator.prediction.baseline_conditions import with_conditions
from emulator.prediction.setup import Setup, uncorrected_setup
from emulator.scenario.cautions import cautions_about
from emulator.scenario.defaults import complete
from emulator.scenario.fields import BASELINE_FIELDS, SPLIT_FIELDS, Scenario, flag
from emulator.scenario.sources import unknown_gpu


def resolve(asked: Scenario, constants: Constants | None = None) -> Setup:
    """Nothing is simulated here, unless a recording or a baseline has to be matched."""
    full = complete(asked)
    setup = uncorrected_setup(full, constants or default_constants())
    if setup.trace.measurements:
        from emulator.prediction.recorded import with_recording

        setup = with_recording(setup)
    if asked.has_baseline:
        from emulator.prediction.baseline_job import with_baseline

        asked = with_conditions(asked, full)
        setup = with_baseline(setup, asked)
    elif stray := [name for name in BASELINE_FIELDS if getattr(asked, name) is not None]:
        fix = "Add --baseline-ms, or leave this out."
        raise InputError(f"describes a baseline, but there is none. {fix}", flag(stray[0]))
    if asked.method or asked.schedule:
        compute = "estimated" if setup.basis["compute"] == "estimated" else "extrapolated"
        spread = math.hypot(setup.device_spread, setup.constants.spread["what_if"])
        setup = structs.replace(setup, basis=setup.basis | {"compute": compute}, device_spread=spread)

    job, links = setup.job, setup.job.machine.interconnect
    warnings = [*full.warnings, *cautions_about(asked, full, job)]
    warnings += () if setup.link_recorded and setup.basis["link"] == "measured" else links.warnings
    warnings += [
        *setup.warnings,
        *setup.trace.warnings,
        *(job.workload.trace.warnings if full.is_language else ()),
    ]
    pinned = {name: getattr(asked, name) for name in BASELINE_FIELDS}
    return structs.replace(
        setup,
        scenario=full.updated(link=links.link, network=links.network, jitter=job.machine.jitter, **pinned),
        warnings=tuple(dict.fromkeys(warnings)),
        unknown_gpu=unknown_gpu(asked, full.sources),
        asked=asked,
    )


def _pickled(setup: Setup) -> tuple[Callable[..., Setup], tuple[Scenario, Constants]]:
    """A job holds caches that cannot be pickled, so it is resolved again from its trace and calibration."""
    assert setup.asked, "results keep only the setups that `resolve` made"
    asked = setup.asked.updated(trace=setup.asked.trace and setup.trace, calibration=setup.calibration)
    return resolve, (asked, setup.constants)


copyreg.pickle(Setup, _pickled)


def on_one_gpu(scenario: Scenario) -> Scenario:
    """Gives the same question on one GPU, for a speed-up."""
    per_gpu = None if scenario.global_batch and scenario.accumulation else scenario.batch_per_gpu
    cleared = dict.fromkeys((*SPLIT_FIELDS, "nodes", "gpus_per_node", "network"))
    return scenario.updated(**cleared, gpus=1, batch_per_gpu=per_gpu)
