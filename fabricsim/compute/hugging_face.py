"""A Hugging Face config.json in the form of a model file. Model families name the same things differently."""

import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fabricsim.files.json_files import read_json
from fabricsim.spec.document import MAX_FILE_BYTES, Document
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import Count, Index

# Keys of layers that are neither attention nor a gated MLP, or of attention that reads only a chosen part of the cache.
_UNSUPPORTED = ("mamba_d_state", "ssm_state_size", "linear_num_value_heads", "index_topk", "block_configs")
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
# Gemma and Grok gate a GELU; elsewhere these mean an MLP of two matrices.
_UNGATED = re.compile(r"gelu|relu")
# Families whose every nth layer alone sees the whole context, without saying so.
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "llama4_text": 4}
_COUNT, _INDEX = TypeAdapter(Count), TypeAdapter(Index)


class _Config:
    def __init__(self, path: Path, data: dict[str, Any]) -> None:
        self.path, self.data = path, data
        self.family = str(data.get("model_type"))

    def error(self, key: str, message: str) -> InputError:
        return InputError(f"{self.path}: {key}: {message}")

    def number(self, *keys: str, default: int | None = None) -> int:
        """The value of the first of `keys` that is given."""
        for key in keys:
            if (value := self.data.get(key)) is not None:
                try:
                    return (_COUNT if default is None else _INDEX).validate_python(value)
                except ValidationError:
                    raise self.error(key, f"must be a positive whole number, not '{str(value)[:40]}'") from None
        if default is None:
            raise self.error(keys[0], "missing; give the config.json of a decoder-only transformer")
        return default

    def items(self, key: str) -> list[Any] | None:
        value = self.data.get(key)
        if value is not None and not isinstance(value, list):
            raise self.error(key, f"must be a list, not '{str(value)[:40]}'")
        return value


def _experts(config: _Config, layers: int) -> dict[str, int] | None:
    count = config.number("n_routed_experts", "num_local_experts", "num_experts", default=0)
    if count < 2:
        for key, value in config.data.items():
            if re.search(r"(?<!shared)_experts$", key) and isinstance(value, int) and value > 1:
                raise config.error(key, "this family's keys for experts are not known; write a model file")
        return None
    width = config.number("moe_intermediate_size", "intermediate_size")
    shared = config.number("n_shared_experts", "num_shared_experts", default=0) * width
    if config.family == "llama4_text":
        shared = width
    first = config.number("first_k_dense_replace", default=0)
    every = config.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1) or 1
    plain = config.items("mlp_only_layers") or []
    return {
        "count": count,
        "top_k": config.number("num_experts_per_tok", "experts_per_token", "moe_topk"),
        "width": width,
        "groups": config.number("n_group", default=1) or 1,
        "top_groups": config.number("topk_group", default=1) or 1,
        "shared_width": config.number("shared_expert_intermediate_size", default=shared),
        "dense_layers": sum(layer < first or (layer + 1) % every > 0 or layer in plain for layer in range(layers)),
    }


def _window(config: _Config, layers: int) -> dict[str, int]:
    window = config.number("sliding_window", "attention_chunk_size", default=0)
    if not window or config.data.get("use_sliding_window") is False:
        return {}
    if kinds := config.items("layer_types"):
        count = sum(kind in ("sliding_attention", "chunked_attention") for kind in kinds)
    elif period := config.number("sliding_window_pattern", default=_FULL_EVERY.get(config.family, 0)):
        count = layers - layers // period
    else:
        count = layers - config.number("max_window_layers", default=0)
    return {"window": window, "window_layers": count} if count > 0 else {}


def _check_layers(config: _Config) -> None:
    """Refuse kinds of layer that are not modelled, which would otherwise be costed silently as another kind."""
    unknown = [key for key in _UNSUPPORTED if config.data.get(key)]
    if any(kind not in _LAYER_TYPES for kind in config.items("layer_types") or ()):
        unknown.append("layer_types")
    if unknown:
        raise config.error(unknown[0], "this kind of layer is not modelled; use a model with GQA or latent attention")
    if _UNGATED.match(str(config.data.get("hidden_act"))) and not config.family.startswith(("gemma", "grok")):
        fix = "write a model file with two thirds of its `intermediate_size` as `width`"
        raise config.error("hidden_act", f"an MLP without a gate is not modelled; {fix}")


def read_config(path: Path) -> Document:
    # Transformers writes Infinity into some keys that are not read here.
    data = read_json(path, MAX_FILE_BYTES, "a Hugging Face config.json", finite=False)
    # Multimodal models keep their language model one level down.
    config = _Config(path, data | data["text_config"] if isinstance(data.get("text_config"), dict) else data)
    _check_layers(config)
    layers, hidden, heads = (config.number(key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    if layers > 4096:
        raise config.error("num_hidden_layers", f"must be at most 4096, not {layers}")
    experts = _experts(config, layers)
    quantization = config.data.get("quantization_config")
    only_experts = experts and isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    shape: dict[str, Any] = {
        "name": path.resolve().parent.name if path.name == "config.json" else path.stem,
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.number("num_key_value_heads", default=heads),
        "head_size": config.number("qk_nope_head_dim", "head_dim", default=hidden // heads),
        "width": config.number("intermediate_size_mlp", "intermediate_size", default=0 if experts else None),
        "vocabulary": config.number("vocab_size"),
        "positions": config.number("max_position_embeddings", default=0) or None,
        "tied_embeddings": config.data.get("tie_word_embeddings", config.family.startswith("gemma")) is True,
        "experts": experts,
        "quantized": "experts" if only_experts else "all",
        "block_scales": isinstance(quantization, dict) and quantization.get("weight_block_size") == [128, 128],
    }
    if kv_rank := config.number("kv_lora_rank", default=0):
        shape["latent"] = {
            "query_rank": config.number("q_lora_rank", default=0),
            "kv_rank": kv_rank,
            "rope_size": config.number("qk_rope_head_dim"),
            "value_size": config.number("v_head_dim"),
        }
    return Document(str(path), shape | _window(config, layers))
