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
    return model.model_dump(exclude={"name"} | ({"width"} if not model.dense_layers else set()))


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


@pytest.mark.skipif("FABRICSIM_DATA" not in os.environ, reason="needs the publishers' files")
@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3-32B", "DeepSeek-V3", "Llama-3.1-70B", "gpt-oss-120b"])
def test_presets_match_the_publishers_configs(name):
    (path,) = Path(os.environ["FABRICSIM_DATA"], "model-configs").glob(f"*{name}.json")
    assert shape_of(load_model(path)) == shape_of(load_model(name))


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


@pytest.mark.parametrize(("layout", "key"), [({"tp": 3}, "tp"), ({"pp": 62}, "pp"), ({"tp": 8, "ep": 12}, "ep")])
def test_impossible_layouts(layout, key):
    with pytest.raises(KeyProblem) as problem:
        Shard(load_model("deepseek-v3"), **layout)
    assert problem.value.key == key
