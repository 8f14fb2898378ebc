"""The fast fidelity against the packet fidelity. Small budgets make small operations take the paths of large ones."""

import numpy as np
import pytest
from network.networks import MIB, STUDY, US, alone, at, from_tables, plain, send, simulate, study

import fabricsim as fs
from fabricsim.collectives.choice import choose
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.network.fast.link_groups import LinkGroups
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.scenario import load_library, load_system

GPUS = tuple(range(16))


def assert_close(hardware, operation, tolerance, **budget):
    fast, packet = alone(hardware, operation, **budget), alone(hardware, operation, "packet")
    assert fast.time_ps == pytest.approx(packet.time_ps, rel=tolerance)
    assert fast.payload_bytes == packet.payload_bytes
    assert fast.wire_bytes == pytest.approx(packet.wire_bytes, rel=0.03)


@pytest.mark.parametrize("name", STUDY)
@pytest.mark.parametrize(
    ("op", "algorithm"), [("all_reduce", "ring"), ("all_reduce", "two-shot"), ("all_to_all", "auto")]
)
@pytest.mark.parametrize("budget_hops", [2_000, 20_000])
def test_even_operations_extended_from_short_runs(name, op, algorithm, budget_hops):
    assert_close(study(name), Operation(op, GPUS, 9_000_001, algorithm), 0.03, budget_hops=budget_hops)


@pytest.mark.parametrize("algorithm", ["in-switch", "tree"])
def test_trees_extended_from_short_runs(algorithm):
    assert_close(study("nvlink-256"), Operation("all_reduce", GPUS, 20_000_000, algorithm), 0.03, budget_hops=20_000)


def test_the_flags_of_a_fenced_chain_wait_behind_its_chunks():
    hardware, operation = study("sue-256"), Operation("broadcast", GPUS, 40_000_000)
    fenced = {"operations": ["broadcast"], "algorithms": ["ring"], "signal": "fence", "chunk": "1 MB"}
    library = load_library({"extends": "ideal", "protocols": {"fenced": fenced}}, hardware.system)
    packet_ps = alone(hardware, operation, "packet", library=library).time_ps
    assert alone(hardware, operation, budget_hops=20_000, library=library).time_ps == pytest.approx(packet_ps, rel=0.03)
    assert choose(operation, library, hardware.topology).estimate_ps == pytest.approx(packet_ps, rel=0.1)


def test_a_long_ring_is_extended_from_a_few_rounds():
    operation = Operation("all_reduce", tuple(range(73)), 73_000, "ring")
    # 144 steps, each a 1 us packet over two links of 1 us.
    assert alone(plain(gpus=73), operation, budget_hops=100).time_ps == pytest.approx(144 * 3 * US, rel=0.02)


@pytest.mark.parametrize("name", STUDY)
@pytest.mark.parametrize(("op", "skew", "seed"), [("dispatch", 0.0, 1), ("dispatch", 1.0, 2), ("combine", 1.0, 3)])
def test_skewed_experts(name, op, skew, seed):
    operation = Operation(op, GPUS, 7392, routing=ExpertRouting(100, 8, 64, skew, seed))
    assert_close(study(name), operation, 0.05, budget_hops=20_000)


SYSTEMS = {
    "sue": lambda: study("sue-256"),
    "nvlink": lambda: study("nvlink-256"),
    "tapered": lambda: plain(16, layout={"kind": "leaf-spine", "gpus_per_leaf": 4, "spines": 1}),
    "servers": lambda: Hardware(load_system("hgx-h100", {"gpus": 16})),
}


@pytest.mark.parametrize(
    ("system", "algorithm"),
    [
        ("sue", "one-sided"),
        ("nvlink", "low-latency"),
        ("tapered", "direct"),
        ("servers", "low-latency"),
        ("servers", "normal"),
    ],
)
@pytest.mark.parametrize("op", ["dispatch", "combine"])
@pytest.mark.parametrize(("busiest_tokens", "hottest"), [(100, 1), (900, 1), (100, 3)])
def test_the_routers_draw_is_read_from_tables(system, algorithm, op, busiest_tokens, hottest):
    """One busy rank, or one hot rank, sets the time but not the bytes."""
    drawn = {"rank_tokens": (100,) * 15 + (busiest_tokens,), "rank_rows": (hottest * 800,) + (800,) * 15}
    operation = Operation(op, GPUS, 7392, algorithm, routing=ExpertRouting(busiest_tokens, 8, 64, **drawn))
    ((fast_ps,), fast), ((packet_ps,), packet) = (
        simulate(SYSTEMS[system](), at(0, operation, exact=False), fidelity=each) for each in ("fast", "packet")
    )
    assert fast_ps == pytest.approx(packet_ps, rel=0.1 if algorithm == "normal" else 0.03)
    assert fast.payload_bytes == pytest.approx(packet.payload_bytes, rel=0.01)


