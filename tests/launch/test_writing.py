"""What is written for a scenario reads back as that scenario, and the tools' own parsers accept it."""

import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import emulator
from emulator.launch.writer import write_launch
from emulator.prediction.resolve import resolve
from emulator.scenario.defaults import complete
from emulator.scenario.parsing import make_scenario
from emulator.studies.launches import with_launch_fields
from emulator.studies.layouts.space import Space

FILES = Path(__file__).with_name("files")
SMALL = {
    "model": "qwen3-0.6b",
    "layers": 6,
    "tied": False,
    "gpu": "h100",
    "seq_len": 1024,
    "global_batch": 32,
}
NODES = {"gpus": 16, "network": "ib-8x400g"}
EXPERTS = {"experts": 8, "top_k": 2}


def cases(fields, most):
    """Gives a spread of the layouts that `plan` could print, as it would ask for them, and completed."""
    space = Space(make_scenario(fields))
    found = [
        layout
        for layout in space.leaves(space.roots())
        if layout.recompute == space.recomputations(layout)[0]
    ]
    for layout in random.Random(0).sample(found, min(most, len(found))):
        yield space, (asked := replace(space.asked, **space.changes(layout))), space.completed(asked)


def same_job(space, full, values):
    again = make_scenario(values)
    read = complete(again, space.setup.scenario.sources)
    assert replace(read, epochs=None) == replace(full, epochs=None)


@pytest.mark.parametrize(
    "fields",
    [
        {"framework": "transformers", "precision": "amp"},
        {"framework": "transformers", "tuning": "qlora", "compile": "yes"},
        {"framework": "trl", "tuning": "lora", "lora_targets": "q o", "precision": "bf16"},
        {"framework": "deepspeed"},
        {"framework": "megatron", "precision": "fp8"},
        {"framework": "megatron", **EXPERTS, "dispatcher": "deepep"},
        {
            "framework": "megatron",
            **EXPERTS,
            "mtp": 1,
            "gpu": "gb200",
            "gpus": 128,
            "network": None,
            "global_batch": 128,
        },
        {"framework": "torchtitan"},
        {"framework": "torchtitan", **EXPERTS},
    ],
)
def test_every_kind_of_layout_reads_back(tmp_path, fields):
    for space, asked, full in cases(SMALL | NODES | fields, 12):
        record = write_launch(asked, full).to_dict()
        (path := tmp_path / "launch.txt").write_text(record["script"])
        values, launch = with_launch_fields(path, {})
        same_job(space, full, values)
        assert launch.to_dict()["not_modelled"] == []
        assert not re.search(
            r"--(strategy|recompute|offload|fused-loss|[tpce]p|batch-per|precision) ", record["without_key"]
        )


@pytest.mark.parametrize(
    "fields", [{"gpus": 1}, {"gpus": 4}, {"gpus": 4, "framework": "megatron", "tokens": "1M"}]
)
def test_the_launch_that_plan_prints_gives_its_prediction(tmp_path, fields):
    plan = emulator.plan(**SMALL | fields | {"layers": 2, "global_batch": 4})
    printed = str(plan).partition("To launch it")[2].partition("\n")[2].partition("\n\n")[0]
    (path := tmp_path / "launch.txt").write_text(printed)
    again, planned = emulator.predict(launch=path), plan.recommended.prediction
    for name in ("step_seconds", "epoch_seconds", "peak_memory_bytes"):
        assert getattr(again, name) == getattr(planned, name)


