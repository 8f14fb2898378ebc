"""Small mixes on links of 1 byte a nanosecond with no headers, where a path takes 2 us."""

from fabricsim.runtime.simulate import simulate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario

FABRIC = {"link": {"rate": "1 GB/s", "latency": "1 us"}, "framing": {"overhead": "0 B", "max_payload": "1000 B"}}
PLAIN = {"name": "plain", "gpus": 16, "fabric": FABRIC}
LEAVES = PLAIN | {"fabric": FABRIC | {"layout": {"kind": "leaf-spine", "gpus_per_leaf": 4, "spines": 1}}}
TINY = {"name": "tiny", "layers": 8, "hidden": 1024, "heads": 8, "kv_heads": 4, "head_size": 128, "width": 2048}
TINY |= {"vocabulary": 4096}


def chat(model, **keys):
    requests = {"count": 4, "prompt_tokens": 4, "output_tokens": 12} | keys.pop("requests", {})
    return {"kind": "serving", "model": model, "engine": "ideal", "parallel": {"tp": 2}, "requests": requests} | keys


def traffic(pattern, size, **keys):
    return {"kind": "traffic", "pattern": pattern, "size": size} | keys


def job(name, workload, gpus=None, **keys):
    return {"name": name, "workload": workload} | ({"gpus": gpus} if gpus else {}) | keys


def mix(*jobs, **keys):
    return {"name": "mix", "kind": "mix", "jobs": list(jobs)} | keys


def run(topology, workload, method, seed=0, set=None):
    """`method` is `packet`, or `tables`, which `fast` would not choose for a run this short."""
    options = RunOptions("packet", seed) if method == "packet" else RunOptions("fast", seed, tables_only=True)
    return simulate(load_scenario(topology, workload, set), options)


def jobs(*arguments, **keys):
    return run(*arguments, **keys).sections["jobs"]
