"""TF32 is a permission: the libraries may still choose their fp32 kernels."""

import random
from pathlib import Path

import pytest

import emulator
from emulator.hardware.gpus import all_gpus

MODELS = (
    "resnet18",
    "resnext50_32x4d",
    "vgg11",
    "mobilenet_v2",
    "squeezenet1_1",
    "alexnet",
    "gpt2",
    "vit_b_16",
)


def speedup(**fields):
    fp32, tf32 = (emulator.predict(**fields, precision=each).step_seconds for each in ("fp32", "tf32"))
    return fp32 / tf32


@pytest.mark.parametrize("seed", range(40))
def test_tf32_is_never_slower_than_fp32(seed):
    draw = random.Random(seed).choice
    gpus = [each.name for each in all_gpus() if each.tf32_flops]
    fields = {
        "model": draw(MODELS),
        # Where TF32's peak is no higher than fp32's, the transposes cost most and gain least.
        "gpu": draw(gpus if seed % 2 else ["rtx-3090", "rtx-4090", "l40"]),
        "layout": draw(["contiguous", "channels-last"]),
        "batch_per_gpu": draw([1, 8, 64, 256]),
        "strategy": draw(["dp", "ddp", "zero1", "zero2", "fsdp"]),
        "gpus": draw([1, 2, 4]),
    }
    # A library chooses between two nearly equal kernels without a thought for the power limit.
    assert speedup(**fields) >= 0.999, fields


def test_tf32_pays_where_its_peak_is_far_higher():
    assert speedup(model="resnet50", gpu="a100", batch_per_gpu=256, input_on="device") > 1.5


def on_an_h100(**fields):
    return emulator.predict(**{"gpu": "h100", "batch_per_gpu": 128, "input_on": "device"} | fields)


def test_by_default_only_convolutions_use_it():
    """ConvNeXt's step took 195 ms on an H100, since its linear layers ran in fp32."""
    plain, allowed, denied = (
        on_an_h100(model="convnext_tiny", precision=name) for name in (None, "tf32", "fp32")
    )
    assert plain.scenario["precision"] == "default" and plain.step_seconds == pytest.approx(0.195, rel=0.08)
    assert allowed.step_seconds < 0.8 * plain.step_seconds < 0.8 * denied.step_seconds


def test_matmuls_used_it_by_default_before_pytorch_1_12():
    precisions = [
        on_an_h100(model="bert-base", torch_version=version).scenario["precision"]
        for version in ("1.10", "1.12")
    ]
    assert precisions == ["tf32", "fp32"]


def test_a_real_recording_moves_to_amp():
    recording = Path(__file__).parents[1] / "fixtures" / "h100" / "convnext_tiny.json.gz"
    moved = on_an_h100(trace=recording, precision="amp", batch_per_gpu=256)
    assert moved.step_seconds == pytest.approx(0.09915, rel=0.12)
