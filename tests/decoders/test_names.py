"""What `model` may name, and how a config.json or a shape is read or refused."""

import json

import pytest

import emulator
from emulator.common.errors import InputError
from emulator.models.decoders.counts import parameters
from emulator.models.decoders.names import decoder_names, find_decoder
from tests.decoders.small import config_of


@pytest.fixture
def read(tmp_path):
    def from_file(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return find_decoder(str(tmp_path / "config.json"), {})

    return from_file


@pytest.mark.parametrize(
    ("spellings", "published"),
    [
        (
            "llama-3.1-8b meta-llama/Llama-3.1-8B-Instruct meta-llama/Meta-Llama-3-8B Llama3.1_8B",
            8_030_261_248,
        ),
        ("llama-2-7b meta-llama/Llama-2-7b-chat-hf", 6_738_415_616),
        ("gpt2 openai-community/gpt2", 124_439_808),
        ("gpt2-large", 774_030_080),
        ("llama-8b Llama_8B", 8_030_261_248),
        ("deepseek-v3 deepseek-ai/DeepSeek-R1", 671_026_404_352),
        ("gpt-oss-20b openai/gpt-oss-20b", 20_914_757_184),
        ("gemma-3-4b google/gemma-3-4b-it", 4_300_079_472),
        ("llama-3.1-405b", 405_853_388_800),
        ("qwen2.5-7b Qwen/Qwen2.5-7B-Instruct", 7_615_616_512),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("mixtral-8x7b mistralai/Mixtral-8x7B-Instruct-v0.1", 46_702_792_704),
        ("gemma-2-9b google/gemma-2-9b-it", 9_241_705_984),
        ("phi-3-mini-4k microsoft/Phi-3-mini-4k-instruct", 3_821_079_552),
        ("gpt3-175b GPT-3-175B", 174_615_846_912),
    ],
)
def test_named_models_have_their_published_sizes(spellings, published):
    assert {parameters(find_decoder(each, {})) for each in spellings.split()} == {published}


def test_every_listed_name_finds_itself_without_warnings():
    found = [find_decoder(name, {}) for name in decoder_names()]
    assert [decoder.name for decoder in found] == decoder_names()
    assert all(len(decoder.warnings) == bool(decoder.tower) for decoder in found)


@pytest.mark.parametrize("name", ["bert-base", "transformer", "llama-3.1-9b", "x/llama-3.1-8b", "", "\0"])
def test_other_names_are_no_decoders(name):
    assert find_decoder(name, {"layers": 2}) is None


def test_a_folder_takes_a_name_only_if_it_is_written_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("alexnet", "qwen3-8b", "mine"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config_of("llama")))
    assert find_decoder("alexnet", {}) is None
    assert [find_decoder(name, {}).layers for name in ("qwen3-8b", "./qwen3-8b", "alexnet/", "mine")] == [
        36,
        2,
        2,
        2,
    ]
    assert find_decoder("mine", {}).name == "mine"


def test_an_older_name_is_its_config_with_defaults_of_its_own():
    old = emulator.predict(model="llama-1b", gpus=2)
    fields = {name: old.scenario[name] for name in ("precision", "strategy", "optimizer", "clip", "input")}
    assert list(fields.values()) == ["fp32", "dp", "adam", False, "seq:2048"]
    assert emulator.predict(model="llama-3.2-1b", gpus=2, **fields).step_seconds == old.step_seconds
    whole = emulator.predict(model="gpt2", gpus=2, global_batch=12).scenario
    assert (whole["batch_per_gpu"], whole["accumulation"]) == (6, 1)
    assert emulator.predict(model="gpt2").scenario["batch_per_gpu"] == 8
    assert emulator.predict(model="gpt2", params="130M").parameters == 130e6


def test_a_shape_alone_gives_llama_2_and_gpt_3():
    shape = {"layers": 32, "hidden": 4096}
    assert parameters(find_decoder("llama", shape)) == parameters(find_decoder("llama-2-7b", {}))
    gpt = find_decoder("GPT", {"layers": 96, "hidden": 12288, "vocab": 51200})
    assert parameters(gpt) == parameters(find_decoder("gpt3-175b", {}))


