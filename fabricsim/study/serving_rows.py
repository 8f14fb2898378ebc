"""A table of serving measurements, each row as the scenario that repeats it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

from fabricsim.compute.model import load_model
from fabricsim.files.columns import Titles, plain_title
from fabricsim.files.csv_files import CsvFile, read_csv
from fabricsim.files.paths import is_file
from fabricsim.files.text import read_text
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.resolve import resolve
from fabricsim.spec.units import ceil_div
from fabricsim.study.serving_names import STAND_IN_ENGINE, framework_of, model_of, precision_of, release_of

MAX_FILE_BYTES = 2**26
# Benchmarks send about ten requests for each user. Three are run: the first burst, a steady one and the drain.
ROUND_WEIGHTS = (1, 8, 1)
# Real clients drift out of step, as outputs that vary by this share do. Where prefill pauses decoding they never do.
_SPREAD = 0.1
_PHASE_STEP_TOKENS = 16384
# DeepSeek-V3's, the only expert load that we have seen measured; see docs/experts.md.
_SKEW = 0.8
_SCALE_OUT = {"roce": "roce-400", "ib": "infiniband-400", "infiniband": "infiniband-400"}

_TEXTS = ("system", "model", "precision", "framework", "tok_s_of", "fabric", "version", "date")
_CHOICES = {
    "mode": ("aggregated", "disaggregated", "offline", "prefill_only", "decode_only"),
    "speculative": ("none", "mtp"),
    "tpot_stat": ("mean", "median"),
}
_COUNTS = (
    *("workers", "tp", "pp", "attention_dp", "moe_tp", "ep", "isl", "osl", "concurrency", "gpus", "draft_tokens"),
    *("prefill_workers", "prefill_tp", "prefill_attention_dp", "prefill_ep"),
)
_SHARES = ("range_ratio", "cached_share", "acceptance")
_MEASURED = ("ttft_ms", "tpot_ms", "tok_s", "tpot_p50_ms", "tpot_p99_ms", "ttft_p50_ms", "ttft_p99_ms")
_COLUMNS = {plain_title(name): name for name in (*_TEXTS, *_CHOICES, *_COUNTS, *_SHARES, *_MEASURED, "set")}


@dataclass(frozen=True)
class Row:
    line: int
    texts: dict[str, str]
    # The numeric columns that this row fills in.
    numbers: dict[str, float]
    # Its `set` column: what differs from the presets, as `--set` would say it.
    settings: dict[str, str]
    # Where to look for the config.json of a model that has no preset.
    folder: Path = field(compare=False)

    def count(self, name: str) -> int:
        return int(self.numbers.get(name) or 1)

    @property
    def mode(self) -> str:
        return self.texts["mode"]

    @property
    def model(self) -> str:
        return model_of(self.texts["model"], self.texts["precision"], self.folder)

    @property
    def counts_twice(self) -> bool:
        """Some tables give a group's size under both moe_tp and ep, and the product of the two as its GPUs."""
        tp, dp, ep = map(self.count, ("tp", "attention_dp", "ep"))
        return "attention_dp" in self.numbers and self.count("moe_tp") == ep > 1 and tp * dp == ep * ep

    def _pool(self, prefix: str) -> dict[str, int]:
        tp, dp, ep = (self.count(prefix + name) for name in ("tp", "attention_dp", "ep"))
        if not prefix and self.counts_twice:
            tp, dp = (ep, 1) if dp == 1 else (1, ep)
        elif self.mode != "disaggregated" and not tp % dp and self.count("gpus") == tp * self.count("workers"):
            # As in SGLang's flags, `tp` is of all the attention ranks together.
            tp //= dp
        pool = {"tp": tp, "ep": tp * dp if dp > 1 else ep, "replicas": self.count(prefix + "workers")}
        return pool if prefix else pool | {"pp": self.count("pp")}

    def _one_phase(self, gpus: int) -> dict[str, Any]:
        """A pool that only prefills or only decodes, as large DeepSeek deployments report them."""
        tokens = self.count("isl")
        engine = {"extends": self.engine, "sequences": 1024, "step_tokens": _PHASE_STEP_TOKENS}
        if self.mode == "prefill_only":
            cached = min(tokens - 1, int(tokens * self.numbers.get("cached_share", 0)))
            count = gpus * max(1, (8 * _PHASE_STEP_TOKENS - cached) // (tokens - cached))
            requests = {"count": count, "prompt_tokens": tokens, "shared_tokens": cached, "output_tokens": 1}
            return {"engine": engine, "requests": requests}
        if not (users := int(self.numbers.get("concurrency", 0))):
            raise InputError("no concurrency; add that column, with the number of users")
        # One prompt for all stands in for the prefill pool.
        requests = {"count": users, "prompt_tokens": tokens, "shared_tokens": tokens, "output_tokens": 32}
        return {"engine": engine, "requests": requests}

    def _closed_loop_lengths(self) -> dict[str, Any]:
        isl, osl = self.count("isl"), self.count("osl")
        if (ratio := self.numbers.get("range_ratio", 1)) < 1:
            lengths = {"prompt_tokens": isl, "output_tokens": osl}
            return {key: {"min": ceil(ratio * most), "max": most} for key, most in lengths.items()}
        spread = int(_SPREAD * osl) if resolve("engine", self.engine).data.get("mixed_steps", True) else 0
        return {"prompt_tokens": isl, "output_tokens": {"min": osl - spread, "max": osl + spread}}

    def _expert_load(self) -> dict[str, Any]:
        """Engines balance only when told to, as the large one-phase deployments were."""
        if not load_model(self.model).experts:
            return {}
        return {"skew": _SKEW} | ({"redundant_experts": "auto"} if self.mode.endswith("_only") else {})

    @property
    def framework(self) -> str | None:
        """None if it has no preset."""
        return framework_of(self.texts["framework"])

    @property
    def engine(self) -> str:
        framework = self.framework or ("sglang" if self.mode.endswith("only") else STAND_IN_ENGINE)
        # A disaggregated deployment often gives the version of its router.
        return release_of(framework, "" if self.mode == "disaggregated" else self.texts["version"], self.texts["date"])

    def scenario(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The topology and the workload. Raises InputError for a row that cannot be repeated."""
        pools = {"parallel": self._pool("")} | (
            {"prefill": self._pool("prefill_")} if self.mode == "disaggregated" else {}
        )
        gpus = sum(max(pool["tp"], pool["ep"]) * pool.get("pp", 1) * pool["replicas"] for pool in pools.values())
        workload: dict[str, Any] = {
            "kind": "serving",
            "model": self.model,
            "precision": precision_of(self.texts["model"], self.texts["precision"], self.model),
            "engine": self.engine,
            **self._expert_load(),
        }
        if self.texts["speculative"] == "mtp":
            drafts = {key: self.numbers[key] for key in ("draft_tokens", "acceptance") if key in self.numbers}
            workload["strategy"] = {"kind": "speculative", **drafts}
        lengths = ("isl",) if self.mode.endswith("_only") else ("isl", "osl")
        if missing := next((name for name in lengths if name not in self.numbers), None):
            raise InputError(f"no {missing}; add that column, in tokens")
        if self.mode.endswith("_only"):
            pools["parallel"]["micro_batches"] = 2
            workload |= self._one_phase(gpus)
        else:
            requests: dict[str, Any] = {"prompt_tokens": self.count("isl"), "output_tokens": self.count("osl")}
            if self.mode == "offline":
                requests["count"] = max(500, min(4000, 2**22 // sum(requests.values())))
            elif users := int(self.numbers.get("concurrency", 0)):
                requests = {"concurrency": users, "count": len(ROUND_WEIGHTS) * users, **self._closed_loop_lengths()}
            else:
                raise InputError("no concurrency; add that column, with the number of users")
            workload["requests"] = requests
        # An H800 is an H100 with less NVLink, which these runs hardly use.
        system = self.texts["system"].replace("hgx-h800", "hgx-h100")
        beside = self.folder / system
        topology: dict[str, Any] = {"extends": str(beside) if is_file(beside) else system, "name": system}
        if networks := [name for word, name in _SCALE_OUT.items() if word in self.texts["fabric"].lower().split("+")]:
            topology["scale_out"] = _scale_out(topology["extends"], networks[0])
        return topology | {"gpus": ceil_div(gpus, 8) * 8}, workload | pools


def _scale_out(system: str, network: str) -> dict[str, Any]:
    """Another kind of network, with the system's own layout and rate."""
    usual = resolve("topology", system).data.get("scale_out") or {}
    kept = {"layout": usual["layout"]} if "layout" in usual else {}
    if rate := usual.get("link", {}).get("rate"):
        kept["link"] = {"rate": rate}
    return {"extends": network, **kept}


def read_table(path: Path, columns: Mapping[str, str] | None = None) -> CsvFile:
    titles = Titles(lambda title: _COLUMNS.get(plain_title(title)), mapped=columns or {})
    return read_csv(str(path), read_text(path, MAX_FILE_BYTES), ("system", "model", "tpot_ms"), titles)


def read_rows(path: Path) -> Iterator[Row]:
    return rows_of(read_table(path), path)


def rows_of(table: CsvFile, path: Path) -> Iterator[Row]:
    texts = {name: table.parse(name, str) for name in _TEXTS}
    texts |= {name: table.parse(name, partial(_choice, choices)) for name, choices in _CHOICES.items()}
    numbers = {name: table.quantities(name, _positive, whole=name in _COUNTS) for name in (*_COUNTS, *_MEASURED)}
    numbers |= {name: table.quantities(name, _share) for name in _SHARES}
    if not table.lines:
        raise InputError(f"{path}: holds no measurements; add a row under the header")
    for at, (line, settings) in enumerate(zip(table.lines, table.parse("set", _settings), strict=True)):
        given = {name: column[at] for name, column in numbers.items() if column[at]}
        yield Row(line, {name: column[at] for name, column in texts.items()}, given, settings, path.parent)


def _choice(choices: tuple[str, ...], cell: str) -> str:
    """The first for a blank."""
    if (word := cell.lower() or choices[0]) not in choices:
        raise ValueError(f"'{cell[:40]}' is not a choice; {suggest(word, choices)}")
    return word


def _settings(cell: str) -> dict[str, str]:
    pairs = [each.partition("=") for each in cell.split(";") if each.strip()]
    if not all(key.strip() and sign for key, sign, _ in pairs):
        raise ValueError(f"'{cell[:40]}' is not such as 'precision.cache=bf16; engine.step_tokens=2048'")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _share(cell: str) -> float:
    if (value := _positive(cell)) > 1:
        raise ValueError(f"'{cell[:40]}' is above 1; give a share, such as 0.8")
    return value


def _positive(cell: str) -> float:
    """0 for a blank."""
    try:
        value = float(cell or 0)
    except ValueError:
        value = -1
    if not 0 <= value < 2**40:
        raise ValueError(f"'{cell[:40]}' is not a number from 0 up; correct it, or leave it blank")
    return value
