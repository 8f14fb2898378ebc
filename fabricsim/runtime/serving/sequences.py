"""One call of the model as the engine sees it, and the batch of those that are decoding."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import simpy

from fabricsim.loops.decoding import LONGEST_GAP_PS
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
    """A row of `table` for each sequence, so that a step is a few passes of `loops/decoding.py`."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []
        self._rows = np.zeros((64, LONGEST_GAP_PS + 1), np.int64)
        self.table: Ints = self._rows[:0]

    def add(self, sequence: Sequence, rank: int) -> None:
        if (place := len(self.sequences)) == len(self._rows):
            self._rows = np.vstack([self._rows, self._rows])
        sizes = sequence.length, sequence.end, sequence.blocks, sequence.drafts, sequence.weights
        self._rows[place] = rank, *sizes, sequence.request.timed, sequence.last_output_ps, 0
        self.sequences.append(sequence)
        self.table = self._rows[: place + 1]

    def remove(self, place: int) -> tuple[Sequence, int]:
        """The sequence, brought up to date, and its rank. The last one takes its place."""
        sequence, table = self.sequences[place], self.table
        rank, sequence.length, _, sequence.blocks, _, _, _, sequence.last_output_ps, gap_ps = table[place].tolist()
        sequence.request.note_gap(gap_ps)
        self.sequences[place], table[place] = self.sequences[-1], table[-1]
        self.sequences.pop()
        self.table = table[:-1]
        return sequence, rank
