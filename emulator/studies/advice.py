"""What to change: a few likely remedies, each simulated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from emulator.common.errors import InputError
from emulator.hardware.names import CALIBRATED, parse_network
from emulator.prediction.bottleneck import sped_up
from emulator.prediction.estimate import Estimate
from emulator.prediction.predict import Prediction
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import BASELINE_SETUP, MAX_ACCUMULATION, parse_setup, setup_text
from emulator.studies.efficiency import INSTANT, efficiency_lost
from emulator.studies.sweep import PINNED_BY
from emulator.studies.variations import resized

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
    """The share of the time that infinitely fast links and network would save. None on one GPU.

    Where the bottleneck is `link`, this counts copies from the host, as that does.
    """
    efficiency_lost: Mapping[str, float] | None
    """Shares of the time by cause, which sum to 1 - efficiency. None without a speedup."""


def advise(p: Prediction) -> Advice:
    own = p.estimate.seconds_per_sample
    too_large = p.fits_memory is False
    fewer = [] if too_large else _tried(p, _fewer_gpus(p))[:1]
    fewer = [each for each in fewer if each.time_saved >= _SLOWER]
    found = _tried(p, _ways_to_fit(p) if too_large else _ways_to_gain(p)) + fewer
    found = [each for each in found if too_large or each.time_saved >= WORTHWHILE]
    if any(each.changes == {"strategy": "ddp"} for each in found):  # then sharding is needless
        found = [each for each in found if each.changes != {"strategy": "fsdp"}]
    ceiling = None
    if p.scenario["gpus"] > 1:
        uploads = ["upload"] * (p.bottleneck == "link")
        instant = p.estimate.of(sped_up(p.job, "link", "network", *uploads, times=INSTANT))
        # Another link can also bring another PCIe generation, which speeds up the input's copy.
        by_link = [each.time_saved for each in found if each.changes.keys() & {"link", "network"}]
        ceiling = max(0.0, 1 - instant.seconds_per_sample / own, *by_link)
    return Advice(
        suggestions=tuple(sorted(found, key=lambda each: -each.time_saved)[:MOST_SUGGESTIONS]),
        fastest_gpus=fewer[0].changes["gpus"] if fewer else None,
        most_saved_by_link=ceiling,
        efficiency_lost=efficiency_lost(p),
    )


def _tried(p: Prediction, candidates: Iterator[_Changes]) -> list[Suggestion]:
    """Those that can run, the best first."""
    found = []
    for changes in candidates:
        try:
            if (answer := Estimate(resolve(replace(p.asked, **changes)))).fits:
                found.append(_suggestion(p, changes, answer))
        except InputError:  # such as a larger batch that leaves an epoch without a whole one
            continue
    return sorted(found, key=lambda each: -each.time_saved)


def _suggestion(p: Prediction, changes: _Changes, answer: Estimate) -> Suggestion:
    pinned = [PINNED_BY[name] for name in changes if name in PINNED_BY and p.asked.has_baseline]
    baseline = {name: getattr(p.asked, name) for name in pinned}
    if p.asked.baseline_setup and changes.keys() & {"gpus", *BASELINE_SETUP}:
        setup = parse_setup(p.asked.baseline_setup).items()
        baseline["baseline_setup"] = setup_text({k: v for k, v in setup if v is not None or k in changes})
    return Suggestion(
        changes=changes | baseline,
        step_seconds=answer.step_seconds,
        epoch_seconds=answer.epoch.seconds if answer.epoch else None,
        samples_per_second=answer.setup.job.step_samples / answer.step_seconds,
        time_saved=1 - answer.seconds_per_sample / p.estimate.seconds_per_sample,
    )


def _fewer_gpus(p: Prediction) -> Iterator[_Changes]:
    gpus, sizes = p.scenario["gpus"], p.job.machine.nodes.sizes
    # Half as many can only be faster if these are at most half used.
    if gpus > 1 and (p.efficiency or p.resources["compute"] / p.step_seconds) < 0.55:
        half = sizes[0] * (len(sizes) // 2) if len(sizes) > 1 else gpus // 2
        for count in {1, half, sizes[0]} - {gpus}:
            yield resized(p, count)


def _ways_to_gain(p: Prediction) -> Iterator[_Changes]:
    s, job = p.scenario, p.job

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
    if p.batch_known and p.fits_memory:
        name = "global_batch" if p.asked.global_batch else "batch_per_gpu"
        yield {name: 2 * s[name]}


def _faster_links(p: Prediction) -> Iterator[_Changes]:
    """Only what is sold with this GPU."""
    s, machine, gpu = p.scenario, p.job.machine, p.job.workload.gpu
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
        smaller = {} if p.asked.global_batch else {"batch_per_gpu": max(1, s["batch_per_gpu"] // parts)}
        if s["accumulation"] * parts <= MAX_ACCUMULATION:
            yield smaller | {"accumulation": s["accumulation"] * parts}
    if s["gpus"] > 1:
        if p.job.strategy.one_process:
            yield {"strategy": "ddp"}
            if not s["loss_in_model"]:
                yield {"loss_in_model": True}
        if "weights" not in p.job.strategy.shards:
            yield {"strategy": "fsdp"}
