"""`make bench`: start-up, simulations a second, and how time grows with ranks, samples, traces and rows."""

from __future__ import annotations

import compileall
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import emulator
from emulator.models.families import family_trace
from emulator.prediction.predict import predict_scenario
from emulator.prediction.resolve import resolve
from emulator.report.text.table import format_table
from emulator.scenario.fields import make_scenario
from emulator.scenario.file import read_scenarios
from emulator.strategies.simulate import simulate
from emulator.studies.sweep import predict_rows
from emulator.trace.file import write_trace
from tools.pages import DOCS, markdown_table, write_block

PAGE = DOCS / "maintainers" / "benchmarks.md"
IMPORTS = ["-c", "import numpy, simpy, yaml, click, rich.console"]
_PREDICT = ["-m", "emulator", "predict", "--gpus", "4", "--link", "nvlink"]
Row = tuple[str, str, str, bool]


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def process(arguments: list[str]) -> tuple[float, float]:
    """Wall time and peak megabytes of one Python process."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def start_up() -> list[Row]:
    compileall.compile_dir(Path(emulator.__file__).parent, quiet=1)  # as pip does on installing
    pairs = [(process(_PREDICT), process(IMPORTS)) for _ in range(15)]
    ratio = statistics.median(ours[0] / bare[0] for ours, bare in pairs)
    seconds, megabytes = (statistics.median(ours[index] for ours, _ in pairs) for index in (0, 1))
    log = subprocess.run(
        [sys.executable, "-X", "importtime", *_PREDICT], capture_output=True, text=True
    ).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()} & {"torch", "scipy", "matplotlib"}
    return [
        ("cold predict over bare imports", f"{ratio:.2f}× ({seconds:.2f} s)", "at most 1.4×", ratio <= 1.4),
        ("cold predict, peak memory", f"{megabytes:.0f} MB", "under 100 MB", megabytes < 100),
        ("cold predict, heavy imports", ", ".join(loaded) or "none", "none", not loaded),
    ]


def simulation_seconds(**fields: object) -> float:
    job = resolve(make_scenario(fields)).job
    return median_seconds(lambda: simulate(job), 200)


def prediction_seconds(**fields: object) -> float:
    return median_seconds(lambda: predict_scenario(make_scenario(fields)).step_seconds_high, 50)


def warm() -> list[Row]:
    rows = []
    for strategy in ("dp", "ddp"):
        for what, measure, least in (
            ("simulations", simulation_seconds, 200),
            ("predictions", prediction_seconds, 40),
        ):
            rate = 1 / measure(model="resnet50", gpus=8, strategy=strategy)
            rows.append(
                (
                    f"ResNet-50, 8 GPUs, {strategy}: {what}",
                    f"{rate:,.0f}/s",
                    f"at least {least}/s",
                    rate >= least,
                )
            )
    small, large = (
        simulation_seconds(model="resnet50", gpus=gpus, gpus_per_node=8, network="ib-8x200g")
        for gpus in (256, 16384)
    )
    few, many = (prediction_seconds(model="gpt2", gpus=8, strategy="fsdp", accumulation=n) for n in (4, 1024))
    shallow, deep = (prediction_seconds(model="llama-3.1-8b", gpu="h100", gpus=8, layers=n) for n in (8, 80))
    return [
        *rows,
        ("80 layers over 8, under FSDP", f"{deep / shallow:.2f}×", "at most 1.5×", deep <= 1.5 * shallow),
        ("1,024 micro-batches over 4", f"{many / few:.2f}×", "at most 3×", many <= 3 * few),
        ("DDP simulation of 256 ranks", f"{small * 1e3:.2f} ms", "under 20 ms", small < 0.02),
        ("16,384 ranks over 256", f"{large / small:.2f}×", "at most 3×", large <= 3 * small),
    ]


def growth(folder: Path) -> list[Row]:
    def of_samples(scale: int) -> float:
        return prediction_seconds(gpus=4, samples=1_281_167 * scale, loader_ms_per_sample=1, workers=8)

    def of_trace(scale: int) -> float:
        trace, times = family_trace("transformer", 10**9, None, 400 * scale, None), []
        for attempt in range(5):  # a new file each time, so that nothing is cached
            write_trace(trace, path := folder / f"{scale}-{attempt}.json")
            scenario = make_scenario({"trace": path, "gpus": 8, "strategy": "ddp"})
            times.append(median_seconds(lambda scenario=scenario: predict_scenario(scenario), 1))
        return statistics.median(times)

    def of_rows(scale: int) -> float:
        lines = [f"resnet50,4,{1000 * scale + row}" for row in range(100 * scale)]
        (path := folder / "rows.csv").write_text("\n".join(["model,gpus,batch_per_gpu", *lines]))
        return median_seconds(lambda: predict_rows(read_scenarios(path)), 1)

    rows = []
    for what, measure, ideal in (
        ("samples", of_samples, 1),
        ("trace length", of_trace, 10),
        ("rows", of_rows, 10),
    ):
        ratio = measure(10) / measure(1)
        rows.append(
            (f"ten times the {what}", f"{ratio:.1f}×", f"about {ideal}× or less", ratio < 1.25 * ideal)
        )
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        report("speed", start_up() + warm() + growth(Path(folder)))


def report(block: str, rows: list[Row]) -> None:
    """Prints the rows, and writes them into that block of the manual."""
    cells = [("", "measured", "target", ""), *((*row[:3], "met" if row[3] else "MISSED") for row in rows)]
    machine = (
        f"Python {platform.python_version()} on {os.cpu_count()} {platform.machine()} cores, "
        f"at a load average of {os.getloadavg()[0]:.1f}."
    )
    print(format_table(cells, "lrll"), machine, sep="\n\n")
    write_block(PAGE, block, f"{markdown_table(cells, 'lrll')}\n\n{machine}")


if __name__ == "__main__":
    main()
