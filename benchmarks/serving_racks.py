"""GB200 racks over B200 servers in tokens/s a GPU, at equal tokens/s a user, against InferenceX's DeepSeek-R1 runs.

    python benchmarks/serving_racks.py DATA [--runs FILE] [--precision fp4] [--isl 1024] [--users N]

Only the rows on each system's measured frontier are run, with the engines fitted without DeepSeek. `--runs` is the file
in which serving_fit.py keeps its sample, which otherwise takes some minutes to simulate first. Rows of thousands of
users take minutes each at 8,192 tokens, and `--users` leaves them out.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from serving_fit import Run, Values, fit, kept_runs, spelled
from serving_tables import annotated

from fabricsim.runtime.simulate import simulate
from fabricsim.spec.errors import InputError
from fabricsim.spec.options import RunOptions
from fabricsim.study.serving_rows import Row, read_rows
from fabricsim.study.serving_score import over_rounds, scenario_of

RACK, SERVERS = "gb200-nvl72", "hgx-b200"
OUTPUT_TOKENS = 1024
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
    changes = {f"engine.{key}": value for key, value in spelled(values).items()}
    try:
        result = simulate(scenario_of(row, changes), RunOptions())
    except InputError as error:
        print(f"left out: {error}")
        return {}
    requests = result.tables["requests"]
    per_s = row.count("concurrency") * over_rounds(requests["output_tokens"]) / over_rounds(requests["latency_s"])
    tpot_s = over_rounds(requests["tpot_s"], row.texts["tpot_stat"])
    return {"user_ours": 1 / tpot_s, "gpu_ours": per_s / row.count("gpus")}


def repeat(points: pd.DataFrame, runs: list[Run]) -> pd.DataFrame:
    values = fit([run for run in runs if "deepseek" not in run.row.model])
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--precision", choices=["fp4", "fp8"], default="fp4")
    parser.add_argument("--isl", type=int, choices=[1024, 8192], default=1024)
    parser.add_argument("--users", type=float, default=np.inf)
    options = parser.parse_args()
    table = annotated(options.data).query("source.str.startswith('inferencex') and speculative == 'none'")
    table = table[(table.precision == options.precision) & (table.isl == options.isl) & (table.osl == OUTPUT_TOKENS)]
    table = table.assign(user=1000 / table.tpot_ms, gpu=table.tok_s / table.gpus)
    points = pd.concat([frontier(table[table.system == system]) for system in (RACK, SERVERS)])
    points = points[points.concurrency <= options.users]
    points = repeat(points, kept_runs(options.data, options.runs)).dropna(subset="user_ours")
    print(points[[*LAYOUT, "user", "user_ours", "gpu", "gpu_ours"]].round(1).to_string(index=False))
    ratios = compare(points)
    print(ratios.round(2).to_string())
    off = ratios.error.abs()
    within = f"{(off <= TARGET).sum()} of {len(off)} within {TARGET:.0%}"
    print(f"The ratio is {off.median():.0%} off at the median and {off.max():.0%} at worst; {within}")


if __name__ == "__main__":
    main()
