import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator.common.errors import InputError
from emulator.scenario.fields import FIELDS, Scenario
from emulator.scenario.file import read_scenarios
from emulator.scenario.parsing import parse_field
from emulator.studies.sweep import predict_rows

CLEAN = (
    "model,gpus,link,baseline_ms,drop_last,samples\nresnet50,4,nvlink,97.125,no,9469\nvgg16,2,pcie4,,yes,\n"
)
EXPECTED = [
    Scenario(model="resnet50", gpus=4, link="nvlink", baseline_ms=97.125, drop_last=False, samples=9469),
    Scenario(model="vgg16", gpus=2, link="pcie4", drop_last=True),
]
FORMS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("9469", "9.469").encode(),
    "case and spacing": CLEAN.replace("baseline_ms", "Baseline MS")
    .replace("nvlink", "NVLink")
    .replace(",", " , ")
    .encode(),
    "title and blank rows": ("Runs of May, by model\n\n" + CLEAN.replace("\n", "\n,,,,,\n")).encode(),
    "colours": CLEAN.replace("vgg16", "\x1b[1;32mvgg16\x1b[0m").encode(),
}


def read(tmp_path, content, name="s.csv"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_scenarios(path)


@pytest.mark.parametrize("form", FORMS)
def test_however_it_was_saved_it_reads_the_same(tmp_path, form):
    assert [row.scenario for row in read(tmp_path, FORMS[form])] == EXPECTED


def test_yaml_with_shared_fields(tmp_path):
    rows = read(
        tmp_path,
        "Model: transformer\nparams: 1e9\nscenarios:\n- {gpus: 2, overlap: no}\n- gpu: 4090\n",
        "s.yaml",
    )
    shared = {"model": "transformer", "params": 10**9}
    assert [row.scenario for row in rows] == [
        Scenario(**shared, gpus=2, overlap=False),
        Scenario(**shared, gpu="4090"),
    ]


def test_a_misspelt_column_is_named_with_the_nearest(tmp_path):
    with pytest.raises(InputError, match=r"line 1: unknown field 'lnk'. Did you mean 'link'"):
        read(tmp_path, "gpus,lnk\n2,nvlink\n")


def test_a_bad_row_takes_its_place_and_the_rest_are_answered(tmp_path, cli):
    read(tmp_path, 'gpus,baseline_ms\n2,\n0,\n2,"1,234"\n2,12,5\n4,\n')
    outcome = cli("predict", "--scenarios", tmp_path / "s.csv", "--json")
    first, zero, ambiguous, shifted, last = outcome.json
    assert (outcome.status, first["scenario"]["gpus"], last["scenario"]["gpus"]) == (2, 2, 4)
    assert (
        "line 3, gpus" in zero["error"]
        and "ambiguous" in ambiguous["error"]
        and "no column" in shifted["error"]
    )


def test_flags_fill_in_and_set_overrides(tmp_path, cli):
    read(tmp_path, "gpus,link,global_batch,measured_ms\n2,pcie3,64,1\n4,,,1\n")
    arguments = ("--link", "nvlink", "--batch-per-gpu", 8, "--set", "gpus=8", "--json")
    outcome = cli("predict", "--scenarios", tmp_path / "s.csv", *arguments)
    answers = [[each["scenario"][key] for key in ("gpus", "link", "global_batch")] for each in outcome.json]
    assert answers == [[8, "pcie3", 64], [8, "nvlink", 64]]
    assert "overrules --link" in outcome.err


CELLS = st.sampled_from(
    ["", "0", "1", "2", "7", "1e9", "1e18", "0.5", "nan", "no", "ddp", "fsdp", "mlp", "seq:9", "cpu", "x"]
)


@given(st.sampled_from(list(FIELDS)), st.text(max_size=12) | CELLS | st.floats() | st.lists(st.integers()))
def test_any_value_of_any_field_is_read_for_good_or_refused(name, value):
    with contextlib.suppress(InputError):
        parsed = parse_field(name, value)
        assert parse_field(name, parsed) == parsed


@given(st.dictionaries(st.sampled_from(list(FIELDS)), CELLS, min_size=1, max_size=4))
def test_any_row_is_answered_or_gets_our_error(tmp_path_factory, row):
    text = "note," + ",".join(row) + "\nx," + ",".join(row.values())
    (answer,) = predict_rows(read(tmp_path_factory.mktemp("rows"), text))
    assert isinstance(answer, InputError) or 0 < answer.step_seconds_low < answer.step_seconds_high


@given(st.binary() | st.text('gpus,;\t"\n12:-[]{} ', max_size=40), st.sampled_from(["s.csv", "s.yaml"]))
def test_any_file_gives_rows_or_our_error(tmp_path_factory, content, name):
    with contextlib.suppress(InputError):
        assert read(tmp_path_factory.mktemp("files"), content, name)


def test_a_copied_block_and_a_quoted_version(tmp_path):
    (row,) = read(tmp_path, '```yaml\nversion: "1"\ninput: [3, 32, 32]\n```\n', "s.yaml")
    assert row.scenario == Scenario(input="3x32x32")


def test_an_entry_replaces_a_shared_field_however_it_is_put(tmp_path):
    text = "batch_per_gpu: 8\nlink: pcie\nscenarios:\n- {global_batch: 64, Link: null}\n- {}\n"
    rows = read(tmp_path, text, "s.yaml")
    assert [row.scenario for row in rows] == [
        Scenario(global_batch=64),
        Scenario(batch_per_gpu=8, link="pcie"),
    ]


def test_a_yaml_fault_is_reported_once_at_its_own_line(tmp_path):
    with pytest.raises(InputError, match="line 2, lnk"):
        read(tmp_path, "gpus: 2\nlnk: pcie\nscenarios: [{}, {}]\n", "s.yaml")
    (row,) = read(tmp_path, "- gpus: 2\n  GPUs: 4\n", "s.yaml")
    assert "line 2, GPUs: is given twice" in str(row.error)


def test_one_machine_in_two_spellings_and_a_total_row(tmp_path):
    *rows, total = read(tmp_path, "machine,gpus,measured_ms\nCaf\u00e9,1,5\nCAFE\u0301,2,6\nTotal,3,11\n")
    assert [row.carried["machine"] for row in rows] == ["Caf\u00e9"] * 2
    assert "summary" in str(total.error)


def test_a_count_with_a_point_is_read_only_where_the_file_shows_its_meaning(tmp_path):
    texts = ("gpus,samples\n2,50.000", "jitter;samples\n0,1;50.000", "gpus;samples\n2;50.000")
    decimal, thousands, unclear = (read(tmp_path, each)[0] for each in texts)
    assert (decimal.scenario.samples, thousands.scenario.samples) == (50, 50_000)
    assert "Write 50 or 50000" in str(unclear.error)
