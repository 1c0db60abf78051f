"""Times the transfers of one process on several GPUs, through the calls that nn.DataParallel makes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import permutations

from torch.nn.parallel import comm, gather, scatter

from emulator.calibrate.curves import rounded
from emulator.calibrate.probe.devices import Devices, has_nccl
from emulator.calibrate.probe.readings import Effort, Pair, Point, Report, doublings
from emulator.calibrate.probe.timing import Probe, Timer, sweep, take_sample
from emulator.common.text import plural
from emulator.common.units import MIB
from emulator.hardware.calibration import Operation

_PAIR_BYTES = 64 * MIB


def _from_host(pinned: bool, devices: Devices, size: int) -> Timer:
    """Scatter.forward copies on side streams, and a pageable copy holds the host: events would miss both."""
    batch = devices.host_floats(size, pinned)
    if len(devices.ids) == 1:
        target = devices.floats(size)
        return partial(devices.total_seconds, lambda: target.copy_(batch, non_blocking=pinned))
    return partial(devices.total_seconds, lambda: scatter(batch, devices.ids))


def _scatter(devices: Devices, size: int) -> Timer:
    batch = devices.floats(size)
    return partial(devices.queued_seconds, lambda: scatter(batch, devices.ids))


def _gather(devices: Devices, size: int) -> Timer:
    count = len(devices.ids)
    parts = [devices.floats(size // count, index) for index in range(count)]
    return partial(devices.queued_seconds, lambda: gather(parts, devices.ids[0]))


def _broadcast(devices: Devices, size: int) -> Timer:
    """What broadcast_coalesced does with each flattened group."""
    group = devices.floats(size)
    return partial(devices.queued_seconds, lambda: comm.broadcast(group, devices.ids))


def _reduce(devices: Devices, size: int) -> Timer:
    """What reduce_add_coalesced does with each flattened group."""
    groups = [devices.floats(size, index) for index in range(len(devices.ids))]
    return partial(devices.queued_seconds, lambda: comm.reduce_add(groups, devices.ids[0]))


def _peer_copies(devices: Devices, size: int) -> Timer:
    """Each GPU of the first half copies `size` bytes to its counterpart in the second, all at once."""
    half = len(devices.ids) // 2
    pairs = [(devices.floats(size, index), devices.floats(size, half + index)) for index in range(half)]
    return partial(
        devices.queued_seconds, lambda: [target.copy_(source, non_blocking=True) for source, target in pairs]
    )


_Builder = Callable[[Devices, int], Timer]
_ON_ONE: dict[Operation, tuple[_Builder, str]] = {
    "copy-pinned": (partial(_from_host, True), "Tensor.copy_"),
    "copy-pageable": (partial(_from_host, False), "Tensor.copy_"),
}
_ON_SEVERAL: dict[Operation, tuple[_Builder, str]] = {
    "broadcast": (_broadcast, "nn.parallel.comm.broadcast"),
    "reduce": (_reduce, "nn.parallel.comm.reduce_add"),
    "scatter": (_scatter, "nn.parallel.scatter"),
    "gather": (_gather, "nn.parallel.gather"),
    "scatter-pinned": (partial(_from_host, True), "nn.parallel.scatter"),
    "scatter-pageable": (partial(_from_host, False), "nn.parallel.scatter"),
    "copy-peer": (_peer_copies, "Tensor.copy_, from each GPU of the first half to one of the second"),
}


def link_probes(devices: Devices, effort: Effort, report: Report) -> list[Probe]:
    def curve(op: Operation, count: int, build: _Builder, source: str) -> None:
        timer_at = partial(build, devices.only(devices.ids[:count]))
        for sample in sweep(timer_at, effort, effort.sizes[-1], count):
            report(Point(op, count, 1, devices.backend, source, sample))

    def every_pair() -> None:
        size = min(_PAIR_BYTES, effort.sizes[-1])
        for source, target in permutations(devices.ids, 2):
            pair = devices.only((source, target))
            short, long = (take_sample(_peer_copies(pair, sent), effort).seconds for sent in (4, size))
            report(Pair(source, target, rounded(short, 3), rounded(size / max(long - short, long / 2), 4)))

    total = len(devices.ids)
    wanted: list[tuple[Operation, int, tuple[_Builder, str]]] = [
        (op, count, how)
        for count in (1, *doublings(total))
        for op, how in (_ON_SEVERAL if count > 1 else _ON_ONE).items()
        if op != "copy-peer" or count % 2 == 0
    ]
    if not has_nccl():
        # comm.py then copies to or from each GPU in turn. No ring predicts that, so every count is measured.
        skipped = sorted(set(range(2, total)) - set(doublings(total)))
        wanted += [(op, count, _ON_SEVERAL[op]) for count in skipped for op in ("broadcast", "reduce")]
    probes: list[Probe] = [
        (f"{op} on {plural(count, 'GPU')}", partial(curve, op, count, *how)) for op, count, how in wanted
    ]
    return [*probes, ("copies between each pair of GPUs", every_pair)] if total > 1 else probes
