import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.common.files import data_folder
from emulator.hardware.calibration import Calibration, Card, MeasuredDevice
from emulator.hardware.gpus import all_gpus, find_gpu, gpu_of


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        ("Tesla V100-DGXS-16GB", "v100-dgxs"),
        ("Tesla V100-DGXS-32GB", "v100-dgxs-32gb"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("Tesla V100-SXM3-32GB", "v100-sxm3"),
        ("Tesla V100S-PCIE-32GB", "v100s"),
        ("Tesla P100-PCIE-12GB", "p100-pcie-12gb"),
        ("Tesla M40 24GB", "m40-24gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100-PG509-200", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GeForce RTX 3080 Ti", "rtx-3080-ti"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
        ("NVIDIA A10G", "a10g"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144g"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA A800 80GB PCIe", "a800-pcie"),
        ("NVIDIA GeForce RTX 4060 Ti 16GB", "rtx-4060-ti-16gb"),
        ("NVIDIA RTX PRO 5000 Blackwell", "rtx-pro-5000"),
        (" Titan_RTX ", "titan-rtx"),
    ],
)
def test_what_nvidia_smi_prints(printed, name):
    assert find_gpu(printed).name == name


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 3070 Ti",
        "RTX 3080 12GB",
        "RTX 6000",
        "A100-SXM4-40GB MIG 3g.20gb",
        "AMD Radeon Graphics",
        "",
    ],
)
def test_a_relative_is_never_taken_for_the_card(name):
    with pytest.raises(InputError):
        find_gpu(name)


def test_a_misspelling_gets_the_nearest_name():
    with pytest.raises(InputError, match="Did you mean 'rtx-4090'"):
        find_gpu("rtx-4009")


def test_every_gpu_of_the_published_runs_is_known():
    for path in (data_folder("calibration") / "runs").glob("*.csv"):
        for name in {row["gpu"] for row in csv.DictReader(path.read_text().splitlines())}:
            assert ("pcie" in name.lower()) == ("pcie" in find_gpu(name).name)


def test_the_catalogue_is_whole_and_plausible():
    text = (data_folder("calibration") / "gpus.yaml").read_text()
    assert len({gpu.name for gpu in all_gpus()}) == text.count("\n- ")
    for gpu in all_gpus():
        assert find_gpu(gpu.name) == gpu == find_gpu(gpu.label)
        assert gpu.fp64_flops <= gpu.fp32_flops <= (gpu.tf32_flops or gpu.fp32_flops)
        assert gpu.fp32_flops <= (gpu.half_flops or gpu.fp32_flops)
        has_fp8 = gpu.generation in ("ada", "hopper", "blackwell", "cdna3", "cdna4")
        assert gpu.fp8_flops == (pytest.approx(2 * gpu.half_flops, rel=0.02) if has_fp8 else None)
        assert gpu.source != "general knowledge" or gpu.unchecked == ("all",)


def test_a_users_own_gpu(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("name: Mine\ngeneration: Ada\nfp32_tflops: 20\nmemory_gib: 8\nmemory_gb_per_s: 300\n")
    gpu = find_gpu(str(path))
    assert (gpu.label, gpu.fp32_flops, gpu.memory_bytes, gpu.usual_link) == (
        "Mine",
        2e13,
        2**33,
        "pcie4-nop2p",
    )
    assert find_gpu(gpu.name) == gpu
    path.write_text(path.read_text() + "half_tflop: 80\n")
    with pytest.raises(InputError, match=r"line 6.*half_tflops"):
        find_gpu(str(path))


@given(st.text() | st.lists(st.sampled_from(["a100", "0gb", "80GB", "-", " ", "pcie", ".yaml"])).map("".join))
def test_any_name_gives_a_gpu_or_our_error(name):
    try:
        assert find_gpu(name) in all_gpus()
    except InputError as error:
        assert error.message


def test_an_unknown_card_is_described_by_its_calibration():
    device = MeasuredDevice(matmul_flops={"fp32": 3e13, "fp16": 9e13}, memory_bandwidth=5e11)
    measured = Calibration(gpu="Some New GPU", card=Card("ada", 20 * 2**30), device=device)
    gpu = gpu_of(measured)
    assert (gpu.label, gpu.memory_bytes, gpu.bf16, gpu.tf32_flops) == ("Some New GPU", 20 * 2**30, True, None)
    assert 3e13 < gpu.fp32_flops < 5e13 and gpu.half_flops == pytest.approx(3 * gpu.fp32_flops)
    assert gpu_of(replace(measured, gpu="NVIDIA L4")) == find_gpu("l4")
    assert gpu_of(replace(measured, device=MeasuredDevice())) is gpu_of(Calibration()) is None
