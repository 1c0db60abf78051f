"""The tables in tools/, which tie each tool's keys to a scenario's fields.

A row reads `KEYS <-> FIELDS if CONDITIONS`, or has `->` if it is only read. Later rows overrule earlier ones.
Each part is a list of terms, NAME=PATTERN or NAME!=PATTERN. A pattern is a regular expression, and its first
alternative is what gets written, with commas for spaces. `no` matches whatever is off or absent, `yes` all else,
an empty alternative what is absent, and `*` carries a value across.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from emulator.common.documents import read_yaml

TOOLS = (
    *("megatron", "torchtitan-toml", "torchtitan", "axolotl", "llama-factory", "trl", "trainer"),
    *("accelerate", "deepspeed", "torchrun"),
)
"""Where files have the marks of several, the first is the one that trains."""
_OFF = ("", "no", "none", "null", "off", "0", "0.0", "[]", "{}")
_HARMLESS = re.compile(
    r"(^|[_.])(log(ging|s)?|wandb|mlflow|comet|swanlab|trackio|tensorboard|report|metrics?|project|run|debug|verbose|tqdm"
    r"|eval(s|uation)?|val(id(ation|ator)?)?|tests?|predict(ion)?|do|saves?|load|resume|checkpoint(er)?|ckpt|hub|output"
    r"|dir|paths?|file|folder|cache|data(sets?|loader)?|split|shuffle|columns?|template|prompt|tokenizer|preprocessing"
    r"|lr|learning|scheduler|warmup|decay|beta\d?|eps(ilon)?|alpha|momentum|seed|init|std|scale|scaling|hysteresis|coeff?"
    r"|timeout|exit|port|addr|ip|rdzv|trust|revision|profil(e|er|ing)|patience|watchdog|neftune|smoothing"
    r"|token$|key$|secret|password|special_tokens|^tokens|^env|^command)([_.]|$)"
)
"""Keys with one of these words change neither a step's time nor its memory, unless a row says so."""
_WEIGHTY = re.compile(
    r"^(?!env|.*(eval|ckpt|seed|folder|nvme_path)).*(load_in_|to_save|ref_log|logit|parallel|overlap|comm(unicator)?_|fus(ed|ion)"
    r"|dtype|data_type|precision|fp[48]|upcast|recompute|offload|empty_|packing_sch|varlen|document_mask|split_points"
    r"|output_(gate|proj)|virtual_expert|heterogeneous|checkpoint_args|scaling_softmax|smoothing_factor|sms_"
    r"|deterministic|anomaly|invariant|memory_budget)"
    r"|^env\.(pytorch\w*_alloc_conf|cuda_launch_blocking|nccl_(p2p|ib|shm)_disable|nccl_(algo|proto)|nvte_f\w+_attn)"
)
"""These words outweigh those, since they are about how a step is run."""


