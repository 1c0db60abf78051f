"""The rates that a GPU sustains on large kernels: its datasheet's peaks, times measured efficiencies."""

from __future__ import annotations

from emulator.costs.constants import Group
from emulator.costs.kernels import Floats
from emulator.hardware.gpus import Gpu

_BEFORE_VOLTA = ("kepler", "maxwell", "pascal")
_USUAL_CLOCK_HZ = {
    **{"kepler": 0.875e9, "maxwell": 1.11e9, "pascal": 1.5e9, "volta": 1.5e9, "turing": 1.65e9},
    **{"ampere": 1.7e9, "ada": 2.5e9, "hopper": 1.98e9, "blackwell": 2.6e9},
}
_COMPUTE_CLOCK_HZ = {"pascal": 1.35e9, "ampere": 1.41e9, "blackwell": 2.1e9}


class MeasuredGpu(Gpu, frozen=True):
    """A GPU whose kernels were timed."""

    speeds: tuple[tuple[str, str, float], ...] = ()
    """A kind of kernel, a number format, and the measured rate over the model's."""


def tensor_core_flops(gpu: Gpu, width: int, tf32: bool) -> float | None:
    """The tensor cores' rate for floats of `width` bytes, or None where the ordinary cores do the work."""
    if width == 1:
        return gpu.fp8_flops or gpu.half_flops
    return gpu.half_flops if width == 2 else gpu.tf32_flops if width == 4 and tf32 else None


def has_fp4(gpu: Gpu) -> bool:
    return gpu.generation in ("blackwell", "cdna4")


def number_format(gpu: Gpu, width: int, tf32: bool) -> str:
    """What arithmetic on such floats runs as. Without tensor cores, 16 bits are widened to 32."""
    if width == 8:
        return "fp64"
    if not tensor_core_flops(gpu, width, tf32):
        return "fp32"
    return "tf32" if width == 4 else "fp8" if width == 1 and gpu.fp8_flops else "half"


def is_graphics_chip(gpu: Gpu) -> bool:
    """As against a compute chip, such as the A100: those have HBM, and fast fp64 or far larger tensor cores."""
    compute = gpu.fp64_flops > gpu.fp32_flops / 8 or (gpu.half_flops or 0) > 10 * gpu.fp32_flops
    return not (compute or gpu.generation == "hopper")


def _is_pcie_compute_card(gpu: Gpu) -> bool:
    return not is_graphics_chip(gpu) and (gpu.nvlink is None or gpu.nvlink.form == "pairs")


def has_halved_tensor_cores(gpu: Gpu) -> bool:
    """GeForce cards, the L40 and the H20 are sold at half their chip's rate or less, so power is no limit."""
    return (gpu.half_flops or 0) < gpu.fp32_flops * (5 if gpu.generation == "turing" else 3.5)


def tensor_family(gpu: Gpu) -> str:
    """GPUs of one family reach the same share of their tensor cores' peak."""
    if has_halved_tensor_cores(gpu):
        return "halved"
    if gpu.generation == "blackwell" and is_graphics_chip(gpu):
        return "rtx_blackwell"
    if gpu.generation in (*_BEFORE_VOLTA, "turing"):
        return "volta"
    return "cdna3" if gpu.generation == "cdna4" else gpu.generation


def era(gpu: Gpu) -> str:
    """GPUs of one era get the same kernels from cuDNN. Those of `hopper` are the ones that were measured."""
    if gpu.generation in _BEFORE_VOLTA:
        return "pascal"
    return {"volta": "volta", "turing": "volta", "ampere": "ampere", "ada": "ampere"}.get(
        gpu.generation, "hopper"
    )


def _lanes(gpu: Gpu) -> int:
    """Of fp32, in one multiprocessor."""
    if gpu.generation == "kepler":
        return 192
    narrow = gpu.generation in ("pascal", "ampere") and not is_graphics_chip(gpu)
    return 64 if narrow or gpu.generation in ("volta", "turing", "cdna2") else 128


def clock(gpu: Gpu) -> float:
    """The catalogue lists no clocks, so this is the usual boost of the GPU's generation."""
    usual = _USUAL_CLOCK_HZ.get(gpu.generation, 2e9)
    return usual if is_graphics_chip(gpu) else _COMPUTE_CLOCK_HZ.get(gpu.generation, usual)


def shared_memory_bytes(gpu: Gpu) -> int:
    """What one block can have, roughly."""
    compute_chips = {"ampere": 164, "hopper": 228, "blackwell": 228}
    kib = 48 if era(gpu) == "pascal" else 96
    return 1024 * (kib if is_graphics_chip(gpu) else compute_chips.get(gpu.generation, kib))


