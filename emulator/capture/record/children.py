"""Ends the processes that a script started, however the script ends.

Run as a program, this file is the guard that does so if the emulator itself is killed. So it imports nothing of ours.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


def _parents() -> dict[int, int]:
    """The parent of each process that is still running."""
    rows = []
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
                rows.append([name.encode(), *file.read().rpartition(b")")[2].split()[:2]])
    else:
        listing = subprocess.run(["ps", "-axo", "pid=,state=,ppid="], capture_output=True, check=False)
        rows = [line.split() for line in listing.stdout.splitlines()]
    return {int(row[0]): int(row[2]) for row in rows if len(row) == 3 and not row[1].startswith(b"Z")}


def _family(roots: Collection[int], spared: Collection[int] = ()) -> set[int]:
    """Those of `roots` that still run, and their descendants."""
    parents = _parents()
    found = parents.keys() & set(roots)
    while more := {pid for pid in parents.keys() - found - set(spared) if parents[pid] in found}:
        found |= more
    return found


def _end(processes: set[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in processes:
            with suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while processes and time.monotonic() < deadline:
            time.sleep(0.01)
            running = _family(processes)
            multiprocessing.active_children()  # it collects its own
            for pid in processes - running:
                with suppress(OSError):
                    os.waitpid(pid, os.WNOHANG)
            processes = running


def _helpers_of_multiprocessing() -> set[int]:
    """They leave with this process, and first remove its semaphores."""
    homes = {"resource_tracker": "_pid", "forkserver": "_forkserver_pid"}
    helpers = {name: getattr(sys.modules.get(f"multiprocessing.{name}"), f"_{name}", None) for name in homes}
    return {pid for name, helper in helpers.items() if (pid := getattr(helper, homes[name], None))}


@contextmanager
def ending_children() -> Iterator[None]:
    """Processes that were there before are left alone. SIGTERM interrupts the script, as Ctrl-C does."""
    if os.name != "posix":
        yield
        return
    own = os.getpid()
    earlier = _family([own])

    def end() -> None:
        if os.getpid() == own:  # not in a fork that the script let run on
            _end(_family([own], earlier | {guard.pid}) - {own} - _helpers_of_multiprocessing())
            guard.kill()
            guard.wait()

    def interrupt(number: int, _: object) -> None:
        if os.getpid() == own:
            raise KeyboardInterrupt
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as stack:
        if sys.platform == "linux":  # what a shell leaves in the background becomes our child, not init's
            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            stack.callback(prctl, _PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        guard = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(own), *map(str, earlier)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(end)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        yield


def _guard(parent: int, *spared: int) -> None:
    seen: set[int] = set()
    while os.getppid() == parent:
        seen = _family({parent, *seen}, {os.getpid(), *spared})
        time.sleep(_POLL_SECONDS)
    _end(_family(seen - {parent}))


if __name__ == "__main__":
    _guard(*map(int, sys.argv[1:]))
