"""How many of a rank's slots get at least one of its rows, and so have their weights read.

Omits: the spread of popularity within a rank is that of the placement's first step.
"""

import numpy as np
from numpy.typing import NDArray

from fabricsim.compute.routing.noise import Noise, Reals
from fabricsim.loops.routing import POINTS_PER_OCTAVE, draw_reads
from fabricsim.packet.native.loops import compiled

# The table ends at this many rows for each slot.
_OCTAVES_PAST_SLOTS = 12
_NEGLIGIBLE_SLOTS, _TINY = 1e-3, 1e-30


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

    def __init__(self, slot_chances: Reals, slots_of_rank: NDArray[np.int64], top_k: int) -> None:
        """`slot_chances` is [ranks, slots, layers]."""
        slots, picks = slot_chances.shape[1], np.maximum(slot_chances.sum(axis=1), 1e-20)
        # A lone slot is read if it has a row, which needs no table.
        octaves = slots.bit_length() + _OCTAVES_PAST_SLOTS if slots > 1 else 0
        points = 2 ** (np.arange(octaves * POINTS_PER_OCTAVE + 1) / POINTS_PER_OCTAVE)
        shares = slot_chances / picks[:, None]
        means, variances = np.stack([_moments(rows, shares, picks, top_k) for rows in points.tolist()], axis=1)
        points = points[:, None, None]
        slopes = np.diff(means, axis=0, append=means[-1:]) / np.diff(points, axis=0, append=np.inf)
        table = np.stack([means - slopes * points, slopes, variances], axis=-1).swapaxes(1, 2)
        self._slots, self._picks = slots_of_rank, np.ascontiguousarray(picks.T, np.float32)
        # From so many rows on, the chance that a slot is spared is too small to draw.
        is_full = means > slots_of_rank[:, None] - _NEGLIGIBLE_SLOTS
        self._all_read_from = np.ascontiguousarray(np.where(is_full, points, np.inf).min(axis=0).T, np.float32)
        self._table = np.ascontiguousarray(table, np.float32)

    def draw(self, tokens: int, rows: NDArray[np.int64], noise: Noise, reads: NDArray[np.int64]) -> None:
        """Fills [steps, layers, ranks], as `rows` is."""
        compiled(draw_reads)(tokens, rows, self._slots, self._all_read_from, self._picks, self._table, *noise, reads)
