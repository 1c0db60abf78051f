"""The set-ups that `plan` chooses from: the price file's machines, narrowed or extended by the question."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from emulator.common.errors import InputError
from emulator.hardware.usual import usual_node_gpus
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario, flag
from emulator.scenario.model import model_of
from emulator.scenario.sources import calibration_of, gpu_named, trace_of
from emulator.strategies.registry import STRATEGIES
from emulator.studies.plan.prices import Offer
from emulator.studies.sweep import MAX_SWEEP, expand

_STRATEGIES = ("ddp", "dp")
_SHARDED: tuple[str, ...] = ("zero1", "fsdp")
BATCHES_TRIED = 3
_LARGEST_BATCH = 4
"""Times the workload's own."""
_MACHINE_FIELDS = ("gpu", "gpus", "link", "network", "nodes", "strategy")
_JOB_FIELDS = ("model", "trace", "params", "samples", "tokens", "dataset", "epochs")

Axes = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Candidate:
    offer: Offer
    scenario: Scenario
    batches: tuple[int | None, ...]
    """Batches per GPU to try, the largest first. None leaves the scenario's own."""
    fallbacks: tuple[str, ...]
    """Strategies to try too if a batch does not fit. Where memory suffices, sharding is not worth a rewrite."""
    searched: bool = False
    """A language model: its layout is searched, at the scenario's global batch."""


def candidates(offers: Sequence[Offer], axes: Axes, max_global_batch: int | None) -> list[Candidate]:
    if "gpus_per_node" in axes:
        raise InputError(
            "comes from the price file. Use --gpus or --nodes to narrow the search.", "--gpus-per-node"
        )
    if "price" in axes:
        raise InputError("comes from the price file. Leave out this or --prices.", "--price")
    found: list[Candidate] = []
    for job in _jobs(axes):
        for offer in (offer for offer in offers if _is_wanted(offer, axes)):
            for gpus, nodes in _sizes(offer, axes):
                strategies = [
                    name
                    for name in axes.get("strategy", _STRATEGIES)
                    if nodes == 1 or not STRATEGIES[name].one_process
                ]
                machine: dict[str, Any] = {"gpu": offer.gpu, "gpus": gpus, "link": offer.link}
                if nodes > 1:
                    machine |= {"nodes": nodes, "network": offer.network, **dict(offer.fabric)}
                elif gpus > usual_node_gpus(gpu_named(offer.gpu), gpus):
                    machine["nodes"] = 1
                batches = _batches(job, gpus, max_global_batch)
                if model_of(job).is_language:
                    sized = _with_global_batch(replace(job, **machine), max_global_batch)
                    for strategy in strategies if "strategy" in axes else [None]:
                        found.append(Candidate(offer, replace(sized, strategy=strategy), (None,), (), True))
                    strategies = []
                for strategy in strategies[: None if gpus > 1 else 1]:  # one GPU runs the bare model
                    scenario = replace(job, strategy=strategy, **machine)
                    shard = strategy == "ddp" and gpus > 1 and "strategy" not in axes
                    found.append(Candidate(offer, scenario, batches, _SHARDED if shard else ()))
                if len(found) > MAX_SWEEP:
                    raise InputError(
                        f"this search is past the limit of {MAX_SWEEP:,} set-ups. Narrow it with --gpu or --gpus."
                    )
    if not found:
        given = " and ".join(flag(name) for name in _MACHINE_FIELDS if name in axes)
        raise InputError(f"no machine in it matches {given}. Add one, or ask for another.", "--prices")
    return found


def _jobs(axes: Axes) -> list[Scenario]:
    """Every combination of what is not the machine, with the baseline pinned to the GPU that it was measured on."""
    for name, values in axes.items():
        if len(values) > 1 and (name in _JOB_FIELDS or name.startswith("baseline_")):
            raise InputError("a plan is for one job. Give one value, without commas.", flag(name))
    jobs = []
    for job in expand({name: values for name, values in axes.items() if name not in _MACHINE_FIELDS}):
        if job.has_baseline and not job.baseline_gpu:
            calibration, named = calibration_of(job), axes.get("gpu", ())
            gpu = named[0] if len(named) == 1 else trace_of(job).gpu or (calibration and calibration.gpu)
            if not gpu:
                raise InputError("say which GPU the baseline was measured on.", "--baseline-gpu")
            job = replace(job, baseline_gpu=gpu)
        if (job.baseline_gpus or 1) > 1 and not job.baseline_setup:
            raise InputError(
                "say how the baseline's GPUs were joined, like 'strategy=ddp link=pcie4'.", "--baseline-setup"
            )
        if model_of(job).is_language:
            if not (job.tokens or job.samples or job.dataset):
                raise InputError("a plan needs the size of the job. Add --tokens, or --samples and --epochs.")
        elif resolve(job).scenario.samples is None:
            raise InputError("a plan needs the size of the job. Add --samples or --dataset, and --epochs.")
        jobs.append(pin_baseline(job))
    return jobs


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


def _sizes(offer: Offer, axes: Axes) -> Iterator[tuple[int, int]]:
    """GPUs and nodes: part of one node, or whole nodes."""
    whole = [offer.gpus * nodes for nodes in axes.get("nodes", _doublings(offer.max_nodes))]
    for gpus in sorted({*axes.get("gpus", [*_doublings(offer.gpus), *whole])}):
        nodes = -(-gpus // offer.gpus)
        if (
            nodes <= offer.max_nodes
            and nodes in axes.get("nodes", [nodes])
            and (nodes == 1 or gpus % nodes == 0)
        ):
            yield gpus, nodes


def _with_global_batch(s: Scenario, most: int | None) -> Scenario:
    """A larger batch only ever saves time, so a language model gets the largest that is allowed."""
    gpus = s.gpus or 1
    if s.global_batch or s.accumulation or (s.batch_per_gpu and not most):
        return s
    step = gpus * (s.batch_per_gpu or 1)
    return replace(s, global_batch=(most // step * step or most) if most else _LARGEST_BATCH * gpus)


def _batches(job: Scenario, gpus: int, max_global_batch: int | None) -> tuple[int | None, ...]:
    trace = trace_of(job)
    if job.batch_per_gpu or job.global_batch or not trace.batch_known:
        return (None,)
    largest = _LARGEST_BATCH * trace.batch
    if max_global_batch:
        largest = min(
            largest, max_global_batch // (gpus * (job.accumulation or trace.loop.accumulation or 1))
        )
    return tuple(largest >> halvings for halvings in range(largest.bit_length()))
