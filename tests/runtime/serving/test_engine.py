import json
import math

import numpy as np
import pytest

from fabricsim.compute.costs import StepCosts
from fabricsim.compute.model import load_model
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch
from fabricsim.results.metrics import default_metric
from fabricsim.spec.errors import InputError
from fabricsim.spec.scenario import load_system

VARIED = {"count": 40, "prompt_tokens": {"min": 1, "max": 700}, "output_tokens": {"min": 1, "max": 60}}
# 4 layers of 4 KV heads of 128, keys and values, in BF16.
TOKEN_BYTES = 4 * 4 * 128 * 2 * 2


def figures(result):
    return result.sections["serving"]


def test_one_request_alone_costs_exactly_its_steps(serve, workload):
    host = {"step_time": "140 us", "request_time": "3 ms", "step_tokens": 8}
    result = serve(requests={"count": 1, "prompt_tokens": 12, "output_tokens": 15}, engine=host)
    costs = StepCosts(Shard(load_model(workload()["model"])), load_system("hgx-h100").topology.accelerator)
    prefill_ps = sum(costs.compute_ps(Batch(chunks=(chunk,))) + 140e6 for chunk in [(0, 8), (8, 4)])
    decode_ps = sum(costs.compute_ps(Batch(1, context)) + 140e6 for context in range(13, 27))
    assert figures(result)["steps"] == 2 + 14
    assert figures(result)["ttft_s"]["mean"] == pytest.approx(3e-3 + prefill_ps / 1e12, rel=1e-12)
    assert figures(result)["tpot_s"]["mean"] == pytest.approx(decode_ps / 14e12, rel=1e-12)
    assert result.time_s == pytest.approx(3e-3 + (prefill_ps + decode_ps) / 1e12, rel=1e-12)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("dense", {"parallel": {"tp": 2, "replicas": 3}, "router": "round-robin"}),
        ("dense", {"parallel": {"pp": 3}, "engine": {"chunked_prefill": False}}),
        ("windowed", {"parallel": {"pp": 2}, "engine": {"mixed_steps": False, "prefix_cache": False}}),
        ("moe", {"parallel": {"ep": 3, "pp": 2}, "engine": {"reserve_output": True}}),
        ("moe", {"parallel": {"tp": 2, "ep": 4, "micro_batches": 2}, "skew": 0.5}),
        ("latent", {"parallel": {"ep": 4}, "prefill": {"tp": 2, "replicas": 2}}),
        ("moe", {"parallel": {"ep": 2, "pp": 2}, "prefill": {"ep": 2, "pp": 2}, "engine": {"schedule_ahead": True}}),
        ("dense", {"parallel": {"tp": 2}, "prefill": {"pp": 3}, "strategy": "speculative"}),
    ],
)
def test_tokens_are_conserved_when_memory_is_short(serve, monkeypatch, model, keys):
    """A run also fails by itself unless every cache block comes back."""
    requests = VARIED | {"concurrency": 24, "shared_tokens": 50}
    # Transfers share links fairly, since packet runs of each meeting would take most of the time and move no token.
    monkeypatch.setattr("fabricsim.network.fast.contention.courses.RUN_HOPS", 0)
    result = serve(model, requests=requests, cache_mb=8, **keys)
    wanted, table = serve(requests=requests).tables["requests"], result.tables["requests"]
    assert figures(result)["completed"] == 40
    assert table["output_tokens"].tolist() == wanted["output_tokens"].tolist()
    calm = table["preemptions"] == 0
    assert ((table["prefill_tokens"] + table["cached_tokens"])[calm] == table["prompt_tokens"][calm]).all()
    assert sum(result.breakdown_s.values()) == pytest.approx(result.time_s, rel=1e-9)
    assert min(result.breakdown_s.values()) >= 0
    assert result.network.delivered_bytes == result.network.payload_bytes


def test_littles_law(serve):
    """With a closed loop, the users in the system are known: throughput x latency must give them."""
    found = figures(serve(requests=VARIED | {"count": 600, "concurrency": 6}))
    assert found["requests_per_s"] * found["latency_s"]["mean"] == pytest.approx(6, rel=0.02)


