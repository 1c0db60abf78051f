"""Emulation inside a running training loop; see docs/reference/live.md. It needs torch."""

from emulator.live.summary import EmulationWarning, NotEmulatedError, Report
from emulator.live.wrappers import DataParallel, DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel", "EmulationWarning", "NotEmulatedError", "Report"]
