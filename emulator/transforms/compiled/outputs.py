"""What it costs that a model returns its logits beside its own loss.

A compiled region is one autograd Function, so each of its outputs gets a gradient: zeros, where nothing used it.
Backward adds those to the loss's gradient, and may write over neither them nor the logits.
"""

from __future__ import annotations

from msgspec.structs import replace

from emulator.costs.table import ARITHMETIC
from emulator.trace.schema import Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor

RETURNED = "returned logits"
"""A view that keeps them and their zeros in memory."""


def with_returned_logits(trace: Trace) -> Trace:
    logits = {} if trace.loop.loss_in_model else _logits(trace)
    editor, held = Editor(trace), list[int]()
    for row in trace.primitives:
        if row.partner in logits and "softmax" in row.name:
            zeros = editor.tensor(trace.tensors[logits[row.partner]])
            editor.add(row, "autograd::zeros", "copy", (), (zeros,))
            held += zeros, logits[row.partner]
            row = replace(row, reads=(*row.reads, zeros))
        elif held and row.kind in ARITHMETIC:
            editor.add(row, RETURNED, "view", tuple(held), ())
            held = []
        editor.primitives.append(row)
    return editor.finish()


def _logits(trace: Trace) -> dict[int | None, int]:
    """By the id of each log-softmax in the model's own cross-entropy: what it reads, before any cast or shift."""
    forward = [row for row in trace.primitives if row.phase == "forward" and row.reads]
    maker = {tensor: row for row in forward for tensor in row.writes if tensor not in row.reads}
    found: dict[int | None, int] = {}
    for loss in forward:
        if loss.name == "aten::nll_loss_forward" and (softmax := maker.get(loss.reads[0])):
            scores = softmax.reads[0]
            while scores in maker and maker[scores].name in (CAST, "aten::clone"):
                scores = maker[scores].reads[0]
            found[softmax.id] = scores
    return found
