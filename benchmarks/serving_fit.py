"""Fit the engines' host times to serving measurements, and score them on each model and generation left out in turn.

    python benchmarks/serving_fit.py DATA [--share 0.5] [--runs FILE] [--write] [--left-out model]

Each row of the sample is simulated once, with the engines as they are in workloads/engines/. Other values are tried by
stretching that run's steps, so after a large change, run it again. `--runs` keeps the runs, and reuses them if they are
there. `--left-out` simulates each row again with the values fitted without its model or generation.
"""

import argparse
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from serving_tables import annotated, sample

from fabricsim.compute.model import load_model
from fabricsim.results.serving_score import errors_of, ratio_of
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.presets import preset_names, preset_path
from fabricsim.spec.resolve import resolve
from fabricsim.study.serving_rows import Row, read_rows
from fabricsim.study.serving_score import describe, over_rounds, scenario_of

ENGINES = ("sglang", "trtllm", "vllm")
SHARE = 0.5
# Each key's first guess, least and most, and by how much we expect engines to differ. Times are in microseconds.
RANGES = {
    "step_time": (300, 0, 4000, 300),
    "sequence_time": (15, 0, 100, 10),
    "rank_sync_time": (300, 0, 5000, 300),
    "kernel_gap": (1, 0, 40, 0.7),
    "launch_time": (50, 0, 1000, 40),
    "request_time": (8000, 0, 100_000, 5000),
    "token_time": (2, 0, 50, 2),
    "prefill_factor": (1.1, 0.7, 3, 0.1),
}
# What each engine's preset of 2025 has of its own.
EARLIER, EARLIER_RANGES = "-2025", {"sequence_time": (25, 0, 200, 10), "collective_gap": (2, 0, 30, 2)}
# An eager vLLM prefill of 1,024 tokens took 41.9 ms without its all-reduces, in about 730 of our kernels (TokenWeave).
VLLM_MOST_LAUNCH_US = 57
# The errors that we accept in TPOT and in TTFT.
TPOT_ERROR, TTFT_ERROR = 0.08, 0.5
# An engine's rows of one model on one generation count as this many at most.
MOST_ROWS = 10
GROUPS = (["mode"], ["architecture"], ["architecture", "generation"], ["mode", "architecture", "generation"])
GROUPS += (["framework", "generation"], ["framework", "generation", "model"])

Values = dict[str, float]


