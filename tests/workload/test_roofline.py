"""The roofline against measured and published kernel times, and the shapes that it reads from a trace."""

import numpy as np
import pytest
import torch

from emulator.costs import single
from emulator.costs.constants import Constants, constant_entries, default_constants
from emulator.costs.roofline import running_seconds
from emulator.costs.routines import is_contiguous, is_strided
from emulator.costs.software import CURRENT, Software
from emulator.costs.table import Table
from emulator.hardware.gpus import all_gpus, find_gpu
from emulator.models.builtin import load_builtin
from emulator.trace.schema import Convolution, Tensor
from tools.device_errors import RunErrors
from tools.fit_kernels import Estimates
from tools.kernel_table import published_timings, step_timings, sweep_timings
from tools.published import published

DEVICE = default_constants().device
SDPA = "aten::scaled_dot_product_attention"


def seconds(calls, gpu="h100", precision=None, software=CURRENT):
    gpu = find_gpu(gpu) if isinstance(gpu, str) else gpu
    return np.sum(
        running_seconds(single.kernels_of(calls), np.ones(len(calls)), gpu, precision, software, DEVICE)
    )


def attention(name, *shape, causal=True, masked=False):
    return single.attention(name, *[Tensor(shape, "bf16")] * 3, causal, masked)


def batch_norm_backward(*shape, layout="contiguous"):
    images = Tensor(shape, "fp16", layout=layout)
    return [
        single.call(
            "aten::cudnn_batch_norm_backward", "normalization", [images, images, Tensor(shape[1:2])], [images]
        )
    ]


@pytest.mark.parametrize(
    ("m", "n", "k", "count"), [(8192, 16, 4096, 1), (16, 4096, 8192, 1), (49, 80, 32, 600)]
)
def test_a_matmuls_shape_is_recovered(m, n, k, count):
    kernels = single.kernels_of(
        [single.product(Tensor((count, m, k)), Tensor((count, k, n)), Tensor((count, m, n)), k)]
    )
    assert (kernels.side[0], kernels.depth[0], kernels.spread[0]) == pytest.approx(
        (min(m, n), k, count * m * n)
    )


def test_shapes_follow_the_batch_and_the_sequence():
    trace = load_builtin("bert-base")
    kernels = Table(trace).kernels(1 / trace.batch, 128 / int(trace.input.removeprefix("seq:")))
    rows = [row for row, primitive in enumerate(trace.primitives) if primitive.kind == "attention"]
    assert kernels.depth[rows] == pytest.approx(128) and set(kernels.side[rows]) == {64}
    first = next(row for row, primitive in enumerate(trace.primitives) if primitive.kind == "matmul")
    assert (kernels.side[first], kernels.depth[first]) == pytest.approx((128, 768))


@pytest.mark.parametrize(
    ("gpu", "call", "tflops"),
    [
        ("a100-80gb", single.matmul(8192, 12288, 4096, "bf16"), 249.3),
        ("a100-80gb", single.matmul(16, 4096, 4096, "bf16"), 20.3),
        ("h100", single.matmul(8192, 32, 4096, "bf16"), 81.6),
        ("h200", single.matmul(4096, 65536, 6144, "bf16"), 682.3),
        ("h200", single.matmul(8192, 8192, 12288, "fp8"), 1125.4),
        ("h200", attention("flash_attention", 4, 16, 4096, 128)[0], 296.5),
        ("h200", attention("cudnn_attention", 4, 16, 4096, 128)[0], 613.5),
        ("h100", attention("flash_attention", 32, 16, 512, 128)[0], 191),
    ],
)
def test_a_kernel_runs_at_its_published_rate(gpu, call, tflops):
    assert call.fields["flops"] / seconds([call], gpu) / 1e12 == pytest.approx(tflops, rel=0.2)


@pytest.mark.parametrize(
    ("calls", "micros"),
    [
        (batch_norm_backward(256, 16, 112, 112), 4347),
        (batch_norm_backward(128, 896, 28, 28), 448),
        (batch_norm_backward(256, 64, 112, 112, layout="channels-last"), 697),
        ([single.matmul(16384, 50257, 768, "bf16")], 13243),
        (
            single.square_convolution(
                Convolution(384, 384, (7, 7), 1, 384), 128, 14, "fp32", "channels-last"
            )[1:],
            3671,
        ),
        (
            single.square_convolution(Convolution(96, 96, (3, 3), 2, 96), 256, 112, "fp16", "contiguous")[1:],
            6318,
        ),
        (single.square_convolution(Convolution(64, 64, (3, 3)), 128, 224, "fp16", "contiguous")[:1], 2576),
        (attention(SDPA, 8, 12, 4096, 64, causal=False)[:1], 865),
        (attention(SDPA, 8, 12, 4096, 64, causal=False, masked=True)[:1], 1492),
    ],
)
def test_the_slow_kernels_take_what_they_took_on_an_h100(calls, micros):
    assert seconds(calls) * 1e6 == pytest.approx(micros, rel=0.25)


