"""Which probes each stage of measuring runs."""

from __future__ import annotations

from emulator.calibrate.probe.check import check_probes
from emulator.calibrate.probe.compute import compute_probes
from emulator.calibrate.probe.devices import CudaDevices, Devices
from emulator.calibrate.probe.inventory import take_inventory
from emulator.calibrate.probe.links import link_probes
from emulator.calibrate.probe.readings import Order, Report
from emulator.calibrate.probe.timing import run_probes


def measure_locally(order: Order, devices: Devices, report: Report) -> None:
    """Everything that one process can measure."""
    probes = compute_probes(devices, order.effort, report)
    if devices.is_gpu:
        probes += link_probes(devices, order.effort, report)
    run_probes(probes + check_probes(devices, order.effort, order.folder, report), report)


def carry_out(order: Order, report: Report) -> None:
    if order.stage == "inventory":
        report(take_inventory())
    elif order.stage == "local":
        measure_locally(order, CudaDevices(range(order.gpus)) if order.gpus else Devices(), report)
    else:
        from emulator.calibrate.probe.ranks import measure_ranks  # some builds lack torch.distributed

        measure_ranks(order, CudaDevices([order.local_rank]) if order.gpus else Devices(), report)
