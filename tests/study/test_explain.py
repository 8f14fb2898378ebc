import itertools
import json

import pytest
from pytest import approx
from study_cases import PAIR, pair_s, plain

import fabricsim as fs
from fabricsim.study.explain import shapley

SMALL = {"gpus": 8, "size": "256 KiB"}


def test_shapley_values_of_the_glove_game():
    orders = list(itertools.permutations(["left", "other left", "right"]))
    shares = shapley(orders, lambda team: float("right" in team and len(team) > 1))
    assert shares == approx({"left": 1 / 6, "other left": 1 / 6, "right": 2 / 3})


def test_delays_get_their_own_part_and_headers_and_rate_split_what_they_share(cli, write):
    better = plain(
        "better",
        link={"rate": "200 Gb/s", "latency": "50 ns"},
        switch={"latency": "100 ns"},
        endpoint={"latency": "60 ns"},
        framing={"overhead": "32 B", "max_payload": "4096 B"},
    )
    files = [write(f"{name}.yaml", data) for name, data in {"w": PAIR, "a": plain(), "b": better}.items()]
    found = json.loads(cli("explain", *files, "--jobs", 1, "--json")[1])
    assert (found["metric"], found["from"], found["to"]) == (
        "time_s",
        approx(pair_s()),
        approx(pair_s(100, 60, 32, 200)),
    )
    assert {group: share * 1e9 for group, share in found["shares"].items()} == approx(
        {
            "endpoint": -80,
            "headers": -32 * (0.08 + 0.04) / 2,
            "switch latency": -150,
            "layout and bandwidth": -0.04 * (4160 + 4128) / 2,
        }
    )


@pytest.mark.parametrize("other", ["sue-256", "nvlink-256", "hgx-h100"])
def test_shares_sum_to_the_gap_and_reverse_with_it(other):
    there = fs.explain("pair", "roce-256", other, set=SMALL, jobs=1)
    back = fs.explain("pair", other, "roce-256", set=SMALL, jobs=1)
    assert there.end == fs.run(other, "pair", set=SMALL).time_s
    assert sum(there.shares.values()) == approx(there.end - there.start)
    assert back.shares == approx({group: -share for group, share in there.shares.items()})
    assert len(there.shares) <= 6


def test_headers_get_no_credit_for_a_change_of_access():
    def fabric(framing, access):
        return plain(f"{framing}-{access}", framing=framing, endpoint={"access": access})

    def shares(start, end):
        return fs.explain(PAIR, start, end, set={"size": "1 MiB"}, jobs=1).shares

    assert list(shares(fabric("sue", "dma"), fabric("sue", "store"))) == ["endpoint"]
    under_dma = shares(fabric("rocev2", "dma"), fabric("sue", "dma"))["headers"]
    assert shares(fabric("rocev2", "dma"), fabric("sue", "store"))["headers"] == approx(under_dma)


def test_equal_topologies_have_no_gap():
    found = fs.explain(PAIR, plain("a"), plain("b"), jobs=1)
    assert (found.shares, found.start) == ({}, found.end)


def test_orders_through_a_fabric_that_fails_are_left_out():
    """Only the 64 B frames fit the small buffer."""
    small = plain("small", switch={"buffer": "4 kB"}, framing={"overhead": "8 B", "max_payload": "64 B"})
    found = fs.explain(PAIR, plain(switch={}), small, jobs=1)
    assert sum(found.shares.values()) == approx(found.end - found.start)
    assert any("1 of 2 orders" in warning for warning in found.warnings)
