"""No field is lost on its way into a launch and back, and no key that costs time or memory is passed over."""

import shlex
from dataclasses import replace

import pytest

from emulator.launch.files import read_launch
from emulator.launch.writer import write_launch
from emulator.scenario.defaults import complete
from emulator.scenario.fields import BASELINE, FIELDS, flag
from emulator.scenario.parsing import make_scenario
from emulator.studies.launches import with_launch_fields

BASE = {"model": "qwen3-0.6b", "layers": 4, "tied": False, "gpu": "h100", "gpus": 8, "seq_len": 256}
BASE |= {"batch_per_gpu": 1, "accumulation": 4}
EXPERTS, LORA = {"experts": 8, "top_k": 2, "ep": 2}, {"tuning": "lora"}
NODES, LOADER = {"gpus": 16, "network": "ib-8x400g"}, {"loader_ms_per_sample": 2, "workers": 1}
CHANGES = {  # by field: its other value, and what that needs beside it
    **{"model": ("qwen3-4b", {}), "seq_len": (512, {}), "precision": ("amp", {}), "compile": ("yes", {})},
    **{"batch_per_gpu": (2, {}), "accumulation": (8, {}), "torch_version": ("2.8", {})},
    **{"tuning": ("qlora", {}), "lora_rank": (4, LORA), "lora_targets": ("all", LORA)},
    **{"lora_dropout": (0.1, LORA)},
    **{"recompute": ("full", {"recompute": "none"}), "offload": ("optimizer", {}), "objective": ("dpo", {})},
    **{"document_len": (64, {}), "attention": ("unfused", {}), "padding": (True, {})},
    **{"kernels": ("fused", {"kernels": "eager", "fused_loss": True})},
    **{"fused_loss": (True, {"fused_loss": False, "kernels": "fused"})},
    **{"layers": (8, {}), "hidden": (512, {}), "heads": (8, {}), "kv_heads": (4, {}), "head_dim": (64, {})},
    **{"ffn": (512, {}), "vocab": (1024, {}), "tied": (True, {}), "mtp": (1, {})},
    **{"experts": (4, EXPERTS), "top_k": (1, EXPERTS), "ep": (4, EXPERTS), "etp": (2, EXPERTS)},
    **{"dispatcher": ("deepep", EXPERTS), "expert_imbalance": (2, EXPERTS)},
    **{"ep_overlap": (True, EXPERTS), "shared_overlap": (True, EXPERTS)},
    **{"tp": (2, {}), "pp": (2, {}), "cp": (2, {}), "tp_overlap": (True, {"tp": 2})},
    **{"sequence_parallel": (False, {"tp": 2}), "pp_schedule": ("gpipe", {"pp": 2})},
    **{"virtual_stages": (2, {"pp": 2}), "strategy": ("ddp", {}), "optimizer": ("sgd", {})},
    **{"input_on": ("device", {}), "sync": ("none", {}), "zero_grad": ("keep", {}), "clip": (False, {})},
    **{"jitter": (0.1, {}), "slow_gpu": (2, {}), "overlap": (True, {"overlap": False})},
    **{"bucket_mb": (50, {"strategy": "ddp"}), "bucket_view": (True, {"strategy": "ddp"})},
    **{"find_unused": (False, {"strategy": "ddp"}), "backend": ("gloo", {"strategy": "ddp"})},
    **{"sharding": ("hybrid", NODES), "prefetch": ("none", {}), "mixed_precision": (True, {})},
    **{
        "sync_each_batch": (True, {"sync_each_batch": False}),
        "fp8_param_gather": (True, {"precision": "fp8"}),
    },
    **{"samples": (640, {}), "tokens": (10**6, {}), "epochs": (2, {"samples": 640})},
    **{"drop_last": (True, {"samples": 650}), "loader_ms_per_sample": (3, LOADER), "workers": (4, LOADER)},
    **{"prefetch_factor": (4, LOADER), "cpu_cores": (8, LOADER), "gpu": ("a100", {}), "gpus": (4, {})},
    **{"link": ("pcie", {}), "nodes": (4, NODES), "gpus_per_node": (4, NODES), "network": ("eth-25g", NODES)},
    **{"oversubscription": (2, NODES), "nodes_per_switch": (2, NODES | {"oversubscription": 2})},
    **{"price": (2.5, {}), "mtbf": ("5y", {"checkpoint_write": "20GB/s"})},
    **{"checkpoint_write": ("5GB/s", {"mtbf": "5y", "checkpoint_write": "20GB/s"})},
    **{"restart": ("5min", {"mtbf": "5y", "checkpoint_write": "20GB/s"})},
}
UNVARIED = {
    *("framework", "input", "global_batch"),  # the other cases set these, or say them another way
    *("trace", "method", "schedule", "calibration"),  # no launch file may name code or files of ours
    *("params", "embedding_params", "modules", "media", "layout", "dataset"),  # not for language models
    *("loss_in_model", "cudnn_benchmark", "cudnn_v8", "sync_batchnorm"),
}
EVERYWHERE = "batch_per_gpu accumulation recompute strategy gpus"
TRAINER = "precision optimizer clip drop_last workers prefetch_factor compile nodes gpus_per_node"
WITH_KEYS = {
    "transformers": f"{TRAINER} tp cp bucket_mb find_unused backend sharding sync_each_batch",
    "trl": f"{TRAINER} model seq_len tuning lora_rank lora_dropout lora_targets objective attention kernels sharding",
    "deepspeed": f"{TRAINER} offload",
    "torchtitan": "fused_loss tp pp cp ep sequence_parallel pp_schedule virtual_stages sharding sync_each_batch",
    "megatron": "precision optimizer clip seq_len offload attention mtp tp pp cp ep etp dispatcher ep_overlap "
    "shared_overlap tp_overlap sequence_parallel virtual_stages overlap backend sharding fp8_param_gather "
    "workers nodes gpus_per_node",
}


