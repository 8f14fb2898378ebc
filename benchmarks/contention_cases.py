"""The scenarios of `contention.py`. In each, a serving job named `chat` has a neighbour."""

import itertools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

FABRICS = {"credits": "sue-256", "PFC and DCQCN": "roce-256", "trimming": "uec-256"}
CLASSES = {"fabric.classes": {"collective": 9, "kv": 1}}
_FOLDER = tempfile.TemporaryDirectory()


class Case(NamedTuple):
    topology: str
    workload: dict[str, Any]
    settings: dict[str, Any]


def serving(model, parallel, users, prompt_tokens, output_tokens, count=None, **more):
    requests = {"count": count or users, "concurrency": users, "prompt_tokens": prompt_tokens}
    found = {"kind": "serving", "model": model, "engine": "ideal", "library": "custom", "parallel": parallel}
    return found | {"requests": requests | {"output_tokens": output_tokens}} | more


def flows(rows):
    """Of rows (src, dst, bytes, start in us)."""
    path = Path(_FOLDER.name, f"{len(list(Path(_FOLDER.name).iterdir()))}.csv")
    path.write_text("src,dst,size (B),start (us)\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return {"kind": "traffic", "file": str(path)}


def beside(chat, chat_gpus, other, other_gpus, start="0 s"):
    jobs = [{"name": "chat", "workload": chat, "gpus": chat_gpus}]
    jobs.append({"name": "other", "workload": other, "gpus": other_gpus, "start": start, "class": "kv"})
    return {"name": "case", "kind": "mix", "jobs": jobs}


def on_each_fabric(workloads, settings):
    cases = {}
    for (name, workload), (fabric, topology), classes in itertools.product(workloads.items(), FABRICS.items(), (0, 1)):
        label = f"{name}, {fabric}{', classes' if classes else ''}"
        cases[label] = Case(topology, workload, settings | (CLASSES if classes else {}))
    return cases


def _seen():
    chat, mb = serving("llama-3.1-8b", {"tp": 4}, 16, 16, 32), 10**6
    workloads = {
        "incast": beside(chat, "0-3", {"kind": "traffic", "pattern": "incast", "size": "1.5 GB"}, "0,4-10", "10 ms"),
        "KV flows": beside(
            chat, "0-3", flows([(4 + n % 8, n // 2 % 4, 200 * mb, 4000 * (n // 2)) for n in range(48)]), "0-11"
        ),
    }
    long = {"kind": "traffic", "pattern": "incast", "size": "1 GB"}
    workloads["incast among its own GPUs"] = beside(
        serving("llama-3.1-8b", {"tp": 8}, 8, 16, 24), "0-7", long, "0-7", "8 ms"
    )
    varied = serving("llama-3.1-8b", {"tp": 4}, 8, {"min": 32, "max": 256}, {"min": 8, "max": 24}, count=16)
    workloads["varied requests"] = beside(varied, "0-3", long | {"size": "4 GB"}, "1,4-6", "2 ms")
    load = {"kind": "traffic", "pattern": "all-to-all", "size": "2 MB", "load": "40%"}
    workloads["background"] = beside(serving("llama-3.1-8b", {"tp": 4}, 32, 4, 12), "0-3", load, "2-7")
    split = serving("llama-3.1-8b", {"tp": 2}, 12, 2048, 12, count=16, prefill={"tp": 2, "replicas": 3})
    cases = on_each_fabric(workloads, {"gpus": 16, "fabric.layout.planes": 6})
    return cases | on_each_fabric({"prefill pool": split}, {"gpus": 8, "fabric.layout.planes": 1})


def _larger():
    """Other models, engines, layouts and neighbours, on all 18 planes where packets can afford it."""
    mb, planes = 10**6, {"gpus": 24}
    qwen = serving(
        "qwen3-32b", {"tp": 8}, 24, 24, {"min": 8, "max": 20}, engine={"extends": "trtllm", "graph_tokens": 8192}
    )
    experts = serving("qwen3-30b-a3b", {"ep": 8}, 48, 8, 14, skew=0.5)
    incast = {"kind": "traffic", "pattern": "incast", "size": "3 GB"}
    sizes = [300, 900, 150, 1200, 450, 600, 750]
    caches = flows([(8 + n % 5, 3 * n % 8 // 2, sizes[n % 7] * mb, 1700 * n) for n in range(42)])
    cases = on_each_fabric(
        {
            "15-to-1 incast": beside(qwen, "0-7", incast, "5,8-22", "45 ms"),
            "experts beside KV flows of many sizes": beside(experts, "0-7", caches, "0-12", "1 ms"),
        },
        planes,
    )
    layout = {"kind": "leaf-spine", "planes": 4, "gpus_per_leaf": 8, "spines": 2}
    chat, prefill = serving("llama-3.1-8b", {"tp": 4}, 48, 4, 20), serving("llama-3.1-8b", {"tp": 4}, 1, 1024, 1, 4)
    tapered = {
        "incast through the same uplinks": beside(chat, "0,1,8,9", incast | {"size": "1.2 GB"}, "10,2-7", "5 ms"),
        "prefill on the same uplinks": beside(chat, "0,1,8,9", prefill, "2,3,10,11"),
    }
    return cases | on_each_fabric(tapered, {"gpus": 16, "fabric.layout": layout})


def _varied():
    mb, prompts = 10**6, {"min": 384, "max": 2560}
    split = serving("llama-3.1-8b", {"tp": 2}, 7, prompts, {"min": 5, "max": 16}, 11, prefill={"tp": 2, "replicas": 2})
    split["engine"] = {"extends": "ideal", "cache_transfer": "layer"}
    cases = on_each_fabric({"caches sent by layer": split}, {"gpus": 8, "fabric.layout.planes": 2})
    mixed = serving("qwen3-32b", {"tp": 4}, 5, {"min": 20, "max": 90}, {"min": 4, "max": 11}, 8)
    experts = serving("qwen3-30b-a3b", {"ep": 4}, 20, 6, 13, skew=0.3)
    incast = {"kind": "traffic", "pattern": "incast", "size": "1.1 GB"}
    load = {"kind": "traffic", "pattern": "permutation", "size": "6 MB", "load": "55%"}
    workloads = {
        "mixed steps beside a 5-to-1 incast": beside(mixed, "0-3", incast, "2,4-8", "17 ms"),
        "experts beside a loaded permutation": beside(experts, "0-3", load, "1-5"),
    }
    cases |= on_each_fabric(workloads, {"gpus": 12, "fabric.layout.planes": 4})
    caches = flows([(2 + n % 2, 4 + n % 3, (70 + 45 * (n % 4)) * mb, 2300 * n) for n in range(21)])
    across = beside(serving("llama-3.1-8b", {"tp": 4}, 27, 5, 22), "0,1,4,5", caches, "0-7", "2 ms")
    layout = {"kind": "leaf-spine", "planes": 3, "gpus_per_leaf": 4, "spines": 3}
    return cases | on_each_fabric({"KV flows across leaves": across}, {"gpus": 8, "fabric.layout": layout})


def _unseen():
    """Written after the last change to how episodes are made and read."""
    mb, prompts = 10**6, {"min": 700, "max": 1900}
    split = serving("qwen3-32b", {"tp": 2}, 6, prompts, {"min": 3, "max": 9}, 7, prefill={"tp": 2, "replicas": 2})
    split["engine"] = {"extends": "ideal", "cache_transfer": "chunk", "step_tokens": 1536}
    cases = on_each_fabric({"caches sent by chunk": split}, {"gpus": 6, "fabric.layout.planes": 2})
    chat = serving("llama-3.1-8b", {"tp": 4}, 11, {"min": 8, "max": 70}, {"min": 9, "max": 19}, 14)
    bursts = flows([(4 + n % 3, n // 3 % 2, (90 + 70 * (n % 2)) * mb, 13_000 * (n // 3)) for n in range(15)])
    experts = serving("qwen3-30b-a3b", {"ep": 4}, 36, 3, 12, skew=0.8)
    incast = {"kind": "traffic", "pattern": "incast", "size": "650 MB"}
    workloads = {
        "bursts of three flows": beside(chat, "0-3", bursts, "0-6", "6 ms"),
        "experts beside a 4-to-1 incast": beside(experts, "0-3", incast, "3-7", "11 ms"),
    }
    return cases | on_each_fabric(workloads, {"gpus": 8, "fabric.layout.planes": 3})


CASES = {"seen": _seen(), "larger": _larger(), "varied": _varied(), "unseen": _unseen()}
