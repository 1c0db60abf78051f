"""The wheel is whole, and works away from the checkout."""

import shutil
import zipfile
from importlib.metadata import distributions

import pytest

from tests.project.checkout import ROOT, python, succeed

INSTALLED_AS = {"emulator": "emulator", "calibration": "emulator/_calibration", "traces": "emulator/_traces"}


def listed(*arguments):
    names = succeed(["git", "ls-files", "-z", *arguments], ROOT).split("\0")
    return [each for each in names if (ROOT / each).is_file()]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Built from a copy, since what an earlier build left in the checkout would hide a missing file."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout, so its files cannot be listed")
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name in listed("--cached", "--others", "--exclude-standard"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    python("-m", "build", "--wheel", "--no-isolation", folder=source, PYTHONPATH="")
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def test_it_holds_every_tracked_file_and_nothing_beside_the_package(unpacked):
    expected = [
        installed + name.removeprefix(folder)
        for folder, installed in INSTALLED_AS.items()
        for name in listed(folder)
    ]
    assert "emulator/_traces/resnet18.json.gz" in expected
    assert [each for each in expected if not (unpacked / each).is_file()] == []
    assert [each.name for each in unpacked.iterdir() if each.suffix != ".dist-info"] == ["emulator"]


def test_it_predicts_and_plots_outside_the_checkout(unpacked, tmp_path, cli):
    def installed(*arguments):
        return python(*arguments, folder=tmp_path, PYTHONPATH=unpacked)

    (distribution,) = distributions(path=[str(unpacked)])
    script = distribution.entry_points["gpu-emulator"]
    code = f"import {script.module} as home; print(home.__file__); home.{script.attr}()"
    question = ["predict", "--gpus", "4", "--link", "nvlink"]
    home, _, answer = installed("-c", code, *question).partition("\n")
    assert home.startswith(str(unpacked))
    assert answer == cli(*question).out

    sweep = ["sweep", "--gpus", "1,2,4,8", "--link", "pcie3,pcie4,nvlink", "--plot", "scaling.png"]
    installed("-m", "emulator", *sweep)
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
