"""The node and the network that a GPU is usually sold in. A node is one NVLink domain, which may be a rack."""

from __future__ import annotations

from emulator.hardware.gpus import Gpu
from emulator.hardware.names import Network, parse_network
from emulator.hardware.presets import link_constants

USUAL_NODE_GPUS = 8
MOST_HOST_GPUS = 16


def is_rack(gpu: Gpu) -> bool:
    """Says whether the GPU's NVLink joins several hosts."""
    return gpu.nvlink is not None and gpu.nvlink.gpus > MOST_HOST_GPUS


def host_gpus(gpu: Gpu, node_gpus: int) -> int:
    """Counts the GPUs of a node that share one host's cores, memory and PCIe."""
    return min(node_gpus, link_constants().tray_gpus) if is_rack(gpu) else node_gpus


def host_count(gpu: Gpu, node_sizes: tuple[int, ...]) -> int:
    return sum(-(-size // host_gpus(gpu, size)) for size in node_sizes) if is_rack(gpu) else len(node_sizes)


def usual_node_gpus(gpu: Gpu, gpus: int = 1) -> int:
    """A job of `gpus` takes the same number of whole trays from each rack where it can: 256 are four times 64."""
    if gpu.nvlink is None or gpu.nvlink.form == "pairs":
        return USUAL_NODE_GPUS
    most = gpu.nvlink.gpus
    if not is_rack(gpu):
        return link_constants().node_gpus.get(gpu.name, most)
    return next(
        (size for size in range(most, most // 2, -link_constants().tray_gpus) if gpus % size == 0), most
    )


def usual_network(gpu: Gpu, node_gpus: int) -> Network:
    """Servers that are built around a fast link have an adapter for each GPU, and the others have one in all."""
    adapters = link_constants().adapters
    if gpu.usual_link not in ("nvlink", "xgmi"):
        return parse_network(adapters["consumer" if gpu.is_consumer else "pcie"])
    adapter = adapters.get(gpu.name) or adapters.get(gpu.generation, adapters["pcie"])
    return parse_network(adapter)._replace(nics=node_gpus)
