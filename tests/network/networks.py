"""Small systems, and running operations on them at either fidelity."""

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.shortening import BUDGET_HOPS
from fabricsim.network.fidelity import make_network, time_operations
from fabricsim.packet.hardware import Hardware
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
    return time_operations(hardware, library, [operation], RunOptions(fidelity), budget_hops).costs[0]


def simulate(hardware, *processes, fidelity="fast", seed=0, library=IDEAL):
    """Each process is given the environment and the network. Returns what they return, and the totals."""
    env = simpy.Environment()
    network = make_network(env, hardware, library, RunOptions(fidelity, seed))
    running = [env.process(process(env, network)) for process in processes]
    env.run()
    totals = network.finish(int(env.now))[0]
    return [process.value for process in running], totals


def at(start_ps, operation, runs=1):
    """A process that runs the operation back to back from then, and returns when each run ended."""

    def process(env, network):
        yield env.timeout(start_ps)
        ends_ps = []
        for _ in range(runs):
            call = network.open(operation)
            yield env.all_of([call.arrive(member) for member in range(len(operation.gpus))])
            ends_ps.append(env.now)
        return ends_ps if runs > 1 else ends_ps[0]

    return process
