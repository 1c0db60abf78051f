"""The real transformers, peft, accelerate and lightning, and what scripts do to a process.

Those libraries remember what they learn about the GPUs. So each command runs in a fork of a process that has only
imported them.
"""

import json
import multiprocessing
import os
import signal
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from emulator.cli.main import run
from emulator.trace.file import read_trace

_IMPORTS = [
    *(
        "torch._dynamo",
        "lightning",
        "peft",
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
    ),
    *("emulator.live.script", "emulator.capture.record.script", "emulator.cli.run", __name__),
]


def _command(folder, arguments):
    os.chdir(folder)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.exit(run(arguments))


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)

    def invoke(text, command, *arguments, status=0):
        """Returns stdout, and the trace if one was written."""
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        line = [*command.split(), "--json", "-o", "t.json", "--force", "--", "train.py", *arguments]
        process = context.Process(target=_command, args=(tmp_path, line))
        process.start()
        process.join(300)
        assert process.exitcode == status, (tmp_path / "err").read_text()
        return (
            None if status else (json.loads((tmp_path / "out").read_text()), read_trace(tmp_path / "t.json"))
        )

    return invoke


def arithmetic(trace):
    return sum(each.flops for each in trace.primitives if each.kind == "matmul")


def trained(trace):
    return sum(trace.tensors[each.tensor].elements for each in trace.parameters if each.gradient is not None)


TRAINER = """
    import sys, torch
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    if "lora" in sys.argv:
        model = get_peft_model(model.bfloat16(), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    if "checkpointing" in sys.argv:
        model.gradient_checkpointing_enable({"use_reentrant": "lora" in sys.argv})
    data = [dict.fromkeys(("input_ids", "labels"), torch.ones(16, dtype=torch.long))] * 64
    arguments = TrainingArguments(
        "runs", per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=8, bf16=True,
        use_cpu=not torch.cuda.is_available(), save_strategy="no", report_to=[], disable_tqdm=True,
    )
    Trainer(model=model, train_dataset=data, args=arguments).train()
"""
LAYER, HEAD, TOKENS = 4 * 32 * 32 + 3 * 32 * 64, 32 * 96, 4 * 16


@pytest.mark.parametrize("command", ["run --gpus 2 --strategy ddp", "trace record --steps 2"])
def test_trainer_with_bf16_accumulation_and_checkpointing(launch, command):
    report, trace = launch(TRAINER, command, "checkpointing")
    assert (trace.precision, trace.batch, trace.input, trace.loop.accumulation) == (
        "bf16-mixed",
        4,
        "seq:16",
        2,
    )
    # Recomputation stops before the last product, whose result backward does not need.
    assert arithmetic(trace) == pytest.approx(TOKENS * (8 * LAYER - 2 * 32 * 64 + 6 * HEAD), rel=0.01)
    if command.startswith("run"):
        scenario = report["prediction"]["scenario"]
        assert (report["steps"], report["samples"]) == (8, 8 * 2 * 4 * 2)
        assert (scenario["precision"], scenario["strategy"], scenario["gpus"]) == ("bf16-mixed", "ddp", 2)


@pytest.mark.parametrize("command", ["run", "trace record --steps 2"])
def test_trainer_with_lora_keeps_bf16_weights_and_fp32_adapters(launch, command):
    _, trace = launch(TRAINER, command, "lora", "checkpointing")
    assert trained(trace) == 2 * 2 * 4 * 32
    kinds = {(each.gradient is not None, trace.tensors[each.tensor].dtype) for each in trace.parameters}
    assert (trace.precision, kinds) == ("bf16", {(True, "fp32"), (False, "bf16")})
    assert not any("run once on the CPU" in each for each in trace.warnings)


def test_trainer_under_data_parallel_says_if_it_gets_no_autocast(launch):
    report, trace = launch(TRAINER, "run --gpus 2")
    assert (report["prediction"]["scenario"]["strategy"], report["samples"]) == ("dp", 8 * 2 * 4 * 2)
    assert any("does not turn autocast on" in each for each in report["warnings"]) == (
        trace.precision is None
    )


def test_a_padded_batch_is_rescaled_as_any_other(launch):
    text = (
        TRAINER.partition('    if "lora"')[0]
        + """
    ids, optimizer = torch.ones(2, 16).long().cuda(), torch.optim.AdamW(model.cuda().parameters())
    mask = torch.tensor([[1] * 16, [1] * 15 + [0]]).cuda()
    model(ids, mask, torch.arange(16).expand(2, 16).cuda(), labels=ids).loss.backward(), optimizer.step()
    """
    )
    assert {each.scale for each in launch(text, "run")[1].primitives if each.kind == "attention"} == {(1, 2)}


