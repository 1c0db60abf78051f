"""Many predictions as a table or as CSV."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from emulator.analysis.prediction import Prediction
from emulator.common.errors import InputError
from emulator.common.tables import format_csv
from emulator.common.units import format_bytes, format_seconds
from emulator.report import wording
from emulator.report.table import format_table

_MOST_FIELDS = 7


def _cells(p: Prediction) -> list[str]:
    memory = format_bytes(p.memory_bytes[0]) if p.memory_bytes else "-"
    return [
        format_seconds(p.epoch_seconds) if p.epoch_seconds else "-",
        format_seconds(p.step_seconds),
        f"({wording.range_text(p.step_seconds_low, p.step_seconds_high, p.step_seconds)})",
        f"{p.speedup:,.2f}×",
        f"{p.efficiency:.0%}",
        memory + (" (does not fit)" if p.fits_memory is False else ""),
        p.bottleneck,
    ]


def format_rows(answers: Sequence[Prediction | InputError], numbered: bool = True) -> str:
    predictions = [each for each in answers if isinstance(each, Prediction)]
    varied = wording.varied_fields(predictions) or ["gpus"]
    if len(varied) > _MOST_FIELDS:
        varied = [
            name
            for name in varied
            if name in ("model", "precision", "batch_per_gpu", "strategy", "gpu", "gpus", "link")
        ]
    rows = [["row", *varied, "epoch", "step", "", "speedup", "efficiency", "memory", "bound by"]]
    for number, each in enumerate(answers, 1):
        if isinstance(each, Prediction):
            rows.append(
                [str(number), *(wording.value_text(each.scenario[name]) for name in varied), *_cells(each)]
            )
        else:
            rows.append([str(number), *[""] * (len(varied) + 6), "error"])
    first = 0 if numbered else 1
    table = format_table([row[first:] for row in rows], ("r" + "l" * len(varied) + "rrlrrrl")[first:])
    return "\n\n".join([table, "\n".join(wording.basis_sentences(predictions))]) if predictions else table


def format_sweep(predictions: Sequence[Prediction]) -> str:
    return f"{wording.shared_title(predictions)}\n\n{format_rows(predictions, numbered=False)}".lstrip()


def flat_record(prediction: Prediction) -> dict[str, Any]:
    """One level of plain values: the scenario's fields, then the answer's."""
    answer = prediction.to_dict()
    record: dict[str, Any] = answer.pop("scenario")
    phases, basis, memory = answer.pop("phases"), answer.pop("basis"), answer["memory_bytes"]
    del answer["memory_parts"], answer["resources"]
    record |= answer | {"memory_bytes": memory and max(memory), "warnings": " ".join(answer["warnings"])}
    record |= {f"{name.replace('-', '_')}_seconds": each["seconds"] for name, each in phases.items()}
    return record | {f"{name}_basis": each for name, each in basis.items()}


def format_csv_rows(
    answers: Sequence[Prediction | InputError], carried: Sequence[Mapping[str, str]] = ()
) -> str:
    records = [
        flat_record(each) if isinstance(each, Prediction) else {"error": str(each)} for each in answers
    ]
    for record, extra in zip(records, carried, strict=False):
        record.update(extra)
    used = {key: None for record in records for key, value in record.items() if value is not None}
    return format_csv(
        records, [key for key in dict.fromkeys(k for each in records for k in each) if key in used]
    )
