"""Layers that carry a state along the sequence, as their fast kernels run them: Gated DeltaNet and Mamba-2.

The kernels work through chunks of tokens and hand whole tensors to each other, so memory traffic decides their time.
"""

from __future__ import annotations

import math

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.models.decoders.layers.linear import output, projections
from emulator.models.decoders.spec import Decoder, Layer
from emulator.models.decoders.writer import Writer

# Each line is a kernel: its name, what it reads, and after `>` what it writes. `dx` is the gradient of `x`.
_DELTA_FORWARD = """
    l2norm q k > qn kn
    chunk_scaled_dot_kkt kn gates > wide
    solve_tril wide > solved
    recompute_w_u kn v gates solved > w u
    chunk_delta_h kn w u gates > states new
    chunk_o qn kn new states gates > out
"""
_DELTA_BACKWARD = """
    recompute_w_u kn v gates solved > w u
    chunk_delta_h kn w u gates > states new
    chunk_dv_local qn kn gates dout > du
    chunk_delta_dhu qn kn w gates dout du > dstates dnew
    chunk_dqkwg qn kn new w gates states dout dnew dstates > dqn dkn dw
    prepare_wy_repr_backward kn v gates solved dw dnew > dv dgates
    l2norm_backward qn kn dqn dkn > dq dk
"""
"""chunk_gated_delta_rule in flash-linear-attention."""
_MAMBA_FORWARD = """
    causal_conv1d xbc weights > convolved
    chunk_cumsum dt > decay
    chunk_state convolved decay > wide
    state_passing wide decay > states
    bmm_chunk bc > scores
    chunk_scan convolved scores states decay > out
"""
_MAMBA_BACKWARD = """
    causal_conv1d xbc weights > convolved
    chunk_cumsum dt > decay
    bmm_chunk bc > scores
    chunk_state convolved decay > wide
    state_passing wide decay > states
    chunk_scan_dstates bc decay dout > dwide
    state_passing_backward states dwide decay > dstates
    chunk_scan_dx convolved scores dstates dout decay > dconvolved
    chunk_state_db convolved dstates decay > dbc
    chunk_scan_dc states dout bc decay dbc > dbc
    chunk_scan_dcb convolved dout decay > dscores
    bmm_chunk_backward bc dscores dbc > dbc
    chunk_scan_ddacs convolved dout scores decay > ddt
    causal_conv1d_backward xbc weights dconvolved dbc > dxbc dweights
"""
"""mamba_split_conv1d_scan_combined in mamba-ssm, whose backward computes the convolution and the states again."""
_DELTA_CHUNK = 64


