"""Multicast and reduction in the switch."""

import numpy as np
import pytest
from fabrics import LINK_NS, PACKET_NS, SMALL_LEAF_SPINE, SWITCH_NS, engine_for, run_graph, topology
from pytest import approx

import fabricsim as fs
from fabricsim.packet.graph import MessageGraph

EVERYONE = np.arange(16)


def through_switches(system, sources, destinations, size_bytes, start_ps=0):
    engine, graph = engine_for(system), MessageGraph()
    done = graph.gates(len(destinations))
    graph.send_through_switches(sources, destinations, size_bytes, graph.gates(len(sources), start_ps), done)
    return engine, run_graph(engine, graph, done)[1]


def test_a_reduction_waits_for_its_last_source():
    _, finish_ns = through_switches(topology(4), [0, 1, 2], [3], 4096, start_ps=[0, 5_000_000, 0])
    assert finish_ns == approx([5000 + 2 * PACKET_NS + 2 * LINK_NS + SWITCH_NS])


@pytest.mark.parametrize("layout", [{"kind": "single-tier"}, SMALL_LEAF_SPINE, {"kind": "torus", "dims": [4, 4]}])
@pytest.mark.parametrize(("sources", "destinations"), [([0], EVERYONE[1:]), (EVERYONE[1:], [0]), (EVERYONE, EVERYONE)])
def test_any_number_of_ranks_takes_the_time_of_one_copy(layout, sources, destinations):
    system = topology(16, layout=layout | {"planes": 2}, flow_control="credit")
    _, finish_ns = through_switches(system, sources, destinations, 2**25)
    assert 4096 * PACKET_NS < finish_ns.max() < 1.15 * 4096 * PACKET_NS


@pytest.mark.parametrize("recovery", [{"link_retry": True}, {"transport": "go-back-n"}, {"transport": "selective"}])
def test_each_leg_recovers_its_own_losses(recovery):
    system = topology(16, layout=SMALL_LEAF_SPINE, link={"frame_loss": 0.02}, flow_control="pfc", **recovery)
    engine, _ = through_switches(system, EVERYONE, EVERYONE, 2**20 + 1)
    assert engine.core.delivered_bytes == engine.core.payload_bytes == 16 * (2**20 + 1)
    assert engine.memory["stats"]["lost_frames"].sum() > 0


@pytest.mark.parametrize(("split", "sent_bytes"), [("scatter", 2**20), ("gather", 2**16)])
def test_a_split_tree_carries_only_each_rank_s_part_on_one_side(split, sent_bytes):
    engine, graph = engine_for(topology(16, layout=SMALL_LEAF_SPINE)), MessageGraph()
    done = graph.gates(16)
    graph.send_through_switches(EVERYONE, EVERYONE, 2**20, graph.gates(16), done, split)
    legs = engine.messages(run_graph(engine, graph, done)[0])
    assert legs["size_bytes"][legs["src"] == 5].sum() == sent_bytes
    assert legs["size_bytes"][legs["dst"] == 5].sum() == 2**20 + 2**16 - sent_bytes


@pytest.mark.parametrize("link_retry", [False, True])
@pytest.mark.parametrize("target", [{}, {"link": ["gpu3", "switch0"]}])
def test_a_tree_outlives_one_of_four_planes(target, link_retry):
    fault = {"at": "20 us", "plane": 1, "detection": "1 us"} | target
    keys = {"layout": {"kind": "single-tier", "planes": 4}, "transport": "go-back-n", "link_retry": link_retry}
    system = topology(4, [fault], flow_control="credit", **keys)
    engine, finish_ns = through_switches(system, EVERYONE[:4], EVERYONE[:4], 2**26)
    healthy_ns = 4096 * PACKET_NS
    least_ns = 20_000 + (healthy_ns - 20_000) * 4 / 3
    assert least_ns < finish_ns.max() < 1.15 * least_ns
    assert engine.core.delivered_bytes == 4 * 2**26


def test_a_tree_with_no_plane_to_move_to_says_so():
    fault = {"at": "5 us", "node": "spine0"}
    system = topology(16, [fault], layout=SMALL_LEAF_SPINE, flow_control="credit", transport="go-back-n")
    with pytest.raises(fs.SimulationError, match="an in-switch tree lost link"):
        through_switches(system, EVERYONE, EVERYONE, 2**22)


def test_a_member_that_is_cut_off_is_named():
    engine, graph = engine_for(topology(16, [{"node": "gpu3", "detection": "0"}])), MessageGraph()
    engine.advance(1)
    graph.send_through_switches(EVERYONE, EVERYONE, 4096, graph.gates(16), graph.gates(16))
    with pytest.raises(fs.SimulationError, match=r"GPU 3 \(gpu3\) is cut off"):
        engine.submit(graph)
