"""The software that runs a step. It decides which kernels PyTorch picks, and how much Python lies around them."""

from __future__ import annotations

from typing import NamedTuple

from emulator.frameworks import CURRENT_TORCH, Framework, Version, framework_of


class Software(NamedTuple):
    torch: Version = CURRENT_TORCH
    """PyTorch's version. It also stands for the libraries of its day."""
    framework: str | None = None
    """None for a plain training script."""

    @property
    def framework_spec(self) -> Framework:
        return framework_of(self.framework, self.torch)

    @property
    def is_old(self) -> bool:
        """Whether it is from before 2.0, which made foreach optimizers and cuDNN's v8 API the defaults."""
        return self.torch < (2, 0)


CURRENT = Software()
