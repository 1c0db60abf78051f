"""LayerNorm and RMSNorm, as one kernel or spelled out."""

from __future__ import annotations

from emulator.models.decoders import operators as ops
from emulator.models.decoders.graph import Value
from emulator.models.decoders.parallel import exchange
from emulator.models.decoders.rank import Rank


def norm(rank: Rank, part: str, x: Value) -> Value:
    """Over the last dimension."""
    g, layer_norm = rank.graph, rank.decoder.block == "gpt"
    with g.module(part, "LayerNorm" if layer_norm else "RMSNorm"):
        weights = [g.parameter(part, x.shape[-1:], leaf) for leaf in (".weight", ".bias")[: 1 + layer_norm]]
        # A rank that sees only some tokens or heads has a partial gradient. Megatron sums them once a step.
        partial = rank.sequence_parallel or (rank.split.tensor > 1 and part in ("q_norm", "k_norm"))
        if partial and not rank.megatron:
            weights = [exchange(rank, each, "nothing", "allreduce") for each in weights]
        if not layer_norm and not rank.fused:
            return _spelled_out(rank, x, weights[0])
        name = "aten::native_layer_norm" if layer_norm else "fused::rms_norm"
        statistics = [g.like(x, (*x.shape[:-1], 1), "fp32") for _ in weights]
        results, saves = (g.like(x), *statistics), (x, *statistics, *weights)
        return ops.kernel(
            g, name, "normalization", (x, *weights), results, saves, backward_launches=2, python=rank.fused
        )


def _spelled_out(rank: Rank, x: Value, weight: Value) -> Value:
    """LlamaRMSNorm, or GemmaRMSNorm, which stays in fp32 until it has applied the weight."""
    g, wide = rank.graph, ops.cast(rank.graph, x, "fp32")
    normal = ops.mul(g, wide, ops.rsqrt(g, ops.add(g, ops.mean(g, ops.power(g, wide)))))
    if rank.decoder.model_type.startswith("gemma"):
        return ops.cast(g, ops.mul(g, normal, ops.add(g, ops.cast(g, weight, "fp32"))), x.dtype)
    return ops.mul(g, ops.cast(g, normal, x.dtype), weight)
