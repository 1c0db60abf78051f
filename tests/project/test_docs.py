"""The manual's examples run and print what it shows, and its links lead somewhere. tools/docs.py has the rules."""

import re
import shlex
from itertools import zip_longest
from urllib.parse import unquote

import click
import pytest

from emulator.cli.main import cli as program
from emulator.scenario.parsing import make_scenario
from tests.project.checkout import ROOT
from tools.docs import COMMAND, FENCED, PLOT, agrees, caption_of, pages, refreshed
from tools.pages import DOCS, README

each_page = pytest.mark.parametrize("page", pages(), ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", text_of(page))


def anchors(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.strip().lower()).replace(" ", "-") for each in headings}


def flags_of(command):
    own = {flag for each in command.params for flag in each.opts}
    if not isinstance(command, click.Group):
        return own
    context = click.Context(command)
    return own.union(
        *(flags_of(command.get_command(context, each)) for each in command.list_commands(context))
    )


@each_page
@pytest.mark.filterwarnings("ignore:In time mode nothing is computed")
def test_its_examples_run_and_print_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    shown, fresh = text_of(page), refreshed(text_of(page), tmp_path)
    if page == README:
        shown, fresh = shown + caption_of(DOCS / PLOT), fresh + caption_of(tmp_path / PLOT)
    lines = zip_longest(shown.splitlines(), fresh.splitlines(), fillvalue="")
    assert next((each for each in lines if not agrees(*each)), None) is None, "It is stale: run `make docs`."


def test_the_commands_that_need_a_gpu_are_well_formed():
    blocks = [code for page in pages() for kind, code in FENCED.findall(text_of(page)) if kind == "text"]
    text = "".join(blocks).replace("\\\n", "").replace(" -m emulator ", "\ngpu-emulator ")
    commands = [shlex.split(each, comments=True) for each in COMMAND.findall(text)]
    assert commands
    for name, *arguments in commands:
        given = program.get_command(click.Context(program), name).make_context(name, arguments).params
        make_scenario({field: given.get(field) for field in ("gpu", "link", "network")})


def test_the_flags_that_users_are_told_of_exist():
    users = [each for each in pages() if each.parent.name != "maintainers"]
    named = {flag for each in users for flag in re.findall(r"[` ](--[a-z][\w-]*)", prose_of(each))}
    assert named - flags_of(program) == {"--help", "--help-all"}


@each_page
def test_its_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_pages_and_targets_that_are_named_exist():
    folders = ("emulator", "examples", "tools", "benchmarks", "calibration")
    sources = [
        each for folder in folders for end in ("py", "yaml") for each in (ROOT / folder).rglob(f"*.{end}")
    ]
    named = {
        name
        for each in pages() + sources
        for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text_of(each))
    }
    assert named and [each for each in named if not (ROOT / each).exists()] == []
    named = {
        name for each in pages() for name in re.findall(r"(?m)(?:`|^)make ([a-z][\w-]*)[` ]", text_of(each))
    }
    assert "test" in named and named <= set(
        re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.MULTILINE)
    )
