"""One rank's share of any trace's layers: what each style of a plan divides, and what it sends."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.frameworks.record import Layers
from emulator.parallel.borders import Borders, Crossing, Share, Span, send
from emulator.parallel.context import with_context
from emulator.parallel.experts import route
from emulator.parallel.plan import SplitPlan
from emulator.parallel.shares import Shares
from emulator.parallel.split import Split, check_divides
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.linears import all_linears
from emulator.transforms.splice import Graft

_GATHERING = Crossing("allgather", "slice", Share()), Crossing("join", "nothing", python=False)


@lru_cache(maxsize=256)
def with_shares(trace: Trace, plan: SplitPlan | None, split: Split, code: Layers) -> Trace:
    """The step of one rank, in the framework whose `code` this is. Only tensor parallelism needs a `plan`."""
    if split.context > 1:
        own = with_shares(trace, plan, replace(split, context=1), code)
        return with_context(own, split, ring=code.transformer_engine)
    if split.tensor == split.expert == 1:
        return trace
    borders, plan, stacks = Borders(trace, split), plan or SplitPlan({}), defaultdict(list)
    for linear in all_linears(trace):
        if linear.experts > 1 and (split.expert > 1 or linear.name in plan.styles):
            stacks[linear.forward.layer].append(linear)
    if split.expert > 1 and not stacks:
        raise InputError(f"{trace.name} has no stacked experts to spread. Leave this out.", "--ep")
    if split.tensor > 1:
        _join_linears(borders, plan, code)
        _join_embeddings(borders, plan)
    for stack in stacks.values():
        route(borders, stack, code.transformer_engine)
    # Megatron sums the partial gradients of its norms once a step.
    shares = Shares(borders, plan.kv_heads, sums_norms=not code.parallel_functions)
    _divide_weights(shares, plan)
    return _with_own_experts(shares, set(stacks)) if split.expert > 1 else shares.finished()


def _join_linears(borders: Borders, plan: SplitPlan, code: Layers) -> None:
    split, columns, taken = borders.split, defaultdict(list), set[int]()
    # torchtitan's PrepareModuleInput serves all the projections of one input, and Megatron fuses them.
    together = code.gathers_once or code.parallel_functions or split.divides_stream
    for linear in all_linears(borders.trace):
        if not (style := plan.styles.get(linear.name)) or linear.experts > 1 or linear.forward.id in taken:
            continue
        span = _call(borders, linear.forward)
        taken.update(row.id for row in span)
        if style == "sliced row":
            borders.enter(span, Crossing("slice", "allgather", Share(parts=split.tensor)))
        if style in ("row", "sliced row"):
            borders.leave(span, borders.reduction(split.tensor_overlap))
            continue
        module = linear.name.rpartition(".")[0] if together else linear.forward.id
        columns[borders.input_of(span), module, split.tensor_overlap and style != "vocabulary"].append(span)
        # Transformers returns whole logits, unless its loss is fused with the head.
        if style == "gathered column" or (style == "vocabulary" and code.hub_code and linear.first_backward):
            borders.leave(span, *_GATHERING)
    for (given, _, overlaps), spans in columns.items():
        rows, crossing = [row for span in spans for row in span], borders.replication()
        # LinearWithGradAccumulationAndAsyncCommunication sends beside its products, and saves only its own tokens.
        beside = overlaps * len(spans), int(code.parallel_functions)
        borders.enter(rows, crossing._replace(beside=beside, python=not code.parallel_functions))
        if code.parallel_functions and split.divides_stream and (backward := borders.backward_of(rows)):
            g = Graft(borders, backward[0])
            g.partner = next(row.id for row in reversed(rows) if row.kind == "matmul")
            again = send(g, split, "allgather", g.given(given), "tensor", beside=1)
            borders.swap_all(backward, {given: again.tensor})
            borders.before(backward[0], *g.rows())


def _call(borders: Borders, product: Primitive) -> Span:
    """The product, with the views and casts around it, and any loss that is fused with it."""

    def leads(row: Primitive) -> bool:
        return (row.kind in ("view", "copy") or row.name == CAST) and row.name != "aten::_unsafe_view"

    def follows(row: Primitive) -> bool:
        is_loss = row.name.startswith("fused::") or row.reads == product.reads
        return is_loss or (row.kind == "view" and row.reads == product.writes)

    rows, first = borders.trace.primitives, borders.places[product.id]
    last = first
    while first and rows[first - 1].layer == product.layer and leads(rows[first - 1]):
        first -= 1
    while rows[last + 1].layer == product.layer and follows(rows[last + 1]):
        last += 1
    return rows[first : last + 1]


def _join_embeddings(borders: Borders, plan: SplitPlan) -> None:
    trace = borders.trace
    tables = {weight.tensor for weight in trace.parameters if plan.style_of(weight) == "vocabulary"}
    lookups = [row for row in trace.primitives if row.name == "aten::embedding" and row.reads[0] in tables]
    if borders.split.divides_stream and not lookups:
        cause = "starts at an embedding whose vocabulary --tp divides, and only a language model has one"
        raise InputError(f"{cause}. Leave this out.", "--sequence-parallel")
    for row in lookups:
        borders.leave([row], Crossing("mask", "mask", python=False), borders.reduction())


def _divide_weights(shares: Shares, plan: SplitPlan) -> None:
    split, weights = shares.borders.split, {weight.name: weight for weight in shares.trace.parameters}
    for weight in weights.values():
        if split.tensor > 1 and plan.style_of(weight) in ("vocabulary", "heads"):
            shares.divide(weight.tensor, 0, split.tensor)
    for linear in all_linears(shares.borders.trace):
        weight, is_spread = linear.parameter, linear.experts > 1 and split.expert > 1
        parts, flag = (split.expert_tensor, "--etp") if is_spread else (split.tensor, "--tp")
        if not (style := plan.style_of(weight)) or parts == 1:
            continue
        if style == "vocabulary":
            shares.heads[linear.forward.layer] = shares.tensors[weight.tensor].shape[-1]
        if not (is_column := "row" not in style):
            shares.sums.add(linear.forward.id)
        if weight.tensor in shares.shares:
            continue
        width = linear.out_features if is_column else linear.in_features
        check_divides(parts, width, f"the {width:,} features of {linear.name}", flag)
        stores_outputs_first = shares.tensors[weight.tensor].shape[-2] == linear.out_features
        shares.divide(weight.tensor, -2 if is_column == stores_outputs_first else -1, parts)
        for bias in (weight.name.removesuffix("weight") + "bias", f"{weight.name}_bias"):
            if is_column and bias in weights:
                shares.divide(weights[bias].tensor, -1, parts)


def _with_own_experts(shares: Shares, layers: set[str]) -> Trace:
    ranks, parameters = shares.borders.split.expert, []
    for weight in shares.trace.parameters:
        if is_own := weight.name.rpartition(".")[0] in layers:
            experts = shares.tensors[weight.tensor].shape[0]
            check_divides(ranks, experts, f"the {experts} experts", "--ep")
            shares.divide(weight.tensor, 0, ranks, features=False)
        parameters.append(replace(weight, expert=is_own))

    def own(row: Primitive) -> Primitive:
        """Transformer Engine launches a product for each expert."""
        return replace(row, launches=max(row.launches // ranks, 1)) if row.kind == "matmul" else row

    trace = shares.finished()
    rows = (own(row) if row.layer in layers else row for row in trace.primitives)
    return replace(trace, parameters=tuple(parameters), primitives=tuple(rows))
