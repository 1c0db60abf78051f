"""The tables in tools/, which tie each tool's keys to a scenario's fields.

A row reads `KEYS <-> FIELDS if CONDITIONS`, or has `->` if it is only read. Later rows overrule earlier ones.
Each part is a list of terms, NAME=PATTERN or NAME!=PATTERN. A pattern is a regular expression, and its first
alternative is what gets written, with commas for spaces. `no` matches whatever is off or absent, `yes` all else,
an empty alternative what is absent, and `*` carries a value across.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from emulator.common.documents import read_yaml

COMMENT = "# gpu-emulator:"
"""A line that starts so holds flags of ours, for what the tool has no key for."""
TOOLS = (
    *("megatron", "torchtitan-toml", "torchtitan", "axolotl", "llama-factory", "trl", "trainer"),
    *("accelerate", "deepspeed", "torchrun"),
)
"""Where files have the marks of several, the first is the one that trains."""
_OFF = ("", "no", "none", "null", "off", "0", "0.0", "[]", "{}")
_HARMLESS = (
    r"(^|[_.])(log(ging|s)?|wandb|mlflow|comet|swanlab|trackio|tensorboard|report|metrics?|project|run|debug|verbose|tqdm"
    r"|eval(s|uation)?|val(id(ation|ator)?)?|tests?|predict(ion)?|do|saves?|load|resume|checkpoint(er)?|ckpt|hub|output"
    r"|dir|paths?|file|folder|cache|data(sets?|loader)?|split|shuffle|columns?|template|prompt|tokenizer|preprocessing"
    r"|lr|learning|scheduler|warmup|decay|beta\d?|eps(ilon)?|alpha|momentum|seed|init|std|scale|scaling|hysteresis|coeff?"
    r"|timeout|exit|port|addr|ip|rdzv|trust|revision|profil(e|er|ing)|patience|watchdog|neftune|smoothing"
    r"|token$|key$|secret|password|special_tokens|^tokens|^env|^command)([_.]|$)"
)
"""Keys with one of these words change neither a step's time nor its memory, unless a row says so."""
_WEIGHTY = (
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


def shown(text: str) -> str:
    """Gives a value as the tools' own files spell it."""
    return {"yes": "true", "no": "false", "": "none"}.get(text, text)


def is_off(value: object) -> bool:
    return text_of(value).lower() in _OFF


@lru_cache(maxsize=4096, typed=True)
def _matches(pattern: str, value: object) -> bool:
    text = text_of(value).lower()
    if pattern == "*":
        return text not in ("", "none", "null")
    spellings = {text, "no" if text in _OFF else "yes"}
    # Most are plain words, and compiling them all would slow the start.
    if set(pattern).isdisjoint(".*+?([\\"):
        return not spellings.isdisjoint(pattern.lower().split("|"))
    return any(re.fullmatch(pattern, spelling, re.IGNORECASE) for spelling in spellings)


class Term(msgspec.Struct, frozen=True):
    name: str
    pattern: str
    negated: bool

    def holds(self, values: Mapping[str, Any]) -> bool:
        return self.negated != _matches(self.pattern, values.get(self.name))

    def written(self, carried: object) -> str:
        return text_of(carried) if self.pattern == "*" else self.pattern.partition("|")[0].replace(",", " ")


class Terms(msgspec.Struct, frozen=True):
    """One part of a row."""

    terms: tuple[Term, ...]
    names: frozenset[str]

    def __iter__(self) -> Iterator[Term]:
        return iter(self.terms)

    def hold(self, values: Mapping[str, Any]) -> bool:
        return all(term.holds(values) for term in self.terms)

    def carried(self, values: Mapping[str, Any]) -> Any:
        """Gives the value that the term with a `*` matched."""
        return next((values.get(term.name) for term in self.terms if term.pattern == "*"), None)


@cache
def _terms(text: str) -> Terms:
    parts = (word.partition("=") for word in text.split())
    terms = tuple(Term(name.rstrip("!"), pattern, name.endswith("!")) for name, _, pattern in parts)
    return Terms(terms, frozenset(term.name for term in terms))


class KeyRow(msgspec.Struct, frozen=True):
    keys: Terms
    fields: Terms
    conditions: Terms
    is_written: bool


@cache
def row_of(text: str) -> KeyRow:
    rule, _, conditions = text.partition(" if ")
    keys, _, fields = rule.replace("<->", "->").partition("->")
    return KeyRow(_terms(keys), _terms(fields), _terms(conditions), "<->" in rule)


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
    """Its own spellings on its command line. A switch may stand for KEY=VALUE."""
    synonyms: dict[str, str] = {}
    """These spellings are only read."""
    names_files: tuple[str, ...] = ()
    """These keys hold a section, or the name of a file with one."""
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
    """These become comments in a launch that is written, in the same way."""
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
        """Gives it and all that it extends, the most basic first."""
        found = {base.label: base for name in self.extends for base in tool_named(name).lineage}
        return (*found.values(), self)

    @cached_property
    def all_rows(self) -> tuple[KeyRow, ...]:
        return (*self.listed("rows"), *self.listed("last_rows"))

    @cached_property
    def row_keys(self) -> frozenset[str]:
        return frozenset(name for row in self.all_rows for name in row.keys.names)

    def listed(self, part: str) -> list[KeyRow]:
        return [row_of(text) for tool in self.lineage for text in getattr(tool, part)]

    def merged(self, part: str) -> dict[str, Any]:
        return {key: value for tool in self.lineage for key, value in getattr(tool, part).items()}

    def sentences(self, part: str, keys: Mapping[str, Any], fields: Mapping[str, Any]) -> list[str]:
        """Gives those of its `notes`, `remarks` or `refuses` that apply."""
        rows = ((row_of(text), sentence) for text, sentence in self.merged(part).items())
        return [text for row, text in rows if row.keys.hold(keys) and row.conditions.hold(fields)]

    def is_harmless(self, key: str, value: str) -> bool:
        if any(re.match(tool.harmless, f"{key}={value}") for tool in self.lineage):
            return True
        return bool(re.search(_HARMLESS, key)) and not re.search(_WEIGHTY, key)

    def canonical(self, key: str, value: str) -> tuple[str, str]:
        """Gives a key and its value as the rows spell them."""
        for tool in reversed(self.lineage):
            for own, meant in (*tool.flags.items(), *tool.aliases.items(), *tool.synonyms.items()):
                if key == own or (own.endswith((".", "_")) and key.startswith(own)):
                    key, _, fixed = (meant + key.removeprefix(own)).partition("=")
                    value = fixed if fixed and not is_off(value) else value
        return key, value


@cache
def tool_named(name: str) -> Tool:
    return read_yaml(Path(__file__).with_name("tools") / f"{name}.yaml").convert(Tool)
