"""Plans through the packet core, against worked times, byte counts and bounds."""

import numpy as np
import pytest
from collective_runs import ALGORITHMS_OF, hardware, library, one_protocol, run

from fabricsim.collectives.choice import choose
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.collectives.planner import make_plan
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.library import Library
from fabricsim.spec.scenario import load_system
from fabricsim.spec.units import ceil_div

US = 10**6
IDEAL = Library()
EVERY = [(name, algorithm) for name, algorithms in ALGORITHMS_OF.items() for algorithm in algorithms]
EVERY += [(name, "auto") for name in ("barrier", "shift", "scatter", "gather")]
# 1 us from GPU to GPU, 1 ns a byte, and no headers.
BARE = {
    "link": {"rate": "1 GB/s", "latency": "500 ns"},
    "switch": {"reduction": True},
    "framing": {"overhead": "0 B", "max_payload": "250 B", "signal": "0 B"},
    "endpoint": {"train": "0 B"},
    "transport": "none",
}


def bare(gpus, **keys):
    return Hardware(load_system({"gpus": gpus, "fabric": BARE | keys}))


def operation(name, algorithm, ranks, size_bytes):
    routing = ExpertRouting(4, 2, 16, skew=1.0) if name in ("dispatch", "combine") else None
    return Operation(name, tuple(range(ranks)), size_bytes, algorithm, root=ranks // 2, routing=routing)


def time_ps(system, profile, *what):
    return max(run(system, profile, operation(*what))[0])


@pytest.mark.parametrize(
    ("name", "algorithm", "expected_us"),
    [
        ("all_reduce", "ring", 6 * (1 + 25)),
        ("all_reduce", "one-shot", 1 + 300),
        ("all_reduce", "two-shot", 2 * (1 + 75)),
        ("all_gather", "ring", 3 * (1 + 25)),
        ("reduce_scatter", "direct", 1 + 75),
        ("all_to_all", "direct", 1 + 75),
        ("broadcast", "direct", 1 + 300),
        ("send_recv", "direct", 1 + 100),
    ],
)
def test_time_is_latency_plus_bytes_for_each_step(name, algorithm, expected_us):
    assert time_ps(bare(4), IDEAL, name, algorithm, 4, 100_000) == pytest.approx(expected_us * US, rel=0.002)


@pytest.mark.parametrize(
    ("keys", "expected_us"),
    [
        ({}, 1 + 100),
        ({"signal": "flag"}, 1 + 100),
        ({"signal": "fence"}, 3 + 100),
        ({"handshake": True}, 2 + 100),
        ({"setup": "5 us", "sync": "2 us"}, 7 + 1 + 100),
        ({"efficiency": 0.5}, 1 + 200),
        ({"copy_rate": "0.25 GB/s"}, 1 + 400),
        ({"copy_rate": "4 GB/s"}, 1 + 100),
        ({"reduce_rate": "2 GB/s"}, 1 + 100 + 50),
        ({"reduce_rate": "2 GB/s", "buffer": "10 kB"}, 1 + 100 + 5),
    ],
)
def test_each_protocol_value_costs_what_it_says(keys, expected_us):
    found_ps = time_ps(bare(2), one_protocol(**keys), "send_recv", "auto", 2, 100_000)
    assert found_ps == pytest.approx(expected_us * US, rel=0.002)


@pytest.mark.parametrize("copy_rate", ["0.25 GB/s", "0.75 GB/s"])
def test_copies_overlap_with_the_wire_as_it_is_and_not_as_it_was_built(copy_rate):
    slowed = {"gpus": 2, "fabric": BARE, "faults": [{"kind": "slow", "node": "switch0", "rate": "0.5 GB/s"}]}
    systems = Hardware(load_system(slowed)), bare(2, link={"rate": "0.5 GB/s", "latency": "500 ns"})
    found_ps = [time_ps(each, one_protocol(copy_rate=copy_rate), "send_recv", "auto", 2, 100_000) for each in systems]
    assert found_ps == pytest.approx([(1 + (400 if copy_rate == "0.25 GB/s" else 200)) * US] * 2, rel=0.005)


def test_a_fence_pays_the_fabrics_own_round_trip():
    slow = bare(2, link={"rate": "1 GB/s", "latency": "5 us"})
    assert time_ps(slow, one_protocol(signal="fence"), "send_recv", "auto", 2, 4) == pytest.approx(30 * US, rel=0.01)


@pytest.mark.parametrize("ranks", [2, 3, 6, 24, 72, 73])
@pytest.mark.parametrize("size_bytes", [0, 4, 4097, 5 * 2**30])
def test_bytes_per_rank_follow_the_formula(ranks, size_bytes):
    shard = ceil_div(size_bytes, ranks)
    formulas = {
        ("all_reduce", "ring"): 2 * (ranks - 1) * shard,
        ("all_reduce", "two-shot"): 2 * (ranks - 1) * shard,
        ("all_reduce", "one-shot"): (ranks - 1) * size_bytes,
        ("all_reduce", "in-switch"): size_bytes,
        ("all_gather", "ring"): (ranks - 1) * shard,
        ("reduce_scatter", "direct"): (ranks - 1) * shard,
        ("all_to_all", "direct"): (ranks - 1) * shard,
    }
    for what, expected in formulas.items():
        src, dst, sizes = make_plan(operation(*what, ranks, size_bytes), IDEAL, hardware("sue-256").topology).traffic()
        for end in (src, dst):
            assert set(np.bincount(end, sizes, ranks)) == {expected}, what


def test_trees_and_hierarchies_cross_the_network_as_little_as_they_can():
    topology, size_bytes = hardware("hgx-h100", gpus=64).topology, 2**30
    for algorithm, most in (("hierarchical", 2 * 7 / 8), ("tree", 2), ("in-switch", 2), ("ring", 2 * 63 / 64)):
        src, dst, sizes = make_plan(operation("all_reduce", algorithm, 64, size_bytes), IDEAL, topology).traffic()
        crosses = src // 8 != dst // 8
        assert np.bincount(src[crosses], sizes[crosses]).max() == most * size_bytes / 8
        assert (src[crosses] % 8 == dst[crosses] % 8).all()


def test_rings_use_every_link_of_a_mesh_alike():
    src, _, sizes = make_plan(operation("all_gather", "ring", 8, 8 * 14), IDEAL, hardware("mi300x").topology).traffic()
    assert len(src) == 8 * 7
    assert set(sizes) == {14}


@pytest.mark.parametrize("ranks", [1, 2, 3, 6, 24, 72, 73])
@pytest.mark.parametrize("profile", ["ideal", "custom"])
def test_every_collective_runs_at_any_rank_count_and_tiny_sizes(ranks, profile):
    system = hardware("gb200-nvl72", gpus=73, fabric__layout__planes=2)
    for name in dict(EVERY):
        for size_bytes in (0, 4, 4097):
            what = operation(name, "auto", ranks, size_bytes)
            finishes_ps, totals = run(system, library(profile), what)
            assert len(finishes_ps) == ranks
            assert totals.delivered_bytes == totals.payload_bytes
            assert (totals.payload_bytes > 0) == (size_bytes > 0 and ranks > 1 and name != "barrier")


def uneven_links(write):
    random = np.random.default_rng(1)
    ends = [(f"gpu{gpu}", f"leaf{gpu // 3}") for gpu in range(12)]
    ends += [(f"leaf{leaf}", f"spine{spine}") for leaf in range(4) for spine in range(2)]
    edges = "".join(f"{a},{b},1 GB/s,{random.integers(10, 20_000)} ns\n" for a, b in ends)
    return bare(12, layout={"kind": "graph", "file": write("links.csv", edges)}, routing="spray")


@pytest.mark.parametrize("system", ["uneven links", "mesh", "torus", "domains", "roce"])
@pytest.mark.parametrize("signal", ["inline", "flag", "fence"])
def test_every_algorithm_finishes_and_none_beats_the_links(write, system, signal):
    system, port_Bps = {
        "uneven links": lambda: (uneven_links(write), 1e9),
        "mesh": lambda: (bare(12, layout="full-mesh"), 11e9),
        "torus": lambda: (bare(12, layout={"kind": "torus", "dims": [3, 4]}), 4e9),
        "domains": lambda: (hardware("hgx-h100", gpus=12, domain=4, fabric__layout__planes=2), 100e9),
        "roce": lambda: (hardware("roce-256", gpus=12, fabric__layout__planes=2), 50e9),
    }[system]()
    profile, size_bytes = one_protocol(signal=signal, handshake=signal == "fence", chunk="2 kB"), 12_000
    for name, algorithm in EVERY:
        finishes_ps, totals = run(system, profile, operation(name, algorithm, 11, size_bytes))
        assert totals.delivered_bytes == totals.payload_bytes or algorithm == "in-switch"
        assert totals.drops == totals.retransmits == 0
        assert max(finishes_ps) >= (name != "barrier") * size_bytes * 10 / 11 / port_Bps * 1e12


@pytest.mark.parametrize("algorithm", ALGORITHMS_OF["all_reduce"])
def test_nobody_finishes_an_all_reduce_before_the_last_rank_comes(algorithm):
    system = hardware("hgx-h100", gpus=16)
    arrivals_ps = [0] * 10 + [500 * US]
    finishes_ps, _ = run(system, IDEAL, operation("all_reduce", algorithm, 11, 2**18), arrivals_ps)
    assert min(finishes_ps) > 500 * US


def test_a_pipelined_chain_takes_one_hops_time():
    chunks = 64
    found_ps = time_ps(bare(8), one_protocol(chunk="10 kB"), "broadcast", "ring", 8, chunks * 10_000)
    assert found_ps == pytest.approx((7 * 1 + (chunks + 6) * 10) * US, rel=0.01)


@pytest.mark.parametrize(("rate", "copying_us"), [("2 GB/s", 5), ("0.5 GB/s", 1280 - 700)])
def test_a_pipeline_puts_chunks_in_place_as_they_come(rate, copying_us):
    """Only the last chunk's copy shows, unless copying is slower than the wire."""
    found_ps = time_ps(bare(8), one_protocol(chunk="10 kB", reduce_rate=rate), "broadcast", "ring", 8, 640_000)
    assert found_ps == pytest.approx((7 + 700 + copying_us) * US, rel=0.01)


def test_chunks_are_long_enough_to_hide_a_slow_endpoint():
    system = bare(4, endpoint={"train": "0 B", "latency": "10 us"})
    # 8 chunks of 16 us. With 128 chunks of 1 us, each pair would wait 10 us.
    found_ps = time_ps(system, one_protocol(chunk="1 kB"), "broadcast", "ring", 4, 128_000)
    assert found_ps == pytest.approx((3 * 21 + (8 + 2) * 16) * US, rel=0.01)


@pytest.mark.parametrize("name", ["roce-256", "sue-256", "ualink-256", "nvlink-256"])
@pytest.mark.parametrize("size_bytes", [2**14, 2**20, 2**22])
def test_no_algorithm_beats_auto(name, size_bytes):
    times_ps = [
        time_ps(hardware(name), library("custom"), "all_reduce", algorithm, 8, size_bytes)
        for algorithm in ("auto", "one-shot", "two-shot", "ring", "in-switch")
    ]
    assert times_ps[0] <= 1.02 * min(times_ps)


@pytest.mark.parametrize("algorithm", ["auto", "ring", "two-shot", "in-switch"])
def test_the_topology_shows_in_the_answer(algorithm):
    def all_reduce_ps(size_bytes, **changes):
        return time_ps(hardware("sue-256", gpus=8, **changes), IDEAL, "all_reduce", algorithm, 8, size_bytes)

    large_ps = all_reduce_ps(2**25)
    assert all_reduce_ps(2**25, fabric__link__rate="100 Gb/s") == pytest.approx(2 * large_ps, rel=0.03)
    one_link_ps = all_reduce_ps(2**25, fabric__link__rate="3600 Gb/s", fabric__layout__planes=1)
    assert one_link_ps == pytest.approx(large_ps, rel=0.05)
    steps = {"ring": 14, "two-shot": 2}.get(algorithm, 1)
    assert all_reduce_ps(8, fabric__switch__latency="1250 ns") - all_reduce_ps(8) == pytest.approx(steps * US, rel=0.02)


@pytest.mark.parametrize("gpus", [8, 24])
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "all_to_all"])
def test_the_formula_that_auto_uses_is_near_the_packets(gpus, name):
    system = hardware("hgx-h100", gpus=gpus)
    for size_bytes in (2**10, 2**18, 2**23):
        what = operation(name, "auto", gpus, size_bytes)
        estimate_ps = choose(what, library("custom"), system.topology).estimate_ps
        assert estimate_ps == pytest.approx(
            max(run(system, library("custom"), what)[0]), rel=0.03 if gpus == 8 else 0.15
        )
