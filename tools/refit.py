"""`make fit`: rebuilds every fitted constant from the published runs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import yaml

from emulator.common.files import write_file
from emulator.costs.constants import FOLDER
from tools.cross_validation import (
    constants_without_each_machine,
    fitted_runs,
    interval_factor,
    on_unseen_machines,
)
from tools.fitting import start_fit
from tools.published import published

_ROUNDS = 4


def write_constants(values: Mapping[str, float]) -> None:
    """Each group that `values` names is written whole."""
    groups: dict[str, dict[str, float]] = {}
    for name, value in values.items():
        group, _, key = name.partition(".")
        groups.setdefault(group, {})[key] = float(f"{value:.3g}")
    for group, fitted in groups.items():
        text = "# Written by `make fit`.\n" + yaml.safe_dump(fitted, sort_keys=False)
        write_file(FOLDER / "fitted" / f"{group}.yaml", text)


def main() -> None:
    """Starts from the priors, so the result does not depend on the values that it replaces."""
    fit = start_fit(fitted_runs(), from_priors=True)
    for index in range(_ROUNDS):
        fit = fit.with_slopes() if index else fit
        if index == _ROUNDS - 1:
            fit = fit.freezing_the_uninformed()
        fit = fit.improved().improved().improved()
        print(f"round {index + 1} of {_ROUNDS}: cost {fit.problem.cost(fit.x, fit.errors):.1f}", flush=True)
    print("Frozen at their priors, as the runs cannot tell them apart:", ", ".join(fit.frozen) or "none")
    outcomes = on_unseen_machines(published("dp") + published("ddp"), constants_without_each_machine(fit))
    multiplier = fit.constants.spread["multiplier"] * interval_factor(outcomes)
    write_constants(
        dict(zip(fit.names, np.exp(fit.x).tolist(), strict=True)) | {"spread.multiplier": multiplier}
    )
    print(f"Wrote {FOLDER / 'fitted'}. Now run `make accuracy`, and update docs/accuracy.md.")


if __name__ == "__main__":
    main()
