"""`predict`: one scenario, two side by side, or a file of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from emulator.cli.fields import (
    ScenarioCommand,
    check_outputs,
    command_line,
    flag_values,
    html_option,
    launch_option,
    parse_assignments,
    read_traces,
)
from emulator.cli.output import force_option, json_option, note, print_json, progress, warn
from emulator.common.errors import InputError
from emulator.common.files import write_file
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.report.text.advice import advice_record
from emulator.report.text.prediction import format_prediction, format_versus
from emulator.report.text.sweep import format_csv_rows, format_rows, numbered_warnings
from emulator.report.wording import named_warnings
from emulator.scenario.fields import Scenario, parse_fields
from emulator.scenario.file import combine, overridden, read_scenarios
from emulator.studies.advice import advise
from emulator.studies.launches import launched, with_files
from emulator.studies.sweep import predict_rows, predict_versus


@click.command("predict", cls=ScenarioCommand)
@launch_option
@click.option("--scenarios", metavar="FILE", help="Answer every row of a CSV or YAML file.")
@click.option(
    "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Override the file. Repeatable."
)
@click.option("--versus", multiple=True, metavar="FIELD=VALUE", help="Compare with this change. Repeatable.")
@click.option(
    "--observed",
    metavar="TIME",
    help="What you measured, to explain: 82s, 410ms/step, 2.4it/s, 3200tokens/s.",
)
@click.option("--timeline", metavar="OUT.json", help="Write one step as a Chrome trace, for Perfetto.")
@click.option("--csv", "csv_path", metavar="FILE", help="Write the answers as CSV.")
@click.option("--check", is_flag=True, help="Exit with status 3 if the job, or any row, does not fit.")
@html_option
@force_option
@json_option
def command(
    launch: tuple[str, ...],
    scenarios: str | None,
    overrides: tuple[str, ...],
    versus: tuple[str, ...],
    observed: str | None,
    timeline: str | None,
    csv_path: str | None,
    check: bool,
    html: str | None,
    force: bool,
    as_json: bool,
    **flags: tuple[str, ...],
) -> int:
    """Predict step and epoch time, where it goes, memory, and what to change.

    \b
    Examples:
      gpu-emulator predict --gpus 4 --link nvlink
      gpu-emulator predict --model vgg16 --gpu v100 --gpus 4 --versus link=pcie3
      gpu-emulator predict --model resnet50 --gpus 4 --observed 82s
      gpu-emulator predict --launch examples/qlora.yaml --gpu h100 --tokens 50M
      gpu-emulator predict --model llama-3.1-70b --gpu h100 --gpus 64 \\
          --network ib-8x400g --tp 8 --pp 4 --timeline step.json
    """
    values, files = with_files(launch, flag_values(flags))
    fields, changes = parse_fields(values), parse_assignments(overrides, "--set")
    written = check_outputs(force, timeline=timeline, csv=csv_path, html=html)
    if scenarios is not None:
        if versus or timeline or observed or html:
            raise InputError(
                "answers many rows, so it cannot go with --versus, --timeline, --observed or --html.",
                "--scenarios",
            )
        warn(files.warnings() if files else ())
        return _predict_file(scenarios, fields, changes, csv_path, force, as_json, check)
    other = parse_assignments(versus, "--versus")
    scenario, warnings = overridden(Scenario(**fields), changes)
    read_traces([scenario, scenario.but(**other)])
    with progress("Predicting"):
        predictions = predict_versus(scenario, other) if other else [predict_scenario(scenario)]
    predictions = [launched(prediction, files) for prediction in predictions]
    first, seen = predictions[0], None
    if observed is not None:
        from emulator.studies.observed import explain

        seen = explain(first, observed)
    with progress("Looking for what to change"):
        advice = advise(first)
    if timeline:
        from emulator.report.chrome_trace import chrome_trace

        events, cut = chrome_trace(first)
        write_file(timeline, events, force)
        warnings += [f"The timeline's step is {cut}."] * bool(cut)
    if csv_path:
        write_file(csv_path, format_csv_rows(predictions), force)
    if html:
        from emulator.report.html.pages import prediction_page

        write_file(html, prediction_page(predictions, list(other), advice, seen, command_line()), force)
    if as_json:
        extra = {
            "advice": advice_record(first, advice),
            "observed": seen,
            "versus": other and predictions[1].to_dict(),
        }
        print_json(first.to_dict() | {key: value for key, value in extra.items() if value})
    else:
        if other:
            click.echo(format_versus(first, predictions[1], list(other), seen))
        else:
            click.echo(format_prediction(first, advice, seen))
        warnings += named_warnings(predictions)
    warn(warnings)
    for path in written:
        note(f"Wrote {path}." + " Open it at https://ui.perfetto.dev." * (path == timeline))
    return _status([first], check)


def _predict_file(
    path: str,
    fields: dict[str, Any],
    changes: dict[str, Any],
    csv_path: str | None,
    force: bool,
    as_json: bool,
    check: bool,
) -> int:
    rows, warnings = combine(read_scenarios(path), fields, changes)
    with progress("Predicting") as update:
        answers = predict_rows(rows, update)
    carried = [row.carried for row in rows]
    if csv_path:
        write_file(csv_path, format_csv_rows(answers, carried), force)
    if as_json:
        print_json(
            [
                answer.to_dict() if isinstance(answer, Prediction) else {"error": str(answer)}
                for answer in answers
            ]
        )
    else:
        click.echo(format_rows(answers))
        warnings += numbered_warnings(answers)
    warn(warnings)
    errors = [answer for answer in answers if isinstance(answer, InputError)]
    for error in errors:
        note(f"error: {error}")
    return 2 if errors else _status(answers, check)


def _status(answers: Sequence[Prediction | InputError], check: bool) -> int:
    verdicts = [answer.fits_memory for answer in answers if isinstance(answer, Prediction) and check]
    if None in verdicts:
        raise InputError("the trace does not say what backward keeps, so its memory is unknown.", "--check")
    return 0 if all(verdicts) else 3
