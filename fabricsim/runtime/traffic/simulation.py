"""`kind: traffic`: bare flows with no library cost. The run ends when the last byte is delivered."""

import numpy as np

from fabricsim.network.flows import Delivery, FlowSet
from fabricsim.network.planes import follow_apart
from fabricsim.packet.core.state import NEVER
from fabricsim.packet.counters import link_table, totals
from fabricsim.packet.engine import Engine
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Columns, NetworkTotals, Result
from fabricsim.runtime.traffic import placed
from fabricsim.runtime.traffic.flows import MAX_FLOWS
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.units import PS_PER_S
from fabricsim.spec.workload import Traffic

FIRST_SAMPLE_PS = 100_000
MAX_SAMPLES = 400


def check_ranks(scenario: Scenario, workload: Traffic, ranks: int) -> None:
    gpus, error = scenario.topology.gpus, scenario.workload_document.error
    if ranks > gpus:
        raise error(
            "ranks",
            f"{ranks} ranks need more than the {gpus} GPUs of {scenario.topology.name}; use fewer or raise `gpus`",
        )
    if ranks < 2:
        raise error("ranks", "traffic needs two ranks or more")
    if workload.receivers >= ranks:
        raise error("receivers", f"leave none of the {ranks} ranks to send; use fewer")
    if workload.pattern == "all-to-all" and ranks * (ranks - 1) > MAX_FLOWS:
        raise error("ranks", f"an all-to-all of {ranks} passes the limit of {MAX_FLOWS:,} flows; use fewer ranks")


def check(scenario: Scenario, workload: Traffic) -> None:
    check_ranks(scenario, workload, workload.ranks or scenario.topology.gpus)
    if workload.is_endless:
        raise scenario.workload_document.error("duration", "missing; outside a mix a `load` needs one, such as '1 ms'")


def check_count(scenario: Scenario, flows: float) -> None:
    if flows > MAX_FLOWS:
        problem = f"makes about {flows:,.0f} flows, past the limit of {MAX_FLOWS:,}"
        raise scenario.workload_document.error("load", f"{problem}; use a larger `size` or a shorter `duration`")


def _run_to_the_end(engine: Engine, exits: int) -> dict[str, Columns]:
    """With faults, this also samples the bytes delivered, so that goodput can be plotted around them."""
    faults, samples, period_ps = engine.hardware.topology.faults, [(0, 0)], FIRST_SAMPLE_PS
    while exits:
        if len(samples) > MAX_SAMPLES:
            samples, period_ps = samples[::2], 2 * period_ps
        opened = engine.advance(engine.now_ps + period_ps if faults else NEVER)
        if not opened and engine.is_idle:
            raise engine.stall()
        exits -= len(opened)
        samples.append((engine.now_ps, engine.core.delivered_bytes))
    if not faults:
        return {}
    times_ps, delivered_bytes = np.array(samples).T
    starts_s = np.array([fault.at_ps for fault in faults]) / PS_PER_S
    ends_s = starts_s + np.array([fault.duration_ps or np.nan for fault in faults]) / PS_PER_S
    return {
        "goodput": {"time_s": times_ps / PS_PER_S, "delivered_bytes": delivered_bytes},
        "faults": {
            "kind": np.array([fault.kind for fault in faults], dtype=object),
            "start_s": starts_s,
            "end_s": ends_s,
        },
    }


def _follow(
    sets: list[FlowSet], hardware: Hardware, seed: int
) -> tuple[list[Delivery], NetworkTotals, dict[str, Columns], list[str]]:
    """The flows of each class, with totals, tables and warnings. The core's memory is freed on return."""
    if apart := follow_apart(sets, hardware, seed):
        finishes_ps, memory = apart
        deliveries = [Delivery(flows, each, len(each)) for flows, each in zip(sets, finishes_ps, strict=True)]
        time_ps = max(int(each.max()) for each in finishes_ps)
        return deliveries, totals(memory), {"links": link_table(hardware, memory, time_ps)}, []
    engine, flights = Engine(hardware, seed), []
    for flows in sets:
        graph, end = flows.graph()
        flights.append(engine.submit(graph, exits=end, traffic_class=flows.traffic_class))
    tables = _run_to_the_end(engine, len(flights))
    time_ps = engine.now_ps
    engine.settle()
    deliveries = [
        Delivery(flows, engine.messages(flight)["finish_ps"].astype(np.int64), len(flows.src))
        for flows, flight in zip(sets, flights, strict=True)
    ]
    tables["links"] = link_table(hardware, engine.memory, time_ps)
    return deliveries, totals(engine.memory), tables, engine.faults.warnings


def run(scenario: Scenario, workload: Traffic, hardware: Hardware, options: RunOptions) -> Result:
    """Bare flows have no operations to cache, so they always run packet by packet."""
    topology = scenario.topology
    ranks = workload.ranks or topology.gpus
    flows = placed.flows_of(workload, ranks, options.seed)
    sets = placed.flow_sets(flows, workload, range(ranks))
    if workload.duration_ps:
        load = placed.load_of(sets[0], workload, hardware, options.seed)
        check_count(scenario, workload.duration_ps / load.mean_gap_ps)
        sets = [FlowSet.joined(list(load.windows(workload.duration_ps)))]
    deliveries, network, tables, warnings = _follow(sets, hardware, options.seed)
    time_s = max(int(each.finish_ps.max()) for each in deliveries) / PS_PER_S
    tables["messages"] = placed.messages_table(deliveries, flows)
    return Result(
        topology=topology.name,
        workload=workload.name,
        fidelity="packet",
        seed=options.seed,
        time_s=time_s,
        breakdown_s={"compute": 0.0, "library": 0.0, "wire": time_s, "waiting": 0.0},
        network=network,
        warnings=[*flows.warnings, *warnings, *placed.flow_warnings(deliveries, hardware)],
        sections={
            "ranks": flows.ranks if workload.file else ranks,
            "messages": placed.messages_section(deliveries, tables["messages"]),
            **flows.sections,
        },
        tables=tables,
    )
