"""Fits the link and network presets to published sweeps: `python -m tools.presets FOLDER`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from msgspec.structs import replace

from emulator.calibrate.curves import rounded
from emulator.common.files import data_folder
from emulator.common.units import KIB, MIB
from emulator.hardware.calibration import (
    Calibration,
    Curve,
    NetworkModel,
    Operation,
    Topology,
    write_calibration,
)
from emulator.hardware.cost import Cost, completed
from emulator.hardware.mesh import Placement
from emulator.hardware.names import NETWORKS, RINGS, bus_factor, parse_network
from emulator.hardware.network import Cluster, modelled_cost
from emulator.hardware.node import Node, carried_over, distance, from_preset, preset_name
from emulator.hardware.topology import Wiring, as_measured, ring_terms
from tools.sweeps import Sweep, load_sweeps

_SIZES = (KIB, 16 * KIB, 64 * KIB, *(2**power for power in (*range(18, 28), 29, 32)))
_FAST_LINKS = {
    "nvlink2": Topology(8, "cube-mesh", 2, 150e9),
    "nvlink3": Topology(8, "switch", 3, 300e9),
    "nvlink4": Topology(8, "switch", 4, 450e9),
    "nvlink5": Topology(8, "switch", 5, 900e9),
    "xgmi": Topology(8, "xgmi", 3, 448e9),
}
# Where the fits start and what they are pulled towards, with the spread of each in natural logarithms.
# Hops are NCCL's own figures (graph/tuning.cc); TCP's efficiency is 1448 payload bytes in a frame of 1514.
_RDMA = NetworkModel(30e-6, 5e-6, 9e-6, efficiency=0.92, tree_share=0.92, pipeline_fill=1.5)
_TCP = NetworkModel(
    100e-6, 30e-6, 50e-6, efficiency=0.956, tree_share=0.92, pipeline_fill=1.5, host_bandwidth=5e9
)
_SPREADS = {"start_seconds": 1.0, "hop_seconds": 0.5, "ring_hop_seconds": 0.5, "tree_share": 0.1}
_SPREADS |= {"pipeline_fill": 0.5, "host_bandwidth": 1.0}
_DELAYS = ("start_seconds", "hop_seconds", "ring_hop_seconds")
_SCATTER = 0.2  # of a sample about the model, likewise


def _centre(figures: Iterable[float]) -> float:
    """The median, taken in logarithms so that two machines meet at their geometric mean."""
    return math.exp(median(map(math.log, figures)))


def _credit(sweeps: Iterable[Sweep]) -> str:
    return ", ".join(dict.fromkeys(sweep.curve.source for sweep in sweeps))


def _curve(op: Operation, gpus: int, costs: Sequence[tuple[Sweep, Cost]]) -> Curve:
    """At each size, the centre of the machines whose sweeps reach down to it."""
    seconds = []
    for size in _SIZES:
        reaching = [cost for sweep, cost in costs if sweep.curve.bytes[0] <= size]
        seconds.append(
            rounded(_centre(cost.at(size) for cost in reaching or [known for _, known in costs]), 3)
        )
    return Curve(
        op, gpus, _SIZES, tuple(accumulate(seconds, max)), source=_credit(sweep for sweep, _ in costs)
    )


def _fast_preset(name: str, sweeps: Sequence[Sweep]) -> Calibration:
    topology = _FAST_LINKS[name]
    wiring = as_measured(Wiring("pcie", 4, True), topology)
    fast = [sweep for sweep in sweeps if sweep.wiring.form != "pcie"]
    own = [sweep for sweep in fast if preset_name(sweep.wiring, 2) == name]
    if not own:  # only when its one machine is left out
        nearest = min(fast, key=lambda sweep: abs(math.log(sweep.wiring.bandwidth / wiring.bandwidth)))
        own = [sweep for sweep in fast if preset_name(sweep.wiring, 2) == preset_name(nearest.wiring, 2)]
    curves = []
    for op, gpus in sorted(
        {(sweep.curve.op, sweep.curve.gpus) for sweep in own if sweep.curve.gpus in (2, 4, 8)}
    ):
        target = ring_terms(wiring, op, gpus)
        costs = [
            (sweep, carried_over(completed(sweep.curve), ring_terms(sweep.wiring, op, gpus), target))
            for sweep in own
            if (sweep.curve.op, sweep.curve.gpus) == (op, gpus)
        ]
        curves.append(_curve(op, gpus, costs))
    return Calibration(topology=topology, curves=tuple(curves))


def _share(sweep: Sweep) -> float:
    """Bus bandwidth of large messages over the rate of a pinned copy on that PCIe generation."""
    curve = sweep.curve
    rates = [sample.bytes / sample.seconds for sample in curve.samples if sample.bytes >= 32 * MIB]
    return median(rates) * bus_factor(curve.op, curve.gpus) / sweep.wiring.pcie_rate


def _by_machine(figures: Iterable[tuple[Sweep, float]]) -> list[float]:
    machines: dict[str, list[float]] = {}
    for sweep, value in figures:
        machines.setdefault(sweep.machine, []).append(value)
    return [_centre(rates) for rates in machines.values()]


def pcie_shares(sweeps: Sequence[Sweep]) -> dict[tuple[bool, bool], float]:
    """A ring's share of the copy rate, by (P2P, more than two GPUs).

    Through host memory the sweeps show no fall with the GPU count, so all of them give one share.
    """
    rings = [sweep for sweep in sweeps if sweep.wiring.form == "pcie" and sweep.curve.op == "allreduce"]
    staged = geometric_mean(_by_machine((sweep, _share(sweep)) for sweep in rings if not sweep.wiring.p2p))
    shares = {}
    for many in (False, True):
        direct = [sweep for sweep in rings if sweep.wiring.p2p and (sweep.curve.gpus > 2) == many]
        shares[True, many] = _centre(_by_machine((sweep, _share(sweep)) for sweep in direct))
        shares[False, many] = staged
    return shares


def _pcie_preset(p2p: bool, sweeps: Sequence[Sweep]) -> Calibration:
    """Every host gives its latency and the shape of its curve; `pcie_shares` gives the rate."""
    wiring, shares = Wiring("pcie", 4, p2p), pcie_shares(sweeps)
    rings = [ring for ring in sweeps if ring.wiring.form == "pcie" and ring.curve.op == "allreduce"]
    curves = []
    for gpus in (2, 4, 8):
        rate = shares[p2p, gpus > 2] * wiring.pcie_rate
        slope = bus_factor("allreduce", gpus) / rate
        costs = []
        for machine in dict.fromkeys(ring.machine for ring in rings):
            own = [ring for ring in rings if ring.machine == machine]
            sweep = min(own, key=lambda ring: distance(ring.curve, "allreduce", gpus))
            measured = sweep.curve.gpus
            own_slope = bus_factor("allreduce", measured) / (_share(sweep) * sweep.wiring.pcie_rate)
            source = ring_terms(wiring, "allreduce", measured)[0], own_slope
            target = ring_terms(wiring, "allreduce", gpus)[0], slope
            costs.append((sweep, carried_over(completed(sweep.curve), source, target)))
        curves.append(_curve("allreduce", gpus, costs))
    two, more = shares[p2p, False], shares[p2p, True]
    note = f"The sweeps' rings run at {two:.2f} of a pinned copy on 2 GPUs, and {more:.2f} on more."
    return Calibration(
        notes=(note,), topology=Topology(form="pcie", pcie_generation=4, p2p=p2p), curves=tuple(curves)
    )


def predicted_cost(presets: dict[str, Calibration], sweep: Sweep, model: NetworkModel | None = None) -> Cost:
    """What `presets` say about a sweep's machine."""
    wiring, curve = sweep.wiring, sweep.curve

    def inside(op: str, ranks: int) -> Cost:
        return from_preset(presets[preset_name(wiring, ranks)], wiring, op, ranks)

    if sweep.network is None:
        return inside(curve.op, curve.gpus)
    network = parse_network(sweep.network)
    model = model or presets[network.kind].network_model
    assert model is not None
    return modelled_cost(
        Cluster(Node(wiring, "nccl", True), inside, network, model), curve.op, Placement.of(curve)
    )


