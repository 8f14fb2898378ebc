"""Messages and the dependencies between them: all that the packet core is ever asked to run."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fabricsim.topology.plane import Ints, Mask

NO_GATE = -1
# In place of a link: the message is routed, over the scale-out network whichever domain its ends are in.
SCALE_OUT = -2
# Kinds of message.
PUSHED, PULLED, ADDED = range(3)

Split = Literal["none", "scatter", "gather"]


class Messages(NamedTuple):
    """Columns. `src` and `dst` are GPUs; on a message that crosses just one `link`, -1 is a switch.

    Its stores or loads are issued over `issue_ps`. `in_flight_bytes` is its kernel's limit on loads, or 0.
    """

    src: Ints
    dst: Ints
    size_bytes: Ints
    after: Ints
    done: Ints
    sent: Ints
    link: Ints
    kind: Ints
    issue_ps: Ints
    in_flight_bytes: Ints

    def crosses(self, domain_gpus: int) -> Mask:
        """Those that take the scale-out network, of the ones that are routed."""
        return np.asarray((self.src // domain_gpus != self.dst // domain_gpus) | (self.link == SCALE_OUT))


@dataclass(frozen=True)
class Tree:
    sources: Ints
    destinations: Ints
    size_bytes: int
    after: Ints
    done: Ints
    split: Split
    max_chunks: int


def _columns(*values: ArrayLike) -> list[Ints]:
    """A single number stays one in memory, however long its column."""
    columns = np.broadcast_arrays(*(np.asarray(value, dtype=np.int64) for value in values))
    return [column.reshape(-1) for column in columns]


def _joined(parts: list[list[Ints]], width: int) -> list[Ints]:
    if len(parts) == 1:
        return parts[0]
    return [np.concatenate([np.zeros(0, np.int64), *(part[i] for part in parts)]) for i in range(width)]


class MessageGraph:
    """A gate opens a delay after the last of its inputs, which are messages and other gates.

    Array arguments broadcast against each other. A gate with no input opens when the graph is
    submitted, unless it is submitted as an entry.
    """

    def __init__(self) -> None:
        self.gate_count = 0
        self.trees: list[Tree] = []
        self._delays: list[list[Ints]] = []
        self._edges: list[list[Ints]] = []
        self._messages: list[list[Ints]] = []

    def gates(self, shape: int | tuple[int, ...], delay_ps: ArrayLike = 0) -> Ints:
        numbers = self.gate_count + np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
        self.gate_count += numbers.size
        self._delays.append(_columns(numbers, delay_ps)[1:])
        return numbers

    def then(self, first: ArrayLike, second: ArrayLike) -> None:
        """Gate `second` waits for gate `first`."""
        self._edges.append(_columns(first, second))

    def send(
        self,
        src: ArrayLike,
        dst: ArrayLike,
        size_bytes: ArrayLike,
        after: ArrayLike,
        done: ArrayLike = NO_GATE,
        sent: ArrayLike = NO_GATE,
        link: ArrayLike = -1,
        kind: ArrayLike = PUSHED,
        issue_ps: ArrayLike = 0,
        in_flight_bytes: ArrayLike = 0,
    ) -> None:
        """Messages that start when `after` opens. `done` waits for their last byte to arrive, `sent` to leave."""
        self._messages.append(_columns(src, dst, size_bytes, after, done, sent, link, kind, issue_ps, in_flight_bytes))

    def send_through_switches(
        self,
        sources: ArrayLike,
        destinations: ArrayLike,
        size_bytes: int,
        after: ArrayLike,
        done: ArrayLike,
        split: Split = "none",
        max_chunks: int = 64,
    ) -> None:
        """The switches add up `size_bytes` from every source and copy the sum to every destination.

        One source makes it a multicast, and one destination a reduction. `after` has a gate per
        source and `done` one per destination. With `split="scatter"` each destination gets only its own equal part
        of the sum, and with `"gather"` each source sends only its own part. A chunk waits whole at each tier.
        """
        (sources, after), (destinations, done) = _columns(sources, after), _columns(destinations, done)
        self.trees.append(Tree(sources, destinations, size_bytes, after, done, split, max_chunks))

    def keep_to_scale_out(self) -> None:
        messages = self.messages
        self._messages = [list(messages._replace(link=np.full(len(messages.src), SCALE_OUT)))]

    def include(self, other: "MessageGraph") -> int:
        """Add another graph, unconnected. Returns what has been added to the numbers of its gates."""
        first, messages = self.gate_count, other.messages
        self.gates(other.gate_count, other.delays_ps)
        self.then(*(end + first for end in other.edges))
        gates = (np.where(column == NO_GATE, NO_GATE, column + first) for column in messages[3:6])
        self._messages.append([*messages[:3], *gates, *messages[6:]])
        self.trees += [replace(tree, after=tree.after + first, done=tree.done + first) for tree in other.trees]
        return first

    def copy(self) -> "MessageGraph":
        twin = MessageGraph()
        twin.gate_count, twin.trees = self.gate_count, list(self.trees)
        twin._delays, twin._edges, twin._messages = (list(self._delays), list(self._edges), list(self._messages))
        return twin

    @property
    def delays_ps(self) -> Ints:
        return _joined(self._delays, 1)[0]

    @property
    def edges(self) -> list[Ints]:
        return _joined(self._edges, 2)

    @property
    def messages(self) -> Messages:
        return Messages(*_joined(self._messages, len(Messages._fields)))
