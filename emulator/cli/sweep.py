"""`sweep`: every combination of some values, as a table and as scaling curves."""

import click

from emulator.cli import options
from emulator.cli.output import Output, progress
from emulator.report.points import named_warnings
from emulator.report.text.sweep import format_csv_rows, format_sweep
from emulator.studies.launches import citing_launch, swept
from emulator.studies.sweep import predict_all, predict_best


@click.command("sweep", cls=options.ScenarioCommand)
@options.launch_option
@click.option("--best", is_flag=True, help="At each point, take the layout that `plan` would recommend.")
@options.file_option("plot", "FILE", "Draw the scaling curves: .png, .svg or .pdf.")
@options.file_option("csv", "FILE", "Write the answers as CSV.")
@options.html_option
def command(out: Output, launch: options.Flags, best: bool, **flags: options.Flags) -> None:
    """Predict every combination: any field may be a list with commas.

    \b
    Examples:
      gpu-emulator sweep --gpus 1,2,4,8 --link pcie3,pcie4,nvlink --plot scaling.png
      gpu-emulator sweep --model gpt2 --gpus 2,4,8 --strategy dp,ddp,fsdp --csv sweep.csv
      gpu-emulator sweep --gpus 4 --method none,colout,blurpool
      gpu-emulator sweep --model llama-3.1-70b --gpus 32,64,128 --network ib-8x200g --global-batch 512 --best
    """
    scenarios, files = swept(launch, options.flag_values(flags, lists=True), best)
    out.check()
    options.read_traces(scenarios)
    with progress("Predicting") as update:
        points = (predict_best if best else predict_all)(scenarios, update)
    points = [citing_launch(point, files) for point in points]
    if "plot" in out.paths:
        from emulator.report.plots.scaling import scaling_figure

        out.draw(lambda: scaling_figure(points))
    out.write("csv", lambda: format_csv_rows(points))
    if "html" in out.paths:
        from emulator.report.html.pages import sweep_page

        out.write("html", lambda: sweep_page(points, out.command_line))
    warnings = named_warnings(points)
    out.show(lambda: [point.to_dict() for point in points], lambda: format_sweep(points), warnings)
