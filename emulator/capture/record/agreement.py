"""Holds a recording against its own timed steps: played back, it must take as long as they did."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.common.units import format_seconds
from emulator.sim.replay import replay
from emulator.trace.schema import UNEXPLAINED, Primitive, Trace

_CLOSE = 0.02
_NOTICED = 0.15
_HALVINGS = 12
_KEPT = f"The rest is kept as {UNEXPLAINED} time on the host, which no other GPU or batch size changes."


def held_to_measurement(trace: Trace) -> Trace:
    """Time that no operator accounts for stays in the step under its own name."""
    measured = trace.measurements[0].step_seconds or 0.0
    if trace.gpu != "cpu" and not any(primitive.device_seconds[0] for primitive in trace.primitives):
        raise InputError(
            f"steps took {format_seconds(measured)}, but torch.profiler reported no GPU kernel in them. Its CUPTI "
            "library failed, or another profiler holds it. Look for a CUPTI message above, or predict "
            "with --model file.py:factory and --baseline-ms."
        )
    replayed = replay(trace).step_seconds
    if abs(replayed - measured) <= _CLOSE * measured:
        return trace
    if replayed < measured:
        held = _matching(lambda share: _with_wait(trace, share * measured), measured)
        treatment = _KEPT
    else:  # watching slows the host, so its times are the first to doubt
        device = replay(_scaled(trace, 0.0, 1.0)).step_seconds > measured
        held = _matching(lambda share: _scaled(trace, share, share if device else 1.0), measured)
        treatment = "Their times were scaled down to match."
    if abs(replayed - measured) <= _NOTICED * measured:
        return held
    note = f"Steps took {format_seconds(measured)}, and their operators add up to {format_seconds(replayed)}."
    return replace(held, warnings=(*held.warnings, f"{note} {treatment}"))


def _matching(changed: Callable[[float], Trace], measured: float) -> Trace:
    """`changed` takes a share from 0 to 1, and its step grows with it."""
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        trace = changed(share := (low + high) / 2)
        seconds = replay(trace).step_seconds
        if abs(seconds - measured) <= _CLOSE / 4 * measured:
            break
        low, high = (share, high) if seconds < measured else (low, share)
    return trace


def _with_wait(trace: Trace, seconds: float) -> Trace:
    """On several GPUs it is taken for the exchange of gradients, which a prediction simulates itself."""
    wait = Primitive(
        max(primitive.id for primitive in trace.primitives) + 1,
        f"{UNEXPLAINED} time",
        "view",
        "forward",
        scale=(0.0, 0.0),
        host_seconds=(seconds / (trace.loop.accumulation or 1),),
        device_seconds=(0.0,),
        owner="strategy" if trace.world_size > 1 else "model",
    )
    first = next(i for i, primitive in enumerate(trace.primitives) if primitive.phase != "load")
    return replace(trace, primitives=(*trace.primitives[:first], wait, *trace.primitives[first:]))


def _scaled(trace: Trace, host: float, device: float) -> Trace:
    primitives = tuple(
        replace(
            row, host_seconds=(row.host_seconds[0] * host,), device_seconds=(row.device_seconds[0] * device,)
        )
        for row in trace.primitives
    )
    return replace(trace, primitives=primitives)
