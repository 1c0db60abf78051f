"""Errors on real runs of Trainer, TRL and DeepSpeed, and on the memory that the allocator reserved."""

from __future__ import annotations

from functools import cache

import numpy as np

from emulator.common.files import data_folder
from emulator.common.units import MIB
from emulator.prediction.predict import predict_scenario
from emulator.scenario.file import read_scenarios
from tools.pages import markdown_table

_COLUMNS = {"step": "measured_ms", "allocated": "measured_memory_mib", "reserved": "measured_reserved_mib"}
_ROWS = (
    ("Trainer and TRL: step", "gpu/trainers.csv", "step", "7%"),
    ("Trainer and TRL: allocated", "gpu/trainers.csv", "allocated", "4%"),
    ("Trainer and TRL: reserved", "gpu/trainers.csv", "reserved", "8%"),
    ("One rank of FSDP2, torchtitan or DDP: step", "gpu/one-rank.csv", "step", ""),
    ("One rank of FSDP2, torchtitan or DDP: allocated", "gpu/one-rank.csv", "allocated", ""),
    ("One rank of FSDP2, torchtitan or DDP: reserved", "gpu/one-rank.csv", "reserved", "8%"),
    ("One rank of DeepSpeed: step", "gpu/deepspeed.csv", "step", "8%"),
    ("One rank of DeepSpeed: allocated", "gpu/deepspeed.csv", "allocated", "8%"),
    ("DeepSpeed: step", "runs/deepspeed.csv", "step", "8%"),
    ("DeepSpeed: allocated", "runs/deepspeed.csv", "allocated", "8%"),
)


@cache
def errors_of(name: str) -> dict[str, list[float]]:
    """For a file in calibration/: each row's relative error in what it measured."""
    errors: dict[str, list[float]] = {figure: [] for figure in _COLUMNS}
    for row in read_scenarios(str(data_folder("calibration") / name)):
        answer = predict_scenario(row.scenario)
        memory = (answer.peak_memory_bytes or 0) / MIB, (answer.reserved_memory_bytes or 0) / MIB
        for (figure, column), ours in zip(
            _COLUMNS.items(), (answer.step_seconds * 1e3, *memory), strict=True
        ):
            if column in row.carried:
                errors[figure].append(ours / float(row.carried[column]) - 1)
    return errors


def framework_table() -> str:
    rows = []
    for title, name, figure, goal in _ROWS:
        sizes = np.abs(errors_of(name)[figure])
        rows.append([title, str(len(sizes)), f"{np.median(sizes):.1%}", f"{sizes.max():.1%}", goal])
    return markdown_table([["What is predicted", "Rows", "Median", "Worst", "Goal"], *rows], "lrrrr")


if __name__ == "__main__":
    print(framework_table())
