"""A table of serving measurements, each row as the scenario that repeats it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

from fabricsim.files.csv_files import plain_title, read_csv
from fabricsim.files.paths import is_file
from fabricsim.files.text import read_text
from fabricsim.spec import presets
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import ceil_div

MAX_FILE_BYTES = 2**26
# Benchmarks send about ten requests for each user. Three are run: the first burst, a steady one and the drain.
ROUND_WEIGHTS = (1, 8, 1)
# Real clients drift out of step, as outputs that vary by this share do. Where prefill pauses decoding they never do.
_SPREAD, _IN_STEP = 0.1, ("sglang",)
# InferenceX draws prompt and output lengths from this share of the stated ones up. Its rows have ids of these forms.
_INFERENCEX_RANGE_RATIO, _INFERENCEX_ID = 0.8, re.compile(r"dsr1_|\d{4}_\d\d_\d\d_")
_PHASE_STEP_TOKENS = 16384
# The only model whose expert load we have seen measured; see docs/experts.md.
_SKEWS = {"deepseek-v3": 0.8}

_TEXTS = ("system", "model", "precision", "framework", "mode", "tok_s_of", "upstream_id", "note")
_NUMBERS: tuple[str, ...] = ("workers", "tp", "pp", "attention_dp", "moe_tp", "ep", "isl", "osl", "concurrency", "gpus")
_NUMBERS += ("prefill_workers", "prefill_tp", "prefill_attention_dp", "prefill_ep", "ttft_ms", "tpot_ms", "tok_s")
_NUMBERS += ("range_ratio",)
_COLUMNS = {plain_title(name): name for name in (*_TEXTS, *_NUMBERS)}
_SAME_SHAPE = {"deepseek-r1": "deepseek-v3", "llama-3.3-70b": "llama-3.1-70b", "llama-3-70b": "llama-3.1-70b"}
_MODEL_NAME = re.compile(r"(?:meta-)?(.*?)(?:-(?:instruct|chat|fp8|fp4|nvfp4|v0\.\d|\d{4}))*")


@dataclass(frozen=True)
class Row:
    line: int
    texts: dict[str, str]
    # The numeric columns that this row fills in.
    numbers: dict[str, float]
    # Where to look for the config.json of a model that has no preset.
    folder: Path = field(compare=False)

    def count(self, name: str) -> int:
        return int(self.numbers.get(name) or 1)

    @property
    def mode(self) -> str:
        return self.texts["mode"] or "aggregated"

    @property
    def model(self) -> str:
        name = self.texts["model"]
        match = _MODEL_NAME.fullmatch(name.rpartition("/")[2].lower())
        short = _SAME_SHAPE.get(match[1], match[1]) if match else name
        if short in presets.preset_names("model"):
            return short
        file = name.replace("/", "--") + ".json"
        places = (self.folder / name, self.folder / file, self.folder.parent / "model-configs" / file)
        if found := next((path for path in places if is_file(path) or is_file(path / "config.json")), None):
            return str(found)
        raise InputError(f"no preset for {name}; put its config.json beside the table as {file}")

    def _pool(self, prefix: str) -> dict[str, int]:
        tp, dp, ep = (self.count(prefix + name) for name in ("tp", "attention_dp", "ep"))
        # Some tables give a group's size under both moe_tp and ep, and the product of the two as its GPUs.
        if not prefix and "attention_dp" in self.numbers and self.count("moe_tp") == ep > 1 and tp * dp == ep * ep:
            tp, dp = (ep, 1) if dp == 1 else (1, ep)
        pool = {"tp": tp, "ep": tp * dp if dp > 1 else ep, "replicas": self.count(prefix + "workers")}
        return pool if prefix else pool | {"pp": self.count("pp")}

    def _noted(self, pattern: str) -> float | None:
        match = re.search(pattern, self.texts["note"])
        return sum(map(float, match.groups())) / len(match.groups()) if match else None

    def _one_phase(self, gpus: int) -> dict[str, Any]:
        """A pool that only prefills or only decodes, as large DeepSeek deployments report them."""
        tokens = int(self.numbers.get("isl") or self._noted(r"mean KV length (\d+)") or 4096)
        engine = {"extends": self.engine, "sequences": 1024, "step_tokens": _PHASE_STEP_TOKENS}
        if self.mode == "prefill_only":
            cached = min(tokens - 1, int(tokens * (self._noted(r"([\d.]+)% of input served from cache") or 0) / 100))
            count = gpus * max(1, (8 * _PHASE_STEP_TOKENS - cached) // (tokens - cached))
            requests = {"count": count, "prompt_tokens": tokens, "shared_tokens": cached, "output_tokens": 1}
            return {"engine": engine, "requests": requests}
        each = self._noted(r"(\d+) sequences per GPU")
        if not each and (per_user := self._noted(r"(\d+)-(\d+) tokens/s per user")):
            each = self.numbers.get("tok_s", 0) / 8 / per_user
        if not (users := round(self.numbers.get("concurrency") or (each or 0) * gpus)):
            raise InputError("no concurrency")
        # One prompt for all stands in for the prefill pool.
        requests = {"count": users, "prompt_tokens": tokens, "shared_tokens": tokens, "output_tokens": 32}
        return {"engine": engine, "requests": requests}

    def _closed_loop_lengths(self) -> dict[str, Any]:
        isl, osl = self.count("isl"), self.count("osl")
        assumed = _INFERENCEX_RANGE_RATIO if _INFERENCEX_ID.match(self.texts["upstream_id"]) else 1
        if (ratio := self.numbers.get("range_ratio", assumed)) > 1:
            raise InputError("range_ratio is above 1; give the shortest length over the longest")
        if ratio < 1:
            lengths = {"prompt_tokens": isl, "output_tokens": osl}
            return {key: {"min": ceil(ratio * most), "max": most} for key, most in lengths.items()}
        spread = 0 if self.engine in _IN_STEP else int(_SPREAD * osl)
        return {"prompt_tokens": isl, "output_tokens": {"min": osl - spread, "max": osl + spread}}

    def _expert_load(self) -> dict[str, Any]:
        """Engines balance only when told to, as the large one-phase deployments were."""
        if self.model not in _SKEWS:
            return {}
        return {"skew": _SKEWS[self.model]} | ({"redundant_experts": "auto"} if self.mode.endswith("_only") else {})

    @property
    def engine(self) -> str:
        name = self.texts["framework"].lower()
        return name if name in presets.preset_names("engine") else "sglang" if self.mode.endswith("only") else "vllm"

    def scenario(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The topology and the workload. Raises InputError for a row that cannot be repeated."""
        pools = {"parallel": self._pool("")} | (
            {"prefill": self._pool("prefill_")} if self.mode == "disaggregated" else {}
        )
        gpus = sum(max(pool["tp"], pool["ep"]) * pool.get("pp", 1) * pool["replicas"] for pool in pools.values())
        stated = self.texts["precision"].lower()
        # Unless told otherwise, frameworks load the weights as published and keep the cache in BF16.
        default = {"weights": "fp8" if "deepseek" in self.model else "bf16", "cache": "bf16"}
        precision = {"fp16": "bf16", "nvfp4": "fp4", "mxfp4": "fp4"}.get(stated, stated) or default
        workload: dict[str, Any] = {
            "kind": "serving",
            "model": self.model,
            "precision": precision,
            "engine": self.engine,
            **self._expert_load(),
        }
        if self.mode.endswith("_only"):
            pools["parallel"]["micro_batches"] = 2
            workload |= self._one_phase(gpus)
        elif missing := next((name for name in ("isl", "osl") if name not in self.numbers), None):
            raise InputError(f"no {missing}")
        else:
            requests: dict[str, Any] = {"prompt_tokens": self.count("isl"), "output_tokens": self.count("osl")}
            if self.mode == "offline":
                requests["count"] = max(500, min(4000, 2**22 // sum(requests.values())))
            elif users := int(self.numbers.get("concurrency", 0)):
                requests = {"concurrency": users, "count": len(ROUND_WEIGHTS) * users, **self._closed_loop_lengths()}
            else:
                raise InputError("no concurrency")
            workload["requests"] = requests
        # An H800 is an H100 with less NVLink, which these runs hardly use.
        system = self.texts["system"].replace("hgx-h800", "hgx-h100")
        beside = self.folder / system
        topology: dict[str, Any] = {"extends": str(beside) if is_file(beside) else system, "name": system}
        return topology | {"gpus": ceil_div(gpus, 8) * 8}, workload | pools


def read_rows(path: Path) -> Iterator[Row]:
    text = read_text(path, MAX_FILE_BYTES)
    table = read_csv(str(path), text, ("system", "model", "tpot_ms"), lambda title: _COLUMNS.get(plain_title(title)))
    texts = {name: table.parse(name, str) for name in _TEXTS}
    numbers = {
        name: table.quantities(name, _positive, whole=not name.endswith(("_ms", "_s", "_ratio"))) for name in _NUMBERS
    }
    if not table.lines:
        raise InputError(f"{path}: holds no measurements; add a row under the header")
    for at, line in enumerate(table.lines):
        given = {name: column[at] for name, column in numbers.items() if column[at]}
        yield Row(line, {name: column[at] for name, column in texts.items()}, given, path.parent)


def _positive(cell: str) -> float:
    """0 for a blank."""
    try:
        value = float(cell or 0)
    except ValueError:
        value = -1
    if not 0 <= value < 2**40:
        raise ValueError(f"'{cell[:40]}' is not a number from 0 up; correct it, or leave it blank")
    return value
