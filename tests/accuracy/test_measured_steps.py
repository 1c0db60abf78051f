"""Fails when accuracy on the steps that we measured gets worse. Only their operators and host times are in the fit."""

import numpy as np

import emulator
from emulator.common.files import data_folder
from emulator.models.builtin import builtin_names
from emulator.scenario.file import read_scenarios


def test_the_built_in_models_steps_and_peaks():
    times, peaks, covered = [], [], []
    for row in read_scenarios(data_folder("calibration") / "gpu" / "steps.csv"):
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
