"""Times collectives between processes, through the calls that training frameworks make. Every rank runs this."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate, count
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from emulator.calibrate.probe.check import train_ranks
from emulator.calibrate.probe.devices import Call, Devices
from emulator.calibrate.probe.overlap import mixed_layer, overlap_slowdown
from emulator.calibrate.probe.readings import Alive, Figure, Note, Order, Point, Report, Trained, doublings
from emulator.calibrate.probe.timing import Probe, Timer, largest_that_fits, run_probes, sweep
from emulator.common.units import MIB, format_bytes
from emulator.hardware.calibration import Backend, Operation
from emulator.hardware.names import RINGS

# Newer releases renamed these two, and warn about the old names.
_FUNCTIONS: dict[Operation, tuple[str, ...]] = {
    "allreduce": ("all_reduce",),
    "allgather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce-scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "broadcast": ("broadcast",),
    "reduce": ("reduce",),
    "all-to-all": ("all_to_all_single",),
    "send": ("batch_isend_irecv",),
}
_SEND_LAUNCH_SECONDS = 200e-6  # batch_isend_irecv is mostly Python
_BUCKET_BYTES = {"nccl": 25 * MIB, "gloo": 4 * MIB}


def placements(node_sizes: Sequence[int]) -> list[tuple[int, int]]:
    """(ranks, nodes) to measure, always the first so many ranks: inside one node, then whole nodes."""
    totals = list(accumulate(node_sizes))
    across = [(totals[nodes - 1], nodes) for nodes in doublings(len(node_sizes))]
    return [(ranks, 1) for ranks in doublings(node_sizes[0])] + across


def operations(backend: Backend, on_gpus: bool, nodes: int) -> list[Operation]:
    if backend == "gloo" and on_gpus:
        return ["allreduce", "broadcast"]  # all that gloo promises for CUDA tensors
    # Inside a node, GPUs' broadcast and reduce are measured as DataParallel calls them.
    theirs = ("broadcast", "reduce") if on_gpus and nodes == 1 else ()
    return [op for op in _FUNCTIONS if op not in theirs]


def _call(op: Operation, name: str, whole: torch.Tensor, other: torch.Tensor, ranks: int, group: Any) -> Call:
    """The function `name` on a message of `whole`'s size, as nccl-tests counts it."""
    if op == "send":
        rank = dist.get_rank()
        both = [
            dist.P2POp(dist.isend, whole, (rank + 1) % ranks, group),
            dist.P2POp(dist.irecv, other, (rank - 1) % ranks, group),
        ]
        return lambda: [work.wait() for work in dist.batch_isend_irecv(both)]
    part = other[: len(whole) // ranks]
    arguments = {
        "allreduce": (whole,),
        "allgather": (whole, part),
        "reduce-scatter": (part, whole),
        "all-to-all": (other, whole),
    }
    return partial(getattr(dist, name), *arguments.get(op, (whole, 0)), group=group)


class Team:
    """The first `size` ranks. They agree through the store, which works wherever the rendezvous did."""

    def __init__(self, store: Store, name: str, rank: int, size: int) -> None:
        self._store, self._rank, self.size = store, rank, size
        self._keys = (f"{name}/{turn}" for turn in count())

    def exchange(self, value: object) -> list[Any]:
        key = next(self._keys)
        self._store.set(f"{key}/{self._rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{key}/{rank}")) for rank in range(self.size)]

    def slowest(self, times: list[float]) -> list[float]:
        return [max(timing) for timing in zip(*self.exchange(times), strict=True)]

    def leave(self) -> None:
        """Rank 0 goes last, since it may be the one that serves the store."""
        key = next(self._keys)
        self._store.set(f"{key}/{self._rank}", "")
        if self._rank == 0:
            self._store.wait([f"{key}/{rank}" for rank in range(self.size)])


