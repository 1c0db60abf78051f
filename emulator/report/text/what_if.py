"""A what-if for the terminal: with it and without, and how it changes over training."""

from collections.abc import Sequence

from emulator.common.text import printable
from emulator.common.units import format_bytes, format_seconds
from emulator.prediction.predict import Prediction
from emulator.prediction.what_if import Figures, TrainingStage
from emulator.report.text.table import format_table
from emulator.report.wording import epochs_of, joined, period_name

_Side = Figures | Prediction
_MOST_STAGES = 6


def format_what_if(answer: Prediction) -> str:
    """This is empty when the prediction has neither a method nor a schedule."""
    if (what_if := answer.what_if) is None:
        return ""
    fields, staged = answer.scenario, len(what_if.stages) > 1
    gain = f"{what_if.gain:.2f}× ({what_if.gain_low:.2f} to {what_if.gain_high:.2f})"
    if fields["gpus"] > 1 and answer.speedup:
        gain += f"; on one GPU, {what_if.one_gpu_gain:.2f}×"
    return joined(
        "\n",
        "What if: " + printable(joined(" + ", *(fields["method"] or ()), fields["schedule"])),
        format_change(("without", "with"), what_if.without, answer, epochs_of(answer) > 1),
        f"Throughput {'in the first epoch ' * staged}is {gain}.",
        staged and f"\n{_stages(what_if.stages)}\n",
        "This is time and memory only: the effect on model quality is not predicted.",
    )


def format_change(labels: tuple[str, str], before: _Side, after: _Side, total: bool = False) -> str:
    rows = [["", *labels, "change"]]
    for name in ("total", "epoch", "step")[not total :]:
        one, two = (getattr(side, f"{name}_seconds") for side in (before, after))
        if one and two:
            label = period_name(after) if name == "epoch" and isinstance(after, Prediction) else name
            rows.append([label, format_seconds(one), format_seconds(two, one), f"{two / one - 1:+.1%}"])
    if before.memory_bytes and after.memory_bytes:
        one, two = before.memory_bytes[0], after.memory_bytes[0]
        rows.append(["memory", format_bytes(one), format_bytes(two), f"{two / one - 1:+.1%}"])
        if not (before.fits_memory and after.fits_memory):
            rows.append(["fits", *("yes" if side.fits_memory else "no" for side in (before, after)), ""])
    return format_table(rows, "lrrr")


def _stages(stages: Sequence[TrainingStage]) -> str:
    """After the first, neighbours share a row when there are many."""
    size = -(-(len(stages) - 1) // (_MOST_STAGES - 1))
    like, rows = stages[0].step_seconds, [["epochs", "step", "time"]]
    for group in (stages[:1], *(stages[start : start + size] for start in range(1, len(stages), size))):
        epochs = dict.fromkeys(f"{epoch:,}" for epoch in (group[0].first_epoch, group[-1].last_epoch))
        steps = dict.fromkeys(format_seconds(stage.step_seconds, like) for stage in (group[0], group[-1]))
        seconds = format_seconds(sum(stage.seconds for stage in group))
        rows.append([" to ".join(epochs), " to ".join(steps), seconds])
    return format_table(rows, "lrr")
