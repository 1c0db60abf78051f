"""The tools' own parsers take what we write, and have the keys and defaults that our tables give them."""

import argparse
import ast
import dataclasses
import re
import shlex
import typing

import pytest
import typing_extensions
import yaml

from emulator.launch.tables import is_off, text_of, tool_named
from emulator.launch.writer import write_launch
from emulator.studies.launches import with_launch_fields
from tests.launch.test_writing import EXPERTS, NODES, SMALL, cases, edit_yaml

pytestmark = pytest.mark.filterwarnings("ignore")


def launches(*variants, most=6):
    """Gives each completed scenario with the words of its launch, which may start with variables."""
    for fields in variants:
        for _, asked, full in cases(SMALL | fields, most):
            record = write_launch(asked, full).to_dict()
            yield full, shlex.split(" ".join(record["flags"])), record


def assert_defaults(tool, real):
    ours = {key: value for key, value in tool_named(tool).defaults.items() if key in real}
    assert len(ours) > 3
    for key, value in ours.items():
        assert text_of(value) == text_of(real[key]) or (is_off(value) and is_off(real[key])), key


def test_megatron(monkeypatch):
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)
    arguments = pytest.importorskip("megatron.training.arguments")
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 9)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    options = {flag[2:].replace("-", "_") for flag in parser._option_string_actions}
    assert {key for key in tool_named("megatron").row_keys - options if "." not in key} == {
        "nnodes",
        "nproc_per_node",
    }
    assert_defaults("megatron", vars(parser.parse_args([])))
    model = "--num-layers 6 --hidden-size 1024 --num-attention-heads 16 --max-position-embeddings 4096"
    model += " --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights"
    job = NODES | {"framework": "megatron"}
    fp8 = {"precision": "fp8", "fp8_param_gather": True, "strategy": "zero1"}
    for full, words, record in launches(job, job | fp8, job | EXPERTS | {"dispatcher": "deepep", "mtp": 1}):
        args = parser.parse_args([*model.split(), *words, *["--num-experts", "8"] * bool(full.experts)])
        args.rank, args.world_size = 0, full.gpus
        monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
        for setting in record["environment"]:
            monkeypatch.setenv(*setting.split("="))
        arguments.validate_args(args)
        assert args.global_batch_size == full.accumulation * args.micro_batch_size * args.data_parallel_size
        assert (args.virtual_pipeline_model_parallel_size or 1) == (full.virtual_stages or 1)
        assert (args.fp8_param_gather, args.sequence_parallel) == (
            full.fp8_param_gather,
            full.sequence_parallel,
        )


def test_trl(monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.setattr(
        "transformers.TrainingArguments._validate_args", lambda self: None
    )  # bf16 needs a GPU
    usual = trl.SFTConfig()
    assert_defaults("trl", vars(usual) | vars(trl.ModelConfig()))
    job = {"framework": "trl", "gpus": 2}
    for full, words, _ in launches(job, job | {"tuning": "qlora"}, job | {"objective": "dpo"}, most=3):
        config = trl.DPOConfig if full.objective == "dpo" else trl.SFTConfig
        args, model = trl.TrlParser((config, trl.ModelConfig)).parse_args_and_config(words)
        assert (args.gradient_checkpointing, args.max_length) == (full.recompute == "full", SMALL["seq_len"])
        assert (model.use_peft, model.load_in_4bit) == (full.tuning != "full", full.tuning == "qlora")


def test_torchtitans_flags():
    config = pytest.importorskip("torchtitan.config.job_config")
    tyro = pytest.importorskip("tyro")
    sections = dataclasses.asdict(config.JobConfig())
    real = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    assert_defaults("torchtitan-toml", real)
    job = NODES | {"framework": "torchtitan", "torch_version": "2.10"}
    for full, words, _ in launches(job | EXPERTS, job | {"precision": "fp8", "compile": "yes"}):
        parsed = tyro.cli(config.JobConfig, args=words)
        assert parsed.activation_checkpoint.mode == full.recompute
        assert parsed.training.enable_cpu_offload == (full.offload == "all")
        assert parsed.compile.enable == (full.compile == "yes")
        assert parsed.parallelism.tensor_parallel_degree == full.tp


def test_torchtitans_recipe():
    """Its recipes need a nightly torch, so this builds only the sections that we assign to."""
    parallelism = pytest.importorskip("torchtitan.config.parallelism").ParallelismConfig
    training = pytest.importorskip("torchtitan.config.configs").TrainingConfig
    job = NODES | {"framework": "torchtitan"}
    for full, _, record in launches(job, job | EXPERTS):
        sections = {"parallelism": {}, "training": {}}
        for section, key, value in re.findall(
            r"config\.(parallelism|training)\.(\w+) = (.*)", record["script"]
        ):
            sections[section][key] = ast.literal_eval(value)
        assert parallelism(**sections["parallelism"]).tensor_parallel_degree == full.tp
        tokens = training(**sections["training"]).num_tokens_per_train_step
        assert tokens == full.global_batch * SMALL["seq_len"]


def edited(tmp_path, files):
    """Gives each layout, with the last of these files as it is after the changes that we print."""
    paths = [tmp_path / name for name in files]

    def write():
        for path in paths:
            path.write_text(files[path.name])

    write()
    values, launch = with_launch_fields(paths, {"gpus": 4}, searched=True)
    for _, asked, full in cases(values, 8):
        write()
        if lines := write_launch(asked, full, launch).to_dict()["changes"].get(str(paths[-1])):
            edit_yaml(paths[-1], lines)
        yield full, yaml.safe_load(paths[-1].read_text())


def test_deepspeed(tmp_path):
    config = pytest.importorskip("deepspeed.runtime.zero.config")
    files = {
        "a.yaml": "model_name_or_path: Qwen/Qwen3-0.6B\nbf16: true",
        "b.yaml": "zero_optimization: {stage: 2}",
    }
    for full, data in edited(tmp_path, files):
        zero = config.DeepSpeedZeroConfig(**data["zero_optimization"])
        assert (f"zero{int(zero.stage)}", zero.overlap_comm) == (full.strategy, full.overlap)
        assert bool(zero.offload_param and zero.offload_param.device == "cpu") == (full.offload == "all")


def test_axolotl(tmp_path):
    config = pytest.importorskip("axolotl.utils.schemas.config").AxolotlInputConfig
    text = "base_model: Qwen/Qwen3-0.6B\nadapter: lora\nlearning_rate: 0.1\ndatasets: [{path: a}]\n"
    for full, data in edited(
        tmp_path, {"a.yaml": text + "micro_batch_size: 2\ngradient_accumulation_steps: 2"}
    ):
        assert data.keys() <= config.model_fields.keys()
        parsed = config(**data)
        assert parsed.micro_batch_size * parsed.gradient_accumulation_steps * 4 == full.global_batch
        assert bool(parsed.fsdp_config) == (full.strategy != "ddp")


def test_llama_factory(tmp_path, monkeypatch):
    monkeypatch.setenv("DISABLE_VERSION_CHECK", "1")
    parser = pytest.importorskip("llamafactory.hparams.parser")
    monkeypatch.setattr("transformers.TrainingArguments._validate_args", lambda self: None)
    text = "model_name_or_path: Qwen/Qwen3-0.6B\nfinetuning_type: full\nbf16: true\noutput_dir: out"
    for full, data in edited(tmp_path, {"a.yaml": text}):
        model, _, training, _, _ = parser._parse_train_args(data)
        assert model.disable_gradient_checkpointing == (full.recompute == "none")
        assert training.per_device_train_batch_size == full.batch_per_gpu
