"""Several answers together: what they share, what was varied, and how each point is named."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from emulator.common.errors import InputError
from emulator.common.text import plural, printable
from emulator.common.units import format_seconds
from emulator.hardware.names import parse_pcie
from emulator.prediction.predict import Prediction
from emulator.report import wording
from emulator.report.titles import gpu_label, named_parts
from emulator.scenario.defaults import STRATEGY_OPTIONS
from emulator.scenario.fields import BASELINE_TIMES, FIELDS

Points = Sequence[Prediction]
Rows = Sequence[Prediction | InputError]
"""These answer the rows of a file, where a bad row has its error in its place."""
_MAIN_FIELDS = ("model", "precision", "batch_per_gpu", "strategy", "gpu", "gpus", "link")
_ALSO_KEPT = ("trace", "nodes", "tuning", "recompute", "tp", "pp", "cp", "ep")


def values_of(points: Points, name: str) -> set[Any]:
    return {point.scenario[name] for point in points}


def _differ(values: Iterable[object]) -> bool:
    return len(set(map(repr, values))) > 1


def shared_title(points: Points) -> str:
    """Gives the parts of their titles that all have in common."""
    # One GPU names no strategy, which does not make the others' any less common.
    first, *others = sorted(map(named_parts, points), key=lambda parts: "strategy" not in parts)
    others = [{"strategy": first.get("strategy", ""), **parts} for parts in others]
    shared = {name: text for name, text in first.items() if all(parts.get(name) == text for parts in others)}
    gpus, counts = set(map(gpu_label, points)), values_of(points, "gpus")
    if len(gpus) == 1 and "machine" not in shared:
        shared["machine"] = f"{min(counts):,} × " * (len(counts) == 1) + printable(*gpus)
    parts = [shared[name] for name in first if name in shared]
    if len(batches := values_of(points, "global_batch")) == 1 and "batch" not in shared:
        parts.append(f"global batch {batches.pop():,}")
    for name in ("method", "schedule"):
        if len(values := values_of(points, name)) == 1 and None not in values:
            parts.append(wording.field_text(name, *values))
    return " · ".join(parts)


def varied_fields(points: Points) -> list[str]:
    """Lists the fields that were asked differently, in the order of --help."""
    asked, searched = [point.asked for point in points], _searched(points)
    names = [name for name in FIELDS if name not in searched and _differ(map(attrgetter(name), asked))]
    names = [name for name in names if _differ(asked_value(point, name) for point in points)]
    # A curve's first point has no nodes to spread over, which does not make it a curve of its own.
    several = [scenario for scenario in asked if scenario.gpus != 1 or scenario.nodes]
    for name in {"nodes", "gpus_per_node"}.intersection(names):
        if "gpus" in names and len({getattr(scenario, name) for scenario in several}) == 1:
            names.remove(name)
    # A baseline's conditions are written out from the fields themselves, and mostly say nothing new.
    telling = [name for name in names if not name.startswith("baseline_") or name in BASELINE_TIMES]
    return [name for name in names if name in telling or not _follows(points, name, telling)]


def _searched(points: Points) -> set[str]:
    """Finds the fields that `sweep --best` chose for each point. They are named together, as its layout."""
    return {name for point in points for name in point.basis.get("searched", "").split()}


def _follows(points: Points, name: str, others: Sequence[str]) -> bool:
    """Tells whether points that agree in `others` always agree in `name`."""
    pairs = {(point_name(point, others), point.scenario[name]) for point in points}
    return len(pairs) == len(dict(pairs))


def knock_on_fields(points: Points, varied: Sequence[str]) -> list[str]:
    """Lists the defaults that differ because something else does: another GPU brings another precision."""
    names = ["input", "precision", "strategy", "gpu", "gpus"]
    names += ["framework"] * all(values_of(points, "layers"))
    names += [] if any(point.asked.global_batch for point in points) else ["batch_per_gpu"]
    named = {*varied, *_searched(points)}
    return [name for name in names if name not in named and len(values_of(points, name)) > 1]


def column_fields(points: Points) -> list[str]:
    """What the rows share is in the title, and what they do not is in a column."""
    varied = varied_fields(points) or ["gpus"]
    varied += knock_on_fields(points, varied)
    if "gpus" in varied and "nodes" not in varied and any(point.scenario["nodes"] > 1 for point in points):
        varied.append("nodes")
    crowded = len(varied) > len(_MAIN_FIELDS)
    return [name for name in varied if name in (*_MAIN_FIELDS, *_ALSO_KEPT) or not crowded]


def point_name(point: Prediction, fields: Sequence[str]) -> str:
    return ", ".join(wording.field_text(name, asked_value(point, name)) for name in fields)


def asked_value(point: Prediction, name: str) -> object:
    """Gives the resolved value, or the asked one if it was dropped for having no effect (a network on one node)."""
    value, asked = point.scenario[name], getattr(point.asked, name)
    if name == "model" and value is None:
        return point.model_name
    if name == "link" and _borrows_p2p(point):
        return f"{value} (hypothetical P2P)"
    return asked if value is None or (asked is not None and name in STRATEGY_OPTIONS) else value


def _borrows_p2p(point: Prediction) -> bool:
    """Tells whether the link is a PCIe with P2P, on a card that has none."""
    pcie, gpu = parse_pcie(point.scenario["link"] or ""), point.job.workload.gpu
    preset = not point.job.machine.interconnect.link_calibrated
    return bool(pcie and pcie.generation and not pcie.without_p2p and not gpu.p2p and preset)


def p2p_sentences(points: Points) -> Iterator[str]:
    """Where links are compared, one that the card cannot have would otherwise pass for its own PCIe."""
    borrowing = [point for point in points if _borrows_p2p(point) and point.scenario["gpus"] > 1]
    links = {printable(point.job.workload.gpu.label): point.scenario["link"] for point in borrowing}
    fix = "For the real card over PCIe, use --link pcie."
    for gpu, link in links.items() if len(values_of(points, "link")) > 1 else ():
        yield f"{link} here has peer-to-peer copies (P2P), which no {gpu} has. {fix}"


def any_too_large(points: Points) -> bool:
    return any(point.fits_memory is False for point in points)


def fastest(points: Points) -> Prediction | None:
    """Finds the fastest of those that fit in memory."""
    per_token = wording.in_tokens(*points)

    def seconds(point: Prediction) -> float:
        return point.estimate.seconds_per_sample / (wording.tokens_per_sample(point) if per_token else 1)

    return min((point for point in points if point.fits_memory is not False), key=seconds, default=None)


def fastest_text(points: Points) -> str:
    if not (best := fastest(points)):
        return "None of these fits in memory."
    period, unit = "the job" if wording.period_name(best) == "job" else "an epoch", wording.work_unit(points)
    rate = f"{wording.rate_figure(wording.throughput(best, unit))} {unit}/s"
    result = f"{period} in {format_seconds(best.epoch_seconds)}" if best.epoch_seconds else rate
    name = point_name(best, varied_fields(points) or ["gpus"])
    return f"Fastest{' that fits' * any_too_large(points)}: {name}, with {result}."


def _each_once(rows: Rows, name: Callable[[int], str], other: str) -> list[str]:
    """Gives each warning once. Unless it is about all rows, it follows the `name` of the first one's index."""
    about = defaultdict(list)
    for index, row in enumerate(rows):
        for warning in dict.fromkeys(row.warnings if isinstance(row, Prediction) else ()):
            about[warning].append(index)
    warnings = []
    for warning, (first, *rest) in about.items():
        where = name(first) if 1 + len(rest) < len(rows) else ""
        if where and (rest or not warning.startswith(f"{where} ")):
            warning = where + f" (and {plural(len(rest), other)})" * bool(rest) + f": {warning}"
        warnings.append(warning)
    return warnings


def named_warnings(points: Points) -> list[str]:
    varied = varied_fields(points) if points[1:] and any(point.warnings for point in points) else []
    return _each_once(points, lambda index: point_name(points[index], varied), "other point")


def numbered_warnings(rows: Rows) -> list[str]:
    return _each_once(rows, lambda index: f"row {index + 1}", "other")
