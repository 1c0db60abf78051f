"""`plan`: how to run a job, and what to rent."""

from dataclasses import replace

import click

from emulator.cli import options
from emulator.cli.output import Output, progress, warn
from emulator.report.text.plan import format_plan, plan_records
from emulator.report.text.sweep import format_records
from emulator.scenario.fields import Scenario
from emulator.studies.launches import with_launch_fields
from emulator.studies.plan.one_machine import search_layouts
from emulator.studies.plan.prices import read_prices
from emulator.studies.plan.result import parse_limits
from emulator.studies.plan.search import search
from emulator.studies.sweep import parse_axes


@click.command("plan", cls=options.ScenarioCommand)
@options.launch_option
@options.option("--prices", "FILE", "The machines that you can get, as YAML.")
@options.option("--deadline", "TIME", "Find the cheapest way to finish in this time: 18h.")
@options.option("--budget", "AMOUNT", "Find the fastest way at this cost: 500, '$500'.")
@options.option("--max-global-batch", "N", "The most samples per optimizer step.")
@options.file_option("plot", "FILE", "Draw the options: .png, .svg or .pdf.")
@options.file_option("csv", "FILE", "Write the frontier as CSV.")
@options.html_option
def command(
    out: Output,
    launch: options.Flags,
    prices: str | None,
    deadline: str | None,
    budget: str | None,
    max_global_batch: str | None,
    **flags: options.Flags,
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
    given = options.flag_values(flags, lists=True)
    values, files = with_launch_fields(launch, given, searched=True, priced=bool(prices))
    limits, axes = parse_limits(deadline, budget, max_global_batch), parse_axes(values)
    out.check()
    offers = read_prices(prices) if prices else None
    options.read_traces([Scenario(**{name: values[0] for name, values in axes.items()})])
    with progress("Searching") as update:
        plan = search(offers, axes, limits, update) if offers else search_layouts(axes, limits, update)
        plan = replace(plan, launch=files)
        warnings = plan.answer.warnings if plan.answer else ()
    if "plot" in out.paths and plan.frontier:
        from emulator.report.plots.plan import frontier_figure

        out.draw(lambda: frontier_figure(plan))
    elif "plot" in out.paths:
        warn([f"Nothing can run, so {out.paths['plot']} is not drawn."])
    out.write("csv", lambda: format_records(plan_records(plan)))
    if "html" in out.paths:
        from emulator.report.html.pages import plan_page

        out.write("html", lambda: plan_page(plan, out.command_line))
    out.show(plan.to_dict, lambda: format_plan(plan), warnings)
