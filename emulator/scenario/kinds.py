"""The kinds of value that a scenario's fields take: how each is read, and how --help shows it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, get_args

from msgspec import Struct

from emulator.common import units
from emulator.common.errors import InputError
from emulator.common.text import choose, fold
from emulator.common.vocabulary import respell_link
from emulator.costs.loader import DATASETS
from emulator.frameworks import FRAMEWORKS
from emulator.hardware.calibration import Backend
from emulator.hardware.names import MAX_GPUS, check_link, check_network
from emulator.models.decoders.spec import Attention, Kernels, Objective
from emulator.scenario.pace import parse_pace
from emulator.strategies.distributed import Sharding
from emulator.strategies.fsdp import Prefetch
from emulator.strategies.job import Offload
from emulator.strategies.registry import STRATEGIES
from emulator.strategies.schedules import Schedule
from emulator.trace.inputs import parse_input, parse_length
from emulator.trace.schema import InputOn, Layout, Optimizer, Precision, Sync, ZeroGrad
from emulator.transforms.recipe import Compile, Recompute, Tuning

MAX_ACCUMULATION = 65_536
_SYNONYMS = {
    **{"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float64": "fp64"},
    **{"dataparallel": "dp", "distributeddataparallel": "ddp"},
    **{"adamw": "adam", "nchw": "contiguous", "nhwc": "channels-last"},
}


class Kind(Struct, frozen=True):
    parse: Callable[[Any], Any]
    metavar: str


def listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def count(low: int, high: int) -> Kind:
    def parse(value: object) -> int:
        number = units.parse_count(value)
        if not low <= number <= high:
            raise InputError(f"{number:,} is out of range. Give a number from {low:,} to {high:,}.")
        return number

    return Kind(parse, "N")


def figure(read: Callable[[object], float], metavar: str, low: float, high: float) -> Kind:
    return Kind(lambda value: units.within(read(value), low, high), metavar)


def factor(most: float) -> Kind:
    return figure(units.parse_number, "FACTOR", 1, most)


def choice(noun: str, choices: Any, metavar: str | None = None) -> Kind:
    """`choices` is a Literal type, or a collection of names."""
    names: tuple[str, ...] = get_args(choices) or tuple(choices)

    def parse(value: object) -> str:
        synonym = _SYNONYMS.get(fold(value).removeprefix("torch."))
        return synonym if synonym and synonym in names else choose(noun, value, names)

    return Kind(parse, metavar or "|".join(names))


def file(holds: type) -> Kind:
    def parse(value: object) -> object:
        return value if isinstance(value, holds) else os.path.expanduser(str(value).strip())

    return Kind(parse, "FILE")


def _milliseconds(value: object) -> float:
    text = str(value).strip()
    return units.parse_seconds(text) * 1e3 if text[-1:].isalpha() or ":" in text else units.parse_number(text)


def _duration(value: object) -> float:
    return units.parse_seconds(value, "s" if isinstance(value, int | float) else None)


def _step_milliseconds(value: object) -> float:
    pace = parse_pace(value)
    if pace and pace.per != "step":
        fix = "Write it like 410ms or 2.4 it/s."
        raise InputError(f"takes the time of a step, not {pace.per}s a second. {fix}")
    return pace.seconds * 1e3 if pace else _milliseconds(value)


def _step_or_rate(value: object) -> float | str:
    """Gives milliseconds, or as text a rate that needs the batch size, which a scenario keeps as a throughput."""
    pace = parse_pace(value)
    return str(pace) if pace and pace.per != "step" else float(MILLISECONDS.parse(value))


def _throughput(value: object) -> float | str:
    """Gives samples a second as a number, and any other rate with its unit."""
    pace = parse_pace(value)
    if pace and pace.per != "sample":
        return str(pace)
    return units.within(units.parse_number(1 / pace.seconds if pace else value), 1e-6, 1e12)


def _node_sizes(value: object) -> int | str:
    """Reads one count for every node, or each node's own: `8+4`."""
    sizes = [GPUS.parse(part) for part in str(value).split("+")]
    return sizes[0] if len(sizes) == 1 else "+".join(map(str, sizes))


def _offload(value: object) -> str:
    """Reads one kind of state, the activations, or both: `optimizer+activations`."""
    parts = {choose("offload", part, (*get_args(Offload), "activations")) for part in str(value).split("+")}
    state = next((part for part in ("all", "optimizer") if part in parts), None)
    return "+".join(part for part in (state, "activations") if part in parts) or "none"


def _as_written(read: Callable[[object], float], unit: str, metavar: str, low: float, high: float) -> Kind:
    """A quantity keeps its own unit, so that tables and commands show `5y`. A number from Python is in `unit`."""

    def parse(value: object) -> str:
        text = f"{value:.12g}{unit}" if isinstance(value, int | float) else "".join(str(value).split())
        if not low <= read(text) <= high:
            raise InputError(f"{text} is out of range. Give a figure from {low:g}{unit} to {high:g}{unit}.")
        return text

    return Kind(parse, metavar)


def parse_version(value: object) -> str:
    """Gives `2.8` for `2.8.0+cu126`. A major version alone stands for its last release."""
    from packaging.version import InvalidVersion, Version

    text = str(value).strip().lower()[:60]
    with suppress(InvalidVersion):
        if 1 <= (version := Version(text.removesuffix(".x"))).major <= 9 and version.minor < 100:
            return ".".join(map(str, version.release[:2]))
    raise InputError(f"{text[:40]!r} is not a PyTorch version. Write it like 2.8, or 1 for any 1.x.")


