"""How the speed benchmarks time and report. All times are CPU time, which other load disturbs least."""

from __future__ import annotations

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from emulator.report.text.table import format_table
from tools.pages import DOCS, markdown_table, write_block

HERE = DOCS.parent
PAGE = DOCS / "maintainers" / "benchmarks.md"
IMPORTS = ["-c", "import numpy, simpy, yaml, click, rich.console"]
_BYTECODE = tempfile.TemporaryDirectory()
_MOST_RUNS, _ENOUGH_SECONDS = 7, 2.0
Row = tuple[str, str, str, bool]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def _run(arguments: Sequence[str], checkout: Path) -> Cost:
    environment = os.environ | {
        "PYTHONPATH": str(checkout),
        "PYTHONPYCACHEPREFIX": _BYTECODE.name,
        "PYTHONDONTWRITEBYTECODE": "",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=checkout, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(f"{arguments} failed in {checkout}:\n{output.read()}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6)


def compile_checkout(checkout: Path) -> None:
    """Compiles its bytecode, as pip does on installing, and that of the libraries. The checkout is not written to."""
    _run(["-m", "compileall", "-q", "emulator"], checkout)
    _run(["-m", "emulator", "predict"], checkout)
    _run(IMPORTS, checkout)


def process_cost(arguments: Sequence[str], checkout: Path = HERE) -> Cost:
    """Gives the median over fresh Python processes. One that is slow runs only once."""
    costs: list[Cost] = []
    while len(costs) < _MOST_RUNS and sum(cost.seconds for cost in costs) < _ENOUGH_SECONDS:
        costs.append(_run(arguments, checkout))
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def report(block: str, rows: list[Row]) -> None:
    cells = [("", "measured", "target", ""), *((*row[:3], verdict(row[3])) for row in rows)]
    report_table(block, cells, "lrll")


def report_table(block: str, cells: Sequence[Sequence[str]], alignment: str) -> None:
    """Prints the table, and writes it into that block of the manual."""
    machine = (
        f"Python {platform.python_version()} on {os.cpu_count()} {platform.machine()} cores, "
        f"at a load average of {os.getloadavg()[0]:.1f}."
    )
    print(format_table(cells, alignment), machine, sep="\n\n")
    write_block(PAGE, block, f"{markdown_table(cells, alignment)}\n\n{machine}")
