"""From the settings of some launch files to a scenario's fields."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from emulator.common import units
from emulator.common.errors import InputError, unknown_name
from emulator.common.text import printable
from emulator.frameworks import framework_of
from emulator.hardware.usual import USUAL_NODE_GPUS
from emulator.launch.sizes import QUANTITIES, WORDS, solved
from emulator.launch.tables import TOOLS, KeyRow, Tool, is_off, row_of, shown, text_of, tool_named
from emulator.models.decoders.names import NamedModel, named_config, named_models
from emulator.scenario.fields import FIELDS, SHAPE_FIELDS, Scenario, alternatives, flag
from emulator.scenario.kinds import count
from emulator.scenario.parsing import field_name, parse_field
from emulator.trace.inputs import USUAL_LENGTH, parse_input

NEVER_FROM_FILES = ("method", "schedule", "trace", "calibration")
_JOB = ("steps", "samples", "epochs")
_DISPENSABLE = (*_JOB, "lora_targets")
"""An answer can do without these, so a value that cannot be read is only named."""
_MACHINE = frozenset(("gpus", "nodes", "gpus_per_node", "devices", "shards", "copies"))
_SETTLED_BY = {
    **dict.fromkeys(("gpus", "nodes", "gpus_per_node", "devices", "shards", "copies"), "gpus"),
    **dict.fromkeys(("local_batch", "micro_tokens"), "batch_per_gpu"),
    **dict.fromkeys(("stage_layout", "layers_per_stage", "slots_per_stage"), "virtual_stages"),
    **dict.fromkeys(("bucket_elements", "auto_bucket"), "bucket_mb"),
    **{"step_tokens": "global_batch", "pipeline_batches": "accumulation", "steps": "samples"},
}
"""The field that each size decides. Its flag stands in for a size that a file leaves to a variable."""
_SAME_SHAPE = r"(?i)[-_](instruct|chat|base|thinking|it|pt|hf|2\d{3}|bnb|4bit|unsloth|bf16|v0\.1)$"


class Source(Struct):
    """One launch file."""

    name: str
    style: str
    """This is toml, yaml (which covers JSON), py or flags."""
    tools: tuple[str, ...] = ()
    settings: dict[str, Setting] = {}
    """The keys are as the file spells them, with dots between sections."""
    own_flags: dict[str, str] = {}
    left_out: tuple[str, ...] = ()
    """These variables of a script hold flags that it does not settle."""


class Setting(Struct, frozen=True):
    value: str
    spelled: str
    file: str = ""
    """A tool's default has no file."""
    where: str = "--launch"

    def __str__(self) -> str:
        return f"{self.spelled}={shown(self.value)}" if self.value else f"no {self.spelled}"


def normal(key: str) -> str:
    return key.strip().lower().replace("-", "_")


