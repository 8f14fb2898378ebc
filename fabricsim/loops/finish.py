"""The fast fidelity's one rule for when members finish, given when they arrive. Evaluator and executor both use it.

Arriving later never lets anyone finish sooner. An array of one entry stands for every member. Both forms of the
rule return the last arrival.
"""

from fabricsim.loops.arrays import Ints1, Ints2


def latest(times_ps: Ints1) -> int:
    found = times_ps[0]
    for member in range(len(times_ps)):
        found = max(found, times_ps[member])
    return int(found)


def _add_after(after_ps: Ints1, least_ps: int, finish_ps: Ints1) -> None:
    if len(after_ps) > 1:
        for member in range(len(finish_ps)):
            finish_ps[member] = max(finish_ps[member] + after_ps[member], least_ps)
    else:
        each_ps = after_ps[0]
        for member in range(len(finish_ps)):
            finish_ps[member] = max(finish_ps[member] + each_ps, least_ps)


def finish_even(arrivals_ps: Ints1, after_ps: Ints1, floor_ps: int, finish_ps: Ints1) -> int:
    last_ps = latest(arrivals_ps)
    for member in range(len(arrivals_ps)):
        finish_ps[member] = last_ps + max(after_ps[member if len(after_ps) > 1 else 0], floor_ps)
    return last_ps


def _receiving_starts_ps(arrivals_ps: Ints1, last_ps: int, turn_ps: int, bins: Ints2) -> int:
    """The earliest start from which the `k`th sender to come is there after `k` turns of the busiest receiver.

    Among arrivals less than a turn apart the first decides, so bins a turn wide take the place of a sort.
    """
    members = len(arrivals_ps)
    if not turn_ps:
        return last_ps
    counts, firsts_ps, per_turn = bins[0], bins[1], 1 / turn_ps
    for place in range(members + 1):
        counts[place], firsts_ps[place] = 0, last_ps
    for member in range(members):
        place = int(min((last_ps - arrivals_ps[member]) * per_turn, members))
        counts[place] += 1
        firsts_ps[place] = min(firsts_ps[place], arrivals_ps[member])
    start_ps, earlier = last_ps - members * turn_ps, members
    for place in range(members):
        earlier -= counts[place]
        if counts[place]:
            start_ps = max(start_ps, firsts_ps[place] - earlier * turn_ps)
    return start_ps


def finish_uneven(
    arrivals_ps: Ints1,
    after_ps: Ints1,
    floor_ps: int,
    sending_ps: Ints1,
    receiving_ps: Ints1,
    bins: Ints2,
    finish_ps: Ints1,
) -> int:
    """Members that come early send early, and one with little to send may come late at no cost.

    `bins` is room to work in: [2, members + 1] or wider.
    """
    members, last_ps = len(arrivals_ps), latest(arrivals_ps)
    sent_ps = last_ps
    for member in range(members):
        sent_ps = max(sent_ps, arrivals_ps[member] + sending_ps[member])
    start_ps = _receiving_starts_ps(arrivals_ps, last_ps, latest(receiving_ps) // members, bins)
    for member in range(members):
        finish_ps[member] = max(sent_ps, start_ps + receiving_ps[member])
    _add_after(after_ps, last_ps + floor_ps, finish_ps[:members])
    return last_ps
