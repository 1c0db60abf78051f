"""`run` on unmodified scripts."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

import emulator

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_imagenet.py"
PRELUDE = """\
import torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
inputs, labels = torch.ones(128, 4), torch.zeros(128, dtype=torch.int64)
def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.cuda()), labels.to("cuda:0"))
        loss.backward()
        optimizer.step()
        loss.item()
"""


@pytest.fixture
def run(cli, tmp_path):
    def invoke(text, *flags):
        script = tmp_path / "train.py"
        script.write_text(PRELUDE + textwrap.dedent(text))
        return cli("run", *flags, "--", script)

    return invoke


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["time", "actual"])
def test_beside_a_real_gpu_only_actual_mode_uses_it(cli, mode):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outcome = cli("run", "--gpus", 4, "--mode", mode, "--", EXAMPLE, "--samples", 300, "--amp")
    assert (outcome.status, "3 steps" in outcome.out) == (0, True), outcome.err
    assert (torch.cuda.max_memory_allocated() > before) == (mode == "actual")


@pytest.mark.parametrize("mode", ["time", "actual"])
def test_the_imagenet_example(cli, tmp_path, mode):
    checkpoint, timeline = tmp_path / "model.pt", tmp_path / "run.json"
    options = ["--samples", 70, "--batch", 32, "--size", 64, "--width", 2, "--workers", 1, "--amp"]
    flags = ["--gpus", 4, "--link", "nvlink", "--mode", mode, "--timeline", timeline]
    outcome = cli("run", *flags, "--", EXAMPLE, *options, "--checkpoint", checkpoint)
    assert outcome.status == 0, outcome.err
    for each in (
        "epoch 0: loss",
        "8 per GPU, amp",
        "3 steps",
        "loader stalls",
        "replicate",
        "(emulated): peak",
    ):
        assert each in outcome.out
    assert ("mean nothing" in outcome.out) == ("never trained" in outcome.err) == (mode == "time")
    saved = torch.load(checkpoint, weights_only=True)
    assert saved["model"]["module.1.num_batches_tracked"] == (3 if mode == "actual" else 0)
    events = json.loads(timeline.read_text())["traceEvents"]
    assert {"main thread", "GPU 3 compute"} <= {each["args"].get("name") for each in events}


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("train(nn.DataParallel(model).cuda())", {"gpus": 4}),
        ("train(nn.DataParallel(model.to(0), device_ids=[0, 1]))", {"gpus": 2}),
        ("train(model.to(device=torch.device('cuda')))", {"gpus": 1}),
        ("train(nn.Linear(4, 3, device='cuda'))", {"gpus": 1}),
        ("inputs = inputs.pin_memory(); train(model.cuda())", {"gpus": 1, "input_on": "pinned"}),
        (
            "with torch.autocast('cuda', torch.bfloat16): train(model.cuda())",
            {"gpus": 1, "precision": "bf16-mixed"},
        ),
        ("with torch.autocast('cuda'): train(model.cuda())", {"gpus": 1, "precision": "amp"}),
        (
            "model.forward = torch.autocast('cuda')(type(model).forward).__get__(model); train(model.cuda())",
            {"gpus": 1, "precision": "amp"},
        ),
        ("train(torch.compile(model.cuda()))", {"gpus": 1, "compile": "yes"}),
        ("model.cuda().compile(mode='reduce-overhead'); train(model)", {"gpus": 1, "compile": "cuda-graphs"}),
        ("torch.compile(train)(model.cuda())", {"gpus": 1, "compile": "yes"}),
        ("model.half().cuda(); inputs = inputs.half(); train(model)", {"gpus": 1, "precision": "fp16"}),
    ],
)
def test_the_script_decides_what_is_timed(run, wall, text, asked):
    outcome = run(text, "--gpus", 4, "--model", "resnet50", "--json")
    expected = emulator.predict(model="resnet50", global_batch=128, **asked).step_seconds
    assert outcome.json["step_seconds"] == pytest.approx(expected)
    assert wall.now == pytest.approx(3 * expected)


def test_a_torchrun_script_is_rank_zero(run):
    text = """
        import os
        import torch.distributed as dist
        dist.init_process_group("nccl")
        assert (dist.get_world_size(), torch.cuda.device_count()) == (8, 4)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        train(nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[0], bucket_cap_mb=200))
        dist.all_reduce(torch.ones(1, device="cuda"))
        dist.barrier()
    """
    outcome = run(text, "--gpus", 8, "--nodes", 2, "--network", "eth-25g", "--model", "resnet50", "--json")
    assert outcome.status == 0, outcome.err
    expected = emulator.predict(
        model="resnet50", gpus=8, nodes=2, network="eth-25g", batch_per_gpu=128, bucket_mb=200
    )
    assert outcome.json["step_seconds"] == pytest.approx(expected.step_seconds)
    assert outcome.json["samples"] == 3 * 8 * 128
    assert not torch.distributed.is_initialized()


def test_a_wrapped_part_and_a_bare_part_share_the_machine(run):
    report = run("model[0] = nn.DataParallel(model[0]); train(model.cuda())", "--gpus", 2, "--json").json
    assert (report["steps"], report["samples"]) == (3, 3 * 128)
    assert report["phases"]["reduce"] > 0


def test_the_usual_cuda_calls(run):
    expected = emulator.predict(model="resnet50", gpus=4, global_batch=128)
    text = f"""
        assert torch.cuda.is_available() and torch.cuda.device_count() == 4
        assert "A100" in torch.cuda.get_device_name(3) and torch.cuda.get_device_capability() == (8, 0)
        assert torch.cuda.get_device_properties(0).total_memory == {expected.memory_capacity_bytes}
        if hasattr(torch, "accelerator"):
            assert torch.accelerator.current_accelerator().type == "cuda"
            assert torch.accelerator.device_count() == 4
        torch.cuda.manual_seed_all(0)
        model = nn.DataParallel(model).cuda()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("train"):
            train(model)
        end.record()
        torch.cuda.synchronize()
        assert abs(start.elapsed_time(end) - {3e3 * expected.step_seconds}) < 1e-3
        assert tuple(map(torch.cuda.max_memory_allocated, range(4))) == {expected.memory_bytes}
        torch.cuda.reset_peak_memory_stats()
        assert 0 < torch.cuda.max_memory_allocated() < {expected.memory_bytes[0]}
        inputs.cuda().zero_()
        assert inputs.all()
        assert model.cpu().module(inputs).any()
        torch.save(model.state_dict(), __file__ + ".pt")
        model.load_state_dict(torch.load(__file__ + ".pt", map_location="cuda:0"))
    """
    outcome = run(text, "--gpus", 4, "--model", "resnet50")
    assert outcome.status == 0, outcome.err


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("torch.cuda.CUDAGraph()", "torch.cuda.CUDAGraph is not emulated"),
        ("from torch.cuda import memory_snapshot; memory_snapshot()", "torch.cuda.memory_snapshot is not"),
        ("torch.cuda.nccl.all_reduce([])", "torch.cuda.nccl.all_reduce is not"),
        ("inputs.type('torch.cuda.FloatTensor')", "torch.cuda.FloatTensor is not"),
        ("inputs.type(torch.cuda.HalfTensor)", "torch.cuda.HalfTensor is not"),
        pytest.param(
            "torch.Generator(device='cuda')",
            "`torch.Generator(device='cuda')` is not emulated",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="with a real GPU it works"),
        ),
        ("import os; os.environ['LOCAL_RANK']", "Add --strategy ddp"),
        ("torch.distributed.init_process_group('nccl', world_size=8)", "Give --gpus 8"),
        ("from torch.distributed.fsdp import FullyShardedDataParallel as F; F(model)", "--strategy fsdp"),
    ],
)
def test_what_is_not_emulated_is_named(run, text, named):
    outcome = run(text)
    assert outcome.status == 2
    assert named in outcome.err and "train.py, line 13" in outcome.err and "Traceback" not in outcome.err


def everything_patchable():
    owners = [torch, torch.Tensor, torch.cuda, torch.cuda.amp.common, torch.amp.GradScaler, torch.distributed]
    owners += [nn.Module, nn.DataParallel, nn.parallel, nn.parallel.DistributedDataParallel, nn.utils]
    owners += [dataloader.DataLoader, dataloader._BaseDataLoaderIter, torch.multiprocessing]
    hooks = {**optimizers._global_optimizer_pre_hooks, **optimizers._global_optimizer_post_hooks}
    environment = {name: value for name, value in os.environ.items() if "RANK" in name or "WORLD" in name}
    rest = [
        type(torch.cuda),
        torch._C._len_torch_function_stack(),
        hooks,
        environment,
        sys.argv[:],
        os.getcwd(),
    ]
    return [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners], rest


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("", 0, ""),
        ("raise SystemExit(3)", 3, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", 1, "interrupted"),
        ("inputs.cuda(7)", 1, "invalid device ordinal"),
        ("model(torch.ones(9999, 4))", 1, "OutOfMemoryError"),
    ],
)
def test_however_it_ends_there_is_a_report_and_no_patch_is_left(run, ending, status, said):
    before = everything_patchable()
    flags = ["--model", "resnet50", "--strategy", "ddp", "--gpus", 2, "--out-of-memory", "raise"]
    outcome = run(f"import os; os.chdir('..'); train(model.cuda())\n{ending}", *flags)
    assert (outcome.status, said in outcome.err, "3 steps" in outcome.out) == (status, True, True)
    assert everything_patchable() == before


def test_bad_input_is_refused_before_the_script_runs(cli, run, tmp_path):
    for flags in (
        ["--mode", "fast"],
        ["--gpus", 2, "--tp", 2],
        ["--model", "resnet50", "-o", tmp_path / "t.json"],
        ["--link", "nvlnk"],
        ["--timeline", tmp_path / "no" / "t.json"],
    ):
        outcome = run("print('ran')", *flags)
        assert (outcome.status, outcome.out) == (2, "")
    assert run("", "--timeline", tmp_path / "train.py").status == 2
    assert cli("run", "--", tmp_path / "absent.py").status == 2
    assert "No model ran" in run("").out


SPEECH = """
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Conv1d(4, 8, 3), nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 50000))
        def forward(self, features, labels):
            return (self.decoder(labels) + self.encoder(features).mean()).logsumexp(-1).mean()
    model = Speech().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for length in LENGTHS:
        optimizer.zero_grad()
        model(torch.ones(8, 4, 30).cuda(), torch.ones(8, length).long().cuda()).backward()
        optimizer.step()
