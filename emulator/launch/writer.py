"""From a scenario to a tool's keys: a whole launch, or the changes to the user's own files.

Keys are added until the reader finds the scenario in them. What no key can say goes into a comment that it reads too.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from emulator.hardware.usual import host_gpus, is_rack
from emulator.launch.reader import NEVER_FROM_FILES, LaunchFiles, Setting, Source, built_in, launch_of
from emulator.launch.sizes import solved, with_quantities
from emulator.launch.tables import COMMENT, Term, Tool, is_off, shown, text_of, tool_named
from emulator.scenario.completed import Completed
from emulator.scenario.fields import BASELINE, EPOCH, FIELDS, MACHINE, Scenario, flag
from emulator.trace.inputs import parse_input

_JOB = frozenset(("samples", "tokens", "dataset", "epochs"))
_PLACE = r"\{([\w-]+)\}"
"""A tool's command has one of these for the flags of each of its parts."""
_WIDTH = 100


class Written(Struct, frozen=True):
    launch: LaunchFiles
    """This is the user's own, or a blank one."""
    keys: Mapping[str, str]
    others: Mapping[str, Any]
    """These fields have no key."""
    framework: str
    is_whole: bool
    remarks: list[str]

    def changed_to(self, asked: Scenario, full: Completed) -> Written:
        """Gives the keys that turn this launch, once it is written, into that of another question."""
        written = _with(self.launch, self.keys) if full.framework == self.framework else None
        changed = write_launch(asked, full, written)
        others = {name: value for name, value in changed.others.items() if self.others.get(name) != value}
        remarks = [remark for remark in changed.remarks if remark not in self.remarks]
        return replace(changed, others=others, is_whole=False, remarks=remarks)

    def to_dict(self) -> dict[str, Any]:
        """Gives what `--json` prints. `flags` are those of the training program itself."""
        launch, lines = self.launch, dict[str, list[str]]()
        for key, value in self.keys.items():
            source = _file_for(launch, key)
            assert source
            lines.setdefault(source.name, []).append(_line(launch, source, key, value))
        own = " ".join(f"{flag(name)} {shlex.quote(text_of(value))}" for name, value in self.others.items())
        record: dict[str, Any] = {"framework": tool_named(launch.name).label, "without_key": own}
        if not self.is_whole:
            return record | {"changes": lines, "notes": self.remarks}
        flags, environment = lines.get(launch.name, []), lines.get("environment", [])
        flags = lines[launch.name] = flags if launch.tool.switches else _with_json(flags)
        words = list(environment)
        for index, part in enumerate(re.split(_PLACE, launch.tool.command)):  # text and places take turns
            words += lines.get(part, []) if index % 2 else [part.strip()]
        program = " \\\n    ".join(_wrapped(filter(None, words))) if launch.tool.command else "\n".join(flags)
        comments = [f"{COMMENT} {own}"] * bool(own) + [f"# {remark}" for remark in self.remarks]
        notes = [f"The tool has no key for {own}."] * bool(own) + self.remarks
        script = "\n".join([*comments, program])
        return record | {"script": script, "flags": flags, "environment": environment, "notes": notes}


def write_launch(asked: Scenario, full: Completed, own: LaunchFiles | None = None) -> Written:
    """`full` is `asked`, completed. Without `own` files, the launch is written whole."""
    draft = _Draft(asked, full, own)
    draft.follow_rows()
    misread = draft.drop_idle_keys()
    draft.add_assumed_keys()
    names = draft.fewest_flags(misread) - {*NEVER_FROM_FILES}
    names -= _JOB if own else {"samples"} if full.tokens or full.dataset else set()
    beside = (BASELINE, MACHINE, EPOCH) if own else (BASELINE,)
    names = {name for name in names & FIELDS.keys() if FIELDS[name].metadata["group"] not in beside}
    others = {name: draft.wanted[name] for name in FIELDS if name in names}
    sections = {key.partition(".")[0] for key in draft.keys if "." in key} - {"parallelism_config"}
    keys = {key: value for key, value in draft.keys.items() if key not in sections}
    remarks = draft.launch.tool.sentences("remarks", draft.launch.values | keys, draft.wanted)
    return Written(draft.launch, keys, others, full.framework, not own, remarks)


