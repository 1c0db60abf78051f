"""One rank's share of a trace's layers under tensor and expert parallelism, with the collectives that join them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.parallel.plan import Style, tensor_plan
from emulator.trace.schema import FLOATS, WEIGHT_ROLES, Collective, Primitive, Tensor, Trace
from emulator.transforms.editor import grown_tensor, grown_work
from emulator.transforms.linears import Linear, all_linears
from emulator.transforms.splice import Splicer

_NAMES = {
    "allreduce": "c10d::allreduce_",
    "allgather": "c10d::_allgather_base_",
    "all-to-all": "c10d::alltoall_base_",
}


@dataclass(frozen=True, kw_only=True)
class Shares:
    tensor: int = 1
    expert: int = 1
    """Above 1, experts stay whole, and every tensor rank routes its own share of the tokens."""
    imbalance: float = 1.0
    declared: tuple[tuple[str, str], ...] = ()
    """The model's own plan, as transformers spells it."""
    vocab: int = 0
    kv_heads: int = 0
    """These two are 0 where they are not known."""
    as_transformers: bool = False
    """Whether each column sums its own input's gradient and the logits are gathered. Other frameworks sum once
    for all the columns that share an input, and keep the vocabulary divided through the loss."""


@lru_cache(maxsize=64)
def with_shares(trace: Trace, shares: Shares) -> Trace:
    if shares.tensor == shares.expert == 1:
        return trace
    editor = _Sharder(trace, shares)
    if shares.tensor > 1:
        editor.divide_linears()
    editor.divide_experts()
    return editor.finished()


