"""The all-reduce's share of a prefill, and what overlap wins back, against TokenWeave's measurements on H100s.

python benchmarks/prefill_overlap.py prefill_overlap.csv

Nothing is fitted to that table. Its runs are eager vLLM with an in-switch all-reduce.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
import yaml

import fabricsim as fs

# From its config.json.
QWEN_72B = {"layers": 80, "hidden": 8192, "heads": 64, "kv_heads": 8, "head_size": 128, "width": 29568}
OVERLAP_FROM_TOKENS = 4096


def predict(model: str, tp: int, tokens: int) -> dict[str, float]:
    workload = {
        "kind": "serving",
        "model": model,
        "engine": {"extends": "vllm", "graphs": False, "step_tokens": 65536},
        "algorithm": "in-switch",
        "parallel": {"tp": tp},
        "requests": {"count": 1, "prompt_tokens": tokens, "output_tokens": 1},
    }
    plain, tiled = (fs.run("hgx-h100", workload | {"overlap": overlap}) for overlap in ("none", "tile"))
    plain_s, tiled_s = (run.time_s - run.breakdown_s["idle"] for run in (plain, tiled))
    return {"share": (plain.breakdown_s["library"] + plain.breakdown_s["wire"]) / plain_s, "won": 1 - tiled_s / plain_s}


def main(path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        qwen = Path(folder) / "qwen2.5-72b.yaml"
        qwen.write_text(yaml.safe_dump(QWEN_72B | {"vocabulary": 152064}))
        models = {"Llama-3.3-70B-Instruct": "llama-3.1-70b", "Qwen2.5-72B-Instruct": str(qwen)}
        table = pd.read_csv(path).query("model in @models").reset_index(drop=True)
        ours = pd.DataFrame([predict(models[row.model], row.tp, row.prompt_tokens) for row in table.itertuples()])
    left_ms = pd.DataFrame({"share": table.no_all_reduce_ms, "won": table.overlapped_ms})
    measured = 1 - left_ms.div(table.baseline_ms, axis=0)
    both = 100 * ours.join(measured.add_suffix("_measured"))
    print(table[["model", "tp", "prompt_tokens"]].join(both.round(1)).to_string(index=False))
    off = 100 * (ours - measured).abs()
    for name, points in (("share", off.share), ("won back", off.won[table.prompt_tokens >= OVERLAP_FROM_TOKENS])):
        within = f"{(points <= 5).sum()} of {len(points)} within 5"
        print(f"{name}: {points.median():.1f} points off at the median, {points.max():.1f} at worst; {within}")


if __name__ == "__main__":
    main(sys.argv[1])
