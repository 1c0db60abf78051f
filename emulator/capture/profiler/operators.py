"""Turns the nested spans of one step into a flat list of operators, each with its phase and owner."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

from emulator.capture.profiler.events import ANNOTATION, CALL, EVALUATE, MODULE, NODE, OPERATOR, Inputs
from emulator.capture.profiler.iterations import during
from emulator.capture.profiler.steps import Exchange, ProfiledStep, Training
from emulator.common.errors import InputError
from emulator.costs.table import ARITHMETIC
from emulator.trace.schema import Kind, Owner, Phase

MAX_STEP_EVENTS = 1_000_000
MAX_DEPTH = 200
ACCUMULATE = "torch::autograd::AccumulateGrad"
COPY_OUT = "torch.distributed.ddp.reducer::copy_bucket_to_grad"

# The first match wins. Names are without their namespace, leading or trailing underscores.
_KINDS: tuple[tuple[Kind, str], ...] = (
    # Inductor names a loop after every operator that it came from, also one whose own kernel runs apart.
    ("elementwise", r"triton_(poi|for)"),
    ("reduction", r"triton_(red|per)"),
    ("matmul", r"triton_tem\w*mm_"),
    (
        "view",
        r"(unsafe_|reshape_)?(view(_as)?|alias)$|t$|(un)?(squeeze|flatten)$|(transpose|permute|expand(_as)?|select"
        r"|slice|narrow|as_strided|detach|reshape|split(_with_sizes)?|chunk|unbind|(new_)?empty(_\w+)?|resize"
        r"|item|result_type|is_\w+|size|stride|record_stream|lift_fresh|conj|broadcast_tensors|numpy_t|set)$",
    ),
    ("elementwise", r"foreach|fused_(adam|sgd)|amp_"),
    ("convolution", r".*conv(olution|\dd|_)"),
    ("attention", r".*attention|.*flash_?att"),
    ("recurrent", r".*(lstm|gru|rnn)"),
    ("matmul", r"((bi)?linear|matmul|einsum|(add)?mv|(tensor)?dot|(add|badd)?b?mm|(scaled|grouped)_mm)$"),
    ("normalization", r".*(batch|layer|group|instance|rms)_?norm"),
    ("softmax", r".*(softmax|cross_entropy_loss)"),
    ("embedding", r".*(embedding|nll_loss)|index|gather|scatter|take"),
    ("pooling", r".*_pool|upsample"),
    ("reduction", r"(sum|mean|max|min|amax|argmax|var|std|prod|all|any|cumsum|topk|sort)$|.*(norm$|_loss)"),
    (
        "copy",
        r"(to|to_copy|copy|clone|contiguous|cat|stack|fill|zero|(new_)?(zeros|ones|full)(_like)?|repeat|type_as"
        r"|local_scalar_dense|(constant_)?pad\w*|(slice|select)_backward|\w*flatten_dense_tensors|roll|flip)$",
    ),
    (
        "elementwise",
        r"(add|r?sub|mul|div|neg|pow|r?sqrt|exp|log|log1p|abs|where|lerp|addcmul|addcdiv|sin|cos|erf|eq|ne|lt|le"
        r"|gt|ge|reciprocal|masked_fill|sign|maximum|minimum|softplus|nan_to_num|logical_\w+)$|.*(elu|silu|sigmoid|tanh|threshold"
        r"|dropout|clamp|hardswish|mish|bernoulli)",
    ),
    ("reduction", r"binary_cross_entropy"),
)
TALK = re.compile(r"c10d::|nccl:|record_param_comms")
_LOADS = "enumerate(DataLoader)"
_LOSS = re.compile(r"aten::(\w*_loss|\w*cross_entropy|log_softmax|kl_div)")
_FSDP = re.compile(r"FSDP::|FullyShardedDataParallel\.(?!forward)")
_COMPILED = re.compile(r"Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph")


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind:
    bare = name.rpartition("::")[2].strip("_").lower()[:100]
    return next((kind for kind, pattern in _KINDS if re.match(pattern, bare)), "other")


@dataclass(slots=True)
class OperatorSpan:
    name: str
    what: int
    start: float
    end: float
    link: int = -1
    detail: int = 0
    lane: int = 0
    children: list[OperatorSpan] = field(default_factory=list)

    def descendants(self) -> Iterator[OperatorSpan]:
        for child in self.children:
            yield child
            yield from child.descendants()


class Scope(NamedTuple):
    """What encloses an operator."""

    modules: tuple[str, ...] = ()
    node: OperatorSpan | None = None
    """The autograd node; with its hooks, in the generations that record them."""
    optimizer: str = ""
    in_ddp: bool = False
    in_reducer: bool = False
    in_fsdp: bool = False
    """Whether it runs in one of FSDP's hooks."""
    compiled: bool = False
    function: str = ""
    """The innermost autograd node or custom function."""


