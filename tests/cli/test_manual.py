"""The reference pages name every key that the product writes."""

import re
from pathlib import Path

from emulator.trace import schema as trace

DOCS = Path(__file__).resolve().parents[2] / "docs" / "reference"


def quoted(page):
    return set(re.findall(r"`([\w-]+)`", (DOCS / page).read_text(encoding="utf-8")))


def test_every_key_of_a_prediction_is_explained(cli):
    flags = "--gpus 2 --method colout --epochs 2 --observed 9s --versus gpus=1 --json"
    answer = cli("predict", *flags.split()).json
    parts = [answer[name] for name in ("phases", "resources", "basis", "what_if", "advice", "observed")]
    assert {key for each in (answer, *parts) for key in each} - quoted("json.md") == set()


def test_every_phase_of_a_split_model_is_explained(cli):
    flags = "--model mixtral-8x7b --layers 2 --tp 2 --pp 2 --cp 2 --ep 2 --offload optimizer --json"
    assert set(cli("predict", *flags.split()).json["phases"]) - quoted("json.md") == set()


def test_every_key_of_a_plan_is_explained(cli):
    prices = DOCS.parents[1] / "examples" / "prices.yaml"
    priced = cli("plan", "--prices", prices, "--gpu", "l4", "--gpus", 1, "--json").json
    layouts = cli("plan", "--gpus", 2, "--json").json
    assert {*priced, *layouts, *layouts["recommended"]} - quoted("json.md") == set()


def test_the_manual_and_the_program_agree_on_pcie_hosts(cli):
    sentence = cli("predict", "--gpus", 2, "--link", "pcie4").out.splitlines()[-1]
    assert sentence.startswith("PCIe hosts")
    assert sentence in cli("collective", "allreduce", "--gpus", 2, "--link", "pcie4").out
    for page in (DOCS / "hardware.md", DOCS.parents[1] / "README.md"):
        assert sentence in page.read_text(encoding="utf-8")


def test_every_field_of_a_trace_is_explained():
    records = [each for each in vars(trace).values() if hasattr(each, "__struct_fields__")]
    assert {name for each in records for name in each.__struct_fields__} - quoted("formats.md") == set()
