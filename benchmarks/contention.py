"""Shared fabrics at `fast` against `packet`: python benchmarks/contention.py [PART]...

The parts are seen, larger and varied (the cases that episodes were designed on), unseen (cases written afterwards),
bystander and transfers. With no part it runs all. `fast` keeps to its tables and episodes, however short the run.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from contention_cases import CASES, serving

import fabricsim as fs
from fabricsim.runtime.serving.ledger import Ledger
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario

BYSTANDER_FLOWS = ("incast", "100 MB"), ("pair", "200 MB")


def timed(case, fidelity, seed):
    """The serving job's mean TPOT, p99 ITL and slowdown, its neighbour's time, the CPU time, and whether it warns."""
    start_s = time.process_time()
    options = RunOptions(fidelity, seed, tables_only=fidelity == "fast")
    result = simulate(load_scenario(case.topology, case.workload, case.settings), options).to_dict()
    cpu_s, (chat, *others) = time.process_time() - start_s, result.get("jobs", {"chat": result}).values()
    other = others[0] if others else result
    other_s = other["messages"]["completion_s"]["mean"] if "messages" in other else other["serving"]["ttft_s"]["mean"]
    warns = any("0% off" in warning for warning in result["warnings"])
    latencies_s = chat["serving"]["tpot_s"]["mean"], chat["serving"]["itl_s"]["p99"]
    return np.array([*latencies_s, other_s, chat.get("slowdown", np.nan), cpu_s, warns])


def in_packets(name, case, seed, folder):
    path = Path(folder, f"{name}, seed {seed}.npy")
    if not path.exists():
        np.save(path, timed(case, "packet", seed))
    return np.load(path)


def against_packets(cases, seeds, folder):
    print(f"{'':62}slowdown    TPOT p99 ITL   other  packet    cold  cached")
    rows = []
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as os.environ["FABRICSIM_FAST_CACHE"]:
            cold_s = timed(case, "fast", 0)[4]
            fast = np.mean([timed(case, "fast", seed) for seed in range(seeds)], axis=0)
        packet = np.mean([in_packets(name, case, seed, folder) for seed in range(seeds)], axis=0)
        rows.append([*(fast[:3] / packet[:3] - 1), packet[4] / fast[4]])
        errors = "".join(f"{error:+8.1%}" for error in rows[-1][:3])
        times = f"{packet[4]:7.1f}s{cold_s:7.1f}s{rows[-1][3]:7.0f}x"
        print(f"{name:62}{packet[3]:7.2f}x{errors}{times}{'  warns' if fast[5] else ''}", flush=True)
    for label, reduce in (("median", np.median), ("worst", np.max)):
        errors = "".join(f"{error:8.1%}" for error in reduce(np.abs(rows)[:, :3], axis=0))
        print(f"{label:70}{errors}{'':16}{1 / reduce(1 / np.array(rows)[:, 3]):7.0f}x")


def bystander(seeds=8):
    """Seven GPUs of one leaf send to one of another, and the eighth to its neighbour, at 400 Gb/s with no taper."""
    incast, pair = ({"kind": "traffic", "pattern": each, "size": size} for each, size in BYSTANDER_FLOWS)
    jobs = [{"name": "incast", "workload": incast, "gpus": "8,0-6"}, {"name": "pair", "workload": pair, "gpus": "7,9"}]
    fabrics = {"PFC alone": ("roce-256", {"fabric.transport.congestion_control": "none"})}
    fabrics |= {"PFC and DCQCN": ("roce-256", {}), "spraying and trimming": ("uec-256", {})}
    print(f"the bystander's share of its rate alone: mean (least to most) of {seeds} seeds")
    for label, spines in {"8 uplinks": {}, "one uplink of 3.2 Tb/s": {"spines": 1, "uplink_rate": "3.2 Tb/s"}}.items():
        layout = {"kind": "leaf-spine", "planes": 1, "gpus_per_leaf": 8} | spines
        for name, (topology, changes) in fabrics.items():
            changes = changes | {"gpus": 16, "fabric.link.rate": "400 Gb/s", "fabric.layout": layout}
            runs = (fs.run(topology, {"kind": "mix", "jobs": jobs}, set=changes, seed=seed) for seed in range(seeds))
            shares = [1 / run.jobs["pair"].sections["slowdown"] for run in runs]
            print(f"{label:24}{name:24}{np.mean(shares):5.0%} ({min(shares):.0%} to {max(shares):.0%})", flush=True)


def transfers(count=300, rounds=5):
    """A warm disaggregated run, against the same with a plain wait in place of each transfer."""
    pool, prompts = {"tp": 4, "replicas": 4}, {"min": 512, "max": 4096}
    workload = serving("llama-3.1-8b", pool, 32, prompts, {"min": 16, "max": 48}, count, prefill=pool)

    def cpu_s():
        start_s = time.process_time()
        simulate(load_scenario("sue-256", workload, {"gpus": 32}), RunOptions("fast", tables_only=True))
        return time.process_time() - start_s

    def wait(ledger, operation):
        return ledger.env.all_of([ledger.env.timeout(round(operation.size_bytes / 450e9 * 1e12))])

    with tempfile.TemporaryDirectory() as os.environ["FABRICSIM_FAST_CACHE"]:
        cold_s, pairs_s = cpu_s(), []
        for _ in range(rounds):
            with patch.object(Ledger, "start", wait):
                waiting_s = cpu_s()
            pairs_s.append((cpu_s(), waiting_s))
    warm_s, waiting_s = np.min(pairs_s, axis=0)
    each_ms = (warm_s - waiting_s) / count * 1e3
    print(f"{count} transfers: {cold_s:.1f} CPU s cold, {warm_s:.2f} warm, of which {each_ms:.2f} ms for each")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*CASES, "bystander", "transfers"])
    parser.add_argument("--only", default="", help="the cases with these words in their name")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--keep", help="a folder in which packet runs are kept, and found again")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part == "bystander":
            bystander()
        elif part == "transfers":
            transfers()
        else:
            chosen = {name: case for name, case in CASES[part].items() if arguments.only in name}
            with tempfile.TemporaryDirectory() as folder:
                against_packets(chosen, arguments.seeds, arguments.keep or folder)
