"""Separates what the host did from what it waited for, and finds which stream waited for which.

The result can be played at other speeds: no time in it depends on how far ahead the host happened to be.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emulator.capture.profiler.events import KERNEL
from emulator.capture.profiler.iterations import ends_of
from emulator.capture.profiler.operators import HOST, Operator, OperatorSpan, kind_of
from emulator.capture.profiler.steps import GRAPH_LAUNCH, Exchange, ProfiledStep, Training
from emulator.trace.schema import Kind, Owner, Phase

# All times here are in microseconds.
_SLACK = 5.0
"""How far the host's clock and the GPU's may disagree."""
_HAND_OVER = 20.0
"""A kernel that starts later than this after it could have was held up by something else."""
_DEEP_QUEUE = 128
"""With this many launches outstanding, a slow launch call is waiting for room in the queue."""
_WORTH_A_PRIMITIVE = 50.0
_LONG_IDLE, _LONG_IDLE_SHARE = 500.0, 0.01
"""A GPU that idles this long, and for this share of the step, with work to do, was waiting for something."""
_KERNEL_KINDS: dict[Kind, str] = {
    "attention": "flash|fmha|attention",
    "convolution": "convol|fprop|dgrad|wgrad|winograd",
    "matmul": "gemm|^cijk_|^nvjet",
    "embedding": "embedding",
    "copy": "copy",
    "elementwise": "elementwise|multi_tensor_apply",
}
_DEVICE_SYNC = re.compile(r"(cuda|hip|cu)(DeviceSynchronize|CtxSynchronize|Free)$")


class DeviceWork(NamedTuple):
    """A kernel, copy or fill."""

    name: str
    start: float
    end: float
    stream: int
    stream_free: float
    is_kernel: bool
    bytes: int
    exchange: Exchange | None

    @property
    def crosses_bus(self) -> bool:
        return not self.is_kernel and ("HtoD" in self.name or "DtoH" in self.name)


@dataclass(eq=False, slots=True)
class Piece:
    """A primitive in the making: all or part of an operator."""

    operator: Operator
    kind: Kind
    phase: Phase
    owner: Owner
    host: float
    device: float = 0.0
    stream: int = 0
    waits: list[Piece] = field(default_factory=list)
    work: list[DeviceWork] = field(default_factory=list)
    exchange: Exchange | None = None
    blocks: bool = False
    """A copy that holds the host until it is done."""
    unexplained: bool = False
    """Its stream waited this long for something that the file does not show."""

    @property
    def end(self) -> float:
        return self.work[-1].end

    @property
    def uploads(self) -> bool:
        return bool(self.work) and "HtoD" in self.work[0].name


def cut_into_pieces(training: Training, step: ProfiledStep, operators: list[Operator]) -> list[Piece]:
    timeline = _Timeline(training, step, operators)
    for operator in operators:
        timeline.play(operator)
    return timeline.finish(step.end)


def _work_by_call(training: Training, step: ProfiledStep) -> dict[int, list[DeviceWork]]:
    recording, launches = training.recording, training.work.between(step.start, step.end)
    events = training.work.events[launches]
    exchanges = {exchange.kernel: exchange for exchange in step.exchanges}
    rows = list(enumerate(events.tolist(), launches.start))
    computed: dict[int, float] = defaultdict(float)
    for index, (_, length, _, _, lane, _, what) in rows:
        computed[lane] += length + 1 if what == KERNEL and index not in exchanges else 0
    streams = {lane: number for number, lane in enumerate(sorted(computed, key=lambda k: -computed[k]))}
    found = defaultdict(list)
    for index, (start, length, link, name, lane, detail, what) in rows:
        size, free = recording.details[detail], float(training.work.stream_free[index])
        size, end, exchange = size if isinstance(size, int) else 0, start + length, exchanges.get(index)
        work = DeviceWork(
            recording.names[name], start, end, streams[lane], free, what == KERNEL, size, exchange
        )
        found[link].append(work)
    return found


class _Timeline:
    def __init__(self, training: Training, step: ProfiledStep, operators: list[Operator]) -> None:
        self._on_cpu = not len(training.work.events)
        self._work = _work_by_call(training, step)
        self._launched = training.work.launched
        self._ended = np.sort(ends_of(training.work.events))
        calls = (call for operator in operators for call in operator.calls)
        launches = [(call, work) for call in calls for work in self._work.get(call.link, ())]
        # Over the whole recording, since in a steady step every launch may find the queue full.
        queues = np.arange(len(self._launched)) - np.searchsorted(self._ended, self._launched)
        unhindered = training.work.call_length[queues < _DEEP_QUEUE]
        self._usual_call = float(np.sort(unhindered)[len(unhindered) // 2]) if len(unhindered) else 0.0
        # Even queued kernels do not run end to end; the pause between them occupies the stream too.
        gaps = [work.start - work.stream_free for call, work in launches if call.end < work.stream_free]
        self._pause = statistics.fmean([max(0.0, gap) for gap in gaps if gap < _HAND_OVER] or [0.0])
        # The GPU's clock may be offset from the host's, which makes every kernel look late.
        self._offset = max(0.0, min((work.start - call.end for call, work in launches), default=0.0))
        self._long_idle = max(_LONG_IDLE, _LONG_IDLE_SHARE * step.length)
        self._clock = step.start
        self._owed: dict[Owner, float] = defaultdict(float)
        self._phase: Phase = operators[0].phase
        self._pieces: list[Piece] = []
        self._streams: dict[int, list[Piece]] = defaultdict(list)
        self._current_stream = 0
        self._told_to_wait = False

    def play(self, operator: Operator) -> None:
        # Python time before an operator is the model's, unless it leads up to DDP's own work.
        self._spend(operator.start, "strategy" if operator.owner == "strategy" else "model")
        if operator.phase != self._phase:
            self._settle(_WORTH_A_PRIMITIVE)
            self._phase = operator.phase
        before = len(self._pieces)
        open_piece: Piece | None = None
        for call in operator.calls:
            if call.link in self._work:
                open_piece = self._launch(operator, call, open_piece)
            elif "Synchronize" in call.name or _DEVICE_SYNC.match(call.name):
                self._synchronize(operator, call)
                open_piece = None
            elif "StreamWaitEvent" in call.name and not operator.exchanges:
                self._told_to_wait = True
        for exchange in operator.exchanges:
            if exchange.kernel is None:
                self._add(operator, "collective", exchange=exchange)
        if self._on_cpu and operator.kind != "view" and operator.owner != "loader" and not operator.exchanges:
            self._add(operator, operator.kind, device=max(0.0, operator.end - self._clock))
            self._clock = max(self._clock, operator.end)
        self._spend(operator.end, operator.owner)
        if operator.kind == "accumulate" and all(made.kind != "accumulate" for made in self._pieces[before:]):
            self._add(operator, "accumulate")
        elif operator.owner == "loader":
            self._add(operator, "view")

    def finish(self, end: float) -> list[Piece]:
        self._spend(end, "model")
        self._settle(0.0)
        return self._pieces

    def _spend(self, until: float, owner: Owner) -> None:
        if until > self._clock:
            self._owed[owner] += until - self._clock
            self._clock = until

    def _settle(self, least: float) -> None:
        """Gives host time that no launch has claimed a primitive of its own."""
        for owner, owed in list(self._owed.items()):
            if owed > least:
                self._pieces.append(Piece(HOST, "view", self._phase, owner, self._owed.pop(owner)))

    def _add(self, operator: Operator, kind: Kind, **fields: Any) -> Piece:
        host = self._owed.pop(operator.owner, 0.0)
        self._settle(_WORTH_A_PRIMITIVE)
        self._pieces.append(Piece(operator, kind, operator.phase, operator.owner, host, **fields))
        return self._pieces[-1]

    def _launch(self, operator: Operator, call: OperatorSpan, piece: Piece | None) -> Piece | None:
        works = self._work.pop(call.link)
        blocks = _blocks(call, works[0])
        replays = re.match(GRAPH_LAUNCH, call.name)  # the kernels of many operators, under one launch
        issued = call.start if blocks else call.end
        if call.end - call.start > 3 * self._usual_call and not blocks and self._queue(call) >= _DEEP_QUEUE:
            issued = call.start + self._usual_call
        self._spend(issued, operator.owner)
        for work in works:
            ready = max(call.start if blocks else call.end, work.stream_free)
            waits = self._awaited(work, ready)
            alone = work.exchange is not None or work.crosses_bus
            if not blocks and (idle := self._idle_before(work, ready)) > self._long_idle:
                self._settle(0.0)
                self._add(operator, "view", stream=work.stream, waits=waits, device=idle, unexplained=True)
                piece = None
            kind = _kind_of_work(work) if replays or operator.kind in ("view", "other") else operator.kind
            if not piece or waits or alone or piece.stream != work.stream or (replays and piece.kind != kind):
                kind = "collective" if work.exchange else "copy" if alone else kind
                piece = self._add(operator, kind, stream=work.stream, waits=waits, exchange=work.exchange)
                self._streams[work.stream].append(piece)
            else:
                # A piece is launched at one instant: late enough that none of its kernels starts too early.
                late = max(0.0, self._owed[operator.owner] - piece.device)
                piece.host += late
                self._owed[operator.owner] -= late
            piece.work.append(work)
            piece.device += work.end - work.start + (0.0 if work.exchange else self._pause)
            if blocks:
                # The driver's staging of pageable memory is part of the copy.
                piece.device += max(0.0, work.start - max([ready] + [awaited.end for awaited in waits]))
                piece.blocks = True
                self._wait(operator, call, work.stream, [], work.end)
            if work.exchange is None:
                self._current_stream, self._told_to_wait = work.stream, False
            piece = None if alone else piece
        if not blocks:
            self._clock = max(self._clock, call.end)
        return piece

    def _idle_before(self, work: DeviceWork, ready: float) -> float:
        """How long it could have run, while nothing that it might have waited for came to an end."""
        if work.start - ready <= self._long_idle:
            return 0.0
        ended = self._ended[: np.searchsorted(self._ended, min(work.start + _SLACK, work.end))]
        return work.start - max(ready + self._offset, float(ended[-1]) if len(ended) else 0.0)

    def _queue(self, call: OperatorSpan) -> int:
        return int(np.searchsorted(self._launched, call.start) - np.searchsorted(self._ended, call.start))

    def _last_done(self, stream: int, time: float) -> Piece | None:
        return next((piece for piece in reversed(self._streams[stream]) if piece.end <= time + _SLACK), None)

    def _awaited(self, work: DeviceWork, ready: float) -> list[Piece]:
        """cudaStreamWaitEvent does not say what it waits for, so that is inferred from what had ended."""
        held_up = work.start - ready > _HAND_OVER
        if not (held_up or work.exchange or self._told_to_wait):
            return []
        others = [stream for stream in self._streams if stream != work.stream]
        done = [piece for stream in others if (piece := self._last_done(stream, work.start))]
        waits = []
        if held_up and done and (latest := max(done, key=lambda piece: piece.end)).end > ready:
            waits.append(latest)
        if work.exchange:
            # ProcessGroupNCCL's syncStream: a collective follows what its caller's stream holds.
            waits += [piece for piece in self._streams.get(self._current_stream, [])[-1:] if piece in done]
        elif self._told_to_wait:
            waits += [piece for piece in done if work.stream == 0 or piece.exchange]
        return list(dict.fromkeys(waits))

    def _synchronize(self, operator: Operator, call: OperatorSpan) -> None:
        lasts = [pieces[-1] for pieces in self._streams.values() if pieces]
        if "Event" in call.name:
            lasts = [piece for stream in self._streams if (piece := self._last_done(stream, call.end))]
        done = [piece for piece in lasts if piece.end <= call.end + _SLACK]
        # The work awaited may also be the previous step's, which has no piece here.
        count = int(np.searchsorted(self._ended, call.end + _SLACK, "right"))
        idle = float(self._ended[count - 1]) if count else call.start
        if _DEVICE_SYNC.match(call.name):
            if "Free" not in call.name or (len(done) == len(lasts) and idle > call.start):
                self._wait(operator, call, 0, lasts if any(piece.stream for piece in lasts) else [], idle)
            return
        awaited = [piece for piece in done if piece.end > call.start + _SLACK]
        if latest := max(awaited, key=lambda piece: piece.end, default=None):
            self._wait(operator, call, latest.stream, [latest] if "Event" in call.name else [], latest.end)
        elif "Event" not in call.name:
            self._wait(operator, call, self._current_stream, [], idle)
        elif idle > call.start + _HAND_OVER:
            self._wait(operator, call, 0, [], idle)

    def _wait(
        self, operator: Operator, call: OperatorSpan, stream: int, waits: list[Piece], until: float
    ) -> None:
        self._spend(call.start, operator.owner)
        last = self._pieces[-1] if self._pieces else None
        if not (last and last.kind == "sync" and last.stream == stream and not waits and not last.waits):
            self._add(operator, "sync", stream=stream, waits=waits)
        self._clock = max(self._clock, min(until, call.end))


def _kind_of_work(work: DeviceWork) -> Kind:
    """Goes by the kernel's name, where the operator is unknown, such as a custom or compiled one."""
    name = work.name[:300].lower() if work.is_kernel else "copy"
    if name.startswith("triton_"):
        return kind_of(name)
    return next((kind for kind, pattern in _KERNEL_KINDS.items() if re.search(pattern, name)), "other")


def _blocks(call: OperatorSpan, work: DeviceWork) -> bool:
    """CUDA's "API synchronization behavior": copies that are not Async, and most with pageable memory."""
    if not work.crosses_bus or "Memcpy" not in call.name:
        return False
    if "Async" not in call.name:
        return True
    return "Pageable" in work.name and ("DtoH" in work.name or work.start <= call.end + _SLACK)
