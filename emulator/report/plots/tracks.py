"""A step's timeline: a row for each thread, stream and link, or for each stage of a pipeline. Gaps are waits."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from emulator.common.units import time_unit
from emulator.prediction.predict import Prediction
from emulator.report.plots import style
from emulator.report.plots.pictures import plain
from emulator.report.timeline import GPUS, HOST, LINKS, pipeline_passes, shortened_text, stage_of, track_group
from emulator.report.titles import schedule_name
from emulator.report.wording import in_step_order, joined
from emulator.sim.timeline import Span
from emulator.strategies.simulate import timeline

_MOST_TRACKS = {HOST: 5, GPUS: 5, LINKS: 4}
MOST_STAGES = 16
_KINDS = {"forward": "forward", "backward": "backward", "weights": "weight gradients"}
_SHADES = {
    "forward": ("#8ccbf0", "#d8edfa"),
    "backward": ("#003f66", "#1f77b4"),
    "weights": ("#2fae85", "#a5e0cc"),
}
"""One shade is for even chunks, and the other for odd ones."""
_DIGIT_POINTS, _FONT_POINTS = 4.2, 6.5


def draw_timeline(axes: Axes, answer: Prediction, legend_columns: int = 5) -> None:
    run = timeline(answer.job)
    draw = _draw_schedule if answer.job.pipeline.ranks > 1 else _draw_tracks
    draw(axes, answer, run.spans, run.step_seconds, legend_columns)


def _draw_tracks(axes: Axes, answer: Prediction, spans: Sequence[Span], step: float, columns: int) -> None:
    slices: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for span in spans:
        slices[span.track] += [(start, end, span.phase) for _, _, start, end in span.pieces()]
    origin, (unit, length) = min(min(row)[0] for row in slices.values()), time_unit(step)
    tracks = []
    for group, most in _MOST_TRACKS.items():
        tracks += _thinned([track for track in slices if track_group(track) == group], most)
    seen = []
    for row, track in enumerate(tracks):
        for phase, runs in _merged(slices[track], style.VISIBLE * step).items():
            boxes = [((start - origin) / length, (end - start) / length) for start, end in runs]
            axes.broken_barh(boxes, (row - 0.36, 0.72), **style.fill_style(phase))
            seen.append(phase)
    style.name_rows(axes, [plain(track, 28) for track in tracks])
    axes.set(xlim=(0, None), xlabel=f"time ({unit})")
    left_out = f", {len(tracks)} of {len(slices)} tracks" * (len(tracks) < len(slices))
    style.tidy(axes, joined("\n", f"One simulated step{left_out}", shortened_text(answer, spans)), grid="x")
    patches = [Patch(label=plain(name), **style.fill_style(name)) for name in in_step_order(seen)]
    style.legend_below(axes, columns, patches)


def _thinned(tracks: list[str], most: int) -> list[str]:
    """Tracks that differ only in their number are alike, so the first and last of each kind stand for them."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for track in tracks:
        kinds[re.sub(r"\d", "", track)].append(track)
    if len(tracks) <= most:
        return [track for kind in kinds.values() for track in sorted(kind)]
    return [track for kind in kinds.values() for track in dict.fromkeys((kind[0], kind[-1]))][: most + 2]


def _merged(slices: list[tuple[float, float, str]], gap: float) -> dict[str, list[list[float]]]:
    """Sorts slices by phase, and closes gaps that are too small to see: a step has thousands of primitives."""
    runs: dict[str, list[list[float]]] = defaultdict(list)
    for start, end, phase in sorted(slices):
        if runs[phase] and start - runs[phase][-1][1] < gap:
            runs[phase][-1][1] = max(end, runs[phase][-1][1])
        else:
            runs[phase].append([start, end])
    return runs


def _draw_schedule(axes: Axes, answer: Prediction, spans: Sequence[Span], step: float, columns: int) -> None:
    """Each pass gets a numbered box. A strip under each row shows that stage's transfers."""
    ranks, half = answer.job.pipeline.ranks, MOST_STAGES // 2
    stages = [stage for stage in range(ranks) if stage < half or stage >= ranks - half]
    origin, (unit, length) = min(span.start for span in spans), time_unit(step)
    passes = [action for action in pipeline_passes(answer, spans) if action.stage in stages]
    chunks = answer.scenario["virtual_stages"]
    room = 0.85 * 72 * axes.bbox.width / axes.figure.dpi  # in points
    passes.sort(key=lambda action: (list(_KINDS).index(action.kind), action.chunk))

    looks: dict[str, dict[str, Any]] = {}
    boxes: dict[tuple[int, str, bool], list[tuple[float, float]]] = defaultdict(list)
    numbers = []
    for stage, kind, micro_batch, chunk, start, end in passes:
        odd = chunk % 2
        which = f", chunk {odd}" if chunks == 2 else f", {('even', 'odd')[odd]} chunks" * (chunks > 2)
        name, row, left, width = _KINDS[kind] + which, stages.index(stage), start - origin, end - start
        looks[name] = {"facecolor": _SHADES[kind][odd], "edgecolor": "#333333", "linewidth": 0.3}
        boxes[row, name, False].append((left / length, width / length))
        # A number that does not fit its box would cover its neighbours.
        if width / step * room >= _DIGIT_POINTS * len(str(micro_batch)):
            colour = "white" if kind == "backward" else style.INK
            numbers.append(((left + width / 2) / length, row - 0.1, str(micro_batch), colour))
    for x, y, number, colour in numbers if 2 * len(numbers) >= len(passes) else ():
        axes.text(x, y, number, color=colour, size=_FONT_POINTS, ha="center", va="center")
    for span in spans:
        group, stage = track_group(span.track), stage_of(answer, span.track)
        updates = span.phase == "offload" or (span.phase, group) == ("optimizer", GPUS)
        if stage in stages and (updates or (group == LINKS and span.phase != "load")):
            box = (span.start - origin) / length, (span.end - span.start) / length
            boxes[stages.index(stage), span.phase, group == LINKS].append(box)
    phases = in_step_order(name for _, name, _ in boxes if name not in looks)
    looks |= {name: style.fill_style(name) for name in phases}
    if "send" in looks:  # most are thinner than their outline
        looks["send"] = {"color": looks["send"]["facecolor"], "linewidth": 0.8}
    for (row, name, strip), extents in boxes.items():
        axes.broken_barh(extents, (row + 0.24, 0.18) if strip else (row - 0.42, 0.62), **looks[name])

    style.name_rows(axes, [f"stage {stage}" for stage in stages], margin=0.55)
    numbered = "; boxes are numbered by micro-batch" * bool(axes.texts)
    axes.set(xlim=(0, axes.dataLim.xmax * 1.005), xlabel=f"time ({unit}){numbered}")
    left_out = f"{len(stages)} of {ranks} stages" * (len(stages) < ranks), shortened_text(answer, spans)
    style.tidy(axes, joined("\n", f"One step, {schedule_name(answer)}", joined(", ", *left_out)), grid="x")
    columns = min(columns, max(2, int(room / (40 + 4 * max(map(len, looks))))))
    style.legend_below(axes, columns, [Patch(label=name, **look) for name, look in looks.items()])
