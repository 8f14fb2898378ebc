"""Loads, responses, and the limit on what a GPU has outstanding."""

import numpy as np
import pytest
from fabrics import engine_for, run_graph, time_ns, topology, traffic
from pytest import approx

import fabricsim as fs
from fabricsim.packet.graph import PULLED, MessageGraph

FOUR_PLANES = {"kind": "single-tier", "planes": 4}
SMALL = {"overhead": "32 B", "max_payload": "256 B"}


def limited(switch_ns, outstanding="32 KiB", framing=SMALL, faults=(), **fabric):
    switch = {"latency": f"{switch_ns} ns", "forwarding": "cut-through"}
    endpoint = {"latency": "50 ns", "access": "store", "outstanding": outstanding}
    return topology(2, faults, layout=FOUR_PLANES, switch=switch, endpoint=endpoint, framing=framing, **fabric)


def round_trip_ns(switch_ns):
    return 2 * (2 * 200 + switch_ns + 2 * 50)


def test_a_load_takes_a_round_trip_and_both_packets_time():
    system = topology(framing=SMALL | {"request": "16 B"}, endpoint={"latency": "50 ns"})
    # Each way has two links, on each of which the packet is sent whole.
    expected_ns = round_trip_ns(400) + 2 * (32 + 16) / 100 + 2 * (32 + 256) / 100
    assert time_ns(system, "pair", 256, direction="pull") == approx(expected_ns)


@pytest.mark.parametrize("switch_ns", [250, 1000, 3790, 8000])
@pytest.mark.parametrize(
    ("framing", "direction"),
    [(SMALL, "pull"), ("sue", "pull"), ("nvlink", "pull"), ("ualink", "push"), ("sue-t-delivery", "push")],
)
def test_littles_law(switch_ns, framing, direction):
    result = traffic(limited(switch_ns, framing=framing), "pair", 2**22, direction=direction)
    assert 2**22 / (result.time_s * 1e9) == approx(2**15 / round_trip_ns(switch_ns), rel=0.02)
    assert "endpoint.outstanding" in result.warnings[0]


def test_in_sue_t_s_operational_mode_the_ack_is_the_answer():
    result = traffic(limited(1000, framing="sue-t", transport="go-back-n"), "pair", 2**22)
    # With nothing to ride on, an ACK waits up to 100 ns.
    assert round_trip_ns(1000) <= 2**15 / 2**22 * result.time_s * 1e9 / 0.99 <= round_trip_ns(1000) + 150


@pytest.mark.parametrize("framing", [SMALL, "sue"])
def test_a_push_with_no_responses_does_not_feel_the_limit_or_the_latency(framing):
    near, far = (traffic(limited(ns, framing=framing, transport="go-back-n"), "pair", 2**22) for ns in (250, 8000))
    assert (far.time_s - near.time_s) * 1e9 == approx(8000 - 250, abs=5)
    assert not far.warnings


def test_the_limit_is_one_gpu_s_over_all_its_peers():
    system = limited(1000) | {"gpus": 5}
    assert time_ns(system, "incast", 2**20, direction="pull") == approx(
        4 * 2**20 / 2**15 * round_trip_ns(1000), rel=0.02
    )


@pytest.mark.parametrize("name", ["sue-72", "ualink-256", "nvlink-256"])
@pytest.mark.parametrize("latency", ["250 ns", "4 us"])
def test_show_gives_the_bytes_that_line_rate_needs(name, latency):
    changes = {"fabric.switch.latency": latency, "fabric.switch.buffer": "256 MB"}
    needed_bytes = fs.show(name, set=changes).to_dict()["fabric"]["line_rate_outstanding_bytes"]

    def pull(outstanding):
        pulled = {"size": "64 MiB", "direction": "pull", "fabric.endpoint.outstanding": outstanding}
        return fs.run(name, "pair", set=changes | pulled)

    free, enough, half = map(pull, (None, f"{needed_bytes} B", f"{needed_bytes // 2} B"))
    assert enough.time_s < 1.03 * free.time_s < half.time_s / 1.25
    assert ["outstanding" in " ".join(run.warnings) for run in (free, enough, half)] == [False, False, True]


@pytest.mark.parametrize(("name", "direction"), [("sue-72", "pull"), ("ualink-256", "push"), ("nvlink-256", "pull")])
def test_with_many_peers_and_planes_more_room_is_never_slower_and_enough_costs_little(name, direction):
    changes = {"gpus": 32, "size": "256 KiB", "direction": direction}
    needed_bytes = fs.show(name, set={"gpus": 32}).to_dict()["fabric"]["line_rate_outstanding_bytes"]
    limits = [*(f"{int(needed_bytes * share)} B" for share in (0.25, 0.5, 0.75, 1, 2, 8)), None]
    times_s = [
        fs.run(name, "all-to-all", set=changes | {"fabric.endpoint.outstanding": each}).time_s for each in limits
    ]
    assert (np.diff(times_s) < 0.03 * times_s[-1]).all()
    assert times_s[3] < 1.1 * times_s[-1]


