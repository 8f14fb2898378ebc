"""Sharing and steps, worked by hand on links of 1 byte a nanosecond, where a path takes 2 us."""

import numpy as np
import pytest
from network.networks import US, at, plain, send, simulate, stepping

from fabricsim.collectives.operation import Operation

MB = 10**6
MS = 1000 * US


@pytest.mark.parametrize(
    ("other", "ends_ms"),
    [(send(2, 3, 2 * MB), [1, 2]), (send(2, 1, 2 * MB), [2, 3]), (send(1, 0, 2 * MB), [1, 2])],
    ids=["apart", "one receiver", "opposite directions"],
)
def test_two_transfers(other, ends_ms):
    ends_ps, _ = simulate(plain(), at(0, send(0, 1, MB)), at(0, other))
    assert np.array(ends_ps) / MS == pytest.approx(ends_ms, rel=0.03)


def test_messages_on_one_connection_go_in_order():
    ends_ps, _ = simulate(plain(), at(0, send(0, 1, 2 * MB)), at(US, send(0, 1, MB)))
    assert np.array(ends_ps) / MS == pytest.approx([2, 3], rel=0.01)


def test_classes_share_by_their_weights():
    hardware = plain(classes={"collective": 3, "kv": 1})
    ends_ps, _ = simulate(hardware, at(0, send(0, 1, 3 * MB)), at(0, send(0, 2, 3 * MB, traffic_class="kv")))
    assert np.array(ends_ps) / MS == pytest.approx([4, 6], rel=0.01)


def test_groups_that_share_a_tapered_uplink_slow_each_other():
    hardware = plain(gpus=8, layout={"kind": "leaf-spine", "gpus_per_leaf": 2, "spines": 1})
    ends_ps, _ = simulate(hardware, at(0, send(2, 4, MB)), at(0, send(3, 6, MB)), at(0, send(0, 1, MB)))
    assert np.array(ends_ps) / MS == pytest.approx([2, 2, 1], rel=0.01)


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
@pytest.mark.parametrize(("stop_ps", "ends_us"), [(None, [60, 150, 270]), (61 * US, [60, 150])])
def test_steps(fidelity, stop_ps, ends_us):
    # A kernel, then 8 us on the link and 2 us on the way, three times a step.
    both_ways = Operation("all_gather", (0, 1), 16_000, "direct")
    process = stepping(both_ways, 3, [10 * US, 20 * US, 30 * US], stop_ps)
    (ends_ps,), totals = simulate(plain(), process, fidelity=fidelity)
    assert ends_ps / US == pytest.approx(ends_us, rel=0.01)
    assert totals.payload_bytes == len(ends_us) * 3 * 16_000


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_steps_without_network_work(fidelity):
    (ends_ps,), _ = simulate(plain(), stepping(Operation("all_reduce", (2,), MB), 2, [US, US]), fidelity=fidelity)
    assert ends_ps.tolist() == [2 * US, 4 * US]


@pytest.mark.parametrize("fidelity", ["fast", "packet"])
def test_a_transfer_and_steps_slow_each_other(fidelity):
    """Beside the transfer a step's 100 us of sending takes 200, so the transfer gets 200 us of every 300."""
    transfer = at(0, send(0, 2, 2 * MB, traffic_class="kv"))
    (ends_ps, moved_ps), _ = simulate(
        plain(), stepping(send(0, 1, 100_000), 1, [100 * US] * 20), transfer, fidelity=fidelity
    )
    assert moved_ps / US == pytest.approx(3000, rel=0.04)
    assert ends_ps[[4, -1]] / US == pytest.approx([1500, 5000], rel=0.04)
