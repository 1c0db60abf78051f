"""`make fit`: rebuilds every fitted constant from the published runs."""

from __future__ import annotations

from collections.abc import Mapping

import yaml

from emulator.common.documents import read_yaml
from emulator.common.files import write_file
from emulator.workload.constants import CONSTANTS_FILE


def write_constants(values: Mapping[str, float]) -> None:
    groups = read_yaml(CONSTANTS_FILE).data
    for name, value in values.items():
        group, _, key = name.partition(".")
        groups[group][key]["value"] = float(f"{value:.3g}")
    write_file(CONSTANTS_FILE, yaml.safe_dump(groups, sort_keys=False, width=110))
