"""The manual's commands run, and its links lead somewhere.

A page's `sh` and `python` blocks run in order, each in a process of its own, in a folder that starts with only a
copy of examples/. Lines that start with `make` are left out. Use `text` or `py` for what cannot run there.
"""

import os
import re
import shlex
import shutil
import sys
import textwrap
from urllib.parse import unquote

import pytest

from tests.project.checkout import ROOT, python, succeed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
MAKE = re.compile(r"^make\b(.*\\\n)*.*$", re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    found = FENCED.findall(text_of(page))
    return [(language, textwrap.dedent(code)) for language, code in found if language in ("sh", "python")]


def anchors(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.strip().lower()).replace(" ", "-") for each in headings}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A PATH on which `python` and `gpu-emulator` are this environment's."""
    folder = tmp_path_factory.mktemp("bin")
    for name, arguments in (("python", ""), ("gpu-emulator", "-m emulator")):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each)], ids=lambda page: page.name)
def test_its_commands_run(page, path, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for language, code in blocks(page):
        if language == "sh":
            succeed(["bash", "-euo", "pipefail", "-c", MAKE.sub("", code)], tmp_path, PATH=path)
        else:
            python("-c", code, folder=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_resolve(page):
    prose, broken = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text_of(page))), []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_pages_and_targets_that_are_named_exist():
    sources = [*PAGES, *(ROOT / "emulator").rglob("*.py"), *(ROOT / "examples").glob("*.*")]
    pages = {name for each in sources for name in re.findall(r"(?<![\w/])docs/[\w-]+\.md", text_of(each))}
    assert pages and [each for each in pages if not (ROOT / each).exists()] == []
    named = {name for each in PAGES for name in re.findall(r"`make ([a-z][\w-]*)", text_of(each))}
    assert named and named <= set(re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.MULTILINE))
