"""Models that `--model` captures: how they are found, what they default to, and what is kept on disk."""

import csv
import gzip
import json
import sys
from collections import Counter

import pytest
import torch

import emulator
from emulator.capture import cache
from emulator.capture.meta.capture import capture, capture_subject
from emulator.capture.subject import module_subject
from emulator.common.errors import InputError
from emulator.common.files import data_folder
from emulator.prediction.resolve import resolve
from emulator.scenario.file import read_scenarios
from emulator.scenario.model import model_of
from emulator.scenario.parsing import make_scenario
from emulator.trace.inputs import parse_input
from emulator.trace.repeats import unrolled
from tests.parallel.small import config
from tests.project.checkout import python
from tests.workload.test_repeats import graph

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
MEASURED = data_folder("calibration") / "gpu"
GRANITE = config("granite")
LLAVA = {
    "model_type": "llava",
    "image_token_index": 199,
    "text_config": config("llama", num_hidden_layers=2),
    "vision_config": {
        "model_type": "clip_vision_model",
        "num_hidden_layers": 2,
        "image_size": 32,
        "patch_size": 8,
    },
}
FACTORY = """
from pathlib import Path
from torch import nn
from sizes import WIDTH

def build():
    return nn.Linear(WIDTH, int(Path(__file__).with_name("classes.txt").read_text()))
"""


def step_of(model, **fields):
    return unrolled(resolve(make_scenario({"model": model, **fields})).job.workload.trace)


def real_count(settings, auto="AutoModelForCausalLM"):
    with torch.device("meta"):
        return (
            getattr(transformers, auto)
            .from_config(transformers.AutoConfig.for_model(**settings))
            .num_parameters()
        )


@pytest.fixture
def factory(tmp_path):
    for name, text in {"zoo.py": FACTORY, "sizes.py": "WIDTH = 4", "classes.txt": "3"}.items():
        (tmp_path / name).write_text(text)
    return f"{tmp_path / 'zoo.py'}:build"


