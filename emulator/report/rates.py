"""The units that an answer is given in: samples and epochs, or a language model's tokens and job."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.prediction.predict import Prediction


def in_tokens(*predictions: Prediction) -> bool:
    """Tells whether all are decoders, or other models that were asked about as language models are."""
    return all(
        p.tokens_per_second and (s["layers"] or s["tokens"] or s["tuning"] != "full")
        for p in predictions
        for s in [p.scenario]
    )


def tokens_per_sample(p: Prediction) -> int:
    """Gives 1 for a model that takes no tokens. A sample of DPO is a pair of sequences."""
    return round((p.tokens_per_second or p.samples_per_second) / p.samples_per_second)


def work_unit(predictions: Sequence[Prediction]) -> str:
    return "tokens" if in_tokens(*predictions) else "samples"


def throughput(p: Prediction, unit: str) -> float:
    return p.samples_per_second * (tokens_per_sample(p) if unit == "tokens" else 1)


def period_name(*predictions: Prediction) -> str:
    """Names the period that `epoch_seconds` is the time of."""
    whole = all(p.scenario["tokens"] and (p.scenario["epochs"] or 1) == 1 for p in predictions)
    return "job" if whole else "epoch"


def rate_figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 99.95 else f"{rate:#.3g}"


def mfu_text(p: Prediction) -> str:
    return "-" if p.mfu is None else f"{p.mfu:.{0 if p.mfu >= 0.095 else 1}%}"
