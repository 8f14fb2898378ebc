"""Both fidelities on generated scenarios. `benchmarks/fidelity_fuzz.py` runs many more, and shows any one of them."""

import random
from dataclasses import replace

import pytest
from scenarios import runs, scenario
from scenarios.comparison import compare, judge
from scenarios.runs import Run

STALLED = Run("stalled")


@pytest.mark.parametrize("number", range(24))
def test_the_fidelities_agree_or_fast_says_that_they_may_not(number, tmp_path):
    case = scenario(number, tmp_path)
    for mode, verdict in compare(case, seeds=12).items():
        assert (verdict.packet_offences, verdict.offences) == ({}, {}), f"{mode}: {case.command}"


def test_a_number_always_gives_the_same_files(tmp_path):
    def files(number, name):
        case = scenario(number, tmp_path / name / str(number))
        return case.seed, {path.name: path.read_text() for path in case.topology.parent.iterdir()}

    first, again = ([files(number, name) for number in range(4)] for name in ("first", "again"))
    assert first == again and first[0] != first[1]


def spin(*_):
    while True:
        pass


@pytest.mark.parametrize(("simulate", "status"), [(spin, "hang"), (lambda *_: 1 / 0, "traceback")])
def test_a_run_that_goes_wrong_is_caught(simulate, status, tmp_path, monkeypatch):
    case = scenario(0, tmp_path)
    assert runs.run(case, "packet").status == "ok"
    monkeypatch.setattr(runs, "simulate", simulate)
    assert runs.run(case, "packet", hang_cpu_s=0.3).status == status


def finished(time_s, ttft_s=1.0, **more):
    return Run("ok", metrics={"time_s": time_s, "ttft_s": ttft_s}, breakdown_s={"wire": time_s}, **more)


@pytest.mark.parametrize(
    ("fast", "offences"),
    [
        (finished(1.09), []),
        (finished(1.11), ["unwarned gap"]),
        (finished(1.0, ttft_s=0.89), ["unwarned gap"]),
        (finished(5.0, warned=True), []),
        (STALLED, ["status mismatch"]),
        (finished(1.0, lost_bytes=1), ["lost bytes"]),
        (replace(finished(1.0), breakdown_s={"wire": 0.9}), ["bad breakdown"]),
        (replace(finished(1.0), breakdown_s={"wire": 1.1, "idle": -0.1}), ["bad breakdown"]),
    ],
)
def test_each_offence_is_named(fast, offences):
    assert list(judge([(finished(1.0), fast)], random_loss=False).offences) == offences


@pytest.mark.parametrize(("factor", "offences"), [(1, []), (2, ["unwarned gap"])])
def test_under_random_loss_only_a_gap_between_means_offends(factor, offences):
    rng = random.Random(0)
    pairs = [(finished(rng.uniform(1, 3)), finished(factor * rng.uniform(1, 3))) for _ in range(47)]
    verdict = judge([(finished(1.0), finished(3.0)), *pairs], random_loss=True)
    assert list(verdict.offences) == offences and verdict.seeds > 1


@pytest.mark.parametrize(("later", "offences"), [(finished(1.0), []), (STALLED, ["status mismatch"])])
def test_under_random_loss_one_stall_is_chance_and_many_are_not(later, offences):
    pairs = [(STALLED, finished(1.0))] + [(later, finished(1.0))] * 11
    assert list(judge(pairs, random_loss=True).offences) == offences
