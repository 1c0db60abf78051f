"""Parameters for a trace that does not show its own."""

from __future__ import annotations

from functools import lru_cache

from emulator.trace.schema import Parameter, Tensor, Trace
from emulator.transforms.editor import Editor
from emulator.transforms.precision import STORED

_ASSUMED_TENSORS = 100


@lru_cache(maxsize=16)
def with_even_parameters(trace: Trace, count: int) -> Trace:
    """Gives it `count` of them, whose gradients arrive evenly over backward."""
    backward = [place for place, row in enumerate(trace.primitives) if row.phase == "backward"]
    places = set(backward[:: -max(1, len(backward) // _ASSUMED_TENSORS)])
    editor, parameters = Editor(trace), []
    for place, row in enumerate(trace.primitives):
        editor.primitives.append(row)
        if place in places:
            like = Tensor((-(-count // len(places)),), STORED.get(trace.precision, "fp32"))
            weight, gradient = editor.tensor(like, role="parameter"), editor.tensor(like, role="gradient")
            parameters.append(Parameter(f"parameter{place}", weight, gradient))
            unplaced = {"layer": "", "partner": None, "stream": 0, "host_seconds": (0.0,)}
            editor.add(row, "AccumulateGrad", "accumulate", (), (gradient,), **unplaced)
    return editor.finish(parameters=tuple(parameters[::-1]))
