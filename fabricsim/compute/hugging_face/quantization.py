"""Which matrices a checkpoint keeps wider than its narrowest, from its lists of module names and patterns.

A group of matrices follows its largest: the queries stand for all that come before attention.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from fabricsim.compute.hugging_face.config import Config

# A layer, and a group of its matrices.
Place = tuple[int, str]

_IGNORED = ("ignore", "exclude_modules", "exclude", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
_PREFIXES = ["model.", "model.language_model.", "language_model.model.", "backbone.", ""]
_OF_ONE_LAYER = re.compile(rf"(?:{'|'.join(map(re.escape, _PREFIXES))})layers\.(\d{{1,4}})(?:\.(.*))?")
_OTHER_EXPERT = re.compile(r"experts\.[1-9]")
_BITS = {"fp4": 4, "fp8": 8, "bf16": 16}


def _names(modules: Iterable[str], matrices: str) -> list[str]:
    return [f"{module}.{matrix}" for module in modules for matrix in matrices.split()]


def _module_names(attention: dict[str, Any], mlp: dict[str, Any], beside: bool) -> dict[str, list[str]]:
    """What families call each group of a layer. `beside` is whether the shared expert goes by the dense MLP's name."""
    groups, up, blocks = {}, "up_proj gate_up_proj w1", ["mlp", "feed_forward", "block_sparse_moe", "ffn", "mixer"]
    if attention["kind"] == "state" and attention["convolution"] and not attention.get("decay_rank"):
        modules = ["linear_attn", "mixer", "mamba"]
    else:
        modules = ["self_attn", "attn", "attention", "mixer"]
    if attention["kind"] != "none":
        queries = "q_b_proj wq_b" if attention.get("query_rank") else "q_proj qkv_proj wq"
        groups["attention_in"] = _names(modules, f"{queries} in_proj in_proj_qkv in_proj_qkvz")
        groups["attention_out"] = _names(modules, "o_proj out_proj wo wo_b")
    if mlp["kind"] == "dense":
        groups["mlp"] = _names(blocks, up)
    elif mlp["kind"] == "experts":
        shared = ["mlp"] if beside else [*_names(blocks, "shared_expert shared_experts"), "shared_mlp"]
        routed = ["experts", "moe.experts"] if beside else _names(blocks, "experts")
        groups["shared_expert"] = _names(shared, up)
        groups["experts"] = _names([*routed, *_names(routed, "0")], up)
    return groups


class _Modules:
    def __init__(self, layers: list[dict[str, list[str]]]) -> None:
        self._layers = layers
        self.places = [(layer, group) for layer, groups in enumerate(layers) for group in groups]

    def matching(self, config: Config, key: str, patterns: Iterable[Any]) -> set[Place]:
        found: set[Place] = set()
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise config.error(key, f"must list names of modules, not '{str(pattern)[:40]}'")
            try:
                # The first expert stands for all.
                found.update(() if _OTHER_EXPERT.search(pattern) else self._places(pattern))
            except re.error as error:
                raise config.error(key, f"'{pattern[:60]}' is not a regular expression ({error}); mend it") from None
        return found

    def _places(self, pattern: str) -> Iterator[Place]:
        """A name also covers the modules within it. Long lists name single layers, so only that one is searched."""
        layers, prefixes = range(len(self._layers)), _PREFIXES
        if pattern.startswith("re:"):
            finds = re.compile(pattern[3:]).match
        else:
            if match := _OF_ONE_LAYER.fullmatch(pattern):
                layers, prefixes = layers[int(match[1]) :][:1], _PREFIXES[-1:]
                pattern = pattern[match.start(1) - len("layers.") :]
            finds = re.compile(rf"(^|\.){'.*'.join(map(re.escape, re.split(r'[*]+', pattern)))}(\.|$)").search
        for layer in layers:
            for group, names in self._layers[layer].items():
                if any(finds(f"{prefix}layers.{layer}.{name}") for prefix in prefixes for name in names):
                    yield layer, group


def _precision(scheme: Config) -> str:
    """Of a group of matrices, as any of the quantising tools describes it. Integers count as floats of their width."""
    weights = scheme.part("weights")
    text = scheme.part("weight").text("dtype") or scheme.text("quant_algo", "quant_method")
    is_narrowest = re.search("fp4|w4|int4", text) or scheme.flag("load_in_4bit")
    named = 4 if is_narrowest else 8 if "8" in text or scheme.flag("load_in_8bit") else 16
    bits = weights.number("num_bits", default=0) or scheme.number("bits", default=named)
    return "fp4" if bits <= 4 else "fp8" if bits <= 8 else "bf16"


