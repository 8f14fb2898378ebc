"""The evaluator's pass over a Program: every op of every repeat on every rank.

The state has a slot for each stream and each id, which holds when that became ready on each rank. An op works in place
on its stream's slot. Delaying all of the state by some time delays all that follows by the same, so like repeats are
skipped once the state only shifts.
"""

from fabricsim.loops.arrays import Floats1, Floats2, Ints1, Ints2, Ints3, Ints4
from fabricsim.loops.finish import finish_even, finish_uneven, latest

# The columns of an op. STREAM, ID, BESIDE and LAUNCH are slots, and AFTER to AFTER_END a range of `after`, which lists
# more. GAPS and TIMES number the `times` that take the place of GAP_PS and TIME_PS. What an op lacks is NONE.
KIND, STREAM, ID, BESIDE, LAUNCH, AFTER, AFTER_END, GAP_PS, GAPS, TIME_PS, TIMES = range(11)
NONE = -1
# A HIDDEN collective is on a stream of its own.
KERNEL, HOST_LAUNCH, COLLECTIVE, HIDDEN = range(4)
# A collective's arrays in `traffic`, counted from its TIMES. The first has no entries if all ranks are its one group,
# in order, and the last two have none if its traffic is even.
MEMBERS, AFTER_PS, FLOOR_PS, LIBRARY_PS, SENDING_PS, RECEIVING_PS = range(6)
# The columns of a block, and of `parts_ps`. SETTLED is the first repeat that no longer depends on what came before the
# block. VARIES is room to note whether its repeats differ.
FIRST_OP, END_OP, REPEATS, SETTLED, VARIES = range(5)
COMPUTE, LIBRARY, WIRE, HOST = range(4)
# The planes of `slots`: its time, that after the repeat before, and what its latest collective spent.
READY, BEFORE, FOR_LAUNCH, IN_LIBRARY, ON_WIRE = range(5)
# The rows of `work`.
START, LIBRARY_SPENT, WIRE_SPENT, RANKS_LIBRARY, RANKS_WIRE, ARRIVALS, FINISHES, BINS = range(8)
WORK_ROWS = BINS + 2


def _row(array: Ints4, draw: int, repeat: int, group: int) -> tuple[int, int, int]:
    """Its index. An axis of one entry stands for all."""
    draws, repeats, groups, _ = array.shape
    return min(draw, draws - 1), min(repeat, repeats - 1), min(group, groups - 1)


def _add(ready_ps: Ints1, each_ps: int, times: list[Ints3], number: int, draw: int, repeat: int) -> float:
    """Returns the sum of what was added."""
    if number != NONE:
        draws, repeats, columns = times[number].shape
        more_ps = times[number][min(draw, draws - 1), min(repeat, repeats - 1)]
        if columns > 1:
            total_ps = 0
            for rank in range(len(ready_ps)):
                ready_ps[rank] += more_ps[rank]
                total_ps += more_ps[rank]
            return float(total_ps)
        each_ps = more_ps[0]
    if each_ps:
        for rank in range(len(ready_ps)):
            ready_ps[rank] += each_ps
    return float(each_ps) * len(ready_ps)


def _copy(source: Ints1, target: Ints1, ranks: int) -> None:
    for rank in range(ranks):
        target[rank] = source[rank]


def _wait(op: Ints1, after: Ints1, slots: Ints3, parts_ps: Floats1) -> None:
    """For its inputs. Of a collective on its own stream, only the part counts for which a kernel had to wait."""
    start_ps, ranks = slots[READY, op[STREAM]], slots.shape[2]
    for place in range(op[AFTER], op[AFTER_END]):
        slot = after[place]
        ready_ps, library_ps, wire_ps = slots[READY, slot], slots[IN_LIBRARY, slot], slots[ON_WIRE, slot]
        if op[KIND] != HIDDEN:
            all_library_ps = all_wire_ps = all_host_ps = 0
            for rank in range(ranks):
                idle_ps = max(0, ready_ps[rank] - start_ps[rank])
                all_wire_ps += min(idle_ps, wire_ps[rank])
                all_library_ps += min(max(0, idle_ps - wire_ps[rank]), library_ps[rank])
                all_host_ps += min(max(0, idle_ps - wire_ps[rank] - library_ps[rank]), slots[FOR_LAUNCH, slot, rank])
            parts_ps[HOST] += all_host_ps
            parts_ps[LIBRARY] += all_library_ps
            parts_ps[WIRE] += all_wire_ps
        for rank in range(ranks):
            start_ps[rank] = max(start_ps[rank], ready_ps[rank])
    if op[LAUNCH] != NONE:
        for rank in range(ranks):
            late_ps = max(0, slots[READY, op[LAUNCH], rank] - start_ps[rank])
            start_ps[rank] += late_ps
            if op[KIND] != HIDDEN:
                parts_ps[HOST] += late_ps
            elif op[ID] != NONE:
                slots[FOR_LAUNCH, op[ID], rank] = late_ps


