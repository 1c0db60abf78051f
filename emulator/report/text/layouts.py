"""A plan without prices in words: the layout to use, the others, why it wins, and how to launch it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from emulator.common.text import plural, printable
from emulator.common.units import format_bytes, format_seconds
from emulator.frameworks import framework_of
from emulator.prediction.estimate import Estimate
from emulator.report import wording
from emulator.report.money import cost_text
from emulator.report.titles import precision_name
from emulator.scenario.model import model_of
from emulator.studies.plan.result import Layouts, Option, Plan

HEADING = "The fastest layouts that fit, leaving out minor variants:"
ALIGN = "rlrrrl"
CAUSES = {
    "compute": (),
    "traffic inside layers": ("tensor-parallel", "context-parallel", "expert-parallel"),
    "the pipeline's bubble and sends": ("bubble", "send"),
    "traffic between replicas": (
        "allreduce",
        "allgather",
        "reduce-scatter",
        "replicate",
        "gather",
        "reduce",
    ),
    "the optimizer": ("optimizer",),
    "offloading": ("offload",),
}
_NOTICEABLE = 0.003


def layout_name(s: Mapping[str, Any]) -> str:
    """From a resolved scenario's fields, in the words of the flags that set them."""
    degrees = " × ".join(f"{name} {s[name]}" for name in ("tp", "cp", "pp") if (s[name] or 1) > 1)
    late, several = framework_of(s["framework"]).engine != "torch", s["gpus"] > 1
    parts = [
        s["framework"] if s["layers"] and several else "",
        degrees,
        f"ep {s['ep']}" * ((s["ep"] or 1) > 1),
        f"{s['pp_schedule']}" + f" × {s['virtual_stages']}" * (s["virtual_stages"] != 1)
        if s["pp_schedule"]
        else "",
        ("hybrid " * (s["sharding"] == "hybrid") + s["strategy"]) * several,
        "overlap" * bool(late and s["overlap"]),
        "tp overlap" * bool(s["tp_overlap"]),
        "no sequence parallel"
        * ((s["tp"] or 1) > 1 and s["sequence_parallel"] is False and bool(s["layers"])),
        f"micro-batch {s['batch_per_gpu']:,}",
        f"recompute {s['recompute']}" * (s["recompute"] != "none"),
        "fused loss" * bool(s["fused_loss"]),
        f"offload {s['offload']}" * (s["offload"] != "none"),
    ]
    return ", ".join(filter(None, parts))


def _estimate(option: Option) -> Estimate:
    return option.estimate or option.prediction.estimate


def option_name(option: Option) -> str:
    return layout_name(vars(_estimate(option).setup.scenario))


def seconds_by_cause(option: Option) -> dict[str, float]:
    """Whatever phase has no cause of its own counts as compute."""
    cause_of = {name: cause for cause, names in CAUSES.items() for name in names}
    if _estimate(option).setup.job.machine.gpus == 1:  # FSDP then gathers only from the host
        cause_of |= dict.fromkeys(CAUSES["traffic between replicas"], "offloading")
    seconds = dict.fromkeys(CAUSES, 0.0)
    for name, phase in _estimate(option).phases.items():
        seconds[cause_of.get(name, "compute")] += phase.seconds
    return seconds


def title(plan: Plan, layouts: Layouts) -> str:
    s = layouts.asked
    if not plan.recommended:
        return printable(f"{s.model or 'The trace'} · {s.gpus:,} × {s.gpu}")
    p = plan.recommended.prediction
    machine = f"{s.gpus:,} × {plan.recommended.machine}" + f", {p.topology}" * (s.gpus != 1)
    length = f" of {(s.input or '').removeprefix('seq:')} tokens" * s.is_language
    noun = "pair" if s.objective == "dpo" else "sequence" if s.is_language else "sample"
    batch = f"steps of {plural(s.global_batch or 1, noun)}{length}"
    tuning = s.tuning * (s.tuning != "full") if s.tuning else ""
    return printable(
        " · ".join(
            filter(None, (p.model_name, machine, batch * p.batch_known, precision_name(s.precision), tuning))
        )
    )


def headline(plan: Plan, layouts: Layouts) -> str:
    if not plan.recommended:
        fix = "Try more GPUs, or see `predict` for what would fit by changing the result."
        if layouts.more_gpus:
            fix = f"{layouts.more_gpus['gpus']:,} GPUs would hold it: {wording.flags_text(layouts.more_gpus)}"
        return f"No layout fits in memory. {fix}"
    best, p = plan.recommended, plan.recommended.prediction
    interval = wording.step_range_text(p)
    figures = [f"A step takes {format_seconds(p.step_seconds)} ({interval})"]
    figures += (
        [f"{p.tokens_per_second:,.0f} tokens/s"] if p.tokens_per_second and p.scenario["layers"] else []
    )
    figures += [f"MFU {p.mfu:.0%}"] if p.mfu else []
    figures += [f"and the whole job {format_seconds(best.seconds)}"] if p.epoch_seconds else []
    failures = " with its failures" * bool(p.epoch_seconds and p.goodput)
    cost = f" {'It' if p.cost else 'A run of 1,000 steps'} costs {cost_text(p)}." * plan.is_priced
    return f"Use {option_name(best)}. {', '.join(figures)}{failures}.{cost}"