class DeltaNet(Layer, frozen=True, kw_only=True):
    recurrent = True
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution along the sequence."""
    joined: bool
    """Whether two matrices make its six projections, and not four."""

    def sizes(self, decoder: Decoder) -> dict[str, int]:
        common = math.gcd(self.key_heads, self.value_heads)
        return {f"the {self.key_heads} key heads of linear attention": common}

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value | None]:
        heads = self.value_heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        mixed = 2 * keys + values
        _assume(g, "Linear attention", "flash-linear-attention")
        with g.part("linear_attention", "GatedDeltaNet"):
            rates = [g.bare_parameter(name, (heads,)) for name in ("dt_bias", "A_log")]
            if self.joined:
                both, gates = projections(g, x, {"in_proj_qkvz": mixed + values, "in_proj_ba": 2 * heads})
                qkv, z = (ops.clone(g, piece) for piece in ops.split(g, both, mixed, values))
            else:
                widths = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
                qkv, z, *pair = projections(g, x, widths)
                gates = ops.cat(g, *pair)
            with g.part("conv1d", "Conv1d", calls=0):
                inputs = qkv, g.parameter("weight", (mixed, 1, self.taps))
                qkv = ops.fused(g, "causal_conv1d", inputs, inputs)
            q, k, v = (ops.clone(g, piece) for piece in ops.split(g, qkv, keys, keys, values))
            for rate in rates:
                gates = ops.function(g, "sigmoid", ops.add(g, gates, rate))
            wide = heads * self.key_dim
            widths = {"qn": keys, "kn": keys, "w": wide, "u": values, "new": values, "out": values}
            widths |= dict.fromkeys(("wide", "solved"), heads * _DELTA_CHUNK)
            widths["states"] = wide * self.value_dim // _DELTA_CHUNK
            out = _scan(g, _DELTA_FORWARD, _DELTA_BACKWARD, {"q": q, "k": k, "v": v, "gates": gates}, widths)
            return output(g, "out_proj", _gated_norm(g, "norm", out, z, self.value_dim))


class Mamba(Layer, frozen=True, kw_only=True):
    recurrent = True
    heads: int
    head_dim: int
    groups: int
    state: int
    taps: int
    chunk: int
    bias: bool
    conv_bias: bool

    def sizes(self, decoder: Decoder) -> dict[str, int]:
        return {f"Mamba's {self.groups} groups": math.gcd(self.groups, self.heads)}

    def __call__(self, g: Writer, x: Value) -> tuple[Value, Value | None]:
        heads, inner, shared = self.heads, self.heads * self.head_dim, 2 * self.groups * self.state
        _assume(g, "Mamba", "mamba-ssm")
        with g.part("linear_attention", "Mamba2Mixer"):
            (projected,) = projections(g, x, {"in_proj": 2 * inner + shared + heads}, self.bias)
            z, xbc, dt = ops.split(g, projected, inner, inner + shared, heads)
            for name in ("dt_bias", "A_log", "D"):
                dt = ops.add(g, dt, g.bare_parameter(name, (heads,)))
            with g.part("conv1d", "Conv1d", calls=0):
                weights = g.parameter("weight", (inner + shared, 1, self.taps))
                if self.conv_bias:
                    weights = ops.add(g, weights, g.bare_parameter("conv_bias", (inner + shared,)))
            widths = {"convolved": inner + shared, "bc": shared, "decay": 4 * heads, "out": inner}
            widths |= dict.fromkeys(("wide", "states"), max(inner * self.state // self.chunk, 1))
            widths["scores"] = 2 * self.groups * self.chunk
            inputs = {"xbc": xbc, "dt": dt, "weights": weights}
            out = _scan(g, _MAMBA_FORWARD, _MAMBA_BACKWARD, inputs, widths)
            return output(g, "out_proj", _gated_norm(g, "group_norm", out, z, inner), self.bias)


def _assume(g: Writer, layer: str, package: str) -> None:
    g.notes[
        f"{layer} is assumed to run the fast kernels of {package} and causal-conv1d, and is timed by the bytes that "
        "they move. Without those packages, transformers falls back to slower code that needs more memory."
    ] = None


def _gated_norm(g: Writer, part: str, x: Value, gate: Value, width: int) -> Value:
    with g.part(part, "RMSNormGated"):
        inputs = x, gate, g.parameter("weight", (width,))
        return ops.fused(g, "gated_rms_norm", inputs, inputs)


def _scan(g: Writer, forward: str, backward: str, inputs: dict[str, Value], widths: dict[str, int]) -> Value:
    """One autograd Function. Its temporaries have `widths` per token, and those called `wide` are in fp32."""
    first, known = next(iter(inputs.values())), dict(inputs)

    def fresh(name: str) -> Value:
        name = name if name in widths else name.removeprefix("d")
        if name in inputs:
            return g.like(inputs[name], inputs[name].shape)
        return g.like(first, first.widened(widths[name]), "fp32" if name == "wide" else None)

    def operand(name: str) -> Value:
        return known["convolved"].viewed(first.widened(widths[name])) if name == "bc" else known[name]

    def play(kernels: str) -> None:
        for line in kernels.strip().splitlines():
            (name, *reads), writes = (side.split() for side in line.split(">"))
            operands = [operand(read) for read in reads]
            known.update(results := {written: fresh(written) for written in writes})
            g.run(f"fused::scan_{name}", "elementwise", operands, list(results.values()), strided=True)

    def derivative(gradient: Value) -> list[Value]:
        known["dout"] = gradient
        play(backward)
        return [known[f"d{name}"] for name in inputs]

    play(forward)
    return g.record(tuple(inputs.values()), (known["out"],), derivative, python=True)
