"""The core's tables as numpy arrays, and growing them."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabricsim.packet.core.events import BUCKETS, CHUNK_EVENTS, DIGITS, GROUP_BITS
from fabricsim.packet.core.lookahead import UPCOMING_ROWS
from fabricsim.packet.core.records import CACHE_LINE_BYTES
from fabricsim.packet.core.state import Core
from fabricsim.spec.errors import InputError

# The numbers of a pool's records, and of their rows, must fit in 31 bits.
MAX_RECORDS = 2**27

# Nothing reads a row of these before writing it, and clearing them would be most of setting up a small run.
_WRITTEN_FIRST = "events", "due", "sorting"

_FIELDS: dict[str, Any] = dict(Core._fields_)  # type: ignore[attr-defined]


@functools.cache
def _dtype(table: str) -> np.dtype[Any]:
    return np.dtype(_FIELDS[table]._type_)  # type: ignore[no-any-return]


class Memory:
    """Tables are zeros that the system backs only once touched, so spare room costs nothing."""

    def __init__(self) -> None:
        self.core = Core()
        self.tables: dict[str, NDArray[Any]] = {}
        # Each pool's tables, with their rows per record.
        self._pools = {
            "chunk_pool": {"chunks": 1, "events": CHUNK_EVENTS, "due": CHUNK_EVENTS, "sorting": CHUNK_EVENTS},
            "heap_pool": {"heap": 1},
            "packet_pool": {"packets": 1},
            "frame_pool": {"frames": 1},
            "piece_pool": {"pieces": 1},
            "sent_pool": {"sent": 1},
            "connection_pool": {"connections": 1},
            "slot_pool": {"slots": 1},
        }
        self._margin = 2**14
        for pool in self._pools:
            getattr(self.core, pool).used = 1
        self.allocate("buckets", BUCKETS)
        self.allocate("bucket_groups", BUCKETS >> GROUP_BITS)
        self.allocate("digit_counts", 2 * DIGITS)
        self.allocate("upcoming", UPCOMING_ROWS)
        self.make_room()

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.tables[name]

    def allocate(self, name: str, rows: int, keep: int = 0) -> NDArray[Any]:
        """A new table of zeros that starts with the first `keep` rows of the old one."""
        dtype = _dtype(name)
        raw = (np.empty if name in _WRITTEN_FIRST else np.zeros)(
            rows * dtype.itemsize + CACHE_LINE_BYTES, dtype=np.uint8
        )
        raw = raw[-raw.ctypes.data % CACHE_LINE_BYTES :][: rows * dtype.itemsize]
        if keep and name in self.tables:
            old = self.tables[name][:keep].view(np.uint8)
            raw[: len(old)] = old
        self.tables[name] = raw.view(dtype)
        setattr(self.core, name, ctypes.cast(raw.ctypes.data, _FIELDS[name]))
        return self.tables[name]

    def add_table(self, pool: str, name: str, rows: int = 1) -> None:
        """Give each of a pool's records rows in one more table. A run pays only for the mechanisms that it uses."""
        if name not in self._pools[pool]:
            self.allocate(name, len(self.tables[next(iter(self._pools[pool]))]) * rows)
            self._pools[pool][name] = rows

    def make_room(self, per_event: int = 0, **expected: int) -> None:
        """Grow each pool that could run out within one event, which takes at most `per_event` records.

        `expected` names pools that are about to take that many more, to spare them repeated copying.
        """
        self._margin = max(self._margin, per_event)
        for name, tables in self._pools.items():
            pool = getattr(self.core, name)
            margin = BUCKETS + self._margin // CHUNK_EVENTS if name == "chunk_pool" else self._margin
            first = next(iter(tables))
            capacity = len(self.tables.get(first, ()))
            needed = pool.used + expected.get(name, 0)
            if needed + margin >= capacity:
                if pool.used > MAX_RECORDS:
                    raise InputError(f"this run needs over {MAX_RECORDS:,} {first} at once; use fewer ranks")
                capacity = max(2 * pool.used, min(needed, MAX_RECORDS)) + 2 * margin
                for table, rows in tables.items():
                    self.allocate(table, capacity * rows, keep=pool.used * rows)
            pool.limit = capacity - margin
        self.core.needs_room = 0


class Arena:
    """Hands out runs of rows of one table, first fit, and takes them back."""

    def __init__(self, memory: Memory, name: str) -> None:
        self._memory, self._name = memory, name
        self._taken: dict[int, int] = {}
        memory.allocate(name, 1024)

    def take(self, rows: int) -> slice:
        start = 1
        for first, stop in sorted(self._taken.items()):
            if first - start >= rows:
                break
            start = stop
        if start + rows > len(self._memory[self._name]):
            self._memory.allocate(self._name, 2 * start + rows, keep=start)
        if rows:
            self._taken[start] = start + rows
        self._memory[self._name][start : start + rows].view(np.uint8)[:] = 0
        return slice(start, start + rows)

    def give_back(self, rows: slice) -> None:
        if rows.stop > rows.start:
            del self._taken[rows.start]