class _Draft:
    """The keys for a launch, each of which is judged by what the reader makes of it."""

    def __init__(self, asked: Scenario, full: Completed, own: LaunchFiles | None) -> None:
        self.wanted, self.is_whole, self.keys = _wanted(full), not own, dict[str, str]()
        self.given = {"seq_len" if name == "input" else name for name in asked.given()}
        if own:  # the files may not be readable without the flags that stand in for a model or a variable
            needed = (own.overrides.keys() & {"model"}).union(*map(own.flags_for, own.unset_keys))
            flags = {name: value for name, value in self.wanted.items() if name in needed}
            self.launch = replace(own, overrides=flags)
        else:
            self.launch = _blank(full.framework_spec.launch_tool)
            self.given.add("seq_len")

    def _found(self, launch: LaunchFiles) -> dict[str, Any]:
        """Tokens turn into samples by the scenario's length, though that is then still not stated."""
        stated, wanted = launch.stated, self.wanted
        gpus = {} if stated.keys() & {"gpus", "gpus_per_node", "shards"} else {"gpus": wanted["gpus"]}
        found = solved({"seq_len": wanted["seq_len"]} | stated | gpus)
        return {name: value for name, value in found.items() if name != "seq_len" or name in stated}

    def _misread(self, keys: Mapping[str, str], flags: Iterable[str] = ()) -> set[str]:
        """Gives the fields that would read back wrong from these keys, with these fields given as flags."""
        launch = _with(self.launch, keys).overriding({name: self.wanted[name] for name in flags})
        found = self._found(launch)
        names = (self.given | found.keys() & FIELDS.keys() - _JOB) & self.wanted.keys()
        names |= launch.stated.keys() & {"micro_tokens"}  # too few of them would round up to the same batch
        return {name for name in names if text_of(found.get(name)) != text_of(self.wanted[name])}

    def _add(self, terms: Iterable[Term], carried: object = None) -> None:
        """Adds nothing for a row that needs a key which these files cannot hold."""
        keys = {term.name: text for term in terms if not term.negated and (text := term.written(carried))}
        placed = {key: text for key, text in keys.items() if _file_for(self.launch, key)}
        if all(key in placed or is_off(text) for key, text in keys.items()):
            self.keys |= placed

    def follow_rows(self) -> None:
        """Adds the keys of each row that is true of the scenario, and that the launch does not say yet."""
        wanted, so_far, found = self.wanted, self.launch, self._found(self.launch)
        named = built_in(wanted.get("model", ""))
        modules = re.sub(r"\b(?!all)\w+", r"\g<0>_proj", wanted.get("lora_targets", ""))
        as_tools_say = wanted | {
            "lora_targets": modules,
            "model": (named and named.hub) or wanted.get("model"),
        }
        for row in self.launch.tool.all_rows:
            if row.is_written and row.fields.hold(wanted) and row.conditions.hold(wanted):
                is_said = row.fields.hold(found) and row.fields.carried(found) == row.fields.carried(wanted)
                # A whole launch leaves nothing to the tool's defaults.
                stated = {name for name, origin in so_far.origins.items() if origin.file}
                if not is_said or (self.is_whole and not stated >= row.fields.names):
                    self._add(row.keys, row.fields.carried(as_tools_say))
                    found = self._found(so_far := _with(self.launch, self.keys))
        if self.is_whole and so_far.tool.command:
            self.keys = {key: value for key, value in self.keys.items() if not _is_left_out(so_far, value)}

    def drop_idle_keys(self) -> set[str]:
        """Drops the keys that change nothing, and gives the fields that still read back wrong."""
        misread = self._misread(self.keys)
        for key, value in list(self.keys.items()):
            if not self.is_whole or (is_off(value) and is_off(self.launch.values.get(key))):
                fewer = {other: text for other, text in self.keys.items() if other != key}
                self.keys = fewer if self._misread(fewer) <= misread else self.keys
        return misread

    def add_assumed_keys(self) -> None:
        """The user's own files get these only where our changes make them apply."""
        tool, before = self.launch.tool, self._found(self.launch)
        for row in tool.listed("assumes") + tool.listed("adds"):
            if row.conditions.hold(self.wanted) and (self.is_whole or not row.conditions.hold(before)):
                self._add([term for term in row.keys if not term.holds(self.launch.values | self.keys)])

    def fewest_flags(self, misread: set[str]) -> set[str]:
        """Gives the fields that must go beside the keys, without those that follow from the others."""
        names = misread | self._misread(self.keys, misread)
        for name in sorted(names, key=lambda name: (name in ("model", "seq_len"), name)):
            if name not in self._misread(self.keys, names - {name}):
                names.remove(name)
        return names


