"""The experts, and each layer's MLP as an entry of a model file's `mlps`."""

import re
from typing import Any

from fabricsim.compute.hugging_face.config import Config

_GATED_ACTIVATION = re.compile(r"silu|swish|situ|.*glu")
# With any other activation, only the family tells whether an MLP has three matrices or two.
_GATED = ("gemma", "vaultgemma", "grok", "bitnet")
_UNGATED = ("gpt_neox", "phi", "starcoder2", "persimmon", "nemotron", "nemotron_h", "arcee", "apertus", "jais2")

_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_WIDTH = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
_SHARED_WIDTH = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_PERIOD = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")

_BLOCKS = {"E": "experts", "moe": "experts", "-": "dense", "mlp": "dense"}
_LISTS: dict[str, dict[Any, str]] = {
    "mlp_layer_types": {"dense": "dense", "sparse": "experts", "moe": "experts", "hash_moe": "experts"},
    "moe_layer_freq": {0: "dense", 1: "experts"},
}


def is_gated(config: Config) -> bool:
    key = config.given("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "activation")
    if config.family in _UNGATED:
        return False
    if key and not _GATED_ACTIVATION.match(config.text(key)) and not config.family.startswith(_GATED):
        fix = "write a model file, with `gated: false` if it has two matrices"
        raise config.error(key, f"'{config.text(key)[:40]}' does not tell whether the MLP has a gate; {fix}")
    return True


def dense_width(config: Config, default: int | None = None) -> int:
    return config.number("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", default=default)


def read_experts(config: Config) -> dict[str, int] | None:
    count = config.number(*_COUNT, default=0) if config.flag("enable_moe_block", "is_moe", default=True) else 0
    if count < 2:
        if config.given(*_COUNT, "enable_moe_block", "is_moe"):
            config.given(*_TOP_K, *_WIDTH, *_PERIOD)
        return None
    width = config.number(*_WIDTH)
    shared = config.number(*_SHARED_COUNT, default=int(config.family == "llama4")) * width
    if "enable_moe_block" in config.data:
        # Gemma's dense MLP runs beside its experts.
        shared = dense_width(config)
    experts = {
        "count": count,
        "top_k": config.number(*_TOP_K),
        "width": width,
        "groups": config.number("n_group", "num_expert_group", default=1) or 1,
        "top_groups": config.number("topk_group", default=1) or 1,
        "shared_width": config.number(*_SHARED_WIDTH, default=shared),
    }
    # Layers that route by a token's id have the same experts. MiniMax lists a width and a mode that it does not use.
    config.given("num_hash_layers", "use_mixed_mlp_moe")
    if config.family.startswith("minimax"):
        config.given("mlp_intermediate_size", "shared_moe_mode")
    hidden = config.number("routed_expert_hidden_size", "moe_latent_size", default=0)
    return experts | ({"hidden": hidden} if hidden else {})


def _kinds(config: Config, layers: int, has_experts: bool) -> list[str]:
    # Nemotron's layers are each attention, an MLP or experts alone.
    for key in ("hybrid_override_pattern", "layers_block_type"):
        blocks = config.data.get(key) or ()
        if any(block in _BLOCKS for block in blocks):
            kinds = [_BLOCKS.get(block, "none") for block in blocks[:layers]]
            if "experts" in kinds and not has_experts:
                raise config.error(key, "has layers of experts, but their number is missing; add `n_routed_experts`")
            return kinds
    if not has_experts:
        config.by_layer("mlp_layer_types", layers, ("dense",))
        return ["dense"] * layers
    listed = [
        [names[each] for each in config.by_layer(key, layers, names)]
        for key, names in _LISTS.items()
        if isinstance(config.data.get(key), list)
    ]
    first = config.number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
    is_open = config.value("moe_layer_end_index") == -1
    last = layers if is_open else config.number("moe_layer_end_index", default=layers)
    period, plain, routed = config.number(*_PERIOD, default=1), *map(config.items, ("mlp_only_layers", "moe_layers"))
    if kinds := next(filter(None, listed), []):
        config.given("moe_layer_freq")
        return kinds
    if routed:
        return ["experts" if layer in routed else "dense" for layer in range(layers)]
    # DeepSeek's period starts with the first layer, and the others' end with the last.
    frequency = config.number("moe_layer_freq", default=1) or 1
    return [
        "dense" if (layer + 1) % (period or 1) or layer % frequency or layer in plain or not first <= layer <= last
        else "experts"
        for layer in range(layers)
    ]  # fmt: skip


def read_mlps(config: Config, layers: int, has_experts: bool) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [{"kind": kind} for kind in _kinds(config, layers, has_experts)]
    if config.flag("use_double_wide_mlp") and (shared := config.number("num_kv_shared_layers", default=0)):
        if has_experts:
            raise config.error("use_double_wide_mlp", "is not modelled beside experts; write a model file")
        for entry in entries[-shared:]:
            entry["width"] = 2 * dense_width(config)
    return entries
