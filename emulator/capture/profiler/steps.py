"""Finds the training steps of a recording, and measures each."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from emulator.capture.profiler.events import CALL, NODE, Inputs, NcclMessage, Recording, Table
from emulator.capture.profiler.iterations import Iteration, covered, during, ends_of, find_iterations
from emulator.common.errors import InputError
from emulator.common.text import fold
from emulator.trace.schema import DTYPE_BYTES

MICROSECOND = 1e-6
NCCL_KERNEL = r"(?:void )?[nr]ccl(?:Dev)?(?:Kernel|[A-Z])"
GRAPH_LAUNCH = r"(cu|cuda|hip)GraphLaunch"
_COMPILES = r".*\(dynamo_timed\)"
_BOTH = "Profile with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]."
_OPS = ("allreduce", "allgather", "reduce-scatter", "all-to-all", "broadcast", "reduce", "gather", "scatter")


@dataclass(frozen=True)
class GpuWork:
    """The kernels, copies and fills whose launch is in the file, in launch order."""

    events: Table
    launched: NDArray[np.float64]
    call_length: NDArray[np.float64]
    stream_free: NDArray[np.float64]
    """When the work before it on its stream ended."""

    def between(self, start: float, end: float) -> slice:
        return slice(*np.searchsorted(self.launched, (start, end)).tolist())


@dataclass(frozen=True)
class Exchange:
    """One collective, however many events describe it."""

    op: str
    bytes: int | None
    ranks: int
    issued: float
    kernel: int | None
    """Its index in `GpuWork`."""
    length: float
    parts: int = 1
    """Where `bytes` is one rank's input to an allgather: how many of those make the whole."""

    @property
    def whole_bytes(self) -> int | None:
        """Its size as nccl-tests counts it."""
        return self.bytes and min(self.bytes * self.parts, 2**62)


@dataclass(frozen=True)
class ProfiledStep:
    name: str
    start: float
    end: float
    busy: float
    exchanges: tuple[Exchange, ...]
    optimizes: bool
    done: float
    """When the GPU finished what it launched."""
    loading: float
    """Time spent waiting for a DataLoader's workers."""
    compiling: float

    @property
    def length(self) -> float:
        return self.end - self.start

    @property
    def own_length(self) -> float:
        """Its length without the wait for a loader. One that is shorter than its GPU work only ran ahead."""
        return max(self.length - self.loading, self.busy)

    @property
    def collective_bytes(self) -> int | None:
        sizes = [exchange.bytes for exchange in self.exchanges if exchange.bytes is not None]
        return sum(sizes) if sizes or not self.exchanges else None


@dataclass(frozen=True)
class Training:
    """A recording, cut into steps. Times are in microseconds."""

    recording: Recording
    work: GpuWork
    steps: tuple[ProfiledStep, ...]


def find_training(recording: Recording) -> Training:
    host = recording.host
    nodes = host[host["what"] == NODE]
    if not len(nodes):
        raise InputError(_why_no_training(recording))
    processes = [str(process) for process, _ in recording.lanes]
    own = np.array([process == processes[nodes["lane"][0]] for process in processes])
    if not own[nodes["lane"]].all():
        raise InputError("merges several processes without marking their ranks. Give one file per rank.")
    work = _link(host[host["what"] == CALL], recording.gpu)
    _check_devices(recording, nodes, work)

    optimizers = host[recording.named(r"Optimizer\.step", host)]
    iterations = _whole(find_iterations(recording, nodes, optimizers, work.events), recording, work)
    if not iterations:
        cause = "is cut off before the end of its first step" if recording.cut_off else "has no whole step"
        raise InputError(f"{cause}. Export it again, and let the profiler finish writing.")

    talk = host[recording.named("nccl:|gloo:|c10d::|record_param_comms", host)]
    is_nccl = recording.named(NCCL_KERNEL, work.events)
    loads = host[recording.named(r"enumerate\(DataLoader\)#_MultiProcessing", host)]
    compiles = host[recording.named(_COMPILES, host)]
    steps = []
    for name, start, end in iterations:
        launches = work.between(start, end)
        kernels = (launches.start + np.flatnonzero(is_nccl[launches])).tolist()
        exchanges = _exchanges(recording, during(talk, start, end), work, kernels)
        optimizes = bool(len(during(optimizers, start, end)))
        events = work.events[launches]
        done = float(ends_of(events).max()) if len(events) else end
        waits = (covered(during(spans, start, end)) for spans in (loads, compiles))
        steps.append(ProfiledStep(name, start, end, covered(events), exchanges, optimizes, done, *waits))
    return Training(recording, work, tuple(steps))


