"""Repeating each row of a table of serving measurements."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fabricsim.compute.model import load_model
from fabricsim.results.result import Result
from fabricsim.results.serving_score import ServingScore
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, load_scenario, split_overrides
from fabricsim.study.serving_rows import ROUND_WEIGHTS, Row, read_rows

_GENERATIONS = {"Hopper": r"h[128]00", "Blackwell": r"b[23]00"}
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


def mean_over_rounds(times_s: np.ndarray) -> float | None:
    weights = np.array(ROUND_WEIGHTS)[np.arange(len(times_s)) * len(ROUND_WEIGHTS) // len(times_s)]
    known = ~np.isnan(times_s)
    return float(np.average(times_s[known], weights=weights[known])) if known.any() else None


def predict(row: Row, overrides: Overrides | None, options: RunOptions) -> dict[str, Any]:
    result = simulate(load_scenario(*row.scenario(), overrides), options)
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
        "measured_tpot_s": row.numbers.get("tpot_ms", 0) / 1e3 or None,
        "predicted_tpot_s": mean_over_rounds(result.tables["requests"]["tpot_s"]),
        "measured_ttft_s": row.numbers.get("ttft_ms", 0) / 1e3 or None,
        "predicted_ttft_s": mean_over_rounds(result.tables["requests"]["ttft_s"]),
        "measured_tokens_per_s": row.numbers.get("tok_s"),
        "predicted_tokens_per_s": _throughput(row, result),
    }


def score(
    path: Path, overrides: Overrides | None, options: RunOptions, progress: Callable[[int, int], None]
) -> ServingScore:
    split_overrides(overrides)
    rows, predicted, skipped = list(read_rows(path)), [], dict[str, list[int]]()
    for done, row in enumerate(rows):
        progress(done, len(rows))
        try:
            predicted.append(predict(row, overrides, options))
        except InputError as error:
            skipped.setdefault(str(error), []).append(row.line)
    notes = [f"{path.name}:{lines[0]}: {len(lines)} rows left out: {reason}" for reason, lines in skipped.items()]
    if not predicted:
        raise InputError(notes[0])
    return ServingScore(path.name, predicted, notes)
