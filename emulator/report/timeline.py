"""The step that a timeline shows, and a pipeline's schedule in it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from emulator.prediction.predict import Prediction
from emulator.sim.timeline import Span
from emulator.strategies.simulate import MOST_SHOWN


class Pass(NamedTuple):
    """One action on one stage's GPU, from its first kernel to its last."""

    stage: int
    kind: str
    micro_batch: int
    chunk: int
    start: float
    end: float


def track_group(track: str) -> int:
    """An index into host, GPUs and links: the order in which tracks are shown."""
    return 2 if track.startswith("link") else 1 if track.startswith("GPU") else 0


def label_of(span: Span) -> tuple[str, int, int] | None:
    """The kind, micro-batch and chunk of the pass that it belongs to."""
    return (span.launcher or span).label


def stage_of(p: Prediction, track: str) -> int:
    """A pipeline's tracks are named after their stage or its first GPU. The loader's feeds the first stage."""
    if not (match := re.search(r"(stage|GPU) (\d+)", track)):
        return 0
    return int(match[2]) // (p.job.mesh.stride("pipeline") if match[1] == "GPU" else 1)


def pipeline_passes(p: Prediction, spans: Sequence[Span]) -> list[Pass]:
    """In order of their start; empty without a pipeline."""
    times: dict[tuple[int, str, int, int], tuple[float, float]] = {}
    for span in spans if p.job.pipeline.ranks > 1 else ():
        if (label := label_of(span)) and track_group(span.track) == 1:
            # Where the GPU waits for launches, a span's own start is that of its last wait.
            began = max(span.launch.began, span.launch.stream_free) if span.launch else span.start
            start, end = times.get(key := (stage_of(p, span.track), *label), (began, span.end))
            times[key] = min(start, began), max(end, span.end)
    return sorted((Pass(*key, *each) for key, each in times.items()), key=lambda each: each.start)


def shortened_text(p: Prediction, spans: Sequence[Span]) -> str:
    """Empty if the timeline has the whole step."""
    count = p.job.batch.accumulation
    labelled = (span.label[1] + 1 for span in spans if span.label)  # DataParallel's passes have no labels
    shown = max(labelled, default=MOST_SHOWN)
    return f"cut to {shown:,} of its {count:,} micro-batches" if shown < count else ""
