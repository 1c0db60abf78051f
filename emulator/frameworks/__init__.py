"""One record for each framework. Other code reads a record's fields, and never tests its name."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from emulator.frameworks.hugging_face import deepspeed, transformers, trl
from emulator.frameworks.megatron import megatron
from emulator.frameworks.record import CURRENT_TORCH, Framework, Version
from emulator.frameworks.torchtitan import torchtitan

__all__ = ["CURRENT_TORCH", "FRAMEWORKS", "Framework", "Version", "framework_of", "usual_framework"]
FRAMEWORKS: dict[str, Callable[[Version], Framework]] = {
    release.__name__: release for release in (transformers, trl, deepspeed, torchtitan, megatron)
}


@lru_cache(maxsize=256)
def framework_of(name: str | None = None, torch: Version = CURRENT_TORCH) -> Framework:
    """Gives the release that was current beside that version of PyTorch."""
    return (FRAMEWORKS[name] if name else transformers)(torch)


def usual_framework(split: bool, sharded: bool) -> str:
    """Gives the one that is assumed where none is named."""
    return (transformers if not split else torchtitan if sharded else megatron).__name__
