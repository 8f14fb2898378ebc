"""Failures at rates and from recorded traces."""

import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from fabrics import topology, traffic
from pytest import approx

import fabricsim as fs
from fabricsim.spec.scenario import load_system
from fabricsim.topology.failures import Failures
from fabricsim.topology.fault_traces import Row, read_fault_trace
from fabricsim.topology.reach import Reach, Strike
from fabricsim.topology.wiring import Wiring

DAY_S = 86400
# Each of two planes has 8 links to GPUs, 8 uplinks, 2 leaves and 2 spines.
TIERS = {"kind": "leaf-spine", "gpus_per_leaf": 4, "spines": 2, "links_per_spine": 2, "planes": 2}
TIERS |= {"uplink": {"medium": "optical"}}
RECORD = """server,start_day,end_day,level,class,description
1,1.5,2,Hardware Failure,GPU,GPU xid Error
0,3,3.25,Hardware Failure,Parameter Plane Cable,Link Down
1,4,10,Hardware Failure,Power Supply,Redundancy Lost
"""


def failures(*entries, gpus=8, **fabric):
    return Failures(Wiring(load_system(topology(gpus, **fabric) | {"failures": list(entries)})))


def daily(of, **keys):
    return {"of": of, "mtbf": "1 d", "duration": "1 s"} | keys


@pytest.mark.parametrize(
    ("entry", "parts"),
    [
        (daily("link"), 32),
        (daily("link", medium="optical"), 16),
        (daily("switch"), 8),
        (daily("gpu"), 8),
        (daily("gpu", together=4), 2),
    ],
)
def test_each_part_fails_once_in_its_mtbf(entry, parts):
    counts = Counter(event.part for event in failures(entry, layout=TIERS).draw(0, 1000 * DAY_S))
    assert len(counts) == parts
    assert list(counts.values()) == approx([1000] * parts, abs=4 * math.sqrt(1000))


def test_every_cable_is_a_fault_of_its_own():
    drawn, wiring = failures(daily("link"), layout=TIERS), Wiring(load_system(topology(8, layout=TIERS)))
    parts = {event.part for event in drawn.draw(0, 100 * DAY_S)}
    links = np.concatenate([wiring.links_of(fault) for part in parts for fault in drawn.faults(part)])
    assert sorted(links) == list(range(wiring.links))


def test_durations_have_the_mean_and_spread_given():
    events = failures(daily("gpu", duration="10 s", cv=0.5)).draw(0, 2000 * DAY_S)
    lengths_s = np.array([event.end_s - event.start_s for event in events])
    assert (lengths_s.mean(), lengths_s.std()) == approx((10, 5), rel=0.03)


def test_a_longer_period_or_other_parts_change_no_gpu_s_failures():
    def of_gpus(drawn, days):
        events = [each for each in drawn.draw(7, days * DAY_S) if each.part.source.of == "gpu"]
        return [(each.start_s, each.part.number) for each in events if each.start_s < 50 * DAY_S]

    assert of_gpus(failures(daily("gpu")), 50) == of_gpus(failures(daily("link"), daily("gpu"), layout=TIERS), 99) != []


def test_a_run_meets_the_failures_of_its_own_time_however_long_they_make_it():
    flap = {"of": "link", "mtbf": "100 us", "duration": "50 us", "detection": "1 us"}
    system = topology(2, transport="go-back-n") | {"failures": [flap]}
    healthy, struck = (traffic(each, "pair", 2**27) for each in (topology(2), system))
    # Both links must be up, and each is for two thirds of the time.
    assert struck.time_s == approx(healthy.time_s * 9 / 4, rel=0.25)
    assert struck.sections["events"]["link"] == len(failures(flap, gpus=2).draw(0, struck.time_s)) > 10


def test_failures_that_do_not_come_change_nothing():
    rare = traffic(topology(2) | {"failures": [daily("gpu")]}).to_dict()
    plain = traffic(topology(2)).to_dict()
    assert rare.pop("events") == {"link": 0, "switch": 0, "gpu": 0} and rare | {"inputs": plain["inputs"]} == plain


