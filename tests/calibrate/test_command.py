import pytest

from tests.calibrate.outputs import BANDWIDTH, sweep


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.txt").write_text(sweep(), encoding="utf-16")
    (tmp_path / "copy.txt").write_text(BANDWIDTH)
    return tmp_path


def test_from_files_to_a_cost(cli, folder):
    made = cli("calibrate", "--from", "sweep.txt", "copy.txt", "-o", "box.yaml", "--plot", "box.png")
    assert made.status == 0
    assert "--calibration box.yaml --gpus 4" in made.out
    assert "derived" in made.out
    assert (folder / "box.png").read_bytes().startswith(b"\x89PNG")
    asked = ("--size", "3MB", "--gpus", 4, "--calibration", "box.yaml")
    assert cli("collective", "allreduce", *asked, "--json").json[0]["seconds"] == pytest.approx(
        620e-6, rel=1e-3
    )
    assert "Derived" in cli("collective", "broadcast", *asked).out


def test_the_default_name_is_always_new(cli):
    names = [cli("calibrate", "--from", "sweep.txt", "--json").json["file"] for _ in range(2)]
    assert len(set(names)) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--from sweep.txt -o copy.txt", "--force"),
        ("--from sweep.txt -o sweep.txt --force", "is also an input"),
        ("--from sweep.txt --plot box.jpeg", ".png"),
        ("--from sweep.txt missing.txt", "missing.txt"),
        ("--from sweep.txt --collective allredce", "--collective"),
        ("--from sweep.txt --nodes 0", "--nodes"),
        ("sweep.txt", "--from"),
    ],
)
def test_bad_input_harms_nothing(cli, folder, arguments, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    outcome = cli("calibrate", *arguments.split())
    assert (outcome.status, cause in outcome.err) == (2, True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
