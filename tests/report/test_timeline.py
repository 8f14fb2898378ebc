import json
from dataclasses import replace

import pytest
from pytest import approx
from study_cases import plain

import fabricsim as fs
from fabricsim.report import timeline


def tracks_of(result):
    """The process's title, and each track's slices as name, start and end in microseconds."""
    events = json.loads(timeline.as_trace_events([result]))["traceEvents"]
    titles = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {title: [] for title in titles.values()}
    assert len(tracks) == len(titles), "a stream overlaps itself"
    for event in (event for event in events if event["ph"] == "X"):
        tracks[titles[event["tid"]]].append((event["name"], event["ts"], event["ts"] + event["dur"]))
    return events[0]["args"]["name"], tracks


@pytest.fixture
def replayed(write):
    """Rank r runs two kernels of r + 1 microseconds on stream 0, and one of 10 on stream 1."""

    def program(rank):
        short = {"kind": "kernel", "name": "short", "time_ns": 1000 * (rank + 1)}
        long = {"kind": "kernel", "name": "long", "time_ns": 10_000, "stream": 1}
        return {"ranks": [rank], "blocks": [{"ops": [short, long, short]}]}

    trace = write("t.trace.json", {"format": 1, "ranks": 4, "programs": [program(rank) for rank in range(4)]})
    return fs.run(plain(), {"name": "t", "kind": "replay", "trace": trace, "timeline_ranks": "3,1"})


def test_each_chosen_rank_has_its_own_streams(replayed):
    assert list(tracks_of(replayed)[1].items()) == [
        ("rank 1: stream 0", [("short", 0, 2), ("short", 2, 4)]),
        ("rank 1: stream 1", [("long", 0, 10)]),
        ("rank 3: stream 0", [("short", 0, 4), ("short", 4, 8)]),
        ("rank 3: stream 1", [("long", 0, 10)]),
    ]


def test_a_long_timeline_is_cut_in_time_and_not_by_rank(replayed, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SLICES", 4)
    title, tracks = tracks_of(replayed)
    assert title.endswith("(the first 4 of 6)") and [len(track) for track in tracks.values()] == [1] * 4


def test_a_first_release_timeline_has_no_ranks(replayed):
    table = {name: column[:3] for name, column in replayed.tables["timeline"].items() if name != "rank"}
    assert set(tracks_of(replace(replayed, tables={"timeline": table}))[1]) == {"stream 0", "stream 1"}


def test_serving_shows_ranks_and_the_outage_beside_the_steps(monkeypatch):
    outage = {"faults": [{"plane": 0, "at": "60 ms", "duration": "200 ms", "detection": "200 ms"}]}
    topology = plain(layout={"kind": "single-tier", "planes": 2}, transport="go-back-n") | outage
    requests = {"count": 1, "prompt_tokens": 8, "output_tokens": 12}
    chat = {"kind": "serving", "model": "llama-3.1-8b", "parallel": {"tp": 2}, "requests": requests}
    result = fs.run(topology, chat | {"timeline_ranks": "0,1"})
    title, tracks = tracks_of(result)
    assert list(tracks)[:2] == ["replica 0", "worst gaps of replica 0"] and "(" not in title
    cause, start_us, end_us = tracks["worst gaps of replica 0"][0]
    assert (cause, end_us - start_us) == ("fault", approx(200e3, rel=0.05))
    for rank in (0, 1):
        ops = tracks[f"rank {rank}: compute"]
        # In each step, two for each of 32 layers and one for the embedding.
        assert sum(name == "all_reduce" for name, *_ in ops) == 12 * 65
        assert ops[-1][2] == approx(tracks["replica 0"][-1][2], rel=1e-3)
    monkeypatch.setattr(timeline, "MAX_SLICES", 100)
    title, cut = tracks_of(result)
    assert "(ranks until " in title and cut["replica 0"] == tracks["replica 0"]
