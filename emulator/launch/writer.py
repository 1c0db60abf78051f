"""From a scenario to a tool's keys: a whole launch, or the changes to the user's own files.

Keys are added until the reader finds the scenario in them. What no key can say goes into a comment that it reads too.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from emulator.hardware.usual import host_gpus, is_rack
from emulator.launch.reader import NEVER_FROM_FILES, Launch, Setting, built_in, launch_of, shown
from emulator.launch.sizes import solved, with_quantities
from emulator.launch.sources import COMMENT, Source
from emulator.launch.tables import Term, Tool, all_hold, carried, is_off, text_of, tool_named
from emulator.scenario.fields import BASELINE, EPOCH, FIELDS, MACHINE, Scenario, flag
from emulator.scenario.sources import known_gpu
from emulator.trace.inputs import parse_input

_JOB = ("samples", "tokens", "dataset", "epochs")
_WIDTH = 100


@dataclass(frozen=True)
class Written:
    launch: Launch
    """The user's own, or a blank one."""
    keys: Mapping[str, str]
    others: Mapping[str, Any]
    """These fields have no key."""
    framework: str | None
    is_whole: bool
    remarks: tuple[str, ...] = ()

    def changed_to(self, asked: Scenario, full: Scenario) -> Written:
        """Gives the keys that turn this launch, once it is written, into that of another question."""
        holders = {key: _file_for(self.launch, key) for key in self.keys}
        settings = {key: Setting(value, "", holders[key]) for key, value in self.keys.items()}
        launch = replace(self.launch, settings={**self.launch.settings, **settings})
        changed = write_launch(asked, full, launch if full.framework == self.framework else None)
        others = {name: value for name, value in changed.others.items() if self.others.get(name) != value}
        return replace(changed, others=others, is_whole=False)

    def by_file(self) -> dict[str, list[str]]:
        """Gives the lines to set in each of the user's files, as that file spells them."""
        files: dict[str, list[str]] = {}
        for key, value in self.keys.items():
            source = _file_for(self.launch, key)
            assert source
            files.setdefault(source.name, []).append(_line(self.launch, source, key, value))
        return files

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints. `flags` are those of the training program itself."""
        launch, lines = self.launch, self.by_file()
        own = " ".join(f"{flag(name)} {shlex.quote(text_of(value))}" for name, value in self.others.items())
        record: dict[str, Any] = {"framework": tool_named(launch.name).label, "without_key": own}
        if not self.is_whole:
            return record | {"changes": lines}
        flags, separator = lines.get(launch.name, []), " \\\n    "
        flags = flags if launch.tool.switches else _with_json(flags)
        parts = {source.name: lines.get(source.name, []) for source in launch.sources} | {launch.name: flags}
        if launch.sources[-1].style == "py":
            text = "\n".join(flags)
        else:
            words = re.split(r"\{([\w-]+)\}", launch.tool.command)
            items = [
                item
                for index, word in enumerate(words)
                for item in (parts[word] if index % 2 else [word.strip()])
            ]
            text = separator.join(_wrapped([*parts["environment"], *filter(None, items)]))
        return record | {
            "script": f"{COMMENT} {own}\n" * bool(own)
            + "".join(f"# {remark}\n" for remark in self.remarks)
            + text,
            "flags": flags,
            "environment": parts["environment"],
            "notes": [f"The tool has no key for {own}."] * bool(own) + list(self.remarks),
        }


def _wrapped(items: list[str]) -> list[str]:
    lines = [""]
    for item in items:
        lines += [""] * bool(lines[-1] and len(lines[-1]) + len(item) > _WIDTH)
        lines[-1] = f"{lines[-1]} {item}".strip()
    return lines


def _with_json(flags: list[str]) -> list[str]:
    """Trainer takes the keys of a section together, as JSON."""
    sections: dict[str, Any] = {}
    for name, path, value in re.findall(r"^(--\w+)\.(\S+) (\S+)$", "\n".join(flags), re.MULTILINE):
        section, (*parents, last) = sections.setdefault(name, {}), path.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = json.loads(value)
    plain = [line for line in flags if line.partition(".")[0] not in sections]
    return plain + [f"{name} {shlex.quote(json.dumps(section))}" for name, section in sections.items()]


def _blank(name: str) -> Launch:
    """Its sources are the parts of the tool's command."""
    command = tool_named(name).command
    parts = [part for part in re.findall(r"\{([\w-]+)\}", command) if part != name]
    sources = [Source(part, "flags", tools=(part,)) for part in parts]
    sources += [Source("environment", "flags"), Source(name, "flags" if command else "py", tools=(name,))]
    return launch_of(sources, {})


