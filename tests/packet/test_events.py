"""The event queue, and the events that are left out."""

import math

import numpy as np
import pytest
from fabrics import SMALL_LEAF_SPINE, engine_for, topology

from fabricsim.packet.core import events, state
from fabricsim.packet.graph import MessageGraph


@pytest.mark.parametrize(("count", "span_ps"), [(10, 9_000), (3000, 9_000), (3000, 40_000_000)])
def test_gates_open_in_time_order_and_ties_as_they_were_scheduled(count, span_ps):
    engine, graph = engine_for(topology(2)), MessageGraph()
    delays_ps = np.random.default_rng(count).integers(span_ps, size=count // 2).repeat(2)
    gates = graph.gates(count, delays_ps)
    flight, opened = engine.submit(graph, exits=gates), []
    while now := engine.advance():
        opened += [(engine.now_ps, gate) for gate in now]
    assert opened == sorted(zip(delays_ps.tolist(), flight.exits.tolist(), strict=True))


def test_a_value_too_large_for_a_word_arrives_whole():
    engine, size_bytes = engine_for(topology(2, flow_control="credit")), 2**30 + 5
    before_bytes = engine.core.vcs[1].credit_bytes
    events.schedule(engine.core, 100_000, state.CREDIT, 1, size_bytes)
    engine.advance()
    assert (engine.now_ps, engine.core.vcs[1].credit_bytes) == (100_000, before_bytes + size_bytes)


@pytest.mark.parametrize("credits_kb", [120, 400, 2000])
def test_credits_that_need_no_event_change_no_time(credits_kb):
    found = []
    for with_events in (False, True):
        control = {"kind": "credit", "credits": f"{credits_kb} kB"}
        engine, graph = engine_for(topology(8, layout=SMALL_LEAF_SPINE, flow_control=control)), MessageGraph()
        if with_events:
            engine.core.fabrics[0].cost_per_wire_byte = math.inf
        graph.send([1, 2, 3, 4, 5, 6, 4], [0, 0, 0, 0, 0, 0, 1], 3_000_001 + 5000 * np.arange(7), graph.gates(1))
        flight = engine.submit(graph)
        engine.advance()
        found.append((engine.messages(flight)["finish_ps"].tolist(), engine.memory["stats"].tolist(), engine.events))
    assert found[0][:2] == found[1][:2]
    assert found[0][2] < found[1][2] or credits_kb < 400


def test_a_pair_has_a_connection_of_its_own_on_each_network():
    engine, finishes_ps = engine_for({"extends": "hgx-h100", "gpus": 16}), []
    for scale_out in (False, True):
        graph = MessageGraph()
        graph.send(0, 1, 10**6, graph.gates(1))
        if scale_out:
            graph.keep_to_scale_out()
        start_ps, flight = engine.now_ps, engine.submit(graph)
        engine.advance()
        finishes_ps.append(engine.messages(flight)["finish_ps"][0] - start_ps)
    # 1 MB takes 20 us at the NIC's 400 Gb/s, and 2.2 us at NVLink's 450 GB/s.
    assert finishes_ps[0] < 5e6 < 20e6 < finishes_ps[1]