"""


def test_memory_follows_the_longest_labels_of_a_speech_model(run, tmp_path):
    varied = run(SPEECH.replace("LENGTHS", "(10, 10, 200)"), "--json", "-o", tmp_path / "t.json")
    assert (
        varied.json["memory_bytes"]
        == run(SPEECH.replace("LENGTHS", "(200, 200)"), "--json").json["memory_bytes"]
    )
    assert "the longest may need more memory" in varied.err


@pytest.mark.parametrize(
    "between", ["torch.save({}, io.BytesIO())", "torch.no_grad()(model)(torch.ones(8, 5).long().cuda())"]
)
def test_the_mean_step_leaves_out_checkpoints_and_evaluation(run, between):
    text = f"""
        import io
        from emulator.live import clock
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 3)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for length in range(5, 10):
            optimizer.zero_grad()
            model(torch.ones(8, length).long().cuda()).mean().backward()
            optimizer.step()
            if length == 7:
                clock.time.sleep(10)
                {between}
    """
    report = run(text, "--json").json
    assert report["seconds"] > 10 and report["step_seconds"] < 0.01


@pytest.mark.parametrize("mode", ["time", "actual"])
def test_clipping_in_two_halves_is_not_the_scripts_own_work(run, mode):
    text = """
        class Count(torch.utils._python_dispatch.TorchDispatchMode):
            names = set()
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                self.names.add(func.__name__)
                return func(*args, **(kwargs or {}))
        model.cuda()(inputs.cuda()).sum().backward()
        with Count():
            norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm)
        print("worked", any("norm" in each or "mul" in each for each in Count.names))
        print("norm", round(nn.utils.clip_grad_norm_(model.parameters(), 9).item(), 2))
    """
    out = run(text, "--mode", mode).out
    assert ("worked False\nnorm 0.0" if mode == "time" else "worked True\nnorm 0.5") in out


def test_the_title_names_no_data_set_since_the_script_chooses_it(run):
    text = "inputs = torch.ones(128, 3, 8, 8)\ntrain(nn.Sequential(nn.Conv2d(3, 3, 8), nn.Flatten()).cuda())"
    title = run(text).out.strip().splitlines()[0]
    assert title.endswith("time mode") and "samples" not in title
