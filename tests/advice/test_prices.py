import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator import InputError
from emulator.studies.plan.prices import read_prices

CLEAN = """version: 1
currency: EUR
machines:
  - name: box
    gpu: a100
    gpus: 8
    link: nvlink
    price_per_hour: 12.5
"""


def read(folder, text, encoding="utf-8"):
    (folder / "prices.yaml").write_bytes(text.encode(encoding))
    return read_prices(folder / "prices.yaml")


def test_a_node_is_paid_for_whole_and_a_gpu_by_use(tmp_path):
    (whole,) = read(tmp_path, CLEAN).offers
    (each,) = read(tmp_path, CLEAN.replace("per_hour", "per_gpu_hour")).offers
    assert whole.cost(gpus=2, nodes=1, seconds=7200) == 25
    assert each.cost(gpus=2, nodes=1, seconds=7200) == 50


def test_a_purchase_is_spread_over_the_hours_that_the_node_works(tmp_path):
    bought = CLEAN.replace("price_per_hour: 12.5", "purchase_price: 8766 EUR\n    lifetime_years: 2")
    (idle,) = read(tmp_path, f"{bought}    utilization: 25%\n").offers
    (running,) = read(tmp_path, f"{bought}    price_per_gpu_hour: 0.1\n").offers
    assert idle.cost(gpus=1, nodes=1, seconds=3600) == pytest.approx(2)
    assert running.cost(gpus=16, nodes=2, seconds=3600) == pytest.approx(2 * 0.5 + 1.6)


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-16"),
        ("", "", "utf-8-sig"),
        ("12.5", "12,5", "utf-8"),
        ("12.5", "1.25e1", "utf-8"),
        ("price_per_hour", "Price per hour", "utf-8"),
        ("machines", "MACHINES", "utf-8"),
        ("nvlink", "NVLink", "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, old, new, encoding):
    assert read(tmp_path, CLEAN.replace(old, new), encoding) == read(tmp_path, CLEAN)


def test_a_gpu_may_be_named_by_its_number(tmp_path):
    assert (
        read(tmp_path, "machines: [{gpu: 4090, gpus: 2, price_per_hour: 0}]").offers[0].name
        == "RTX 4090 (2 per node)"
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a100", "a1000x", "line 5, gpu: unknown GPU"),
        ("gpus: 8", "gpus: 0", "line 6, gpus: 0 is out of range"),
        ("gpus: 8", "GPUs: 2.5", "line 6, gpus: .* not a whole number"),
        ("nvlink", "nvlnk", "line 7, link: .* Did you mean 'nvlink'"),
        ("12.5", "-1", "line 8, price_per_hour: .* negative"),
        ("12.5", ".nan", "line 8, price_per_hour: .* not a finite number"),
        ("12.5", "nan", "line 8, price_per_hour: .* not a finite number"),
        ("12.5", "1,250", "line 8, price_per_hour: .* ambiguous"),
        ("price_per_hour", "price_per_huor", "line 8: unknown key .* 'price_per_hour'"),
        ("    price_per_hour: 12.5\n", "", "line 4, price_per_hour: give either"),
        ("link: nvlink", "price_per_gpu_hour: 1", "give either"),
        ("link: nvlink", "max_nodes: 2", "line 7, max_nodes: several nodes need a network"),
        ("link: nvlink", "network: eth-25g", "line 7, network: is for several nodes"),
        ("link: nvlink", "lifetime_years: 2", "line 7, lifetime_years: is for a machine that you buy"),
        ("link: nvlink", "purchase_price: $9", "line 7: this price is in \\$"),
        ("link: nvlink", "purchase_price: 9\n    utilization: 50", "line 8, utilization: 50 is out of range"),
        ("version: 1", "version: 2", "Upgrade"),
        ("12.5\n", "1\n  - {name: box, gpu: t4, gpus: 1, price_per_hour: 1}", "line 9: two machines"),
        ("12.5\n", "1\n" + "  - {gpu: t4, gpus: 1, price_per_hour: 1}\n" * 500, "500"),
        (CLEAN, "", "is not a price file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_line_and_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-1, 10**19),
    st.floats(),
    st.text(max_size=8),
    st.sampled_from(["t4", "pcie", "eth-1g", " ", 2, [], {}]),
)
KEYS = st.sampled_from(
    ["name", "gpu", "gpus", "link", "price_per_hour", "price_per_gpu_hour", "max_nodes", "network"]
)
ENTRIES = st.dictionaries(KEYS, VALUES, max_size=2).map(
    lambda e: {"gpu": "t4", "gpus": 2, "price_per_hour": 1} | e
)


@given(st.text() | st.lists(ENTRIES, max_size=2).map(lambda entries: json.dumps({"machines": entries})))
def test_any_file_gives_prices_or_our_error(tmp_path_factory, text):
    try:
        prices = read(tmp_path_factory.getbasetemp(), text)
    except InputError as error:
        assert "prices.yaml" in error.where
    else:
        assert all(0 <= each.price < math.inf and each.gpus >= 1 and each.name for each in prices.offers)
