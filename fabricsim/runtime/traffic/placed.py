"""A `traffic` workload on GPUs of the fabric, and what its result says of the flows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fabricsim.network.flows import Delivery, FlowSet, Load
from fabricsim.packet.core.framing import packet_wire_bytes
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.sizing.endpoint import outstanding_warning
from fabricsim.results.percentiles import summarise
from fabricsim.results.result import Columns
from fabricsim.runtime.traffic.flows import Flows, pattern_flows
from fabricsim.spec.units import PS_PER_S
from fabricsim.spec.workload import Traffic
from fabricsim.topology.plane import Ints


def flows_of(workload: Traffic, ranks: int, seed: int) -> Flows:
    if workload.file:
        from fabricsim.runtime.traffic.flow_files import read_flows

        return read_flows(workload.file, ranks, workload.columns)
    return pattern_flows(str(workload.pattern), ranks, workload.size_bytes or 0, seed, workload.receivers)


def _issue_ps(flows: Flows, workload: Traffic) -> Ints:
    """A GPU issues the flows that it starts together side by side, so each takes the time of them all."""
    if workload.issue_rate_Bps is None:
        return np.zeros_like(flows.size_bytes)
    issued_bytes: np.ndarray = flows.size_bytes
    if not workload.load:
        issuers = flows.dst if workload.direction == "pull" else flows.src
        batch = np.unique(np.array([issuers, flows.start_ps]), axis=1, return_inverse=True)[1]
        issued_bytes = np.bincount(batch, flows.size_bytes)[batch]
    return np.array(np.rint(issued_bytes / workload.issue_rate_Bps * PS_PER_S), np.int64)


def flow_sets(flows: Flows, workload: Traffic, gpus: Sequence[int]) -> list[FlowSet]:
    """One for each traffic class. `gpus` has each rank's."""
    place, pulled = np.array(gpus), workload.direction == "pull"
    columns = place[flows.src], place[flows.dst], flows.size_bytes, flows.start_ps, _issue_ps(flows, workload)
    if len(flows.classes) == 1:
        return [FlowSet(*columns, pulled, flows.classes[0])]
    return [
        FlowSet(*columns, pulled, name).rows(flows.traffic_class == number) for number, name in enumerate(flows.classes)
    ]


def load_of(choices: FlowSet, workload: Traffic, hardware: Hardware, seed: int) -> Load:
    """Each of the pattern's flows comes as often as any other."""
    assert workload.load
    span = hardware.topology.domain_gpus
    network, busiest_s = (choices.src // span != choices.dst // span).astype(np.intp), 0.0
    for number, each in enumerate(hardware.wiring.networks):
        for ends in (choices.src, choices.dst) if (rows := network == number).any() else ():
            busiest_s = max(busiest_s, np.bincount(ends[rows], choices.size_bytes[rows]).max() / each.gpu_bandwidth_Bps)
    return Load(choices, busiest_s * PS_PER_S / workload.load / len(choices.src), seed)


def messages_table(deliveries: Sequence[Delivery], flows: Flows) -> Columns:
    """In the order of `flows`. There is a delivery for each of their classes."""
    parts = [
        {
            "src": sent.src,
            "dst": sent.dst,
            "class": np.full(len(sent.src), sent.traffic_class, dtype=object),
            "bytes": sent.size_bytes,
            "start_s": sent.start_ps / PS_PER_S,
            "completion_s": (finish_ps - sent.start_ps) / PS_PER_S,
        }
        for sent, finish_ps, *_ in deliveries
    ]
    if deliveries[0].is_sample:
        return {name: parts[0][name] for name in ("class", "bytes", "completion_s")}
    if len(parts) == 1:
        return parts[0]
    rows = np.argsort(np.argsort(flows.traffic_class, kind="stable"))
    return {name: np.concatenate([part[name] for part in parts])[rows] for name in parts[0]}


def messages_section(deliveries: Sequence[Delivery], table: Columns) -> dict[str, Any]:
    return {"count": sum(each.flows_sent for each in deliveries), "completion_s": summarise(table["completion_s"])}


def flow_warnings(deliveries: Sequence[Delivery], hardware: Hardware) -> list[str]:
    known = {name for fabric in hardware.topology.fabrics.values() for name in fabric.classes} | {"default"}
    unknown = dict.fromkeys(name for each in deliveries if (name := each.flows.traffic_class) not in known)
    flows = FlowSet.joined([each.flows for each in deliveries])
    finish_ps = np.concatenate([each.finish_ps for each in deliveries])
    found = [] if deliveries[0].is_sample else _limit_warnings(flows, hardware, finish_ps)
    return found + [f"the topology has no class '{name}', so it shares the first" for name in unknown]


def _limit_warnings(flows: FlowSet, hardware: Hardware, finish_ps: Ints) -> list[str]:
    """Where the endpoint holds these flows below what their links could carry."""
    pulls, span, found = flows.pulled, hardware.topology.domain_gpus, []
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
