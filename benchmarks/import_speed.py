"""Times our import beside HolisticTraceAnalysis loading the same profiler files.

    python -m venv hta && hta/bin/pip install HolisticTraceAnalysis
    python benchmarks/import_speed.py --hta-python hta/bin/python PROFILE...

Each runs in a fresh process, turn about, and the best of the repeats counts. `load` leaves out starting
Python and importing modules; `process` is all of it. Memory is the process's peak.
Targets: at least 4 times as fast, in at most half the memory.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMED = """
import os, resource, sys, time
{setup}
path, start = sys.argv[1], time.perf_counter()
{load}
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
OURS = TIMED.format(
    setup="from emulator.capture.profiler.importer import import_profile", load="import_profile([path])"
)
THEIRS = TIMED.format(
    setup="from hta.trace_analysis import TraceAnalysis",
    load="TraceAnalysis(trace_files={0: path}, trace_dir=os.path.dirname(path))",
)


def measure(python, code, path):
    """Seconds to load, seconds in all, and peak bytes; None if it failed."""
    start = time.perf_counter()
    done = subprocess.run([python, "-c", code, path], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        return None
    load, peak = map(float, done.stdout.split()[-2:])
    return load, time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("profiles", nargs="*", metavar="PROFILE")
    parser.add_argument("--hta-python")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.profiles and arguments.hta_python):
        print("Skipped: it needs profiler files and --hta-python. See --help.")
        return
    contenders = ((sys.executable, OURS), (os.path.abspath(arguments.hta_python), THEIRS))
    for path in map(os.path.abspath, arguments.profiles):
        rounds = [[measure(*each, path) for each in contenders] for _ in range(arguments.repeats)]
        if failed := [name for name, run in zip(("ours", "HTA"), rounds[0], strict=True) if not run]:
            print(f"{Path(path).name}: {' and '.join(failed)} could not read it")
            continue
        ours, theirs = ([min(each) for each in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True))
        print(
            f"{Path(path).name}: load {ours[0]:.2f} s against {theirs[0]:.2f} ({theirs[0] / ours[0]:.1f}x), "
            f"process {ours[1]:.2f} s against {theirs[1]:.2f} ({theirs[1] / ours[1]:.1f}x), "
            f"memory {ours[2] / 1e6:.0f} MB against {theirs[2] / 1e6:.0f} ({ours[2] / theirs[2]:.0%}); "
            f"load average {os.getloadavg()[0]:.1f}"
        )


if __name__ == "__main__":
    main()
