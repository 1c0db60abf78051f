"""LayerNorm and RMSNorm, as one kernel or spelled out."""

from __future__ import annotations

from emulator.models import operators as ops
from emulator.models.decoders.layers.parallel import exchange
from emulator.models.decoders.rank import Rank
from emulator.models.graph import Value


def norm(rank: Rank, part: str, x: Value, weighted: bool = True) -> Value:
    """Over the last dimension."""
    g, layer_norm = rank.graph, rank.decoder.norm == "layer"
    with rank.module(part, "LayerNorm" if layer_norm else "RMSNorm"):
        weights = [g.parameter(name, x.shape[-1:]) for name in ("weight", "bias")[: weighted + layer_norm]]
        # A rank that sees only some tokens or heads has a partial gradient. Megatron sums them once a step.
        partial = rank.sequence_parallel or (rank.split.tensor > 1 and len(x.shape) == 4)
        if partial and not rank.code.parallel_functions:
            weights = [exchange(rank, weight, "nothing", "allreduce") for weight in weights]
        if not (layer_norm or rank.fused or rank.code.fused_norms):
            return _spelled_out(rank, x, *weights)
        name = "aten::native_layer_norm" if layer_norm else "fused::rms_norm"
        statistics = [g.like(x, (*x.shape[:-1], 1), "fp32") for _ in range(1 + layer_norm)]
        results, saves = (g.like(x), *statistics), (x, *statistics, *weights)
        return ops.kernel(g, name, "normalization", (x, *weights), results, saves, python=rank.fused)


def _spelled_out(rank: Rank, x: Value, weight: Value | None = None) -> Value:
    g, wide, kind = rank.graph, ops.cast(rank.graph, x, "fp32"), rank.decoder.norm
    normal = ops.mul(g, wide, ops.rsqrt(g, ops.add(g, ops.mean(g, ops.power(g, wide)))))
    if weight is None:
        return ops.cast(g, normal, x.dtype)
    if kind == "rms":
        return ops.mul(g, ops.cast(g, normal, x.dtype), weight)
    weight = ops.add(g, ops.cast(g, weight, "fp32")) if kind == "centered" else weight
    return ops.cast(g, ops.mul(g, normal, weight), x.dtype)