def _wanted(full: Completed) -> dict[str, Any]:
    fields = {name: value for name, value in full.given().items() if isinstance(value, str | int | float)}
    fields["seq_len"] = parse_input(fields.pop("input")).size
    if named := built_in(full.model or ""):
        fields["model"] = named.name
    if full.gpus == 1 and full.offloaded_state == "none" and full.framework_spec.engine == "torch":
        fields["strategy"] = "ddp"  # one GPU runs the bare model
    wanted, tray = with_quantities(fields), host_gpus(full.sources.gpu, full.gpus)
    if is_rack(full.sources.gpu) and full.gpus % tray == 0:  # a launcher counts hosts, and not racks
        wanted |= {"nodes": full.gpus // tray, "gpus_per_node": tray}
    return wanted


def _with(launch: LaunchFiles, keys: Mapping[str, str]) -> LaunchFiles:
    """Gives the launch as it is once these keys are in its files. They have no spelling yet."""
    files = {key: _file_for(launch, key) for key in keys}
    settings = {key: Setting(keys[key], "", source.name) for key, source in files.items() if source}
    return replace(launch, settings={**launch.settings, **settings})


def _wrapped(items: Iterable[str]) -> list[str]:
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


def _blank(name: str) -> LaunchFiles:
    """Its sources are the parts of the tool's command."""
    command = tool_named(name).command
    sources = [Source(part, "flags", (part,)) for part in re.findall(_PLACE, command) if part != name]
    sources += [Source("environment", "flags"), Source(name, "flags" if command else "py", (name,))]
    return launch_of(sources, {})


def _speakers(source: Source) -> list[Tool]:
    """Gives the tool that a file is for. A script also speaks to its launcher."""
    tools = [tool_named(name) for name in source.tools]
    return tools[:1] + [tool for tool in tools[1:] if source.style == "flags" and tool.launches]


def _file_for(launch: LaunchFiles, key: str) -> Source | None:
    """Gives None where none of these files can hold the key."""
    if key.startswith("env."):
        return Source("environment", "flags")
    files = list(launch.sources)
    if served := tool_named(launch.name).serves:
        files.append(Source(f"the arguments of {launch.tool.label}", "flags", (served,)))
    if (setting := launch.settings.get(key)) and setting.file:
        return next(source for source in files if source.name == setting.file)
    if any(re.match(tool.not_flags, key) for tool in launch.tool.lineage):
        files = [source for source in files if source.style != "flags"]
    holders = (source for source in files for tool in _speakers(source) if re.match(tool.writes, key))
    return next(holders, None)


def _is_left_out(launch: LaunchFiles, value: str) -> bool:
    """Tells whether a command line says this value by not having the flag."""
    return value == "null" or (launch.tool.switches and value == "no")


def _line(launch: LaunchFiles, source: Source, key: str, value: str) -> str:
    """Spells a key and its value as this file does."""
    if key.startswith("env."):
        return f"{key.removeprefix('env.').upper()}={value}"
    is_command, setting = source.style == "flags", launch.settings.get(key)
    spellings = [
        pair for tool in _speakers(source) for pair in ((is_command and tool.flags) or tool.aliases).items()
    ]
    switches = {meant: f"--{own}" for own, meant in spellings}
    if switch := switches.get(f"{key}={value}"):
        old = setting and switches.get(f"{key}={setting.value}")
        return f"{switch} in place of {old}" if old else switch
    usual = (
        own + key.removeprefix(meant)
        for own, meant in spellings
        if key == meant or (meant.endswith(".") and key.startswith(meant))
    )
    name = setting.spelled if setting and setting.file and setting.spelled else next(usual, key)
    return _flag(launch, name, value) if is_command else _entry(source.style, name, value)


def _flag(launch: LaunchFiles, name: str, value: str) -> str:
    name = "--" + (name.replace("_", "-") if launch.tool.switches else name)
    if _is_left_out(launch, value):
        return f"leave out {name}"
    if launch.tool.switches and value == "yes":
        return name
    return " ".join([name, *(word if word[0] == "$" else shlex.quote(word) for word in shown(value).split())])


def _entry(style: str, name: str, value: str) -> str:
    data = {"yes": True, "no": False, "null": None}.get(value, value.split() if " " in value else value)
    is_bare = re.fullmatch(r"-?[\d.]+|[\w.]+\(.*\)", value) or (style == "yaml" and isinstance(data, str))
    if style == "py":
        return f"config.{name} = {value if is_bare else repr(data)}"
    return f"{name}{':' if style == 'yaml' else ' ='} {value if is_bare else json.dumps(data)}"
