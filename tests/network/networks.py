"""Small systems, and running operations on them in packets or from the fast fidelity's tables."""

import numpy as np
import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.fast.shortening import BUDGET_HOPS
from fabricsim.network.fidelity import time_operations
from fabricsim.network.interface import Usage, arrive_together
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.packet.hardware import Hardware
from fabricsim.program.program import Block, Collective, Kernel, Part, Program
from fabricsim.program.runner import Runner
from fabricsim.spec.library import Library
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import load_system

STUDY = ["roce-256", "sue-256", "ualink-256", "nvlink-256"]
US = 10**6
MIB = 2**20
IDEAL = Library()


def study(name, gpus=16, **fabric):
    settings = {"gpus": gpus} | {f"fabric.{key.replace('__', '.')}": value for key, value in fabric.items()}
    if name == "nvlink-256":
        settings |= {"fabric.layout.gpus_per_leaf": 8, "fabric.layout.links_per_spine": 4}
    return Hardware(load_system(name, settings))


def plain(gpus=4, planes=1, faults=(), **fabric):
    """Links of 1 byte a nanosecond and 1 us, no headers, and nothing else that takes time."""
    base = {
        "layout": {"kind": "single-tier", "planes": planes},
        "link": {"rate": "1 GB/s", "latency": "1 us"},
        "framing": {"overhead": "0 B", "max_payload": "1000 B"},
    }
    return Hardware(load_system({"gpus": gpus, "fabric": base | fabric, "faults": list(faults)}))


def send(src, dst, size_bytes, **more):
    return Operation("send_recv", (src, dst), size_bytes, **more)


def alone(hardware, operation, fidelity="fast", budget_hops=BUDGET_HOPS, library=IDEAL):
    return time_operations(hardware, library, [operation], RunOptions(fidelity, tables_only=True), budget_hops)[0][0]


def _simulate(hardware, processes, fidelity, seed, library):
    env = simpy.Environment()
    if fidelity == "packet":
        network = PacketNetwork(env, hardware, library, seed)
    else:
        network = FastNetwork(env, FaultSchedule(hardware, library), seed)
    running = [env.process(process(env, network)) for process in processes]
    env.run()
    totals, _, warnings = network.finish(int(env.now), int(env.now))
    return [process.value for process in running], totals, warnings


def simulate(hardware, *processes, fidelity="fast", seed=0, library=IDEAL):
    """Each process is given the environment and the network. Returns what they return, and the totals."""
    return _simulate(hardware, processes, fidelity, seed, library)[:2]


def from_tables(hardware, *processes):
    """What the processes return, and whether the run warns."""
    values, _, warnings = _simulate(hardware, processes, "fast", 0, IDEAL)
    return values, bool(warnings)


def at(start_ps, operation, runs=1, exact=True):
    """A process that runs the operation from then, with all members together. Returns when each run ended."""

    def process(env, network):
        yield env.timeout(start_ps)
        ends_ps = []
        for _ in range(runs):
            call = network.open(operation, Usage(exact))
            yield arrive_together(env, call, len(operation.gpus))
            ends_ps.append(env.now)
        return ends_ps if runs > 1 else ends_ps[0]

    return process


def in_a_row(operation, runs):
    """A process in which each member starts a run as soon as it has finished the last. Returns when each ended."""

    def process(env, network):
        ranks = tuple(range(len(operation.gpus)))
        block = Block([Collective(operations=(operation,), groups=(ranks,), usage=Usage(silence_ps=0))], runs)
        run = yield from Runner(env, network).run(Program(len(ranks), [Part(ranks, [block])], np.zeros(1, int)))
        return [row.finish_ps for row in run.schedule.collective_rows()]

    return process


def stepping(operation, count, kernels_ps, stop_ps=None):
    """A process that runs a step for each of `kernels_ps`: that kernel and the operation, `count` times over."""

    def process(env, network):
        runner, ranks, ends_ps = Runner(env, network), tuple(range(len(operation.gpus))), []
        if stop_ps is not None:
            env.timeout(stop_ps).callbacks.append(lambda _: runner.stop())
        while len(ends_ps) < len(kernels_ps) and (stop_ps is None or env.now < stop_ps):
            left_ps = np.array(kernels_ps[len(ends_ps) :])
            collective = Collective(
                operations=(operation,), groups=(ranks,), usage=Usage(silence_ps=int(left_ps[0]) if count > 1 else None)
            )
            block = Block([Kernel(time_ps=left_ps[:, None, None]), collective], count)
            chances = np.arange(len(ends_ps), len(kernels_ps)) * 2**24
            run = yield from runner.run(Program(len(ranks), [Part(ranks, [block])], chances))
            ends_ps += run.ends_ps.tolist()
        return np.array(ends_ps)

    return process
