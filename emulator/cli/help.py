"""`--help` fits one screen, with the flags that most people need. `--help-all` has every flag, grouped."""

from __future__ import annotations

from collections import defaultdict

import click

HELP_FLAGS = ["-h", "--help", "--help-all"]
_ALL = "shows_all_help"
_BRIEF = {
    "--model": ("NAME", "From `list models`, or a config.json. [resnet18]"),
    "--trace": ("FILE", "Your own model: a trace or a torch.profiler file."),
    "--gpu": ("NAME", "From `list gpus`. [a100]"),
    "--gpus": ("N", "GPUs in all. [1]"),
    "--link": ("NAME", "Inside a node: pcie4, nvlink, ... [the GPU's usual]"),
    "--network": ("NAME", "Between nodes: eth-25g, ib-8x200g, ..."),
    "--strategy": ("NAME", "dp, ddp, fsdp, zero1 or zero2."),
    "--batch-per-gpu": ("N", "The micro-batch."),
    "--global-batch": ("N", "Samples per optimizer step, over all GPUs."),
    "--precision": ("NAME", "fp32, tf32, amp, bf16-mixed, fp8, ..."),
    "--dataset": ("NAME", "The epoch's size: imagenet, cifar10, ..."),
    "--tokens": ("N", "A language model's job: 50M, 2T."),
    "--seq-len": ("N", "Tokens per sequence. [2048]"),
    "--tuning": ("NAME", "full, lora or qlora. [full]"),
    "--recompute": ("NAME", "none, selective or full. [none]"),
    "--tp": ("N", "Tensor-parallel degree. [1]"),
    "--pp": ("N", "Pipeline stages. [1]"),
    "--baseline-ms": ("MS", "A step that you timed on one GPU."),
    "--calibration": ("FILE", "Your machine, from `calibrate`."),
    "--versus": ("FIELD=VALUE", "Compare with this change."),
    "--observed": ("TIME", "Explain what you measured: 82s, 3200tokens/s."),
}
"""One line each, where the full description takes several."""
_MACHINE = "--gpu --gpus --link --network"
_COMMON_FIELDS = {
    "predict": f"--model --trace {_MACHINE} --strategy --batch-per-gpu --precision --dataset --tokens --seq-len "
    "--tuning --recompute --tp --pp --baseline-ms --calibration",
    "plan": "--model --gpu --gpus --global-batch --dataset --tokens",
    "schedule": f"--model --trace {_MACHINE} --strategy --batch-per-gpu --precision --schedule",
    "run": f"{_MACHINE} --strategy --calibration",
    "validate": "--calibration",
    "collective": f"{_MACHINE} --nodes --calibration",
}
_COMMON_FIELDS["sweep"] = _COMMON_FIELDS["predict"]
_RARE = {
    "predict": "--set --csv --force",
    "plan": "--max-global-batch --csv --force",
    "calibrate": "--timeout --allow-busy --collective --nodes --gpu --link --force --json",
}
"""A command's own flags are all shown, but for these."""


class BriefCommand(click.Command):
    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        """click keeps the option from a command's first use, which may not come through the program's context."""
        return HELP_FLAGS

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ALL] = "--help-all" in args
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        records = {option: record for option in self.params if (record := _record(option, ctx))}
        if ctx.meta.get(_ALL):
            for option, record in records.items():
                groups[getattr(option, "group", "Options")].append(record)
        else:
            name = self.name or ""
            flags = {option.opts[-1]: record for option, record in records.items()}
            own = [option.opts[-1] for option in records if not hasattr(option, "group")]
            shown = _COMMON_FIELDS.get(name, "").split() + own
            shown = [option for option in dict.fromkeys(shown) if option not in _RARE.get(name, "").split()]
            for each in shown:
                metavar, text = _BRIEF.get(each, ("", ""))
                brief = text and name != "calibrate"  # whose --gpus means another thing
                text = text.partition(" [")[0] if name == "plan" else text  # it searches what is left out
                groups["Options"].append((f"{each} {metavar}", text) if brief else flags[each])
            groups["Options"].append(("--help-all", f"All {len(records)} options."))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=34 if ctx.meta.get(_ALL) else 22)


def _record(parameter: click.Parameter, ctx: click.Context) -> tuple[str, str] | None:
    return parameter.get_help_record(ctx) if isinstance(parameter, click.Option) else None
