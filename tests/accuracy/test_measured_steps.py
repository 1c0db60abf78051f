"""Fails when accuracy on the steps that we measured gets worse. Only their operators and host times are in the fit."""

import numpy as np
import pytest

import emulator
from emulator.common.files import data_folder
from emulator.costs.constants import default_constants
from emulator.models.builtin import builtin_names
from emulator.scenario.file import read_scenarios
from tools.fit_kernels import Estimates
from tools.kernel_table import step_timings

MEASURED = data_folder("calibration") / "gpu"


def test_the_built_in_models_steps_and_peaks():
    times, peaks, covered = [], [], []
    for row in read_scenarios(MEASURED / "steps.csv"):
        if row.scenario.model.removeprefix("torchvision:") in builtin_names():
            answer = emulator.predict(
                **{name: value for name, value in vars(row.scenario).items() if value is not None}
            )
            measured = float(row.carried["measured_ms"]) / 1e3
            if float(row.carried.get("measured_busy_ms", 0)) / 1e3 > 0.85 * measured:
                times.append(abs(answer.step_seconds / measured - 1))
            peaks.append(
                abs(answer.peak_memory_bytes / 2**20 / float(row.carried["measured_memory_mib"]) - 1)
            )
            covered.append(answer.step_seconds_low < measured < answer.step_seconds_high)
    assert len(times) > 30 and np.median(times) < 0.035 and np.percentile(times, 90) < 0.08
    assert np.median(peaks) < 0.005 and np.percentile(peaks, 90) < 0.02
    assert np.mean(covered) > 0.9


@pytest.mark.parametrize(
    ("run", "operator", "within"),
    [
        ("efficientnet_v2_s.1", "aten::native_batch_norm", 0.15),
        ("efficientnet_v2_s.1", "aten::_conv_depthwise2d", 0.18),
        ("inception_v3.1", "aten::avg_pool2d", 0.25),
        ("deberta-v3-base.0", "aten::scatter_add_", 0.45),  # its two calls differ threefold by their indices
        ("deberta-v3-base.0", "aten::gather", 0.18),
        ("ddpm-unet.1", "aten::_efficient_attention", 0.18),
        ("resnext50-nhwc.0", "aten::cudnn_convolution", 0.18),
        ("r3d_18.1", "aten::convolution_backward", 0.18),
    ],
)
def test_the_rarer_kernels_take_what_they_took_on_a_gpu(run, operator, within):
    timings = [timing for timing in step_timings() if timing.run == f"h200-b {run}"]
    counts = np.array([timing.weight * timing.kind.startswith(operator) for timing in timings])
    ours = Estimates(timings)(default_constants().device) @ counts
    assert ours == pytest.approx([timing.seconds for timing in timings] @ counts, rel=within)


def test_recomputation_slows_a_launch_bound_step_as_it_did_on_a_gpu():
    rows = {row.carried["source"]: row for row in read_scenarios(MEASURED / "steps.csv")}
    pair = rows["llama8b-bare.0"], rows["llama8b-bare.1"]
    plain, recomputed = (emulator.predict(**row.scenario.given()).step_seconds for row in pair)
    real_plain, real_recomputed = (float(row.carried["measured_ms"]) for row in pair)
    assert recomputed / plain == pytest.approx(real_recomputed / real_plain, rel=0.08)


def test_muon_takes_what_it_took_on_a_gpu():
    row = next(row for row in read_scenarios(MEASURED / "steps.csv") if row.scenario.optimizer == "muon")
    ours = emulator.predict(**row.scenario.given()).phases["optimizer"].busy_seconds
    assert ours * 1e3 == pytest.approx(float(row.carried["measured_device_ms"].split()[2]), rel=0.12)
