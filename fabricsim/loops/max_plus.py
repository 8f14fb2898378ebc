"""The evaluator's pass over a Program: every op of every repeat on every rank.

The state has a slot for each stream and each id, which holds when that became ready on each rank. Delaying all of it
by some time delays all that follows by the same, so like repeats are skipped once the state only shifts.
"""

from fabricsim.loops.arrays import Floats1, Floats2, Ints1, Ints2, Ints3, Ints4
from fabricsim.loops.finish import finish_even, finish_uneven, latest

# The columns of an op. STREAM, ID, BESIDE and LAUNCH are slots, and AFTER to AFTER_END a range of `after`, which lists
# more. GAPS and TIMES number arrays that take the place of GAP_PS and TIME_PS. What an op lacks is NONE.
KIND, STREAM, ID, BESIDE, LAUNCH, AFTER, AFTER_END, GAP_PS, GAPS, TIME_PS, TIMES = range(11)
NONE = -1
# A HIDDEN collective is on a stream of its own.
KERNEL, HOST_LAUNCH, COLLECTIVE, HIDDEN = range(4)
# A collective's arrays, counted from its TIMES. The last two have no entries if its traffic is even.
MEMBERS, AFTER_PS, FLOOR_PS, LIBRARY_PS, SENDING_PS, RECEIVING_PS = range(6)
# The columns of a block, and of `parts_ps`.
FIRST_OP, END_OP, REPEATS, VARIES = range(4)
COMPUTE, LIBRARY, WIRE, HOST = range(4)
# The planes of `slots`: its time, that after the repeat before, and what its latest collective spent.
READY, BEFORE, FOR_LAUNCH, IN_LIBRARY, ON_WIRE = range(5)
# The rows of `work`.
START, END, SPENT_IN_LIBRARY, SPENT_ON_WIRE, ARRIVALS, FINISHES, BINS = range(7)
WORK_ROWS = BINS + 2


def _row(array: Ints4, draw: int, repeat: int, group: int) -> tuple[int, int, int]:
    """Its index. An axis of one entry stands for all."""
    draws, repeats, groups, _ = array.shape
    return min(draw, draws - 1), min(repeat, repeats - 1), min(group, groups - 1)


def _total(times_ps: Ints1, ranks: int) -> int:
    total_ps = 0
    for rank in range(ranks):
        total_ps += times_ps[rank]
    return total_ps


def _add(times_ps: Ints1, ranks: int, each_ps: int, arrays: list[Ints4], number: int, draw: int, repeat: int) -> float:
    """Returns the sum of what was added."""
    if number != NONE:
        more_ps = arrays[number][_row(arrays[number], draw, repeat, 0)]
        if len(more_ps) > 1:
            for rank in range(ranks):
                times_ps[rank] += more_ps[rank]
            return float(_total(more_ps, ranks))
        each_ps = more_ps[0]
    if each_ps:
        for rank in range(ranks):
            times_ps[rank] += each_ps
    return float(each_ps) * ranks


def _copy(source: Ints1, target: Ints1, ranks: int) -> None:
    for rank in range(ranks):
        target[rank] = source[rank]


def _raise_to(ready_ps: Ints1, start_ps: Ints1) -> None:
    for rank in range(len(ready_ps)):
        start_ps[rank] = max(start_ps[rank], ready_ps[rank])


def _wait(op: Ints1, after: Ints1, slots: Ints3, work: Ints2, parts_ps: Floats1) -> None:
    """For its inputs. Of a collective on its own stream, only the part counts for which a kernel had to wait."""
    start_ps, ranks = work[START], slots.shape[2]
    _copy(slots[READY, op[STREAM]], start_ps, ranks)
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
        _raise_to(ready_ps, start_ps)
    if op[LAUNCH] != NONE:
        for rank in range(ranks):
            late_ps = max(0, slots[READY, op[LAUNCH], rank] - start_ps[rank])
            start_ps[rank] += late_ps
            if op[KIND] != HIDDEN:
                parts_ps[HOST] += late_ps
            elif op[ID] != NONE:
                slots[FOR_LAUNCH, op[ID], rank] = late_ps


def _share(over_ps: Ints1, share: float, work: Ints2) -> int:
    """Slows a kernel while a collective holds a share of its GPU. Returns the sum of what that added."""
    start_ps, end_ps, total_ps, stretch = work[START], work[END], 0, 1 / (1 - share)
    for rank in range(len(over_ps)):
        more_ps = int(share * min(max(over_ps[rank] - start_ps[rank], 0), (end_ps[rank] - start_ps[rank]) * stretch))
        end_ps[rank] += more_ps
        total_ps += more_ps
    return total_ps


