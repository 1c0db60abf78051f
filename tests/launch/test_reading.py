"""Launch files become the fields that their tools would run with."""

import json
import pickle
import subprocess
from pathlib import Path

import pytest

import emulator
from emulator.common.errors import InputError
from emulator.launch.files import read_launch
from emulator.launch.shell import Script
from emulator.launch.sizes import QUANTITIES
from emulator.launch.tables import TOOLS, tool_named
from emulator.scenario.fields import FIELDS

FILES = Path(__file__).with_name("files")


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


def fields(*paths, **flags):
    return read_launch(paths, flags).fields()


def named(*paths, **flags):
    return read_launch(paths, flags).to_dict()["not_modelled"]


def test_megatron_arrays_with_variables_and_branches():
    path = FILES / "megatron_arrays.sh"
    assert (
        fields(path, network="ib-8x400g").items()
        >= {
            **{
                "model": "llama",
                "layers": 16,
                "hidden": 2048,
                "heads": 16,
                "kv_heads": 4,
                "ffn": 7168,
                "tied": False,
            },
            **{
                "experts": 8,
                "top_k": 2,
                "pp": 4,
                "ep": 8,
                "virtual_stages": 2,
                "strategy": "zero1",
                "overlap": True,
            },
            **{
                "precision": "fp8",
                "recompute": "none",
                "gpus": 32,
                "nodes": 4,
                "global_batch": 128,
                "samples": 64_000,
            },
        }.items()
    )
    assert named(path) == named(path, pp=[2, 4]) == ["moe-expert-capacity-factor=1.25"]


def test_megatron_in_strings_under_slurm_and_a_variable_without_a_value():
    path = FILES / "megatron_slurm.sh"
    with pytest.raises(InputError, match=r"tensor-model-parallel-size is \$1, .* Give --tp"):
        fields(path)
    assert (
        fields(path, tp=2, network="eth-25g").items()
        >= {
            **{
                "model": "gpt",
                "layers": 24,
                "heads": 16,
                "batch_per_gpu": 2,
                "global_batch": 64,
                "precision": "amp",
            },
            **{
                "recompute": "full",
                "strategy": "ddp",
                "sequence_parallel": False,
                "gpus": 16,
                "gpus_per_node": 8,
            },
        }.items()
    )
    assert named(path, tp=2) == ["recompute-method=block", "recompute-num-layers=6"]
    assert any("EXTRA_ARGS" in warning for warning in read_launch(path, {"tp": 2}).warnings())


@pytest.mark.parametrize(
    "text",
    [
        "A=3; B=$((A * (2 + $A) / 2)); C=${D:-${A}0}\nshow --b $B --c=$C ${A:+--a}",
        'A=(--x 1 # one\n --y "2"\n)\nA+=(--z)\nshow "${A[@]}" \\\n --w',
        'N=7\nif [ $N -lt 5 ]; then V=a; elif [[ $N == 7 && -z "$U" ]]; then V=b; else V=c; fi\nshow --v $V',
        "S=13B\ncase $S in\n 7B) V=1;;\n 1*|x) V=2\n ;;\n *) V=3;;\nesac\nshow --v $V",
        'O="--a 1"\nO="$O \\\n --b 2"\n[ -n "$O" ] && O+=" --c"\ncat > /dev/null <<END\nit\'s --no\nEND\nshow $O',
        'M=a\nwhile [[ "$1" != "" ]]; do\n case $1 in\n -m | --m ) shift; M=$1;;\n esac\n shift\ndone\nshow --m $M',
        "export A=1 B=2\n: ${C:=3}\nif [ $A = 1 ]; then\n if [ $B != 2 ]; then C=9; fi\nfi\nshow --s $((A+B+C))",
    ],
)
def test_scripts_expand_as_bash_expands_them(text):
    shown = subprocess.run(
        ["bash", "-c", f'show() {{ printf "%s\\n" "$@"; }}\n{text}'],
        capture_output=True,
        text=True,
        env={},
        check=True,
    )
    assert Script(text).commands[-1] == ["show", *shown.stdout.split()]


