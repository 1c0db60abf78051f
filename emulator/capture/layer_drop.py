"""LayerDrop, with which wav2vec 2.0 and others skip layers at random. One step of theirs is not a typical one."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn


def _settings(models: Iterable[nn.Module]) -> list[dict[str, float]]:
    """transformers and fairseq keep the rate as `layerdrop`, on a module or on its config."""
    modules = (module for model in models for module in model.modules())
    holders = (holder for module in modules for holder in (module, vars(module).get("config")))
    settings = (getattr(holder, "__dict__", {}) for holder in holders)
    return [own for own in settings if isinstance(own.get("layerdrop"), float) and own["layerdrop"] > 0]


def keep_all_layers(model: nn.Module) -> tuple[str, ...]:
    """Turns it off in `model`, which must be a copy. Returns a warning if it was on."""
    settings = _settings([model])
    rate = max((own["layerdrop"] for own in settings), default=0.0)
    for own in settings:
        own["layerdrop"] = 0.0
    note = (
        f"The model skips {rate:.0%} of its layers at random (layerdrop). All are counted, as the peak of memory "
        f"needs, so the mean step is up to {rate:.0%} shorter than predicted."
    )
    return (note,) if settings else ()


def recording_cautions(models: Iterable[nn.Module]) -> tuple[str, ...]:
    note = (
        "The model skips layers at random (layerdrop), and the trace holds only those that one step ran. Memory and "
        "gradient traffic may come out too low. Record with layerdrop=0."
    )
    return (note,) if _settings(models) else ()
