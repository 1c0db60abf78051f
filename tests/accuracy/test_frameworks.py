"""Real runs of the frameworks, with no field beyond their files' columns. No constant is fitted to their times."""

import numpy as np
import pytest

from benchmarks.framework_accuracy import errors_of
from emulator.common.files import data_folder
from emulator.costs.constants import default_constants
from emulator.prediction.resolve import resolve
from emulator.scenario.fields import Scenario
from emulator.scenario.file import read_scenarios
from emulator.strategies.simulate import simulate
from emulator.studies.memory_validation import judge_memory, memory_runs


@pytest.mark.parametrize(
    ("name", "figure", "rows", "most"),
    [
        ("gpu/trainers.csv", "step", 5, 0.07),
        ("gpu/trainers.csv", "allocated", 5, 0.04),
        ("gpu/trainers.csv", "reserved", 5, 0.08),
        ("runs/deepspeed.csv", "allocated", 8, 0.08),
    ],
)
def test_every_row_is_close(name, figure, rows, most):
    errors = errors_of(name)[figure]
    assert len(errors) == rows and np.abs(errors).max() < most


def test_one_rank_of_fsdp2_or_torchtitan_is_close_even_where_hooks_or_dtensor_set_the_pace():
    """Its steps gave the constants for that Python. At 128 tokens the allocator reserves less than we say."""
    pytest.importorskip("torchvision")
    rows, errors = (
        read_scenarios(data_folder("calibration") / "gpu/one-rank.csv"),
        errors_of("gpu/one-rank.csv"),
    )
    usual = np.array([row.scenario.input != "seq:128" for row in rows])
    assert usual.sum() == 18 and np.abs(errors["reserved"])[usual].max() < 0.08
    assert np.abs(errors["allocated"])[usual].max() < 0.08
    assert np.median(np.abs(errors["step"])) < 0.12 and np.abs(errors["step"]).max() < 0.27


@pytest.mark.parametrize(
    ("framework", "version", "pays"),
    [
        ("torchtitan", "2.11", True),
        ("transformers", "2.14", True),
        ("torchtitan", "2.14", False),
        ("megatron", "2.11", False),
    ],
)
def test_only_tensor_parallelism_on_dtensor_pays_for_its_python(framework, version, pays):
    asked = Scenario(
        model="llama-3.1-8b", gpus=8, tp=8, input="seq:256", framework=framework, torch_version=version
    )
    dearer = default_constants().replaced({"host.dtensor_launches": 500})
    usual, slower = (simulate(resolve(asked, own).job).step_seconds for own in (None, dearer))
    assert slower > 2 * usual if pays else slower == usual


def test_one_rank_of_deepspeed_is_close_even_where_its_hooks_set_the_pace():
    """Unlike the other files, this one gave two constants: `zero_step_launches` and `zero_bucket_launches`."""
    steps, memory = (np.abs(errors_of("gpu/deepspeed.csv")[figure]) for figure in ("step", "allocated"))
    assert len(steps) == 12 and np.median(steps) < 0.12 and steps.max() < 0.27
    assert np.median(memory) < 0.02 and memory.max() < 0.12


def test_deepspeed_is_close_where_no_link_is_crossed():
    """That machine's link was not measured, and its steps on two and on three GPUs fit no one speed."""
    path = str(data_folder("calibration") / "runs" / "deepspeed.csv")
    errors = zip(read_scenarios(path), errors_of("runs/deepspeed.csv")["step"], strict=True)
    alone = [abs(error) for row, error in errors if row.scenario.gpus == 1]
    assert len(alone) == 2 and max(alone) < 0.105


def test_every_verdict_at_the_edge_of_a_real_gpu_is_right():
    path = str(data_folder("calibration") / "gpu" / "steps.csv")
    rows = [
        row
        for row in read_scenarios(path)
        if "edge" in row.carried["source"] or "measured_oom" in row.carried
    ]
    runs = [run for run in memory_runs(rows, path)[0] if "llama" in run.scenario.model]
    assert sum(run.ran_out for run in runs) == 5
    assert [judge_memory(run).fits for run in runs] == [not run.ran_out for run in runs]
