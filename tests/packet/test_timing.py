"""Times on idle and saturated paths, worked by hand."""

import pytest
from fabrics import LEAF_SPINE, LINK_NS, PACKET_NS, SMALL_LEAF_SPINE, SWITCH_NS, run_flows, time_ns, topology, traffic
from pytest import approx

from fabricsim.spec.units import ceil_div

MIB = 2**20


def exactly(nanoseconds):
    return approx(nanoseconds, abs=1e-3)


@pytest.mark.parametrize(("size_bytes", "expected_ns"), [(4096, 2166.4), (16 * MIB, 172_518.4)])
@pytest.mark.parametrize("routing", ["ecmp", "spray", "adaptive"])
def test_one_message_between_leaves(size_bytes, expected_ns, routing):
    assert time_ns(topology(256, layout=LEAF_SPINE, routing=routing), "pair", size_bytes) == exactly(expected_ns)


@pytest.mark.parametrize(
    "protocols",
    [
        {"flow_control": "credit"},
        {"flow_control": "pfc"},
        {"link_retry": True},
        {"transport": "go-back-n"},
        {"transport": "selective"},
        {"flow_control": "credit", "link_retry": True, "transport": "go-back-n"},
    ],
)
def test_default_windows_and_buffers_allow_line_rate(protocols):
    expected_ns = (1024 + 3) * PACKET_NS + 4 * LINK_NS + 3 * SWITCH_NS
    assert time_ns(topology(8, layout=SMALL_LEAF_SPINE, **protocols), "pair", 4 * MIB) == approx(expected_ns, rel=1e-3)


@pytest.mark.parametrize("flow_control", ["credit", "pfc"])
@pytest.mark.parametrize("transport", ["none", "go-back-n"])
def test_incast_keeps_the_last_link_full_and_drops_nothing(flow_control, transport):
    result = traffic(topology(256, layout=LEAF_SPINE, flow_control=flow_control, transport=transport), "incast", MIB)
    assert result.time_s * 1e9 == approx(255 * 256 * PACKET_NS, rel=0.005)
    assert (result.network.drops, result.network.retransmits, result.network.timeouts) == (0, 0, 0)


@pytest.mark.parametrize("flow_control", ["credit", "pfc"])
def test_incast_of_1023_loses_nothing(flow_control):
    layout = {"kind": "leaf-spine", "gpus_per_leaf": 32}
    result = traffic(topology(1024, layout=layout, flow_control=flow_control, transport="go-back-n"), "incast", MIB)
    assert (result.network.drops, result.network.retransmits) == (0, 0)
    assert result.time_s * 1e9 == approx(1023 * 256 * PACKET_NS, rel=0.005)


def test_cut_through_serialises_once():
    system = topology(8, layout=SMALL_LEAF_SPINE, switch={"forwarding": "cut-through"})
    assert time_ns(system) == exactly(PACKET_NS + 4 * LINK_NS + 3 * SWITCH_NS)


@pytest.mark.parametrize(("layout", "switches"), [("single-tier", 1), (SMALL_LEAF_SPINE, 3)])
def test_switch_latency_adds_once_per_switch(layout, switches):
    slow, fast = (time_ns(topology(8, layout=layout, switch={"latency": text})) for text in ("700 ns", "250 ns"))
    assert slow - fast == exactly(switches * 450)


def test_endpoint_latency_adds_at_each_end():
    assert time_ns(topology(endpoint={"latency": "50 ns"})) - time_ns(topology()) == exactly(100)


@pytest.mark.parametrize("forwarding", ["cut-through", "store-and-forward"])
def test_a_faster_uplink_cannot_outrun_the_arriving_bits(forwarding):
    layout = SMALL_LEAF_SPINE | {"uplink_rate": "3200 Gb/s"}
    # Cut-through: the uplink starts when a quarter is left, and the last link takes a whole packet time.
    packets = 1.75 if forwarding == "cut-through" else 2.5
    expected_ns = packets * PACKET_NS + 4 * LINK_NS + 3 * SWITCH_NS
    assert time_ns(topology(8, layout=layout, switch={"forwarding": forwarding})) == exactly(expected_ns)


def test_planes_share_a_message_equally():
    expected_ns = (256 / 4 + 1) * PACKET_NS + 2 * LINK_NS + SWITCH_NS
    assert time_ns(topology(layout={"kind": "single-tier", "planes": 4}), "pair", MIB) == exactly(expected_ns)


@pytest.mark.parametrize("pattern", ["pair", "incast", "all-to-all"])
def test_several_links_match_one_of_the_same_total_rate(pattern):
    many = topology(6, layout={"kind": "single-tier", "planes": 5}, link={"rate": "160 Gb/s"}, flow_control="credit")
    assert time_ns(many, pattern, 4 * MIB) == approx(
        time_ns(topology(6, flow_control="credit"), pattern, 4 * MIB), 0.01
    )


def test_an_incast_of_single_packets_spreads_over_the_planes():
    expected_ns = (16 / 4 + 1) * PACKET_NS + 2 * LINK_NS + SWITCH_NS
    assert time_ns(topology(17, layout={"kind": "single-tier", "planes": 4}), "incast") == exactly(expected_ns)


def test_a_sender_serves_its_destinations_in_turn_after_its_own_rank():
    _, finish_ns = run_flows(topology(4), 2, [0, 1, 3], 2 * 4096)
    idle_ns = PACKET_NS + 2 * LINK_NS + SWITCH_NS
    assert finish_ns == exactly([idle_ns + packets * PACKET_NS for packets in (5, 6, 4)])


@pytest.mark.parametrize("size_bytes", [0, 4, 4097, 5 * 2**30])
def test_awkward_sizes_conserve_bytes(size_bytes):
    system = topology(layout={"kind": "single-tier", "planes": 3}, framing={"overhead": "64 B", "max_payload": "4 KiB"})
    network = traffic(system, "pair", size_bytes).network
    assert network.delivered_bytes == network.payload_bytes == size_bytes
    assert network.wire_bytes == size_bytes + 64 * max(1, ceil_div(size_bytes, 4096))


def test_a_round_trip_on_hopper_nvlink_is_the_measured_remote_load():
    assert time_ns("hgx-h100", "pair", 0) + time_ns("hgx-h100", "pair", 128) == approx(825, abs=5)


@pytest.mark.parametrize(("network", "measured_ns"), [("infiniband-400", 2800), ("roce-400", 3600)])
def test_one_scale_out_switch_takes_its_measured_time(network, measured_ns):
    assert time_ns("hgx-h100", "pair", 64, gpus=9, scale_out=network) == approx(measured_ns, rel=0.01)
