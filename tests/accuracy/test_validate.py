import pytest

import emulator

HEADER = "machine,model,gpu,link,gpus,strategy,batch_per_gpu,baseline_ms,samples,measured_ms,measured_epoch\n"
FIELDS = {"model": "resnet50", "gpu": "v100", "link": "pcie3", "strategy": "ddp", "batch_per_gpu": 32}


def runs_file(tmp_path, rows):
    (path := tmp_path / "runs.csv").write_text(HEADER + "".join(f"{row}\n" for row in rows))
    return path


def test_errors_and_naive_predictors_match_a_hand_calculation(tmp_path, cli):
    step = emulator.predict(**FIELDS, gpus=2, baseline_ms=100).step_seconds
    errors = [-0.2, -0.001, 0.002, 0.003, 0.5]
    path = runs_file(
        tmp_path, [f"box,resnet50,v100,pcie3,2,ddp,32,100,,{step * 1e3 / (1 + e)}," for e in errors]
    )
    result = cli("validate", path, "--json").json
    score = result["machines"]["box"]
    assert (score["median_error"], score["bias"], score["coverage"]) == pytest.approx((0.003, 0.002, 0.6))
    assert score["p90_error"] == pytest.approx(0.2 + 0.6 * 0.3)
    assert result["worst"][0]["where"].endswith("line 6")
    ring = 0.1 + 25_557_032 * 4 / 15.75e9
    for key, naive in (("no_overhead_error", 0.1), ("ring_error", ring)):
        assert score[key] == pytest.approx(
            sorted(abs(naive * (1 + e) / step - 1) for e in errors)[2], rel=1e-4
        )


def test_an_epoch_is_compared_with_an_epoch_and_bad_rows_are_reported(tmp_path, cli):
    epoch = emulator.predict(**FIELDS, gpus=4, samples=5000).epoch_seconds
    rows = [f"box,resnet50,v100,pcie3,4,ddp,32,,5000,,{epoch / 1.1}s", "box,resnet50,v100,pcie3,4,ddp,32,,,,"]
    outcome = cli("validate", runs_file(tmp_path, rows), "--json", "--plot", tmp_path / "errors.png")
    assert outcome.status == 2 and "line 3: has no measurement" in outcome.err
    assert outcome.json["overall"]["bias"] == pytest.approx(0.1)
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_without_measurements_says_which_column_it_needs(tmp_path, cli):
    (path := tmp_path / "s.csv").write_text("gpus\n2\n")
    outcome = cli("validate", path)
    assert outcome.status == 2 and "measured_ms" in outcome.err