def completed(values):
    asked = make_scenario(values)
    return asked, complete(asked)


def test_every_field_has_a_case():
    others = {name for name, field in FIELDS.items() if field.metadata["group"] != BASELINE}
    assert others - UNVARIED == CHANGES.keys()


@pytest.mark.parametrize("framework", WITH_KEYS)
def test_a_changed_field_changes_the_keys_or_is_named_and_reads_back(tmp_path, framework):
    with_keys, path = f"{EVERYWHERE} {WITH_KEYS[framework]}".split(), tmp_path / "launch.txt"
    for name, (value, beside) in CHANGES.items():
        values = BASE | beside | {"framework": framework}
        if framework in ("trl", "deepspeed") and (values | {name: value}).keys() & {"pp", "ep"}:
            continue
        before, (asked, full) = completed(values), completed(values | {name: value})
        if full == before[1]:  # the framework has no use for it
            assert name not in with_keys
            continue
        old, new = write_launch(*before).to_dict(), write_launch(asked, full).to_dict()
        assert new["script"] != old["script"], name
        if name in with_keys:
            assert flag(name) not in shlex.split(new["without_key"]), name
        path.write_text(new["script"])
        read, launch = with_launch_fields(path, {})
        again = completed(read)[1]
        assert replace(again, epochs=None) == replace(full, epochs=None), name
        assert name != "epochs" or again.epochs == value
        assert not launch.unmodelled() or name not in with_keys, name


MEGATRON = "--seq-length 2048 --micro-batch-size 1 --global-batch-size 64 --use-distributed-optimizer --bf16"


def megatron(tmp_path, flags, **fields):
    (path := tmp_path / "run.sh").write_text(f"torchrun --nproc-per-node 8 train.py {MEGATRON} {flags}")
    return read_launch(path, fields)


@pytest.mark.parametrize("version", ["2.8", "2.14"])
def test_fp8_gathers_and_deepep_come_only_from_their_flags(tmp_path, version):
    flags = "--fp8-format hybrid --expert-model-parallel-size 8"
    job = {"model": "mixtral-8x7b", "torch_version": version}
    plain = completed(megatron(tmp_path, flags, **job).fields() | job)[1]
    assert (plain.fp8_param_gather, plain.dispatcher) == (False, "alltoall")
    flags += " --fp8-param-gather --moe-token-dispatcher-type flex"
    tuned = completed(megatron(tmp_path, flags, **job).fields() | job)[1]
    assert (tuned.fp8_param_gather, tuned.dispatcher) == (True, "deepep")
    (path := tmp_path / "a.toml").write_text(
        "model.name = 'deepseek_v3'\nmodel.flavor = '671B'\nparallelism.expert_parallel_degree = 8"
    )
    assert read_launch(path, {}).fields()["dispatcher"] == "alltoall"


@pytest.mark.parametrize(
    "key",
    [
        *("transformer-impl local", "use-precision-aware-optimizer", "keep-fp8-transpose-cache"),
        *(
            "no-masked-softmax-fusion",
            "cross-entropy-loss-fusion",
            "use-checkpoint-args",
            "moe-router-fusion",
        ),
        *("overlap-p2p-communication-warmup-flush", "te-precision-config-file x.yml", "use-varlen-dataset"),
        *("logits-load-dir x", "output-logit-dtype fp32", "hidden-dropout 0", "disable-bias-linear"),
    ],
)
def test_megatrons_costly_flags_are_named(tmp_path, key):
    shape = "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --ckpt-fully-parallel-load --lr 1"
    (named,) = megatron(tmp_path, f"{shape} --{key}").unmodelled()
    assert named.startswith(key.split()[0])


