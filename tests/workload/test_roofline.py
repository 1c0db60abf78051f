"""The roofline against published kernel times, and the shapes that it reads from a trace."""

import numpy as np
import pytest

from emulator.costs import single
from emulator.costs.constants import FOLDER, Group, constant_entries, default_constants
from emulator.costs.roofline import device_seconds, estimate
from emulator.costs.table import Table
from emulator.hardware.gpus import all_gpus, find_gpu
from emulator.models.builtin import load_builtin
from emulator.trace.schema import Tensor
from emulator.transforms.layout import with_reorders
from emulator.transforms.precision import with_precision
from tests.workload.lone import table_of_one
from tools.device_errors import KernelErrors, RunErrors
from tools.kernel_table import kernel_timings
from tools.published import published

DEVICE = default_constants().device


def tflops(table, gpu):
    return table.sizes(1, 1)[0][0] / device_seconds(table, 1, 1, find_gpu(gpu), False, DEVICE)[0] / 1e12


def matmul(m, n, k, dtype="bf16", count=1):
    factors = Tensor((count, m, k), dtype), Tensor((count, k, n), dtype)
    return table_of_one(
        "matmul", "aten::bmm", 2.0 * count * m * n * k, factors, [Tensor((count, m, n), "bf16")]
    )


def causal_attention(name, batch, heads, tokens, width):
    each = Tensor((batch, heads, tokens, width), "bf16")
    return table_of_one("attention", name, 2.0 * each.elements * tokens, [each] * 3, [each])


@pytest.mark.parametrize(
    ("m", "n", "k", "count"), [(8192, 16, 4096, 1), (16, 4096, 8192, 1), (49, 80, 32, 600)]
)
def test_a_matmuls_shape_is_recovered(m, n, k, count):
    kernels = matmul(m, n, k, count=count).kernels(1, 1)
    assert (kernels.side[0], kernels.depth[0], kernels.spread[0]) == pytest.approx(
        (min(m, n), k, count * m * n)
    )


def test_shapes_follow_the_batch_and_the_sequence():
    trace = load_builtin("gpt2")
    kernels = Table(trace).kernels(1 / trace.batch, 0.5)  # one sample of 512 tokens
    attention = [row for row, each in enumerate(trace.primitives) if each.kind == "attention"]
    assert kernels.depth[attention] == pytest.approx(256) and set(kernels.side[attention]) == {64}
    first = next(row for row, each in enumerate(trace.primitives) if each.kind == "matmul")
    assert (kernels.side[first], kernels.depth[first]) == pytest.approx((512, 768))


@pytest.mark.parametrize(
    ("gpu", "table", "measured"),
    [
        ("a100-80gb", matmul(8192, 12288, 4096), 249.3),
        ("a100-80gb", matmul(512, 768, 3072), 116.4),
        ("a100-80gb", matmul(16, 4096, 4096), 20.3),
        ("h100", matmul(8192, 32, 4096), 81.6),
        ("b200", matmul(8192, 4096, 32), 156.5),
        ("h200", matmul(4096, 65536, 6144), 682.3),
        ("h200", matmul(8192, 8192, 12288, "fp8"), 1125.4),
        ("h200", causal_attention("aten::_scaled_dot_product_flash_attention", 4, 16, 4096, 128), 296.5),
        ("h200", causal_attention("aten::_scaled_dot_product_cudnn_attention", 4, 16, 4096, 128), 613.5),
        ("h100", causal_attention("aten::_scaled_dot_product_flash_attention", 32, 16, 512, 128), 191),
    ],
)
def test_a_traced_kernel_runs_at_its_published_rate(gpu, table, measured):
    assert tflops(table, gpu) == pytest.approx(measured, rel=0.2)


def test_fp8_needs_a_gpu_that_has_it():
    for gpu, low, high in (("h100", 1.6, 2.0), ("a100", 0.99, 1.02)):
        assert (
            low < tflops(matmul(8192, 8192, 8192, "fp8"), gpu) / tflops(matmul(8192, 8192, 8192), gpu) < high
        )


