"""Time, money and failures in the words of someone who pays for the job."""

from __future__ import annotations

from emulator.common.text import plural, printable
from emulator.common.units import format_seconds, split_money
from emulator.prediction.failures import USUAL_RESTART
from emulator.prediction.predict import Prediction


def money(amount: float, currency: str = "") -> str:
    """Large sums keep three digits, which is more than any prediction knows."""
    amount = float(f"{amount:.3g}") if amount >= 1e4 else amount
    figure = f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}" if amount >= 0.1 else f"{amount:.3g}"
    is_sign = bool(currency) and currency in "$€£¥₹"
    return currency + figure if is_sign else f"{figure} {printable(currency)}".rstrip()


def currency_of(p: Prediction) -> str:
    return split_money(p.scenario["price"] or 0)[1]


def cost_text(p: Prediction) -> str:
    """Gives the job's cost, or that of 1,000 steps if its size is unknown."""
    if p.step_cost is None:
        return "-"
    return money(1000 * p.step_cost if p.cost is None else p.cost, currency_of(p))


def cost_name(*predictions: Prediction) -> str:
    return "cost" if any(p.cost is not None for p in predictions) else "cost of 1,000 steps"


def cost_row(p: Prediction) -> list[str]:
    amount = 1000 * (p.step_cost or 0.0) if p.cost is None else p.cost
    low, high = (money(amount * end / p.step_seconds) for end in (p.step_seconds_low, p.step_seconds_high))
    price = money(*split_money(p.scenario["price"]))
    return [
        "cost",
        cost_text(p),
        f"({low} to {high})",
        "for 1,000 steps " * (p.cost is None) + f"at {price} a GPU-hour",
    ]


def failure_sentences(p: Prediction) -> list[str]:
    if not (failures := p.failures):
        return []
    in_all = (
        f", so expect about {plural(round(p.expected_failures or 0), 'failure')}"
        if (p.expected_failures or 0) >= 1
        else ""
    )
    steps = plural(max(1, round(failures.interval_seconds / p.step_seconds)), "step")
    return [
        f"Some GPU fails every {format_seconds(failures.apart_seconds)} on average{in_all}. "
        f"Failures and checkpoints take {1 - failures.goodput:.1%} of the time.",
        f"It is best to save a checkpoint every {format_seconds(failures.interval_seconds)} ({steps}). "
        f"Each stops the job for {format_seconds(failures.checkpoint_seconds)}, and a restart takes "
        f"{p.scenario['restart'] or USUAL_RESTART} before it reads one.",
    ]
