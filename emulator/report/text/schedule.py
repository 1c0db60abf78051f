"""A searched schedule for the terminal, and the PyTorch settings that realise it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable

from emulator.common.documents import dump_yaml
from emulator.common.units import MIB
from emulator.report import wording
from emulator.report.text.what_if import format_change
from emulator.strategies.ddp import Ddp
from emulator.strategies.fsdp import Fsdp
from emulator.strategies.shard_units import shard_units
from emulator.studies.schedule.search import Found
from emulator.trace.layers import layer_names
from emulator.trace.paths import outermost


def schedule_yaml(found: Found) -> str:
    # A mapping of plain values alone would otherwise be written on one line, in braces.
    entries = found.schedule.items()
    return "".join(
        dump_yaml({key: value}) if isinstance(value, dict) else dump_yaml({key: value}).strip("{}\n") + "\n"
        for key, value in entries
    )


def _listed(name: str, items: Iterable[object]) -> list[str]:
    body = ", ".join(map(ascii, items))
    if len(body) < 80:
        return [f"{name} = [{body}]"]
    lines = textwrap.wrap(body, 100, break_long_words=False, break_on_hyphens=False)
    return [f"{name} = [", *(f"    {each}" for each in lines), "]"]


def pytorch_settings(found: Found) -> str:
    """Python for the recomputed layers, buckets and shard units; empty if these are all PyTorch's defaults."""
    job, lines = found.job, []
    options, order = job.strategy, layer_names(job.workload.trace)
    if layers := found.state.wrapping.recomputed:
        lines += [
            "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing",
            *_listed("recomputed", (each for each in order if outermost(each, layers) == each)),
            "chosen = [model.get_submodule(name) for name in recomputed]",
            "apply_activation_checkpointing(model, check_fn=lambda module: module in chosen)",
        ]
    if job.machine.gpus > 1 and isinstance(options, Ddp):
        lines += _ddp_settings(found, options)
    if job.machine.gpus == 1 or not isinstance(options, Fsdp):
        return "\n".join(lines)
    wrapped = {
        each.path
        for each in shard_units(
            job.workload, job.workload.weights, options.shard_units, job.machine.gpus
        ).wrapped
    }
    keywords = ", reshard_after_forward=False" * ("weights" not in options.shards)
    lines += [
        "from torch.distributed.fsdp import fully_shard",
        *_listed("units", (each for each in order if each in wrapped)),
        "for name in reversed(units):",
        f"    fully_shard(model.get_submodule(name){keywords})",
        f"fully_shard(model{keywords})",
    ]
    return "\n".join(lines)


def _ddp_settings(found: Found, options: Ddp) -> list[str]:
    lines = []
    keywords = ", gradient_as_bucket_view=True" * options.bucket_view
    keywords += ", find_unused_parameters=True" * options.find_unused
    if options.bucket_boundaries and not options.find_unused:
        buckets = options.buckets(found.job.workload.weights)
        # A bucket closes on reaching its cap, so each is rounded down.
        lines += _listed("caps", (math.floor(each.bytes / MIB * 1e5) / 1e5 for each in buckets))
        keywords = f", bucket_cap_mb_list=caps{keywords}"
        lines.append("# bucket_cap_mb_list needs a recent PyTorch; 2.14 has it.")
    elif options.bucket_mb:
        keywords = f", bucket_cap_mb={options.bucket_mb:g}{keywords}"
    else:
        return []
    return [*lines, f"model = torch.nn.parallel.DistributedDataParallel(model{keywords})"]


def format_found(found: Found, with_yaml: bool) -> str:
    default, (gain, low, high) = found.default, found.gain
    blocks = [wording.title(default), format_change(("default", "searched"), default, found.searched)]
    if not found.changed:
        blocks.append("Nothing that the search tried beats the default.")
    elif found.searched.fits_memory and not default.fits_memory:
        blocks.append("The default does not fit in memory. This is the fastest schedule found that does.")
    else:
        doubt = " That is within the model's own error, so measure it." * (low < 1)
        blocks.append(f"Throughput is {gain:.2f}× ({low:.2f} to {high:.2f}).{doubt}")
    if with_yaml and found.changed:
        blocks.append(
            "The schedule (-o FILE saves it):\n\n" + textwrap.indent(schedule_yaml(found).rstrip(), "    ")
        )
    if settings := pytorch_settings(found):
        blocks.append("In PyTorch:\n\n" + textwrap.indent(settings, "    "))
    return "\n\n".join([*blocks, "\n".join(wording.basis_sentences([default]))])


def found_record(found: Found) -> dict[str, object]:
    return {
        "default": {name: getattr(found.default, name) for name in vars(found.searched)},
        "searched": found.searched,
        **dict(zip(("gain", "gain_low", "gain_high"), found.gain, strict=True)),
        "schedule": found.schedule,
        "pytorch": pytorch_settings(found),
        "scenario": found.default.to_dict()["scenario"],
        "warnings": found.warnings,
    }
