"""`list`: what is built in."""

from collections.abc import Callable
from typing import Any, get_args

import click

from emulator.cli.options import Command
from emulator.cli.output import Output
from emulator.common.text import choose
from emulator.common.units import format_bytes, format_count
from emulator.costs.loader import DATASETS
from emulator.hardware.gpus import all_gpus
from emulator.hardware.names import LINKS, NETWORKS
from emulator.models.builtin import builtin_index
from emulator.models.decoders.counts import parameters
from emulator.models.decoders.names import BLOCKS, decoder_names, find_decoder, usual_length
from emulator.report.text.table import format_table
from emulator.trace.schema import Family

Records = list[dict[str, Any]]


def _models() -> Records:
    def row(name: str, family: str, params: object = None, input: object = None, batch: object = None) -> Any:
        return {"name": name, "family": family, "params": params, "input": input, "batch_per_gpu": batch}

    rows = [row(net.name, net.family, net.parameter_count, net.input, net.batch) for net in builtin_index()]
    for name in decoder_names():
        if decoder := find_decoder(name, {}):
            batch = decoder.habits.batch if decoder.habits else 1
            rows.append(row(name, "decoder", parameters(decoder), f"seq:{usual_length(decoder)}", batch))
    return rows + [row(name, "decoder") for name in BLOCKS] + [row(name, name) for name in get_args(Family)]


def _gpus() -> Records:
    figures = "memory_bytes", "fp32_flops", "half_flops", "memory_bandwidth"
    keys = "name", "label", *figures, "usual_link", "unchecked"
    return [{key: getattr(gpu, key) for key in keys} for gpu in all_gpus()]


def _links() -> Records:
    links = LINKS | {"40GB/s+5us": "your own: any bandwidth and latency"}
    rows = [(name, "--link", text) for name, text in links.items()]
    rows += [(f"{kind}-[COUNTx]RATE", "--network", text) for kind, text in NETWORKS.items()]
    return [{"name": name, "flag": flag, "description": text} for name, flag, text in rows]


def _datasets() -> Records:
    return [{"name": name, "samples": samples} for name, samples in DATASETS.items()]


def _methods() -> Records:
    from emulator.methods.builtin import METHODS

    return [
        {"name": name, "description": kind.__doc__, "parameters": dict(vars(kind()))}
        for name, kind in METHODS.items()
    ]


LISTS: dict[str, tuple[Callable[[], Records], str]] = {
    "models": (
        _models,
        "llama and gpt take a shape (--layers, --hidden, --heads), and a family its size from --params.\n"
        "--model also takes a config.json or a name on the Hugging Face Hub, torchvision:NAME and file.py:factory.",
    ),
    "gpus": (_gpus, "Rates are dense datasheet peaks. Figures under `unchecked` are general knowledge."),
    "links": (_links, "A network's rate is in bits a second, per adapter: eth-25g, ib-8x200g."),
    "datasets": (_datasets, "For any other, give --samples."),
    "methods": (
        _methods,
        "Use one as --method colout:p_row=0.2,p_col=0.2, or your own as --method file.py:Class.",
    ),
}
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "params": ("params", format_count),
    "batch_per_gpu": ("batch", str),
    "samples": ("samples", lambda count: f"{count:,}"),
    "memory_bytes": ("memory", format_bytes),
    "fp32_flops": ("fp32 TFLOP/s", lambda rate: f"{rate / 1e12:,.1f}"),
    "half_flops": ("tensor fp16", lambda rate: f"{rate / 1e12:,.0f}"),
    "memory_bandwidth": ("GB/s", lambda rate: f"{rate / 1e9:,.0f}"),
}


def _cell(key: str, value: Any) -> str:
    if not value:
        return "-"
    if key in _COLUMNS:
        return _COLUMNS[key][1](value)
    if isinstance(value, dict):
        words = {"True": "yes", "False": "no"}
        return ",".join(f"{name}={words.get(str(item), item)}" for name, item in value.items())
    return ", ".join(value) if isinstance(value, tuple) else str(value)


@click.command("list", cls=Command)
@click.argument("what", metavar="|".join(LISTS))
def command(out: Output, what: str) -> None:
    """Show what is built in.

    \b
    Examples:
      gpu-emulator list models
      gpu-emulator list gpus --json
    """
    make, footer = LISTS[choose("list", what, LISTS)]
    records = make()
    header = [_COLUMNS[key][0] if key in _COLUMNS else key.replace("_", " ") for key in records[0]]
    rows = [[_cell(key, value) for key, value in record.items()] for record in records]
    align = "".join("r" if key in _COLUMNS else "l" for key in records[0])
    out.show(lambda: records, lambda: f"{format_table([header, *rows], align)}\n\n{footer}")
