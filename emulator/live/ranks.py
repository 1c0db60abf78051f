"""A script that runs as several processes. This one is rank 0, and the simulator stands for the others."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import distributed, multiprocessing, nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from emulator.capture.operators import tensors_in
from emulator.capture.record.loop import Patch, install
from emulator.common.errors import InputError
from emulator.live.emulation import Emulation
from emulator.live.jobs import with_defaults
from emulator.live.summary import NotEmulatedError, refusal
from emulator.live.wrappers import ddp_fields
from emulator.scenario.parsing import parse_fields

_COLLECTIVES = {
    "all_reduce": "allreduce",
    "reduce": "reduce",
    "broadcast": "broadcast",
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single"), "allgather"),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), "reduce-scatter"),
    **dict.fromkeys(("all_to_all", "all_to_all_single"), "all-to-all"),
}
_ON_IN_DDP = ("require_backward_grad_sync", "require_forward_param_sync", "broadcast_buffers")
_SHARDED = "Wrap the model in DistributedDataParallel, and give --strategy fsdp."


class Ranks:
    def __init__(self, emulation: Emulation) -> None:
        self.emulation = emulation

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(patch.dict(os.environ))
        stack.callback(_leave_process_group)
        if not self.emulation.strategy.one_process:
            self._set_variables()
        ddp = DistributedDataParallel
        split = "Ask `predict` about a model that is split over GPUs."
        patches: list[Patch] = [
            (distributed, "init_process_group", self._process_group),
            (multiprocessing, "spawn", _spawn),
            (multiprocessing, "start_processes", refusal("start_processes", "In Lightning, use 'ddp'.")),
            (subprocess.Popen, "__init__", _without_other_ranks),
            (ddp, "__init__", self._new_ddp),
            (ddp, "__getstate__", lambda _, wrapper: {**vars(wrapper), "process_group": None}),
            (ddp, "__setstate__", lambda _, wrapper, state: wrapper.__dict__.update(state)),
            (ddp, "register_comm_hook", self._communication_hook),
            (ddp, "_set_static_graph", lambda *_: None),
            (ddp, "_get_ddp_logging_data", lambda _, __: {}),
            # Its exchanges come from the field sync_batchnorm.
            (nn.SyncBatchNorm, "forward", lambda _, layer, batch: _BatchNorm.forward(layer, batch)),
            (ddp, "join", lambda *_, **__: nullcontext()),
            (fsdp.FullyShardedDataParallel, "__init__", refusal("FullyShardedDataParallel", _SHARDED)),
            (fsdp, "fully_shard", refusal("fully_shard", _SHARDED)),
            (DeviceMesh, "__init__", refusal("DeviceMesh", f"{split} For FSDP: {_SHARDED}")),
            *((distributed, name, refusal(f"torch.distributed.{name}", split)) for name in ("send", "recv")),
            *((distributed, name, partial(self._collective, op)) for name, op in _COLLECTIVES.items()),
        ]
        install(stack, patches)

    def _set_variables(self) -> None:
        """Sets what torchrun would have set."""
        sizes = {"WORLD_SIZE": str(self.emulation.gpus), "LOCAL_WORLD_SIZE": str(self.emulation.local_gpus)}
        os.environ.update(sizes, RANK="0", LOCAL_RANK="0")

    def _need_ranks(self, name: str, ranks: int = -1) -> None:
        """The script decides the strategy unless the user has, and how many of the GPUs it uses."""
        emulation = self.emulation
        if emulation.strategy.one_process:
            if emulation.mode == "actual":
                raise NotEmulatedError(f"{name} under --mode actual", "Use --mode time.")
            if emulation.scenario.strategy:
                raise NotEmulatedError(f"{name} under --strategy dp", "Use --strategy ddp.")
            emulation.adopt(emulation.scenario.but(strategy="ddp"))
        if ranks > emulation.gpus:
            raise InputError(f"the script asks for {ranks} ranks. Give --gpus {ranks}.")
        if 0 < ranks < emulation.gpus:
            emulation.adopt(emulation.scenario_on(ranks))
        self._set_variables()

    def _process_group(self, original: Any, /, *args: Any, **options: Any) -> None:
        """Uses PyTorch's `fake` back end, whose collectives return at once and open no connection."""
        from torch.testing._internal.distributed.fake_pg import FakeStore

        world_size = args[3] if len(args) > 3 else options.get("world_size", -1)
        self._need_ranks("torch.distributed.init_process_group", world_size)
        original("fake", store=FakeStore(), rank=0, world_size=self.emulation.gpus)

    def _new_ddp(
        self, _: Any, wrapper: Any, module: nn.Module, device_ids: Any = None, *__: Any, **options: Any
    ) -> None:
        self._need_ranks("DistributedDataParallel")
        nn.Module.__init__(wrapper)
        wrapper.module = module
        vars(wrapper).update(  # what libraries read from it
            dict.fromkeys(("static_graph", "find_unused_parameters", "gradient_as_bucket_view"), False),
            **dict.fromkeys(_ON_IN_DDP, True),
            device_ids=device_ids,
            process_group=distributed.group.WORLD,
            reducer=SimpleNamespace(prepare_for_backward=len, _rebuild_buckets=bool),
        )
        own = parse_fields(ddp_fields(module, options))
        wrapper.emulated_scenario = with_defaults(self.emulation.scenario, own)

    def _communication_hook(self, _: Any, wrapper: Any, state: object, hook: Callable[..., object]) -> None:
        asked = wrapper.emulated_scenario
        if hook in (default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook):
            wrapper.emulated_scenario = asked.but(method=(*(asked.method or ()), "compress-gradients"))
        elif hook is not default_hooks.allreduce_hook:
            fix = "Leave it out, or use fp16_compress_hook or bf16_compress_hook."
            raise NotEmulatedError("This communication hook", fix)

    def _collective(self, op: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its size is that of the largest argument, as nccl-tests counts."""
        arguments = (*args, *kwargs.values())
        size = max(sum(tensor.nbytes for tensor in tensors_in([argument])) for argument in arguments)
        group = next((given for given in arguments if isinstance(given, distributed.ProcessGroup)), None)
        self.emulation.collective(op, size, distributed.get_world_size(group))
        with self.emulation.clock:
            return original(*args, **kwargs)


def _spawn(_: Any, fn: Callable[..., object], args: tuple[Any, ...] = (), *__: Any, **___: Any) -> None:
    fn(0, *args)


def _leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _without_other_ranks(original: Any, process: Any, args: Any, *rest: Any, **options: Any) -> None:
    """Lightning starts the script again for each further rank. It gets processes that end at once."""
    other_rank = (options.get("env") or {}).get("LOCAL_RANK", "0") != "0" and not options.get("shell")
    original(process, [sys.executable, "-I", "-S", "-c", ""] if other_rank else args, *rest, **options)
