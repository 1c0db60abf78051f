"""Makes a decoder from a block type and a shape, or reshapes one, and refuses shapes that cannot exist."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from emulator.common.errors import InputError, unknown_name
from emulator.models.decoders.spec import Decoder

Shape = Mapping[str, int | bool]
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
}
_USUAL_TOP_K = 2
GPT_BLOCK: dict[str, Any] = {"block": "gpt", "qkv_bias": True, "output_bias": True, "mlp_bias": True}


def check_size(field: str, value: object, name: str | None = None) -> None:
    """`name` is what the user called the field, if that differs."""
    least = 0 if field in ("experts", "top_k") else 1
    if type(value) is not int or not least <= value <= LIMITS[field]:
        raise InputError(
            f"{name or field} must be a whole number from {least} to {LIMITS[field]:,}, not {value!r:.40}."
        )


def checked(decoder: Decoder) -> Decoder:
    d = decoder
    for field in LIMITS:
        check_size(field, getattr(d, field))
    if d.heads % d.kv_heads:
        valid = ", ".join(str(each) for each in range(1, d.heads + 1) if d.heads % each == 0)
        raise InputError(f"{d.heads} heads cannot share {d.kv_heads} kv_heads equally. Choose from {valid}.")
    if d.block == "llama" and d.head_dim % 2:
        raise InputError(f"rotary positions need an even head_dim, not {d.head_dim}. Change it or the heads.")
    if d.top_k and not d.experts:
        raise InputError(f"top_k is for a mixture of experts, and {d.name} has none. Give experts too.")
    if d.experts and not 1 <= d.top_k <= d.experts:
        raise InputError(f"top_k must be from 1 to the number of experts, {d.experts}, not {d.top_k}.")
    return d


def head_width(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise InputError(
            f"a hidden size of {hidden} does not divide among {heads} heads. Change one, or give head_dim."
        )
    return hidden // heads


def from_shape(block: str, shape: Shape) -> Decoder:
    """What is not given follows Llama 2 or GPT-3."""
    _check_fields(shape)
    if missing := [each for each in ("layers", "hidden") if each not in shape]:
        raise InputError(
            f"the block type {block!r} needs {' and '.join(missing)}. Give its shape, as in --layers 32 "
            "--hidden 4096, or name a model, like llama-3.1-8b."
        )
    hidden = shape["hidden"]
    widths = [shape["head_dim"]] if "head_dim" in shape else [128, 64]
    heads = shape.get("heads") or next((hidden // each for each in widths if hidden % each == 0), 0)
    if not heads:
        raise InputError(f"a hidden size of {hidden} is no multiple of {widths[-1]}. Give the heads too.")
    fields: dict[str, Any] = {"block": "llama", "ffn": -(-hidden // 96) * 256, "vocab": 32000, "tied": False}
    if block == "gpt":
        fields = GPT_BLOCK | {"ffn": 4 * hidden, "vocab": 50257, "tied": True, "activation": "gelu"}
        fields |= {"attention_dropout": True, "residual_dropout": True, "embedding_dropout": True}
        fields |= {"positions": 2048}
    fields |= {
        "heads": heads,
        "kv_heads": heads,
        "head_dim": shape.get("head_dim") or head_width(hidden, heads),
    }
    fields |= {"top_k": min(_USUAL_TOP_K, shape.get("experts", 0)), **shape}
    return checked(Decoder(name=block, **fields))


def reshaped(decoder: Decoder, shape: Shape) -> Decoder:
    """A size that followed from others, such as a head's width, still does. The name says what changed."""
    _check_fields(shape)
    d, changes = (
        decoder,
        {k: shape[k] for k in (*LIMITS, "tied") if shape.get(k, getattr(decoder, k)) != getattr(decoder, k)},
    )
    if not changes:
        return d
    hidden, heads = shape.get("hidden", d.hidden), shape.get("heads", d.heads)
    fields: dict[str, Any] = {}
    if "head_dim" not in shape and d.heads * d.head_dim == d.hidden:
        fields["head_dim"] = head_width(hidden, heads)
    if d.kv_heads == d.heads:
        fields["kv_heads"] = heads
    if d.block == "gpt" and d.ffn == 4 * d.hidden:
        fields["ffn"] = 4 * hidden
    if "experts" in shape:
        fields["top_k"] = min(d.top_k or _USUAL_TOP_K, shape["experts"])
    name = f"{d.name} ({', '.join(f'{k}={v}'.lower() for k, v in changes.items())})"
    return checked(replace(d, name=name, **{**fields, **shape}))


def _check_fields(shape: Shape) -> None:
    for field, value in shape.items():
        if field in LIMITS:
            check_size(field, value)
        elif field != "tied":
            raise unknown_name("part of a shape", field, (*LIMITS, "tied"))
        elif not isinstance(value, bool):
            raise InputError(f"tied must be yes or no, not {value!r:.40}.")
