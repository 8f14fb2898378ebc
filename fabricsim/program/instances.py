"""Matching the ranks of a Program up for their collectives and transfers, before anything runs."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fabricsim.collectives.operation import Operation
from fabricsim.network.interface import Call
from fabricsim.program.program import Collective
from fabricsim.spec.errors import InputError

_PLACE_OF = {"send": 0, "recv": 1}


class Entrant(NamedTuple):
    """One part's op, with the places of the members that run it."""

    op: Collective
    group: int
    repeat: int
    places: Sequence[int]

    @property
    def operation(self) -> Operation:
        return self.op.operations[self.group]


@dataclass(eq=False, slots=True)
class Instance:
    """A collective instance: one run of a collective on one group, or one send with its receive."""

    ranks: tuple[int, ...]
    entrants: list[Entrant] = field(default_factory=list)
    arrived: list[int] = field(default_factory=list)
    finished: int = 0
    first_arrival_ps: int = 0
    last_arrival_ps: int = 0
    # When its data could leave: once all have come, but a send does not wait for its receive.
    ready_ps: int = 0
    finish_ps: int = 0
    # Held from the first member's arrival until the last has finished.
    call: Call | None = None
    algorithm: str = ""
    library_ps: int = 0
    # `ready_ps` and `library_ps` as they stood when a send ended, or a member that did not wait for the last.
    early_ps: dict[tuple[int, ...], tuple[int, int]] | None = None

    def ready_and_library_ps(self, places: tuple[int, ...]) -> tuple[int, int]:
        return (self.early_ps and self.early_ps.get(places)) or (self.ready_ps, self.library_ps)

    @property
    def first(self) -> Entrant:
        """For a transfer, the sender."""
        return min(self.entrants, key=lambda entrant: entrant.places[0])

    @property
    def name(self) -> str:
        return self.entrants[0].operation.name

    @property
    def sizes_differ(self) -> bool:
        """Whether its ranks give sizes that one operation cannot honour."""
        if len(self.entrants) == 1 or any(entrant.op.bytes_to for entrant in self.entrants):
            return False
        # A receive may leave the size to its sender.
        sized = (each.operation for each in self.entrants if each.operation.size_bytes or each.op.kind != "recv")
        return len({(operation.size_bytes, operation.routing) for operation in sized}) > 1

    def operation(self) -> Operation:
        first, members = self.first, len(self.ranks)
        if not any(entrant.op.bytes_to for entrant in self.entrants):
            return first.op.operation(first.group, first.repeat)
        rows = [(0,) * members] * members
        for entrant in self.entrants:
            even_bytes = 0 if entrant.operation.routing else entrant.operation.size_bytes // members
            for place in entrant.places:
                rows[place] = entrant.op.bytes_to or (even_bytes,) * members
        return replace(first.operation, routing=None, bytes_between=tuple(rows))


class Instances:
    def __init__(self, label: str) -> None:
        self.all: list[Instance] = []
        self._label, self._by_key = label, dict[Hashable, Instance]()

    def join(
        self, ranks: Sequence[int], collectives: Sequence[tuple[Collective, int]]
    ) -> dict[int, list[tuple[Instance, tuple[int, ...]] | None]]:
        """For each of one part's ranks and each of its communication ops: the instance, and its places in it."""
        found: dict[int, list[tuple[Instance, tuple[int, ...]] | None]] = {r: [None] * len(collectives) for r in ranks}
        # For each group of an op: the places that this part takes, in all and by rank.
        seats: dict[Hashable, list[tuple[list[int], dict[int, tuple[int, ...]]]]] = {}
        reached: Counter[Hashable] = Counter()
        for number, (op, repeat) in enumerate(collectives):
            if (key := (id(op.groups), op.kind)) not in seats:
                seats[key] = []
                for group in op.groups:
                    places = [_PLACE_OF[op.kind]] if op.kind in _PLACE_OF else range(len(group))
                    of_rank: dict[int, tuple[int, ...]] = {}
                    for place in (own := [place for place in places if group[place] in found]):
                        of_rank[group[place]] = (*of_rank.get(group[place], ()), place)
                    seats[key].append((own, of_rank))
            for index, (group, (places, of_rank)) in enumerate(zip(op.groups, seats[key], strict=True)):
                channel = (op.channel, group[0], group[-1])
                reached[channel, places[0]] += 1
                instance = self._meet(channel, reached[channel, places[0]], Entrant(op, index, repeat, places))
                for rank, own_places in of_rank.items():
                    found[rank][number] = instance, own_places
        return found

    def _meet(self, channel: Hashable, turn: int, entrant: Entrant) -> Instance:
        instance, ranks = self._by_key.get((channel, turn)), entrant.op.groups[entrant.group]
        if instance is None:
            instance = self._by_key[channel, turn] = Instance(ranks)
            self.all.append(instance)
        elif (name := entrant.operation.name) != instance.name:
            group = entrant.op.channel[0] if isinstance(entrant.op.channel, tuple) else None
            raise InputError(
                f"{self._label}: programs: collective {turn} of group '{group or 'all ranks'}' is {name} on rank "
                f"{ranks[entrant.places[0]]} but {instance.name} on rank {ranks[instance.entrants[0].places[0]]}; "
                "put them in one order"
            )
        instance.entrants.append(entrant)
        return instance
