"""Putting a stage's ops on their streams, so that overlap follows from who waits for whom.

Micro-batches and tiles take turns on the compute stream phase by phase, and their collectives on the communication
stream. An undivided batch keeps its collectives on the compute stream, but for a dispatch beside a shared expert.
"""

from collections.abc import Callable
from typing import NamedTuple

from fabricsim.program.program import COMMUNICATION, HOST, Block, Collective, Kernel


class PhaseOps(NamedTuple):
    """One phase of one slice of the batch."""

    kernel: Kernel
    # The host's, outside a graph.
    launch: Kernel | None
    collective: Collective | None
    # Work that the collective does not wait for.
    beside: Kernel | None
    # Whether the kernel needs every slice's last collective, and not only its own.
    joins: bool


class Streams:
    def __init__(self, share_of: Callable[[Collective], float]) -> None:
        """`share_of` gives the part of the GPU that a collective takes from the kernels beside it."""
        self._share_of = share_of
        # The ids of the collectives that nothing has waited for yet.
        self.unawaited: tuple[str, ...] = ()
        self._holder: tuple[str | None, float] = None, 0.0

    def _hold(self, collective: Collective | None, name: str) -> None:
        share = self._share_of(collective) if collective else 0.0
        self._holder = name if share else None, share

    def block(self, phases: list[list[PhaseOps]], repeat: int) -> Block:
        """Each phase lists its slices."""
        ops: list[Kernel | Collective] = []
        names = tuple(f"slice {place}" for place in range(len(phases[0])))
        divided = len(names) > 1
        if divided:
            # A repeat starts beside the last collective of the one before.
            self._hold(phases[-1][-1].collective, names[-1])
        for slices in phases:
            for name, (kernel, launch, collective, beside, joins) in zip(names, slices, strict=True):
                if divided:
                    kernel.after, (kernel.beside, kernel.share) = names if joins else (name,), self._holder
                else:
                    kernel.after, self.unawaited = self.unawaited, ()
                if collective and (divided or beside):
                    kernel.id, collective.after = "computed", ("computed",)
                    collective.id, collective.stream, self.unawaited = name, COMMUNICATION, names
                    self._hold(collective, name)
                if beside:
                    beside.beside, beside.share = self._holder
                if launch:
                    # The kernels start with the first launch, and the collective comes after the last.
                    kernel.after += (HOST,)
                    if collective:
                        collective.after += (HOST,)
                ops += [op for op in (kernel, launch, collective, beside) if op]
        return Block(ops, repeat)
