"""One call of the model, and the batch of calls that are decoding."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import simpy

from fabricsim.runtime.serving.cache import Context, Ints
from fabricsim.runtime.serving.requests import Request

if TYPE_CHECKING:
    from fabricsim.runtime.serving.scheduler import Rank


@dataclass(slots=True, eq=False)
class Call:
    request: Request
    context: Context
    # Tokens so far, and when done.
    length: int
    end: int
    done: simpy.Event
    drafts: int = 0
    # Which request's trained weights it reads; 0 for the model's own.
    weights: int = 0
    # A rank that may hold some of the context, to be sent from there.
    source: "Rank | None" = None
    # Its first token came from the prefill pool, which keeps the context until it has been sent.
    handed_over: bool = False
    first_token: simpy.Event | None = None
    first_token_ps: int | None = None
    queued_ps: int = 0
    # While admitted: its pinned context, how much of that is in the cache, and all the blocks that it spans.
    chain: list[Context] = field(default_factory=list)
    computed: int = 0
    blocks: int = 0
    admitted_ps: int = 0


class Decoding:
    """A column for each call, so that a step is a few array operations however many calls there are."""

    lane: Ints
    length: Ints
    end: Ints
    blocks: Ints
    drafts: Ints
    weights: Ints

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._table = np.zeros((6, 64), np.int64)
        self._resize()

    def _resize(self) -> None:
        self.lane, self.length, self.end, self.blocks, self.drafts, self.weights = self._table[:, : len(self.calls)]

    def add(self, call: Call, lane: int) -> None:
        if len(self.calls) == self._table.shape[1]:
            self._table = np.hstack([self._table, self._table])
        self._table[:, len(self.calls)] = lane, call.length, call.end, call.blocks, call.drafts, call.weights
        self.calls.append(call)
        self._resize()

    def remove(self, place: int) -> tuple[Call, int]:
        """The call, brought up to date, and its lane. The last call takes its place."""
        call = self.calls[place]
        lane, call.length, _, call.blocks, _, _ = self._table[:, place].tolist()
        self.calls[place] = self.calls[-1]
        self.calls.pop()
        self._table[:, place] = self._table[:, len(self.calls)]
        self._resize()
        return call, lane
