"""Point-to-point copies inside a node: their time on idle links, and the links that they occupy."""

from __future__ import annotations

from typing import NamedTuple

from emulator.hardware.calibration import Adjust, Calibration
from emulator.hardware.cost import Cost, completed, line
from emulator.hardware.presets import link_constants
from emulator.hardware.topology import Wiring

# NVLinks from GPU i to GPU j of a DGX-1 with V100s; with P100s each is single.
_CUBE_MESH = ("01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202", "00012120")
_BEHIND_ONE_SWITCH = ("PIX", "PXB")


class Copy(NamedTuple):
    seconds: float
    route: tuple[str, ...]


class Copies:
    """`link` is the calibration if it was made for this wiring; `host` if its PCIe slots are still in use."""

    def __init__(self, wiring: Wiring, gpus: int, link: Calibration | None, host: Calibration | None) -> None:
        self._wiring, self._gpus, self._link, self._host = wiring, gpus, link, host
        self._routes: dict[tuple[int | str, int], tuple[Cost, tuple[str, ...]]] = {}

    def host_copy(self, device: int, size: float, pinned: bool) -> Copy:
        op = "copy-pinned" if pinned else "copy-pageable"
        if (op, device) not in self._routes:
            self._routes[op, device] = self._host_cost(pinned), (f"{self._uplink(device)} down",)
        cost, route = self._routes[op, device]
        return Copy(cost.at(size), route)

    def peer_copy(self, source: int, target: int, size: float) -> Copy:
        if source == target:
            return Copy(0.0, ())
        if (source, target) not in self._routes:
            self._routes[source, target] = self._peer_route(source, target)
        cost, route = self._routes[source, target]
        return Copy(cost.at(size), route)

    def _host_cost(self, pinned: bool) -> Cost:
        constants = link_constants()
        cost = line(constants.copy_seconds, 1 / self._wiring.pcie_rate)
        cost = _measured(self._host, "copy-pinned", cost) or cost
        if pinned:
            return cost
        cost = line(cost.latency, cost.slope + 1 / constants.staging_bandwidth)
        # Pageable chunks go one after another, so scattering them costs what one copy of them all does.
        return (
            _measured(self._host, "copy-pageable", cost)
            or _measured(self._host, "scatter-pageable", cost)
            or cost
        )

    def _uplink(self, device: int) -> str:
        """Named after the first GPU behind it. A measurement outranks the wiring diagram."""
        paths = self._host.topology.paths if self._host else ()
        codes = paths[device].split() if device < len(paths) else []
        sharers = self._measured_sharers()
        if sharers is None and codes and not any(code.startswith("NV") for code in codes):  # NV hides PCIe
            near = (i for i, code in enumerate(codes) if i == device or code in _BEHIND_ONE_SWITCH)
            return f"PCIe {min(near)}"
        sharers = sharers or (2 if self._gpus > link_constants().gpus_with_own_uplink else 1)
        return f"PCIe {device - device % sharers}"

    def _measured_sharers(self) -> int | None:
        """GPUs to an uplink: how much longer pinned copies to all take together than one alone."""
        curves = self._host.curves if self._host else ()
        scatters = [each for each in curves if each.op == "scatter-pinned" and each.gpus > 1]
        if not scatters:
            return None
        curve = min(scatters, key=lambda each: (each.gpus < self._gpus, abs(each.gpus - self._gpus)))
        alone = self._host_cost(pinned=True).at(curve.bytes[-1] / curve.gpus)
        return min(max(round(curve.seconds[-1] / alone), 1), curve.gpus)

    def _direct_bandwidth(self, source: int, target: int) -> float:
        """Nominal bandwidth of the fast link between two GPUs; 0 if they have only PCIe."""
        wiring = self._wiring
        if wiring.form == "pairs":
            return wiring.bandwidth * wiring.bridged(source, target)
        if wiring.form == "cube-mesh":
            links = wiring.nvlinks_between(source, target)
            links = int(_CUBE_MESH[source % 8][target % 8]) if links is None else links
            return wiring.bandwidth * (links / 6 if wiring.generation > 1 else min(links, 1) / 4)
        return wiring.bandwidth / (wiring.gpus - 1 if wiring.form in ("mesh", "xgmi") else 1)

    def _typical_peer(self, source: int, target: int) -> Cost:
        wiring, constants = self._wiring, link_constants()
        if wiring.form == "own":
            return line(wiring.latency, 1 / wiring.bandwidth)
        rate = wiring.pcie_rate * (1.0 if wiring.p2p else constants.staged_peer_share)
        rate = max(rate, self._direct_bandwidth(source, target) * constants.nvlink_copy_share)
        return line(constants.copy_seconds, 1 / rate)

    def _peer_route(self, source: int, target: int) -> tuple[Cost, tuple[str, ...]]:
        cost = self._typical_peer(source, target)
        adjust = self._link.adjust if self._link else Adjust()
        if self._link:
            first = self._typical_peer(0, 1)
            measured = _measured(self._link, "copy-peer", first)
            if measured and bool(self._direct_bandwidth(source, target)) == bool(
                self._direct_bandwidth(0, 1)
            ):
                cost = measured.stretched(1.0, cost.slope / first.slope)
            if rate := _cell(self._link.topology.peer_bandwidth, source, target):
                cost = cost.stretched(1.0, 1 / max(rate, 1.0) / cost.slope)
            if not measured and (latency := _cell(self._link.topology.peer_latency, source, target)):
                cost = line(max(latency, cost.latency), cost.slope)
        if self._direct_bandwidth(source, target):
            switched = self._wiring.form in ("switch", "own")
            route = (
                (f"link {source} out", f"link {target} in") if switched else (f"link {source} to {target}",)
            )
        elif self._wiring.p2p and self._uplink(source) == self._uplink(target):
            route = (f"PCIe {source} to {target}",)
        else:
            route = (f"{self._uplink(source)} up", f"{self._uplink(target)} down")
        return cost.adjusted(adjust.link_latency, adjust.link_bandwidth), route


def _cell(matrix: tuple[tuple[float, ...], ...], row: int, column: int) -> float:
    return matrix[row][column] if max(row, column) < len(matrix) else 0.0


def _measured(calibration: Calibration | None, op: str, prior: Cost) -> Cost | None:
    curves = calibration.curves if calibration else ()
    alone = min((each for each in curves if each.op == op), key=lambda each: each.gpus, default=None)
    return completed(alone, prior) if alone else None
