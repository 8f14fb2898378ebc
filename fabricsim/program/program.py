"""A Program: streams of kernels and collectives, with dependencies and repeats.

One rule orders it: an op starts when its inputs and its stream are ready, and a collective ends after its last member
has come. Times are arrays that broadcast to [draws, repeats, ranks]. Draws are runs of the Program one after another,
such as decode steps, that differ only in those numbers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from fabricsim.collectives.operation import Operation
from fabricsim.network.interface import Usage
from fabricsim.topology.plane import Ints

Stream = int | str
Times = int | Ints
Groups = tuple[tuple[int, ...], ...]

# A trace numbers its streams. In a step, collectives that overlap kernels take the second, and launches the third.
COMPUTE, COMMUNICATION, HOST = "compute", "communication", "host"


@dataclass(slots=True, eq=False, kw_only=True)
class Op:
    name: str = ""
    stream: Stream = COMPUTE
    id: str | None = None
    # It waits for the latest op with each of these ids, if one has run.
    after: tuple[str, ...] = ()
    # How long the host then keeps the stream idle.
    gap_ps: Times = 0


@dataclass(slots=True, eq=False, kw_only=True)
class Kernel(Op):
    time_ps: Times
    # Until the latest op with this id is over, that one holds `share` of the GPU.
    beside: str | None = None
    share: float = 0.0


@dataclass(slots=True, eq=False, kw_only=True)
class Collective(Op):
    """A communication op: one operation on each of some disjoint groups of ranks."""

    operations: tuple[Operation, ...]
    # Each operation's members. A rank that is listed twice goes on when the later of the two has finished.
    groups: Groups
    usage: Usage
    # The ranks of a group meet in the order in which they reach its ops on one channel.
    channel: Hashable = None
    # A send or a receive takes only that place in its pair.
    kind: str = "collective"
    # For experts: each member's tokens, and the rows for its experts as [draws, repeats, groups, members].
    tokens: Ints | None = None
    rows: Ints | None = None
    # Recorded traffic: what the ranks that run this op send to each member.
    bytes_to: tuple[int, ...] | None = None

    def operation(self, group: int, repeat: int) -> Operation:
        """As it runs in the first draw."""
        operation = self.operations[group]
        if self.rows is None or self.tokens is None or operation.routing is None:
            return operation
        members = len(operation.gpus)
        rows, tokens = tuple(self.rows[0, repeat, group, :members].tolist()), tuple(self.tokens[:members].tolist())
        # Who sends to whom is left to chance, which a dispatch and its combine must share.
        seed = hash(rows) % 2**32
        routing = replace(operation.routing, seed=seed, rank_tokens=tokens, rank_rows=rows)
        return replace(operation, routing=routing)


@dataclass(slots=True, eq=False)
class Block:
    ops: list[Kernel | Collective]
    repeat: int = 1


@dataclass(slots=True, eq=False)
class Part:
    """Ranks that run the same ops. The ops' arrays have a column for each, or one for all."""

    ranks: tuple[int, ...]
    blocks: list[Block]


@dataclass(slots=True, eq=False)
class Program:
    ranks: int
    parts: list[Part]
    # For each draw, a number that decides its link errors.
    chances: Ints
    # Whether its collectives can be timed in the order written: it has one part, their members all wait for each
    # other, and in each block the other streams' ops come after the first op's, but for the host's.
    evaluable: bool = True
    # Where it comes from, for messages.
    label: str = "a step"

    @property
    def collectives(self) -> list[tuple[Collective, int]]:
        """Each with its repeats."""
        blocks = (block for part in self.parts for block in part.blocks)
        return [(op, block.repeat) for block in blocks for op in block.ops if isinstance(op, Collective)]
