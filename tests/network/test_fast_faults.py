"""Rare errors and scheduled faults at the fast fidelity."""

import numpy as np
import pytest
from network.networks import IDEAL, US, alone, at, from_tables, in_a_row, plain, send, simulate, stepping, study

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.scenario import load_library, load_system

MB = 10**6
MS = 1000 * US
RETRYING = {"link_retry": True, "transport": "none"}


def lossy(frame_loss, **fabric):
    return plain(link={"rate": "1 GB/s", "latency": "1 us", "frame_loss": frame_loss}, **fabric)


def test_errors_too_rare_for_any_packet_run_come_at_their_true_rate():
    # 200,000 runs of 10^6 frames over 2 links.
    _, totals = simulate(lossy(1e-9, **RETRYING), stepping(send(0, 1, 10**9), 100, [0] * 2000))
    assert totals.frame_errors == pytest.approx(400, abs=4 * 400**0.5)
    assert totals.link_retries >= totals.frame_errors
    assert totals.delivered_bytes == totals.payload_bytes == 2 * 10**14


def test_a_lost_last_packet_costs_a_timeout():
    """Two links each lose 1 in 200, and nothing follows to show the gap."""
    hardware = lossy(5e-3, transport={"kind": "go-back-n", "timeout": "1 ms"})
    starts_ps = np.arange(3000) * 5 * MS
    ends_ps, totals = simulate(hardware, *(at(int(start), send(0, 1, 1000)) for start in starts_ps))
    times_ps = ends_ps - starts_ps
    slow = times_ps[times_ps > MS / 2]
    assert totals.timeouts >= len(slow) == pytest.approx(30, abs=3 * 30**0.5)
    # A few lose the resent packet too.
    assert np.median(slow) == pytest.approx(MS, rel=0.01)
    assert slow / MS == pytest.approx(np.rint(slow / MS), rel=0.01)


@pytest.mark.parametrize(("name", "frame_loss"), [("sue-256", 1e-3), ("nvlink-256", 1e-4), ("roce-256", 1e-3)])
def test_mean_and_p99_under_loss_agree_with_packets(name, frame_loss):
    operation, runs = Operation("all_reduce", tuple(range(4)), 2**16, "one-shot"), 400
    hardware = study(name, 4, link__frame_loss=frame_loss)
    fast, packet = (
        np.diff(simulate(hardware, in_a_row(operation, runs), fidelity=each)[0][0], prepend=0)
        for each in ("fast", "packet")
    )
    assert packet.mean() > 1.01 * alone(study(name, 4), operation).time_ps
    assert abs(fast.mean() - packet.mean()) < 3 * np.sqrt((fast.var() + packet.var()) / runs)
    # The ranks between which the true p99 of 400 lies.
    assert np.sort(packet)[-12] * 0.99 <= np.quantile(fast, 0.99) <= packet.max() * 1.01


@pytest.mark.parametrize("stepped", [False, True])
def test_each_fenced_round_waits_out_its_own_timeout(stepped):
    hardware = lossy(1e-2, transport={"kind": "go-back-n", "timeout": "1 ms"})
    fenced = {"operations": ["all_reduce"], "algorithms": ["two-shot"], "signal": "fence"}
    library = load_library({"extends": "ideal", "protocols": {"fenced": fenced}}, hardware.system)
    operation, runs = Operation("all_reduce", (0, 1, 2, 3), 4000), 300
    process = stepping(operation, 1, [0] * runs) if stepped else at(0, operation, runs)
    fast, packet = (
        np.diff(simulate(hardware, process, fidelity=each, library=library)[0][0], prepend=0) / MS
        for each in ("fast", "packet")
    )
    assert fast.max() > 2
    assert fast.mean() == pytest.approx(packet.mean(), rel=0.25)


def test_timeouts_between_servers_are_not_drowned_by_retries_inside_them():
    losses = {"gpus": 16, "fabric.link.frame_loss": 1e-3, "scale_out.link.frame_loss": 1e-3}
    # Of two pairs, one is inside a server. The other's last packet crosses two links.
    process = stepping(Operation("send_recv", (1, 0, 2, 8), 4096), 1, [0] * 20_000)
    _, totals = simulate(Hardware(load_system("hgx-h100", losses)), process)
    assert totals.link_retries > 1000
    assert totals.retransmits >= 20_000 * 2e-3 / 2


def test_errors_strike_only_the_network_that_has_them():
    """An error inside a server would end the run, since nothing there resends."""
    clean_inside = {"fabric.link.ber": 0, "fabric.link_retry": False}
    hardware = Hardware(load_system("hgx-h100", {"gpus": 16, "scale_out.link.frame_loss": 1e-3} | clean_inside))
    _, totals = simulate(hardware, stepping(Operation("send_recv", (1, 0, 2, 8), 40_960), 1, [0] * 2000))
    # Ten packets and their ACKs cross two links.
    assert totals.frame_errors == pytest.approx(2000 * 2 * 13 * 1e-3, rel=0.5)


