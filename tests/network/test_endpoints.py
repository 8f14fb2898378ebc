"""Kernels that pull, and the endpoint's limits, at both fidelities."""

import numpy as np
import pytest
from network.networks import MIB, US, alone, at, from_tables, plain, simulate, study
from pytest import approx

import fabricsim as fs
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.spec.library import Library

FIDELITIES = ["fast", "packet"]


def library(**protocol):
    return Library.model_validate(
        {"protocols": {"own": {"operations": ["all_reduce", "send_recv", "dispatch"]} | protocol}}
    )


@pytest.mark.parametrize("fidelity", FIDELITIES)
@pytest.mark.parametrize(("algorithm", "handshake", "trips"), [("one-shot", True, 4), ("two-shot", False, 6)])
def test_a_pull_is_a_flag_a_request_and_the_data(fidelity, algorithm, handshake, trips):
    pulls = library(direction="pull", handshake=handshake)
    cost = alone(plain(), Operation("all_reduce", (0, 1, 2, 3), 16, algorithm), fidelity, library=pulls)
    assert cost.time_ps == approx(trips * 2 * US, rel=0.02)


@pytest.mark.parametrize("fidelity", FIDELITIES)
@pytest.mark.parametrize(
    ("endpoint", "kernel"),
    [({"outstanding": "64 KiB"}, {}), ({}, {"in_flight": "64 KiB"}), ({}, {"in_flight_per_peer": "64 KiB"})],
)
def test_littles_law_holds_where_fast_runs_one_plane_of_a_shorter_operation(fidelity, endpoint, kernel):
    hardware = study("nvlink-256", switch__latency="2 us", **{f"endpoint__{key}": v for key, v in endpoint.items()})
    pull = Operation("send_recv", (0, 1), 16 * MIB)
    cost = alone(hardware, pull, fidelity, budget_hops=2000, library=library(direction="pull", **kernel))
    assert cost.time_ps == approx(256 * 2 * 2.23 * US, rel=0.03)


@pytest.mark.parametrize("fidelity", FIDELITIES)
@pytest.mark.parametrize(
    ("name", "op", "changes", "key"),
    [
        ("vllm", "all_reduce", {"fabric.switch.latency": "8 us"}, "two-shot.in_flight"),
        ("vllm", "all_reduce", {"fabric.endpoint.outstanding": "64 KiB"}, "endpoint.outstanding"),
        ("deepep", "combine", {"fabric.link.rate": "800 Gb/s"}, "combine.copy_rate"),
        ("vllm", "all_reduce", {}, None),
        ("deepep", "combine", {"fabric.link.rate": "25 Gb/s"}, None),
    ],
)
def test_a_run_says_what_is_the_limit_if_the_link_is_not(fidelity, name, op, changes, key):
    size = {"sizes": "8MiB", "algorithm": "two-shot"} if op == "all_reduce" else {"tokens": "64"}
    found = fs.collective("sue-72", op=op, ranks=8, library=name, fidelity=fidelity, set=changes, **size)
    limits = [warning for warning in found.to_dict()["warnings"] if "not the link" in warning]
    assert [key in warning for warning in limits] == ([True] if key else [])


@pytest.mark.parametrize("fidelity", FIDELITIES)
def test_a_slow_kernel_sends_single_stores_and_its_time_is_the_library_s(fidelity):
    send = Operation("send_recv", (0, 1), 4 * MIB)
    packing, not_packing = (
        alone(study(name), send, fidelity, library=library(copy_rate="100 GB/s")) for name in ("sue-256", "nvlink-256")
    )
    assert packing.time_ps == approx(not_packing.time_ps, rel=0.01) == approx(4 * MIB / 100e9 * 1e12, rel=0.02)
    assert packing.library_ps == approx(not_packing.library_ps, rel=0.1)
    # A frame's 50 B and a command's 12 for each store, and an ACK now and then.
    assert packing.wire_bytes / packing.payload_bytes == approx((128 + 62) / 128, rel=0.03)


def hot_dispatch():
    rows = np.full(16, 400)
    rows[3] = 1600
    routing = ExpertRouting(64, 8, 256, rank_tokens=(64,) * 16, rank_rows=tuple(rows.tolist()))
    return Operation("dispatch", tuple(range(16)), 7392, "direct", routing=routing)


@pytest.mark.parametrize(
    ("name", "endpoint"),
    [("sue-256", {}), ("ualink-256", {"packet_time": "20 ns"}), ("sue-256", {"drain_rate": "100 GB/s"})],
)
def test_tables_know_what_a_hot_receiver_pays(name, endpoint):
    hardware = study(name, **{f"endpoint__{key}": value for key, value in endpoint.items()})
    fast, packet = (
        simulate(hardware, at(0, hot_dispatch(), exact=False), fidelity=each, library=library(copy_rate="280 GB/s"))[0]
        for each in FIDELITIES
    )
    assert fast == approx(packet, rel=0.08)


@pytest.mark.parametrize("fidelity", FIDELITIES)
def test_a_hot_receiver_s_time_is_the_wire_s_whether_or_not_stores_are_packed(fidelity):
    for name in ("sue-256", "nvlink-256"):
        assert alone(study(name), hot_dispatch(), fidelity, library=library(copy_rate="280 GB/s")).library_ps == 0


def test_tables_warn_where_lock_is_often_lost():
    def runs(hardware):
        return from_tables(
            hardware, *(at(n * 1000 * US, Operation("all_reduce", (0, 1, 2, 3), MIB)) for n in range(20))
        )

    (locked_ps, _), (unlocked_ps, warns) = (
        runs(study("ualink-256", link__ber=1.6e-3, link__relock=time, link_retry__max_replays=255))
        for time in (0, "160 us")
    )
    assert warns
    assert max(np.subtract(unlocked_ps, locked_ps)) > 50 * US


@pytest.mark.parametrize(
    ("name", "ranks", "expected_GBps"), [("hls-gaudi2", 8, 258.3), ("hls-gaudi2", 4, 110.7), ("hls-gaudi3", 8, 516.5)]
)
def test_gaudi_gets_98_percent_of_the_links_to_its_group(name, ranks, expected_GBps):
    (row,) = fs.collective(name, ranks=ranks, sizes="1GiB").to_dict()["rows"]
    assert row["busbw_Bps"] / 1e9 == approx(expected_GBps, rel=0.01)


@pytest.mark.parametrize(("name", "ranks", "protocol"), [("custom", 128, "one-sided"), ("custom", 256, "low-latency")])
def test_kernels_reach_only_so_many_ranks(name, ranks, protocol):
    (row,) = fs.collective("nvlink-256", op="dispatch", ranks=ranks, tokens="1", library=name).to_dict()["rows"]
    assert row["algorithm"] == protocol
