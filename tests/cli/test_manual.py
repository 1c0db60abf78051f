"""The reference pages name every key that the product writes."""

import re
from pathlib import Path

from emulator.trace import schema as trace

DOCS = Path(__file__).resolve().parents[2] / "docs"


def quoted(page):
    return set(re.findall(r"`([\w-]+)`", (DOCS / page).read_text(encoding="utf-8")))


def test_every_key_of_a_prediction_is_explained(cli):
    flags = "--gpus 2 --method colout --epochs 2 --observed 9s --versus gpus=1 --json"
    answer = cli("predict", *flags.split()).json
    parts = [answer[name] for name in ("phases", "resources", "basis", "what_if", "advice", "observed")]
    assert {key for each in (answer, *parts) for key in each} - quoted("predicting.md") == set()


def test_every_phase_of_a_split_model_is_explained(cli):
    flags = "--model mixtral-8x7b --layers 2 --tp 2 --pp 2 --cp 2 --ep 2 --offload optimizer --json"
    assert set(cli("predict", *flags.split()).json["phases"]) - quoted("predicting.md") == set()


def test_every_field_of_a_trace_is_explained():
    records = [each for each in vars(trace).values() if hasattr(each, "__struct_fields__")]
    assert {name for each in records for name in each.__struct_fields__} - quoted("formats.md") == set()
