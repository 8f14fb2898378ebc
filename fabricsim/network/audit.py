"""`--audit` of operations: each alone on a fault-free fabric, from tables and then whole, packet by packet."""

from collections.abc import Iterable
from typing import Any

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.interface import Network, Usage, arrive_together
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.spec.units import PS_PER_S

AUDITED = 8
# An operation with more would take minutes.
MOST_BYTES = 120 * 10**9


def compared(fast_ps: float, packet_ps: float) -> dict[str, float]:
    error = fast_ps / packet_ps - 1 if packet_ps else 0.0
    return {"fast_s": fast_ps / PS_PER_S, "packet_s": packet_ps / PS_PER_S, "error": error}


def _row(schedule: FaultSchedule, operation: Operation, usage: Usage) -> dict[str, Any]:
    def run(env: simpy.Environment, network: Network) -> tuple[str, float]:
        call = network.open(operation, usage)
        env.run(arrive_together(env, call, len(operation.gpus)))
        return call.algorithm, env.now

    algorithm, fast_ps = run(env := simpy.Environment(), FastNetwork(env, schedule, 0))
    _, packet_ps = run(env := simpy.Environment(), PacketNetwork(env, schedule.hardware, schedule.library, 0))
    size_bytes = operation.size_bytes * (operation.routing.tokens if operation.routing else 1)
    row = {"op": operation.name, "algorithm": algorithm, "ranks": len(operation.gpus), "bytes": size_bytes}
    return row | compared(fast_ps, packet_ps)


def audit_operations(schedule: FaultSchedule, weightiest: Iterable[tuple[Operation, Usage]]) -> dict[str, Any]:
    """The first of each kind, then the next of each."""
    kinds: dict[object, list[tuple[Operation, Usage]]] = {}
    for operation, usage in dict.fromkeys(weightiest):
        if operation.rough_bytes <= MOST_BYTES:
            kinds.setdefault((operation.name, len(operation.gpus)), []).append((operation, usage))
    chosen = [each[turn] for turn in range(AUDITED) for each in kinds.values() if turn < len(each)][:AUDITED]
    clean = FaultSchedule(schedule.fault_free.benchmark.hardware, schedule.library, schedule.budget_hops)
    rows = [_row(clean, *pair) for pair in chosen]
    return {"operations": rows, "worst_error": max((row["error"] for row in rows), key=abs, default=None)}
