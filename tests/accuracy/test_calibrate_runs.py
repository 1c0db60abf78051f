"""`calibrate --runs` on a planted machine, whose runs are simulated with a link that we choose."""

import pytest

import emulator
from emulator.calibrate.runs import calibrate_from_runs
from emulator.hardware.calibration import Adjust, Calibration, write_calibration

MACHINE = {"gpu": "rtx-a6000", "link": "pcie4", "strategy": "ddp", "batch_per_gpu": 16}


def planted(bandwidth):
    return Calibration(gpu="rtx-a6000", link="pcie4", adjust=Adjust(link_bandwidth=bandwidth))


def runs_file(tmp_path, bandwidth, cases, factor=1.0):
    lines = ["model,gpus,baseline_ms,measured_ms," + ",".join(MACHINE)]
    for model, gpus in cases:
        alone = emulator.predict(model=model, **MACHINE).step_seconds * 1e3
        step = emulator.predict(
            model=model, gpus=gpus, calibration=planted(bandwidth), **MACHINE
        ).step_seconds
        lines.append(",".join(map(str, [model, gpus, alone, step * 1e3 * factor, *MACHINE.values()])))
    (path := tmp_path / "runs.csv").write_text("\n".join(lines))
    return path


def test_a_slow_link_is_recovered_and_carries_over_to_another_model(tmp_path):
    cases = [("vgg16", 2), ("vgg16", 4), ("resnet50", 4), ("alexnet", 2)]
    calibration, warnings = calibrate_from_runs(runs_file(tmp_path, 0.2, cases))
    assert calibration.adjust.link_bandwidth == pytest.approx(0.2, rel=0.1)
    assert "x4 or x8 slots" in warnings[0]
    write_calibration(calibration, path := tmp_path / "box.yaml")
    fitted, true = (
        emulator.predict(model="vit_b_16", gpus=4, calibration=each, **MACHINE)
        for each in (path, planted(0.2))
    )
    assert fitted.step_seconds == pytest.approx(true.step_seconds, rel=0.08)


def test_two_runs_that_hide_the_link_do_not_move_it(tmp_path):
    path = runs_file(tmp_path, 1.0, [("squeezenet1_0", 2), ("squeezenet1_1", 2)], factor=1.02)
    calibration, warnings = calibrate_from_runs(path)
    assert 0.7 < calibration.adjust.link_bandwidth < 1.3 and not warnings


def test_runs_of_several_machines_are_refused(tmp_path):
    (path := tmp_path / "runs.csv").write_text("machine,gpus,measured_ms\na,2,70\nb,2,80\n")
    with pytest.raises(emulator.InputError, match="2 machines"):
        calibrate_from_runs(path)
