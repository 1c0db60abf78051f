"""Layers in a precision or layout of their own, with a cast or a reorder wherever neighbours differ."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from emulator.costs.table import ARITHMETIC, HOST_ONLY, kernel_of
from emulator.trace.schema import FLOATS, WEIGHT_ROLES, Primitive, Trace
from emulator.transforms.casts import CAST, with_resized_collectives
from emulator.transforms.editor import Editor, need_tensors
from emulator.transforms.precision import AUTOCAST

Form = tuple[str, str]
"""A type and a layout."""
Choice = Callable[[Primitive], str | None]


def with_forms(trace: Trace, precision_of: Choice, layout_of: Choice) -> Trace:
    """Where these give None, an operator keeps its types, and works in the layout that its input has."""
    need_tensors(trace)
    converter = _Converter(trace)
    # Weights are converted once and for all, as by `layer.to(memory_format=...)`.
    owners = {tensor: row for row in trace.primitives if row.phase == "forward" for tensor in row.reads}
    for weight in trace.parameters:
        if weight.tensor in owners and (layout := layout_of(owners[weight.tensor])):
            for index in (weight.tensor, weight.gradient):
                if index is not None and len(trace.tensors[index].shape) == 4:
                    converter.tensors[index] = replace(trace.tensors[index], layout=layout)
    for row in trace.primitives:
        if row.kind in HOST_ONLY or row.phase in ("load", "optimizer"):
            converter.run(row, None, None)
        else:
            converter.run(row, precision_of(row), layout_of(row) or converter.inherited_layout(row))
    return with_resized_collectives(converter.finish(), trace)


class _Converter(Editor):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.held: dict[int, dict[Form, int]] = {}
        """By tensor: the forms in which its latest value exists, the one that was computed first."""
        self.slots: dict[tuple[int, Form], int] = {}
        self.layouts: dict[int | None, str | None] = {}

    def form(self, tensor: int) -> Form:
        return self.tensors[tensor].dtype, self.tensors[tensor].layout

    def copies(self, tensor: int) -> dict[Form, int]:
        return self.held.setdefault(tensor, {self.form(tensor): tensor})

    def inherited_layout(self, primitive: Primitive) -> str | None:
        """A convolution is channels-last if its input or its weight is (cudnn_conv_suggest_memory_format)."""
        if primitive.partner is not None and primitive.partner in self.layouts:
            return self.layouts[primitive.partner]
        layouts = [next(iter(self.copies(i)))[1] for i in primitive.reads if len(self.tensors[i].shape) == 4]
        if primitive.convolution and "channels-last" in layouts:
            return "channels-last"
        return layouts[0] if layouts else None

    def run(self, primitive: Primitive, precision: str | None, layout: str | None) -> None:
        self.layouts[primitive.id] = layout
        if precision in AUTOCAST:
            in_fp32 = kernel_of(primitive) in ("normalization", "softmax")
            precision = "fp32" if in_fp32 else AUTOCAST[precision]
        floats = [self.tensors[tensor].dtype in FLOATS for tensor in primitive.reads + primitive.writes]
        if precision and primitive.name == CAST and floats == [True, True] and len(primitive.reads) == 1:
            self.held[primitive.writes[0]] = self.copies(primitive.reads[0])  # autocast's, now unwanted
            return

        def wanted(index: int) -> Form:
            tensor = self.tensors[index]
            # Outside matrix products, weights and statistics keep their type, as under autocast.
            per_sample = tensor.scale[0] != 0 and tensor.role not in WEIGHT_ROLES
            cast = tensor.dtype in FLOATS and (per_sample or primitive.kind in ARITHMETIC)
            return (cast and precision) or tensor.dtype, (len(tensor.shape) == 4 and layout) or tensor.layout

        if primitive.kind == "view":
            reads = tuple(next(iter(self.copies(tensor).values())) for tensor in primitive.reads)
        else:
            reads = tuple(self.read(primitive, tensor, wanted(tensor)) for tensor in primitive.reads)
        writes = tuple(self.slot(tensor, wanted(tensor)) for tensor in primitive.writes)
        self.held |= {old: {self.form(new): new} for old, new in zip(primitive.writes, writes, strict=True)}
        self.primitives.append(replace(primitive, reads=reads, writes=writes))

    def read(self, user: Primitive, tensor: int, form: Form) -> int:
        copies = self.copies(tensor)
        if form not in copies:
            (dtype, _), source = next(iter(copies.items()))
            copies[form] = self.slot(tensor, form)
            if dtype == form[0]:
                self.add(user, "aten::contiguous", "reorder", (source,), (copies[form],), module_calls=1)
            else:
                self.add(user, CAST, "elementwise", (source,), (copies[form],))
        return copies[form]

    def slot(self, tensor: int, form: Form) -> int:
        if form == self.form(tensor):
            return tensor
        if (tensor, form) not in self.slots:
            self.slots[tensor, form] = self.tensor(self.tensors[tensor], dtype=form[0], layout=form[1])
        return self.slots[tensor, form]