def _why_no_training(recording: Recording) -> str:
    if recording.cut_off:
        return "is cut off before its first backward pass. Export it again, and let the profiler finish."
    if recording.named(GRAPH_LAUNCH, recording.host).any():
        return (
            "has no backward pass outside its CUDA graphs. If it trains, profile it with graphs turned off."
        )
    if (recording.host["what"] < CALL).any():
        return (
            "has no backward pass: it is an inference-only trace. "
            "Profile whole training steps, with loss.backward() and optimizer.step()."
        )
    if len(recording.gpu):
        return f"is a GPU-only trace: it has kernels but no host operators, so no steps can be found. {_BOTH}"
    return "is an empty trace. Check that the profiler's schedule reaches its active steps."


def _link(calls: Table, gpu: Table) -> GpuWork:
    """Joins by correlation id; `External id` points elsewhere in several generations."""
    ends, free = ends_of(gpu), np.zeros(len(gpu))
    order = np.argsort(gpu["lane"], kind="stable")
    follows = gpu["lane"][order[1:]] == gpu["lane"][order[:-1]]
    free[order[1:][follows]] = ends[order[:-1][follows]]
    by_id = np.argsort(calls["link"], kind="stable")
    ids = np.append(calls["link"][by_id], -1)
    places = np.searchsorted(ids[:-1], gpu["link"])
    known = np.flatnonzero((ids[places] == gpu["link"]) & (gpu["link"] != -1))
    callers = by_id[places[known]]
    order = np.argsort(callers, kind="stable")
    known, callers = known[order], callers[order]
    events = gpu[known]
    events["detail"] = np.where(events["detail"], events["detail"], calls["detail"][callers])
    return GpuWork(events, calls["start"][callers], calls["length"][callers], free[known])


def _check_devices(recording: Recording, nodes: Table, work: GpuWork) -> None:
    host = recording.host
    if not len(work.events):
        # Autograd starts a thread of its own only for an accelerator.
        forward = host[(host["what"] < CALL) & (host["start"] < nodes["start"][0])]
        if not len(forward) or nodes["lane"][0] in forward["lane"]:
            return
        if recording.cut_off:
            raise InputError("is cut off before its GPU work. Export it again, and let the profiler finish.")
        raise InputError(f"trained on a GPU but holds none of its kernels. {_BOTH}")
    counts = Counter(recording.lanes[lane][0] for lane in work.events["lane"].tolist())
    if max(counts.values()) < 0.9 * len(work.events):
        raise InputError(
            f"drives {len(counts)} GPUs from one process, as DataParallel does. "
            "Profile the model on one GPU, or use `trace record`; one GPU's trace answers for any count."
        )


def _whole(spans: list[Iteration], recording: Recording, work: GpuWork) -> list[Iteration]:
    """Drops the steps whose work was not, or not all, written."""
    times = work.launched if len(work.events) else recording.host["start"][recording.host["what"] < CALL]
    counted = [(span, np.diff(np.searchsorted(times, (span.start, span.end))).item()) for span in spans]
    least = 1.0
    if recording.cut_off:
        # A step is known to be whole when later work follows it, or when it has as much as such a step.
        followed = [count for span, count in counted if times[-1] >= span.end]
        least = max(1.0, 0.99 * max(followed, default=math.inf))
    return [span for span, count in counted if count >= least and span.end > span.start]


