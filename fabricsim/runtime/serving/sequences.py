"""One call of the model as the engine sees it, and the batch of those that are decoding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import simpy

from fabricsim.runtime.serving.cache import Context, Ints
from fabricsim.runtime.serving.requests import Outage, Request

if TYPE_CHECKING:
    from fabricsim.runtime.serving.scheduler import Rank
    from fabricsim.runtime.serving.transfers import Outside


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    context: Context
    # Tokens so far, and when done.
    length: int
    end: int
    done: simpy.Event
    drafts: int = 0
    # Which request's trained weights it reads; 0 for the model's own.
    weights: int = 0
    # Where some of the context may be held, to be sent from there.
    source: "Rank | Outside | None" = None
    # Its first token came from the prefill pool, which keeps the context until it has been sent.
    handed_over: bool = False
    # Its prefill starts only once it has blocks here, and is sent in pieces. This submits it, and gives its rank.
    start_prefill: "Callable[[], tuple[Rank, Sequence]] | None" = None
    # Of a prefill that is sent in pieces: the starts and ends of its steps, and how long it waited for those blocks.
    progress: simpy.Store | None = None
    waited_ps: int = 0
    first_token: simpy.Event | None = None
    first_token_ps: int | None = None
    last_output_ps: int = 0
    queued_ps: int = 0
    # While admitted: its pinned context, how much of that is in the cache, and all the blocks that it spans.
    chain: list[Context] = field(default_factory=list)
    computed: int = 0
    blocks: int = 0
    admitted_ps: int = 0
    # What ended it early; and whether it carries on from a sequence that ended so.
    lost: Outage | None = None
    resumes: bool = False


class Decoding:
    """A column for each sequence, so that a step is a few array operations however many there are."""

    # Its data-parallel rank.
    rank: Ints
    length: Ints
    end: Ints
    blocks: Ints
    drafts: Ints
    weights: Ints
    # 1 if its gaps count towards the run's figures.
    timed: Ints
    last_output_ps: Ints
    longest_gap_ps: Ints

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self._table = np.zeros((9, 64), np.int64)
        self._resize()

    def _resize(self) -> None:
        table = self._table[:, : len(self.sequences)]
        self.rank, self.length, self.end, self.blocks, self.drafts, self.weights = table[:6]
        self.timed, self.last_output_ps, self.longest_gap_ps = table[6:]

    def add(self, sequence: Sequence, rank: int) -> None:
        if len(self.sequences) == self._table.shape[1]:
            self._table = np.hstack([self._table, self._table])
        sizes = sequence.length, sequence.end, sequence.blocks, sequence.drafts, sequence.weights
        self._table[:, len(self.sequences)] = rank, *sizes, sequence.request.timed, sequence.last_output_ps, 0
        self.sequences.append(sequence)
        self._resize()

    def remove(self, place: int) -> tuple[Sequence, int]:
        """The sequence, brought up to date, and its rank. The last one takes its place."""
        sequence = self.sequences[place]
        rank, sequence.length, _, sequence.blocks, *_, sequence.last_output_ps, gap_ps = self._table[:, place].tolist()
        sequence.request.note_gap(gap_ps)
        self.sequences[place] = self.sequences[-1]
        self.sequences.pop()
        self._table[:, place] = self._table[:, len(self.sequences)]
        self._resize()
        return sequence, rank
