"""LoRA: low-rank adapters beside linear layers, as PEFT's lora.Linear and lora.Linear4bit run them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from emulator.common.errors import InputError, unknown_name
from emulator.trace.schema import FIXED, Dtype, Parameter, Tensor, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import prior
from emulator.transforms.linears import Linear
from emulator.transforms.splice import Splicer

_QKV = r"qkv_proj|c_attn|linear_qkv|query_key_value|w?qkv|in_proj_weight"
_GATE_UP = r"gate_up_proj|linear_fc1|w13"
_NAMES = {
    "q": rf"q_proj|query|wq|q|q_lin|{_QKV}",
    "k": rf"k_proj|key|wk|k|k_lin|{_QKV}",
    "v": rf"v_proj|value|wv|v|v_lin|{_QKV}",
    "o": r"o_proj|out_proj|linear_proj|out_lin|\w*att\w*\.(c_proj|proj|wo|o|dense|output\.dense)",
    "gate": rf"gate_proj|w1|wi_0|{_GATE_UP}",
    "up": rf"up_proj|w3|wi|wi_1|c_fc|fc1|lin1|linear1|dense_h_to_4h|intermediate\.dense|{_GATE_UP}",
    "down": r"down_proj|w2|linear_fc2|fc2|lin2|linear2|dense_4h_to_h|mlp\.c_proj|\w*dense\.wo|\d+\.output\.dense",
}
"""The ends of the usual module paths. A fused projection gets one adapter, whichever of its parts is named."""
TARGETS = (*_NAMES, "all")


@dataclass(frozen=True)
class Adapters:
    rank: int
    dtype: Dtype
    autocast: Dtype | None
    four_bits: bool
    """Linear4bit copies the base layer's result, and under autocast leaves the input's type alone."""


def targeted(linears: list[Linear], targets: Iterable[str]) -> list[Linear]:
    targets = list(targets)
    for each in targets:
        if each not in TARGETS:
            raise unknown_name("target", each, TARGETS, "--lora-targets")
    if "all" in targets:
        return linears
    pattern = re.compile(rf"(^|\.)({'|'.join(_NAMES[each] for each in targets)})$", re.IGNORECASE)
    if not (found := [each for each in linears if targets and pattern.search(each.name)]):
        raise InputError(
            f"no linear layer has a usual name for {' or '.join(targets) or 'a target'}; one of this model's is "
            f"{linears[0].name!r}. Give `all`, for every linear layer but the head.",
            "--lora-targets",
        )
    return found


def with_adapters(trace: Trace, linears: list[Linear], adapters: Adapters) -> Trace:
    """Every gradient that the trace had is still computed: freezing comes afterwards."""
    editor = _Adapter(trace, adapters)
    for each in linears:
        editor.adapt(each)
    parameters = [new for old in trace.parameters for new in (old, *editor.weights.get(old.name, ()))]
    return editor.finish(parameters=tuple(parameters))


class _Adapter(Splicer):
    def __init__(self, trace: Trace, adapters: Adapters) -> None:
        super().__init__(trace)
        self.adapters = adapters
        self.weights: dict[str, list[Parameter]] = {}
        self.calls = round(prior("adapter_module_calls"))

    def parameter(self, linear: Linear, name: str, shape: tuple[int, int], dtype: Dtype) -> Parameter:
        like = Tensor(shape, dtype)
        tensor, gradient = self.tensor(like, role="parameter"), self.tensor(like, role="gradient")
        return Parameter(f"{linear.name}.{name}.weight", tensor, gradient, expert=linear.parameter.expert)

    def product(self, left: int, right: int, result: int, linear: Linear, width: int) -> int:
        flops, scale = 2.0 * linear.tokens * width * self.adapters.rank, linear.forward.scale
        return self.put(
            "aten::mm", "matmul", (left, right), result, flops=flops, scale=scale, module_calls=self.calls
        )

    def adapt(self, linear: Linear) -> None:
        """result = (base(x) + B(A(x.to(adapter's type))) * scaling).to(base's type)"""
        if linear.first_backward is None:
            raise InputError(
                f"the trace has no backward through {linear.name!r}, so an adapter's cannot be worked out. "
                "Make the trace with every parameter trainable."
            )
        rank, autocast, result = self.adapters.rank, self.adapters.autocast, linear.forward.writes[0]
        given, returned = self.tensors[linear.source].dtype, self.tensors[result].dtype
        stored = self.adapters.dtype
        compute = autocast or stored
        summed: Dtype = returned if returned == compute else "fp32"
        four_bits = self.adapters.four_bits
        through = given if four_bits and autocast else stored
        first_call = linear.parameter.name not in self.weights
        if first_call:
            self.weights[linear.parameter.name] = [
                self.parameter(linear, "lora_A", (rank, linear.in_features), stored),
                self.parameter(linear, "lora_B", (linear.out_features, rank), stored),
            ]
        a, b = self.weights[linear.parameter.name]

        def rows(width: int, dtype: Dtype = compute) -> int:
            return self.tensor(Tensor((linear.tokens, width), dtype, scale=self.tensors[result].scale))

        self.after(linear.forward)
        base = self.like(result)
        self.swap(linear.forward, {result: base})
        if four_bits:
            base = self.put("aten::clone", "elementwise", (base,), self.like(base))
        x = self.cast(self.cast(linear.source, through), compute)
        a_used = self.cast(a.tensor, compute)
        low = self.product(x, a_used, rows(rank), linear, linear.in_features)
        down = self.primitives[-1].id
        b_used = self.cast(b.tensor, compute)
        update = self.product(low, b_used, rows(linear.out_features), linear, linear.out_features)
        up = self.primitives[-1].id
        update = self.put("aten::mul", "elementwise", (update,), self.like(update))
        total = self.put(
            "aten::add",
            "elementwise",
            (base, update),
            result if summed == returned else self.like(result, summed),
        )
        if total != result:
            self.put(CAST, "elementwise", (total,), result)

        def weight_gradient(weight: Parameter, incoming: int, saved: int, width: int) -> None:
            assert weight.gradient is not None
            made = weight.gradient if compute == stored else self.like(weight.gradient, compute)
            self.product(incoming, saved, made, linear, width)
            if made != weight.gradient:
                self.put(CAST, "elementwise", (made,), weight.gradient)
            if first_call:  # which backward reaches last
                self.put("AccumulateGrad", "accumulate", (weight.gradient,), weight.gradient, scale=FIXED)

        self.before(linear.first_backward, partner=up)
        gradient = self.cast(linear.incoming, summed)
        if summed != returned and linear.input_gradient:
            self.swap(linear.input_gradient, {linear.incoming: self.cast(gradient, returned)})
        gradient = self.cast(gradient, compute)
        gradient = self.put("aten::mul", "elementwise", (gradient,), rows(linear.out_features))
        low_gradient = self.product(gradient, b_used, rows(rank), linear, linear.out_features)
        weight_gradient(b, gradient, low, linear.out_features)
        self.before(linear.first_backward, partner=down)
        weight_gradient(a, low_gradient, x, linear.in_features)
        if last := linear.input_gradient_cast or linear.input_gradient:
            gradient = self.product(
                low_gradient, a_used, rows(linear.in_features), linear, linear.in_features
            )
            gradient = self.cast(self.cast(gradient, through), given)
            own = self.like(last.writes[0])
            self.swap(last, {last.writes[0]: own})
            self.after(last)
            self.put("aten::add", "elementwise", (own, gradient), last.writes[0])