def test_one_request_at_a_time_is_an_m_d_1_queue(serve):
    keys = {"engine": {"sequences": 1}, "requests": {"count": 1, "output_tokens": 1}}
    service_s = serve(**keys).time_s
    found = figures(serve(**keys, set={"requests.count": 4000, "requests.rate": f"{0.5 / service_s}/s"}))
    assert found["queue_s"]["mean"] == pytest.approx(0.5 * service_s / (2 * (1 - 0.5)), rel=0.15)
    assert not found["overloaded"]


def test_a_load_beyond_capacity_is_reported(serve):
    keys = {"engine": {"sequences": 1}, "requests": {"count": 1}}
    rate = f"{1.5 / serve(**keys).time_s}/s"
    result = serve(**keys, set={"requests.count": 100, "requests.rate": rate})
    assert figures(result)["overloaded"]
    assert any("beyond capacity" in warning for warning in result.warnings)


def test_preemption_frees_room_and_reserving_avoids_it(serve):
    keys = {"requests": {"count": 4, "prompt_tokens": 100, "output_tokens": 400}, "cache_mb": 1000 * TOKEN_BYTES / 1e6}
    eager, careful = figures(serve(**keys)), figures(serve(**keys, engine={"reserve_output": True}))
    assert eager["preemptions"] > 0 and eager["prefill_tokens"] > 400
    assert (careful["preemptions"], careful["prefill_tokens"]) == (0, 400)
    assert eager["output_tokens"] == careful["output_tokens"] == 1600


def test_a_request_that_can_never_fit_is_rejected(serve):
    result = serve(requests=VARIED, cache_mb=400.5 * TOKEN_BYTES / 1e6)
    wanted = serve(requests=VARIED).tables["requests"]
    too_long = wanted["prompt_tokens"] + wanted["output_tokens"] > 400
    assert (result.tables["requests"]["status"] == "rejected").tolist() == too_long.tolist()
    assert any(f"{too_long.sum()} of 40 requests can never fit" in warning for warning in result.warnings)
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_shared_prefix_is_prefilled_once_for_each_rank(serve):
    found = figures(serve(requests={"shared_tokens": 70}, parallel={"replicas": 2}))
    assert found["prefill_tokens"] == 2 * 70 + 8 * 30
    assert figures(serve(requests={"shared_tokens": 70}, engine={"prefix_cache": False}))["prefill_tokens"] == 800


def test_the_prefix_router_follows_the_cache(serve, write):
    lines = [{"timestamp": 100 * n, "input_length": 1024, "output_length": 2, "hash_ids": [n % 3, 9]} for n in range(9)]
    requests = {"file": write("r.jsonl", "\n".join(map(json.dumps, lines))), "count": None}
    keys = {"requests": requests | {"prompt_tokens": None, "output_tokens": None}, "parallel": {"replicas": 2}}
    assert figures(serve(router="prefix", **keys))["prefill_tokens"] == 3 * 1024
    assert figures(serve(router="round-robin", **keys))["prefill_tokens"] == 6 * 1024


@pytest.mark.parametrize("model", ["dense", "moe"])
@pytest.mark.parametrize("pp", [1, 2])
def test_ranks_that_run_out_of_work_early_do_not_hang(serve, model, pp):
    """A strategy's calls stay on its rank: fifty on one, and one on the other."""

    def lopsided(task, context, tokens):
        yield task.together(task.generate(context, tokens + n) for n in range(1 if task.request.index else 50))

    parallel = {"pp": pp, "ep" if model == "moe" else "replicas": 2}
    found = figures(serve(model, requests={"count": 2}, parallel=parallel, strategy=lopsided))
    assert (found["completed"], found["calls"]) == (2, 51)


