"""Refuses at once a request whose points, each within the limits, together are too much."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from emulator.common.errors import InputError
from emulator.common.units import GIB, format_bytes
from emulator.scenario.fields import BASELINE, DISTRIBUTED, EPOCH, FIELDS, LOOP, MACHINE, Scenario
from emulator.scenario.model import model_of
from emulator.scenario.sources import trace_of

MAX_HELD_BYTES = 4 * GIB
# Measured as the growth of the process over long sweeps. Time grows with the operators too, so this bounds both.
_ANSWER_BYTES, _ANSWER_BYTES_PER_OPERATOR, _TRACE_BYTES_PER_OPERATOR = 30_000, 60, 800
_PER_LAYER = 150
_ALWAYS_FINE, _SAMPLED = 50, 12


def check_size(scenarios: Sequence[Scenario]) -> None:
    """Every answer keeps its model's operators and their costs. A few points stand for the rest."""
    if len(scenarios) <= _ALWAYS_FINE:
        return
    from random import Random

    sizes = []
    for scenario in Random(0).sample(scenarios, _SAMPLED):
        with suppress(InputError):  # it is reported when its turn comes
            layers = model_of(scenario).traits.shape.get("layers", 0)
            sizes.append(layers * _PER_LAYER or len(trace_of(scenario).primitives))
    groups = LOOP, DISTRIBUTED, EPOCH, MACHINE, BASELINE
    shaping = [
        name for name, own in FIELDS.items() if own.metadata["group"] not in groups and "batch" not in name
    ]
    traces = len({_key(tuple(getattr(scenario, name) for name in shaping)) for scenario in scenarios})
    operators = sum(sizes) / (len(sizes) or 1)
    held = len(scenarios) * (_ANSWER_BYTES + _ANSWER_BYTES_PER_OPERATOR * operators)
    held += traces * _TRACE_BYTES_PER_OPERATOR * operators
    if held > MAX_HELD_BYTES:
        raise InputError(
            f"{len(scenarios):,} answers for models of this size would take about {format_bytes(held)}, past the "
            f"limit of {format_bytes(MAX_HELD_BYTES)}. Ask for at most "
            f"{int(len(scenarios) * MAX_HELD_BYTES / held):,} at a time."
        )


def _key(value: object) -> object:
    """Users' own traces and methods need not be hashable."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    return value if isinstance(value, str | int | float | None) else id(value)
