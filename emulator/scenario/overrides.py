"""`--set`: changes a scenario's fields, while its baseline stays as it was measured."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from emulator.scenario.fields import BASELINE_CONDITIONS, BASELINE_SETUP, BASELINE_TIMES, Scenario, flag
from emulator.scenario.parsing import parse_setup, setup_text


def overridden(scenario: Scenario, overrides: Mapping[str, Any]) -> tuple[Scenario, list[str]]:
    """Gives the changed scenario and warnings. A baseline keeps the conditions that the scenario stated."""
    changed, warnings = scenario.but(**overrides), list[str]()
    if not (scenario.has_baseline and changed.has_baseline) or any(map(overrides.get, BASELINE_TIMES)):
        return changed, warnings
    joined = {name: getattr(scenario, name) for name in BASELINE_SETUP if name in overrides}
    if joined and (changed.baseline_gpus or 1) > 1:
        changed = changed.updated(baseline_setup=setup_text(joined | parse_setup(changed.baseline_setup)))
    batch = scenario.batch_per_gpu
    if scenario.global_batch and not batch:
        count = scenario.baseline_accumulation or scenario.accumulation or 1
        batch = -(-scenario.global_batch // (count * (scenario.baseline_gpus or 1)))
    stated = {name: (f"baseline_{name}", getattr(scenario, name)) for name in BASELINE_CONDITIONS}
    stated |= dict.fromkeys(("batch_per_gpu", "global_batch"), ("baseline_batch", batch))
    shared = ("model", "trace", "samples", "dataset") if changed.baseline_epoch else ("model", "trace")
    for name, value in overrides.items():
        twin, before = stated.get(name, (None, None))
        if value in (None, getattr(scenario, name)) or (twin and getattr(changed, twin)):
            continue
        if twin and before is not None:
            changed = changed.updated(**{twin: before})
        elif twin or name in shared:
            warning = f"The baseline is taken to have been measured with the {name} that --set gives."
            warnings.append(f"{warning} If it was not, add {flag(twin)}." if twin else warning)
    return changed, warnings
