"""The blocks of memory that a sequence takes: pages of cache, and a fixed state.

A page holds `block_tokens` tokens of every layer of one kind. A block is the largest unit that divides them all.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil, gcd

import numpy as np

from fabricsim.compute.attention.base import Kept
from fabricsim.spec.units import ceil_div
from fabricsim.topology.plane import Ints


@dataclass(frozen=True)
class Paging:
    block_tokens: int
    # Of a page in the layers that keep every token.
    page_blocks: int
    # For the layers with each window or chunk: the most pages that they keep, and the blocks of one.
    windows: tuple[tuple[int, int], ...] = ()
    state_blocks: int = 0
    # How many states a running sequence holds.
    states: int = 1

    @classmethod
    def in_bytes(cls, block_tokens: int, layers: Iterable[tuple[Kept, int]], states: int) -> "Paging":
        page_bytes, state_bytes, windows = 0.0, 0, Counter[int]()
        for kept, count in layers:
            page_bytes += count * block_tokens * kept.token_bytes
            state_bytes += count * kept.state_bytes
            if kept.window:
                windows[ceil_div(kept.window, block_tokens) + 1] += count * block_tokens * kept.window_token_bytes
        return cls(block_tokens, ceil(page_bytes), tuple(windows.items()), state_bytes, states)

    def whole_blocks(self, tokens: int) -> int:
        """Of the full pages, which sequences can share."""
        pages = tokens // self.block_tokens
        blocks = pages * self.page_blocks
        for most_pages, page_blocks in self.windows:
            blocks += min(pages, most_pages) * page_blocks
        return blocks

    def blocks(self, tokens: int) -> int:
        return self.whole_blocks(tokens + self.block_tokens - 1) + self.states * self.state_blocks

    def table(self) -> Ints:
        """As `loops/decoding.py` takes it."""
        return np.array([self.block_tokens, self.page_blocks, self.states * self.state_blocks, *chain(*self.windows)])


def common_paging(stages: Sequence[Paging], rooms_bytes: Sequence[int], tokens: int) -> tuple[int, Paging, int]:
    """The pipeline stage that holds the fewest sequences of `tokens`, one paging for all, and the bytes of its block.

    `stages` count in bytes. A page or a state takes the largest share that it takes of any stage's room, so that no
    stage can overflow, whatever the mix of lengths.
    """
    if min(rooms_bytes) <= 0:
        fullest = rooms_bytes.index(min(rooms_bytes))
        return fullest, stages[fullest], 1
    fullest = max(range(len(stages)), key=lambda stage: stages[stage].blocks(tokens) / rooms_bytes[stage])

    def largest(sizes: Iterable[int]) -> int:
        return max(ceil_div(size * rooms_bytes[fullest], room) for size, room in zip(sizes, rooms_bytes, strict=True))

    page, state = largest(each.page_blocks for each in stages), largest(each.state_blocks for each in stages)
    lengths = sorted({pages for each in stages for pages, _ in each.windows})
    windows = {pages: largest(dict(each.windows).get(pages, 0) for each in stages) for pages in lengths}
    unit = gcd(page, state, *windows.values()) or 1
    in_blocks = tuple((pages, size // unit) for pages, size in windows.items())
    paging = replace(stages[fullest], page_blocks=page // unit, windows=in_blocks, state_blocks=state // unit)
    return fullest, paging, unit
