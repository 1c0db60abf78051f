"""LoRA and QLoRA: how the model is loaded, what is frozen, and the adapters, as PEFT's lora.Linear runs them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from emulator.common.errors import InputError, unknown_name
from emulator.frameworks.record import Framework
from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.trace.paths import outermost
from emulator.trace.repeats import regrouped
from emulator.trace.schema import Dtype, Parameter, Precision, Tensor, Trace, repeats_of
from emulator.transforms.autocast import with_autocast
from emulator.transforms.editor import HELD, need_tensors, prior
from emulator.transforms.freeze import with_frozen
from emulator.transforms.linears import LinearCall, inner_linears
from emulator.transforms.precision import AUTOCAST, under_autocast, with_precision
from emulator.transforms.quantize import with_packed
from emulator.transforms.splice import Graft, Splicer

if TYPE_CHECKING:
    from emulator.transforms.recipe import Recipe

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
_MAX_RANK = 2**16
_STACKED_EXPERTS = (
    "The experts are not quantised: bitsandbytes takes only nn.Linear layers, and transformers 5 stacks them. "
    "For a library that quantises them too, use --framework torchtitan."
)


def with_lora(trace: Trace, recipe: Recipe, framework: Framework) -> Trace:
    if not 1 <= (rank := recipe.lora_rank) <= _MAX_RANK:
        raise InputError(f"a rank of {rank} is out of range. Give 1 to {_MAX_RANK:,}.", "--lora-rank")
    if any(".lora_" in parameter.name for parameter in trace.parameters):
        raise InputError(
            "the trace has adapters already, and trains just those. Leave this out, or use the base model."
        )
    need_tensors(trace)
    if not (layers := [linear for linear in inner_linears(trace) if not linear.routes]):
        raise InputError(
            f"adapters go on linear layers other than the head, and {trace.name} shows none. Use `full`."
        )
    stored, peft = trace.tensors[layers[0].parameter.tensor].dtype, framework.adapters == "peft"
    # The first block with an adapter computes no gradient for its input, so it cannot stand for the others.
    if block := outermost(_targeted(layers, recipe.lora_targets)[0].name, repeats_of(trace)):
        trace = regrouped(trace, {block: (1, repeats_of(trace)[block] - 1)})
    autocast, packed = recipe.autocast or AUTOCAST.get(trace.precision), frozenset[int]()
    if recipe.tuning == "qlora":
        loaded = "fp32" if peft and recipe.upcasts else stored
        if loaded != stored or trace.precision in AUTOCAST:
            trace = with_precision(trace, cast(Precision, loaded))
        layers = [linear for linear in inner_linears(trace) if not linear.routes]
        packed = frozenset(own.forward.id for own in layers if own.experts == 1 or recipe.packs_stacks)
        trace = with_autocast(trace, autocast, packed) if autocast else trace
    trace = under_autocast(trace, autocast)
    adapters = _Adapters(trace, replace(recipe, autocast=autocast), "fp32" if peft else stored, peft)
    adaptable = [linear for linear in inner_linears(trace) if peft or not linear.routes]
    for linear in _targeted(adaptable, recipe.lora_targets):
        # PEFT sees routers and stacked experts as bare parameters.
        is_bare = (linear.experts > 1 or linear.routes) and peft and not framework.loops_experts
        adapters.add_to(linear, is_bare, is_packed=linear.forward.id in packed)
    # gradient_checkpointing_enable calls enable_input_require_grads.
    to_embeddings = peft and recipe.recompute == "full"
    names = frozenset(weight.name for weight in trace.parameters)
    trace = with_frozen(adapters.finished(), names, to_embeddings)
    if recipe.tuning == "qlora":
        linears = [linear for linear in inner_linears(trace) if linear.forward.id in packed]
        torchao = framework.adapters == "torchao"
        trace = with_packed(trace, linears, recipe.packed_bytes, autocast or stored, torchao)
        if len(packed) < len(layers):
            trace = replace(trace, warnings=(*trace.warnings, _STACKED_EXPERTS))
    return trace


def _targeted(linears: list[LinearCall], targets: tuple[str, ...]) -> list[LinearCall]:
    for target in targets:
        if target not in _NAMES and target != "all":
            raise unknown_name("target", target, (*_NAMES, "all"), "--lora-targets")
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


class _Adapters(Splicer):
    """Every gradient that the trace had is still computed: freezing comes afterwards."""

    def __init__(self, trace: Trace, recipe: Recipe, dtype: Dtype, peft: bool) -> None:
        super().__init__(trace)
        self.recipe, self.dtype, self.peft = recipe, dtype, peft
        self._factors: dict[str, list[Parameter]] = {}
        """By the name of a layer's weight: A and B, which all the calls of that layer share."""

    def finished(self) -> Trace:
        weights = (new for old in self.trace.parameters for new in (old, *self._factors.get(old.name, ())))
        return self.finish(parameters=tuple(weights))

    def add_to(self, linear: LinearCall, is_bare: bool, is_packed: bool) -> None:
        base, merges = linear.parameter, is_bare and not is_packed
        # PEFT gives the experts' fused gate and up projections the rank of both.
        is_fused = self.peft and linear.experts > 1 and base.name.endswith("gate_up_proj")
        rank = self.recipe.lora_rank * (1 + is_fused)
        if is_first_call := base.name not in self._factors:
            rows = rank * linear.experts
            shapes = {"A": (rows, linear.in_features), "B": (linear.out_features, rows)}
            self._factors[base.name] = [self._factor(linear, *named) for named in shapes.items()]
        if base.unused:  # the loss does not depend on it, as on the last layer of LLaVA's tower
            return
        if linear.first_backward is None or (merges and linear.weight_gradient is None):
            raise InputError(
                f"the trace has no backward through {linear.name!r}, so an adapter's cannot be worked out. "
                "Make the trace with every parameter trainable."
            )
        g = Graft(self, linear.forward)
        a, b = (g.trained(factor, accumulates=is_first_call) for factor in self._factors[base.name])
        if merges:
            self._merge(g, linear, rank, a, b)
        else:
            self._adapt(g, linear, rank, a, b, four_bits=self.peft and is_packed)

    def _factor(self, linear: LinearCall, name: str, shape: tuple[int, int]) -> Parameter:
        base, like = linear.parameter, Tensor(shape, self.dtype)
        tensor, gradient = self.tensor(like, role="parameter"), self.tensor(like, role="gradient")
        path = f"{linear.name}.lora_{name}.weight"
        own = None if base.unused else gradient
        return Parameter(path, tensor, own, expert=base.expert, unused=base.unused)

    def _merge(self, g: Graft, linear: LinearCall, rank: int, a: Value, b: Value) -> None:
        """ParamWrapper adds B @ A to a router or a stack of experts, so its gradient is still computed."""
        assert linear.weight_gradient
        weight = g.given(linear.weight, tracked=False)
        a, b = ops.cast(g, a, weight.dtype), ops.cast(g, b, weight.dtype)
        flops = 2.0 * rank * weight.elements
        # register_parametrization tries it out first.
        _multiply(g, "aten::baddbmm", flops, g.like(weight), b, a, weight)
        merged, gradient = _product(g, "aten::baddbmm", flops, g.like(weight), b, a, weight), g.like(weight)
        self.before(linear.forward, *g.rows())
        for matmul in filter(None, (linear.forward, linear.input_gradient)):
            self.swap(matmul, {linear.weight: merged.tensor})
        self.swap(linear.weight_gradient, {linear.weight_gradient.writes[0]: gradient.tensor})
        g.backward(merged, gradient)
        self.after(linear.weight_gradient, *g.rows())

    def _adapt(self, g: Graft, linear: LinearCall, rank: int, a: Value, b: Value, four_bits: bool) -> None:
        """result = (base(x) + B(A(dropout(x.to(adapter's type)))) * scaling).to(base's type)"""
        assert linear.first_backward
        autocast, result = self.recipe.autocast, linear.forward.writes[0]
        compute, last = autocast or self.dtype, linear.input_gradient_cast or linear.input_gradient
        x, base = g.given(linear.source, tracked=bool(last)), g.given(self.like(result), tracked=bool(last))

        def project(rows: Value, factor: Value, inputs: int, outputs: int) -> Value:
            product = g.new((linear.tokens, outputs), compute, base.scale)
            return _product(g, "aten::mm", 2.0 * linear.tokens * inputs * outputs, product, rows, factor)

        # Linear4bit copies the base layer's result, and under autocast leaves the input's type alone.
        kept = ops.clone(g, base) if four_bits else base
        widened = x if four_bits and autocast else ops.cast(g, x, self.dtype)
        dropped = ops.dropout(g, widened) if self.recipe.lora_dropout else widened
        low = project(ops.cast(g, dropped, compute), ops.cast(g, a, compute), linear.in_features, rank)
        b = ops.cast(g, b, compute)
        # The layer's local variables stay until here.
        g.run(HELD, "view", (x, widened, kept), host_seconds=(0.0,) * len(self.trace.measurements))
        update = ops.scaled(g, project(low, b, rank, linear.out_features))
        summed = g.like(base, dtype=base.dtype if base.dtype == compute else "fp32")
        total = ops.cast(g, ops.passing(g, "add", "elementwise", (kept, update), summed), base.dtype)
        self.swap(linear.forward, {result: base.tensor})
        self.after(linear.forward, *g.rows({total: result}))
        g.backward(total, g.given(linear.incoming))
        self.before(linear.first_backward, *g.rows())
        if last and linear.input_gradient:
            self.swap(linear.input_gradient, {linear.incoming: g.gradients[base].tensor})
            self.swap(last, {last.writes[0]: (own := self.like(last.writes[0]))})
            self.after(last)
            self.put("aten::add", "elementwise", (own, g.gradients[x].tensor), last.writes[0])


def _multiply(g: Graft, name: str, flops: float, result: Value, *operands: Value) -> Value:
    calls = round(prior("adapter_module_calls"))
    return g.put(name, "matmul", operands, result, flops=flops, module_calls=calls)


def _product(
    g: Graft, name: str, flops: float, result: Value, left: Value, right: Value, *added: Value
) -> Value:
    def derivative(gradient: Value) -> list[Value | None]:
        pairs = (left, right), (right, left)
        return [
            _multiply(g, name, flops, g.like(own), gradient, other) if g.tracks(own) else None
            for own, other in pairs
        ]

    return g.record((left, right), (_multiply(g, name, flops, result, left, right, *added),), derivative)
