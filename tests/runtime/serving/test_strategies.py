import pytest

from fabricsim.spec.errors import InputError, SimulationError
from fabricsim.spec.scenario import load_scenario
from fabricsim.spec.strategy import most_calls

ONE = {"count": 1}


def figures(result):
    return result.sections["serving"]


def sent_bytes(result, traffic_class):
    sizes = result.table("message_sizes").query(f"`class` == '{traffic_class}'")
    return (sizes["count"] * sizes["mean_bytes"]).sum()


@pytest.mark.parametrize(("a", "k"), [(0.0, 3), (0.5, 1), (0.8, 4), (1.0, 2)])
def test_speculation_yields_a_geometric_series_of_tokens(serve, a, k):
    strategy = {"kind": "speculative", "acceptance": a, "draft_tokens": k}
    found = figures(serve(strategy=strategy, requests={"count": 32, "prompt_tokens": 8, "output_tokens": 600}))
    expected = k + 1 if a == 1 else (1 - a ** (k + 1)) / (1 - a)
    assert found["tokens_per_verify_step"] == pytest.approx(expected, rel=0.02)
    assert found["output_tokens"] == 32 * 600
    assert found["steps"] == pytest.approx(600 / expected, rel=0.15)


def test_drafts_that_are_never_accepted_only_cost_time(serve):
    def tpot_s(**keys):
        return figures(serve(requests=ONE, **keys))["tpot_s"]["mean"]

    assert tpot_s(strategy={"kind": "speculative", "acceptance": 0}) > 1.5 * tpot_s()
    assert tpot_s(strategy={"kind": "speculative", "acceptance": 1}) < tpot_s()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"engine": {"step_tokens": 16}},
        {"parallel": {"replicas": 3}},
        {"parallel": {"pp": 2}},
        {"prefill": {"replicas": 2}},
        {"parallel": {"replicas": 3}, "set": {"strategy.context": "move"}},
    ],
)
def test_best_of_n_prefills_its_prompt_once(serve, keys):
    found = figures(serve(strategy={"kind": "best-of-n", "n": 5, "verifier_tokens": 0}, **keys))
    assert (found["prefill_tokens"], found["output_tokens"]) == (8 * 100, 8 * 5 * 20)


def test_samples_share_the_prompts_blocks(serve):
    def peak(n):
        keys = {"requests": ONE | {"prompt_tokens": 1600, "output_tokens": 16}}
        return figures(serve(strategy={"kind": "best-of-n", "n": n}, **keys))["memory"]["peak_cache_share"]

    assert peak(9) / peak(1) == pytest.approx((100 + 9 * 2) / (100 + 2))


def test_a_verifier_model_takes_memory_and_time(serve, workload):
    plain = serve(strategy={"kind": "best-of-n", "verifier_tokens": 0}, requests=ONE)
    judged = serve(strategy={"kind": "best-of-n", "verifier_model": workload()["model"]}, requests=ONE)
    memory, last = figures(judged)["memory"], judged.table("timeline").iloc[-1]
    assert memory["verifier_bytes"] == memory["weights_bytes"]
    assert last["kind"] == "verify"
    assert judged.time_s == pytest.approx(plain.time_s + last["end_s"] - last["start_s"])


def test_refinement_keeps_one_growing_context(serve):
    found = figures(serve(strategy={"kind": "refine", "rounds": 3, "critique_tokens": 7}, requests=ONE))
    assert (found["calls"], found["prefill_tokens"], found["output_tokens"]) == (7, 100, 4 * 20 + 3 * 7)


def test_verification_retries_a_truncated_geometric_number_of_times(serve):
    strategy = {"kind": "verify", "pass_rate": 0.4, "attempts": 3, "check_tokens": 0}
    found = figures(serve(strategy=strategy, requests={"count": 1500, "prompt_tokens": 4, "output_tokens": 1}))
    assert found["calls"] / 1500 == pytest.approx(1 + 0.6 + 0.36, rel=0.04)


def test_difficulty_sets_samples_and_thinking(serve):
    levels = [{"share": 3}, {"share": 1, "samples": 2, "thinking_tokens": 5}]
    result = serve(strategy={"kind": "adaptive", "levels": levels}, requests={"count": 600, "prompt_tokens": 4})
    tokens = result.tables["requests"]["output_tokens"]
    assert set(tokens) == {20, 2 * 25}
    assert (tokens == 50).mean() == pytest.approx(0.25, abs=0.05)


