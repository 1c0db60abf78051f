"""What to change: a few likely remedies, each simulated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from emulator.common.errors import InputError
from emulator.hardware.names import CALIBRATED, parse_network
from emulator.prediction.predict import Prediction
from emulator.scenario.fields import MAX_ACCUMULATION
from emulator.studies.sweep import TWINS
from emulator.studies.variations import Estimate, estimate, estimate_if_it_fits, resized, sample_seconds

MOST_SUGGESTIONS = 3
WORTHWHILE = 0.03
"""The least share of the time that a change must save to be worth naming."""

_FASTER_NETWORKS = ("eth-100g", "ib-200g", "ib-8x200g", "ib-8x400g")
_MOST_WORKERS = 32
_SLOWER = 0.01
_Changes = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    changes: Mapping[str, Any]
    """Fields to set in the question. With a baseline, they include what it was measured with."""
    step_seconds: float
    epoch_seconds: float | None
    samples_per_second: float
    time_saved: float
    """As a share of the epoch, or else of the time per sample. Negative if the change costs time."""


@dataclass(frozen=True, kw_only=True)
class Advice:
    suggestions: tuple[Suggestion, ...]
    """The best first. If the job does not fit in memory, these are ways to make it fit."""
    fastest_gpus: int | None
    """A smaller GPU count that would be faster, if one was found."""
    most_saved_by_link: float | None
    """The share of the time that infinitely fast links and network would save. None on one GPU."""


def advise(p: Prediction) -> Advice:
    own = sample_seconds(p)
    too_large = p.fits_memory is False
    fewer = [] if too_large else _tried(p, _fewer_gpus(p))[:1]
    fewer = [each for each in fewer if each.time_saved >= _SLOWER]
    found = _tried(p, _ways_to_fit(p) if too_large else _ways_to_gain(p)) + fewer
    found = [each for each in found if too_large or each.time_saved >= WORTHWHILE]
    if any(each.changes == {"strategy": "ddp"} for each in found):  # then sharding is needless
        found = [each for each in found if each.changes != {"strategy": "fsdp"}]
    ceiling = None
    if p.scenario["gpus"] > 1:
        instant = replace(p._setup, job=p._setup.job.slowed(links=1e-6))
        # Another link can also bring another PCIe generation, which speeds up the input's copy.
        by_link = [each.time_saved for each in found if each.changes.keys() & {"link", "network"}]
        ceiling = max(0.0, 1 - estimate(instant).seconds_per_sample / own, *by_link)
    return Advice(
        suggestions=tuple(sorted(found, key=lambda each: -each.time_saved)[:MOST_SUGGESTIONS]),
        fastest_gpus=fewer[0].changes["gpus"] if fewer else None,
        most_saved_by_link=ceiling,
    )


def _tried(p: Prediction, candidates: Iterator[_Changes]) -> list[Suggestion]:
    """Those that can run, the best first."""
    found = []
    for changes in candidates:
        try:
            answer = estimate_if_it_fits(replace(p._asked, **changes))
        except InputError:  # such as a larger batch that leaves an epoch without a whole one
            continue
        if answer:
            found.append(_suggestion(p, changes, answer))
    return sorted(found, key=lambda each: -each.time_saved)


def _suggestion(p: Prediction, changes: _Changes, answer: Estimate) -> Suggestion:
    twins = [TWINS[name] for name in changes if name in TWINS and p._asked.has_baseline]
    return Suggestion(
        changes=changes | {twin: getattr(p._asked, twin) for twin in twins},
        step_seconds=answer.step_seconds,
        epoch_seconds=answer.epoch.seconds if answer.epoch else None,
        samples_per_second=answer.setup.job.step_samples / answer.step_seconds,
        time_saved=1 - answer.seconds_per_sample / sample_seconds(p),
    )


def _fewer_gpus(p: Prediction) -> Iterator[_Changes]:
    gpus, sizes = p.scenario["gpus"], p._setup.job.machine.nodes.sizes
    # Half as many can only be faster if these are at most half used.
    if gpus > 1 and p.efficiency < 0.55:
        half = sizes[0] * (len(sizes) // 2) if len(sizes) > 1 else gpus // 2
        for count in {1, half, sizes[0]} - {gpus}:
            yield resized(p, count)


def _ways_to_gain(p: Prediction) -> Iterator[_Changes]:
    s, job = p.scenario, p._setup.job

    def matters(*resources: str) -> bool:
        return sum(p.resources[each] for each in resources) > WORTHWHILE * p.step_seconds

    if s["gpus"] > 1 and (job.strategy.one_process or "gradients" in job.strategy.shards):
        yield {"strategy": "ddp"}
    if matters("link", "network"):
        yield from _faster_links(p)
    if matters("link") and s["input_on"] == "host":
        yield {"input_on": "pinned"}
    if matters("loader") and (loader := job.habits.loader):
        busy = max(p.step_seconds - p.resources["loader"], 1e-9) / job.batch.accumulation
        needed = int(loader.sample_seconds * job.batch.size / busy) + 1
        most = max(1, int(loader.cores) - 1) if loader.cores else _MOST_WORKERS
        if (workers := min(needed, most)) != loader.workers:
            yield {"workers": workers}
    if p._setup.trace.batch_known and p.fits_memory:
        name = "global_batch" if p._asked.global_batch else "batch_per_gpu"
        yield {name: 2 * s[name]}


def _faster_links(p: Prediction) -> Iterator[_Changes]:
    """Only what is sold with this GPU."""
    s, machine, gpu = p.scenario, p._setup.job.machine, p._setup.job.workload.gpu
    if gpu.is_cpu:
        return
    if gpu.nvlink and machine.node_gpus > 1 and machine.interconnect.transport != "nvlink":
        link = "xgmi" if gpu.nvlink.form == "xgmi" else "nvlink"
    else:
        link = gpu.usual_link if machine.node_gpus > 1 else gpu.pcie_link
    if link != s["link"] and s["backend"] != "gloo":
        yield {"link": link}
    if s["network"] and s["network"] != CALIBRATED:
        own = parse_network(s["network"])
        for name in _FASTER_NETWORKS:
            other = parse_network(name)
            if other.nics * other.rate >= 2 * own.nics * own.rate and (
                other.kind != "eth" or own.kind == "eth"
            ):
                yield {"network": name}
                break


def _ways_to_fit(p: Prediction) -> Iterator[_Changes]:
    s = p.scenario
    if p.max_batch_per_gpu:
        # Accumulating keeps the global batch, and so what the model learns.
        parts = 2 ** (-(-s["batch_per_gpu"] // p.max_batch_per_gpu) - 1).bit_length()
        smaller = {} if p._asked.global_batch else {"batch_per_gpu": max(1, s["batch_per_gpu"] // parts)}
        if s["accumulation"] * parts <= MAX_ACCUMULATION:
            yield smaller | {"accumulation": s["accumulation"] * parts}
    if s["gpus"] > 1:
        if p._setup.job.strategy.one_process:
            yield {"strategy": "ddp"}
            if not s["loss_in_model"]:
                yield {"loss_in_model": True}
        if "weights" not in p._setup.job.strategy.shards:
            yield {"strategy": "fsdp"}
