"""A paged KV cache whose prefixes are shared, and kept while there is room.

A last, partly filled block belongs to one sequence; copying it for another is taken to be free.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Paging:
    """A block holds `block_tokens` tokens of one layer. Layers with a sliding window keep only their last blocks."""

    block_tokens: int
    full_layers: int
    window_layers: int = 0
    window_tokens: int = 0

    @property
    def _window_pages(self) -> int:
        return ceil_div(self.window_tokens, self.block_tokens) + 1

    def whole_blocks(self, tokens: int) -> int:
        pages = tokens // self.block_tokens
        return pages * self.full_layers + (self.window_layers and min(pages, self._window_pages) * self.window_layers)

    def blocks(self, tokens: int) -> int:
        return self.whole_blocks(tokens + self.block_tokens - 1)

    def blocks_of_each(self, tokens: Ints) -> Ints:
        pages = (tokens + (self.block_tokens - 1)) // self.block_tokens
        blocks: Ints = pages * self.full_layers
        if self.window_layers:
            blocks += np.minimum(pages, self._window_pages) * self.window_layers
        return blocks


class Cache:
    """The blocks of one data-parallel rank. Those of idle contexts count as free, and go oldest first.

    `free` is the replica's array of free blocks, in which a sequence's own blocks are booked for all ranks at once.
    """

    def __init__(self, paging: Paging, free: Ints, rank: int, keeps_idle: bool) -> None:
        self.paging, self.free, self.rank, self.keeps_idle = paging, free, rank, keeps_idle
        self.users: dict[Context, int] = {}
        # How far each is still there. Children come before their parents, and so go first.
        self.idle: OrderedDict[Context, int] = OrderedDict()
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
            pages = ceil_div(excess, self.paging.full_layers) if self.paging.full_layers else end
            kept = max(context.start, (end // self.paging.block_tokens - pages) * self.paging.block_tokens)
            dropped = self._size(context, end) - self._size(context, kept)
            if kept == context.start:
                del self.idle[context]
            else:
                self.idle[context] = kept
            self.idle_blocks -= dropped
            excess -= dropped
