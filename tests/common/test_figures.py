"""A figure means the same in every kind of file, and one that cannot be meant is refused."""

import pytest

from emulator.common.documents import dump_yaml, parse_yaml
from emulator.common.errors import InputError
from emulator.common.files import data_folder, decode_text
from emulator.hardware.calibration import read_calibration
from emulator.hardware.gpus import all_gpus, find_gpu
from emulator.methods.schedule_file import read_schedule
from emulator.scenario.file import combine, read_scenarios
from emulator.scenario.kinds import parse_version
from emulator.studies.plan.prices import read_prices

CARD = {"name": "Mine", "generation": "ada", "fp32_tflops": 22.1, "memory_gib": 15.7, "memory_gb_per_s": 1008}
CALIBRATION = "format: gpu-emulator-calibration\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="f.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return save


def card(**changes):
    return "".join(f"{key}: {value}\n" for key, value in (CARD | changes).items())


def first_row(path):
    (row,) = read_scenarios(path)
    if row.error:
        raise row.error
    return row.scenario


# Each file holds a figure and a second one, which may show the decimal mark.
READERS = {
    "csv": ("baseline_ms\tbucket_mb\n{}\t{}", lambda path: first_row(path).baseline_ms),
    "scenario": ("baseline_ms: {}\nbucket_mb: {}", lambda path: first_row(path).baseline_ms),
    "prices": (
        "machines:\n- gpu: t4\n  gpus: 1\n  price_per_hour: {}\n- gpu: l4\n  gpus: 1\n  price_per_hour: {}",
        lambda path: read_prices(path).offers[0].price,
    ),
    "gpu": (
        card(memory_gib="{}", fp32_tflops=22, cache_mib="{}"),
        lambda path: find_gpu(path).memory_bytes / 2**30,
    ),
    "schedule": ("bucket_mb: {}\nfc:\n  time_scale: {}", lambda path: read_schedule(path).bucket_mb),
    "calibration": (
        CALIBRATION + "adjust:\n  link_bandwidth: {}\n  link_latency: {}",
        lambda path: read_calibration(path).adjust.link_bandwidth,
    ),
}


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize(
    ("figure", "other", "value"),
    [
        ("22,1", "2", 22.1),
        ("1.250", "2", 1.25),
        ("1,250", "0,5", 1.25),
        ("1,250", "0.5", 1250),
        ("1.250,5", "2", 1250.5),
        ("1 250", "2", 1250),
        ("1e3", "2", 1000),
        ("010", "2", 10),
        ("1,250", "2", None),
        ("1.008", "0,5", None),
        ("7.000", "0,30", None),
    ],
)
def test_one_rule_in_every_kind_of_file(saved, kind, figure, other, value):
    text, read = READERS[kind]
    path = saved(text.format(figure, other), "f.csv" if kind == "csv" else "f.yaml")
    if value:
        assert read(path) == pytest.approx(value)
    else:
        with pytest.raises(InputError, match=rf"line \d.*'{figure}' is ambiguous"):
            read(path)


@pytest.mark.parametrize(
    ("price", "hourly", "value"),
    [
        ("7.000", "0,30", None),
        ("7.000 €", "0.30", None),
        ("€12.500", "1", None),
        ("12.500", "0,30", 12_500),
        ("$7,000", "0.30", 7000),
        ("6999.90", "0.30", 6999.9),
    ],
)
def test_a_purchase_price_never_loses_its_thousands(saved, price, hourly, value):
    path = saved(f"machines:\n- gpu: t4\n  gpus: 1\n  purchase_price: {price}\n  price_per_hour: {hourly}")
    if value:
        assert read_prices(path).offers[0].purchase.price == value
    else:
        with pytest.raises(InputError, match=r"line 4, purchase_price: .* ambiguous"):
            read_prices(path)


def test_a_decimal_comma_inside_braces_is_named(saved):
    with pytest.raises(InputError, match="line 2: the comma before 30"):
        read_prices(saved("machines:\n- {gpu: t4, gpus: 1, price_per_hour: 0,30}"))


