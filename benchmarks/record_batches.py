"""Records examples/train_small.py at two batch sizes, predicts others, and runs it unwatched at those.

    python benchmarks/record_batches.py [--recorded 16 64] [--predicted 32 128] [--rounds 5]

A machine's speed drifts, so each round records and measures afresh, and the median error is reported.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "examples" / "train_small.py"
STEPS = 30
TARGET = 0.15


def python(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment, check=True, capture_output=True, text=True
    ).stdout


def script(batch):
    return SCRIPT, "--batch", batch, "--samples", 2 * STEPS * batch, "--epochs", 1


def one_round(recorded, predicted):
    """Per predicted batch size: predicted and measured seconds a step."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json.gz")
        for batch in recorded:
            python(
                "-m",
                "emulator",
                "trace",
                "record",
                "-o",
                trace,
                "--add",
                "--steps",
                STEPS,
                "--",
                *script(batch),
            )
        for batch in predicted:
            measured = float(re.search(r"step ([\d.]+) ms", python(*script(batch)))[1]) / 1e3
            answer = python(
                "-m", "emulator", "predict", "--trace", trace, "--gpus", 1, "--batch-per-gpu", batch, "--json"
            )
            yield batch, json.loads(answer)["step_seconds"], measured


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--recorded", type=int, nargs=2, default=[16, 64])
    parser.add_argument("--predicted", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    errors = {batch: [] for batch in options.predicted}
    for _ in range(options.rounds):
        for batch, predicted, measured in one_round(options.recorded, options.predicted):
            errors[batch].append(predicted / measured - 1)
            print(
                f"batch {batch:4}: predicted {predicted * 1e3:6.1f} ms, measured {measured * 1e3:6.1f} ms",
                flush=True,
            )
    print(
        f"Recorded at {options.recorded[0]} and {options.recorded[1]}; load average {os.getloadavg()[0]:.1f}"
    )
    for batch, each in errors.items():
        median = statistics.median(map(abs, each))
        spread = f"{min(each):+.1%} to {max(each):+.1%}"
        verdict = "met" if median <= TARGET else "MISSED"
        print(f"batch {batch:4}: median error {median:.1%} ({spread}); {TARGET:.0%} {verdict}")


if __name__ == "__main__":
    main()