def _fit_network(
    presets: dict[str, Calibration],
    sweeps: Sequence[Sweep],
    prior: NetworkModel,
    names: Sequence[str],
    slowest: NetworkModel | None = None,
) -> NetworkModel:
    """`prior` with the figures in `names` fitted. Machines weigh the same; delays stay below `slowest`'s."""
    from scipy.optimize import least_squares

    limits = {"tree_share": 0.98}
    if slowest:
        limits |= {name: getattr(slowest, name) for name in _DELAYS}
    upper = [math.log(limits.get(name, math.inf)) for name in names]
    start = [min(math.log(getattr(prior, name)), top - 1e-3) for name, top in zip(names, upper, strict=True)]

    def model(logs: Sequence[float], digits: int = 17) -> NetworkModel:
        return replace(
            prior, **{name: rounded(math.exp(x), digits) for name, x in zip(names, logs, strict=True)}
        )

    def residuals(logs: Sequence[float]) -> list[float]:
        errors = [
            _SCATTER * (x - x0) / _SPREADS[name] for name, x, x0 in zip(names, logs, start, strict=True)
        ]
        for sweep in sweeps:
            cost = predicted_cost(presets, sweep, model(logs))
            weight = sum(other.machine == sweep.machine for other in sweeps) ** -0.5
            samples = [sample for sample in sweep.curve.samples if sample.bytes >= 64 * KIB]
            errors += [weight * math.log(cost.at(sample.bytes) / sample.seconds) for sample in samples]
        return errors

    def loss(squares: Any) -> Any:
        """Soft L1 for the samples; the priors stay quadratic, or they would give way like outliers."""
        root = np.sqrt(1 + squares)
        terms = np.array([2 * (root - 1), 1 / root, -0.5 / root**3])
        terms[:, : len(names)] = [squares[: len(names)], np.ones(len(names)), np.zeros(len(names))]
        return terms

    return model(least_squares(residuals, start, bounds=(-math.inf, upper), loss=loss, f_scale=_SCATTER).x, 3)


