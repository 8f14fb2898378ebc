"""Whatever fails and whenever, every request is completed, failed or rejected, once."""

import os

import numpy as np
import pytest

import fabricsim as fs

# FABRICSIM_FAILURE_CASES=2000 looks further.
CASES = int(os.environ.get("FABRICSIM_FAILURE_CASES", "18"))
LAYOUTS = [
    {"parallel": {"tp": 2, "replicas": 3}},
    {"parallel": {"tp": 1, "replicas": 4}},
    {"parallel": {"tp": 1, "pp": 2, "replicas": 3}},
    {"parallel": {"tp": 2, "pp": 2}},
    {"parallel": {"ep": 2, "replicas": 2, "micro_batches": 2}, "model": "moe"},
    {"parallel": {"tp": 2, "replicas": 2}, "prefill": {"replicas": 2}},
    {"parallel": {"ep": 2}, "prefill": {"pp": 2, "replicas": 2}, "model": "hybrid"},
    {"parallel": {"replicas": 4}, "prefill": {"tp": 2}},
]
LOADS = [{}, {"concurrency": 3}, {"rate": "3000/s"}, {"concurrency": 5, "shared_tokens": 32}]
FABRICS = [
    {},
    {"fabric.link_retry": True, "fabric.framing": "nvlink", "fabric.endpoint.outstanding": "64 KiB"},
    {"fabric.transport": "go-back-n", "fabric.routing": "ecmp"},
    {"fabric.transport": "selective", "domain": 4, "scale_out": "roce-400"},
]


def debate(task, context, tokens):
    first, second = yield task.together([task.answer(context, tokens), task.answer(context, tokens)])
    yield task.wait(1e-4)
    return (yield task.generate(first.extend(second.tokens - context.tokens), 1))


def strategies(draft):
    return [
        *(None, None, None, debate),
        {"kind": "best-of-n", "n": 3, "context": "move"},
        {"kind": "best-of-n", "n": 2, "verifier_model": draft},
        {"kind": "refine", "rounds": 1, "critique_tokens": 3, "context": "recompute"},
        {"kind": "agent", "turns": 1, "subtasks": 2, "plan_tokens": 3, "tool_tokens": 8, "tool_time": "0.2 ms"},
        {"kind": "speculative", "draft_model": draft, "draft_tokens": 2},
        {"kind": "test-time-training", "steps": 1, "tokens": 16},
    ]


def draw_fault(random, healthy_s, gpus):
    gpu = f"gpu{random.integers(gpus)}"
    parts = [{"node": gpu, "crash": True}] * 2 + [{"node": gpu}, {"node": gpu, "plane": 0}, {"plane": 1}]
    fault = parts[random.integers(len(parts))] | {"at": f"{random.uniform(0, healthy_s):.9f} s"}
    fault["detection"] = random.choice(["10 us", "150 us"])
    return fault | ({"duration": f"{random.exponential(healthy_s / 3) + 1e-6:.9f} s"} if random.random() < 0.8 else {})


@pytest.mark.parametrize("case", range(CASES))
def test_every_request_ends_once(serve, workload, case):
    random = np.random.default_rng(case)

    def pick(choices):
        return choices[random.integers(len(choices))]

    keys = LAYOUTS[case % len(LAYOUTS)] | {"strategy": pick(strategies(workload()["model"]))}
    keys |= {"fidelity": "packet" if case // len(LAYOUTS) % 2 else None, "seed": case}
    keys |= {"router": pick(["least-loaded", "round-robin", "prefix"]), "retries": pick([0, 1, 3])}
    keys["engine"] = {
        "step_tokens": 48,
        "sequences": pick([2, 64]),
        "cache_transfer": pick(["whole", "chunk", "layer"]),
    }
    keys["requests"] = {"count": 10, "prompt_tokens": {"min": 33, "max": 90}, "output_tokens": {"min": 1, "max": 7}}
    keys["requests"] |= pick(LOADS)
    if keys["strategy"] and "test-time" in str(keys["strategy"]) and keys["parallel"].get("replicas") in (2, 4):
        keys["strategy"]["replicas"] = 2
    if "agent" in str(keys["strategy"]):
        keys["offload"] = pick([None, {"to": "host"}, {"to": "store", "ports": 1}])
    fabric = pick(FABRICS) | {"fabric.layout.planes": 2}
    healthy = serve(set=fabric, **keys | {"fidelity": None})
    faults = [draw_fault(random, healthy.time_s, healthy.sections["ranks"]) for _ in range(random.integers(1, 4))]
    keys |= {"restart": pick([None, "0", "0.3 ms", "5 ms"]), "spares": pick([True, False])}
    try:
        result = serve(set=fabric | {"faults": faults}, **keys)
    except fs.SimulationError as error:
        assert "is never back" in str(error)
        assert keys["restart"] is None or not all("duration" in each for each in faults)
        return
    figures, requests, outages = result.sections["serving"], result.table("requests"), result.sections["outages"]
    assert figures["completed"] + figures["failed"] + figures["rejected"] == len(requests) == 10
    failed, retried = (sorted(n for each in outages for n in each[name]) for name in ("failed", "retried"))
    assert failed == requests["request"][requests["status"] == "failed"].tolist()
    assert np.bincount(retried, minlength=10).tolist() == requests["retries"].tolist()
    assert requests["retries"].max() <= keys["retries"]
    completed = requests["status"] == "completed"
    assert (requests["cause"] == "").equals(completed) and (requests["latency_s"][completed] > 0).all()
    assert requests["output_tokens"][completed].equals(healthy.table("requests")["output_tokens"][completed])
    assert sum(result.breakdown_s.values()) == pytest.approx(result.time_s, rel=0.02)
    if not keys["strategy"]:
        # No replica gives a token while it is out.
        for each in (each for each in outages if not each["replica"].startswith("prefill")):
            own = requests[completed & (requests["replica"] == int(each["replica"].split()[1]))]
            own = own[own["output_tokens"] > 1]
            finish_s = own["arrival_s"] + own["latency_s"]
            assert not finish_s.between(each["start_s"] + 1e-3, each["end_s"] or np.inf, "neither").any()
