"""Times each command and its Python twin in a fresh process, on a small and a large input.

This imports little, since Linux counts a parent's memory in its child's peak.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import HERE, IMPORTS, Cost, compile_checkout, process_cost, report_table, verdict

_70B = "--model llama-3.1-70b --gpu h100"
_405B = "--model llama-3.1-405b --gpu h100 --network ib-8x400g"


class Case(NamedTuple):
    name: str
    line: str
    gain: float = 0.0
    """How many times as fast as release 0.1.0 it is to be."""
    over_imports: float = 0.0
    """How many times the bare imports it may take."""
    megabytes: float = math.inf

    def twin(self) -> list[str] | None:
        """Gives the same question as Python's arguments, if the API has a function for it."""
        command, *flags = self.line.split(" --")
        keywords = {
            name.replace("-", "_"): value or True
            for name, _, value in (flag.partition(" ") for flag in flags)
        }
        call = f"import emulator; print(emulator.{command}(**{keywords}))"
        return ["-c", call] if command in ("predict", "sweep", "plan") else None


CASES = (
    Case("`predict`, the default", "predict", over_imports=1.4),
    Case("`predict`, Llama-8B", "predict --model llama-3.1-8b --gpu h100 --gpus 8", over_imports=2),
    Case(
        "`predict --pp 128`",
        f"predict {_405B} --gpus 1024 --framework megatron --tp 8 --pp 128 --global-batch 1024",
        gain=5,
    ),
    Case("`sweep`, 8 points", "sweep --gpus 1,2,4,8 --link pcie3,nvlink"),
    Case(
        "`sweep`, 216 points, 70B",
        f"sweep {_70B},a100,h200 --gpus 32,64,128,256 --network ib-8x400g,ib-8x200g,eth-100g "
        "--seq-len 2048,4096,8192 --batch-per-gpu 1,2",
        gain=8,
        megabytes=250,
    ),
    Case(
        "`sweep --best`, 4 points",
        f"sweep {_70B} --gpus 64,128 --network ib-8x400g,eth-100g --global-batch 512 --best",
        gain=5,
    ),
    Case("`plan`, 8B on 8 GPUs", "plan --model llama-3.1-8b --gpu h100 --gpus 8 --global-batch 64"),
    Case("`plan`, 405B on 1,024", f"plan {_405B} --gpus 1024 --global-batch 2048", gain=8, megabytes=250),
    Case("`schedule`, ResNet-18", "schedule --model resnet18 --strategy ddp --gpus 8 --link pcie4"),
    Case("`schedule`, 70B", f"schedule {_70B} --gpus 64 --network ib-8x400g", gain=5),
    Case("`collective`, 8 GPUs", "collective allreduce --gpus 8 --link nvswitch"),
    Case("`collective`, 16,384", "collective allgather --gpus 16384 --nodes 2048 --network ib-8x400g"),
    Case("`trace show`, ResNet-18", "trace show resnet18"),
    Case("`trace show`, ResNet-152", "trace show resnet152"),
    Case("`validate`, published runs", "validate calibration/runs/ddp.csv"),
    Case("`calibrate --from`", "calibrate --from examples/all_reduce.txt --json"),
    Case("`list models`", "list models"),
)


def command_cost(case: Case, checkout: Path) -> Cost:
    return process_cost(["-m", "emulator", *case.line.split()], checkout)


def release_costs(checkout: Path, kept: Path | None) -> dict[str, Cost]:
    """Times the release's commands, but for those whose figures are kept."""
    costs = json.loads(kept.read_text()) if kept and kept.exists() else {}
    compile_checkout(checkout)
    for case in (case for case in CASES if case.line not in costs):
        costs[case.line] = command_cost(case, checkout)
        if kept:
            kept.write_text(json.dumps(costs))
    return {line: Cost(*cost) for line, cost in costs.items()}


def _shown(cost: Cost | None) -> str:
    return f"{cost.seconds:.2f} ({cost.megabytes:,.0f})" if cost else ""


def _against_target(case: Case, cost: Cost, then: Cost | None) -> str:
    if case.over_imports:
        ratio = cost.seconds / process_cost(IMPORTS).seconds
        return f"{ratio:.1f}× imports, target {case.over_imports}: {verdict(ratio <= case.over_imports)}"
    if not then:
        return ""
    gain = then.seconds / cost.seconds
    met = gain >= case.gain and cost.megabytes < case.megabytes
    return f"{gain:.1f}×" + f", target {case.gain}: {verdict(met)}" * bool(case.gain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", type=Path, help="a checkout of release 0.1.0, to time as well")
    parser.add_argument("--keep", type=Path, help="a file for the release's figures, which are then reused")
    arguments = parser.parse_args()
    release = release_costs(arguments.release.resolve(), arguments.keep) if arguments.release else {}
    compile_checkout(HERE)
    cells = [("", "0.1.0", "command", "from Python", "gain")]
    for case in CASES:
        cost, then, twin = command_cost(case, HERE), release.get(case.line), case.twin()
        figures = then, cost, process_cost(twin) if twin else None
        cells.append((case.name, *map(_shown, figures), _against_target(case, cost, then)))
    report_table("commands", cells, "lrrrl")


if __name__ == "__main__":
    main()