class Run:
    """Replicas are alike, so the first that decodes stands for all. A prefill pool's steps are not stretched."""

    def __init__(self, row: Row) -> None:
        scenario = scenario_of(row)
        result = simulate(scenario, RunOptions())
        engine = scenario.workload.engine.on(like := result.sections["accelerator"]["like"])
        self.row, self.described, self.requests = row, describe(row, result), result.tables["requests"]
        self.engine, timeline = row.engine, result.table("timeline")
        timeline = timeline[timeline.stream == timeline.stream[timeline.sequences > 0].iloc[0]]
        self.spans = spans = {name: column.to_numpy() for name, column in timeline.items()}
        # The timeline does not set decode attention apart, so here the prefill factor stretches that too.
        self.prefills = spans["prefill_tokens"] > 0
        self.eager = self.prefills & (spans["prefill_tokens"] + spans["sequences"] > engine.graph_tokens)
        self.step_s = (spans["end_s"] - spans["start_s"]) / spans["steps"]
        self.network_s = self.step_s - spans["compute_s"] - spans["host_s"]
        self.compute_s = spans["compute_s"] / np.where(self.prefills, engine.prefill_factor, 1)
        pool = scenario.workload.parallel
        has_gaps = pool.stage_gpus > 1 and like not in engine.collective_gap_on
        self.syncs, self.collectives = pool.dp > 1, 2 * load_model(row.model).layers if has_gaps else 0
        requests = self.requests
        front_end_s = (engine.request_time_ps + requests["prompt_tokens"] * engine.token_time_ps) / 1e12
        self.moments_s = requests["arrival_s"] + np.array([front_end_s, requests["ttft_s"], requests["latency_s"]])

    def stretched(self, values: Values) -> dict[str, Any]:
        """The row's score, had its engine these values."""
        times_s = {"collective_gap": 0.0} | {key: value / 1e6 for key, value in values.items()}
        spans, requests, statistic = self.spans, self.requests, self.row.texts["tpot_stat"]
        gpu_s = self.compute_s * np.where(self.prefills, values["prefill_factor"], 1) + self.network_s
        gaps_s = spans["kernels"] * times_s["kernel_gap"] + self.collectives * times_s["collective_gap"]
        gaps_s = np.maximum(gaps_s, self.eager * (spans["kernels"] * times_s["launch_time"] - gpu_s))
        host_s = times_s["step_time"] + self.syncs * times_s["rank_sync_time"]
        longer_s = gpu_s + gaps_s + host_s + spans["sequences"] * times_s["sequence_time"] - self.step_s
        delays_s = np.r_[0, np.cumsum(longer_s * spans["steps"])]
        seen, first, last = self.moments_s + np.interp(self.moments_s, np.r_[0, spans["end_s"]], delays_s)
        front_end_s = times_s["request_time"] + requests["prompt_tokens"] * times_s["token_time"]
        ttft_s = over_rounds(first - seen + front_end_s, statistic)
        return self.described | {
            "predicted_tpot_s": over_rounds((last - first) / (requests["output_tokens"] - 1), statistic),
            "predicted_ttft_s": ttft_s if self.row.mode == "aggregated" else None,
        }

    def misses(self, values: Values) -> np.ndarray:
        row = self.stretched(values)
        return np.log([ratio_of(row, "tpot_s") or 1, ratio_of(row, "ttft_s") or 1]) / [TPOT_ERROR, TTFT_ERROR]


def presets_of(engine: str, unknowns: np.ndarray) -> dict[str, Values]:
    """The values of each of an engine's presets."""
    newest = dict(zip(RANGES, unknowns[: len(RANGES)], strict=True))
    earlier = newest | dict(zip(EARLIER_RANGES, unknowns[len(RANGES) :], strict=True))
    names = [name for name in preset_names("engine") if name.partition("-")[0] == engine]
    return {name: earlier if name.endswith(EARLIER) else newest for name in names}


def fit(runs: Sequence[Run]) -> dict[str, Values]:
    """By preset. Rows far from the rest count little, and a model with many rows counts less for each.

    The engines are drawn towards each other, so that one which has few models left does not bend to them.
    """
    guesses, least, most, spreads = np.array([*RANGES.values(), *EARLIER_RANGES.values()]).T
    kinds = [(run.engine.partition("-")[0], run.described["generation"], run.described["model"]) for run in runs]
    sizes = Counter(kinds)
    weights = [(MOST_ROWS / max(MOST_ROWS, sizes[kind])) ** 0.5 for kind in kinds]
    known: dict[tuple[str, bytes], np.ndarray] = {}

    def errors(engine: str, unknowns: np.ndarray) -> np.ndarray:
        """Kept, since the solver changes one engine at a time."""
        if (key := (engine, unknowns.tobytes())) not in known:
            own, values = [place for place, kind in enumerate(kinds) if kind[0] == engine], presets_of(engine, unknowns)
            misses = np.array([runs[place].misses(values[runs[place].engine]) for place in own]).reshape(-1, 2)
            known[key] = (np.take(weights, own)[:, None] * np.sign(misses) * np.sqrt(np.log1p(misses**2))).ravel()
        return known[key]

    def residuals(flat: np.ndarray) -> np.ndarray:
        unknowns = flat.reshape(len(ENGINES), -1)
        misses = np.concatenate([errors(*each) for each in zip(ENGINES, unknowns, strict=True)])
        return np.r_[misses, ((unknowns - unknowns.mean(axis=0)) / spreads).ravel()]

    start, *bounds = (np.tile(each, len(ENGINES)) for each in (guesses, least, most))
    bounds[1][ENGINES.index("vllm") * len(guesses) + list(RANGES).index("launch_time")] = VLLM_MOST_LAUNCH_US
    found = least_squares(residuals, start, bounds=bounds, ftol=1e-3, x_scale=start, diff_step=1e-4).x
    engines = zip(ENGINES, found.reshape(len(ENGINES), -1), strict=True)
    return {name: values for each in engines for name, values in presets_of(*each).items()}


