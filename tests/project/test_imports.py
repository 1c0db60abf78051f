"""Imports point one way, and heavy libraries load only for the commands that need them."""

import ast
import json
import re
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.project.checkout import ROOT, python

LAYERS = [
    ["common"],
    ["hardware", "frameworks"],
    ["trace"],
    ["costs"],
    ["graph"],
    ["transforms"],
    ["parallel"],
    ["models"],
    ["sim"],
    ["methods"],
    ["strategies"],
    ["capture"],
    ["scenario"],
    ["launch"],
    ["prediction"],
    ["studies"],
    ["calibrate", "live"],
    ["report"],
    ["api", "cli"],
    ["__init__", "__main__"],
]
"""Each may import only those above it in this list."""
HEIGHT = {package: height for height, packages in enumerate(LAYERS) for package in packages}
USERS = {
    "torch": {"capture", "calibrate", "live"},
    "torchvision": {"capture"},
    "transformers": {"capture"},
    "diffusers": {"capture"},
    "matplotlib": {"report"},
}
ONLY_WHEN_CALLED = {("api", "matplotlib")}
"""`.plot()` without axes opens a pyplot figure."""


@dataclass(frozen=True)
class Import:
    module: str
    name: str
    """In full: `emulator.common.errors.InputError`."""
    lazy: bool
    """Inside a function, or only for type checking."""
    only_for_types: bool

    @property
    def package(self):
        return self.module.split(".")[1]

    @property
    def target(self):
        """A package of ours, or a library."""
        first, *rest = self.name.split(".")
        return rest[0] if first == "emulator" and rest else first

    @property
    def excused(self):
        return self.lazy and (self.package, self.target) in ONLY_WHEN_CALLED


def imports_under(node, module, lazy=False, for_types=False):
    if isinstance(node, ast.Import):
        yield from (Import(module, each.name, lazy, for_types) for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, f"{module} has a relative import"
        yield from (Import(module, f"{node.module}.{each.name}", lazy, for_types) for each in node.names)
    for_types |= isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    lazy |= for_types or isinstance(node, ast.FunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from imports_under(child, module, lazy, for_types)


@cache
def modules():
    paths = sorted((ROOT / "emulator").rglob("*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


@cache
def imports():
    return [
        each for name, path in modules().items() for each in imports_under(ast.parse(path.read_bytes()), name)
    ]


def ours():
    return [each for each in imports() if each.name.startswith("emulator.") and each.target != "__version__"]


def test_packages_import_only_from_lower_layers():
    assert {name.split(".")[1] for name in modules()} == set(HEIGHT)
    crossing = [each for each in ours() if each.target != each.package and not each.excused]
    assert crossing
    assert [each for each in crossing if HEIGHT[each.target] >= HEIGHT[each.package]] == []


def test_modules_have_no_cycle_even_through_imports_inside_functions():
    needs = {name: set() for name in modules()}
    for each in ours():
        if not each.only_for_types or each.package in ("strategies", "live"):
            needs[each.module] |= {each.name, each.name.rpartition(".")[0]} & needs.keys()
    assert set(TopologicalSorter(needs).static_order()) == set(needs)


def test_no_named_tuple_has_a_second_base():
    """Python 3.10 refuses a generic one on import, and neither ruff nor mypy says so."""
    nodes = (node for path in modules().values() for node in ast.walk(ast.parse(path.read_bytes())))
    classes = (node for node in nodes if isinstance(node, ast.ClassDef) and len(node.bases) > 1)
    assert [node.name for node in classes if "NamedTuple" in map(ast.unparse, node.bases)] == []


def private_attributes(path):
    """Those that a module defines, and those that it reaches for on an object that is not its own."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ClassDef):
            defined |= {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
            defined |= {ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)}
        elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
    return defined, used


def test_no_module_touches_anothers_private_attribute():
    found = {name: private_attributes(path) for name, path in modules().items()}
    anyones = set().union(*(defined for defined, _ in found.values()))
    anyones -= {"_buffers", "_parameters", "_values"}  # torch's objects have these too
    foreign = {name: (used - defined) & anyones for name, (defined, used) in found.items()}
    assert {name: each for name, each in foreign.items() if each} == {}


def test_no_message_sends_users_to_the_makefile_or_the_docs():
    """An installed copy has neither."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    pointer = re.compile(rf"\bmake ({'|'.join(targets)})\b|(?<![\w/])docs/")
    assert pointer.search("run make calibrate")
    for name, path in modules().items():
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
        texts = [
            str(each.value) for each in nodes if isinstance(each, ast.Constant) and each not in docstrings
        ]
        assert list(filter(pointer.search, texts)) == [], name


def test_no_module_imports_anothers_private_name():
    assert [each for each in ours() if "._" in each.name] == []


@pytest.mark.parametrize("library", USERS)
def test_heavy_libraries_stay_in_their_packages(library):
    users = {each.package for each in imports() if each.target == library and not each.excused}
    assert users == USERS[library]


def test_a_plain_prediction_loads_no_heavy_library(tmp_path):
    code = """
import sys
from emulator.cli.main import run
assert run(["predict", "--gpus", "4", "--link", "nvlink"]) == 0
import emulator
str(emulator.predict(gpus=8, strategy="ddp"))
print(*sys.modules)
"""
    loaded = set(python("-c", code, folder=tmp_path).splitlines()[-1].split())
    assert "simpy" in loaded and not loaded & {"torch", "scipy", "matplotlib"}


def test_the_default_prediction_loads_only_the_parts_that_it_uses(tmp_path):
    code = "import sys; from emulator.cli.main import run; run(['predict']); print(*sys.modules)"
    loaded = set(python("-c", code, folder=tmp_path).splitlines()[-1].split())
    unused = {"models.decoders.names", "scenario.file", "prediction.recorded", "prediction.baseline"}
    unused = {f"emulator.{name}" for name in unused}
    assert unused <= modules().keys()
    assert "emulator.scenario.build" in loaded and not loaded & unused


def test_every_command_shows_examples_without_torch(tmp_path):
    code = """
import contextlib, io, json, sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "transformers"]))
import click
from emulator.cli.main import cli, run

def helps(command, words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert run([*words, "--help"]) == 0, words
    yield " ".join(["gpu-emulator", *words]), text.getvalue()
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from helps(command.get_command(context, name), [*words, name])

print(json.dumps(dict(helps(cli, []))))
"""
    helps = json.loads(python("-c", code, folder=tmp_path))
    assert {"gpu-emulator run", "gpu-emulator calibrate", "gpu-emulator trace record"} <= helps.keys()
    assert [name for name, text in helps.items() if f"{name} " not in text.partition("Examples:")[2]] == []
