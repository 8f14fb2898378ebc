"""`--audit` of a run: some of its steps again, with their overlap, losses and faults, from tables and in packets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import simpy

from fabricsim.network.audit import audit_operations, compared
from fabricsim.network.cost import CostEstimator
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.fidelity import expected_errors
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.program.program import Program
from fabricsim.program.runner import Runner
from fabricsim.program.size import first_draw, rough_hops
from fabricsim.results.result import Result
from fabricsim.spec.units import PS_PER_S

# For each step, over all its seeds: about ten seconds.
BUDGET_HOPS = 30_000_000
# Where frames are lost, the means of this many seeds are compared.
LOSSY_SEEDS = 8
_ALL_REPEATS = 2**20


class Sampled(NamedTuple):
    name: str
    program: Program
    start_ps: int


def _length_ps(schedule: FaultSchedule, sampled: Sampled, seed: int, in_packets: bool) -> int:
    env = simpy.Environment(sampled.start_ps)
    network = (
        PacketNetwork(env, schedule.hardware, schedule.library, seed)
        if in_packets
        else FastNetwork(env, schedule, seed)
    )
    program = replace(sampled.program, chances=np.random.default_rng(seed).integers(2**62, size=1))
    run = Runner(env, network).run_alone(program)
    network.finish(int(env.now), 0)
    assert run, "a step that stalls ends with the network's own error"
    return int(run.ends_ps[0]) - sampled.start_ps


def _step_row(schedule: FaultSchedule, sampled: Sampled, seed: int) -> dict[str, Any] | None:
    """A step that is too long for packets keeps fewer of its layers, if all its ranks run the same ones."""
    estimator = CostEstimator(schedule.hardware)
    hops = rough_hops(sampled.program, estimator)
    seeds = LOSSY_SEEDS if expected_errors(schedule.hardware, hops) > 0.1 else 1
    for repeats in (_ALL_REPEATS, 64, 16, 4, 2) if len(sampled.program.parts) == 1 else (_ALL_REPEATS,):
        short = sampled._replace(program=first_draw(sampled.program, repeats))
        if 0 < seeds * rough_hops(short.program, estimator) <= BUDGET_HOPS:
            times_ps = (
                np.mean([_length_ps(schedule, short, seed + n, way) for n in range(seeds)]) for way in (False, True)
            )
            row = {
                "kind": sampled.name,
                "start_s": sampled.start_ps / PS_PER_S,
                "whole": repeats == _ALL_REPEATS,
                "seeds": seeds,
            }
            return row | compared(*map(float, times_ps))
    return None


def audited(result: Result, schedule: FaultSchedule, samples: Sequence[Sampled]) -> Result:
    """The result with an `audit` section, and the same in a line."""
    ops = [(op, repeats) for each in samples for op, repeats in each.program.collectives if not op.bytes_to]
    ops.sort(key=lambda pair: -pair[1] * pair[0].operations[0].rough_bytes)
    operations = ((op.operation(0, repeat), op.usage) for op, repeats in ops for repeat in range(min(repeats, 4)))
    section = audit_operations(schedule, operations)
    section["steps"] = [row for each in samples if (row := _step_row(schedule, each, result.seed))]
    rows = [(row["error"], row["op"]) for row in section["operations"]]
    rows += [(row["error"], f"the {row['kind']}") for row in section["steps"]]
    line = "audit: no operation ran that is small enough to check"
    if rows:
        section["worst_error"], where = max(rows, key=lambda row: abs(row[0]))
        checked = f"steps ({len(section['steps'])}) and lone operations ({len(section['operations'])})"
        worst = f"{section['worst_error']:+.2%} ({where})"
        line = f"audit: against packet runs of {checked}, the worst error is {worst}"
        if result.sections["fast"]["method"] == "packets":
            line += "; that is the tables' error, and this run went through the packet core"
    return replace(result, warnings=[*result.warnings, line], sections=result.sections | {"audit": section})
