"""From launch files to a scenario's fields."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from emulator.common import units
from emulator.common.errors import InputError, unknown_name
from emulator.common.files import PathLike, read_text
from emulator.common.text import printable
from emulator.frameworks import framework_of
from emulator.hardware.usual import USUAL_NODE_GPUS
from emulator.launch.sizes import QUANTITIES, solved
from emulator.launch.sources import Source, normal, parse_source
from emulator.launch.tables import (
    TOOLS,
    Row,
    Tool,
    all_hold,
    carried,
    is_off,
    naming_keys,
    row_of,
    text_of,
    tool_named,
)
from emulator.models.decoders.names import NamedModel, named_config, named_models
from emulator.scenario.fields import (
    FIELDS,
    SHAPE_FIELDS,
    Scenario,
    alternatives,
    field_name,
    flag,
    parse_field,
)
from emulator.scenario.kinds import count
from emulator.trace.inputs import parse_input

NEVER_FROM_FILES = ("method", "schedule", "trace", "calibration")
_JOB = ("steps", "samples", "epochs")
"""An answer can do without these, so a value that cannot be read is only named."""
_MACHINE = ("gpus", "nodes", "gpus_per_node", "devices", "shards", "copies")
_SETTLED_BY = {
    **dict.fromkeys(_MACHINE, "gpus"),
    **dict.fromkeys(("local_batch", "micro_tokens"), "batch_per_gpu"),
    **dict.fromkeys(("stage_layout", "layers_per_stage", "slots_per_stage"), "virtual_stages"),
    **{"step_tokens": "global_batch", "pipeline_batches": "accumulation", "bucket_elements": "bucket_mb"},
}
"""The flag that stands in for a size that a file leaves to a variable."""
_SAME_SHAPE = re.compile(
    r"[-_](instruct|chat|base|thinking|it|pt|hf|2\d{3}|bnb|4bit|unsloth|bf16|v0\.1)$", re.I
)


class Setting(NamedTuple):
    value: Any
    spelled: str
    source: Source | None = None
    """None for the tool's default."""

    def __str__(self) -> str:
        return f"no {self.spelled}" if self.value is None else f"{self.spelled}={shown(self.value)}"

    @property
    def where(self) -> str:
        return self.source.places.get(self.spelled, self.source.name) if self.source else "--launch"


def shown(value: object) -> str:
    return {"yes": "true", "no": "false", "": "none"}.get(text := text_of(value), text)


