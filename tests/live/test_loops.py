"""Loops of every shape, under both `run -o` and `trace record`. PyTorch's FLOP counter is the oracle."""

import shlex
import textwrap

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import emulator
from emulator.trace.file import read_trace
from tests.capture.models import flops, scaled

PRELUDE = """\
import copy, torch
from torch import nn
from torch.utils.data import DataLoader
device = "cuda" if torch.cuda.is_available() else "cpu"
def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in zip(sizes, sizes[1:]))).to(device)
def update(optimizer, *losses):
    optimizer.zero_grad()
    for each in losses:
        each.backward()
    optimizer.step()
def sgd(*models):
    return torch.optim.SGD([p for each in models for p in each.parameters()], 0.01)
"""
LOOPS = {
    "gan": """
        G, D = mlp(4, 64, 64, 24), mlp(24, 32, 64, 1)
        g, d = sgd(G), sgd(D)
        for x in DataLoader(torch.ones(8 * STEPS, 24), 8):
            d.zero_grad()
            D(x.to(device)).mean().backward()
            fake = G(torch.randn(8, 4, device=device))
            D(fake.detach()).mean().backward()
            d.step()
            update(g, D(fake).mean())
    """,
    "distillation": """
        teacher, student = mlp(24, 128, 8).requires_grad_(False), mlp(24, 16, 8)
        optimizer = sgd(student)
        for x in DataLoader(torch.ones(8 * STEPS, 24), 8):
            target = teacher(x.to(device))
            update(optimizer, (student(x.to(device)) - target).square().mean())
    """,
    "perceptual loss": """
        net, critic = mlp(24, 16, 8), mlp(8, 128, 128).requires_grad_(False)
        optimizer = sgd(net)
        for x in DataLoader(torch.ones(8 * STEPS, 24), 8):
            update(optimizer, critic(net(x.to(device))).mean())
    """,
    "two views": """
        body, head = mlp(24, 64, 64), mlp(64, 64, 8)
        optimizer = sgd(body, head)
        for views in DataLoader([[torch.ones(24)] * 2] * 8 * STEPS, 8):
            one, other = (head(body(each.to(device))) for each in views)
            update(optimizer, (one - other).square().mean())
    """,
    "agent with a target network": """
        q = mlp(24, 64, 4)
        target, optimizer = copy.deepcopy(q), sgd(q)
        for _ in range(STEPS):
            q(torch.ones(1, 24).to(device)).argmax().item()
            states = torch.ones(8, 24).to(device)
            with torch.no_grad():
                values = target(states)
            update(optimizer, (q(states) - values).square().mean())
    """,
}


@pytest.fixture(params=["run", "trace record"])
def traced(request, cli, tmp_path):
    def invoke(text, steps=12):
        script, path = tmp_path / "train.py", tmp_path / "my trace.json"
        script.write_text(f"{PRELUDE}STEPS = {steps}\n{textwrap.dedent(text)}")
        flags = ["--json"] if request.param == "run" else ["--steps", 4]
        outcome = cli(*request.param.split(), "-o", path, *flags, "--", script)
        assert outcome.status == 0, outcome.err
        hint = cli(*shlex.split(outcome.err.rpartition("Next: gpu-emulator ")[2]), "--json").json
        assert (hint["scenario"]["gpus"], hint["scenario"]["gpu"] == "cpu") == (4, False)
        assert any("recorded on a CPU" in each for each in hint["warnings"]) == (request.param != "run")
        return read_trace(path), outcome.json if request.param == "run" else None

    return invoke


def counted(text, steps=1):
    names = {"STEPS": steps}
    with FlopCounterMode(display=False) as counter:
        exec(PRELUDE + textwrap.dedent(text), names)
    models = [each for each in names.values() if isinstance(each, torch.nn.Module)]
    return counter.get_total_flops(), sum(p.numel() for each in models for p in each.parameters())


@pytest.mark.parametrize("name", LOOPS)
def test_the_trace_holds_the_whole_iteration(traced, name):
    trace, report = traced(LOOPS[name])
    assert (flops(trace), trace.parameter_count) == counted(LOOPS[name])
    assert (trace.batch, trace.input, trace.loop.accumulation) == (8, "24", 1)
    assert scaled(trace, 2, 1)[0] == pytest.approx(2 * flops(trace), rel=0.04)
    if report:
        assert (report["steps"], report["samples"]) == (12, 96)
        assert report["prediction"]["step_seconds"] == pytest.approx(report["step_seconds"], rel=0.25)


