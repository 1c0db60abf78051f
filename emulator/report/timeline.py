"""One simulated step as tracks and a pipeline's passes, and in the Trace Event format that Perfetto opens."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from emulator.prediction.predict import Prediction
from emulator.report.titles import title
from emulator.sim.timeline import Span
from emulator.strategies.simulate import MOST_SHOWN, timeline

_GROUPS = ("Host", "GPUs", "Links", "Pipeline schedule")
HOST, GPUS, LINKS, _SCHEDULE = range(len(_GROUPS))
_DETAILED = 4
"""So many micro-batches get a slice per primitive. With all of them, a large model's file would not open."""


class Pass(NamedTuple):
    """A pass is one action on one stage's GPU, from its first kernel to its last."""

    stage: int
    kind: str
    micro_batch: int
    chunk: int
    start: float
    end: float


class _Slice(NamedTuple):
    start: float
    end: float
    group: int
    track: str
    name: str
    category: str
    details: dict[str, object]


def track_group(track: str) -> int:
    return LINKS if track.startswith("link") else GPUS if track.startswith("GPU") else HOST


def stage_of(answer: Prediction, track: str) -> int:
    """A pipeline's tracks are named after their stage or its first GPU. The loader's feeds the first stage."""
    if not (match := re.search(r"(stage|GPU) (\d+)", track)):
        return 0
    return int(match[2]) // (answer.job.mesh.stride("pipeline") if match[1] == "GPU" else 1)


def pipeline_passes(answer: Prediction, spans: Sequence[Span]) -> list[Pass]:
    """Lists the passes in order of their start. There are none without a pipeline."""
    times: dict[tuple[int, str, int, int], tuple[float, float]] = {}
    for span in spans if answer.job.pipeline.ranks > 1 else ():
        if (label := (span.launcher or span).label) and track_group(span.track) == GPUS:
            # Where the GPU waits for launches, a span's own start is that of its last wait.
            began = max(span.launch.began, span.launch.stream_free) if span.launch else span.start
            start, end = times.get(key := (stage_of(answer, span.track), *label), (began, span.end))
            times[key] = min(start, began), max(end, span.end)
    return sorted((Pass(*key, *ends) for key, ends in times.items()), key=lambda action: action.start)


def shortened_text(answer: Prediction, spans: Sequence[Span]) -> str:
    """This is empty if the timeline has the whole step."""
    count = answer.job.batch.accumulation
    labelled = (span.label[1] + 1 for span in spans if span.label)  # DataParallel's passes have no labels
    shown = max(labelled, default=MOST_SHOWN)
    return f"cut to {shown:,} of its {count:,} micro-batches" if shown < count else ""


def chrome_trace(answer: Prediction) -> tuple[bytes, str]:
    """Gives the file, and says how its step was cut, if it was."""
    spans = timeline(answer.job).spans
    cut = shortened_text(answer, spans)
    return spans_trace(spans, title(answer), pipeline_passes(answer, spans), cut), cut


def _slices(spans: Sequence[Span], passes: Sequence[Pass]) -> Iterator[_Slice]:
    chunked = any(action.chunk for action in passes)
    for stage, kind, micro_batch, chunk, start, end in passes:
        name = f"{kind} {micro_batch}" + f", chunk {chunk}" * chunked
        about: dict[str, object] = {"micro_batch": micro_batch, "chunk": chunk}
        yield _Slice(start, end, _SCHEDULE, f"stage {stage}", name, kind, about)
    for span in spans:
        label, whole = (span.launcher or span).label, [(span.name, "", span.start, span.end)]
        for name, layer, start, end in whole if label and label[1] >= _DETAILED else span.pieces():
            about = {"phase": span.phase, "layer": layer, "bytes": round(span.bytes)}
            about = {key: value for key, value in about.items() if value}
            about |= {"micro_batch": label[1]} if label else {}
            yield _Slice(start, end, track_group(span.track), span.track, name, span.phase, about)


def spans_trace(spans: Sequence[Span], scenario: str, passes: Sequence[Pass] = (), cut: str = "") -> bytes:
    """Each thread, stream and link gets a track. Above them, each stage of a pipeline has one for its passes."""
    slices = sorted(_slices(spans, passes), key=lambda piece: piece.start)
    places: dict[str, dict[str, int]] = {}
    ends: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    for start, end, group, track, name, category, details in slices:
        # Viewers drop a slice that overlaps its neighbour, even by a rounding error; hence whole nanoseconds.
        first = max(round((start - slices[0].start) * 1e9), ends.get(track, 0))
        ends[track] = max(first, round((end - slices[0].start) * 1e9))
        place = places.setdefault(track, {"pid": group + 1, "tid": len(places) + len(_GROUPS) + 1})
        times = {"ts": first / 1e3, "dur": max(ends[track] - first - 1, 0) / 1e3}
        events.append({"ph": "X", "name": name, "cat": category, **place, **times, "args": details})
    names = [{"ph": "M", "name": "thread_name", **places[track], "args": {"name": track}} for track in places]
    for pid in sorted({place["pid"] for place in places.values()}):
        order = 0 if pid == _SCHEDULE + 1 else pid
        names.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": _GROUPS[pid - 1]}})
        names.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": order}})
    about = {"scenario": scenario, "note": "Simulated, not measured." + f" The step is {cut}." * bool(cut)}
    return msgspec.json.encode({"traceEvents": names + events, "displayTimeUnit": "ms", "otherData": about})
