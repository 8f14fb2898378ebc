"""Other simulators' topologies. Every file here is made up, and each value is worked out from the format's meaning."""

import json
from collections import Counter

import pytest

import fabricsim as fs
from fabricsim.spec.errors import InputError
from fabricsim.spec.scenario import load_system
from fabricsim.topology.layouts import build_plane

PAIR = "3 2 1 0 2 H100\n2\n0 2 400Gbps 0.0005ms 0\n1 2 400Gbps 0.0005ms 0\n"
ASTRA = "topology: [ {} ]\nnpus_count: [ {} ]\nbandwidth: [ {} ]  # GB/s\nlatency: [ {} ]\n"
TIER = "Tier {}\nDownlink_speed_Gbps {}\nRadix_Down {}\nDownlink_Latency_ns {}\nSwitch_Latency_ns {}\n"
TWO_TIERS = "Nodes 8\nTiers 2\nPodsize 8\n\n" + TIER.format(0, 100, 4, 1000, 300) + "Radix_Up 2\nOversubscribed 2\n\n"
TWO_TIERS += TIER.format(1, 100, 4, 2000, 300) + "Bundle 2\n"
THREE_TIERS = "# k = 4\nNodes 16\nTiers 3\nPodsize 4\n" + TIER.format(0, 200, 2, 100, 50) + "Radix_Up 2\n"
THREE_TIERS += TIER.format(1, 200, 2, 200, 70) + "Radix_Up 2\nQueue_Up 100\n" + TIER.format(2, 200, 4, 400, 110)


def servers(leaf_of=lambda gpu: gpu % 2, spines=(8,), loss=0):
    """Two servers of two GPUs, an NVSwitch each; leaves 6 and 7."""
    links = [f"{gpu} {4 + gpu // 2} 2400Gbps 0.000025ms 0" for gpu in range(4)]
    links += [f"{gpu} {6 + leaf_of(gpu)} 200Gbps 0.0005ms {loss}" for gpu in range(4)]
    links += [f"{leaf} {spine} 400Gbps 1us {loss}" for leaf in (6, 7) for spine in spines]
    head = f"{8 + len(spines)} 2 2 {2 + len(spines)} {len(links)} A100"
    return "\n".join([head, " ".join(map(str, [4, 5, 6, 7, *spines])), *links])


@pytest.fixture
def converted(write, tmp_path):
    def convert(text):
        found = fs.convert(path := write("peer", text), tmp_path / "ours.yaml")
        direct, written = (load_system(each).topology for each in (path, found.path))
        assert direct == written.model_copy(update={"name": "peer"})
        return found, written

    return convert


def links_of(path):
    system = load_system(path)
    usual = system.topology.fabric.link
    edges = build_plane(system, "fabric").graph.edges(data=True)
    return Counter((own.get("rate_Bps", usual.rate_Bps), own.get("latency_ps", usual.latency_ps)) for *_, own in edges)


def first_byte_s(path, src, dst, write):
    flows = write("flows.csv", f"src,dst,bytes\n{src},{dst},1\n")
    return fs.run(path, {"kind": "traffic", "file": flows}).time_s


def test_simai_on_one_switch(converted, write):
    _, topology = converted(PAIR)
    assert (topology.gpus, topology.fabric.layout.kind, topology.accelerator.name) == (2, "single-tier", "h100-sxm")
    assert (topology.fabric.link.rate_Bps, topology.fabric.link.latency_ps) == (50e9, 500_000)
    graph = {"link": {"rate": "1 Gb/s"}, "layout": {"kind": "graph", "file": write("links.txt", PAIR)}}
    assert links_of({"gpus": 2, "fabric": graph}) == {(50e9, 500_000): 2}