def test_a_critic_that_steps_more_often_is_in_the_iteration_each_time(traced):
    text = """
        G, D = mlp(4, 64, 24), mlp(24, 32, 1)
        g, d = sgd(G), sgd(D)
        for step in range(STEPS):
            update(d, D(torch.ones(8, 24).to(device)).mean())
            if step % 3 == 2:
                update(g, D(G(torch.ones(8, 4).to(device))).mean())
    """
    assert flops(traced(text, 36)[0]) == counted(text, 3)[0]


def test_a_list_of_images_is_a_batch(traced):
    text = """
        class Detector(nn.Conv2d):
            def forward(self, images, targets):
                padded = images[0].new_zeros(len(images), 3, 15, 15)
                for row, image in zip(padded, images):
                    row[:, : image.shape[1], : image.shape[2]].copy_(image)
                return {"loss": super().forward(padded).mean()}
        model = Detector(3, 8, 3).to(device)
        optimizer = sgd(model)
        for _ in range(STEPS):
            images = [torch.ones(3, 15, 9).to(device), torch.ones(3, 11, 15).to(device)]
            update(optimizer, model(images, [{"boxes": torch.ones(1, 4)}] * 2)["loss"])
    """
    trace, report = traced(text)
    assert (trace.batch, trace.input, flops(trace)) == (2, "3x15x15", counted(text)[0])
    assert scaled(trace, 2, 1)[0] == 2 * flops(trace)
    assert not report or report["samples"] == 24


