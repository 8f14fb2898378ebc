"""Choosing the network that a run uses.

`fast` reads tables of packet runs. It sends the run itself through the packet core instead where that costs no more
than the tables would, and where the tables cannot be trusted and the run is short enough.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.cores import side_by_side, using_cores
from fabricsim.network.cost import CostEstimator
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.fast.shortening import BUDGET_HOPS
from fabricsim.network.interface import Network, SharedNetwork, Usage, arrive_together
from fabricsim.network.packet_network import OverBudget, PacketNetwork
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.link_errors import worst_frame_loss
from fabricsim.spec.errors import PastTheClock, SimulationError
from fabricsim.spec.library import Library
from fabricsim.spec.options import RunOptions

# About half a second of packets, and about eight. Hops are counted, not seconds, so that results repeat.
CHEAP_HOPS, AFFORDABLE_HOPS = 1_500_000, 25_000_000
# A run that passes its budget by this factor was misjudged, and starts again from tables.
_OVERRUN = 2
_NOTABLE_ERRORS = 0.01

Outcome = TypeVar("Outcome")


def expected_errors(hardware: Hardware, hops: float) -> float:
    """At most, as if every link were the worst."""
    faults, networks = hardware.topology.faults, hardware.wiring.networks
    return hops * max(worst_frame_loss(each, each.fabric.framing.max_payload_bytes, faults) for each in networks)


def _may_overflow_for_good(hardware: Hardware) -> bool:
    fabrics = hardware.topology.fabrics.values()
    return any(each.flow_control.kind != "credit" and each.transport.kind == "none" for each in fabrics)


def run_on_network(
    schedule: FaultSchedule,
    options: RunOptions,
    hops: float,
    run: Callable[[simpy.Environment, SharedNetwork], Outcome],
    cheap_hops: float = CHEAP_HOPS,
) -> Outcome:
    """`hops` is a rough cost of the whole run in packets. Unless `options` say `tables_only`, `run` may be repeated."""
    hardware, library = schedule.hardware, schedule.library

    def within_clock(env: simpy.Environment, network: SharedNetwork) -> Outcome:
        try:
            return run(env, network)
        except OverflowError as error:
            raise PastTheClock(
                "the run outlasts the clock, which ends after 106 simulated days; "
                "check the units of sizes and of `fabric.link.rate`, or run less"
            ) from error

    def in_packets(budget_hops: float | None) -> Outcome:
        env = simpy.Environment()
        return within_clock(env, PacketNetwork(env, hardware, library, options.seed, budget_hops))

    if options.fidelity == "packet":
        return in_packets(None)
    affordable = 0 < hops <= AFFORDABLE_HOPS and not options.tables_only
    disturbed = bool(hardware.topology.faults) or expected_errors(hardware, hops) > _NOTABLE_ERRORS
    if affordable and (disturbed or hops <= cheap_hops):
        with suppress(OverBudget):
            return in_packets(_OVERRUN * (AFFORDABLE_HOPS if disturbed else cheap_hops))
        affordable = not disturbed
    env = simpy.Environment()
    network = FastNetwork(env, schedule, options.seed)
    try:
        outcome = within_clock(env, network)
    except SimulationError:
        # A sample point may stall where the run itself would not.
        if affordable:
            with suppress(OverBudget):
                return in_packets(_OVERRUN * AFFORDABLE_HOPS)
        raise
    if affordable and network.is_uncertain and network.hops <= AFFORDABLE_HOPS:
        with suppress(OverBudget):
            return in_packets(_OVERRUN * AFFORDABLE_HOPS)
    elif network.is_uncertain and _may_overflow_for_good(hardware) and not options.tables_only:
        # Such a stall tends to come early, so a run that is too long to finish in packets may still show it.
        with suppress(OverBudget):
            return in_packets(AFFORDABLE_HOPS)
    return outcome


class Cost(NamedTuple):
    """An operation alone, from all members arriving together until the last finishes."""

    algorithm: str
    time_ps: int
    library_ps: int
    payload_bytes: int
    wire_bytes: int


def time_operations(
    hardware: Hardware,
    library: Library,
    operations: Iterable[Operation],
    options: RunOptions,
    budget_hops: int = BUDGET_HOPS,
) -> tuple[list[Cost], list[str]]:
    """Each operation alone from time 0, with the system's errors and faults; and warnings."""
    schedule, estimator = FaultSchedule(hardware, library, budget_hops), CostEstimator(hardware)

    def time(numbered: tuple[int, Operation]) -> tuple[Cost, list[str]]:
        number, operation = numbered
        seeded = RunOptions(options.fidelity, (options.seed + number * 2**32) % 2**63, tables_only=options.tables_only)
        hops = estimator.rough_hops(1, len(operation.gpus) ** 2, operation.rough_bytes)
        # A lone operation's sample point is already its own packet run, and is cached.
        return run_on_network(schedule, seeded, hops, partial(_time_alone, operation), cheap_hops=0)

    numbered = list(enumerate(operations))
    # The user's own code is never called from two threads.
    has_user_code = hardware.calls_python or not all(isinstance(each.algorithm, str) for _, each in numbered)
    with using_cores(1 if has_user_code else None):
        runs = side_by_side(time, numbered)
    return [cost for cost, _ in runs], list(dict.fromkeys(warning for _, each in runs for warning in each))


def _time_alone(operation: Operation, env: simpy.Environment, network: Network) -> tuple[Cost, list[str]]:
    call, ends_ps = network.open(operation, Usage()), []
    arrive_together(env, call, len(operation.gpus)).callbacks.append(lambda _: ends_ps.append(int(env.now)))
    env.run()
    time_ps = max(ends_ps, default=0)
    totals, _, warnings = network.finish(time_ps, time_ps)
    library_ps = min(time_ps, call.library_ps)
    return Cost(call.algorithm, time_ps, library_ps, totals.payload_bytes, totals.wire_bytes), warnings