@dataclass(frozen=True)
class Launch:
    """What some launch files say, beside the flags that override them."""

    name: str
    """The tool that trains, as `TOOLS` has it."""
    sources: tuple[Source, ...]
    settings: Mapping[str, Setting]
    """By the rows' keys, with the tool's defaults."""
    overrides: Mapping[str, Any]
    """A field that is varied has None."""
    searched: frozenset[str] = frozenset()
    """These fields are left open, whatever the files say."""

    @property
    def tool(self) -> Tool:
        return tool_named(tool_named(self.name).serves or self.name)

    @property
    def values(self) -> dict[str, Any]:
        return {key: setting.value for key, setting in self.settings.items()}

    def stated(self) -> tuple[dict[str, Any], dict[str, Setting]]:
        """Gives the fields and quantities that the rows find, and the setting that decided each."""
        values, found, origins = self.values, _without(self.overrides, _MACHINE), dict[str, Setting]()
        for source in self.sources:
            for key, value in source.own_flags.items():
                setting = Setting(value, f"--{key}", source)
                if (name := field_name(key)) not in (*found, *NEVER_FROM_FILES):
                    found[name], origins[name] = _parsed(name, value, setting), setting
        fixed = {*found, *(other for name in found for other in alternatives(name))}
        fixed -= {"batch_per_gpu", "global_batch", "nodes", "gpus_per_node"} - found.keys()
        fixed |= {*SHAPE_FIELDS} - {"mtp"} if "model" in fixed else set()
        for row in self.tool.all_rows:
            given = [self.settings[term.name] for term in row.keys if term.name in self.settings]
            open_fields = [term for term in row.fields if term.name not in fixed]
            if (row.keys and not given) or not open_fields or not all_hold(row.conditions, found):
                continue
            if unset := next((setting for setting in given if "$" in text_of(setting.value)), None):
                self._ask_for(unset, row, fixed)
            elif all_hold(row.keys, values):
                origin = min(given, key=lambda setting: not setting.source, default=None)
                for term in open_fields:
                    text = term.value(carried(row.keys, values))
                    text = re.sub(r"\{([a-z][\w.]*)\}", lambda key: text_of(values.get(key[1])), text)
                    found[term.name] = _parsed(term.name, text, origin or Setting(text, term.name))
                    origins |= {term.name: origin} if origin else {}
        return {name: value for name, value in found.items() if value is not None}, origins

    def _ask_for(self, unset: Setting, row: Row, fixed: Collection[str]) -> None:
        name = _SETTLED_BY.get(own := row.fields[0].name, own)
        needed = row.written or any(term.pattern == "*" for term in row.keys)
        if needed and not {name, own} & {*fixed, *self.overrides, *_JOB}:
            raise InputError(
                f"{unset.spelled} is {unset.value}, which has no value here. Give {flag(name)}, or set it in the file.",
                unset.where,
            )

    def _overridden(self) -> dict[str, Any]:
        """Gives what is stated, without what the flags would contradict."""
        found, given = self.stated()[0], self.overrides.keys()
        if machine := given & {*_MACHINE}:  # the files then only say how large a node is
            own, found = solved(found), _without(found, _MACHINE)
            if "gpus_per_node" in own and (
                machine == {"nodes"} or (machine == {"gpus"} and own.get("nodes") != 1)
            ):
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
        known = solved(found := self._overridden())
        if "gpus" not in {*known, *self.overrides}:  # the job then runs on one copy of the model
            known = _without(solved(found | {"replicas": 1}), set(_MACHINE) - found.keys())
        names = {*found, "gpus", "batch_per_gpu", "samples", "bucket_mb"}
        names |= {"virtual_stages"} if known["pp"] > 1 else set()
        names |= (
            {"global_batch"} if "step_tokens" in names else {"accumulation"} if "rounds" in names else set()
        )
        if "steps" in names or not (known.keys() | self.overrides.keys()) & {"samples", "tokens", "dataset"}:
            names -= {"epochs"}
        # Nodes of the usual size get the usual network, where none is named.
        is_named = "network" in self.overrides or "nodes" in self.overrides
        is_usual = known.get("gpus_per_node") == USUAL_NODE_GPUS and not is_named
        if is_usual or known.get("nodes") == 1 or known.get("gpus_per_node") == known.get("gpus"):
            names -= {"nodes", "gpus_per_node"}
        if self.searched:
            names = (names | {"global_batch"}) - self.searched
        return {name: known[name] for name in FIELDS if name in names & known.keys() - self.overrides.keys()}

    def at(self, point: Scenario) -> Scenario:
        """Reads the files again for one point of a sweep, since what they say can depend on the varied fields."""
        values = vars(point) | {"seq_len": point.input and parse_input(point.input).size}
        varied = {name: values[name] for name in self.overrides if name not in _MACHINE}
        own = replace(self, overrides={**self.overrides, **varied}).fields()
        changes = _without(dict.fromkeys(self.fields()) | own, {*_MACHINE, "seq_len"})
        return replace(point, **changes)

    def opened(self, names: Iterable[str]) -> Launch:
        """Leaves these fields to a search. The strategy stays where it decides the precision."""
        readings = (replace(self, overrides={**self.overrides, "strategy": name}) for name in ("ddp", "fsdp"))
        follows = len({launch.stated()[0].get("precision") for launch in readings}) > 1
        kept = {
            "framework",
            *self.tool.fixed,
            *["strategy"] * (follows and framework_of(self.fields().get("framework")).engine != "zero"),
        }
        return replace(self, searched=frozenset(names) - kept)

    def unmodelled(self) -> list[str]:
        """Gives the settings that may change time or memory, and that the prediction does not follow."""
        stated, origins = self.stated()
        values, found, tool = self.values, solved(stated), self.tool
        read = [
            row for row in (*tool.all_rows, *map(row_of, tool.merged("notes"))) if all_hold(row.keys, values)
        ]
        followed = {term.name for row in read for term in row.keys if not term.negated}
        varied = {name for name, value in self.overrides.items() if value is None}
        broken: list[str] = []
        for row in (*(assumptions := tool.listed("assumes")), *tool.listed("adds")):
            depends, applies = {term.name for term in row.conditions}, all_hold(row.conditions, found)
            if applies or depends & self.overrides.keys():
                held = (term for term in row.keys if term.holds(values))
                followed |= {term.name for term in held if not (term.negated and term.name in tool.row_keys)}
            if applies and row in assumptions and not depends & varied:
                broken += [term.name for term in row.keys if not term.holds(values)]
        unset = {key for key in tool.row_keys if "$" in text_of(values.get(key))}
        followed = followed - unset | {key for key in unset if self.flags_for(key)}
        named = [
            setting
            for key, setting in self.settings.items()
            if setting.source and key not in followed
            if not is_off(setting.value) and not tool.is_harmless(key, setting.value)
        ]
        named += [origins[name] for name in (*_JOB, "lora_targets") if name in origins and name not in found]
        named += [self.settings.get(key, Setting(None, key)) for key in broken]
        return list(dict.fromkeys(map(str, named)))

    def flags_for(self, key: str) -> set[str]:
        """Gives those of the flags that stand in for this key."""
        rows = (row for row in self.tool.all_rows if any(term.name == key for term in row.keys))
        names = {term.name for row in rows for term in row.fields}
        return self.overrides.keys() & (names | {_SETTLED_BY.get(name) for name in names})

    def sentences(self, part: str) -> list[str]:
        """Gives those of the tool's `notes` or `refuses` that apply."""
        found = self.stated()[0] | {f"given.{name}": True for name in self.overrides}
        return self.tool.sentences(part, self.values, found)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints as `launch`."""
        fields, origins = self.fields(), self.stated()[1]
        sorted_out: dict[str, dict[str, Any]] = {"taken": {}, "assumed": {}}
        for name, value in fields.items():
            ways = (name, *(other for other, field in _SETTLED_BY.items() if field == name), "steps")
            origin = next(
                (origins[way] for way in ways[: None if name == "samples" else -1] if way in origins), None
            )
            part = "taken" if origin and origin.source else "assumed"
            sorted_out[part][name] = {"value": value, "from": origin and str(origin)}
        return {
            "tool": tool_named(self.name).label,
            "files": [source.name for source in self.sources],
            **sorted_out,
            "not_modelled": self.unmodelled(),
        }

    def warnings(self) -> list[str]:
        keys = ", ".join(printable(setting)[:80] for setting in self.unmodelled())
        left_out = ", ".join(name for source in self.sources for name in source.left_out)
        return [
            *[f"These may change time or memory, and are not modelled: {keys}."] * bool(keys),
            *[f"The script does not settle the flags in {left_out}, so they are left out."] * bool(left_out),
            *self.sentences("notes"),
        ]


def _without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _parsed(name: str, value: object, setting: Setting) -> Any:
    try:
        if name == "model":
            return _model(str(value), setting.source)
        if name in ("stage_layout", "devices", "offloads_activations"):
            return value
        if name == "lora_targets":  # a fused matrix counts as its parts
            parts = str(value).replace("qkv_", "q_proj k_proj v_").replace("gate_up", "gate_proj up")
            value = re.findall(r"\b(?:[qkvo]|gate|up|down)_proj|^all\b", parts) or value
        if name == "epochs":
            value = units.parse_number(value)
        return count(1, 10**17).parse(value) if name in QUANTITIES else parse_field(name, value)
    except InputError as error:
        if name in (*_JOB, "lora_targets"):
            return None
        raise InputError(f"{setting.spelled}: {error.message}", setting.where) from None


def built_in(model: str) -> NamedModel | None:
    config = named_config(model)
    return next((named for named in named_models() if named.config is config), None)


def _model(name: str, source: Source | None) -> str:
    """A copy of a built-in model has its shape, whoever holds it and however it was tuned."""
    if re.search(r"\.py\s*:|^torchvision:", name, re.IGNORECASE):
        raise InputError("names code to run. Give that as --model.")
    if source and (path := _beside(name, source)) and (path / "config.json").exists():
        return str(path)
    last = "" if os.path.isfile(name) else name.rstrip("/").rpartition("/")[2]
    while not built_in(last) and _SAME_SHAPE.search(last):
        last = _SAME_SHAPE.sub("", last)
    return named.name if (named := built_in(last)) else name


def _beside(name: str, source: Source) -> Path | None:
    """A relative path starts where the tool is run, which is here or somewhere above the file that names it."""
    folders = Path(source.name).absolute().parents
    paths = [Path(name), *(folder / name for folder in folders), folders[0] / Path(name).name]
    return next((path for path in paths if os.path.exists(path)), None)


def _with_named_files(source: Source, seen: set[str]) -> Iterator[Source]:
    """Gives the files that `source` names, and then itself, since it overrules them."""
    for key, value in list(source.entries.items()):
        last = normal(key).rpartition(".")[2]
        path = _beside(value, source) if last in naming_keys() and isinstance(value, str) and value else None
        if path and path.is_file() and os.path.realpath(path) not in seen:
            seen.add(os.path.realpath(path))
            section = last if last in ("fsdp_config", "accelerator_config") else ""
            shown_path = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
            named = parse_source(read_text(path), shown_path, section)
            yield from _with_named_files(named, seen)
            source.entries[key] = True
            if last == "config":  # the script's flags are then those of that file's tool
                source.tools = tuple(name for name in TOOLS if name in source.tools + named.tools)
    yield source


def launch_of(sources: Iterable[Source], overrides: Mapping[str, Any]) -> Launch:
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
    defaults = (
        pair for base in own.lineage if base is own or not base.launches for pair in base.defaults.items()
    )
    settings = {key: Setting(value, spelled.get(key, key)) for key, value in defaults}
    choices = tool.merged("choices")
    reads_auto = {
        term.name for row in tool.all_rows for term in row.keys if "auto" in term.pattern.split("|")
    }
    for source in ranked:
        for written, given in source.entries.items():
            key, value = tool.canonical(normal(written), given)
            text, setting = text_of(value).lower(), Setting(value, written, source)
            if text in ("", "-1") or (text == "auto" and key not in reads_auto):
                continue
            if (valid := choices.get(key)) and text not in valid and "$" not in text and not is_off(text):
                raise unknown_name(f"value of {written}", text, map(shown, valid), setting.where)
            settings[key] = setting
    return Launch(name, tuple(ranked), settings, overrides)


def read_launch(paths: PathLike | Iterable[PathLike], flags: Mapping[str, object]) -> Launch:
    """`flags` are the fields as the user gave them. Those with several values count as varied."""
    names = [
        os.path.expanduser(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
    given = [parse_source(read_text(name), str(name)) for name in names]
    seen = {os.path.realpath(name) for name in names}
    overrides: dict[str, Any] = {}
    for key, value in flags.items():
        if value is not None and (name := field_name(key)):
            try:
                overrides[name] = (
                    None if name == "model" and not isinstance(value, str) else parse_field(name, value)
                )
            except InputError:  # a list, or a mistake that is reported when the flags are read
                overrides[name] = None
    if (overrides.get("input") or "").startswith("seq:"):
        overrides["seq_len"] = int(overrides["input"].removeprefix("seq:"))
    sources = [one for source in given for one in _with_named_files(source, seen)]
    for source in sources:  # TRL's files and Trainer's can look alike, so --framework decides
        meant = {"trl": "trl", "transformers": "trainer"}.get(overrides.get("framework", ""))
        if meant and source.tools[:1] in (("trl",), ("trainer",)):
            source.tools = (meant, *source.tools[1:])
    launch = launch_of(sources, overrides)
    for sentence in launch.sentences("refuses"):
        raise InputError(sentence, launch.sources[-1].name)
    if not (launch.fields().keys() | overrides.keys()) & {"model", "trace"}:
        raise InputError(
            "names no model. Add --model, with a name or a config.json.", launch.sources[-1].name
        )
    return launch
