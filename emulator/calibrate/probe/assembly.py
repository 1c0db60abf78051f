"""Puts the probes' readings together as a calibration, and holds it against the self-check's training runs."""

from __future__ import annotations

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast, get_args

from msgspec.structs import replace

from emulator.calibrate.curves import fit_curve, rounded
from emulator.calibrate.findings import Hints, Matrix
from emulator.calibrate.machine import identify_link, p2p_level
from emulator.calibrate.probe.readings import (
    CAPTURED_TRACE,
    RECORDED_TRACE,
    Figure,
    Inventory,
    Note,
    Pair,
    Point,
    Reading,
    Trained,
    failure,
)
from emulator.common.text import plural
from emulator.common.units import MIB, format_bytes
from emulator.hardware.calibration import Calibration, Check, Curve, MeasuredDevice, MeasuredHost, Topology
from emulator.hardware.gpus import gpu_of
from emulator.hardware.names import Lanes
from emulator.prediction.predict import predict_scenario
from emulator.scenario.gpu import known_gpu
from emulator.scenario.parsing import make_scenario

_NOISY = 0.25
_BANDWIDTH_BOUND_BYTES, _BANDWIDTH_BOUND_SECONDS = 15 * MIB, 0.05
_FAR_OFF = 1.25
_MAY_BE_ZERO = ("gil_handoff_seconds", "overlap_slowdown", "plan_seconds")


def assemble(readings: Sequence[Reading], inventory: Inventory, gpus: int, hints: Hints) -> Calibration:
    """From however many readings there are. `gpus` is how many of the inventory's were used."""
    notes = [reading.text for reading in readings if isinstance(reading, Note)]
    names = list(dict.fromkeys(inventory.names[:gpus])) or ["cpu"]
    gpu = known_gpu(hints.gpu or names[0])
    if len(names) > 1:
        notes.append(f"The GPUs differ ({', '.join(names)}); compute was measured on the first.")
    if gpus > 1 and inventory.versions.get("nccl") == "none":
        notes.append(
            "This torch has no NCCL. DataParallel's broadcast and reduce were measured as the copies that it "
            "then makes, and DDP's collectives on gloo, so predictions default to --backend gloo."
        )
    if len(set(slots := inventory.slots[:gpus])) > 1:
        listed = ", ".join(f"PCIe {generation} x{lanes}" for generation, lanes in slots)
        notes.append(f"The GPUs' slots differ ({listed}); the slowest in use sets the pace of a collective.")
    curves = _curves([reading for reading in readings if isinstance(reading, Point)])
    link: str | None = "loopback"
    topology = Topology()
    if gpus:
        read = _topology(inventory, [reading for reading in readings if isinstance(reading, Pair)], gpus)
        access = tuple(row[:gpus] for row in inventory.peer_access[:gpus] if gpus > 1)
        link, topology = identify_link(gpu, read, curves, access)
    if hints.link:
        link, topology = hints.link, replace(topology, form=topology.form if topology.paths else None)
    host, device = _figures([reading for reading in readings if isinstance(reading, Figure)])
    calibration = Calibration(
        date=datetime.date.today().isoformat(),
        gpu=gpu.name if gpu else names[0],
        link=link,
        network=hints.network,
        versions=inventory.versions,
        notes=tuple(dict.fromkeys([*notes, *_doubts(curves)])),
        host=replace(host, cpu_cores=inventory.cpu_cores),
        device=device,
        topology=topology,
        curves=curves,
        card=None if gpu else inventory.card,
    )
    if gpu:
        return calibration
    outcome = (
        "Predictions use the rates measured here." if gpu_of(calibration) else "Give --gpu when you predict."
    )
    return replace(calibration, notes=(*calibration.notes, f"The catalogue lacks {names[0]!r}. {outcome}"))


def _topology(inventory: Inventory, pairs: Sequence[Pair], gpus: int) -> Topology:
    generation, lanes = inventory.slots[0] if inventory.slots else (0, 0)
    width = cast(Lanes, lanes) if lanes in get_args(Lanes) and generation >= 3 else None
    return Topology(
        paths=tuple(" ".join(row.split()[:gpus]) for row in inventory.paths[:gpus] if gpus > 1),
        peer_bandwidth=_matrix(pairs, gpus, "bandwidth"),
        peer_latency=_matrix(pairs, gpus, "latency"),
        pcie_generation=min(generation, 5) if width else None,
        pcie_lanes=width,
        nccl_p2p_level=p2p_level(inventory.versions),
        amd_host="AMD" in inventory.versions.get("cpu", ""),
    )