@pytest.mark.parametrize(("leaf_of", "kind"), [(lambda g: g % 2, "rail-optimised"), (lambda g: g // 2, "leaf-spine")])
def test_simai_servers_and_their_network(converted, leaf_of, kind):
    found, topology = converted(servers(leaf_of, (8, 9), loss=1e-6))
    inside, outside = topology.fabric, topology.scale_out
    assert (topology.gpus, topology.domain, topology.accelerator.name) == (4, 2, "a100-sxm")
    assert (inside.link.rate_Bps, inside.link.latency_ps, inside.link.frame_loss) == (300e9, 25_000, None)
    assert (outside.layout.kind, outside.layout.gpus_per_leaf, outside.layout.spines) == (kind, 2, 2)
    assert [(link.rate_Bps, link.latency_ps, link.frame_loss) for link in outside.links] == [
        (25e9, 500_000, 1e-6),
        (50e9, 10**6, 1e-6),
    ]
    assert any("PFC" in warning for warning in fs.run(found.path, "pair").warnings)


def test_other_wiring_becomes_a_graph(converted, write):
    _, crossed = converted(servers(lambda gpu: gpu in (1, 2)))
    assert (crossed.domain, crossed.scale_out.layout.kind) == (2, "graph")
    found, unlike = converted(servers().replace("2400", "1200", 1))
    assert unlike.scale_out is None and any("one network" in each for each in found.assumed)
    found, rails_only = converted(servers(spines=()))
    assert rails_only.domain == 2 and any("no spine" in each for each in found.assumed)
    for dst, latency_s in ((1, 50e-9), (2, 1000e-9), (3, 1000e-9)):
        assert first_byte_s(found.path, 0, dst, write) == pytest.approx(latency_s, abs=15e-9)


def test_ns3_numbers_hosts_around_the_switches_and_unequal_errors_are_named(converted):
    found, topology = converted("3 1 2\n0\n0 1 100Gbps 1us 0.01\n0 2 25Gbps 2us 0\n")
    assert topology.gpus == 2 and links_of(found.path) == {(12.5e9, 10**6): 1, (3.125e9, 2 * 10**6): 1}
    assert "error rates" in found.unused[0]


@pytest.mark.parametrize(
    ("lists", "kind", "links"),
    [
        (("Switch", 4, 100.0, 250.0), "single-tier", {(100e9, 250_000): 4}),
        (("FullyConnected", 4, 50, 0.5), "full-mesh", {(50e9, 500): 6}),
        (("Ring", 2, 50, 1), "full-mesh", {(50e9, 1000): 1}),
        (("Ring, Ring", "3, 4", "50, 50", "1, 1"), "torus", {(50e9, 1000): 24}),
        (("Switch, Ring", "2, 3", "50, 10", "1, 2"), "graph", {(50e9, 1000): 6, (10e9, 2000): 6}),
    ],
)
def test_astra(converted, lists, kind, links):
    found, topology = converted(ASTRA.format(*lists))
    assert (topology.fabric.layout.kind, links_of(found.path)) == (kind, links)


def test_astras_last_switch_joins_the_domains(converted, write):
    found, topology = converted(
        ASTRA.format("Ring, FullyConnected, Switch", "2, 3, 2", "200, 100, 50", "50, 500, 2000")
    )
    assert (topology.gpus, topology.domain, topology.scale_out.link.rate_Bps) == (12, 6, 50e9)
    for dst, latency_s in ((1, 50e-9), (2, 500e-9), (3, 550e-9), (6, 4000e-9)):
        assert first_byte_s(found.path, 0, dst, write) == pytest.approx(latency_s, abs=10e-9)


@pytest.mark.parametrize(
    ("shapes", "latencies_ns"),
    [("Switch, Switch, Switch", (200, 2200, 20000)), ("Switch, Ring, Ring", (200, 1200, 11200))],
)
def test_every_gpu_reaches_every_other_across_dimensions(converted, write, shapes, latencies_ns):
    found, _ = converted(ASTRA.format(shapes, "2, 2, 2", "200, 100, 50", "100, 1000, 10000"))
    for dst, latency_ns in zip((1, 3, 7), latencies_ns, strict=True):
        assert first_byte_s(found.path, 0, dst, write) * 1e9 == pytest.approx(latency_ns, abs=10)


def test_htsim_two_tiers(converted):
    found, topology = converted(TWO_TIERS)
    layout = topology.fabric.layout
    assert (layout.kind, layout.gpus_per_leaf, layout.spines, layout.links_per_spine) == ("leaf-spine", 4, 1, 2)
    assert links_of(found.path) == {(12.5e9, 10**6): 8, (12.5e9, 2 * 10**6): 4}
    assert topology.fabric.switch.latency_ps == 300_000


def test_htsim_three_tiers_keep_each_paths_latency(converted, write):
    found, _ = converted(THREE_TIERS)
    assert links_of(found.path).total() == 48 and found.unused == ["Queue_Up"]
    for dst, links, latency_ns in ((1, 2, 200 + 50), (2, 4, 600 + 170), (15, 6, 1400 + 350)):
        # A frame of under 100 B is stored at each hop, which takes under 4 ns.
        assert 0 < first_byte_s(found.path, 0, dst, write) * 1e9 - latency_ns < 4.5 * links


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PAIR.rpartition("1 2 4")[0], "holds 1 of the 2 links"),
        (PAIR + "0 1 1Gbps 1us 0\n", "peer:5: more than the 2 links"),
        (PAIR.replace("1 2 4", "1 3 4"), "peer:4: a link joins two of the nodes 0 to 2"),
        (PAIR.replace("400Gbps", "400"), "peer:3: 400 has no unit"),
        (PAIR.replace("ms 0", "ms nan"), "not a probability"),
        (PAIR.replace("3 2 1 0 2", "9000 2 1 0 2"), "8,999 GPUs pass the limit"),
        (PAIR.replace("0 2 H", "0 999999 H"), "links pass the limit"),
        (ASTRA.format("Ring, Ring", 4, 1, 1), "npus_count: give one entry for each dimension"),
        (ASTRA.format("Rng", 4, 1, 1), "did you mean 'ring'"),
        (ASTRA.format("Ring", 4, 0, 1), "bandwidth.0: must be a positive number"),
        (ASTRA.format("FullyConnected", 8192, 1, 1), "links pass the limit"),
        (TWO_TIERS.replace("Bundle 2\n", ""), "Tier 1: Radix_down: the tier below needs 2"),
        (TWO_TIERS.replace("Radix_Up 2\n", ""), "Tier 0: Radix_up: missing"),
        (TWO_TIERS + "Bundle 2\n", "given twice"),
        ("gpus: 2\n", "not a topology of SimAI"),
    ],
)
def test_a_wrong_file_is_refused(write, text, message):
    with pytest.raises(InputError, match=message):
        fs.convert(write("peer", text))


