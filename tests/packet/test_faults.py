"""Links, switches and planes that fail on a schedule."""

import pytest
from fabrics import PACKET_NS, SMALL_LEAF_SPINE, time_ns, topology, traffic
from pytest import approx

import fabricsim as fs

SIZE_BYTES = 2**26
PACKETS = SIZE_BYTES // 4096
FOUR_PLANES = {"layout": {"kind": "single-tier", "planes": 4}, "flow_control": "credit"}
UP = ["gpu0", "switch0"]


@pytest.mark.parametrize("link_retry", [False, True])
@pytest.mark.parametrize("transport", ["go-back-n", "selective"])
@pytest.mark.parametrize("target", [{}, {"node": "switch0"}])
def test_losing_one_of_four_planes_leaves_three_quarters(transport, link_retry, target):
    fault = {"at": "50 us", "plane": 2, "detection": "5 us"} | target
    result = traffic(
        topology(4, [fault], transport=transport, link_retry=link_retry, **FOUR_PLANES), "permutation", SIZE_BYTES
    )
    healthy_ns = PACKETS / 4 * PACKET_NS
    assert result.time_s * 1e9 == approx(50_000 + (healthy_ns - 50_000) * 4 / 3, rel=0.025)
    assert result.network.delivered_bytes == 4 * SIZE_BYTES


@pytest.mark.parametrize("transport", ["go-back-n", "selective"])
def test_a_plane_that_returns_is_used_by_messages_under_way(transport):
    outage = {"at": "20 us", "plane": 2, "duration": "100 us", "detection": "1 us"}
    result = traffic(topology(4, [outage], transport=transport, **FOUR_PLANES), "permutation", SIZE_BYTES)
    assert result.time_s * 1e9 == approx(PACKETS / 4 * PACKET_NS + 101_000 / 4, rel=0.015)
    assert result.network.delivered_bytes == 4 * SIZE_BYTES
    assert result.network.timeouts == 0


def test_traffic_moves_only_after_the_detection_delay():
    fault = {"plane": 0, "detection": "30 us"}
    healthy_ns = time_ns(topology(transport="go-back-n", **FOUR_PLANES), "pair", 4 * 4096)
    assert time_ns(topology(2, [fault], transport="go-back-n", **FOUR_PLANES), "pair", 4 * 4096) == approx(
        30_000 + healthy_ns
    )


def test_link_retry_rides_out_a_short_flap():
    flap = {"link": UP, "at": "10 us", "duration": "8 us"}
    result = traffic(topology(2, [flap], link_retry={"timer": "1 us"}), "pair", 2**22)
    added_ns = result.time_s * 1e9 - time_ns(topology(), "pair", 2**22)
    assert 8000 <= added_ns <= 8000 + 2000
    assert result.network.retransmits == 0


@pytest.mark.parametrize("link_retry", [False, True])
def test_a_gpu_that_is_cut_off_for_a_while_goes_on_afterwards(link_retry):
    flap = {"link": UP, "at": "10 us", "duration": "100 us", "detection": "5 us"}
    result = traffic(topology(2, [flap], transport="go-back-n", link_retry=link_retry), "pair", 2**22)
    assert result.time_s * 1e9 - time_ns(topology(), "pair", 2**22) == approx(105_000, abs=1000)
    assert result.network.delivered_bytes == 2**22


def test_a_link_that_slows_for_a_while():
    slow = {"kind": "slow", "link": UP, "at": "20 us", "duration": "100 us", "rate": "200 Gb/s"}
    result = traffic(topology(2, [slow]), "pair", 2**24)
    assert result.time_s * 1e9 - time_ns(topology(), "pair", 2**24) == approx(75_000, abs=4 * PACKET_NS)
    assert result.table("links")["utilisation"][0] == approx(1, abs=0.005)


SLOW, DIRTY = {"kind": "slow", "rate": "80 Gb/s"}, {"kind": "errors", "frame_loss": 0.2}


@pytest.mark.parametrize("transport", ["go-back-n", "selective"])
@pytest.mark.parametrize("trouble", [SLOW, DIRTY])
def test_traffic_moves_off_a_slow_or_dirty_link_and_back(transport, trouble):
    fault = {"link": UP, "plane": 2, "at": "20 us", "duration": "100 us", "detection": "1 us"} | trouble
    result = traffic(topology(2, [fault], transport=transport, steering=True, **FOUR_PLANES), "pair", SIZE_BYTES)
    assert result.time_s * 1e9 == approx(PACKETS / 4 * PACKET_NS + 101_000 / 4, rel=0.02)
    assert result.network.delivered_bytes == SIZE_BYTES


