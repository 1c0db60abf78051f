import csv
import html
import json
import re
import shlex
from pathlib import Path

import msgspec
import pytest

import emulator
from emulator.cli.main import run
from emulator.common.text import printable
from emulator.common.units import format_seconds
from emulator.models.builtin import load_builtin
from emulator.trace.file import write_trace
from tests.report.browser import CHROMIUM, open_browser

NAME = '=<b id="theirs">$\\x$ & [red]\x07'
"""Would be markup in HTML, in matplotlib and in rich, a formula in a spreadsheet, and a bell in a terminal."""
KINDS = ("predict", "sweep", "plan")


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    trace, prices = folder / "<i>'s.json.gz", folder / "prices.yaml"
    write_trace(msgspec.structs.replace(load_builtin("resnet18"), name=NAME), trace)
    machine = {"name": NAME, "gpu": "t4", "gpus": 2, "price_per_gpu_hour": 1}
    prices.write_text(json.dumps({"currency": "<i>$", "note": NAME, "machines": [machine]}))
    flags = {
        "predict": ["--gpus", "2", "--observed", "9s", "--versus", "gpus=1"],
        "sweep": ["--gpus", "1,2", "--link", "pcie3,nvlink"],
        "plan": ["--prices", str(prices), "--deadline", "1h", "--batch-per-gpu", "64"],
    }
    return {kind: [kind, "--trace", str(trace), *flags[kind]] for kind in KINDS}


@pytest.fixture(scope="module")
def pages(questions, tmp_path_factory):
    paths = {kind: tmp_path_factory.mktemp(kind) / "page.html" for kind in KINDS}
    for kind, path in paths.items():
        assert run([*questions[kind], "--html", str(path)]) == 0
    return paths


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_has_every_part_and_names_stay_text(pages, kind):
    page = pages[kind].read_text()
    for part in (
        "Curves of epoch",
        "Curves of speedup",
        "by phase",
        "Timeline of one step",
        "Memory: ",
        "Assumptions",
    ):
        assert part in page
    assert html.escape(printable(NAME)) in page
    assert not re.search(r"<b id|<i>|<script|\x07|https?:", page)


def test_the_command_on_the_page_makes_the_same_page(pages):
    page = pages["predict"].read_text()
    command = html.unescape(re.findall(r'<pre class="command">(.*?)</pre>', page)[-1])
    pages["predict"].unlink()
    assert run(shlex.split(command)[1:]) == 0
    assert pages["predict"].read_text() == page
    assert format_seconds(emulator.predict(gpus=2).epoch_seconds) in page


@pytest.mark.parametrize("kind", KINDS)
def test_names_stay_text_in_the_terminal_and_in_csv(cli, questions, tmp_path, kind):
    outcome = cli(*questions[kind], "--csv", tmp_path / "a.csv")
    assert printable(NAME) in outcome.out
    assert "\x07" not in outcome.out + outcome.err
    cells = [cell for row in csv.reader((tmp_path / "a.csv").read_text().splitlines()) for cell in row]
    assert not any(cell.startswith("=") for cell in cells)
    assert kind != "plan" or f"'{printable(NAME)}" in cells


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("kind", KINDS)
def test_a_page_works_offline_in_a_browser(browser, pages, kind, width):
    visit = browser.visit(pages[kind], width)
    assert (visit.requests, visit.messages) == ([], [])
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate("[...document.images].filter(each => each.naturalWidth > 0).length") >= 5
    assert browser.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
    assert printable(NAME) in browser.evaluate("document.querySelector('h1').textContent")
    boxes = "[...document.querySelectorAll('.scroll, pre, .cards > div')]"
    assert browser.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)")
    assert browser.evaluate("document.getElementById('theirs') === null")


def test_the_browser_check_notices_a_page_that_is_not_self_contained(browser, tmp_path: Path):
    (tmp_path / "bad.html").write_text('<img src="missing.png"><script>undefined_name</script>')
    visit = browser.visit(tmp_path / "bad.html", 360)
    assert visit.requests == [(tmp_path / "missing.png").as_uri()]
    assert visit.messages