class _Sharder(Splicer):
    def __init__(self, trace: Trace, shares: Shares) -> None:
        super().__init__(trace)
        self.shares, self.linears = shares, all_linears(trace)
        self.divided: set[int] = set()
        """The tensors of which each tensor rank has a part."""
        self.work: dict[int, float] = {}
        """By primitive: the share of its work that this rank does."""
        self.experts: set[str] = set()
        """The parameters that differ between expert ranks."""
        self.plan: dict[str, Style] = {}

    def finished(self) -> Trace:
        parameters = tuple(replace(p, expert=p.name in self.experts) for p in self.trace.parameters)
        trace = self.finish(parameters=parameters)
        rows = (
            grown_work(row, self.work[row.id]) if row.id in self.work else row for row in trace.primitives
        )
        return replace(trace, primitives=tuple(rows))

    def send(
        self, op: str, source: int, result: int | None = None, axis: Literal["tensor", "expert"] = "tensor"
    ) -> None:
        result = source if result is None else result
        message = Collective(op, self.tensors[result].bytes, getattr(self.shares, axis), axis=axis)
        self.put(_NAMES[op], "collective", (source,), result, collective=message)

    def divide_linears(self) -> None:
        trace, shares = self.trace, self.shares
        self.plan = tensor_plan(trace, dict(shares.declared))
        if not self.plan:
            raise InputError(
                f"{trace.name} has no block in which one linear layer feeds another, which is what tensor "
                "parallelism divides. Leave this out, and use --strategy fsdp or --pp.",
                "--tp",
            )
        head = self.linears[-1]
        if head.out_features == shares.vocab and head.name not in self.plan:
            self.plan[head.name] = "gathered column" if shares.as_transformers else "column"
        chosen = [
            linear
            for linear in self.linears
            if linear.name in self.plan and (linear.experts == 1 or shares.expert == 1)
        ]
        for linear in chosen:
            self._divide_weights(linear)
        for parameter in trace.parameters:
            if trace.tensors[parameter.tensor].shape == (shares.vocab, head.in_features):
                self._divide(parameter.tensor, 0)
        styles = {linear.forward.id: self.plan[linear.name] for linear in chosen}
        self._follow_backward(styles, self._follow_forward(styles))
        self._join([linear for linear in chosen if linear.experts == 1])

    def _divide(self, tensor: int, axis: int | None = None) -> None:
        if tensor not in self.divided:
            self.divided.add(tensor)
            self.tensors[tensor] = _part(self.tensors[tensor], self.shares.tensor, axis)

    def _divide_weights(self, linear: Linear) -> None:
        column, weight = "column" in self.plan[linear.name], linear.parameter
        width = linear.out_features if column else linear.in_features
        if width != self.shares.vocab:  # which is padded
            self._check(width, f"the {width:,} features of {linear.name}")
        stores_outputs_first = self.trace.tensors[weight.tensor].shape[-2] == linear.out_features
        self._divide(weight.tensor, -2 if column == stores_outputs_first else -1)
        biases = (weight.name.removesuffix("weight") + "bias", f"{weight.name}_bias")
        for bias in self.trace.parameters if column else ():
            if bias.name in biases:
                self._divide(bias.tensor)

    def _check(self, count: int, what: str) -> None:
        if count % (degree := self.shares.tensor):
            nearest = min((n for n in range(1, 2 * degree) if count % n == 0), key=lambda n: abs(n - degree))
            raise InputError(f"{degree} does not divide {what}. Use --tp {nearest}.", "--tp")

    def _follow_forward(self, styles: dict[int, Style]) -> dict[int | None, Primitive]:
        """What is made from a divided tensor is divided, up to a row. Returns the primitives that it passes."""
        passed: dict[int | None, Primitive] = {}
        weighted = {linear.forward.id: linear for linear in self.linears}
        for row in self.trace.primitives:
            if row.phase == "backward" or self.divided.isdisjoint(row.reads):
                continue
            passed[row.id], style = row, styles.get(row.id)
            self.work[row.id] = 1 / self.shares.tensor
            if row.id in weighted and (style is None or (style == "column" and row.reads[0] in self.divided)):
                raise InputError(
                    f"a divided tensor reaches {weighted[row.id].name}, which needs it whole, so {self.trace.name} "
                    "cannot be divided this way. Leave this out, and use --strategy fsdp or --pp.",
                    "--tp",
                )
            if row.name == "aten::embedding":  # the rows of other ranks' tokens are zeros
                self.after(row)
                self.send("allreduce", row.writes[0])
            elif "nll_loss" in row.name:  # the maximum, the sum and the label's own logit, for every token
                self.before(row)
                logits = self.trace.tensors[row.reads[0]]
                for _ in range(3):
                    tokens = Tensor((logits.elements // self.shares.vocab,), scale=logits.scale)
                    self.send("allreduce", self.tensor(tokens))
            elif style in (None, "column"):
                self._check_heads(row)
                for tensor in row.writes:
                    self._divide(tensor, self._axis(row, tensor))
        return passed

    def _check_heads(self, row: Primitive) -> None:
        shape = self.trace.tensors[row.writes[0]].shape if row.writes else ()
        if row.kind in ("attention", "softmax") and len(shape) == 4:
            self._check(shape[1], f"the {shape[1]} heads of {row.layer}")
            self._check(self.shares.kv_heads, f"the {self.shares.kv_heads} key and value heads")

    def _axis(self, row: Primitive, tensor: int) -> int | None:
        """Heads come after the batch, or are folded into it for a bmm."""
        if row.kind == "attention" or len(self.tensors[tensor].shape) == 4:
            return 1
        return 0 if row.name.endswith("bmm") else None

    def _follow_backward(self, styles: dict[int, Style], passed: dict[int | None, Primitive]) -> None:
        """A gradient is divided if the tensor that it belongs to is."""
        whole = self.trace.tensors
        for parameter in self.trace.parameters:
            if parameter.tensor in self.divided and parameter.gradient is not None:
                self.divided.add(parameter.gradient)
                self.tensors[parameter.gradient] = replace(self.tensors[parameter.tensor], role="gradient")
        for row in self.trace.primitives:
            if row.phase != "backward" or (forward := passed.get(row.partner)) is None:
                continue
            parts = [whole[tensor] for tensor in forward.reads + forward.writes if tensor in self.divided]
            fed = not self.divided.isdisjoint(row.reads)
            sums_parts = row.kind == "matmul" and styles.get(forward.id, "row") != "row"
            for tensor in row.writes:
                made = whole[tensor]
                belongs = any((made.elements, made.scale) == (part.elements, part.scale) for part in parts)
                if (
                    belongs
                    and made.role not in WEIGHT_ROLES
                    and (not made.scale[0] or (fed and not sums_parts))
                ):
                    self._divide(tensor, self._axis(row, tensor))
            if not self.divided.isdisjoint(row.reads + row.writes):
                self.work[row.id] = 1 / self.shares.tensor

    def _join(self, linears: list[Linear]) -> None:
        summed: set[int] = set()
        for linear in linears:
            style, result, gradient = self.plan[linear.name], linear.forward.writes[0], linear.input_gradient
            if "row" in style:
                self.after(linear.forward)
                self.send("allreduce", result)
            elif gradient and (self.shares.as_transformers or linear.source not in summed):
                summed.add(linear.source)  # the first to run forward is the last to run backward
                self.after(gradient)
                self.send("allreduce", gradient.writes[0])
            if maker := {"gathered column": linear.forward, "sliced row": gradient}.get(style):
                part = self.tensor(_part(self.tensors[maker.writes[0]], self.shares.tensor))
                self.swap(maker, {maker.writes[0]: part})
                self.after(maker)
                self.send("allgather", part, maker.writes[0])

    def divide_experts(self) -> None:
        stacks = defaultdict(list)
        for linear in self.linears:
            if linear.experts > 1:
                stacks[linear.forward.layer].append(linear)
        if self.shares.expert > 1 and not stacks:
            raise InputError(f"{self.trace.name} has no stacked experts to spread. Leave this out.", "--ep")
        for layer, linears in stacks.items():
            rows = [row for row in self.trace.primitives if row.layer == layer and row.kind != "accumulate"]
            if self.shares.tensor > 1 and (self.shares.expert > 1 or linears[0].name in self.plan):
                self._sum_over_tensor_ranks(rows)
            if self.shares.expert > 1:
                self._spread(layer, linears, rows)

    def _sum_over_tensor_ranks(self, rows: list[Primitive]) -> None:
        """The experts' result is summed once each token's copies are added up, and so is their input's gradient."""
        made = [(row, self.trace.tensors[row.writes[0]]) for row in rows if row.writes]
        last, result = next(pair for pair in reversed(made) if pair[0].phase == "forward")
        alike = [
            row for row, tensor in made if (tensor.elements, tensor.scale) == (result.elements, result.scale)
        ]
        for row in dict.fromkeys((last, alike[-1])):
            self.after(row)
            self.send("allreduce", row.writes[0])

    def _spread(self, layer: str, linears: list[Linear], rows: list[Primitive]) -> None:
        shares, first, last = self.shares, linears[0], linears[-1]
        if first.experts % shares.expert:
            raise InputError(f"does not divide the {first.experts} experts. Use a number that does.", "--ep")
        for parameter in self.trace.parameters:
            if parameter.name.startswith(f"{layer}."):
                self.experts.add(parameter.name)
                for index in {parameter.tensor, parameter.gradient or parameter.tensor}:
                    self.tensors[index] = _part(self.tensors[index], shares.expert, 0)
        tokens, outside = (
            shares.imbalance / shares.tensor,
            [p for p in self.trace.primitives if p.layer != layer],
        )
        shared = {tensor for row in outside for tensor in row.reads + row.writes}
        for index in {tensor for row in rows for tensor in row.writes} - shared:
            if (tensor := self.tensors[index]).scale[0]:
                self.tensors[index] = grown_tensor(tensor, tokens)
            elif tensor.role == "activation" and tensor.dtype in FLOATS:  # a weight's cast, or its gradient
                self.tensors[index] = _part(tensor, shares.expert, 0)
        self.work |= {row.id: tokens for row in rows if row.scale[0]}
        self.before(first.forward)
        self.send("all-to-all", first.input, axis="expert")
        self.after(last.forward)
        self.send("all-to-all", last.forward.writes[0], axis="expert")
        if last.first_backward and first.input_gradient:
            self.before(last.first_backward)
            self.send("all-to-all", last.incoming, axis="expert")
            self.after(first.input_gradient)
            self.send("all-to-all", first.input_gradient.writes[0], axis="expert")


def _part(tensor: Tensor, parts: int, axis: int | None = None) -> Tensor:
    """Divided along `axis` if that divides, or else along the last that does. A weight's axis is padded."""
    shape = list(tensor.shape)
    even = [index for index, side in enumerate(shape) if side % parts == 0]
    if axis is None or not (tensor.role in WEIGHT_ROLES or axis in even):
        if not even:
            return grown_tensor(tensor, 1 / parts)
        axis = even[-1]
    shape[axis] = -(-shape[axis] // parts)
    return replace(tensor, shape=tuple(shape))