def test_a_pipeline_idles_on_one_request_and_fills_on_many(serve):
    def busy(count):
        result = serve(requests={"count": count, "output_tokens": 100}, parallel={"pp": 4})
        return 1 - result.breakdown_s["waiting"] / result.time_s

    assert busy(1) == pytest.approx(1 / 4)
    assert busy(16) > 0.6


def test_all_reduce_bytes_follow_the_tokens(serve):
    """Each layer sums twice and the embedding once, over every token but the last."""
    sizes = serve(parallel={"tp": 2}).table("message_sizes").query("op == 'all_reduce'")
    assert (sizes["count"] * sizes["mean_bytes"]).sum() == pytest.approx((2 * 4 + 1) * 8 * 119 * 1024 * 2)


def test_the_prefill_pool_sends_each_prompts_cache(serve):
    keys = {"prefill": {"tp": 2}, "requests": {"count": 3, "concurrency": 1, "prompt_tokens": 500}}
    fast, slow = serve(**keys), serve(**keys, set={"fabric.link.rate": "40 Gb/s"})
    sizes = fast.table("message_sizes").query("`class` == 'kv'")
    assert (sizes["count"] * sizes["mean_bytes"]).sum() == 3 * 500 * TOKEN_BYTES
    assert figures(slow)["ttft_s"]["mean"] > 500 * TOKEN_BYTES / 5e9 > figures(fast)["ttft_s"]["mean"] / 2
    assert figures(slow)["tpot_s"] == pytest.approx(figures(fast)["tpot_s"])


def test_cache_transfers_slow_the_collectives_beside_them(serve):
    def wire_s(cache):
        requests = {"count": 30, "concurrency": 6, "prompt_tokens": 500}
        keys = {"prefill": {"replicas": 4}, "parallel": {"tp": 2}, "precision": {"cache": cache}}
        return serve(requests=requests, set={"fabric.link.rate": "40 Gb/s"}, **keys).breakdown_s["wire"]

    assert wire_s("bf16") > 1.02 * wire_s("fp4")


def test_switch_latency_shows_in_every_all_reduce(serve):
    keys = {"parallel": {"tp": 2}, "algorithm": "one-shot", "library": "ideal", "requests": {"count": 1}}
    near, far = (figures(serve(**keys, set={"fabric.switch.latency": time})) for time in ("250 ns", "1250 ns"))
    # Nine all-reduces and the logits' all-gather, each through one switch.
    assert far["tpot_s"]["mean"] - near["tpot_s"]["mean"] == pytest.approx(10e-6, rel=0.05)


def test_packet_fidelity_agrees_with_fast(serve):
    keys = {"parallel": {"tp": 2}, "requests": {"count": 2, "prompt_tokens": 30, "output_tokens": 4}}
    packet, fast = serve(fidelity="packet", **keys), serve(**keys)
    assert (packet.fidelity, fast.fidelity) == ("packet", "fast")
    assert fast.time_s == pytest.approx(packet.time_s, rel=0.02)


def test_micro_batches_hide_the_network(serve):
    def wire_s(micro_batches):
        return serve("moe", parallel={"ep": 4, "micro_batches": micro_batches}).breakdown_s["wire"]

    assert wire_s(2) < wire_s(1) / 2


def test_stragglers_hold_up_their_group(serve):
    keys = {"parallel": {"tp": 2}, "requests": {"count": 1}}
    plain = serve(**keys)
    kernels_s = plain.breakdown_s["compute"]
    slow, jittery = serve(**keys, stragglers={"gpus": [1], "slowdown": 1.5}), serve(**keys, stragglers={"jitter": 0.1})
    # The slow GPU sends last, and by then has the other's data.
    assert slow.time_s - plain.time_s == pytest.approx(0.5 * kernels_s, rel=0.1)
    assert slow.breakdown_s["compute"] == pytest.approx(1.25 * kernels_s)
    # The larger of two normal draws is 1/sqrt(pi) deviations above their mean.
    assert jittery.breakdown_s["waiting"] == pytest.approx(0.1 / math.sqrt(math.pi) * kernels_s, rel=0.25)


