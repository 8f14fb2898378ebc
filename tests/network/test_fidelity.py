"""Which network a `fast` run uses, and what the tables make of faults that strike a run."""

import numpy as np
import pytest
from network.networks import IDEAL, US, at, from_tables, plain, send, simulate

from fabricsim.collectives.operation import Operation
from fabricsim.network import fidelity
from fabricsim.network.fast import transients
from fabricsim.network.fast.contention import courses, overlaps
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.interface import Usage, arrive_together
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_system

RELIABLE = {"transport": {"kind": "selective", "timeout": "2 ms"}}
CHEAP, DEAR = 1000, 2 * fidelity.CHEAP_HOPS
SLOW_LINK = {"kind": "slow", "node": "gpu1", "rate": "0.5 GB/s"}


def method(hardware, hops, senders=(0,), **options):
    def run(env, network):
        for sender in senders:
            arrive_together(env, network.open(send(sender, 1, 50_000), Usage()), 2)
        env.run()
        warnings = network.finish(int(env.now), int(env.now))[2]
        return network.sections()["fast"]["method"], bool(warnings)

    return fidelity.run_on_network(FaultSchedule(hardware, IDEAL), RunOptions("fast", **options), hops, run)


@pytest.mark.parametrize(
    ("faults", "hops", "expected"),
    [
        ([], CHEAP, "packets"),
        ([], DEAR, "tables"),
        ([SLOW_LINK], DEAR, "packets"),
        ([SLOW_LINK], 2 * fidelity.AFFORDABLE_HOPS, "tables"),
    ],
)
def test_a_run_goes_through_packets_if_that_is_cheap_or_needed_and_affordable(faults, hops, expected):
    assert method(plain(faults=faults), hops) == (expected, False)


def test_tables_that_prove_uncertain_give_way_to_packets_or_else_warn(monkeypatch):
    assert method(plain(), DEAR, senders=(0, 2)) == ("tables", False)
    # With no packet run of the two together, only fair shares are left.
    monkeypatch.setattr(overlaps, "RUN_HOPS", 0)
    monkeypatch.setattr(courses, "RUN_HOPS", 0)
    assert method(plain(), DEAR, senders=(0, 2)) == ("packets", False)
    assert method(plain(), 2 * fidelity.AFFORDABLE_HOPS, senders=(0, 2)) == ("tables", True)


def test_a_run_that_was_misjudged_as_cheap_starts_again_from_tables():
    def run(env, network):
        env.run(arrive_together(env, network.open(send(0, 1, 50_000), Usage()), 2))
        return type(network).__name__, env.now

    found = fidelity.run_on_network(FaultSchedule(plain(), IDEAL), RunOptions("fast"), 1, run, cheap_hops=10)
    assert found == ("FastNetwork", pytest.approx(52 * US, rel=0.03))


def with_a_late_member(env, network):
    call = network.open(Operation("all_to_all", (0, 1, 2, 3), 4000), Usage())
    early = [call.arrive(member) for member in (1, 2, 3)]
    yield env.timeout(50 * US)
    yield env.all_of([*early, call.arrive(0)])
    return env.now


@pytest.mark.parametrize(
    "fault",
    [
        # It is over long before the last member comes, and has taken the early members' packets.
        {"node": "gpu2", "at": "1 us", "duration": "5 us", "detection": "100 us"},
        {"kind": "corrupt", "link": ["gpu1", "switch0"]},
    ],
)
def test_a_loss_before_the_last_member_has_come_costs_its_timeout(fault):
    hardware = plain(faults=[fault], **RELIABLE)
    ((tables_ps,), totals), ((packets_ps,), _) = (
        simulate(hardware, with_a_late_member, fidelity=each) for each in ("fast", "packet")
    )
    assert totals.timeouts and 2000 * US < tables_ps == pytest.approx(packets_ps, rel=0.01)


def test_a_brief_spell_of_loss_is_charged_only_while_it_lasts():
    hardware = plain(faults=[{"kind": "errors", "node": "gpu0", "frame_loss": 0.1, "duration": "30 us"}], **RELIABLE)

    def one_send(env, network):
        yield arrive_together(env, network.open(send(0, 1, 300_000), Usage()), 2)
        return env.now

    tables_ps, packets_ps = (
        np.mean([simulate(hardware, one_send, fidelity=each, seed=seed)[0] for seed in range(4)])
        for each in ("fast", "packet")
    )
    # The last packet leaves long after the spell, so nothing waits for the timeout.
    assert 302 * US < tables_ps == pytest.approx(packets_ps, rel=0.05) and tables_ps < 2000 * US