def _efficiencies(sweeps: Iterable[Sweep]) -> list[float]:
    """Each machine's best bus bandwidth over its line rate. Above 1 it is a tree's, and says nothing."""
    shares = []
    for sweep in sweeps:
        curve, network = sweep.curve, parse_network(str(sweep.network))
        best = max(size / seconds for size, seconds in zip(curve.bytes, curve.seconds, strict=True))
        shares.append((sweep, best * bus_factor(curve.op, curve.gpus) / (network.nics * network.rate)))
    return _by_machine((sweep, share) for sweep, share in shares if share <= 1)


def fit_presets(sweeps: Sequence[Sweep]) -> dict[str, Calibration]:
    local = [sweep for sweep in sweeps if sweep.network is None and sweep.curve.op in RINGS]
    presets = {name: _fast_preset(name, local) for name in _FAST_LINKS}
    presets |= {"pcie": _pcie_preset(True, local), "pcie-nop2p": _pcie_preset(False, local)}
    by_kind = {
        kind: [sweep for sweep in sweeps if sweep.network and parse_network(sweep.network).kind == kind]
        for kind in NETWORKS
    }
    # A kind has few machines, so sweep starts from all RDMA together, which also settles the tree's figures.
    rdma = [sweep for kind, own in by_kind.items() if kind != "eth" for sweep in own]
    pooled = replace(_RDMA, efficiency=rounded(_centre(_efficiencies(rdma)), 3))
    pooled = _fit_network(presets, rdma, pooled, [*_DELAYS, "tree_share", "pipeline_fill"])
    tcp = replace(_TCP, tree_share=pooled.tree_share, pipeline_fill=pooled.pipeline_fill)
    tcp = _fit_network(presets, by_kind["eth"], tcp, [*_DELAYS, "host_bandwidth"])
    for kind, own in by_kind.items():
        model = tcp
        if kind != "eth":
            efficiency = _centre([*_efficiencies(own), pooled.efficiency, pooled.efficiency])
            model = _fit_network(
                presets, own, replace(pooled, efficiency=rounded(efficiency, 3)), _DELAYS, tcp
            )
        presets[kind] = Calibration(notes=(f"Fitted to sweeps from {_credit(own)}.",), network_model=model)
    return presets


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for preset, calibration in fit_presets(load_sweeps(Path(sys.argv[1]))).items():
        write_calibration(
            calibration, data_folder("calibration") / "presets" / f"{preset}.yaml", overwrite=True
        )
