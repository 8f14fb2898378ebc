"""What an exchange's ports carry, and what follows from that. Amounts are [networks, draws, repeats, members]."""

from fabricsim.loops.arrays import Floats1, Floats2, Floats3, Floats4, Ints1, Ints2, Ints3, Ints4
from fabricsim.loops.routing import copies_to

SENDING, RECEIVING = range(2)
# `overall_ps` starts with the busiest port in each direction. Then come the busier of the two, the mean sender, and the
# mean GPU of the busiest leaf. Each is on the network where it is longest.
BUSIEST, MEAN, LEAF = range(2, 5)
# The rows of `weights`: what multiplies a member's copies as it sends and receives them, on the fabric and beyond it.
NEAR_SENT, NEAR_RECEIVED, FAR_SENT, FAR_RECEIVED = range(4)


def expert_amounts(
    rows: Ints3,
    top_k: int,
    rank_reach: Floats1,
    domain_reach: Floats1,
    domains: Ints1,
    weights: Floats2,
    domain_rows: Ints1,
    work: Floats2,
    sent: Floats4,
    received: Floats4,
) -> None:
    """Fills a dispatch's amounts in tokens. `domain_reach` is empty unless one copy stands for a whole domain's.

    `domain_rows` has an entry for each domain. It and `work`, which is [3, members], are room to work in.
    """
    draws, repeats, members = rows.shape
    copies, inside, crossing = work[0], work[1, : len(domain_rows)], work[2, : len(domain_rows)]
    for draw in range(draws):
        for repeat in range(repeats):
            total = copies_to(rows[draw, repeat], top_k, rank_reach, copies)
            near_sent, near_received = sent[0, draw, repeat], received[0, draw, repeat]
            for member in range(members):
                near_received[member] = weights[NEAR_RECEIVED, member] * copies[member]
                near_sent[member] = weights[NEAR_SENT, member] * (total - copies[member])
            if len(sent) == 1:
                continue
            inside.fill(0)
            domain_rows.fill(0)
            for member in range(members):
                inside[domains[member]] += copies[member]
                domain_rows[domains[member]] += rows[draw, repeat, member]
            if len(domain_reach):
                total = copies_to(domain_rows, top_k, domain_reach, crossing)
            for member in range(members):
                own = crossing[domains[member]] if len(domain_reach) else inside[domains[member]]
                near_sent[member] = weights[NEAR_SENT, member] * (inside[domains[member]] - copies[member])
                sent[1, draw, repeat, member] = weights[FAR_SENT, member] * (total - own)
                own = own if len(domain_reach) else copies[member]
                received[1, draw, repeat, member] = weights[FAR_RECEIVED, member] * own


def _busiest_leaf(amounts: Floats1, leaves: Ints1, totals: Floats1) -> float:
    """A leaf's members mostly come in a row."""
    totals.fill(0)
    total, most = 0.0, 0.0
    for member in range(len(amounts)):
        total += amounts[member]
        if member + 1 == len(amounts) or leaves[member + 1] != leaves[member]:
            totals[leaves[member]] += total
            total, most = 0.0, max(most, totals[leaves[member]])
    return most