def test_nothing_is_executed(write, tmp_path):
    mark = tmp_path / "ran"
    script = write(
        "run.sh", f"touch {mark}\nN=$(touch {mark}; echo 2)\npython t.py --num-layers $N --hidden-size 64"
    )
    with pytest.raises(InputError, match="Give --layers"):
        fields(script)
    write("model.py", f"open({str(mark)!r}, 'w')")
    with pytest.raises(InputError, match="names code to run"):
        emulator.predict(launch=write("a.yaml", f"base_model: {tmp_path}/model.py:make"))
    assert "method" not in fields(write("b.yaml", "# gpu-emulator: --method model.py:M\nbase_model: gpt2"))
    assert not mark.exists()


def test_trl_takes_its_own_defaults_and_accelerates_file(write):
    path = FILES / "trl_sft.yaml"
    record = read_launch(path, {}).to_dict()
    assert {name: entry["value"] for name, entry in record["assumed"].items()}.items() >= {
        **{"framework": "trl", "recompute": "full", "fused_loss": True, "strategy": "ddp"}
    }.items()
    assert record["taken"]["precision"] == {"value": "bf16", "from": "torch_dtype=bfloat16"}
    assert record["not_modelled"] == ["lora_target_modules=q_proj v_proj lm_head"]
    launcher = write(
        "accelerate.yaml",
        "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 2\nfsdp_config:\n"
        "  fsdp_sharding_strategy: HYBRID_SHARD_ZERO2\n  fsdp_forward_prefetch: true\n",
    )
    both = fields(path, launcher, tokens="1M", network="eth-25g")
    assert both == fields(launcher, path, tokens="1M", network="eth-25g")
    assert (
        both.items()
        >= {
            **{
                "strategy": "zero2",
                "sharding": "hybrid",
                "prefetch": "both",
                "gpus": 16,
                "nodes": 2,
                "epochs": 2,
            },
            **{
                "model": "qwen2.5-1.5b",
                "lora_rank": 64,
                "lora_targets": "q v",
                "batch_per_gpu": 2,
                "accumulation": 4,
            },
        }.items()
    )


def test_a_script_names_deepspeeds_file_whose_auto_takes_trainers_values():
    path = FILES / "trainer.sh"
    assert (
        fields(path).items()
        >= {
            **{
                "model": "llama-3.1-8b",
                "framework": "deepspeed",
                "strategy": "zero3",
                "offload": "optimizer",
                "gpus": 4,
            },
            **{
                "precision": "bf16-mixed",
                "batch_per_gpu": 2,
                "accumulation": 8,
                "recompute": "full",
                "overlap": True,
            },
        }.items()
    )
    assert set(named(path)) == {"optim=adafactor", "zero_optimization.zero_hpz_partition_size=8"}


def test_a_deepspeed_file_that_is_not_there(write):
    text = "base_model: gpt2\ndeepspeed: configs/{}.json"
    launch = read_launch(write("a.yaml", text.format("zero3_bf16_cpuoffload_params")), {})
    assert launch.fields().items() >= {"strategy": "zero3", "offload": "all"}.items()
    assert any("taken from its name" in warning for warning in launch.warnings())
    with pytest.raises(InputError, match="another --launch"):
        fields(nameless := write("b.yaml", text.format("mine")))
    assert fields(nameless, FILES / "stage3.json")["offload"] == "optimizer"


def test_trainers_own_dump_is_read_whole(write):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, activation_checkpointing=True
    )
    path = write("training_args.json", arguments.to_json_string())
    found = fields(path, model="gpt2")
    assert (found["batch_per_gpu"], found["recompute"], found["precision"]) == (4, "full", "fp32")
    assert named(path, model="gpt2") == []


def test_a_torchtitan_recipe_counts_tokens(write):
    assert (
        fields(write("recipe.py", (FILES / "recipe.txt").read_text())).items()
        >= {
            **{
                "model": "llama-3.1-8b",
                "seq_len": 4096,
                "batch_per_gpu": 2,
                "tp": 2,
                "gpus": 8,
                "recompute": "full",
            },
            "samples": 100 * 2 * 4,
        }.items()
    )


