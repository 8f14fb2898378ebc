"""Bare flows, with no library around them: a set that is known beforehand, or a load that keeps coming."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from fabricsim.packet.graph import PULLED, PUSHED, MessageGraph
from fabricsim.topology.plane import Ints

_WINDOW_FLOWS = 256


class FlowSet(NamedTuple):
    """Columns with a row for each flow, between GPUs of the fabric. Each is issued over `issue_ps`."""

    src: Ints
    dst: Ints
    size_bytes: Ints
    start_ps: Ints
    issue_ps: Ints
    pulled: bool
    traffic_class: str

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        src, dst, size_bytes, start_ps, issue_ps = map(np.concatenate, zip(*(part[:5] for part in parts), strict=True))
        return cls(src, dst, size_bytes, start_ps, issue_ps, parts[0].pulled, parts[0].traffic_class)

    def rows(self, rows: np.ndarray | slice) -> "FlowSet":
        src, dst, size_bytes, start_ps, issue_ps = (column[rows] for column in self[:5])
        return FlowSet(src, dst, size_bytes, start_ps, issue_ps, self.pulled, self.traffic_class)

    def add_to(self, graph: MessageGraph, after: Ints, done: Ints) -> None:
        kind = PULLED if self.pulled else PUSHED
        graph.send(self.src, self.dst, self.size_bytes, after, done, kind=kind, issue_ps=self.issue_ps)

    def graph(self) -> tuple[MessageGraph, Ints]:
        """With the gate that opens when all have arrived. Starts count from when it is submitted."""
        graph = MessageGraph()
        starts_ps, start = np.unique(self.start_ps, return_inverse=True)
        starts, end = graph.gates(len(starts_ps), starts_ps), graph.gates(1)
        self.add_to(graph, starts[start], end)
        return graph, end


class Load(NamedTuple):
    """Flows that start as a Poisson process, each a copy of one of `choices`, drawn at random."""

    choices: FlowSet
    mean_gap_ps: float
    seed: int

    def windows(self, duration_ps: float = np.inf) -> Iterator[FlowSet]:
        """Some flows at a time. The first starts at 0."""
        random, next_ps = np.random.default_rng([self.seed, 3]), 0.0
        while next_ps < duration_ps:
            starts_ps = next_ps + np.append(0, random.exponential(self.mean_gap_ps, _WINDOW_FLOWS).cumsum())
            starts_ps, next_ps = starts_ps[:-1], starts_ps[-1]
            drawn = self.choices.rows(random.integers(len(self.choices.src), size=_WINDOW_FLOWS))
            kept = starts_ps < min(duration_ps, 2**62)
            yield drawn.rows(kept)._replace(start_ps=np.rint(starts_ps[kept]).astype(np.int64))


class Delivery(NamedTuple):
    """Flows with their starts and finishes on the network's clock."""

    flows: FlowSet
    finish_ps: Ints
    flows_sent: int
    # Only their sizes and how long they took are known, and they stand for all that were sent.
    is_sample: bool = False
