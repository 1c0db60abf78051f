"""The phrases that text, plots and pages share."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence

from emulator.common.text import plural, printable
from emulator.common.units import LARGEST, format_count, format_seconds, parse_count
from emulator.hardware.names import parse_pcie
from emulator.prediction.predict import Prediction
from emulator.report import causes
from emulator.report.rates import (
    in_tokens,
    period_name,
    rate_figure,
    throughput,
    tokens_per_sample,
    work_unit,
)
from emulator.report.titles import gpu_label, named_parts
from emulator.scenario.defaults import STRATEGY_OPTIONS
from emulator.scenario.fields import FIELDS, flag

PCIE_HOSTS_DIFFER = "PCIe hosts can differ fivefold or more, and a preset is only a typical one."
_FEW_STEPS = 8
_SELF_NAMING = (
    *("model", "trace", "precision", "layout", "method", "dataset"),
    *("strategy", "gpu", "link", "network", "framework", "pp_schedule"),
)
_PHASES = (
    *("load", "scatter", "replicate", "allgather", "forward", "gather", "loss", "backward"),
    *("tensor-parallel", "context-parallel", "expert-parallel", "send", "bubble"),
    *("reduce", "reduce-scatter", "allreduce", "optimizer", "offload"),
)


def title_parts(prediction: Prediction) -> list[str]:
    return list(named_parts(prediction).values())


def title(prediction: Prediction) -> str:
    return " · ".join(title_parts(prediction))


def shared_title(predictions: Sequence[Prediction]) -> str:
    """What all of them have in common."""
    # One GPU names no strategy, which does not make the others' any less common.
    first, *others = sorted(map(named_parts, predictions), key=lambda parts: "strategy" not in parts)
    others = [{"strategy": first.get("strategy", ""), **parts} for parts in others]
    shared = {
        name: text
        for name, text in first.items()
        if all(prediction.get(name) == text for prediction in others)
    }
    gpus = set(map(gpu_label, predictions))
    if len(gpus) == 1 and "machine" not in shared:
        counts = {prediction.scenario["gpus"] for prediction in predictions}
        shared["machine"] = f"{min(counts):,} × " * (len(counts) == 1) + printable(*gpus)
    parts = [shared[name] for name in first if name in shared]
    if (
        len({prediction.scenario["global_batch"] for prediction in predictions}) == 1
        and "batch" not in shared
    ):
        parts.append(f"global batch {predictions[0].scenario['global_batch']:,}")
    for name in ("method", "schedule"):
        if (
            len(values := {prediction.scenario[name] for prediction in predictions}) == 1
            and None not in values
        ):
            parts.append(field_text(name, *values))
    return " · ".join(parts)


def varied_fields(predictions: Sequence[Prediction]) -> list[str]:
    """The fields that were asked differently, in the order of --help."""
    asked = [
        name
        for name in FIELDS
        if len({repr(getattr(prediction.asked, name)) for prediction in predictions}) > 1
    ]
    asked = [name for name in asked if name not in _searched(predictions)]
    names = [
        name for name in asked if len({repr(asked_value(prediction, name)) for prediction in predictions}) > 1
    ]
    # A curve's first point has no nodes to spread over, which does not make it a curve of its own.
    spread = [
        prediction.asked for prediction in predictions if prediction.asked.gpus != 1 or prediction.asked.nodes
    ]
    for name in ("nodes", "gpus_per_node"):
        if name in names and "gpus" in names and len({getattr(each, name) for each in spread}) == 1:
            names.remove(name)
    # A baseline's conditions are written out from the fields themselves, and mostly say nothing new.
    times = ("baseline_ms", "baseline_epoch", "baseline_throughput")
    telling = [name for name in names if not name.startswith("baseline_") or name in times]
    return [name for name in names if name in telling or not _follows(predictions, name, telling)]


def _searched(predictions: Sequence[Prediction]) -> list[str]:
    """Fields that `sweep --best` chose for each point. They are named together, as its layout."""
    return [name for prediction in predictions for name in prediction.basis.get("searched", "").split()]


def _follows(predictions: Sequence[Prediction], name: str, others: Sequence[str]) -> bool:
    """Whether points that agree in `others` always agree in `name`."""
    points = {
        (repr([asked_value(p, prediction) for prediction in others]), p.scenario[name]) for p in predictions
    }
    return len(points) == len(dict(points))


def knock_on_fields(predictions: Sequence[Prediction], varied: Sequence[str]) -> list[str]:
    """Defaults that differ because something else does: another GPU brings another precision."""
    names = ["input", "precision", "strategy", "gpu", "gpus"]
    names += ["framework"] * all(prediction.scenario["layers"] for prediction in predictions)
    names += [] if any(prediction.asked.global_batch for prediction in predictions) else ["batch_per_gpu"]
    names = [name for name in names if name not in _searched(predictions)]
    return [name for name in names if name not in varied and len({p.scenario[name] for p in predictions}) > 1]


def value_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " + ".join(map(value_text, value))
    if isinstance(value, int) and 10**6 <= value <= LARGEST and parse_count(format_count(value)) == value:
        return format_count(value).replace(".0", "")
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else printable(value)


def field_text(name: str, value: object) -> str:
    """A value that names itself (`nvlink`) stands alone; any other follows its field (`workers 4`)."""
    if name in ("gpus", "nodes") and isinstance(value, int):
        return plural(value, "GPU" if name == "gpus" else "node")
    if name == "input" and str(value).startswith("seq:"):
        return f"length {int(str(value)[4:]):,}"
    if name in _SELF_NAMING:
        return value_text(value) if value else f"no {name}"
    words = name.replace("_", " ").replace("gpu", "GPU")
    return f"default {words}" if value is None else f"{words} {value_text(value)}"


def point_name(prediction: Prediction, fields: Sequence[str]) -> str:
    return ", ".join(field_text(name, asked_value(prediction, name)) for name in fields)


def asked_value(prediction: Prediction, name: str) -> object:
    """As resolved; but a field that was dropped for having no effect (a network on one node) is as asked."""
    value, asked = prediction.scenario[name], getattr(prediction.asked, name)
    if name == "model" and value is None:
        return prediction.model_name
    if name == "link" and _borrows_p2p(prediction):
        return f"{value} (hypothetical P2P)"
    return asked if value is None or (asked is not None and name in STRATEGY_OPTIONS) else value


def _desktop_sentences(predictions: Sequence[Prediction]) -> list[str]:
    """A table has no room for the host, which can change from one GPU count to the next."""
    for p in predictions:
        pcie = parse_pcie(p.scenario["link"] or "")
        if pcie and not pcie.host and p.job.machine.interconnect.in_desktop:
            return [
                "Two such cards are taken to share a desktop's PCIe lanes, and more to sit in a server. "
                f"To choose, give --link {pcie.name}-server or {pcie.name}-desktop."
            ]
    return []


def _borrows_p2p(p: Prediction) -> bool:
    """Whether the link is a PCIe with P2P, on a card that has none."""
    pcie, gpu = parse_pcie(p.scenario["link"] or ""), p.job.workload.gpu
    preset = not p.job.machine.interconnect.link_calibrated
    return bool(pcie and pcie.generation and not pcie.without_p2p and not gpu.p2p and preset)


def flags_text(fields: Mapping[str, object]) -> str:
    """Fields as they are typed in a shell."""

    def typed(name: str, value: object) -> str:
        if isinstance(value, float):
            return f"{value:.12g}" + "s" * (name == "baseline_epoch")
        if type(value) is int:
            return str(value)
        return shlex.quote(value_text(value if isinstance(value, str | int) else type(value).__name__))

    return " ".join(
        f"{flag(name)} {typed(name, item)}"
        for name, value in fields.items()
        for item in (value if isinstance(value, tuple) else [value])
    )


def in_step_order(phases: Iterable[str]) -> list[str]:
    """The phases of several strategies, each once, in the order in which a step meets them."""
    return sorted(
        dict.fromkeys(phases), key=lambda name: _PHASES.index(name if name in _PHASES else "reduce")
    )


def fastest(predictions: Sequence[Prediction]) -> Prediction | None:
    """Of those that fit in memory."""
    fitting = (prediction for prediction in predictions if prediction.fits_memory is not False)
    per_token = in_tokens(*predictions)
    return min(
        fitting,
        key=lambda p: p.estimate.seconds_per_sample / (tokens_per_sample(p) if per_token else 1),
        default=None,
    )


def fastest_text(predictions: Sequence[Prediction]) -> str:
    best, varied = fastest(predictions), varied_fields(predictions)
    if best is None:
        return "None of these fits in memory."
    period, unit = "the job" if period_name(best) == "job" else "an epoch", work_unit(predictions)
    result = f"{period} in {format_seconds(best.epoch_seconds)}" if best.epoch_seconds else None
    fitting = " that fits" * any(prediction.fits_memory is False for prediction in predictions)
    name = point_name(best, varied or ["gpus"])
    return f"Fastest{fitting}: {name}, with {result or rate_text(throughput(best, unit), unit)}."


def named_warnings(predictions: Sequence[Prediction]) -> list[str]:
    """Each warning once, after the points that it is about unless it is about them all."""
    about: dict[str, list[Prediction]] = {}
    for prediction in predictions:
        for warning in dict.fromkeys(prediction.warnings):
            about.setdefault(warning, []).append(prediction)
    varied = varied_fields(predictions) if about else []

    def named(warning: str, points: list[Prediction]) -> str:
        if len(points) == len(predictions) or not varied:
            return warning
        if not points[1:] and warning.startswith(f"{point_name(points[0], varied)} "):
            return warning
        others = f" (and {plural(len(points) - 1, 'other point')})" if points[1:] else ""
        return f"{point_name(points[0], varied)}{others}: {warning}"

    return [named(*each) for each in about.items()]


def rate_text(per_second: float, unit: str = "samples") -> str:
    return f"{rate_figure(per_second)} {unit}/s"


def range_text(low: float, high: float, like: float) -> str:
    return f"{format_seconds(low, like, unit=False)} to {format_seconds(high, like, unit=False)}"


def step_range_text(p: Prediction) -> str:
    return range_text(p.step_seconds_low, p.step_seconds_high, p.step_seconds)


def p2p_sentences(predictions: Sequence[Prediction]) -> list[str]:
    """Where links are compared, one that the card cannot have would otherwise pass for its own PCIe."""
    lacking = {p.job.workload.gpu.label: p for p in predictions if _borrows_p2p(p) and p.scenario["gpus"] > 1}
    return [
        f"{p.scenario['link']} here has peer-to-peer copies (P2P), which no {printable(label)} has. "
        f"For the real card over PCIe, use --link pcie."
        for label, p in lacking.items()
        if len({prediction.scenario["link"] for prediction in predictions}) > 1
    ]


def basis_sentences(predictions: Sequence[Prediction]) -> list[str]:
    """What the answers rest on, and how to narrow their range."""

    def kinds(key: str, of: Sequence[Prediction] = predictions) -> list[str]:
        return list(dict.fromkeys(prediction.basis[key] for prediction in of))

    several = [prediction for prediction in predictions if prediction.scenario["gpus"] > 1]
    compute = {
        "estimated": "estimated from measured operators and the datasheet",
        "measured": "as measured",
        "extrapolated": "scaled from a measurement",
    }
    link = {
        "preset": "a preset",
        "measured": "as calibrated",
        "extrapolated": "extrapolated from the calibration",
        "estimated": "as you gave it",
    }
    if any(prediction.rates_calibrated for prediction in predictions):
        compute["estimated"] = "estimated from the model's shapes"
    if any(prediction.fitted_to_runs for prediction in several):
        link["preset"] = "a preset fitted to your runs"
    if any(prediction.estimate.setup.link_recorded for prediction in several):
        link |= {"measured": "as measured", "extrapolated": "extrapolated from a measurement"}
    clauses = [f"Compute is {' or '.join(compute[kind] for kind in kinds('compute'))}"]
    if several:
        clauses.append(f"the link is {' or '.join(link[kind] for kind in kinds('link', several))}")
    if any(prediction.scenario["loader_ms_per_sample"] is None for prediction in predictions):
        clauses.append("the loader is assumed to keep up")
    sentences = [(", ".join(clauses[:-1]) + ", and " if clauses[1:] else "") + clauses[-1] + "."]
    sentences += causes.loader_sentences(predictions)
    ways = ["--baseline-ms", "a recorded trace"] if "estimated" in kinds("compute") else []
    if ways and in_tokens(*predictions):
        ways = ["a rate that you measured (--baseline-throughput 3200tokens/s)"]
    presets = [
        prediction
        for prediction in several
        if prediction.basis["link"] == "preset" and not prediction.fitted_to_runs
    ]
    ways += ["`gpu-emulator calibrate`"] if presets else []
    if ways:
        joined = ", ".join(ways[:-1]) + (", or " if ways[2:] else " or " if ways[1:] else "") + ways[-1]
        sentences.append(f"Ranges are 90% intervals. Narrow them with {joined}.")
    if any(
        prediction.job.machine.interconnect.transport != "nvlink" and prediction.scenario["gpu"] != "cpu"
        for prediction in presets
    ):
        sentences += [*_desktop_sentences(presets), PCIE_HOSTS_DIFFER]
    if any(prediction.epoch_seconds is None and prediction.batch_known for prediction in predictions):
        sentences.append(
            "For the whole job's time, add --tokens."
            if in_tokens(*predictions)
            else "For an epoch time, add --samples or --dataset."
        )
    elif any(prediction.epoch_seconds is None for prediction in predictions):
        sentences.append(
            "For an epoch time, give the batch size to `trace import --batch-per-gpu`, and add --samples."
        )
    if any(
        p.scenario["dataset"] and not p.asked.dataset and 1 < (p.steps_per_epoch or 0) < _FEW_STEPS
        for p in several
    ):
        sentences.append(
            "The default epoch has so few steps that start-up lowers the speedup. Add --samples or --dataset."
        )
    return sentences