def in_a_decoder(m, n, k, gpu):
    """A matmul's seconds in a decoder's step, and in a loop over that one kernel."""
    own = {name: default_constants().language[name] for name in ("tile_start_seconds", "last_wave_elements")}
    table = matmul(m, n, k)
    return [device_seconds(table, 1, 1, find_gpu(gpu), False, c)[0] for c in (Group(DEVICE | own), DEVICE)]


@pytest.mark.parametrize("gpu", ["a100-80gb", "h100", "rtx-4090"])
@pytest.mark.parametrize("side", range(3))
def test_a_larger_matmul_of_a_decoder_is_never_faster(gpu, side):
    shapes = [[2**power if at == side else 2048 for at in range(3)] for power in range(7, 17)]
    in_a_step, alone = np.transpose([in_a_decoder(*shape, gpu) for shape in shapes])
    assert (np.diff(in_a_step) > 0).all() and (in_a_step > alone).all()


def test_short_sums_and_small_results_lose_most_in_a_decoders_step():
    def loss(*shape, gpu="a100-80gb"):
        in_a_step, alone = in_a_decoder(*shape, gpu)
        return in_a_step / alone - 1

    small_result, short_sum, large = (2048, 2048, 16384), (16384, 16384, 1024), (16384, 16384, 16384)
    assert loss(*large) < 0.03 and min(loss(*small_result), loss(*short_sum)) > 0.1
    assert loss(*small_result, gpu="rtx-4090") < 0.03


def test_the_errors_on_the_kernel_table_stay_down():
    timings = kernel_timings()
    errors = np.abs(KernelErrors(timings)(DEVICE))
    for kind, most in (("matmul", 0.07), ("attention", 0.08), ("copy", 0.03)):
        assert np.median(errors[[each.kind == kind and not each.burst for each in timings]]) < most


def test_a_longer_side_never_takes_less_time_and_nothing_beats_the_datasheet():
    random = np.random.default_rng(0)
    for gpu in all_gpus():
        shape = 2 ** random.uniform(0, 15, 3)
        seconds = estimate(single.matmul(*shape, 2), gpu, False, DEVICE)[0][0]
        assert 2 * shape.prod() / seconds < 1.12 * (gpu.half_flops or gpu.fp32_flops)
        for longer in shape * (1 + np.eye(3) * 0.3):
            assert estimate(single.matmul(*longer, 2), gpu, False, DEVICE)[0][0] > seconds


def test_a_transformer_reads_none_of_cudnns_constants():
    text = (FOLDER / "priors" / "device.yaml").read_text()
    names = [name for name in DEVICE if f"\n{name}:" in text[text.index("# cuDNN") :]]
    changed = default_constants().replaced({f"device.{name}": DEVICE[name] / 2 for name in names}).device
    gpu = find_gpu("h100")
    for model, same in (("gpt2", True), ("resnet18", False)):
        table = Table(with_reorders(with_precision(load_builtin(model), "amp"), gpu))
        times = [device_seconds(table, 1, 1, gpu, False, each).sum() for each in (DEVICE, changed)]
        assert (times[0] == times[1]) == same


def test_no_share_is_above_one_and_no_fit_is_on_a_bound_or_left_to_its_prior():
    for name, entry in constant_entries("device").items():
        assert not entry.unit.startswith("share") or DEVICE[name] <= 1, name
        assert entry.range is None or DEVICE[name] not in entry.range, name
    assert "less than the prior" not in (FOLDER / "fitted" / "device.yaml").read_text()


def test_the_fits_quick_errors_agree_with_the_simulator():
    runs = published("single-gpu")[::120]
    other = default_constants().replaced({"device.winograd_saving": 0.3, "device.transposed_share": 0.5})
    quick = RunErrors.simulated(runs, default_constants())(other.device)
    gaps = np.abs(quick - [run.log_error(other) for run in runs])
    # They differ where the host bounds one part of a step and the device another.
    assert np.median(gaps) < 0.005 and gaps.max() < 0.1
