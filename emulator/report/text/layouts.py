"""A plan without prices in words: the layout to use, the others, and why it wins."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from emulator.common.text import plural, printable
from emulator.common.units import format_bytes, format_seconds
from emulator.frameworks import framework_of
from emulator.prediction.estimate import Estimate
from emulator.report.basis import basis_sentences
from emulator.report.text.table import Table
from emulator.report.titles import degrees, precision_name
from emulator.report.wording import cost_text, flags_text, joined, range_text
from emulator.studies.plan.result import Layouts, Option, Plan

_BETWEEN_REPLICAS = ("allreduce", "allgather", "reduce-scatter", "replicate", "gather", "reduce")
CAUSES = {
    "compute": (),
    "traffic inside layers": ("tensor-parallel", "context-parallel", "expert-parallel"),
    "the pipeline's bubble and sends": ("bubble", "send"),
    "traffic between replicas": _BETWEEN_REPLICAS,
    "the optimizer": ("optimizer",),
    "offloading": ("offload",),
}
_NOTICEABLE = 0.003


def layout_name(fields: Mapping[str, Any]) -> str:
    """Names a resolved scenario's layout in the words of the flags that set it."""
    several, schedule, chunks = fields["gpus"] > 1, fields["pp_schedule"], fields["virtual_stages"]
    whole_sequences = degrees(fields, "tp") and fields["sequence_parallel"] is False
    return joined(
        ", ",
        fields["layers"] and several and fields["framework"],
        degrees(fields, "tp", "cp", "pp"),
        degrees(fields, "ep"),
        schedule and schedule + f" × {chunks}" * (chunks != 1),
        several and "hybrid " * (fields["sharding"] == "hybrid") + fields["strategy"],
        framework_of(fields["framework"]).engine != "torch" and fields["overlap"] and "overlap",
        fields["tp_overlap"] and "tp overlap",
        fields["layers"] and whole_sequences and "no sequence parallel",
        f"micro-batch {fields['batch_per_gpu']:,}",
        fields["recompute"] != "none" and f"recompute {fields['recompute']}",
        fields["fused_loss"] and "fused loss",
        fields["offload"] != "none" and f"offload {fields['offload']}",
    )


def option_name(option: Option) -> str:
    return layout_name(vars(option.estimate.setup.scenario))


def seconds_by_cause(option: Option) -> dict[str, float]:
    """Whatever phase has no cause of its own counts as compute."""
    cause_of = {name: cause for cause, names in CAUSES.items() for name in names}
    if option.estimate.setup.job.machine.gpus == 1:  # FSDP then gathers only from the host
        cause_of |= dict.fromkeys(_BETWEEN_REPLICAS, "offloading")
    seconds = dict.fromkeys(CAUSES, 0.0)
    for name, phase in option.estimate.phases.items():
        seconds[cause_of.get(name, "compute")] += phase.seconds
    return seconds


def title(plan: Plan, layouts: Layouts) -> str:
    asked, best = layouts.asked, plan.recommended
    if not best:
        return printable(f"{asked.model or 'The trace'} · {asked.gpus:,} × {asked.gpu}")
    answer, tuning = best.prediction, asked.tuning != "full" and asked.tuning
    machine = f"{asked.gpus:,} × {best.machine}" + f", {answer.topology}" * (asked.gpus != 1)
    length = f" of {(asked.input or '').removeprefix('seq:')} tokens" * asked.is_language
    noun = "pair" if asked.objective == "dpo" else "sequence" if asked.is_language else "sample"
    batch = answer.batch_known and f"steps of {plural(asked.global_batch or 1, noun)}{length}"
    parts = answer.model_name, machine, batch, precision_name(asked.precision), tuning
    return printable(joined(" · ", *parts))


def headline(plan: Plan, layouts: Layouts) -> str:
    if not (best := plan.recommended):
        fix = "Try more GPUs, or see `predict` for what would fit by changing the result."
        if layouts.more_gpus:
            fix = f"{layouts.more_gpus['gpus']:,} GPUs would hold it: {flags_text(layouts.more_gpus)}"
        return f"No layout fits in memory. {fix}"
    answer = best.prediction
    whole = f"and the whole job {format_seconds(best.seconds)}" + " with its failures" * bool(answer.goodput)
    rate = answer.completed.is_language and answer.tokens_per_second
    figures = (
        f"A step takes {format_seconds(answer.step_seconds)} {range_text(answer)}",
        rate and f"{rate:,.0f} tokens/s",
        answer.mfu and f"MFU {answer.mfu:.0%}",
        answer.epoch_seconds and whole,
    )
    cost = f" {'It' if answer.cost else 'A run of 1,000 steps'} costs {cost_text(answer)}." * plan.is_priced
    return f"Use {option_name(best)}. {joined(', ', *figures)}.{cost}"


