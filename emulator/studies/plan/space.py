"""The set-ups that `plan` chooses from: the price file's machines, narrowed or extended by the question."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from emulator.common.errors import InputError
from emulator.hardware.usual import usual_node_gpus
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.gpu import gpu_named
from emulator.scenario.model import model_of
from emulator.scenario.sources import calibration_of, trace_of
from emulator.strategies.registry import STRATEGIES
from emulator.studies.plan.prices import Offer
from emulator.studies.sweep import MAX_SWEEP, expand

_STRATEGIES = ("ddp", "dp")
_SHARDED: tuple[str, ...] = ("zero1", "fsdp")
_LARGEST_BATCH = 4
"""The largest batch that is tried is this many times the workload's own."""
_MACHINE_FIELDS = ("gpu", "gpus", "link", "network", "nodes", "strategy")
_JOB_FIELDS = ("model", "trace", "params", "samples", "tokens", "dataset", "epochs")

Axes = Mapping[str, Sequence[Any]]


class Candidate(NamedTuple):
    offer: Offer
    scenario: Scenario
    batches: tuple[int | None, ...] = (None,)
    """Batches per GPU to try, the largest first. None leaves the scenario's own."""
    fallbacks: tuple[str, ...] = ()
    """Strategies to try too if a batch does not fit. Where memory suffices, sharding is not worth a rewrite."""
    searched: bool = False
    """A language model's layout is searched, at the scenario's global batch."""


def candidates(offers: Sequence[Offer], axes: Axes, max_global_batch: int | None) -> list[Candidate]:
    fixes = {
        "gpus_per_node": "Use --gpus or --nodes to narrow the search.",
        "price": "Leave out this or --prices.",
    }
    for name in (name for name in fixes if name in axes):
        raise InputError(f"comes from the price file. {fixes[name]}", flag(name))
    found: list[Candidate] = []
    for job, offer in product(list(_jobs(axes)), [offer for offer in offers if _is_wanted(offer, axes)]):
        for machine in _machines(offer, axes):
            found += _on_machine(offer, job.updated(**machine), axes.get("strategy"), max_global_batch)
        if len(found) > MAX_SWEEP:
            fix = "Narrow it with --gpu or --gpus."
            raise InputError(f"this search is past the limit of {MAX_SWEEP:,} set-ups. {fix}")
    if not found:
        given = " and ".join(flag(name) for name in _MACHINE_FIELDS if name in axes)
        raise InputError(f"no machine in it matches {given}. Add one, or ask for another.", "--prices")
    return found


def _on_machine(
    offer: Offer, job: Scenario, named: Sequence[str] | None, most: int | None
) -> Iterator[Candidate]:
    """`named` are the strategies that were asked for, and `most` is the largest global batch."""
    gpus = job.gpus or 1
    strategies = [
        name for name in named or _STRATEGIES if (job.nodes or 1) == 1 or not STRATEGIES[name].one_process
    ]
    if model_of(job).is_language:
        # A larger batch only ever saves time, so a language model gets the largest that is allowed.
        if not (job.global_batch or job.accumulation or (job.batch_per_gpu and not most)):
            step = gpus * (job.batch_per_gpu or 1)
            job = job.updated(global_batch=(most // step * step or most) if most else _LARGEST_BATCH * gpus)
        for chosen in strategies if named else [None]:
            yield Candidate(offer, job.updated(strategy=chosen), searched=True)
        return
    for strategy in strategies[: None if gpus > 1 else 1]:  # one GPU runs the bare model
        fallbacks = _SHARDED if strategy == "ddp" and gpus > 1 and not named else ()
        yield Candidate(offer, job.updated(strategy=strategy), _batches(job, most), fallbacks)


def _jobs(axes: Axes) -> Iterator[Scenario]:
    """Gives every combination of what is not the machine, with any baseline pinned to its own GPU."""
    for name, values in axes.items():
        if len(values) > 1 and (name in _JOB_FIELDS or name.startswith("baseline_")):
            raise InputError("a plan is for one job. Give one value, without commas.", flag(name))
    for job in expand({name: values for name, values in axes.items() if name not in _MACHINE_FIELDS}):
        if job.has_baseline and not job.baseline_gpu:
            calibration, named = calibration_of(job), axes.get("gpu", ())
            gpu = named[0] if len(named) == 1 else trace_of(job).gpu or (calibration and calibration.gpu)
            if not gpu:
                raise InputError("say which GPU the baseline was measured on.", "--baseline-gpu")
            job = job.updated(baseline_gpu=gpu)
        if (job.baseline_gpus or 1) > 1 and not job.baseline_setup:
            example = "'strategy=ddp link=pcie4'"
            raise InputError(f"say how the baseline's GPUs were joined, like {example}.", "--baseline-setup")
        if model_of(job).is_language:
            if not (job.tokens or job.samples or job.dataset):
                raise InputError("a plan needs the size of the job. Add --tokens, or --samples and --epochs.")
        elif resolve(job).scenario.samples is None:
            raise InputError("a plan needs the size of the job. Add --samples or --dataset, and --epochs.")
        yield pin_baseline(job)


def _is_wanted(offer: Offer, axes: Axes) -> bool:
    gpu = gpu_named(offer.gpu)
    link = offer.link or gpu.usual_link
    links = {link, gpu.pcie_link} if link == "pcie" else {link, "pcie"} if link.startswith("pcie") else {link}
    links |= {"nvlink", "nvswitch"} if links & {"nvlink", "nvswitch"} else set()
    return (
        gpu in [gpu_named(name) for name in axes.get("gpu", [offer.gpu])]
        and bool(links.intersection(axes.get("link", links)))
        and offer.network in axes.get("network", [offer.network])
    )


def _doublings(most: int) -> list[int]:
    return sorted({most, *(2**n for n in range(most.bit_length()))})


def _machines(offer: Offer, axes: Axes) -> Iterator[dict[str, Any]]:
    """Gives the fields for each size of an offer: a part of one node, or whole nodes."""
    whole = [offer.gpus * nodes for nodes in axes.get("nodes", _doublings(offer.max_nodes))]
    for gpus in sorted({*axes.get("gpus", [*_doublings(offer.gpus), *whole])}):
        nodes, fields = -(-gpus // offer.gpus), {"gpu": offer.gpu, "gpus": gpus, "link": offer.link}
        if nodes > offer.max_nodes or nodes not in axes.get("nodes", [nodes]) or gpus % nodes:
            continue
        if nodes > 1:
            yield fields | {"nodes": nodes, "network": offer.network, **dict(offer.fabric)}
        else:
            yield fields | ({"nodes": 1} if gpus > usual_node_gpus(gpu_named(offer.gpu), gpus) else {})


def _batches(job: Scenario, most: int | None) -> tuple[int | None, ...]:
    trace = trace_of(job)
    if job.batch_per_gpu or job.global_batch or not trace.batch_known:
        return (None,)
    largest, count = _LARGEST_BATCH * trace.batch, job.accumulation or trace.loop.accumulation or 1
    largest = min(largest, most // ((job.gpus or 1) * count)) if most else largest
    return tuple(largest >> halvings for halvings in range(largest.bit_length()))
