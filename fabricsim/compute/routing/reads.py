"""How many of a rank's slots get at least one of its rows, and so have their weights read.

Omits: the spread of popularity within a rank is that of the placement's first step.
"""

import numpy as np

from fabricsim.compute.routing.noise import Noise, Reals, whole_number

_POINTS_PER_OCTAVE = 3
# The table ends at this many rows for each slot.
_OCTAVES_PAST_SLOTS = 12
# Up to here it matters how many tokens a rank's rows came from.
_FEW_TOKENS = 16
_TINY = 1e-30


def _moments(rows: float, shares: Reals, picks: Reals, top_k: int) -> tuple[Reals, Reals]:
    """Mean and variance of the slots read, [ranks, layers], given a rank's rows and its slots' shares of them."""
    # Rows of one token never share a slot. So they are taken to come in equal bunches, of the size that leaves as many
    # pairs from different tokens as the usual batch for these rows has. A lone rank gets bunches of exactly top_k.
    tokens = np.maximum(1, rows / picks)
    same_slot = np.minimum((shares**2).sum(axis=1), 0.999)
    free = 1 + (rows - 1) * (1 - same_slot) / (tokens - same_slot)
    bunch = free + (rows / tokens - free) * picks / top_k
    bunch = np.clip(bunch, 1, rows)
    chance = np.minimum(shares * bunch[:, None], 1 - 1e-6)
    missed = np.exp(np.maximum(np.log1p(-chance) * (rows / bunch)[:, None], -30))
    # Slots are independent, less the part of their variance that the rank's rows explain.
    explained = (chance * missed).sum(axis=1) ** 2 * rows / bunch / ((chance * (1 - chance)).sum(axis=1) + _TINY)
    return (1 - missed).sum(axis=1), (missed * (1 - missed)).sum(axis=1) - explained


class ReadTable:
    """For each rank and layer, interpolates over the rows that it gets."""

    def __init__(self, slot_chances: Reals, slots_of_rank: Reals, top_k: int) -> None:
        """`slot_chances` is [ranks, slots, layers]."""
        ranks, slots, layers = slot_chances.shape
        self._slots = slots_of_rank[:, None].repeat(layers, axis=1)
        self._one_slot = slots == 1
        if self._one_slot:
            return
        picks = np.maximum(slot_chances.sum(axis=1), 1e-20)
        octaves = slots.bit_length() + _OCTAVES_PAST_SLOTS
        points = 2 ** (np.arange(octaves * _POINTS_PER_OCTAVE + 1) / _POINTS_PER_OCTAVE)
        shares = slot_chances / picks[:, None]
        means, variances = np.stack([_moments(rows, shares, picks, top_k) for rows in points.tolist()], axis=1)
        points = points[:, None, None]
        slopes = np.diff(means, axis=0, append=means[-1:]) / np.diff(points, axis=0, append=np.inf)
        self._most_rows = float(points.max())
        self._intercepts = (means - slopes * points).astype(np.float32).ravel()
        self._slopes = slopes.astype(np.float32).ravel()
        self._variances = variances.ravel()
        self._picks = picks
        self._cells = np.arange(ranks * layers).reshape(ranks, layers)

    def draw(self, tokens: int, rows: Reals, noise: Noise) -> Reals:
        """[steps, ranks, layers] of whole numbers, as `rows` is."""
        high = np.minimum(rows, self._slots)
        if self._one_slot:
            return high
        within = np.minimum(np.maximum(rows, 1), self._most_rows)
        index = (np.log2(within) * _POINTS_PER_OCTAVE).astype(np.int64)
        index *= self._cells.size
        index += self._cells
        mean = self._intercepts.take(index) + self._slopes.take(index) * within
        if tokens <= _FEW_TOKENS:
            # The table takes these rows to come from as many tokens as they usually would; fewer collide less.
            usual_tokens = np.maximum(within / self._picks, 1.5)
            mean = within - (within - mean) * ((1 - 1 / tokens) / (1 - 1 / usual_tokens))
        # A slot gets at most one row from each token.
        low = np.ceil(rows / tokens)
        return whole_number(mean, self._variances.take(index), low, high, noise)
