"""`torch.cuda` and `torch.accelerator` as a script sees them. PyTorch's own code sees the real ones."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from emulator.live.clock import Clock
from emulator.live.emulation import Emulation
from emulator.live.summary import NotEmulatedError, refusal
from emulator.sim.timeline import latest
from emulator.sim.world import Mark

_CAPABILITIES = {
    **{"kepler": (3, 7), "maxwell": (5, 2), "pascal": (6, 0), "volta": (7, 0), "turing": (7, 5)},
    **{"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0)},
    **{"cdna2": (9, 0), "cdna3": (9, 4), "cdna4": (9, 5)},
}
"""Each is that of its generation's data-centre part."""
_WITHOUT_EFFECT = (
    *("init", "empty_cache", "ipc_collect", "manual_seed", "manual_seed_all", "seed", "seed_all"),
    *("set_rng_state", "set_rng_state_all", "set_stream", "reset_accumulated_memory_stats"),
)
_REAL = frozenset({"amp", "OutOfMemoryError", "CudaError", "has_half", "has_magma"})


def _nothing(*_: object, **__: object) -> None:
    return None


@contextmanager
def _no_context(*_: object, **__: object) -> Iterator[None]:
    yield


def _streams(clock: Clock) -> dict[str, Any]:
    """There is one queue of work, which every stream stands for."""

    class Event:
        def __init__(self, *_: object, **__: object) -> None:
            self._mark: Mark = (clock.playback.world.origin,)

        def record(self, stream: object = None) -> None:
            with clock.playing():
                self._mark = clock.playback.mark

        def synchronize(self) -> None:
            clock.synchronize(self._mark)

        def query(self) -> bool:
            with clock.playing():
                return latest(self._mark).end <= clock.playback.now

        def elapsed_time(self, end_event: Event) -> float:
            clock.synchronize(self._mark + end_event._mark)
            return (latest(end_event._mark).end - latest(self._mark).end) * 1e3

        wait = _nothing

    class Stream(nullcontext[None]):
        def __init__(self, *_: object, **__: object) -> None:
            super().__init__()

        def synchronize(self) -> None:
            clock.synchronize()

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record()
            return event

        wait_stream = wait_event = _nothing

    return {"Event": Event, "Stream": Stream, "current_stream": Stream, "default_stream": Stream}


def _memory(emulation: Emulation) -> dict[str, Any]:
    def allocated(device: Any = None) -> int:
        """Counts what is held between steps. DataParallel keeps nothing on the other GPUs."""
        holds = emulation.device_index(device) == 0 or not emulation.strategy.one_process
        return round(sum(model.resident for model in emulation.models.values())) * holds

    def peak(device: Any = None) -> int:
        index = emulation.device_index(device)
        return max([allocated(device), *map(round, emulation.peak_bytes()[index : index + 1])])

    def reset(device: Any = None) -> None:
        index = emulation.device_index(device)
        for model in emulation.models.values():
            model.memory = [0.0 if at == index else held for at, held in enumerate(model.memory)]

    total = emulation.gpu.memory_bytes
    return {
        "memory_allocated": allocated,
        **dict.fromkeys(("max_memory_allocated", "memory_reserved", "max_memory_reserved"), peak),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset),
        "mem_get_info": lambda device=None: (max(total - peak(device), 0), total),
    }


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotEmulatedError(f"torch.cuda.get_device_properties().{name}")


def _stand_ins(emulation: Emulation) -> dict[str, Any]:
    gpu, current = emulation.gpu, [0]
    major, minor = _CAPABILITIES.get(gpu.generation, (0, 0))
    name = f"{gpu.label} (emulated)"
    properties = _Properties(name=name, total_memory=gpu.memory_bytes, major=major, minor=minor)

    def set_device(device: Any) -> None:
        current[0] = emulation.device_index(device)

    def about(value: object) -> Callable[..., object]:
        return lambda device=None: (emulation.device_index(device), value)[1]

    return {
        **dict.fromkeys(_WITHOUT_EFFECT, _nothing),
        **dict.fromkeys(("device", "device_of", "stream"), _no_context),
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *_, **__: gpu.bf16,
        "is_tf32_supported": lambda: bool(gpu.tf32_flops),
        "device_count": lambda: emulation.local_gpus,
        "current_device": lambda: current[0],
        "set_device": set_device,
        "get_device_name": about(name),
        "get_device_capability": about((major, minor)),
        "get_device_properties": about(properties),
        "synchronize": lambda device=None: emulation.clock.synchronize(),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * emulation.local_gpus,
        "nvtx": SimpleNamespace(range_push=_nothing, range_pop=_nothing, mark=_nothing, range=_no_context),
        **_streams(emulation.clock),
        **_memory(emulation),
    }


class _Submodule:
    def __init__(self, module: ModuleType, stand_ins: dict[str, Any]) -> None:
        self.__module, self.__stand_ins = module, stand_ins

    def __getattr__(self, name: str) -> Any:
        return _seen(self.__module.__name__, name, getattr(self.__module, name), self.__stand_ins)


def _seen(home: str, name: str, real: Any, stand_ins: dict[str, Any]) -> Any:
    """Only using a missing part is an error: libraries name many that they never call."""
    if name.startswith("_") or name in _REAL:
        return real
    if name in stand_ins:
        return stand_ins[name]
    if isinstance(real, ModuleType):
        return _Submodule(real, stand_ins if name in ("memory", "random", "streams") else {})
    if isinstance(real, type):
        return type(name, (), {"__init__": refusal(f"{home}.{name}"), "__module__": home})
    return refusal(f"{home}.{name}") if callable(real) else real


def _disguise(stack: ExitStack, module: ModuleType, stand_ins: dict[str, Any]) -> None:
    class Disguise(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            real = super().__getattribute__(name)
            asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            # autocast asks this one, to decide whether to refuse bf16.
            if asker in ("torch", "emulator", "importlib") and name != "is_bf16_supported":
                return real
            return _seen(super().__getattribute__("__name__"), name, real, stand_ins)

    stack.callback(setattr, module, "__class__", type(module))
    module.__class__ = Disguise


def emulate_cuda(stack: ExitStack, emulation: Emulation) -> None:
    cuda = _stand_ins(emulation)
    accelerator = cuda | {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "device_index": _no_context,
        **dict.fromkeys(("current_device_index", "current_device_idx"), cuda["current_device"]),
        **dict.fromkeys(("set_device_index", "set_device_idx"), cuda["set_device"]),
    }
    _disguise(stack, torch.cuda, cuda)
    if hasattr(torch, "accelerator"):
        _disguise(stack, torch.accelerator, accelerator)