def _share(over_ps: Ints1, share: float, start_ps: Ints1, end_ps: Ints1) -> int:
    """Slows a kernel while a collective holds a share of its GPU. Returns the sum of what that added."""
    total_ps, stretch = 0, 1 / (1 - share)
    for rank in range(len(over_ps)):
        more_ps = int(share * min(max(over_ps[rank] - start_ps[rank], 0), (end_ps[rank] - start_ps[rank]) * stretch))
        end_ps[rank] += more_ps
        total_ps += more_ps
    return total_ps


def _meet(traffic: list[Ints4], first: int, draw: int, repeat: int, group: int, ready_ps: Ints1, work: Ints2) -> None:
    """Moves a group's members from their arrivals to their finishes, and notes in `work` what each spent.

    A member is waiting until the last has come, then in the library, then on the wire.
    """
    after, floor, library = traffic[first + AFTER_PS], traffic[first + FLOOR_PS], traffic[first + LIBRARY_PS]
    after_ps, floor_ps = after[_row(after, draw, repeat, group)], floor[_row(floor, draw, repeat, group)][0]
    sending, receiving, finish_ps = traffic[first + SENDING_PS], traffic[first + RECEIVING_PS], work[FINISHES]
    if sending.size:
        sending_ps = sending[_row(sending, draw, repeat, group)]
        receiving_ps = receiving[_row(receiving, draw, repeat, group)]
        last_ps = finish_uneven(ready_ps, after_ps, floor_ps, sending_ps, receiving_ps, work[BINS:], finish_ps)
    else:
        last_ps = finish_even(ready_ps, after_ps, floor_ps, finish_ps)
    most_ps, library_ps, wire_ps = library[_row(library, draw, repeat, group)][0], work[LIBRARY_SPENT], work[WIRE_SPENT]
    for member in range(len(ready_ps)):
        own_ps = min(most_ps, finish_ps[member] - ready_ps[member])
        library_ps[member], wire_ps[member] = own_ps, max(0, finish_ps[member] - last_ps - own_ps)
        ready_ps[member] = finish_ps[member]


def _meet_in_groups(traffic: list[Ints4], first: int, draw: int, repeat: int, ready_ps: Ints1, work: Ints2) -> None:
    """The same for ranks, which may be in no group, or twice in one."""
    in_groups = traffic[first + MEMBERS][0, 0]
    groups, members = in_groups.shape
    own_ps, library_ps, wire_ps = work[ARRIVALS, :members], work[RANKS_LIBRARY], work[RANKS_WIRE]
    library_ps.fill(0)
    wire_ps.fill(0)
    for group in range(groups):
        for member in range(members):
            own_ps[member] = ready_ps[in_groups[group, member]]
        _meet(traffic, first, draw, repeat, group, own_ps, work)
        for member in range(members):
            rank = in_groups[group, member]
            ready_ps[rank] = max(ready_ps[rank], own_ps[member])
            library_ps[rank], wire_ps[rank] = work[LIBRARY_SPENT, member], work[WIRE_SPENT, member]
    _copy(library_ps, work[LIBRARY_SPENT], len(ready_ps))
    _copy(wire_ps, work[WIRE_SPENT], len(ready_ps))


def _communicate(
    op: Ints1, traffic: list[Ints4], draw: int, repeat: int, slots: Ints3, work: Ints2, parts_ps: Floats1
) -> None:
    ready_ps = slots[READY, op[STREAM]]
    if traffic[op[TIMES] + MEMBERS].size:
        _meet_in_groups(traffic, op[TIMES], draw, repeat, ready_ps, work)
    else:
        _meet(traffic, op[TIMES], draw, repeat, 0, ready_ps, work)
    if op[KIND] == COLLECTIVE:
        library_ps = wire_ps = 0
        for rank in range(len(ready_ps)):
            library_ps, wire_ps = library_ps + work[LIBRARY_SPENT, rank], wire_ps + work[WIRE_SPENT, rank]
        parts_ps[LIBRARY] += library_ps
        parts_ps[WIRE] += wire_ps
    elif op[ID] != NONE:
        _copy(work[LIBRARY_SPENT], slots[IN_LIBRARY, op[ID]], len(ready_ps))
        _copy(work[WIRE_SPENT], slots[ON_WIRE, op[ID]], len(ready_ps))


def _period_ps(ops: Ints2, slots: Ints3) -> int:
    """How far the slots that these ops write moved in their latest repeat; NONE if they did not move as one."""
    period_ps = slots[READY, ops[0, STREAM], 0] - slots[BEFORE, ops[0, STREAM], 0]
    for op in range(len(ops)):
        for slot in (ops[op, STREAM], ops[op, ID]):
            for rank in range(slots.shape[2] if slot != NONE else 0):
                if slots[READY, slot, rank] - slots[BEFORE, slot, rank] != period_ps:
                    return NONE
    return int(period_ps)


