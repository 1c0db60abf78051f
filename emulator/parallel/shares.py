"""Follows a rank's shares from the weights and the borders through a step, and gives each tensor its local size."""

from __future__ import annotations

from itertools import groupby

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.parallel.borders import Borders, Share, message
from emulator.trace.inputs import parse_input
from emulator.trace.schema import DTYPE_BYTES, FIXED, Primitive, Tensor, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor, grown_tensor, grown_work
from emulator.transforms.linears import Linear

_WHOLE = Share()


def mixes_tokens(row: Primitive) -> bool:
    """Whether a token's result depends on other tokens."""
    along = row.kind in ("attention", "convolution", "recurrent", "pooling") or "::scan_" in row.name
    return (along and row.scale[1] > 0) or (row.kind == "softmax" and row.scale[1] > 1.5)


class Shares(Editor):
    """Call `divide` for the weights, and then `finish`."""

    def __init__(self, borders: Borders, linears: list[Linear], sums_norms: bool) -> None:
        """With `sums_norms`, a norm that sees only some tokens or heads has its gradients summed in backward."""
        super().__init__(borders.finish())
        self.borders, self.split = borders, borders.split
        self.shares: dict[int, Share] = {}
        """By tensor, unless it is whole because nothing that is divided leads to it."""
        self.sums: set[int] = set()
        """The primitives that sum over the divided dimension, so that their results are whole in size."""
        self.logits: set[int] = set()
        """The tensors that span the divided vocabulary, until the loss has exchanged its sums."""
        self.head: Linear | None = None
        self.kv_heads = 0
        self._linears = {linear.forward.id: linear for linear in linears}
        self._forward: dict[int | None, tuple[Primitive, Share]] = {}
        self._weights: dict[tuple[str, int], int] = {}
        """By layer and size, a divided weight that the layer reads."""
        self._norms = {m.path for m in self.trace.modules if sums_norms and m.type.endswith("Norm")}
        self._tokens = self.trace.batch * parse_input(self.trace.input or 1).size
        self._partial: set[str] = set()
        self._sizes = [self.size(tensor) for tensor in range(len(self.tensors))]

    def divide(self, tensor: int, axis: int, parts: int, features: bool = True) -> None:
        """Divides a weight's `axis`, which is padded if need be. Without `features`, it lists experts."""
        shape = list(self.tensors[tensor].shape)
        shape[axis] = -(-shape[axis] // parts)
        self.tensors[tensor] = replace(self.tensors[tensor], shape=tuple(shape))
        self.shares[tensor] = Share(parts=parts) if features else self.shares.get(tensor, _WHOLE)

    def finished(self) -> Trace:
        for weight in self.trace.parameters:
            if weight.tensor in self.shares and weight.gradient is not None:
                self._copy_share(weight.gradient, weight.tensor)
        for layer, rows in groupby(self.trace.primitives, lambda row: row.layer):
            ready = []
            for row in rows:
                if row.kind == "accumulate" and layer in self._partial:
                    ready.append(row)
                else:
                    self._add_local(row)
            for row in ready:  # the norm's gradients are summed once all its backward is done
                self._allreduce(row, row.writes[0], module_calls=1)
                self.primitives.append(row)
        return self.finish()

    def _add_local(self, row: Primitive) -> None:
        share = self._backward(row) if row.partner in self._forward else self._follow(row)
        if row.collective and row.collective.axis:
            ends = [self.tensors[tensor] for tensor in row.reads + row.writes]
            size = max(end.elements for end in ends) * DTYPE_BYTES[ends[0].dtype]
            row = replace(row, collective=replace(row.collective, bytes=size))
        elif row.id in self.borders.slices:
            row = replace(row, elements=2.0 * self.tensors[row.writes[0]].elements, strided=True)
        elif share != _WHOLE and (row.flops or row.elements) and row.scale != FIXED:
            row = grown_work(row, share.tokens / share.parts)
        if row.kind in ("softmax", "reduction") and not self.logits.isdisjoint(row.reads):
            self._sum_over_vocabulary(row)
        else:
            self.primitives.append(row)

    def _joined(self, row: Primitive) -> Share:
        """What is made from a divided tensor is divided."""
        known = [(tensor, self.shares[tensor]) for tensor in row.reads if tensor in self.shares]
        if not known:
            return _WHOLE
        tokens = [share.tokens for tensor, share in known if self.tensors[tensor].scale != FIXED]
        return Share(max(tokens, default=1.0), max(share.parts for _, share in known))

    def _follow(self, row: Primitive) -> Share:
        share, given = self._joined(row), self.borders.gives.get(row.id)
        if given:  # a span's own rows are told only how many tokens they have
            share = given if row.id not in self.borders.places else share._replace(tokens=given.tokens)
        if row.name == "aten::embedding":  # it writes zeros for the tokens of other ranks' vocabularies
            share = share._replace(parts=1)
        self._forward[row.id] = row, share
        if not given and self.shares.keys().isdisjoint(row.reads):
            return share
        self._check(row, share)
        for tensor in row.reads:
            if tensor in self.shares and self.tensors[tensor].scale == FIXED:
                self._weights[row.layer, self.trace.tensors[tensor].elements] = tensor
        if share != _WHOLE and row.layer in self._norms and row.layer not in self._partial:
            self.add(row, "aten::view", "view", (), (), module_calls=1)  # DTensor hands it its weights
            self._partial.add(row.layer)
        for tensor in row.writes:
            if tensor in self.shares:
                continue
            if self.tensors[tensor].scale == FIXED:  # such as a weight's cast
                self._copy_share(tensor, self._alike(tensor, row.reads))
                continue
            self._assign(row, tensor, share._replace(parts=1) if row.id in self.sums else share)
            of_head = self.head and self.head.weight in row.reads
            if self.shares[tensor].parts > 1 and (of_head or not self.logits.isdisjoint(row.reads)):
                self.logits.add(tensor)
        return share

    def _backward(self, row: Primitive) -> Share:
        """A gradient has the share of the tensor that it belongs to, which is known by its size."""
        partner, share = self._forward[row.partner]
        for tensor in row.writes:
            if tensor in self.shares:
                continue
            whole = self.tensors[tensor]
            like = self._alike(tensor, row.reads if row.name == CAST else partner.reads + partner.writes)
            if whole.scale == FIXED:
                like = self._alike(tensor, row.reads) if like is None else like
                self._copy_share(
                    tensor, self._weights.get((row.layer, whole.elements)) if like is None else like
                )
            elif like is not None:
                self._assign(row, tensor, self.shares.get(like, _WHOLE))
            elif self.head and (row.layer, whole.shape[-1]) == (
                self.head.forward.layer,
                self.tensors[self.head.weight].shape[-1],
            ):
                self.shares[tensor] = (
                    _WHOLE  # a fused loss ends in a kernel that does not read the head's input
                )
            else:
                self._assign(row, tensor, share)
        return share

    def _alike(self, tensor: int, among: tuple[int, ...]) -> int | None:
        """The first of `among` that has the tensor's whole size."""
        return next((other for other in among if self._sizes[other] == self._sizes[tensor]), None)

    def _copy_share(self, tensor: int, weight: int | None) -> None:
        if weight in self.shares:
            self.shares[tensor] = self.shares[weight]
            self.tensors[tensor] = replace(self.tensors[tensor], shape=self.tensors[weight].shape)

    def _assign(self, row: Primitive, index: int, share: Share) -> None:
        tensor = self.tensors[index]
        if share.parts > 1 and self.head and tensor.elements <= self._tokens:  # one number for each token
            share = share._replace(parts=1)
        self.shares[index] = share
        # Heads come before the tokens or beside them, and all other features last.
        by_head = len(tensor.shape) == 4 or tensor.scale[1] > 1.5 or row.kind == "attention"
        if share.parts > 1 and (by_head or "bmm" in row.name or tensor.shape[-1] < share.parts):
            tensor = grown_tensor(tensor, 1 / share.parts)
        elif share.parts > 1:
            tensor = replace(tensor, shape=(*tensor.shape[:-1], -(-tensor.shape[-1] // share.parts)))
        self.tensors[index] = grown_tensor(tensor, share.tokens)

    def _check(self, row: Primitive, share: Share) -> None:
        name, linear = self.trace.name, self._linears.get(row.id)
        if linear and self.shares.get(row.reads[0], _WHOLE).parts > 1 and row.id not in self.sums:
            raise InputError(
                f"a divided tensor reaches {linear.name}, which needs it whole, so {name} cannot be divided this "
                "way. Leave this out, and use --strategy fsdp or --pp.",
                "--tp",
            )
        if share.tokens < 1 and mixes_tokens(row):
            raise InputError(
                f"{row.layer or name} needs all of a sample's tokens, and lies outside the layers that --tp "
                "divides. Leave this out.",
                "--sequence-parallel",
            )
        shape = self.trace.tensors[row.writes[0]].shape if row.writes else ()
        if share.parts > 1 and row.kind in ("attention", "softmax") and len(shape) == 4:
            check_divides(share.parts, shape[1], f"the {shape[1]} heads of {row.layer}")
            check_divides(share.parts, self.kv_heads, f"the {self.kv_heads} key and value heads")

    def _sum_over_vocabulary(self, row: Primitive) -> None:
        """The loss needs three sums for each token: the largest logit, the label's own, and the exponentials."""
        logits, sums = next(tensor for tensor in row.reads if tensor in self.logits), row.writes[-1]
        self.logits -= {*row.reads, *row.writes}
        is_softmax = self.shares[sums].parts > 1
        if is_softmax:  # loss_parallel takes it apart
            sums = self.tensor(Tensor((self._tokens,), scale=self.tensors[logits].scale))
            self.add(row, "aten::amax", "reduction", (logits,), (sums,), scale=row.scale)
        else:
            self.primitives.append(row)
        for _ in range(3):
            self._allreduce(row, sums)
        self.primitives += [row] * is_softmax

    def _allreduce(self, beside: Primitive, tensor: int, module_calls: int = 0) -> None:
        own = self.tensors[tensor]
        fields = message("allreduce", self.split, "tensor", own.bytes)
        self.add(
            beside, reads=(tensor,), writes=(tensor,), scale=own.scale, module_calls=module_calls, **fields
        )


def check_divides(degree: int, count: int, what: str, flag: str = "--tp") -> None:
    if count % degree:
        nearest = min((n for n in range(1, 2 * degree) if count % n == 0), key=lambda n: abs(n - degree))
        raise InputError(f"{degree} does not divide {what}. Use {flag} {nearest}.", flag)