def _number(plan: Plan, option: Option) -> int:
    return plan.frontier.index(option) + 1


def cautions(plan: Plan, layouts: Layouts) -> list[str]:
    best, sentences = plan.recommended, []
    if not best:
        return []
    step, fastest = _estimate(best).step_seconds, _estimate(plan.frontier[0]).step_seconds
    if best is not plan.frontier[0]:
        gain = 1 - fastest / step
        share = "under 0.1%" if gain < 0.001 else f"{gain:.1%}"
        cramped = _estimate(plan.frontier[0]).close_call and not _estimate(best).close_call
        why = "it is a close call for memory" if cramped else "this one is simpler"
        sentences.append(f"Layout 1 is {share} faster, but {why}.")
    if others := [str(_number(plan, each)) for each in plan.too_close if each is not plan.frontier[0]]:
        sentences.append(
            f"Too close to call: the intervals cannot separate it from layout{'s' * (len(others) > 1)} "
            f"{', '.join(others)}. If that much matters, time a few steps of each."
        )
    if _estimate(best).close_call:
        sentences.append(
            "It fits, but it is a close call: what is left is within the error of the memory estimate."
        )
    s = _estimate(best).setup.scenario
    if s.is_split and not model_of(s).decoder:
        sentences.append(
            "This split is inferred from the model's trace, and you would have to write it. "
            "For the best without one, give --tp 1 --pp 1 --ep 1."
        )
    if s.tuning != "full" and s.stack.adapters != "peft":
        sentences.append(
            f"The launch does not add the adapters: under {s.framework} that is left to you. "
            "To stay with PEFT, give --framework transformers."
        )
    return sentences


def reasons(plan: Plan) -> list[str]:
    """Where the recommended layout saves time against the slower ones, and what it pays for that."""
    best = plan.recommended
    if not best:
        return []
    own, step, sentences = seconds_by_cause(best), _estimate(best).step_seconds, []
    slower = [each for each in plan.frontier if _estimate(each).step_seconds > step * (1 + _NOTICEABLE)]
    for other in dict.fromkeys(slower[:1] + slower[-1:]):
        gaps = {cause: seconds - own[cause] for cause, seconds in seconds_by_cause(other).items()}
        ranked = sorted(gaps, key=gaps.__getitem__, reverse=True)
        saved = [each for each in ranked[:2] if each == ranked[0] or gaps[each] > _NOTICEABLE * step]
        text = " and ".join(f"{format_seconds(gaps[each])} on {each}" for each in saved)
        loss = (
            f", and loses {format_seconds(-gaps[ranked[-1]])} on {ranked[-1]}"
            if gaps[ranked[-1]] < -_NOTICEABLE * step
            else ""
        )
        sentences.append(f"Against layout {_number(plan, other)}, each step saves {text}{loss}.")
    shares = (f"{seconds / step:.0%} {cause}" for cause, seconds in own.items() if seconds > 0.005 * step)
    return [f"Its step is {', '.join(shares).replace('% the ', '% ')}.", *sentences]


def rows(plan: Plan) -> list[list[str]]:
    table = [["", "layout", "step", "", "memory", ""]]
    for number, each in enumerate(plan.frontier, 1):
        own, fastest = _estimate(each), _estimate(plan.frontier[0]).step_seconds
        table.append(
            [
                str(number),
                option_name(each),
                format_seconds(own.step_seconds, fastest),
                f"{own.step_seconds / fastest - 1:+.1%}" * (number > 1),
                format_bytes(own.memory.most) if own.memory else "unknown",
                "recommended" * (each is plan.recommended),
            ]
        )
    return table


def assumptions(plan: Plan, layouts: Layouts) -> list[str]:
    sentences = [
        f"Bounded {plural(layouts.considered, 'layout')} or groups of them, "
        f"of which {plan.left_out.get('memory', 0):,} did not fit in memory, "
        f"and simulated the {layouts.simulated:,} most promising."
    ]
    if not (best := plan.recommended):
        return sentences
    early = ", since the search stopped early" * (
        layouts.least_step_seconds != _estimate(plan.frontier[0]).step_seconds
    )
    margin = math.ceil(1000 * (1 - (layouts.least_step_seconds or 0.0) / _estimate(best).step_seconds)) / 1000
    sentences.append(
        f"No layout in the search beats the recommended one{f' by more than {margin:.1%}' * (margin > 0)}{early}. "
        "Kernels, compilation, the experts' dispatch and what you gave were not varied."
    )
    if best.asked.framework and best.gpus > 1 and best.asked.stack.trainer:
        sentences.append(
            "Under Trainer the model was not split. Without --framework, the search tries that too."
        )
    if layouts.rounded:
        sentences.append(f"No layout divides the global batch, so it is {layouts.asked.global_batch:,}.")
    if not best.asked.global_batch and best.prediction.batch_known:
        sentences.append(
            f"The global batch is held at {layouts.asked.global_batch:,}. Give yours with --global-batch."
        )
    if best.layout.offload != "none":
        sentences.append("The host is assumed to have the memory for what is offloaded.")
    return sentences + wording.basis_sentences([best.prediction])
