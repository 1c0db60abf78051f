"""One training process: its main thread and GPUs, and the calls that it makes on them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property, lru_cache

import simpy

from emulator.costs.split import Loads
from emulator.hardware.interconnect import Interconnect
from emulator.hardware.machine import Machine, Traffic
from emulator.hardware.mesh import Placement
from emulator.hardware.names import bus_factor
from emulator.sim.device import Device, IdleDevice
from emulator.sim.ledger import Account, Ledger
from emulator.sim.periods import Lap
from emulator.sim.resources import Claims
from emulator.sim.timeline import Span
from emulator.sim.world import IdleThread, Mark, Process, Stream, Thread, World
from emulator.strategies.job import Job

TO_HOST = "to host"


def expected_maximum(count: int) -> float:
    """Gives that of `count` standard normal draws, by Blom's rank formula with Tukey's lambda for the quantile."""
    rank = (count - 0.375) / (count + 0.25)
    return float(4.91 * (rank**0.14 - (1 - rank) ** 0.14))


def _exchange(machine: Machine) -> tuple[float, str] | None:
    if (reference := machine.recorded.reference) is None:
        return None
    if machine.gpus == 1:
        return 0.0, "link"
    traffic = machine.traffic(reference.op, reference.bytes, machine.nodes.everyone)
    return traffic.seconds / reference.seconds, traffic.resource


class Host:
    """The threads, GPUs and queues of one process. They outlast any one job: a live run plays many on them."""

    def __init__(
        self, world: World, index: int = 0, name: str = "", memory_only: bool = False, depth: float = math.inf
    ) -> None:
        """With a `depth`, it plays only so many blocks of each run of like ones, or merges their buckets."""
        self.world, self.index, self.name = world, index, name
        self.memory_only, self.depth = memory_only, depth
        self.main = (IdleThread if memory_only else Thread)(world, f"main thread{name}")
        self.devices: list[Device] = []
        self.ledgers: list[Ledger] = []
        self.queues: dict[str, Stream] = {}
        self.block_laps: list[tuple[list[Lap], int]] = []
        """For each pass through a run of blocks: when it got past each, and how many it left out."""
        self.laps: dict[tuple[int, str, int], Lap] = {}
        """By step, kind of pass and micro-batch: when the first stage got past that."""
        self.idle: list[tuple[float, float]] = []
        """The stretches in which it waited for a pipeline's other ranks."""

    def use(self, job: Job, count: int, slowest: int) -> list[Device]:
        """Gives the first `count` GPUs, at the job's speeds. Every step waits for the GPU that is slowest in it."""
        machine = job.machine
        device_kind, ledger_kind = (IdleDevice, Account) if self.memory_only else (Device, Ledger)
        for index in range(len(self.devices), count):
            name = f"GPU {self.index + index}"
            self.devices.append(device_kind(self.world, name, synchronous=job.workload.gpu.is_cpu))
            self.ledgers.append(ledger_kind())
        self.main.factor = machine.host_factor
        for device in self.devices:
            device.factor, device.exchange = machine.device_factor, _exchange(machine)
        if machine.gpus > 1:
            last = job.pipeline.ranks == 1 or self.index + job.mesh.stride("pipeline") == machine.gpus
            # A pipeline's one slow GPU is taken to be in the stage that has the head.
            lag = 1 + machine.jitter * expected_maximum(machine.gpus)
            self.devices[slowest].factor *= (machine.slow_gpu if last else 1.0) * lag
        return self.devices[:count]

    def queue(self, name: str) -> Stream:
        """Gives the stream of a process group, or of copies."""
        if name not in self.queues:
            self.queues[name] = Stream(self.world, f"link {name}{self.name}")
        return self.queues[name]

    def note_lap(self, kind: str, micro_batch: int) -> None:
        streams: list[Device | Stream] = [*self.devices, *self.queues.values()]
        queued = (self.main.last, *[span for stream in streams for span in stream.mark])
        self.laps[self.world.step, kind, micro_batch] = Lap.of(self.main, queued)

    def busy_seconds(self, begin: float, end: float) -> float:
        inside = [(start, stop) for start, stop in self.idle if start < end and stop > begin]
        return end - begin - sum([min(stop, end) - max(start, begin) for start, stop in inside])


@lru_cache(maxsize=256)
def _sharing_first_uplink(interconnect: Interconnect, gpus: int) -> int:
    routes = [set(interconnect.host_copy(device, 1.0, True).route) for device in range(min(gpus, 64))]
    return max(1, sum(bool(route & routes[0]) for route in routes))