def multiprocessors(gpu: Gpu) -> float:
    return gpu.fp32_flops / (2 * _lanes(gpu) * clock(gpu))


def cycle_rate(gpu: Gpu, c: Group) -> float:
    """Cycles a second, summed over the multiprocessors. It bounds kernels that wait on instructions or latency."""
    return multiprocessors(gpu) * clock(gpu) * c.get(f"clocks_{gpu.clocks}", 1.0)


def _fp32_efficiency(gpu: Gpu, c: Group) -> float:
    """Four schedulers issue 128 lanes' worth a cycle, so with that many, every load displaces arithmetic."""
    if gpu.is_cpu or _lanes(gpu) == 64:
        return c["fp32_efficiency"]
    if gpu.generation in _BEFORE_VOLTA:
        return c["kepler_fp32_efficiency" if gpu.generation == "kepler" else "maxwell_fp32_efficiency"]
    return c["graphics_fp32_efficiency" if is_graphics_chip(gpu) else "wide_fp32_efficiency"]


def arithmetic_rate(gpu: Gpu, width: int, tf32: bool, c: Group) -> float:
    """FLOP/s of a large matmul, before the power limit acts."""
    form = number_format(gpu, width, tf32)
    if peak := tensor_core_flops(gpu, width, tf32):
        rate = peak * c[f"{tensor_family(gpu)}_tensor_efficiency"]
        rate *= c.get(f"{form}_share", 1.0) if tensor_family(gpu) != "halved" else 1.0
        rate *= c["pcie_card_share"] if _is_pcie_compute_card(gpu) else 1.0
    elif form == "fp64":
        # Compute chips from the A100 on have tensor cores for fp64, at twice the rate.
        doubled = gpu.generation in ("ampere", "hopper") and gpu.fp64_flops > gpu.fp32_flops / 8
        rate = gpu.fp64_flops * (1 + doubled) * c["fp64_efficiency"]
    else:
        rate = gpu.fp32_flops * _fp32_efficiency(gpu, c)
    return rate * c.get(f"clocks_{gpu.clocks}", 1.0) * measured_speed(gpu, "matmul", form)


def mma_share(gpu: Gpu, c: Group) -> float:
    """Kernels that were written for Ampere's instructions reach only this share of later tensor cores' rate."""
    return c.get(f"{tensor_family(gpu)}_mma_share", 1.0)


def measured_speed(gpu: Gpu, kind: str, form: str = "", otherwise: float = 1.0) -> float:
    """fp8 follows 16 bits."""
    speeds = {speed[:2]: speed[2] for speed in gpu.speeds} if isinstance(gpu, MeasuredGpu) else {}
    return speeds.get((kind, "half" if form == "fp8" else form), otherwise)


def speed_of(gpu: Gpu, kind: str, c: Group, form: str = "") -> float:
    """How fast this GPU runs a kind of kernel, against what its datasheet and the H100's kernels suggest."""
    usual = c.get(f"{era(gpu)}_{kind}_speed", 1.0)
    if (kind, form) == ("simt_convolution", "fp64") and not gpu.is_cpu:
        # A graphics chip's few fp64 units hide every load.
        usual = c["graphics_fp64_conv_speed" if is_graphics_chip(gpu) else "fp64_conv_speed"]
    return measured_speed(gpu, kind, form, usual)


def launch_seconds(gpu: Gpu, c: Group) -> float:
    """The device time of a kernel that does nothing."""
    return (c["kernel_seconds"] + c["gap_seconds"]) / speed_of(gpu, "launch", c)


def stream_rate(gpu: Gpu, constants: Group) -> float:
    """Bytes a second that a plain element-wise kernel moves."""
    if gpu.generation in _BEFORE_VOLTA:
        return gpu.memory_bandwidth * constants["early_streaming_efficiency"]
    # GDDR keeps its ECC bits among the data, where HBM has wires for them. GeForce cards have no ECC.
    ecc = is_graphics_chip(gpu) and gpu.clocks != "above"
    return gpu.memory_bandwidth * constants["ecc_streaming_efficiency" if ecc else "streaming_efficiency"]


def cached_share(moved: Floats, gpu: Gpu, c: Group) -> Floats:
    """What the last kernel wrote is still in the L2 cache, if it fits."""
    share: Floats = 1 / (1 + (moved / (gpu.cache_bytes * c["cache_reach"])) ** 2)
    return share


def memory_seconds(moved: Floats, gpu: Gpu, c: Group) -> Floats:
    return moved * (1 - c["cache_saving"] * cached_share(moved, gpu, c)) / stream_rate(gpu, c)
