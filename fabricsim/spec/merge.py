"""Laying one document over another: the rules of `extends` and `--set`."""

from typing import Any

from fabricsim.spec.base import keys_of, kinds_of, models_in
from fabricsim.spec.document import Document, Key
from fabricsim.spec.fabric import Fabric, Reliable

# Keys whose value is one of several kinds. `transport: none` is short for `transport: {kind: none}`.
KINDED = ("layout", "flow_control", "transport", "congestion_control", "strategy", "inner")

# Mappings that list things: a file that gives one gives all its entries.
WHOLE_MAPPINGS = ("classes", "fields")

# Two ways to say one thing: giving either drops the other's inherited value.
_ALTERNATIVES = [("frame_loss", "ber"), ("spines", "oversubscription"), ("file", "edges"), ("file", "pattern")]
_ALTERNATIVES += [("concurrency", "rate"), ("file", "prompt_tokens"), ("file", "output_tokens")]
_REPLACES = _ALTERNATIVES + [(b, a) for a, b in _ALTERNATIVES] + [("fields", "overhead")]
_REPLACES += [("length", "latency"), ("latency", "length")]
# A file of requests brings its own number and timing, and one of flows its own sizes.
_REPLACES += [("file", "count"), ("file", "concurrency"), ("file", "rate"), ("file", "warmup")]
_REPLACES += [("file", "size")]
_REPLACES += [(key, f"{key}_on") for key in ("step_tokens", "graph_tokens", "collective_gap")]

_LENGTHS = ("prompt_tokens", "output_tokens")


def spell_out(name: str | int, value: Any) -> Any:
    """The mapping that a shorthand stands for."""
    if name == "link_retry":
        if isinstance(value, str):
            value = {"true": True, "on": True, "false": False, "off": False}.get(value.lower(), value)
        if isinstance(value, bool):
            return {"enabled": value}
        return {"enabled": True} | value if isinstance(value, dict) else value
    if name == "failures" and isinstance(value, str):
        return [{"file": value}]
    if name == "kind" and isinstance(value, str):
        return value.lower()
    if name == "offload" and isinstance(value, str):
        return None if value.lower() == "none" else {"to": value.lower()}
    if name == "precision" and isinstance(value, str):
        return {"weights": value.lower(), "cache": None, "traffic": None}
    if name in _LENGTHS and isinstance(value, int | float | str):
        return {"mean": value, "cv": None, "min": None, "max": None}
    if name in ("strategy", "inner") and (callable(value) or value == "none"):
        return {"kind": "custom", "function": value} if callable(value) else None
    if name in KINDED and (isinstance(value, str) or value is False):
        return {"kind": (value or "none").lower()}
    return value


def _type_of(kinded: str) -> Any:
    if kinded not in ("strategy", "inner"):
        return (keys_of(Fabric) | keys_of(Reliable))[kinded]
    # Only serving needs these models.
    from fabricsim.spec.strategy import Strategy

    return Strategy


def _outdated(name: str | int, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Inherited keys that `new` leaves without meaning."""
    if name in WHOLE_MAPPINGS or (name == "framing" and {"overhead", "max_payload"} <= new.keys()):
        return list(old)
    if name in _LENGTHS and {"min", "max"} <= new.keys():
        return list(old)
    stale = [dropped for given, dropped in _REPLACES if new.get(given) is not None and dropped in old]
    if name == "offload" and new.get("to", old.get("to")) != old.get("to"):
        return list(old)
    # Whoever gives both rates describes another accelerator.
    if name == "accelerator" and {"memory_bandwidth", "bf16"} <= new.keys() and "like" in old:
        stale.append("like")
    if name in KINDED and new.get("kind", old.get("kind")) != old.get("kind"):
        for model in models_in(_type_of(str(name))):
            if new["kind"] in kinds_of(model):
                stale += [key for key in old if key not in keys_of(model)]
    return list(dict.fromkeys(stale))


def merge(base: Document, over: Document, whole: frozenset[Key] = frozenset()) -> None:
    """Update `base` with `over`. Mappings merge key by key, except those in `whole`; null removes a key."""

    def merge_mapping(old: dict[str, Any], new: dict[str, Any], key: Key) -> None:
        for name in _outdated(key[-1] if key else "", old, new):
            del old[name]
            base.forget((*key, name))
        for name, value in new.items():
            inner = (*key, name)
            if isinstance(value, dict) and isinstance(old.get(name), dict) and inner not in whole:
                merge_mapping(old[name], value, inner)
                continue
            if name in old:
                base.forget(inner)
            if value is None:
                old.pop(name, None)
            elif isinstance(value, dict):
                old[name] = {}
                merge_mapping(old[name], value, inner)
            else:
                old[name] = value

    merge_mapping(base.data, over.data, ())
    base.places |= over.places
    base.sources |= over.sources
    base.folders |= over.folders