@dataclass(eq=False, slots=True)
class Operator:
    """An outermost ATen operator, a wait for the loader, or a CUDA call outside any operator."""

    name: str
    start: float
    end: float
    kind: Kind
    scope: Scope
    inputs: Inputs
    calls: list[OperatorSpan]
    sequences: list[int]
    on_main_thread: bool
    exchanges: list[Exchange] = field(default_factory=list)
    phase: Phase = "forward"
    owner: Owner = "model"
    partner: Operator | None = None
    result: Inputs | None = None
    """The gradient that a forward operator's node was given, which has the shape of its output."""
    layer: str = ""

    @property
    def steps(self) -> bool:
        """Whether it is part of an optimizer's step."""
        return "step" in self.scope.optimizer


HOST = Operator("host", 0.0, 0.0, "view", Scope(), Inputs(), [], [], on_main_thread=True)
"""It stands for the host's work between operators."""


def select(operators: list[Operator], phase: Phase, owner: Owner) -> list[Operator]:
    return [operator for operator in operators if operator.phase == phase and operator.owner == owner]


def find_operators(training: Training, step: ProfiledStep) -> list[Operator]:
    found = _Flattened(_nest(training, step), training.recording.inputs)
    operators = found.operators
    if not any(operator.scope.node for operator in operators):
        raise InputError("its backward pass cannot be told from the rest. Export it again, unfiltered.")
    starts = [operator.start for operator in operators]
    for exchange in step.exchanges:
        operators[max(0, bisect_right(starts, exchange.issued) - 1)].exchanges.append(exchange)
    _pair(operators, found.gradients)
    _mark_phases(operators, training)
    _mark_passes(operators)
    return operators


class _Flattened:
    """The operators in a tree of spans, in order."""

    def __init__(self, root: OperatorSpan, inputs: Callable[[int], Inputs]) -> None:
        self.operators: list[Operator] = []
        self.gradients: dict[int, Inputs] = {}
        """What each autograd node was given, by its sequence number."""
        self._inputs, self._main = cache(inputs), root.lane
        for span in root.children:
            self._visit(span, Scope())

    def _visit(self, span: OperatorSpan, scope: Scope) -> None:
        if span.what == NODE and span.detail:
            self.gradients[span.link] = self._inputs(span.detail)
        if _is_whole(span):
            self._add(span, scope)
            return
        inner, before = _enter(span, scope), len(self.operators)
        custom = span.what in (OPERATOR, NODE) and not span.name.startswith(EVALUATE)
        for child in span.children:
            if custom and child.what == CALL:  # its own launch goes under its name
                child = replace(
                    child, name=span.name, what=OPERATOR, link=span.link, detail=0, children=[child]
                )
            self._visit(child, inner)
        filled = len(self.operators) > before
        if span.what == OPERATOR and span.link >= 0 and "::" not in span.name and filled:
            self.operators[-1].sequences.append(span.link)  # only a custom function itself has the number
        if span.what == NODE and (not filled or span.name == ACCUMULATE):
            name, start = span.name.removeprefix(EVALUATE), span.end if filled else span.start
            self._add(OperatorSpan(name, NODE, start, span.end, lane=span.lane), inner)

    def _add(self, span: OperatorSpan, scope: Scope) -> None:
        inside = [span, *span.descendants()]
        kind = kind_of(span.name) if span.what == OPERATOR else "view"
        calls = [part for part in inside if part.what == CALL]
        sequences = [part.link for part in inside if part.what == OPERATOR and part.link >= 0]
        if span.name == ACCUMULATE:
            kind, scope = "accumulate", _enter(span, scope)
        inputs, on_main = self._inputs(span.detail), span.lane == self._main
        operator = Operator(span.name, span.start, span.end, kind, scope, inputs, calls, sequences, on_main)
        self.operators.append(operator)


