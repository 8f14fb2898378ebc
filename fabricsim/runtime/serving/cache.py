"""A paged KV cache whose prefixes are shared, and kept while there is room.

A last, partly filled block belongs to one sequence; copying it for another, or copying a state, is taken to be free.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabricsim.runtime.serving.paging import Paging
from fabricsim.spec.units import ceil_div

Ints = NDArray[np.int64]


class Context:
    """Tokens that the model has read or written. Sequences share cache as far as their contexts share ancestors."""

    __slots__ = ("parent", "tokens")

    def __init__(self, tokens: int, parent: "Context | None" = None) -> None:
        self.tokens, self.parent = tokens, parent

    def extend(self, tokens: int) -> "Context":
        """This context followed by `tokens` new ones."""
        if tokens < 0 or tokens != int(tokens):
            raise ValueError(f"a context grows by a whole number of tokens from 0 up, not {tokens}")
        return Context(self.tokens + int(tokens), self) if tokens else self

    @property
    def start(self) -> int:
        return self.parent.tokens if self.parent else 0

    def chain(self) -> list["Context"]:
        """Its ancestors, oldest first, and itself."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain[::-1]


class _Snapshot(NamedTuple):
    """A copy of the fixed state at the end of a context."""

    context: Context


class Cache:
    """The blocks of one data-parallel rank. Those of idle contexts count as free, and go oldest first.

    `free` is the replica's array of free blocks, in which a sequence's own blocks are booked for all ranks at once.

    A fixed state cannot be cut back to a prefix, so a model with one resumes only where a snapshot was saved. Snapshots
    are always idle, since a sequence runs on its own copy.
    """

    def __init__(self, paging: Paging, free: Ints, rank: int, keeps_idle: bool) -> None:
        self.paging, self.free, self.rank, self.keeps_idle = paging, free, rank, keeps_idle
        self.users: dict[Context, int] = {}
        # How far each is still there. Children come before their parents, and so go first.
        self.idle: OrderedDict[Context | _Snapshot, int] = OrderedDict()
        self.idle_blocks = 0

    def _size(self, context: Context, end: int) -> int:
        return self.paging.whole_blocks(end) - self.paging.whole_blocks(context.start)

    def find(self, chain: list[Context]) -> tuple[int, int]:
        """How many of the chain's tokens are here, and how many blocks pinning all of it would take."""
        self.evict()
        used = found = 0
        for context in chain:
            if context in self.users:
                used = found = context.tokens
                continue
            found = self.idle.get(context, found)
            if found < context.tokens:
                break
        return found, self.paging.whole_blocks(chain[-1].tokens) - self.paging.whole_blocks(used)

    def resumable(self, chain: list[Context], found: int) -> int:
        """How many of the `found` tokens need not be computed again."""
        if not self.paging.state_blocks:
            return found
        return next(
            (each.tokens for each in reversed(chain) if each.tokens <= found and _Snapshot(each) in self.idle), 0
        )

    def save_state(self, context: Context) -> None:
        if self.paging.state_blocks and self.keeps_idle:
            snapshot = _Snapshot(context)
            if self.idle.pop(snapshot, None) is None:
                self.idle_blocks += self.paging.state_blocks
            self.idle[snapshot] = context.tokens

    def pin(self, chain: list[Context]) -> None:
        """Hold blocks for the whole chain. The caller fills what was not found."""
        taken = 0
        for context in chain:
            self.users[context] = users = self.users.get(context, 0) + 1
            if users == 1:
                taken += self._size(context, context.tokens)
                if context in self.idle:
                    self.idle_blocks -= self._size(context, self.idle.pop(context))
        self.free[self.rank] -= taken

    def release(self, chain: list[Context]) -> None:
        self.evict()
        freed = 0
        for context in reversed(chain):
            if self.paging.state_blocks and _Snapshot(context) in self.idle:
                self.idle.move_to_end(_Snapshot(context))
            self.users[context] -= 1
            if not self.users[context]:
                del self.users[context]
                freed += self._size(context, context.tokens)
                if self.keeps_idle:
                    self.idle[context] = context.tokens
        self.idle_blocks += freed if self.keeps_idle else 0
        self.free[self.rank] += freed

    def evict(self) -> None:
        """Drop the idle blocks that sequences have since taken."""
        excess = self.idle_blocks - int(self.free[self.rank])
        while excess > 0 and self.idle:
            context, end = next(iter(self.idle.items()))
            if isinstance(context, _Snapshot):
                del self.idle[context]
                dropped = self.paging.state_blocks
            else:
                dropped = self._trim(context, end, excess)
            self.idle_blocks -= dropped
            excess -= dropped

    def _trim(self, context: Context, end: int, blocks: int) -> int:
        """Drop that many blocks from its end, or all that it has. Returns how many went."""
        pages = ceil_div(blocks, self.paging.page_blocks) if self.paging.page_blocks else end
        kept = max(context.start, (end // self.paging.block_tokens - pages) * self.paging.block_tokens)
        if kept == context.start:
            del self.idle[context]
        else:
            self.idle[context] = kept
        return self._size(context, end) - self._size(context, kept)