class LaunchFiles(Struct, frozen=True, dict=True):
    """What some launch files say, beside the flags that override them."""

    name: str
    """The tool that trains, as `TOOLS` has it."""
    sources: tuple[Source, ...]
    settings: Mapping[str, Setting]
    """The keys are those of the rows. The tool's defaults are included."""
    overrides: Mapping[str, Any]
    """A field that is varied has None."""
    searched: frozenset[str] = frozenset()
    """These fields are left open, whatever the files say."""

    @property
    def tool(self) -> Tool:
        return tool_named(tool_named(self.name).serves or self.name)

    @cached_property
    def values(self) -> dict[str, str]:
        return {key: setting.value for key, setting in self.settings.items()}

    @property
    def stated(self) -> dict[str, Any]:
        """Gives the fields and quantities that the rows find."""
        return self._reading[0]

    @property
    def origins(self) -> dict[str, Setting]:
        """Gives the setting that decided each of those."""
        return self._reading[1]

    @cached_property
    def _reading(self) -> tuple[dict[str, Any], dict[str, Setting]]:
        values, found, origins = self.values, _without(self.overrides, _MACHINE), dict[str, Setting]()
        for source in self.sources:
            for key, value in source.own_flags.items():
                if (name := field_name(key)) not in (*found, *NEVER_FROM_FILES):
                    origins[name] = Setting(value, f"--{key}", source.name, source.name)
                    found[name] = _parsed(name, value, origins[name])
        fixed = {*found, *(other for name in found for other in alternatives(name))}
        fixed -= {"batch_per_gpu", "global_batch", "nodes", "gpus_per_node"} - found.keys()
        fixed |= {*SHAPE_FIELDS} - {"mtp"} if "model" in fixed else set()
        unset = {key for key, value in values.items() if "$" in value}
        for row in self.tool.all_rows:
            is_absent = row.keys.names and values.keys().isdisjoint(row.keys.names)
            if is_absent or row.fields.names <= fixed or not row.conditions.hold(found):
                continue
            if variables := row.keys.names & unset:
                self._ask_for(self.settings[min(variables)], row, fixed)
            elif row.keys.hold(values):
                given = [self.settings[term.name] for term in row.keys if term.name in values]
                origin = min(given, key=lambda setting: not setting.file, default=None)
                for term in (term for term in row.fields if term.name not in fixed):
                    text = term.written(row.keys.carried(values))
                    if "{" in term.pattern:
                        text = re.sub(r"\{([\w.]+)\}", lambda key: values.get(key[1], ""), text)
                    found[term.name] = _parsed(term.name, text, origin or Setting(text, term.name))
                    origins |= {term.name: origin} if origin else {}
        return {name: value for name, value in found.items() if value is not None}, origins

    def _ask_for(self, unset: Setting, row: KeyRow, fixed: Collection[str]) -> None:
        name = _SETTLED_BY.get(own := row.fields.terms[0].name, own)
        needed = row.is_written or any(term.pattern == "*" for term in row.keys)
        if needed and not {name, own} & {*fixed, *self.overrides, *_JOB}:
            raise InputError(
                f"{unset.spelled} is {unset.value}, which has no value here. Give {flag(name)}, or set it in the file.",
                unset.where,
            )

    def overriding(self, fields: Mapping[str, Any]) -> LaunchFiles:
        return structs.replace(self, overrides={**self.overrides, **fields})

    def _overridden(self) -> dict[str, Any]:
        """Gives what is stated, without what the flags would contradict."""
        found, given = self.stated, self.overrides.keys()
        if machine := given & _MACHINE:  # the files then only say how large a node is
            own, found = solved(found), _without(found, _MACHINE)
            keeps_node = machine == {"nodes"} or (machine == {"gpus"} and own.get("nodes") != 1)
            if "gpus_per_node" in own and keeps_node:
                found["gpus_per_node"] = own["gpus_per_node"]
            elif "gpus" in own and machine == {"gpus_per_node"}:
                found["gpus"] = own["gpus"]
            found |= {name: self.overrides[name] for name in machine if self.overrides[name]}
        if "global_batch" in given or ("global_batch" in found and "gpus" in given):
            found = _without(found, {"accumulation", "rounds"} - given)
        if "accumulation" in given:
            found = _without(found, {"global_batch", "step_tokens"} - given)
        return _without(found, {"steps"} if given & {"tokens", "dataset"} else set())

    def fields(self) -> dict[str, Any]:
        """Gives the fields that the files set, and that no flag does."""
        found = self._overridden()
        known = solved(sizes := {"seq_len": USUAL_LENGTH} | found)  # some tools count tokens, and not samples
        if "gpus" not in {*known, *self.overrides}:  # the job then runs on one copy of the model
            known = _without(solved(sizes | {"replicas": 1}), _MACHINE - found.keys())
        names = {*found, "gpus", "batch_per_gpu", "samples", "bucket_mb"}
        if known["pp"] > 1:
            names.add("virtual_stages")
        if names & {"step_tokens", "rounds"}:
            names.add("global_batch" if "step_tokens" in names else "accumulation")
        if "steps" in names or not (known.keys() | self.overrides.keys()) & {"samples", "tokens", "dataset"}:
            names -= {"epochs"}
        # Nodes of the usual size get the usual network, where none is named.
        is_named = self.overrides.keys() & {"network", "nodes"}
        is_usual = known.get("gpus_per_node") == USUAL_NODE_GPUS and not is_named
        if is_usual or known.get("nodes") == 1 or known.get("gpus_per_node") == known.get("gpus"):
            names -= {"nodes", "gpus_per_node"}
        if self.searched:
            names = (names | {"global_batch"}) - self.searched
        names &= known.keys() - self.overrides.keys()
        return {name: known[name] for name in FIELDS if name in names}

    def at(self, point: Scenario) -> Scenario:
        """Reads the files again for one point of a sweep, since what they say can depend on the varied fields."""
        values = vars(point) | {"seq_len": point.input and parse_input(point.input).size}
        own = self.overriding({name: values[name] for name in self.overrides.keys() - _MACHINE}).fields()
        return replace(point, **_without(dict.fromkeys(self.fields()) | own, {*_MACHINE, "seq_len"}))

    def opened(self, names: Iterable[str]) -> LaunchFiles:
        """Leaves these fields to a search. The strategy stays where it decides the precision."""
        kept = {"framework", *self.tool.fixed}
        precisions = {self.overriding({"strategy": name}).stated.get("precision") for name in ("ddp", "fsdp")}
        if len(precisions) > 1 and framework_of(self.fields().get("framework")).engine != "zero":
            kept.add("strategy")
        return structs.replace(self, searched=frozenset(names) - kept)

    def unmodelled(self) -> list[str]:
        """Gives the settings that may change time or memory, and that the prediction does not follow."""
        values, found, tool = self.values, solved(self.stated), self.tool
        read = [row for row in (*tool.all_rows, *map(row_of, tool.merged("notes"))) if row.keys.hold(values)]
        followed = {term.name for row in read for term in row.keys if not term.negated}
        varied = {name for name, value in self.overrides.items() if value is None}
        broken: list[str] = []
        for row in (*(assumptions := tool.listed("assumes")), *tool.listed("adds")):
            applies = row.conditions.hold(found)
            if applies or self.overrides.keys() & row.conditions.names:
                held = (term for term in row.keys if term.holds(values))
                followed |= {term.name for term in held if not (term.negated and term.name in tool.row_keys)}
            if applies and row in assumptions and not row.conditions.names & varied:
                broken += [term.name for term in row.keys if not term.holds(values)]
        followed = followed - self.unset_keys | {key for key in self.unset_keys if self.flags_for(key)}
        named = [
            setting
            for key, setting in self.settings.items()
            if setting.file and key not in followed
            if not is_off(setting.value) and not tool.is_harmless(key, setting.value)
        ]
        named += [self.origins[name] for name in _DISPENSABLE if name in self.origins.keys() - found.keys()]
        named += [self.settings.get(key, Setting("", key)) for key in broken]
        return list(dict.fromkeys(map(str, named)))

    @property
    def unset_keys(self) -> set[str]:
        """Gives the rows' keys that hold a variable without a value."""
        return {key for key, value in self.values.items() if "$" in value} & self.tool.row_keys

    def flags_for(self, key: str) -> set[str]:
        """Gives those of the flags that stand in for this key."""
        names = {name for row in self.tool.all_rows if key in row.keys.names for name in row.fields.names}
        return self.overrides.keys() & (names | {_SETTLED_BY.get(name) for name in names})

    def sentences(self, part: str) -> list[str]:
        """Gives those of the tool's `notes` or `refuses` that apply."""
        given = {f"given.{name}": True for name in self.overrides}
        return self.tool.sentences(part, self.values, solved(self.stated) | given)

    def to_dict(self) -> dict[str, Any]:
        """Gives what `--json` prints as `launch`."""
        sorted_out: dict[str, dict[str, Any]] = {"taken": {}, "assumed": {}}
        for name, value in self.fields().items():
            ways = [name, *(size for size, field in _SETTLED_BY.items() if field == name)]
            origin = next((self.origins[way] for way in ways if way in self.origins), None)
            part = "taken" if origin and origin.file else "assumed"
            sorted_out[part][name] = {"value": value, "from": origin and str(origin)}
        return {
            "tool": tool_named(self.name).label,
            "files": [source.name for source in self.sources],
            **sorted_out,
            "not_modelled": self.unmodelled(),
        }

    def warnings(self) -> list[str]:
        warnings = []
        if keys := ", ".join(printable(setting)[:80] for setting in self.unmodelled()):
            warnings.append(f"These may change time or memory, and are not modelled: {keys}.")
        if left_out := ", ".join(name for source in self.sources for name in source.left_out):
            warnings.append(f"The script does not settle the flags in {left_out}, so they are left out.")
        return warnings + self.sentences("notes")