def _collective(arrays: list[Ints4], first: int, draw: int, repeat: int, work: Ints2) -> None:
    """It is waiting until its last member has come, then the library's time, then the wire's."""
    in_groups, after, floor = arrays[first + MEMBERS][0, 0], arrays[first + AFTER_PS], arrays[first + FLOOR_PS]
    library, sending, receiving = arrays[first + LIBRARY_PS], arrays[first + SENDING_PS], arrays[first + RECEIVING_PS]
    groups, members = in_groups.shape
    start_ps, end_ps, arrivals_ps, finish_ps = work[START], work[END], work[ARRIVALS, :members], work[FINISHES]
    library_ps, wire_ps = work[SPENT_IN_LIBRARY], work[SPENT_ON_WIRE]
    library_ps.fill(0)
    wire_ps.fill(0)
    for group in range(groups):
        ranks, after_ps = in_groups[group], after[_row(after, draw, repeat, group)]
        floor_ps = floor[_row(floor, draw, repeat, group)][0]
        for member in range(members):
            arrivals_ps[member] = start_ps[ranks[member]]
        if sending.size:
            sending_ps = sending[_row(sending, draw, repeat, group)]
            receiving_ps = receiving[_row(receiving, draw, repeat, group)]
            finish_uneven(arrivals_ps, after_ps, floor_ps, sending_ps, receiving_ps, work[BINS:], finish_ps)
        else:
            finish_even(arrivals_ps, after_ps, floor_ps, finish_ps)
        last_ps, most_ps = latest(arrivals_ps), library[_row(library, draw, repeat, group)][0]
        for member in range(members):
            rank, own_ps = ranks[member], min(most_ps, finish_ps[member] - arrivals_ps[member])
            end_ps[rank] = max(end_ps[rank], finish_ps[member])
            library_ps[rank], wire_ps[rank] = own_ps, max(0, finish_ps[member] - last_ps - own_ps)


def _run(
    op: Ints1, share: float, arrays: list[Ints4], draw: int, repeat: int, slots: Ints3, work: Ints2, parts_ps: Floats1
) -> None:
    """From when its inputs are ready."""
    kind, ranks, start_ps, end_ps = op[KIND], slots.shape[2], work[START], work[END]
    gaps_ps = _add(start_ps, ranks, op[GAP_PS], arrays, op[GAPS], draw, repeat)
    parts_ps[HOST] += gaps_ps if kind in (KERNEL, COLLECTIVE) else 0
    _copy(start_ps, end_ps, ranks)
    if kind in (KERNEL, HOST_LAUNCH):
        times_ps = _add(end_ps, ranks, op[TIME_PS], arrays, op[TIMES], draw, repeat)
        parts_ps[COMPUTE] += times_ps if kind == KERNEL else 0
        if op[BESIDE] != NONE:
            parts_ps[LIBRARY] += _share(slots[READY, op[BESIDE]], share, work)
    else:
        _collective(arrays, op[TIMES], draw, repeat, work)
    if kind == COLLECTIVE:
        parts_ps[LIBRARY] += _total(work[SPENT_IN_LIBRARY], ranks)
        parts_ps[WIRE] += _total(work[SPENT_ON_WIRE], ranks)
    for slot in (op[STREAM], op[ID]):
        if slot != NONE:
            _copy(end_ps, slots[READY, slot], ranks)
    if kind == HIDDEN and op[ID] != NONE:
        _copy(work[SPENT_IN_LIBRARY], slots[IN_LIBRARY, op[ID]], ranks)
        _copy(work[SPENT_ON_WIRE], slots[ON_WIRE, op[ID]], ranks)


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


def max_plus(
    blocks: Ints2,
    ops: Ints2,
    shares: Floats1,
    after: Ints1,
    arrays: list[Ints4],
    first_draw: int,
    slots: Ints3,
    work: Ints2,
    lengths_ps: Ints1,
    parts_ps: Floats2,
    record_ps: Ints3,
) -> None:
    """Fills a row of `lengths_ps` and `parts_ps`, summed over ranks, for each draw from `first_draw` on.

    `record_ps` is empty, or [ops run, start or end, ranks] of the only draw. `slots`, one more row of `parts_ps`, and
    `work`, which is [WORK_ROWS, 2 x ranks + 1], are room to work in.
    """
    before = parts_ps[len(lengths_ps)]
    for row in range(len(lengths_ps)):
        slots.fill(0)
        draw, parts, recorded = first_draw + row, parts_ps[row], 0
        for block in range(len(blocks)):
            first, end, repeats = blocks[block, FIRST_OP], blocks[block, END_OP], blocks[block, REPEATS]
            own, may_skip = ops[first:end], repeats > 3 and not blocks[block, VARIES] and not len(record_ps)
            for repeat in range(repeats):
                # The first two repeats still depend on what came before the block.
                watched = may_skip and repeat >= 2
                if watched:
                    _keep(own, slots, READY, BEFORE, 0)
                    for part in range(len(parts)):
                        before[part] = parts[part]
                for op in range(first, end):
                    _wait(ops[op], after, slots, work, parts)
                    _run(ops[op], shares[op], arrays, draw, repeat, slots, work, parts)
                    if len(record_ps):
                        _copy(work[START], record_ps[recorded, 0], slots.shape[2])
                        _copy(work[END], record_ps[recorded, 1], slots.shape[2])
                    recorded += 1
                period_ps = _period_ps(own, slots) if watched else NONE
                if period_ps != NONE:
                    _keep(own, slots, BEFORE, READY, (repeats - repeat) * period_ps)
                    for part in range(len(before)):
                        parts[part] += (repeats - repeat - 1) * (parts[part] - before[part])
                    break
        for slot in range(slots.shape[1]):
            lengths_ps[row] = max(lengths_ps[row], latest(slots[READY, slot]))
