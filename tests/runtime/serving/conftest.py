import pytest

import fabricsim as fs
from fabricsim.runtime.simulate import simulate
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_scenario

DENSE = {"name": "tiny", "layers": 4, "hidden": 1024, "heads": 8, "kv_heads": 4, "head_size": 128, "width": 2048}
DENSE |= {"vocabulary": 4096}
MOE = DENSE | {"experts": {"count": 8, "top_k": 2, "width": 512, "shared_width": 256, "dense_layers": 1}}
MODELS = {"dense": DENSE, "moe": MOE, "windowed": DENSE | {"window": 64, "window_layers": 2}}
MODELS["latent"] = MOE | {"kv_heads": 8, "latent": {"kv_rank": 512, "rope_size": 64, "value_size": 128}}
STATE = {"kind": "state", "key_heads": 2, "key_size": 64, "value_size": 128, "convolution": 0}
MODELS["hybrid"] = MOE | {"attention": [STATE, {"kind": "grouped", "layers": 3}]}
INDEXED = {"top_k": 16, "indexer": {"heads": 4, "head_size": 128}}
COMPRESSED = {"rope_size": 64, "query_rank": 256, "out_groups": 2, "out_rank": 256, "window": 16, "ratio": 4}
# A layer of every kind of attention, one without any, and narrow experts.
MODELS["assorted"] = MOE | {"layers": 7, "gated": False, "experts": MOE["experts"] | {"hidden": 512}}
MODELS["assorted"] |= {"residual_streams": 2, "mlps": [{"kind": "none", "layers": "1,4"}]}
MODELS["assorted"]["precisions"] = [{"matrices": ["experts", "attention_in"], "layers": "0-3"}]
MODELS["assorted"]["attention"] = [
    entry | {"layers": layer}
    for layer, entry in enumerate(
        [
            STATE,
            {"kind": "sparse-latent"} | MODELS["latent"]["latent"] | INDEXED,
            {"kind": "compressed"} | COMPRESSED | INDEXED,
            {"kind": "none"},
            {"kind": "block-sparse", "block": 4} | INDEXED,
            {"kind": "none"},
            {"kind": "grouped", "chunk": 64, "gate": True},
        ]
    )
]
SYSTEM = {
    "gpus": 8,
    "fabric": {
        "layout": {"kind": "single-tier", "planes": 1},
        "link": {"rate": "400 Gb/s", "latency": "65 ns"},
        "switch": {"latency": "250 ns"},
        "flow_control": "credit",
        "transport": "none",
    },
}


@pytest.fixture
def system():
    return SYSTEM


@pytest.fixture
def workload(write):
    def make(model="dense", shape=None, **keys):
        requests = {"count": 8, "prompt_tokens": 100, "output_tokens": 20} | keys.pop("requests", {})
        engine = {"step_tokens": 512} | keys.pop("engine", {})
        path = write(f"{model}.yaml", MODELS[model] | (shape or {})) if model in MODELS else model
        return {"kind": "serving", "model": path, "engine": engine, "requests": requests} | keys

    return make


@pytest.fixture
def serve(workload):
    """Run a small model. `cache_mb` shrinks the GPU until about that much is left for the cache.

    Runs this small would go through packets, so they keep to the tables unless a `fidelity` is named.
    """

    def run(model="dense", set=None, cache_mb=None, seed=0, fidelity=None, **keys):
        spec, changes = workload(model, **keys), dict(set or {})
        if cache_mb:
            short = {"requests.count": 1, "requests.output_tokens": 1}
            memory = fs.run(SYSTEM, spec, set=short).sections["serving"]["memory"]
            taken = sum(size for name, size in memory.items() if name.endswith("_bytes") and name != "cache_bytes")
            changes["accelerator.memory"] = f"{round((taken + cache_mb * 1e6) / 0.9)} B"
        return simulate(load_scenario(SYSTEM, spec, changes), RunOptions(fidelity, seed, tables_only=not fidelity))

    return run
