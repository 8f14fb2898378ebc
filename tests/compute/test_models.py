import json
import os
from pathlib import Path

import pytest

from fabricsim import InputError
from fabricsim.compute.model import load_model
from fabricsim.compute.shard import Shard
from fabricsim.spec.base import KeyProblem

LLAMA = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"intermediate_size": 14336, "vocab_size": 128256, "max_position_embeddings": 131072}


def shape_of(model):
    shard = Shard(model, weights="fp4", cache="fp8")
    layers = [
        layer._replace(attention=layer.attention and layer.attention.model_dump(exclude={"layers"}))
        for layer in model.stack
    ]
    keys = {"hidden", "vocabulary", "positions", "gated", "experts", "residual_streams", "residual_block", "checkpoint"}
    return model.model_dump(include=keys), layers, model.parameters, shard.weight_bytes()


@pytest.mark.parametrize(
    ("name", "total", "active", "cache_bytes"),
    [
        ("llama-3.1-8b", 8.03, 8.03, 131_072),
        ("llama-3.1-70b", 70.55, 70.55, 327_680),
        ("llama-3.1-405b", 405.85, 405.85, 516_096),
        ("mixtral-8x7b", 46.70, 12.88, 131_072),
        ("mixtral-8x22b", 140.62, 39.15, 229_376),
        ("qwen3-235b-a22b", 235.09, 22.19, 192_512),
        ("gpt-oss-120b", 116.79, 5.71, 73_728),
        ("deepseek-v3", 671.03, 37.55, 70_272),
    ],
)
def test_presets_have_their_published_sizes(name, total, active, cache_bytes):
    model = load_model(name)
    assert (round(model.parameters / 1e9, 2), round(model.active_parameters / 1e9, 2)) == (total, active)
    assert Shard(model).weight_bytes() == 2 * model.parameters
    assert Shard(model).cache_bytes(1) == cache_bytes


@pytest.mark.parametrize(
    ("name", "billions", "cache", "token_bytes", "state_mb"),
    [
        ("deepseek-v3.2", 671, "fp8", 61 * (656 + 132), 0),
        ("glm-5", 744, "fp8", 78 * (656 + 132), 0),
        ("deepseek-v4-pro", 1600, "fp8", 30 * (584 + 132) / 4 + 31 * 584 / 128, 0),
        ("qwen3.5-397b-a17b", 397, "bf16", 30_720, 45 * (4 * 64 * 128 * 128 + 2 * 3 * 12_288) / 1e6),
        ("kimi-k3", 2800, "bf16", 27_648, 69 * (4 * 96 * 128 * 128 + 2 * 3 * 36_864) / 1e6),
        ("nemotron-3-super", 120, "bf16", 8192, 40 * (4 * 128 * 64 * 128 + 2 * 3 * 10_240) / 1e6),
        ("gemma-4-31b", 30.7, "bf16", 81_920, 0),
        ("minimax-m2", 230, "bf16", 62 * 8 * 256 * 2, 0),
        ("kimi-k2", 1040, "bf16", 61 * 576 * 2, 0),
        ("minimax-m3", 428, "bf16", 60 * 2048 + 57 * 256, 0),
    ],
)
def test_todays_presets_have_their_published_sizes(name, billions, cache, token_bytes, state_mb):
    model = load_model(name)
    shard = Shard(model, cache=cache)
    assert model.parameters / 1e9 == pytest.approx(billions, rel=0.02)
    assert shard.weight_bytes() == 2 * model.parameters
    assert shard.cache_bytes(2**17) - shard.cache_bytes(2**16) == 2**16 * token_bytes
    assert shard.state_bytes() / 1e6 == state_mb


needs_configs = pytest.mark.skipif("FABRICSIM_DATA" not in os.environ, reason="needs the publishers' files")


def published(name):
    (path,) = Path(os.environ["FABRICSIM_DATA"], "model-configs").glob(f"*{name}.json")
    return load_model(path)


