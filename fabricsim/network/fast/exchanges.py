"""The time of an uneven exchange, read from the tables.

It is the longer of two: that of even traffic at its busiest leaf's load, which shows the fabric's core, and that of a
single sender at its busiest member's load, which shows a port.
"""

import functools
from dataclasses import replace
from functools import cached_property

import numpy as np

from fabricsim.collectives.estimate import wires_of
from fabricsim.collectives.exchanges import expert_copies, is_forwarded
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import Operation
from fabricsim.loops import ports as loop
from fabricsim.network.fast.microbenchmark import DELIVERED, PAYLOAD, WIRE, Sample
from fabricsim.network.fast.port_times import NO_LEAVES, Leaves, PortTimes
from fabricsim.network.fast.profile import UNCERTAIN_SHARE, Profile
from fabricsim.network.fast.tables import InterpolationTable, SamplePoint, Tables
from fabricsim.packet.native.loops import compiled
from fabricsim.spec.library import Protocol
from fabricsim.topology.plane import Floats, Ints

# A table's load is proportional to its size. It is read off at these, where rounding no longer matters.
_UNIT_TOKENS, _UNIT_BYTES = 256, 2**18
_NO_PORTS = np.zeros((0, 0, 0), np.int64)


class Placement:
    """What the exchanges on one group of GPUs have in common."""

    def __init__(self, tables: Tables, gpus: tuple[int, ...]) -> None:
        self.tables, self.gpus, self.canonical = tables, gpus, tables.canonical(gpus)
        self.group, groups = Group.of(self.canonical, tables.topology), tables.benchmark.link_groups
        self.ports = groups.ports(gpus).reshape(2, -1, len(gpus)) if groups.tiered else _NO_PORTS
        self.leaves = NO_LEAVES
        if groups.tiered and not groups.single_tier:
            weights = groups.leaves(self.canonical)
            self.leaves = Leaves(weights.argmax(axis=2), weights.max(axis=(1, 2)), weights.shape[2])
        self.has_limited_end, self.samples = functools.cache(self._limits_an_end), functools.cache(self._samples)

    def _limits_an_end(self, protocol: Protocol) -> bool:
        """Whether a GPU may send at another rate than it receives."""
        wires, sizings = wires_of(self.canonical, self.tables.topology), self.tables.benchmark.hardware.sizings
        return any(
            wire.limit_bytes(protocol, len(self.gpus) - 1) < sizing.line_rate_bytes
            or sizing.fabric.drain_ps_per_byte > 0
            for wire, sizing in zip(wires[: len(self.group.domains)], sizings, strict=False)
        )

    def _samples(self, table: InterpolationTable, *sizes: int) -> tuple[Floats, Floats, Floats]:
        """The sizes, and a row for each of counts and of loads on these GPUs."""
        samples = table.samples(sizes)
        loads = np.array([[sample.group_bytes, sample.group_frames] for sample in samples])
        loads = self.tables.benchmark.link_groups.moved(loads, self.canonical, self.gpus)
        return np.array(sizes, float), np.array([sample.counts for sample in samples]), loads.reshape(len(sizes), -1)


