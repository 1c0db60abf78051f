import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulator.common import units
from emulator.common.errors import InputError
from emulator.trace.inputs import parse_input


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_count, "1.3B", 1_300_000_000),
        (units.parse_count, "25,557,032", 25_557_032),
        (units.parse_count, "9,469", 9469),
        (units.parse_count, "1e9", 10**9),
        (units.parse_number, "12,5", 12.5),
        (units.parse_fraction, "3 %", 0.03),
        (units.parse_seconds, "16min", 960),
        (units.parse_seconds, "1h30min", 5400),
        (units.parse_seconds, "5 us", 5e-6),
        (units.parse_bytes, "64MiB", 67_108_864),
        (units.parse_bytes, "64MB", 64_000_000),
        (units.parse_bytes, "64M", 67_108_864),
        (units.parse_bandwidth, "40GB/s", 40e9),
        (units.parse_bandwidth, "40Gb/s", 5e9),
        (units.parse_bandwidth, "100 Gbps", 12.5e9),
    ],
)
def test_quantities(parse, text, value):
    assert parse(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (units.parse_number, "1,234", "ambiguous"),
        (units.parse_number, "nan", "finite"),
        (units.parse_number, "inf", "finite"),
        (units.parse_number, "1e999", "out of range"),
        (units.parse_number, "-1", "negative"),
        (units.parse_count, "2.5", "whole"),
        (units.parse_count, "1 2", "not a"),
        (units.parse_seconds, "82", "no unit"),
        (units.parse_bytes, "64mb", "bits or bytes"),
        (units.parse_bandwidth, "40gb/s", "bits or bytes"),
    ],
)
def test_doubtful_quantities_are_refused_with_the_cause(parse, text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)


QUANTITIES = st.text() | st.text("0123456789.,eE+-_ kKmMGBbis/%hxq:", max_size=12)


@pytest.mark.parametrize("name", [name for name in vars(units) if name.startswith("parse_")])
@given(text=QUANTITIES)
def test_any_text_gives_a_finite_figure_or_our_error(name, text):
    with contextlib.suppress(InputError):
        assert 0 <= getattr(units, name)(text) < math.inf


@given(QUANTITIES)
def test_any_input_shape_survives_a_round_trip_or_is_refused(text):
    with contextlib.suppress(InputError):
        shape = parse_input(text)
        assert shape.size > 0 and parse_input(str(shape)) == shape
