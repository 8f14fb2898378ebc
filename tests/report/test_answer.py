"""The sentence that leads a comparison, on runs whose figures are made up."""

from study_cases import LATENCY

from fabricsim.api.views import Comparison, Result
from fabricsim.results.result import NetworkTotals


def run(name, tpot_s=None, wire_s=1.0, completed=8):
    sections = {}
    if tpot_s:
        rates = {"output_tokens_per_s_per_user": 1 / tpot_s, "output_tokens_per_s_per_gpu": 10 / tpot_s}
        sections["serving"] = rates | {"tpot_s": {"mean": tpot_s}, "completed": completed}
    parts = {"compute": 3.0, "wire": wire_s, "idle": 9.0 * wire_s if tpot_s else 0.0}
    return Result(name, "chat", "fast", 0, sum(parts.values()), parts, NetworkTotals(), [], sections)


def answer(*runs, metric=None):
    return Comparison(list(runs), {LATENCY: ["700 ns", "250 ns", "1 us"]}, [], metric=metric)._answer()


def test_it_says_who_wins_in_tokens_and_why_and_that_there_is_no_error_bar():
    first, why, sureness = answer(run("slow", 0.025, 1.5), run("quick", 0.02), run("worst", 0.04, 3))
    assert first == (
        "quick wins: it beats slow by 25.0% in mean time per output token (no error bar), at 50.00 against 40.00 "
        "tokens/s per user and 500.0 against 400.0 tokens/s per GPU, "
        "above all because it spends 500 ms less on the wire."
    )
    assert "faster switches (250 ns against 700 ns)" in why and "worst is 100.0% worse" in why
    assert "no error bar" in sureness and "--uncertainty" in sureness


def test_a_replay_is_told_in_tokens_too():
    assert "and so 25.0% more tokens a second" in answer(run("slow", wire_s=2), run("quick"))[0]


def test_the_highest_rate_wins():
    metric = "serving.output_tokens_per_s_per_gpu"
    assert answer(run("slow", 0.025), run("quick", 0.02), metric=metric)[0].startswith(
        "quick wins: it beats slow by 20.0%"
    )


def test_equal_runs_tie_and_unequal_work_is_said():
    assert answer(run("one", 0.02), run("two", 0.02))[0].startswith("one and two tie")
    assert "2 on one and 8 on two" in answer(run("one", 0.01, completed=2), run("two", 0.02))[0]
    assert answer(run("alone", 0.02)) == []
