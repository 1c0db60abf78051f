"""Context parallelism: each rank takes an early and a late slice of every sample, so all have the same work."""

from __future__ import annotations

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.parallel.borders import message
from emulator.parallel.shares import mixes_tokens
from emulator.parallel.split import Split
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.editor import Ids, grown_tensor, grown_work
from emulator.transforms.splice import Splicer


def with_context(trace: Trace, split: Split, ring: bool) -> Trace:
    """Attention gathers the other ranks' keys and values, or with `ring` passes them round."""
    _check(trace)
    editor = _Context(_shortened(trace, 1 / split.context), split)
    rows = [row for row in editor.trace.primitives if row.kind == "attention" and row.scale[1]]
    forward = {row.id: row for row in rows if row.phase != "backward"}
    for row in rows:
        # Backward writes the gradients of the queries, keys and values. An encoder's keys are not divided.
        if row.partner in forward and len(row.writes) > 2 and editor.tensors[row.writes[1]].scale[1]:
            (editor.ring if ring else editor.gather)(forward[row.partner], row)
    return editor.finish()


def _check(trace: Trace) -> None:
    mixing = [row for row in trace.primitives if row.phase == "forward" and mixes_tokens(row)]
    other = next((row for row in mixing if row.kind != "attention"), None)
    if other and other.kind == "softmax":
        raise InputError("context parallelism needs fused attention. Set attention to flash, or cp to 1.")
    if not (trace.input and parse_input(trace.input).kind == "sequence"):
        raise InputError(
            f"divides a sequence of tokens, and {trace.name} takes none. Leave this out.", "--cp"
        )
    if other:
        raise InputError(
            f"is modelled only for attention, and {other.layer or trace.name} mixes tokens in another way "
            f"({other.name}). Leave this out.",
            "--cp",
        )


def _shortened(trace: Trace, share: float) -> Trace:
    def own(row: Primitive) -> Primitive:
        if row.collective:
            return replace(row, collective=replace(row.collective, bytes=round(row.collective.bytes * share)))
        return grown_work(row, share)

    tensors = (grown_tensor(tensor, share) if tensor.scale[1] else tensor for tensor in trace.tensors)
    rows = (own(row) if row.scale[1] else row for row in trace.primitives)
    return replace(trace, tensors=tuple(tensors), primitives=tuple(rows))


class _Context(Splicer):
    def __init__(self, trace: Trace, split: Split) -> None:
        super().__init__(trace)
        self.split = split

    def send(self, op: str, source: int, results: Ids, size: int, beside: int = 0, calls: int = 0) -> int:
        fields = message(op, self.split, "context", size, beside)
        self.add(self.beside, reads=(source,), writes=results, module_calls=calls, **fields)
        return results[0]

    def hop(self, source: int, beside: int = 1) -> int:
        return self.send("send", source, (self.like(source),), self.tensors[source].bytes, beside)

    def gather(self, forward: Primitive, backward: Primitive) -> None:
        (query, *keys), gradients = _operands(forward), backward.writes[1:3]
        wholes = [grown_tensor(self.tensors[gradient], self.split.context) for gradient in gradients]
        self.before(forward)
        gathered = [
            self.send("allgather", own, (self.tensor(whole),), whole.bytes, calls=1)
            for own, whole in zip(keys, wholes, strict=True)
        ]
        partial = [self.tensor(whole) for whole in wholes]
        self.instead(forward, _reading(forward, forward, (query, *gathered)))
        writes = (backward.writes[0], *partial, *backward.writes[3:])
        self.instead(backward, replace(_reading(backward, forward, (query, *gathered)), writes=writes))
        for whole, own in zip(partial[::-1], gradients[::-1], strict=True):
            self.send("reduce-scatter", whole, (own,), self.tensors[whole].bytes, calls=1)

    def ring(self, forward: Primitive, backward: Primitive) -> None:
        """AttnFuncWithCPAndKVP2P: keys and values go round, each hop beside the kernel that uses the last."""
        steps, (query, *keys) = self.split.context, _operands(forward)
        key, value = (self.tensors[gradient] for gradient in backward.writes[1:3])
        self.instead(forward)
        held = self.tensor(grown_tensor(key, 1 + value.elements / key.elements))
        moved = 2.0 * self.tensors[held].elements
        self.put(
            "aten::cat",
            "copy",
            tuple(dict.fromkeys(keys)),
            held,
            elements=moved,
            strided=True,
            module_calls=1,
        )
        kernels = []
        for step in range(steps):
            arriving = self.hop(held) if step < steps - 1 else held
            kernel = grown_work(_reading(forward, forward, (query, held)), 1 / steps)
            if step:
                kernel = replace(
                    kernel, id=next(self.ids), writes=tuple(map(self.like, kernel.writes)), module_calls=0
                )
            self.primitives.append(kernel)
            kernels.append(kernel.id)
            if step:
                totals = forward.writes
                self.add(
                    forward,
                    "fused::merge_attention",
                    "elementwise",
                    totals + kernel.writes,
                    totals,
                    launches=2,
                )
            held = arriving
        self.instead(backward)
        sums: Ids = ()
        for step, partner in enumerate(reversed(kernels)):
            self.beside, last = replace(backward, partner=partner), step == steps - 1
            arriving = held if last else self.hop(held)
            if sums:  # the gradient of keys and values follows them round
                sums = (sums[0], self.hop(sums[1]))
            made = self.like(backward.writes[0]), self.like(held)
            kernel = grown_work(_reading(self.beside, forward, (query, held)), 1 / steps)
            self.primitives.append(
                replace(kernel, id=next(self.ids), writes=made, module_calls=int(not step))
            )
            if sums:
                totals = (backward.writes[0] if last else self.like(made[0]), self.like(held))
                for earlier, own, total in zip(sums, made, totals, strict=True):
                    self.put("aten::add", "elementwise", (earlier, own), total)
                made = totals
            sums, held = made, arriving
        self.send("send", sums[1], backward.writes[1:3], self.tensors[held].bytes)


def _operands(forward: Primitive) -> Ids:
    """The queries, keys and values. Those that are slices of one tensor are listed once."""
    reads = forward.reads[: len(forward.reads) - forward.masked]
    return reads[0], reads[:2][-1], reads[-1]


def _reading(row: Primitive, forward: Primitive, operands: Ids) -> Primitive:
    """With `operands` in place of the queries, keys and values of `forward`."""
    old, place = _operands(forward), row.reads.index(forward.reads[0])
    rest = [tensor for tensor in row.reads[place:] if tensor not in old]
    return replace(row, reads=(*row.reads[:place], *operands, *rest))