@pytest.mark.parametrize(
    ("key", "figure", "likely"),
    [
        ("memory_gib", 16376, r"MiB\? Then write 15.99"),
        ("memory_gb_per_s", 1.008, "TB/s.* Then write 1008"),
        ("memory_gb_per_s", 288000, "MB/s.* Then write 288"),
        ("fp32_tflops", 22060, "GFLOP/s.* Then write 22.06"),
        ("half_tflops", 1.321, "PFLOP/s.* Then write 1321"),
        ("cache_mib", 32768, "KiB.* Then write 32"),
        ("nvlink", "[switch, 5, 0.9, 8]", "TB/s.* Then write 900"),
    ],
)
def test_a_figure_in_another_unit_is_refused(saved, key, figure, likely):
    with pytest.raises(InputError, match=rf"line \d, {key}: .*{likely}"):
        find_gpu(saved(card(**{key: figure})))


def test_every_card_in_the_catalogue_is_plausible(saved):
    lines = (data_folder("calibration") / "gpus.yaml").read_text(encoding="utf-8").splitlines()
    cards = [find_gpu(saved(line[2:])) for line in lines if line.startswith("- {name:")]
    assert [gpu.fp32_flops for gpu in cards] == [gpu.fp32_flops for gpu in all_gpus()]


@pytest.mark.parametrize(
    "entry",
    [
        "device: {memory_bandwidth: 1555}",
        "device: {matmul_flops: {bf16: 312}}",
        "card: {generation: ada, memory_bytes: 24564}",
        "topology: {nvlink_bandwidth: 300}",
        "host: {launch_seconds: 6}",
    ],
)
def test_a_datasheets_figure_in_a_calibration_is_refused(saved, entry):
    with pytest.raises(InputError, match=r"line 2: .* not plausible"):
        read_calibration(saved(CALIBRATION + entry))


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        *[("0:01:30", 90), ("12:00:07.5", 43_207.5), ("2 days 01:00:00", 176_400), ("16m", 960)],
        *[(doubtful, None) for doubtful in ("1:30", "00:16", "1:30:00 AM", "0:61:00", "0.00104")],
    ],
)
def test_durations_on_a_clock(saved, duration, seconds):
    (row,) = read_scenarios(saved(f"model,baseline_epoch\nalexnet,{duration}", "f.csv"))
    assert row.scenario.baseline_epoch == seconds and bool(row.error) == (seconds is None)


def test_merged_cells_do_not_become_the_default_model_or_gpu(saved):
    def errors(text, **flags):
        return [str(row.error or "") for row in combine(read_scenarios(saved(text, "f.csv")), flags, {})[0]]

    merged = "model,gpu,gpus\nalexnet,h100,1\n,,2\nvgg16,,4\n"
    first, second, third = errors(merged)
    assert not first and "line 3: other rows name a model" in second and "name a gpu" in third
    assert not any(errors(merged, model="resnet50", gpu="t4"))
    assert not any(errors("model,gpu,trace,gpus\nalexnet,h100,,1\n,,t.json,2\n"))
    assert not any(errors("model,gpu,gpus\n,,1\n,,2\n"))


def test_yaml_keeps_the_readings_that_stored_files_rely_on():
    data = parse_yaml("{2: 2.10, no: 1e9, c: no, d: '1', e: 1:30, f: on, g: 2024-05-01, h: .nan}", "f").data
    texts = {"2": "2.10", "d": "1", "e": "1:30", "f": "on", "g": "2024-05-01", "h": ".nan"}
    assert data == texts | {"no": 1e9, "c": False}
    assert parse_yaml(dump_yaml(data), "f").data == data
    merged = parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\n---\n", "f")
    assert merged.data["b"] == {"x": 1, "y": 3} and merged.where("b", "y") == "f, line 2"


def test_a_bare_epoch_in_yaml_is_seconds(saved):
    assert [first_row(saved(f"baseline_epoch: {text}")).baseline_epoch for text in (82, "82.50")] == [
        82,
        82.5,
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_text_outside_ascii_survives(encoding):
    for text in (
        "currency: €\nmachines:\n- {gpu: a100, price_per_hour: 3 €}\n",
        "machine,gpus\nMüller £3,2\n",
    ):
        assert decode_text(text.encode(encoding), "f") == text


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("2.10.0+cu126", "2.10"),
        ("v1.x", "1"),
        ("2.8.0a0+5228986c39.nv25.05", "2.8"),
        ("2.9.0.dev20250801", "2.9"),
    ],
)
def test_versions_as_torch_prints_them(text, version):
    assert parse_version(text) == version
