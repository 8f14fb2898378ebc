"""A Plan: phases of messages between the members of a group, with local delays and repeats."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fabricsim.spec.library import Signal

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Split = Literal["none", "scatter", "gather"]

# A member queues a step's next chunk behind the one that is leaving, which hides its endpoint's latency.
QUEUED_CHUNKS = 2


@dataclass(frozen=True, eq=False)
class Phase:
    """Each member sends once it has finished the step before, and finishes `delay_ps` after all its
    messages have arrived and its own have left. `src` and `dst` are places in the group.
    """

    src: Ints
    dst: Ints
    # A message's size, in units of `unit_bytes`.
    share: Floats
    # What is carried, as rows of (src, dst, first block, end block). A ring's rows come ring by ring, in
    # order, and each further step passes on what has just arrived. Exchanges have no blocks.
    blocks: Ints = field(default_factory=lambda: np.zeros((0, 4), dtype=np.int64))
    # The receiver adds what arrives to its own, rather than replacing it.
    reduces: bool = False
    repeat: int = 1
    # The switches add up one message from all of `src` and copy it, or `split` it, to all of `dst`.
    switched: bool = False
    split: Split = "none"
    # It runs on other members than the phase before, at the same time, and is no longer.
    beside: bool = False
    unit_bytes: float = 1.0
    delay_ps: int = 0
    signal: Signal = "inline"
    # Receivers load the messages, once their senders have flagged that they are ready. 0 bytes in flight is no limit.
    pulled: bool = False
    in_flight_bytes: int = 0
    # For each message, the time in which its kernel issues it, for each of `unit_bytes`. None is all at once.
    issue_ps_per_byte: Floats | None = None

    @cached_property
    def size_bytes(self) -> Ints:
        # Rounding first keeps an exact share from gaining a byte.
        return np.ceil(np.round(self.share * self.unit_bytes, 3)).astype(np.int64)

    @property
    def issue_ps(self) -> Ints:
        each_ps = np.zeros(len(self.share)) if self.issue_ps_per_byte is None else self.issue_ps_per_byte
        return np.rint(each_ps * self.unit_bytes).astype(np.int64)

    @property
    def members(self) -> Ints:
        return np.union1d(self.src, self.dst)

    @property
    def pairs(self) -> tuple[Ints, Ints]:
        """Senders and receivers. A ring stands in for the switches."""
        return (self.members, np.roll(self.members, -1)) if self.switched else (self.src, self.dst)

    def backwards(self, reduces: bool = True) -> "Phase":
        """The reduction that mirrors this copy. Not for rings."""
        split: Split = "scatter" if self.split == "gather" else self.split
        blocks = self.blocks[:, [1, 0, 2, 3]]
        return replace(self, src=self.dst, dst=self.src, blocks=blocks, reduces=reduces, split=split)


@dataclass(frozen=True)
class Plan:
    """`chunks` equal parts stream through the phases. Every member waits `launch_ps` first and `tail_ps` last.

    The kernel copies while the wire works. Between launch and tail that takes `floor_ps`, from the last sender's start.
    """

    algorithm: str
    members: int
    launch_ps: int
    phases: tuple[Phase, ...]
    chunks: int = 1
    tail_ps: int = 0
    floor_ps: int = 0
    # The part of its phases' time in which the wire waits for the kernel to issue.
    issuing_ps: int = 0
    # Its messages take the scale-out network even inside a scale-up domain.
    scale_out: bool = False

    @property
    def library_ps(self) -> int:
        """A member's time in software rather than on the wire, without copies that outlast the wire."""
        steps_ps = sum(phase.delay_ps * phase.repeat for phase in self.phases if not phase.beside)
        return self.launch_ps + steps_ps + self.issuing_ps + self.tail_ps

    @property
    def steps(self) -> int:
        return sum(phase.repeat for phase in self.phases if not phase.beside)

    @property
    def senders(self) -> Ints:
        return np.unique(np.concatenate([np.zeros(0, np.int64), *(phase.src for phase in self.phases)]))

    @property
    def receivers(self) -> Ints:
        return np.unique(np.concatenate([np.zeros(0, np.int64), *(phase.dst for phase in self.phases)]))

    @property
    def sent_bytes(self) -> int:
        return int(self.traffic()[2].sum())

    def traffic(self) -> tuple[Ints, Ints, Ints]:
        """Each pair of members that exchange messages, and their bytes in all."""
        pairs, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for phase in self.phases:
            src, dst = phase.pairs
            pairs.append(src * self.members + dst)
            sizes.append(np.broadcast_to(phase.size_bytes, src.shape) * phase.repeat * self.chunks)
        distinct, index = np.unique(np.concatenate(pairs), return_inverse=True)
        totals = np.bincount(index, np.concatenate(sizes)).astype(np.int64)
        return distinct // self.members, distinct % self.members, totals

    def shortened(self, scale: float = 1.0, max_repeat: int | None = None) -> "Plan":
        """The same plan with smaller messages and fewer ring steps, from which its time can be extended."""
        phases = tuple(
            replace(phase, unit_bytes=phase.unit_bytes * scale, repeat=min(phase.repeat, max_repeat or phase.repeat))
            for phase in self.phases
        )
        return replace(self, phases=phases)
