import numpy as np
import pytest
from token_routing import make_router

from fabricsim.compute.routing.balancing import place_by_load, place_in_order, weight_moves


def imbalance(router, step=0, tokens=4096):
    rows = router.draw(step, 20, tokens).rows
    return rows.max(axis=2).mean() / rows.mean()


def test_experts_lie_in_order_and_spare_ranks_hold_copies():
    assert place_in_order(1, 5, 2).tolist() == [[[0, 1, 2], [3, 4, -1]]]
    assert place_in_order(1, 2, 4).tolist() == [[[0], [0], [1], [1]]]


def test_spare_slots_go_to_the_most_load_per_copy_and_then_to_the_lightest_rank():
    # The copies weigh 40, 30, 30, 30, 25 and 25, and the ranks end with 40 + 25, 30 + 30 and 30 + 25.
    load = np.array([[90.0, 50, 40], [40, 90, 50]])
    assert place_by_load(load, 3, 1, (0, 0, 0)).tolist() == [[[2, 1], [0, 0], [0, 1]], [[0, 2], [1, 1], [1, 2]]]


def test_groups_stay_in_one_domain_where_the_domains_divide_them():
    # The groups weigh 10, 8, 3 and 1, so the first goes with the last.
    load = np.array([[9.0, 1, 6, 2, 2, 1, 0.5, 0.5]])
    placement = place_by_load(load, 4, 4, (7, 3, 7, 3))[0]
    assert sorted(placement[[1, 3]].ravel()) == [0, 0, 0, 1, 6, 7]
    assert sorted(placement[[0, 2]].ravel()) == [2, 2, 2, 3, 4, 5]


@pytest.mark.parametrize(("ranks", "domain", "redundant"), [(32, 8, 32), (36, 12, 32), (7, 4, 3), (300, 150, 0)])
def test_every_expert_has_a_slot_and_ranks_are_equally_full(ranks, domain, redundant):
    router = make_router(ranks, domain=domain, skew=1, redundant_experts=redundant, rebalance_steps=100)
    for layer in router.placement(100):
        assert set(layer.ravel()) - {-1} == set(range(256))
        assert (layer >= 0).sum() == max(256 + redundant, ranks)
        assert np.ptp((layer >= 0).sum(axis=1)) <= 1


def test_the_load_of_deepseek_r1_is_as_tensorrt_llm_measured_it():
    # examples/wide_ep/ep_load_balancer/README.md: 1,024 rows a rank, without and with balancing.
    assert imbalance(make_router(32, layers=58, skew=0.8)) == pytest.approx(2.564, rel=0.15)
    balanced = imbalance(make_router(36, layers=58, skew=0.8, redundant_experts=32), tokens=4608)
    assert balanced - 1 == pytest.approx(0.115, rel=0.15)


def test_a_placement_goes_stale_until_the_next_rebalancing():
    router = make_router(16, layers=58, skew=0.5, expert_drift=0.5, expert_drift_steps=2000, rebalance_steps=4000)
    recent = make_router(
        16,
        layers=58,
        skew=0.5,
        expert_drift=0.5,
        expert_drift_steps=2000,
        rebalance_steps=4000,
        rebalance_window_steps=1,
    )
    assert imbalance(router, 0) < imbalance(router, 3980) > imbalance(router, 4000) > imbalance(recent, 4000)


def test_placements_change_only_at_the_period():
    router = make_router(skew=0.8, rebalance_steps=50)
    assert [router.steps_to_rebalance(step) for step in (0, 49, 50, 120)] == [50, 1, 50, 30]
    assert [step for step in range(120) if router.moves(step) is not None] == [50, 100]
    assert (router.placement(0) == router.placement(49)).all() and (router.placement(0) != router.placement(50)).any()
    assert make_router(skew=0.8, redundant_experts=8).steps_to_rebalance(0) == 3000
    assert make_router(skew=0.8).steps_to_rebalance(0) > 10**15


def test_a_rank_receives_what_it_lacks_once_and_stages_add_up():
    router = make_router(16, domain=8, skew=0.8, redundant_experts=64, rebalance_steps=50)
    before, after, moves = router.placement(49), router.placement(50), router.moves(50)
    lacking = [sum(len(set(after[layer, rank]) - set(before[layer, rank])) for layer in range(4)) for rank in range(16)]
    assert moves.sum(axis=0).tolist() == lacking and not moves.diagonal().any()
    assert (router.moves(50, slice(0, 1)) + router.moves(50, slice(1, 4))).sum(axis=0).tolist() == lacking


def test_weights_come_from_a_holder_in_the_same_domain_and_holders_take_turns():
    before, after = np.array([[[0], [1], [0], [1]]]), np.array([[[0], [0], [1], [0]]])
    assert np.argwhere(weight_moves(before, after, 2, (0, 0, 1, 1))).tolist() == [[0, 1], [2, 3], [3, 2]]
    assert weight_moves(before, after, 2, (0, 1, 2, 3))[[0, 2]].sum(axis=1).tolist() == [1, 1]
    assert not weight_moves(np.array([[[0, 1], [2, 3]]]), np.array([[[1, 0], [3, 2]]]), 4, (0, 0)).any()


@pytest.mark.parametrize(("ranks", "fix"), [(256, "add `redundant_experts`"), (1, "raise `ep`")])
def test_balancing_that_cannot_help_is_warned_of(ranks, fix):
    router = make_router(ranks, skew=0.8, rebalance_steps=10)
    assert fix in router.warnings[0] and router.moves(10) is None
