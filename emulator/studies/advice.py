"""What to change: a few likely remedies, each simulated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from emulator.common.errors import InputError
from emulator.hardware.names import CALIBRATED, parse_network
from emulator.prediction.bottleneck import sped_up
from emulator.prediction.estimate import Estimate
from emulator.prediction.nearby import nearby_seconds
from emulator.prediction.predict import Prediction
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import BASELINE_SETUP, parse_setup, setup_text
from emulator.strategies.data_parallel import plans_again
from emulator.strategies.simulate import is_costly
from emulator.studies.efficiency import INSTANT, efficiency_lost
from emulator.studies.layouts.layout import Layout
from emulator.studies.sweep import PINNED_BY
from emulator.studies.variations import resized
from emulator.trace.inputs import parse_input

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
    """As a share of the epoch, or else of the time per sample or token. Negative if the change costs time."""
    global_batch: int
    peak_memory_bytes: int | None
    link_share: float
    """The share of its step that waits for transfers between the GPUs."""
    estimate: Estimate = field(repr=False, compare=False)
    """That of the job with the changes made, which is what any words about it must be drawn from."""


@dataclass(frozen=True, kw_only=True)
class Advice:
    suggestions: tuple[Suggestion, ...]
    """The best first. If the job does not fit in memory, these are ways to make it fit."""
    changing_result: tuple[Suggestion, ...] = ()
    """Ways to make it fit that change what the model learns, where the others cost time or there are none."""
    more_gpus: Suggestion | None = None
    """The fewest GPUs that would hold it, where these can only do so by offloading, or not at all."""
    fastest_gpus: int | None
    """A smaller GPU count that would be faster, if one was found."""
    most_saved_by_link: float | None
    """The share of the time that infinitely fast links and network would save. None on one GPU.

    Where the bottleneck is `link`, this counts copies from the host, as that does.
    """
    efficiency_lost: Mapping[str, float] | None
    """Shares of the time by cause, which sum to 1 - efficiency. None without a speedup."""


def advise(p: Prediction) -> Advice:
    if p.fits_memory is False:
        return _advise_on_memory(p)
    fewer = _tried(p, islice(_fewer_gpus(p), 1 if is_costly(p.job) else None))[:1]
    fewer = [each for each in fewer if each.time_saved >= _SLOWER]
    found = _tried(p, _most_promising(p) if _splittable(p) else _ways_to_gain(p)) + fewer
    if _splittable(p) and p.estimate.traffic_share > WORTHWHILE:
        from emulator.studies.layouts import fit

        same = [way.estimate for way in found if way.changes.keys() <= {*Layout._fields}]
        now = min([p.estimate, *same], key=lambda way: way.seconds_per_sample)
        found += [_suggestion(p, *way) for way in fit.split_anew(p, now)]
    found = [each for each in found if each.time_saved >= WORTHWHILE]
    return Advice(
        suggestions=_best_few(found),
        fastest_gpus=fewer[0].changes["gpus"] if fewer else None,
        most_saved_by_link=_most_saved_by_link(p, found),
        efficiency_lost=efficiency_lost(p),
    )


def _splittable(p: Prediction) -> bool:
    """A language model under DataParallel gets the advice that any other module gets."""
    return bool(p.scenario["layers"]) and not p.job.strategy.one_process


def _advise_on_memory(p: Prediction) -> Advice:
    from emulator.studies.layouts import fit  # the search is slow to load, and most answers need none

    s, remedies = p.scenario, fit.ways_to_fit(p)
    if s["gpus"] > 1:
        remedies[:0] = fit.split_anew(p, remedies[0].estimate if remedies else None)
    found = [_suggestion(p, *each) for each in remedies]
    if not _splittable(p):
        found += _tried(p, (each for each in _single_remedies(p) if all(each != r.changes for r in remedies)))
    best = next(
        (way.estimate for way in remedies if way.estimate.setup.scenario.offload == s["offload"]), None
    )
    stuck = not best
    dear = bool(best and s["layers"] and best.setup.scenario.recompute != s["recompute"])
    compromises: Iterable[fit.Remedy] = ()
    if stuck or (dear and not is_costly(p.job)):
        to_beat = best.step_seconds * (1 - WORTHWHILE) if best else math.inf
        compromises = islice(fit.compromises(p, to_beat), MOST_SUGGESTIONS if stuck else 2)
    larger = fit.on_more_gpus(p.asked, p.estimate.setup.scenario) if stuck else None
    return Advice(
        suggestions=_best_few(found),
        changing_result=_best_few([_suggestion(p, *each) for each in compromises]),
        more_gpus=larger and _suggestion(p, *larger),
        fastest_gpus=None,
        most_saved_by_link=_most_saved_by_link(p, []),
        efficiency_lost=efficiency_lost(p),
    )


def _best_few(found: list[Suggestion]) -> tuple[Suggestion, ...]:
    if any(each.changes == {"strategy": "ddp"} for each in found):  # then sharding is needless
        found = [each for each in found if each.changes != {"strategy": "fsdp"}]
    return tuple(sorted(found, key=lambda each: -each.time_saved)[:MOST_SUGGESTIONS])


def _most_saved_by_link(p: Prediction, found: list[Suggestion]) -> float | None:
    if p.scenario["gpus"] == 1:
        return None
    instant = sped_up(p.job, "link", "network", *["upload"] * (p.bottleneck == "link"), times=INSTANT)
    if is_costly(p.job):
        left = nearby_seconds(p.job, p.resources, instant) / p.step_seconds
    else:
        left = p.estimate.of(instant).seconds_per_sample / p.estimate.seconds_per_sample
    # Another link can also bring another PCIe generation, which speeds up the input's copy.
    return max(
        0.0, 1 - left, *(each.time_saved for each in found if each.changes.keys() & {"link", "network"})
    )


def _tried(p: Prediction, candidates: Iterable[_Changes]) -> list[Suggestion]:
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
    job, shorter = answer.setup.job, 1.0
    if changes.keys() & {"seq_len", "input"}:
        shorter = parse_input(answer.setup.scenario.input).size / parse_input(p.scenario["input"]).size
    return Suggestion(
        changes=changes | baseline,
        step_seconds=answer.step_seconds,
        epoch_seconds=answer.epoch.seconds if answer.epoch else None,
        samples_per_second=job.step_samples / answer.step_seconds,
        time_saved=1 - answer.seconds_per_sample / shorter / p.estimate.seconds_per_sample,
        global_batch=job.step_samples,
        peak_memory_bytes=round(answer.memory.most) if answer.memory else None,
        link_share=answer.traffic_share,
        estimate=answer,
    )


def _most_promising(p: Prediction) -> list[_Changes]:
    """A language model takes long to simulate, so its candidates are ranked without doing so."""
    from emulator.studies.layouts.gains import Promise, promises

    s, found = p.scenario, list[Promise](promises(p))
    once = ["bubble", "optimizer", "offload"]
    once += ["allreduce", "allgather", "reduce-scatter"] * (
        s["pp"] > 1 or "gradients" not in p.job.strategy.shards
    )
    halved = sum(each.seconds for name, each in p.phases.items() if name in once) / p.step_seconds / 2
    # Twice the micro-batches halve what a step pays once. That changes the global batch, so it comes last,
    # unless there is a bubble for it to shrink.
    if halved > 2 * WORTHWHILE:
        doubled = [name for name in ("global_batch", "accumulation") if getattr(p.asked, name)] or [
            "accumulation"
        ]
        found.append((halved if s["pp"] > 1 else WORTHWHILE, {name: 2 * s[name] for name in doubled}))
    if experts := p.phases.get("expert-parallel"):
        share = experts.seconds / p.step_seconds / 2
        found += [(share, {"dispatcher": "deepep"})] * (s["dispatcher"] == "alltoall" and s["nodes"] > 1)
        pairs = s["accumulation"] > 1 and not (s["ep_overlap"] or s["shared_overlap"])
        found += [(share, {"ep_overlap": True})] * (
            pairs and p.estimate.setup.scenario.stack.layers.transformer_engine
        )
    for changes in _ways_to_gain(p):
        if name := next((each for each in ("link", "network") if each in changes), None):
            found.append((p.resources[name] / p.step_seconds / 2, changes))
        elif "precision" in changes:
            found.append((p.resources["compute"] / p.step_seconds / 2, changes))
        elif "workers" in changes:
            found.append((p.resources["loader"] / p.step_seconds, changes))
    ranked = [changes for gain, changes in sorted(found, key=lambda each: -each[0]) if gain >= WORTHWHILE]
    return ranked[: 1 if is_costly(p.job) else MOST_SUGGESTIONS]


def _fewer_gpus(p: Prediction) -> Iterator[_Changes]:
    gpus, sizes = p.scenario["gpus"], p.job.machine.nodes.sizes
    # Half as many can only be faster if these are at most half used.
    if gpus > 1 and (p.efficiency or p.resources["compute"] / p.step_seconds) < 0.55:
        half = sizes[0] * (len(sizes) // 2) if len(sizes) > 1 else gpus // 2
        s = p.estimate.setup.scenario
        least = math.lcm(s.replica_gpus, (s.pp or 1) * (s.ep or 1))
        counts = {half, sizes[0], least} if not s.is_language or p.efficiency else {half}
        for count in sorted({max(1, each // least) * least for each in counts} - {gpus}, reverse=True):
            yield resized(p, count)


def _ways_to_gain(p: Prediction) -> Iterator[_Changes]:
    s, job = p.scenario, p.job

    def matters(*resources: str) -> bool:
        return sum(p.resources[each] for each in resources) > WORTHWHILE * p.step_seconds

    if s["gpus"] > 1 and (job.strategy.one_process or "gradients" in job.strategy.shards):
        yield {"strategy": "ddp"}
    if plans_again(job):
        if s["cudnn_benchmark"]:
            yield {"cudnn_benchmark": False}
        if job.precision.compute != "bf16":  # PyTorch gives bf16 convolutions to the v8 API alone
            yield {"cudnn_v8": False}
    if matters("compute") and s["precision"] in ("default", "fp32") and job.workload.gpu.tf32_flops:
        yield {"precision": "tf32"}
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


def _single_remedies(p: Prediction) -> Iterator[_Changes]:
    s = p.scenario
    if s["gpus"] > 1:
        if p.job.strategy.one_process:
            yield {"strategy": "ddp"}
            if not s["loss_in_model"]:
                yield {"loss_in_model": True}
        if "weights" not in p.job.strategy.shards:
            yield {"strategy": "fsdp"}