def test_a_named_mixture_has_the_flags_of_its_experts_checked(tmp_path):
    flags, model = "--hidden-dropout 0 --attention-dropout 0 --moe-grouped-gemm", {"model": "mixtral-8x7b"}
    assert megatron(tmp_path, flags, **model).unmodelled() == ["no moe_permute_fusion"]
    assert megatron(tmp_path, f"{flags} --moe-permute-fusion", **model).unmodelled() == []


TRAINER_FILE = "model_name_or_path: gpt2\nbf16: true\nbf16_full_eval: true\n"
ZERO = TRAINER_FILE + "zero_optimization:\n  stage: 2\n  "
TOML = "model.name = 'llama3'\nmodel.flavor = '8B'\nactivation_checkpoint.mode = 'none'\n"
RECIPE = "config.training.num_tokens_per_train_step = 16384\nconfig.hf_assets_path = 'gpt2'\n"


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("a.yaml", TRAINER_FILE + "torch_empty_cache_steps: 1", "torch_empty_cache_steps"),
        ("a.yaml", TRAINER_FILE + "label_smoothing_factor: 0.1", "label_smoothing_factor"),
        ("a.yaml", TRAINER_FILE + "gradient_checkpointing_kwargs: {use_reentrant: true}", "use_reentrant"),
        ("a.yaml", TRAINER_FILE + "use_liger_kernel: true\nliger_kernel_config: {swiglu: false}", "swiglu"),
        ("a.yaml", TRAINER_FILE + "fsdp: true\nfsdp_config: {version: 1}", "version"),
        ("a.yaml", TRAINER_FILE + "use_peft: true\nload_in_4bit: true\nlora_dropout: 0", "nested_quant"),
        ("a.yaml", TRAINER_FILE + "template: x\nupcast_lmhead_output: true", "upcast_lmhead_output"),
        ("a.yaml", ZERO + "use_multi_rank_bucket_allreduce: false", "use_multi_rank"),
        ("a.yaml", ZERO + "offload_optimizer: {device: cpu, pin_memory: false}", "pin_memory"),
        ("a.yaml", "base_model: gpt2\nfp8: true\nfp8_enable_fsdp_float8_all_gather: true", "all_gather"),
        ("a.sh", "export NCCL_P2P_DISABLE=1 NCCL_DEBUG=INFO\npython t.py --model_name_or_path gpt2", "P2P"),
        ("a.toml", TOML + "debug.deterministic = true\ndebug.seed = 1", "deterministic"),
        ("a.toml", TOML + "model.converters = ['quantize.linear.mx']", "converters"),
        ("a.toml", TOML + "compile.enable = true\ncompile.components = ['loss']", "components"),
        ("a.py", RECIPE + "config = apply_transforms(config, [LoRATransform(rank=8)])", "LoRATransform"),
    ],
)
def test_other_tools_costly_keys_are_named(tmp_path, name, text, key):
    (path := tmp_path / name).write_text(text)
    assert key in read_launch(path, {}).unmodelled()[-1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("base_model: gpt2\nmicro_batch_size: 2\nbatch_size: 8", {"accumulation": 4}),  # on any GPU count
        ("model_name_or_path: gpt2\npacking: true\nloss_type: nll", {"fused_loss": True}),
        ("model_name_or_path: gpt2\ntemplate: x\nbf16: true\nfp8: true", {"precision": "fp8"}),
        (ZERO + "reduce_bucket_size: auto", {"bucket_mb": 2 * 768**2 / 2**20}),
        (ZERO.replace("2\n ", "3\n ") + "reduce_bucket_size: 1048576", {"bucket_mb": 2}),
        (
            '// ZeRO\n{"model_name_or_path": "gpt2", /* "a": 1,\n */ "zero_optimization": {"stage": 3}, // why\n}',
            {"strategy": "zero3"},
        ),
    ],
)
def test_keys_mean_what_their_tools_source_says(tmp_path, text, expected):
    (path := tmp_path / "a.yaml").write_text(text)
    assert read_launch(path, {"gpus": 4}).fields().items() >= expected.items()


def test_a_recipe_is_read_through_its_transforms_and_says_when_it_builds_on_another(tmp_path):
    start = "Trainer.Config(parallelism=ParallelismConfig(tensor_parallel_degree=2))"
    end = "config.activation_remat = None\n return apply_transforms(config, [AsyncTensorParallelTransform()])"
    for first, is_whole in ((start, True), ("llama3_8b()", False)):
        (path := tmp_path / "a.py").write_text(f"def recipe():\n config = {first}\n {end}")
        launch = read_launch(path, {"model": "gpt2"})
        assert launch.fields().get("tp_overlap", False) == is_whole
        assert any("starts from another" in warning for warning in launch.warnings()) != is_whole