class Exchange:
    """One operation, with any amounts."""

    def __init__(self, placement: Placement, operation: Operation) -> None:
        self._placement, self._operation = placement, replace(operation, gpus=placement.canonical)
        self._tables = tables = placement.tables
        self._choice, self._even = tables.choose(self._operation), tables.even(self._operation)
        self._is_forwarded = is_forwarded(self._choice.algorithm, placement.group)
        self._has_limited_end = placement.has_limited_end(self._choice.protocol)
        # Only even traffic has run on faulty links. Recorded traffic, or a user's algorithm, may crowd a few paths.
        spread = isinstance(operation.algorithm, str) and (
            operation.routing or tables.benchmark.link_groups.single_tier
        )
        # Under an endpoint's limit, a hot member also holds up what its peers have for the others.
        limited = self._has_limited_end or any(each.fabric.packet_ps for each in tables.benchmark.hardware.sizings)
        self._doubts_unevenness = bool(tables.topology.faults or not spread or limited)
        self._port_table = functools.cache(self._one_port)

    @cached_property
    def _token_ps(self) -> Floats:
        """On each network."""
        protocol, ps_per_byte = self._choice.protocol, self._tables.port_ps_per_byte
        efficiencies = [protocol.efficiency, protocol.network_efficiency or protocol.efficiency]
        return np.asarray(self._operation.size_bytes * ps_per_byte / efficiencies[: len(ps_per_byte)])

    def _expert_times(self, tokens: Ints, rows: Ints) -> PortTimes:
        operation, placement = self._operation, self._placement
        assert operation.routing
        copies = expert_copies(operation.name, operation.routing, self._choice.algorithm, placement.group, tokens, rows)
        return PortTimes(*copies, self._token_ps, placement.leaves)

    @cached_property
    def _tokens_per_ps(self) -> float:
        """On each rank, for the mean port's load."""
        ones = np.ones(len(self._operation.gpus), np.int64)
        return 1 / max(1e-9, self._expert_times(ones, ones[None, None]).mean_ps.item())

    def of_experts(self, tokens: Ints, rows: Ints) -> Profile:
        """A dispatch or combine for each of `rows`, which are [draws, repeats, members]."""
        return self._profile(self._expert_times(tokens, rows), self._tokens_per_ps, sum(tokens.tolist()) / len(tokens))

    def as_planned(self) -> Profile:
        planned = SamplePoint(self._tables, self._operation, self._choice).port_times
        times = PortTimes(*planned.amounts, planned.each_ps, self._placement.leaves)
        unit = _UNIT_TOKENS if self._operation.routing else _UNIT_BYTES
        size_per_ps = (unit / self._even.point(unit).port_times.mean_ps).item()
        return self._profile(times, size_per_ps, times.mean_ps.item() * size_per_ps)

    def _one_port(self, sends: bool) -> tuple[InterpolationTable, float]:
        """With its size for a picosecond of the port's load."""
        table = self._tables.one_port(self._operation, sends)
        return table, (_UNIT_BYTES / table.point(_UNIT_BYTES).port_times.busiest_ps).item()

    def _raise_to_port(self, time_ps: Floats, sends: bool, loads_ps: Floats) -> None:
        table, size_per_ps = self._port_table(sends)
        table.raise_to(time_ps, loads_ps, size_per_ps)

    @cached_property
    def _answer_share(self) -> float:
        """A port's time for what comes back against a frame of data, over its time for sending that frame."""
        sizing, pulls = self._tables.benchmark.hardware.sizings[0], self._choice.protocol.direction == "pull"
        fabric, back_ps = sizing.fabric, sizing.fabric.receive_ps
        data, back = (fabric.load_data, fabric.request) if pulls else (fabric.format, fabric.response)
        if (pulls or fabric.responds) and not back.prepaid:
            back_ps += max(sizing.time_ps(back.wire_bytes), fabric.packet_ps)
        return back_ps / max(sizing.time_ps(data.wire_bytes), fabric.packet_ps)

    def _wire_over_full(self, sample: Sample) -> float:
        """The wire bytes of this sample's traffic, over those of its payload in full frames."""
        counts, format = sample.counts, self._tables.benchmark.hardware.sizings[0].fabric.format
        return float(counts.item(WIRE) / max(1.0, counts.item(PAYLOAD)) * format.payload_bytes / format.wire_bytes)

    def _time_ps(self, times: PortTimes, size_per_ps: float, mean_size: float) -> Floats:
        even, overall_ps, time_ps = self._even, times.overall_ps, np.zeros(times.mean_ps.shape)
        if self._is_forwarded:
            # The two networks form a pipeline: the slower one's time, and a chunk of the other's.
            uneven_ps, even_ps = (
                np.maximum(*each) + np.minimum(*each) / self._choice.chunks
                for each in (np.maximum(*times.most_ps), times.means_ps)
            )
            even.raise_to(time_ps, times.mean_ps * uneven_ps / np.maximum(1e-9, even_ps), size_per_ps)
            return time_ps
        # The busiest leaf's uplinks decide, not the mean leaf's.
        core_ps = overall_ps[loop.LEAF] if self._placement.leaves.most else times.mean_ps
        if self._choice.paced:
            # Senders that keep up with their kernels fill few frames, and a hot receiver gets them as they are.
            size = float(core_ps.sum()) / core_ps.size * size_per_ps if self._placement.leaves.most else mean_size
            unfilled_ps = overall_ps[loop.RECEIVING] * self._wire_over_full(even.nearest_sample(size))
            time_ps = even.point(0).sample.time_ps + unfilled_ps
        if self._has_limited_end:
            self._raise_to_port(time_ps, True, overall_ps[loop.SENDING])
            self._raise_to_port(time_ps, False, overall_ps[loop.RECEIVING])
        else:
            # A port also carries the answers to what goes the other way.
            self._raise_to_port(time_ps, True, times.busiest_ps + times.mean_ps * self._answer_share)
        even.raise_to(time_ps, core_ps, size_per_ps)
        return time_ps

    def _profile(self, times: PortTimes, size_per_ps: float, usual_size: float) -> Profile:
        """Even traffic has as much load at `size_per_ps` times the mean port's, and `usual_size` is typical of that."""
        draws, busiest_ps, queues = len(times.mean_ps), times.busiest_ps, self._tables.queues
        mean_ps, uncertain_ps = np.empty(draws), np.empty(draws)
        compiled(loop.row_means)(times.mean_ps, mean_ps)
        time_ps = self._time_ps(times, size_per_ps, sum(mean_ps.tolist()) / draws * size_per_ps)
        point = self._even.nearest(usual_size)
        uncertain: Floats | float = queues.is_deep(times, point.fan) if queues.has_limit else 0.0
        if self._doubts_unevenness:
            uncertain = np.maximum(uncertain, 1 - times.mean_ps / np.maximum(1, busiest_ps))
        compiled(loop.row_means)((point.uncertain_share + UNCERTAIN_SHARE * uncertain) * time_ps, uncertain_ps)
        # Members that receive less than the busiest finish that much sooner, but after the last sender.
        after_ps, ports_ps = (time_ps - busiest_ps)[:, :, None], (times.times_ps[0], times.times_ps[1])
        totals = self._totals(times, mean_ps, size_per_ps)
        return Profile(self._choice, point, time_ps[:, :, None], after_ps, ports_ps, *totals, uncertain_ps)

    def _totals(self, times: PortTimes, mean_ps: Floats, size_per_ps: float) -> tuple[Floats, Floats]:
        """The counts and loads of even traffic, with each GPU's own bytes in place of the mean."""
        each_ps, draws, placement = mean_ps.tolist(), len(mean_ps), self._placement
        spanned = self._even.sizes(min(each_ps) * size_per_ps, max(each_ps) * size_per_ps)
        sizes, sample_counts, sample_loads = placement.samples(self._even, *spanned)
        counts, loads = np.empty((draws, sample_counts.shape[1])), np.empty((draws, sample_loads.shape[1]))
        compiled(loop.blend)(sizes, sample_counts, mean_ps, size_per_ps, counts)
        compiled(loop.blend)(sizes, sample_loads, mean_ps, size_per_ps, loads)
        by_group, sent_bytes = loads.reshape(draws, 2, -1), np.zeros(draws)
        compiled(loop.own_loads)(times.members_ps, self._tables.port_ps_per_byte, placement.ports, by_group, sent_bytes)
        counts[:, PAYLOAD] = counts[:, DELIVERED] = sent_bytes
        return counts, by_group