def test_a_second_process_answers_from_the_cache_without_torch(factory, tmp_path):
    models = [factory, GRANITE, "torchvision:resnet18", "whisper-small", "sd15-unet", "unet"]
    answers = [emulator.predict(model=model).step_seconds for model in models]
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "transformers", "diffusers"]))
import emulator
print([emulator.predict(model=model).step_seconds for model in {models!r}])
"""
    assert json.loads(python("-c", code, folder=tmp_path)) == answers


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("zoo.py", FACTORY.replace("(WIDTH", "(2 * WIDTH"), 27),
        ("sizes.py", "WIDTH = 10", 33),
        ("classes.txt", "2", 10),
    ],
)
def test_an_edit_to_any_file_of_a_factory_is_seen(factory, tmp_path, name, text, count):
    assert emulator.predict(model=factory).parameters == 15
    (tmp_path / name).write_text(text)
    assert emulator.predict(model=factory).parameters == count


def test_other_software_or_a_damaged_entry_is_captured_again(factory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def entries_after_asking():
        monkeypatch.setattr(cache, "_entries", {})
        assert emulator.predict(model=factory).parameters == 15
        return list((tmp_path / "cache" / "gpu-emulator").iterdir())

    (entry,) = entries_after_asking()
    entry.write_bytes(entry.read_bytes()[:100])
    assert entries_after_asking() == [entry] and gzip.decompress(entry.read_bytes())
    monkeypatch.setattr(cache, "_software", lambda: ("another release",))
    assert len(entries_after_asking()) == 2


def test_a_scenario_file_names_a_factory_and_a_folder_beside_itself(cli, factory, tmp_path):
    (tmp_path / "models" / "tiny").mkdir(parents=True)
    (tmp_path / "models" / "tiny" / "config.json").write_text(json.dumps(GRANITE))
    (tmp_path / "rows.csv").write_text("model,gpus\nzoo.py:build,1\nmodels/tiny,1\n")
    answers = cli("predict", "--scenarios", tmp_path / "rows.csv", "--json").json
    assert [answer["parameters"] for answer in answers] == [15, real_count(GRANITE)]


def test_without_a_library_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r"needs diffusers.*gpu-emulator\[models\]"):
        emulator.predict(model={"_class_name": "UNet2DModel", "sample_size": 24})


def test_a_name_on_the_hub_is_read_from_the_local_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    for folder in ("refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("abc")
    (repository / "snapshots" / "abc" / "config.json").write_text(json.dumps(GRANITE))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    answer = emulator.predict(model="someone/tiny")
    assert (answer.model_name, answer.parameters) == ("tiny", real_count(GRANITE))


@pytest.mark.parametrize(
    "settings",
    [GRANITE, {"model_type": "t5", "d_model": 32, "d_ff": 48, "num_layers": 5, "decoder_start_token_id": 0}],
)
def test_one_block_of_each_kind_unrolls_to_the_whole_capture(settings):
    model = model_of(make_scenario({"model": settings, "seq_len": 16}))
    compact, whole = model.captured_in("fp32", None, False), model.listed
    assert len(compact.primitives) < 0.7 * len(whole.primitives)

    def work(trace):
        rows = (row for row in trace.primitives if row.kind != "view")
        return Counter((row.phase, row.name.rstrip("_"), row.flops) for row in rows)

    assert work(unrolled(compact)) == work(whole) and compact.parameter_count == whole.parameter_count
    if settings is GRANITE:
        assert graph(unrolled(compact)) == graph(whole)


def test_blocks_of_two_kinds_are_each_counted():
    step = step_of(config("cohere2", sliding_window=8, num_hidden_layers=16), seq_len=16)
    masks = Counter(
        row.masked for row in step.primitives if row.kind == "attention" and row.phase == "forward"
    )
    assert masks == {True: 12, False: 4}


def test_a_captured_language_model_is_answered_as_its_written_twin_is():
    """Granite is Llama with four more multiplications by a constant."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "vocab_size": 32000}
    split = {"gpus": 8, "tp": 2, "pp": 2, "framework": "transformers"}
    adapters = {
        "precision": "bf16",
        "tuning": "lora",
        "recompute": "full",
        "kernels": "fused",
        "fused_loss": True,
    }
    for fields in ({"gpus": 8}, split, adapters):
        fields |= {"gpu": "h100", "batch_per_gpu": 8, "tokens": "1B"}
        written, ours = (
            emulator.predict(model=config(kind, **sizes), **fields) for kind in ("llama", "granite")
        )
        for name in ("precision", "strategy", "optimizer", "clip", "input", "framework", "samples"):
            assert ours.scenario[name] == written.scenario[name]
        assert (ours.parameters, ours.trained_parameters) == (written.parameters, written.trained_parameters)
        assert ours.mfu * ours.step_seconds == pytest.approx(written.mfu * written.step_seconds, rel=0.01)
        assert ours.step_seconds == pytest.approx(written.step_seconds, rel=0.06)
        assert ours.peak_memory_bytes == pytest.approx(written.peak_memory_bytes, rel=0.03)


def test_only_padding_gives_attention_a_mask():
    for padding in (False, True):
        rows = step_of(GRANITE, seq_len=16, padding=padding).primitives
        assert {row.masked for row in rows if row.kind == "attention"} == {padding}


def test_a_tower_works_only_on_media():
    def tower_flops(**fields):
        rows = step_of(LLAVA, seq_len=64, **fields).primitives
        return sum(row.flops for row in rows if "vision_tower" in row.layer)

    assert tower_flops() == 0 < tower_flops(media="3x32x32")
    idle = emulator.predict(model=LLAVA, seq_len=64)
    assert idle.parameters == real_count(LLAVA, "AutoModelForImageTextToText")
    assert any("--media 3x32x32" in warning for warning in idle.warnings)
    with pytest.raises(InputError, match="takes 16 of a sample's 8 tokens"):
        emulator.predict(model=LLAVA, seq_len=8, media="3x32x32")


def test_an_encoder_reads_as_many_tokens_as_media_says():
    settings = {"model_type": "t5", "d_model": 32, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0}
    step = step_of(settings, seq_len=8, media="seq:24")
    rows = (row for row in step.primitives if row.kind == "attention" and row.phase == "forward")
    assert [step.tensors[row.writes[0]].shape[2] for row in rows] == [24, 8, 8]


