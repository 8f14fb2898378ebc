"""Join the public serving tables into one for `fabricsim validate`, with what we know of their sources as columns.

    python benchmarks/serving_tables.py DATA all.csv [SHARE [USERS]]

DATA holds measured/serving.csv, supplement/inferencex.csv and supplement/inferencex_mtp.csv. With SHARE, it keeps a
sample of the rows that are quick to repeat. A hash picks them, so they stay the same.
"""

import re
import sys
import zlib
from math import ceil, inf
from pathlib import Path

import pandas as pd

TABLES = ("measured/serving.csv", "supplement/inferencex.csv", "supplement/inferencex_mtp.csv")
GENERATIONS = {"Hopper": "h[128]00", "Blackwell": "b[23]00", "CDNA": r"mi3\d\d"}
# Of all users together: 256 with prompts of 8,192 tokens, or 2,048 with 1,024.
MOST_PROMPT_TOKENS = 2**21
STRATA = ["mode", "generation", "framework", "model", "speculative"]
# aiconfigurator's sample holds InferenceX runs under ids of these forms.
_INFERENCEX_ID = r"dsr1_|\d{4}_\d\d_\d\d_"


def _noted(note: str, pattern: str) -> float | None:
    """The number in the note, or the middle of its range."""
    match = re.search(pattern, note)
    return sum(map(float, match.groups())) / len(match.groups()) if match else None


def _deployment(row: pd.Series) -> dict[str, float | str | None]:
    """DeepSeek's and SGLang's accounts give their load in words. DeepSeek's prompts are taken to be of 4,096 tokens."""
    users = _noted(row.note, r"(\d+) sequences per GPU")
    if per_user := _noted(row.note, r"(\d+)-(\d+) tokens/s per user"):
        users = row.tok_s / 8 / per_user
    return {
        "isl": row.isl if pd.notna(row.isl) else _noted(row.note, r"mean KV length (\d+)") or 4096,
        "concurrency": users and round(users * row.gpus),
        # Both accounts were published in the first half of that year.
        "date": "2025",
        "cached_share": (_noted(row.note, r"([\d.]+)% of input served from cache") or 0) / 100,
    }


def annotated(data: Path) -> pd.DataFrame:
    table = pd.concat([pd.read_csv(data / name) for name in TABLES], ignore_index=True)
    table = table.fillna({"note": "", "upstream_id": "", "speculative": "none"})
    table = table[~table.note.str.startswith("SUSPECT") & ~table.upstream_id.isin(table.same_run_as.dropna())]

    # This run is listed again with tensor-parallel attention, and the same TPOT and TTFT to 0.1%. Only one can be
    # right, and data-parallel ranks, which each read all of attention's weights, are nowhere else so quick.
    mislabelled = (table.upstream_id == "run-21538687343") & (table.concurrency == 76) & (table.attention_dp > 1)
    table = table[~mislabelled].copy()

    inferencex = table.upstream_id.str.match(_INFERENCEX_ID)
    table.loc[inferencex, "range_ratio"] = 0.8
    # InferenceX joins its H100 and B200 servers by RoCE.
    table.loc[inferencex & table.system.isin(["hgx-h100", "hgx-b200"]), "fabric"] = "nvlink+roce"

    for index, row in table[table["mode"].str.endswith("_only")].iterrows():
        for column, value in _deployment(row).items():
            table.loc[index, column] = value

    # No run records its drafts. Chunks of a known number of steps show 2.3 tokens a step under SGLang and ATOM, and
    # under TensorRT-LLM 2.5, or 1.8 with data-parallel attention.
    mtp, trtllm = table.speculative == "mtp", table.framework == "trtllm"
    table.loc[mtp, ["draft_tokens", "acceptance"]] = 2, 0.75
    table.loc[mtp & trtllm, ["draft_tokens", "acceptance"]] = 3, 0.7
    table.loc[mtp & trtllm & (table.attention_dp > 1), ["draft_tokens", "acceptance"]] = 1, 0.8

    for name, pattern in GENERATIONS.items():
        table.loc[table.system.str.contains(pattern), "generation"] = name
    return table


def sample(table: pd.DataFrame, share: float, users: float = inf) -> pd.DataFrame:
    """That share of each mode, generation, framework and model, among the closed loops that are quick to repeat."""
    is_quick = (
        (table.concurrency <= users) & (table.concurrency * table.isl <= MOST_PROMPT_TOKENS) & (table.osl <= 1024)
    )
    table = table[table["mode"].str.endswith("aggregated") & is_quick]
    identity = table[["system", "model", "framework", "isl", "osl", "concurrency", "tpot_ms"]].astype(str)
    order = identity.agg(",".join, axis=1).map(lambda text: zlib.crc32(text.encode()))
    strata = table.loc[order.sort_values(kind="stable").index].groupby(STRATA)
    return pd.concat([rows.head(ceil(share * len(rows))) for _, rows in strata]).sort_index()


def main(data: str, output: str, *limits: str) -> None:
    table = annotated(Path(data))
    (sample(table, *map(float, limits)) if limits else table).to_csv(output, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
