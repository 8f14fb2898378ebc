"""What operations on one group take and send when they have the fabric to themselves, read from the tables.

An exchange takes the longer of two times: that of even traffic at its busiest leaf's load, which shows the fabric's
core, and that of a single sender at its busiest member's load, which shows a port.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fabricsim.collectives.choice import Choice
from fabricsim.collectives.estimate import wires_of
from fabricsim.collectives.exchanges import expert_copies, is_forwarded
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.microbenchmark import DELIVERED, PAYLOAD, WIRE, Sample
from fabricsim.network.fast.queues import PortTimes
from fabricsim.network.fast.tables import SamplePoint, Tables
from fabricsim.spec.library import Protocol
from fabricsim.topology.plane import Floats, Ints

# The share of an operation's time on the wire that may be wrong where queues, or links unlike the rest, decide it.
UNCERTAIN_SHARE = 0.4
# A table's load is proportional to its size. It is read off at these, where rounding no longer matters.
_UNIT_TOKENS, _UNIT_BYTES = 256, 2**18
_SIZED_TIMES = ("floor_ps", "tail_ps", "library_ps", "estimate_ps", "issue_ps", "moving_ps")


class Profile(NamedTuple):
    """Times broadcast to [draws, repeats, members], from after the launch. Totals are of each draw's mean repeat."""

    choice: Choice
    # The one that is most like it.
    point: SamplePoint
    # Until the last has finished, with all members arriving together.
    time_ps: Floats
    # As in a Timing. Ports count on the network that is busier.
    after_ps: Floats
    ports_ps: tuple[Ints, Ints] | None
    counts: Floats
    # [draws, bytes or frames, link groups]
    loads: Floats
    uncertain_ps: Floats