def test_the_head_is_the_one_that_architectures_names():
    settings = config("llama", architectures=["LlamaForSequenceClassification"], pad_token_id=None)
    answer = emulator.predict(model=settings, seq_len=16)
    assert answer.parameters == real_count(settings, "AutoModelForSequenceClassification")


def test_a_type_is_read_from_a_part_of_the_config():
    settings = LLAVA | {"text_config": LLAVA["text_config"] | {"dtype": "bfloat16"}}
    trace = emulator.capture(json.dumps(settings), input="seq:16")
    assert {trace.tensors[weight.tensor].dtype for weight in trace.parameters} == {"bf16"}


def test_quantised_weights_keep_their_size_or_are_refused():
    settings = GRANITE | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}

    def frozen_bytes(model):
        step = step_of(model, seq_len=16, tuning="lora", precision="bf16")
        return next(
            step.tensors[w.tensor].bytes for w in step.parameters if w.name.endswith("up_proj.weight")
        )

    assert frozen_bytes(settings) == pytest.approx(frozen_bytes(GRANITE) * (4.5 / 16), rel=0.01)
    with pytest.raises(InputError, match="only adapters can be trained"):
        emulator.predict(model=settings, seq_len=16)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": {"model_type": "granit"}}, "has no model type 'granit'. Did you mean 'granite'"),
        (
            {
                "model": config(
                    "switch_transformers",
                    num_layers=2,
                    num_decoder_layers=2,
                    num_sparse_encoder_layers=1,
                    num_sparse_decoder_layers=1,
                    decoder_start_token_id=0,
                )
            },
            "shapes that depend on its data",
        ),
        ({"model": config("bert"), "fused_loss": True}, "no loss that Liger can fuse"),
        ({"model": GRANITE, "layers": 2}, "Change the config instead"),
        ({"model": GRANITE, "input": "3x8x8"}, "Write it like seq:"),
        ({"model": GRANITE, "media": "3x8x8"}, "takes no 3x8x8 beside its --input"),
        ({"model": "resnet18", "media": "3x8x8"}, "vision-language or speech"),
    ],
)
def test_what_does_not_suit_a_model_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        emulator.predict(**fields)


@pytest.mark.parametrize("run", ["bert-base.2", "t5-base.0", "lstm.1"])
def test_a_capture_runs_the_products_and_holds_the_memory_that_a_gpu_did(run):
    row = next(row for row in read_scenarios(MEASURED / "steps.csv") if row.carried["source"] == run)
    real, types = Counter(), {"float": "fp32", "c10::BFloat16": "bf16", "c10::Half": "fp16"}
    with gzip.open(MEASURED / "operators.csv.gz", "rt") as file:
        for call in csv.DictReader(file):
            if (call["machine"], call["run"]) == (row.carried["machine"], run):
                if call["operator"] in ("aten::mm", "aten::addmm", "aten::bmm"):
                    left, right = [shape for shape in json.loads(call["shapes"]) if len(shape) > 1][:2]
                    flops = 2 * torch.Size(left).numel() * right[-1]
                    real[types[json.loads(call["dtypes"])[0]], flops] += float(call["calls"])
                elif "attention" in call["operator"]:
                    real["attention"] += float(call["calls"])
    step = step_of(**row.scenario.given())
    ours, growth = Counter(), row.scenario.batch_per_gpu / step.batch
    for one in step.primitives:
        if one.kind == "attention":
            ours["attention"] += 1
        elif one.kind == "matmul" and "rotary" not in one.layer:  # whose form differs between releases
            ours[step.tensors[one.reads[0]].dtype, round(one.flops * growth ** one.scale[0])] += 1
    assert not ours - real and sum((real - ours).values()) <= 2
    answer = emulator.predict(**row.scenario.given())
    assert answer.peak_memory_bytes / 2**20 == pytest.approx(
        float(row.carried["measured_memory_mib"]), rel=0.02
    )


