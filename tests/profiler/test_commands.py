import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from emulator.trace import schema
from emulator.trace.file import read_trace
from tests.profiler.synthetic import Loop

ROOT = Path(__file__).resolve().parents[2]
FORMAT_1 = ROOT / "tests" / "fixtures" / "format1" / "trace.json.gz"


@pytest.fixture
def profile(tmp_path):
    return Loop(world_size=2).write(tmp_path / "profile.json")


def test_an_imported_trace_shows_as_its_profile_does(cli, profile, tmp_path):
    output = tmp_path / "mine.json.gz"
    assert cli("trace", "import", profile, "-o", output).status == 0
    shown = cli("trace", "show", output, "--json").json
    assert shown == cli("trace", "show", profile, "--json").json
    assert (shown["steps"], shown["world_size"], shown["collective_bytes"]) == (5, 2, 4 * 4 * 64 * 64)
    assert shown["replayed_step_seconds"] == pytest.approx(shown["measured_step_seconds"], rel=0.01)
    assert sum(each["seconds"] for each in shown["phases"].values()) == pytest.approx(
        shown["replayed_step_seconds"]
    )


@pytest.mark.parametrize(
    ("loop", "verdict"),
    [(Loop(), "the GPU"), (Loop(host=3000), "the host"), (Loop(loader=50_000), "the data loader")],
)
def test_show_says_what_bounds_the_step(cli, tmp_path, loop, verdict):
    shown = cli("trace", "show", loop.write(tmp_path / "profile.json")).out
    assert f"Bound by {verdict}" in shown and "linear_3" in shown


def test_a_built_in_has_no_measurements(cli):
    shown = cli("trace", "show", "resnet18", "--json", "--layers", 3).json
    keys = (
        "steps",
        "measured_step_seconds",
        "replayed_step_seconds",
        "device_busy_seconds",
        "collective_bytes",
    )
    assert [shown[key] for key in keys] == [None] * 5
    flops = [each["flops"] for each in shown["layers"]]
    assert len(flops) == 3 and flops == sorted(flops, reverse=True)
    assert "Nothing was timed" in cli("trace", "show", "resnet18").out


def test_nothing_is_overwritten(cli, profile, tmp_path):
    output = tmp_path / "mine.json"
    output.write_text("precious")
    assert "--force" in cli("trace", "import", profile, "-o", output).err
    assert output.read_text() == "precious"
    assert "is also an input" in cli("trace", "import", profile, "-o", profile, "--force").err
    assert cli("trace", "import", profile, "-o", output, "--force", "--gpu", "H100").status == 0
    assert read_trace(output).gpu == "h100"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("shwo",), "Did you mean 'show'?"),
        (("show", "resnet5O"), "Did you mean 'resnet50'?"),
        (("show", "absent.json"), "absent.json: cannot be read"),
        (("show", "resnet18", "--rank", 1), "--rank: only applies to profiler files"),
        (("show", "absent.json", "--batch-per-gpu", "many"), "--batch-per-gpu:"),
        (("show", FORMAT_1, FORMAT_1), "already a trace of ours"),
    ],
)
def test_bad_input_names_its_cause(cli, arguments, message):
    outcome = cli("trace", *arguments)
    assert outcome.status == 2 and message in outcome.err


def test_importing_does_not_load_torch(profile):
    code = (
        "import sys; from emulator.cli.main import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "trace", "show", profile], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0


def test_a_trace_of_format_1_opens_and_lacks_only_optional_fields(cli):
    used = set()

    def visit(value):
        if isinstance(value, msgspec.Struct):
            used.update((type(value), name) for name in msgspec.to_builtins(value))
            value = msgspec.structs.astuple(value)
        for each in value if isinstance(value, tuple) else ():
            visit(each)

    visit(read_trace(FORMAT_1))
    records = [schema.Trace, *schema.Record.__subclasses__()]
    required = {
        (each, field.name): field.required
        for each in records
        if each.__module__ == schema.__name__
        for field in msgspec.structs.fields(each)
    }
    assert {each for each, _ in used} == {each for each, _ in required}
    assert not any(required[each] for each in required.keys() - used)  # the format gains only optional fields
    assert cli("trace", "show", FORMAT_1, "--json").json["replayed_step_seconds"] > 0
