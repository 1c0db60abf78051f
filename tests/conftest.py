import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from emulator.cli.main import run

# huggingface_hub reads these when it is imported. No test may reach the Hub, or depend on what was downloaded.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.join(os.devnull, "hub")}
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps captures out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def default_cudnn():
    """Scripts that a test runs in this process may turn cudnn.benchmark on, which later answers would follow."""
    yield
    if torch := sys.modules.get("torch"):
        torch.backends.cudnn.benchmark = False


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the real command line in this process: cli("predict", "--gpus", 4)."""

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(each) for each in arguments])
        return Outcome(status, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="session")
def samples():
    """Real output of other tools. It is other people's work, so it is read in place and never shipped."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the third-party sample files are not beside this checkout")
    return folder
