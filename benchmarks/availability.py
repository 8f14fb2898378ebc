"""How long `availability` takes, and how its pricing and its chances agree with runs that go step by step.

python benchmarks/availability.py [speed] [pricing] [chance]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from measure import fabricsim

import fabricsim as fs
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario
from fabricsim.topology.failures import Failures
from fabricsim.topology.wiring import Wiring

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
            cold = fabricsim(*arguments, settings=keys, FABRICSIM_FAST_CACHE=cache)
        events = f"{cold.json['seeds']} seeds of {sum(cold.json['events'].values()):,.0f} failures"
        print(f"a month of 1,024 GPUs, {name}: {events}, {cold.cpu_s:.0f} CPU s cold (target 120)")


CHAT = {
    "kind": "serving",
    "model": "llama-3.1-70b",
    "precision": "fp8",
    "engine": {"extends": "trtllm", "graph_tokens": 8192},
}
CHAT |= {"parallel": {"tp": 2, "replicas": 4}, "restart": "20 s", "targets": {"ttft": "2 s", "tpot": "40 ms"}}
CHAT |= {"requests": {"prompt_tokens": {"mean": 2048, "cv": 0.5}, "output_tokens": {"min": 256, "max": 768}}}
CLOSED, OPEN = {"requests.concurrency": 32}, {"requests.rate": "2/s"}
GPUS = {"failures": [{"of": "gpu", "mtbf": "12 min", "duration": "40 s"}]}
# They take so long to notice that data is always lost, and the two need not share their luck.
FLAPS = {"failures": [{"of": "link", "mtbf": "40 min", "duration": "2 s", "detection": "50 ms"}]}
SLOW = {"failures": [{"of": "link", "kind": "slow", "rate": "5 Gb/s", "mtbf": "5 h", "duration": "100 s"}]}
PERIOD_S = 600
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPUs fail, closed loop": ("sue-256", CLOSED | GPUS),
    "with spares and a retry": ("sue-256", CLOSED | GPUS | {"gpus": 10, "retries": 1}),
    "one replica": ("sue-256", GPUS | {"requests.concurrency": 8, "parallel": {"tp": 8, "replicas": 1}}),
    "open loop": ("sue-256", OPEN | GPUS),
    "disaggregated": ("sue-256", CLOSED | GPUS | {"parallel.replicas": 2, "prefill": {"tp": 2, "replicas": 2}}),
    "links flap, with no transport": (
        "nvlink-256",
        CLOSED | FLAPS | {"fabric.layout.planes": 4, "fabric.link_retry": False, "fabric.link.ber": 0},
    ),
    "links slow down": ("roce-256", CLOSED | SLOW),
}


def _good_tokens_per_s(topology: str, keys: dict[str, Any]) -> float:
    """Of the requests that met their targets, each in proportion to its time within the period.

    The failures of the period are listed, so that none follow it and the run need not be repeated.
    """
    scenario = load_scenario(topology, CHAT, keys)
    failures = Failures(Wiring(scenario.system))
    faults = [fault for event in failures.draw(0, PERIOD_S) for fault in failures.faults(event.part, *event[:2])]
    listed = scenario.topology.model_copy(update={"faults": tuple(faults), "failures": ()})
    result = simulate(replace(scenario, system=replace(scenario.system, topology=listed)), RunOptions())
    requests = result.table("requests")
    assert requests["arrival_s"].max() > PERIOD_S, "the requests ran out"
    good = requests[requests["met_targets"]]
    inside_s = (good["arrival_s"] + good["latency_s"]).clip(upper=PERIOD_S) - good["arrival_s"]
    return float((good["output_tokens"] * inside_s.clip(lower=0) / good["latency_s"]).sum()) / PERIOD_S


def pricing() -> None:
    """Failures come thousands of times as often as in a fleet, so that ten minutes hold several."""
    for name, (topology, own) in CASES.items():
        keys = {"gpus": 8, "requests.count": 512} | own
        priced = fs.availability(topology, CHAT, f"{PERIOD_S} s", set=keys, seeds=1)
        keys["requests.count"] = round(1.05 * PERIOD_S * priced.fabrics[0]["fault_free_tokens_per_s"] / 512) + 100
        direct = _good_tokens_per_s(topology, keys) / _good_tokens_per_s(topology, keys | {"failures": []})
        events = f"{sum(priced.events.values()):.0f} failures"
        print(f"{name}: priced {priced.availability:.2%}, step by step {direct:.2%} ({events})", flush=True)


TRIALS = 200
LINK = {"link": ["gpu1", "switch0"]}
SWITCH = {"node": "switch0"}
RISKS = {
    "dense, 1 user, a link": ("llama-3.1-70b", {"tp": 8}, 1, LINK),
    "dense, 1 user, a switch": ("llama-3.1-70b", {"tp": 8}, 1, SWITCH),
    "dense, 64 users, a link": ("llama-3.1-70b", {"tp": 4}, 64, LINK),
    "experts, 8 users, a link": ("qwen3-30b-a3b", {"ep": 8}, 8, LINK),
    "experts, 8 users, a switch noticed after 50 us": ("qwen3-30b-a3b", {"ep": 8}, 8, SWITCH | {"detection": "50 us"}),
}


def chance() -> None:
    """The chance that a run reports, against the share of packet runs that lose data at other times and planes."""
    for name, (model, parallel, users, fault) in RISKS.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = yaml.safe_load(Path(__file__).parents[1].joinpath(f"workloads/models/{model}.yaml").read_text())
            (path := Path(folder, "model.yaml")).write_text(yaml.safe_dump(shape | {"layers": 4}))
            workload = {"kind": "serving", "model": str(path), "parallel": parallel, "engine": "ideal", "restart": "0"}
            workload["requests"] = {"count": users, "prompt_tokens": 1, "output_tokens": 3}
            length_s, risks = fs.run("hgx-h100", workload, fidelity="packet").time_s, []
            for trial in range(TRIALS):
                faults = [fault | {"at": f"{length_s * (trial + 0.5) / TRIALS:.12f} s", "plane": 7 * trial % 18}]
                risks += fs.run("hgx-h100", workload, set={"faults": faults}, fidelity="packet").sections["risks"]
        reported = np.mean([each["chance"] for each in risks if not each["lost"]])
        print(f"{name}: reported {reported:.0%}, lost in {np.mean([each['lost'] for each in risks]):.0%}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed", "pricing", "chance"):
        {"speed": speed, "pricing": pricing, "chance": chance}[part]()
