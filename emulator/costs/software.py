"""The software that runs a step. It decides which kernels PyTorch picks, and how much Python lies around them."""

from __future__ import annotations

from typing import NamedTuple

from emulator.trace.schema import Framework


class Software(NamedTuple):
    torch: tuple[int, int] = (2, 14)
    """PyTorch's version. It also stands for the libraries of its day."""
    framework: Framework | None = None
    """None for a plain training script."""

    @property
    def is_old(self) -> bool:
        """Whether it is from before 2.0, which made foreach optimizers and cuDNN's v8 API the defaults."""
        return self.torch < (2, 0)


CURRENT = Software()
