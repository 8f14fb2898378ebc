"""Small fabrics and flows for tests."""

import numpy as np

import fabricsim as fs
from fabricsim.packet.engine import Engine
from fabricsim.packet.graph import MessageGraph
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.scenario import load_system

# A full packet is 4160 B, which takes 41.6 ns at 800 Gb/s.
PACKET_NS = 41.6
LINK_NS = 200
SWITCH_NS = 400

LEAF_SPINE = {"kind": "leaf-spine", "gpus_per_leaf": 16, "spines": 16}
SMALL_LEAF_SPINE = {"kind": "leaf-spine", "gpus_per_leaf": 4, "spines": 4}


def topology(gpus=2, faults=(), **fabric):
    """One store-and-forward switch with no flow control or recovery, unless `fabric` says otherwise."""
    base = {
        "link": {"rate": "800 Gb/s", "latency": "200 ns"},
        "switch": {"latency": "400 ns", "forwarding": "store-and-forward"},
        "framing": {"overhead": "64 B", "max_payload": "4096 B"},
        "flow_control": "none",
        "transport": "none",
    }
    for key in ("link", "switch"):
        fabric[key] = base[key] | fabric.get(key, {})
    return {"gpus": gpus, "fabric": base | fabric, "faults": list(faults)}


def traffic(system, pattern="pair", size_bytes=4096, seed=0, **changes):
    workload = {"kind": "traffic", "pattern": pattern, "size": f"{size_bytes} B"}
    return fs.run(system, workload, seed=seed, set={key.replace("__", "."): value for key, value in changes.items()})


def time_ns(*arguments, **keywords):
    return traffic(*arguments, **keywords).time_s * 1e9


def engine_for(system, seed=0):
    return Engine(Hardware(load_system(system)), seed)


def run_graph(engine, graph, exits, traffic_class="default"):
    """Run until every exit has opened. Returns the flight and each exit's time in nanoseconds."""
    flight = engine.submit(graph, exits=exits, traffic_class=traffic_class)
    opened_ns = {}
    while len(opened_ns) < len(flight.exits):
        opened = engine.advance()
        if not opened:
            raise engine.stall()
        opened_ns |= dict.fromkeys(opened, engine.now_ps / 1000)
    engine.settle()
    return flight, np.array([opened_ns[gate] for gate in flight.exits])


def run_flows(system, src, dst, size_bytes, seed=0, **how):
    """Start these flows together. Returns the engine and each flow's finish in nanoseconds."""
    engine, graph = engine_for(system, seed), MessageGraph()
    start, end = graph.gates(2)
    graph.send(src, dst, size_bytes, start, end, **how)
    flight, _ = run_graph(engine, graph, [end])
    return engine, engine.messages(flight)["finish_ps"] / 1000