def test_a_diffusion_transformer_is_given_its_prompt():
    diffusers = pytest.importorskip("diffusers", reason="diffusers is not installed")
    settings = {
        "num_layers": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "caption_projection_dim": 16,
    }
    model = settings | {"_class_name": "SD3Transformer2DModel", "sample_size": 8}
    step = step_of(model, media="seq:20")
    assert step.parameter_count == diffusers.SD3Transformer2DModel(**settings).num_parameters()
    assert {
        step.tensors[row.writes[0]].shape[2] for row in step.primitives[:400] if row.kind == "attention"
    } == {36}


def test_a_downloaded_config_has_transformers_count_on_a_pipeline(samples):
    path = samples / "configs" / "Qwen3-VL-8B-Instruct.json"
    settings = transformers.AutoConfig.for_model(**json.loads(path.read_text()))
    with torch.device("meta"):
        count = getattr(transformers, settings.architectures[0])(settings).num_parameters()
    assert emulator.predict(model=path, gpus=64, pp=4, network="ib-8x400g", seq_len=256).parameters == count


def test_a_layer_that_loops_over_its_tokens_is_pointed_out():
    class Scan(torch.nn.Embedding):
        def forward(self, tokens):
            return sum(super().forward(tokens).tanh().unbind(1))

    for length in (8, 600):
        trace = capture_subject(module_subject(Scan(4, 4)), parse_input(f"seq:{length}"), 2, scales=False)
        assert any("loops over its tokens" in warning for warning in trace.warnings) == (length == 600)


def test_factories_share_one_audit_hook(tmp_path, monkeypatch):
    added, add = [], sys.addaudithook
    monkeypatch.setattr(sys, "addaudithook", lambda hook: (added.append(hook), add(hook)))
    for width in (3, 4):
        path = tmp_path / f"net{width}.py"
        path.write_text(f"import torch\n\ndef make():\n    return torch.nn.Linear({width}, 2)\n")
        assert emulator.predict(model=f"{path}:make").parameters == 2 * width + 2
    assert len(added) <= 1


def test_a_capture_with_ligers_kernels_holds_the_memory_that_a_gpu_did(monkeypatch):
    monkeypatch.setattr("emulator.models.decoders.names.written_decoder", lambda *_: None)
    row = next(
        row for row in read_scenarios(MEASURED / "steps.csv") if row.carried["source"] == "llama1b-liger.0"
    )
    assert model_of(row.scenario).request
    answer = emulator.predict(**row.scenario.given())
    assert answer.peak_memory_bytes / 2**20 == pytest.approx(
        float(row.carried["measured_memory_mib"]), rel=0.03
    )


def test_qlora_says_nothing_of_experts_where_there_are_none():
    assert not emulator.predict(model=GRANITE, seq_len=16, tuning="qlora", precision="bf16").warnings


@pytest.mark.parametrize("fields", [{}, {"tuning": "lora"}, {"precision": "fp8"}])
def test_a_captured_models_mfu_is_at_most_one_and_its_baseline_is_reproduced(fields):
    config = {"model_type": "starcoder2", "num_hidden_layers": 2, "sliding_window": 256}
    fields = {"model": config, "gpu": "h100", "seq_len": "64k", **fields}
    plain = emulator.predict(**fields)
    assert 0 < plain.mfu <= 1
    answer = emulator.predict(**fields, baseline_ms=1200 * plain.step_seconds)
    assert answer.step_seconds == pytest.approx(1.2 * plain.step_seconds, rel=1e-4)


def test_attention_over_a_window_moves_only_the_window():
    class Windows(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(32, 32)

        def forward(self, tokens):
            heads = self.project(tokens).unflatten(-1, (2, 16)).transpose(1, 2)
            attend = torch.nn.functional.scaled_dot_product_attention
            return torch.cat([attend(part, part, part) for part in heads.chunk(16, 2)], 2).flatten(1)

    trace = capture(Windows(), input="256x32", batch=2)
    first = next(row for row in trace.primitives if row.kind == "attention")
    window = 2 * 16 * 32
    assert 2 * window <= first.elements <= 5 * window
