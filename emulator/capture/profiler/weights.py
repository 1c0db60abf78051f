"""Recovers a model's parameters, buffers and modules from what its step did to them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain, groupby, takewhile

from emulator.capture.profiler.operators import COPY_OUT, Operator, select
from emulator.capture.profiler.timeline import Piece
from emulator.common.text import plural
from emulator.trace.schema import Module, Role, Tensor, Trace

_LAYERS = ("convolution", "matmul", "normalization", "embedding", "recurrent", "pooling", "attention")
_ACTIVATIONS = ("elu", "relu6", "silu", "sigmoid", "tanh", "hardswish", "dropout")
_COUNTER = Tensor((), "int64", "buffer")
"""BatchNorm's, which is the usual 8-byte buffer."""


@dataclass
class ProfiledWeight:
    name: str
    tensor: Tensor
    ready: Operator | None = None
    """The AccumulateGrad after which its gradient is complete."""


def find_parameters(
    operators: list[Operator], pieces: list[Piece], model: Trace | None, warnings: list[str]
) -> list[ProfiledWeight]:
    """Lists them in registration order, which without `model` is taken to be the reverse of readiness."""
    # Passes that fill the same gradients, as micro-batches do, count once.
    passes = {tuple(operator.inputs.shape(0) for operator in run): run for run in backward_passes(operators)}
    ready = sorted(chain(*passes.values()), key=lambda operator: operator.start)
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
    return [ProfiledWeight(f"parameter_{index}", *pair) for index, pair in enumerate(pairs)]


def backward_passes(operators: list[Operator]) -> list[list[Operator]]:
    """The AccumulateGrads of each backward pass in the step."""
    moving = (operator for operator in operators if operator.phase in ("forward", "backward"))
    runs = groupby(moving, key=lambda operator: operator.phase)
    passes = ([operator for operator in run if operator.kind == "accumulate"] for _, run in runs)
    return list(filter(None, passes))


def _from_shapes(ready: list[Operator]) -> list[Tensor]:
    tensors = [Tensor(node.inputs.shape(0), node.inputs.dtype(0) or "fp32", "parameter") for node in ready]
    return tensors if any(tensor.shape for tensor in tensors) else []


def _flat(size: int, role: Role = "parameter") -> Tensor:
    return Tensor((math.ceil(size / 4),), "fp32", role)


def _copied(pieces: list[Piece], phase: str, name: str) -> list[int]:
    """The bytes of piece of DDP's copies of this name."""
    own = (piece for piece in pieces if piece.owner == "strategy" and piece.phase == phase)
    return [work.bytes for piece in own if piece.operator.name == name for work in piece.work]


def _from_copies(ready: list[Operator], pieces: list[Piece]) -> list[Tensor]:
    """Reducer::finalize_bucket_dense copies each gradient back, in the order in which they became ready."""
    sizes = _copied(pieces, "backward", COPY_OUT) or _copied(pieces, "backward", "aten::copy_")
    return [_flat(size) for size in sizes] if len(sizes) == len(ready) and all(sizes) else []


