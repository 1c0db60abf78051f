"""Ties the emulated host's clock to the wall's.

Between our calls the script runs on the host for real, so that time passes on both. Inside them only simulated
time counts, and in `time` mode they return when the wall has caught up. Our own overhead thus comes out of the wait.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from emulator.live.playback import Playback

_CATCH_UP_SECONDS = 0.025
"""How far the wall may lag and make it up later. Beyond it, racing ahead would misrepresent the GPUs."""


class Clock:
    def __init__(self, playback: Playback, paced: bool) -> None:
        self.playback, self.paced = playback, paced
        self.running = False
        self.counts_script = True
        self.behind_seconds = self.setup_seconds = 0.0
        self._thread = 0
        self._depth = 0
        self._origin = self._left = self._script_seconds = 0.0

    @property
    def ours(self) -> bool:
        """Whether this is the thread of the training loop."""
        return self.running and threading.get_ident() == self._thread

    @property
    def inside(self) -> bool:
        return self._depth > 0

    def follow_this_thread(self) -> None:
        """The first call starts the clock."""
        self._thread = threading.get_ident()
        if not self.running:
            self.running, self._origin = True, time.perf_counter()
            self._left = self._origin

    def __enter__(self) -> None:
        if self.ours:
            if not self._depth and self.counts_script:
                self._script_seconds += time.perf_counter() - self._left
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        if self.ours and self._depth:
            self._depth -= 1
            if not self._depth:
                self._left = time.perf_counter()
                if self.paced and (ahead := self._origin + self.playback.now - self._left) > 0:
                    time.sleep(ahead)
                    self._left = time.perf_counter()

    def wall(self) -> float:
        return time.perf_counter()

    def charge_script(self) -> None:
        """Call before playing anything. One span stands for all the gaps between calls that played nothing."""
        self.playback.spend("script", "host", "your code", self._script_seconds)
        self._script_seconds = 0.0

    def write_off_lag(self, warming_up: bool) -> None:
        lag = (
            time.perf_counter() - self._origin - self.playback.now - (0 if warming_up else _CATCH_UP_SECONDS)
        )
        if self.paced and lag > 0:
            self._origin += lag
            if warming_up:
                self.setup_seconds += lag
            else:
                self.behind_seconds += lag

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """For work that is done once, such as capturing the model."""
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self._origin += seconds
            self.setup_seconds += seconds
