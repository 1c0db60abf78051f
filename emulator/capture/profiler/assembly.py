"""Assembles a trace from the typical step of one rank's recording."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from emulator.capture.profiler import setting
from emulator.capture.profiler.caveats import caveats
from emulator.capture.profiler.events import KERNEL, Shape
from emulator.capture.profiler.measurement import measurement_of, seconds
from emulator.capture.profiler.operators import HOST, Operator, find_operators
from emulator.capture.profiler.pace import SteadySteps, find_pace
from emulator.capture.profiler.parallelism import hides_shard_groups, mark_parallelism, name_shard_units
from emulator.capture.profiler.steps import MICROSECOND, Exchange, ProfiledStep, Training, transfer_times
from emulator.capture.profiler.tensors import Description, Tensors
from emulator.capture.profiler.timeline import Piece, cut_into_pieces
from emulator.capture.profiler.weights import backward_passes, find_buffers, find_modules, find_parameters
from emulator.trace.file import check_trace
from emulator.trace.schema import (
    FIXED,
    FORMAT,
    UNEXPLAINED,
    VERSION,
    Collective,
    Dtype,
    Primitive,
    Role,
    Trace,
)


def build_trace(
    training: Training, peers: Sequence[ProfiledStep], model: Trace | None, batch: int | None, gpu: str | None
) -> Trace:
    """`peers` are the steps of the other ranks."""
    recording, warnings = training.recording, list(training.recording.warnings)
    pace = find_pace(training, warnings)
    step = pace.typical
    operators = find_operators(training, step)
    parallelism = mark_parallelism(operators, recording.world_size)
    pieces = cut_into_pieces(training, step, operators)
    _settle_loader(pieces, pace)

    family = model.family if model else setting.family_of(pieces)
    shape, dtype = setting.first_input(operators)
    sample = setting.sample_of(shape, dtype, family) or (model.input if model else None)
    passes = Counter(map(len, backward_passes(operators)))
    micro_batches = max(passes.values(), default=1)
    known = batch or (shape[0] * micro_batches if shape else setting.batch_from_copy(pieces, sample))
    if parallelism == "shared" and not batch:
        # A layer's input is a part of the batch, and often sequence first.
        known, shape, sample = None, (), None
        warnings.append(
            "One rank's part of a model does not show the batch size. For samples a second, import it with "
            "--batch-per-gpu set to the samples in a step on all the ranks together."
        )
    elif not known:
        warnings.append(
            "The profiler file does not give the batch size, so a batch of 1 stands for the recorded one. "
            "Import it with --batch-per-gpu, or profile again with record_shapes=True."
        )
    batch = min(known or 1, 2**40)
    if micro_batches > 1:
        warnings.append(f"The step holds {micro_batches} backward passes; they are played as one batch.")

    modules = find_modules(operators, model, [] if parallelism == "shared" else warnings)
    weights = find_parameters(operators, pieces, model, warnings)
    loop = setting.loop_of(pieces, operators, pace, batch, parallelism)
    if parallelism in ("fsdp", "zero2"):
        name_shard_units(operators, weights)
        if hides_shard_groups(operators):
            loop = replace(loop, unknown=(*loop.unknown, "shard group"))
            warnings.append(
                "The run used hybrid sharding, but the file does not say over how many ranks, so it answers only "
                "for the recorded GPU count. Profile with record_shapes=True."
            )
    layout = setting.layout_of(pieces)
    tensors = Tensors(shape[0] if shape else batch, layout == "channels-last")
    parameters = tuple(map(tensors.register, weights))
    buffers = tuple(map(tensors.register, find_buffers(operators, pieces, model)))
    described = _describe(pieces, tensors, shape, dtype)
    if not shape and model:
        _borrow_ends(tensors, model, batch if known else model.batch)

    same_step = [peer for peer in peers if peer.name == step.name]
    transfers = transfer_times(step, same_step or pace.steps)
    trace = Trace(
        format=FORMAT,
        version=VERSION,
        # Never the file's name: TensorBoard's handler puts the host's name in it.
        name=model.name if model else f"imported {family}",
        origin="imported",
        family=family,
        batch=batch,
        batch_known=bool(known),
        input=sample,
        precision=setting.precision_of(pieces, operators, weights),
        layout=layout,
        gpu=gpu or _device(training),
        world_size=recording.world_size,
        shares_model=parallelism == "shared",
        loop=loop,
        measurements=(measurement_of(training, pace, batch),),
        modules=modules,
        parameters=parameters,
        buffers=buffers,
        tensors=tuple(tensors.all),
        primitives=tuple(_primitives(pieces, described, transfers, recording.world_size)),
    )
    check_trace(trace)
    return replace(trace, warnings=(*warnings, *caveats(trace, pace, bool(same_step))))


def _settle_loader(pieces: list[Piece], pace: SteadySteps) -> None:
    """Workers that set the pace are waited for as in the mean step. Taking over a ready batch is host work."""
    loaders = (piece for piece in pieces if piece.owner == "loader")
    fetches = [piece for piece in loaders if "SingleProcess" not in piece.operator.name]
    for fetch in fetches:
        if pace.workers:
            fetch.host = pace.loader_wait / len(fetches)
        elif fetch.operator is not HOST:
            fetch.owner = "model"


def _describe(pieces: list[Piece], tensors: Tensors, shape: Shape, dtype: Dtype) -> dict[Piece, Description]:
    """An operator's tensors and FLOPs go to its longest piece."""
    described = {}
    copies = setting.uploads(pieces)
    largest = max(copies, key=lambda copy: (math.prod(_uploaded(copy)[0]), copy.device), default=None)
    for piece in copies:
        copied, kind = _uploaded(piece)
        if copied:
            role: Role = "label" if piece is not largest and len(copied) == 1 else "input"
            described[piece] = Description(writes=(tensors.given(copied, kind, role),))
    if shape and not described:
        tensors.given(shape, dtype, "input")
    longest: dict[Operator, Piece] = {}
    for piece in pieces:
        if piece.kind not in ("sync", "collective", "view") and piece not in described:
            other = longest.setdefault(piece.operator, piece)
            if (piece.kind == "accumulate", piece.device) > (other.kind == "accumulate", other.device):
                longest[piece.operator] = piece
    described |= {piece: tensors.describe(operator) for operator, piece in longest.items()}
    tensors.mark_output()
    return described