class Profiles:
    def __init__(self, tables: Tables) -> None:
        self.tables, self._link_groups = tables, tables.benchmark.link_groups
        self.of = functools.lru_cache(8192)(self._of)
        self._token_ps = functools.lru_cache(4096)(self._even_token_ps)
        self._answers = functools.cache(self._answer_share)
        self._has_limited_end = functools.lru_cache(4096)(self._limits_an_end)
        self._limits_packets = any(each.fabric.packet_ps for each in tables.benchmark.hardware.sizings)
        self._leaves = functools.cache(self._link_groups.leaves)
        self._ports = functools.cache(self._link_groups.ports)
        self._group = functools.cache(lambda gpus: Group.of(gpus, tables.topology))

    def _of(self, operation: Operation, exact: bool) -> Profile:
        tables, gpus = self.tables, operation.gpus
        if (canonical := tables.canonical(gpus)) != gpus:
            found = self.of(replace(operation, gpus=canonical), exact)
            return found._replace(loads=self._link_groups.moved(found.loads, canonical, gpus))
        uneven = operation.routing is not None or operation.bytes_between is not None
        if exact or len(gpus) == 1:
            point = tables.own_point(operation)
            return self._sampled(point.choice, point, point.sample, uneven)
        if operation.name == "send_recv" and not uneven and (between := self._between_sizes(operation)):
            return between
        choice = tables.choose(operation)
        if uneven:
            times = SamplePoint(tables, operation, choice).port_times
            unit = _UNIT_TOKENS if operation.routing else _UNIT_BYTES
            even_sizes = times.mean_ps * unit / tables.even(operation).point(unit).port_times.mean_ps
            return self._exchange(operation, choice, times, even_sizes, float(even_sizes[0, 0]))
        table = tables.even(operation)
        samples, weights = table.weights(np.array(float(operation.size_bytes)))
        sample = Sample.blend(samples, weights.tolist())
        found = self._sampled(choice, table.nearest(operation.size_bytes), sample, uneven=False)
        # The further sample point may have met a timeout that the nearer one did not.
        points = map(table.point, table.sizes(operation.size_bytes, operation.size_bytes))
        blended_ps = weights @ [point.uncertain_share * point.sample.time_ps for point in points]
        return found._replace(uncertain_ps=np.maximum(found.uncertain_ps, blended_ps))

    def _between_sizes(self, operation: Operation) -> Profile | None:
        """Transfers come in every size, and between two powers of two under one choice, all is linear."""
        low_bytes = 1 << operation.size_bytes.bit_length() >> 1
        if operation.size_bytes == low_bytes:
            return None
        ends = [replace(operation, size_bytes=size_bytes) for size_bytes in (low_bytes, 2 * low_bytes)]
        first, last = map(self.tables.choose, ends)
        if (first.key, first.launch_ps, first.limit) != (last.key, last.launch_ps, last.limit):
            return None
        low, high, share = self.of(ends[0], False), self.of(ends[1], False), operation.size_bytes / low_bytes - 1

        def blend(name: str, at_low: object = low, at_high: object = high) -> Any:
            return (value := getattr(at_low, name)) + share * (getattr(at_high, name) - value)

        choice = replace(first, **{name: round(blend(name, first, last)) for name in _SIZED_TIMES})
        point = high.point if share >= 2**0.5 - 1 else low.point
        totals = np.rint(blend("counts")), blend("loads"), blend("uncertain_ps")
        return Profile(choice, point, blend("time_ps"), blend("after_ps"), None, *totals)

    def _sampled(self, choice: Choice, point: SamplePoint, sample: Sample, uneven: bool) -> Profile:
        after_ps, ports_ps = sample.finish_ps[None, None], None
        if uneven:
            sending_ps, receiving_ps = point.port_times.sending.times_ps, point.port_times.receiving.times_ps
            after_ps, ports_ps = after_ps - np.maximum(receiving_ps, sending_ps.max()), (sending_ps, receiving_ps)
        deep = not point.runs_whole and self.tables.queues.is_deep(point.port_times, point.fan).any()
        uncertain_ps = np.array([sample.time_ps * (point.uncertain_share + (UNCERTAIN_SHARE if deep else 0))])
        totals = np.rint(sample.counts)[None], np.array([[sample.group_bytes, sample.group_frames]])
        time_ps = np.full((1, 1, 1), sample.finish_ps.max())
        return Profile(choice, point, time_ps, after_ps, ports_ps, *totals, uncertain_ps)

    def _expert_times(self, operation: Operation, choice: Choice, tokens: Ints, rows: Ints) -> PortTimes:
        assert operation.routing
        group, protocol, ps_per_byte = self._group(operation.gpus), choice.protocol, self.tables.port_ps_per_byte
        copies = expert_copies(operation.name, operation.routing, choice.algorithm, group, tokens, rows)
        if len(copies[0]) < len(ps_per_byte):
            # A group inside one domain sends nothing on the scale-out network.
            copies = np.concatenate([copies[0], 0 * copies[0]]), np.concatenate([copies[1], 0 * copies[1]])
        efficiencies = [protocol.efficiency, protocol.network_efficiency or protocol.efficiency]
        return PortTimes(*copies, operation.size_bytes * ps_per_byte / efficiencies[: len(ps_per_byte)])

    def _even_token_ps(self, operation: Operation) -> float:
        """The mean load of one token on each rank."""
        ones = np.ones(len(operation.gpus), np.int64)
        return float(self._expert_times(operation, self.tables.choose(operation), ones, ones[None, None]).mean_ps[0, 0])

    def of_experts(self, operation: Operation, tokens: Ints, rows: Ints) -> Profile:
        """A dispatch or combine for each of `rows`, which are [draws, repeats, members]."""
        gpus, canonical = operation.gpus, self.tables.canonical(operation.gpus)
        operation = operation if gpus == canonical else replace(operation, gpus=canonical)
        choice = self.tables.choose(operation)
        times = self._expert_times(operation, choice, tokens, rows)
        even_sizes = times.mean_ps / max(1e-9, self._token_ps(operation))
        found = self._exchange(operation, choice, times, even_sizes, float(tokens.mean()))
        return found._replace(loads=self._link_groups.moved(found.loads, canonical, gpus))

    def _exchange_ps(self, operation: Operation, choice: Choice, times: PortTimes, even_sizes: Floats) -> Floats:
        even, groups = self.tables.even(operation), self._link_groups
        if is_forwarded(choice.algorithm, self._group(operation.gpus)):
            # The two networks form a pipeline: the slower one's time, and a chunk of the other's.
            busiest_ps = np.maximum(times.sending.busiest_ps, times.receiving.busiest_ps)
            uneven_ps, even_ps = (
                each.max(axis=0) + each.min(axis=0) / choice.chunks for each in (busiest_ps, times.sending.mean_ps)
            )
            return even.times_ps(even_sizes * uneven_ps / np.maximum(1e-9, even_ps))
        if groups.tiered and not groups.single_tier:
            # The busiest leaf's uplinks decide, not the mean leaf's.
            sent, received = (each @ self._leaves(operation.gpus)[:, None] for each in times.amounts)
            leaf_ps = PortTimes(sent, received, times.each_ps).busiest_ps
            even_sizes = even_sizes * leaf_ps / np.maximum(1e-9, times.mean_ps)
        # A port also carries the answers to what goes the other way.
        answers_ps = times.mean_ps * self._answers(choice.protocol.direction)
        sending_ps, receiving_ps = (each.busiest_ps.max(axis=0) for each in (times.sending, times.receiving))
        if self._has_limited_end(operation.gpus, choice.protocol):
            sent_ps = self._port_ps(operation, True, sending_ps)
            ports_ps = np.maximum(sent_ps, self._port_ps(operation, False, receiving_ps))
        else:
            ports_ps = self._port_ps(operation, True, np.maximum(sending_ps, receiving_ps) + answers_ps)
        if choice.paced:
            # Senders that keep up with their kernels fill few frames, and a hot receiver gets them as they are.
            unfilled_ps = receiving_ps * self._wire_over_full(even.nearest(float(even_sizes.mean())))
            ports_ps = np.maximum(ports_ps, even.point(0).sample.time_ps + unfilled_ps)
        return np.maximum(even.times_ps(even_sizes), ports_ps)

    def _port_ps(self, operation: Operation, sends: bool, loads_ps: Floats) -> Floats:
        table = self.tables.one_port(operation, sends)
        return table.times_ps(loads_ps * (_UNIT_BYTES / table.point(_UNIT_BYTES).port_times.busiest_ps))

    def _wire_over_full(self, point: SamplePoint) -> float:
        """The wire bytes of this point's traffic, over those of its payload in full frames."""
        counts, format = point.sample.counts, self.tables.benchmark.hardware.sizings[0].fabric.format
        return float(counts[WIRE] / max(1.0, counts[PAYLOAD]) * format.payload_bytes / format.wire_bytes)

    def _answer_share(self, direction: str) -> float:
        """A port's time for what comes back against a frame of data, over its time for sending that frame."""
        sizing = self.tables.benchmark.hardware.sizings[0]
        fabric, back_ps = sizing.fabric, sizing.fabric.receive_ps
        data, back = (fabric.load_data, fabric.request) if direction == "pull" else (fabric.format, fabric.response)
        if (direction == "pull" or fabric.responds) and not back.prepaid:
            back_ps += max(sizing.time_ps(back.wire_bytes), fabric.packet_ps)
        return back_ps / max(sizing.time_ps(data.wire_bytes), fabric.packet_ps)

    def _limits_an_end(self, gpus: tuple[int, ...], protocol: Protocol) -> bool:
        """Whether a GPU may send at another rate than it receives."""
        wires, sizings = wires_of(gpus, self.tables.topology), self.tables.benchmark.hardware.sizings
        return any(
            wire.limit_bytes(protocol, len(gpus) - 1) < sizing.line_rate_bytes or sizing.fabric.drain_ps_per_byte > 0
            for wire, sizing in zip(wires[: len(self._group(gpus).domains)], sizings, strict=False)
        )

    def _exchange(
        self, operation: Operation, choice: Choice, times: PortTimes, even_sizes: Floats, usual_size: float
    ) -> Profile:
        """`even_sizes` are those at which even traffic has the same mean load, and `usual_size` is typical of them."""
        tables, busiest_ps = self.tables, times.busiest_ps
        even = tables.even(operation)
        time_ps = self._exchange_ps(operation, choice, times, even_sizes)
        point = even.nearest(usual_size)
        uncertain = tables.queues.is_deep(times, point.fan)
        # Only even traffic has run on faulty links. Recorded traffic, or a user's algorithm, may crowd a few paths.
        spread = isinstance(operation.algorithm, str) and (operation.routing or self._link_groups.single_tier)
        # Under an endpoint's limit, a hot member also holds up what its peers have for the others.
        limited = self._has_limited_end(operation.gpus, choice.protocol) or self._limits_packets
        if tables.topology.faults or not spread or limited:
            uncertain = np.maximum(uncertain, 1 - times.mean_ps / np.maximum(1, busiest_ps))
        totals = self._exchange_totals(operation.gpus, times, *even.weights(even_sizes.mean(axis=1)))
        uncertain_ps = ((point.uncertain_share + UNCERTAIN_SHARE * uncertain) * time_ps).mean(axis=1)
        # Members that receive less than the busiest finish that much sooner, but after the last sender.
        after_ps, ports_ps = (time_ps - busiest_ps)[..., None], (times.sending.times_ps, times.receiving.times_ps)
        return Profile(choice, point, time_ps[..., None], after_ps, ports_ps, *totals, uncertain_ps)

    def _exchange_totals(
        self, gpus: tuple[int, ...], times: PortTimes, samples: list[Sample], weights: Floats
    ) -> tuple[Floats, Floats]:
        """The counts and loads of even traffic, with each GPU's own bytes in place of the mean."""
        counts = weights @ [sample.counts for sample in samples]
        loads = weights @ np.reshape([sample[2:4] for sample in samples], (len(samples), -1))
        loads = loads.reshape(len(weights), 2, -1)
        # [draws, directions, networks, members]
        port_bytes = np.array([times.sending.members_ps, times.receiving.members_ps]).transpose(2, 0, 1, 3)
        port_bytes /= self.tables.port_ps_per_byte[:, None]
        totals_bytes = port_bytes.sum(axis=-1, keepdims=True)
        counts[:, PAYLOAD] = counts[:, DELIVERED] = totals_bytes[:, 0].sum(axis=(1, 2))
        if self._link_groups.tiered:
            more_bytes = np.zeros((len(weights), loads.shape[-1]))
            more_bytes[:, self._ports(gpus)] = (port_bytes - totals_bytes / len(gpus)).reshape(len(weights), -1)
            loads *= np.maximum(1e-3, 1 + more_bytes / np.maximum(1, loads[:, 0]))[:, None]
        return counts, loads