def spelled(values: Values) -> dict[str, str]:
    """As an engine's file gives them."""
    texts = {}
    for key, value in values.items():
        rounded = float(f"{value:.2g}")
        time = f"{rounded / 1000:g} ms" if rounded >= 1000 else f"{rounded:g} us"
        time = time if value > 0.01 * (EARLIER_RANGES | RANGES)[key][0] else "0"
        texts[key] = f"{value:.2f}" if key == "prefill_factor" else time
    return texts


def write(engine: str, values: Values) -> None:
    path = preset_path("engine", engine)
    text = path.read_text(encoding="utf-8")
    for key, value in spelled(values).items():
        text = re.sub(rf"^{key}: .*", f"{key}: {value}", text, flags=re.MULTILINE)
    path.write_text(text, encoding="utf-8")


def left_out(runs: Sequence[Run], key: str, score: Callable[[Run, Values], dict[str, Any]]) -> list[dict[str, Any]]:
    scored = []
    for name in sorted({run.described[key] for run in runs}):
        values = fit([run for run in runs if run.described[key] != name])
        scored += [score(run, values[run.engine]) for run in runs if run.described[key] == name]
    return scored


def overrides(row: Row, values: Values) -> dict[str, Any]:
    """Setting a gap would drop the accelerators that have none."""
    changes = {f"engine.{key}": value for key, value in spelled(values).items()}
    return changes | {"engine.collective_gap_on": resolve("engine", row.engine).data.get("collective_gap_on", {})}


def simulated(run: Run, values: Values) -> dict[str, Any]:
    row = describe(run.row, simulate(scenario_of(run.row, overrides(run.row, values)), RunOptions()))
    # Disaggregated runs have TTFTs of seconds at a handful of users, which no engine's costs explain.
    return row if run.row.mode == "aggregated" else row | {"predicted_ttft_s": None}


def show(title: str, scored: Sequence[dict[str, Any]]) -> None:
    print(f"\n{title}")
    for keys in GROUPS:
        places = pd.DataFrame(scored).groupby(keys).indices
        errors = {group: errors_of([scored[place] for place in own]) for group, own in places.items()}
        columns = ["rows", "tpot_error", "tpot_bias", "ttft_error", "tpot_tail_gap"]
        print(pd.DataFrame(errors).T[columns].astype(float).round(3).to_string())


def simulate_sample(data: Path, share: float) -> list[Run]:
    """Speculative rows do not record their acceptance, and AMD's have no attention times, so neither is fitted."""
    table, runs = sample(annotated(data), share), []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "sample.csv"
        table[(table.speculative == "none") & (table.generation != "CDNA")].to_csv(path, index=False)
        for row in read_rows(path):
            try:
                runs.append(Run(row))
            except InputError as error:
                print(f"left out: {error}")
    return runs


def kept_runs(data: Path, file: Path | None, share: float = SHARE) -> list[Run]:
    if file and file.exists():
        return pickle.loads(file.read_bytes())
    runs = simulate_sample(data, share)
    if file:
        file.write_bytes(pickle.dumps(runs))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--share", type=float, default=SHARE)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--left-out", choices=["model", "generation"], action="append", default=[])
    options = parser.parse_args()
    runs = kept_runs(options.data, options.runs, options.share)
    for engine, values in fit(runs).items():
        print(engine, spelled(values))
        if options.write:
            write(engine, values)
    for key in ("model", "generation"):
        score, how = (simulated, "simulated again") if key in options.left_out else (Run.stretched, "by stretching")
        show(f"Each {key} left out in turn, {how}", left_out(runs, key, score))


if __name__ == "__main__":
    main()
