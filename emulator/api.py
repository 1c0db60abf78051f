"""The commands, as Python functions. Keywords are the scenario's fields."""

from __future__ import annotations

from emulator.analysis.prediction import Prediction, predict_scenario
from emulator.analysis.scenario import make_scenario
from emulator.analysis.sweep import expand, parse_axes, predict_all

__all__ = ["Prediction", "predict", "sweep"]


def predict(**fields: object) -> Prediction:
    """Answers one scenario: `predict(model="resnet50", gpus=4, link="nvlink")`. Bad input raises InputError."""
    return predict_scenario(make_scenario(fields))


def sweep(**fields: object) -> list[Prediction]:
    """Answers every combination; any field may be a list: `sweep(gpus=[1, 2, 4], link=["pcie4", "nvlink"])`."""
    return predict_all(expand(parse_axes(fields)))
