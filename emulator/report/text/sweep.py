"""Many predictions as a table or as CSV."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from emulator.common.errors import InputError
from emulator.common.tables import format_csv
from emulator.common.text import plural
from emulator.common.units import format_seconds
from emulator.prediction.predict import Prediction
from emulator.report import causes, memory, money, rates, wording
from emulator.report.text.launch import format_reading
from emulator.report.text.table import format_table

_MAIN_FIELDS = ("model", "precision", "batch_per_gpu", "strategy", "gpu", "gpus", "link")
_ALSO_KEPT = ("trace", "nodes", "tuning", "recompute", "tp", "pp", "cp", "ep")


def _cells(p: Prediction, unit: str, cost_name: str) -> list[str]:
    return [
        format_seconds(p.total_seconds) if p.total_seconds else "-",
        format_seconds(p.epoch_seconds) if p.epoch_seconds else "-",
        format_seconds(p.step_seconds),
        f"({wording.step_range_text(p)})",
        rates.rate_figure(rates.throughput(p, unit)) if p.batch_known else "-",
        rates.mfu_text(p),
        f"{p.speedup:,.2f}×" if p.speedup else "-",
        f"{p.efficiency:.0%}" if p.efficiency else "-",
        f"{p.goodput:.1%}" if p.goodput else "-",
        format_seconds(p.real_seconds) if p.goodput and p.real_seconds else "-",
        money.cost_text(p) if p.cost is not None or cost_name != "cost" else "-",
        memory.peak_text(p),
        causes.bound_by(p),
    ]


def answer_rows(answers: Sequence[Prediction | InputError], numbered: bool) -> tuple[list[list[str]], str]:
    """A header and a row for each, and the columns' alignment."""
    predictions = [answer for answer in answers if isinstance(answer, Prediction)]
    varied = wording.varied_fields(predictions) or ["gpus"]
    varied += wording.knock_on_fields(predictions, varied)
    if (
        "gpus" in varied
        and "nodes" not in varied
        and any(prediction.scenario["nodes"] > 1 for prediction in predictions)
    ):
        varied.append("nodes")
    if len(varied) > len(_MAIN_FIELDS):
        varied = [name for name in varied if name in (*_MAIN_FIELDS, *_ALSO_KEPT)]
    unit = rates.work_unit(predictions) if predictions else "samples"
    times = ["total", rates.period_name(*predictions), "step", ""]
    extras = ["goodput", "with failures", money.cost_name(*predictions)]
    rows = [
        ["row", *varied, *times, f"{unit}/s", "MFU", "speedup", "efficiency", *extras, "memory", "bound by"]
    ]
    for number, answer in enumerate(answers, 1):
        if isinstance(answer, Prediction):
            values = [wording.value_text(wording.asked_value(answer, name)) for name in varied]
            rows.append([str(number), *values, *_cells(answer, unit, extras[-1])])
        else:
            rows.append([str(number), *[""] * (len(rows[0]) - 2), "error"])
    align, hidden = "r" + "l" * len(varied) + "rrrlrrrrrrrrl", set() if numbered else {0}
    if all(prediction.total_seconds == prediction.epoch_seconds for prediction in predictions):
        hidden.add(1 + len(varied))
    if not any(prediction.epoch_seconds for prediction in predictions):
        hidden.add(2 + len(varied))
    if not any(prediction.mfu and rates.in_tokens(prediction) for prediction in predictions):
        hidden.add(rows[0].index("MFU"))
    if not any(prediction.speedup for prediction in predictions):
        hidden |= {rows[0].index("speedup"), rows[0].index("efficiency")}
    hidden |= {
        column for column in map(rows[0].index, extras) if all(row[column] in ("", "-") for row in rows[1:])
    }
    kept = [column for column in range(len(align)) if column not in hidden]
    rows, align = (
        [[row[column] for column in kept] for row in rows],
        "".join(align[column] for column in kept),
    )
    if predictions and all("searched" in prediction.basis for prediction in predictions):
        from emulator.report.text.layouts import layout_name

        names = ["best layout", *(layout_name(prediction.scenario) for prediction in predictions)]
        return [[*row, name] for row, name in zip(rows, names, strict=True)], align + "l"
    return rows, align


def format_rows(answers: Sequence[Prediction | InputError], numbered: bool = True) -> str:
    predictions = [answer for answer in answers if isinstance(answer, Prediction)]
    table = format_table(*answer_rows(answers, numbered))
    if not predictions:
        return table
    # What the rows share is in the title, and what they do not is in a column.
    notes = [*wording.p2p_sentences(predictions), *causes.speedup_sentences(predictions)]
    parts = [
        wording.shared_title(predictions),
        table,
        "\n".join(notes),
        "\n".join(wording.basis_sentences(predictions)),
    ]
    return "\n\n".join(filter(None, parts))


def numbered_warnings(answers: Sequence[Prediction | InputError]) -> list[str]:
    """Each warning once, after the rows that it is about unless it is about them all."""
    about: dict[str, list[int]] = {}
    for number, answer in enumerate(answers, 1):
        for warning in dict.fromkeys(answer.warnings if isinstance(answer, Prediction) else ()):
            about.setdefault(warning, []).append(number)

    def named(warning: str, rows: list[int]) -> str:
        others = f" (and {plural(len(rows) - 1, 'other')})" if rows[1:] else ""
        return warning if len(rows) == len(answers) else f"row {rows[0]}{others}: {warning}"

    return [named(*each) for each in about.items()]


def format_sweep(predictions: Sequence[Prediction]) -> str:
    blocks = format_rows(predictions, numbered=False), format_reading(predictions[0].launch)
    return "\n\n".join(filter(None, blocks))


def flat_record(prediction: Prediction) -> dict[str, Any]:
    """One level of plain values: the scenario's fields, then the answer's."""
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
    record |= {
        f"what_if_{name}": effect for name, effect in what_if.items() if isinstance(effect, int | float)
    }
    record |= {f"{name.replace('-', '_')}_seconds": phase["seconds"] for name, phase in phases.items()}
    return record | {f"{name}_basis": basis_of_part for name, basis_of_part in basis.items()}


def format_csv_rows(
    answers: Sequence[Prediction | InputError], carried: Sequence[Mapping[str, str]] = ()
) -> str:
    records = [
        flat_record(answer) if isinstance(answer, Prediction) else {"error": str(answer)}
        for answer in answers
    ]
    for record, extra in zip(records, carried, strict=False):
        record.update(extra)
    return format_records(records)


def format_records(records: Sequence[Mapping[str, Any]]) -> str:
    """CSV, without the columns that are empty throughout."""
    used = {key: None for record in records for key, value in record.items() if value is not None}
    return format_csv(
        records, [key for key in dict.fromkeys(k for record in records for k in record) if key in used]
    )
