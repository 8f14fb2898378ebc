"""What each kind of layer keeps sets memory, the reuse of prefixes, and what is sent."""

import pytest

import fabricsim as fs

# The hybrid model has one layer with a cache, and three with a state.
TOKEN_BYTES, STATE_BYTES = 2 * 4 * 128 * 2, 3 * 8 * 64 * 128 * 4
ONE = {"count": 1}


def figures(result):
    return result.sections["serving"]


def sent_bytes(result):
    sizes = result.table("message_sizes").query("`class` == 'kv'")
    return (sizes["count"] * sizes["mean_bytes"]).sum()


@pytest.mark.parametrize(
    ("prefill", "decode", "cache_copies"),
    [
        ({}, {}, 1),
        ({"pp": 2}, {"tp": 2}, 1),
        ({"tp": 2}, {"pp": 4}, 1),
        ({"ep": 2}, {"tp": 2, "ep": 4}, 1),
        ({}, {"tp": 8}, 2),
    ],
)
def test_the_prefill_pool_sends_the_state_with_the_cache(serve, prefill, decode, cache_copies):
    result = serve("hybrid", prefill=prefill, parallel=decode, requests={"count": 3}, set={"gpus": 16})
    # An operation's size is what each of its pairs of GPUs sends.
    pairs = min(pool.get("tp", 1) * pool.get("pp", 1) for pool in (prefill, decode))
    assert pairs * sent_bytes(result) == 3 * (100 * TOKEN_BYTES * cache_copies + STATE_BYTES)


def test_a_shared_prefix_spares_sending_its_cache_but_never_the_state(serve):
    result = serve("hybrid", prefill={}, requests={"count": 3, "concurrency": 1, "shared_tokens": 70})
    assert sent_bytes(result) == (70 + 3 * 30) * TOKEN_BYTES + 3 * STATE_BYTES


@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_state_is_saved_at_a_prefix_only_once_a_second_prompt_parts_there(serve, concurrency):
    found = figures(serve("hybrid", requests={"shared_tokens": 70, "concurrency": concurrency}))
    assert (found["prefill_tokens"], found["cached_tokens"]) == (2 * 70 + 8 * 30, 6 * 70)


@pytest.mark.parametrize(
    "strategy", [{"kind": "best-of-n", "n": 3}, {"kind": "refine"}, {"kind": "agent", "turns": 2, "context": "move"}]
)
def test_a_call_resumes_from_the_end_of_an_earlier_one(serve, strategy):
    hybrid, plain = (
        serve(each, strategy=strategy, requests=ONE, parallel={"replicas": 2}) for each in ("hybrid", "moe")
    )
    assert figures(hybrid)["prefill_tokens"] == figures(plain)["prefill_tokens"]
    moves = hybrid.table("message_sizes").query("`class` == 'kv'")["count"].sum()
    assert sent_bytes(hybrid) == figures(plain)["moved_tokens"] * TOKEN_BYTES + moves * STATE_BYTES
    assert bool(moves) == (strategy["kind"] == "agent")


def test_states_bound_how_many_requests_run_at_once(serve):
    request_mb = (STATE_BYTES + 128 * TOKEN_BYTES) / 1e6
    result = serve("hybrid", cache_mb=3.5 * request_mb)
    assert (result.table("requests")["queue_s"] == 0).sum() == 3
    with pytest.raises(fs.InputError, match="state and cache for 120 tokens"):
        serve("hybrid", cache_mb=0.9 * request_mb)


def test_each_draft_token_has_a_state(serve):
    strategy = {"kind": "speculative", "draft_tokens": 3}
    memory = figures(serve("hybrid", strategy=strategy, requests=ONE))["memory"]
    assert memory["peak_cache_share"] * memory["cache_bytes"] == pytest.approx(4 * STATE_BYTES + 2 * 128 * TOKEN_BYTES)


def test_a_stage_without_a_cache_does_not_hide_the_one_that_fills(serve):
    requests = ONE | {"prompt_tokens": 4000}
    memory = figures(serve("hybrid", parallel={"pp": 4}, requests=requests))["memory"]
    assert memory["peak_cache_share"] * memory["cache_bytes"] == pytest.approx(4032 * TOKEN_BYTES, rel=0.04)


@pytest.mark.parametrize("model", ["hybrid", "assorted"])
@pytest.mark.parametrize(
    "keys",
    [
        {"parallel": {"tp": 2, "pp": 3}, "precision": "fp4"},
        {"parallel": {"tp": 2, "ep": 4, "micro_batches": 2}, "prefill": {"pp": 4}, "precision": "fp8"},
        {"parallel": {"tp": 4, "ep": 2}, "overlap": "tile", "kernels": "megakernel"},
        {"parallel": {"ep": 2}, "strategy": {"kind": "speculative"}, "engine": {"extends": "sglang"}},
        {"parallel": {"replicas": 2}, "strategy": {"kind": "test-time-training", "weights": "all"}},
    ],
)
def test_every_kind_serves_under_every_sharding(serve, model, keys):
    found = figures(serve(model, requests={"count": 4, "output_tokens": 6, "shared_tokens": 40}, **keys))
    assert (found["completed"], found["output_tokens"]) == (4, 24)


def test_no_block_is_lost_when_states_are_preempted_and_evicted(serve):
    requests = {"count": 12, "shared_tokens": 40, "output_tokens": 400}
    found = figures(serve("hybrid", cache_mb=5, requests=requests, prefill={}, strategy={"kind": "best-of-n", "n": 2}))
    assert found["completed"] == 12
    assert found["preemptions"]


def test_the_fidelities_agree_and_say_which_kernels_were_not_measured(serve):
    keys = {"parallel": {"tp": 2, "ep": 4}, "requests": {"count": 2, "output_tokens": 3}}
    fast, packet = serve("assorted", **keys), serve("assorted", fidelity="packet", **keys)
    assert fast.time_s == pytest.approx(packet.time_s, rel=0.05)
    assert sum("calibrations do not time" in each for each in fast.warnings) == 4


def test_the_workload_can_name_the_kind_of_fp4(serve):
    sizes = {
        each: figures(serve(precision=each, requests=ONE))["memory"]["weights_bytes"]
        for each in ("fp4", "nvfp4", "mxfp4")
    }
    quantized = 4 * 1024 * (2 * 128 * 12 + 3 * 2048)
    assert sizes["fp4"] == sizes["nvfp4"] == sizes["mxfp4"] + quantized * 0.25 / 8


def test_auto_takes_the_checkpoints_precisions_and_no_precision_draws_a_warning(serve):
    def run(**keys):
        return serve(shape={"checkpoint": {"weights": "fp8"}}, requests=ONE, **keys)

    auto, plain = run(precision="auto"), run()
    assert figures(auto) == figures(run(precision={"weights": "fp8", "cache": "bf16"})) != figures(run(precision="fp8"))
    warned = [any("is published in FP8" in each for each in r.warnings) for r in (auto, plain, run(precision="bf16"))]
    assert warned == [False, True, False]


def test_multi_token_prediction_borrows_the_embeddings_and_its_cache_is_sent_too(serve):
    result = serve("dense", strategy={"kind": "speculative"}, prefill={}, requests=ONE)
    layer = 1024 * (2 * 128 * 12 + 3 * 2048)
    assert figures(result)["memory"]["draft_model_bytes"] == 2 * (layer + 2 * 1024 * 1024)
    assert sent_bytes(result) == 100 * (4 + 1) * TOKEN_BYTES