@pytest.mark.parametrize(
    "operation",
    [
        Operation("dispatch", GPUS, 7392, routing=ExpertRouting(1000, 2, 64, 1.5, 3)),
        Operation("gather", GPUS[:4], 64 * MIB),
    ],
)
def test_a_hot_receiver_pays_for_dcqcn(operation):
    without = study("roce-256", transport__congestion_control="none")
    assert alone(study("roce-256"), operation, "packet").time_ps > 1.2 * alone(without, operation).time_ps
    assert_close(study("roce-256", link__ber=0), operation, 0.05, budget_hops=2_000)


def test_a_hot_receiver_draws_a_warning_only_if_it_is_too_large_for_packets():
    def warns(size):
        result = fs.collective("roce-256", op="gather", sizes=size, set={"gpus": 4})
        return any("DCQCN" in warning for warning in result.warnings)

    assert (warns("128 MiB"), warns("512 GiB")) == (False, True)


def test_recorded_traffic_of_one_shape_shares_its_runs():
    random, hardware = np.random.default_rng(0), study("sue-256")
    matrices = [random.integers(100_000, 300_000, (16, 16)) * scale // 4 for scale in (4, 5, 7)]
    operations = [Operation("all_to_all", GPUS, bytes_between=tuple(map(tuple, m.tolist()))) for m in matrices]
    apart = [at(number * 1000 * US, operation, exact=False) for number, operation in enumerate(operations)]
    (fast, fast_totals), (packet, totals) = (simulate(hardware, *apart, fidelity=each) for each in ("fast", "packet"))
    starts = np.arange(3) * 1000 * US
    assert fast - starts == pytest.approx(packet - starts, rel=0.05)
    assert fast_totals.payload_bytes == totals.payload_bytes == sum(m.sum() - m.trace() for m in matrices)


@pytest.mark.parametrize("name", STUDY)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Operation("all_reduce", GPUS, 4 * MIB, "ring"),) * 2,
        (Operation("all_to_all", GPUS, 4 * MIB), Operation("all_reduce", GPUS, 4 * MIB, "two-shot")),
        (Operation("send_recv", GPUS, 4 * MIB), Operation("all_reduce", GPUS, 2 * MIB, "ring")),
    ],
)
def test_overlapping_operations(name, first, second):
    both = at(0, first), at(2 * US, second)
    fast, packet = from_tables(study(name), *both)[0], simulate(study(name), *both, fidelity="packet")[0]
    assert fast == pytest.approx(packet, rel=0.05)


@pytest.mark.parametrize("size_bytes", [0, 4, 1001, 5 * 2**30])
def test_bytes_are_conserved_at_any_size(size_bytes):
    (end_ps,), totals = simulate(plain(planes=2), at(0, send(2, 1, size_bytes)))
    assert totals.payload_bytes == totals.delivered_bytes == size_bytes
    assert end_ps == pytest.approx(2 * US + max(size_bytes * 500, min(size_bytes, 1000) * 1000), rel=0.01)


def test_groups_placed_alike_share_a_canonical_placement():
    canonical = LinkGroups(Hardware(load_system("nvlink-256")).wiring).canonical
    assert canonical(tuple(range(40, 48))) == tuple(range(8))
    # Leaves have 32 GPUs.
    assert canonical((200, 62, 63, 64)) == (64, 0, 1, 32)
    servers = LinkGroups(Hardware(load_system("hgx-h100", {"gpus": 32})).wiring).canonical
    assert servers((11, 27)) == (0, 8)
    assert servers((11, 28)) == (0, 9)
