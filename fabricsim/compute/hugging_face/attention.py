"""Each layer's attention, as an entry of a model file's `attention`."""

from typing import Any

from fabricsim.compute.hugging_face.config import Config

Entry = dict[str, Any]

# What the keys that list every layer call each kind. `none` is a layer that has only an MLP or experts.
_LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention"), "full"),
    **dict.fromkeys(("linear_attention", "mamba"), "state"),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"), "sparse"),
    **dict.fromkeys(("moe", "mlp"), "none"),
    "sliding_attention": "window",
    "chunked_attention": "chunk",
}
_LISTS: dict[str, dict[Any, str]] = {
    "layer_types": _LAYER_TYPES,
    "layers_block_type": _LAYER_TYPES,
    "hybrid_override_pattern": {"M": "state", "*": "full", "E": "none", "-": "none"},
    "hybrid_layer_pattern": {0: "full", 1: "window"},
    "attn_type_list": {0: "state", 1: "full"},
}
_COMPRESSED_TYPES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# Families whose every nth layer alone sees the whole context, without saying so.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma4": 6, "llama4": 4, "cohere2": 4, "gpt_oss": 2, "qwen3_next": 4}
# Families that gate attention's output without saying so.
_GATED = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "afmoe", "hy_v4", "minicpm5_moe")


def _kinds(config: Config, layers: int) -> list[str]:
    listed = [[names[each] for each in config.by_layer(key, layers, names)] for key, names in _LISTS.items()]
    period_key = config.given(
        "full_attention_interval", "sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"
    )
    if config.data.get("full_attn_mod") == 1:
        config.given("full_attn_mod")
    first_windowed = config.number("max_window_layers", default=0)
    linear = config.part("linear_attn_config")
    linear.given("full_attn_layers")
    if kinds := next(filter(None, listed), None):
        linear.given("kda_layers")
        # These only say how the list was made.
        config.given("prefix_dense_sliding_window_pattern", "layer_switch", "order_of_interleaved_layers")
        return kinds
    if counted_from_one := linear.items("kda_layers"):
        return ["state" if layer + 1 in counted_from_one else "full" for layer in range(layers)]
    if "mamba_n_heads" in config.data and (full := config.items("attn_layer_indices")):
        return ["full" if layer in full else "state" for layer in range(layers)]
    local = "window" if "sliding_window" in config.data or "attention_chunk_size" not in config.data else "chunk"
    if period_key == "full_attention_interval" or config.family == "qwen3_next":
        local = "state"
    if local == "chunk" and (rotated := config.by_layer("no_rope_layers", layers, (0, 1))):
        return [local if each else "full" for each in rotated]
    if period_key and isinstance(letters := config.data[period_key], str) and letters and not letters.strip("LG"):
        return [local if letters[layer % len(letters)] == "L" else "full" for layer in range(layers)]
    if period := config.number(period_key) if period_key else _FULL_EVERY.get(config.family):
        return [local if (layer + 1) % period else "full" for layer in range(layers)]
    return [local if layer >= first_windowed else "full" for layer in range(layers)]


def main_heads(config: Config) -> dict[str, int]:
    heads = config.number("num_attention_heads")
    return {
        "heads": heads,
        "kv_heads": config.number("num_key_value_heads", "num_query_groups", default=heads),
        "head_size": config.number(
            "qk_nope_head_dim", "head_dim", "attention_head_dim", default=config.number("hidden_size") // heads
        ),
    }


def latent_sizes(config: Config) -> dict[str, int] | None:
    if not (kv_rank := config.number("kv_lora_rank", default=0)):
        return None
    config.given("qk_head_dim", "use_mla")
    return {
        "query_rank": config.number("q_lora_rank", default=0),
        "kv_rank": kv_rank,
        "rope_size": config.number("qk_rope_head_dim"),
        "value_size": config.number("v_head_dim"),
    }


def _is_gated(config: Config) -> bool:
    keys = "attn_output_gate", "attention_output_gate", "use_attention_gate", "mla_use_output_gate"
    return config.flag(*keys, default=config.family in _GATED)


def _indexer(config: Config) -> dict[str, int]:
    return {"heads": config.number("index_n_heads"), "head_size": config.number("index_head_dim")}


