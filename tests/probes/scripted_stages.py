"""Stages that need no torch and go wrong on request. PROBE_FAULT names the fault; PROBE_PIDS is a folder."""

import os
import signal
import sys
import time
from pathlib import Path

from emulator.calibrate.probe.readings import Figure, Inventory, Note, Point
from emulator.hardware.calibration import Sample


def carry_out(order, report):
    fault = os.environ.get("PROBE_FAULT")
    Path(os.environ["PROBE_PIDS"], str(os.getpid())).touch()
    if fault == "driver":
        raise RuntimeError("CUDA driver initialization failed")
    if order.stage == "inventory":
        report(Inventory(("NVIDIA A40",) * 2, 8, {}, (), (), (0.0, 0.9 * (fault == "busy"))))
    elif fault == "kernel":
        report(Note(f"no kernels in the {order.stage} stage", failed=True, final=True))
        raise SystemExit(1)
    elif order.stage == "local":
        report(Figure("launch_seconds", 6e-6))
        if fault == "memory":
            raise RuntimeError("CUDA error: out of memory")
    elif order.rank == 0:
        for size in (2**10, 2**26):
            report(Point("allreduce", 2, 1, "nccl", "", Sample(size, 2e-5 + size / 1e10)))
        Path(order.folder, "measured").touch()
        if fault in ("hang", "nccl", "death", "SIGINT", "SIGTERM", "SIGKILL"):
            time.sleep(60)
    else:
        while not Path(order.folder, "measured").exists():
            time.sleep(0.01)
        if fault == "nccl":
            print(f"NCCL {os.environ['NCCL_DEBUG']} from rank 1", file=sys.stderr)
            raise RuntimeError(
                f"NCCL error {'and so on ' * 200}Last error:\nNo space left in /dev/shm/nccl-x"
            )
        if fault == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault and fault.startswith("SIG"):
            os.kill(os.getppid(), getattr(signal, fault))
            time.sleep(60)
