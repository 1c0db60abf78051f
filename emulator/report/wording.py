"""Figures and fields in words. An answer counts samples and epochs, or a language model's tokens and job."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from emulator.common.text import plural, printable
from emulator.common.units import LARGEST, format_count, format_seconds, parse_count, split_money
from emulator.prediction.predict import Prediction
from emulator.scenario.fields import flag

_SELF_NAMING = (
    *("model", "trace", "precision", "layout", "method", "dataset"),
    *("strategy", "gpu", "link", "network", "framework", "pp_schedule"),
)
_PHASES = (
    *("load", "scatter", "replicate", "allgather", "forward", "gather", "loss", "backward"),
    *("tensor-parallel", "context-parallel", "expert-parallel", "send", "bubble"),
    *("reduce", "reduce-scatter", "allreduce", "optimizer", "offload"),
)


def joined(separator: str, *parts: object) -> str:
    """Joins the parts that are not empty, false or None."""
    return separator.join(str(part) for part in parts if part)


def in_tokens(*answers: Prediction) -> bool:
    """Tells whether all are decoders, or other models that were asked about as language models are."""
    return all(answer.tokens_per_second and _asked_in_tokens(answer.scenario) for answer in answers)


def _asked_in_tokens(fields: Mapping[str, object]) -> bool:
    return bool(fields["layers"] or fields["tokens"] or fields["tuning"] != "full")


def tokens_per_sample(answer: Prediction) -> int:
    """Gives 1 for a model that takes no tokens. A sample of DPO is a pair of sequences."""
    return round((answer.tokens_per_second or answer.samples_per_second) / answer.samples_per_second)


def work_unit(answers: Sequence[Prediction]) -> str:
    return "tokens" if answers and in_tokens(*answers) else "samples"


def throughput(answer: Prediction, unit: str) -> float:
    return answer.samples_per_second * (tokens_per_sample(answer) if unit == "tokens" else 1)


def epochs_of(answer: Prediction) -> int:
    return answer.scenario["epochs"] or 1


def period_name(*answers: Prediction) -> str:
    """Names the period that `epoch_seconds` is the time of."""
    whole = all(answer.scenario["tokens"] and epochs_of(answer) == 1 for answer in answers)
    return "job" if whole else "epoch"


def range_text(answer: Prediction, seconds: float | None = None, like: float | None = None) -> str:
    """Words the interval of `seconds`, by default the step, without the unit of `like` that it is in."""
    seconds = seconds or answer.step_seconds
    low, high = (
        format_seconds(seconds * factor, like or seconds, unit=False) for factor in answer.interval_factors
    )
    return f"({low} to {high})"


def rate_figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 99.95 else f"{rate:#.3g}"


def mfu_text(answer: Prediction) -> str:
    return "-" if answer.mfu is None else f"{answer.mfu:.{0 if answer.mfu >= 0.095 else 1}%}"


def share_text(share: float) -> str:
    return "under 1%" if share < 0.01 else f"{share:.0%}"


def money(amount: float, currency: str = "") -> str:
    """Large sums keep three digits, which is more than any prediction knows."""
    amount = float(f"{amount:.3g}") if amount >= 1e4 else amount
    figure = f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}" if amount >= 0.1 else f"{amount:.3g}"
    is_sign = bool(currency) and currency in "$€£¥₹"
    return currency + figure if is_sign else f"{figure} {printable(currency)}".rstrip()


def currency_of(answer: Prediction) -> str:
    return split_money(answer.scenario["price"] or 0)[1]


def cost_of(answer: Prediction) -> float:
    """Gives the job's cost, or that of 1,000 steps if its size is unknown."""
    return 1000 * (answer.step_cost or 0.0) if answer.cost is None else answer.cost


def cost_text(answer: Prediction) -> str:
    return "-" if answer.step_cost is None else money(cost_of(answer), currency_of(answer))


def cost_name(answers: Sequence[Prediction]) -> str:
    return "cost" if any(answer.cost is not None for answer in answers) else "cost of 1,000 steps"


def value_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " + ".join(map(value_text, value))
    if isinstance(value, int) and 10**6 <= value <= LARGEST and parse_count(format_count(value)) == value:
        return format_count(value).replace(".0", "")
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else printable(value)


def field_text(name: str, value: object) -> str:
    """A value that names itself (`nvlink`) stands alone; any other follows its field (`workers 4`)."""
    if name in ("gpus", "nodes") and isinstance(value, int):
        return plural(value, "GPU" if name == "gpus" else "node")
    if name == "input" and str(value).startswith("seq:"):
        return f"length {int(str(value)[4:]):,}"
    if name in _SELF_NAMING:
        return value_text(value) if value else f"no {name}"
    words = name.replace("_", " ").replace("gpu", "GPU")
    return f"default {words}" if value is None else f"{words} {value_text(value)}"


def flags_text(fields: Mapping[str, object]) -> str:
    """Writes fields as they are typed in a shell."""

    def typed(name: str, value: object) -> str:
        if isinstance(value, float):
            return f"{value:.12g}" + "s" * (name == "baseline_epoch")
        if type(value) is int:
            return str(value)
        return shlex.quote(value_text(value if isinstance(value, str | int) else type(value).__name__))

    return " ".join(
        f"{flag(name)} {typed(name, item)}"
        for name, value in fields.items()
        for item in (value if isinstance(value, tuple) else [value])
    )


def in_step_order(phases: Iterable[str]) -> list[str]:
    """Lists the phases of several strategies, each once, in the order in which a step meets them."""
    places = {name: _PHASES.index(name if name in _PHASES else "reduce") for name in phases}
    return sorted(places, key=places.__getitem__)