def test_time_is_for_the_mean_length_and_memory_for_the_longest(traced, tmp_path):
    text = """
        from collections import UserDict
        class Model(nn.Sequential):
            def forward(self, batch):
                return super().forward(batch["ids"])
        model = Model(nn.Embedding(9, 32), nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 9)).to(device)
        optimizer = sgd(model)
        for length in LENGTHS * STEPS:
            update(optimizer, model(UserDict(ids=torch.ones(8, length).long().to(device))).mean())
    """

    def over(*lengths):
        (tmp_path / "my trace.json").unlink(missing_ok=True)
        return traced(text.replace("LENGTHS", str(lengths)), 12 // len(lengths))

    (varied, report), (longest, alone) = over(10, 20, 30, 100), over(100)
    assert (varied.input, flops(varied)) == ("seq:40", pytest.approx(0.4 * flops(longest)))
    assert any("seq:10 to seq:100" in each for each in varied.warnings)
    assert (varied.largest_input_ratio, longest.largest_input_ratio) == (2.5, 1)
    memory = [emulator.predict(trace=each, gpu="a100").peak_memory_bytes for each in (varied, longest)]
    assert memory[0] == pytest.approx(memory[1], rel=0.01)
    assert not report or report["memory_bytes"] == alone["memory_bytes"]
    assert not report or report["prediction"]["scenario"]["input"] == "seq:40"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_costs_one_more_forward_pass(cli, tmp_path, reentrant):
    text = """
        from torch.utils.checkpoint import checkpoint
        class Model(nn.ModuleList):
            def forward(self, ids):
                x = self[0](ids)
                for layer in self[1:]:
                    x = CALL
                return x
        layers = [nn.TransformerEncoderLayer(1024, 8, 4096, 0.0, batch_first=True) for _ in range(2)]
        model = Model([nn.Embedding(9, 1024), *layers]).cuda()
        for length in (1024, 1536):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.ones(8, length).long().cuda()).mean()
            update(sgd(model), loss)
    """

    def report(call):
        (script := tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(text).replace("CALL", call))
        return cli("run", "--json", "--", script).json

    plain, repeated = report("layer(x)"), report(f"checkpoint(layer, x, use_reentrant={reentrant})")
    steps = [each["prediction"]["step_seconds"] for each in (plain, repeated)]
    assert steps[1] / steps[0] == pytest.approx(4 / 3, abs=0.1)
    assert steps[0] == pytest.approx(plain["seconds"] / 2, rel=0.05)  # the mean of the two lengths
    assert repeated["memory_bytes"][0] < plain["memory_bytes"][0]


def test_a_compiled_model_is_traced_eagerly_and_predicted_compiled(cli, tmp_path):
    text = """
        model = mlp(24, 64, 4)
        compiled, optimizer = torch.compile(model), sgd(model)
        for _ in range(STEPS):
            update(optimizer, compiled(torch.ones(8, 24).to(device)).mean())
    """
    (script := tmp_path / "train.py").write_text(f"{PRELUDE}STEPS = 16\n{textwrap.dedent(text)}")
    for command in (["run"], ["trace", "record"]):
        assert cli(*command, "-o", tmp_path / "t.json", "--force", "--", script).status == 0
        kept, eager = (
            emulator.predict(trace=str(tmp_path / "t.json"), gpu="a100", **said)
            for said in ({}, {"compile": "no"})
        )
        assert (kept.scenario["compile"], eager.scenario["compile"]) == ("yes", "no")
        assert kept.step_seconds != eager.step_seconds
        assert flops(read_trace(tmp_path / "t.json")) == counted(text.replace("torch.compile", ""))[0]


@pytest.mark.parametrize(
    "average",
    [
        "e.lerp_(p, 0.1)",
        "e.data.mul_(0.9).add_(p.data, alpha=0.1)",
        "e.data = 0.9 * e.data + 0.1 * p.data",
        "torch._foreach_lerp_([e], [p], 0.1)",
    ],
)
def test_a_moving_average_costs_the_gpu_time_and_memory(cli, tmp_path, average):
    def report(line):
        (script := tmp_path / "train.py").write_text(
            f"{PRELUDE}model = mlp(2048, 2048)\nema, optimizer = copy.deepcopy(model), sgd(model)\n"
            "for _ in range(5):\n  update(optimizer, model(torch.ones(8, 2048).cuda()).mean())\n"
            f"  with torch.no_grad():\n    for e, p in zip(ema.parameters(), model.parameters()): {line}\n"
        )
        return cli("run", "--json", "-o", tmp_path / "t.json", "--force", "--", script).json

    plain, averaged, size = report("pass"), report(average), 4 * 2049 * 2048
    assert averaged["memory_bytes"][0] - plain["memory_bytes"][0] == pytest.approx(size)
    assert averaged["prediction"]["peak_memory_bytes"] == pytest.approx(averaged["memory_bytes"][0], rel=0.01)
    assert averaged["step_seconds"] - plain["step_seconds"] > 2 * size / 2e12  # an A100 moves under 2 TB/s


def test_a_kept_trace_answers_for_other_machines_as_running_the_script_does(cli, tmp_path):
    text = """
        import torch.distributed as dist
        def main(rank, ranks):
            dist.init_process_group("nccl", rank=rank, world_size=ranks)
            net = nn.Sequential(nn.Conv2d(3, 64, 3), nn.SyncBatchNorm(64), nn.Conv2d(64, 512, 3)).cuda(rank)
            model = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
            optimizer = torch.optim.AdamW(model.parameters())
            for step, x in enumerate(DataLoader(torch.ones(8 * 32, 3, 32, 32), 32)):
                model.require_backward_grad_sync = bool(step % 2)
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(x.cuda()).mean()
                loss.backward()
                if step % 2:
                    optimizer.step(), optimizer.zero_grad(), loss.item()
        torch.multiprocessing.spawn(main, (torch.cuda.device_count(),), torch.cuda.device_count())
    """
    script, path = tmp_path / "train.py", tmp_path / "t.json"
    script.write_text(PRELUDE + textwrap.dedent(text))
    assert cli("run", "--gpus", 2, "-o", path, "--", script).status == 0
    assert "--force" in cli("run", "-o", path, "--", script).err
    report = cli("run", "--gpus", 4, "--gpu", "l40s", "--json", "--", script).json
    kept = emulator.predict(trace=str(path), gpus=4, gpu="l40s")
    assert kept.step_seconds == pytest.approx(report["step_seconds"], rel=0.02)
    assert [kept.scenario[name] for name in ("precision", "accumulation", "samples")] == [
        "bf16-mixed",
        2,
        256,
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("pass", "ran on 1 of the 2 GPUs"),
        (
            "x = torch.ones(8, 1024).cuda().requires_grad_(); "
            "torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].norm().backward()",
            "gradient penalty",
        ),
        ("nn.LSTM(4, 4).cuda()(torch.ones(7, 3, 4).cuda())", "take time first"),
        ("model[0].to('cuda:1')", "another GPU than the first"),
        ("optimizer = torch.optim.Adagrad(model.parameters())", "Adagrad is timed as"),
    ],
)
def test_what_is_timed_roughly_or_not_at_all_is_said(cli, tmp_path, line, said):
    (script := tmp_path / "train.py").write_text(
        f"{PRELUDE}torch.distributed.init_process_group('nccl')\nmodel = mlp(1024, 1024)\noptimizer = sgd(model)\n"
        f"for _ in range(2):\n  update(optimizer, model(torch.ones(8, 1024).cuda()).mean())\n  {line}\n"
    )
    assert any(said in each for each in cli("run", "--gpus", 2, "--json", "--", script).json["warnings"])


def ran(cli, tmp_path, text, *flags):
    (script := tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(text))
    return cli("run", *flags, "--json", "-o", tmp_path / "t.json", "--force", "--", script)


WRAPPED = """
    torch.distributed.init_process_group("nccl")
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    model = nn.parallel.DistributedDataParallel(mlp(2048, 2048), OPTIONS)
    optimizer = sgd(model)
    HOOK
    for _ in range(3):
        update(optimizer, model(torch.ones(8, 2048).cuda()).mean())
"""