def _targets(settings: Config, modules: _Modules) -> dict[Place, str]:
    """Each matrix's precision, where the checkpoint lists those that are quantised."""
    by_name, groups = settings.part("quantized_layers"), settings.part("config_groups")
    lists: dict[str, list[str]] = {}
    for name in (name for name in by_name.data if not _OTHER_EXPERT.search(name)):
        lists.setdefault(_precision(by_name.part(name)), []).append(name)
    for group in map(groups.part, () if lists else groups.data):
        targets = ["*" if each == "Linear" else each for each in group.items("targets") or ["Linear"]]
        lists.setdefault(_precision(group), []).extend(targets)
    if (overrides := settings.part("layer_quant_config")).data:
        lists = {_precision(settings.part("global_quant_config")): ["*"]}
        for name in overrides.data:
            lists.setdefault(_precision(overrides.part(name)), []).append(name)
    found: dict[Place, str] = {}
    key = "layer_quant_config" if overrides.data else "quantized_layers" if by_name.data else "config_groups"
    # A group that names its modules comes before one that takes them all.
    for precision, names in sorted(lists.items(), key=lambda each: "*" not in each[1]):
        found |= dict.fromkeys(modules.matching(settings, key, names), precision)
    if lists and not found:
        raise settings.error(key, "names no matrix that is known; write a model file with `precisions`")
    return found


def fp4_format(settings: Config, config: Config) -> str | None:
    """None unless the checkpoint names one."""
    groups = settings.part("config_groups")
    schemes = [settings, settings.part("global_quant_config").part("weight"), *map(groups.part, groups.data)]
    names = " ".join(
        str(each.data.get(key))
        for each in schemes
        for key in ("quant_method", "quant_algo", "moe_quant_algo", "format")
    )
    if found := re.search("nvfp4|mxfp4", f"{names} {settings.data.get('quantized_layers')}".lower()):
        return found[0]
    if re.search("pack-quantized|awq|gptq|int4", names.lower()) and checkpoint(settings, config)["weights"] == "fp4":
        return "int4"
    is_quark = schemes[1].text("dtype") == "fp4"
    return "mxfp4" if is_quark or _has_fp4_experts(settings, config) else None


def checkpoint(settings: Config, config: Config) -> dict[str, str]:
    """The narrowest precision of its weights, and that of its cache."""
    groups, by_name = settings.part("config_groups"), settings.part("quantized_layers")
    schemes = [settings, settings.part("global_quant_config"), *map(groups.part, groups.data)]
    schemes += [by_name.part(name) for name in by_name.data if not _OTHER_EXPERT.search(name)]
    weights = "fp4" if _has_fp4_experts(settings, config) else min(map(_precision, schemes), key=_BITS.__getitem__)
    asked = settings.value("kv_cache_quant_algo", "kv_cache_scheme")
    bits = str(asked.get("num_bits") if isinstance(asked, dict) else asked)
    return {"weights": weights, "cache": "fp8" if "8" in bits else "fp4" if "4" in bits else "bf16"}


def _has_fp4_experts(settings: Config, config: Config) -> bool:
    return "fp4" in config.text("expert_dtype") + settings.text("expert_dtype", "store_dtype")


def wider_matrices(
    settings: Config, config: Config, attention: list[dict[str, Any]], mlps: list[dict[str, Any]]
) -> tuple[dict[Place, str], list[Place]]:
    """Those that are wider than the checkpoint's narrowest, with their precisions; and all that the model has."""
    beside = config.flag("enable_moe_block")
    modules = _Modules([_module_names(*layer, beside) for layer in zip(attention, mlps, strict=True)])
    stored = dict.fromkeys(modules.places, "fp4")
    if targets := _targets(settings, modules):
        stored = {place: targets.get(place, "bf16") for place in stored}
    elif any(group == "experts" for _, group in stored):
        others = [place for place in stored if place[1] != "experts"]
        if settings.text("quant_method") == "mxfp4":
            stored |= dict.fromkeys(others, "bf16")
        elif _has_fp4_experts(settings, config):
            stored |= dict.fromkeys(others, "fp8" if settings.data else "bf16")
    for key in _IGNORED:
        stored |= dict.fromkeys(modules.matching(settings, key, settings.items(key)), "bf16")
    skipped = [f"re:{rule[2:]}" for rule in settings.part("dynamic").data if rule.startswith("-:")]
    stored |= dict.fromkeys(modules.matching(settings, "dynamic", skipped), "bf16")
    narrowest = min(stored.values(), key=_BITS.__getitem__, default="bf16")
    wider = {place: each for place, each in stored.items() if each == "bf16" or each != narrowest}
    return wider, modules.places
