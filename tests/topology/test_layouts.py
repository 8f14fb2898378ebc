"""Wiring and routes."""

import json

import networkx as nx
import numpy as np
import pytest
from fabrics import LINK_NS, PACKET_NS, SWITCH_NS, run_flows, time_ns, topology, traffic
from pytest import approx

import fabricsim as fs
from fabricsim.spec import presets
from fabricsim.spec.scenario import load_system
from fabricsim.topology.wiring import Wiring


def network_of(system, number=0, **changes):
    return Wiring(load_system(system, changes)).networks[number]


def links_ns(links):
    return links * (PACKET_NS + LINK_NS) + (links - 1) * SWITCH_NS


def ring_graph(gpus):
    return {"kind": "graph", "edges": [[gpu, (gpu + 1) % gpus] for gpu in range(gpus)]}


LAYOUTS = [
    (24, {"kind": "leaf-spine", "gpus_per_leaf": 5, "spines": 2, "links_per_spine": 2}),
    (24, {"kind": "torus", "dims": [2, 3, 4]}),
    (25, {"kind": "torus", "dims": [5, 5]}),
    (6, {"kind": "full-mesh"}),
    (9, ring_graph(9)),
    (20, {"kind": "graph", "edges": list(nx.random_regular_graph(3, 20, seed=1).edges)}),
]


@pytest.mark.parametrize(("gpus", "layout"), LAYOUTS)
def test_routes_are_exactly_the_shortest_paths(gpus, layout):
    network = network_of(topology(gpus, layout=layout))
    plane = network.plane
    for gpu in range(gpus):
        hops = nx.shortest_path_length(plane.graph, plane.names[gpu])
        for node, name in enumerate(plane.names):
            found = [plane.names[far] for far in plane.head[plane.first_link[node] + network.routes.ports(node, gpu)]]
            assert sorted(found) == sorted(far for _, far in plane.graph.edges(name) if hops[far] == hops[name] - 1)


@pytest.mark.parametrize(("gpus", "layout"), LAYOUTS)
def test_virtual_channels_leave_no_cycle_of_waits(gpus, layout):
    network = network_of(topology(gpus, layout=layout))
    plane, routes = network.plane, network.routes
    ascends, waits = plane.head > plane.tail, nx.DiGraph()
    for gpu in range(gpus):
        frontier = {(plane.first_link[src] + port, 0) for src in range(gpus) for port in routes.ports(src, gpu)}
        while frontier:
            steps = [
                ((link, layer), (out, layer + int(ascends[out] and not ascends[link])))
                for link, layer in frontier
                for out in plane.first_link[plane.head[link]] + routes.ports(plane.head[link], gpu)
            ]
            waits.add_edges_from(steps)
            frontier = {ahead for _, ahead in steps}
    assert nx.is_directed_acyclic_graph(waits)
    assert max((layer for _, layer in waits), default=0) == routes.layers - 1


@pytest.mark.parametrize("flow_control", [{"kind": "credit", "credits": "9 kB"}, {"kind": "pfc", "xoff": "5 kB"}])
@pytest.mark.parametrize("dims", [[8, 8], [4, 4, 4]])
def test_a_torus_with_tiny_buffers_does_not_deadlock(dims, flow_control):
    system = topology(64, layout={"kind": "torus", "dims": dims}, flow_control=flow_control)
    assert traffic(system, "all-to-all", 2**15).network.delivered_bytes == 64 * 63 * 2**15


def test_a_torus_takes_the_short_way_round():
    system = topology(32, layout={"kind": "torus", "dims": [8, 4]})
    assert [run_flows(system, 0, gpu, 4096)[1][0] for gpu in (7, 3, 20)] == approx([links_ns(n) for n in (1, 3, 6)])


def test_a_full_mesh_gives_a_pair_one_link_and_everyone_all():
    system = topology(8, layout="full-mesh")
    assert time_ns(system, "pair", 2**20) == time_ns(system, "all-to-all", 2**20) == approx(256 * PACKET_NS + LINK_NS)


