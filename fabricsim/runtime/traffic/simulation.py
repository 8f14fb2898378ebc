"""`kind: traffic`: bare flows with no library cost. The run ends when the last byte is delivered."""

import numpy as np

from fabricsim.packet.core.framing import packet_wire_bytes
from fabricsim.packet.core.state import NEVER
from fabricsim.packet.counters import link_table, totals
from fabricsim.packet.engine import Engine, Flight
from fabricsim.packet.graph import PULLED, PUSHED, MessageGraph
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.sizing.endpoint import outstanding_warning
from fabricsim.results.percentiles import summarise
from fabricsim.results.result import Columns, NetworkTotals, Result
from fabricsim.runtime.traffic.flows import MAX_FLOWS, Flows, pattern_flows, read_flows
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.units import PS_PER_S
from fabricsim.spec.workload import Traffic
from fabricsim.topology.plane import Ints

FIRST_SAMPLE_PS = 100_000
MAX_SAMPLES = 400


def check(scenario: Scenario, workload: Traffic) -> None:
    gpus, error = scenario.topology.gpus, scenario.workload_document.error
    ranks = workload.ranks or gpus
    if ranks > gpus:
        raise error(
            "ranks",
            f"{ranks} ranks need more than the {gpus} GPUs of {scenario.topology.name}; use fewer or raise `gpus`",
        )
    if ranks < 2:
        raise error("ranks", "traffic needs two ranks or more")
    if workload.pattern == "all-to-all" and ranks * (ranks - 1) > MAX_FLOWS:
        raise error("ranks", f"an all-to-all of {ranks} passes the limit of {MAX_FLOWS:,} flows; use fewer ranks")


def _flows(workload: Traffic, ranks: int, seed: int) -> Flows:
    if workload.file:
        return read_flows(workload.file, ranks)
    return pattern_flows(str(workload.pattern), ranks, workload.size_bytes or 0, seed)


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


def _issue_ps(flows: Flows, workload: Traffic) -> Ints:
    """A GPU issues the flows that it starts together side by side, so each takes the time of them all."""
    if workload.issue_rate_Bps is None:
        return np.zeros_like(flows.size_bytes)
    issuers = flows.dst if workload.direction == "pull" else flows.src
    batch = np.unique(np.array([issuers, flows.start_ps]), axis=1, return_inverse=True)[1]
    return np.rint(np.bincount(batch, flows.size_bytes)[batch] * PS_PER_S / workload.issue_rate_Bps).astype(np.int64)


def _limit_warnings(flows: Flows, workload: Traffic, hardware: Hardware, finish_ps: Ints) -> list[str]:
    """Where the endpoint holds these flows below what their links could carry."""
    pulls, span, found = workload.direction == "pull", hardware.topology.domain_gpus, []
    for number, sizing in enumerate(hardware.sizings):
        rows, endpoint = (flows.src // span != flows.dst // span) == number, sizing.spec.endpoint
        if not rows.any():
            continue
        issued_bytes = np.bincount((flows.dst if pulls else flows.src)[rows], flows.size_bytes[rows]).max()
        limit_bytes = endpoint.outstanding_bytes if pulls or sizing.spec.answers_stores else None
        # Under half of what Little's law allows, something else was the limit.
        allowed_bytes = (
            (limit_bytes or 0) * np.max((finish_ps - flows.start_ps)[rows]) / max(1, 2 * sizing.network.idle_latency_ps)
        )
        if limit_bytes and limit_bytes < min(issued_bytes, sizing.line_rate_bytes) and allowed_bytes < 2 * issued_bytes:
            found.append(outstanding_warning(sizing.network.name, limit_bytes))
        format, usual_bytes = sizing.fabric.format, int(np.median(flows.size_bytes[rows]))
        small_ps = sizing.time_ps(packet_wire_bytes(format, min(usual_bytes, format.payload_bytes), True))
        if rows.sum() > 1 and small_ps < endpoint.packet_time_ps <= sizing.time_ps(format.wire_bytes):
            limit = "so the endpoint, not the link, is the limit"
            found.append(f"{sizing.network.name}.endpoint.packet_time: is longer than these flows' packets, {limit}")
    return found


def _submit(engine: Engine, flows: Flows, workload: Traffic, number: int) -> Flight:
    """The flows of one traffic class."""
    rows, graph = flows.traffic_class == number, MessageGraph()
    starts_ps, start = np.unique(flows.start_ps[rows], return_inverse=True)
    starts, end = graph.gates(len(starts_ps), starts_ps), graph.gates(1)
    kind, issue_ps = PULLED if workload.direction == "pull" else PUSHED, _issue_ps(flows, workload)[rows]
    graph.send(
        flows.src[rows], flows.dst[rows], flows.size_bytes[rows], starts[start], end, kind=kind, issue_ps=issue_ps
    )
    return engine.submit(graph, exits=end, traffic_class=flows.classes[number])


def _follow(
    flows: Flows, workload: Traffic, hardware: Hardware, seed: int
) -> tuple[Ints, NetworkTotals, dict[str, Columns], list[str]]:
    """Each flow's finish, with totals, tables and warnings. The core's memory is freed on return."""
    engine = Engine(hardware, seed)
    flights = [_submit(engine, flows, workload, number) for number in range(len(flows.classes))]
    tables = _run_to_the_end(engine, len(flights))
    time_ps = engine.now_ps
    engine.settle()
    finish_ps = np.zeros_like(flows.start_ps)
    for number, flight in enumerate(flights):
        finish_ps[flows.traffic_class == number] = engine.messages(flight)["finish_ps"]
    tables["links"] = link_table(hardware, engine.memory, time_ps)
    return finish_ps, totals(engine.memory), tables, engine.faults.warnings


def run(scenario: Scenario, workload: Traffic, hardware: Hardware, options: RunOptions) -> Result:
    """Bare flows have no operations to cache, so they always run packet by packet."""
    topology = scenario.topology
    ranks = workload.ranks or topology.gpus
    flows = _flows(workload, ranks, options.seed)
    finish_ps, network, tables, warnings = _follow(flows, workload, hardware, options.seed)
    warnings += _limit_warnings(flows, workload, hardware, finish_ps)
    time_s, completion_s = int(finish_ps.max()) / PS_PER_S, (finish_ps - flows.start_ps) / PS_PER_S
    tables["messages"] = {
        "src": flows.src,
        "dst": flows.dst,
        "class": np.array(flows.classes, dtype=object)[flows.traffic_class],
        "bytes": flows.size_bytes,
        "start_s": flows.start_ps / PS_PER_S,
        "completion_s": completion_s,
    }
    known = {name for fabric in topology.fabrics.values() for name in fabric.classes} | {"default"}
    unknown = [name for name in flows.classes if name not in known]
    return Result(
        topology=topology.name,
        workload=workload.name,
        fidelity="packet",
        seed=options.seed,
        time_s=time_s,
        breakdown_s={"compute": 0.0, "library": 0.0, "wire": time_s, "waiting": 0.0},
        network=network,
        warnings=warnings + [f"the topology has no class '{name}', so it shares the first" for name in unknown],
        sections={
            "ranks": len(np.union1d(flows.src, flows.dst)) if workload.file else ranks,
            "messages": {"count": len(flows.src), "completion_s": summarise(completion_s)},
        },
        tables=tables,
    )
