"""How long `availability` takes, and how its pricing and its chances agree with runs that go step by step.

python benchmarks/availability.py [speed] [pricing] [chance]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from measure import fabricsim

import fabricsim as fs

FLEET = """[
  {of: link, mtbf: 3000 h, duration: 2 s}, {name: dead link, of: link, mtbf: 670000 h, duration: 120 h, cv: 1.7},
  {of: switch, mtbf: 200000 h, duration: 4 h}, {of: gpu, mtbf: 20000 h, duration: 4 h}]"""
DENSE = {"parallel.replicas": 124, "requests.concurrency": 124 * 64, "requests.count": 124 * 512}
EXPERTS = {"parallel.replicas": 31, "requests.concurrency": 31 * 512, "requests.count": 31 * 1024}
MONTHS = {
    "Llama 70B, 124 replicas of 8": ("sue-1024", "llama-70b-chat", DENSE),
    "the same with no transport": ("sue-1024", "llama-70b-chat", DENSE | {"fabric.transport": "none"}),
    "DeepSeek-V3, 31 replicas of 32": ("sue-1024", "deepseek-v3-pod", EXPERTS),
}


def speed() -> None:
    for name, (topology, workload, settings) in MONTHS.items():
        with tempfile.TemporaryDirectory() as cache:
            arguments, keys = ("availability", topology, workload, "--json"), settings | {"failures": FLEET}
            cold, warm = (fabricsim(*arguments, settings=keys, FABRICSIM_FAST_CACHE=cache) for _ in range(2))
        events = f"{cold.json['seeds']} seeds of {sum(cold.json['events'].values()):,.0f} failures"
        print(
            f"a month of 1,024 GPUs, {name}: {events}, {cold.cpu_s:.0f} CPU s cold (target 120), {warm.cpu_s:.0f} warm"
        )


CHAT = {"kind": "serving", "model": "llama-3.1-8b", "engine": {"extends": "trtllm", "graph_tokens": 8192}}
CHAT |= {"parallel": {"tp": 2, "replicas": 4}, "restart": "20 s", "targets": {"ttft": "2 s", "tpot": "20 ms"}}
CHAT |= {"requests": {"prompt_tokens": {"mean": 2048, "cv": 0.5}, "output_tokens": {"min": 256, "max": 768}}}
CLOSED, OPEN = {"requests.concurrency": 64}, {"requests.rate": "12/s"}
GPUS = {"failures": [{"of": "gpu", "mtbf": "1200 s", "duration": "40 s"}]}
FLAPS = {"failures": [{"of": "link", "mtbf": "2000 s", "duration": "2 s"}]}
SLOW = {"failures": [{"of": "link", "kind": "slow", "rate": "5 Gb/s", "mtbf": "20000 s", "duration": "100 s"}]}
PERIOD_S, SEEDS = 600, 3
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPUs fail, closed loop": ("sue-256", CLOSED | GPUS),
    "with spares and a retry": ("sue-256", CLOSED | GPUS | {"gpus": 10, "retries": 1}),
    "one replica": ("sue-256", GPUS | {"requests.concurrency": 16, "parallel": {"tp": 4, "replicas": 1}, "gpus": 4}),
    "open loop": ("sue-256", OPEN | GPUS),
    "disaggregated": ("sue-256", CLOSED | GPUS | {"parallel.replicas": 3, "prefill": {"replicas": 2}}),
    "links flap, with no transport": ("nvlink-256", CLOSED | FLAPS),
    "links slow down": ("roce-256", CLOSED | SLOW),
}


def _good_tokens(topology: str, keys: dict[str, Any], seed: int, warm_s: float) -> float:
    """Of the requests that met their targets, each in proportion to its time within the period."""
    requests = fs.run(topology, CHAT, set=keys, seed=seed).table("requests")
    assert requests["arrival_s"].max() > PERIOD_S, "the requests ran out"
    good = requests[requests["met_targets"]]
    inside_s = (good["arrival_s"] + good["latency_s"]).clip(upper=PERIOD_S) - good["arrival_s"].clip(lower=warm_s)
    return float((good["output_tokens"] * inside_s.clip(lower=0) / good["latency_s"]).sum())


def pricing() -> None:
    """Failures come thousands of times as often as in a fleet, so that ten minutes hold several."""
    for name, (topology, keys) in CASES.items():
        keys = {"gpus": 8, "requests.count": 512} | keys
        priced = fs.availability(topology, CHAT, f"{PERIOD_S} s", set=keys, seeds=SEEDS)
        keys["requests.count"] = round(1.15 * PERIOD_S * priced.fabrics[0]["fault_free_tokens_per_s"] / 512)
        # The first seconds of the run without failures, in which it settles, are left out of its rate.
        whole = _good_tokens(topology, keys | {"failures": []}, 0, 10) * PERIOD_S / (PERIOD_S - 10)
        direct = np.mean([_good_tokens(topology, keys, seed, 0) for seed in range(SEEDS)]) / whole
        events = SEEDS * sum(priced.events.values())
        print(
            f"{name}: priced {priced.availability:.2%}, step by step {direct:.2%} ({events:.0f} failures)", flush=True
        )


TRIALS = 100
LINK = {"link": ["gpu1", "switch0"], "plane": 5}
SWITCH = {"node": "switch0", "plane": 5}
RISKS = {
    "dense, 1 user, a link": ("llama-3.1-70b", {"tp": 8}, 1, LINK),
    "dense, 1 user, a switch": ("llama-3.1-70b", {"tp": 8}, 1, SWITCH),
    "dense, 64 users, a link": ("llama-3.1-70b", {"tp": 4}, 64, LINK),
    "experts, 8 users, a link": ("qwen3-30b-a3b", {"ep": 8}, 8, LINK),
    "experts, 8 users, a switch noticed after 50 us": ("qwen3-30b-a3b", {"ep": 8}, 8, SWITCH | {"detection": "50 us"}),
}


def chance() -> None:
    """The chance that a run reports, against the share of packet runs that lose data as the fault's time moves."""
    for name, (model, parallel, users, fault) in RISKS.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = yaml.safe_load(Path(__file__).parents[1].joinpath(f"workloads/models/{model}.yaml").read_text())
            (path := Path(folder, "model.yaml")).write_text(yaml.safe_dump(shape | {"layers": 4}))
            workload = {"kind": "serving", "model": str(path), "parallel": parallel, "engine": "ideal", "restart": "0"}
            workload["requests"] = {"count": users, "prompt_tokens": 1, "output_tokens": 3}
            length_s, risks = fs.run("hgx-h100", workload, fidelity="packet").time_s, []
            for trial in range(TRIALS):
                faults = [fault | {"at": f"{length_s * (trial + 0.5) / TRIALS:.12f} s"}]
                risks += fs.run("hgx-h100", workload, set={"faults": faults}, fidelity="packet").sections["risks"]
        reported = np.mean([each["chance"] for each in risks if not each["lost"]])
        print(f"{name}: reported {reported:.0%}, lost in {np.mean([each['lost'] for each in risks]):.0%}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed", "pricing", "chance"):
        {"speed": speed, "pricing": pricing, "chance": chance}[part]()
