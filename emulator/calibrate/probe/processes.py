"""Runs measuring processes under a watchdog. A call that hangs in CUDA or NCCL can only be ended from outside."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from emulator.calibrate.probe.readings import Note, Order, Reading, Report, gist
from emulator.common.units import format_seconds

STAGES = "emulator.calibrate.probe.stages"
# The worker gets this process's import path, so that it measures the same torch.
_START = """import sys; sys.path[:] = sys.argv[4:]
from emulator.calibrate.probe.worker import main; main(*sys.argv[1:4])"""
_POLL_SECONDS = 0.1
_DYING_SECONDS = 5
_LOG_BYTES = 2**20
_TITLES = {
    "inventory": "Looking at the machine",
    "local": "Measuring in one process",
    "ranks": "Measuring between processes",
}
_decode = msgspec.json.Decoder(Reading).decode


class _Worker:
    def __init__(self, order: Order, environment: Mapping[str, str], stack: ExitStack) -> None:
        self.order, self.explained, self._unread = order, False, b""
        path = Path(order.folder, f"{order.stage}-{order.rank}.jsonl")
        self._log = path.with_suffix(".log")
        self._readings = stack.enter_context(path.open("w+b"))
        arguments = [STAGES, msgspec.json.encode(order).decode(), str(path), *sys.path]
        with self._log.open("wb") as log:
            # In a session of its own, Ctrl-C reaches only the supervisor.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    def forward(self, report: Report) -> bool:
        """Reports the readings that are new, and says whether there were any."""
        *lines, self._unread = (self._unread + self._readings.read()).split(b"\n")
        for reading in map(_decode, lines):
            self.explained = isinstance(reading, Note) and reading.failed
            report(reading)
        return bool(lines)

    def kill(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                if sys.platform == "win32":
                    self.process.kill()
                else:
                    os.killpg(self.process.pid, signal.SIGKILL)
        if self.process.stdin:
            self.process.stdin.close()

    def obituary(self) -> str:
        status = self.process.returncode
        cause = f"died of signal {-status}" if status < 0 else f"ended with status {status}"
        if status == -9:
            cause += ", which is how the system ends a process when memory runs out"
        who = f"rank {self.order.rank}" if self.order.ranks > 1 else "the process"
        last = gist(_tail(self._log))
        return f"{who} {cause}." + (f" Its last words: {last}" if last else "")


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        return file.read(_LOG_BYTES).decode(errors="replace")


def keep_logs(folder: str) -> str | None:
    """Copies what the workers printed to a file that outlives `folder`. None if they printed nothing."""
    logs = {log.stem: _tail(log) for log in sorted(Path(folder).glob("*.log"))}
    if text := "".join(f"==> {name} <==\n{log}\n" for name, log in logs.items() if log.strip()):
        with (
            suppress(OSError),
            tempfile.NamedTemporaryFile(prefix="gpu-emulator-", suffix=".log", delete=False) as file,
        ):
            file.write(text.encode())
            return file.name
    return None


@contextmanager
def terminations_interrupt() -> Iterator[None]:
    """torchrun, a scheduler and a closed terminal stop a job by signals; they are treated as Ctrl-C."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def supervise(orders: Sequence[Order], environment: Mapping[str, str], report: Report) -> None:
    """Runs a process per order. However this ends, they are all gone and all their readings are reported."""
    workers: list[_Worker] = []
    with ExitStack() as stack:
        try:
            workers.extend(_Worker(order, environment, stack) for order in orders)
            fault = _watch(workers, report)
        finally:
            for worker in workers:
                worker.kill()
            deadline = time.monotonic() + _DYING_SECONDS
            for worker in workers:
                with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver ends when it can
                    worker.process.wait(max(0.0, deadline - time.monotonic()))
                worker.forward(report)
    if fault:
        report(Note(f"{_TITLES[orders[0].stage]} stopped early: {fault}", failed=True))


def _watch(workers: Sequence[_Worker], report: Report) -> str | None:
    """What went wrong, unless nothing did or a worker has said so itself."""
    limit, heard = workers[0].order.timeout_seconds, time.monotonic()
    while True:
        statuses = [worker.process.poll() for worker in workers]
        if sum(worker.forward(report) for worker in workers):
            heard = time.monotonic()
        if any(statuses):
            silent = (worker for worker, status in zip(workers, statuses, strict=True) if status)
            return next((worker.obituary() for worker in silent if not worker.explained), None)
        if None not in statuses:
            return None
        if time.monotonic() - heard > limit:
            advice = " If it hangs again, try NCCL_P2P_DISABLE=1." if workers[0].order.gpus > 1 else ""
            return (
                f"nothing happened for {format_seconds(limit)}. If it is only slow, raise --timeout.{advice}"
            )
        time.sleep(_POLL_SECONDS)
