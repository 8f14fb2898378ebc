"""Fit an engine's host times and kernel factors to serving measurements, and print them as lines for its file.

    python benchmarks/serving_fit.py serving.csv vllm

It uses every third aggregated H100 and H200 row of that framework. Each is simulated once, with the engine as it is in
workloads/engines/; other values are then tried by stretching that run's steps. After a large change, run it again.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from fabricsim.results.serving_score import QUEUED_S
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario
from fabricsim.study.serving_rows import Row, read_rows
from fabricsim.study.serving_score import over_rounds

# Each key's first guess, least and most; times are in microseconds.
RANGES = {
    "step_time": (200, 0, 4000),
    "sequence_time": (5, 0, 100),
    "kernel_gap": (2, 0, 40),
    "launch_time": (80, 0, 1000),
    # Left free, these two soak up the warm-up that some benchmarks have in their mean, which no idle server shows.
    "request_time": (5000, 0, 10_000),
    "token_time": (2, 0, 4),
    "prefill_factor": (1.1, 1, 3),
    "unpack_factor": (1.1, 1, 3),
}
EVERY = 3
# The errors that we accept in TPOT and in TTFT.
TPOT_ERROR, TTFT_ERROR = 0.08, 0.35


class Run:
    def __init__(self, row: Row) -> None:
        scenario = load_scenario(*row.scenario())
        tables, engine = simulate(scenario, RunOptions()).tables, scenario.workload.engine
        self.row, self.spans, self.requests = row, tables["timeline"], tables["requests"]
        spans, requests = self.spans, self.requests
        self.unpacks = not scenario.topology.accelerator.flops(scenario.workload.precision.weights)
        # The timeline does not set decode attention apart, so here the prefill factor stretches that too.
        self.prefills = spans["prefill_tokens"] > 0
        self.eager = self.prefills & (spans["prefill_tokens"] + spans["sequences"] > engine.graph_tokens)
        self.step_s = (spans["end_s"] - spans["start_s"]) / spans["steps"]
        self.network_s = self.step_s - spans["compute_s"] - spans["host_s"]
        # Kernel times as the calibration has them.
        factor = 1 + (engine.prefill_factor - 1) * self.prefills
        self.rest_s = (spans["compute_s"] - spans["experts_s"]) / factor
        self.experts_s = spans["experts_s"] / factor / (engine.unpack_factor if self.unpacks else 1)
        front_end_s = (engine.request_time_ps + requests["prompt_tokens"] * engine.token_time_ps) / 1e12
        self.moments_s = requests["arrival_s"] + np.array([front_end_s, requests["ttft_s"], requests["latency_s"]])

    def log_errors(self, values: np.ndarray) -> tuple[float, float]:
        step_s, sequence_s, gap_s, launch_s, request_s, token_s = values[:-2] / 1e6
        prefill_factor, unpack_factor = values[-2:]
        spans, requests, measured = self.spans, self.requests, self.row.numbers
        compute_s = self.rest_s + self.experts_s * (unpack_factor if self.unpacks else 1)
        gpu_s = compute_s * (1 + (prefill_factor - 1) * self.prefills) + self.network_s
        gaps_s = np.maximum(spans["kernels"] * gap_s, self.eager * (spans["kernels"] * launch_s - gpu_s))
        longer_s = gpu_s + gaps_s + step_s + spans["sequences"] * sequence_s - self.step_s
        delays_s = np.r_[0, np.cumsum(longer_s * spans["steps"])]
        seen, first, last = self.moments_s + np.interp(self.moments_s, np.r_[0, spans["end_s"]], delays_s)
        tpot_s = over_rounds((last - first) / (requests["output_tokens"] - 1))
        ttft_s = over_rounds(first - seen + request_s + requests["prompt_tokens"] * token_s)
        measured_s = measured.get("ttft_ms", np.inf) / 1e3
        return np.log(tpot_s * 1e3 / measured["tpot_ms"]), np.log(ttft_s / measured_s) if measured_s < QUEUED_S else 0


def fit(runs: list[Run]) -> np.ndarray:
    """Rows far from the rest count little, and a model with many rows counts less for each."""
    (guesses, least, most), sizes = np.array(list(RANGES.values())).T, Counter(run.row.model for run in runs)
    errors = np.array([TPOT_ERROR, TTFT_ERROR])
    weights = np.outer([(max(sizes.values()) / sizes[run.row.model]) ** 0.25 for run in runs], 1 / errors)

    def residuals(values: np.ndarray) -> np.ndarray:
        return (weights * [run.log_errors(values) for run in runs]).ravel()

    options = {"loss": "cauchy", "ftol": 1e-4, "x_scale": guesses, "diff_step": 1e-4}
    return least_squares(residuals, guesses, bounds=(least, most), **options).x


def main(table: str, framework: str) -> None:
    rows = [
        row
        for row in read_rows(Path(table))
        if (row.texts["framework"], row.mode) == (framework, "aggregated")
        and row.texts["system"] in ("hgx-h100", "hgx-h200")
    ]
    runs = [Run(row) for row in rows[::EVERY]]
    for key, value in zip(RANGES, fit(runs), strict=True):
        if key.endswith("time") or key == "kernel_gap":
            print(f"{key}: {float(f'{value:.2g}'):g} us" if value > 0.01 * RANGES[key][0] else f"{key}: 0")
        elif key != "unpack_factor" or any(run.unpacks for run in runs):
            print(f"{key}: {value:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
