"""How fast serving runs: against Vidur's rate, at 256 and 1024 GPUs, and as the requests multiply.

python benchmarks/serving_speed.py [vidur] [deepseek] [replicas] [scaling]
"""

import sys
import tempfile
import time
from unittest.mock import patch

import simpy
from measure import Measured, fabricsim

import fabricsim as fs

# Llama-2-70B has the layers of Llama-3.1 70B. Vidur's event loop does 62 of these requests a second on a 2 GHz Xeon.
VIDUR_WORK = {
    "kind": "serving",
    "model": "llama-3.1-70b",
    "engine": {"extends": "vllm", "memory_share": 0.95},
    "parallel": {"tp": 2},
    "requests": {"count": 256, "prompt_tokens": 2048, "output_tokens": 512, "rate": "0.5/s"},
}


def vidur() -> None:
    loops_s, run_loop = [], simpy.Environment.run

    def timed(env: simpy.Environment) -> None:
        start_s = time.process_time()
        run_loop(env)
        loops_s.append(time.process_time() - start_s)

    with patch.object(simpy.Environment, "run", timed):
        steps = [fs.run("hgx-h100", VIDUR_WORK).sections["serving"]["steps"] for _ in range(4)][-1]
    best_s = min(loops_s)
    print(f"Vidur's work: {256 / best_s:,.0f} requests and {steps / best_s:,.0f} steps per CPU second (target 620)")


def chat(topology: str, cache: str, requests: int, replicas: int = 1) -> Measured:
    settings = {"requests.count": requests, "requests.concurrency": 4096 * replicas, "parallel.replicas": replicas}
    run = fabricsim("run", topology, "deepseek-v3-chat", "--json", settings=settings, FABRICSIM_FAST_CACHE=cache)
    assert run.json["serving"]["completed"] == requests
    return run


def report(name: str, run: Measured, target: str) -> None:
    print(f"{name}: {run.cpu_s:.1f} CPU s, {run.wall_s:.1f} s, {run.peak_mib:.0f} MiB (target {target})")


def deepseek() -> None:
    for topology in ("sue-256", "nvlink-256", "roce-256"):
        with tempfile.TemporaryDirectory() as cache:
            report(f"10,000 requests on {topology}, cold", chat(topology, cache, 10_000), "60 s, 1 GB")
            report(f"10,000 requests on {topology}, warm", chat(topology, cache, 10_000), "15 s, 1 GB")


def replicas() -> None:
    with tempfile.TemporaryDirectory() as cache:
        report("40,000 requests on sue-1024, cold", chat("sue-1024", cache, 40_000, 4), "300 s")


def scaling() -> None:
    with tempfile.TemporaryDirectory() as cache:
        _, few, many = (chat("sue-256", cache, requests) for requests in (10_000, 10_000, 100_000))
    report("100,000 requests, warm", many, "2 GB")
    print(f"ten times the requests: {many.cpu_s / few.cpu_s:.1f} times the time (target 12)")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (vidur, deepseek, replicas, scaling)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