def _uploaded(piece: Piece) -> tuple[Shape, Dtype]:
    size, operator = piece.work[0].bytes, piece.operator
    if operator.name.startswith("aten::") and (shape := operator.inputs.shape(0)):
        widths: dict[float, Dtype] = {1: "int8", 2: "fp16", 8: "int64"}
        return shape, operator.inputs.dtype(0) or widths.get(size / max(1, math.prod(shape)), "fp32")
    return ((size // 4,) if size >= 4 else ()), "fp32"


def _borrow_ends(tensors: Tensors, model: Trace, batch: int) -> None:
    """Takes from `model` the sizes of what DataParallel scatters and gathers, for a file without shapes."""
    present = {tensor.role for tensor in tensors.all}
    for tensor in model.tensors:
        if tensor.role in ("input", "output") and tensor.role not in present and tensor.shape:
            rows = max(1, tensor.shape[0] * batch // model.batch)
            tensors.given((rows, *tensor.shape[1:]), tensor.dtype, tensor.role)


def _primitives(
    pieces: list[Piece], described: dict[Piece, Description], transfers: dict[Exchange, float], ranks: int
) -> Iterator[Primitive]:
    ids = {piece: index for index, piece in enumerate(pieces)}
    by_operator = {piece.operator: ids[piece] for piece in described}
    modules: tuple[str, ...] = ()
    for index, piece in enumerate(pieces):
        operator, device, collective, calls = piece.operator, piece.device, None, 0
        fixed = piece.phase == "optimizer" or piece.owner == "strategy" or piece.unexplained
        work = described.get(piece) or Description(scale=FIXED if fixed else (1.0, 1.0))
        if exchange := piece.exchange:
            device = min(device, transfers[exchange])
            waited = (piece.device - device) * MICROSECOND
            collective = Collective(exchange.op, exchange.whole_bytes or 0, exchange.ranks or ranks, waited)
        if piece.phase == "forward" and piece.owner == "model" and piece in described:
            stack = operator.scope.modules or ((operator.layer,) if operator.layer else ())
            calls, modules = len(set(stack) - set(modules)), stack
        partner = by_operator.get(operator.partner, index) if operator.partner else index
        yield Primitive(
            index,
            _name(piece),
            piece.kind,
            piece.phase,
            operator.layer,
            partner=partner if partner < index else None,
            # gpu_kernel_impl's other kernels are named vectorized_ and unrolled_.
            strided=any("native::elementwise_kernel<" in kernel.name for kernel in piece.work),
            launches=len(piece.work) or int(device > 0 and not piece.unexplained),
            module_calls=calls,
            host_seconds=(seconds(piece.host),),
            device_seconds=(seconds(device),),
            thread=int(not operator.on_main_thread),
            stream=piece.stream,
            waits=tuple(ids[wait] for wait in piece.waits),
            owner=piece.owner,
            collective=collective,
            **work._asdict(),
        )


def _name(piece: Piece) -> str:
    """Only an identifier is kept: anything else may hold a path or a user's name."""
    if piece.exchange:
        return piece.exchange.op
    if piece.unexplained:
        return f"{UNEXPLAINED} wait"
    if "loader" in (piece.owner, piece.operator.owner):
        return "DataLoader"
    name = piece.operator.name
    if name == "aten::to" and piece.kind == "copy" and not any(work.crosses_bus for work in piece.work):
        return "aten::_to_copy"  # a cast, under the name that a captured trace has for it
    return name if len(name) <= 120 and re.fullmatch(r"[\w.]*(::\w+)+|\w+", name, re.ASCII) else piece.kind


def _device(training: Training) -> str | None:
    events, recording = training.work.events, training.recording
    if not len(events):
        return "cpu"
    device = recording.lanes[events["lane"][(events["what"] == KERNEL).argmax()]][0]
    # ROCm numbers its devices after the CPUs, so the index may match none.
    named = recording.devices.get(device) if isinstance(device, int) else None
    return named or next(iter(recording.devices.values()), None)
