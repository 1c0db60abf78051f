"""Recovers a model's parameters, buffers and modules from what its step did to them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby

from emulator.capture.profiler.operators import COPY_OUT, Operator
from emulator.capture.profiler.timeline import Piece
from emulator.common.text import plural
from emulator.trace.schema import DTYPE_BYTES, Dtype, Module, Tensor, Trace

_WEIGHTED = ("convolution", "matmul", "normalization", "embedding", "recurrent")


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: Tensor
    ready: Operator | None = None
    """The AccumulateGrad after which its gradient is complete."""


def find_parameters(
    operators: list[Operator], pieces: list[Piece], model: Trace | None, warnings: list[str]
) -> list[Weight]:
    """In registration order, which without `model` is taken to be the reverse of readiness."""
    ready = _last_accumulations(operators)
    tensors = _from_shapes(ready) or _from_copies(ready, pieces)
    if model and ready and (named := _from_model(ready, tensors, model, warnings)):
        return named
    if not tensors and (tensors := _from_buckets(ready, operators)):
        warnings.append(
            "Parameter sizes were spread evenly over DDP's buckets: their total is exact, but another "
            "--bucket-mb is approximate. Profile with record_shapes=True, or give --model."
        )
    if not tensors:
        warnings.append(
            "The profiler file does not give the parameters' sizes, so it answers only for one GPU and for "
            "the recorded count. Give --model, or --params to `predict`, or profile again with record_shapes=True."
        )
    pairs = reversed(list(zip(tensors, ready, strict=False)))
    return [Weight(f"parameter_{index}", *pair) for index, pair in enumerate(pairs)]


def backward_passes(operators: list[Operator]) -> list[list[Operator]]:
    """The AccumulateGrads of each backward pass in the step."""
    moving = (each for each in operators if each.phase in ("forward", "backward"))
    passes = [
        [each for each in run if each.kind == "accumulate"]
        for _, run in groupby(moving, key=lambda each: each.phase)
    ]
    return [each for each in passes if each]


def _last_accumulations(operators: list[Operator]) -> list[Operator]:
    """Passes that fill the same gradients, as micro-batches do, count once."""
    passes = {tuple(each.inputs.shape(0) for each in one): one for one in backward_passes(operators)}
    return sorted((each for one in passes.values() for each in one), key=lambda each: each.start)


def _from_shapes(ready: list[Operator]) -> list[Tensor]:
    if not any(each.inputs.shape(0) for each in ready):
        return []
    return [Tensor(each.inputs.shape(0), each.inputs.dtype(0) or "fp32", "parameter") for each in ready]


def _flat(size: float, dtype: Dtype = "fp32") -> Tensor:
    return Tensor((math.ceil(size / DTYPE_BYTES[dtype]),), dtype, "parameter")


def _copied(pieces: list[Piece], phase: str, name: str) -> list[int]:
    """The bytes of each of DDP's copies of this name."""
    own = (each for each in pieces if each.owner == "strategy" and each.phase == phase)
    return [work.bytes for each in own if each.operator and each.operator.name == name for work in each.work]


def _from_copies(ready: list[Operator], pieces: list[Piece]) -> list[Tensor]:
    """Reducer::finalize_bucket_dense copies each gradient back, in the order in which they became ready."""
    sizes = _copied(pieces, "backward", COPY_OUT) or _copied(pieces, "backward", "aten::copy_")
    return [_flat(size) for size in sizes] if len(sizes) == len(ready) and all(sizes) else []


