"""The calibration: what a machine charges for moving bytes and running Python. A stored format."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins
from msgspec.structs import replace

from emulator.common.documents import Document, Key, dump_yaml, read_yaml
from emulator.common.errors import InputError
from emulator.common.files import PathLike, write_file
from emulator.common.text import fold
from emulator.hardware.names import MAX_GPUS, Generation, Lanes, check_link, check_network

FORMAT = "gpu-emulator-calibration"
VERSION = 1
MAX_POINTS = 4096
COSTS_EDITION = "2"
"""A fit to past runs corrects one edition of the costs. Raise this when the costs are rebuilt."""

Seconds = Annotated[float, Meta(ge=1e-12, le=1e7)]
Rate = Annotated[float, Meta(ge=1, le=1e20)]
Factor = Annotated[float, Meta(ge=1e-6, le=1e6)]
Share = Annotated[float, Meta(ge=1e-3, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Size = Annotated[int, Meta(ge=1, le=2**50)]
Count = Annotated[int, Meta(ge=1, le=MAX_GPUS)]
Backend = Literal["nccl", "gloo"]
RatedPrecision = Literal["fp32", "tf32", "amp", "fp16", "bf16", "fp64"]
Form = Literal["pcie", "pairs", "cube-mesh", "mesh", "switch", "xgmi"]
P2pLevel = Literal["LOC", "NVL", "PIX", "PXB", "PHB", "SYS"]
Operation = Literal[
    "allreduce",
    "allgather",
    "reduce-scatter",
    "broadcast",
    "reduce",
    "all-to-all",
    "send",  # from one rank to another, while every other rank does the same
    "scatter",  # DataParallel's serial copies from GPU 0, not NCCL's scatter
    "gather",
    "scatter-pinned",  # from the host to every GPU
    "scatter-pageable",
    "copy-pinned",  # from the host to one GPU
    "copy-pageable",
    "copy-peer",  # from GPU 0 to GPU 1
]


class CalibrationPart(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of a calibration. `msgspec.structs.replace` makes a changed copy."""