def test_rails_keep_the_same_gpu_of_each_domain_on_one_leaf():
    scale_out = topology(layout={"kind": "rail-optimised", "gpus_per_leaf": 4}, link={"rate": "80 Gb/s"})["fabric"]
    system = topology(16) | {"domain": 4, "scale_out": scale_out}
    slow_ns = 9 * PACKET_NS
    expected_ns = [links_ns(2), links_ns(2) + 2 * slow_ns, links_ns(4) + 4 * slow_ns]
    assert [run_flows(system, 1, gpu, 4096)[1][0] for gpu in (3, 13, 14)] == approx(expected_ns)


def test_gpus_that_share_a_nic_share_its_rate():
    _, finish_ns = run_flows("frontend-256", np.arange(8), np.arange(8, 16), 2**20)
    assert finish_ns.max() == approx(8 * 256 * (4096 + 82) / 25, rel=0.02)


def test_a_graphs_switches_keep_the_files_order_whatever_pythons_hash_seed():
    switches = [f"s{number}" for number in (7, 2, 9, 4, 0, 5, 8, 1)]
    layout = {"kind": "graph", "edges": [[gpu, switch] for switch in switches for gpu in ("gpu0", "gpu1")]}
    assert list(network_of(topology(2, layout=layout)).plane.names[2:]) == switches


def test_a_graph_reads_the_same_from_every_form(write, tmp_path):
    graph = nx.Graph([("gpu0", "a"), ("gpu1", "b"), ("a", "b")])
    nx.write_graphml(graph, tmp_path / "g.graphml")
    nx.write_edgelist(graph, tmp_path / "g.edges")
    write("g.csv", "\ufeffSource;Target\r\ngpu0;a\r\n\r\ngpu1;b\r\na;b\r\n")
    layouts = [{"file": str(tmp_path / name)} for name in ("g.graphml", "g.edges", "g.csv")] + [
        {"edges": list(graph.edges)}
    ]
    assert [time_ns(topology(layout={"kind": "graph"} | layout)) for layout in layouts] == approx([links_ns(3)] * 4)


def test_a_link_of_a_graph_may_have_its_own_rate_and_latency(write):
    file = write("g.txt", "gpu0, s\ngpu1, s, 400 Gb/s, 1 us\n")
    assert time_ns(topology(layout={"kind": "graph", "file": file})) == approx(links_ns(2) + PACKET_NS + 800)


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (topology(73, switch={"ports": 72}), "fabric.switch.ports: switch0 needs 73 ports but has 72"),
        (topology(8, layout={"kind": "torus", "dims": [3, 3]}), "fabric.layout.dims: hold 9 GPUs, but there are 8"),
        (topology(3, layout={"kind": "graph", "edges": [[0, 1], [2, "s"]]}), "fabric.layout.edges: 2 cannot reach 0"),
        (topology(4, layout=ring_graph(3)), "the graph has 3 GPUs, but 4 are needed"),
        (topology(8, switch={"buffer": "8 kB"}, flow_control="credit"), "fabric.switch.buffer: 8000 B cannot hold"),
    ],
)
def test_a_layout_that_cannot_be_built_is_refused(system, message):
    with pytest.raises(fs.InputError, match=message):
        traffic(system)


@pytest.mark.parametrize(
    ("name", "gpus", "network", "switches", "cables", "optics", "bandwidth_GBps"),
    [
        ("sue-256", 256, "fabric", 18, 18 * 256, 0, 450),
        ("nvlink-256", 256, "fabric", 18 * (8 + 4), 18 * 512, 0, 450),
        ("gb200-nvl72", 72, "fabric", 18, 18 * 72, 0, 900),
        ("mi300x", 8, "fabric", 0, 28, 0, 448),
        ("hgx-h100", 1024, "scale_out", 32 + 16, 2048, 4096, 50),
    ],
)
def test_show_counts_the_parts(cli, name, gpus, network, switches, cables, optics, bandwidth_GBps):
    shown = json.loads(cli("show", name, "--set", f"gpus={gpus}", "--json")[1])[network]
    assert (shown["switches"], shown["cables"], shown["optics"]) == (switches, cables, optics)
    assert shown["bandwidth_per_gpu_Bps"] == bandwidth_GBps * 1e9


@pytest.mark.parametrize("name", presets.preset_names("topology"))
def test_every_preset_carries_traffic_at_line_rate_settings(name):
    result = traffic(name, "permutation", 2**16)
    assert result.network.delivered_bytes == result.to_dict()["ranks"] * 2**16
    assert not [warning for warning in result.warnings if warning.startswith(("fabric.", "scale_out."))]