def text_of(value: object) -> str:
    """Gives the one spelling that patterns are matched against."""
    if isinstance(value, list | tuple):
        return " ".join(map(text_of, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = "" if value is None else str(value).strip()
    return {"true": "yes", "false": "no"}.get(text.lower(), text)


def is_off(value: object) -> bool:
    return text_of(value).lower() in _OFF


class Term(NamedTuple):
    name: str
    pattern: str
    negated: bool

    def holds(self, values: Mapping[str, Any]) -> bool:
        text = text_of(values.get(self.name))
        if self.pattern == "*":
            return text.lower() not in ("", "none", "null")
        spellings = (text, "no" if is_off(text) else "yes")
        return self.negated != any(re.fullmatch(self.pattern, one, re.IGNORECASE) for one in spellings)

    def value(self, carried: object) -> str:
        return text_of(carried) if self.pattern == "*" else self.pattern.partition("|")[0].replace(",", " ")


@cache
def terms(text: str) -> tuple[Term, ...]:
    parts = (word.partition("=") for word in text.split())
    return tuple(Term(name.rstrip("!"), pattern, name.endswith("!")) for name, _, pattern in parts)


def all_hold(wanted: tuple[Term, ...], values: Mapping[str, Any]) -> bool:
    return all(term.holds(values) for term in wanted)


def carried(among: tuple[Term, ...], values: Mapping[str, Any]) -> Any:
    """Gives the value that the term with a `*` matched."""
    return next((values.get(term.name) for term in among if term.pattern == "*"), None)


class Row(NamedTuple):
    keys: tuple[Term, ...]
    fields: tuple[Term, ...]
    conditions: tuple[Term, ...]
    written: bool


@cache
def row_of(text: str) -> Row:
    rule, _, conditions = text.partition(" if ")
    keys, _, fields = rule.replace("<->", "->").partition("->")
    return Row(terms(keys), terms(fields), terms(conditions), "<->" in rule)


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    label: str
    marks: str
    """This is searched for at the start of each KEY=VALUE of a file, to tell whose file it is.

    In a file that is named as YAML, each is also tried with `yaml:` in front.
    """
    extends: tuple[str, ...] = ()
    """It takes these tools' spellings, defaults and rows too."""
    launches: bool = False
    """It only starts the processes of another tool, which does not take its defaults."""
    serves: str = ""
    """A file of its alone is read by the rows of this tool."""
    aliases: dict[str, str] = {}
    """Its own spellings of the rows' keys. One that ends in a dot or an underscore is a prefix."""
    flags: dict[str, str] = {}
    """The same, for its command line. A switch may stand for KEY=VALUE."""
    synonyms: dict[str, str] = {}
    """These spellings are only read."""
    names_files: tuple[str, ...] = ()
    defaults: dict[str, Any] = {}
    choices: dict[str, tuple[str, ...]] = {}
    """Another value for one of these keys is refused, since a guess would be far off."""
    rows: tuple[str, ...] = ()
    last_rows: tuple[str, ...] = ()
    """These come after the rows of the tools that extend it."""
    assumes: tuple[str, ...] = ()
    """Each is `KEYS if CONDITIONS`, which a prediction takes for granted. They are written, and others are named.

    A key that only these mention is also named where none of their conditions hold.
    """
    adds: tuple[str, ...] = ()
    """These are written in the same way, and a file may do without them."""
    notes: dict[str, str] = {}
    """Each sentence is shown where its `KEYS if CONDITIONS` hold."""
    remarks: dict[str, str] = {}
    """The same, for comments in a launch that is written."""
    refuses: dict[str, str] = {}
    harmless: str = "$^"
    writes: str = "$^"
    """These keys may be added to one of its files."""
    not_flags: str = "$^"
    """Its parser takes these keys only from a file."""
    fixed: tuple[str, ...] = ()
    """A search leaves these fields as they are, since this release has no key for them."""
    command: str = ""
    """A whole launch, with a place for each tool's flags. Without one, the keys are assignments in Python."""
    switches: bool = False
    """Its flags have dashes, and those for yes or no take no value."""

    @cached_property
    def lineage(self) -> tuple[Tool, ...]:
        """It and all that it extends, the most basic first."""
        found = {base.label: base for name in self.extends for base in tool_named(name).lineage}
        return (*found.values(), self)

    @cached_property
    def all_rows(self) -> tuple[Row, ...]:
        return (*self.listed("rows"), *self.listed("last_rows"))

    @cached_property
    def row_keys(self) -> frozenset[str]:
        return frozenset(term.name for row in self.all_rows for term in row.keys)

    def listed(self, part: str) -> list[Row]:
        return [row_of(text) for tool in self.lineage for text in getattr(tool, part)]

    def merged(self, part: str) -> dict[str, Any]:
        return {key: value for tool in self.lineage for key, value in getattr(tool, part).items()}

    def sentences(self, part: str, keys: Mapping[str, Any], fields: Mapping[str, Any]) -> list[str]:
        """Gives those of its `notes`, `remarks` or `refuses` that apply."""
        rows = ((row_of(text), sentence) for text, sentence in self.merged(part).items())
        return [text for row, text in rows if all_hold(row.keys, keys) and all_hold(row.conditions, fields)]

    def is_marked(self, key: str, value: object) -> bool:
        return bool(re.match(self.marks, f"{key}={text_of(value)}"))

    def is_harmless(self, key: str, value: object) -> bool:
        if any(re.match(tool.harmless, f"{key}={text_of(value)}") for tool in self.lineage):
            return True
        return bool(_HARMLESS.search(key)) and not _WEIGHTY.search(key)

    def canonical(self, key: str, value: object) -> tuple[str, object]:
        """Gives a key and its value as the rows spell them."""
        for tool in reversed(self.lineage):
            for own, meant in (*tool.flags.items(), *tool.aliases.items(), *tool.synonyms.items()):
                if key == own or (own.endswith((".", "_")) and key.startswith(own)):
                    key, _, fixed = (meant + key.removeprefix(own)).partition("=")
                    value = fixed if fixed and not is_off(value) else value
        return key, value


@cache
def naming_keys() -> frozenset[str]:
    """These keys hold a section, or the name of a file with one."""
    return frozenset(key for name in TOOLS for key in tool_named(name).names_files)


@cache
def tool_named(name: str) -> Tool:
    return read_yaml(Path(__file__).with_name("tools") / f"{name}.yaml").convert(Tool)
