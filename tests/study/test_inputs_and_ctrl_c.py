"""A study reads its inputs once, and Ctrl-C keeps what has finished."""

import itertools
import json
import signal
from pathlib import Path

import pytest

import fabricsim as fs
from fabricsim.runtime import simulate
from fabricsim.runtime.serving.task import Task
from fabricsim.study import batch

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
