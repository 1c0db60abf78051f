"""Methods that run the model more than once a step: selective backprop and SAM."""

from __future__ import annotations

from functools import lru_cache

from emulator.trace.schema import FIXED, WEIGHT_ROLES, Tensor, Trace
from emulator.transforms.editor import Editor, grown_tensor, grown_work, swapped

_GIVEN = ("input", "label")
_SAM_TRAFFIC = 9
"""Elements moved per parameter and step: the norm (1), scaling the gradient (2), adding (3) and removing it (3)."""


@lru_cache(maxsize=64)
def with_selection(trace: Trace, keep: float, size: float) -> Trace:
    """A forward without gradients, on inputs of `size` times the pixels, picks the share `keep` to train on."""
    editor = Editor(trace)
    scoring, kept = {}, {}
    for index, tensor in enumerate(trace.tensors):
        if tensor.role in WEIGHT_ROLES:
            continue
        if tensor.role not in _GIVEN or (size != 1 and tensor.scale[1]):
            scoring[index] = editor.tensor(grown_tensor(tensor, size ** tensor.scale[1]))
        smaller = grown_tensor(tensor, keep ** tensor.scale[0])
        if tensor.role in _GIVEN:
            kept[index] = editor.tensor(smaller)
        else:
            editor.tensors[index] = smaller

    editor.primitives += [row for row in trace.primitives if row.phase == "load"]
    rest = [row for row in trace.primitives if row.phase != "load"]
    for index in sorted(scoring.keys() & kept.keys()):
        editor.add(rest[0], "aten::upsample_bilinear2d", "pooling", (index,), (scoring[index],), layer="")
    for row in rest:
        if row.phase in ("forward", "loss"):
            # It belongs to no layer, so that a layer's forward stays one stretch of the trace.
            copy = swapped(row, scoring, id=next(editor.ids), phase="forward", layer="", waits=())
            editor.primitives.append(grown_work(copy, size ** row.scale[1]))
    editor.add(rest[0], "choose samples", "sync", (), (), layer="")
    for whole, chosen in kept.items():
        editor.add(rest[0], "aten::index", "embedding", (whole,), (chosen,), layer="")
    for row in rest:
        share = 1.0 if row.phase == "optimizer" else keep ** row.scale[0]
        editor.primitives.append(swapped(grown_work(row, share), kept))
    return editor.finish()


@lru_cache(maxsize=64)
def with_perturbation(trace: Trace, shards: int) -> Trace:
    """SAM's work on the weights, which is split evenly over its two passes, and its copy of the perturbation."""
    editor = Editor(trace)
    trained = [trace.tensors[weight.tensor] for weight in trace.parameters if weight.gradient is not None]
    backward = [row for row, primitive in enumerate(trace.primitives) if primitive.phase == "backward"]
    if not (trained and backward):
        return trace
    whole = Tensor((sum(tensor.elements for tensor in trained),), trained[0].dtype)
    held = (editor.tensor(whole, role="gradient"),)
    editor.add(trace.primitives[0], "SAM perturbation", "view", held, (), layer="")
    editor.primitives += trace.primitives[: backward[-1] + 1]
    last = editor.primitives[-1]
    for tensor in trained * 2:  # four operators on each parameter in a step
        moved = tensor.elements * _SAM_TRAFFIC / 4 / shards
        editor.add(last, "SAM", "elementwise", held, (), layer="", partner=None, elements=moved, scale=FIXED)
    editor.primitives += trace.primitives[backward[-1] + 1 :]
    return editor.finish()
