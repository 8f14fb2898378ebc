"""How fast serving runs: against the first release on Vidur's work, at 256 and 1024 GPUs, and as requests multiply.

python benchmarks/serving_speed.py [vidur] [deepseek] [thousand] [scaling] [--release CHECKOUT]
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measure import Measured, fabricsim, measure

# Llama-2-70B has the layers of Llama-3.1 70B. Vidur's event loop does 62 of these requests a second on a 2 GHz Xeon.
VIDUR_WORK = {
    "kind": "serving",
    "model": "llama-3.1-70b",
    "engine": {"extends": "vllm", "memory_share": 0.95},
    "parallel": {"tp": 2},
    "requests": {"count": 256, "prompt_tokens": 2048, "output_tokens": 512, "rate": "0.5/s"},
}
# Prints the CPU seconds of the event loop in the last of two runs, so that its packet runs are cached.
TIME_LOOP = """
import json, sys, time, simpy, fabricsim
run_loop, loops_s = simpy.Environment.run, []
def timed(env):
    start_s = time.process_time()
    run_loop(env)
    loops_s.append(time.process_time() - start_s)
simpy.Environment.run = timed
for _ in range(2):
    fabricsim.run("hgx-h100", json.loads(sys.argv[1]))
print(loops_s[-1])
"""
REPEATS = 7


def vidur(release: Path | None) -> None:
    roots = [Path(__file__).resolve().parents[1], *([release.resolve()] if release else [])]
    command, count = [sys.executable, "-c", TIME_LOOP, json.dumps(VIDUR_WORK)], 256
    rates = [[count / measure(command, root, PYTHONPATH=str(root)).json for root in roots] for _ in range(REPEATS)]
    medians = [statistics.median(each) for each in zip(*rates, strict=True)]
    print(f"Vidur's work: {medians[0]:,.0f} requests a CPU second")
    if release:
        ratio = statistics.median(now / then for now, then in rates)
        print(f"the release: {medians[1]:,.0f}; back to back, {ratio:.2f} times its rate (target 2)")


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


def thousand() -> None:
    with tempfile.TemporaryDirectory() as cache:
        report("10,000 requests on sue-1024, cold", chat("sue-1024", cache, 10_000, 4), "300 s")
        report("10,000 requests on sue-1024, warm", chat("sue-1024", cache, 10_000, 4), "10 s")


def scaling() -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, few, many = (chat("sue-256", cache, requests) for requests in (10_000, 10_000, 100_000))
    report("10,000 requests, cold", cold, "60 s, 1 GB")
    report("10,000 requests, warm", few, "15 s, 1 GB")
    report("100,000 requests, warm", many, "2 GB")
    print(f"ten times the requests: {many.cpu_s / few.cpu_s:.1f} times the time (target 12)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--release", type=Path, help="a checkout of the first release")
    arguments = parser.parse_args()
    parts = {"vidur": lambda: vidur(arguments.release), "deepseek": deepseek, "thousand": thousand, "scaling": scaling}
    for name in arguments.parts or parts:
        parts[name]()
