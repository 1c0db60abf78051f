"""One simulated step in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from emulator.prediction.predict import Prediction
from emulator.report.wording import title
from emulator.sim.timeline import Span
from emulator.strategies.simulate import timeline

_GROUPS = ("Host", "GPUs", "Links")


def track_group(track: str) -> int:
    """An index into host, GPUs and links: the order in which tracks are shown."""
    return 2 if track.startswith("link") else 1 if track.startswith("GPU") else 0


def chrome_trace(prediction: Prediction) -> bytes:
    return spans_trace(timeline(prediction.job).spans, title(prediction))


def spans_trace(spans: Sequence[Span], scenario: str) -> bytes:
    """A track per thread, stream and link, with a slice per primitive."""
    pieces = [(span, piece) for span in spans for piece in span.pieces()]
    origin = min(start for _, (_, _, start, _) in pieces)
    numbers: dict[str, int] = {}
    ends: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    for span, (name, layer, start, end) in sorted(pieces, key=lambda each: each[1][2]):
        details = {"phase": span.phase, "layer": layer, "bytes": round(span.bytes)}
        # Viewers drop a slice that overlaps its neighbour, even by a rounding error; hence whole nanoseconds.
        first = max(round((start - origin) * 1e9), ends.get(track := span.track, 0))
        ends[track] = max(first, round((end - origin) * 1e9))
        place = {"pid": track_group(track) + 1, "tid": numbers.setdefault(track, len(numbers) + 1)}
        times = {"ts": first / 1e3, "dur": max(ends[track] - first - 1, 0) / 1e3}
        arguments = {key: value for key, value in details.items() if value}
        events.append({"ph": "X", "name": name, "cat": span.phase, **place, **times, "args": arguments})
    names = [
        {
            "ph": "M",
            "name": "thread_name",
            "pid": track_group(track) + 1,
            "tid": number,
            "args": {"name": track},
        }
        for track, number in numbers.items()
    ]
    names += [
        {"ph": "M", "name": "process_name", "pid": i + 1, "args": {"name": g}} for i, g in enumerate(_GROUPS)
    ]
    about = {"scenario": scenario, "note": "Simulated, not measured."}
    return msgspec.json.encode({"traceEvents": names + events, "displayTimeUnit": "ms", "otherData": about})