def test_trainers_and_accelerates_parsers_accept_theirs(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser

    monkeypatch.setattr(
        transformers.TrainingArguments, "_validate_args", lambda self: None
    )  # bf16 needs a GPU
    questions = [
        SMALL | NODES,
        SMALL | {"gpus": 2, "kernels": "fused", "compile": "yes", "sync_each_batch": True},
    ]
    for fields in (*questions, SMALL | {"gpus": 2, "framework": "deepspeed"}):
        for _, asked, full in cases({"framework": "transformers"} | fields, 8):
            script = write_launch(asked, full).to_dict()["script"].replace("$NODE_RANK", "0")
            words = shlex.split(script.replace("\\\n", ""), comments=True)
            assert words[:2] == ["accelerate", "launch"]
            launcher = _validate_launch_command(launch_command_parser().parse_args(words[2:]))[0]
            assert (launcher.num_processes, launcher.num_machines) == (full.gpus, full.nodes)
            assert launcher.use_deepspeed == (full.framework == "deepspeed")
            assert launcher.use_fsdp == (full.framework != "deepspeed" and full.strategy != "ddp")
            parser = transformers.HfArgumentParser(transformers.TrainingArguments)
            (parsed,) = parser.parse_args_into_dataclasses(
                launcher.training_script_args, look_for_args_file=False
            )
            batch = parsed.per_device_train_batch_size * parsed.gradient_accumulation_steps * full.gpus
            assert (batch, parsed.activation_checkpointing) == (full.global_batch, full.recompute == "full")
            assert parsed.use_liger_kernel == (full.fused_loss or full.kernels == "fused")


def test_megatron_gets_the_flags_and_environment_that_it_insists_on():
    fields = {"framework": "megatron", "tp": 2, "pp": 2, "ep": 4, "virtual_stages": 2, "dispatcher": "deepep"}
    asked = make_scenario(SMALL | NODES | EXPERTS | fields | {"recompute": "full", "overlap": True})
    record = write_launch(asked, resolve(asked).scenario).to_dict()
    assert record["environment"] == ["CUDA_DEVICE_MAX_CONNECTIONS=1"]
    assert {
        *("--bf16", "--moe-token-dispatcher-type flex", "--moe-router-dtype fp32", "--moe-grouped-gemm"),
        *("--expert-tensor-parallel-size 1", "--sequence-parallel", "--overlap-param-gather"),
        *("--recompute-method uniform", "--pipeline-model-parallel-layout 'Et|tt|tt|tL'"),
    } <= set(record["flags"])
    assert "virtual" not in record["script"] and "cross-entropy" not in record["script"]


def edit_yaml(path, lines):
    data = yaml.safe_load(path.read_text())
    for key, value in yaml.safe_load("\n".join(lines)).items():
        section, (*parents, last) = data, key.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    path.write_text(yaml.safe_dump(data))


def edit_toml(path, lines):
    pairs = dict(line.split(" = ") for line in (*path.read_text().splitlines(), *lines))
    path.write_text("\n".join(map(" = ".join, pairs.items())))


def edit_flags(path, lines):
    flags = {line.split()[0]: line for line in path.read_text().splitlines()}
    for line in lines:
        flags[line.removeprefix("leave out ").split()[0]] = "" if line.startswith("leave out") else line
    path.write_text("\n".join(filter(None, flags.values())))


MEGATRON = """--num-layers 8\n--hidden-size 256\n--num-attention-heads 4\n--seq-length 1024\n--micro-batch-size 1
--global-batch-size 16\n--bf16\n--pipeline-model-parallel-size 2\n--num-layers-per-virtual-pipeline-stage 2
--tensor-model-parallel-size 2\n--sequence-parallel\n--tp-comm-overlap\n--use-distributed-optimizer
--overlap-grad-reduce\n--overlap-param-gather\n--recompute-granularity full\n--recompute-method uniform
--recompute-num-layers 1"""
FSDP = "distributed_type: FSDP\nnum_processes: 4\n"
FSDP += "fsdp_config: {fsdp_sharding_strategy: FULL_SHARD, fsdp_offload_params: true}"
OWN_FILES = {
    "axolotl": {
        "a.yaml": "base_model: Qwen/Qwen3-0.6B\nadapter: lora\nmicro_batch_size: 2\ngradient_checkpointing: true"
    },
    "llama-factory": {
        "a.yaml": "model_name_or_path: Qwen/Qwen3-0.6B\nfinetuning_type: full\nbf16: true\ncutoff_len: 512"
    },
    "trl": {"a.yaml": (FILES / "trl_sft.yaml").read_text(), "b.yaml": FSDP},
    "deepspeed": {
        "a.yaml": "model_name_or_path: Qwen/Qwen3-0.6B\nbf16: true",
        "b.yaml": "zero_optimization: {stage: 3, offload_optimizer: {device: cpu}, offload_param: {device: cpu}}",
    },
    "torchtitan": {
        "a.toml": 'model.name = "qwen3"\nmodel.flavor = "8B"\nparallelism.tensor_parallel_degree = 2'
    },
    "megatron": {"a.txt": MEGATRON},
}


@pytest.mark.parametrize("tool", OWN_FILES)
def test_the_keys_to_change_turn_the_users_files_into_the_layout(tmp_path, tool):
    def written():
        for name, text in OWN_FILES[tool].items():
            (tmp_path / name).write_text(text)
        return [tmp_path / name for name in OWN_FILES[tool]]

    values, launch = with_launch_fields(written(), {"gpus": 4}, searched=True)
    for space, asked, full in cases(values, 15):
        paths, record = written(), write_launch(asked, full, launch).to_dict()
        assert record["without_key"] in ("", "--kernels eager" * (tool == "llama-factory")), record
        for name, lines in record["changes"].items():
            if name != "environment":
                {".yaml": edit_yaml, ".toml": edit_toml, ".txt": edit_flags}[Path(name).suffix](
                    Path(name), lines
                )
        kernels = {"kernels": "eager"} if record["without_key"] else {}  # its Liger switch fuses them too
        flags = paths[0].read_text()
        assert (
            "--overlap-param-gather" not in flags or "--overlap-grad-reduce" in flags
        )  # Megatron asserts it
        assert "device: null" not in str(record)  # DeepSpeed wants the word none
        same_job(space, full, with_launch_fields(paths, {"gpus": 4, **kernels})[0])


def test_advice_speaks_the_users_tool(cli, tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "model_name_or_path: Qwen/Qwen3-0.6B\ncutoff_len: 2048\nbf16: true"
    )
    flags = "predict", "--launch", path, "--batch-per-gpu", 1, "--gpu", "h100"
    keys = {
        suggestion["flags"]: suggestion["launch"]["changes"]
        for suggestion in cli(*flags, "--json").json["advice"]["suggestions"]
    }
    assert keys["--recompute none"] == {str(path): ["disable_gradient_checkpointing: true"]}
    assert re.search(r"--recompute none +disable_gradient_checkpointing: true\n", cli(*flags).out)


def test_advice_that_changes_the_result_has_keys_too(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "base_model: Qwen/Qwen3-1.7B\nsequence_len: 65536\nadapter: lora"
    )
    assert re.search(r"--seq-len (\d+).* sequence_len: \1", str(emulator.predict(launch=path, gpu="t4")))


def test_a_rack_is_launched_by_its_trays():
    asked = make_scenario(SMALL | {"framework": "megatron", "gpu": "gb200", "gpus": 32})
    assert "--nproc-per-node 4 --nnodes 8" in write_launch(asked, resolve(asked).scenario).to_dict()["script"]


def test_a_batch_in_tokens_is_changed_and_read_without_a_stated_length(tmp_path):
    asked = make_scenario({"model": "qwen3-8b", "framework": "torchtitan", "gpus": 2, "global_batch": 8})
    larger = replace(asked, global_batch=16)
    record = write_launch(asked, complete(asked)).changed_to(larger, complete(larger)).to_dict()
    assert record["changes"] == {"torchtitan": [f"config.training.num_tokens_per_train_step = {16 * 2048}"]}
    assert record["without_key"] == ""
    longer = replace(asked, seq_len=4096)
    record = write_launch(asked, complete(asked)).changed_to(longer, complete(longer)).to_dict()
    assert "config.training.num_tokens_per_microbatch_per_dp_rank = 4096" in record["changes"]["torchtitan"]
    (path := tmp_path / "a.py").write_text("config.training.num_tokens_per_microbatch_per_dp_rank = 8192")
    assert with_launch_fields(path, {"model": "qwen3-8b"})[0]["batch_per_gpu"] == 8192 // 2048