def _price(value: object) -> float | str:
    """A price is a number, unless it names its currency."""
    amount, currency = units.split_money(value)
    return f"{currency}{amount:.12g}" if currency else amount


def _gpu_name(value: object) -> str:
    name = " ".join(str(value).split())
    if name.isdigit() and len(name) < 3:
        raise InputError(f"takes a GPU's name, like a100. For a count, use gpus (--gpus {name}).")
    return name


def _shape(value: object) -> str:
    return str(parse_input("x".join(map(str, listed(value)))))


def _compilation(value: object) -> str:
    if fold(value) in ("true", "false", "1", "0", "on", "off"):  # YAML reads `yes` as true
        return "yes" if units.parse_yes_no(value) else "no"
    return choose("kind of compilation", value, get_args(Compile))


def _targets(value: object) -> str:
    """Puts LoRA's targets in their usual order. PEFT's `q_proj` and `all-linear` will do too."""
    words = re.split(r"[\s,+]+", " ".join(map(str, listed(value))).strip())
    names = ("all", "q", "k", "v", "o", "gate", "up", "down")
    given = {choose("LoRA target", re.sub(r"_proj$|[-_]linear$", "", name), names) for name in words}
    return "all" if "all" in given else " ".join(name for name in names if name in given)


def _methods(value: object) -> tuple[object, ...] | None:
    parts = (part for item in listed(value) for part in _method_specs(item))
    return tuple(part for part in parts if not (isinstance(part, str) and fold(part) == "none")) or None


def _method_specs(text: object) -> Sequence[object]:
    """Spaces separate methods, except around punctuation and in the path of a file that exists."""
    if not isinstance(text, str):  # a method that was made in Python
        return [text]
    if ".py" in text and os.path.isfile(os.path.expanduser(text.strip().partition(".py")[0] + ".py")):
        return [os.path.expanduser(text.strip())]
    return re.sub(r" ?([:,=]) ?", r"\1", " ".join(text.split())).split()


NAME, GPU = Kind(lambda value: " ".join(str(value).split()), "NAME"), Kind(_gpu_name, "NAME")
YES_NO, VERSION = Kind(units.parse_yes_no, "yes|no"), Kind(parse_version, "VERSION")
INPUT, TARGETS, METHODS = Kind(_shape, "SHAPE"), Kind(_targets, "NAMES"), Kind(_methods, "NAME[:K=V,...]")
LINK = Kind(lambda value: check_link(respell_link(str(value))), "NAME")
NETWORK = Kind(lambda value: check_network(str(value)), "NAME")
SETUP = Kind(str, "FIELD=VALUE")  # its values are other fields', so `parsing.parse_field` checks them

GPUS, BATCH, PARAMS = count(1, MAX_GPUS), count(1, 10**10), count(1, 10**14)
RANK, WIDTH, DEGREE = count(1, 8192), count(1, 10**7), count(1, 4096)
ACCUMULATION, WORKERS, NODE_SIZES = count(1, MAX_ACCUMULATION), count(0, 1024), Kind(_node_sizes, "N")
LENGTH = Kind(lambda value: WIDTH.parse(parse_length(value)), "N")

MILLISECONDS, DURATION = figure(_step_milliseconds, "MS", 1e-3, 1e9), figure(_duration, "TIME", 1e-6, 1e10)
LOADER_MILLISECONDS = figure(_milliseconds, "MS", 0, 1e7)
STEP_OR_RATE, THROUGHPUT, PRICE = Kind(_step_or_rate, "MS"), Kind(_throughput, "RATE"), Kind(_price, "AMOUNT")
SHARE, MEBIBYTES = figure(units.parse_fraction, "SHARE", 0, 1), figure(units.parse_number, "MIB", 1e-6, 1e9)
OVERSUBSCRIPTION = figure(lambda value: units.parse_number(str(value).removesuffix(":1")), "RATIO", 1, 1e3)
MTBF = _as_written(units.parse_seconds, "s", "TIME", 60, 1e12)
RESTART = _as_written(units.parse_seconds, "s", "TIME", 0, 1e7)
STORAGE_RATE = _as_written(units.parse_bandwidth, "B/s", "RATE", 1e3, 1e16)

PRECISION, LAYOUT = choice("precision", Precision), choice("layout", Layout)
STRATEGY, OPTIMIZER = choice("strategy", STRATEGIES), choice("optimizer", Optimizer)
INPUT_ON, SYNC = choice("place for the input", InputOn), choice("kind of sync", Sync)
ZERO_GRAD, BACKEND = choice("kind of zero_grad", ZeroGrad), choice("backend", Backend)
SHARDING, PREFETCH = choice("sharding", Sharding), choice("prefetch", Prefetch)
FRAMEWORK, TUNING = choice("framework", FRAMEWORKS), choice("tuning", Tuning)
RECOMPUTE, OBJECTIVE = choice("recomputation", Recompute), choice("objective", Objective)
ATTENTION, KERNELS = choice("attention", Attention), choice("kind of kernels", Kernels)
DISPATCHER, PP_SCHEDULE = choice("dispatcher", ("alltoall", "deepep")), choice("pipeline schedule", Schedule)
DATASET = choice("data set", DATASETS, "NAME")
COMPILE = Kind(_compilation, "|".join(get_args(Compile)))
OFFLOAD = Kind(_offload, "none|optimizer|all|activations")