def test_a_kept_trace_remembers_ddp_and_its_options(cli, tmp_path):
    options = "bucket_cap_mb=5, find_unused_parameters=True, gradient_as_bucket_view=True"
    report = ran(cli, tmp_path, WRAPPED.replace("OPTIONS", options).replace("HOOK", ""), "--gpus", 2).json
    kept = emulator.predict(trace=str(tmp_path / "t.json"), gpus=2)
    names = ("strategy", "bucket_mb", "find_unused", "bucket_view")
    assert [kept.scenario[name] for name in names] == ["ddp", 5, True, True]
    assert kept.step_seconds == pytest.approx(report["prediction"]["step_seconds"], rel=0.02)
    other = emulator.predict(trace=str(tmp_path / "t.json"), gpus=2, strategy="fsdp")
    assert not any("no effect" in warning for warning in other.warnings)


def test_a_hook_that_compresses_halves_the_traffic_and_an_unknown_one_is_refused(cli, tmp_path):
    def outcome(hook):
        text = WRAPPED.replace("OPTIONS", "").replace("HOOK", f"model.register_comm_hook(None, {hook})")
        return ran(cli, tmp_path, text, "--gpus", 2, "--link", "1GB/s")

    whole, half = (outcome(f"default_hooks.{name}_hook").json for name in ("allreduce", "fp16_compress"))
    assert half["phases"]["allreduce"] == pytest.approx(whole["phases"]["allreduce"] / 2, rel=0.05)
    assert "communication hook" in outcome("lambda state, bucket: None").err


def test_the_scripts_own_collectives_take_the_links_time(cli, tmp_path):
    text = """
        torch.distributed.init_process_group("nccl")
        model = mlp(2048, 2048)
        optimizer = sgd(model)
        for _ in range(4):
            model(torch.ones(8, 2048).cuda()).mean().backward()
            torch.distributed.all_reduce(model[0].weight.grad)
            optimizer.step()
    """
    report = ran(cli, tmp_path, text, "--gpus", 4, "--link", "1GB/s").json
    ring = 2 * 3 / 4 * 4 * 2048**2 / 1e9
    assert ring < report["step_seconds"] < 1.3 * ring
    assert not any("ran on" in warning for warning in report["warnings"])


PASSES = {
    "retained": "y.sum().backward(retain_graph=True); y.square().sum().backward()",
    "penalty": "torch.autograd.grad(y.sum(), x, create_graph=True)[0].norm().backward()",
    "penalty and loss": "(torch.autograd.grad(y.sum(), x, create_graph=True)[0].norm() + y.sum()).backward()",
}


@pytest.mark.parametrize("name", PASSES)
def test_further_backward_passes_are_timed_and_kept(cli, tmp_path, name):
    text = """
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(8))).to(device)
        optimizer = sgd(model)
        for _ in range(STEPS):
            x = torch.ones(ROWS, 512, device=device).requires_grad_().clone()
            y = model(x)
            PASSES
            optimizer.step()
    """

    def measured(passes):
        loop = text.replace("PASSES", passes)
        report = ran(cli, tmp_path, loop.replace("STEPS", "2").replace("ROWS", "8192"), "--gpu", "t4").json
        gpu_seconds = report["phases"]["forward"] + report["phases"]["backward"]
        real = counted(loop.replace("ROWS", "2"))[0]
        return gpu_seconds, flops(read_trace(tmp_path / "t.json")), real

    seconds, kept, real = (
        a / b for a, b in zip(measured(PASSES[name]), measured("y.sum().backward()"), strict=True)
    )
    assert kept == pytest.approx(real, rel=0.1)
    assert seconds == pytest.approx(real, rel=0.15)


SWITCHED = """
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)).to(device)
    optimizer = sgd(model)
    torch.backends.cudnn.benchmark = ON
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.ones(8, 3, 8, 8, device=device)).sum().backward()
        if ON:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
"""


@pytest.mark.parametrize("on", [False, True])
def test_the_trace_keeps_the_switches_that_the_script_set(traced, monkeypatch, on):
    monkeypatch.setenv("TORCH_CUDNN_V8_API_DISABLED", str(int(on)))
    trace, report = traced(SWITCHED.replace("ON", str(on)))
    assert trace.precision is None
    answer = emulator.predict(trace=trace, gpu="a100")
    for scenario in (answer.scenario, *([report["prediction"]["scenario"]] if report else ())):
        assert (scenario["clip"], scenario["cudnn_benchmark"], scenario["cudnn_v8"]) == (on, on, not on)
        assert scenario["precision"] == "default"
    assert emulator.predict(trace=trace, gpu="a100", clip=not on).step_seconds != answer.step_seconds