def test_a_graph_does_not_drop_what_else_the_file_says(write):
    graph = {"link": {"rate": "1 Gb/s"}, "layout": {"kind": "graph", "file": write("tree.topo", TWO_TIERS)}}
    with pytest.raises(InputError, match="holds more than links"):
        fs.show({"gpus": 8, "fabric": graph})


def test_the_commands(cli, write):
    peer = write("network.yml", ASTRA.format("Switch", 4, 100, 250))
    for name in (peer, write("mine.yaml", "extends: network.yml\n"), write("printed.yaml", cli("convert", peer)[1])):
        assert json.loads(cli("show", name, "--json")[1])["values"]["fabric.link.rate"]["value"] == "800 Gb/s"
    assert "7.4%" in " ".join(json.loads(cli("convert", peer, "--json")[1])["assumed"])
    assert "is not replaced" in cli("convert", peer, "-o", peer)[2]
    assert "topology of ASTRA-sim, where a workload" in cli("run", "sue-72", peer)[2]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 8 ep: 1\n1\nlayer -1 5 ALLREDUCE 64\n", "AICB"),
        ("DATA\n1\nconv1 -1 100 NONE 0 100 NONE 0 100 ALLREDUCE 64 10\n", "chakra_converter"),
        ('{"topology-name": "Hierarchical", "units-count": [4]}', "network of ASTRA-sim 1"),
        ('{"scheduling-policy": "LIFO"}', "system file"),
        ('{"logical-dims": ["8"]}', "logical topology"),
        ("ENABLE_QCN 1\nCC_MODE 3\n", "ns-3's settings"),
        ("Nodes 2\nConnections 1\n0->1 start 0 size 100\n", "kind: traffic"),
        ("num_ranks 2\n\nrank 0 {\nl1: send 8b to 1 tag 0\n}\n", "GOAL"),
        ("SwitchName=s0 Nodes=n[0-3]\n", "Slurm"),
        ('Switch\t36 "S-0001"\t\t# "leaf"\n', "ibnetdiscover"),
        ('<system version="1">\n</system>\n', "NCCL"),
    ],
)
def test_a_known_format_is_named_wherever_it_is_given(cli, write, text, name):
    path = write("theirs.json" if text[0] == "{" else "theirs.txt", text)
    graph = write(
        "t.yaml", {"gpus": 2, "fabric": {"link": {"rate": "1 Gb/s"}, "layout": {"kind": "graph", "file": path}}}
    )
    for command in (["show", path], ["convert", path], ["run", path, "pair"], ["run", "sue-72", path], ["show", graph]):
        status, _, err = cli(*command)
        assert status == 2 and name in err
