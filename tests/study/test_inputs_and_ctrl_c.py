"""A study reads its inputs once, and Ctrl-C keeps what has finished."""

import itertools
import json
import signal
from pathlib import Path

import pytest
from mixes import PLAIN, TINY, chat, job, mix, traffic
from study_cases import LATENCY, PAIR, plain

import fabricsim as fs
from fabricsim.runtime import simulate
from fabricsim.runtime.serving.task import Task
from fabricsim.study import batch
from fabricsim.study.availability import study as availability

TOPOLOGY = {"gpus": 2, "fabric": {"link": {"rate": "8 Gb/s"}}}
CHAT = {"kind": "serving", "model": "llama-3.1-8b", "parallel": {"tp": 2}}
CHAT |= {"requests": {"count": 50, "concurrency": 1, "prompt_tokens": 8, "output_tokens": 2}}


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A job in the background starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.fixture
def before_call(monkeypatch):
    def arrange(owner, name, number, act):
        original, calls = getattr(owner, name), itertools.count(1)

        def wrapped(*arguments):
            if next(calls) == number:
                act()
            return original(*arguments)

        monkeypatch.setattr(owner, name, wrapped)

    return arrange


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep_reads_its_files_as_they_were_at_the_start(write, tmp_path, before_call, jobs):
    def flows(size):
        return write("flows.csv", f"src,dst,bytes\n0,1,{size}\n")

    def payloads():
        found = fs.sweep(TOPOLOGY, workload, {"fabric.link.latency": ["1 us", "2 us"]}, jobs=jobs, out=tmp_path / "out")
        return [run["network"]["payload_bytes"] for run in found.runs]

    workload = {"kind": "traffic", "file": flows(1000)}
    before_call(batch, "run_locally", 1, lambda: flows(5000))
    assert payloads() == [1000, 1000]
    if jobs == 1:
        assert payloads() == [5000, 5000]


def test_a_search_and_a_comparison_do_too(write, before_call):
    def flows(size):
        return write("flows.csv", f"src,dst,bytes\n0,1,{size}\n")

    def search():
        return fs.break_even(workload, write("t.yaml", TOPOLOGY), TOPOLOGY, "fabric.link.rate").value

    workload = {"kind": "traffic", "file": flows(1000)}
    undisturbed = search()
    before_call(simulate, "_simulate", 3, lambda: write("t.yaml", TOPOLOGY | {"gpus": 0}))
    assert search() == undisturbed
    before_call(simulate, "_simulate", 2, lambda: flows(5000))
    assert [run.network.payload_bytes for run in fs.compare(workload, [TOPOLOGY] * 2).runs] == [1000, 1000]


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_ctrl_c_keeps_the_requests_that_finished(cli, write, tmp_path, before_call, fidelity):
    before_call(Task, "answer", 4, ctrl_c)
    options = "--set", "gpus=2", "--fidelity", fidelity, "--json", "--out", tmp_path / "out"
    status, out, err = cli("run", "hgx-h100", write("w.yaml", CHAT), *options)
    saved = fs.load(tmp_path / "out")
    assert status == 130 and "interrupted" in err
    assert json.loads(out)["partial"] is saved.partial is True
    assert any("3 of 50 requests" in warning for warning in saved.warnings)
    whole = fs.run("hgx-h100", CHAT, set={"gpus": 2, "requests.count": 3}, fidelity=fidelity)
    assert saved.time_s == pytest.approx(whole.time_s, rel=0.01) and not whole.partial
    assert list(saved.table("requests")["status"]) == ["completed"] * 3


def test_a_step_under_way_is_not_idle_time(before_call):
    before_call(Task, "answer", 8, ctrl_c)
    with pytest.raises(KeyboardInterrupt) as stop:
        fs.run("hgx-h100", CHAT, set={"requests.concurrency": 4, "parallel.replicas": 3, "engine": "ideal"})
    so_far = stop.value.result
    assert sum(so_far.breakdown_s.values()) == pytest.approx(so_far.time_s)
    assert so_far.breakdown_s["idle"] < 0.05 * so_far.time_s


def test_ctrl_c_before_any_result_says_so(cli, write, tmp_path, before_call):
    before_call(Task, "answer", 1, ctrl_c)
    status, out, err = cli("run", "hgx-h100", write("w.yaml", CHAT), "--out", tmp_path / "out")
    assert (status, out) == (130, "") and "interrupted before there was a result" in err


def test_ctrl_c_keeps_a_sweeps_points_and_a_rerun_completes_it(cli, tmp_path, before_call):
    command = "sweep", "sue-72", "pair", "--vary", "size=1KiB,bad,2KiB,3KiB", "--jobs", 1, "--out", tmp_path
    before_call(simulate, "_simulate", 3, ctrl_c)
    assert cli(*command)[0] == 130
    saved = fs.load(tmp_path)
    assert saved.partial and [point.set["size"] for point in saved.points if point.result] == ["1KiB", "2KiB"]
    status, _, err = cli(*command)
    assert status == 0 and "2 of 3 runs are already" in err and not fs.load(tmp_path).partial