def port_times(
    sent: Floats4,
    received: Floats4,
    each_ps: Floats1,
    leaves: Ints2,
    leaf_shares: Floats1,
    work: Floats1,
    times_ps: Ints4,
    busiest_ps: Floats4,
    members_ps: Floats4,
    mean_ps: Floats3,
    overall_ps: Floats3,
) -> None:
    """A unit takes `each_ps` on its network. `leaves` may be empty, and `work` has an entry for each.

    In each direction, fills the time on the busier network, and for each network its maximum over members and its mean
    over repeats; and the mean sender's on each network. `members_ps` and `overall_ps` must start as zeros.
    """
    networks, draws, repeats, members = sent.shape
    for direction in (SENDING, RECEIVING):
        amounts = sent if direction == SENDING else received
        for network in range(networks):
            for draw in range(draws):
                for repeat in range(repeats):
                    own, own_ps = amounts[network, draw, repeat], times_ps[direction, draw, repeat]
                    most_ps, total_ps, scale_ps, weight = 0, 0, each_ps[network], 1 / repeats
                    for member in range(members):
                        time_ps = int(own[member] * scale_ps)
                        most_ps, total_ps = max(most_ps, time_ps), total_ps + time_ps
                        own_ps[member] = max(own_ps[member], time_ps) if network else time_ps
                    sums_ps = members_ps[direction, network, draw]
                    for member in range(members):
                        sums_ps[member] += own[member] * scale_ps * weight
                    busiest_ps[direction, network, draw, repeat] = most_ps
                    for row in (direction, BUSIEST):
                        overall_ps[row, draw, repeat] = max(overall_ps[row, draw, repeat], most_ps)
                    if direction == SENDING:
                        mean_ps[network, draw, repeat] = total_ps / members
                        overall_ps[MEAN, draw, repeat] = max(overall_ps[MEAN, draw, repeat], total_ps / members)
                    if leaves.size:
                        leaf_ps = int(_busiest_leaf(own, leaves[network], work) * leaf_shares[network] * scale_ps)
                        overall_ps[LEAF, draw, repeat] = max(overall_ps[LEAF, draw, repeat], leaf_ps)


def _between(sizes: Floats1, size: float, place: int) -> tuple[int, float]:
    """The last of `sizes` that it has reached, sought from `place`; and how far it is on the way to the next."""
    while place and sizes[place] > size:
        place -= 1
    while place + 1 < len(sizes) and sizes[place + 1] <= size:
        place += 1
    return place, (size - sizes[place]) / (sizes[place + 1] - sizes[place]) if place + 1 < len(sizes) else 0.0


def raise_to_table(sizes: Floats1, known_ps: Floats1, at: Floats2, scale: float, times_ps: Floats2) -> int:
    """Raises each time to the table's at `scale` times that size. Returns 0 if it met a NaN, which is not yet known."""
    place = 0
    for draw in range(len(at)):
        for repeat in range(at.shape[1]):
            place, share = _between(sizes, at[draw, repeat] * scale, place)
            time_ps = known_ps[place] + ((known_ps[place + 1] - known_ps[place]) * share if share > 0 else 0.0)
            if time_ps != time_ps:
                return 0
            times_ps[draw, repeat] = max(times_ps[draw, repeat], time_ps)
    return 1


def row_means(values: Floats2, means: Floats1) -> None:
    for row in range(len(values)):
        total = 0.0
        for column in range(values.shape[1]):
            total += values[row, column]
        means[row] = total / values.shape[1]


def blend(sizes: Floats1, samples: Floats2, at: Floats1, scale: float, blended: Floats2) -> None:
    """Fills a row for each size, from the rows of the samples around it."""
    for draw in range(len(at)):
        place, share = _between(sizes, at[draw] * scale, 0)
        low, high = samples[place], samples[min(place + 1, len(sizes) - 1)]
        for column in range(len(low)):
            blended[draw, column] = low[column] * (1 - share) + high[column] * share


def own_loads(members_ps: Floats4, ps_per_byte: Floats1, ports: Ints3, loads: Floats3, sent_bytes: Floats1) -> None:
    """Gives each port its own bytes in place of the mean, and adds up what each draw sends.

    `ports` are the link groups as [directions, networks, members], or empty.
    """
    directions, networks, draws, members = members_ps.shape
    for direction in range(directions):
        for network in range(networks):
            for draw in range(draws):
                own_ps, total_ps = members_ps[direction, network, draw], 0.0
                for member in range(members):
                    total_ps += own_ps[member]
                sent_bytes[draw] += total_ps / ps_per_byte[network] if direction == SENDING else 0.0
                for member in range(members if ports.size else 0):
                    group, more_bytes = ports[direction, network, member], own_ps[member] - total_ps / members
                    factor = max(1e-3, 1 + more_bytes / ps_per_byte[network] / max(1.0, loads[draw, 0, group]))
                    loads[draw, 0, group] *= factor
                    loads[draw, 1, group] *= factor
