"""LoRA: low-rank adapters beside linear layers, as PEFT's lora.Linear and lora.Linear4bit run them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from emulator.common.errors import InputError, unknown_name
from emulator.trace.schema import FIXED, Dtype, Parameter, Tensor, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.editor import Ids, prior
from emulator.transforms.linears import Linear
from emulator.transforms.splice import Splicer

_QKV = r"qkv_proj|c_attn|linear_qkv|query_key_value|w?qkv|in_proj_weight"
_LATENT = r"kv_a_proj_with_mqa|kv_b_proj"
_GATE_UP = r"gate_up_proj|linear_fc1|w13|experts\.weight1"
_NAMES = {
    "q": rf"q_proj|q_[ab]_proj|query|wq|q|q_lin|to_q|{_QKV}",
    "k": rf"k_proj|{_LATENT}|key|wk|k|k_lin|to_k|{_QKV}",
    "v": rf"v_proj|{_LATENT}|value|wv|v|v_lin|to_v|{_QKV}",
    "o": r"o_proj|out_proj|linear_proj|out_lin|to_out\.0|\w*att\w*\.(c_proj|proj|wo|o|dense|output\.dense)",
    "gate": rf"gate_proj|w1|wi_0|{_GATE_UP}",
    "up": rf"up_proj|w3|wi|wi_1|c_fc|fc1|lin1|linear1|dense_h_to_4h|intermediate\.dense|net\.0\.proj|{_GATE_UP}",
    "down": r"down_proj|w2|weight2|linear_fc2|fc2|lin2|linear2|dense_4h_to_h|"
    r"mlp\.c_proj|ff\.net\.2|\w*dense\.wo|\d+\.output\.dense",
}
"""The ends of the usual module paths. A fused projection gets one adapter, whichever of its parts is named."""
TARGETS = (*_NAMES, "all")


@dataclass(frozen=True)
class Adapters:
    rank: int
    dtype: Dtype
    autocast: Dtype | None
    peft: bool
    quantized: frozenset[int]
    """The forward matmuls of the layers that are."""
    merges: bool = True


def targeted(linears: list[Linear], targets: Iterable[str]) -> list[Linear]:
    targets = list(targets)
    for target in targets:
        if target not in TARGETS:
            raise unknown_name("target", target, TARGETS, "--lora-targets")
    if "all" in targets:
        return linears
    pattern = re.compile(rf"(^|\.)({'|'.join(_NAMES[target] for target in targets)})$", re.IGNORECASE)
    if not (found := [linear for linear in linears if targets and pattern.search(linear.name)]):
        raise InputError(
            f"no linear layer has a usual name for {' or '.join(targets) or 'a target'}; one of this model's is "
            f"{linears[0].name!r}. Give `all`, for every linear layer but the head.",
            "--lora-targets",
        )
    return found


def with_adapters(trace: Trace, linears: list[Linear], adapters: Adapters) -> Trace:
    """Every gradient that the trace had is still computed: freezing comes afterwards."""
    editor = _Adapter(trace, adapters)
    for linear in linears:
        if linear.parameter.unused:  # the loss does not depend on it, as on the last layer of LLaVA's tower
            idle = (replace(factor, gradient=None, unused=True) for factor in editor.factors(linear))
            editor.weights[linear.parameter.name] = list(idle)
            continue
        merges = (
            (linear.experts > 1 or linear.routes)
            and adapters.peft
            and adapters.merges
            and linear.forward.id not in adapters.quantized
        )
        if linear.first_backward is None or (merges and linear.weight_gradient is None):
            raise InputError(
                f"the trace has no backward through {linear.name!r}, so an adapter's cannot be worked out. "
                "Make the trace with every parameter trainable."
            )
        (editor.merge if merges else editor.adapt)(linear)
    parameters = [new for old in trace.parameters for new in (old, *editor.weights.get(old.name, ()))]
    return editor.finish(parameters=tuple(parameters))


class _Adapter(Splicer):
    def __init__(self, trace: Trace, adapters: Adapters) -> None:
        super().__init__(trace)
        self.adapters = adapters
        self.weights: dict[str, list[Parameter]] = {}
        self._first_calls: dict[str, Linear] = {}

    def rank(self, linear: Linear) -> int:
        """PEFT gives the experts' fused gate and up projections the rank of both."""
        fused = self.adapters.peft and linear.experts > 1 and linear.name.endswith("gate_up_proj")
        return self.adapters.rank * (1 + fused)

    def factors(self, linear: Linear) -> list[Parameter]:
        """A and B, which all the calls of a layer share."""
        if self._first_calls.setdefault(linear.parameter.name, linear) is linear:
            rows, made = self.rank(linear) * linear.experts, []
            for name, shape in (("A", (rows, linear.in_features)), ("B", (linear.out_features, rows))):
                like = Tensor(shape, self.adapters.dtype)
                tensors = self.tensor(like, role="parameter"), self.tensor(like, role="gradient")
                path = f"{linear.name}.lora_{name}.weight"
                made.append(Parameter(path, *tensors, expert=linear.parameter.expert))
            self.weights[linear.parameter.name] = made
        return self.weights[linear.parameter.name]

    def product(self, reads: Ids, result: int, linear: Linear, width: int, merging: bool = False) -> int:
        """Of the rank, `width`, and the tokens, or the experts if `merging`."""
        flops = 2.0 * self.rank(linear) * width * (linear.experts if merging else linear.tokens)
        name, scale = ("aten::baddbmm", FIXED) if merging else ("aten::mm", linear.forward.scale)
        calls = round(prior("adapter_module_calls"))
        return self.put(name, "matmul", reads, result, flops=flops, scale=scale, module_calls=calls)

    def train(self, weight: Parameter, reads: Ids, linear: Linear, width: int, merging: bool = False) -> None:
        assert weight.gradient is not None
        dtype = self.tensors[reads[0]].dtype
        made = weight.gradient if dtype == self.adapters.dtype else self.like(weight.gradient, dtype)
        self.product(reads, made, linear, width, merging)
        if made != weight.gradient:
            self.put(CAST, "elementwise", (made,), weight.gradient)
        if self._first_calls[linear.parameter.name] is linear:  # which backward reaches last
            self.put("AccumulateGrad", "accumulate", (weight.gradient,), weight.gradient)

    def merge(self, linear: Linear) -> None:
        """ParamWrapper adds B @ A to a router or a stack of experts, so its gradient is still computed."""
        assert linear.weight_gradient
        (a, b), area = self.factors(linear), linear.in_features * linear.out_features
        self.before(linear.forward)
        a_used, b_used = (self.cast(factor.tensor, self.tensors[linear.weight].dtype) for factor in (a, b))
        for _ in range(2):  # register_parametrization tries it out first
            merged = self.product(
                (b_used, a_used, linear.weight), self.like(linear.weight), linear, area, True
            )
        for matmul in filter(None, (linear.forward, linear.input_gradient)):
            self.swap(matmul, {linear.weight: merged})
        gradient = self.like(linear.weight)
        self.swap(linear.weight_gradient, {linear.weight_gradient.writes[0]: gradient})
        self.after(linear.weight_gradient)
        self.train(b, (gradient, a_used), linear, area, True)
        self.train(a, (gradient, b_used), linear, area, True)

    def adapt(self, linear: Linear) -> None:
        """result = (base(x) + B(A(x.to(adapter's type))) * scaling).to(base's type)"""
        assert linear.first_backward
        autocast, result = self.adapters.autocast, linear.forward.writes[0]
        given, returned = self.tensors[linear.source].dtype, self.tensors[result].dtype
        compute = autocast or self.adapters.dtype
        summed: Dtype = returned if returned == compute else "fp32"
        # Linear4bit copies the base layer's result, and under autocast leaves the input's type alone.
        four_bits = self.adapters.peft and linear.forward.id in self.adapters.quantized
        through = given if four_bits and autocast else self.adapters.dtype
        (a, b), rank = self.factors(linear), self.rank(linear)
        wide_in, wide_out = linear.in_features, linear.out_features

        def rows(width: int) -> int:
            return self.tensor(Tensor((linear.tokens, width), compute, scale=self.tensors[result].scale))

        self.after(linear.forward)
        self.swap(linear.forward, {result: (base := self.like(result))})
        if four_bits:
            base = self.put("aten::clone", "elementwise", (base,), self.like(base))
        widened = self.cast(linear.source, through)
        x, a_used = self.cast(widened, compute), self.cast(a.tensor, compute)
        low = self.product((x, a_used), rows(rank), linear, wide_in)
        down = self.primitives[-1].id
        b_used = self.cast(b.tensor, compute)
        self.hold(self.beside, (linear.source, widened, base))  # the layer's local variables
        update = self.product((low, b_used), rows(wide_out), linear, wide_out)
        up = self.primitives[-1].id
        update = self.put("aten::mul", "elementwise", (update,), self.like(update))
        total = result if summed == returned else self.like(result, summed)
        if self.put("aten::add", "elementwise", (base, update), total) != result:
            self.put(CAST, "elementwise", (total,), result)

        self.before(linear.first_backward, partner=up)
        gradient = self.cast(linear.incoming, summed)
        if summed != returned and linear.input_gradient:
            self.swap(linear.input_gradient, {linear.incoming: self.cast(gradient, returned)})
        gradient = self.put("aten::mul", "elementwise", (self.cast(gradient, compute),), rows(wide_out))
        low_gradient = self.product((gradient, b_used), rows(rank), linear, wide_out)
        self.train(b, (gradient, low), linear, wide_out)
        self.before(linear.first_backward, partner=down)
        self.train(a, (low_gradient, x), linear, wide_in)
        if last := linear.input_gradient_cast or linear.input_gradient:
            gradient = self.product((low_gradient, a_used), rows(wide_in), linear, wide_in)
            gradient = self.cast(self.cast(gradient, through), given)
            self.swap(last, {last.writes[0]: (own := self.like(last.writes[0]))})
            self.after(last)
            self.put("aten::add", "elementwise", (own, gradient), last.writes[0])
