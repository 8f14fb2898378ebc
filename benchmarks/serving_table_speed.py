"""The CPU time of `fabricsim validate` on a table of serving measurements, from an empty cache.

    python benchmarks/serving_table_speed.py TABLE.csv [EVERY]

With EVERY, it runs one row in so many and scales up. Disaggregated rows differ a thousandfold, so they are picked by
their users. The others are picked in runs of neighbours, which share their tables. Packet runs are counted apart, and
not scaled: later rows find many of them cached.
"""

import gc
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import fabricsim as fs
from fabricsim.cores import using_cores
from fabricsim.network.fast import microbenchmark

NEIGHBOURS = 8


def cpu_s(rows: pd.DataFrame, path: Path) -> tuple[float, float]:
    """Outside packet runs, and in them."""
    cached, spent_s = microbenchmark.cached, [0.0]

    def timed(key, compute):
        # A packet run may ask for others, whose time is then counted once.
        before_s, start_s = spent_s[0], time.process_time()
        values = cached(key, compute)
        spent_s[0] = before_s + time.process_time() - start_s
        return values

    rows.to_csv(path, index=False)
    with patch.object(microbenchmark, "cached", timed), using_cores(1):
        start_s = time.process_time()
        fs.validate(path)
        return time.process_time() - start_s - spent_s[0], spent_s[0]


def main(path: str, one_in: str = "1") -> None:
    # As the command does.
    gc.set_threshold(200_000)
    table, every = pd.read_csv(path, dtype=str), int(one_in)
    is_apart = table["mode"] == "disaggregated"
    apart, others = table[is_apart].sort_values("concurrency", key=pd.to_numeric, kind="stable"), table[~is_apart]
    picked = [place // NEIGHBOURS % every == every // 2 for place in range(len(others))]
    kinds = {"other": (others, others[picked]), "disaggregated": (apart, apart[every // 2 :: every].sort_index())}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, FABRICSIM_FAST_CACHE=folder):
        for name, (rows, sample) in kinds.items():
            own_s, packets_s = cpu_s(sample, Path(folder) / "sample.csv")
            minutes = own_s * len(rows) / len(sample) / 60
            print(f"{len(sample)} of {len(rows)} {name} rows: {own_s:.0f} CPU s and {packets_s:.0f} in packet runs")
            print(f"  all of them, without packet runs: {minutes:.1f} CPU-minutes (target 8 for the table)", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
