"""How many token copies each rank gets, drawn without visiting tokens.

The ranks are halved again and again, and each node of that tree splits its rows between its halves with the mean and
variance that top-k routing gives. So the total is exact, and the work does not grow with the batch.
Omits: ranks are correlated only through the tree, so one token's rows may reach more groups than its limit.
"""

import numpy as np
from numpy.typing import NDArray

from fabricsim.compute.routing.noise import Noise, Reals
from fabricsim.loops.routing import draw_rows
from fabricsim.packet.native.loops import compiled

_TINY = 1e-30


def group_dispersion(experts: int, top_k: int, groups: int, top_groups: int) -> float:
    """What the limit on groups adds to the variance of a token's picks in one group, over a multinomial's.

    Groups are chosen for their best experts, so each chosen one has a pick, and the other picks fall evenly on them.
    """
    if top_groups >= min(groups, top_k):
        return 0.0
    mean, chosen_mean = top_k / groups, top_k / top_groups
    left_in_chosen = experts // groups * top_groups - top_groups
    without_replacement = (left_in_chosen - (top_k - top_groups)) / max(1, left_in_chosen - 1)
    chosen_variance = (chosen_mean - 1) * (1 - 1 / top_groups) * without_replacement
    variance = top_groups / groups * (chosen_variance + chosen_mean**2) - mean**2
    return max(0.0, variance / (mean * (1 - 1 / groups)) - (experts - top_k) / (experts - 1))


class RankTree:
    """Nodes are numbered as in a heap by level: the level of `width` nodes starts at `width - 1`.

    The halves of a level's node `i` are the next level's `i` and `i + width`, so that each side is one slice.
    """

    def __init__(self, slots_of_rank: NDArray[np.int64], top_k: int) -> None:
        ranks = len(slots_of_rank)
        depth = (ranks - 1).bit_length()
        self.top_k, self.splits = top_k, 2**depth - 1
        self._widths = [2**level for level in range(depth)]
        # Neighbours share a node, and the leaves that have no rank are spread out, so that halves stay near equal.
        place = np.arange(ranks) * 2**depth // ranks
        leaves = np.zeros(ranks, np.int64)
        for bit in range(depth):
            leaves |= (place >> bit & 1) << (depth - 1 - bit)
        self._node_of_rank = self.splits + leaves
        self._most_per_token = np.minimum(self.node_sums(slots_of_rank.astype(np.float64)), top_k)
        self._left = np.array([2 * width - 1 + i for width in self._widths for i in range(width)], np.int64)
        self._right = self._left + np.repeat(self._widths, self._widths).astype(np.int64)
        self._halves = np.stack([self._left, self._right], axis=1)

    def node_sums(self, of_rank: Reals) -> Reals:
        """[nodes, ...] from [ranks, ...]."""
        sums = np.zeros((2 * self.splits + 1, *of_rank.shape[1:]), of_rank.dtype)
        sums[self._node_of_rank] = of_rank
        for width in reversed(self._widths):
            left, right = sums[2 * width - 1 : 3 * width - 1], sums[3 * width - 1 : 4 * width - 1]
            np.add(left, right, out=sums[width - 1 : 2 * width - 1])
        return sums

    def left_shares(self, rank_picks: Reals) -> Reals:
        """[splits, layers], from the picks that a token is expected to make on each rank, [ranks, layers]."""
        picks = self.node_sums(rank_picks)
        return picks[self._left] / np.maximum(picks[: self.splits], _TINY)

    def dispersions(self, slot_chances: Reals, group_picks: Reals, extra: float) -> Reals:
        """[splits, layers]: the variance of each split over a binomial's.

        `slot_chances` is [ranks, slots, layers], `group_picks` [ranks, groups, layers], `extra` a `group_dispersion`.
        """
        chances = slot_chances.astype(np.float64)
        picks = self.node_sums(chances.sum(axis=1))
        # Hájek's approximation for sampling without replacement, scaled so that a lone slot's variance is right.
        slot_spread = chances * np.maximum(0, 1 - chances)
        spread = self.node_sums(slot_spread.sum(axis=1))
        whole = np.maximum(spread[0], _TINY)
        variance = spread * (1 - spread / whole) / np.maximum(0.5, 1 - ((slot_spread / whole) ** 2).sum(axis=(0, 1)))
        if extra:
            in_group = self.node_sums(group_picks)
            variance += extra * ((in_group**2 / np.maximum(in_group[0], _TINY)).sum(axis=1) - picks**2 / picks[0])
        left = picks[self._left] / np.maximum(picks[: self.splits], _TINY)
        binomial = left * (1 - left)
        split = (1 - left) * variance[self._left] + left * variance[self._right] - binomial * variance[: self.splits]
        ratio = split / np.maximum(picks[: self.splits] * binomial, _TINY)
        return np.asarray(np.clip(ratio, 0, self.top_k), np.float32)

    def draw(self, tokens: int, left_shares: Reals, variances: Reals, noise: Noise, rows: NDArray[np.int64]) -> None:
        """Fills [steps, layers, ranks]. `variances` are those of each split, for one row."""
        lefts, spreads = np.ascontiguousarray(left_shares, np.float32), np.ascontiguousarray(variances, np.float32)
        tree = self._halves, self._most_per_token, self._node_of_rank
        nodes = np.empty((2 * self.splits + 1, rows.shape[1]))
        compiled(draw_rows)(tokens, self.top_k, lefts, spreads, *tree, *noise, nodes, rows)
