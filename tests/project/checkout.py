"""The checkout, and running Python in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PATIENCE = 300


def succeed(command, folder, **environment):
    """What the command printed. It imports this checkout's package, unless PYTHONPATH is given."""
    usual = {"PYTHONPATH": ROOT, "MPLBACKEND": "agg", "OMP_NUM_THREADS": 1}
    done = subprocess.run(
        [str(each) for each in command],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in (usual | environment).items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=_PATIENCE,
    )
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def python(*arguments, folder, **environment):
    return succeed([sys.executable, *arguments], folder, **environment)
