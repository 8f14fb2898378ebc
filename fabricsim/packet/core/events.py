"""The event queue: a wheel of 4096 ps buckets, each sorted when its turn comes.

An event on the wheel is one word: its time within the bucket, its kind, its target and its value. A heap takes the
few that fall in the current bucket or beyond the wheel, or do not fit a word. Events run in exact time order; ties
run in the order scheduled, the wheel's before the heap's.
"""

from fabricsim.packet.core.pools import extend, give_back, take
from fabricsim.packet.core.records import Table
from fabricsim.packet.core.state import NEVER, Bucket, Core, HeapEvent

TICK_BITS = 12
BUCKETS = 4096
GROUP_BITS = 6
CHUNK_EVENTS = 64
KIND_BITS, FIELD_BITS = 5, 23
TIME_SHIFT = KIND_BITS + 2 * FIELD_BITS
DIGIT_BITS = TICK_BITS // 2
DIGITS = 1 << DIGIT_BITS
# Up to this many events, an insertion sort beats the radix sort.
FEW_EVENTS = 16


def kind_of(event: int) -> int:
    return (event >> 2 * FIELD_BITS) & ((1 << KIND_BITS) - 1)


def target_of(event: int) -> int:
    return (event >> FIELD_BITS) & ((1 << FIELD_BITS) - 1)


def value_of(event: int) -> int:
    return event & ((1 << FIELD_BITS) - 1)


def due_time_ps(core: Core) -> int:
    if core.due_next == core.due_end:
        return NEVER
    return (core.tick << TICK_BITS) + (core.due[core.due_next] >> TIME_SHIFT)


def heap_time_ps(core: Core) -> int:
    return core.heap[1].time_ps if core.heap_pool.used > 1 else NEVER


def schedule(core: Core, time_ps: int, kind: int, target: int, value: int) -> None:
    tick = time_ps >> TICK_BITS
    if tick <= core.tick or tick >= core.tick + BUCKETS or (target | value) >> FIELD_BITS:
        _push_heap(core, time_ps, kind, target, value)
        return
    slot = tick & (BUCKETS - 1)
    end = core.buckets[slot].end
    if end & (CHUNK_EVENTS - 1) == 0:
        end = _add_chunk(core, slot)
    within_ps = time_ps - (tick << TICK_BITS)
    core.events[end] = within_ps << TIME_SHIFT | kind << 2 * FIELD_BITS | target << FIELD_BITS | value
    core.buckets[slot].end = end + 1


def _add_chunk(core: Core, slot: int) -> int:
    """Returns the place of its first event."""
    bucket = core.buckets[slot]
    chunk = take(core, core.chunk_pool, core.chunks)
    core.chunks[chunk].next = 0
    if bucket.end == 0:
        bucket.first_chunk = chunk
        core.bucket_groups[slot >> GROUP_BITS] += 1
        core.filled_buckets += 1
    else:
        core.chunks[bucket.end // CHUNK_EVENTS - 1].next = chunk
    return chunk * CHUNK_EVENTS


def _before(a: HeapEvent, b: HeapEvent) -> bool:
    return a.time_ps < b.time_ps or (a.time_ps == b.time_ps and a.order < b.order)


def _copy_heap_event(to: HeapEvent, event: HeapEvent) -> None:
    to.time_ps = event.time_ps
    to.order = event.order
    to.kind = event.kind
    to.target = event.target
    to.value = event.value


def _push_heap(core: Core, time_ps: int, kind: int, target: int, value: int) -> None:
    hole = extend(core, core.heap_pool, 1)
    while hole > 1 and time_ps < core.heap[hole >> 1].time_ps:
        _copy_heap_event(core.heap[hole], core.heap[hole >> 1])
        hole >>= 1
    core.heap_order += 1
    event = core.heap[hole]
    event.time_ps = time_ps
    event.order = core.heap_order
    event.kind = kind
    event.target = target
    event.value = value


def drop_heap_top(core: Core) -> None:
    core.heap_pool.used -= 1
    end = core.heap_pool.used
    last = core.heap[end]
    hole = 1
    while 2 * hole < end:
        child = 2 * hole
        if child + 1 < end and _before(core.heap[child + 1], core.heap[child]):
            child += 1
        if not _before(core.heap[child], last):
            break
        _copy_heap_event(core.heap[hole], core.heap[child])
        hole = child
    _copy_heap_event(core.heap[hole], last)


def turn_wheel(core: Core, limit_ps: int) -> None:
    """Move to the next bucket with events and make them due, but not past the bucket of `limit_ps`."""
    last = limit_ps >> TICK_BITS
    if core.filled_buckets == 0:
        if limit_ps < NEVER:
            core.tick = max(core.tick, last)
        return
    tick = core.tick
    while tick < last:
        tick += 1
        slot = tick & (BUCKETS - 1)
        if core.bucket_groups[slot >> GROUP_BITS] == 0:
            tick = min(last, tick | ((1 << GROUP_BITS) - 1))
        elif core.buckets[slot].end:
            core.bucket_groups[slot >> GROUP_BITS] -= 1
            core.filled_buckets -= 1
            _make_due(core, core.buckets[slot])
            break
    core.tick = tick


def _make_due(core: Core, bucket: Bucket) -> None:
    chunk, count = bucket.first_chunk, 0
    while chunk:
        first, following = chunk * CHUNK_EVENTS, core.chunks[chunk].next
        held = CHUNK_EVENTS if following else bucket.end - first
        for offset in range(held):
            core.due[count + offset] = core.events[first + offset]
        count += held
        give_back(core.chunk_pool, core.chunks, chunk)
        chunk = following
    bucket.end = 0
    core.due_next = core.fetched_end = 0
    core.due_end = count
    if count <= FEW_EVENTS:
        _insertion_sort(core.due, count)
    elif not _is_sorted(core.due, count):
        _radix_sort(core, count)


def _is_sorted(events: Table[int], count: int) -> bool:
    index = 1
    while index < count and events[index - 1] >> TIME_SHIFT <= events[index] >> TIME_SHIFT:
        index += 1
    return index == count


def _insertion_sort(events: Table[int], count: int) -> None:
    for index in range(1, count):
        moving, hole = events[index], index
        while hole > 0 and events[hole - 1] >> TIME_SHIFT > moving >> TIME_SHIFT:
            events[hole] = events[hole - 1]
            hole -= 1
        events[hole] = moving


def _low_digit(event: int) -> int:
    return (event >> TIME_SHIFT) & (DIGITS - 1)


def _high_digit(event: int) -> int:
    """Its counts follow those of the low digit."""
    return DIGITS + (event >> (TIME_SHIFT + DIGIT_BITS))


def _radix_sort(core: Core, count: int) -> None:
    """By the low half of the time and then the high half, which keeps ties in order."""
    places, due, sorting = core.digit_counts, core.due, core.sorting
    for digit in range(2 * DIGITS):
        places[digit] = 0
    for index in range(count):
        places[_low_digit(due[index])] += 1
        places[_high_digit(due[index])] += 1
    low_total = high_total = 0
    for digit in range(DIGITS):
        low_total, places[digit] = low_total + places[digit], low_total
        high_total, places[DIGITS + digit] = high_total + places[DIGITS + digit], high_total
    for index in range(count):
        digit = _low_digit(due[index])
        sorting[places[digit]] = due[index]
        places[digit] += 1
    for index in range(count):
        digit = _high_digit(sorting[index])
        due[places[digit]] = sorting[index]
        places[digit] += 1