def _speakers(source: Source) -> list[Tool]:
    """Gives the tool that a file is for. A script also speaks to its launcher."""
    tools = [tool_named(name) for name in source.tools]
    return tools[:1] + [tool for tool in tools[1:] if source.style == "flags" and tool.launches]


def _file_for(launch: Launch, key: str) -> Source | None:
    """Gives None where none of these files can hold the key."""
    if key.startswith("env."):
        return Source("environment", "flags")
    if (setting := launch.settings.get(key)) and setting.source:
        return setting.source
    served = tool_named(launch.name).serves
    unseen = [Source(f"the arguments of {launch.tool.label}", "flags", tools=(served,))] * bool(served)
    is_flag = not any(re.match(tool.not_flags, key) for tool in launch.tool.lineage)
    files = (source for source in (*launch.sources, *unseen) if is_flag or source.style != "flags")
    return next(
        (source for source in files for tool in _speakers(source) if re.match(tool.writes, key)), None
    )


def _is_left_out(launch: Launch, value: str) -> bool:
    """Tells whether a command line says this value by not having the flag."""
    return value == "null" or (launch.tool.switches and value == "no")


def _line(launch: Launch, source: Source, key: str, value: str) -> str:
    if key.startswith("env."):
        return f"{key.removeprefix('env.').upper()}={value}"
    is_command = source.style == "flags"
    spellings = [
        pair for tool in _speakers(source) for pair in ((is_command and tool.flags) or tool.aliases).items()
    ]
    switches, setting = {meant: f"--{own}" for own, meant in spellings}, launch.settings.get(key)
    if switch := switches.get(f"{key}={value}"):
        old = setting and switches.get(f"{key}={setting.value}")
        return switch + f" in place of {old}" * bool(old)
    usual = (
        own + key.removeprefix(meant)
        for own, meant in spellings
        if key == meant or (meant.endswith(".") and key.startswith(meant))
    )
    name = setting.spelled if setting and setting.source and setting.spelled else next(usual, key)
    if is_command:
        name = "--" + (name.replace("_", "-") if launch.tool.switches else name)
        if _is_left_out(launch, value):
            return f"leave out {name}"
        if launch.tool.switches and value == "yes":
            return name
        return " ".join(
            [name, *(word if word[0] == "$" else shlex.quote(word) for word in shown(value).split())]
        )
    words = {"yes": True, "no": False, "null": None}
    data = words.get(value, value.split() if " " in value else value)
    is_bare = re.fullmatch(r"-?[\d.]+|[\w.]+\(.*\)", value) or (
        source.style == "yaml" and isinstance(data, str)
    )
    if source.style == "py":
        return f"config.{name} = {value if is_bare else repr(data)}"
    return f"{name}{':' if source.style == 'yaml' else ' ='} {value if is_bare else json.dumps(data)}"


def _read(launch: Launch, keys: Mapping[str, str], gpus: int) -> tuple[dict[str, Any], set[str]]:
    """Gives what the files would say with these keys, and which of it they state themselves."""
    found, origins = _with(launch, keys).stated()
    if not found.keys() & {"gpus", "gpus_per_node", "shards"}:
        found["gpus"] = gpus
    return solved(found), {name for name, origin in origins.items() if origin.source}


def _with(launch: Launch, keys: Mapping[str, str]) -> Launch:
    written = Source("", "flags")
    settings = {key: Setting(value, key, written) for key, value in keys.items()}
    return replace(launch, settings={**launch.settings, **settings})


