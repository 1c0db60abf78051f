"""The data that ships with the product: link constants, and calibrations of typical links."""

from functools import cache

from msgspec import Struct

from emulator.common.documents import read_yaml
from emulator.common.files import data_folder
from emulator.hardware.calibration import Calibration, read_calibration


class LinkConstants(Struct, frozen=True, forbid_unknown_fields=True):
    """calibration/links.yaml gives the meaning and the source of each."""

    pcie_nominal: dict[int, float]
    pcie_copy: dict[int, float]
    staging_bandwidth: float
    copy_seconds: float
    staged_peer_share: float
    nvlink_copy_share: float
    gpus_with_own_uplink: int
    pcie_ring_share: tuple[float, float]
    staged_ring_share: float
    desktop_lanes: dict[int, int]
    desktop_gpus: int
    one_way_share: float
    switch_ring_share: tuple[float, float]
    in_switch_share: float
    cube_mesh_share: dict[int, tuple[float, ...]]
    cube_mesh_all_to_all_share: dict[int, tuple[float, ...]]
    base_seconds: float
    nvlink_hop_seconds: float
    pcie_hop_seconds: float
    full_rate_hops: float
    measured_nodes: int
    gloo_hop_seconds: float
    gloo_bandwidth: float
    tray_gpus: int
    node_gpus: dict[str, int]
    adapters: dict[str, str]


@cache
def link_constants() -> LinkConstants:
    return read_yaml(data_folder("calibration") / "links.yaml").convert(LinkConstants)


@cache
def preset(name: str) -> Calibration:
    return read_calibration(data_folder("calibration") / "presets" / f"{name}.yaml")
