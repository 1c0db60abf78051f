"""Reshapes a decoder, and refuses shapes that cannot exist."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from emulator.common.errors import InputError, unknown_name
from emulator.models.decoders.layers.attention import LatentAttention, SelfAttention
from emulator.models.decoders.layers.experts import Mixture, Router
from emulator.models.decoders.layers.mlp import Mlp
from emulator.models.decoders.layers.rotary import Rotary
from emulator.models.decoders.spec import Block, Decoder, Layer, Shape

LIMITS = {
    "layers": 512,
    "hidden": 2**17,
    "heads": 2**10,
    "kv_heads": 2**10,
    "head_dim": 2**12,
    "ffn": 2**20,
    "vocab": 2**22,
    "experts": 2**12,
    "top_k": 2**7,
    "mtp": 8,
}
_USUAL_TOP_K = 2


def check_size(field: str, value: object, name: str | None = None, least: int = 0) -> None:
    """`name` is what the user called the field, if that differs."""
    least = least or int(field not in ("experts", "top_k", "mtp"))
    if type(value) is not int or not least <= value <= LIMITS[field]:
        raise InputError(
            f"{name or field} must be a whole number from {least} to {LIMITS[field]:,}, not {value!r:.40}."
        )


def layered(layers: Sequence[Block]) -> dict[str, Any]:
    """A decoder's `blocks` and `pattern`, from the block of each layer."""
    kinds: dict[Block, int] = {}
    pattern = bytes(kinds.setdefault(block, len(kinds)) for block in layers)
    return {"blocks": tuple(kinds), "pattern": pattern}


def checked(decoder: Decoder) -> Decoder:
    for field in LIMITS:
        check_size(field, getattr(decoder, field))
    if decoder.heads % decoder.kv_heads:
        valid = ", ".join(str(count) for count in range(1, decoder.heads + 1) if decoder.heads % count == 0)
        raise InputError(
            f"{decoder.heads} heads cannot share {decoder.kv_heads} kv_heads equally. Choose from {valid}."
        )
    layers = [layer for block in decoder.blocks for layer in block]
    width, attentions = decoder.head_dim, (layer for layer in layers if isinstance(layer, SelfAttention))
    if width % 2 and any(attention.rotary == Rotary() for attention in attentions):
        raise InputError(f"rotary positions need an even head_dim, not {width}. Change it or the heads.")
    for latent in (layer for layer in layers if isinstance(layer, LatentAttention)):
        if width <= latent.rotated:
            raise InputError(
                f"a head_dim of {width} leaves nothing beside the {latent.rotated} rotated. Give a larger one."
            )
    if decoder.top_k and not decoder.experts:
        raise InputError(f"top_k is for a mixture of experts, and {decoder.name} has none. Give experts too.")
    if decoder.experts and not 1 <= decoder.top_k <= decoder.experts:
        raise InputError(
            f"top_k must be from 1 to the number of experts, {decoder.experts}, not {decoder.top_k}."
        )
    return decoder


def head_width(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise InputError(
            f"a hidden size of {hidden} does not divide among {heads} heads. Change one, or give head_dim."
        )
    return hidden // heads


def block_config(block: str, shape: Shape) -> dict[str, Any]:
    """The config of a block type, to be reshaped. What `shape` does not give follows Llama 2 or GPT-3."""
    _check_fields(shape)
    if missing := [field for field in ("layers", "hidden") if field not in shape]:
        raise InputError(
            f"the block type {block!r} needs {' and '.join(missing)}. Give its shape, as in --layers 32 "
            "--hidden 4096, or name a model, like llama-3.1-8b."
        )
    hidden = shape["hidden"]
    widths = [shape["head_dim"]] if "head_dim" in shape else [128, 64]
    heads = shape.get("heads") or next((hidden // width for width in widths if hidden % width == 0), 0)
    if not heads:
        raise InputError(f"a hidden size of {hidden} is no multiple of {widths[-1]}. Give the heads too.")
    config = {"num_hidden_layers": shape["layers"], "num_attention_heads": heads}
    config["hidden_size"] = heads * (shape.get("head_dim") or head_width(hidden, heads))
    if block == "gpt":
        # GPT-2's code spells its GELU out. Fewer key and value heads need BigCode's, where it is one kernel.
        activation = "gelu_new" if (shape.get("kv_heads") or heads) == heads else "gelu"
        return config | {"model_type": "gpt2", "n_positions": 2048, "activation_function": activation}
    return config | {"model_type": "llama", "intermediate_size": -(-hidden // 96) * 256}


def reshaped(decoder: Decoder, shape: Shape) -> Decoder:
    """A size that followed from others, such as a head's width, still does. The name says what changed."""
    _check_fields(shape)
    changes = {
        key: shape[key] for key in (*LIMITS, "tied") if key in shape and shape[key] != getattr(decoder, key)
    }
    if not changes:
        return decoder
    hidden, heads = shape.get("hidden", decoder.hidden), shape.get("heads", decoder.heads)
    fields: dict[str, Any] = {}
    if "head_dim" not in shape and decoder.heads * decoder.head_dim == decoder.hidden:
        fields["head_dim"] = head_width(hidden, heads)
    if decoder.kv_heads == decoder.heads:
        fields["kv_heads"] = heads
    if not decoder.gated and decoder.ffn == 4 * decoder.hidden:
        fields["ffn"] = 4 * hidden
    if "experts" in shape:
        fields["top_k"] = min(decoder.top_k or _USUAL_TOP_K, shape["experts"])
    layers = [decoder.blocks[kind] for kind in _pattern(decoder.pattern, shape.get("layers", decoder.layers))]
    if bool(shape.get("experts", decoder.experts)) != bool(decoder.experts):
        layers = [tuple(map(_dense if decoder.experts else _sparse, block)) for block in layers]
    fields |= {**shape, **layered(layers)}
    fields.pop("layers", None)
    has_mixture = any(isinstance(layer, Mixture) for block in layers for layer in block)
    if decoder.experts and not has_mixture and "experts" not in changes:
        fields |= {"experts": 0, "top_k": 0}  # only the leading dense layers are left
    name = f"{decoder.name} ({', '.join(f'{key}={size}'.lower() for key, size in changes.items())})"
    return checked(replace(decoder, name=name, **fields))


def _pattern(pattern: bytes, layers: int) -> bytes:
    """A deeper model repeats the pattern, but for leading blocks of a kind that does not come again."""
    rest = pattern.lstrip(pattern[:1])
    cycle = rest if rest and pattern[0] not in rest and len(rest) > 1 else pattern
    return (pattern + cycle * layers)[:layers]


def _dense(layer: Layer) -> Layer:
    return Mlp() if isinstance(layer, Mixture) else layer


def _sparse(layer: Layer) -> Layer:
    return Mixture(router=Router(normalised=True)) if isinstance(layer, Mlp) else layer


def _check_fields(shape: Shape) -> None:
    for field, value in shape.items():
        if field in LIMITS:
            check_size(field, value)
        elif field != "tied":
            raise unknown_name("part of a shape", field, (*LIMITS, "tied"))
        elif not isinstance(value, bool):
            raise InputError(f"tied must be yes or no, not {value!r:.40}.")