def test_a_pod_s_own_trace_is_replayed_as_it_is(write):
    events = failures({"file": write("faults.csv", RECORD), "together": 4}).draw(0, 10 * DAY_S)
    assert [(each.start_s / DAY_S, each.end_s / DAY_S) for each in events] == [(1.5, 2), (3, 3.25), (4, 10)]
    gpu, link, server = (each.part for each in events)
    assert (gpu.source.gpus, gpu.number // 4, link.source.of, server.source.gpus, server.number) == (1, 1, "link", 4, 4)


def test_a_trace_starts_where_it_is_told_to_with_what_is_down_then(write):
    (event,) = failures({"file": write("faults.csv", RECORD), "together": 4, "start": "5 d"}).draw(0, DAY_S)
    assert event[:2] == (0, 5 * DAY_S)


@pytest.mark.parametrize("gpus", [8, 64])
def test_a_pod_of_another_size_fails_as_often_for_each_server(write, gpus):
    drawn = failures({"file": write("faults.csv", RECORD), "servers": 4}, gpus=gpus)
    counts = [sum(each.start_s > 0 for each in drawn.draw(seed, 25 * DAY_S)) for seed in range(500)]
    assert np.mean(counts) == approx(gpus / 8 * 2.5 * 3 / 4, rel=0.15)


def test_a_trace_lies_beside_its_topology_and_failures_can_be_borrowed(write):
    write("pods/faults.csv", RECORD)
    first = write("pods/first.yaml", topology(16) | {"failures": "faults.csv"})
    borrowed = load_system(topology(16), {"failures": first}).topology.failures
    assert [each.file for each in borrowed] == [Path(first).with_name("faults.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "Server;Start (h);End (h);Class\n0;0;1,5;GPU\n1;2;;Fan\n",
        "node,start,duration,of\na01,0,90 min,GPU\nb07,2 h,,server\n",
        "host,start time,end time,description\nx,2025-03-01 10:00,2025-03-01T11:30,GPU lost\ny,2025-03-01 12:00,,\n",
    ],
)
def test_traces_as_people_keep_them(write, text):
    assert read_fault_trace(Path(write("t.csv", text))).rows == [
        Row(0, 0, 5400, "gpu"),
        Row(1, 7200, math.inf, "server"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("server,end_day\n0,1\n", "no column 'start'"),
        ("server,start_day\n0,1\n", "no column 'end'"),
        ("server,start_day,end_day\n", "has no faults"),
        ("server,start_day,end_day\n0,2,1\n", r"t.csv:2: end_day: is before the start"),
        ("server,start,end\n0,1,2\n", "start: 1 has no unit"),
        ("server,start_day,end_day\n0,soon,2\n", "start_day: 'soon' is not a number"),
        ("server,start_day,end_day\n0,-1,2\n", "start_day: '-1' is out of range"),
        ("server,start_day,end_day\n-1,1,2\n", "server: '-1' is out of range"),
        ("server,start,end\n0,2025-03-01,3 h\n", "both as dates, or both as times"),
        ("server,start_day,end_day,of\n0,1,2,lnk\n", "of: 'lnk' is not a choice; did you mean 'link'"),
    ],
)
def test_a_bad_trace_names_its_line_and_fix(write, text, message):
    with pytest.raises(fs.InputError, match=message):
        read_fault_trace(Path(write("t.csv", text)))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"mtbf": "1 h"}, "failures.0.of: missing"),
        ({"of": "gpu", "duration": "1 h"}, "failures.0.mtbf: missing"),
        ({"of": "gpu", "mtbf": "1 h"}, "failures.0.duration: missing"),
        (daily("gpu", mtbf=3000), "failures.0.mtbf: 3000 has no unit; write it as in '3000 h'"),
        (daily("gpu", mtbf=0), "failures.0.mtbf: must be greater than 0"),
        (daily("links"), "did you mean 'link'"),
        (daily("gpu", medium="optical"), "failures.0.medium: does not apply to a GPU"),
        (daily("link", rate="1 Gb/s"), "how often it fails is `mtbf`"),
        (daily("link", network="scale_out"), "failures.0.network: there is one domain"),
        (daily("link", servers=3), "goes with the `file`"),
        ({"file": "absent.csv"}, "failures.0.file: no such file"),
        (daily("link", mtbf="1 ps"), "more than 1,000 fall within this run"),
    ],
)
def test_a_bad_entry_names_its_key_and_fix(entry, message):
    with pytest.raises(fs.InputError, match=message):
        traffic(topology(2) | {"failures": [entry]})


@pytest.mark.skipif("FABRICSIM_DATA" not in os.environ, reason="needs the folder of public measurements")
def test_the_infinitehbd_trace_reads_as_it_is():
    trace = read_fault_trace(Path(os.environ["FABRICSIM_DATA"], "supplement/faults.csv"))
    parts = Counter(row.part for row in trace.rows)
    # 40 links down, 3 cables taken offline and 1 optical module.
    assert (len(trace.rows), parts["link"], parts["gpu"], round(trace.length_s / DAY_S)) == (584, 44, 158, 349)


@pytest.mark.parametrize(
    ("faults", "cut_off"),
    [
        ([{"node": "gpu1", "plane": 0}], set()),
        ([{"node": "gpu1"}], {1}),
        # Each still reaches the others, but not in the same plane.
        ([{"node": "gpu1", "plane": 0}, {"node": "gpu2", "plane": 1}], {1}),
        ([{"node": "spine0"}], set()),
        ([{"node": "spine0"}, {"node": "spine1"}], {4, 5, 6, 7}),
    ],
)
def test_who_is_cut_off(faults, cut_off):
    wiring = Wiring(load_system(topology(8, faults, layout=TIERS)))
    damage = Reach(wiring).under(Strike.of(wiring, [fault]) for fault in wiring.topology.faults)
    assert damage.cut_off(range(8)) == cut_off and not damage.cut_off(range(4, 8))


@pytest.mark.parametrize(("gpus", "cables"), [((0,), 0), ((0, 3), 2), ((0, 4), 2 + 8)])
def test_the_links_that_a_group_uses(gpus, cables):
    assert Reach(Wiring(load_system(topology(8, layout=TIERS)))).links_used(gpus)[0].sum() == 2 * cables
