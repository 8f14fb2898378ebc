"""The presets of fabrics that ship, against their published figures. docs/validation.md has the results.

Usage: python benchmarks/ethernet_fabrics.py [FOLDER]    (default: $FABRICSIM_DATA)
The folder holds supplement/, with the two tables of Ethernet links, collectives.csv and moe_all_to_all.csv.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fabricsim as fs

WRITES = 2000


def hop_errors(folder: Path) -> list[float]:
    """A write goes to a neighbour and one like it comes back."""
    errors = []
    for row in pd.read_csv(folder / "ethernet_hop_latency.csv").itertuples():
        one_way_s = fs.run("tt-t3000", "pair", set={"ranks": 2, "size": f"{row.payload_bytes} B"}).time_s
        errors.append(2e9 * one_way_s / row.round_trip_mean_ns - 1)
    return errors


def link_rate_GBps(size_bytes: int, directions: int) -> float:
    """Back-to-back writes on one link, from the first one's arrival to the last one's."""
    with tempfile.TemporaryDirectory() as scratch:
        flows = Path(scratch) / "flows.csv"
        flows.write_text(
            "src,dst,size\n" + "".join(f"{a},{1 - a},{size_bytes} B\n" * WRITES for a in range(directions))
        )
        run = fs.run("tt-t3000", {"kind": "traffic", "file": flows}, set={"fabric.layout.planes": 1})
    return (WRITES - 1) * size_bytes / np.ptp(run.table("messages")["completion_s"]) / 1e9


def bandwidth_errors(folder: Path) -> dict[str, list[float]]:
    rows = pd.read_csv(folder / "ethernet_link_bandwidth.csv").query("chip == 'Wormhole'")
    rows["error"] = [link_rate_GBps(r.payload_bytes, r.directions) / r.GBps_each_way - 1 for r in rows.itertuples()]
    groups = rows.groupby("path")["error"]
    return {"all": list(rows["error"])} | {path: list(errors) for path, errors in groups}


def table_errors(path: Path, system: str) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.csv"
        pd.read_csv(path).query("system == @system").dropna(axis=1, how="all").to_csv(rows, index=False)
        return [row["predicted_s"] / row["measured_s"] - 1 for row in fs.validate(rows).to_dict()["predictions"]]


def show(name: str, errors: list[float]) -> None:
    print(
        f"{name}: {len(errors)} rows, median {np.median(np.abs(errors)):.1%}, {min(errors):+.1%} to {max(errors):+.1%}"
    )


def small_us(system: str, op: str, ranks: int, size: str) -> float:
    return 1e6 * fs.collective(system, op=op, ranks=ranks, sizes=size).to_dict()["rows"][0]["time_s"]


def main(folder: Path) -> None:
    show("Gaudi 2 all-reduce", table_errors(folder / "collectives.csv", "hls-gaudi2"))
    show("Tenstorrent round trip", hop_errors(folder))
    for name, errors in bandwidth_errors(folder).items():
        show(f"Tenstorrent bandwidth, {name}", errors)
    show("CloudMatrix384 experts", table_errors(folder / "moe_all_to_all.csv", "cloudmatrix384"))
    times_us = [
        small_us("mtia-300", op, n, size)
        for op in ("all_reduce", "all_to_all")
        for n in (8, 16)
        for size in ("4kB", "64kB")
    ]
    print(f"MTIA 300, 4 to 64 kB: {min(times_us):.1f} to {max(times_us):.1f} us, for a published 5 to 6")
    small = fs.run("maia-200", "pair", set={"size": "64 B"})
    print(f"Maia 200, a small message: {1e6 * small.time_s:.1f} us, for about 4")
    share = 1e6 * small.time_s / small_us("maia-200", "all_gather", 8, "4KiB")
    print(f"Maia 200, a small all-gather on 8: {share:.0%} of that bound, for a published 78%")


if __name__ == "__main__":
    data = sys.argv[1] if len(sys.argv) > 1 else os.environ.get("FABRICSIM_DATA")
    if not data:
        sys.exit(__doc__)
    main(Path(data) / "supplement")
