"""DeepSpeed's ZeRO stages (runtime/zero/)."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.strategies.fsdp import Fsdp


@dataclass(frozen=True)
class Stage3(Fsdp):
    name, label = "zero3", "DeepSpeed ZeRO-3"
