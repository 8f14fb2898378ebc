"""Frames that take what waits, and the rates of a port, a receiver and a switch's adders."""

import pytest
from fabrics import time_ns, topology, traffic
from pytest import approx

import fabricsim as fs

STORES = {"access": "store", "store_size": "256 B"}
PACKED = {"overhead": "64 B", "max_payload": "4096 B", "commands_per_packet": 16}


def stores_per_frame(system, pattern="pair", size_bytes=2**20, **changes):
    return traffic(system, pattern, size_bytes, **changes).to_dict()["network"]["stores_per_frame"]


def flows(write, system, rows):
    text = "src,dst,size,start\n" + "".join(f"0,1,{size} B,{start} ns\n" for size, start in rows)
    return fs.run(system, {"kind": "traffic", "file": write("flows.csv", text)})


def test_stores_a_frame_rise_with_load_as_in_the_published_model_of_sue_t():
    """That model holds 64 frames of up to 8 stores, answered in 0.53 us, and its rates count 16 B of command."""
    system = topology(
        link={"latency": "80 ns"},
        switch={"latency": "50 ns"},
        endpoint=STORES,
        framing={"extends": "sue-t", "commands_per_packet": 8},
        transport={"kind": "go-back-n", "window_packets": 64, "ack_spacing": "256 B"},
    )
    found = [stores_per_frame(system, issue_rate=f"{rate * 256 / 272} Gb/s") for rate in (200, 400, 600, 800)]
    assert found == approx([1.0, 1.6, 2.5, 6.6], rel=0.15)


@pytest.mark.parametrize("train", [0, "4 KiB"])
@pytest.mark.parametrize(("offered_Gbps", "expected"), [(400, 1), (711.1, 2), (752.9, 4), (1600, 16)])
def test_frames_grow_until_the_port_keeps_up(offered_Gbps, expected, train):
    """n stores of 256 B behind 64 B of headers carry 800 x 4n / (4n + 1) Gb/s."""
    system = topology(endpoint=STORES | {"train": train}, framing=PACKED)
    result = traffic(system, "pair", 2**24, issue_rate=f"{offered_Gbps} Gb/s")
    assert result.network.stores_per_frame == approx(expected, rel=0.03)
    assert result.time_s == approx(2**24 * 8e-9 / min(offered_Gbps, 800 * 64 / 65) + 800e-9, rel=0.002)


