"""Writes calibration/constants/fitted/, with a remark on each constant that deserves less trust."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import yaml

from emulator.calibrate.least_error import Problem
from emulator.common.files import write_file
from emulator.costs.constants import FOLDER, constant_entries, default_constants
from emulator.costs.table import Floats

TABLES = "calibration/gpu/"
"""A constant whose source names a table in this folder is fitted to that table, and by no later stage."""
_ONE_SOURCE = 0.9
"""A constant rests on one GPU or machine if that has this share of all that the data say about it."""


def remarks_on(
    problem: Problem, x: Floats, errors: Floats, slopes: Floats, sources: Sequence[str]
) -> list[str]:
    """For each constant; empty if there is nothing to say. `sources` names each row's GPU or machine."""
    said = slopes**2 * problem.curvature(errors, slopes)[1][:, None]
    names, index = np.unique(sources, return_inverse=True)
    remarks = []
    for column, value in enumerate(x):
        by_source, found = np.bincount(index, said[:, column]), []
        if any(abs(value - edge[column]) < 0.005 for edge in (problem.low, problem.high)):
            found.append("ended on a bound")
        if by_source.sum() * problem.spread[column] ** 2 < 1:
            found.append("the data say less than the prior")
        elif by_source.max() > _ONE_SOURCE * by_source.sum():
            found.append(f"rests on {names[by_source.argmax()]} alone")
        remarks.append("; ".join(found))
    return remarks


def write_group(group: str, values: Mapping[str, float], remarks: Mapping[str, str]) -> None:
    """Of the constants in `remarks`; the others keep their lines. One that equals its prior gets no value here."""
    path = FOLDER / "fitted" / f"{group}.yaml"
    written = path.read_text().splitlines() if path.exists() else []
    before = {re.split("[: ]", line.removeprefix("# "))[0]: line for line in written}
    lines = ["# Written by `make fit`. A remark marks each constant that deserves less trust."]
    for name, entry in constant_entries(group).items():
        if name in remarks:
            value = float(f"{values[name]:.3g}")
            line = yaml.safe_dump({name: value}).strip()
            if value == entry.value:
                line = f"# {name} is frozen at its prior"
            lines.append(f"{line}  # {remarks[name]}" if remarks[name] else line)
        elif name in before:
            lines.append(before[name])
    if all(line.startswith("#") for line in lines):
        lines.append("{}")  # remarks alone would not be read as a mapping
    write_file(path, "\n".join(lines) + "\n", force=True)
    default_constants.cache_clear()
