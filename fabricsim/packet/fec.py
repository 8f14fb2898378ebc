"""From a bit error rate before FEC to lost frames and lost lock."""

import functools
import math

import numpy as np

from fabricsim.spec.link import CODES, Link, LinkErrors

SYMBOL_BITS, PAM4_BITS = 10, 2
# This many uncorrectable codewords in a row from one decoder cost the link its lock.
UNLOCKING_CODEWORDS = 3
# Stands for certain loss, whose hazard is infinite.
_CERTAIN = 1e6


def _hazard(probability: float) -> float:
    return -math.log1p(-probability) if probability < 1 else _CERTAIN


def _bursty_error_rate(ber: float, fec: str, burst: float, interleave: int) -> float:
    """Steps a chain of right and wrong PAM4 symbols, each wrong one with one wrong bit, over a codeword's symbols."""
    wrong = PAM4_BITS * ber
    if wrong * (2 - burst) >= 1:
        return 1.0
    starts = wrong * (1 - burst) / (1 - wrong)
    step = np.array([[1 - starts, starts], [1 - burst, burst]])
    clean, bad = np.eye(2), np.zeros((2, 2))
    for _ in range(SYMBOL_BITS // PAM4_BITS):
        clean, bad = clean @ (step * [1, 0]), bad @ step + clean @ (step * [0, 1])
    # The other codewords of the block take the symbols in between.
    others = np.linalg.matrix_power(step, (interleave - 1) * SYMBOL_BITS // PAM4_BITS)
    clean, bad = clean @ others, bad @ others
    # By the number of bad symbols so far, and the chain's state.
    chances, failed = np.zeros((CODES[fec].corrects + 1, 2)), 0.0
    chances[0] = 1 - wrong, wrong
    for _ in range(CODES[fec].symbols):
        worse = chances @ bad
        failed += float(worse[-1].sum())
        chances = chances @ clean
        chances[1:] += worse[:-1]
    return min(1.0, failed)


@functools.lru_cache(1024)
def codeword_error_rate(ber: float, fec: str, burst: float = 0.0, interleave: int = 1) -> float:
    """The chance that a codeword has more bad symbols than the code corrects."""
    if burst:
        return _bursty_error_rate(ber, fec, burst, interleave)
    n, t, _ = CODES[fec]
    bad = -math.expm1(-SYMBOL_BITS * _hazard(ber))
    # Most terms underflow, and their coefficients are slow to work out.
    return min(1.0, sum((math.comb(n, k) * bad**k * (1 - bad) ** (n - k) for k in range(t + 1, n + 1) if bad**k), 0.0))


def hazards(link: Link, errors: LinkErrors) -> tuple[float, float]:
    """(per frame, per byte): a frame of W wire bytes survives with probability exp(-per_frame - W per_byte).

    A bad codeword destroys every frame that touches its interleaved block.
    """
    if errors.ber is None:
        return _hazard(errors.frame_loss or 0.0), 0.0
    if link.fec == "none":
        return 0.0, 8 * _hazard(errors.ber * (1 - link.burst))
    codeword = _hazard(codeword_error_rate(errors.ber, link.fec, link.burst, link.interleave))
    return codeword * link.interleave, codeword / CODES[link.fec].data_bytes


def frame_loss(link: Link, wire_bytes: int, errors: LinkErrors | None = None) -> float:
    per_frame, per_byte = hazards(link, errors or link)
    return -math.expm1(-per_frame - per_byte * wire_bytes)


def lock_losses_per_s(link: Link, errors: LinkErrors | None = None) -> float:
    """Of one direction. Codewords flow whether or not frames do."""
    ber = (errors or link).ber
    if ber is None or link.fec == "none" or not link.relock_ps:
        return 0.0
    failing = codeword_error_rate(ber, link.fec, link.burst, link.interleave)
    return link.rate_Bps / CODES[link.fec].data_bytes * failing**UNLOCKING_CODEWORDS