class RankProbes:
    def __init__(self, order: Order, devices: Devices, report: Report) -> None:
        self.order, self.devices, self.effort = order, devices, order.effort
        self.backend: Backend = "nccl" if devices.is_gpu and dist.is_nccl_available() else "gloo"
        # All ranks have the same readings, so the others only say that they got this far.
        self.report: Report = report if order.rank == 0 else lambda reading: report(Alive())
        # Twice the supervisor's limit, so that it is the one to notice a hang and say what to do.
        self.timeout = timedelta(seconds=2 * order.timeout_seconds)
        store = next(rendezvous(order.rendezvous, order.rank, order.ranks, timeout=self.timeout))[0]
        store.set_timeout(self.timeout)
        self.store = PrefixStore(f"calibrate{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
        self.everyone = Team(self.store, "everyone", order.rank, order.ranks)
        nodes = accumulate(local_rank == 0 for local_rank in self.everyone.exchange(order.local_rank))
        self.node_sizes = tuple(Counter(nodes).values())
        if devices.place().type == "cuda":
            torch.cuda.set_device(devices.place())
        dist.init_process_group(
            self.backend, store=self.store, rank=order.rank, world_size=order.ranks, timeout=self.timeout
        )
        self.groups: dict[int, Any] = {order.ranks: None}
        # Room for the buffers, and as much again for NCCL's own.
        fits = largest_that_fits(lambda size: devices.floats(4 * size), self.effort)
        self.largest = min(self.everyone.exchange(fits))
        if self.largest < self.effort.sizes[-1]:
            self.report(Note(f"Memory was short, so collectives end at {format_bytes(self.largest)}."))
        torch.cuda.empty_cache()
        self.whole, self.other = devices.floats(self.largest), devices.floats(self.largest)
        self.token = devices.floats(4)

    def probes(self) -> list[Probe]:
        rings: list[Probe] = []
        direct: list[Probe] = []
        for ranks, nodes in placements(self.node_sizes):
            for op in operations(self.backend, self.devices.is_gpu, nodes):
                probe = f"{op} on {ranks} ranks", partial(self.curve, op, ranks, nodes)
                (rings if op in RINGS else direct).append(probe)
        # A failure ends the stage, and these open new connections between pairs, so they come last.
        return [
            *rings,
            ("compute under an allreduce", self.overlap),
            ("DDP's self-check", self.train),
            *direct,
        ]

    def line_up(self, group: Any = None) -> None:
        """A barrier on the stream; dist.barrier would make the host wait too."""
        dist.all_reduce(self.token, group=group)

    def curve(self, op: Operation, ranks: int, nodes: int) -> None:
        if ranks not in self.groups:  # every rank has to make this call, member or not
            self.groups[ranks] = dist.new_group(list(range(ranks)), timeout=self.timeout)
        group = self.groups[ranks]
        name = next(spelling for spelling in _FUNCTIONS[op] if hasattr(dist, spelling))

        def timer_at(size: int) -> Timer:
            call = _call(op, name, self.whole[: size // 4], self.other[: size // 4], ranks, group)
            launching, line_up = _SEND_LAUNCH_SECONDS * (op == "send"), partial(self.line_up, group)
            return lambda calls: self.devices.queued_seconds(call, calls, line_up, calls * launching)

        if self.order.rank < ranks:
            team = Team(self.store, f"{op}{ranks}", self.order.rank, ranks)
            for sample in sweep(timer_at, self.effort, self.largest, ranks, team.slowest):
                self.report(Point(op, ranks, nodes, self.backend, f"distributed.{name}", sample))
        self.everyone.exchange(None)

    def overlap(self) -> None:
        allreduce = partial(dist.all_reduce, self.whole[: _BUCKET_BYTES[self.backend] // 4])
        layer, slowest = mixed_layer(self.devices), self.everyone.slowest
        lost = overlap_slowdown(self.devices, self.effort, layer, allreduce, self.line_up, slowest)
        self.report(Figure("overlap_slowdown", lost))

    def train(self) -> None:
        seconds = self.everyone.slowest([train_ranks(self.devices, self.effort)])[0]
        self.report(Trained("ddp", self.node_sizes, seconds, self.backend))


def measure_ranks(order: Order, devices: Devices, report: Report) -> None:
    ranks = RankProbes(order, devices, report)
    run_probes(ranks.probes(), report, independent=False)
    devices.wait()
    ranks.everyone.leave()