def test_a_partial_result_never_replaces_a_whole_one(tmp_path, before_call):
    whole = fs.compare("pair", [TOPOLOGY] * 3)
    whole.save(tmp_path)
    before_call(simulate, "_simulate", 3, ctrl_c)
    with pytest.raises(KeyboardInterrupt) as stop:
        fs.compare("pair", [TOPOLOGY] * 3)
    assert stop.value.result.save(tmp_path) == Path(tmp_path, "partial", "report.html")
    saved = fs.load(tmp_path / "partial")
    assert (len(fs.load(tmp_path).runs), len(saved.runs), saved.partial) == (3, 2, True)
    whole.save(tmp_path)
    assert not (tmp_path / "partial").exists()


def so_far(study, folder):
    """What a study that is interrupted carries, as it loads again."""
    with pytest.raises(KeyboardInterrupt) as stop:
        study()
    (path := folder / "result.json").write_text(json.dumps(stop.value.result.to_dict()))
    saved = fs.load(path)
    assert saved.partial and "partial: interrupted" in repr(saved)
    return saved


def test_ctrl_c_keeps_a_frontiers_designs(tmp_path, before_call):
    before_call(simulate, "_simulate", 3, ctrl_c)
    keys = {"layouts": [{"tp": 1}], "concurrency": [1, 2, 3], "jobs": 1}
    found = so_far(lambda: fs.frontier(CHAT, "hgx-h100", **keys), tmp_path)
    assert [design.concurrency for design in found.designs] == [1, 2]


def test_ctrl_c_keeps_the_orders_of_an_explanation_that_are_whole(tmp_path, before_call):
    before_call(simulate, "_simulate", 4, ctrl_c)
    slower = plain("slower", switch={"latency": "750 ns"}, endpoint={"latency": "200 ns"})
    found = so_far(lambda: fs.explain(PAIR, plain(), slower, jobs=1), tmp_path)
    assert found.shares == pytest.approx({"endpoint": 200e-9, "switch latency": 500e-9})


def test_ctrl_c_keeps_the_inputs_that_were_moved_both_ways(tmp_path, before_call):
    before_call(simulate, "_simulate", 6, ctrl_c)
    guessed = plain("guessed") | {"sources": dict.fromkeys([LATENCY, "fabric.endpoint.latency"], "assumed: a guess")}
    found = so_far(lambda: fs.sensitivity(PAIR, guessed, plain(), "50%", jobs=1), tmp_path)
    assert len(found.inputs) == 1 and found.verdict.endswith("that was tried")


def test_ctrl_c_keeps_a_searchs_last_matching_value(tmp_path, before_call):
    """5% is 44 ns more. The search tries 100 and 300 ns, then half a percent under 294, and is then stopped."""
    before_call(simulate, "_simulate", 5, ctrl_c)
    found = so_far(lambda: fs.break_even(PAIR, plain(), plain(), LATENCY, between=["100 ns", "300 ns"]), tmp_path)
    assert (found.value, len(found.probes)) == ("293 ns", 3)


@pytest.mark.parametrize(("walks", "seeds"), [(2, 2), (4, 3)])
def test_ctrl_c_keeps_availabilitys_topologies_or_else_its_seeds(write, tmp_path, before_call, walks, seeds):
    before_call(availability, "walk", walks, ctrl_c)
    pod = TOPOLOGY | {"failures": [{"of": "gpu", "mtbf": "9 h", "duration": "1 h"}]}
    workload = chat(write("tiny.yaml", TINY), parallel={"tp": 1})
    found = so_far(lambda: fs.availability([pod, pod], workload, "100 h", seeds=3), tmp_path)
    assert (len(found.fabrics), found.seeds, found.inputs["seeds"]) == (1, seeds, seeds)


def test_ctrl_c_keeps_the_finished_jobs_and_requests_of_a_mix(write, tmp_path, before_call):
    before_call(Task, "answer", 3, ctrl_c)
    served = chat(write("tiny.yaml", TINY), requests={"concurrency": 1})
    jobs = job("bytes", traffic("pair", "1 kB", ranks=2), "0-1"), job("chat", served, "2-3")
    found = so_far(lambda: fs.run(PLAIN, mix(*jobs, job("later", served, "4-5"))), tmp_path)
    assert list(found.jobs) == ["bytes", "chat"] and found.jobs["chat"].sections["serving"]["completed"] == 2


def test_ctrl_c_keeps_the_rows_of_a_serving_table(write, tmp_path, before_call):
    before_call(simulate, "_simulate", 2, ctrl_c)
    table = write("t.csv", "system,model,isl,osl,concurrency,tpot_ms\n" + "hgx-h100,llama-3.1-8b,8,4,1,7\n" * 2)
    assert len(so_far(lambda: fs.validate(table), tmp_path).rows) == 1
