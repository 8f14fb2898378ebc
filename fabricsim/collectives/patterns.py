"""The moves that algorithms are made of: exchanges, rings, chains, trees and trips through the switches."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fabricsim.collectives.plan import Floats, Ints, Phase, Split


def exchange(shares: Floats, pairs: ArrayLike = True) -> Phase:
    """A row per sender and a column per receiver. Each of `pairs` gets a message, even an empty one."""
    src, dst = np.nonzero(np.asarray(pairs) & ~np.eye(len(shares), dtype=bool))
    return Phase(src, dst, shares[src, dst].astype(np.float64))


def _tree_parents(count: int) -> Ints:
    """A binary tree rooted at 0 in which odd nodes are leaves."""
    nodes = np.arange(count)
    bit = nodes & -nodes
    above = (nodes ^ bit) | (bit << 1)
    return np.where(above < count, above, nodes ^ bit)


def _double_tree(count: int) -> tuple[Ints, Ints]:
    """Parents and depths in two trees. A node that forwards in one is a leaf in the other, where `count` allows."""
    parents = _tree_parents(count)
    depths, above = np.zeros(count, dtype=np.int64), np.arange(count)
    while above.any():
        depths, above = depths + (above > 0), parents[above]
    if count % 2:
        twin = (np.roll(parents, 1) + 1) % count, np.roll(depths, 1)
    else:
        twin = count - 1 - parents[::-1], depths[::-1]
    return np.stack([parents, twin[0]]), np.stack([depths, twin[1]])


class Buffer:
    """An operation's buffer, cut into blocks with these relative sizes. Its methods copy blocks about."""

    def __init__(self, weights: ArrayLike) -> None:
        edges = np.concatenate([[0], np.cumsum(weights)])
        self._edges = edges / edges[-1]

    def send(self, src: ArrayLike, dst: ArrayLike, first: ArrayLike, end: ArrayLike) -> Phase:
        """Arguments broadcast. Whatever goes between one pair of members is one message."""
        rows = _rows(src, dst, first, end)
        shares = self._edges[rows[:, 3]] - self._edges[rows[:, 2]]
        moves = (rows[:, 0] != rows[:, 1]) & (shares > 0)
        return _of_blocks(rows[moves], shares[moves])

    def ring(self, rings: Ints, first: Ints, end: Ints, reduces: bool) -> Phase:
        """A row per ring. Each member's blocks go all the way round: from it, or adding up on their way to it."""
        first, end = (np.roll(edge, int(reduces), axis=1) for edge in (first, end))
        rows = _rows(rings, np.roll(rings, -1, axis=1), first, end)
        # Every step is as long as the largest.
        shares = np.full(len(rows), (self._edges[end] - self._edges[first]).max())
        return replace(_of_blocks(rows, shares), reduces=reduces, repeat=rings.shape[1] - 1)

    def chain(self, chains: Ints) -> list[Phase]:
        """Block k travels along row k."""
        block = np.arange(len(chains))
        return [self.send(chains[:, hop], chains[:, hop + 1], block, block + 1) for hop in range(chains.shape[1] - 1)]

    def down_trees(self, rows: Ints, sources: Ints | None = None) -> list[Phase]:
        """Blocks 2k and 2k + 1 go down the two trees over row k, from their roots or from that row's source."""
        if not rows.shape[1]:
            return []
        parents, depths = _double_tree(rows.shape[1])
        phases = []
        for depth in range(int(sources is None), depths.max() + 1):
            tree, node = np.nonzero(depths == depth)
            src = sources[:, None] if sources is not None and depth == 0 else rows[:, parents[tree, node]]
            block = 2 * np.arange(len(rows))[:, None] + tree
            phases.append(self.send(src, rows[:, node], block, block + 1))
        return phases

    def through_switches(self, src: Ints, dst: Ints, first: ArrayLike, end: ArrayLike, split: Split = "none") -> Phase:
        """The whole buffer passes once. `first` and `end` give each source's blocks; the switches are -1."""
        return Phase(src, dst, np.ones(1), _rows(src, -1, first, end), switched=True, split=split)


def _rows(*columns: ArrayLike) -> Ints:
    return np.stack([column.ravel() for column in np.broadcast_arrays(*columns)], axis=1).astype(np.int64)


def merged(src: Ints, dst: Ints, shares: Floats) -> Phase:
    """Whatever goes between one pair of members is one message."""
    pairs, index = np.unique(src << 32 | dst, return_inverse=True)
    return Phase(pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(index, shares).astype(np.float64))


def _of_blocks(rows: Ints, shares: Floats) -> Phase:
    return replace(merged(rows[:, 0], rows[:, 1], shares), blocks=rows)
