"""Whether a key that nothing has read may change the model's shape. If it may, the config is refused by that key.

Keys are judged by the words in their names and the types of their values, since every family adds some of its own.
"""

import re
from typing import Any

from fabricsim.compute.hugging_face.config import Config


def _words(text: str) -> re.Pattern[str]:
    """Finds any of them, as whole words of a key."""
    return re.compile(rf"(^|_)({'|'.join(text.split())})s?(_|$)")


# Parts that serving text does not run. Multi-token prediction is a strategy's.
_OTHER_PARTS = _words(
    """vision visual vit image img video audio speech media mm ^patch projector processor vq classifier summary
    embd_layer mtp nextn dspark"""
)
# These do not change the shape, whatever their value.
_HARMLESS = _words(
    """token_id token_index token_idx eos bos pad_id id2label label2id num_label ignore_index tokenizer auto_map
    architecture version name_or_path model_type problem_type task_specific_param implementation backend dtype
    rope rotary mrope yarn theta position_embedding max_position (context|seq|sequence|max|min|model)_len(gth)?
    eps epsilon dropout pdrop drop layerdrop init initializer seed loss aux jitter noise training pretraining finetuning
    softcap(ping)? soft_cap clip clamp (swiglu|time_step|dt|a_log)_(limit|alpha|min|max|floor) (lower|upper)_bound
    (ep|tp|pp|batch)_size (tp|pp|ep)_plan chunk_size_feed_forward (mamba|ssm)_chunk_size logits_to_keep
    beam penalty temperature repeat_ngram suppress_token bad_word return_sequence generation prefix$ ^top_[kp]$
    query_pre_attn_scalar floor_scale dim_model_base scale_(emb|depth) unpadded_vocab_size mup unsloth transformers"""
)
# These do not either, unless they come with a count.
_HARMLESS_UNLESS_COUNTED = _words(
    """norm layernorm rmsnorm prenorm postnorm ln renormalize normalize bias sink scale scaling multiplier alpha beta
    scoring score router routing topk grouped_topk selection_fn combination_strategy overlap layout kernel fused? flash
    eff fp32 bfloat16 use_cache ^output_(attention|hidden_state) nope alibi parallel_(residual|attn|block) lm_head"""
)
_SIZES = re.compile(r"(head_dim|_rank|_heads|_experts|_count|(?<!no_rope)_layers|(intermediate|hidden)_size)$")
_OF_LAYERS = """layer block head kv attention attn window sliding swa local global chunk sparse sparsity dense expert
    moe mlp ffn ff gate gated gating glu mamba ssm state linear recurrent recurrence conv convolution hybrid latent lora
    mla gqa mqa query cla index indexer compress(ion|ed|or)? share shared sharing loop cycle memory ngram engram
    residual stream encoder bidirectional diffusion"""
_LAYER_WORDS = _words(_OF_LAYERS)
_SHAPE_WORDS = _words(
    _OF_LAYERS
    + " size dim width depth rank hidden intermediate vocab embed(ding)? expand expansion group num n pattern"
)
_WIDENING = re.compile(r"(ffn?|mlp|dim|intermediate|expan\w+)_(ratio|factor|mult(iplier)?$)")
# What these turn off is part of every model here.
_ON_BY_DEFAULT = re.compile(r"causal|gated_(mlp|ffn|linear)|(mlp|ffn)_gat|glu$")


def _is_count(value: Any) -> bool:
    return isinstance(value, list | dict) or (type(value) is int and value > 1)


def may_change_shape(key: str, value: Any) -> bool:
    key = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", key).lower()
    if isinstance(value, str):
        value = int(value) if value.strip().isdecimal() and len(value) < 20 else value.strip().lower()
    if _OTHER_PARTS.search(key) or value == "vision":
        return False
    if not value or value in ("none", "default", "false"):
        return value is False and bool(_ON_BY_DEFAULT.search(key))
    if _SIZES.search(key) or _WIDENING.search(key):
        return True
    if _HARMLESS.search(key):
        return False
    if _HARMLESS_UNLESS_COUNTED.search(key):
        # A scale may be a whole number.
        return _is_count(value) and not re.search(r"(scale|scaling|factor|multiplier|alpha|beta)s?$", key)
    if _SHAPE_WORDS.search(key):
        return True
    # Of unknown meaning: text, flags and fractions are notes and settings, but whole numbers count something.
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return any(map(_is_count, inner))


def check_unread(config: Config, wrapper: Config | None) -> None:
    """`wrapper` has the keys around a language model, most of which describe its other parts."""
    unread = list(config.unread())
    if wrapper:
        unread += [(wrapper, key) for _, key in wrapper.unread() if _LAYER_WORDS.search(key)]
    if unknown := [(holder, key) for holder, key in unread if may_change_shape(key, holder.data[key])]:
        (holder, key), others = unknown[0], ", ".join(key[:40] for _, key in unknown[1:9])
        problem = f"may change the model's shape, and is not modelled{f' (nor are {others})' if others else ''}"
        raise holder.error(key[:80], f"{problem}; write a model file, or remove the key if it changes no size")
