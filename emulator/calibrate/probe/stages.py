"""Which probes each stage of measuring runs."""

from __future__ import annotations

from emulator.calibrate.probe.check import check_probes
from emulator.calibrate.probe.compute import compute_probes
from emulator.calibrate.probe.devices import CudaDevices, Devices
from emulator.calibrate.probe.inventory import first_kernel, take_inventory
from emulator.calibrate.probe.kernels import kernel_probes
from emulator.calibrate.probe.links import link_probes
from emulator.calibrate.probe.plans import plan_probes
from emulator.calibrate.probe.readings import Order, Report
from emulator.calibrate.probe.timing import run_probes


def measure_locally(order: Order, devices: Devices, report: Report) -> None:
    """Everything that one process can measure."""
    probes = compute_probes(devices, order.effort, report)
    if devices.is_gpu:
        probes += kernel_probes(devices, order.effort, report)
        probes += plan_probes(devices, order.effort, report)
        probes += link_probes(devices, order.effort, report)
    run_probes(probes + check_probes(devices, order.effort, order.folder, report), report)


def carry_out(order: Order, report: Report) -> None:
    if order.stage == "inventory":
        report(take_inventory())
        return
    ids = range(order.gpus) if order.stage == "local" else [order.local_rank]
    devices = CudaDevices(ids) if order.gpus else Devices()
    if fault := first_kernel(devices):
        report(fault)
        raise SystemExit(1)
    if order.stage == "local":
        measure_locally(order, devices, report)
    else:
        from emulator.calibrate.probe.ranks import measure_ranks  # some builds lack torch.distributed

        measure_ranks(order, devices, report)
