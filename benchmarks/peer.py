"""Llama-8B under FSDP with 16 micro-batches, beside llm-analysis, which has an environment of its own.

python -m benchmarks.peer PYTHON, where PYTHON can import llm_analysis.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import emulator
from benchmarks.timing import median_seconds, report

FIELDS = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 8, "seq_len": 2048, "accumulation": 16}
SHAPE = {"name": "llama-8b", "num_layers": 32, "n_head": 32, "num_key_value_heads": 8, "hidden_dim": 4096}
SHAPE |= {"expansion_ratio": 3.5, "vocab_size": 128256, "max_seq_len": 8192}
THEIRS = """
import statistics, sys, time
from llm_analysis.analysis import train
times = []
for _ in range(200):
    start = time.process_time()
    train(sys.argv[1], "h100-sxm-80gb", log_level="ERROR", batch_size_per_gpu=1, gradient_accumulation_steps=16,
          seq_len=2048, ds_zero=3, dp_size=8, total_num_gpus=8, total_num_tokens=10**9, mlp_gated_linear_units=True)
    times.append(time.process_time() - start)
print(statistics.median(times))
"""


def their_seconds(python):
    with tempfile.TemporaryDirectory() as folder:
        (shape := Path(folder, "llama-8b.json")).write_text(json.dumps(SHAPE))
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        done = subprocess.run(
            [python, "-c", THEIRS, shape], stdout=subprocess.PIPE, text=True, env=environment, check=True
        )
    return float(done.stdout.split()[-1])


def our_seconds(read, **fields):
    """Each call has a jitter of its own, so that none is answered from an earlier one's simulation."""
    jitters = (0.01 + index * 1e-9 for index in itertools.count())
    return median_seconds(lambda: read(emulator.predict(**FIELDS, **fields, jitter=next(jitters))), 200)


def step_and_memory(prediction):
    return prediction.step_seconds, prediction.peak_memory_bytes


def main():
    theirs, rows = their_seconds(sys.argv[1]), []
    # llm-analysis reduces after every micro-batch. Trainer does not, so three unlike ones must then be played.
    for name, read, fields, most in (
        ("step and memory", step_and_memory, {"sync_each_batch": True}, 6),
        ("the same under no_sync", step_and_memory, {"sync_each_batch": False}, 6),
        ("with intervals", lambda p: p.step_seconds_high, {"sync_each_batch": True}, 15),
    ):
        ours = our_seconds(read, **fields)
        figure = f"{ours / theirs:.0f}× ({ours * 1e3:.1f} against {theirs * 1e3:.2f} ms)"
        rows.append((name, figure, f"at most {most}×", ours <= most * theirs))
    report("peer", rows)


if __name__ == "__main__":
    main()