@pytest.mark.parametrize(
    ("fabric", "where", "rate_Gbps", "times"),
    [
        ({"transport": "selective"}, {"plane": 2}, 80, 4 / 3),
        ({"transport": "selective", "steering": False}, {"plane": 2}, 80, 10),
        ({"transport": "go-back-n"}, {"plane": 2}, 80, 10),
        ({"transport": "none", "steering": True}, {"plane": 2}, 80, 10),
        # It is still worth more than none; and there is no other way.
        ({"transport": "selective"}, {"plane": 2}, 720, 10 / 9),
        ({"transport": "selective"}, {}, 80, 10),
    ],
)
def test_where_traffic_stays_on_a_slow_link(fabric, where, rate_Gbps, times):
    slow = {"kind": "slow", "link": UP, "rate": f"{rate_Gbps} Gb/s", "detection": "0"} | where
    took_ns = time_ns(topology(2, [slow], **fabric, **FOUR_PLANES), "pair", SIZE_BYTES)
    assert took_ns == approx(times * PACKETS / 4 * PACKET_NS, rel=0.03)


def test_a_dirty_link_is_kept_while_it_is_a_gpu_s_last():
    faults = [{"link": UP, "plane": 0, "at": "20 us"}, {"link": UP, "plane": 1, "kind": "errors", "frame_loss": 0.01}]
    planes = FOUR_PLANES | {"layout": {"kind": "single-tier", "planes": 2}}
    assert traffic(topology(2, faults, transport="selective", **planes), "pair", 2**23).network.delivered_bytes == 2**23


def test_a_dead_spine_leaves_the_other_three():
    fabric = {
        "layout": SMALL_LEAF_SPINE,
        "flow_control": "credit",
        "transport": {"kind": "selective", "timeout": "50 us"},
    }
    result = traffic(topology(8, [{"node": "spine1", "at": "20 us"}], **fabric), "all-to-all", 2**24)
    # Each leaf sends 16 flows over 3 uplinks, which is still quicker than a GPU's own 7 over one link.
    assert result.time_s * 1e9 == approx(7 * 4096 * PACKET_NS, rel=0.08)
    links = result.table("links")
    assert links[links["to"] == "spine1"]["utilisation"].max() < 0.03


def test_a_torus_routes_around_a_dead_link():
    fabric = {"layout": {"kind": "torus", "dims": [4, 4]}, "flow_control": "credit", "transport": "selective"}
    result = traffic(topology(16, [{"link": ["gpu0", "gpu1"], "detection": "0"}], **fabric), "all-to-all", 2**18)
    assert (result.network.delivered_bytes, result.network.retransmits) == (16 * 15 * 2**18, 0)


@pytest.mark.parametrize("gpu", [0, 3])
def test_a_gpu_cut_off_for_good_is_named(gpu):
    system = topology(4, [{"node": f"gpu{gpu}", "at": "5 us"}], transport="go-back-n", **FOUR_PLANES)
    with pytest.raises(fs.SimulationError, match=rf"GPU {gpu} \(gpu{gpu}\) is cut off"):
        traffic(system, "all-to-all", 2**22)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"link": ["gpu0", "swich0"]}, r"faults.0.link: .*did you mean 'switch0'"),
        ({"link": ["gpu0", "gpu1"]}, r"faults.0.link: .*gpu0 is wired to switch0"),
        ({"plane": 4}, r"faults.0.plane: .*0 to 3"),
        ({"kind": "slow", "plane": 0}, r"faults.0.rate"),
        ({"at": "1 us"}, r"faults.0.link: missing"),
    ],
)
def test_a_fault_that_names_nothing_is_refused(fault, message):
    with pytest.raises(fs.InputError, match=message):
        traffic(topology(2, [fault], **FOUR_PLANES))


def test_a_fault_on_a_network_without_links_is_refused():
    lone_gpus = {"gpus": 2, "domain": 1, "fabric.layout": "full-mesh", "faults": [{"node": "gpu1"}]}
    with pytest.raises(fs.InputError, match="strikes no link of fabric"):
        fs.run("hgx-h100", "pair", set=lone_gpus)
