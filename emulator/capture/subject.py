"""A model to capture: a copy of it without weights, and the arguments to call it with at any size."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from emulator.capture.operators import tensors_in
from emulator.common.errors import InputError
from emulator.models.builtin import Traits
from emulator.trace.inputs import InputShape

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MOST_STRETCHED = 2**22
_BESIDE = re.compile("label|target|decoder_|_mask$")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Also inside dataclasses, and mappings such as a tokenizer's BatchEncoding."""

    def leaf(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return change(item)
        if isinstance(item, MutableMapping):
            item = copy.copy(item)
            item.update(map_tensors(change, dict(item)))
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = copy.copy(item)
            for part in dataclasses.fields(item):
                object.__setattr__(item, part.name, map_tensors(change, getattr(item, part.name)))
        return item

    return tree_map(leaf, value)


@dataclass(frozen=True)
class ModelCall:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(example: object) -> ModelCall:
        """From a tensor, a tuple of arguments or a dict of keyword arguments."""
        if isinstance(example, ModelCall):
            return example
        if isinstance(example, Mapping):
            return ModelCall((), dict(example))
        return ModelCall(tuple(example) if isinstance(example, tuple | list) else (example,))

    @property
    def main(self) -> torch.Tensor | None:
        """The first tensor with a batch dimension and something after it, or else the first with any.

        Keywords come in whatever order a collator made them, so labels and masks are put last.
        """
        named = [self.kwargs[key] for key in sorted(self.kwargs, key=lambda key: bool(_BESIDE.search(key)))]
        tensors = [tensor for tensor in tensors_in([self.args, named]) if tensor.dim() and tensor.numel()]
        return next((tensor for tensor in tensors if tensor.dim() > 1), tensors[0] if tensors else None)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> ModelCall:
        return ModelCall(*map_tensors(change, (self.args, self.kwargs)))

    def resized(self, old: InputShape, batch: int, shape: InputShape) -> ModelCall:
        """Dimensions that match the main tensor's batch, tokens or pixels follow them."""
        main = self.main
        assert main is not None

        def resize(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.dim() or tensor.shape[0] != main.shape[0]:
                return tensor
            dims = tuple(tensor.shape[1:])
            if dims == old.dims:
                dims = shape.dims
            elif old.kind == "sequence" and dims[:1] == old.dims:
                dims = shape.dims + dims[1:]
            elif old.kind == "image" and dims[1 - len(old.dims) :] == old.dims[1:]:
                dims = dims[: 1 - len(old.dims)] + shape.dims[1:]
            if (batch, *dims) == tensor.shape:
                return tensor
            if tensor.is_floating_point() or tensor.is_meta or not tensor.numel():
                return torch.empty((batch, *dims), dtype=tensor.dtype, device="meta")
            return _stretched(tensor, (batch, *dims))

        return self.map(resize)


def _stretched(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A mask keeps its padding and positions keep counting, since models choose their attention by them."""
    if math.prod(shape) > _MOST_STRETCHED or len(shape) != tensor.dim():
        return tensor.flatten()[0].expand(shape)
    has_rows = tensor.dim() > 1 and tensor.shape[-1] > 1
    counts = has_rows and tensor.dtype != torch.bool and (tensor.diff() == 1).all()
    for dim, size in enumerate(shape):
        places = torch.linspace(0, tensor.shape[dim] - 1, size, device=tensor.device).round().long()
        tensor = tensor.index_select(dim, places)
    positions = torch.arange(shape[-1], device=tensor.device).to(tensor.dtype)
    return tensor[..., :1] + positions if counts else tensor


@dataclass(frozen=True)
class Subject:
    name: str
    build: Callable[[InputShape], nn.Module]
    """The model on the meta device. It takes the input, since a vision transformer is built for one size."""
    call: Callable[[int, InputShape], ModelCall]
    input: InputShape | None = None
    batch: int | None = None
    warnings: tuple[str, ...] = ()
    """What the calls assume."""
    traits: Callable[[InputShape], Traits] = lambda _: Traits()
    repeats: bool = False
    """Whether one block may stand for those like it. A user's own block could do more than its arguments show."""
    autocast: torch.dtype | None = None
    fix: str = "Check --input. If its shapes depend on its data, use `trace record`."
    """What to tell the user if a call fails."""
    knows_masks: bool = False
    """Whether the calls hold images without padding, so that their masks are those of every batch."""
    patched: Callable[[nn.Module, Any], AbstractContextManager[None]] = lambda *_: nullcontext()
    """Changes the model that `build` gave, for the tracer that is about to watch it."""
    segments: bool = False
    """Whether its output scores classes for each pixel."""


def shape_of(tensor: torch.Tensor, model: nn.Module) -> InputShape:
    """One sample of a batch. Two dimensions are channels by time for a convolution, else tokens by width."""
    dims = tuple(tensor.shape[1:]) or (1,)
    if len(dims) == 1:
        return InputShape("features" if tensor.is_floating_point() else "sequence", dims)
    if len(dims) == 2 and not isinstance(_first_layer(model), nn.Conv1d):
        return InputShape("sequence", dims[:1])
    return InputShape("image", dims if len(dims) <= 4 else (*dims[:3], math.prod(dims[3:])))


def _first_layer(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if module._parameters and not module._modules), None)


def plain_call(batch: int, shape: InputShape) -> ModelCall:
    """One tensor: token ids for a sequence, else floats."""
    if shape.kind == "sequence":
        return ModelCall((torch.ones((), dtype=torch.int64).expand(batch, *shape.dims),))
    return ModelCall((torch.empty((batch, *shape.dims), device="meta"),))


def to_meta(tensor: torch.Tensor, floats: torch.dtype | None = torch.float32) -> torch.Tensor:
    """`floats` is the type for a floating-point tensor; None keeps its own."""
    dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _is_needed(hook: object) -> bool:
    """transformers' `enable_input_require_grads` is what lets gradients into a frozen, checkpointed model."""
    tracks_inputs = "require_grad" in getattr(hook, "__name__", "")
    if getattr(hook, "__module__", "") == "transformers.utils.output_capturing":  # collects hidden_states
        return True
    return tracks_inputs or type(hook).__module__.startswith("torch.nn.utils")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and torch.compile."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def weightless_copy(model: nn.Module, floats: torch.dtype | None = torch.float32) -> nn.Module:
    """A copy on the meta device, in training mode. No weight is read, and `model` is left as it was."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("a TorchScript module cannot be captured. Give the module that it was made from.")
    memo: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"the lazy parameter {name!r} has no shape yet. Run the model once first.")
        if type(parameter).__module__.startswith("bitsandbytes"):
            raise InputError(
                f"{name!r} is quantised. Capture the model unquantised and without adapters, and predict with "
                "--tuning qlora."
            )
        memo[id(parameter)] = nn.Parameter(to_meta(parameter, floats), parameter.requires_grad)
    for module in model.modules():
        held = [
            value for name, value in vars(module).items() if name[0] != "_" and not name.endswith("config")
        ]
        for tensor in tensors_in([module._buffers, held]):
            memo.setdefault(id(tensor), to_meta(tensor, floats))
        for hooks in (getattr(module, name) for name in _HOOKS):
            # PyTorch's own hooks compute weights (weight_norm, prune); a user's would be fed empty tensors.
            own = {k: v for k, v in hooks.items() if _is_needed(v)}
            memo[id(hooks)] = type(hooks)(copy.deepcopy(own))
    return _without_hub_kernels(copy.deepcopy(model, memo)).train()


def _without_hub_kernels(model: nn.Module) -> nn.Module:
    """`from_pretrained` turns them on. Then `train()` picks them anew for the device, and refuses the meta one."""
    for module in model.modules():
        if vars(module).get("_use_kernels"):
            vars(module)["_kernels_device"] = torch.device("cpu")
            module.use_kernels = False  # type: ignore[assignment]
    return model


def module_subject(model: nn.Module, example: object = None, name: str | None = None) -> Subject:
    model = unwrapped(model)
    name = name or type(model).__name__
    if example is None:
        return Subject(name, lambda _: weightless_copy(model, None), plain_call, _usual_input(model))
    call = ModelCall.of(example)
    if (main := call.main) is None:
        raise InputError("the example holds no batch. Give tensors whose first dimension is the batch.")
    shape = shape_of(main, model)
    return Subject(
        name, lambda _: weightless_copy(model, None), partial(call.resized, shape), shape, main.shape[0]
    )


def _usual_input(model: nn.Module) -> InputShape | None:
    """Only a linear first layer fixes the input; anything else would be a guess."""
    first = _first_layer(model)
    if isinstance(first, nn.Linear) and isinstance(model, nn.Sequential | nn.Linear):
        return InputShape("features", (first.in_features,))
    return None