def test_generation_is_refused_by_name(launch, tmp_path):
    text = TRAINER.partition('    if "lora"')[0] + "    model.cuda().generate(torch.ones(1, 4).long().cuda())"
    launch(text, "run", status=2)
    assert "Generation is not emulated" in (tmp_path / "err").read_text()


ACCELERATE = """
    import torch
    from accelerate import Accelerator
    precision = "fp16" if torch.cuda.is_available() else "no"
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=3)
    model = torch.nn.Linear(24, 8)
    loader = torch.utils.data.DataLoader([{"input": torch.ones(24)}] * 192, 4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.gather(loss).mean().item()
"""


@pytest.mark.parametrize(
    ("command", "precision"), [("run --gpus 4 --strategy ddp", "amp"), ("trace record --steps 2", None)]
)
def test_accelerate(launch, command, precision):
    report, trace = launch(ACCELERATE, command)
    assert (trace.precision, trace.batch, trace.loop.accumulation) == (precision, 4, 3)
    assert (arithmetic(trace), trace.loop.optimizer, trace.loop.samples) == (4 * 4 * 24 * 8, "adam", 192)
    assert not precision or (report["steps"], report["samples"]) == (4, 192)


LIGHTNING = """
    import lightning, sys, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = torch.nn.Linear(24, 8), "manual" not in sys.argv
        def training_step(self, batch, index):
            loss = self.net(batch[0]).mean()
            self.log("loss", loss, sync_dist=True)
            if not self.automatic_optimization:
                self.optimizers().zero_grad(), self.manual_backward(loss), self.optimizers().step()
            return loss
        def validation_step(self, batch, index):
            self.net(batch[0])
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    data = [torch.utils.data.DataLoader([(torch.ones(24), 0)] * count, 4) for count in (64, 16)]
    model = Model()
    before = model.net.weight.clone()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    lightning.Trainer(max_epochs=1, precision="bf16-mixed", **quiet).fit(model, *data)
    assert torch.equal(model.net.weight, before), "time mode must not run the optimizer"
"""


@pytest.mark.parametrize(
    ("command", "style"),
    [("run --gpus 4", "automatic"), ("run --gpus 4", "manual"), ("trace record --steps 2", "")],
)
def test_lightning(launch, command, style):
    report, trace = launch(LIGHTNING, command, style)
    assert (trace.precision, trace.batch, arithmetic(trace)) == ("bf16-mixed", 4, 4 * 4 * 24 * 8)
    if style:
        scenario = report["prediction"]["scenario"]
        assert (scenario["strategy"], scenario["gpus"], report["steps"], report["samples"]) == (
            "ddp",
            4,
            4,
            64,
        )
        assert report["phases"]["allreduce"] > 0


UNTIDY = """
    import os, pathlib, subprocess, sys, time, torch
    os.system("echo from a shell; sleep 300 & echo $! >> children")
    stubborn = subprocess.Popen(["sleep", "300"], start_new_session=True)
    with open("children", "a") as file:
        print(stubborn.pid, file=file)
    print("from Python", file=sys.__stdout__)
    model = torch.nn.Linear(4, 2).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(20):
        model(torch.ones(4, 4)).sum().backward(), optimizer.step()
        if step == 1:
            exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("command", "ending", "status"),
    [
        ("run", "pass", 0),
        ("trace record", "pass", 0),
        ("trace record", "1 / 0", 2),
        ("run", "os.kill(os.getpid(), 15); time.sleep(9)", 1),
        ("run", "time.sleep(1); os.kill(os.getpid(), 9)", -signal.SIGKILL),
    ],
)
def test_stdout_holds_only_json_and_no_process_is_left(launch, tmp_path, command, ending, status):
    launch(UNTIDY, command, ending, status=status)
    assert "from a shell" in (tmp_path / "err").read_text()

    def running():
        children = map(int, Path(tmp_path, "children").read_text().split())
        states = [
            p.info["status"] for pid in children for p in psutil.process_iter(["status"]) if p.pid == pid
        ]
        return [each for each in states if each != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 20 * (status < 0)  # after SIGKILL, the guard has yet to notice
    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running()
