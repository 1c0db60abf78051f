"""Pictures of one step: its phases, its timeline and its memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from emulator.common.errors import InputError
from emulator.common.units import GIB, format_bytes, format_seconds, time_unit
from emulator.prediction.predict import Prediction
from emulator.report import memory, wording
from emulator.report.plots import style
from emulator.report.plots.pipeline import draw_schedule
from emulator.report.timeline import shortened_text, track_group
from emulator.strategies.simulate import timeline

MOST_BARS = 24
_MOST_TRACKS = (5, 5, 4)
"""Of host threads, GPU streams and links."""
_VISIBLE = 0.003
"""The share of an axis below which a piece cannot be seen."""


def _stacked(axes: Axes, bars: Sequence[tuple[str, Mapping[str, float], str]], names: Sequence[str]) -> float:
    """A bar for each name, its pieces and the words after it. Returns the longest."""
    longest = max(sum(pieces.values()) for _, pieces, _ in bars) or 1.0
    left = [0.0] * len(bars)
    for name in names:
        widths = [pieces.get(name, 0.0) for _, pieces, _ in bars]
        label = style.plain(name) if max(widths) > _VISIBLE * longest else None
        axes.barh(range(len(bars)), widths, 0.72, left, label=label, **style.fill_style(name))
        left = [start + width for start, width in zip(left, widths, strict=True)]
    for row, (end, (_, _, words)) in enumerate(zip(left, bars, strict=True)):
        axes.annotate(words, (end, row), (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(bars)), [style.plain(name) for name, _, _ in bars], fontsize=9)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    return longest


def draw_phases(axes: Axes, predictions: Sequence[Prediction], legend_columns: int = 4) -> None:
    """A bar for each prediction, split along the step's critical path."""
    shown, varied = predictions[:MOST_BARS], wording.varied_fields(predictions) or ["gpus"]
    varied.sort(key=lambda name: name == "gpus")
    slowest = max(p.step_seconds for p in shown)
    unit, length = time_unit(slowest)
    bars = [
        (
            wording.point_name(p, varied),
            {name: phase.seconds / length for name, phase in p.phases.items()},
            format_seconds(p.step_seconds, slowest) + (", does not fit" if p.fits_memory is False else ""),
        )
        for p in shown
    ]
    names = wording.in_step_order(name for p in shown for name in p.phases)
    longest = _stacked(axes, bars, names)
    room = 1.3 if any(p.fits_memory is False for p in shown) else 1.14
    unequal = "; steps differ in size" if len({p.scenario["global_batch"] for p in shown}) > 1 else ""
    axes.set(xlim=(0, longest * room), xlabel=f"critical path ({unit}){unequal}")
    left_out = f", first {len(shown)} of {len(predictions):,} points" if predictions[MOST_BARS:] else ""
    style.tidy(axes, f"Where a step goes{left_out}", grid="x")
    style.legend_below(axes, legend_columns)


def draw_memory(axes: Axes, p: Prediction) -> None:
    """A bar for each run of GPUs, or of a pipeline's stages, that hold the same."""
    if not p.memory_parts or not p.memory_bytes:
        raise InputError(f"there is no memory to draw. It is {memory.memory_text(p)}.")
    groups = memory.telling_groups(p, MOST_BARS)
    bars = [
        (
            f"{name}: {format_bytes(sum(parts.values()))}",
            {part: size / GIB for part, size in parts.items()},
            "",
        )
        for name, parts in groups
    ]
    capacity = (p.memory_capacity_bytes or 0) / GIB
    longest = _stacked(axes, bars, list({part: None for _, parts in groups for part in parts}))
    if 0 < capacity < 4 * longest:  # further out, the line would squeeze the bars to nothing
        axes.axvline(capacity, color=style.INK, linestyle="--", linewidth=1.2, label="capacity", zorder=3)
        longest = max(longest, capacity)
    axes.set(xlim=(0, longest * 1.05), xlabel="peak allocated (GiB)")
    style.tidy(axes, "Memory" + f", of {format_bytes(capacity * GIB)} per GPU" * bool(capacity), grid="x")
    style.legend_below(axes, 2)


def draw_timeline(axes: Axes, p: Prediction, legend_columns: int = 5) -> None:
    """A row for each thread, stream and link, or for each stage of a pipeline. Gaps are waits."""
    if p.job.pipeline.ranks > 1:
        draw_schedule(axes, p, legend_columns)
        return
    run = timeline(p.job)
    spans, (unit, length) = run.spans, time_unit(run.step_seconds)
    slices: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for span in spans:
        for _, _, start, end in span.pieces():
            slices[span.track].append((start, end, span.phase))
    origin = min(start for row in slices.values() for start, _, _ in row)
    tracks = [
        track
        for group, most in enumerate(_MOST_TRACKS)
        for track in _thinned([each for each in slices if track_group(each) == group], most)
    ]
    seen: dict[str, None] = {}
    for row, track in enumerate(tracks):
        for phase, runs in _merged(slices[track], _VISIBLE * run.step_seconds).items():
            boxes = [((start - origin) / length, (end - start) / length) for start, end in runs]
            axes.broken_barh(boxes, (row - 0.36, 0.72), **style.fill_style(phase))
            seen[phase] = None
    axes.set_yticks(range(len(tracks)), [style.plain(track, 28) for track in tracks], fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(len(tracks) - 0.4, -0.6), xlabel=f"time ({unit})")
    axes.set_xlim(left=0)
    left_out = f", {len(tracks)} of {len(slices)} tracks" if len(tracks) < len(slices) else ""
    cut = shortened_text(p, spans)
    style.tidy(axes, f"One simulated step{left_out}" + f"\n{cut}" * bool(cut), grid="x")
    patches = [
        Patch(label=style.plain(name), **style.fill_style(name)) for name in wording.in_step_order(seen)
    ]
    style.legend_below(axes, legend_columns, patches)


def _thinned(tracks: list[str], most: int) -> list[str]:
    """Tracks that differ only in their number are alike, so the first and last of each kind stand for them."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for track in tracks:
        kinds["".join(each for each in track if not each.isdigit())].append(track)
    if len(tracks) <= most:
        return [track for kind in kinds.values() for track in sorted(kind)]
    return [track for kind in kinds.values() for track in dict.fromkeys((kind[0], kind[-1]))][: most + 2]


def _merged(slices: list[tuple[float, float, str]], gap: float) -> dict[str, list[list[float]]]:
    """By phase, with gaps too small to see closed: a step has thousands of primitives."""
    runs: dict[str, list[list[float]]] = defaultdict(list)
    for start, end, phase in sorted(slices):
        if runs[phase] and start - runs[phase][-1][1] < gap:
            runs[phase][-1][1] = max(end, runs[phase][-1][1])
        else:
            runs[phase].append([start, end])
    return runs
