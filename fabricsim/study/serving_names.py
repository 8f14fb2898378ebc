"""What a table's names of models, precisions and frameworks stand for among our presets."""

import re
from functools import lru_cache
from pathlib import Path

from fabricsim.compute.model import load_model
from fabricsim.files.paths import is_file
from fabricsim.spec import presets
from fabricsim.spec.errors import InputError
from fabricsim.spec.resolve import resolve

STAND_IN_ENGINE = "vllm"

_SAME_SHAPE = {
    **dict.fromkeys(("deepseek-r1", "deepseek-v3.1", "deepseek-v3.1-terminus"), "deepseek-v3"),
    **dict.fromkeys(("llama-3.3-70b", "llama-3-70b"), "llama-3.1-70b"),
    **dict.fromkeys(("kimi-k2-thinking", "kimi-k2.6"), "kimi-k2.5"),
    **dict.fromkeys(("minimax-m2.1", "minimax-m2.5"), "minimax-m2"),
    "glm-5.1": "glm-5",
    "llama-4-maverick-17b-128e": "llama-4-maverick",
    "nemotron-3-super-120b-a12b": "nemotron-3-super",
}
_PRECISIONS = {"fp16": "bf16", "float16": "bf16", "bfloat16": "bf16", "mxfp8": "fp8", "w4a16": "int4", "awq": "int4"}
_FORMAT = r"bf16|fp8|mxfp8|fp4|nvfp4|mxfp4|int4|w4a16|awq"
# Endings that leave a model's shape as it is: its tuning, its number format and its revision.
_ENDING = re.compile(
    rf"-(instruct|chat|it|thinking|exp|preview|dynamic|kv|{_FORMAT}|v0\.\d|\d{{4}}|(?<=fp[48]-)v\d)$", re.I
)
_FRAMEWORKS = {"trtllm": r"trt|tensorrt", "sglang": r"sglang", "vllm": r"vllm"}


def _shortened(name: str) -> list[str]:
    """The name, and then without one ending after another."""
    names = [name]
    while (shorter := _ENDING.sub("", names[-1])) != names[-1]:
        names.append(shorter)
    return names


def _named_precision(name: str) -> str:
    found = re.search(rf"-({_FORMAT})(-|$)", name.lower())
    return _PRECISIONS.get(found[1], found[1]) if found else ""


def _config(name: str, folder: Path) -> str | None:
    file = name.replace("/", "--") + ".json"
    places = (folder / name, folder / file, folder.parent / "model-configs" / file)
    return next((str(path) for path in places if is_file(path) or is_file(path / "config.json")), None)


def _preset(name: str, precision: str) -> str | None:
    short = re.sub(r"^(meta|nvidia)-", "", name.rpartition("/")[2].lower())
    short = _SAME_SHAPE.get(short, short)
    # An FP4 checkpoint keeps some matrices wider, which its own preset lists.
    wanted = (f"{short}-nvfp4", short) if precision.endswith("fp4") else (short,)
    return next((each for each in wanted if each in presets.preset_names("model")), None)


def model_of(name: str, precision: str, folder: Path) -> str:
    """A preset, or a config in the folder. That of a quantised checkpoint comes first, since it says what is."""
    named, names = _named_precision(name), _shortened(name)
    found = [_config(name, folder) if named else None]
    found += [_preset(each, precision.lower() or named) for each in names] + [_config(each, folder) for each in names]
    if model := next(filter(None, found), None):
        return model
    raise InputError(f"no preset for {name}; put its config.json beside the table as {name.replace('/', '--')}.json")


def precision_of(name: str, precision: str, model: str) -> str | dict[str, str]:
    """A workload's `precision`. Unless told otherwise, frameworks take the cache as the checkpoint has it."""
    named, stated = _named_precision(name), _PRECISIONS.get(precision.lower(), precision.lower())
    if not stated:
        return {"weights": named or "auto", "cache": "auto"}
    published = load_model(model)
    if stated == "fp8" and not named and published.checkpoint.weights == "fp4":
        # The label is that of the other matrices: no framework widens experts that come in 4 bits.
        return {"weights": "auto", "cache": "fp8"}
    if stated == "fp4" and published.fp4_format == "int4":
        return "nvfp4"
    return {"weights": stated, "cache": "auto"} if stated == "int4" else stated


def framework_of(name: str) -> str | None:
    """The preset of such as `TensorRT-LLM` or `dynamo-sglang`."""
    if name.lower() in presets.preset_names("engine"):
        return name.lower()
    return next((each for each, pattern in _FRAMEWORKS.items() if re.search(pattern, name.lower())), None)


def _numbers(version: str) -> tuple[int, ...]:
    """Of such as `v0.5.9-cu130`; empty if it does not start with a number."""
    match = re.match(r"v?(\d{1,9}(?:\.\d{1,9})*)", version)
    return tuple(map(int, match[1].split("."))) if match else ()


@lru_cache(maxsize=256)
def release_of(framework: str, version: str, date: str) -> str:
    """The earliest of the framework's presets that covers the version, or without one the date."""
    names = [name for name in presets.preset_names("engine") if name.startswith(f"{framework}-")]
    earlier = {name: resolve("engine", name).data for name in names}
    numbers, month = _numbers(version), re.search(r"\b20\d\d(-\d\d)?\b", date)
    for name in sorted(earlier, key=lambda name: earlier[name]["last_month"]):
        last = _numbers(earlier[name]["last_version"])
        if numbers[: len(last)] <= last if numbers else month and month[0] <= earlier[name]["last_month"]:
            return name
    return framework