def _without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _parsed(name: str, text: str, setting: Setting) -> Any:
    try:
        return _model(text, setting.file) if name == "model" else _value(name, text)
    except InputError as error:
        if name in _DISPENSABLE:
            return None
        raise InputError(f"{setting.spelled}: {error.message}", setting.where) from None


@lru_cache(maxsize=1024)
def _value(name: str, text: str) -> Any:
    if name in WORDS:
        return text
    if name == "lora_targets":  # a fused matrix counts as its parts
        parts = text.replace("qkv_", "q_proj k_proj v_").replace("gate_up", "gate_proj up")
        return parse_field(name, re.findall(r"\b(?:[qkvo]|gate|up|down)_proj|^all\b", parts) or text)
    if name in QUANTITIES:
        return count(1, 10**17).parse(text)
    return parse_field(name, units.parse_number(text) if name == "epochs" else text)


def built_in(model: str) -> NamedModel | None:
    config = named_config(model)
    return next((named for named in named_models() if named.config is config), None)


def _model(name: str, file: str) -> str:
    """A copy of a built-in model has its shape, whoever holds it and however it was tuned."""
    if re.search(r"\.py\s*:|^torchvision:", name, re.IGNORECASE):
        raise InputError("names code to run. Give that as --model.")
    if file and (path := beside(name, file)) and (path / "config.json").exists():
        return str(path)
    last = "" if os.path.isfile(name) else name.rstrip("/").rpartition("/")[2]
    while not built_in(last) and re.search(_SAME_SHAPE, last):
        last = re.sub(_SAME_SHAPE, "", last)
    return named.name if (named := built_in(last)) else name