def _from_buckets(ready: list[Operator], operators: list[Operator]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for operator in operators:
        size = sum(sent.bytes or 0 for sent in operator.exchanges if sent.op == "allreduce")
        count = sum(node.start < operator.start for node in ready) - len(tensors) if size else 0
        if count and operator.owner == "strategy":
            share, extra = divmod(size // 4, count)
            tensors += [_flat(4 * (share + (index < extra))) for index in range(count)]
    return tensors if len(tensors) == len(ready) else []


def _from_model(
    ready: list[Operator], found: list[Tensor], model: Trace, warnings: list[str]
) -> list[ProfiledWeight]:
    """The model's parameters, each made ready where the recording's were; none if the two disagree."""
    written = [tensor for row in model.primitives if row.kind == "accumulate" for tensor in row.writes]
    position: dict[int | None, int] = {tensor: index for index, tensor in enumerate(written)}
    trained = [parameter for parameter in model.parameters if parameter.gradient in position]
    trained.sort(key=lambda parameter: position[parameter.gradient])
    sizes = [model.tensors[parameter.tensor].elements for parameter in trained]
    recorded = [tensor.elements for tensor in found]
    if found and sorted(sizes) != sorted(recorded):
        warnings.append(
            f"The recorded parameters ({sum(recorded):,} in {plural(len(found), 'tensor')}) are not those of "
            f"{model.name} ({sum(sizes):,} in {len(sizes):,}). The recorded ones were kept; check --model."
        )
        return []
    if len(trained) != len(ready):
        warnings.append(
            f"The recording has {plural(len(ready), 'gradient')} and {model.name} has {len(trained):,}. "
            "Its parameters were spread over the backward pass; check --model."
        )
    if found:  # those of one size keep their order
        trained.sort(key=lambda parameter: model.tensors[parameter.tensor].elements)
        places = sorted(range(len(found)), key=recorded.__getitem__)
    else:
        places = [index * len(ready) // len(trained) for index in range(len(trained))]
    place = {parameter.name: index for parameter, index in zip(trained, places, strict=True)}
    weights = []
    for parameter in model.parameters:
        tensor, at = model.tensors[parameter.tensor], place.get(parameter.name)
        own = Tensor(tensor.shape, found[at].dtype if found and at is not None else tensor.dtype, "parameter")
        weights.append(ProfiledWeight(parameter.name, own, None if at is None else ready[at]))
    return weights


def find_buffers(operators: list[Operator], pieces: list[Piece], model: Trace | None) -> list[ProfiledWeight]:
    if model:
        return [ProfiledWeight(buffer.name, model.tensors[buffer.tensor]) for buffer in model.buffers]
    tensors: list[Tensor] = []
    for operator in takewhile(lambda operator: operator.phase != "backward", operators):
        if operator.phase == "forward" and operator.name == "aten::batch_norm" and operator.inputs.shape(3):
            statistic = Tensor(operator.inputs.shape(3), operator.inputs.dtype(3) or "fp32", "buffer")
            tensors += [statistic, statistic, _COUNTER]
    if not tensors:
        own = chain(*(operator.exchanges for operator in operators if operator.owner == "strategy"))
        sent = [exchange.bytes or 0 for exchange in own if exchange.op == "broadcast"]
        copied = _copied(pieces, "forward", "aten::copy_")
        sizes = copied if sum(copied) == sum(sent) else sent
        tensors = [_COUNTER if size == _COUNTER.bytes else _flat(size, "buffer") for size in sizes if size]
    return [ProfiledWeight(f"buffer_{index}", tensor) for index, tensor in enumerate(tensors)]


def find_modules(operators: list[Operator], model: Trace | None, warnings: list[str]) -> tuple[Module, ...]:
    """Also gives each operator its layer: its module if Python stacks were recorded, else its own name."""
    forward = select(operators, "forward", "model")
    stacks = [[name for name in called.scope.modules if "DataParallel_" not in name] for called in forward]
    roots = {stack[0] for stack in stacks if stack}
    modules = {"": Module("")}
    counts: Counter[str] = Counter()
    for operator, stack in zip(forward, stacks, strict=True):
        stack = stack[len(roots) == 1 :]
        if not roots and (operator.kind in _LAYERS or operator.name.rstrip("_").endswith(_ACTIVATIONS)):
            name = operator.name.rpartition("::")[2].strip("_")
            name = name if operator.name.startswith("aten::") and name.isidentifier() else operator.kind
            stack = [f"{name[:60]}_{counts[name]}"]
            counts[name] += 1
        for depth, name in enumerate(stack, 1):
            path = ".".join(stack[:depth])
            modules.setdefault(path, Module(path, name.rpartition("_")[0]))
        operator.layer = ".".join(stack)
    for operator in operators:
        operator.layer = (operator.partner or operator).layer
    if not (roots or model):
        warnings.append(
            f"The number of modules, which sets DataParallel's cost, was estimated from the operators as "
            f"{len(modules):,}. Give --model, or profile with with_stack=True."
        )
    return model.modules if model and not roots else tuple(modules.values())