class Calls:
    """What a process can ask of PyTorch under one job. Ranks that are alike have one process stand for them all."""

    def __init__(self, job: Job, host: Host, devices: int = 1, slowest: int = 0) -> None:
        self.job, self.machine, self.host = job, job.machine, host
        self.world, self.main = host.world, host.main
        self.devices = host.use(job, devices, slowest)
        self.device, self.ledger = self.devices[0], host.ledgers[0]
        self._priced: dict[tuple[str, str, float, Placement], tuple[str, float, Claims]] = {}

    def launches(self, name: str) -> float:
        """Gives the host time of the constant `NAME_launches`, which is in units of one operator's launch."""
        return self.machine.constants[f"{name}_launches"] * self.job.workload.launch_seconds

    @cached_property
    def collective_launch(self) -> float:
        return self.launches("collective")

    def synchronize(self) -> Process:
        yield from self.main.wait(*(span for device in self.devices for span in device.mark))

    def end_phase(self) -> Iterable[simpy.Event]:
        return self.synchronize() if self.job.habits.sync == "phase" else ()

    def stream_kernel(
        self, phase: str, name: str, moved_bytes: float, kernels: int = 1, after: Mark = ()
    ) -> Span:
        """Queues element-wise kernels whose launch has been paid for."""
        seconds = self.job.workload.stream_seconds(moved_bytes, kernels)
        return self.device.kernel(phase, name, seconds, self.main.last, *after)

    def links(self, route: tuple[str, ...]) -> Claims:
        return self.device.claims((link, 1.0) for link in route)

    def upload(self, phase: str, device: int, size: float, pinned: bool) -> Process:
        """A pinned copy runs on a side stream. A pageable one queues behind the GPU's work and blocks."""
        gpu, copy = self.devices[device], self.machine.interconnect.host_copy(device, size, pinned)
        yield self.main.spend(phase, "copy input", self.job.workload.launch_seconds)
        stream, name = gpu.stream("copies") if pinned else gpu.main, f"host to {gpu.name}"
        seconds, claims = copy.seconds * self._uplink_factor(), self.links(copy.route)
        work = stream.run(phase, "link", name, seconds, (self.main.last,), claims, size, f"link {name}")
        if pinned:
            gpu.main.wait(work)
        else:
            yield from self.main.wait(work)

    def collective(
        self, phase: str, op: str, size: float, group: Placement, queue: Stream, after: Mark = ()
    ) -> None:
        """Queues a collective behind `after`, by default behind the compute queued so far."""
        if self.host.memory_only:
            return
        self.main.pay()
        launch = self.main.book(phase, f"launch {op}", self.collective_launch)
        resource, seconds, claims = self.priced(phase, op, size, group)
        queue.run(phase, resource, op, seconds, (launch, *(after or self.device.main.mark)), claims, size)

    def priced(self, phase: str, op: str, size: float, group: Placement) -> tuple[str, float, Claims]:
        """Gives a collective's resource, its seconds and its claims, of which the last is on the multiprocessors."""
        if (priced := self._priced.get(key := (phase, op, size, group))) is None:
            traffic, loads = self.traffic(op, size, group)
            seconds = traffic.seconds * dict(self.machine.recorded.traffic).get(phase, 1.0)
            claims = (*self.device.claims(loads), (self.device.multiprocessors, traffic.slowdown))
            priced = self._priced[key] = traffic.resource, seconds, claims
        return priced

    def traffic(self, op: str, size: float, group: Placement) -> tuple[Traffic, Loads]:
        """Gives a collective with the links that it loads. PCIe lanes count where offloading uses them too."""
        machine, traffic = self.machine, self.machine.traffic(op, size, group)
        loads = {"node": traffic.link_load, "adapters": traffic.network_load, "uplinks": traffic.uplink_load}
        if self.job.habits.offloads and traffic.seconds:
            peer = machine.interconnect.peer_copy(0, machine.node_gpus - 1, size)
            share = 1.0 if any("PCIe" in link for link in peer.route) else (group.nodes > 1) / group.largest
            copy = machine.interconnect.host_copy(0, size * bus_factor(op, group.ranks), True)
            loads |= dict.fromkeys((*copy.route, TO_HOST), min(1.0, share * copy.seconds / traffic.seconds))
        return traffic, tuple((link, load) for link, load in loads.items() if load)

    def over_pcie(self, phase: str, name: str, size: float, *after: Span) -> Span:
        """Copies offloaded state, which is pinned, on a side stream. Each direction has lanes of its own."""
        copy = self.machine.interconnect.host_copy(0, size, True)
        claims, after = self.links((name,) if name == TO_HOST else copy.route), (self.main.last, *after)
        seconds = copy.seconds * self._uplink_factor()
        return self.host.queue(name).run(phase, "link", name, seconds, after, claims, size)

    def _uplink_factor(self) -> float:
        """The other ranks behind this one's PCIe switch copy at the same moment."""
        processes = 1 if self.job.one_process else self.machine.node_gpus
        return _sharing_first_uplink(self.machine.interconnect, processes) * self.machine.upload_factor
