"""Score a fixed sample of the public serving runs, and fail if accuracy has slipped. It takes about a minute.

    python benchmarks/serving_gate.py DATA

The engines were fitted to most of these rows, so this guards against change and does not measure accuracy.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from serving_tables import annotated, sample

import fabricsim as fs
from fabricsim.results.serving_score import errors_of

SHARE, USERS = 0.05, 32
# For each kind of row: the most that the median errors of TPOT and TTFT, and TPOT's bias, may be. Each is about
# 3 points above what was last measured, or 7 for TTFT. Lower them as the model gets better.
LIMITS = {
    "generation == 'Hopper' and architecture == 'dense'": (0.075, 0.22, 0.06),
    "generation == 'Blackwell' and architecture == 'dense'": (0.09, 0.33, 0.05),
    "generation == 'Hopper' and architecture == 'MoE' and mode == 'aggregated'": (0.07, 0.25, 0.065),
    "generation == 'Blackwell' and architecture == 'MoE' and mode == 'aggregated'": (0.12, 0.33, 0.04),
    "mode == 'disaggregated'": (0.07, None, 0.045),
    "speculative == 'mtp'": (0.20, None, 0.20),
}


def gate_rows(data: Path) -> pd.DataFrame:
    """Speculative rows take ten times as long, so there are two."""
    table = sample(annotated(data), SHARE, USERS).query("generation != 'CDNA'")
    drafted = table.query("speculative == 'mtp' and mode == 'aggregated'").groupby("generation").head(1)
    return pd.concat([table.query("speculative == 'none'"), drafted])


def main(data: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        (table := gate_rows(Path(data))).to_csv(path := Path(scratch) / "gate.csv", index=False)
        score = fs.validate(path)
    failed = len(score.rows) < len(table)
    print(f"{len(score.rows)} of {len(table)} rows ran", *score.warnings, sep="\n")
    for kind, limits in LIMITS.items():
        errors = errors_of([score.rows[place] for place in score.to_frame().query(kind).index])
        checks = [each for each in zip(("tpot_error", "ttft_error", "tpot_bias"), limits, strict=True) if each[1]]
        slipped = any(errors[name] is None or abs(errors[name]) > limit for name, limit in checks)
        figures = ", ".join(f"{name} {errors[name] or 0:.1%} (limit {limit:.0%})" for name, limit in checks)
        print(f"{'FAILED' if slipped else 'ok'}: {kind}, {errors['rows']} rows: {figures}")
        failed |= slipped
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