class Sample(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The median time at one size. `spread` is the interquartile range over the median; 0 if unknown."""

    bytes: Size
    seconds: Seconds
    spread: Amount = 0.0


class Curve(CalibrationPart, frozen=True):
    """The cost of one operation on one set of GPUs: straight lines through (`bytes`, `seconds`)."""

    op: Operation
    gpus: Count
    bytes: Annotated[tuple[Size, ...], Meta(min_length=1, max_length=MAX_POINTS)]
    seconds: tuple[Seconds, ...]
    nodes: Count = 1
    backend: Backend = "nccl"
    samples: Annotated[tuple[Sample, ...], Meta(max_length=MAX_POINTS)] = ()
    median_error: Amount | None = None
    """This is the error of a fit to every other size, on the sizes between."""
    worst_error: Amount | None = None
    source: str = ""


class Topology(CalibrationPart, frozen=True):
    """How a node's GPUs are joined. Whatever is left out follows from the link's name and the GPU."""

    gpus: Count | None = None
    form: Form | None = None
    nvlink_generation: Annotated[int, Meta(ge=1, le=9)] | None = None
    nvlink_bandwidth: Rate | None = None
    pcie_generation: Annotated[int, Meta(ge=3, le=5)] | None = None
    pcie_bandwidth: Rate | None = None
    """A pinned copy's rate, which scales the presets where no collective was measured."""
    p2p: bool | None = None
    """Whether the driver grants peer access over PCIe. NCCL uses it only on short paths."""
    paths: Annotated[tuple[str, ...], Meta(max_length=256)] = ()
    """A row per GPU of the codes that `nvidia-smi topo -m` prints: `X NV12 SYS SYS`."""
    peer_bandwidth: tuple[tuple[Amount, ...], ...] = ()
    """Bytes a second of a lone copy from row to column; 0 where it was not measured."""
    peer_latency: tuple[tuple[Amount, ...], ...] = ()
    pcie_lanes: Lanes | None = None
    nccl_p2p_level: P2pLevel | None = None
    """The longest path on which NCCL may use P2P, if NCCL_P2P_LEVEL or NCCL_P2P_DISABLE (LOC) set it."""
    amd_host: bool = False


class Card(CalibrationPart, frozen=True):
    """What the driver says of a GPU that the catalogue lacks. Its rates are in `MeasuredDevice`."""

    generation: Generation
    memory_bytes: Size
    cache_bytes: Size | None = None


class NetworkModel(CalibrationPart, frozen=True):
    """How a kind of network behaves at any line rate."""

    start_seconds: Seconds
    """Paid once by every collective that leaves a node."""
    hop_seconds: Seconds
    """One hop of a small message."""
    ring_hop_seconds: Seconds
    """What a ring at full bandwidth adds to each hop."""
    efficiency: Share
    """Payload over line rate."""
    tree_share: Share
    """The share of that rate which a tree reaches."""
    pipeline_fill: Factor
    """Filling the pipeline takes this times sqrt(latency x wire time)."""
    host_bandwidth: Rate | None = None
    """The rate at which a node's CPUs push bytes through sockets; None for RDMA."""


class MeasuredHost(CalibrationPart, frozen=True):
    launch_seconds: Seconds | None = None
    """Host time of one small eager element-wise op."""
    clone_seconds: Seconds | None = None
    """What `replicate` takes for each module and replica."""
    thread_seconds: Seconds | None = None
    """What it takes to start and join one thread."""
    gil_handoff_seconds: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Extra time per op when threads contend for the GIL."""
    cpu_cores: Count | None = None
    plan_seconds: Annotated[float, Meta(ge=0, le=10)] | None = None
    """What a new thread pays to plan one convolution, which cuDNN's cache would have spared an old one."""


class MeasuredDevice(CalibrationPart, frozen=True):
    matmul_flops: dict[RatedPrecision, Rate] = {}
    convolution_flops: dict[RatedPrecision, Rate] = {}
    memory_bandwidth: Rate | None = None
    overlap_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None
    """The share of the compute rate that is lost while an allreduce runs."""
    jitter: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The standard deviation of compute time between GPUs and steps, as a share."""
    speed: Factor | None = None
    """A factor on the estimated compute rate."""
    network_overlap_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None
    """`overlap_slowdown` for traffic between nodes, if that differs."""
    kernel_seconds: dict[str, Annotated[float, Meta(ge=1e-7, le=1e3)]] = {}
    """The keys are the names in costs/probed.py, which has the kernels' shapes."""


class Adjust(CalibrationPart, frozen=True):
    """Factors on the link and network that the calibration was made for. Bandwidth 2 is twice as fast."""

    link_bandwidth: Factor = 1.0
    link_latency: Factor = 1.0
    network_bandwidth: Factor = 1.0
    network_latency: Factor = 1.0
    link_crowding: Factor = 1.0
    """A further factor on the link's bandwidth for each doubling of a collective's GPUs, from 2 up to 8."""
    network_crowding: Factor = 1.0
    """The same on the network's, for each doubling of the GPUs in a node, from 1 up to 8."""
    node_crowding: Factor = 1.0
    """The same for each doubling of a collective's nodes, from 2 up to 16: its slowest flow sets its pace."""


class Check(CalibrationPart, frozen=True):
    """One training step that the calibration was not fitted on."""

    devices: Count
    strategy: str
    predicted_seconds: Seconds
    measured_seconds: Seconds


class Calibration(CalibrationPart, frozen=True, eq=False):
    """Every part is optional: what was not measured comes from the presets."""

    format: str = FORMAT
    version: int = VERSION
    date: str = ""
    gpu: str | None = None
    link: str | None = None
    network: str | None = None
    versions: dict[str, str] = {}
    notes: tuple[str, ...] = ()
    runs: Annotated[int, Meta(ge=0, le=10**9)] = 0
    run_error: Annotated[float, Meta(ge=0, le=10)] = 0.0
    """What the fit left unexplained of those runs: the root mean square of the log errors."""
    adjust: Adjust = Adjust()
    host: MeasuredHost = MeasuredHost()
    device: MeasuredDevice = MeasuredDevice()
    topology: Topology = Topology()
    network_model: NetworkModel | None = None
    checks: tuple[Check, ...] = ()
    curves: Annotated[tuple[Curve, ...], Meta(max_length=MAX_POINTS)] = ()
    card: Card | None = None

    @property
    def is_outdated(self) -> bool:
        """Tells whether `calibrate --runs` fitted it to other costs than today's."""
        is_fitted = bool(self.runs) and "gpu-emulator" in self.versions
        return is_fitted and self.versions.get("costs") != COSTS_EDITION


UNCALIBRATED = Calibration()


def read_calibration(path: PathLike) -> Calibration:
    document = read_yaml(path)
    entries = document.data.items() if isinstance(document.data, dict) else ()
    if not any(fold(key) == "format" and fold(value) == fold(FORMAT) for key, value in entries):
        raise InputError(
            f"is not a calibration: it lacks the line `format: {FORMAT}`. "
            "Make one with `calibrate`, or from another tool's output with `calibrate --from`.",
            str(path),
        )
    document.check_format("calibration", VERSION)
    return _checked(document)


def write_calibration(calibration: Calibration, path: PathLike, overwrite: bool = False) -> None:
    """Refuses a calibration that could not be read back."""
    entries = {key: value for key, value in to_builtins(calibration).items() if value not in ({}, ())}
    _checked(Document(entries, str(path)))
    write_file(path, dump_yaml({"format": FORMAT, "version": VERSION, **entries}), overwrite)


def _checked(document: Document) -> Calibration:
    calibration = document.convert(Calibration)

    def refuse(message: str, *path: Key) -> InputError:
        return InputError(message, document.where(*path))

    for key, check in (("link", check_link), ("network", check_network)):
        try:
            if (name := getattr(calibration, key)) is not None:
                calibration = replace(calibration, **{key: check(name)})
        except InputError as error:
            raise refuse(error.message, key) from None
    for path, figure, low, high, unit in _hardware_figures(calibration):
        if figure and not low <= figure <= high:
            raise refuse(f"{figure:g} is not plausible for {path[1]}, which is in {unit}. Convert it.", *path)
    seen = set()
    for index, curve in enumerate(calibration.curves):
        key_of_curve = curve.op, curve.gpus, curve.nodes, curve.backend
        if fault := "repeats an earlier one. Keep one" if key_of_curve in seen else _fault(curve):
            raise refuse(f"this {curve.op} curve {fault}.", "curves", index)
        seen.add(key_of_curve)
    for key in ("paths", "peer_bandwidth", "peer_latency"):
        rows = getattr(calibration.topology, key)
        if any(len(row.split() if key == "paths" else row) != len(rows) for row in rows):
            raise refuse(f"{key} must have a row and a column for each GPU.", "topology", key)
    return calibration


def _hardware_figures(calibration: Calibration) -> Iterator[tuple[tuple[str, ...], Any, float, float, str]]:
    """Yields the figures that people copy from a datasheet, with a range that no figure in GB or µs falls in."""
    for section, key, low, high, unit in (
        ("card", "memory_bytes", 2**24, 2**44, "bytes"),
        ("card", "cache_bytes", 2**14, 2**34, "bytes"),
        ("device", "memory_bandwidth", 1e6, 1e15, "bytes a second"),
        ("topology", "nvlink_bandwidth", 1e6, 1e15, "bytes a second"),
        ("topology", "pcie_bandwidth", 1e6, 1e15, "bytes a second"),
        ("host", "launch_seconds", 0, 0.1, "seconds"),
    ):
        yield (section, key), getattr(getattr(calibration, section), key, None), low, high, unit
    for key in ("matmul_flops", "convolution_flops"):
        for precision, rate in getattr(calibration.device, key).items():
            yield ("device", key, precision), rate, 1e5, 1e18, "FLOP/s"


def _fault(curve: Curve) -> str | None:
    if len(curve.bytes) != len(curve.seconds):
        return "needs one entry of `seconds` for each of `bytes`"
    if any(a >= b for a, b in pairwise(curve.bytes)) or any(a > b for a, b in pairwise(curve.seconds)):
        return "must rise: put `bytes` in order, with `seconds` that never fall"
    if curve.nodes > curve.gpus:
        return "has more nodes than GPUs. `gpus` is the total over all nodes"
    if curve.gpus < 2 and not curve.op.startswith(("copy-", "scatter-")):
        return "needs at least 2 GPUs"
    return None