@pytest.mark.parametrize("budget_hops", [5_000, 8_000, 12_000])
def test_frequent_errors_cost_the_timeouts_of_the_unluckiest_plane(budget_hops):
    hardware = study("roce-256", 8, link__frame_loss=0.03)
    operation = Operation("all_to_all", tuple(range(8)), 32 * MB)
    # Of 1008 last packets, 6% are lost once and 0.35% twice. Each loss waits 8.4 ms.
    assert 2 * 8.4 * MS < alone(hardware, operation, budget_hops=budget_hops).time_ps < 6 * 8.4 * MS


def test_the_seed_decides_the_errors():
    runs = [simulate(lossy(1e-3, **RETRYING), at(0, send(0, 1, 20_000), 200), seed=seed)[0] for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_a_loss_that_nothing_repairs_ends_the_run_and_names_the_link():
    with pytest.raises(SimulationError, match=r"lost on link .*gpu.* nothing resends it"):
        simulate(lossy(1e-3, transport="none"), at(0, send(0, 1, MB), 10))


def test_frequent_errors_cost_what_they_cost_in_packets():
    hardware, operation = lossy(0.2, **RETRYING), send(0, 1, MB)
    assert alone(hardware, operation).time_ps == pytest.approx(alone(hardware, operation, "packet").time_ps, rel=0.1)


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "slow", "node": "gpu1", "rate": "0.5 GB/s", "at": "100 us", "duration": "200 us"},
        {"kind": "down", "node": "gpu1", "plane": 0, "at": "100 us"},
        {"kind": "down", "plane": 1, "at": "100 us", "duration": "200 us", "detection": "50 us"},
        {"kind": "down", "node": "gpu1", "at": "100 us", "duration": "300 us"},
        {"kind": "down", "node": "gpu3", "at": "100 us"},
        {"kind": "errors", "node": "gpu0", "frame_loss": 0.01, "at": "100 us", "duration": "200 us"},
        {"kind": "corrupt", "link": ["gpu0", "switch0"], "plane": 0, "skip_frames": 220},
    ],
)
def test_faults_cost_what_they_cost_packet_by_packet(fault):
    hardware = plain(planes=2, faults=[fault], link_retry=True, transport={"kind": "go-back-n", "timeout": "100 us"})
    process = at(0, send(0, 1, 300_000), 5)
    (fast,), totals = simulate(hardware, process)
    assert fast == pytest.approx(simulate(hardware, process, fidelity="packet")[0][0], rel=0.1)
    assert totals.delivered_bytes == 5 * 300_000
    assert fault["kind"] != "corrupt" or totals.frame_errors == 1


def test_steps_slow_down_while_a_fault_lasts():
    fault = {"kind": "slow", "node": "gpu1", "rate": "0.5 GB/s", "at": "10 ms", "duration": "10 ms"}
    (ends_ps,), _ = simulate(plain(faults=[fault]), stepping(send(0, 1, MB), 1, [0] * 25))
    assert np.diff(ends_ps)[[3, 12, 20]] / MS == pytest.approx([1, 2, 1], rel=0.01)
    assert ends_ps[-1] / MS == pytest.approx(30, rel=0.01)


@pytest.mark.parametrize(("size_bytes", "warns"), [(1000, True), (MB, False)])
def test_it_warns_where_one_stripe_on_a_slow_link_decides(size_bytes, warns):
    hardware = plain(planes=2, faults=[{"kind": "slow", "node": "gpu1", "plane": 0, "rate": "0.1 GB/s"}])
    assert from_tables(hardware, at(US, send(0, 1, size_bytes)))[1] == warns


@pytest.mark.parametrize("spine", ["s1", "s2"])
def test_a_slow_link_is_in_doubt_whichever_path_ecmp_drew_for_the_tables(spine):
    edges = [["gpu0", "s0"], ["gpu1", "s3"], *([end, each] for end in ("s0", "s3") for each in ("s1", "s2"))]
    fault = {"kind": "slow", "link": ["s0", spine], "rate": "0.1 GB/s", "at": "50 us"}
    hardware = plain(2, faults=[fault], layout={"kind": "graph", "edges": edges}, routing="ecmp")
    epoch = FaultSchedule(hardware, IDEAL).epoch_at(60 * US)
    loads = FaultSchedule(hardware, IDEAL).profiles_under(()).of(send(0, 1, 100_000), True).loads
    assert epoch.unlucky_ps(loads[0, 0], 1) == pytest.approx(MS, rel=0.01)


def test_steps_wait_out_an_outage():
    fault = {"node": "gpu1", "at": "2.5 ms", "duration": "10 ms"}
    (ends_ps,), totals = simulate(plain(faults=[fault]), stepping(send(0, 1, MB), 1, [0] * 5))
    assert ends_ps / MS == pytest.approx([1, 2, 13, 14, 15], rel=0.03)
    assert totals.delivered_bytes == 5 * MB


@pytest.mark.parametrize("process", [at(0, send(0, 1, MB), 5), stepping(send(0, 1, MB), 1, [0] * 5)])
def test_a_gpu_cut_off_for_good_is_named(process):
    with pytest.raises(SimulationError, match=r"GPU 1 .* is cut off"):
        simulate(plain(faults=[{"node": "gpu1", "at": "2.5 ms"}]), process)