def beside(name: str, file: str) -> Path | None:
    """A relative path starts where the tool is run, which is here or somewhere above the file that names it."""
    folders = Path(file).absolute().parents
    paths = [Path(name), *(folder / name for folder in folders), folders[0] / Path(name).name]
    return next((path for path in paths if os.path.exists(path)), None)


def launch_of(sources: Iterable[Source], overrides: Mapping[str, Any]) -> LaunchFiles:
    """The trainer's own file overrules its launcher's, and of two files of one tool the later one wins."""
    ranked = sorted(sources, key=lambda source: -min(map(TOOLS.index, source.tools), default=len(TOOLS)))
    if not ranked[-1].tools:
        labels = ", ".join(dict.fromkeys(tool_named(name).label for name in TOOLS))
        raise InputError(
            f"has no key that tells whose it is. Give a launch file of {labels}.", ranked[-1].name
        )
    name = ranked[-1].tools[0]
    own, tool = tool_named(name), tool_named(tool_named(name).serves or name)
    for source in ranked:
        if source.tools and (other := tool_named(source.tools[0])) not in tool.lineage:
            raise InputError(
                f"is for {other.label}, which does not go with {own.label}. Leave one out.", source.name
            )
    spelled = {meant: key for key, meant in reversed(own.aliases.items())}
    settings: dict[str, Setting] = {}
    for base in (base for base in own.lineage if base is own or not base.launches):
        settings |= {
            key: Setting(text_of(value), spelled.get(key, key)) for key, value in base.defaults.items()
        }
    choices, terms = tool.merged("choices"), (term for row in tool.all_rows for term in row.keys)
    reads_auto = {term.name for term in terms if "auto" in term.pattern.split("|")}
    for setting in (setting for source in ranked for setting in source.settings.values()):
        key, value = tool.canonical(normal(setting.spelled), setting.value)
        text = value.lower()
        if text in ("", "-1") or (text == "auto" and key not in reads_auto):
            continue
        if (valid := choices.get(key)) and text not in valid and "$" not in text and not is_off(text):
            raise unknown_name(f"value of {setting.spelled}", text, map(shown, valid), setting.where)
        settings[key] = structs.replace(setting, value=value)
    return LaunchFiles(name, tuple(ranked), settings, overrides)
