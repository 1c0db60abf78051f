"""Follows a rank's shares from the weights and the borders through a step, and gives each tensor its local size."""

from __future__ import annotations

from itertools import groupby

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.parallel.borders import COLLECTIVES, Borders, Share
from emulator.parallel.split import check_divides
from emulator.trace.inputs import parse_input
from emulator.trace.schema import DTYPE_BYTES, FIXED, Collective, Primitive, Tensor, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Editor, Ids, grown_tensor, grown_work
from emulator.transforms.linears import all_linears

_WHOLE = Share()


def mixes_tokens(trace: Trace, row: Primitive) -> bool:
    """Whether a token's result in this row of the forward pass depends on other tokens."""
    if row.kind == "matmul":
        return all(trace.tensors[operand].scale[1] for operand in row.reads[:2])
    along = row.kind in ("attention", "convolution", "recurrent", "pooling") or "::scan_" in row.name
    return along and row.scale[1] > 0


class Shares(Editor):
    """Call `divide` for the weights, and then `finished`."""

    def __init__(self, borders: Borders, kv_heads: int, sums_norms: bool) -> None:
        """With `sums_norms`, a norm that sees only some tokens or heads has its gradients summed in backward."""
        super().__init__(borders.finish())
        self.borders, self.kv_heads = borders, kv_heads
        self.shares: dict[int, Share] = {}
        """By tensor, unless nothing that is divided leads to it."""
        self.sums: set[int] = set()
        """The products that sum over the divided dimension, so that their results are whole in size."""
        self.heads: dict[str, int] = {}
        """By the layer of a head whose vocabulary is divided, the width of its input."""
        self._logits: set[int] = set()
        """The tensors that span that vocabulary, until the loss has exchanged its sums."""
        self._tokens = self.trace.batch * parse_input(self.trace.input or 1).size
        self._sizes = [self.size(tensor) for tensor in range(len(self.tensors))]
        self._linears = {linear.forward.id: linear.name for linear in all_linears(borders.trace)}
        self._forward: dict[int | None, tuple[Primitive, Share]] = {}
        self._weights: dict[tuple[str, int], int] = {}
        """By layer and whole size, a divided weight that the layer reads."""
        self._norms = {own.path for own in self.trace.modules if sums_norms and own.type.endswith("Norm")}
        self._partial_norms: set[str] = set()

    def divide(self, tensor: int, axis: int, parts: int, features: bool = True) -> None:
        """Divides a weight's `axis`, which is padded if need be. Without `features`, that axis lists experts."""
        shape = list(self.tensors[tensor].shape)
        shape[axis] = -(-shape[axis] // parts)
        self.tensors[tensor] = replace(self.tensors[tensor], shape=tuple(shape))
        self.shares[tensor] = Share(parts=parts) if features else self.shares.get(tensor, _WHOLE)

    def finished(self) -> Trace:
        for weight in self.trace.parameters:
            if weight.gradient is not None:
                self._copy_share(weight.gradient, weight.tensor)
        for layer, rows in groupby(self.trace.primitives, lambda row: row.layer):
            ready = []
            for row in rows:
                if row.kind == "accumulate" and layer in self._partial_norms:
                    ready.append(row)
                else:
                    share = self._backward(row) if row.partner in self._forward else self._follow(row)
                    self._add_local(row, share)
            for row in ready:  # the norm's gradients are summed once all its backward is done
                self._allreduce(row, row.writes[0])
                self.primitives.append(row)
        return self.finish()

    def _follow(self, row: Primitive) -> Share:
        """What is made from a divided tensor is divided. Returns the share of the row's work."""
        divided, given = [i for i in row.reads if i in self.shares], self.borders.gives.get(row.id)
        weights = [tensor for tensor in divided if self.tensors[tensor].scale == FIXED]
        tokens = max((self.shares[i].tokens for i in divided if i not in weights), default=1.0)
        parts = max((self.shares[i].parts for i in divided), default=1)
        # An embedding writes zeros for the tokens of other ranks' vocabularies.
        share = Share(tokens, 1 if row.name == "aten::embedding" else parts)
        if given:  # the model's own rows are told only how many tokens they have
            share = share._replace(tokens=given.tokens) if row.id in self.borders.places else given
        self._forward[row.id] = row, share
        if not (given or divided):
            return share
        self._check(row, share)
        self._weights |= {(row.layer, self._sizes[weight][0]): weight for weight in weights}
        if share != _WHOLE and row.layer in self._norms and row.layer not in self._partial_norms:
            self._partial_norms.add(row.layer)
            self.add(row, "aten::view", "view", (), (), module_calls=1)  # DTensor hands it its weights
        for tensor in (tensor for tensor in row.writes if tensor not in self.shares):
            if self.tensors[tensor].scale == FIXED:  # such as a weight's cast
                self._copy_share(tensor, self._alike(tensor, row.reads))
                continue
            self._assign(row, tensor, share._replace(parts=1) if row.id in self.sums else share)
            of_logits = row.layer in self.heads or not self._logits.isdisjoint(row.reads)
            if of_logits and self.shares[tensor].parts > 1:
                self._logits.add(tensor)
        return share

    def _backward(self, row: Primitive) -> Share:
        """A gradient has the share of the tensor that it belongs to, which is known by its size."""
        partner, share = self._forward[row.partner]
        for tensor in (tensor for tensor in row.writes if tensor not in self.shares):
            whole = self.tensors[tensor]
            like = self._alike(tensor, row.reads if row.name == CAST else partner.reads + partner.writes)
            if whole.scale == FIXED:
                like = self._alike(tensor, row.reads) if like is None else like
                like = self._weights.get((row.layer, whole.elements)) if like is None else like
                self._copy_share(tensor, like)
            elif like is not None:
                self._assign(row, tensor, self.shares.get(like, _WHOLE))
            elif whole.shape[-1] != self.heads.get(row.layer):  # or else it is the input of a fused loss
                self._assign(row, tensor, share)
        return share

    def _alike(self, tensor: int, among: Ids) -> int | None:
        return next((other for other in among if self._sizes[other] == self._sizes[tensor]), None)

    def _copy_share(self, tensor: int, weight: int | None) -> None:
        if weight in self.shares:
            self.shares[tensor] = self.shares[weight]
            self.tensors[tensor] = replace(self.tensors[tensor], shape=self.tensors[weight].shape)

    def _assign(self, row: Primitive, index: int, share: Share) -> None:
        tensor = self.tensors[index]
        if self.heads and tensor.elements <= self._tokens:  # the loss has one number for each token
            share = share._replace(parts=1)
        self.shares[index] = share
        if share.parts > 1:  # heads come before the tokens or beside them, and all other features last
            by_head = len(tensor.shape) == 4 or tensor.scale[1] > 1.5 or row.kind == "attention"
            if by_head or "bmm" in row.name or tensor.shape[-1] < share.parts:
                tensor = grown_tensor(tensor, 1 / share.parts)
            else:
                tensor = replace(tensor, shape=(*tensor.shape[:-1], -(-tensor.shape[-1] // share.parts)))
        self.tensors[index] = grown_tensor(tensor, share.tokens)

    def _check(self, row: Primitive, share: Share) -> None:
        name, linear = self.trace.name, self._linears.get(row.id)
        if linear and self.shares.get(row.reads[0], _WHOLE).parts > 1 and row.id not in self.sums:
            raise InputError(
                f"a divided tensor reaches {linear}, which needs it whole, so {name} cannot be divided this way. "
                "Leave this out, and use --strategy fsdp or --pp.",
                "--tp",
            )
        if share.tokens < 1 and mixes_tokens(self.trace, row):
            cause = f"{row.layer or name} needs all of a sample's tokens, and --tp does not divide it"
            raise InputError(f"{cause}. Leave this out.", "--sequence-parallel")
        shape = self.trace.tensors[row.writes[0]].shape if row.writes else ()
        if row.kind in ("attention", "softmax") and len(shape) == 4:
            check_divides(share.parts, shape[1], f"the {shape[1]} heads of {row.layer}")
            check_divides(share.parts, self.kv_heads, f"the {self.kv_heads} key and value heads")

    def _add_local(self, row: Primitive, share: Share) -> None:
        if row.kind == "view" and row.id in self.borders.within:
            return
        if row.partner in self.borders.within:
            row = replace(row, partner=self.borders.within[row.partner])
        if row.collective and row.collective.axis:
            ends = [self.tensors[tensor] for tensor in row.reads + row.writes]
            size = max(end.elements for end in ends) * DTYPE_BYTES[ends[0].dtype]
            row = replace(row, collective=replace(row.collective, bytes=size))
        elif row.name == "aten::clone" and row.id not in self.borders.places:  # a border's slice
            row = replace(row, elements=2.0 * self.tensors[row.writes[0]].elements)
        elif share != _WHOLE and (row.flops or (row.elements and row.scale != FIXED)):
            row = grown_work(row, share.tokens / share.parts)
        if row.kind not in ("softmax", "reduction") or self._logits.isdisjoint(row.reads):
            self.primitives.append(row)
            return
        # The loss needs three sums for each token: the largest logit, the label's own, and the exponentials.
        self._logits -= {*row.reads, *row.writes}
        sums, later = row.writes[-1], []
        if self.shares[sums].parts > 1:  # a softmax, which loss_parallel takes apart
            sums, later = self.tensor(Tensor((self._tokens,), scale=row.scale)), [row]
            self.add(row, "aten::amax", "reduction", row.reads[:1], (sums,), scale=row.scale)
        else:
            self.primitives.append(row)
        for _ in range(3):
            self._allreduce(row, sums)
        self.primitives += later

    def _allreduce(self, beside: Primitive, tensor: int) -> None:
        own, name = self.tensors[tensor], COLLECTIVES["allreduce"]
        sent = Collective("allreduce", own.bytes, self.borders.split.tensor, axis="tensor")
        self.add(beside, name, "collective", (tensor,), (tensor,), scale=own.scale, collective=sent)
