"""What answers rest on, and how to narrow their range."""

import math
from collections.abc import Iterator, Sequence

from emulator.common.text import printable
from emulator.hardware.names import parse_pcie
from emulator.prediction.predict import Prediction
from emulator.report.titles import gpu_label
from emulator.report.wording import in_tokens
from emulator.trace.inputs import parse_input

PCIE_HOSTS_DIFFER = "PCIe hosts can differ fivefold or more, and a preset is only a typical one."
_FEW_STEPS = 8
_JPEG_MS, _JPEG_PIXELS = 4, 128**2
"""Pillow took 2.3 ms on one server core to decode, crop and normalise a 500 x 375 JPEG. Augmenting and
collating add to that."""
_COMPUTE = {
    "estimated": "estimated from measured operators and the datasheet",
    "measured": "as measured",
    "extrapolated": "scaled from a measurement",
}
_LINK = {
    "preset": "a preset",
    "measured": "as calibrated",
    "extrapolated": "extrapolated from the calibration",
    "estimated": "as you gave it",
}


def basis_sentences(answers: Sequence[Prediction]) -> Iterator[str]:
    several = [answer for answer in answers if answer.scenario["gpus"] > 1]
    assuming = [answer for answer in answers if answer.scenario["loader_ms_per_sample"] is None]
    *first, last = [*_sources(answers, several), *["the loader is assumed to keep up"] * bool(assuming)]
    yield f"{', '.join(first)}, and {last}." if first else f"{last}."
    counted = [answer for answer in assuming if answer.batch_known]
    if not in_tokens(*counted):  # reading tokens takes next to nothing
        yield _loader_sentence(counted)
    presets = [answer for answer in several if answer.basis["link"] == "preset" and not answer.fitted_to_runs]
    ways = []
    if any(answer.basis["compute"] == "estimated" for answer in answers):
        rate = "a rate that you measured (--baseline-throughput 3200tokens/s)"
        ways = [rate] if in_tokens(*answers) else ["--baseline-ms", "a recorded trace"]
    if ways := ways + ["`gpu-emulator calibrate`"] * bool(presets):
        listed = f"{', '.join(ways[:-1])}, or {ways[-1]}" if ways[2:] else " or ".join(ways)
        yield f"Ranges are 90% intervals. Narrow them with {listed}."
    yield from _pcie_sentences(presets)
    endless = [answer.batch_known for answer in answers if answer.epoch_seconds is None]
    if any(endless) and in_tokens(*answers):
        yield "For the whole job's time, add --tokens."
    elif any(endless):
        yield "For an epoch time, add --samples or --dataset."
    elif endless:
        yield "For an epoch time, give the batch size to `trace import --batch-per-gpu`, and add --samples."
    by_default = [answer for answer in several if answer.scenario["dataset"] and not answer.asked.dataset]
    if any(1 < (answer.steps_per_epoch or 0) < _FEW_STEPS for answer in by_default):
        yield "The default epoch has so few steps that start-up lowers the speedup. Add --samples or --dataset."


def _sources(answers: Sequence[Prediction], several: Sequence[Prediction]) -> Iterator[str]:
    """Says where the compute's time comes from, and the link's for those that are on `several` GPUs."""
    compute, link = dict(_COMPUTE), dict(_LINK)
    if any(answer.rates_calibrated for answer in answers):
        compute["estimated"] = "estimated from the model's shapes"
    if any(answer.fitted_to_runs for answer in several):
        link["preset"] = "a preset fitted to your runs"
    if any(answer.setup.link_recorded for answer in several):
        link |= {"measured": "as measured", "extrapolated": "extrapolated from a measurement"}
    yield "Compute is " + " or ".join(dict.fromkeys(compute[answer.basis["compute"]] for answer in answers))
    if several:
        yield "the link is " + " or ".join(dict.fromkeys(link[answer.basis["link"]] for answer in several))


def _loader_sentence(answers: Sequence[Prediction]) -> str:
    """Says what a loader must deliver to keep up with the fastest of them."""
    fastest = max(answers, key=lambda answer: answer.samples_per_second / answer.job.machine.hosts)
    hosts, shape = fastest.job.machine.hosts, parse_input(fastest.scenario["input"] or 1)
    rate = fastest.samples_per_second / hosts
    noun = "image" if len(shape.dims) == 3 else "sample"  # a spectrogram has two sides, and a video four
    sample_ms = _JPEG_MS if noun == "image" and shape.size >= _JPEG_PIXELS else 1
    figure = "up to " * (len(answers) > 1) + f"{rate:,.{0 if rate >= 10 else 1}f}"
    text = f"The loader must then deliver {figure} {noun}s a second" + " per host" * (hosts > 1)
    if (cores := math.ceil(rate * sample_ms / 1e3)) > 1:
        text += f": about {cores:,} CPU cores if each {noun} takes {sample_ms} ms (--loader-ms-per-sample)"
    return f"{text}."


def _pcie_sentences(presets: Sequence[Prediction]) -> Iterator[str]:
    """A table has no room for the host, which can change from one GPU count to the next."""
    for answer in presets:
        pcie = parse_pcie(answer.scenario["link"] or "")
        if pcie and not pcie.host and answer.job.machine.interconnect.in_desktop:
            yield (
                f"Two {printable(gpu_label(answer))} cards are assumed to share a desktop's PCIe lanes, and more to "
                f"be in a server. To choose, give --link {pcie.name}-server or {pcie.name}-desktop."
            )
            break
    cards = [answer for answer in presets if answer.scenario["gpu"] != "cpu"]
    if any(answer.job.machine.interconnect.transport != "nvlink" for answer in cards):
        yield PCIE_HOSTS_DIFFER
