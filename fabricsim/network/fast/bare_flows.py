"""Bare flows at the fast fidelity. Those that start together and are alike go as one batch, at an episode's pace."""

import functools
import math
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.contention.episode import QUANTILES
from fabricsim.network.fast.contention.flow import Demand, Flow
from fabricsim.network.fast.contention.overlaps import Shot
from fabricsim.network.fast.contention.sources import BULK_PS, Placed, Source, rounded
from fabricsim.network.fast.microbenchmark import COUNTS, DELIVERED, PAYLOAD, WIRE
from fabricsim.network.flows import Delivery, FlowSet, Load
from fabricsim.topology.paths import link_loads
from fabricsim.topology.plane import Floats, Ints

if TYPE_CHECKING:
    from fabricsim.network.fast.network import FastNetwork

# The largest flow of a bulk source. The others are whole eighths of it.
_UNIT_BYTES, _PARTS = 2**24, 8
_SAMPLE_FLOWS = 4096

_Process = Generator[simpy.Event, Any, Any]


class _Shape(NamedTuple):
    source: Source
    # The payload of its plan on each link group, and in all.
    group_bytes: Floats
    payload_bytes: float


class BareFlows:
    def __init__(self, network: "FastNetwork", job: int) -> None:
        self._network, self._env, self._job = network, network.env, job
        self._groups, hardware = network.link_groups, network.hardware
        formats = [sizing.fabric.format for sizing in hardware.sizings]
        self._frame_bytes = np.array([each.payload_bytes for each in formats])[self._groups.network]
        self._overheads = np.array([each.wire_bytes for each in formats])[self._groups.network] / self._frame_bytes
        self._ps_per_byte = self._groups.ps_per_byte(self._groups.link_rate_Bps) * self._overheads
        self._shapes: dict[object, _Shape] = {}
        # The latest batch on some connections, which later ones wait behind.
        self._latest: dict[object, simpy.Event] = {}

    def _group_bytes(self, flows: FlowSet) -> Floats:
        sizes_bytes = np.maximum(1.0, flows.size_bytes)
        return self._groups.total(link_loads(self._groups.wiring, flows.src, flows.dst, sizes_bytes))

    def _shape(self, flows: FlowSet, kind: Any, largest_bytes: int, gap_ps: float = 0) -> _Shape:
        """With the largest flow at that size."""
        scale = largest_bytes / max(1, int(flows.size_bytes.max()))
        sizes_bytes = np.rint(flows.size_bytes * scale / largest_bytes * _PARTS) * largest_bytes // _PARTS
        issue_ps = np.full(len(flows.src), rounded(flows.issue_ps.max() * scale / 16) * 16)
        flows = flows._replace(size_bytes=sizes_bytes.astype(np.int64), issue_ps=issue_ps)
        key = (kind, gap_ps, *(column.tobytes() for column in flows[:3]), int(issue_ps[0]), *flows[5:])
        if key not in self._shapes:
            group_bytes = self._group_bytes(flows)
            time_ps = max(float((group_bytes * self._ps_per_byte).max()), float(issue_ps[0]))
            if kind == "burst":
                time_ps += self._groups.wiring.networks[-1].idle_latency_ps
            elif kind == "load":
                # Between two flows at the busiest port.
                time_ps = gap_ps * len(flows.src) / max(np.bincount(flows.src).max(), np.bincount(flows.dst).max())
            source = Source(kind, self._job, flows.traffic_class, ((Placed.of_flows(flows),),), time_ps, gap_ps)
            self._shapes[key] = _Shape(source, group_bytes, float(np.maximum(1, flows.size_bytes).sum()))
        return self._shapes[key]

    def _book(self, flows: FlowSet, group_bytes: Floats, times: float, start_ps: int) -> None:
        counts, wire_bytes = np.zeros(len(COUNTS)), group_bytes * self._overheads * times
        counts[PAYLOAD] = counts[DELIVERED] = round(flows.size_bytes.sum(dtype=float) * times)
        counts[WIRE] = wire_bytes[self._groups.sender >= 0].sum()
        self._network.book_bare(counts, np.array([wire_bytes, group_bytes * times / self._frame_bytes]), start_ps)

    def _batches(self, flows: FlowSet) -> Iterator[Ints]:
        """The rows of each, by their start. In one tier, flows that share no port are not one batch."""
        classes = np.log2(np.maximum(1, flows.size_bytes)).astype(np.int64)
        order = np.lexsort((classes, flows.start_ps))
        changes = (np.diff(flows.start_ps[order]) != 0) | (np.diff(classes[order]) != 0)
        for rows in np.split(order, np.flatnonzero(changes) + 1):
            if len(rows) == 1 or not self._groups.single_tier:
                yield rows
                continue
            import networkx as nx

            senders, receivers = flows.src[rows].tolist(), (~flows.dst[rows]).tolist()
            parts = nx.connected_components(nx.Graph(zip(senders, receivers, strict=True)))
            part_of = {port: number for number, part in enumerate(parts) for port in part}
            labels = np.array([part_of[sender] for sender in senders])
            yield from (rows[labels == label] for label in range(labels.max() + 1))

    def _send_batch(self, flows: FlowSet, before: simpy.Event | None) -> _Process:
        """Returns when each flow ended."""
        if before:
            yield before
        env, sharing, start_ps = self._env, self._network.sharing, int(self._env.now)
        shape, payload_bytes = self._shape(flows, "bulk", _UNIT_BYTES), np.maximum(1, flows.size_bytes).sum(dtype=float)
        group_bytes = shape.group_bytes * payload_bytes / shape.payload_bytes
        busy_ps, wire_ps = group_bytes * self._ps_per_byte, shape.source.time_ps * payload_bytes / shape.payload_bytes
        shares, latency_ps = np.ones(len(flows.src)), 0
        if wire_ps >= BULK_PS:
            demand = Demand(
                "bulk", busy_ps, wire_ps, self._job, flows.traffic_class, lambda: shape.source, is_bare=True
            )
            life_ps = 2 ** round(math.log2(wire_ps))
            if len(shares) <= QUANTILES and (course := sharing.courses.of((shape.source,), life_ps, 1)):
                finish_ps = course.record.took_ps[0, : len(shares)]
                shares = finish_ps / finish_ps.max() if finish_ps.min() > 0 else shares
        else:
            burst = self._shape(flows, "burst", max(1, rounded(int(flows.size_bytes.max()))))
            period_ps, gap_ps = sharing.courses.alone_ps(burst.source)
            alone_ps = period_ps - gap_ps + wire_ps * (1 - burst.payload_bytes / payload_bytes)
            shot = functools.partial(Shot, burst.source.stages[0][0], flows.traffic_class, self._job)
            demand = Demand(
                "single", busy_ps, alone_ps, self._job, flows.traffic_class, lambda: burst.source, shot=shot
            )
            latency_ps = max(0, round(alone_ps - wire_ps))
        yield Flow(sharing, np.array([max(2, round(wire_ps))]), demand).done
        self._book(flows, group_bytes, 1, start_ps)
        return start_ps + latency_ps + np.rint((int(env.now) - start_ps) * shares).astype(np.int64)

    def send(self, flows: FlowSet) -> _Process:
        env, sent = self._env, []
        flows = flows._replace(start_ps=int(env.now) + flows.start_ps)
        for rows in self._batches(flows):
            batch = flows.rows(rows)
            if batch.start_ps[0] > env.now:
                yield env.timeout(int(batch.start_ps[0]) - int(env.now))
            connections = batch.src.tobytes(), batch.dst.tobytes(), batch.traffic_class
            self._latest[connections] = env.process(self._send_batch(batch, self._latest.get(connections)))
            sent.append((rows, self._latest[connections]))
        finish_ps = np.zeros_like(flows.start_ps)
        for rows, process in sent:
            finish_ps[rows] = yield process
        yield env.timeout(max(0, int(finish_ps.max()) - int(env.now)))
        return Delivery(flows, finish_ps, len(finish_ps))

    def offer(self, load: Load, duration_ps: float, until: simpy.Event) -> _Process:
        env, choices, start_ps = self._env, load.choices, int(self._env.now)
        if until.triggered:
            return Delivery(choices.rows(slice(0)), np.zeros(0, np.int64), 0)
        shape = self._shape(choices, "load", int(choices.size_bytes[0]), load.mean_gap_ps)
        round_ps = load.mean_gap_ps * len(choices.src)
        busy_ps = shape.group_bytes * self._ps_per_byte * (2**62 / round_ps)
        demand = Demand("load", busy_ps, 2**62, self._job, choices.traffic_class, lambda: shape.source, is_bare=True)
        flow = Flow(self._network.sharing, np.array([2**62]), demand)
        yield env.timeout(2)
        yield until | env.timeout(int(duration_ps) - 2) if 2 < duration_ps < math.inf else until
        flow.stop()
        yield flow.done
        count, end_ps = max(1, round((int(env.now) - start_ps) / load.mean_gap_ps)), int(env.now)
        self._book(choices, shape.group_bytes, count / len(choices.src), start_ps)
        took_ps = self._took_ps(flow, end_ps, min(count, _SAMPLE_FLOWS))
        sample = choices.rows(np.zeros(len(took_ps), np.int64))._replace(start_ps=end_ps - took_ps)
        return Delivery(sample, np.full(len(took_ps), end_ps), count, is_sample=True)

    def _took_ps(self, flow: Flow, end_ps: int, count: int) -> Ints:
        """Even quantiles of its flows' times, from each episode that it followed in proportion to how long it did."""
        followed = self._network.sharing.followed.pop(flow)
        spans_ps = np.diff([*(since_ps for since_ps, *_ in followed), end_ps + 1])
        shares: dict[tuple[Any, int], float] = {}
        for (_, course, number), span_ps in zip(followed, spans_ps.tolist(), strict=True):
            shares[course, number] = shares.get((course, number), 0) + span_ps
        behind_ps = sum(span_ps for (course, n), span_ps in shares.items() if not course or course.falls_behind(n))
        self._network.doubt(behind_ps, flow.demand.busy_ps)
        line_ps = np.full(QUANTILES, flow.source.time_ps * flow.use.max())
        times_ps = np.concatenate([course.record.took_ps[n] if course else line_ps for course, n in shares])
        weights, order = np.repeat(list(shares.values()), QUANTILES), np.argsort(times_ps)
        reached = np.cumsum(weights[order]) / weights.sum()
        return np.array(times_ps[order][reached.searchsorted((np.arange(count) + 0.5) / count)], np.int64)
