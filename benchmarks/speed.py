"""Times warm simulations, and how their time grows with layers, ranks, samples, traces and rows."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import Row, median_seconds, report
from emulator.models.families import family_trace
from emulator.prediction.predict import predict_scenario
from emulator.prediction.resolve import resolve
from emulator.scenario.file import read_scenarios
from emulator.scenario.parsing import make_scenario
from emulator.strategies.simulate import peak_memory, simulate
from emulator.studies.sweep import predict_rows
from emulator.trace.file import write_trace

_STRATEGIES = {
    "FSDP": {"strategy": "fsdp"},
    "DDP": {"strategy": "ddp"},
    "Megatron": {"framework": "megatron", "strategy": "zero1", "overlap": True, "tp": 1, "pp": 1},
}


def start_up() -> list[Row]:
    command = [sys.executable, "-X", "importtime", "-m", "emulator", "predict"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()} & {"torch", "scipy", "matplotlib"}
    return [("heavy imports of `predict`", ", ".join(loaded) or "none", "none", not loaded)]


def simulation_seconds(**fields: object) -> float:
    job = resolve(make_scenario(fields)).job
    return median_seconds(lambda: (simulate(job), peak_memory(job)), 50)


def prediction_seconds(**fields: object) -> float:
    return median_seconds(lambda: predict_scenario(make_scenario(fields)).step_seconds_high, 50)


def warm() -> list[Row]:
    rows = []
    for strategy in ("dp", "ddp"):
        rate = 1 / prediction_seconds(model="resnet50", gpus=8, strategy=strategy)
        rows.append(
            (f"ResNet-50, 8 GPUs, {strategy}", f"{rate:,.0f} predictions/s", "at least 40", rate >= 40)
        )
    small, large = (
        simulation_seconds(model="resnet50", gpus=gpus, gpus_per_node=8, network="ib-8x200g")
        for gpus in (256, 16384)
    )
    few, many = (prediction_seconds(model="gpt2", gpus=8, strategy="fsdp", accumulation=n) for n in (4, 1024))
    for name, fields in _STRATEGIES.items():
        shallow, deep = (
            simulation_seconds(
                model="llama-3.1-8b", gpu="h200", gpus=8, recompute="none", layers=layers, **fields
            )
            for layers in (8, 80)
        )
        rows.append(
            (f"80 layers over 8, {name}", f"{deep / shallow:.1f}×", "at most 1.5×", deep <= 1.5 * shallow)
        )
    return [
        *rows,
        ("1,024 micro-batches over 4", f"{many / few:.2f}×", "at most 3×", many <= 3 * few),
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


if __name__ == "__main__":
    main()