def test_overrides_carry_along_what_followed_from_them():
    wide = find_decoder("llama-2-7b", {"heads": 16, "layers": 32})
    assert (wide.name, wide.kv_heads, wide.head_dim) == ("llama-2-7b (heads=16)", 16, 256)
    grouped = find_decoder("qwen3-32b", {"heads": 32})
    assert (grouped.kv_heads, grouped.head_dim) == (8, 128)
    assert find_decoder("gpt3-175b", {"hidden": 1536}).ffn == 6144
    assert find_decoder("mixtral-8x7b", {"experts": 0}).top_k == 0
    assert find_decoder("llama-2-7b", {"experts": 4}).top_k == 2


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        ("llama", {"hidden": 512}, "needs layers"),
        ("llama", {"layers": 2, "hidden": 100}, "Give the heads"),
        ("gpt", {"layers": 2, "hidden": 100, "heads": 3}, "does not divide among 3 heads"),
        ("llama-3.1-8b", {"kv_heads": 5}, "Choose from 1, 2, 4, 8, 16, 32"),
        ("llama-3.1-8b", {"head_dim": 63}, "even head_dim"),
        ("llama-3.1-8b", {"layers": 10**9}, "layers must be a whole number from 1 to 512"),
        ("llama-3.1-8b", {"top_k": 2}, "has none"),
        ("mixtral-8x7b", {"top_k": 9}, "from 1 to the number of experts"),
        ("deepseek-ai/DeepSeek-V3", {"head_dim": 64}, "nothing beside the 64 rotated"),
        ("missing/config.json", {}, "cannot be read"),
    ],
)
def test_impossible_models_are_refused(model, shape, message):
    with pytest.raises(InputError, match=message):
        find_decoder(model, shape)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        ([], "no model_type"),
        (config_of("qwen3_moe", mlp_only_layers="0"), "mlp_only_layers must be a list"),
        (config_of("phi3", partial_rotary_factor=2), "partial_rotary_factor must be"),
        (config_of("llama", quantization_config="awq"), "quantization_config must hold"),
        (config_of("llama", hidden_size="64"), "hidden_size must be a whole number"),
        (config_of("llama", num_hidden_layers=True), "num_hidden_layers must be"),
        (config_of("llama", tie_word_embeddings="false"), "true or false"),
        (config_of("llama", attention_dropout=float("inf")), "attention_dropout must be"),
        (config_of("mistral", sliding_window=-1), "sliding_window must be"),
        (config_of("gemma2", layer_types=["linear_attention"] * 2), "layer_types"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_bad_configs_are_refused_by_key(read, config, message):
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        read(config)


@pytest.mark.parametrize(
    "extra",
    [
        {"auto_map": {"AutoModel": "mine.Model"}},
        {"sliding_window": 16},
        {"memory_layers": 3},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_is_not_modelled_is_named_in_a_warning(read, extra):
    decoder = read(config_of("llama", **extra))
    assert len(decoder.warnings) == 1 and next(iter(extra)) in decoder.warnings[0]
    assert windows(decoder) == [0, 0]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert"},
        config_of("gpt2", add_cross_attention=True),
        config_of("llama", hidden_act="xielu"),
        config_of("llama", architectures=["LlamaForSequenceClassification"]),
        config_of("llama", num_key_value_heads=[2, 4]),
        {"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}},
    ],
)
def test_what_no_written_model_describes_is_left_to_a_capture(read, config):
    assert read(config) is None


def windows(decoder):
    return [decoder.blocks[kind][0].core.window for kind in decoder.pattern]


@pytest.mark.parametrize(
    ("config", "window"),
    [
        (config_of("mistral"), [4096, 4096]),
        (config_of("mistral", sliding_window=None), [0, 0]),
        (config_of("gemma2", sliding_window=16), [16, 0]),
        (config_of("qwen2", sliding_window=16, max_window_layers=0), [0, 0]),
        (
            config_of("qwen2", use_sliding_window=True, num_hidden_layers=4, max_window_layers=3),
            [0, 0, 0, 4096],
        ),
        (config_of("qwen3", use_sliding_window=True, layer_types=["sliding_attention"] * 2), [4096, 4096]),
    ],
)
def test_windows(read, config, window):
    assert windows(read(config)) == window


def test_a_cached_model_is_named_after_its_repository(tmp_path):
    (snapshot := tmp_path / "models--someone--Small-1M" / "snapshots" / "2290a626").mkdir(parents=True)
    notes = {"is_llama_config": True, "transformers.js_config": {"kv_cache_dtype": "float16"}}
    (snapshot / "config.json").write_text(json.dumps({"model_type": "llama", **notes}))
    decoder = find_decoder(str(snapshot), {})
    assert (decoder.name, decoder.warnings) == ("Small-1M", ())
    with pytest.raises(InputError, match="one of the folders in snapshots"):
        find_decoder(str(snapshot.parents[1]), {})


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        ("someone/Small-1M", "Check the name and the connection"),
        ("microsoft/resnet-50", "Did you mean 'resnet50'?"),
        ("my bert/model.safetensors", "Give the model's config.json"),
        ("./adapter", "Give the base model's config.json"),
        ("adapter/adapter_config.json", "Give the base model's config.json"),
    ],
)
def test_what_hugging_face_calls_a_model_gets_a_fix_that_fits(cli, tmp_path, monkeypatch, model, fix):
    monkeypatch.chdir(tmp_path)
    for name in ("my bert/config.json", "my bert/model.safetensors", "adapter/adapter_config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"model_type": "bert"}')
    outcome = cli("predict", "--model", model)
    assert outcome.status == 2 and fix in outcome.err


def test_a_table_of_positions_bounds_the_default_length_and_warns_beyond_it(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "n_layer": 2, "n_positions": 512})
    )
    usual, longer = (emulator.predict(model=str(tmp_path), seq_len=each) for each in (None, 1024))
    assert usual.scenario["input"] == "seq:512"
    assert ["512 learned positions" in " ".join(p.warnings) for p in (usual, longer)] == [False, True]


def test_copies_of_key_heads_are_warned_about():
    p = emulator.predict(model="llama-3.1-8b", layers=2, kv_heads=2, gpus=4, tp=4)
    assert any("copy of one" in each for each in p.warnings)
