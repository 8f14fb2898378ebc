from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from token_routing import DEEPSEEK, MIXTRAL, QWEN, count_on_ranks, counts_csv, make_router, route_tokens

from fabricsim.compute.routing.router import slots_per_rank
from fabricsim.spec.experts import ExpertSettings


@cache
def routed_tokens(model, skew):
    experts, top_k, groups, top_groups = model
    random = np.random.default_rng(0)
    common = random.standard_normal(groups).repeat(experts // groups)
    log_weights = skew * (0.9 * random.standard_normal(experts) + 0.4 * common)
    return route_tokens(log_weights, 30_000, top_k, groups, top_groups, random)


@pytest.mark.parametrize(
    ("model", "skew", "ranks", "redundant"),
    [
        *((DEEPSEEK, 0, ranks, 0) for ranks in (1, 8, 256)),
        *((DEEPSEEK, 0.7, ranks, 0) for ranks in (1, 2, 8, 32, 72, 256, 320)),
        (DEEPSEEK, 0.7, 36, 32),
        (DEEPSEEK, 0.7, 256, 256),
        *((QWEN, 1.1, ranks, 0) for ranks in (1, 4, 48)),
        *((MIXTRAL, 0.5, ranks, 0) for ranks in (1, 3, 8, 16)),
    ],
)
def test_load_is_that_of_routing_each_token(model, skew, ranks, redundant, write):
    picks = routed_tokens(model, skew)
    path = write("load.csv", counts_csv([np.bincount(picks.ravel(), minlength=model[0])]))
    router = make_router(ranks, model=model, layers=1, expert_load=path, expert_drift=0, redundant_experts=redundant)
    for tokens, steps, within in ((1, 3000, 0.09), (4, 3000, 0.06), (32, 1500, 0.05), (512, 200, 0.03)):
        rows, read = count_on_ranks(picks, router.placement(0)[0], tokens, steps, np.random.default_rng(1))
        our_rows, our_read = (array[:, 0] for array in router.draw(0, steps, tokens))
        assert our_rows.max(axis=1).mean() == pytest.approx(rows.max(axis=1).mean(), rel=within)
        assert our_read.max(axis=1).mean() == pytest.approx(read.max(axis=1).mean(), rel=within)
        assert our_read.mean() == pytest.approx(read.mean(), rel=0.05)
        assert our_rows.std(axis=0).mean() == pytest.approx(rows.std(axis=0).mean(), rel=0.15)
        # Five standard errors of the difference, for a count that varies like Poisson's.
        means = rows.mean(axis=0)
        assert (abs(our_rows.mean(axis=0) - means) < 5 * np.sqrt(2 * (means + 0.01) / steps) + 0.02 * means).all()


def test_a_limit_on_groups_bunches_a_tokens_rows():
    limited, free = (make_router(model=(256, 8, 8, top)).draw(0, 1000, 1000).rows.var() / 1000 for top in (4, 8))
    # Hypergeometric. With the limit, half the groups get 1 + Binomial(4, 1/4) picks.
    assert free == pytest.approx(7 / 8 * 248 / 255, rel=0.04)
    assert limited == pytest.approx((0.75 + 2**2) / 2 - 1, rel=0.04)


@st.composite
def routers(draw):
    groups, group_size = draw(st.sampled_from([1, 2, 8])), draw(st.sampled_from([1, 3, 8, 32]))
    top_groups = draw(st.integers(1, groups))
    top_k = draw(st.integers(1, min(12, top_groups * group_size)))
    keys = {
        "ranks": draw(st.sampled_from([1, 2, 3, 8, 24, 72, 300])),
        "domain": draw(st.sampled_from([1, 4, 12, 1024])),
        "skew": draw(st.sampled_from([0, 0.05, 0.8, 5])),
        "redundant_experts": draw(st.sampled_from([0, 1, 32])),
        "rebalance_steps": draw(st.sampled_from([None, 3])),
        "seed": draw(st.sampled_from([0, -1, 2**70])),
    }
    return make_router(model=(groups * group_size, top_k, groups, top_groups), layers=3, **keys), top_k


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(routers(), st.sampled_from([0, 1, 2, 7, 100, 2**15, 10**7 + 1, 10**10]))
def test_no_row_is_lost_and_no_limit_passed(router_and_top_k, tokens):
    router, top_k = router_and_top_k
    rows, read = router.draw(1, 5, tokens)
    slots = (router.placement(0) >= 0).sum(axis=2)
    assert slots.max() == router.slots
    assert (rows.sum(axis=2) == tokens * top_k).all()
    assert (rows <= tokens * np.minimum(top_k, slots)).all()
    assert ((read >= 0) & (read <= np.minimum(rows, slots)) & (rows <= read * tokens)).all()


def test_one_token_reads_exactly_top_k_experts():
    for ranks in (1, 5, 256, 300):
        assert (make_router(ranks, skew=1.5).draw(0, 200, 1).experts_read.sum(axis=2) == 8).all()


def test_equal_experts_are_read_as_theory_says_and_hot_ones_less():
    even, skewed = (make_router(1, skew=skew).draw(0, 300, 32).experts_read.mean() for skew in (0, 1))
    assert even == pytest.approx(256 * (1 - (1 - 8 / 256) ** 32), rel=0.005)
    assert skewed < 0.85 * even


@pytest.mark.parametrize("tokens", [3, 500, 10**6])
def test_a_step_is_the_same_however_it_is_drawn(tokens):
    keys = {"ranks": 12, "skew": 0.8, "redundant_experts": 8, "rebalance_steps": 30}
    together, other = make_router(**keys).draw(10, 90, tokens), make_router(**keys)
    for step in np.random.default_rng(0).permutation(90):
        other.draw(1000 * step, 1, 77)
        rows, read = other.draw(10 + step, 1, tokens)
        assert (rows[0] == together.rows[step]).all() and (read[0] == together.experts_read[step]).all()


def test_replicas_and_micro_batches_share_popularity_but_not_chance():
    first = make_router(32, skew=0.8)
    load = first.draw(0, 20, 10**5).rows
    for other in (make_router(32, skew=0.8, stream=1).draw(0, 20, 10**5), first.draw(0, 20, 10**5, micro_batch=1)):
        assert (other.rows == load).mean() < 0.05
        assert other.rows.mean(axis=0) == pytest.approx(load.mean(axis=0), rel=0.02)
    assert (first.with_stream(1).draw(0, 9, 50).rows == make_router(32, skew=0.8, stream=1).draw(0, 9, 50).rows).all()
    assert (first.draw(0, 20, 10**5).rows == load).all()
    assert make_router(32, skew=0.8, seed=1).draw(0, 20, 10**5).rows != pytest.approx(load, rel=0.2)


@pytest.mark.parametrize("ranks", [8, 72, 256])
def test_more_tokens_do_not_lighten_the_busiest_rank(ranks):
    router = make_router(ranks, layers=58, skew=0.8, redundant_experts=32)
    for first in (1, 100, 32_750):
        loads = np.array([router.draw(5, 1, tokens) for tokens in range(first, first + 40)])
        rows, read = loads.max(axis=4)[:, :, 0].transpose(1, 0, 2)
        assert np.diff(rows, axis=0).min() >= -1
        assert np.diff(rows.sum(axis=1)).min() >= 0
        assert (np.diff(read.sum(axis=1)) >= -0.02 * read.sum(axis=1)[1:]).all()


@pytest.mark.parametrize(("skew", "drift"), [(0.05, None), (0.6, None), (0.6, 0.5), (0.6, 0)])
def test_skew_is_the_whole_deviation_at_any_step(skew, drift):
    router = make_router(layers=58, skew=skew, expert_drift=drift)
    for step in (0, 50, 175, 10**9):
        assert np.log(router.chances(step)).std(axis=1).mean() == pytest.approx(skew, rel=0.02)


def test_without_skew_experts_are_equal_for_ever():
    router = make_router(redundant_experts=32)
    assert (router.chances(0) == 8 / 256).all() and (router.chances(12_345) == 8 / 256).all()
    assert router.steps_to_rebalance(0) > 10**15 and router.moves(3000) is None


def test_hot_experts_differ_by_layer_and_last_about_the_drift_steps():
    router = make_router(layers=58, skew=0.5, expert_drift=0.5, expert_drift_steps=200)
    logs = [np.log(router.chances(step)) for step in (0, 50, 400)]
    now, soon, later = np.corrcoef([each.ravel() for each in logs])[0]
    assert now > soon > 0.8 and abs(later) < 0.05
    lasting = np.log(make_router(layers=58, skew=0.8).chances(0))
    assert abs(np.corrcoef(lasting[:-1].ravel(), lasting[1:].ravel())[0, 1]) < 0.1


def test_rows_follow_the_drift():
    router = make_router(256, skew=0.5, expert_drift=0.5)
    for step in (0, 30, 1000):
        assert router.draw(step, 1, 10**8).rows[0] / 10**8 == pytest.approx(router.chances(step), rel=0.01)


def test_a_model_without_expert_layers_draws_nothing():
    assert make_router(layers=0, skew=1, redundant_experts=8).draw(0, 2, 10).rows.shape == (2, 0, 8)


def test_slots_of_the_fullest_rank():
    layouts = [(256, 0, 1), (256, 32, 32), (256, 0, 72), (8, 0, 16)]
    assert [slots_per_rank(*layout) for layout in layouts] == [256, 9, 4, 1]


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"skew": 0.1, "expert_drift": 0.2}, "raise `skew`"),
        ({"rebalance_window_steps": 10}, "add `redundant_experts`"),
        ({"rebalance_steps": 0}, "greater than or equal to 1"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(keys, fix):
    with pytest.raises(ValidationError, match=fix):
        ExpertSettings(**keys)
