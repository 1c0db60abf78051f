"""Watches PyTorch's dispatcher, and writes down one step's operators, storages and modules."""

from __future__ import annotations

import bisect
import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from emulator.capture.operators import OperatorWork, describe, tensors_in
from emulator.costs.lifetimes import SAVED_INPUT
from emulator.trace import schema
from emulator.trace.schema import (
    Dtype,
    Family,
    Kind,
    Module,
    Parameter,
    Phase,
    Primitive,
    Role,
    Tensor,
    Trace,
)
from emulator.transforms.editor import swapped

_FLOATS: dict[torch.dtype, Dtype] = {
    **{torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"},
    torch.bool: "bool",
}
_BY_SIZE: dict[int, Dtype] = {1: "int8", 2: "int16", 4: "int32"}
# Autograd detaches the tensors that it saves only because a mode is watching.
UNSEEN = ("aten::detach", "aten::lift_fresh", "prim::", "profiler::")


class Tracer(TorchDispatchMode):
    """Use as `with tracer.watching(): ...`, moving `phase` on as the step goes."""

    def __init__(self, model: nn.Module) -> None:
        TorchDispatchMode.__init__(self)
        self.model = model
        self.phase: Phase = "forward"
        self.tensors: list[Tensor] = []
        self.primitives: list[Primitive] = []
        # A weak reference frees the memory but keeps the storage's address from being used again.
        self._storages: dict[StorageWeakRef, int] = {}
        self.paths = {id(module): path for path, module in model.named_modules()}
        self._layers: list[str] = []
        self._module_calls = 0
        self._node_numbers: list[int] = []
        self._node_makers: list[int] = []
        self._forward: dict[Hashable, int] = {}
        self._gradients: dict[str, int] = {}
        self._gathered: dict[int | None, tuple[int, ...]] = {}
        self._same: dict[int, int] = {}
        self._parameters = {name: self._own(weight, "parameter") for name, weight in model.named_parameters()}
        self._buffers = {name: self._own(buffer, "buffer") for name, buffer in model.named_buffers()}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            # Global hooks, as those on a module would be copied and pickled with it.
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    hook = partial(self._accumulated, name)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.name.startswith(UNSEEN):
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        for work in describe(operator, args, kwargs, result):
            self.add(work)
        return result

    def add(self, work: OperatorWork, layer: str | None = None) -> None:
        reads, writes = self._touched(work.reads, work.kind), self._touched(work.writes)
        whole = sum(self.tensors[tensor].elements for tensor in (*reads, *writes))
        moved = sum(reads.values()) + sum(writes.values()) if work.elements is None else work.elements
        # FLOPs and elements share one scale, so arithmetic keeps to whole tensors unless that is far off.
        partly = work.kind != "view" and (moved < whole / 2 if work.flops else moved != whole)
        partner = self._partner(self._original(work, layer, (*reads, *writes)))
        if layer is None and self._layers:
            layer = self._layers[-1]
        elif layer is None:
            layer = "" if partner is None else self.primitives[partner].layer
        self.primitives.append(
            Primitive(
                id=len(self.primitives),
                name=work.name,
                kind=work.kind,
                phase=self.phase,
                layer=layer,
                reads=tuple(reads),
                writes=tuple(writes),
                partner=partner,
                flops=float(work.flops),
                elements=float(moved) if partly else None,
                convolution=work.convolution,
                strided=work.strided,
                masked=work.masked,
                dropout=work.dropout,
                launches=work.launches,
                module_calls=self._module_calls,
            )
        )
        self._module_calls = 0
        self._hold_gathered(self.primitives[-1])

    def _hold_gathered(self, row: Primitive) -> None:
        """GatherBackward0 saves the whole tensor that was picked from, though it needs only its shape."""
        if row.name == "aten::gather":  # a checkpoint's second call replaces its first
            self._gathered[row.id if row.partner is None else row.partner] = row.reads[:1]
        elif row.name.startswith("aten::scatter_add") and row.partner in self._gathered:
            saved = self._gathered.pop(row.partner)
            held = Primitive(
                row.id + 1, SAVED_INPUT, "view", row.phase, row.layer, saved, partner=row.partner
            )
            self.primitives.append(held)

    def mark(self, value: object, role: Role) -> None:
        """Gives a role to the tensors in `value`, unless they have one."""
        for tensor in tensors_in(value):
            index = self._index(tensor, whole=False)
            known = self.tensors[index]
            if known.role == "activation":
                shape = tuple(tensor.shape) if tensor.numel() == known.elements else known.shape
                self.tensors[index] = replace(known, role=role, shape=shape)

    def trace(self, name: str, batch: int) -> Trace:
        trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        unused = trained - self._gradients.keys()
        parameters = (
            Parameter(path, tensor, self._gradients.get(path), unused=path in unused)
            for path, tensor in self._parameters.items()
        )
        return Trace(
            format=schema.FORMAT,
            version=schema.VERSION,
            name=name,
            origin="captured",
            family=self._family(),
            batch=batch,
            modules=tuple(Module(path, type(module).__name__) for path, module in self.model.named_modules()),
            parameters=tuple(parameters),
            buffers=tuple(Parameter(path, tensor) for path, tensor in self._buffers.items()),
            tensors=tuple(self.tensors),
            primitives=tuple(swapped(primitive, self._same) for primitive in self.primitives),
            versions={"torch": str(torch.__version__).partition("+")[0]},
        )

    def _family(self) -> Family:
        kinds = {primitive.kind for primitive in self.primitives}
        cells = any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in self.model.modules())
        if "recurrent" in kinds or cells:
            return "rnn"
        scores = any(p.kind == "softmax" and "log" not in p.name for p in self.primitives)
        if "attention" in kinds or (scores and any(p.name == "aten::bmm" for p in self.primitives)):
            return "transformer"
        return "cnn" if "convolution" in kinds else "mlp"

    def _enter(self, module: nn.Module, *_: object) -> None:
        if id(module) in self.paths:
            self._layers.append(self.paths[id(module)])
            self._module_calls += 1

    def _leave(self, module: nn.Module, *_: object) -> None:
        if id(module) in self.paths:
            del self._layers[-1:]

    def _accumulated(self, name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self.is_gradient(name, parameter.grad)
            self.add(OperatorWork("AccumulateGrad", "accumulate"), name.rpartition(".")[0])
            gradient = (self._gradients[name],)
            self.primitives[-1] = replace(self.primitives[-1], reads=gradient, writes=gradient)

    def is_gradient(self, name: str, tensor: torch.Tensor | None) -> None:
        """A parameter has one gradient in the trace, however many tensors hold it in turn."""
        if tensor is None:
            return
        parameter = self.tensors[self._parameters[name]]
        if name not in self._gradients:
            self._gradients[name] = len(self.tensors)
            self.tensors.append(replace(parameter, role="gradient"))
        index = self._index(tensor)
        if self.tensors[index].role == "activation" and self.tensors[index].elements == parameter.elements:
            self._same.setdefault(index, self._gradients[name])

    def _original(self, work: OperatorWork, layer: str | None, tensors: tuple[int, ...]) -> int | None:
        """The forward primitive that a checkpoint is repeating."""
        like = (work.name, work.flops, *(self.tensors[tensor].elements for tensor in tensors))
        keys = ((like, layer or tuple(self._layers[-1:])), like, work.name)
        if torch._C._current_autograd_node() is None:
            self._forward.update(dict.fromkeys(keys, len(self.primitives)))
        elif torch.is_grad_enabled() or self._layers:  # neither is so in an ordinary backward
            return next((self._forward[key] for key in keys if key in self._forward), None)
        return None

    def _partner(self, original: int | None) -> int | None:
        """Autograd numbers its nodes as it makes them, just before their operators run."""
        node = torch._C._current_autograd_node()
        if node is None or original is not None:
            number = torch._C._autograd._get_sequence_nr() - 1
            if not self._node_numbers or number > self._node_numbers[-1]:
                self._node_numbers.append(number)
                self._node_makers.append(len(self.primitives) if original is None else original)
            return original
        place = bisect.bisect_right(self._node_numbers, node._sequence_nr())
        return self._node_makers[place - 1] if place and "AccumulateGrad" not in node.name() else None

    def _own(self, tensor: torch.Tensor, role: Role) -> int:
        """A tensor of its own, even if it shares a flat buffer, as cuDNN's RNN weights do."""
        index = self._index(tensor)
        known = self.tensors[index]
        if known.role != "activation" or known.elements != tensor.numel():
            index = len(self.tensors)
            self.tensors.append(known)
        self.tensors[index] = replace(known, shape=tuple(tensor.shape), role=role)
        return index

    def _index(self, tensor: torch.Tensor, whole: bool = True) -> int:
        """Unless `whole`, a new storage is taken to hold only this tensor, as for a slice of a data set."""
        if tensor.is_sparse:
            tensor = tensor._values()
        storage = tensor.untyped_storage()
        index = self._storages.setdefault(StorageWeakRef(storage), len(self.tensors))
        if index == len(self.tensors):
            elements = storage.nbytes() // tensor.element_size()
            elements = elements if whole else min(elements, tensor.numel())
            shape = tuple(tensor.shape) if elements == tensor.numel() else (elements,)
            dtype = _FLOATS.get(tensor.dtype) or _BY_SIZE.get(tensor.element_size(), "int64")
            last = is_channels_last(tensor)
            self.tensors.append(Tensor(shape, dtype, layout="channels-last" if last else "contiguous"))
        return index

    def _touched(self, tensors: tuple[torch.Tensor, ...], read_by: Kind | None = None) -> dict[int, int]:
        """Elements touched in each storage; a broadcast dimension counts once."""
        touched: dict[int, int] = {}
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            if tensor.numel() and tensor.layout == torch.strided:
                if read_by == "view" and StorageWeakRef(tensor.untyped_storage()) not in self._storages:
                    continue
                index = self._index(tensor, whole=read_by is None)
                if read_by == "convolution" and is_channels_last(tensor):  # perhaps a view of NHWC rows
                    self.tensors[index] = replace(self.tensors[index], layout="channels-last")
                count = math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
                touched[index] = min(touched.get(index, 0) + count, self.tensors[index].elements)
        return touched


def is_channels_last(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def compacted(trace: Trace) -> Trace:
    """Drops the tensors that nothing refers to."""
    used = {i for primitive in trace.primitives for i in primitive.reads + primitive.writes}
    used |= {i for p in trace.parameters + trace.buffers for i in (p.tensor, p.gradient) if i is not None}
    used |= {i for i, tensor in enumerate(trace.tensors) if tensor.role == "input"}
    new = {old: index for index, old in enumerate(sorted(used))}

    def moved(entry: Parameter) -> Parameter:
        gradient = None if entry.gradient is None else new[entry.gradient]
        return replace(entry, tensor=new[entry.tensor], gradient=gradient)

    return replace(
        trace,
        tensors=tuple(trace.tensors[old] for old in new),
        parameters=tuple(map(moved, trace.parameters)),
        buffers=tuple(map(moved, trace.buffers)),
        primitives=tuple(swapped(primitive, new) for primitive in trace.primitives),
    )
