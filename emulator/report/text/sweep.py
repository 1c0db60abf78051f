"""Many predictions as a table or as CSV."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from emulator.common.tables import format_csv
from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, wording
from emulator.report.basis import basis_sentences
from emulator.report.points import Points, Rows, asked_value, column_fields, p2p_sentences, shared_title
from emulator.report.text.launch import format_reading
from emulator.report.text.table import Table, format_table, paragraphs


def _cells(answer: Prediction, unit: str, cost_name: str) -> list[str]:
    return [
        format_seconds(answer.total_seconds) if answer.total_seconds else "-",
        format_seconds(answer.epoch_seconds) if answer.epoch_seconds else "-",
        format_seconds(answer.step_seconds),
        wording.range_text(answer),
        wording.rate_figure(wording.throughput(answer, unit)) if answer.batch_known else "-",
        wording.mfu_text(answer),
        f"{answer.speedup:,.2f}×" if answer.speedup else "-",
        f"{answer.efficiency:.0%}" if answer.efficiency else "-",
        f"{answer.goodput:.1%}" if answer.goodput else "-",
        format_seconds(answer.real_seconds) if answer.goodput and answer.real_seconds else "-",
        wording.cost_text(answer) if answer.cost is not None or cost_name != "cost" else "-",
        memory.peak_text(answer),
        causes.bound_by(answer),
    ]


def answer_table(answers: Rows, numbered: bool = False) -> Table:
    """A column that says nothing about any row is left out."""
    points = [answer for answer in answers if isinstance(answer, Prediction)]
    fields, unit, cost = column_fields(points), wording.work_unit(points), wording.cost_name(points)
    period = wording.period_name(*points)
    optional = ["speedup", "efficiency", "goodput", "with failures", cost]
    figures = ["total", period, "step", "", f"{unit}/s", "MFU", *optional, "memory", "bound by"]
    rows = [["row", *fields, *figures]]
    for number, answer in enumerate(answers, 1):
        if isinstance(answer, Prediction):
            values = [wording.value_text(asked_value(answer, name)) for name in fields]
            rows.append([str(number), *values, *_cells(answer, unit, cost)])
        else:
            rows.append([str(number), *[""] * (len(rows[0]) - 2), "error"])
    filled = {name: not set(cells) <= {"", "-"} for name, *cells in zip(*rows, strict=True)}
    shown = {name: filled[name] for name in (period, *optional)} | {"row": numbered}
    shown["total"] = any(point.total_seconds != point.epoch_seconds for point in points)
    shown["MFU"] = any(point.mfu and wording.in_tokens(point) for point in points)
    shown["speedup"] = shown["efficiency"] = any(
        point.speedup and point.scenario["gpus"] > 1 for point in points
    )
    kept = [shown.get(name, True) for name in rows[0]]
    align = "".join(compress("r" + "l" * len(fields) + "rrrlrrrrrrrrl", kept))
    rows = [list(compress(row, kept)) for row in rows]
    if points and all("searched" in point.basis for point in points):
        from emulator.report.text.layouts import layout_name

        names = ["best layout", *(layout_name(point.scenario) for point in points)]
        return [[*row, name] for row, name in zip(rows, names, strict=True)], align + "l"
    return rows, align


def table_sentences(points: Points) -> list[str]:
    return [*p2p_sentences(points), *causes.speedup_sentences(points)]


def format_rows(answers: Rows, numbered: bool = True) -> str:
    table = format_table(*answer_table(answers, numbered))
    if not (points := [answer for answer in answers if isinstance(answer, Prediction)]):
        return table
    return paragraphs(shared_title(points), table, table_sentences(points), basis_sentences(points))


def format_sweep(points: Points) -> str:
    return paragraphs(format_rows(points, numbered=False), format_reading(points[0].launch))


def flat_record(prediction: Prediction) -> dict[str, Any]:
    """Gives one level of plain values: the scenario's fields, then the answer's."""
    answer = prediction.to_dict()
    record: dict[str, Any] = answer.pop("scenario")
    phases, basis, stages = answer.pop("phases"), answer.pop("basis"), answer["stage_memory_bytes"]
    del answer["memory_parts"], answer["resources"]
    answer.pop("launch", None)
    what_if = answer.pop("what_if") or {}
    if record["baseline_epoch"]:  # in a file, a duration needs its unit
        record["baseline_epoch"] = f"{record['baseline_epoch']:.12g}s"
    record["method"] = record["method"] and " ".join(record["method"])
    record |= answer | {"memory_bytes": answer["peak_memory_bytes"], "warnings": " ".join(answer["warnings"])}
    record["stage_memory_bytes"] = stages and " ".join(map(str, stages))
    record |= {f"what_if_{name}": gain for name, gain in what_if.items() if isinstance(gain, int | float)}
    record |= {f"{name.replace('-', '_')}_seconds": phase["seconds"] for name, phase in phases.items()}
    return record | {f"{name}_basis": basis_of_part for name, basis_of_part in basis.items()}


def format_csv_rows(rows: Rows, carried: Sequence[Mapping[str, str]] = ()) -> str:
    records = [flat_record(row) if isinstance(row, Prediction) else {"error": str(row)} for row in rows]
    for record, extra in zip(records, carried, strict=False):
        record.update(extra)
    return format_records(records)


def format_records(records: Sequence[Mapping[str, Any]]) -> str:
    """Writes CSV, without the columns that are empty throughout."""
    used = {key for record in records for key, value in record.items() if value is not None}
    return format_csv(records, list({key: None for record in records for key in record if key in used}))
