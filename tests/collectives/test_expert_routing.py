"""Drawn routing against a draw token by token."""

import numpy as np
import pytest

from fabricsim.collectives.experts import copies_of_rows, copies_per_token, token_bytes, tokens_to
from fabricsim.collectives.operation import ExpertRouting

TOKENS = 20_000


def token_by_token(routing, places):
    """For each token, how many of its experts each place holds."""
    random = np.random.default_rng(routing.seed)
    popularity = np.exp(routing.skew * random.standard_normal(routing.experts))
    clocks = random.exponential(size=(TOKENS, routing.experts)) / popularity
    barred = random.random((TOKENS, routing.groups)).argsort(axis=1) >= routing.top_groups
    clocks[np.repeat(barred, routing.experts // routing.groups, axis=1)] = np.inf
    chosen = clocks.argpartition(routing.top_k, axis=1)[:, : routing.top_k] * places // routing.experts
    return (chosen[:, :, None] == np.arange(places)).sum(axis=1)


@pytest.mark.parametrize("places", [2, 8, 32])
@pytest.mark.parametrize(
    "routing",
    [
        ExpertRouting(1, 8, 256),
        ExpertRouting(1, 2, 32),
        ExpertRouting(1, 8, 256, skew=1.0, seed=5),
        ExpertRouting(1, 8, 256, groups=8, top_groups=4),
    ],
)
def test_expected_copies_match_a_draw(routing, places):
    counts = token_by_token(routing, places)
    for once, drawn in ((False, counts), (True, counts > 0)):
        assert copies_per_token(routing, np.arange(places), once) == pytest.approx(
            drawn.mean(axis=0), rel=0.07 if routing.skew else 0.03, abs=0.01
        )


@pytest.mark.parametrize("ranks", [1, 2, 3, 24, 73, 256])
@pytest.mark.parametrize("skew", [0, 5])
def test_every_token_has_top_k_copies(ranks, skew):
    assert set(tokens_to(ExpertRouting(37, 8, 256, skew), np.arange(ranks), once=False).sum(axis=1)) == {37 * 8}


@pytest.mark.parametrize(("ranks", "tokens"), [(2, 5), (8, 3), (64, 1), (256, 7)])
def test_balanced_routing_is_even_for_senders_and_receivers(ranks, tokens):
    counts = tokens_to(ExpertRouting(tokens, 8, 256, balanced=True), np.arange(ranks), once=True)
    assert set(counts.sum(axis=0)) == set(counts.sum(axis=1)) == {tokens * min(8, ranks)}


@pytest.mark.parametrize("tokens", [(31, 3, 0, 6), (2**20, 5, 2**19, 1)])
def test_the_routers_rows_are_dealt_to_the_senders_exactly(tokens):
    rows = (sum(tokens), sum(tokens) - 7, 0, 7)
    routing = ExpertRouting(max(tokens), 2, 16, rank_tokens=tokens, rank_rows=rows)
    counts = tokens_to(routing, np.arange(4), once=False)
    assert (counts.sum(axis=1).tolist(), tuple(counts.sum(axis=0))) == ([2 * each for each in tokens], rows)


@pytest.mark.parametrize("places", [2, 8, 32])
def test_copies_follow_from_rows_as_in_a_draw(places):
    routing = ExpertRouting(1, 8, 256, groups=8, top_groups=4)
    counts = token_by_token(routing, places)
    assert copies_of_rows(routing, counts.sum(axis=0), once=True) == pytest.approx((counts > 0).mean(axis=0), rel=0.03)


def test_a_token_carries_its_scales():
    assert [token_bytes(7168, dtype) for dtype in ("bf16", "fp8", "fp4")] == [14336, 7168 + 56 * 4, 3584 + 448]
