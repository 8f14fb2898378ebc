"""Choosing the network that a run uses."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.audit import Audit
from fabricsim.network.fast.epochs import Schedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.fast.shortening import BUDGET_HOPS
from fabricsim.network.interface import Cost, Network
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.library import Library
from fabricsim.spec.options import RunOptions


def make_network(env: simpy.Environment, hardware: Hardware, library: Library, options: RunOptions) -> Network:
    if options.fidelity == "packet":
        return PacketNetwork(env, hardware, library, options.seed)
    return FastNetwork(env, Schedule(hardware, library, BUDGET_HOPS), options)


class Timings(NamedTuple):
    costs: list[Cost]
    warnings: list[str]
    audit: dict[str, Any] | None


def time_operations(
    hardware: Hardware,
    library: Library,
    operations: Iterable[Operation],
    options: RunOptions,
    budget_hops: int = BUDGET_HOPS,
) -> Timings:
    """Each operation alone from time 0, with the system's errors and faults."""
    schedule, runs = Schedule(hardware, library, budget_hops), []
    audit = Audit(schedule.sound)
    for number, operation in enumerate(operations):
        env, seed = simpy.Environment(), (options.seed + number * 2**32) % 2**63
        if options.fidelity == "packet":
            runs.append(_time_alone(env, PacketNetwork(env, hardware, library, seed), operation))
            continue
        schedule.rewind()
        runs.append(_time_alone(env, FastNetwork(env, schedule, RunOptions(seed=seed)), operation))
        profile = schedule.sound.exact(operation)
        audit.watch(profile, 1)
    warnings = list(dict.fromkeys(warning for _, each in runs for warning in each))
    audited = options.audit and options.fidelity != "packet"
    return Timings([cost for cost, _ in runs], warnings, audit.report()[0] if audited else None)


def _time_alone(env: simpy.Environment, network: Network, operation: Operation) -> tuple[Cost, list[str]]:
    call, ends_ps = network.open(operation), []

    def run() -> Generator[simpy.Event, Any, None]:
        yield env.all_of([call.arrive(member) for member in range(len(operation.gpus))])
        ends_ps.append(int(env.now))

    env.process(run())
    env.run()
    totals, _, warnings = network.finish(max(ends_ps, default=0))
    library_ps = min(ends_ps[0], call.library_ps)
    return Cost(call.algorithm, ends_ps[0], library_ps, totals.payload_bytes, totals.wire_bytes), warnings