def _nest(training: Training, step: ProfiledStep) -> OperatorSpan:
    """Makes one tree of the main thread and autograd's: the one sleeps while the other runs."""
    names, events = training.recording.names, during(training.recording.host, step.start, step.end)
    if len(events) > MAX_STEP_EVENTS:
        limit = f"{MAX_STEP_EVENTS:,}"
        raise InputError(f"has over {limit} events in a step. Call the profiler's step() after each batch.")
    marks = events[training.recording.named(r"ProfilerStep#|Optimizer\.step", events)]
    main = int((marks if len(marks) else events[events["what"] < CALL])["lane"][0])
    threads = {main, *events["lane"][events["what"] == NODE].tolist()}
    launches = set(training.work.events["link"][training.work.between(step.start, step.end)].tolist())
    # Some releases number a thread one way for its operators and another for its CUDA calls.
    renumbered = threads.isdisjoint(events["lane"][events["what"] == CALL].tolist())
    stack = [OperatorSpan("", ANNOTATION, step.start, math.inf, lane=main)]
    for start, length, link, name, lane, detail, what in events.tolist():
        if what == CALL and renumbered:
            lane = main
        if lane not in threads and not (what == CALL and link in launches):
            continue
        # By the midpoint, since rounding lets a span stick out of its parent or into its neighbour.
        while start + length / 2 > stack[-1].end or (length > 0 and start >= stack[-1].end):
            stack.pop()
        end = min(start + length, step.end) if lane in threads else start  # the rest is the next step's
        span = OperatorSpan(names[name], what, start, end, link, detail, lane)
        stack[-1].children.append(span)
        if what != CALL and len(stack) < MAX_DEPTH:
            stack.append(span)
    return stack[0]


def _is_whole(span: OperatorSpan) -> bool:
    """Whether a span counts as one operator, rather than as a container of others."""
    if span.what == OPERATOR and all(child.what == CALL for child in span.children):
        return True
    if span.name == ACCUMULATE:
        # Older releases record DDP's hook inside it.
        return not any(TALK.match(child.name) for child in span.descendants())
    if span.what == CALL or span.name.startswith(_LOADS) or TALK.match(span.name) or span.name == COPY_OUT:
        return True
    if span.what != OPERATOR:
        return False
    inner = [child.name for child in span.children if child.what != CALL]
    if not span.name.startswith("aten::"):
        return not inner or (len(inner) < len(span.children) and all(kind_of(n) == "view" for n in inner))
    autocast = span.name in inner and "aten::to" in inner and span.name != "aten::to"
    return not autocast and not any(name.endswith("attention_math") for name in [span.name, *inner])


def _enter(span: OperatorSpan, scope: Scope) -> Scope:
    modules, node, optimizer = scope.modules, scope.node, scope.optimizer
    if span.what == MODULE:
        modules += (re.sub(r"\W", "_", span.name.removeprefix("nn.Module: "))[:60],)
    elif span.what == NODE and (node is None or node.name != EVALUATE + span.name):
        node = span
    elif span.name.startswith("Optimizer."):
        optimizer += span.name  # a sharded one steps the real one
    in_ddp = scope.in_ddp or span.name == "DistributedDataParallel.forward"
    in_reducer = scope.in_reducer or "::reducer::" in span.name
    in_fsdp = scope.in_fsdp or bool(_FSDP.match(span.name))
    compiled = scope.compiled or bool(_COMPILED.match(span.name))
    function = span.name if span.what in (OPERATOR, NODE) and "::" not in span.name else scope.function
    return Scope(modules, node, optimizer, in_ddp, in_reducer, in_fsdp, compiled, function)


