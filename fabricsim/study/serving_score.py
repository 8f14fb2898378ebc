"""Repeating each row of a table of serving measurements."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fabricsim.compute.model import load_model
from fabricsim.interruption import interrupted
from fabricsim.neighbours import Neighbours
from fabricsim.results.result import Columns, Result
from fabricsim.results.serving_score import ServingScore
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, Scenario, load_scenario, split_overrides
from fabricsim.spec.strategy import Speculative
from fabricsim.study.serving_rows import ROUND_WEIGHTS, Row, read_table, rows_of

_GENERATIONS = {"Hopper": r"h[128]00", "Blackwell": r"b[23]00", "CDNA": r"mi3\d\d"}
_PERCENTILES = {"median": 50, "p99": 99}
_NODE_GPUS = 8


def _throughput(row: Row, result: Result) -> float | None:
    figures, nodes = result.sections["serving"], result.sections["ranks"] / _NODE_GPUS
    output_per_s = figures["output_tokens_per_s"]
    if row.mode == "decode_only":
        output_per_s = figures["completed"] / figures["tpot_s"]["p50"]
    rates = {
        "output_total": output_per_s,
        "output_per_node": output_per_s / nodes,
        "input_per_node": figures["prompt_tokens"] / result.time_s / nodes,
    }
    return rates.get(row.texts["tok_s_of"] or "output_total")


def over_rounds(times_s: np.ndarray, statistic: str = "mean") -> float | None:
    """The `mean`, `median` or `p99` that a benchmark of ten rounds would give, from the three that are run."""
    weights = np.array(ROUND_WEIGHTS)[np.arange(len(times_s)) * len(ROUND_WEIGHTS) // len(times_s)]
    if not (known := ~np.isnan(times_s)).any():
        return None
    if statistic == "mean":
        return float(np.average(times_s[known], weights=weights[known]))
    return float(np.percentile(np.repeat(times_s[known], weights[known]), _PERCENTILES[statistic]))


def _latencies(row: Row, requests: Columns) -> dict[str, float | None]:
    found = {}
    for name in ("tpot", "ttft"):
        for suffix, statistic in (("", row.texts["tpot_stat"]), ("_p50", "median"), ("_p99", "p99")):
            found[f"measured_{name}{suffix}_s"] = row.numbers.get(f"{name}{suffix}_ms", 0) / 1e3 or None
            found[f"predicted_{name}{suffix}_s"] = over_rounds(requests[f"{name}_s"], statistic)
    return found


def scenario_of(row: Row, overrides: Overrides | None = None) -> Scenario:
    return load_scenario(*row.scenario(), row.settings | dict(overrides or {}))


def describe(row: Row, result: Result) -> dict[str, Any]:
    system = row.texts["system"]
    return {
        "line": row.line,
        "mode": row.mode,
        "generation": next((name for name, pattern in _GENERATIONS.items() if re.search(pattern, system)), "other"),
        "framework": row.texts["framework"],
        "architecture": "MoE" if load_model(row.model).experts else "dense",
        **{name: row.texts[name] for name in ("system", "model", "precision")},
        "gpus": result.sections["ranks"],
        **{name: int(row.numbers.get(name, 0)) for name in ("isl", "osl", "concurrency")},
        "speculative": row.texts["speculative"],
        **_latencies(row, result.tables["requests"]),
        "measured_tokens_per_s": row.numbers.get("tok_s"),
        "predicted_tokens_per_s": _throughput(row, result),
    }


def _guesses(path: Path, rows: list[Row], predicted: list[dict[str, Any]]) -> list[str]:
    """Warnings of where a row was not run as it says."""
    notes = []
    strangers = {row.texts["framework"]: row for row in reversed(rows) if not row.framework}
    for name, row in strangers.items():
        notes.append(f"{path.name}:{row.line}: framework '{name[:40]}' has no preset, so its rows run as {row.engine}")
    stated = {row.line: row.count("gpus") for row in rows if "gpus" in row.numbers and not row.counts_twice}
    if odd := [each for each in predicted if stated.get(each["line"], each["gpus"]) != each["gpus"]]:
        line, gpus = odd[0]["line"], odd[0]["gpus"]
        notes.append(
            f"{path.name}:{line}: {len(odd)} rows ran on other than their `gpus`, this one on {gpus} and not "
            f"{stated[line]}; check their `workers`, `tp`, `attention_dp` and `ep`"
        )
    if guessed := [row.line for row in rows if row.texts["speculative"] == "mtp" and "acceptance" not in row.numbers]:
        usual = Speculative(kind="speculative")
        notes.append(
            f"{path.name}:{guessed[0]}: {len(guessed)} speculative rows give no `acceptance`, so {usual.acceptance} "
            f"is assumed, of {usual.draft_tokens} drafts unless `draft_tokens` says"
        )
    return notes


def score(
    path: Path,
    overrides: Overrides | None,
    options: RunOptions,
    progress: Callable[[int, int], None],
    columns: Mapping[str, str] | None = None,
) -> ServingScore:
    split_overrides(overrides)
    account = (table := read_table(path, columns)).account()
    rows, predicted, skipped = list(rows_of(table, path)), list[dict[str, Any]](), dict[str, list[int]]()

    def found() -> ServingScore:
        notes = [f"{path.name}:{lines[0]}: {len(lines)} rows left out: {reason}" for reason, lines in skipped.items()]
        if not predicted:
            raise InputError(notes[0])
        warnings = notes + _guesses(path, rows, predicted) + account.warnings
        return ServingScore(path.name, predicted, warnings, read_as=account.notes)

    neighbours = Neighbours()
    for done, row in enumerate(rows):
        try:
            progress(done, len(rows))
            with neighbours.next_run():
                predicted.append(describe(row, simulate(scenario_of(row, overrides), options)))
        except InputError as error:
            skipped.setdefault(str(error), []).append(row.line)
        except KeyboardInterrupt:
            raise interrupted(found(), done, len(rows), "rows") if predicted else KeyboardInterrupt from None
    return found()