def test_torchtitans_local_batch_is_cut_into_a_pipelines_micro_batches(write):
    text = "[model]\nname = 'llama3'\nflavor = '70B'\n[training]\nlocal_batch_size = 16\n[parallelism]\n"
    path = write("a.toml", text + "pipeline_parallel_degree = 4\npipeline_parallel_microbatch_size = 2")
    found = fields(path, gpus=32)
    assert (found["model"], found["batch_per_gpu"], found["accumulation"]) == ("llama-3.1-70b", 2, 8)
    assert named(path, gpus=32) == ["activation_checkpoint.selective_ac_option=2"]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("unsloth/Llama-3.2-3B-Instruct-bnb-4bit", "llama-3.2-3b"),
        ("NousResearch/Meta-Llama-3.1-8B", "llama-3.1-8b"),
        ("/mnt/models/Qwen3-30B-A3B-Thinking-2507/", "qwen3-30b-a3b"),
        ("Qwen/Qwen2.5-VL-7B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct"),
    ],
)
def test_copies_of_built_in_models_need_no_network(write, name, model):
    assert fields(write("a.yaml", f"base_model: {name}"))["model"] == model


def test_flags_override_the_files_and_what_they_contradict_gives_way():
    megatron, trl = FILES / "megatron_arrays.sh", FILES / "trl_sft.yaml"
    larger = fields(megatron, gpus=64, model="mixtral-8x7b", accumulation=16, tokens="1B", network="eth-25g")
    assert (larger["gpus_per_node"], larger["virtual_stages"]) == (8, 32 // 4 // 2)
    assert not larger.keys() & {"nodes", "layers", "global_batch", "samples"}
    assert fields(megatron, nodes=2)["gpus"] == 16
    assert not fields(trl, global_batch=64, tuning="full").keys() & {"accumulation", "lora_rank"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "colour: red", "no key that tells whose it is"),
        ("a.yaml", "num_processes: 2", "names no model. Add --model"),
        ("a.yaml", "base_model: gpt2\nmicro_batch_size: many", "a.yaml, line 2: micro_batch_size"),
        ("a.yaml", "base_model: gpt2\nrl: grpo", "generates samples"),
        ("a.yaml", "base_model: gpt2\nadapter: qlora.", "line 2: unknown value of adapter 'qlora.'"),
        ("a.json", '{"zero_optimization": {"stage": "n/a"}}', "Choose from 0, 1, 2, 3"),
        ("a.yaml", "distributed_type: FSPD", "Did you mean 'fsdp'"),
        ("a.toml", "[training\n", "cannot be read"),
    ],
)
def test_bad_files_are_refused(cli, write, name, text, message):
    outcome = cli("predict", "--launch", write(name, text))
    assert outcome.status == 2 and message in outcome.err


def test_files_of_two_trainers_do_not_combine():
    with pytest.raises(InputError, match="does not go with Megatron-LM"):
        fields(FILES / "megatron_arrays.sh", FILES / "trl_sft.yaml")


def test_the_answer_is_that_of_the_same_fields_and_says_what_was_read(cli, write):
    path = write(
        "a.yaml", "base_model: Qwen/Qwen3-0.6B\nsequence_len: 256\npeft_use_dora: true\nwandb_name: x"
    )
    answer = cli("predict", "--launch", path, "--gpus", 2, "--json").json
    same = {"model": "qwen3-0.6b", "seq_len": 256, "precision": "bf16", "strategy": "ddp", "gpus": 2}
    assert answer["step_seconds"] == emulator.predict(**same).step_seconds
    assert answer["launch"]["not_modelled"] == ["peft_use_dora=true"]
    assert "peft_use_dora" in " ".join(answer["warnings"]) and "wandb" not in json.dumps(answer)
    swept = emulator.sweep(launch=path, gpus=[1, 2])
    assert swept[1].step_seconds == answer["step_seconds"]
    assert "Assumed, as that tool does by default:\n  --precision bf16 --batch-per-gpu 1" in str(swept)
    assert pickle.loads(pickle.dumps(swept[1])).to_dict()["launch"] == answer["launch"]


