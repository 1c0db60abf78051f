"""Files of format 1 open in every later release. Once released, a fixture never changes: add a folder."""

import gzip
import json

import pytest
from msgspec import Struct
from msgspec.structs import astuple

from emulator.common.documents import read_yaml
from emulator.hardware.calibration import read_calibration
from emulator.scenario.file import read_scenarios
from emulator.studies.plan.prices import Offer, read_prices
from tests.project.checkout import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "format1"
COMMANDS = {
    "trace.json.gz": "predict --gpus 2 --trace",
    "calibration.yaml": "predict --gpus 2 --strategy ddp --calibration",
    "schedule.yaml": "predict --model resnet18 --gpus 2 --strategy ddp --schedule",
    "scenarios.csv": "predict --scenarios",
    "scenarios.yaml": "predict --scenarios",
    "prices.yaml": "plan --batch-per-gpu 64 --prices",
}


def answer(cli, name):
    outcome = cli(*COMMANDS[name].split(), FOLDER / name, "--json")
    assert outcome.status == 0, outcome.err
    return outcome.json


def test_every_fixture_is_tried():
    assert {each.name for each in FOLDER.iterdir()} == set(COMMANDS)


@pytest.mark.parametrize("name", ["trace.json.gz", "calibration.yaml", "schedule.yaml"])
def test_a_file_changes_the_prediction(cli, name):
    without = cli(*COMMANDS[name].split()[:-1], "--json").json
    assert 0 < answer(cli, name)["step_seconds"] != without["step_seconds"]


@pytest.mark.parametrize(
    ("name", "gpus"), [("scenarios.csv", [4, 16, 2, 1]), ("scenarios.yaml", [4, 4, 16, 1])]
)
def test_every_scenario_is_answered(cli, name, gpus):
    answers = answer(cli, name)
    assert [each["scenario"]["gpus"] for each in answers] == gpus
    assert all(each["step_seconds"] > 0 for each in answers)


def test_a_calibration_loses_nothing():
    def holds(read, written):
        if isinstance(written, dict):
            return all(
                holds(getattr(read, k) if isinstance(read, Struct) else read[k], v)
                for k, v in written.items()
            )
        if isinstance(written, list):
            items = astuple(read) if isinstance(read, Struct) else read
            return all(holds(*pair) for pair in zip(items, written, strict=True))
        return read == written

    path = FOLDER / "calibration.yaml"
    assert holds(read_calibration(path), read_yaml(path).data)


def test_scenario_files_lose_nothing():
    entries = read_yaml(FOLDER / "scenarios.yaml").data["scenarios"]
    for entry, row in zip(entries, rows := read_scenarios(FOLDER / "scenarios.yaml"), strict=True):
        assert {*row.scenario.given(), *row.carried} == {*entry, "source"}
    assert (rows[0].scenario.jitter, rows[1].scenario.baseline_epoch, rows[2].scenario.params) == (
        0.03,
        82,
        1.2e8,
    )

    header = (FOLDER / "scenarios.csv").read_text().splitlines()[1].split(",")
    rows = read_scenarios(FOLDER / "scenarios.csv")
    assert {name for row in rows for name in (*row.scenario.given(), *row.carried)} == set(header)
    assert (rows[0].measured("measured_epoch"), rows[1].measured("measured_ms")) == (2.5, 0.12)


def test_a_price_file_loses_nothing_and_gives_a_plan(cli):
    prices = read_prices(FOLDER / "prices.yaml")
    assert (prices.currency, prices.note) == ("EUR", "Made up for tests.")
    assert (prices.offers[0].price, prices.offers[0].by_the_gpu) == (0.5, True)
    assert prices.offers[1] == Offer("cluster", "a100", 2, "nvlink", 2, "eth-100g", 4, by_the_gpu=False)
    assert answer(cli, "prices.yaml")["recommended"]["cost"] > 0


@pytest.mark.parametrize("name", [each for each in COMMANDS if not each.endswith(".csv")])
def test_a_newer_format_says_to_upgrade(cli, name, tmp_path):
    """Even though it has a key that this release does not know. CSV has no version: its columns are its format."""
    content, path = (FOLDER / name).read_bytes(), tmp_path / name
    if name.endswith(".gz"):
        newer = json.loads(gzip.decompress(content)) | {"version": 99, "novelty": 1}
        path.write_bytes(gzip.compress(json.dumps(newer).encode()))
    else:
        path.write_bytes(content.replace(b"version: 1\n", b"version: 99\nnovelty: 1\n"))
    outcome = cli(*COMMANDS[name].split(), path)
    assert outcome.status == 2
    assert name in outcome.err and "format 99" in outcome.err and "Upgrade gpu-emulator" in outcome.err
