"""Dispatch, routed experts and combine under `overlap: tile`, against DeepGEMM's one kernel for all three.

    python benchmarks/fused_moe.py fused_moe.csv [--library sglang] [--overlap tile] [--every 1] [--out rows.csv]

Nothing is fitted to that table. Rows of `power_law_sampled` routing are left out, as we do not know how it is drawn.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

import fabricsim as fs
from fabricsim.compute.operators.loads import power_law

SYSTEMS = {"B200": "hgx-b200", "GB200": "gb200-nvl72", "GB300": "gb300-nvl72"}
# Each layer has a draw of its own.
LAYERS = 8
TARGET = 0.15


def routing(row: Any, folder: Path) -> dict[str, Any]:
    """Even popularity stands in for `balanced`, which deals tokens out in turn."""
    if row.distribution == "balanced":
        return {}
    exponent = float(row.distribution.removeprefix("power_law_"))
    counts = power_law(exponent, row.tokens_per_rank * row.ep, row.topk, row.experts)[:LAYERS]
    pd.DataFrame(counts.astype(int)).add_prefix("e").to_csv(path := folder / "load.csv", index_label="layer")
    return {"expert_load": str(path), "expert_drift": 0}


def predict(row: Any, folder: Path, library: str, overlap: str) -> dict[str, float]:
    """One step of a model that is little but its routed experts."""
    model = {"layers": LAYERS, "hidden": row.hidden, "heads": 1, "kv_heads": 1, "head_size": 128, "vocabulary": 1024}
    model |= {"experts": {"count": row.experts, "top_k": row.topk, "width": row.width}, "fp4": "mxfp4"}
    (path := folder / "experts.yaml").write_text(yaml.safe_dump(model))
    workload = {
        "kind": "serving",
        "model": str(path),
        "precision": "fp4",
        "engine": {"operators": "sglang", "step_tokens": row.tokens_per_rank},
        "library": library,
        "overlap": overlap,
        "parallel": {"ep": row.ep},
        "requests": {"count": row.ep, "prompt_tokens": row.tokens_per_rank, "output_tokens": 1},
        "timeline_ranks": ",".join(map(str, range(row.ep))),
        **routing(row, folder),
    }
    ops = fs.run(SYSTEMS[row.gpu], workload).table("ops").sort_values(["rank", "start_s"], kind="stable")
    # Each is [ranks, layers, tiles].
    starts_s, ends_s, experts_s = (
        values[ops.name == name].to_numpy().reshape(row.ep, LAYERS, -1)
        for name, values in (("dispatch", ops.start_s), ("combine", ops.end_s), ("experts", ops.end_s - ops.start_s))
    )
    return {
        "ours_us": 1e6 * (ends_s[..., -1].max(axis=0) - starts_s[..., 0].max(axis=0)).mean(),
        "experts_us": 1e6 * experts_s.sum(axis=2).max(axis=0).mean(),
        "tiles": starts_s.shape[-1],
    }


def summary(rows: pd.DataFrame) -> pd.Series:
    """`experts` is the busiest GPU's expert kernels alone, over the measured whole."""
    error = rows.ours_us / rows.time_us - 1
    medians = {"error": error.abs(), "bias": error, "experts": rows.experts_us / rows.time_us, "tiles": rows.tiles}
    counts = {"rows": len(rows), "within": (error.abs() <= TARGET).sum()}
    return pd.Series(counts | {name: each.median() for name, each in medians.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--library", default="custom")
    parser.add_argument("--overlap", default="tile")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    table = pd.read_csv(options.table).query("not distribution.str.contains('sampled')")[:: options.every]
    with tempfile.TemporaryDirectory() as folder:
        ours = [predict(row, Path(folder), options.library, options.overlap) for row in table.itertuples()]
    table = table.join(pd.DataFrame(ours, table.index))
    if options.out:
        table.to_csv(options.out, index=False)
    table["tokens"] = pd.cut(table.tokens_per_rank, [0, 8, 128, 1024, np.inf])
    for keys in (["tokens"], ["gpu", "ep"], ["distribution"]):
        print(table.groupby(keys, observed=True).apply(summary).round(3).to_string(), end="\n\n")
    print(summary(table).round(3).to_string())


if __name__ == "__main__":
    main()
