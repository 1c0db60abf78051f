"""`collective`: what one collective costs on a machine."""

import click

from emulator.cli.options import Command, FieldOption, Flags, flag_values, option
from emulator.cli.output import Output, warn
from emulator.common.text import choose, plural, printable
from emulator.common.units import KIB, format_bytes, format_seconds, parse_bytes
from emulator.hardware.choice import usual_backend
from emulator.hardware.interconnect import build_interconnect
from emulator.hardware.names import COLLECTIVES, OPERATIONS, bus_factor
from emulator.report.basis import PCIE_HOSTS_DIFFER
from emulator.report.text.table import format_table
from emulator.scenario.cautions import machine_surprises
from emulator.scenario.gpu import DEFAULT_GPU, gpu_named, known_gpu
from emulator.scenario.nodes import in_nodes, nodes_of
from emulator.scenario.parsing import make_scenario
from emulator.scenario.sources import calibration_of

_MACHINE = (
    *("gpu", "gpus", "link", "nodes", "gpus_per_node", "network"),
    *("oversubscription", "nodes_per_switch", "backend", "calibration"),
)
_BASES = {
    "measured": "From the calibration's measurements.",
    "extrapolated": "Derived from the calibration's nearest measurement and the topology.",
    "preset": "From a preset: a typical machine of this kind. `gpu-emulator calibrate` measures yours.",
    "estimated": "From your own figures: latency per hop, plus bytes over bandwidth.",
}


def _sizes(texts: Flags) -> list[int]:
    return list(map(parse_bytes, texts)) or [KIB * 16**step for step in range(6)]


@click.command("collective", cls=Command, params=list(map(FieldOption, _MACHINE)))
@click.argument("op")
@option("--size", "BYTES", "As nccl-tests counts it. Repeatable. [1KiB to 1GiB]", _sizes, multiple=True)
def command(out: Output, op: str, size: list[int], **flags: Flags) -> None:
    """Print what one collective costs.

    OP is allreduce, allgather, reduce-scatter, broadcast, reduce, all-to-all or send (each rank to the
    next), or DataParallel's scatter or gather.

    \b
    Examples:
      gpu-emulator collective allreduce --size 64MiB --gpus 8 --link nvswitch
      gpu-emulator collective broadcast --size 1MiB --size 10MiB --gpu rtx-4090 --gpus 4
      gpu-emulator collective allgather --gpu h100 --gpus 64 --nodes 8 --network ib-8x400g
    """
    op, scenario = choose("collective", op, OPERATIONS), make_scenario(flag_values(flags))
    if op not in COLLECTIVES:  # DataParallel's copies are one process's, so they ask for one node
        scenario = scenario.but(strategy="dp")
    calibration = calibration_of(scenario)
    measured_on = known_gpu(calibration.gpu, calibration) if calibration and not scenario.gpu else None
    gpu = measured_on or gpu_named(scenario.gpu or DEFAULT_GPU, calibration=calibration)
    scenario, assumed = in_nodes(scenario, gpu, calibration)
    nodes = nodes_of(scenario)
    ranks = nodes.everyone.ranks
    backend = scenario.backend or usual_backend(gpu, scenario.link, calibration)
    machine = build_interconnect(gpu, scenario.link, nodes.sizes, scenario.network, backend, calibration)
    records, rows = [], [("size", "time", "bus bandwidth")]
    for count in size:
        seconds = machine.collective_seconds(op, count, nodes.everyone)
        rate = count * bus_factor(op, ranks) / seconds if seconds else 0.0
        records.append({"bytes": count, "seconds": seconds, "bus_bandwidth": rate})
        rows.append((format_bytes(count), format_seconds(seconds), f"{rate / 1e9:,.2f} GB/s"))
    warn([*assumed, *machine_surprises(scenario, gpu)])
    warn(machine.warnings if ranks > 1 else ["One GPU moves nothing. Add --gpus N."])
    title = f"{op} · {ranks:,} × {gpu.label}, {machine.description}"
    if network := machine.network_description:
        title += f" · {plural(len(nodes.sizes), machine.node_noun)}, {network}{nodes.fabric}"
    basis = _BASES[machine.basis_of(op)]
    if machine.basis == "preset" and machine.transport != "nvlink" and not gpu.is_cpu:
        basis += f" {PCIE_HOSTS_DIFFER}"
    out.show(lambda: records, lambda: f"{printable(title)}\n\n{format_table(rows, 'rrr')}\n\n{basis}")