def test_the_same_stores_pack_less_over_more_peers_and_planes():
    def found(peers, planes):
        system = topology(peers + 1, layout={"kind": "single-tier", "planes": planes}, endpoint=STORES, framing=PACKED)
        return stores_per_frame(system, "all-to-all", 32 * 256 // peers)

    assert [found(peers, 2) for peers in (1, 2, 8, 16)] == [16, 8, 2, 1]
    assert [found(4, planes) for planes in (1, 4, 8)] == [8, 2, 1]


def test_a_token_over_18_planes_leaves_about_three_stores_on_each():
    assert fs.run("sue-72", "pair", set={"size": "7392 B"}).network.stores_per_frame == approx(58 / 18)


def test_where_nothing_is_packed_a_frame_has_one_store():
    assert stores_per_frame(topology(endpoint=STORES, framing="nvlink")) == 1


def test_a_frame_takes_stores_of_several_messages(write):
    result = flows(write, topology(endpoint=STORES, framing=PACKED), [(256, 0)] * 32)
    assert (result.network.stores_per_frame, result.network.wire_bytes) == (16, 2 * (64 + 4096))


@pytest.mark.parametrize(("wait", "expected", "first_ns"), [(0, 1, 0), ("35 ns", 4, 35), ("10 us", 16, 150)])
def test_the_timer_trades_latency_for_full_frames(write, wait, expected, first_ns):
    system = topology(endpoint=STORES | {"pack_wait": wait}, framing=PACKED)
    result = flows(write, system, [(256, 10 * number) for number in range(64)])
    assert result.network.stores_per_frame == expected
    frame_ns = (64 + 256 * expected) / 100
    assert result.table("messages")["completion_s"][0] * 1e9 == approx(first_ns + 800 + 2 * frame_ns)


def test_a_port_sends_no_more_packets_than_its_rate_allows():
    system = topology(endpoint=STORES | {"packet_time": "75 ns"})
    result = traffic(system, "pair", 1000 * 256)
    assert result.time_s * 1e9 == approx(999 * 75 + 800 + 2 * 3.2)
    assert "endpoint.packet_time" in result.warnings[0]
    assert not traffic(
        system, "pair", 2**20, fabric__endpoint__access="dma", fabric__endpoint__packet_time="40 ns"
    ).warnings


def test_a_port_s_receiving_takes_time_from_its_sending():
    system = topology(endpoint=STORES | {"packet_time": "75 ns", "receive_time": "50 ns"})
    one_way, both_ways = (time_ns(system, pattern, 4000 * 256) for pattern in ("pair", "all-to-all"))
    assert (one_way, both_ways) == approx((4000 * 75, 4000 * 125), rel=0.005)


def test_packing_makes_up_for_a_slow_port():
    system = topology(endpoint=STORES | {"packet_time": "20.48 ns"}, framing=PACKED)
    assert stores_per_frame(system, issue_rate="400 Gb/s") == approx(4, rel=0.01)


@pytest.mark.parametrize("flow_control", ["credit", "pfc"])
def test_a_slow_receiver_holds_back_all_its_planes_and_loses_nothing(flow_control):
    fabric = {"layout": {"kind": "single-tier", "planes": 2}, "flow_control": flow_control}
    result = traffic(topology(3, endpoint={"drain_rate": "50 GB/s"}, **fabric), "incast", 2**24)
    assert result.time_s == approx(2 * 2**24 / 50e9, rel=0.002)
    assert result.network.drops == 0
    assert "endpoint.drain_rate" in result.warnings[0]
    assert result.table("links")[["pause_s", "credit_stall_s"]].to_numpy().max() > result.time_s / 2


def test_a_slow_receiver_with_no_flow_control_drops():
    result = traffic(topology(endpoint={"drain_rate": "50 GB/s"}, transport="go-back-n"), "pair", 2**21)
    assert result.network.drops > 0
    assert result.network.delivered_bytes == 2**21


def test_a_write_is_staged_at_each_end():
    staged = time_ns(topology(endpoint={"staging_rate": "32 GB/s"}), "pair", 4096)
    assert staged - time_ns(topology(), "pair", 4096) == approx(2 * 4096 / 32)


def in_switch_s(system, op="all_reduce", size="16MiB", **changes):
    found = fs.collective(system, op=op, sizes=size, library="ideal", algorithm="in-switch", set=changes)
    return found.to_dict()["rows"][0]["time_s"]


def test_a_switch_adds_no_faster_than_its_adders_and_copies_without_them():
    system = topology(8, switch={"reduction": True, "reduction_rate": "200 GB/s"}, flow_control="credit")
    assert in_switch_s(system) == approx(8 * 2**24 / 200e9, rel=0.02)
    assert in_switch_s(system, "broadcast") == approx(2**24 * 65 / 64 / 100e9, rel=0.03)


@pytest.fixture
def four_switches(write):
    lines = [f"gpu{g}, s{s}, {rate} Gb/s, 65 ns" for g in range(8) for s, rate in enumerate((1000, 600, 800, 1200))]
    layout = {"kind": "graph", "file": write("wires.txt", "\n".join(lines))}
    return topology(8, layout=layout, switch={"reduction": True}, flow_control="credit")


def test_trees_use_all_of_a_gpu_s_switches(four_switches):
    assert in_switch_s(four_switches, size="64MiB") == approx(2**26 * 65 / 64 / 450e9, rel=0.03)


@pytest.mark.parametrize("size_bytes", [4096, 2**26])
def test_stripes_follow_link_rates(write, four_switches, size_bytes):
    result = flows(write, four_switches, [(size_bytes, 0)] * (2**26 // size_bytes))
    assert result.time_s == approx(2**26 * 65 / 64 / 450e9, rel=0.01)
