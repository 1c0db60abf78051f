"""Imports a 1 GB profiler file, and reports the peak memory and whether a progress bar was drawn.

    python benchmarks/import_large.py [PROFILE]

The file is PROFILE's events repeated, shifted in time; by default, those of a made-up DDP loop.
"""

import argparse
import contextlib
import gzip
import json
import os
import pty
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIZE = 10**9


def write_large(source, target):
    if source:
        content = Path(source).read_bytes()
        document = json.loads(gzip.decompress(content) if source.endswith(".gz") else content)
    else:
        sys.path.insert(0, str(ROOT))
        from tests.profiler.synthetic import Loop

        document = Loop(layers=200, world_size=2).document()
    events = document.pop("traceEvents")
    spans = [each for each in events if each.get("ph") == "X"]
    period = max(each["ts"] + each["dur"] for each in spans) - min(each["ts"] for each in spans) + 1000
    linked = [each["args"] for each in events if "correlation" in each.get("args", {})]
    ids = max((each["correlation"] for each in linked), default=0) + 1
    with open(target, "w") as file:
        file.write(json.dumps({**document, "traceEvents": events})[:-2])
        while file.tell() < SIZE:
            for each in events:
                each["ts"] = each.get("ts", 0) + period
            for each in linked:
                each["correlation"] += ids
            file.write(", " + json.dumps(events)[1:-1])
        file.write("]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?")
    parser.add_argument("--write", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        return write_large(arguments.profile, arguments.write)
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.json")
        # In a process of its own: a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--write", large], check=True)
        terminal, far_end = pty.openpty()
        command = [sys.executable, "-m", "emulator", "trace", "import", large, "-o", Path(folder, "out.json")]
        start, drawn = time.perf_counter(), b""
        child = subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=far_end, env=os.environ | {"TERM": "xterm"}
        )
        os.close(far_end)
        with contextlib.suppress(OSError):  # how Linux reports that the far end has closed
            while chunk := os.read(terminal, 65536):
                drawn += chunk
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(drawn.decode(errors="replace")[-2000:])
        steps = json.loads(Path(folder, "out.json").read_text())["measurements"][0]["steps"]
        peak, shown = usage.ru_maxrss * 1024, len(set(re.findall(rb"(\d+)%", drawn)))
        print(
            f"{large.stat().st_size / 1e9:.2f} GB, {steps} steps: {time.perf_counter() - start:.1f} s, "
            f"peak {peak / 1e6:.0f} MB (target: under 1000), progress bar showed {shown} values; "
            f"load {os.getloadavg()[0]:.1f}"
        )
    return int(peak >= SIZE or not shown)


if __name__ == "__main__":
    sys.exit(main())
