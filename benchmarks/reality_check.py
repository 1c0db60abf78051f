"""Runs the whole chain for real, with the commands that a user would: calibrate, record, predict, train, compare.

    python -m benchmarks.reality_check [--only ddp|loader|pipeline] [--keep FOLDER]

The exit status is 1 if an error is past its target.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import emulator
from benchmarks.reality_network import RATE, Unavailable, address, run_on_nodes, shaped_network
from emulator.common.units import format_seconds
from emulator.report.text.table import format_table
from emulator.strategies.job import Pipeline
from emulator.strategies.simulate import simulate

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "benchmarks" / "reality_train.py"
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
LIMIT_SECONDS = 400

RANKS, BUCKETS, DDP_TARGET = (2, 4), {"one bucket": 100, "eight buckets": 1}, 0.05
# A layer's backward outlasts the allreduce of its gradients on 2 ranks, but not on 4.
DDP_MODEL = "--layer-ms", 25
PIPELINE_TARGET = 0.05
WORKERS, LOADER_TARGET = (0, 1, 2), 0.10
# The loader sets the pace with one worker, and the model with two.
LOADER_MODEL = "--layer-ms", 4, "--width", 64, "--sample-ms", 20


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=LIMIT_SECONDS)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\n`{' '.join(command)}` failed.")
    return done.stdout


def record(trace, model):
    python("-m", "emulator", "trace", "record", "-o", trace, "--force", "--", SCRIPT, *model, "--steps", 16)


def predict(*flags):
    return json.loads(python("-m", "emulator", "predict", "--json", *flags))["step_seconds"]


def step_times(output):
    return [float(each) for each in re.findall(r"^step ([\d.]+) s$", output, re.MULTILINE)]


def calibrate(nodes, calibration):
    def command(node):
        place = "--nnodes", len(nodes), "--node-rank", node, "--master-addr", address(0)
        flags = "--quick", "--force", "-o", calibration
        return sys.executable, "-m", "torch.distributed.run", *place, "-m", "emulator", "calibrate", *flags

    run_on_nodes(nodes, command, ENVIRONMENT, LIMIT_SECONDS)


def train(nodes):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--bucket-mb", *BUCKETS.values(), "--store", Path(folder, "store"), "--ranks", len(nodes)
        command = sys.executable, SCRIPT, *DDP_MODEL, *flags
        return step_times(run_on_nodes(nodes, lambda n: (*command, "--rank", n), ENVIRONMENT, LIMIT_SECONDS))


def ddp_rows(folder):
    calibration, trace = Path(folder, "network.yaml"), Path(folder, "ddp.json.gz")
    with shaped_network(max(RANKS)) as nodes:
        print(f"Calibrating gloo across {len(nodes)} namespaces at {RATE}/s, under torchrun.", flush=True)
        calibrate(nodes, calibration)
        print("Recording one process, and training on several.", flush=True)
        record(trace, DDP_MODEL)
        for ranks in RANKS:
            machine = "--calibration", calibration, "--gpus", ranks, "--nodes", ranks
            for (name, bucket_mb), measured in zip(BUCKETS.items(), train(nodes[:ranks]), strict=True):
                predicted = predict("--trace", trace, *machine, "--bucket-mb", bucket_mb)
                yield f"DDP, {ranks} ranks, {name}", predicted, measured, DDP_TARGET


def loader_rows(folder):
    """No calibration is given: its core count would crowd workers that only sleep."""
    print("Recording without workers, and training with each count.", flush=True)
    trace = Path(folder, "loader.json.gz")
    record(trace, LOADER_MODEL)
    times = step_times(python(SCRIPT, *LOADER_MODEL, "--steps", 20, "--workers", *WORKERS))
    for workers, measured in zip(WORKERS, times, strict=True):
        predicted = predict("--trace", trace, "--workers", workers)
        yield f"DataLoader, num_workers={workers}", predicted, measured, LOADER_TARGET


def pipeline_rows(folder):
    """Only decoders can be split by a flag, so the recorded stage is put into the job directly."""
    from benchmarks import reality_pipeline as real

    print("Recording one stage, and training a pipeline of them on two processes.", flush=True)
    record(trace := Path(folder, "stage.json.gz"), ("--layer-ms", real.LAYER_MS, "--width", real.WIDTH))
    with tempfile.TemporaryDirectory() as scratch:
        command = "-m", real.__name__, Path(scratch, "store")
        with subprocess.Popen(
            [sys.executable, *map(str, command), "1"], env=ENVIRONMENT, stdout=subprocess.DEVNULL
        ) as other:
            try:
                times = step_times(python(*command, 0))
            finally:
                other.kill()
    fields = {"strategy": "ddp", "gpus": real.RANKS, "accumulation": real.MICRO_BATCHES}
    job = emulator.predict(trace=trace, **fields).job
    for (schedule, (_, count)), measured in zip(real.SCHEDULES.items(), times, strict=True):
        pipeline = Pipeline((job.workload,) * count * real.RANKS, real.RANKS, schedule)
        yield (
            f"pipeline, {schedule}",
            simulate(replace(job, pipeline=pipeline)).step_seconds,
            measured,
            PIPELINE_TARGET,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=("ddp", "loader", "pipeline"))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Leave the calibration and traces here.")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the namespaces are removed then too
        signal.signal(number, signal.default_int_handler)

    start, results, skipped = time.monotonic(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            results += ddp_rows(folder) if options.only in (None, "ddp") else ()
        except Unavailable as cause:
            skipped.append(f"Skipped DDP across rate-limited namespaces: {cause}.")
        results += loader_rows(folder) if options.only in (None, "loader") else ()
        results += pipeline_rows(folder) if options.only in (None, "pipeline") else ()

    rows = [("", "predicted", "measured", "error", "target", "")]
    for name, predicted, measured, target in results:
        error = predicted / measured - 1
        times = format_seconds(predicted), format_seconds(measured)
        rows.append((name, *times, f"{error:+.1%}", f"{target:.0%}", "MISSED" * (abs(error) > target)))
    took = f"Took {time.monotonic() - start:.0f} s on {os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f}."
    print("", format_table(rows, "lrrrrl"), "", *skipped, took, sep="\n")
    return int(any(row[-1] for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
