"""Runs PyTorch's real nn.DataParallel on stand-in devices that all live on the CPU.

    with stand_in_gpus(4) as gpus:
        nn.DataParallel(model)(batch).sum().backward()
    gpus.transfers  # in the order of issue

Only the calls that need CUDA are replaced: `comm.scatter`, `gather`, `broadcast`, `broadcast_coalesced` and
`reduce_add`, and the accelerator queries. Scattering nested arguments, `replicate`, the threads of `parallel_apply`,
the autograd functions and the grouping of reduces are PyTorch's own. The grouping of broadcasts is C++ that needs
CUDA, so it comes from c10d's bucket assignment, which follows the same rule as `take_tensors`.

A tensor does not know its stand-in device: the i-th piece of a call is taken to be on device i.
Backward runs on the calling thread, since autograd has no thread per CPU device.
"""

import contextlib
import importlib
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import torch.cuda.comm
import torch.distributed
from torch.nn.parallel import _functions, comm

# The package exports functions under the names of these modules.
_data_parallel = importlib.import_module("torch.nn.parallel.data_parallel")
_parallel_apply = importlib.import_module("torch.nn.parallel.parallel_apply")


@dataclass(frozen=True)
class Transfer:
    op: str
    """scatter, gather, broadcast or reduce."""
    sizes: tuple[int, ...]
    """Bytes of each device's piece, device 0's included. A broadcast or a reduce has the same size on each."""


class StandInGpus:
    def __init__(self, count):
        self.count = count
        self.transfers = []
        self._thread = threading.local()

    def sizes(self, op):
        """Device 0's bytes in each transfer of one kind."""
        return [each.sizes[0] for each in self.transfers if each.op == op]

    def current_device(self):
        """The device whose replica this thread is running; 0 outside a replica."""
        return getattr(self._thread, "device", 0)

    @contextlib.contextmanager
    def on_device(self, device):
        before, self._thread.device = self.current_device(), device
        try:
            yield
        finally:
            self._thread.device = before

    def scatter(self, tensor, devices=None, chunk_sizes=None, dim=0, streams=None):
        pieces = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
        self._log("scatter", pieces)
        return tuple(piece.clone() for piece in pieces)

    def gather(self, tensors, dim=0, destination=None):
        self._log("gather", tensors)
        return torch.cat(list(tensors), dim)

    def broadcast(self, tensor, devices):
        self._log("broadcast", [tensor] * len(devices))
        return (tensor, *(tensor.clone() for _ in devices[1:]))

    def broadcast_coalesced(self, tensors, devices, buffer_size=10 * 2**20):
        tensors = list(tensors)
        if tensors:
            groups, _ = torch.distributed._compute_bucket_assignment_by_size(tensors, [buffer_size])
            for group in groups:
                size = sum(tensors[index].nbytes for index in group)
                self.transfers.append(Transfer("broadcast", (size,) * len(devices)))
        return [tensors, *([tensor.detach().clone() for tensor in tensors] for _ in devices[1:])]

    def reduce_add(self, inputs, destination=None):
        self._log("reduce", inputs)
        return sum(inputs[1:], inputs[0])

    def _log(self, op, pieces):
        self.transfers.append(Transfer(op, tuple(piece.nbytes for piece in pieces)))


class _Overlay:
    """A module with some of its names replaced, for one importer only."""

    def __init__(self, module, **names):
        self.__dict__.update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _all_but_device_checks(conditions):
    """Broadcast and Gather refuse CPU tensors with `all(i.device.type != "cpu" ...)`."""
    return "device" in conditions.gi_code.co_names or all(conditions)


def _torch_with(gpus):
    def no_stream(*_):
        return contextlib.nullcontext()

    queries = {"current_stream": no_stream, "is_available": lambda: True}
    accelerator = SimpleNamespace(
        current_accelerator=lambda: torch.device("cpu"), device_index=gpus.on_device, **queries
    )
    cuda = SimpleNamespace(device=gpus.on_device, stream=no_stream, **queries)  # what older releases ask
    return _Overlay(torch, accelerator=accelerator, cuda=cuda)


@contextlib.contextmanager
def stand_in_gpus(count):
    """Inside, nn.DataParallel(model) spreads a CPU model over `count` devices, or over its `device_ids`."""
    gpus = StandInGpus(count)
    construct = torch.nn.DataParallel.__init__

    def construct_with_devices(self, module, device_ids=None, output_device=None, dim=0):
        construct(self, module)
        self.device_ids = list(range(count) if device_ids is None else device_ids)
        self.output_device = self.device_ids[0] if output_device is None else output_device
        self.dim, self.src_device_obj = dim, torch.device("cpu")

    absent = SimpleNamespace(is_available=lambda: False)
    replacements = [
        (torch.nn.DataParallel, "__init__", construct_with_devices),
        (_data_parallel, "_get_available_device_type", lambda: None),
        (_parallel_apply, "torch", _torch_with(gpus)),
        (_functions, "torch", _Overlay(torch, accelerator=absent, cuda=absent)),
        (_functions, "all", _all_but_device_checks),
    ]
    for name in ("scatter", "gather", "broadcast", "broadcast_coalesced", "reduce_add"):
        replacements += [(module, name, getattr(gpus, name)) for module in (comm, torch.cuda.comm)]
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield gpus
