"""`plan`: how to run a job, and what to rent."""

from __future__ import annotations

from dataclasses import replace

import click

from emulator.cli.fields import (
    ScenarioCommand,
    check_outputs,
    command_line,
    flag_values,
    html_option,
    launch_option,
    read_traces,
)
from emulator.cli.output import force_option, json_option, note, print_json, progress, warn
from emulator.common.files import write_file
from emulator.report.text.plan import format_plan, plan_records
from emulator.report.text.sweep import format_records
from emulator.scenario.fields import Scenario
from emulator.studies.launches import with_files
from emulator.studies.plan.one_machine import search_layouts
from emulator.studies.plan.prices import read_prices
from emulator.studies.plan.result import parse_limits
from emulator.studies.plan.search import search
from emulator.studies.sweep import parse_axes


@click.command("plan", cls=ScenarioCommand)
@launch_option
@click.option("--prices", metavar="FILE", help="The machines that you can get, as YAML.")
@click.option("--deadline", metavar="TIME", help="Find the cheapest way to finish in this time: 18h.")
@click.option("--budget", metavar="AMOUNT", help="Find the fastest way at this cost: 500, '$500'.")
@click.option("--max-global-batch", metavar="N", help="The most samples per optimizer step.")
@click.option("--plot", metavar="FILE", help="Draw the options: .png, .svg or .pdf.")
@click.option("--csv", "csv_path", metavar="FILE", help="Write the frontier as CSV.")
@html_option
@force_option
@json_option
def command(
    launch: tuple[str, ...],
    prices: str | None,
    deadline: str | None,
    budget: str | None,
    max_global_batch: str | None,
    plot: str | None,
    csv_path: str | None,
    html: str | None,
    force: bool,
    as_json: bool,
    **flags: tuple[str, ...],
) -> None:
    """Find the cheapest or fastest set-up for a job.

    Without --prices: the fastest way to run it on the machine that the flags name. Every setting that you leave
    out and that does not change what is learned is searched. --price adds its cost, and --mtbf its failures.

    With --prices: the file's machines and GPU counts are searched too. Any field may then be a list with
    commas, which narrows the search (--gpu a100,h100) or adds to it (--precision tf32,amp).

    \b
    A price file, with your own prices:
      currency: USD
      machines:
        - {gpu: a100, gpus: 8, link: nvlink, price_per_gpu_hour: 1.50}
        - {gpu: h100, gpus: 8, price_per_hour: 24, max_nodes: 4, network: ib-8x400g}
        - {gpu: rtx-4090, gpus: 2, purchase_price: 6000, lifetime_years: 3, utilization: 50%}

    \b
    Examples:
      gpu-emulator plan --model llama-3.1-70b --gpu h100 --gpus 64 --network ib-8x400g --global-batch 512
      gpu-emulator plan --prices prices.yaml --model llama-3.1-8b --tuning lora --tokens 50M --budget '$20'
      gpu-emulator plan --prices prices.yaml --model resnet50 --dataset imagenet --epochs 90 --deadline 18h
    """
    values, files = with_files(launch, flag_values(flags, lists=True), searched=True, priced=bool(prices))
    limits, axes = parse_limits(deadline, budget, max_global_batch), parse_axes(values)
    written = check_outputs(force, csv=csv_path, html=html, plot=plot)
    offers = read_prices(prices) if prices else None
    read_traces([Scenario(**{name: values[0] for name, values in axes.items()})])
    with progress("Searching") as update:
        plan = search(offers, axes, limits, update) if offers else search_layouts(axes, limits, update)
    plan = replace(plan, launch=files)
    if plot and plan.frontier:
        from emulator.report.plots.pictures import save_figure
        from emulator.report.plots.plan import frontier_figure

        save_figure(frontier_figure(plan), plot, force)
    elif plot:
        written.remove(plot)
        warn([f"Nothing can run, so {plot} is not drawn."])
    if csv_path:
        write_file(csv_path, format_records(plan_records(plan)), force)
    if html:
        from emulator.report.html.pages import plan_page

        write_file(html, plan_page(plan, command_line()), force)
    if as_json:
        print_json(plan.to_dict())
    else:
        click.echo(format_plan(plan))
        warn(plan.answer.warnings if plan.answer else ())
    for path in written:
        note(f"Wrote {path}.")
