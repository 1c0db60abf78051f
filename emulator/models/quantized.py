"""What a config's `quantization_config` means for training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from emulator.common.errors import InputError
from emulator.trace.schema import NF4_BYTES

_FLOATS = ("fp8", "mxfp4")
"""Formats that models are published in, and that transformers turns into 16 bits with `dequantize=True`."""


class Stored(NamedTuple):
    method: str
    bytes_per_weight: float | None
    """Of a frozen linear layer, or None if no training keeps the format."""

    def packed_bytes(self, tuning: str) -> float | None:
        """Per weight of the linear layers, or None if they are dequantised when the model is loaded."""
        if tuning != "full" and self.bytes_per_weight:
            return self.bytes_per_weight
        if self.method in _FLOATS:
            return None
        if self.bytes_per_weight:
            raise InputError(
                f"the model's weights are quantised ({self.method}), and only adapters can be trained on those. "
                "Use --tuning lora, or give the config.json of the unquantised model.",
                "--tuning",
            )
        raise InputError(
            f"the model's weights are quantised with {self.method:.40}, which is not modelled. Give the "
            "config.json of the unquantised model. For 4-bit weights with adapters, add --tuning qlora.",
            "--model",
        )

    def note(self, tuning: str) -> str:
        if packed := self.packed_bytes(tuning):
            return (
                f"The model's linear layers are stored as {self.method}, at {packed:.2f} bytes a weight. They are "
                "timed as QLoRA's are, which are dequantised for every product."
            )
        return (
            f"The model's weights are stored as {self.method}, which this training cannot use. They are taken to "
            "be dequantised when they are loaded."
        )


def stored_as(config: Mapping[str, Any]) -> Stored | None:
    """None if the weights are not quantised."""
    if not (given := config.get("quantization_config")):
        return None
    if not isinstance(given, dict):
        raise InputError(f"quantization_config must hold keys and values, not {given!r:.40}.")
    unnamed = "bitsandbytes" if "load_in_4bit" in given else "an unnamed method"
    method = str(given.get("quant_method", unnamed))
    bits, group = given.get("bits"), given.get("group_size")
    if method == "bitsandbytes" and given.get("load_in_4bit"):
        return Stored(method, NF4_BYTES if given.get("bnb_4bit_use_double_quant") else 1 / 2 + 4 / 64)
    if method == "fp8" or (method == "bitsandbytes" and given.get("load_in_8bit")):
        return Stored(method, 1.0)
    if method in ("gptq", "awq") and bits in (2, 3, 4, 8):  # each group has a 16-bit scale and a zero point
        return Stored(method, bits / 8 + ((2 + bits / 8) / group if type(group) is int and group > 0 else 0))
    return Stored(method, None)
