"""DPO: a sample is a pair of sequences, and a frozen reference model scores both without gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

from emulator.trace.blocks import owning_blocks
from emulator.trace.schema import Parameter, Primitive, Trace
from emulator.transforms.editor import Editor, swapped, with_size


@lru_cache(maxsize=64)
def with_preferences(trace: Trace) -> Trace:
    """The reference is a second copy of the weights, or the same ones with their adapters turned off.

    Each of its blocks is listed beside the trained one, so that like blocks stay alike.
    """
    editor, blocks = Editor(trace), owning_blocks(trace)
    adapted = {weight.name.partition(".lora_")[0] for weight in trace.parameters if ".lora_" in weight.name}
    copies = {
        weight.tensor: editor.tensor(trace.tensors[weight.tensor], role="parameter")
        for weight in (() if adapted else trace.parameters)
    }
    for (phase, _), run in groupby(trace.primitives, lambda row: (row.phase, blocks[row.layer])):
        rows = list(run)
        scoring = list(_without_adapters(rows, adapted)) if phase in ("forward", "loss") else []
        made = {tensor: editor.tensor(trace.tensors[tensor]) for row in scoring for tensor in row.writes}
        editor.primitives += [swapped(row, made | copies, id=next(editor.ids), waits=()) for row in scoring]
        editor.primitives += rows
    parameters = []
    for weight in trace.parameters:
        parameters.append(weight)
        if copies:
            name = f"{weight.name}_reference"
            parameters.append(Parameter(name, copies[weight.tensor], expert=weight.expert))
    return with_size(editor.finish(parameters=tuple(parameters)), lambda scale: 2 ** scale[0])


def _without_adapters(rows: list[Primitive], adapted: set[str]) -> Iterator[Primitive]:
    """An adapter's operators follow its layer's own matmul."""
    for layer, run in groupby(rows, lambda row: row.layer):
        multiplied = False
        for row in run:
            if not multiplied or row.collective:
                yield row
            multiplied |= layer in adapted and row.kind == "matmul"
