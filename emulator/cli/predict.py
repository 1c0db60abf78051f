"""`predict`: one scenario, two side by side, or a file of them."""

from typing import Any

import click

from emulator.cli import options
from emulator.cli.output import Output, progress, warn
from emulator.common.errors import InputError
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.report.points import Rows, named_warnings, numbered_warnings
from emulator.report.text.advice import advice_record
from emulator.report.text.prediction import format_prediction, format_versus
from emulator.scenario.fields import Scenario
from emulator.scenario.overrides import overridden
from emulator.scenario.parsing import parse_fields
from emulator.studies.advice import advise
from emulator.studies.launches import citing_launch, with_launch_fields
from emulator.studies.sweep import predict_rows, predict_versus


@click.command("predict", cls=options.ScenarioCommand)
@options.launch_option
@options.option("--scenarios", "FILE", "Answer every row of a CSV or YAML file.")
@options.changes_option("--set overrides", "Override the file. Repeatable.")
@options.changes_option("--versus", "Compare with this change. Repeatable.")
@options.option(
    "--observed", "TIME", "What you measured, to explain: 82s, 410ms/step, 2.4it/s, 3200tokens/s."
)
@options.file_option("timeline", "OUT.json", "Write one step as a Chrome trace, for Perfetto.")
@options.file_option("csv", "FILE", "Write the answers as CSV.")
@click.option("--check", is_flag=True, help="Exit with status 3 if the job, or any row, does not fit.")
@options.html_option
def command(
    out: Output,
    launch: options.Flags,
    scenarios: str | None,
    overrides: dict[str, Any],
    versus: dict[str, Any],
    observed: str | None,
    check: bool,
    **flags: options.Flags,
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
    values, files = with_launch_fields(launch, options.flag_values(flags))
    fields = parse_fields(values)
    out.check()
    if scenarios is not None:
        if versus or observed or out.paths.keys() & {"timeline", "html"}:
            others = "--versus, --timeline, --observed or --html"
            raise InputError(f"answers many rows, so it cannot go with {others}.", "--scenarios")
        warn(files.warnings() if files else ())
        return _status(_predict_file(out, scenarios, fields, overrides), check)
    scenario, warnings = overridden(Scenario(**fields), overrides)
    options.read_traces([scenario, scenario.but(**versus)])
    with progress("Predicting"):
        answers = predict_versus(scenario, versus) if versus else [predict_scenario(scenario)]
        answers = [citing_launch(answer, files) for answer in answers]
        first, seen = answers[0], None
        if observed is not None:
            from emulator.studies.observed import explain

            seen = explain(first, observed)
        advice = advise(first) if not versus or out.as_json or "html" in out.paths else None
    if "timeline" in out.paths:
        from emulator.report.timeline import chrome_trace

        with progress("Playing the whole step"):
            events, cut = chrome_trace(first)
        out.write("timeline", lambda: events)
        warnings += [f"The timeline's step is {cut}."] * bool(cut)
    if "csv" in out.paths:
        from emulator.report.text.sweep import format_csv_rows

        out.write("csv", lambda: format_csv_rows(answers))
    if advice and "html" in out.paths:
        from emulator.report.html.pages import prediction_page

        out.write("html", lambda: prediction_page(answers, list(versus), advice, seen, out.command_line))

    def data() -> dict[str, Any]:
        extra = {"advice": advice and advice_record(first, advice), "observed": seen}
        extra["versus"] = versus and answers[1].to_dict()
        return first.to_dict() | {key: value for key, value in extra.items() if value}

    def text() -> str:
        if advice and not versus:
            return format_prediction(first, advice, seen)
        return format_versus(first, answers[1], list(versus), seen)

    warn(warnings)
    out.show(data, text, named_warnings(answers))
    return _status([first], check)


def _predict_file(out: Output, path: str, fields: dict[str, Any], changes: dict[str, Any]) -> Rows:
    from emulator.report.text.sweep import format_csv_rows, format_rows
    from emulator.scenario.file import combine, read_scenarios

    rows, warnings = combine(read_scenarios(path), fields, changes)
    warn(warnings)
    with progress("Predicting") as update:
        answers = predict_rows(rows, update)
    out.write("csv", lambda: format_csv_rows(answers, [row.carried for row in rows]))
    out.show(
        lambda: [row.to_dict() if isinstance(row, Prediction) else {"error": str(row)} for row in answers],
        lambda: format_rows(answers),
        numbered_warnings(answers),
    )
    return answers


def _status(answers: Rows, check: bool) -> int:
    if errors := [answer for answer in answers if isinstance(answer, InputError)]:
        warn(map(str, errors), "error")
        return 2
    verdicts = [answer.fits_memory for answer in answers if isinstance(answer, Prediction) and check]
    if None in verdicts:
        raise InputError("the trace does not say what backward keeps, so its memory is unknown.", "--check")
    return 0 if all(verdicts) else 3
