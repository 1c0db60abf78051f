"""A searched schedule for the terminal, and the PyTorch settings that realise it."""

import math
import textwrap
from collections.abc import Iterable

from emulator.common.documents import dump_yaml
from emulator.common.units import MIB
from emulator.report.basis import basis_sentences
from emulator.report.text.table import paragraphs
from emulator.report.text.what_if import format_change
from emulator.report.titles import title
from emulator.strategies.ddp import Ddp
from emulator.strategies.fsdp import Fsdp
from emulator.strategies.shard_units import shard_units
from emulator.studies.schedule.search import FoundSchedule
from emulator.trace.layers import layer_names
from emulator.trace.paths import outermost


def schedule_yaml(found: FoundSchedule) -> str:
    # A mapping of plain values alone would otherwise be written on one line, in braces.
    entries = ((dump_yaml({key: value}), isinstance(value, dict)) for key, value in found.schedule.items())
    return "".join(text if nested else text.strip("{}\n") + "\n" for text, nested in entries)


def _listed(name: str, items: Iterable[object]) -> list[str]:
    body = ", ".join(map(ascii, items))
    if len(body) < 80:
        return [f"{name} = [{body}]"]
    lines = textwrap.wrap(body, 100, break_long_words=False, break_on_hyphens=False)
    return [f"{name} = [", *(f"    {line}" for line in lines), "]"]


def pytorch_settings(found: FoundSchedule) -> str:
    """Writes the Python that sets the recomputed layers, buckets and shard units, unless they are the defaults."""
    job, lines = found.job, []
    options, order = job.strategy, layer_names(job.workload.trace)
    if layers := found.state.wrapping.recomputed:
        lines += [
            "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing",
            *_listed("recomputed", (name for name in order if outermost(name, layers) == name)),
            "chosen = [model.get_submodule(name) for name in recomputed]",
            "apply_activation_checkpointing(model, check_fn=lambda module: module in chosen)",
        ]
    if job.machine.gpus > 1 and isinstance(options, Ddp):
        lines += _ddp_settings(found, options)
    if job.machine.gpus == 1 or not isinstance(options, Fsdp):
        return "\n".join(lines)
    units = shard_units(job.workload, job.workload.weights, options.shard_units, job.machine.gpus)
    wrapped = {unit.path for unit in units.wrapped}
    keywords = ", reshard_after_forward=False" * ("weights" not in options.shards)
    lines += [
        "from torch.distributed.fsdp import fully_shard",
        *_listed("units", (name for name in order if name in wrapped)),
        "for name in reversed(units):",
        f"    fully_shard(model.get_submodule(name){keywords})",
        f"fully_shard(model{keywords})",
    ]
    return "\n".join(lines)


def _ddp_settings(found: FoundSchedule, options: Ddp) -> list[str]:
    lines = []
    keywords = ", gradient_as_bucket_view=True" * options.bucket_view
    keywords += ", find_unused_parameters=True" * options.find_unused
    if options.bucket_boundaries and not options.find_unused:
        buckets = options.buckets(found.job.workload.weights)
        # A bucket closes on reaching its cap, so each is rounded down.
        lines += _listed("caps", (math.floor(bucket.bytes / MIB * 1e5) / 1e5 for bucket in buckets))
        keywords = f", bucket_cap_mb_list=caps{keywords}"
        lines.append("# bucket_cap_mb_list needs a recent PyTorch; 2.14 has it.")
    elif options.bucket_mb:
        keywords = f", bucket_cap_mb={options.bucket_mb:g}{keywords}"
    else:
        return []
    return [*lines, f"model = torch.nn.parallel.DistributedDataParallel(model{keywords})"]


def format_found(found: FoundSchedule, with_yaml: bool) -> str:
    default, (gain, low, high) = found.default, found.gain
    doubt = " That is within the model's own error, so measure it." * (low < 1 < high)
    verdict = f"Throughput is {gain:.2f}× ({low:.2f} to {high:.2f}).{doubt}"
    if found.searched.fits_memory is False:
        verdict = "No schedule that the search tried fits in memory. See `predict` for other ways to fit."
    elif not found.changed:
        verdict = "Nothing that the search tried beats the default."
    elif default.fits_memory is False:
        verdict = "The default does not fit in memory. This is the fastest schedule found that does."
    blocks = [title(default), format_change(("default", "searched"), default, found.searched), verdict]
    if with_yaml and found.changed:
        blocks += ["The schedule (-o FILE saves it):", textwrap.indent(schedule_yaml(found).rstrip(), "    ")]
    if settings := pytorch_settings(found):
        blocks += ["In PyTorch:", textwrap.indent(settings, "    ")]
    return paragraphs(*blocks, basis_sentences([default]))


def found_record(found: FoundSchedule) -> dict[str, object]:
    return {
        "default": {name: getattr(found.default, name) for name in found.searched.__struct_fields__},
        "searched": found.searched,
        **dict(zip(("gain", "gain_low", "gain_high"), found.gain, strict=True)),
        "schedule": found.schedule,
        "pytorch": pytorch_settings(found),
        "scenario": found.default.to_dict()["scenario"],
        "warnings": found.warnings,
    }
