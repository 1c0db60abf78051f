"""`make fit`: rebuilds every fitted constant from the published runs. Name stages to run only those."""

from __future__ import annotations

import sys
from collections.abc import Callable

from emulator.common.text import choose
from emulator.costs.constants import FOLDER
from tools.constant_files import remarks_on, write_group
from tools.cross_validation import Folds, fitted_runs, interval_factor, on_unseen_machines
from tools.fit_device import write_device_constants
from tools.fit_host import write_host_constants
from tools.fit_kernels import write_kernel_constants
from tools.fitting import Fit, collect_garbage_rarely, fit_from_priors, thinned
from tools.published import published


def write_fit(fit: Fit) -> None:
    said = remarks_on(fit.problem, fit.x, fit.errors, fit.slopes, [run.machine for run in fit.runs])
    groups: dict[str, dict[str, str]] = {}
    for name, remark in zip(fit.names, said, strict=True):
        group, _, key = name.partition(".")
        groups.setdefault(group, {})[key] = remark
    constants = fit.constants
    for group, remarks in groups.items():
        write_group(group, getattr(constants, group), remarks)


def write_training_constants() -> None:
    """The groups `host` and `parallel`, and the intervals' multiplier."""
    fit = fit_from_priors(fitted_runs())
    outcomes = on_unseen_machines(thinned(published("dp") + published("ddp")), Folds(fit))
    multiplier = fit.constants.spread["multiplier"] * interval_factor(outcomes)
    write_fit(fit)
    write_group("spread", {"multiplier": multiplier}, {"multiplier": ""})


STAGES: dict[str, Callable[[], None]] = {
    "kernels": write_kernel_constants,
    "host": write_host_constants,
    "device": write_device_constants,
    "training": write_training_constants,
}
"""In order. Each writes constants of its own, and sees what the earlier ones wrote."""


def main(names: list[str]) -> None:
    collect_garbage_rarely()
    for name in [choose("stage", given, STAGES) for given in names] or STAGES:
        print(f"Fitting the {name} constants.", flush=True)
        STAGES[name]()
    print(f"Wrote {FOLDER / 'fitted'}. Now run `make accuracy` and `make docs`.")


if __name__ == "__main__":
    main(sys.argv[1:])