def _op(name: str) -> str:
    folded = fold(name)
    other = re.search("barrier|send|recv", folded)
    return next((op for op in _OPS if fold(op) in folded), other[0] if other else "collective")


def _group_size(call: str, inputs: Inputs) -> int:
    """In a flat allgather or reduce-scatter, one buffer holds the other once for each rank. Other calls give 0."""
    if call not in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_") or not inputs.shape(1):
        return 0
    part, whole = sorted(math.prod(inputs.shape(index)) for index in (0, 1))
    return whole // part if part and not whole % part else 0


def _exchanges(recording: Recording, talk: Table, work: GpuWork, kernels: list[int]) -> tuple[Exchange, ...]:
    """Finds one for each `nccl:` or `gloo:` span, and for each NCCL kernel that was launched outside any."""
    found = []
    queued: list[tuple[float, int]] = []
    """When each call into c10d was made, and its group's size."""
    noted: tuple[float, object] = (0.0, None)
    waiting = dict.fromkeys(kernels)
    for start, length, _, name_id, _, detail, _ in talk.tolist():
        name = recording.names[name_id]
        if name.startswith("c10d::"):
            queued.append((start, _group_size(name, recording.inputs(detail))))
        elif name == "record_param_comms":
            noted = (start + length, recording.details[detail])
        else:
            inside = work.between(start, start + length + 1)
            kernel = next((k for k in range(inside.start, inside.stop) if k in waiting), None)
            sources = [recording.details[detail], noted[1] if start <= noted[0] else None]
            if kernel is not None:
                del waiting[kernel]
                sources.insert(0, recording.details[work.events["detail"][kernel]])
            messages = [told for told in sources if isinstance(told, NcclMessage) and told.op != "wait"]
            message = messages[0] if messages else None
            inputs = recording.inputs(detail)
            size = message.bytes if message else None
            if size is None and inputs.shapes:
                size = math.prod(inputs.shapes[0]) * DTYPE_BYTES[inputs.dtype(0) or "fp32"]
            # gloo's span is on a worker thread, some time after the call that queued it.
            if name.startswith("gloo:") and queued:
                issued, ranks = queued.pop(0)
            else:
                issued, ranks = start, queued.pop()[1] if queued else 0
            length = 0.0 if kernel is None else float(work.events["length"][kernel])
            if _op(name) == "collective" and kernel is not None:  # `nccl:coalesced` does not say what it ran
                name = message.op if message else recording.names[work.events["name"][kernel]].split("(")[0]
            ranks = (message and message.ranks) or (ranks if ranks <= recording.world_size else 0)
            parts = (ranks or recording.world_size) if _op(name) == "allgather" and not message else 1
            found.append(Exchange(_op(name), size, ranks, issued, kernel, length, parts))
    for kernel in waiting:
        _, length, _, name_id, _, detail, _ = work.events[kernel].tolist()
        told = recording.details[detail]
        op, size, ranks = told if isinstance(told, NcclMessage) else (recording.names[name_id], None, 0)
        issued = float(work.launched[kernel])
        found.append(Exchange(_op(op.split("(")[0]), size, ranks, issued, kernel, length))
    return tuple(sorted(found, key=lambda exchange: exchange.issued))


def transfer_times(step: ProfiledStep, others: Sequence[ProfiledStep]) -> dict[Exchange, float]:
    """Each collective's time without waiting for peers: the shortest that it took on any rank.

    `others` are the same step on other ranks or, failing that, other steps on this one.
    """
    ops = [exchange.op for exchange in step.exchanges]
    alike = [other.exchanges for other in others if [exchange.op for exchange in other.exchanges] == ops]
    return {
        own: min([own.length] + [twin.length for twin in twins if twin.kernel is not None])
        for own, *twins in zip(step.exchanges, *alike, strict=True)
    }
