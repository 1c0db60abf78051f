"""What to change: a few likely remedies, each simulated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from emulator.common.errors import InputError
from emulator.costs.table import ARITHMETIC
from emulator.hardware.names import CALIBRATED, parse_network
from emulator.prediction.bottleneck import sped_up
from emulator.prediction.estimate import Estimate
from emulator.prediction.nearby import nearby_seconds
from emulator.prediction.predict import Prediction
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import BASELINE_SETUP, PINNED_BY
from emulator.scenario.parsing import parse_setup, setup_text
from emulator.strategies.data_parallel import plans_again
from emulator.strategies.simulate import is_costly
from emulator.studies.efficiency import INSTANT, efficiency_lost
from emulator.studies.layouts.layout import Layout
from emulator.studies.variations import resized
from emulator.trace.inputs import size_ratio

MOST_SUGGESTIONS = 3
WORTHWHILE = 0.03
"""The least share of the time that a change must save to be worth naming."""

_FASTER_NETWORKS = ("eth-100g", "ib-200g", "ib-8x200g", "ib-8x400g")
_MOST_WORKERS = 32
_SLOWER, _MUCH_TRAFFIC, _WORTH_A_SPLIT = 0.01, 0.25, 0.1
"""These are shares of the step."""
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
    fastest_gpus: int | None = None
    """A smaller GPU count that would be faster, if one was found."""
    most_saved_by_link: float | None
    """The share of the time that infinitely fast links and network would save. None on one GPU.

    Where the bottleneck is `link`, this counts copies from the host, as that does.
    """
    efficiency_lost: Mapping[str, float] | None
    """Shares of the time by cause, which sum to 1 - efficiency. None without a speedup."""


def advise(answer: Prediction) -> Advice:
    """Finds what would make the job faster, or if it does not fit in memory, what would make it fit."""
    if answer.fits_memory is False:
        return _advise_on_memory(answer)
    fewer = _tried(answer, islice(_fewer_gpus(answer), 1 if is_costly(answer.job) else None), _SLOWER)[:1]
    found = (
        _tried(answer, _most_promising(answer) if _splittable(answer) else _ways_to_gain(answer), WORTHWHILE)
        + fewer
    )
    if _splittable(answer):
        same = [way.estimate for way in found if way.changes.keys() <= {*Layout._fields}]
        found += _split_anew(answer, min([answer.estimate, *same], key=lambda way: way.seconds_per_sample))
    found = [way for way in found if way.time_saved >= WORTHWHILE]
    return Advice(
        suggestions=_best_few(found),
        fastest_gpus=fewer[0].changes["gpus"] if fewer else None,
        most_saved_by_link=_most_saved_by_link(answer, found),
        efficiency_lost=efficiency_lost(answer),
    )


def _splittable(answer: Prediction) -> bool:
    """A language model under DataParallel gets the advice that any other module gets."""
    return answer.completed.is_language and not answer.job.strategy.one_process


def _split_anew(answer: Prediction, best: Estimate | None) -> list[Suggestion]:
    """Searches other splits. That is slow, so it is skipped if the `best` so far neither offloads nor waits long."""
    offloads = best and best.setup.scenario.offload != answer.scenario["offload"]
    content = best and not offloads and (best.traffic_share < _MUCH_TRAFFIC or is_costly(best.setup.job))
    if content or answer.scenario["gpus"] == 1:
        return []
    from emulator.studies.layouts.fit import split_anew

    limit = best.step_seconds * (1 - _WORTH_A_SPLIT) if best else math.inf
    return [_suggestion(answer, *remedy) for remedy in split_anew(answer, limit)]


def _advise_on_memory(answer: Prediction) -> Advice:
    from emulator.studies.layouts import fit  # the search is slow to load, and most answers need none

    full, found = answer.completed, [_suggestion(answer, *remedy) for remedy in fit.ways_to_fit(answer)]
    found[:0] = _split_anew(answer, found[0].estimate if found else None)
    best = next((way.estimate for way in found if way.estimate.setup.scenario.offload == full.offload), None)
    if not _splittable(answer):
        known = [way.estimate.setup.scenario for way in found]
        singles = _tried(answer, _single_remedies(answer), -math.inf)
        found += [way for way in singles if way.estimate.setup.scenario not in known]
    dear = (
        best and full.layers and best.setup.scenario.recompute != full.recompute and not is_costly(answer.job)
    )
    limit = best.step_seconds * (1 - WORTHWHILE) if best else math.inf
    compromises = islice(fit.compromises(answer, limit), MOST_SUGGESTIONS if not best else 2 if dear else 0)
    larger = None if best else fit.on_more_gpus(answer.asked, full)
    return Advice(
        suggestions=_best_few(found),
        changing_result=_best_few([_suggestion(answer, *remedy) for remedy in compromises]),
        more_gpus=larger and _suggestion(answer, *larger),
        most_saved_by_link=_most_saved_by_link(answer, []),
        efficiency_lost=efficiency_lost(answer),
    )


def _best_few(found: list[Suggestion]) -> tuple[Suggestion, ...]:
    if any(way.changes == {"strategy": "ddp"} for way in found):  # then sharding is needless
        found = [way for way in found if way.changes != {"strategy": "fsdp"}]
    return tuple(sorted(found, key=lambda way: -way.time_saved)[:MOST_SUGGESTIONS])


def _most_saved_by_link(answer: Prediction, found: list[Suggestion]) -> float | None:
    if answer.scenario["gpus"] == 1:
        return None
    instant = sped_up(
        answer.job, "link", "network", *["upload"] * (answer.bottleneck == "link"), times=INSTANT
    )
    if is_costly(answer.job):
        left = nearby_seconds(answer.job, answer.resources, instant) / answer.step_seconds
    else:
        left = answer.estimate.of(instant).seconds_per_sample / answer.estimate.seconds_per_sample
    # Another link can also bring another PCIe generation, which speeds up the input's copy.
    return max(0.0, 1 - left, *(way.time_saved for way in found if way.changes.keys() & {"link", "network"}))


def _tried(answer: Prediction, candidates: Iterable[_Changes], least: float) -> list[Suggestion]:
    """Gives those that save the share `least` of the time and can run, the best first."""
    found = []
    for changes in candidates:
        try:
            changed = Estimate(resolve(answer.asked.updated(**changes)))
            if 1 - changed.seconds_per_sample / answer.estimate.seconds_per_sample >= least and changed.fits:
                found.append(_suggestion(answer, changes, changed))
        except InputError:  # such as a larger batch that leaves an epoch without a whole one
            continue
    return sorted(found, key=lambda way: -way.time_saved)


def _suggestion(answer: Prediction, changes: _Changes, changed: Estimate) -> Suggestion:
    pinned = [PINNED_BY[name] for name in changes if name in PINNED_BY and answer.asked.has_baseline]
    baseline = {name: getattr(answer.asked, name) for name in pinned}
    if answer.asked.baseline_setup and changes.keys() & {"gpus", *BASELINE_SETUP}:
        setup = parse_setup(answer.asked.baseline_setup).items()
        told = {name: value for name, value in setup if value is not None or name in changes}
        baseline["baseline_setup"] = setup_text(told)
    samples, shorter = changed.setup.job.step_samples, 1.0
    if changes.keys() & {"seq_len", "input"}:
        shorter = size_ratio(changed.setup.scenario.input, answer.scenario["input"])
    return Suggestion(
        changes=changes | baseline,
        step_seconds=changed.step_seconds,
        epoch_seconds=changed.epoch.seconds if changed.epoch else None,
        samples_per_second=samples / changed.step_seconds,
        time_saved=1 - changed.seconds_per_sample / shorter / answer.estimate.seconds_per_sample,
        global_batch=samples,
        peak_memory_bytes=round(changed.memory.most) if changed.memory else None,
        link_share=changed.traffic_share,
        estimate=changed,
    )


def _most_promising(answer: Prediction) -> list[_Changes]:
    """A language model takes long to simulate, so its candidates are ranked without doing so."""
    from emulator.studies.layouts.gains import promises

    full, found = answer.completed, list(promises(answer, WORTHWHILE))
    once = ["bubble", "optimizer", "offload"]
    if full.pp > 1 or "gradients" not in answer.job.strategy.shards:
        once += ["allreduce", "allgather", "reduce-scatter"]
    halved = (
        sum(phase.seconds for name, phase in answer.phases.items() if name in once) / answer.step_seconds / 2
    )
    # Twice the micro-batches halve what a step pays once. That changes the global batch, so it comes last,
    # unless there is a bubble for it to shrink.
    if halved > 2 * WORTHWHILE:
        given = [name for name in ("global_batch", "accumulation") if getattr(answer.asked, name)]
        doubled = {name: 2 * getattr(full, name) for name in given or ["accumulation"]}
        found.append((halved if full.pp > 1 else WORTHWHILE, doubled))
    if experts := answer.phases.get("expert-parallel"):
        share = experts.seconds / answer.step_seconds / 2
        pairs = full.accumulation > 1 and not (full.ep_overlap or full.shared_overlap)
        found += [(share, {"dispatcher": "deepep"})] * (full.dispatcher == "alltoall" and full.nodes > 1)
        found += [(share, {"ep_overlap": True})] * (pairs and full.framework_spec.layers.transformer_engine)
    seconds = {name: answer.resources[name] / 2 for name in ("link", "network")}
    seconds |= {"precision": answer.resources["compute"] / 2, "workers": answer.resources["loader"]}
    found += [(seconds.get(min(way), 0.0) / answer.step_seconds, way) for way in _ways_to_gain(answer)]
    ranked = [changes for gain, changes in sorted(found, key=lambda pair: -pair[0]) if gain >= WORTHWHILE]
    return ranked[: 1 if is_costly(answer.job) else MOST_SUGGESTIONS]


def _fewer_gpus(answer: Prediction) -> Iterator[_Changes]:
    full, sizes = answer.completed, answer.job.machine.nodes.sizes
    # Half as many can only be faster if these are at most half used.
    if full.gpus > 1 and (answer.efficiency or answer.resources["compute"] / answer.step_seconds) < 0.55:
        half = sizes[0] * (len(sizes) // 2) if len(sizes) > 1 else full.gpus // 2
        least = math.lcm(full.replica_gpus, full.pp * full.ep)
        counts = {half, sizes[0], least} if not full.is_language or answer.efficiency else {half}
        whole = {max(1, count // least) * least for count in counts} - {full.gpus}
        yield from (resized(answer, gpus) for gpus in sorted(whole, reverse=True))


def _ways_to_gain(answer: Prediction) -> Iterator[_Changes]:
    """Gives single changes, but none to a resource that has too little of the critical path to matter."""
    full, job, least = answer.completed, answer.job, WORTHWHILE * answer.step_seconds
    if full.gpus > 1 and (job.strategy.one_process or "gradients" in job.strategy.shards):
        yield {"strategy": "ddp"}
    if plans_again(job) and full.cudnn_benchmark:
        yield {"cudnn_benchmark": False}
    if plans_again(job) and job.precision.compute != "bf16":  # only the v8 API takes bf16 convolutions
        yield {"cudnn_v8": False}
    if (
        full.precision in ("default", "fp32")
        and job.workload.gpu.tf32_flops
        and _fp32_seconds(answer) > least
    ):
        yield {"precision": "tf32"}
    if answer.resources["link"] + answer.resources["network"] > least and not job.workload.gpu.is_cpu:
        yield from _faster_links(answer)
    if answer.resources["link"] > least and full.input_on == "host":
        yield {"input_on": "pinned"}
    if answer.resources["loader"] > least and (loader := job.habits.loader):
        busy = max(answer.step_seconds - answer.resources["loader"], 1e-9) / job.batch.accumulation
        needed = int(loader.sample_seconds * job.batch.size / busy) + 1
        most = max(1, int(loader.cores) - 1) if loader.cores else _MOST_WORKERS
        if (workers := min(needed, most)) != loader.workers:
            yield {"workers": workers}
    if answer.batch_known and answer.fits_memory:
        name = "global_batch" if answer.asked.global_batch else "batch_per_gpu"
        yield {name: 2 * getattr(full, name)}


def _fp32_seconds(answer: Prediction) -> float:
    """Gives the part of the critical path that TF32 could shorten. By default, convolutions already use it."""
    workload, spared = answer.job.workload, ["convolution"] * (answer.scenario["precision"] == "default")
    seconds = workload.listed_times(answer.job.device_batch)[1] * workload.rows.copies
    gaining = [row.kind in ARITHMETIC and row.kind not in spared for row in workload.trace.primitives]
    return float(answer.resources["compute"] * seconds[gaining].sum() / (seconds.sum() or 1))


def _faster_links(answer: Prediction) -> Iterator[_Changes]:
    """Offers only what is sold with this GPU."""
    full, machine, gpu = answer.completed, answer.job.machine, answer.job.workload.gpu
    link = gpu.usual_link if machine.node_gpus > 1 else gpu.pcie_link
    if gpu.nvlink and machine.node_gpus > 1 and machine.interconnect.transport != "nvlink":
        link = "xgmi" if gpu.nvlink.form == "xgmi" else "nvlink"
    if link != full.link and full.backend != "gloo":
        yield {"link": link}
    if full.network and full.network != CALIBRATED:
        own = parse_network(full.network)
        for name, other in zip(_FASTER_NETWORKS, map(parse_network, _FASTER_NETWORKS), strict=True):
            twice_as_fast = other.node_rate >= 2 * own.node_rate
            if twice_as_fast and (other.kind != "eth" or own.kind == "eth"):
                yield {"network": name}
                break


def _single_remedies(answer: Prediction) -> Iterator[_Changes]:
    several, strategy = answer.scenario["gpus"] > 1, answer.job.strategy
    if several and strategy.one_process:
        yield {"strategy": "ddp"}
        yield from [] if answer.scenario["loss_in_model"] else [{"loss_in_model": True}]
    if several and "weights" not in strategy.shards:
        yield {"strategy": "fsdp"}