def cautions(plan: Plan, best: Option) -> Iterator[str]:
    own, fastest = best.estimate, plan.frontier[0].estimate
    if best is not plan.frontier[0]:
        gain = 1 - fastest.step_seconds / own.step_seconds
        share = "under 0.1%" if gain < 0.001 else f"{gain:.1%}"
        cramped = fastest.close_call and not own.close_call
        why = "it is a close call for memory" if cramped else "this one is simpler"
        yield f"Layout 1 is {share} faster, but {why}."
    if others := [str(index + 1) for index in map(plan.frontier.index, plan.too_close) if index]:
        yield (
            f"Too close to call: the intervals cannot separate it from layout{'s' * (len(others) > 1)} "
            f"{', '.join(others)}. If that much matters, time a few steps of each."
        )


def set_up_cautions(own: Estimate) -> Iterator[str]:
    """Says what to know before running a searched layout, whether or not prices chose it."""
    if own.close_call:
        yield "It fits, but it is a close call: what is left is within the error of the memory estimate."
    scenario = own.setup.scenario
    if scenario.is_split and not scenario.sources.model.decoder:
        yield (
            "This split is inferred from the model's trace, and you would have to write it. "
            "For the best without one, give --tp 1 --pp 1 --ep 1."
        )
    if scenario.tuning != "full" and scenario.framework_spec.adapters != "peft":
        yield (
            f"The launch does not add the adapters: under {scenario.framework} that is left to you. "
            "To stay with PEFT, give --framework transformers."
        )


def reasons(plan: Plan) -> Iterator[str]:
    """Says where the recommended layout saves time against the slower ones, and what it pays for that."""
    if not (plan.layouts and (best := plan.recommended)):
        return
    own, step = seconds_by_cause(best), best.estimate.step_seconds
    shares = (f"{seconds / step:.0%} {cause}" for cause, seconds in own.items() if seconds > 0.005 * step)
    yield f"Its step is {', '.join(shares).replace('% the ', '% ')}."
    least = _NOTICEABLE * step
    slower = [option for option in plan.frontier if option.estimate.step_seconds > step + least]
    for other in dict.fromkeys(slower[:1] + slower[-1:]):
        gaps = {cause: seconds - own[cause] for cause, seconds in seconds_by_cause(other).items()}
        first, second, *_, last = sorted(gaps, key=gaps.__getitem__, reverse=True)
        text = f"{format_seconds(gaps[first])} on {first}"
        text += f" and {format_seconds(gaps[second])} on {second}" * (gaps[second] > least)
        text += f", and loses {format_seconds(-gaps[last])} on {last}" * (gaps[last] < -least)
        yield f"Against layout {plan.frontier.index(other) + 1}, each step saves {text}."


def table(plan: Plan) -> Table:
    rows, fastest = [["", "layout", "step", "", "memory", ""]], plan.frontier[0].estimate.step_seconds
    for number, option in enumerate(plan.frontier, 1):
        step, memory = option.estimate.step_seconds, option.estimate.memory
        times = format_seconds(step, fastest), f"{step / fastest - 1:+.1%}" * (number > 1)
        peak = format_bytes(memory.most) if memory else "unknown"
        remark = "recommended" * (option is plan.recommended)
        rows.append([str(number), option_name(option), *times, peak, remark])
    return rows, "rlrrrl"


def assumptions(plan: Plan, layouts: Layouts) -> Iterator[str]:
    yield (
        f"The search weighed {plural(layouts.considered, 'layout')} or groups of them: "
        f"{plan.left_out.get('memory', 0):,} did not fit in memory, "
        f"and it simulated the {layouts.simulated:,} most promising."
    )
    if not (best := plan.recommended):
        return
    least, batch = layouts.least_step_seconds or 0.0, layouts.asked.global_batch
    margin = math.ceil(1000 * (1 - least / best.estimate.step_seconds)) / 1000
    yield (
        f"No layout in the search beats the recommended one{f' by more than {margin:.1%}' * (margin > 0)}. "
        "Kernels, compilation, the experts' dispatch and what you gave were not varied."
    )
    if best.asked.framework and best.gpus > 1 and best.asked.framework_spec.trainer:
        yield "Under Trainer the model was not split. Without --framework, the search tries that too."
    if layouts.rounded:
        yield f"No layout divides the global batch, so it is {batch:,}."
    if not best.asked.global_batch and best.prediction.batch_known:
        yield f"The global batch is held at {batch:,}. Give yours with --global-batch."
    if best.layout.offload != "none":
        yield "The host is assumed to have the memory for what is offloaded."
    yield from basis_sentences([best.prediction])