def _curves(points: Sequence[Point]) -> tuple[Curve, ...]:
    """Sorted, which also puts a lone peer copy, the one that predictions use, before those made together."""
    series = defaultdict(list)
    for point in points:
        series[point.op, point.gpus, point.nodes, point.backend, point.source].append(point.sample)
    return tuple(
        fit_curve(op, gpus, samples, nodes, backend, source)
        for (op, gpus, nodes, backend, source), samples in sorted(series.items())
    )


def _matrix(pairs: Sequence[Pair], gpus: int, name: str) -> Matrix:
    cells = {(pair.source, pair.target): getattr(pair, name) for pair in pairs}
    rows = range(gpus if cells else 0)
    return tuple(tuple(cells.get((row, column), 0.0) for column in rows) for row in rows)


def _figures(figures: Sequence[Figure]) -> tuple[MeasuredHost, MeasuredDevice]:
    """A difference that noise has made negative is left to the presets."""
    host: dict[str, Any] = {}
    device: dict[str, Any] = {}
    for figure in figures:
        fields = host if figure.name in MeasuredHost.__struct_fields__ else device
        if figure.key:
            fields.setdefault(figure.name, {})[figure.key] = rounded(figure.value, 4)
        elif figure.value > 0 or (figure.value == 0 and figure.name in _MAY_BE_ZERO):
            fields[figure.name] = rounded(figure.value, 4)
    return MeasuredHost(**host), MeasuredDevice(**device)


def _doubts(curves: Sequence[Curve]) -> Iterator[str]:
    for curve in curves:
        if curve.bytes[-1] < _BANDWIDTH_BOUND_BYTES and curve.seconds[-1] < _BANDWIDTH_BOUND_SECONDS:
            yield (
                f"{curve.op} on {plural(curve.gpus, 'device')} ends at {format_bytes(curve.bytes[-1])}, "
                "so the cost of larger messages is a guess."
            )
    spreads = sorted(sample.spread for curve in curves for sample in curve.samples if sample.bytes >= MIB)
    if spreads and (usual := spreads[len(spreads) // 2]) > _NOISY:
        yield f"Timings of large messages spread by {usual:.0%}. Was something else running? Measure again when idle."


def self_checked(calibration: Calibration, readings: Sequence[Reading], folder: str) -> Calibration:
    """Each run, predicted as a user would: from a recorded trace, and from the model's shapes alone."""
    checks, notes = [], []
    runs = sorted(
        (reading for reading in readings if isinstance(reading, Trained)), key=lambda r: sum(r.node_sizes)
    )
    for name, basis in ((RECORDED_TRACE, "recorded"), (CAPTURED_TRACE, "shapes only")):
        for run in runs if Path(folder, name).exists() else ():
            devices = sum(run.node_sizes)
            fields = {"strategy": run.strategy, "gpus_per_node": "+".join(map(str, run.node_sizes))}
            fields |= {"backend": run.backend} if run.backend == "gloo" and calibration.gpu != "cpu" else {}
            scenario = {"trace": Path(folder, name), "calibration": calibration, "gpus": devices, **fields}
            try:
                named = {"gpu": calibration.gpu} if known_gpu(calibration.gpu) else {}
                seconds = predict_scenario(make_scenario(scenario | named)).step_seconds
            except Exception as error:  # whatever it is, it must not cost the measurements
                notes.append(failure(f"The self-check could not predict {run.strategy}", error).text)
                continue
            label = f"{run.strategy if devices > 1 else 'alone'}, {basis}"
            checks.append(Check(devices, label, rounded(seconds, 4), rounded(run.step_seconds, 4)))
            ratio = seconds / run.step_seconds
            if name == RECORDED_TRACE and not 1 / _FAR_OFF <= ratio <= _FAR_OFF:
                notes.append(
                    f"The self-check is {ratio - 1:+.0%} off ({label}, {plural(devices, 'device')}). "
                    "Expect such errors in predictions, or measure again on an idle machine."
                )
    return replace(calibration, checks=tuple(checks), notes=(*calibration.notes, *dict.fromkeys(notes)))
