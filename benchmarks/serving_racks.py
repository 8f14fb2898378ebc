"""GB200 racks over B200 servers in tokens/s a GPU, at equal tokens/s a user, against InferenceX's DeepSeek-R1 runs.

    python benchmarks/serving_racks.py DATA [--runs FILE] [--precision fp4]... [--isl 1024]...

Only the rows on each system's measured frontier are run, with the engines fitted without DeepSeek. `--runs` is the file
in which serving_fit.py keeps its sample, which otherwise takes some minutes to simulate first. Rows of thousands of
users take minutes each.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from serving_fit import Values, fit, kept_runs, overrides
from serving_tables import annotated

from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.study.serving_rows import Row, read_rows
from fabricsim.study.serving_score import over_rounds, scenario_of

RACK, SERVERS = "gb200-nvl72", "hgx-b200"
PRECISIONS, PROMPT_TOKENS, OUTPUT_TOKENS = ("fp4", "fp8"), (1024, 8192), 1024
USER_RATES = np.arange(20, 161, 10)
TARGET = 0.2
LAYOUT = ["system", "framework", "mode", "gpus", "tp", "attention_dp", "concurrency"]


def frontier(points: pd.DataFrame, suffix: str = "") -> pd.DataFrame:
    """The points that no other beats both for a user and for a GPU, from the slowest for a user."""
    points = points.sort_values(f"user{suffix}", ascending=False)
    return points[points[f"gpu{suffix}"] == points[f"gpu{suffix}"].cummax()][::-1]


def curve(points: pd.DataFrame, suffix: str) -> np.ndarray:
    """Tokens/s a GPU at USER_RATES: its logarithm is linear between points, and unknown beyond them."""
    points = frontier(points, suffix)
    return np.exp(np.interp(USER_RATES, points[f"user{suffix}"], np.log(points[f"gpu{suffix}"]), np.nan, np.nan))


def predict(row: Row, values: Values) -> dict[str, float]:
    """A GPU's rate is by Little's law, since three rounds give the start and the drain more weight than ten do."""
    try:
        result = simulate(scenario_of(row, overrides(row, values)), RunOptions())
    except InputError as error:
        print(f"left out: {error}")
        return {}
    requests = result.tables["requests"]
    per_s = row.count("concurrency") * over_rounds(requests["output_tokens"]) / over_rounds(requests["latency_s"])
    tpot_s = over_rounds(requests["tpot_s"], row.texts["tpot_stat"])
    return {"user_ours": 1 / tpot_s, "gpu_ours": per_s / row.count("gpus")}


def repeat(points: pd.DataFrame, values: dict[str, Values]) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as scratch:
        points.to_csv(path := Path(scratch) / "frontiers.csv", index=False)
        return points.join(pd.DataFrame([predict(row, values[row.engine]) for row in read_rows(path)], points.index))


def compare(points: pd.DataFrame) -> pd.DataFrame:
    racks, servers = (points[points.system == system] for system in (RACK, SERVERS))
    table = pd.DataFrame(index=pd.Index(USER_RATES, name="tokens/s a user"))
    table["measured"], table["ours"] = (curve(racks, suffix) / curve(servers, suffix) for suffix in ("", "_ours"))
    table["error"] = table.ours / table.measured - 1
    for name, own in (("racks_error", racks), ("servers_error", servers)):
        table[name] = curve(own, "_ours") / curve(own, "") - 1
    return table.dropna()


def describe(errors: pd.Series) -> str:
    off = errors.abs()
    within = f"{(off <= TARGET).sum()} of {len(off)} within {TARGET:.0%}"
    return f"the ratio is {off.median():.0%} off at the median and {off.max():.0%} at worst; {within}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    parser.add_argument("--isl", type=int, choices=PROMPT_TOKENS, action="append")
    options = parser.parse_args()
    table = annotated(options.data).query("source.str.startswith('inferencex') and speculative == 'none'")
    table = table[table.osl == OUTPUT_TOKENS].assign(user=1000 / table.tpot_ms, gpu=table.tok_s / table.gpus)
    values, errors = fit([run for run in kept_runs(options.data, options.runs) if "deepseek" not in run.row.model]), []
    for isl, precision in product(options.isl or PROMPT_TOKENS, options.precision or PRECISIONS):
        own = table[(table.precision == precision) & (table.isl == isl)]
        points = pd.concat([frontier(own[own.system == system]) for system in (RACK, SERVERS)])
        points = repeat(points, values).dropna(subset="user_ours")
        print(points[[*LAYOUT, "user", "user_ours", "gpu", "gpu_ours"]].round(1).to_string(index=False))
        print((ratios := compare(points)).round(2).to_string())
        print(f"In {precision} with {isl:,} tokens, {describe(ratios.error)}\n", flush=True)
        errors.append(ratios.error)
    print(f"In all, {describe(pd.concat(errors))}")


if __name__ == "__main__":
    main()