def test_an_agents_context_is_kept_moved_or_recomputed(serve):
    def run(context):
        strategy = {"kind": "agent", "turns": 2, "subtasks": 2, "plan_tokens": 10, "tool_tokens": 30}
        return serve(strategy=strategy | {"context": context}, requests=ONE, parallel={"replicas": 2})

    kept, moved, recomputed = map(run, ("keep", "move", "recompute"))
    # Each turn adds a plan and one answer that are cached, and as new input another answer and two tools' reports.
    new, turn = 20 + 2 * 30, 10 + 20 + 20 + 2 * 30
    assert figures(kept)["prefill_tokens"] == figures(moved)["prefill_tokens"] == 100 + 2 * new
    assert (sent_bytes(kept, "kv"), figures(moved)["moved_tokens"]) == (0, 110 + turn)
    assert sent_bytes(moved, "kv") == (110 + turn) * 8192
    assert figures(recomputed)["prefill_tokens"] == sum(start + 2 * (start + 10) for start in (100, 100 + turn)) + 320


def test_training_sums_its_gradients_and_sets_memory_aside(serve):
    strategy = {"kind": "test-time-training", "weights": "all", "steps": 3, "replicas": 2, "slots": 2}
    result = serve(strategy=strategy, requests={"count": 3}, parallel={"replicas": 2})
    memory = figures(result)["memory"]
    assert sent_bytes(result, "gradient") == 3 * 3 * memory["weights_bytes"]
    assert memory["training_bytes"] == pytest.approx(2 * 8 * memory["weights_bytes"], rel=0.01)
    # The third request waits for a slot.
    assert (result.tables["requests"]["queue_s"] > 0).tolist() == [False, False, True]


def test_an_adapters_gradients_grow_with_its_rank(serve):
    def gradient_bytes(rank):
        strategy = {"kind": "test-time-training", "rank": rank, "steps": 1, "replicas": 2}
        return sent_bytes(serve(strategy=strategy, requests=ONE, parallel={"replicas": 2}), "gradient")

    # Rank x (inputs + outputs) for q, k, v, o and the MLP's three matrices, in 4 layers, in BF16.
    sides = 2 * (1024 + 1024) + 2 * (1024 + 512) + 3 * (1024 + 2048)
    assert gradient_bytes(8) == 8 * sides * 4 * 2


@pytest.mark.parametrize("kind", ["best-of-n", "refine", "verify", "adaptive", "agent"])
def test_the_most_calls_are_known_before_a_run_and_limited(serve, workload, kind):
    worst = {"verify": {"pass_rate": 0}, "adaptive": {"levels": [{"share": 1, "samples": 3}]}}.get(kind, {})
    strategy = {"kind": kind, "inner": {"kind": "refine", "rounds": 1}} | worst
    calls = most_calls(load_scenario("hgx-h100", workload(strategy=strategy)).workload.strategy)
    assert serve(strategy=strategy, requests={"count": 1}).sections["serving"]["calls"] == calls
    with pytest.raises(InputError, match=r"strategy: can make .* past the limit"):
        serve(strategy=strategy | {"inner": {"kind": "agent", "turns": 1000, "subtasks": 1000}})


def test_strategies_nest(serve):
    inner = {"kind": "test-time-training", "steps": 1, "inner": {"kind": "best-of-n", "n": 3, "inner": "speculative"}}
    strategy = {"kind": "agent", "turns": 2, "subtasks": 2, "plan_tokens": 5, "inner": inner}
    found = figures(serve("moe", strategy=strategy, requests={"count": 2}, parallel={"ep": 2, "pp": 2}))
    assert found["output_tokens"] == 2 * (2 * (5 + 2 * 3 * (20 + 1)) + 20)
    assert found["tokens_per_verify_step"] > 1


def test_a_users_generator_composes_with_the_others(serve):
    def debate(task, context, tokens):
        first, _ = yield task.together([task.answer(context, tokens), task.answer(context, tokens)])
        yield task.wait(2)
        return (yield task.generate(first.extend(tokens), 5))

    strategy = {"kind": "custom", "function": debate, "inner": {"kind": "best-of-n", "n": 2, "verifier_tokens": 0}}
    found = figures(serve(strategy=strategy, requests=ONE))
    assert (found["output_tokens"], found["prefill_tokens"]) == (4 * 20 + 5, 100 + 20)
    assert 2 < found["latency_s"]["mean"] < 2.1


def test_a_users_mistakes_are_named(serve):
    def stuck(task, context, tokens):
        yield task.service.env.event()

    with pytest.raises(SimulationError, match="request 0 and 7 more wait"):
        serve(strategy=stuck)
    with pytest.raises(InputError, match="must be a generator"):
        serve(strategy=lambda task, context, tokens: None)
    with pytest.raises(InputError, match=r"strategy\.function: must be a generator function, passed from Python"):
        serve(strategy={"kind": "custom", "function": "os.system"})