@needs_configs
@pytest.mark.parametrize(
    ("name", "preset"),
    [
        *((name, name) for name in ("Qwen3-30B-A3B", "Qwen3-32B", "DeepSeek-V3", "Llama-3.1-70B", "gpt-oss-120b")),
        *((name, name) for name in ("DeepSeek-V3.2", "DeepSeek-V4-Pro", "GLM-5", "Qwen3.5-397B-A17B", "Kimi-K3")),
        ("MiniMax-M3", "minimax-m3"),
        ("Gemma-4-31B-IT-NVFP4", "gemma-4-31b-nvfp4"),
        ("DeepSeek-V4-Flash", "deepseek-v4-flash"),
        ("MiMo-V2-Flash", "mimo-v2-flash"),
        ("Llama-4-Maverick-17B-128E-Instruct", "llama-4-maverick"),
        ("Nemotron-3-Super-120B-A12B-FP8", "nemotron-3-super"),
    ],
)
def test_presets_match_the_publishers_configs(name, preset):
    assert shape_of(published(name)) == shape_of(load_model(preset))


@needs_configs
@pytest.mark.parametrize(
    ("name", "billions", "token_bytes"),
    [
        ("DeepSeek-V4-Flash", 284, 21 * (1024 + 132) / 4 + 20 * 1024 / 128),
        ("MiMo-V2-Flash", 309, 9 * 4 * (192 + 128) * 2),
        ("Llama-4-Maverick-17B-128E-Instruct", 400, 12 * 4096),
        ("DeepSeek-V3.1-NVFP4", 671, 70_272),
    ],
)
def test_configs_without_a_preset(name, billions, token_bytes):
    shard = Shard(published(name))
    assert shard.model.parameters / 1e9 == pytest.approx(billions, rel=0.01)
    assert shard.cache_bytes(2**17) - shard.cache_bytes(2**16) == 2**16 * token_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_by_path_or_folder_and_nested(write, encoding):
    path = Path(
        write(
            "mine/config.json", json.dumps({"text_config": LLAMA | {"hidden_size": 4096.0}}, indent=1).encode(encoding)
        )
    )
    assert shape_of(load_model(path)) == shape_of(load_model("llama-3.1-8b"))
    assert load_model(path.parent).name == "mine"


@pytest.mark.parametrize(
    ("keys", "window_layers"),
    [
        ({"sliding_window": 4096}, 32),
        ({"sliding_window": 4096, "use_sliding_window": False}, 0),
        ({"sliding_window": 4096, "max_window_layers": 28}, 4),
        ({"sliding_window": 4096, "model_type": "gemma2"}, 16),
        ({"sliding_window": 4096, "sliding_window_pattern": 8}, 28),
        ({"sliding_window": 4096, "layer_types": ["sliding_attention", "full_attention"] * 16}, 16),
    ],
)
def test_each_familys_sliding_windows(write, keys, window_layers):
    shard = Shard(load_model(write("m.json", LLAMA | keys)))
    assert shard.cache_bytes(10_000) == 4096 * (window_layers * 4096 + (32 - window_layers) * 10_000)


@pytest.mark.parametrize(
    ("keys", "shared_width", "dense_layers"),
    [
        ({"num_local_experts": 8}, 0, 0),
        ({"n_routed_experts": 64, "n_shared_experts": 2, "first_k_dense_replace": 1}, 2048, 1),
        ({"num_experts": 60, "shared_expert_intermediate_size": 5632, "mlp_only_layers": [0, 5]}, 5632, 2),
        ({"num_local_experts": 16, "model_type": "llama4_text", "interleave_moe_layer_step": 2}, 1024, 16),
    ],
)
def test_each_familys_experts(write, keys, shared_width, dense_layers):
    config = LLAMA | keys | {"num_experts_per_tok": 2, "moe_intermediate_size": 1024}
    experts = load_model(write("m.json", config)).experts
    assert (experts.shared_width, experts.dense_layers) == (shared_width, dense_layers)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "m.json:1: not valid JSON"),
        ("[]", "not a JSON object"),
        ({}, "num_hidden_layers: missing"),
        (LLAMA | {"hidden_size": "big"}, "hidden_size: must be a positive whole number"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads: must be"),
        (LLAMA | {"num_key_value_heads": 5}, "must divide the 32 query heads"),
        (LLAMA | {"mamba_d_state": 16}, "not modelled"),
    ],
)
def test_bad_configs(write, content, message):
    with pytest.raises(InputError, match=message):
        load_model(write("m.json", content))


