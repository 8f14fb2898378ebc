"""Serving tiny models on odd layouts. Engines are mostly quick, since a slow host would hide the network."""

import math

from scenarios.draw import scaled
from scenarios.libraries import expert_keys, library_keys

_DRAFT_MODEL = {"layers": 1, "hidden": 256, "heads": 12, "kv_heads": 4, "head_size": 32, "width": 512}


def serving(draw, system, scale):
    """The workload, and the files that it names."""
    gpus, has_experts = system["gpus"], draw.chance(0.55)
    pools = {}
    if draw.chance(0.2):
        pools["prefill"] = _pool(draw, draw.randint(1, gpus // 2), has_experts)
        gpus -= _gpus_of(pools["prefill"])
    pools["parallel"] = _pool(draw, gpus, has_experts)
    model = _model(draw, list(pools.values()), has_experts)
    files = {"model.yaml": model}
    workload = {"kind": "serving", "model": "model.yaml", "engine": _engine(draw, scale)} | pools | library_keys(draw)
    if has_experts:
        workload |= expert_keys(draw)
    if draw.chance(0.45):
        workload["strategy"] = _strategy(draw, pools["parallel"], scale, draw.one(1, 1, 2, 2, 3), outer=())
        files["small-model.yaml"] = _DRAFT_MODEL | {"vocabulary": model["vocabulary"]}
    workload["requests"] = _requests(draw, files, scale, few="strategy" in workload)
    workload |= draw.some(0.4, kernels=["unfused", "fused", "megakernel"])
    workload |= draw.some(0.5, router=["least-loaded", "round-robin", "prefix"])
    workload |= draw.some(0.1, calibration=["h100-sxm", "h200-sxm"])
    formats = ["bf16", "fp8", "fp4"]
    workload |= draw.some(0.4, precision=[draw.some(0.6, weights=formats, cache=formats, traffic=formats)])
    if draw.chance(0.3):
        slow = {"gpus": draw.sample(range(system["gpus"]), draw.one(1, 2)), "slowdown": draw.one(1.2, 3)}
        workload["stragglers"] = draw.one(slow, {"jitter": draw.one(0.05, 0.3)}, slow | {"jitter": 0.1})
    targets = draw.some(0.15, ttft=["1 ms"], tpot=["200 us"], latency=["10 ms"], itl=["300 us"])
    if targets:
        workload["targets"] = targets
    overlap = draw.some(0.4, overlap=["none", "tile", "tile"])
    if all(pool["micro_batches"] == 1 for pool in pools.values()):
        workload |= overlap
    return workload, files


def _gpus_of(pool):
    return max(pool["tp"], pool["ep"]) * pool["pp"] * pool["replicas"]


def _pool(draw, gpus, has_experts):
    """One that fits in `gpus`, and uses the network if there are two."""
    pp = draw.choice([each for each in (1, 1, 1, 2, 2, 3) if each <= gpus])
    room = gpus // pp
    stage = draw.randint(2 if pp == 1 and room > 1 else 1, room)
    if has_experts:
        tp, ep = draw.one((draw.divisor(stage), stage), (1, stage), (stage, draw.divisor(stage)))
    else:
        tp, ep = stage, 1
    replicas = draw.randint(1, min(3, room // stage))
    return {"tp": tp, "pp": pp, "ep": ep, "replicas": replicas, "micro_batches": draw.one(1, 1, 2)}


def _model(draw, pools, has_experts):
    layers = max(draw.one(1, 2, 3, 4), *(pool["pp"] for pool in pools))
    heads = math.lcm(*(pool["tp"] for pool in pools))
    heads *= draw.one(1, 2, 4) if heads < 8 else 1
    model = {"layers": layers, "hidden": draw.one(256, 512, 1024, 2880), "heads": heads}
    model |= {"kv_heads": draw.divisor(heads), "head_size": draw.one(64, 128), "width": draw.one(1024, 2816)}
    model |= {"vocabulary": draw.one(1000, 4096)} | draw.some(0.15, tied_embeddings=[True], positions=[128, 8192])
    if has_experts:
        count = max(pool["ep"] for pool in pools) * draw.one(1, 2, 4) + draw.one(0, 0, 0, 1, 3)
        groups = draw.divisor(count) if draw.chance(0.4) else 1
        top_groups = draw.randint(1, groups)
        experts = {"count": count, "top_k": min(draw.one(1, 2, 4, 8), count // groups * top_groups)}
        experts |= {"width": draw.one(256, 512), "groups": groups, "top_groups": top_groups}
        model["experts"] = experts | draw.some(0.4, shared_width=[512], dense_layers=[draw.randrange(layers)])
        model |= draw.some(0.2, quantized=["experts"])
    if draw.chance(0.25):
        model["latent"] = {"query_rank": draw.one(0, 192), "kv_rank": 128, "rope_size": 32, "value_size": 64}
    if draw.chance(0.25):
        model |= {"window": draw.one(16, 128), "window_layers": draw.randint(1, layers)}
    return model


def _engine(draw, scale):
    engine = {"extends": draw.weighted({"ideal": 7, "vllm": 1, "sglang": 1, "trtllm": 1})}
    switches = ("chunked_prefill", "mixed_steps", "schedule_ahead", "reserve_output", "prefix_cache", "graphs")
    engine |= draw.some(0.25, **dict.fromkeys(switches, (False, True)), collective_share=[0, 0.2])
    engine |= draw.some(0.25, step_tokens=[scaled(tokens, max(1, scale)) for tokens in (64, 256)], sequences=[1, 2, 5])
    engine |= draw.some(0.15, block_tokens=[1, 64], memory_share=[0.5], graph_tokens=[0, 32])
    engine |= draw.some(0.1, step_time=["20 us"], sequence_time=["2 us"], kernel_gap=["1 us"], launch_time=["5 us"])
    return engine | draw.some(0.1, request_time=["50 us"], token_time=["1 us"], prefill_factor=[2], unpack_factor=[2])


def _lengths(draw, mean):
    return draw.one(mean, {"min": 1, "max": 2 * mean}, {"mean": mean, "cv": 1, "max": 3 * mean})


def _requests(draw, files, scale, few):
    """A strategy makes many calls of each request, so it gets `few` of them, with short answers."""
    count = draw.randint(1, 3 if few else 8)
    prompt = scaled(draw.one(1, 16, 60, 150, 300) / (2 if few else 1), scale)
    # Each output token is a step, and steps are what a run's length grows with.
    output = scaled(draw.randint(1, 4 if few else 10), max(1, scale))
    if draw.chance(0.1):
        rows = [f"{index * 2e-4:.4f},{scaled(prompt, 2 * draw.random())},{output}\n" for index in range(count)]
        files["requests.csv"] = "arrival_s,prompt_tokens,output_tokens\n" + "".join(rows)
        return {"file": "requests.csv"} | draw.some(0.5, rate_scale=[0.5, 4])
    requests = {"count": count, "prompt_tokens": _lengths(draw, prompt), "output_tokens": _lengths(draw, output)}
    arrivals = {"rate": draw.one("1000/s", "20000/s"), "burstiness": draw.one(0, 1, 3)}
    requests |= draw.one({}, {"concurrency": draw.randint(min(2, count), count)}, arrivals)
    return requests | draw.some(0.15, shared_tokens=[prompt // 2], warmup=[count // 2])


def _strategy(draw, pool, scale, depth, outer):
    """`outer` holds the kinds that this one is inside. Only the outermost fans out, or calls would multiply."""
    most = 1 if outer else 2
    tool = draw.some(0.7, tool_tokens=[0, scaled(20, scale)]) | {"tool_time": draw.one("0 s", "100 us")}
    levels = [{"share": 2}, {"share": 1, "samples": 2, "thinking_tokens": draw.one(0, 3)}]
    kinds = {
        "speculative": {"draft_tokens": draw.randint(1, 3), "acceptance": draw.one(0, 0.7, 1)}
        | draw.some(0.4, draft_model=["small-model.yaml"]),
        "best-of-n": {"n": draw.randint(2, 4), "verifier_tokens": draw.one(0, 1, 2)}
        | draw.some(0.3, verifier_model=["small-model.yaml"]),
        "refine": {"rounds": draw.randint(1, most), "critique_tokens": 2},
        "verify": {"pass_rate": draw.one(0, 0.5, 1), "attempts": most, "check_tokens": draw.one(0, 2)} | tool,
        "adaptive": {"levels": levels},
        "agent": {"turns": draw.randint(1, most), "subtasks": 2, "plan_tokens": 2, "tool_tokens": 8} | tool,
        "test-time-training": {"steps": draw.randint(1, most), "replicas": draw.divisor(pool["replicas"])}
        | {"weights": draw.one("adapter", "all")}
        | draw.some(0.4, rank=[4], slots=[2], tokens=[scaled(32, scale)]),
    }
    once = {"speculative", "test-time-training"}.intersection(outer)
    kind = draw.choice([each for each in kinds if each not in once])
    strategy = {"kind": kind} | kinds[kind] | draw.some(0.4, context=["keep", "move", "recompute"])
    if depth > 1:
        strategy["inner"] = _strategy(draw, pool, scale, depth - 1, (*outer, kind))
    return strategy
