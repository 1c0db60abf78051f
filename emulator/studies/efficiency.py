"""Why several GPUs are not so many times as fast as one."""

from __future__ import annotations

from emulator.prediction.bottleneck import sped_up
from emulator.prediction.predict import Prediction

INSTANT = 1e6
"""A speed-up that leaves next to no time."""


def efficiency_lost(answer: Prediction) -> dict[str, float] | None:
    """Gives shares of the time by cause, which sum to 1 - efficiency. A negative one is a gain over one GPU.

    The network, the link between the GPUs, copies from the host and the GPUs' uneven speed are taken away in
    turn. The critical path of what is left is then compared with that on one GPU, but for a pipeline's bubble.
    """
    gpus, alone = answer.job.machine.gpus, answer.one_gpu
    if gpus == 1 or answer.efficiency is None or alone is None:
        return None
    own_step, lost = 1 / answer.job.step_samples, dict[str, float]()
    ideal_step = 1 / (alone.setup.job.step_samples * gpus)
    start_up = answer.estimate.seconds_per_sample - answer.step_seconds * own_step
    lost["start-up"] = start_up - (alone.seconds_per_sample / gpus - alone.step_seconds * ideal_step)

    no_network = (
        sped_up(answer.job, "network", times=INSTANT) if answer.job.machine.node_count > 1 else answer.job
    )
    no_link = sped_up(no_network, "link", times=INSTANT)
    no_upload = sped_up(no_link, "upload", times=INSTANT)
    even = no_upload.with_machine(jitter=0.0, slow_gpu=1.0).with_recorded(peer_seconds=0.0)
    without = {"network": no_network, "link": no_link, "upload": no_upload, "stragglers": even}
    left = answer.estimate
    for cause, job in without.items():
        before, left = left, left if job is answer.job else left.of(job)
        lost[cause] = (before.step_seconds - left.step_seconds) * own_step
    ideal = {name: seconds * ideal_step for name, seconds in alone.resources.items()}
    lost["upload"] -= ideal.pop("link")

    bubble = left.phases["bubble"].seconds if "bubble" in left.phases else 0.0
    if bubble:
        lost["bubble"] = bubble * own_step
    working = 1 - bubble / left.step_seconds  # the resources count the bubble as what fills it
    extra = {name: left.resources[name] * working * own_step - seconds for name, seconds in ideal.items()}
    # Time that only moved off the critical path, behind another resource, is neither a loss nor a gain.
    net = sum(extra.values())
    same_way = {name: seconds for name, seconds in extra.items() if seconds * net > 0}
    for name, seconds in same_way.items():
        lost[name] = lost.get(name, 0.0) + net * seconds / sum(same_way.values())
    ranked = sorted(lost, key=lost.__getitem__, reverse=True)
    return {name: lost[name] / answer.estimate.seconds_per_sample for name in ranked}
