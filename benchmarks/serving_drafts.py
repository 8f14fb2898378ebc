"""What multi-token prediction gains, in InferenceX's pairs of runs that differ only in it, and in ours.

    python benchmarks/serving_drafts.py DATA

It takes the aggregated pairs on NVIDIA's GPUs with 1,024 tokens each way and at most 16 users, which run quickly.
"""

import sys
import tempfile
from pathlib import Path

from serving_tables import annotated

import fabricsim as fs

KEYS = ["framework", "system", "precision", "tp", "attention_dp", "ep", "concurrency"]
QUICK = "mode == 'aggregated' and isl == 1024 and osl == 1024 and concurrency <= 16 and generation != 'CDNA'"


def main(data: str) -> None:
    table = annotated(Path(data)).query(f"source.str.startswith('inferencex') and {QUICK}")
    table = table[table.groupby(KEYS).speculative.transform("nunique") == 2]
    with tempfile.TemporaryDirectory() as scratch:
        table.to_csv(path := Path(scratch) / "pairs.csv", index=False)
        table["ours_ms"] = [1e3 * row["predicted_tpot_s"] for row in fs.validate(path).rows]
    plain, drafted = (table[table.speculative == kind].set_index(KEYS).sort_index() for kind in ("none", "mtp"))
    pairs = (plain[["tpot_ms", "ours_ms"]] / drafted[["tpot_ms", "ours_ms"]]).set_axis(["gain", "our_gain"], axis=1)
    pairs["plain_error"], pairs["drafted_error"] = (each.ours_ms / each.tpot_ms - 1 for each in (plain, drafted))
    step_tokens = (1 - drafted.acceptance ** (drafted.draft_tokens + 1)) / (1 - drafted.acceptance)
    pairs["missing_ms_a_step"] = (drafted.tpot_ms - drafted.ours_ms) * step_tokens
    print(pairs.round(2).to_string())


if __name__ == "__main__":
    main(sys.argv[1])
