"""Counts, names, operators and memory against the real models of transformers and peft."""

from itertools import product

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode

from emulator.capture.meta.capture import capture
from emulator.costs.table import table_of
from emulator.models.decoders import counts
from emulator.models.decoders.names import find_decoder
from emulator.models.decoders.spec import Implementation
from emulator.strategies.simulate import peak_memory
from emulator.transforms.recipe import Recipe, prepared
from tests.decoders.small import CONFIGS, DENSE, config_of, decoder_of, flops, listed_trace, real_model
from tests.strategies.jobs import job_of

LENGTH, BATCH = 96, 2
THEIRS = {"flash": "sdpa", "unfused": "eager"}


@pytest.mark.parametrize("name", CONFIGS)
def test_parameters_have_the_real_names_shapes_and_order(name, tmp_path):
    model = real_model(config_of(name))
    model.config.save_pretrained(tmp_path)
    decoder = find_decoder(str(tmp_path), {})
    trace = listed_trace(decoder, Implementation(length=LENGTH))
    assert [(each.name, trace.tensors[each.tensor].shape) for each in trace.parameters] == [
        (path, each.shape) for path, each in model.named_parameters()
    ]
    assert [each.name for each in trace.buffers if "rotary" in each.name] == [
        path for path, _ in model.named_buffers() if "rotary" in path
    ]
    assert {each.path for each in trace.modules if "core_attention" not in each.path} <= dict(
        model.named_modules()
    ).keys()
    assert counts.parameters(decoder) == model.num_parameters()
    assert decoder.warnings == ()


@pytest.mark.parametrize("kind", sorted({name.split()[0] for name in CONFIGS}))
def test_missing_keys_take_the_real_defaults(kind):
    config = {"model_type": kind, "num_hidden_layers": 1}
    assert counts.parameters(decoder_of(config)) == real_model(config).num_parameters()


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        *((name, "all", "all-linear") for name in ("llama", "qwen3", "phi3", "gpt2", "mixtral", "qwen3_moe")),
        ("mistral", "q v", ["q_proj", "v_proj"]),
        ("gemma2", "k o down", ["k_proj", "o_proj", "down_proj"]),
        ("phi3", "q v up", ["qkv_proj", "gate_up_proj"]),
        ("gpt2", "q v", ["c_attn"]),
    ],
)
def test_adapters_count_as_in_peft(name, ours, theirs):
    import peft

    options = peft.LoraConfig(r=4, target_modules=theirs, fan_in_fan_out=name == "gpt2")
    real = peft.get_peft_model(real_model(config_of(name)), options).get_nb_trainable_parameters()[0]
    assert counts.adapter_parameters(decoder_of(config_of(name)), 4, tuple(ours.split())) == real


def work_of(trace, batch, length):
    table = table_of(trace)
    work, moved, _ = table.sizes(batch / trace.batch, length / int(trace.input[4:]))
    return work.sum(), moved.sum(), table.launches.sum(), table.rows, table.module_calls.sum()


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, "flash") for name in DENSE if name != "gemma2"),
        *((name, "unfused") for name in ("llama", "gemma2", "gpt2")),
    ],
)
def test_the_work_is_that_of_a_capture(name, attention):
    """Ours is made at another length and batch, which checks how it scales."""
    config = config_of(name, num_hidden_layers=3)
    ids = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    real = capture(
        real_model(config, attn_implementation=THEIRS[attention]), {"input_ids": ids, "labels": ids}
    )
    ours = listed_trace(decoder_of(config), Implementation(length=64, dtype="fp32", attention=attention))
    (work, moved, *host), (real_work, real_moved, *real_host) = (
        work_of(each, BATCH, LENGTH) for each in (ours, real)
    )
    assert work == pytest.approx(real_work, rel=1e-9)
    assert moved == pytest.approx(real_moved, rel=0.05)
    assert host == pytest.approx(real_host, rel=0.12)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_do_the_real_flops(name):
    model = real_model(config_of(name), "cpu", attn_implementation="eager", experts_implementation="eager")
    ids = torch.arange(LENGTH)[None]
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    ours = listed_trace(decoder_of(config_of(name)), Implementation(length=LENGTH, attention="unfused"))
    assert flops(ours) == pytest.approx(counter.get_total_flops(), rel=1e-9)


class Tracker(MemTracker):
    def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
        """Its hooks only label gradients, and fail on frozen parameters."""
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)


def real_peak(model, autocast=False):
    ids = torch.randint(384, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    tracker = Tracker()
    tracker.track_external(model)
    with tracker:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def our_peak(trace):
    """On a CPU, as the real one is: CUDA's allocator rounds blocks up."""
    job = job_of(trace=trace, batch_per_gpu=BATCH, optimizer="none", strategy="dp", gpus=1, gpu="cpu")
    return peak_memory(job)[0].total


@pytest.mark.parametrize(
    ("name", "attention"), [each for each in product(CONFIGS, THEIRS) if each != ("gemma2", "flash")]
)
def test_peak_memory_is_the_real_one(name, attention):
    """Without dropout, for which a CPU saves floats. Gemma 2 has no fused attention on a CPU."""
    config = config_of(name, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = real_model(config, "cpu", attn_implementation=THEIRS[attention], dtype=torch.bfloat16)
    trace = listed_trace(decoder_of(config), Implementation(length=LENGTH, attention=attention))
    assert our_peak(trace) == pytest.approx(real_peak(model), rel=0.02)


@pytest.mark.parametrize("attention", THEIRS)
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(recompute="full"),
        Recipe(autocast="bf16"),
        Recipe(tuning="lora", lora_targets=("all",)),
        Recipe(tuning="lora", recompute="full"),
    ],
    ids=["recomputed", "autocast", "lora", "lora recomputed"],
)
def test_rewrites_keep_the_real_peak_memory(recipe, attention):
    import peft

    config, full = config_of("llama", num_hidden_layers=3), bool(recipe.autocast)
    dtype = torch.float32 if full else torch.bfloat16
    model = real_model(config, "cpu", attn_implementation=THEIRS[attention], dtype=dtype)
    if recipe.recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.tuning == "lora":
        targets = "all-linear" if "all" in recipe.lora_targets else None
        model = peft.get_peft_model(model, peft.LoraConfig(r=recipe.lora_rank, target_modules=targets))
    implementation = Implementation(length=LENGTH, attention=attention, dtype="fp32" if full else "bf16")
    trace = prepared(listed_trace(decoder_of(config), implementation), recipe)
    assert our_peak(trace) == pytest.approx(real_peak(model, full), rel=0.05)