def test_skewed_experts_make_ranks_wait(serve):
    keys = {"parallel": {"ep": 4}, "requests": {"prompt_tokens": 512, "output_tokens": 1}}
    assert serve("moe", skew=1.5, **keys).breakdown_s["waiting"] > 2 * serve("moe", **keys).breakdown_s["waiting"]


def test_eager_launches_bound_a_short_step(serve, workload):
    def tpot_s(**engine):
        return figures(serve(requests={"count": 1}, engine=engine))["tpot_s"]["mean"]

    costs = StepCosts(Shard(load_model(workload()["model"])), load_system("hgx-h100").topology.accelerator)
    kernels = sum(layer.repeat * layer.kernels for layer in costs.step(Batch(1, 100)))
    assert tpot_s(launch_time="1 ms") == tpot_s()
    assert tpot_s(launch_time="1 ms", graphs=False) == pytest.approx(kernels * 1e-3, rel=1e-3)
    assert tpot_s(kernel_gap="1 ms") == pytest.approx(tpot_s() + kernels * 1e-3)


def test_a_short_prefill_runs_from_a_graph_and_a_host_bound_run_says_so(serve):
    keys = {"requests": {"count": 1}, "engine": {"launch_time": "1 ms", "request_time": "5 ms"}}
    graphed, eager = serve(**keys), serve(**keys, set={"engine.graph_tokens": 99})
    assert (graphed.breakdown_s["host"], figures(graphed)["queue_s"]["max"]) == (0, 0)
    assert [any("masks the fabric" in note for note in run.warnings) for run in (graphed, eager)] == [False, True]


def test_kernels_do_not_show_in_a_prefill_that_waits_for_launches_and_the_run_says_so(serve):
    def run(kernels, launch_time):
        engine = {"launch_time": launch_time, "graph_tokens": 0}
        result = serve(requests={"count": 1}, engine=engine, kernels=kernels)
        return figures(result)["ttft_s"]["mean"], any("launch their kernels" in note for note in result.warnings)

    assert run("unfused", "1 ms") == run("fused", "1 ms") and run("fused", "1 ms")[1]
    assert run("unfused", "1 ns")[0] > run("fused", "1 ns")[0] and not run("fused", "1 ns")[1]


@pytest.mark.parametrize("fidelity", [None, "packet"])
def test_a_wait_for_the_first_launch_is_host_time_and_bounds_nothing(serve, fidelity):
    """Launches that keep well ahead of the GPU delay only its start."""
    keys = {"requests": {"count": 1, "output_tokens": 1}, "parallel": {"tp": 2}, "fidelity": fidelity}
    free, eager = (serve(engine={"launch_time": time, "graphs": False}, **keys) for time in (0, "2 us"))
    assert 0 < eager.breakdown_s["host"] == pytest.approx(eager.time_s - free.time_s, rel=0.01)
    assert not any("launch their kernels" in note for note in eager.warnings)


@pytest.mark.parametrize(("parallel", "unused"), [({"tp": 2}, False), ({"ep": 2}, True)])
def test_an_algorithm_that_runs_nothing_draws_a_warning(serve, parallel, unused):
    warnings = serve("moe", requests={"count": 1}, parallel=parallel, algorithm="tree").warnings
    assert any("tree can run none of this workload's combine, dispatch" in each for each in warnings) == unused


def test_tokenising_delays_a_request_by_its_length_and_is_no_queue(serve):
    plain, slow = (figures(serve(requests={"count": 1}, engine={"token_time": time})) for time in (0, "5 us"))
    assert slow["ttft_s"]["mean"] - plain["ttft_s"]["mean"] == pytest.approx(100 * 5e-6)
    assert slow["queue_s"]["max"] == 0


def test_the_prefill_factor_slows_prompts_alone(serve):
    plain, slow = (figures(serve(requests={"count": 1}, engine={"prefill_factor": factor})) for factor in (1, 1.5))
    assert slow["ttft_s"]["mean"] == pytest.approx(1.5 * plain["ttft_s"]["mean"])
    assert slow["tpot_s"] == plain["tpot_s"]