def test_sharding_divides_weights_but_replicates_what_it_must():
    llama, deepseek = load_model("llama-3.1-70b"), load_model("deepseek-v3")
    shard = Shard(llama, tp=8, pp=3)
    assert sum(map(shard.weight_bytes, range(3))) == 2 * llama.parameters / 8
    assert Shard(llama, tp=16, cache="fp8").cache_bytes(1) == Shard(llama, tp=8, cache="fp8").cache_bytes(1) == 20_480
    assert Shard(deepseek, tp=8).cache_bytes(1) == 70_272
    wide, wider = (Shard(deepseek, ep=ep, weights="fp8") for ep in (128, 256))
    assert wide.weight_bytes() - wider.weight_bytes() == 58 * 44_040_192
    assert (wide.gpus, wide.dp, Shard(deepseek, tp=8, ep=2).expert_width) == (128, 128, 512)


def test_gpt_oss_quantizes_its_experts_alone():
    model, experts = load_model("gpt-oss-120b"), 36 * 128 * 3 * 2880**2
    assert Shard(model, weights="fp4").weight_bytes() == 2 * (model.parameters - experts) + experts * 4.25 / 8


def test_other_models_take_nvfp4():
    model, embeddings = load_model("llama-3.1-70b"), 2 * 128_256 * 8192
    assert Shard(model, weights="fp4").weight_bytes() == 2 * embeddings + (model.parameters - embeddings) * 4.5 / 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention": [{"kind": "stat"}]}, "m.yaml:2: attention.0.kind: 'stat' is not a choice; did you mean 'state'"),
        ({"attention": [{"kind": "state", "key_size": 8}]}, "attention.0.value_size: missing"),
        ({"attention": [{"kind": "grouped", "layers": "2-4"}]}, "attention.0.layers: there is no layer 4"),
        ({"attention": [{"kind": "grouped", "layers": "all"}]}, "'all' is not a set of layers"),
        ({"attention": [{"kind": "grouped", "kv_heads": 3}]}, "attention.0.kv_heads: must divide"),
        ({"attention": [{"kind": "grouped", "window": 8, "chunk": 8}]}, "attention.0.chunk: give `window` or"),
        ({"attention": [{"kind": "grouped"}, {"kind": "none"}]}, "attention.1.layers: an earlier entry also leaves"),
        ({"attention": [{"kind": "none"}]}, "no layer has attention"),
        ({"mlps": [{"kind": "none", "layers": 1}, {"kind": "dense", "layers": "0-1"}]}, "also names layer 1"),
        ({"mlps": [{"kind": "experts"}]}, "mlps.0.kind: the model has no `experts`"),
        ({"precisions": [{"matrices": ["mlp"], "layers": 9}]}, "precisions.0.layers: there is no layer 9"),
    ],
)
def test_bad_lists_of_layers(write, keys, message):
    shape = {"layers": 4, "hidden": 64, "heads": 4, "kv_heads": 4, "head_size": 16, "width": 64, "vocabulary": 100}
    with pytest.raises(InputError, match=message):
        load_model(write("m.yaml", keys | shape))


def test_tensor_parallelism_must_divide_every_kind_of_heads():
    with pytest.raises(KeyProblem, match=r"does not divide the 32 and 64 heads of qwen3\.5-397b-a17b"):
        Shard(load_model("qwen3.5-397b-a17b"), tp=64)


def test_a_draft_layer_has_a_cache_and_experts():
    (layer,) = load_model("nemotron-3-super").draft().stack
    assert (layer.attention.kind, layer.experts) == ("grouped", True)


def test_a_shallower_model_keeps_its_kinds_in_proportion():
    kinds = [layer.attention.kind for layer in load_model("qwen3.5-397b-a17b").with_layers(8).stack]
    assert kinds == ["state"] * 6 + ["grouped"] * 2


@pytest.mark.parametrize(("layout", "key"), [({"tp": 3}, "tp"), ({"pp": 62}, "pp"), ({"tp": 8, "ep": 12}, "ep")])
def test_impossible_layouts(layout, key):
    with pytest.raises(KeyProblem) as problem:
        Shard(load_model("deepseek-v3"), **layout)
    assert problem.value.key == key
