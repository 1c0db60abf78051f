"""Records examples/train_small.py at two batch sizes, predicts others, and runs it unwatched at those.

    python benchmarks/record_batches.py [--recorded 16 64] [--predicted 32 128] [--rounds 9]

A machine's speed drifts, so each round records and measures afresh, within seconds, in this process.
"""

import argparse
import io
import json
import os
import re
import runpy
import statistics
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = str(ROOT / "examples" / "train_small.py")
STEPS = 15
TARGET = 0.15


def emulator(*arguments):
    from emulator.cli.main import run

    out = io.TextIOWrapper(io.BytesIO())
    with redirect_stdout(out), redirect_stderr(io.StringIO()) as errors:
        status = run([str(each) for each in arguments])
    if status:
        sys.exit(errors.getvalue())
    return out.buffer.getvalue()


def script(batch):
    return [SCRIPT, "--batch", str(batch), "--samples", str((STEPS + 6) * batch), "--epochs", "1"]


def unwatched_seconds(batch):
    with patch.object(sys, "argv", script(batch)), redirect_stdout(io.StringIO()) as out:
        runpy.run_path(SCRIPT, run_name="__main__")
    return float(re.search(r"step ([\d.]+) ms", out.getvalue())[1]) / 1e3


def one_round(recorded, predicted):
    """Per predicted batch size: predicted and measured seconds a step."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json.gz")
        for batch in recorded:
            emulator("trace", "record", "-o", trace, "--add", "--steps", STEPS, "--", *script(batch))
        for batch in predicted:
            measured = unwatched_seconds(batch)
            answer = emulator("predict", "--trace", trace, "--gpus", 1, "--batch-per-gpu", batch, "--json")
            yield batch, json.loads(answer)["step_seconds"], measured


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--recorded", type=int, nargs=2, default=[16, 64])
    parser.add_argument("--predicted", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    sys.path.insert(0, str(ROOT))

    errors = {batch: [] for batch in options.predicted}
    for _ in range(options.rounds):
        for batch, predicted, measured in one_round(options.recorded, options.predicted):
            errors[batch].append(predicted / measured - 1)
            print(f"batch {batch:4}: predicted {predicted * 1e3:6.1f} ms, measured {measured * 1e3:6.1f} ms")
    print(f"Recorded at {options.recorded[0]} and {options.recorded[1]}; load {os.getloadavg()[0]:.1f}")
    for batch, each in errors.items():
        median, spread = statistics.median(map(abs, each)), f"{min(each):+.1%} to {max(each):+.1%}"
        verdict = "met" if median <= TARGET else "MISSED"
        print(f"batch {batch:4}: median error {median:.1%} ({spread}); target of {TARGET:.0%} {verdict}")


if __name__ == "__main__":
    main()