def test_rows_name_only_fields_that_exist():
    rows = [row for name in TOOLS for part in ("rows", "last_rows") for row in tool_named(name).listed(part)]
    names = {term.name for row in rows for term in (*row.fields, *row.conditions)}
    assert names <= {*FIELDS, *QUANTITIES}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("accelerate_fsdp.yaml", {"strategy": "fsdp", "gpus": 2, "precision": "bf16-mixed"}),
        ("accelerate_fsdp2.yaml", {"strategy": "fsdp", "gpus": 8}),
        ("accelerate_zero2.yaml", {"framework": "deepspeed", "strategy": "zero2", "gpus": 8}),
        ("deepspeed_zero3.json", {"framework": "deepspeed", "strategy": "zero3", "overlap": False}),
        (
            "axolotl_lora_1b.yml",
            {"model": "llama-3.2-1b", "optimizer": "adam-8bit", "lora_rank": 16, "lora_dropout": 0.05},
        ),
        ("axolotl_fft_8b_liger_fsdp.yaml", {"offload": "all", "fused_loss": True, "precision": "bf16-mixed"}),
        (
            "llamafactory_qwen3_lora_sft.yaml",
            {"model": "qwen3-4b", "recompute": "full", "lora_targets": "all"},
        ),
        ("llamafactory_qwen3_lora_dpo.yaml", {"objective": "dpo", "accumulation": 8}),
        (
            "torchtitan_llama3_8b.toml",
            {"model": "llama-3.1-8b", "input": "seq:8192", "recompute": "selective"},
        ),
    ],
)
def test_real_files_give_answers(samples, name, expected):
    flags = {} if name.startswith(("axolotl", "llama", "torchtitan")) else {"model": "qwen3-0.6b"}
    p = emulator.predict(launch=samples / "launch" / name, gpu="h100", **flags)
    assert p.scenario.items() >= expected.items()
    assert p.to_dict()["launch"]["not_modelled"] == []


def test_heavy_keys_with_harmless_words_are_named(write):
    text = (
        "base_model: gpt2\nadapter: lora\nload_in_8bit: true\nlora_modules_to_save: [lm_head]\nsave_steps: 5"
    )
    assert named(write("a.yaml", text)) == ["load_in_8bit=true", "lora_modules_to_save=lm_head"]


def test_the_framework_flag_tells_trls_file_from_trainers(write):
    path = write("a.json", '{"model_name_or_path": "gpt2", "per_device_train_batch_size": 1}')
    assert (fields(path)["recompute"], fields(path, framework="trl")["recompute"]) == ("none", "full")


def test_sharding_upcasts_a_bf16_model_so_a_search_keeps_the_strategy(write):
    path = write("a.yaml", "base_model: gpt2")
    assert (fields(path)["precision"], fields(path, strategy="fsdp")["precision"]) == ("bf16", "bf16-mixed")
    assert "strategy" in read_launch(path, {}).opened(["strategy"]).fields()
    assert "strategy" not in read_launch(path, {"tuning": "lora"}).opened(["strategy"]).fields()


def test_a_commands_own_values_overrule_the_file_that_it_names(write):
    write("a.yaml", "model_name_or_path: gpt2\nlora_rank: 8\ncutoff_len: 512\nper_device_train_batch_size: 2")
    script = write(
        "run.sh", "CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train a.yaml lora_rank=64 max_steps=10"
    )
    found = fields(script)
    assert (found["lora_rank"], found["seq_len"], found["gpus"], found["samples"]) == (64, 512, 2, 10 * 2 * 2)
    assert read_launch(script, {"gpus": 4}).opened(["batch_per_gpu"]).fields()["global_batch"] == 2 * 4


def test_several_nodes_without_a_network_get_the_usual_one():
    p = emulator.predict(launch=FILES / "megatron_arrays.sh", gpu="h100")
    assert (p.scenario["nodes"], p.scenario["gpus_per_node"], p.scenario["network"]) == (4, 8, "ib-8x400g")


@pytest.mark.parametrize(
    "varied", [{"tuning": ["full", "lora"]}, {"strategy": ["ddp", "fsdp"]}, {"seq_len": [64, 128]}]
)
def test_each_point_of_a_sweep_is_what_predict_gives(write, varied):
    path = write("a.yaml", "base_model: Qwen/Qwen3-0.6B\nlora_r: 64\nmax_steps: 10")
    ((name, values),) = varied.items()
    points = emulator.sweep(launch=path, gpus=2, **varied)
    assert [p.scenario for p in points] == [
        emulator.predict(launch=path, gpus=2, **{name: v}).scenario for v in values
    ]