def _pair(operators: list[Operator], gradients: dict[int, Inputs]) -> None:
    """Operators carry the next free sequence number, so the last one with a number made its node."""
    forward = [operator for operator in operators if not operator.scope.node]
    makers = {number: operator for operator in forward for number in operator.sequences}
    for number in sorted(gradients.keys() & makers.keys()):
        makers[number].result = gradients[number]
    for operator in operators:
        maker = makers.get(operator.scope.node.link) if operator.scope.node else None
        operator.partner = maker if maker and maker.start < operator.start else None


def _mark_phases(operators: list[Operator], training: Training) -> None:
    work = training.work
    events = work.events[work.between(operators[0].start, operators[-1].end + 1)]
    uploads = set(events["link"][training.recording.named("Memcpy HtoD", events)].tolist())
    differentiated = {operator.partner for operator in operators}

    phase: Phase = "load"
    fetched = False
    loaded = 0  # everything up to the last input copy belongs to loading
    for index, operator in enumerate(operators):
        scope, loads = operator.scope, operator.name.startswith(_LOADS)
        if scope.node:
            phase = "backward"
        elif phase == "backward" and operator.on_main_thread and not _finalizes(operator):
            phase = "optimizer"
        copies = any(call.link in uploads for call in operator.calls)
        in_model = not (scope.optimizer or operator.name.startswith("enumerate("))
        if phase == "load" and (loads or copies):
            loaded = index + 1
        elif phase == "load" and in_model and (operator in differentiated or _computes(operator)):
            phase = "forward"
            for earlier in operators[loaded:index]:
                earlier.phase = "optimizer" if earlier.scope.optimizer else "forward"
        elif phase == "optimizer" and in_model and operator in differentiated:
            phase = "forward"
        if phase == "forward" and _LOSS.match(operator.name):
            phase = "loss"
        elif phase == "loss" and operator.kind in ("convolution", "matmul", "attention"):
            phase = "forward"
        # The profiler's step may begin after the batch was fetched, which puts the next fetch at its end.
        fetched = phase == "optimizer" and (fetched or loads)
        if loads or (fetched and copies):
            operator.phase = "load"
        else:
            operator.phase = "optimizer" if scope.optimizer else phase
        operator.owner = "loader" if loads else "model"


def _mark_passes(operators: list[Operator]) -> None:
    """Whatever leads up to a backward pass is its forward, also where no sequence number says so.

    That is how compiled graphs, a pipeline's interleaved passes and later micro-batches look.
    """
    runs = [list(run) for _, run in groupby(operators, key=lambda operator: operator.phase == "backward")]
    for run in runs:
        if run[0].phase == "backward":
            continue
        stepped = max((i + 1 for i, operator in enumerate(run) if operator.steps), default=0)
        rest = [later for later in run[stepped:] if later.owner == "model" and not later.scope.optimizer]
        if run is runs[-1]:
            launches = any("Launch" in call.name for operator in run for call in operator.calls)
            only_waits = not (stepped or launches) and all(operator.kind == "view" for operator in rest)
            moved = rest if only_waits else []  # the wait for backward's kernels is part of it
        elif run is not runs[0]:
            computes = any(map(_computes, rest))
            moved = [operator for operator in rest if computes and operator.phase == "optimizer"]
        elif all(operator.phase != "forward" for operator in run):
            moved = [operator for operator in rest if operator.kind != "copy" or operator.scope.compiled]
        else:
            moved = []
        for operator in moved:
            operator.phase = "backward" if run is runs[-1] else "forward"


def _computes(operator: Operator) -> bool:
    return operator.kind in ARITHMETIC or operator.scope.compiled


def _finalizes(operator: Operator) -> bool:
    """Mirrors Reducer::finalize_backward, and gradient averaging written by hand."""
    named = operator.name in (COPY_OUT, "aten::as_strided") or bool(TALK.match(operator.name))
    return (named or operator.scope.in_reducer) and not operator.scope.optimizer
