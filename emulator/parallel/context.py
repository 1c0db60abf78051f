"""Context parallelism: each rank takes an early and a late slice of every sample, so all have the same work."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.parallel.borders import send
from emulator.parallel.shares import mixes_tokens
from emulator.parallel.split import Split
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.editor import grown_tensor, grown_work, with_size
from emulator.transforms.splice import Graft, Splicer


def with_context(trace: Trace, split: Split, ring: bool) -> Trace:
    """Attention gathers the other ranks' keys and values, or with `ring` passes them round."""
    _check(trace)
    editor = Splicer(with_size(trace, lambda scale: 1 / split.context if scale[1] else 1))
    rows = [row for row in editor.trace.primitives if row.kind == "attention" and row.scale[1]]
    forward = {row.id: row for row in rows if row.phase != "backward"}
    for row in rows:
        # Backward writes the gradients of the queries, keys and values. An encoder's keys are not divided.
        if row.partner in forward and len(row.writes) > 2 and editor.tensors[row.writes[1]].scale[1]:
            _Attention(editor, split, forward[row.partner], row).splice(ring)
    return editor.finish()


def _check(trace: Trace) -> None:
    if not (trace.input and parse_input(trace.input).kind == "sequence"):
        raise InputError(
            f"divides a sequence of tokens, and {trace.name} takes none. Leave this out.", "--cp"
        )
    if any(row.kind == "softmax" and row.scale[1] > 1.5 for row in trace.primitives):
        raise InputError("context parallelism needs fused attention. Set attention to flash, or cp to 1.")
    mixing = [row for row in trace.primitives if row.phase == "forward" and mixes_tokens(trace, row)]
    other = next((row for row in mixing if row.kind != "attention"), None)
    if other or not mixing:
        cause = (
            f"{other.layer or trace.name} mixes tokens with {other.name}"
            if other
            else f"{trace.name} has none"
        )
        raise InputError(f"is modelled only for fused attention, and {cause}. Leave this out.", "--cp")


class _Attention(Graft):
    """Takes the place of one call of a fused kernel."""

    def __init__(self, editor: Splicer, split: Split, forward: Primitive, backward: Primitive) -> None:
        super().__init__(editor, forward)
        self.editor, self.split, self.old = editor, split, (forward, backward)
        self.results = [self.given(tensor) for tensor in forward.writes]
        self.mask = [self.given(forward.reads[-1], tracked=False)] if forward.masked else []

    def splice(self, ring: bool) -> None:
        forward, backward = self.old
        # Queries, keys and values that are slices of one tensor are listed once, so their gradients give their shapes.
        held = forward.reads[: len(forward.reads) - forward.masked]
        pairs = zip((held[0], held[:2][-1], held[-1]), backward.writes, strict=False)
        operands = [self.given(own).viewed(self.tensors[like].shape) for own, like in pairs]
        q, k, v = map(self.track, operands)
        result = self._ring(q, k, v) if ring else self._gathered(q, k, v)
        self.editor.instead(forward, *self.rows())
        self.backward(result, self.given(backward.reads[0]))
        gradients = (self.gradients[operand] for operand in operands)
        self.editor.instead(backward, *self.rows(dict(zip(gradients, backward.writes, strict=False))))

    def _kernel(
        self, old: Primitive, reads: Sequence[Value], writes: Sequence[Value], share: float = 1
    ) -> int:
        self.run(old.name, old.kind, (*reads, *self.mask), writes)
        fields = {name: getattr(self.primitives[-1], name) for name in ("id", "reads", "writes", "partner")}
        calls = self.primitives[-1].module_calls + old.module_calls * (writes is self.results)
        self.primitives[-1] = replace(grown_work(old, share), module_calls=calls, **fields)
        return self.primitives[-1].id

    def _send(self, op: str, x: Value, beside: int = 0, to: Value | None = None) -> Value:
        return send(self, self.split, op, x, "context", beside, to)

    def _gathered(self, q: Value, k: Value, v: Value) -> Value:
        def gather(own: Value) -> Value:
            shape = grown_tensor(replace(self.tensors[own.tensor], shape=own.shape), self.split.context).shape
            whole = self._send("allgather", own, to=self.like(own, shape))
            return self.record(
                (own,),
                (whole,),
                lambda gradient: [self._send("reduce-scatter", gradient, to=self.like(own))],
                python=True,
            )

        def derivative(gradient: Value) -> list[Value]:
            made = [self.like(operand) for operand in operands]
            self._kernel(self.old[1], (gradient, *operands, *self.results), made)
            return made

        self._kernel(self.old[0], operands := (q, gather(k), gather(v)), self.results)
        return self.record(operands, self.results[:1], derivative)

    def _ring(self, q: Value, k: Value, v: Value) -> Value:
        """AttnFuncWithCPAndKVP2P: keys and values go round, each hop beside the kernel that uses the last."""
        steps, partners = self.split.context, []
        joined = self.like(k, ((k.elements + v.elements) // k.width, k.width))
        held = self.put("aten::cat", "copy", (k, v), joined, strided=True)
        for step in range(steps):
            arriving = self._send("send", held, beside=1) if step < steps - 1 else held
            partial = [*map(self.like, self.results)] if step else self.results
            partners.append(self._kernel(self.old[0], (q, held), partial, 1 / steps))
            if step:
                both = self.results + partial
                self.run("fused::merge_attention", "elementwise", both, self.results, launches=2)
            held = arriving

        def derivative(gradient: Value) -> list[Value]:
            keys, sums = held, list[Value]()
            for step, self.partner in enumerate(reversed(partners)):
                arriving = self._send("send", keys, beside=1) if step < steps - 1 else keys
                if sums:  # the gradient of keys and values follows them round
                    sums[1] = self._send("send", sums[1], beside=1)
                made = [self.like(q), self.like(keys)]
                self._kernel(self.old[1], (gradient, q, keys, *self.results), made, 1 / steps)
                sums = [ops.plain(self, "add", *pair) for pair in zip(sums, made, strict=False)] or made
                keys = arriving
            # The values' gradient is the rest of what arrives.
            key = self._send("send", sums[1], to=self.like(k))
            return [sums[0], key, self.put("aten::slice", "copy", (key,), self.like(v), launches=0)]

        return self.record((q, k, v), self.results[:1], derivative, python=True)
