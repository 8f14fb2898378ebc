"""What an exchange's ports carry, summed up in one pass."""

from fabricsim.loops.arrays import Floats1, Floats3, Floats4, Ints3


def port_times(
    amounts: Floats4, each_ps: Floats1, times_ps: Ints3, busiest_ps: Floats3, mean_ps: Floats3, members_ps: Floats3
) -> None:
    """`amounts` are [networks, draws, repeats, members], and one takes `each_ps` on its network.

    Fills the time on the busier network, and for each network its maximum and mean over members and its mean over
    repeats. `times_ps` and `members_ps` must start as zeros.
    """
    networks, draws, repeats, members = amounts.shape
    for network in range(networks):
        for draw in range(draws):
            for repeat in range(repeats):
                own, own_ps, sums_ps = amounts[network, draw, repeat], times_ps[draw, repeat], members_ps[network, draw]
                most_ps, total_ps, scale_ps, weight = 0, 0, each_ps[network], 1 / repeats
                for member in range(members):
                    time_ps = int(own[member] * scale_ps)
                    most_ps, total_ps = max(most_ps, time_ps), total_ps + time_ps
                    own_ps[member] = max(own_ps[member], time_ps)
                    sums_ps[member] += own[member] * scale_ps * weight
                busiest_ps[network, draw, repeat], mean_ps[network, draw, repeat] = most_ps, total_ps / members
