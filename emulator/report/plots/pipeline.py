"""A pipeline's schedule: a row for each stage, with a numbered box for each pass."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from emulator.common.units import time_unit
from emulator.prediction.predict import Prediction
from emulator.report import wording
from emulator.report.plots import style
from emulator.report.timeline import pipeline_passes, shortened_text, stage_of, track_group
from emulator.report.titles import schedule_name
from emulator.strategies.simulate import timeline

MOST_STAGES = 16
_KINDS = {"forward": "forward", "backward": "backward", "weights": "weight gradients"}
_SHADES = {
    "forward": ("#8ccbf0", "#d8edfa"),
    "backward": ("#003f66", "#1f77b4"),
    "weights": ("#2fae85", "#a5e0cc"),
}
"""For even and odd chunks."""
_DIGIT_POINTS, _FONT_POINTS = 4.2, 6.5


def draw_schedule(axes: Axes, p: Prediction, legend_columns: int) -> None:
    """Gaps are the bubble. A strip under each row shows that stage's transfers."""
    run, ranks = timeline(p.job), p.job.pipeline.ranks
    half = MOST_STAGES // 2
    stages = [each for each in range(ranks) if each < half or each >= ranks - half]
    rows = {stage: row for row, stage in enumerate(stages)}
    origin, (unit, length) = min(each.start for each in run.spans), time_unit(run.step_seconds)
    passes = [each for each in pipeline_passes(p, run.spans) if each.stage in rows]
    chunks, points = p.scenario["virtual_stages"], 0.85 * 72 * axes.bbox.width / axes.figure.dpi

    looks: dict[str, dict[str, Any]] = {}
    numbers = []
    boxes: dict[tuple[int, str, bool], list[tuple[float, float]]] = defaultdict(list)
    for each in sorted(passes, key=lambda each: (list(_KINDS).index(each.kind), each.chunk)):
        odd = each.chunk % 2
        which = f", chunk {odd}" if chunks == 2 else f", {('even', 'odd')[odd]} chunks" * (chunks > 2)
        name = _KINDS[each.kind] + which
        looks[name] = {"facecolor": _SHADES[each.kind][odd], "edgecolor": "#333333", "linewidth": 0.3}
        start, width = (each.start - origin) / length, (each.end - each.start) / length
        boxes[rows[each.stage], name, False].append((start, width))
        # A number that does not fit its box would cover its neighbours.
        if width * length / run.step_seconds * points >= _DIGIT_POINTS * len(str(each.micro_batch)):
            numbers.append((start + width / 2, each))
    for middle, each in numbers if 2 * len(numbers) >= len(passes) else ():
        colour, height = "white" if each.kind == "backward" else style.INK, rows[each.stage] - 0.1
        axes.text(
            middle, height, str(each.micro_batch), color=colour, size=_FONT_POINTS, ha="center", va="center"
        )
    others = set()
    for span in run.spans:
        group, stage = track_group(span.track), stage_of(p, span.track)
        updates = span.phase == "offload" or (span.phase, group) == ("optimizer", 1)
        if stage in rows and (updates or (group == 2 and span.phase != "load")):
            box = (span.start - origin) / length, (span.end - span.start) / length
            boxes[rows[stage], span.phase, group == 2].append(box)
            others.add(span.phase)
    looks |= {name: style.fill_style(name) for name in wording.in_step_order(others)}
    if "send" in looks:  # most are thinner than their outline
        looks["send"] = {"color": looks["send"]["facecolor"], "linewidth": 0.8}
    for (row, name, strip), spans in boxes.items():
        axes.broken_barh(spans, (row + 0.24, 0.18) if strip else (row - 0.42, 0.62), **looks[name])

    axes.set_yticks(range(len(stages)), [f"stage {each}" for each in stages], fontsize=9)
    axes.tick_params(axis="y", length=0)
    numbered = "; boxes are numbered by micro-batch" * bool(axes.texts)
    axes.set(ylim=(len(stages) - 0.45, -0.55), xlabel=f"time ({unit}){numbered}")
    axes.set_xlim(0, axes.dataLim.xmax * 1.005)
    notes = [f"{len(stages)} of {ranks} stages" * (len(stages) < ranks), shortened_text(p, run.spans)]
    left_out = ", ".join(filter(None, notes))
    style.tidy(axes, f"One step, {schedule_name(p)}" + f"\n{left_out}" * bool(left_out), grid="x")
    columns = min(legend_columns, max(2, int(points / (40 + 4 * max(map(len, looks))))))
    style.legend_below(axes, columns, [Patch(label=name, **look) for name, look in looks.items()])
