"""Matching the ranks of a trace up for their collectives and transfers, before anything runs."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.network.interface import Call
from fabricsim.spec.errors import InputError
from fabricsim.spec.workload import Replay
from fabricsim.traces.format import Collective, Trace, Transfer

Talk = Collective | Transfer


@dataclass(eq=False, slots=True)
class Meeting:
    """One collective, or one send with its receive."""

    ranks: tuple[int, ...]
    routing_seed: int
    # Each program's op, with the places in `ranks` of the members that run it.
    ops: list[tuple[Talk, Sequence[int]]] = field(default_factory=list)
    arrived: list[int] = field(default_factory=list)
    first_arrival_ps: int = 0
    last_arrival_ps: int = 0
    finish_ps: int = 0
    # Held from the first member's arrival to the last one's.
    call: Call | None = None
    algorithm: str = ""
    library_ps: int = 0

    @property
    def op(self) -> Talk:
        """The first member's: for a transfer, the sender's."""
        return min(self.ops, key=lambda each: min(each[1]))[0]

    @property
    def name(self) -> str:
        op = self.ops[0][0]
        return op.op if isinstance(op, Collective) else "send_recv"

    @property
    def rough_bytes(self) -> int:
        """About what all its ranks send together."""
        op = self.op
        if isinstance(op, Transfer):
            return op.bytes
        tokens_bytes = op.experts.tokens * op.experts.top_k * op.experts.token_bytes if op.experts else 0
        return len(self.ranks) * (tokens_bytes or sum(op.bytes_to or [op.bytes]))

    @property
    def sizes_differ(self) -> bool:
        """Whether its ranks give sizes that one operation cannot honour."""
        ops = [op for op, _ in self.ops]
        if len(ops) == 1 or any(getattr(op, "bytes_to", None) for op in ops):
            return False
        # A receive may leave the size to its sender.
        sizes = {(op.bytes, getattr(op, "experts", None)) for op in ops if op.bytes or op.kind != "recv"}
        return len(sizes) > 1

    def operation(self, workload: Replay) -> Operation:
        op = self.op
        if isinstance(op, Transfer):
            return Operation("send_recv", self.ranks, op.bytes)
        size_bytes, routing, between = op.bytes, None, None
        if any(getattr(each, "bytes_to", None) for each, _ in self.ops):
            rows = [(op.bytes // len(self.ranks),) * len(self.ranks)] * len(self.ranks)
            for each, members in self.ops:
                for member in members:
                    rows[member] = getattr(each, "bytes_to", None) or (each.bytes // len(rows),) * len(rows)
            between = tuple(rows)
        elif experts := op.experts:
            size_bytes = experts.token_bytes
            routing = ExpertRouting(experts.tokens, experts.top_k, experts.count, workload.skew, self.routing_seed)
        return Operation(op.op, self.ranks, size_bytes, workload.algorithm, op.root, routing, between)


class Meetings:
    def __init__(self, trace: Trace, label: str, seed: int) -> None:
        self.all: list[Meeting] = []
        self._label, self._seed = label, seed
        self._by_key: dict[Hashable, Meeting] = {}
        self._dispatch_seeds: dict[Hashable, int] = {}
        self._groups: dict[str | None, tuple[tuple[int, ...], ...]] = {None: (tuple(range(trace.ranks)),)}
        self._groups |= trace.groups.items()

    def join(self, ranks: Sequence[int], talks: Sequence[Talk]) -> dict[int, tuple[list[Meeting], list[int]]]:
        """For each of these ranks of one program: the meeting of each of its talks, and its place in it."""
        found: dict[int, tuple[list[Meeting], list[int]]] = {rank: ([], []) for rank in ranks}
        present: dict[str | None, list[tuple[tuple[int, ...], list[int]]]] = {}
        reached: Counter[Hashable] = Counter()
        for op in talks:
            parties: list[tuple[tuple[int, ...], list[int]]]
            if isinstance(op, Transfer):
                peers = ((rank, op.peer + rank * op.relative) for rank in ranks)
                parties = [(pair, [0]) if op.kind == "send" else (pair[::-1], [1]) for pair in peers]
            else:
                if op.group not in present:
                    places = ((g, [m for m, rank in enumerate(g) if rank in found]) for g in self._groups[op.group])
                    present[op.group] = [party for party in places if party[1]]
                parties = present[op.group]
            for group, members in parties:
                channel = (op.group, group[0], op.tag) if isinstance(op, Collective) else (group, op.tag)
                reached[channel, members[0]] += 1
                meeting = self._meet(channel, reached[channel, members[0]], group, op, members)
                for member in members:
                    meetings, own_places = found[group[member]]
                    meetings.append(meeting)
                    own_places.append(member)
        return found

    def _meet(self, channel: Hashable, turn: int, ranks: tuple[int, ...], op: Talk, members: list[int]) -> Meeting:
        meeting = self._by_key.get((channel, turn))
        if meeting is None:
            seed = self._seed * 2**32 + len(self.all)
            if isinstance(op, Collective) and op.op == "dispatch":
                self._dispatch_seeds[channel] = seed
            meeting = self._by_key[channel, turn] = Meeting(ranks, self._dispatch_seeds.get(channel, seed))
            self.all.append(meeting)
        elif isinstance(op, Collective) and op.op != meeting.name:
            raise InputError(
                f"{self._label}: programs: collective {turn} of group '{op.group or 'all ranks'}' is {op.op} on rank "
                f"{ranks[members[0]]} but {meeting.name} on rank {ranks[meeting.ops[0][1][0]]}; put them in one order"
            )
        meeting.ops.append((op, members))
        return meeting
