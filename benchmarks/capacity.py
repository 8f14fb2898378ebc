"""How far the steady state moves with the length of a run, and whether `capacity` lies where it says.

python benchmarks/capacity.py [steady | capacity]
"""

import logging
import sys

import fabricsim as fs

# At this price of a GPU-hour.
PRICE = 2.5
SMALL_MOE = {"gpus": 32, "parallel.ep": 32, "requests.concurrency": 512}
# The topology, the workload, its keys, and the requests of the shorter run.
STEADY = {
    "llama-70b-chat, 64 users": ("hgx-h100", "llama-70b-chat", {}, 512),
    "the same, 8 requests/s": ("hgx-h100", "llama-70b-chat", {"requests.rate": "8/s"}, 512),
    "deepseek-v3-chat on 32 GPUs, 512 users": ("sue-72", "deepseek-v3-chat", SMALL_MOE, 2048),
}
# The same, with the seeds on which the answer is checked. The search itself sees 0 to 2.
CAPACITY = {"llama-70b-chat": ("hgx-h100", "llama-70b-chat", {}, [0, 3, 4])}


def steady():
    for name, (topology, workload, keys, count) in STEADY.items():
        short, long = (fs.run(topology, workload, set=keys | {"requests.count": n}) for n in (count, 4 * count))
        ours, theirs = (run.sections["serving"] for run in (short, long))
        rates = [each["steady"]["output_tokens_per_s"] for each in (ours, theirs)]
        costs = [run.cost(price=PRICE)["cost_per_million_tokens"] for run in (short, long)]
        print(
            f"{name}, {count:,} and {4 * count:,} requests: "
            f"whole run {theirs['output_tokens_per_s'] / ours['output_tokens_per_s'] - 1:+.1%}, "
            f"steady {rates[1] / rates[0] - 1:+.1%} (interval {ours['steady']['ci95_share']:.1%}), "
            f"cost {costs[0]:.3f} and {costs[1]:.3f}"
        )


def capacity():
    for name, (topology, workload, keys, seeds) in CAPACITY.items():
        found = fs.capacity(topology, workload, set=keys)
        print(
            f"{name}, from runs of {found.trials[0].requests:,} requests: {found.verdict}", *found.warnings, sep="\n  "
        )
        for seed in seeds:
            loads = (keys | found.set | {"requests.rate": f"{found.requests_per_s * each}/s"} for each in (0.97, 1.1))
            under, over = (fs.run(topology, workload, set=load, seed=seed).sections["serving"] for load in loads)
            shares = under["goodput"]["share"], over["goodput"]["share"]
            print(f"  seed {seed}: {shares[0]:.1%} at 3% under, {shares[1]:.1%} at 10% over")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for part in sys.argv[1:] or ["steady", "capacity"]:
        {"steady": steady, "capacity": capacity}[part]()
