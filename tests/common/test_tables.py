"""Whatever a person does to a table, it reads as the clean one or is refused."""

import random

import pytest

from emulator.common.errors import InputError
from emulator.scenario.file import read_scenarios
from emulator.studies.plan.prices import read_prices


def read(tmp_path, text, name="s.csv"):
    (path := tmp_path / name).write_text(text, encoding="utf-8")
    return read_scenarios(path)


def answers(tmp_path, text):
    return [str(row.error) if row.error else row.scenario.given() for row in read(tmp_path, text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpus;samples\n2;14.197.122", [{"gpus": 2, "samples": 14_197_122}]),
        ("gpus;samples\n2;9.469", [{"gpus": 2, "samples": 9469}]),
        ("baseline_ms;samples\n3,750;1,000,000", [{"baseline_ms": 3750, "samples": 10**6}]),
        ("baseline_ms\tnote\n12.375\t0,5", [{"baseline_ms": 12.375}]),
        (
            "baseline_ms;torch_version;jitter\n1,500;2.8;0,5",
            [{"baseline_ms": 1.5, "torch_version": "2.8", "jitter": 0.5}],
        ),
        ("gpus,Remarks\n4,rented", [{"gpus": 4}]),
        ("# gpus,nodes\n4,2", [{"gpus": 4, "nodes": 2}]),
        ("# gpus,nodes,link\ngpus,nodes\n4,2\n# 8,2\n", [{"gpus": 4, "nodes": 2}]),
        ("machine,gpus\n#7 rack,2\n# to do: more\nold,4", [{"gpus": 2}, {"gpus": 4}]),
        ('# a 19" rack,"open\ngpus,note\n2,"two,\nlines"\n4,', [{"gpus": 2}, {"gpus": 4}]),
        (",gpus\n3,2\n0,4", [{"gpus": 2}, {"gpus": 4}]),
        ("Baseline (ms),Params [B]\n7,1.5", [{"baseline_ms": 7, "params": 1_500_000_000}]),
        (
            "baseline_ms (s),jitter (%)\n0.25,50\n30ms,",
            [{"baseline_ms": 250, "jitter": 0.5}, {"baseline_ms": 30}],
        ),
        ("link\nPCI-E 3.0 x16\nPCIe Gen 5", [{"link": "pcie3"}, {"link": "pcie5"}]),
    ],
)
def test_a_table_as_people_write_it(tmp_path, text, expected):
    assert answers(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('gpus,note\n2,fine\n4,"open\n8,lost', "line 3: a quote opens"),
        ('gpus,note\n2,"open\n4,lost\n8,rack 19"', "line 2: a quote opens"),
        ("Plans\nGPU: h100\ngpus,link\n2,nvlink", "line 2: 'GPU' is given above"),
        ("precision,amp\n\ngpus,link\n2,nvlink", "line 1: 'precision' is given above"),
        ("2,nvlink\ngpus,link\n4,nvlink", "line 1: this row is above the header"),
        ("gpus,nodes\n8,2\nnodes,gpus\n2,8", "line 3: a second table"),
        ("gpus;baseline_ms\n2;4.125", "Write 4.1250 or 4125"),
        ("gpus;baseline_throughput;note\n2;7,500;0,5", "Write 7.5 or 7500"),
        ("gpus,baseline_ms,note\n2,1,250,", "more cells"),
        ("note,gpus\n#spare,2", "could be a comment"),
        (",link\n2,nvlink\n4,nvlink", "under no column"),
        ("gpus,Baseline (s)\n2,3", "unknown field"),
        (",".join(f"measured_{each}" for each in range(501)) + "\n1", "limit of 500 columns"),
    ],
    ids=lambda each: each[:30],
)
def test_what_could_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        raise read(tmp_path, text)[0].error


LABELS = [
    "box",
    "#1 rack",
    "#spare",
    '"old',
    'new"',
    '19" rack',
    "a, b",
    "a;b",
    "0,1",
    "2.5",
    "1.000.000",
    "x\ny",
    "",
]
TITLES = ["Runs of May", "# exported", '"Draft', "", "gpu: v100", "precision,amp"]


def figure(value, decimal, grouped):
    text = f"{value:,}" if grouped else str(value)
    return text.translate(str.maketrans(",.", ".,")) if decimal == "," else text


