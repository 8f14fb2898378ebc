import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from study_cases import LATENCY, PAIR, pair_s, plain

import fabricsim as fs
from fabricsim.cli.studies import split_values
from fabricsim.study.jobs import RunJob

LOSSY = plain(link={"rate": "100 Gb/s", "frame_loss": 0.05}, link_retry=True)


@pytest.fixture
def ran(monkeypatch):
    """The jobs that run in this process."""
    jobs, run = [], RunJob.run
    monkeypatch.setattr(RunJob, "run", lambda job: jobs.append(job) or run(job))
    return jobs


def test_every_combination_of_keys_from_both_files():
    vary = {LATENCY: ["250 ns", "1 us"], "size": ["4 KiB", "1 KiB"]}
    frame = fs.sweep(plain(), PAIR, vary, jobs=1).to_frame()
    assert list(frame[LATENCY]) == ["250 ns", "250 ns", "1 us", "1 us"]
    assert list(frame[LATENCY + "_s"]) == [250e-9, 250e-9, 1e-6, 1e-6]
    assert list(frame["size_bytes"]) == list(frame["network.delivered_bytes"]) == [4096, 1024] * 2
    assert list(frame["time_s"][::2]) == approx([pair_s(250), pair_s(1000)])


def test_listed_points_numpy_values_and_whole_files():
    slow = plain("slow", switch={"latency": "2 us"})
    found = fs.sweep(plain(), PAIR, [{"topology": slow}, {"gpus": np.int64(3), LATENCY: "1 us"}], jobs=1)
    assert [run["time_s"] for run in found.runs] == approx([pair_s(2000), pair_s(1000)])
    assert json.loads(json.dumps(found.to_dict()))["points"][1]["set"] == {"gpus": 3, LATENCY: "1 us"}
    assert len(found.plot().data) >= 1


def test_a_varied_key_wins_over_a_fixed_one():
    fixed = {LATENCY: "9 us", "fabric.switch": {"latency": "8 us"}}
    assert fs.sweep(plain(), PAIR, {LATENCY: ["1 us"]}, set=fixed).runs[0]["time_s"] == approx(pair_s(1000))


def test_seeds_give_students_interval():
    found = fs.sweep(LOSSY, PAIR, {"size": ["1 MiB"]}, seed=10, seeds=4, jobs=1)
    times_s = [fs.run(LOSSY, PAIR, set={"size": "1 MiB"}, seed=seed).time_s for seed in range(10, 14)]
    assert list(found.to_frame()["time_s"]) == times_s and len(set(times_s)) > 1
    row = found.summary().iloc[0]
    assert row["time_s"] == approx(np.mean(times_s))
    assert row["time_s.ci95"] == approx(3.1824 * np.std(times_s, ddof=1) / 2, rel=1e-4)


def test_processes_give_the_serial_numbers():
    serial, parallel = (fs.sweep(LOSSY, PAIR, {"size": ["64 KiB", "1 MiB"]}, seeds=2, jobs=jobs) for jobs in (1, 2))
    assert parallel.to_dict() == serial.to_dict()


def test_failed_points_are_recorded_and_the_rest_go_on(cli, write, tmp_path):
    topology, workload = write("t.yaml", plain(transport="none")), write("w.yaml", PAIR)
    vary = ["--vary", "fabric.link.frame_loss=1,7,0"]
    status, out, _ = cli("sweep", topology, workload, *vary, "--jobs", 1, "--json", "--out", tmp_path / "out")
    stalled, refused, done = json.loads(out)["points"]
    assert status == 0 and done["set"] == {"fabric.link.frame_loss": 0}
    assert done["result"]["time_s"] == approx(pair_s())
    assert stalled["result"] is None and "gpu0" in stalled["error"]
    assert refused["error"].startswith("--vary: fabric.link.frame_loss")
    for frame in pd.read_csv(tmp_path / "out/sweep.csv"), pd.read_parquet(tmp_path / "out/sweep.parquet"):
        assert list(frame["time_s"].isna()) == [True, True, False]
        assert frame["error"][1].endswith(refused["error"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--vary", "fabric.swich.latency=1us,2us"], 2, "did you mean 'switch'"),
        (["--vary", f"{LATENCY}=250,500"], 2, "has no unit"),
        (["--vary", f"{LATENCY}=,"], 2, "one value or more"),
        (["--vary", LATENCY], 2, "KEY=VALUE"),
        (["--vary", "gpus=2", "--vary", "gpus=3"], 2, "twice"),
        (["--vary", "gpus=2", "--jobs", 0], 2, "--jobs"),
        (["--vary", "gpus=2", "--seeds", 0], 2, "--seeds"),
        (["--vary", "gpus=2", "--seeds", 10**9], 2, "limit"),
        (["--vary", "fabric.link.frame_loss=1"], 3, "gpu0"),
    ],
)
def test_a_sweep_with_no_good_point_is_an_error(cli, write, arguments, status, message):
    found = cli("sweep", write("t.yaml", plain(transport="none")), write("w.yaml", PAIR), *arguments)
    assert found[:2] == (status, "") and message in found[2]


def test_values_split_outside_brackets():
    assert split_values("1e-9, 250ns,{kind: pfc, xon: 1 kB},[a, b],true,NaN") == [
        *(1e-9, "250ns", "{kind: pfc, xon: 1 kB}", "[a, b]", True, "NaN")
    ]


def test_a_rerun_does_only_what_is_new_or_damaged(tmp_path, ran):
    first = fs.sweep(plain(), PAIR, {LATENCY: ["1 us", "2 us"]}, jobs=1, out=tmp_path)
    fs.sweep(plain(), PAIR, {LATENCY: ["2000 ns", "3 us", "1 us"]}, jobs=1, out=tmp_path)
    assert [job.scenario.topology.fabric.switch.latency_ps for job in ran] == [10**6, 2 * 10**6, 3 * 10**6]
    for path in (tmp_path / "points").iterdir():
        path.write_text(path.read_text()[:40])
    assert fs.sweep(plain(), PAIR, {LATENCY: ["1 us", "2 us"]}, jobs=1, out=tmp_path).to_dict() == first.to_dict()
    assert len(ran) == 5


def test_an_edited_file_is_not_answered_from_the_folder(tmp_path, write):
    def delivered(size):
        workload = {"kind": "traffic", "file": write("flows.csv", f"src,dst,size\n0,1,{size} B\n")}
        return fs.sweep(plain(), workload, {"gpus": [2]}, out=tmp_path / "out").runs[0]["network"]["delivered_bytes"]

    assert [delivered(1000), delivered(2000)] == [1000, 2000]


def test_lines_and_contours_hold_the_points():
    vary = {LATENCY: ["1 us", "250 ns"], "fabric.link.rate": ["100 Gb/s", "400 Gb/s"]}
    found = fs.sweep(plain(), PAIR, vary, jobs=1)
    expected_us = [[pair_s(ns, gbps=gbps) * 1e6 for ns in (250, 1000)] for gbps in (100, 400)]
    assert np.array([line.y for line in found.plot().data]) == approx(np.array(expected_us))
    assert np.array(found.contour().data[0].z) == approx(np.array(expected_us))
    assert found.plot().layout.yaxis.title.text == "time (us)"
    with pytest.raises(fs.InputError, match="did you mean 'time_s'"):
        found.plot("time")
