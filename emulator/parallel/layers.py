"""One rank's share of any trace's layers: what each style of a plan divides, and what it sends."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.frameworks.record import Layers
from emulator.parallel.borders import Borders, Crossing, Share, Span, reduction, replication
from emulator.parallel.context import with_context
from emulator.parallel.experts import route
from emulator.parallel.plan import Plan
from emulator.parallel.shares import Shares, check_divides
from emulator.parallel.split import Split
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.casts import CAST
from emulator.transforms.linears import Linear, all_linears


@lru_cache(maxsize=256)
def with_shares(trace: Trace, plan: Plan | None, split: Split, code: Layers) -> Trace:
    """The step of one rank, in the framework whose `code` this is. Only tensor parallelism needs a `plan`."""
    if split.context > 1:
        own = with_shares(trace, plan, replace(split, context=1), code)
        return with_context(own, split, ring=code.transformer_engine)
    if split.tensor == split.expert == 1:
        return trace
    linears, borders, plan = all_linears(trace), Borders(trace, split), plan or Plan()
    stacks = defaultdict(list)
    for linear in linears:
        if linear.experts > 1:
            stacks[linear.forward.layer].append(linear)
    if split.expert > 1 and not stacks:
        raise InputError(f"{trace.name} has no stacked experts to spread. Leave this out.", "--ep")
    if split.tensor > 1:
        _TensorRanks(borders, plan, code).join([linear for linear in linears if linear.experts == 1])
    for stack in stacks.values():
        if split.expert > 1 or stack[0].name in plan.styles:
            route(borders, stack, code.transformer_engine)
    # Megatron sums the partial gradients of its norms once a step.
    shares = Shares(borders, linears, sums_norms=not code.parallel_functions)
    shares.kv_heads = plan.kv_heads
    _divide_weights(shares, plan, linears)
    return _with_own_experts(shares, set(stacks)) if split.expert > 1 else shares.finished()


class _TensorRanks:
    def __init__(self, borders: Borders, plan: Plan, code: Layers) -> None:
        self.borders, self.styles, self.code, self.split = borders, plan.styles, code, borders.split

    def join(self, linears: list[Linear]) -> None:
        """Puts the collectives around the divided linear layers and embeddings."""
        borders, split, trace = self.borders, self.split, self.borders.trace
        # torchtitan's PrepareModuleInput serves all the projections of one input, and Megatron fuses them.
        together = self.code.gathers_once or self.code.parallel_functions or split.divides_stream
        columns: dict[object, list[Span]] = defaultdict(list)
        taken: set[int] = set()
        for linear in linears:
            style = self.styles.get(linear.name)
            if style is None or linear.forward.id in taken:
                continue
            span = self._call(linear)
            taken.update(row.id for row in span)
            if style == "sliced row":
                borders.enter(span, Crossing("slice", "allgather", Share(parts=split.tensor)))
            if style in ("row", "sliced row"):
                borders.leave(span, reduction(split, split.tensor_overlap))
                continue
            if style == "vocabulary":
                self._columns([span], overlaps=False)
            else:
                module = linear.name.rpartition(".")[0] if together else linear.forward.id
                columns[borders.input_of(span), module].append(span)
            returns_logits = style == "vocabulary" and self.code.hub_code and linear.first_backward
            if style == "gathered column" or returns_logits:
                borders.leave(
                    span, Crossing("allgather", "slice", Share()), Crossing("join", "nothing", calls=0)
                )
        for spans in columns.values():
            self._columns(spans, split.tensor_overlap)
        tables = {
            p.tensor
            for p in trace.parameters
            if self.styles.get(p.name.removesuffix(".weight")) == "vocabulary"
        }
        lookups = [
            row for row in trace.primitives if row.name == "aten::embedding" and row.reads[0] in tables
        ]
        if split.divides_stream and not lookups:
            raise InputError(
                f"divides the tokens from a language model's embedding on, and {trace.name} has none. Leave this out.",
                "--sequence-parallel",
            )
        for row in lookups:
            borders.leave([row], Crossing("mask", "mask", calls=0), reduction(split))

    def _call(self, linear: Linear) -> Span:
        """The product, with the views and casts around it, and any loss that is fused with it."""
        rows, product = self.borders.trace.primitives, linear.forward

        def leads(row: Primitive) -> bool:
            return row.layer == product.layer and (row.kind in ("view", "copy") or row.name == CAST)

        def follows(row: Primitive) -> bool:
            fused = row.name.startswith("fused::") or row.reads == product.reads
            return row.layer == product.layer and (
                fused or (row.kind == "view" and row.reads == product.writes)
            )

        first = last = self.borders.places[product.id]
        while first and leads(rows[first - 1]) and rows[first - 1].name != "aten::_unsafe_view":
            first -= 1
        while follows(rows[last + 1]):
            last += 1
        return rows[first : last + 1]

    def _columns(self, spans: list[Span], overlaps: bool) -> None:
        borders, rows = self.borders, [row for span in spans for row in span]
        crossing = replication(self.split)._replace(beside=(overlaps * len(spans), 0))
        if not self.code.parallel_functions:
            borders.enter(rows, crossing)
            return
        # LinearWithGradAccumulationAndAsyncCommunication sends beside its products, and saves only its own tokens.
        given, gathers = borders.input_of(rows), self.split.divides_stream
        borders.enter(
            rows,
            Crossing(
                "allgather" * gathers, crossing.backward, Share(), beside=(crossing.beside[0], 1), calls=0
            ),
        )
        if gathers and (backward := borders.backward_of(rows)):
            borders.before(
                backward[0], partner=next(row.id for row in reversed(rows) if row.kind == "matmul")
            )
            borders.operate("allgather", given, again := borders.like(given), beside=1)
            for row in backward:
                borders.swap(row, {given: again})


def _divide_weights(shares: Shares, plan: Plan, linears: list[Linear]) -> None:
    split, weights = shares.split, {weight.name: weight.tensor for weight in shares.trace.parameters}
    for name, tensor in weights.items() if split.tensor > 1 else ():
        if plan.styles.get(name.removesuffix(".weight")) in ("vocabulary", "heads"):
            shares.divide(tensor, 0, split.tensor)
    for linear in linears:
        style, weight, apart = (
            plan.styles.get(linear.name),
            linear.parameter,
            linear.experts > 1 < split.expert,
        )
        parts = split.expert_tensor if apart else split.tensor
        if style is None or parts == 1:
            continue
        if style == "vocabulary":
            shares.head = linear
        elif "row" in style:
            shares.sums.add(linear.forward.id)
        if weight.tensor in shares.shares:
            continue
        column = "column" in style
        width = linear.out_features if column else linear.in_features
        check_divides(parts, width, f"the {width:,} features of {linear.name}", "--etp" if apart else "--tp")
        stores_outputs_first = shares.tensors[weight.tensor].shape[-2] == linear.out_features
        shares.divide(weight.tensor, -2 if column == stores_outputs_first else -1, parts)
        for bias in (weight.name.removesuffix("weight") + "bias", f"{weight.name}_bias") if column else ():
            if bias in weights:
                shares.divide(weights[bias], -1, parts)


def _with_own_experts(shares: Shares, layers: set[str]) -> Trace:
    """Transformer Engine launches a product for each expert, so a rank launches fewer."""
    ranks, parameters = shares.split.expert, []
    for weight in shares.trace.parameters:
        if own := weight.name.rpartition(".")[0] in layers:
            experts = shares.tensors[weight.tensor].shape[0]
            check_divides(ranks, experts, f"the {experts} experts", "--ep")
            shares.divide(weight.tensor, 0, ranks, features=False)
        parameters.append(replace(weight, expert=True) if own else weight)
    trace = shares.finished()
    rows = (
        replace(row, launches=max(row.launches // ranks, 1))
        if row.kind == "matmul" and row.layer in layers
        else row
        for row in trace.primitives
    )
    return replace(trace, parameters=tuple(parameters), primitives=tuple(rows))