def test_a_limit_that_does_not_bind_draws_no_warning():
    result = fs.run("ualink-256", "incast", set={"ranks": 16, "fabric.endpoint.outstanding": "128 KiB"})
    assert not any("outstanding" in warning for warning in result.warnings)


def test_a_frame_that_may_wait_gathers_the_room_that_comes_free():
    system = limited(1000, framing="sue-t-delivery")
    prompt, waiting = (traffic(system, "pair", 2**20, fabric__endpoint__pack_wait=wait).network for wait in (0, "1 us"))
    assert prompt.stores_per_frame < 3 < 12 < waiting.stores_per_frame


def test_reducing_in_the_switch_does_not_escape_the_limit():
    changes = {"fabric.switch.latency": "3770 ns", "fabric.endpoint.outstanding": "64 KiB"}
    found = fs.collective(
        "sue-72", ranks=8, sizes="64MiB", library="nccl-symmetric", algorithm="in-switch", set=changes
    ).to_dict()
    assert found["rows"][0]["time_s"] == approx(1024 / 0.778 * 4e-6, rel=0.01)
    assert "endpoint.outstanding" in found["warnings"][-2]


def share(framing, direction="push", **fabric):
    """With equal traffic both ways."""
    system = topology(framing=framing, endpoint={"access": "store", "store_size": "256 B"}, **fabric)
    return 100 * traffic(system, "all-to-all", 2**22, direction=direction).network.payload_share


@pytest.mark.parametrize("direction", ["push", "pull"])
def test_ualink_s_payload_shares_are_its_specification_s_and_reads_cost_what_writes_do(direction):
    no_flits = {"flit": "1 B", "flit_payload": "1 B"}
    full, usual, short = (share({"extends": f"ualink{end}"} | no_flits, direction) for end in ("-full", "", "-short"))
    assert (full, short) == approx((88.9, 95.2), abs=0.05)
    assert full + 2 < usual < short - 2


@pytest.mark.parametrize("transport", ["none", "go-back-n"])
@pytest.mark.parametrize(
    ("framing", "expected"), [("sue-t", [82.1, 92.8, 95.9]), ("sue-t-delivery", [64.7, 84.5, 89.6])]
)
def test_sue_t_s_payload_shares_in_both_modes(framing, expected, transport):
    found = [share({"extends": framing, "commands_per_packet": n}, transport=transport) for n in (1, 4, 16)]
    assert found == approx(expected, abs=0.3)


def test_nvlink_s_fitted_overhead_pays_for_a_load_once():
    assert share("nvlink", "pull") == approx(share("nvlink"), abs=0.05)


def test_an_ack_rides_on_reverse_traffic_and_goes_alone_without_any():
    acked = {"kind": "go-back-n", "ack_spacing": "4 KiB"}
    framing = {"overhead": "64 B", "max_payload": "4096 B", "ack_wait": "100 ns"}
    both, one = (traffic(topology(framing=framing, transport=acked), way, 2**22) for way in ("all-to-all", "pair"))
    # Those of the last path's worth of packets, about 21 each way, find nothing to ride on.
    assert 0 < both.network.wire_bytes - 2 * 1024 * 4160 < 2 * 25 * 64
    # An ACK that has waited stands for the two more that came meanwhile.
    assert one.network.wire_bytes - 1024 * 4160 == approx(1024 / 3 * 64, rel=0.01)


@pytest.mark.parametrize(("response", "is_blocked"), [("16 B", False), ("0 B", True)])
def test_answers_in_their_own_class_pass_a_queue_of_stores(response, is_blocked):
    engine = engine_for(topology(4, framing=SMALL | {"response": response}, flow_control="credit"))
    graph = MessageGraph()
    start, later, stored, loaded = graph.gates(4, [0, 20_000_000, 0, 0])
    graph.send([1, 2], 0, 2**22, start, stored)
    graph.send(3, 0, 256, later, loaded, kind=PULLED)
    load_ns = run_graph(engine, graph, [stored, loaded])[1][1] - 20_000
    # By then 20 us of stores wait at the switch for GPU 0.
    assert load_ns > 18_000 if is_blocked else load_ns < 1800


@pytest.mark.parametrize(("framing", "direction"), [("sue", "pull"), ("sue-t-delivery", "push"), ("sue-t", "push")])
def test_a_plane_that_dies_takes_no_room_with_it(framing, direction):
    dies = [{"at": "20 us", "plane": 1, "detection": "1 us"}]
    healthy, struck = (
        traffic(
            limited(1000, framing=framing, faults=faults, transport="go-back-n"), "pair", 2**22, direction=direction
        )
        for faults in ([], dies)
    )
    assert struck.network.delivered_bytes == 2**22
    assert struck.time_s == approx(healthy.time_s, rel=0.03)


def test_a_limit_below_one_store_is_refused():
    with pytest.raises(fs.InputError, match=r"endpoint.outstanding: 64 B cannot hold one packet; give at least 128 B"):
        traffic(limited(250, "64 B"))


def test_a_buffer_too_small_for_two_classes_still_runs():
    system = topology(framing="sue", flow_control="credit", switch={"buffer": "9000 B"})
    assert np.any(["no room for a class of answers" in each for each in traffic(system).warnings])
