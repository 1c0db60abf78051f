"""LayerNorm and RMSNorm, as one kernel or spelled out."""

from __future__ import annotations

from emulator.graph import operators as ops
from emulator.graph.autograd import Value
from emulator.models.decoders.writer import Writer


def norm(g: Writer, part: str, x: Value, weighted: bool = True, projected: bool = False) -> Value:
    """Over the last dimension. A `projected` input comes from a linear layer, and so in autocast's type."""
    layer_norm = g.decoder.norm == "layer"
    with g.part(part, "LayerNorm" if layer_norm else "RMSNorm"):
        weights = [g.parameter(name, x.shape[-1:]) for name in ("weight", "bias")[: weighted + layer_norm]]
        if not (layer_norm or g.fused or g.code.fused_norms):
            narrow = g.implementation.autocast if projected else None
            return _spelled_out(g, ops.cast(g, x, narrow or x.dtype), *weights)
        name = "aten::native_layer_norm" if layer_norm else "fused::rms_norm"
        statistics = [g.like(x, x.widened(1), "fp32") for _ in range(1 + layer_norm)]
        results, saves = (g.like(x), *statistics), (x, *statistics, *weights)
        return ops.kernel(g, name, "normalization", (x, *weights), results, saves, python=g.fused)


def _spelled_out(g: Writer, x: Value, weight: Value | None = None) -> Value:
    wide, kind = ops.cast(g, x, "fp32"), g.decoder.norm
    normal = ops.mul(g, wide, ops.rsqrt(g, ops.add(g, ops.mean(g, ops.power(g, wide)))))
    if weight is None:
        return ops.cast(g, normal, x.dtype)
    if kind == "rms":
        return ops.mul(g, ops.cast(g, normal, x.dtype), weight)
    weight = ops.add(g, ops.cast(g, weight, "fp32")) if kind == "centered" else weight
    return ops.cast(g, ops.mul(g, normal, weight), x.dtype)
