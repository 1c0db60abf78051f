"""One simulated step in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from emulator.prediction.predict import Prediction
from emulator.report.timeline import Pass, label_of, pipeline_passes, shortened_text, track_group
from emulator.report.wording import title
from emulator.sim.timeline import Span
from emulator.strategies.simulate import timeline

_GROUPS = ("Host", "GPUs", "Links", "Pipeline schedule")
_SCHEDULE = _GROUPS.index("Pipeline schedule")
_DETAILED = 4
"""Micro-batches that get a slice per primitive. With all of a large model's, the file would be too large to open."""


class _Slice(NamedTuple):
    start: float
    end: float
    group: int
    track: str
    name: str
    category: str
    details: dict[str, object]


def chrome_trace(p: Prediction) -> tuple[bytes, str]:
    """The file, and how its step was cut, if it was."""
    spans = timeline(p.job).spans
    cut = shortened_text(p, spans)
    return spans_trace(spans, title(p), pipeline_passes(p, spans), cut), cut


def _slices(spans: Sequence[Span], passes: Sequence[Pass]) -> Iterator[_Slice]:
    chunked = any(each.chunk for each in passes)
    for each in passes:
        name = f"{each.kind} {each.micro_batch}" + f", chunk {each.chunk}" * chunked
        about: dict[str, object] = {"micro_batch": each.micro_batch, "chunk": each.chunk}
        yield _Slice(each.start, each.end, _SCHEDULE, f"stage {each.stage}", name, each.kind, about)
    for span in spans:
        label = label_of(span)
        whole = [(span.name, "", span.start, span.end)]
        for name, layer, start, end in whole if label and label[1] >= _DETAILED else span.pieces():
            about = {"phase": span.phase, "layer": layer, "bytes": round(span.bytes)}
            about = {key: value for key, value in about.items() if value}
            about |= {"micro_batch": label[1]} if label else {}
            yield _Slice(start, end, track_group(span.track), span.track, name, span.phase, about)


def spans_trace(spans: Sequence[Span], scenario: str, passes: Sequence[Pass] = (), cut: str = "") -> bytes:
    """A track per thread, stream and link. Above them, a pipeline has one per stage, with a slice per pass."""
    slices = sorted(_slices(spans, passes), key=lambda each: each.start)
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
    names = [{"ph": "M", "name": "thread_name", **at, "args": {"name": each}} for each, at in places.items()]
    for pid in sorted({each["pid"] for each in places.values()}):
        order = 0 if pid == _SCHEDULE + 1 else pid
        names.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": _GROUPS[pid - 1]}})
        names.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": order}})
    about = {"scenario": scenario, "note": "Simulated, not measured." + f" The step is {cut}." * bool(cut)}
    return msgspec.json.encode({"traceEvents": names + events, "displayTimeUnit": "ms", "otherData": about})