def _state(config: Config) -> Entry:
    name = config.text("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    entry: Entry = {"kind": "state", "precision": "bf16" if name in ("bfloat16", "float16") else "fp32"}
    linear = config.part("linear_attn_config")
    convolution = config.number(
        "linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "short_conv_kernel_size", default=4
    )
    entry["convolution"] = linear.number("short_conv_kernel_size", default=convolution)
    if "linear_num_value_heads" in config.data:
        keys = {"heads": "linear_num_value_heads", "key_heads": "linear_num_key_heads"}
        keys |= {"key_size": "linear_key_head_dim", "value_size": "linear_value_head_dim"}
        config.given("linear_allow_neg_eigval", "output_gate_type")
        return entry | {name: config.number(key) for name, key in keys.items()}
    if linear.data or "linear_num_heads" in config.data:
        holder, prefix = (linear, "") if linear.data else (config, "linear_")
        heads, size = holder.number(f"{prefix}num_heads"), holder.number(f"{prefix}head_dim")
        ranks = {"gate_rank": 0 if holder.flag("use_full_rank_gate") else size, "decay_rank": size}
        return entry | {"heads": heads, "key_size": size, "value_size": size} | ranks
    if config.given("mamba_num_heads", "mamba_n_heads"):
        config.given("expand", "mamba_expand", "chunk_size", "mamba_hidden_act", "time_step_rank")
        return entry | {
            "heads": config.number("mamba_num_heads", "mamba_n_heads"),
            "key_heads": config.number("n_groups", "mamba_n_groups", "mamba_num_groups"),
            "key_size": config.number("ssm_state_size", "mamba_d_state", "mamba_state_dim"),
            "value_size": config.number("mamba_head_dim", "mamba_d_head"),
        }
    if not config.family.startswith("minimax"):
        key = config.given(*_LISTS, "full_attention_interval") or "model_type"
        raise config.error(key, "this kind of layer is not modelled: a state of unknown size; write a model file")
    # Lightning attention has the heads of the other layers.
    config.given("block_size")
    main = main_heads(config)
    sizes = dict.fromkeys(("key_size", "value_size"), main["head_size"])
    return entry | {"heads": main["heads"], "convolution": 0} | sizes


def _compressed(config: Config, layers: int) -> list[Entry]:
    rates = config.part("compress_rates")
    by_type = {name: rates.number(name, default=ratio) for name, ratio in _COMPRESSED_TYPES.items()}
    names = config.by_layer("layer_types", layers, by_type)
    ratios = config.by_layer("compress_ratios", layers, by_type.values())
    if not names and not ratios:
        raise config.error("compress_ratios", "missing; give each layer's ratio")
    main = main_heads(config)
    if main["kv_heads"] > 1:
        raise config.error("num_key_value_heads", "compressed attention with several entries is not modelled; give 1")
    entry = {"kind": "compressed", "heads": main["heads"], "head_size": main["head_size"]}
    keys = {
        "query_rank": "q_lora_rank",
        "out_groups": "o_groups",
        "out_rank": "o_lora_rank",
        "window": "sliding_window",
    }
    entry |= {name: config.number(key) for name, key in keys.items()}
    entry["rope_size"] = config.number("qk_rope_head_dim", default=main["head_size"] // 8)
    sparse = {"indexer": _indexer(config), "top_k": config.number("index_topk")}
    return [
        entry | {"ratio": ratio} | (sparse if ratio == by_type["compressed_sparse_attention"] else {})
        for ratio in [by_type[name] for name in names] or ratios
    ]


def _has_indexer(config: Config, layers: int) -> list[bool]:
    names = {"full": True, "shared": False, "F": True, "S": False}
    listed = [config.by_layer(key, layers, names) for key in ("indexer_types", "index_topk_pattern")]
    period, offset = config.number("index_topk_freq", default=1), config.number("index_skip_topk_offset", default=2)
    if entries := listed[0] or listed[1]:
        return [names[each] for each in entries]
    return [max(layer - offset + 1, 0) % max(1, period) == 0 for layer in range(layers)]


def _latent(config: Config, sizes: dict[str, int], layers: int) -> list[Entry]:
    main = main_heads(config)
    entry: Entry = {"kind": "latent", "heads": main["heads"], "head_size": main["head_size"]} | sizes
    if _is_gated(config):
        entry["gate"] = True
    if not (top_k := config.number("index_topk", default=0)):
        return [entry] * layers
    entry |= {"kind": "sparse-latent", "top_k": top_k}
    return [entry | ({"indexer": _indexer(config)} if own else {}) for own in _has_indexer(config, layers)]


def _grouped(config: Config, layer: int, kind: str, layers: int) -> Entry:
    entry: Entry = {"kind": "grouped", "value_size": config.number("v_head_dim", default=0)} | main_heads(config)
    local = {"heads": "swa_num_attention_heads", "kv_heads": "swa_num_key_value_heads"}
    local |= {"head_size": "swa_head_dim", "value_size": "swa_v_head_dim"}
    full, keys_as_values = {"head_size": "global_head_dim"}, config.flag("attention_k_eq_v")
    if keys_as_values:
        full["kv_heads"] = "num_global_key_value_heads"
    config.given(*local.values(), "global_head_dim", "num_global_key_value_heads")
    entry |= {
        name: config.number(key, default=entry[name]) for name, key in (full if kind == "full" else local).items()
    }
    by_layer = config.part("per_layer_config")
    if key := next((key for key in by_layer.data if key.lstrip("0") == str(layer).lstrip("0")), None):
        own = {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_size": "head_dim"}
        entry |= {name: by_layer.part(key).number(each, default=entry[name]) for name, each in own.items()}
    if entry["value_size"] in (0, entry["head_size"]):
        del entry["value_size"]
    if _is_gated(config):
        entry["gate"] = True
    if layer >= layers - config.number("num_kv_shared_layers", default=0):
        entry["projects"] = "none"
    elif keys_as_values and kind == "full":
        entry["projects"] = "keys"
    return entry


def _block_sparse(config: Config, kinds: list[str]) -> list[Entry]:
    """What each layer adds to its grouped heads."""
    nested, is_sparse = config.part("sparse_attention_config"), [kind == "sparse" for kind in kinds]
    if nested.data:
        # The first and the latest blocks are among those picked.
        nested.given("sparse_init_block", "sparse_local_block")
        is_on, listed = nested.flag("use_sparse_attention", default=True), "sparse_attention_freq"
        is_sparse = [is_on and bool(each) for each in nested.by_layer(listed, len(kinds), (0, 1)) or [1] * len(kinds)]
        no_values = nested.by_layer("sparse_disable_index_value", len(kinds), (0, 1)) or is_sparse
        if any(sparse and not off for sparse, off in zip(is_sparse, no_values, strict=True)):
            raise nested.error("sparse_disable_index_value", "an indexer with values is not modelled; give 1")
        keys = "sparse_block_size", "sparse_topk_blocks", "sparse_num_index_heads", "sparse_index_dim"
        block, top_k, heads, size = map(nested.number, keys)
    if "index_topk_blocks" in config.data or (any(is_sparse) and not nested.data):
        config.given("index_local_blocks")
        keys = "index_block_size", "index_topk_blocks", "index_n_heads", "index_head_dim"
        block, top_k, heads, size = map(config.number, keys)
    if not any(is_sparse):
        return [{}] * len(kinds)
    entry = {"kind": "block-sparse", "block": block, "top_k": top_k, "indexer": {"heads": heads, "head_size": size}}
    return [entry if sparse else {} for sparse in is_sparse]


def read_attention(config: Config, layers: int) -> list[Entry]:
    if config.given("compress_ratios", "compress_rates") and "o_lora_rank" in config.data:
        return _compressed(config, layers)
    if key := config.given("compress_ratios", "compress_rates"):
        raise config.error(key, "is modelled only as in DeepSeek-V4, with `o_lora_rank`; write a model file")
    kinds = _kinds(config, layers)
    window = config.number("sliding_window", "sliding_window_size", "attention_chunk_size", default=0)
    reach = {"window": window, "chunk": config.number("attention_chunk_size", default=window)}
    is_bounded = config.flag("use_sliding_window", default=True)
    kinds = ["full" if kind in reach and not (is_bounded and reach[kind]) else kind for kind in kinds]
    if sizes := latent_sizes(config):
        entries = _latent(config, sizes, layers)
    else:
        entries = [_grouped(config, layer, kind, layers) for layer, kind in enumerate(kinds)]
        entries = [entry | more for entry, more in zip(entries, _block_sparse(config, kinds), strict=True)]
    others = {"none": {"kind": "none"}} | ({"state": _state(config)} if "state" in kinds else {})
    return [
        others.get(kind) or entry | ({kind: reach[kind]} if kind in reach else {})
        for kind, entry in zip(kinds, entries, strict=True)
    ]