def _wanted(full: Scenario) -> dict[str, Any]:
    fields = {name: value for name, value in full.given().items() if isinstance(value, str | int | float)}
    fields["seq_len"] = parse_input(fields.pop("input")).size
    if named := built_in(full.model or ""):
        fields["model"] = named.name
    if full.gpus == 1 and full.offloaded_state == "none" and full.stack.engine == "torch":
        fields["strategy"] = "ddp"  # one GPU runs the bare model
    wanted, gpu, gpus = with_quantities(fields), known_gpu(full.gpu), full.gpus or 1
    tray = host_gpus(gpu, gpus) if gpu and is_rack(gpu) else 0  # a launcher counts hosts, and not racks
    return wanted | ({"nodes": gpus // tray, "gpus_per_node": tray} if tray and gpus % tray == 0 else {})


def _as_tools_say(wanted: Mapping[str, Any]) -> dict[str, Any]:
    named = built_in(wanted.get("model", ""))
    modules = re.sub(r"\b(?!all)\w+", r"\g<0>_proj", wanted.get("lora_targets", ""))
    return {**wanted, "lora_targets": modules} | ({"model": named.hub} if named and named.hub else {})


def _keys_of_rows(launch: Launch, wanted: Mapping[str, Any], is_whole: bool) -> dict[str, str]:
    """Gives the keys of each row that is true of `wanted`, and that the launch does not say yet."""
    keys: dict[str, str] = {}
    found, stated = _read(launch, keys, wanted["gpus"])
    for row in launch.tool.all_rows:
        if row.written and all_hold((*row.fields, *row.conditions), wanted):
            said = all_hold(row.fields, found) and carried(row.fields, found) == carried(row.fields, wanted)
            if not said or (is_whole and not stated >= {term.name for term in row.fields}):
                keys |= _keys(launch, row.keys, carried(row.fields, _as_tools_say(wanted)))
                found, stated = _read(launch, keys, wanted["gpus"])
    return keys


def write_launch(asked: Scenario, full: Scenario, own: Launch | None = None) -> Written:
    """`full` is `asked`, completed. Without `own` files, the launch is written whole."""
    wanted = _wanted(full)
    if own:
        launch = replace(own, overrides={name: wanted[name] for name in _unset(own) if name in wanted})
    else:
        launch = _blank(full.stack.launch_tool)
    given = {"seq_len" if name == "input" else name for name in asked.given()}
    given |= set() if own else {"seq_len"}

    def wrong(keys: Mapping[str, str], settled: Iterable[str] = ()) -> set[str]:
        overrides = {**launch.overrides, **{name: wanted[name] for name in settled}}
        found = _read(replace(launch, overrides=overrides), keys, wanted["gpus"])[0]
        names = (given | found.keys() & FIELDS.keys() - {*_JOB}) & wanted.keys()
        return {name for name in names if text_of(found.get(name)) != text_of(wanted[name])}

    keys = _keys_of_rows(launch, wanted, not own)
    if not own and launch.sources[-1].style == "flags":
        keys = {key: value for key, value in keys.items() if not _is_left_out(launch, value)}
    left = wrong(keys)
    for key in [
        key for key, value in keys.items() if own or (is_off(value) and is_off(launch.values.get(key)))
    ]:
        fewer = {other: value for other, value in keys.items() if other != key}
        keys = fewer if wrong(fewer) <= left else keys
    before = _read(launch, {}, wanted["gpus"])[0]
    for row in launch.tool.listed("assumes") + launch.tool.listed("adds"):
        if all_hold(row.conditions, wanted) and not (own and all_hold(row.conditions, before)):
            values = _with(launch, keys).values
            keys |= _keys(launch, [term for term in row.keys if not term.holds(values)], None)
    left |= wrong(keys, left)
    for name in sorted(left, key=lambda name: name in ("model", "seq_len")):
        left -= set() if name in wrong(keys, left - {name}) else {name}
    left -= {*NEVER_FROM_FILES, *["samples"] * bool(full.tokens or full.dataset)}
    left -= {*_JOB} if own else set()
    beside = (BASELINE, MACHINE, EPOCH) if own else (BASELINE,)
    others = {
        name: wanted[name] for name in FIELDS if name in left and FIELDS[name].metadata["group"] not in beside
    }
    sections = {key.partition(".")[0] for key in keys if "." in key} - {"parallelism_config"}
    keys = {key: value for key, value in keys.items() if key not in sections}
    remarks = launch.tool.sentences("remarks", _with(launch, keys).values, wanted)
    return Written(launch, keys, others, full.framework, not own, tuple(remarks))


def _unset(launch: Launch) -> list[str]:
    """Gives the flags that the files may not be readable without, which stand in for a model or a variable."""
    used = {term.name for row in launch.tool.all_rows for term in row.keys}
    unknown = [key for key in used if "$" in text_of(launch.values.get(key))]
    return [
        *launch.overrides.keys() & {"model"},
        *(name for key in unknown for name in launch.flags_for(key)),
    ]


def _keys(launch: Launch, wanted: Iterable[Term], value: object) -> dict[str, str]:
    """Gives nothing for a row that needs a key which these files cannot hold."""
    keys = {term.name: term.value(value) for term in wanted if not term.negated and term.value(value)}
    placed = {key: text for key, text in keys.items() if _file_for(launch, key)}
    return placed if all(is_off(text) for key, text in keys.items() if key not in placed) else {}
