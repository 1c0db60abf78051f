"""Plays a measured trace just as it was recorded."""

from __future__ import annotations

from emulator.common.errors import InputError
from emulator.costs.rows import rows_of
from emulator.costs.segments import cut_segments
from emulator.costs.table import table_of
from emulator.sim.device import Device
from emulator.sim.steady import run_steady
from emulator.sim.timeline import Run
from emulator.sim.world import Process, Thread, World
from emulator.trace.schema import Trace
from emulator.transforms.measured import as_recorded


def replay(trace: Trace) -> Run:
    """Gives the steady step of host and streams, with the recording's own communication, loader and waits."""
    if not trace.measurements:
        raise InputError("this trace holds no measured times. Record or import one to replay it.")
    recorded = as_recorded(trace)
    table = table_of(recorded)
    device_seconds = table.device_seconds * table.time_scale
    segments = cut_segments(rows_of(recorded), table.host_seconds, device_seconds, ())
    world = World()
    main = Thread(world, "main thread")
    device = Device(world, "GPU 0", synchronous=trace.gpu == "cpu")

    def step() -> Process:
        micro_batch = [segment for segment in segments if segment.phase != "optimizer"]
        for segment in micro_batch * ((trace.loop.accumulation or 1) - 1) + list(segments):
            yield from device.play(main, segment)
        if trace.loop.sync in ("step", "phase"):
            yield from main.wait(*device.mark)

    return run_steady([main], [device], step, ("load", "forward", "loss", "backward", "optimizer"))
