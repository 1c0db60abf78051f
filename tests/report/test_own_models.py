"""Python's side of the interface: modules as models, comparisons, and keywords that notebooks know."""

import inspect
import subprocess
import sys

import pytest

import emulator
from emulator.scenario.fields import FIELDS


def test_keywords_are_the_fields():
    for function in (emulator.predict, emulator.sweep, emulator.plan, emulator.Prediction.versus):
        assert set(FIELDS) <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize(
    "first", ["pass", "import emulator.capture", "from emulator import capture", "emulator.capture.__name__"]
)
def test_capture_is_a_function_and_a_package_in_any_order(first):
    code = (
        f"import sys, emulator; {first}; import emulator.capture.profiler.events; from emulator import capture;"
        "assert callable(capture) and capture is emulator.capture and emulator.capture.profiler.events;"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_module_is_a_model():
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    p = emulator.predict(model=net, input=(3, 32, 32), batch_per_gpu=16, gpus=2)
    assert p.parameters == 8 * 27 + 8
    trace = emulator.capture(net, input=(3, 32, 32))
    for same in (
        emulator.predict(model=net, input=torch.zeros(16, 3, 32, 32), gpus=2),
        emulator.predict(trace=trace, batch_per_gpu=16, gpus=2),
        emulator.sweep(model=net, input="3x32x32,3x64x64", batch_per_gpu=16, gpus=2)[0],
    ):
        assert same.step_seconds == pytest.approx(p.step_seconds)
    wider = p.versus(model=torch.nn.Conv2d(3, 16, 3))
    assert wider.second.parameters == 2 * p.parameters and "With Conv2d" in str(wider)
    with pytest.raises(emulator.InputError, match="shape of one sample"):
        emulator.predict(model=net)
    with pytest.raises(emulator.InputError, match="cannot go with a trace"):
        emulator.predict(model=net, trace=trace)


def test_versus_is_the_commands(cli):
    asked = {"gpus": 2, "gpu": "v100", "baseline_ms": 200}
    both = emulator.predict(**asked).versus(batch_per_gpu=64)
    flags = "--gpus 2 --gpu v100 --baseline-ms 200 --versus batch_per_gpu=64"
    assert str(both) + "\n" == cli("predict", *flags.split()).out
    assert both.time_ratio == pytest.approx(both.second.epoch_seconds / both.first.epoch_seconds)
    assert both.time_ratio_low < both.time_ratio < both.time_ratio_high
    assert "batch per GPU 64" in both._repr_html_()


def test_any_two_predictions_compare():
    small, large = emulator.predict(), emulator.predict(model="resnet50", gpus=2)
    assert "With resnet50, 2 GPUs" in str(emulator.versus(small, large))
    for call in (small.versus, lambda: emulator.versus(small, {"gpus": 2}), lambda: small.versus(gpuz=2)):
        with pytest.raises(emulator.InputError):
            call()
