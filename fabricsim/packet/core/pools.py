"""Free lists and FIFO queues, threaded through the `next` field of any record."""

from typing import Protocol, TypeVar

from fabricsim.packet.core.records import Table
from fabricsim.packet.core.state import Core, Pool, Queue


class _Linked(Protocol):
    next: int


Linked = TypeVar("Linked", bound=_Linked)


def extend(core: Core, pool: Pool, count: int) -> int:
    """The first of `count` records that were never used, and so are all zeros."""
    first = pool.used
    pool.used = first + count
    if pool.used > pool.limit:
        core.needs_room = 1
    return first


def take(core: Core, pool: Pool, table: Table[Linked]) -> int:
    index = pool.free
    if index == 0:
        return extend(core, pool, 1)
    pool.free = table[index].next
    return index


def give_back(pool: Pool, table: Table[Linked], index: int) -> None:
    table[index].next = pool.free
    pool.free = index


def push(table: Table[Linked], queue: Queue, index: int) -> None:
    table[index].next = 0
    if queue.head == 0:
        queue.head = index
    else:
        table[queue.tail].next = index
    queue.tail = index


def push_front(table: Table[Linked], queue: Queue, index: int) -> None:
    table[index].next = queue.head
    if queue.head == 0:
        queue.tail = index
    queue.head = index


def pop(table: Table[Linked], queue: Queue) -> int:
    index = queue.head
    queue.head = table[index].next
    return index


def unlink(table: Table[Linked], queue: Queue, previous: int, index: int) -> None:
    """Remove `index`, which follows `previous` (0 at the head)."""
    if previous == 0:
        queue.head = table[index].next
    else:
        table[previous].next = table[index].next
    if queue.tail == index:
        queue.tail = previous
