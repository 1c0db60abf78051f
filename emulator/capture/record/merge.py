"""Joins recordings of one model at several batch sizes into one trace."""

from __future__ import annotations

from msgspec.structs import replace

from emulator.capture.scaling import align
from emulator.common.errors import InputError
from emulator.trace.schema import Primitive, Trace

_APART = "Keep them in separate traces."
_ALIKE = 0.8
"""The share of primitives that must match. A few differ: a batch of one skips some copies."""


def merge(trace: Trace, other: Trace) -> Trace:
    """Adds the times at the batch sizes of `other` to `trace`. Where both have a size, `other` wins."""
    for what, ours, theirs in (
        ("parameter count", trace.parameter_count, other.parameter_count),
        ("device", trace.gpu, other.gpu),
        ("precision", trace.precision or "fp32", other.precision or "fp32"),
        ("input", trace.input, other.input),
    ):
        if ours != theirs:
            raise InputError(f"the recordings differ in {what}: {ours} and {theirs}. {_APART}")
    pairs = align(trace, other)
    if len(pairs) < _ALIKE * max(len(trace.primitives), len(other.primitives)):
        raise InputError(f"the recordings run different operators. {_APART}")
    measurements = {measured.batch: measured for measured in trace.measurements + other.measurements}
    batches = sorted(measurements)

    def joined(place: int, primitive: Primitive) -> Primitive:
        times = _by_batch(trace, primitive)
        host, device = times[trace.batch]
        if place in pairs:
            times |= _by_batch(other, other.primitives[pairs[place]])
        rows = [
            times.get(size, (host, device * (size / trace.batch) ** primitive.scale[0])) for size in batches
        ]
        hosts, devices = zip(*rows, strict=True)
        return replace(primitive, host_seconds=hosts, device_seconds=devices)

    return replace(
        trace,
        measurements=tuple(measurements[batch] for batch in batches),
        primitives=tuple(joined(place, primitive) for place, primitive in enumerate(trace.primitives)),
        warnings=tuple(dict.fromkeys(trace.warnings + other.warnings)),
    )


def _by_batch(trace: Trace, primitive: Primitive) -> dict[int, tuple[float, float]]:
    none = (0.0,) * len(trace.measurements)
    times = zip(primitive.host_seconds or none, primitive.device_seconds or none, strict=True)
    return dict(zip((measured.batch for measured in trace.measurements), times, strict=True))
