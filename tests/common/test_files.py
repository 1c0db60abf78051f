import contextlib
import gzip
import json
import os

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from emulator.common.documents import dump_yaml, parse_yaml
from emulator.common.errors import InputError
from emulator.common.files import decode_text, write_file
from emulator.models.families import family_trace
from emulator.trace import file as trace_file

PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**12), 10**12)
    | st.floats(1e-20, 1e20)
    | st.text("ab01e.:- #no"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3)
    ),
)


@given(st.dictionaries(st.just("key"), PLAIN))
def test_yaml_survives_a_round_trip_and_agrees_with_pyyaml(data):
    text = dump_yaml(data)
    assert parse_yaml(text, "f").data == yaml.safe_load(text) == data


@given(st.text() | st.text("ab1:-[]{},&*!|>'\"\n <?%", max_size=40))
def test_any_text_gives_plain_data_or_our_error(text):
    with contextlib.suppress(InputError):
        json.dumps(parse_yaml(text, "f").data, allow_nan=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: !!python/object/apply:os.getcwd []", "line 2: YAML tags"),
        ("a: 1\na: 2", "line 2: 'a' is given twice"),
        ("[" * 500_000, "levels|nesting"),
        ("[" * 40 + "]" * 40, "levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12)), "values"),
        ("a: &a [*a]", "levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 999)), "levels"),
        ("a: !!float nan", "YAML tags"),
    ],
    ids=["tag", "repeat", "very deep", "deep", "aliases", "loop", "chain", "plain tag"],
)
def test_unsafe_yaml_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_yaml(text, "f")


@given(st.binary())
def test_any_bytes_give_text_or_our_error(content):
    with contextlib.suppress(InputError):
        assert "\r" not in decode_text(content, "f")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    (target := tmp_path / "out").write_text("old")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_file(target, "new", force=True)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("out", "old")]


TRACE = msgspec.json.encode(family_trace("mlp", 2000, None, None, None))


@given(st.integers(0, len(TRACE) - 1), st.binary(max_size=2) | st.sampled_from([b"9", b"0", b"-", b"99"]))
def test_a_trace_changed_anywhere_is_answered_or_refused(tmp_path_factory, position, patch):
    import emulator

    path = tmp_path_factory.mktemp("trace") / "t.json"
    path.write_bytes(TRACE[:position] + patch + TRACE[position + 1 :])
    with contextlib.suppress(InputError):
        assert emulator.predict(trace=path, gpus=2).step_seconds > 0


def test_a_trace_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_TRACE_BYTES", 10**5)
    (path := tmp_path / "t.json.gz").write_bytes(gzip.compress(TRACE + b" " * 10**7))
    with pytest.raises(InputError, match="unpacks to more than"):
        trace_file.read_trace(path)
