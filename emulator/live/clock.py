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
from emulator.sim.world import Mark

_CATCH_UP_SECONDS = 0.025
"""How far the wall may lag and make it up later. Beyond it, racing ahead would misrepresent the GPUs."""
_thread = threading.local()


class Clock:
    def __init__(self, playback: Playback, paced: bool) -> None:
        self.playback, self.paced = playback, paced
        self.running = self.closed = self.in_optimizer = False
        self.counts_script = True
        self.waited = False
        """Whether the host has waited for the GPUs since this was last reset."""
        self.behind_seconds = self.setup_seconds = 0.0
        self._followed = self._depth = 0
        self._origin = self._left = self._script_seconds = 0.0

    @property
    def ours(self) -> bool:
        """Whether this is the thread of the training loop."""
        return self.running and threading.get_ident() == self._followed

    @property
    def inside(self) -> bool:
        return self._depth > 0

    @property
    def in_model(self) -> bool:
        """Whether this thread is in a forward pass, whose whole time comes from the simulation."""
        return self.closed or getattr(_thread, "in_model", False)

    @property
    def in_script(self) -> bool:
        """Whether the training loop's own code is running, and not a part that is timed as a whole."""
        return self.ours and not (self.in_model or self.inside or self.in_optimizer)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Encloses a model's call. The first starts the clock, and the clock follows the thread of the latest."""
        self._followed = threading.get_ident()
        if not self.running:
            self.running = True
            self._origin = self._left = time.perf_counter()
        with self.playing():
            self.counts_script = _thread.in_model = True
            try:
                yield
            finally:
                _thread.in_model = False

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

    @contextmanager
    def playing(self) -> Iterator[Playback]:
        """Encloses a call that plays something. One span stands for the script's time since the last such call."""
        with self:
            self.playback.spend("script", "host", "your code", self._script_seconds)
            self._script_seconds = 0.0
            yield self.playback

    def synchronize(self, mark: Mark = ()) -> None:
        if self.ours and not self.in_model:
            with self.playing() as playback:
                playback.synchronize(mark)
                self.waited = True

    def write_off_lag(self, warming_up: bool) -> None:
        lag = self.wall() - self._origin - self.playback.now - (0 if warming_up else _CATCH_UP_SECONDS)
        if self.paced and lag > 0:
            self._origin += lag
            if warming_up:
                self.setup_seconds += lag
            else:
                self.behind_seconds += lag

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Encloses work that is done once, such as capturing the model."""
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self._origin += seconds
            self.setup_seconds += seconds
