"""Made-up output in the layouts of the tools that `calibrate --from` reads."""

# redop, root, whether the count is per rank, and the bus factor, as nccl-tests' sources have them.
_TESTS = {
    "allreduce": ("sum", -1, False, lambda n: 2 * (n - 1) / n),
    "allgather": ("none", -1, True, lambda n: (n - 1) / n),
    "alltoall": ("none", -1, True, lambda n: (n - 1) / n),
    "reduce-scatter": ("sum", -1, True, lambda n: (n - 1) / n),
    "broadcast": ("none", 0, False, lambda n: 1),
    "reduce": ("sum", 0, False, lambda n: 1),
    "sendrecv": ("sum", -1, False, lambda n: 1),
}


def sweep(
    op="allreduce", gpus=4, nodes=1, devices=True, checked=True, old=False, gpu="NVIDIA L40S", rate=5e9
):
    """Every size takes 20 us plus its bytes over `rate`."""
    redop, root, split, factor = _TESTS[op]
    lines = [f"# nThread 1 nGpus {gpus // nodes} minBytes 1024 maxBytes 268435456 step: 4(factor)"] * devices
    for rank in range(gpus * devices):
        lines.append(
            f"#  Rank {rank:2} Group  0 Pid 77 on host{rank * nodes // gpus} device {rank} [0000:1{rank % 8}:00] {gpu}"
        )
    columns = {"redop": redop, "root": root}
    if old:
        columns = {key: value for key, value in columns.items() if value not in ("none", -1)}
    lines.append(
        f"#  size  count  type  {'  '.join(columns)}  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong"
    )
    for size in (4**power for power in range(5, 15)):
        seconds = 20e-6 + size / rate
        half = f"{seconds * 1e6:9.2f} {size / seconds / 1e9:7.2f} {size / seconds / 1e9 * factor(gpus):7.2f}"
        checks = ("0" if checked else "N/A", "0" if checked and op not in ("alltoall", "sendrecv") else "N/A")
        count = size // 4 // (gpus if split else 1)
        start = "  ".join(map(str, ["", size, count, "float", *columns.values()]))
        lines.append(f"{start} {half} {checks[0]:>4} {half} {checks[1]:>4}")
    return "\n".join(lines) + "\n"


TOPOLOGY = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity
GPU0\t X \tNV4\tSYS\tSYS\tPHB\t0-7
GPU1\tNV4\t X \tSYS\tSYS\tPHB\t0-7
GPU2\tSYS\tSYS\t X \tNV4\tSYS\t8-15
GPU3\tSYS\tSYS\tNV4\t X \tSYS\t8-15
"""

P2P = """\
Device: 0, NVIDIA L40S, pciBusID: 1, pciDeviceID: 0, pciDomainID:0
P2P Connectivity Matrix
     D\\D     0     1
     0       1     0
     1       0     1
Unidirectional P2P=Enabled Bandwidth (P2P Writes) Matrix (GB/s)
   D\\D     0      1
     0 600.00   8.00
     1   9.00 600.00
"""

BANDWIDTH = """\
 Device 0: NVIDIA L40S
 Host to Device Bandwidth, 1 Device(s)
 PINNED Memory Transfers
   Transfer Size (Bytes)\tBandwidth(MB/s)
   33554432\t\t\t11000.0
"""

NVBANDWIDTH = """\
Running host_to_device_memcpy_ce.
memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)
          0         1
0     25.00     25.00
"""

NVBANDWIDTH_JSON = """\
{
  "nvbandwidth": {
    "GPU Device list": ["0: NVIDIA L4 (00000000:01:00): (box)", "1: NVIDIA L4 (00000000:02:00): (box)"],
    "testcases": [
      {"bandwidth_matrix": [["24.5", "24.5"]], "name": "host_to_device_memcpy_ce"},
      {"bandwidth_matrix": [["N/A", "21"], ["22", "N/A"]], "name": "device_to_device_memcpy_write_ce"},
      {"name": "device_to_device_memcpy_read_ce", "status": "Waived"}
    ]
  }
}
"""


def topology(count, code):
    """`code` gives the entry for two GPUs."""
    gpus = range(count)
    rows = [[f"GPU{i}", *("X" if i == j else code(i, j) for j in gpus)] for i in gpus]
    return "".join("\t".join(row) + "\n" for row in [["", *(f"GPU{i}" for i in gpus)], *rows])


def p2p_matrix(count, rate, title="Unidirectional P2P=Enabled Bandwidth (P2P Writes)"):
    gpus = range(count)
    rows = [f"{i:6} " + " ".join(f"{900 if i == j else rate(i, j):6.2f}" for j in gpus) for i in gpus]
    return "\n".join([f"{title} Matrix (GB/s)", "   D\\D " + " ".join(f"{i:6}" for i in gpus), *rows, ""])