@pytest.mark.parametrize(("members", "waits"), [((0, 1, 2), True), ((0, 2, 3), False)])
def test_a_short_operation_waits_on_the_connection_of_a_long_one(members, waits):
    processes = at(0, send(0, 1, 1_000_000)), at(10 * US, Operation("all_to_all", members, 300))
    (_, short_ps), _ = simulate(plain(), *processes, fidelity="packet")
    assert (short_ps > 1000 * US) == waits
    assert from_tables(plain(), *processes)[0][1] == pytest.approx(short_ps, rel=0.02)


@pytest.mark.parametrize(("transport", "repeats"), [("go-back-n", True), ("selective", False)])
def test_tables_warn_where_reordering_makes_senders_repeat_themselves(transport, repeats):
    layout = {"kind": "leaf-spine", "gpus_per_leaf": 3}
    hardware = plain(8, layout=layout, routing="spray", transport={"kind": transport, "timeout": "20 ms"})
    sizes = tuple(tuple(150_000 * (1 + src) * (dst == 4 != src) for dst in range(8)) for src in range(8))
    process = at(0, Operation("all_to_all", tuple(range(8)), 0, bytes_between=sizes))
    assert bool(simulate(hardware, process, fidelity="packet")[1].retransmits) == repeats
    assert from_tables(hardware, process)[1] == repeats


def test_operations_that_a_fault_strikes_still_share_their_links():
    """Two senders of 300 us each into one receiver, whose link is down for 50 us."""
    hardware = plain(faults=[{"node": "gpu1", "at": "100 us", "duration": "50 us"}], link_retry=True, **RELIABLE)
    processes = [at(0, send(src, 1, 300_000)) for src in (0, 2)]
    ends_ps, warned = from_tables(hardware, *processes)
    assert warned and max(ends_ps) >= 650 * US
    assert max(ends_ps) == pytest.approx(max(simulate(hardware, *processes, fidelity="packet")[0]), rel=0.1)


@pytest.mark.parametrize(("control", "cuts"), [("dcqcn", True), ("none", False)])
def test_tables_warn_where_early_members_would_cut_the_rate_of_another_flow(control, cuts):
    """GPU 1 joins an exchange once a 1 ms message has reached it. GPUs 2 and 3 have sent to it from the start."""
    marking = {"ecn_min": "5 kB", "ecn_max": "10 kB", "ecn_probability": 1} if cuts else {}
    hardware = plain(transport=RELIABLE["transport"] | {"congestion_control": {"kind": control} | marking})

    def process(env, network):
        exchange = network.open(Operation("all_to_all", (1, 2, 3), 60_000), Usage())
        early = [exchange.arrive(member) for member in (1, 2)]
        yield from at(0, send(0, 1, 1_000_000))(env, network)
        yield env.all_of([*early, exchange.arrive(0)])
        return env.now

    ((tables_ps,), warned), ((packets_ps,), _) = (
        from_tables(hardware, process),
        simulate(hardware, process, fidelity="packet"),
    )
    assert (packets_ps > 1.1 * tables_ps) == cuts == warned


def test_a_gpu_alone_in_its_domain_does_not_slow_the_mesh_of_the_others():
    link = {"rate": "1 GB/s", "latency": "1 us"}
    system = {"gpus": 5, "domain": 4, "fabric": {"layout": "full-mesh", "link": link}, "scale_out": {"link": link}}
    hardware, sizes = Hardware(load_system(system)), ((0, 90_000, 0), (0, 0, 20_000), (50_000, 0, 0))
    assert hardware.wiring.networks[0].gpu_bandwidth_Bps == 3e9
    process = at(0, Operation("all_to_all", (0, 1, 2), 0, bytes_between=sizes))
    assert simulate(hardware, process)[0] == pytest.approx(simulate(hardware, process, fidelity="packet")[0], rel=0.01)


def test_tables_warn_of_a_shortened_operation_that_lasts_into_a_further_fault(monkeypatch):
    """It takes 1 ms with no fault and 10 ms with the first. Nine tenths of it run in packets."""
    monkeypatch.setattr(transients, "BUDGET_HOPS", 450)
    first = {"kind": "slow", "node": "gpu1", "at": "1 us", "rate": "0.1 GB/s"}
    second = first | {"at": "5 ms", "rate": "0.01 GB/s"}
    assert not from_tables(plain(faults=[first]), at(0, send(0, 1, 1_000_000)))[1]
    assert from_tables(plain(faults=[first, second]), at(0, send(0, 1, 1_000_000)))[1]


def test_a_long_uncertain_run_is_tried_in_packets_where_an_overflow_would_stall_it():
    hardware = plain(switch={"buffer": "20 kB"}, flow_control="none", transport="none")
    assert method(hardware, 2 * fidelity.AFFORDABLE_HOPS, senders=(0, 2), tables_only=True) == ("tables", True)
    with pytest.raises(SimulationError, match="overflowed"):
        method(hardware, 2 * fidelity.AFFORDABLE_HOPS, senders=(0, 2))
