"""Joins launch files to questions, and words a prediction or a suggestion as its tool's keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emulator.common.files import PathLike
from emulator.prediction.predict import Prediction
from emulator.scenario.defaults import complete
from emulator.scenario.fields import Scenario
from emulator.studies.layouts.layout import Layout
from emulator.studies.sweep import sweep_scenarios

if TYPE_CHECKING:
    from emulator.launch.reader import LaunchFiles

Paths = PathLike | Iterable[PathLike] | None


def with_launch_fields(
    paths: Paths, flags: Mapping[str, object], searched: bool = False, priced: bool = False
) -> tuple[dict[str, object], LaunchFiles | None]:
    """Adds the files' fields to the flags. A search keeps their tool and global batch, and not their layout."""
    if not paths:
        return dict(flags), None
    from emulator.launch.files import read_launch

    launch = read_launch(paths, flags)
    if searched:
        machine = ("gpus", "nodes", "gpus_per_node") * priced
        launch = launch.opened([*Layout._fields, *machine])
    return launch.fields() | {name: value for name, value in flags.items() if value is not None}, launch


def swept(paths: Paths, flags: Mapping[str, object], best: bool) -> tuple[list[Scenario], LaunchFiles | None]:
    """Gives the points of a sweep over the flags and the launch files, and what was read from those."""
    values, launch = with_launch_fields(paths, flags, searched=best)
    return [launch.at(point) if launch else point for point in sweep_scenarios(values, best)], launch


def citing_launch(answer: Prediction, launch: LaunchFiles | None) -> Prediction:
    """Notes on an answer the launch files that its question came from, with their warnings."""
    return (
        replace(answer, launch=launch, warnings=(*answer.warnings, *launch.warnings())) if launch else answer
    )


def launch_of(answer: Prediction) -> dict[str, Any] | None:
    """Gives a whole launch, or if the question came from files, the keys to change in them."""
    from emulator.launch.writer import write_launch

    full = answer.completed
    return write_launch(answer.asked, full, answer.launch).to_dict() if _has_tool(answer) else None


def keys_for(answer: Prediction, changes: Mapping[str, Any]) -> dict[str, Any] | None:
    """Gives the keys that carry out a suggestion."""
    if not _has_tool(answer):
        return None
    from emulator.launch.writer import write_launch

    setup = answer.setup
    asked = replace(answer.asked, **({"input": None} if "seq_len" in changes else {}), **changes)
    after = complete(asked, setup.scenario.sources)
    if after.framework != setup.scenario.framework:  # another tool needs a whole launch, which `plan` gives
        return None
    before = write_launch(answer.asked, setup.scenario, answer.launch)
    return before.changed_to(asked, after).to_dict()


def _has_tool(answer: Prediction) -> bool:
    return answer.completed.is_language and not answer.job.strategy.one_process
