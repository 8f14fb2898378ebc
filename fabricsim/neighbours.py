"""What one run of a study leaves for the next in the same process: tables that both would fill in the same way.

No result depends on it. A run outside a study keeps nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

Kept = TypeVar("Kept")


class _Entry(NamedTuple):
    key: object
    value: Any
    # The run that last took it.
    run: int


class Neighbours:
    def __init__(self) -> None:
        # Of each kind, the one taken last comes first.
        self._entries: dict[str, list[_Entry]] = {}
        self._runs = 0

    @contextmanager
    def next_run(self) -> Iterator[None]:
        self._runs += 1
        token = _NEIGHBOURS.set(self)
        try:
            yield
        finally:
            _NEIGHBOURS.reset(token)

    def take(
        self, kind: str, most: int, key: object, make: Callable[[], Kept], is_clean: Callable[[Kept], bool]
    ) -> Kept:
        entries = self._entries.setdefault(kind, [])
        place = next((at for at, each in enumerate(entries) if each.run < self._runs and each.key == key), None)
        found = None if place is None else entries.pop(place).value
        value: Kept = found if found is not None and is_clean(found) else make()
        entries[:] = [_Entry(key, value, self._runs), *entries][:most]
        return value


_NEIGHBOURS = ContextVar[Neighbours | None]("neighbours", default=None)


def from_neighbour(
    kind: str, most: int, key: object, make: Callable[[], Kept], is_clean: Callable[[Kept], bool] = lambda _: True
) -> Kept:
    """An earlier run's, if its key is equal and nothing of that run shows in it. The last `most` of a kind are kept."""
    neighbours = _NEIGHBOURS.get()
    return neighbours.take(kind, most, key, make, is_clean) if neighbours else make()
