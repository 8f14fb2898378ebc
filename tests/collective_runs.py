"""One collective, packet by packet."""

from functools import cache

from fabricsim.collectives.planner import make_plan
from fabricsim.collectives.registry import BUILT_IN
from fabricsim.network.lowering import lower
from fabricsim.packet.counters import totals
from fabricsim.packet.engine import Engine
from fabricsim.packet.hardware import Hardware
from fabricsim.spec.library import OPERATIONS, Library
from fabricsim.spec.scenario import load_library, load_system


@cache
def hardware(name, **changes):
    return Hardware(load_system(name, {key.replace("__", "."): value for key, value in changes.items()}))


@cache
def library(name):
    return load_library(name, hardware("hgx-h100").system)


def one_protocol(**keys):
    return Library.model_validate({"protocols": {"only": {"operations": OPERATIONS} | keys}})


def run(hardware, library, operation, arrivals_ps=None):
    """Each member's finish, and the network's totals."""
    plan = make_plan(operation, library, hardware.topology)
    engine = Engine(hardware)
    flight = engine.submit(*lower(plan, operation.gpus))
    for member, entry in enumerate(flight.entries):
        engine.signal(int(entry), arrivals_ps[member] if arrivals_ps else 0)
    finishes_ps = {}
    while opened := engine.advance():
        finishes_ps |= dict.fromkeys(opened, engine.now_ps)
    return [finishes_ps[gate] for gate in flight.exits.tolist()], totals(engine.memory)


ALGORITHMS_OF = {name: [each.name for each in BUILT_IN if name in each.operations] for name in OPERATIONS}