def mistreated(rng):
    """A table's true values, and its text in someone's locale, with their labels and their care over quotes."""
    delimiter, decimal, careful = rng.choice(",;\t|"), rng.choice(".,"), rng.random() < 0.6
    values = {
        "gpus": [1, 2, 8, 1024],
        "baseline_ms": [61.125, 980, 1250, 2500.5, 7.5],
        "samples": [500, 9469, 1281167],
        "link": ["nvlink", "pcie4"],
    }
    names = rng.sample(list(values), rng.randint(2, 4))
    truth = [{name: rng.choice(values[name]) for name in names} for _ in range(rng.randint(1, 4))]
    header = names + rng.sample(["note", "machine"], rng.randint(0, 2))
    rng.shuffle(header)

    def cell(row, name):
        text = row.get(name, rng.choice(LABELS))
        if not isinstance(text, str):
            # Outside semicolon files, a lone 1.250 is 1.25 by the format's own rule.
            text = figure(text, decimal, rng.random() < 0.5 and (decimal == "." or delimiter == ";"))
        needs = any(mark in text for mark in (delimiter, '"', "\n"))
        return '"' + text.replace('"', '""') + '"' if careful and (needs or rng.random() < 0.1) else text

    lines = [*rng.sample(TITLES, rng.choice([0, 0, 1])), rng.choice(["", "", "# "]) + delimiter.join(header)]
    for row in truth:
        lines.append(delimiter.join(cell(row, name) for name in header))
        lines += rng.sample(["", "# checked", delimiter * 2, delimiter.join(header)], rng.randint(0, 1))
    return truth, "\n".join(lines)


def test_a_mistreated_table_gives_the_clean_rows_or_an_error(tmp_path):
    clean = 0
    for seed in range(1500):
        truth, text = mistreated(random.Random(seed))
        try:
            got = answers(tmp_path, text)
        except InputError:
            continue
        assert len(got) >= len(truth), text
        if len(got) == len(truth):
            assert all(isinstance(row, str) or row == true for row, true in zip(got, truth, strict=True)), (
                text
            )
        else:
            assert any(isinstance(row, str) for row in got), text
        assert ("gpu: v100" not in text and "precision,amp" not in text) or got != truth
        clean += got == truth
    assert clean > 600


def test_a_version_in_yaml_keeps_its_zero(tmp_path):
    assert read(tmp_path, "torch_version: 1.10", "s.yaml")[0].scenario.torch_version == "1.10"


def test_text_that_yaml_repeats_counts_against_the_limits(tmp_path):
    long = "x" * 100_000
    for text in (
        f"- note: &a {long}\n" + "- note: *a\n" * 1000,
        f"note: {long}\nscenarios:\n" + "- {}\n" * 1000,
    ):
        with pytest.raises(InputError, match="past the limit"):
            read(tmp_path, text, "s.yaml")


def test_a_request_too_large_to_hold_is_refused_before_any_work(cli):
    counts = ",".join(map(str, range(1, 141)))
    outcome = cli("sweep", "--model", "llama-8b", "--strategy", "fsdp", "--gpus", counts, "--epochs", counts)
    assert outcome.status == 2 and "19,600 answers" in outcome.err


def test_prices_may_carry_one_currency(tmp_path):
    path = tmp_path / "p.yaml"
    text = "machines:\n- {gpu: a100, gpus: 8, price_per_hour: $28}\n- {gpu: t4, gpus: 1, price_per_hour: %s}"
    path.write_text(text % "0.5 USD/h", encoding="utf-8")
    prices = read_prices(path)
    assert ([each.price for each in prices.offers], prices.currency) == ([28, 0.5], "$")
    path.write_text(text % "€3", encoding="utf-8")
    with pytest.raises(InputError, match=r"line 3: .* one currency"):
        read_prices(path)


def test_the_answers_name_the_model_and_the_gpu(tmp_path, cli):
    read(tmp_path, "gpus,measured_ms\n1,50\n2,60\n")
    for command in (("predict", "--scenarios"), ("validate",)):
        out = cli(*command, tmp_path / "s.csv").out
        assert "resnet18" in out and "A100" in out
    read(tmp_path, "gpu,measured_ms\n" + "v100,9000\n" * 8 + "t4,400\n")
    assert "T4" in cli("validate", tmp_path / "s.csv").out
