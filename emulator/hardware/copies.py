"""Point-to-point copies inside a node: their time on idle links, and the links that they occupy."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from emulator.hardware.calibration import Calibration
from emulator.hardware.cost import Cost, completed, line
from emulator.hardware.presets import link_constants
from emulator.hardware.topology import Wiring

# NVLinks from GPU i to GPU j of a DGX-1 with V100s; with P100s each is single.
_CUBE_MESH = ("01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202", "00012120")
_BEHIND_ONE_SWITCH = ("PIX", "PXB")
_Route = tuple[Cost, tuple[str, ...]]


class Copy(NamedTuple):
    seconds: float
    route: tuple[str, ...]


class Copies:
    """`link` holds what was measured on this wiring, and `host` what was measured on these PCIe slots."""

    def __init__(self, wiring: Wiring, gpus: int, link: Calibration, host: Calibration) -> None:
        self._wiring, self._gpus, self._link, self._host = wiring, gpus, link, host
        self._from_host, self._between = cache(self._host_route), cache(self._peer_route)

    def host_copy(self, device: int, size: float, pinned: bool) -> Copy:
        cost, route = self._from_host(device, pinned)
        return Copy(cost.at(size), route)

    def peer_copy(self, source: int, target: int, size: float) -> Copy:
        if source == target:
            return Copy(0.0, ())
        cost, route = self._between(source, target)
        return Copy(cost.at(size), route)

    def _host_route(self, device: int, pinned: bool) -> _Route:
        return self._host_cost(pinned), (f"{self._uplink(device)} down",)

    def _host_cost(self, pinned: bool) -> Cost:
        constants, host = link_constants(), self._host
        cost = line(constants.copy_seconds, 1 / self._wiring.pcie_rate)
        cost = _measured(host, "copy-pinned", cost) or cost
        if pinned:
            return cost
        cost = line(cost.latency, cost.slope + 1 / constants.staging_bandwidth)
        # Pageable chunks go one after another, so scattering them costs what one copy of them all does.
        return _measured(host, "copy-pageable", cost) or _measured(host, "scatter-pageable", cost) or cost

    def _uplink(self, device: int) -> str:
        """An uplink is named after the first GPU behind it. A measurement outranks the wiring diagram."""
        paths, sharers = self._host.topology.paths, self._measured_sharers()
        codes = paths[device].split() if device < len(paths) else []
        if sharers is None and codes and not any(code.startswith("NV") for code in codes):  # NV hides PCIe
            near = (gpu for gpu, code in enumerate(codes) if gpu == device or code in _BEHIND_ONE_SWITCH)
            return f"PCIe {min(near)}"
        sharers = sharers or (2 if self._gpus > link_constants().gpus_with_own_uplink else 1)
        return f"PCIe {device - device % sharers}"

    def _measured_sharers(self) -> int | None:
        """Counts the GPUs to an uplink, by how much longer pinned copies to all take together than one alone."""
        scatters = [curve for curve in self._host.curves if curve.op == "scatter-pinned" and curve.gpus > 1]
        if not scatters:
            return None
        curve = min(scatters, key=lambda curve: (curve.gpus < self._gpus, abs(curve.gpus - self._gpus)))
        alone = self._host_cost(pinned=True).at(curve.bytes[-1] / curve.gpus)
        return min(max(round(curve.seconds[-1] / alone), 1), curve.gpus)

    def _direct_bandwidth(self, source: int, target: int) -> float:
        """Gives the nominal bandwidth of the fast link between two GPUs, or 0 if they have only PCIe."""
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

    def _peer_route(self, source: int, target: int) -> _Route:
        cost, first, link = self._typical_peer(source, target), self._typical_peer(0, 1), self._link
        measured = _measured(link, "copy-peer", first)
        is_direct = bool(self._direct_bandwidth(source, target))
        if measured and is_direct == bool(self._direct_bandwidth(0, 1)):
            cost = measured.stretched(1.0, cost.slope / first.slope)
        if rate := _cell(link.topology.peer_bandwidth, source, target):
            cost = cost.stretched(1.0, 1 / max(rate, 1.0) / cost.slope)
        if not measured and (latency := _cell(link.topology.peer_latency, source, target)):
            cost = line(max(latency, cost.latency), cost.slope)
        cost = cost.adjusted(link.adjust.link_latency, link.adjust.link_bandwidth)
        if is_direct and self._wiring.form in ("switch", "own"):
            return cost, (f"link {source} out", f"link {target} in")
        if is_direct:
            return cost, (f"link {source} to {target}",)
        if self._wiring.p2p and self._uplink(source) == self._uplink(target):
            return cost, (f"PCIe {source} to {target}",)
        return cost, (f"{self._uplink(source)} up", f"{self._uplink(target)} down")


def _cell(matrix: tuple[tuple[float, ...], ...], row: int, column: int) -> float:
    return matrix[row][column] if max(row, column) < len(matrix) else 0.0


def _measured(calibration: Calibration, op: str, prior: Cost) -> Cost | None:
    curves = [curve for curve in calibration.curves if curve.op == op]
    return completed(min(curves, key=lambda curve: curve.gpus), prior) if curves else None
