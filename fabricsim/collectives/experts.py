"""Which rank's tokens go to which rank's experts.

In a step the router has drawn each rank's rows, and they are dealt to the senders here. A benchmark of one operation
has no router: its experts lie evenly over the ranks, with log-normal popularity. Counts are never drawn token by token.
"""

import math
from functools import lru_cache

import numpy as np

from fabricsim.collectives.operation import ExpertRouting
from fabricsim.collectives.plan import Floats, Ints
from fabricsim.loops.routing import copies_to
from fabricsim.packet.native.loops import compiled
from fabricsim.spec.units import ceil_div

# Bits a value, and bytes of scale factors for each block of so many values.
PAYLOADS = {"bf16": (16, 0, 1), "fp8": (8, 4, 128), "fp4": (4, 1, 16)}
_REACH_POINTS = 4096
_MOST_SHUFFLED = 2**20
_NO_TABLE = np.zeros(0)


def token_bytes(hidden: int, dtype: str) -> int:
    """One token's hidden state, with its scale factors."""
    bits, scale_bytes, block = PAYLOADS[dtype]
    return ceil_div(hidden * bits, 8) + scale_bytes * ceil_div(hidden, block)


@lru_cache(maxsize=256)
def _expert_chances(experts: int, top_k: int, skew: float, seed: int) -> Floats:
    """A token's chance of picking each expert.

    The first k of exponential clocks, one per expert, are a draw without replacement; the k-th is taken
    to ring at the time by which k are expected (Rosén's approximation).
    """
    if not skew or top_k >= experts:
        return np.full(experts, min(1.0, top_k / experts))
    popularity = np.exp(skew * np.random.default_rng(seed).standard_normal(experts))
    deadline = 0.0
    for _ in range(200):
        unpicked = np.exp(-popularity * deadline)
        missing = top_k - experts + unpicked.sum()
        if missing < 1e-9:
            break
        deadline += missing / (popularity * unpicked).sum()
    return 1 - unpicked


def _reach(copies: Floats, places: int, experts: int, top_k: int, groups: int, top_groups: int) -> Floats:
    """The chance that a token goes to a place at all, given the copies that it sends there on average.

    Hypergeometric, over the groups that a token picks and then over the experts in those.
    """
    top = min(top_groups, groups)
    spanned, pool = max(1, round(groups / places)), experts * top / groups
    left = np.maximum(1, pool - np.arange(top_k))
    reached = np.zeros(len(copies))
    for picked in range(1, min(spanned, top) + 1):
        chance = math.comb(spanned, picked) * math.comb(groups - spanned, top - picked) / math.comb(groups, top)
        held = copies / top_k * experts * picked / spanned
        reached += chance * (1 - np.clip(1 - held[:, None] / left, 0, 1).prod(axis=1))
    return reached


@lru_cache(maxsize=256)
def _reach_per_copy(places: int, experts: int, top_k: int, groups: int, top_groups: int) -> Floats:
    """Tabulated by the square root of a place's share of all copies."""
    copies = top_k * ((np.arange(_REACH_POINTS + 1) + 0.5) / _REACH_POINTS) ** 2
    most_copies = min(top_k, ceil_div(experts, places))
    return np.asarray(np.clip(_reach(copies, places, experts, top_k, groups, top_groups) / copies, 1 / most_copies, 1))


def reach_table(routing: ExpertRouting, places: int, once: bool) -> Floats:
    """For `loops/routing.py`. It is empty if a token sends a copy for each expert."""
    if not once:
        return _NO_TABLE
    return _reach_per_copy(places, routing.experts, routing.top_k, routing.groups, routing.top_groups)


def copies_of_rows(routing: ExpertRouting, rows: Ints | Floats, once: bool) -> Floats:
    """The copies that a token sends to each place, given the places' rows."""
    if not once:
        return np.asarray(rows * (routing.top_k / max(1, rows.sum())))
    copies = np.empty(len(rows))
    compiled(copies_to)(np.array(rows, np.int64), routing.top_k, reach_table(routing, len(rows), once), copies)
    return copies


def copies_per_token(routing: ExpertRouting, place_of_rank: Ints, once: bool) -> Floats:
    """The copies that a token is expected to send to each place, a rank or a domain: one per expert, or `once`."""
    if routing.rank_rows:
        return copies_of_rows(routing, np.bincount(place_of_rank, routing.rank_rows), once)
    places = int(place_of_rank.max()) + 1
    place = place_of_rank[np.arange(routing.experts) * len(place_of_rank) // routing.experts]
    chances = _expert_chances(routing.experts, routing.top_k, 0 if routing.balanced else routing.skew, routing.seed)
    copies = np.bincount(place, chances, places).astype(np.float64)
    if not once or routing.balanced:
        return np.minimum(1, copies) if once else copies
    reached = _reach(copies, places, routing.experts, routing.top_k, routing.groups, routing.top_groups)
    # That treats experts as equally popular, which undercounts a place with a favourite.
    favourite = np.zeros(places)
    np.maximum.at(favourite, place, chances)
    return np.clip(reached, favourite, np.minimum(1, copies))


def _split(total: int, weights: Ints | Floats) -> Ints:
    """Whole numbers that sum to `total`, in proportion."""
    edges = np.rint(np.cumsum(weights) * (total / max(float(weights.sum()), 1e-300))).astype(np.int64)
    return np.asarray(np.diff(edges, prepend=0))


def _dealt(tokens: Ints, copies: Floats, random: np.random.Generator) -> Ints:
    """Each sender's and each place's total is fixed, and only who sends to whom is left to chance."""
    total = round(tokens.sum() * copies.sum())
    sent, received = _split(total, tokens), _split(total, copies)
    # All but a bounded number go in proportion, since chance evens out among so many.
    counts = (np.outer(sent, received / max(1, total)) * max(0, 1 - _MOST_SHUFFLED / max(1, total))).astype(np.int64)
    senders = np.repeat(np.arange(len(sent)), sent - counts.sum(axis=1))
    places = random.permutation(np.repeat(np.arange(len(received)), received - counts.sum(axis=0)))
    shuffled = np.bincount(senders * len(received) + places, minlength=counts.size)
    return np.asarray(counts + shuffled.reshape(counts.shape))


def tokens_to(routing: ExpertRouting, place_of_rank: Ints, once: bool) -> Ints:
    """Token copies from each rank (row) to each place (column)."""
    members, copies = len(place_of_rank), copies_per_token(routing, place_of_rank, once)
    random = np.random.default_rng([routing.seed, len(copies)])
    if routing.rank_tokens:
        return _dealt(np.array(routing.rank_tokens), copies, random)
    tokens = np.full(members, routing.tokens)
    if routing.balanced:
        # Each rank rounds from another offset, so that receivers are even too.
        edges = (
            tokens[:, None] * np.concatenate([[0], np.cumsum(copies)]) + (np.arange(members)[:, None] + 0.5) / members
        )
        return np.asarray(np.diff(np.floor(edges)), dtype=np.int64)
    if once:
        return random.binomial(tokens[:, None], copies)
    return random.multinomial(tokens * min(routing.top_k, routing.experts), copies / copies.sum())
