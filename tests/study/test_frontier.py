import json

import pytest
from pytest import approx

import fabricsim as fs
from fabricsim.api.study_views import Frontier
from fabricsim.results.frontier import Design

CHAT = {
    "name": "chat",
    "kind": "serving",
    "model": "llama-3.1-70b",
    "precision": "bf16",
    "requests": {"count": 4, "rate": "1/s", "prompt_tokens": 16, "output_tokens": 8},
}
SMALL = {"gpus": 4}


def test_the_front_keeps_what_nothing_beats():
    rates = [(100, 10), (90, 9), (50, 40), (50, 45), (10, 44), (5, 80)]
    found = Frontier("w", [Design("a", "tp1", 1, 1, user, gpu, 0, None, None) for user, gpu in rates], [], [])
    front = [(one.tokens_per_s_per_user, one.tokens_per_s_per_gpu) for one in found.front("a")]
    assert front == [(100, 10), (50, 45), (5, 80)]
    assert found.best(20)["a"].tokens_per_s_per_gpu == 45 and found.best(101) == {"a": None}


def test_designs_match_single_runs_and_layouts_that_do_not_fit_are_skipped(cli, write, tmp_path):
    options = ["--concurrency", "1,8", "--price", "sue-72=3.6", "--watts", 1000, "--set", "gpus=4", "--jobs", 1]
    out = cli("frontier", write("w.yaml", CHAT), "sue-72", "roce-256", *options, "--json", "--out", tmp_path)[1]
    found = fs.load(tmp_path)
    assert found.to_dict() == json.loads(out) and len(found.figures()) == 3
    # 140 GB of weights do not fit on one GPU of 80.
    assert any(reason.startswith("sue-72, tp1: ") for reason in found.skipped)
    design = next(one for one in found.designs if (one.topology, one.layout, one.concurrency) == ("sue-72", "tp4", 8))
    alone = fs.run("sue-72", CHAT, set=SMALL | {"parallel.tp": 4, "requests.concurrency": 8, "requests.count": 16})
    assert design.tokens_per_s_per_gpu == approx(16 * 8 / alone.time_s / 4)
    assert design.tokens_per_s_per_user == approx(1 / alone.sections["serving"]["tpot_s"]["mean"])
    gpu_seconds = 4 * alone.time_s / 128 * 1e6
    costs = {"cost_per_million_tokens": gpu_seconds * 0.001, "kwh_per_million_tokens": gpu_seconds / 3600}
    assert alone.cost(price=3.6, watts=1000) == approx(costs) == {name: getattr(design, name) for name in costs}
    assert found.front("roce-256")[0].cost_per_million_tokens is None


@pytest.mark.parametrize(
    ("workload", "keywords", "message"),
    [
        ("pair", {}, "kind: serving"),
        (CHAT, {"price": {"sue-27": 1}}, "did you mean 'sue-72'"),
        (CHAT, {"watts": "700 W"}, "without a unit"),
        (CHAT, {"layouts": [{"tp": 1}], "concurrency": [1]}, "no layout can serve"),
        (CHAT, {"layouts": [{"pt": 2}]}, "unknown key"),
    ],
)
def test_bad_frontiers_are_refused(workload, keywords, message):
    with pytest.raises(fs.InputError, match=message):
        fs.frontier(workload, ["sue-72"], set=SMALL, jobs=1, **keywords)


def test_a_serving_run_shows_its_figures_and_loads_again(tmp_path):
    result = fs.run("sue-72", CHAT, set=SMALL | {"parallel.tp": 4})
    assert f"{result.sections['serving']['tpot_s']['p99'] * 1e3:.2f}" in repr(result)
    assert result.plot("tpot").data[0].x[-1] == approx(result.sections["serving"]["tpot_s"]["max"] * 1e3)
    result.save(tmp_path)
    assert fs.load(tmp_path).table("requests").equals(result.table("requests"))
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert max(event["ts"] + event["dur"] for event in events if event["ph"] == "X") == approx(result.time_s * 1e6)


def test_a_strategy_written_in_a_notebook_reaches_the_workers():
    def asks(times):
        def strategy(task, context, tokens):
            for _ in range(times):
                context = yield task.answer(context, tokens)
            return context

        return strategy

    swept = fs.sweep("sue-72", CHAT, {"strategy": [asks(1), asks(3)]}, set=SMALL | {"parallel.tp": 4}, jobs=2)
    assert [run["serving"]["calls"] for run in swept.runs] == [4, 12]
