"""Inter-token latency, and the causes of its longest gaps."""

import numpy as np
import pytest

from fabricsim.results.histogram import Histogram

RELIABLE = {"fabric.transport": {"kind": "go-back-n", "timeout": "2 ms"}}


def from_rows(write, *rows):
    path = write("r.csv", "\n".join(["arrival_s,prompt_tokens,output_tokens", *rows]))
    return {"file": path} | dict.fromkeys(("count", "prompt_tokens", "output_tokens"))


def worst(result):
    return result.table("worst_gaps").iloc[0]


def test_the_histogram_keeps_the_mean_and_the_maximum_and_nearly_the_percentiles():
    values, histogram = np.random.default_rng(0).lognormal(20, 2, (700, 40)), Histogram()
    for number, row in enumerate(values):
        histogram.add(row, 1 + number % 3)
    sample, found = np.repeat(values, 1 + np.arange(700) % 3, axis=0), histogram.summary()
    assert (found["mean"], found["max"]) == (pytest.approx(sample.mean(), rel=1e-12), sample.max())
    wanted = np.percentile(sample, [50, 90, 99], method="inverted_cdf")
    assert [found[name] for name in ("p50", "p90", "p99")] == pytest.approx(wanted, rel=1e-3)


def test_gaps_are_pooled_over_tokens_where_tpot_is_a_mean_over_requests(serve):
    result = serve(requests={"count": 30, "rate": "400/s", "output_tokens": {"max": 90}, "warmup": 5})
    timed = result.table("requests").iloc[5:].query("output_tokens > 1")
    gaps = timed.output_tokens - 1
    assert result.tables["itl"]["count"].sum() == gaps.sum()
    assert result.sections["serving"]["itl_s"]["mean"] == pytest.approx(timed.tpot_s @ gaps / gaps.sum())
    assert result.sections["serving"]["itl_s"]["max"] == pytest.approx(timed.itl_max_s.max())


def test_a_verify_step_is_one_output_however_many_tokens_it_has(serve):
    found = serve(strategy="speculative", requests={"count": 1, "output_tokens": 400}).sections["serving"]
    assert found["itl_s"]["mean"] / found["tpot_s"]["mean"] == pytest.approx(found["tokens_per_verify_step"], rel=0.02)


@pytest.mark.parametrize("fidelity", [None, "packet"])
def test_an_outage_is_one_gap_of_its_length(serve, fidelity):
    changes = RELIABLE | {"faults": [{"node": "switch0", "at": "3 ms", "duration": "200 ms"}]}
    result = serve(
        parallel={"tp": 2}, set=changes, fidelity=fidelity, requests={"output_tokens": 40}, targets={"itl": "50 ms"}
    )
    found = result.sections["serving"]
    assert found["itl_s"]["max"] == pytest.approx(0.2, rel=0.02) and found["itl_s"]["p90"] < 1e-3
    assert (found["itl_max_cause"], worst(result).sequences, found["goodput"]["share"]) == ("fault", 8, 0)
    assert worst(result).cause_s == pytest.approx(0.2, rel=0.02)


@pytest.mark.parametrize("fidelity", [None, "packet"])
def test_a_timeout_is_put_down_to_loss(serve, fidelity):
    changes = RELIABLE | {"fabric.link.frame_loss": 0.02}
    result = serve(parallel={"tp": 2}, set=changes, fidelity=fidelity, requests={"output_tokens": 60})
    assert worst(result).cause == "loss" and worst(result).gap_s > 2e-3


@pytest.mark.parametrize("mixed_steps", [True, False])
def test_a_prompt_holds_up_those_that_decode(serve, write, mixed_steps):
    requests = from_rows(write, "0,8,200", "0.005,8000,1")
    result = serve(requests=requests, engine={"step_tokens": 8192, "mixed_steps": mixed_steps}, targets={"itl": "1 ms"})
    alone_s = serve(requests=from_rows(write, "0,8000,1"), engine={"step_tokens": 8192}).time_s
    assert (worst(result).cause, worst(result).cause_s) == ("prefill", pytest.approx(alone_s, rel=0.1))
    # The second request has no gap to miss the target by.
    assert result.tables["requests"]["met_targets"].tolist() == [False, True]


def test_a_prompt_of_very_many_steps_explains_its_whole_gap(serve, write):
    requests = from_rows(write, "0,8,200", "0.005,4000,1")
    gap = worst(serve(requests=requests, engine={"step_tokens": 8, "mixed_steps": False}))
    assert (gap.cause, gap.cause_s) == ("prefill", pytest.approx(gap.gap_s, rel=0.1))


@pytest.mark.parametrize(("node", "cause"), [("gpu7", "prefill"), ("gpu1", "fault")])
def test_a_fault_is_blamed_only_for_what_the_prompts_own_traffic_does_not_explain(serve, write, node, cause):
    changes = {"fabric.link.rate": "50 Gb/s", "faults": [{"kind": "slow", "node": node, "rate": "5 Gb/s"}]}
    result = serve(requests=from_rows(write, "0,8,200", "0.005,500,1"), parallel={"tp": 4}, set=changes)
    assert worst(result).cause == cause


@pytest.mark.parametrize(
    ("model", "keys", "cause"),
    [
        ("dense", {"parallel": {"tp": 2}}, "decode"),
        ("dense", {"parallel": {"tp": 2, "pp": 2}, "strategy": "speculative"}, "decode"),
        ("dense", {"parallel": {"tp": 4}, "stragglers": {"jitter": 0.5}}, "straggler"),
        ("moe", {"parallel": {"ep": 4}, "skew": 3, "engine": {"unpack_factor": 10}, "precision": "fp4"}, "hot expert"),
        ("moe", {"parallel": {"ep": 4}, "skew": 1, "expert_drift": 1, "rebalance_steps": 150}, "rebalance"),
        ("dense", {"cache_mb": 8}, "preemption"),
    ],
)
def test_other_causes(serve, model, keys, cause):
    result = serve(model, requests={"count": 4, "prompt_tokens": 2, "output_tokens": 400}, **keys)
    assert worst(result).cause == cause