def _from_buckets(ready: list[Operator], operators: list[Operator]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for each in operators:
        size = sum(one.bytes or 0 for one in each.exchanges if one.op == "allreduce")
        count = sum(one.start < each.start for one in ready) - len(tensors) if size else 0
        if count and each.owner == "strategy":
            share, extra = divmod(size // 4, count)
            tensors += [_flat(4 * (share + (index < extra))) for index in range(count)]
    return tensors if len(tensors) == len(ready) else []


def _from_model(
    ready: list[Operator], found: list[Tensor], model: Trace, warnings: list[str]
) -> list[Weight]:
    """The model's parameters, each made ready where the recording's were; none if the two disagree."""
    written = [tensor for each in model.primitives if each.kind == "accumulate" for tensor in each.writes]
    position = {tensor: index for index, tensor in enumerate(written)}
    trained = [each for each in model.parameters if each.gradient in position]
    trained.sort(key=lambda each: position[each.gradient or 0])
    sizes = [model.tensors[each.tensor].elements for each in trained]
    if found:
        if sorted(sizes) != sorted(each.elements for each in found):
            warnings.append(
                f"The recorded parameters ({sum(each.elements for each in found):,} in "
                f"{plural(len(found), 'tensor')}) are not those of {model.name} ({sum(sizes):,} in "
                f"{len(sizes):,}). The recorded ones were kept; check --model."
            )
            return []
        by_size = defaultdict(list)
        for index, tensor in enumerate(found):
            by_size[tensor.elements].append(index)
        places = [by_size[size].pop(0) for size in sizes]
    else:
        if len(trained) != len(ready):
            warnings.append(
                f"The recording has {plural(len(ready), 'gradient')} and {model.name} has {len(trained):,}. "
                "Its parameters were spread over the backward pass; check --model."
            )
        places = [index * len(ready) // len(trained) for index in range(len(trained))]
    place = {each.name: index for each, index in zip(trained, places, strict=True)}
    weights = []
    for each in model.parameters:
        tensor, at = model.tensors[each.tensor], place.get(each.name)
        dtype = found[at].dtype if found and at is not None else tensor.dtype
        weights.append(
            Weight(each.name, Tensor(tensor.shape, dtype, "parameter"), None if at is None else ready[at])
        )
    return weights


def find_buffers(operators: list[Operator], pieces: list[Piece], model: Trace | None) -> list[Weight]:
    if model:
        return [Weight(each.name, model.tensors[each.tensor]) for each in model.buffers]
    tensors: list[Tensor] = []
    for each in operators:
        if each.phase == "forward" and each.name == "aten::batch_norm" and each.inputs.shape(3):
            statistic = Tensor(each.inputs.shape(3), each.inputs.dtype(3) or "fp32", "buffer")
            tensors += [statistic, statistic, Tensor((), "int64", "buffer")]
        elif each.phase == "backward":
            break
    if not tensors:
        sent = [
            one.bytes or 0
            for each in operators
            if each.owner == "strategy"
            for one in each.exchanges
            if one.op == "broadcast"
        ]
        copied = _copied(pieces, "forward", "aten::copy_")
        for size in filter(None, copied if sum(copied) == sum(sent) else sent):
            # BatchNorm's counter is the usual 8-byte buffer.
            tensors.append(
                Tensor((), "int64", "buffer") if size == 8 else Tensor(_flat(size).shape, "fp32", "buffer")
            )
    return [Weight(f"buffer_{index}", tensor) for index, tensor in enumerate(tensors)]


def find_modules(operators: list[Operator], model: Trace | None, warnings: list[str]) -> tuple[Module, ...]:
    """Also gives each operator its layer: its module if Python stacks were recorded, else its own name."""
    forward = [each for each in operators if each.phase == "forward" and each.owner == "model"]
    stacks = [_inside_wrappers(each.scope.modules) for each in forward]
    roots = {stack[0] for stack in stacks if stack}
    modules = {"": Module("")}
    counts: Counter[str] = Counter()
    for each, stack in zip(forward, stacks, strict=True):
        stack = stack[len(roots) == 1 :]
        if not roots and (each.kind in (*_WEIGHTED, "pooling", "attention") or _is_activation(each.name)):
            name = each.name.rpartition("::")[2].strip("_") if each.name.startswith("aten::") else each.kind
            name = name if name.isidentifier() else each.kind
            stack = (f"{name[:60]}_{counts[name]}",)
            counts[name] += 1
        for depth in range(1, len(stack) + 1):
            path = ".".join(stack[:depth])
            modules.setdefault(path, Module(path, stack[depth - 1].rpartition("_")[0]))
        each.layer = ".".join(stack)
    for each in operators:
        each.layer = each.partner.layer if each.partner else each.layer
    if roots:
        return tuple(modules.values())
    if model:
        return model.modules
    warnings.append(
        f"The number of modules, which sets DataParallel's cost, was estimated from the operators as "
        f"{len(modules):,}. Give --model, or profile with with_stack=True."
    )
    return tuple(modules.values())


def _inside_wrappers(stack: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in stack if "DataParallel_" not in name)


def _is_activation(name: str) -> bool:
    return name.rstrip("_").endswith(("elu", "relu6", "silu", "sigmoid", "tanh", "hardswish", "dropout"))
