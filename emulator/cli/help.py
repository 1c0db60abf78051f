"""`--help` fits one screen, with the flags that most people need. `--help-all` has every flag, grouped."""

from collections import defaultdict

import click

HELP_FLAGS = ["-h", "--help", "--help-all"]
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
"""These flags get one line, where their full description takes several."""
_MACHINE = "--gpu --gpus --link --network"
_SCENARIO = (
    f"--model --trace {_MACHINE} --strategy --batch-per-gpu --precision --dataset --tokens --seq-len "
    "--tuning --recompute --tp --pp --baseline-ms --calibration"
)
_SCREENS = {
    "predict": (_SCENARIO, "--set --csv --force"),
    "sweep": (_SCENARIO, ""),
    "plan": ("--model --gpu --gpus --global-batch --dataset --tokens", "--max-global-batch --csv --force"),
    "schedule": (f"--model --trace {_MACHINE} --strategy --batch-per-gpu --precision --schedule", ""),
    "run": (f"{_MACHINE} --strategy --calibration", ""),
    "validate": ("--calibration", ""),
    "collective": (f"{_MACHINE} --nodes --calibration", ""),
    "calibrate": ("", "--timeout --allow-busy --collective --nodes --gpu --link --force --json"),
}
"""A command with many flags has the fields that --help shows, and its own flags that --help leaves out."""


class BriefCommand(click.Command):
    def get_help_option_names(self, ctx: click.Context) -> list[str]:
        """click keeps the option from a command's first use, which may not come through the program's context."""
        return HELP_FLAGS

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = tuple(args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.name not in _SCREENS:
            return super().format_options(ctx, formatter)
        groups: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        for option in self.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                groups[getattr(option, "group", "Options")][option.opts[-1]] = record
        if not (whole := "--help-all" in ctx.meta.get("arguments", ())):
            records = {flag: record for group in groups.values() for flag, record in group.items()}
            fields, rare = map(str.split, _SCREENS[self.name])
            shown = [flag for flag in (*fields, *groups["Options"]) if flag not in rare]
            groups = {"Options": {flag: self._brief(flag) or records[flag] for flag in shown}}
            groups["Options"]["--help-all"] = "--help-all", f"All {len(records)} options."
        for title, group in groups.items():
            with formatter.section(title):
                formatter.write_dl(list(group.values()), col_max=34 if whole else 22)

    def _brief(self, flag: str) -> tuple[str, str] | None:
        """`calibrate` means other things by these flags. `plan` has no defaults: it searches what is left out."""
        if flag not in _BRIEF or self.name == "calibrate":
            return None
        metavar, text = _BRIEF[flag]
        return f"{flag} {metavar}", text.partition(" [")[0] if self.name == "plan" else text