@pytest.mark.parametrize(("precision", "unpacks"), [("fp4", True), ("fp8", False)])
def test_the_unpack_factor_slows_experts_that_the_gpu_cannot_compute_in(serve, precision, unpacks):
    plain, slow = (serve("moe", precision=precision, engine={"unpack_factor": factor}) for factor in (1, 2))
    experts_s = plain.tables["timeline"]["experts_s"] @ plain.tables["timeline"]["steps"]
    assert experts_s > 0 and slow.time_s - plain.time_s == pytest.approx(unpacks * experts_s)


@pytest.mark.parametrize(("ahead", "steps"), [(False, 0.75), (True, 1.75)])
def test_a_call_misses_the_step_that_was_planned_ahead(serve, write, ahead, steps):
    """Steps take a second. The second request comes a quarter into one, and the third to an idle engine."""
    file = write("r.csv", "arrival_s,prompt_tokens,output_tokens\n0,8,20\n5.25,8,1\n100,8,1\n")
    requests = {"file": file, "count": None, "prompt_tokens": None, "output_tokens": None}
    result = serve(requests=requests, engine={"step_time": "1 s", "schedule_ahead": ahead})
    assert result.tables["requests"]["queue_s"] == pytest.approx([0, steps, 0], abs=0.01)


def test_a_hidden_collective_slows_the_kernels_beside_it_by_its_share_of_the_gpu(serve):
    def run(micro_batches=2, prompt_tokens=512, **engine):
        requests = {"count": 1, "prompt_tokens": prompt_tokens, "output_tokens": 1}
        keys = {"parallel": {"tp": 2, "micro_batches": micro_batches}, "set": {"fabric.link.rate": "3200 Gb/s"}}
        return serve(requests=requests, engine=engine, **keys)

    # Each half of the prompt sends what a prompt of half the length does. Eight of its ten collectives are the layers'.
    half = run(1, 256).breakdown_s
    network_s = half["library"] + half["wire"]
    # Of the 16 that the layers then have, only the last has no kernel beside it.
    assert run(collective_share=0.25).time_s - run().time_s == pytest.approx(0.25 * 15 * network_s / 10, rel=0.1)
    # One token is no two micro-batches.
    assert run(prompt_tokens=1).time_s == run(1, 1).time_s


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"requests": {"shared_tokens": 101}}, "100% of the prompts are shorter than requests.shared_tokens"),
        ({"stragglers": {"gpus": [0, 5]}}, "no replica runs on GPU 5"),
    ],
)
def test_a_setting_that_has_no_effect_is_named(serve, keys, note):
    assert any(note in warning for warning in serve(**keys).warnings)


def test_a_study_of_prefill_alone_is_about_ttft(serve):
    assert default_metric(serve(requests={"output_tokens": 1}).to_dict()) == "serving.ttft_s.mean"
    assert default_metric(serve().to_dict()) == "serving.tpot_s.mean"


def test_goodput_counts_requests_within_every_target(serve):
    table = serve(requests=VARIED).tables["requests"]
    limit_s = np.sort(table["ttft_s"])[25] + 1e-9
    found = figures(serve(requests=VARIED, targets={"ttft": f"{limit_s:.12f} s", "latency": "1 h"}))
    assert found["goodput"]["share"] == np.mean(table["ttft_s"] <= limit_s) < 1


def test_the_seed_alone_decides_the_result(serve):
    keys = {"requests": VARIED | {"rate": "900/s"}, "strategy": {"kind": "verify", "inner": "speculative"}}
    assert serve(**keys).to_dict() == serve(**keys).to_dict()
    assert serve(**keys).time_s != serve(seed=1, **keys).time_s


def test_a_load_of_which_nothing_fits_is_refused(serve):
    with pytest.raises(InputError, match="8 of 8 requests can never fit"):
        serve(strategy={"kind": "refine", "critique_tokens": 100}, set={"strategy.critique_tokens": 5000}, cache_mb=8)
