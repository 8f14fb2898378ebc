"""The router against measured expert load, the imbalance that it gives for wide layouts, and its speed.

python benchmarks/expert_imbalance.py DATA_FOLDER    # the folder that has supplement/expert_imbalance.csv
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from fabricsim.compute.routing.router import Router
from fabricsim.spec.experts import ExpertSettings

DEEPSEEK_V3 = {"experts": 256, "top_k": 8, "groups": 8, "top_groups": 4, "layers": 58}
# Chosen with the measurements in view: within the recordings' 0.59 to 0.86, and near their busiest ranks' load.
SKEW = 0.8
SEEDS = range(8)


def router(ranks: int, seed: int = 0, domain: int = 1024, **settings: object) -> Router:
    domain_of_rank = tuple(rank // domain for rank in range(ranks))
    return Router(ExpertSettings.model_validate(settings), **DEEPSEEK_V3, domain_of_rank=domain_of_rank, seed=seed)


def imbalance(ranks: int, tokens: int, **settings: object) -> np.ndarray:
    """The busiest rank's rows and the deviation of rows, over the mean: averaged over a period's steps and layers."""
    routers = (router(ranks, seed, **settings) for seed in SEEDS)
    rows = np.concatenate([each.draw(step, 1, tokens).rows for each in routers for step in range(0, 3000, 150)])
    return np.array([rows.max(axis=2).mean(), rows.std(axis=2).mean()]) / rows.mean()


def single_steps(measured: pd.DataFrame, inputs: dict[str, dict[str, object]]) -> None:
    for row in measured[measured.layer == "all"].itertuples():
        busiest, deviation = 1 + row.imbalance_ratio, row.std_tokens / row.mean_tokens
        print(f"\nEP{row.ep}, {row.slots} slots: measured {busiest:.3f} times the mean, deviation {deviation:.3f}")
        tokens = row.mean_tokens * row.ep // DEEPSEEK_V3["top_k"]
        for name, settings in inputs.items():
            ours = imbalance(row.ep, tokens, redundant_experts=row.slots - DEEPSEEK_V3["experts"], **settings)
            print(f"  {name:40} {ours[0]:.3f} ({ours[0] / busiest - 1:+.1%}), deviation {ours[1]:.3f}")


def recordings(counts: pd.DataFrame, files: dict[str, Path]) -> None:
    sizes = (8, 32, 256)
    print(f"\nBusiest rank over the mean in a long run, experts in order, at EP{sizes}")

    def describe(name: str, load: np.ndarray) -> None:
        logs = np.log(load)
        by_rank = [load.reshape(len(load), ranks, -1).sum(axis=2) for ranks in sizes]
        busiest = np.round([(rows.max(axis=1) / rows.mean(axis=1)).mean() for rows in by_rank], 2)
        between = (logs.reshape(len(load), 8, -1).mean(axis=2).var(axis=1) / logs.var(axis=1)).mean()
        print(f"  {name:24} {busiest}, skew {np.median(logs.std(axis=1)):.2f}, {between:.0%} of it between groups")

    for name, rows in counts.groupby("recording"):
        describe(name, rows.filter(regex=r"^e\d+$").to_numpy())
        drawn = [imbalance(ranks, 10**6, expert_load=files[name], expert_drift=0)[0] for ranks in sizes]
        print(f"    {'as expert_load':22} {np.round(drawn, 2)}")
    for skew in (0.7, SKEW, 0.9):
        describe(f"skew: {skew}", np.concatenate([router(1, seed, skew=skew).chances(0) for seed in SEEDS]))


def layouts() -> None:
    per_rank = (16, 128, 4096)
    print(f"\nBusiest rank over the mean with skew {SKEW}, at {per_rank} tokens a rank")
    wide = [(256, 0, 256), (256, 256, 256), (128, 128, 128), (72, 32, 72), (32, 32, 32), (32, 32, 8), (64, 64, 8)]
    for ranks, redundant, domain in wide:
        settings = {"skew": SKEW, "redundant_experts": redundant, "domain": domain}
        busiest = np.round([imbalance(ranks, ranks * tokens, **settings)[0] for tokens in per_rank], 2)
        moves = router(ranks, **settings).moves(3000)
        moved = 0 if moves is None else moves.sum() / DEEPSEEK_V3["layers"]
        print(f"  ep {ranks}, {redundant} redundant, domains of {domain}: {busiest}; {moved:.0f} moves a layer")


def speed() -> None:
    print("\nCPU time: to build and draw once, to rebalance, for a step alone, and for a step among 64")
    for ranks, redundant in ((1, 0), (8, 0), (16, 0), (16, 32), (256, 256)):
        times_s = []
        for _ in range(3):
            marks_s = [time.process_time()]
            drawn = router(ranks, skew=SKEW, redundant_experts=redundant)
            drawn.draw(0, 1, 1000)
            marks_s.append(time.process_time())
            drawn.moves(3000)
            drawn.draw(3000, 1, 1000)
            marks_s.append(time.process_time())
            for first, steps in ((3000, 1), (4000, 64)):
                for step in range(first, first + 640, steps):
                    drawn.draw(step, steps, step // 10)
                marks_s.append(time.process_time())
            times_s.append(np.diff(marks_s))
        build, rebalance, alone, among = np.min(times_s, axis=0) * [1e3, 1e3, 1e6 / 640, 1e6 / 640]
        print(
            f"  ep {ranks}, {redundant} redundant: {build:.0f} ms, {rebalance:.0f} ms, {alone:.0f} us, {among:.0f} us"
        )


def main(data: Path) -> None:
    counts = pd.read_csv(data / "supplement/expert_load.csv")
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.csv") for name in counts.recording.unique()}
        for name, path in files.items():
            counts[counts.recording == name].to_csv(path, index=False)
        inputs: dict[str, dict[str, object]] = {
            f"skew {SKEW}": {"skew": SKEW},
            f"skew {SKEW}, no drift": {"skew": SKEW, "expert_drift": 0},
            "skew 0.7": {"skew": 0.7},
            **{name: {"expert_load": path} for name, path in files.items()},
        }
        single_steps(pd.read_csv(data / "supplement/expert_imbalance.csv"), inputs)
        recordings(counts, files)
    layouts()
    speed()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
