"""A measuring process: carries out one order, and writes each reading down as soon as it is taken."""

from __future__ import annotations

import importlib
import os
import threading
import traceback

import msgspec

from emulator.calibrate.probe.readings import Alive, Order, Reading, failure


def _end_with_the_supervisor() -> None:
    """It holds the other end of stdin, which therefore closes however it dies."""
    os.read(0, 1)
    os._exit(1)


def main(stages: str, order: str, readings: str) -> None:
    """`stages` names the module with `carry_out`. It is imported last, since importing torch can fail too."""
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    status = 1
    with open(readings, "ab", buffering=0) as file:

        def report(reading: Reading) -> None:
            file.write(msgspec.json.encode(reading) + b"\n")

        try:
            module = importlib.import_module(stages)
            report(Alive())
            module.carry_out(msgspec.json.decode(order, type=Order), report)
            status = 0
        except Exception as error:
            traceback.print_exc()  # into the log, whole
            report(failure("Could not start measuring", error))
        finally:
            os._exit(status)  # an orderly exit can hang in NCCL's teardown