def _keep(ops: Ints2, slots: Ints3, source: int, target: int, later_ps: int) -> None:
    """Copies the slots that these ops write from one plane to another."""
    for op in range(len(ops)):
        for slot in (ops[op, STREAM], ops[op, ID]):
            for rank in range(slots.shape[2] if slot != NONE else 0):
                slots[target, slot, rank] = slots[source, slot, rank] + later_ps


def _varies(ops: Ints2, times: list[Ints3], traffic: list[Ints4]) -> bool:
    repeats = 1
    for op in range(len(ops)):
        if ops[op, GAPS] != NONE:
            repeats = max(repeats, times[ops[op, GAPS]].shape[1])
        if ops[op, KIND] in (COLLECTIVE, HIDDEN):
            for number in range(ops[op, TIMES] + AFTER_PS, ops[op, TIMES] + RECEIVING_PS + 1):
                repeats = max(repeats, traffic[number].shape[1])
        elif ops[op, TIMES] != NONE:
            repeats = max(repeats, times[ops[op, TIMES]].shape[1])
    return repeats > 1


def max_plus(
    blocks: Ints2,
    ops: Ints2,
    shares: Floats1,
    after: Ints1,
    slots: Ints3,
    work: Ints2,
    times: list[Ints3],
    traffic: list[Ints4],
    first_draw: int,
    ends_ps: Ints1,
    parts_ps: Floats2,
    record_ps: Ints3,
) -> float:
    """Fills a row of `ends_ps`, and of `parts_ps` on the mean rank, for each draw from `first_draw` on.

    `record_ps` is empty, or [ops run, start or end, ranks] of the only draw. `slots`, one more row of `parts_ps`, and
    `work`, which is [WORK_ROWS, 2 x ranks + 1], are room to work in. Whole numbers wrap around in silence, so it
    returns a float that all the draws together last at least.
    """
    ranks, before, end_ps, lengths_ps, all_parts_ps = slots.shape[2], parts_ps[len(ends_ps)], 0, 0.0, 0.0
    for block in range(len(blocks)):
        blocks[block, VARIES] = _varies(ops[blocks[block, FIRST_OP] : blocks[block, END_OP]], times, traffic)
    for row in range(len(ends_ps)):
        draw, parts, recorded, length_ps = first_draw + row, parts_ps[row], 0, 0
        slots.fill(0)
        parts.fill(0)
        for block in range(len(blocks)):
            first, end, repeats = blocks[block, FIRST_OP], blocks[block, END_OP], blocks[block, REPEATS]
            own, may_skip = ops[first:end], repeats > 3 and not blocks[block, VARIES] and not len(record_ps)
            for repeat in range(repeats):
                watched = may_skip and repeat >= blocks[block, SETTLED]
                if watched:
                    _keep(own, slots, READY, BEFORE, 0)
                    for part in range(len(parts)):
                        before[part] = parts[part]
                for number in range(first, end):
                    op = ops[number]
                    kind, ready_ps = op[KIND], slots[READY, op[STREAM]]
                    _wait(op, after, slots, parts)
                    gaps_ps = _add(ready_ps, op[GAP_PS], times, op[GAPS], draw, repeat)
                    parts[HOST] += gaps_ps if kind in (KERNEL, COLLECTIVE) else 0
                    if len(record_ps) or op[BESIDE] != NONE:
                        _copy(ready_ps, work[START], ranks)
                    if kind in (KERNEL, HOST_LAUNCH):
                        times_ps = _add(ready_ps, op[TIME_PS], times, op[TIMES], draw, repeat)
                        parts[COMPUTE] += times_ps if kind == KERNEL else 0
                        if op[BESIDE] != NONE:
                            parts[LIBRARY] += _share(slots[READY, op[BESIDE]], shares[number], work[START], ready_ps)
                    else:
                        _communicate(op, traffic, draw, repeat, slots, work, parts)
                    if op[ID] != NONE:
                        _copy(ready_ps, slots[READY, op[ID]], ranks)
                    if len(record_ps):
                        _copy(work[START], record_ps[recorded, 0], ranks)
                        _copy(ready_ps, record_ps[recorded, 1], ranks)
                        recorded += 1
                period_ps = _period_ps(own, slots) if watched else NONE
                if period_ps != NONE:
                    _keep(own, slots, BEFORE, READY, (repeats - repeat) * period_ps)
                    for part in range(len(before)):
                        parts[part] += (repeats - repeat - 1) * (parts[part] - before[part])
                    break
        for slot in range(slots.shape[1]):
            length_ps = max(length_ps, latest(slots[READY, slot]))
        for part in range(len(parts)):
            parts[part] /= ranks
            all_parts_ps += parts[part]
        lengths_ps += length_ps
        end_ps = end_ps + length_ps if lengths_ps < 2.0**63 else 0
        ends_ps[row] = end_ps
    return max(lengths_ps, all_parts_ps)