def test_bandwidth_speeds_up_only_what_memory_bounds():
    """The same operators took 0.71 and 0.97 times as long on the H200."""
    heads = Tensor((4, 32, 2048, 64), "bf16")
    dense, strided = (
        [single.call("aten::mul", "elementwise", [heads] * 2, [heads], strided=flag)]
        for flag in (False, True)
    )
    assert seconds(dense, "h200") / seconds(dense) == pytest.approx(0.71, abs=0.05)
    assert seconds(strided, "h200") / seconds(strided) == pytest.approx(0.97, abs=0.05)


def test_tensor_cores_that_never_rest_run_slower():
    product, stream = single.matmul(8192, 8192, 8192, "bf16"), single.elementwise(2**31)
    for gpu, least, most in (("h100", 1.05, 1.2), ("rtx-4090", 0.999, 1.001)):
        between_others = seconds([product, stream], gpu) - seconds([stream], gpu)
        assert least < seconds([product], gpu) / between_others < most


def test_pytorch_picks_attentions_back_end_by_gpu_version_and_mask():
    def time(name, gpu, minor, masked=False):
        return seconds(
            attention(name, 4, 32, 4096, 128, causal=False, masked=masked), gpu, software=Software((2, minor))
        )

    assert (
        time(SDPA, "h100", 11)
        == time("cudnn_attention", "h100", 11)
        < 0.7 * time("flash_attention", "h100", 11)
    )
    assert time(SDPA, "h100", 6) == time("flash_attention", "h100", 6)
    assert time(SDPA, "a100", 11) == time("flash_attention", "a100", 11)
    assert time(SDPA, "a100", 11, masked=True) == time("aten::_efficient_attention", "a100", 11, masked=True)


def test_fp8_needs_a_gpu_that_has_it():
    for gpu, low, high in (("h100", 1.4, 2.0), ("a100", 0.99, 1.02)):
        half, fp8 = (seconds([single.matmul(8192, 8192, 8192, dtype)], gpu) for dtype in ("bf16", "fp8"))
        assert low < half / fp8 < high


@pytest.mark.parametrize("seed", range(60))
def test_strides_are_judged_as_tensor_iterator_does(seed):
    random = np.random.default_rng(seed)
    source = torch.empty(4, 6, 8).permute(*random.permutation(3).tolist())
    other = [source, source.contiguous(), source[:1], source.clone()[:, :, :2].sum(2, keepdim=True)][seed % 4]
    # The operands can be walked as one flat array exactly if their elements lie at the same offsets.
    offsets = [
        torch.arange(1000).as_strided(t.shape, t.stride()) for t in torch.broadcast_tensors(source, other)
    ]
    assert is_strided([source.shape, other.shape], [source.stride(), other.stride()]) != torch.equal(*offsets)
    assert is_contiguous(source.shape, source.stride()) == source.is_contiguous()


def test_the_errors_on_the_kernel_tables_stay_down():
    timings = [timing for timing in (*published_timings(), *sweep_timings()) if not timing.burst]
    errors = np.abs(np.log(Estimates(timings)(DEVICE) / [timing.seconds for timing in timings]))
    limits = {
        "published": {"matmul": 0.08, "attention": 0.12, "copy": 0.04},
        "sweep": {"matmul": 0.1, "attention": 0.17, "experts": 0.1, "convolution": 0.25},
    }
    for origin, kinds in limits.items():
        for kind, most in kinds.items():
            assert (
                np.median(errors[[(timing.origin, timing.kind) == (origin, kind) for timing in timings]])
                < most
            ), kind


def test_a_real_steps_operators_sum_to_its_kernels_time():
    timings = [timing for timing in step_timings() if timing.phase != "optimizer"]
    runs = np.unique([timing.run for timing in timings], return_inverse=True)[1]
    counts, measured = np.transpose([(timing.weight, timing.seconds) for timing in timings])
    errors = np.abs(
        np.bincount(runs, Estimates(timings)(DEVICE) * counts) / np.bincount(runs, measured * counts) - 1
    )
    assert np.median(errors) < 0.02 and np.percentile(errors, 90) < 0.07


def test_a_longer_side_never_takes_less_time_and_nothing_beats_the_datasheet():
    random = np.random.default_rng(0)
    for gpu in all_gpus():
        shape = 8 * np.ceil(2 ** random.uniform(0, 12, 3)).astype(int)
        own = seconds([single.matmul(*shape.tolist(), "fp16")], gpu)
        assert 2 * shape.prod() / own < 1.12 * (gpu.half_flops or gpu.fp32_flops)
        for longer in shape * (1 + np.eye(3, dtype=int)):
            assert seconds([single.matmul(*longer.tolist(), "fp16")], gpu) > own


def test_no_share_is_above_one():
    for group in Constants.__struct_fields__:
        for name, entry in constant_entries(group).items():
            if entry.unit == "share" or name.endswith(("_share", "_efficiency")):
                assert max([getattr(default_constants(), group)[name], *(entry.range or ())]) <= 1, name


def test_the_fits_quick_errors_agree_with_the_simulator():
    runs = published("single-gpu")[::120]
    other = default_constants().replaced(
        {"device.early_winograd_saving": 0.4, "device.transpose_cycles": 0.6}
    )
    quick = RunErrors.simulated(runs, default_constants())(other.device)
    gaps = np.abs(quick - [run.log_error(other) for run in runs])
    # They differ where the host bounds one part of a step and the device another.
    assert np.median(gaps) < 0.005 and gaps.max() < 0.1
