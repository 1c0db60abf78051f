"""What a what-if buys: the records that a prediction carries when it has a method or a schedule."""

from __future__ import annotations

from msgspec import Struct


class Figures(Struct, frozen=True):
    """The keys of the same names in a prediction."""

    step_seconds: float
    epoch_seconds: float | None
    total_seconds: float | None
    memory_bytes: tuple[int, ...] | None
    fits_memory: bool | None
    max_batch_per_gpu: int | None


class TrainingStage(Struct, frozen=True):
    """Consecutive epochs, counted from 1, in which the methods do the same thing."""

    first_epoch: int
    last_epoch: int
    step_seconds: float
    seconds: float
    """All these epochs together, with the plans that their new shapes need."""


class WhatIf(Struct, frozen=True):
    without: Figures
    gain: float
    """The step without the what-if over the step with it: above 1 is faster."""
    gain_low: float
    gain_high: float
    one_gpu_gain: float
    stages: tuple[TrainingStage, ...]
    """Empty unless the number of epochs and their size are known."""
