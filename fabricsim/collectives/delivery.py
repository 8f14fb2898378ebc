"""Checks that a user's algorithm delivers its data: one that leaves a part out would simply look fast."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fabricsim.collectives.plan import Floats, Ints

# The most blocks that the check holds over all ranks, or moves in one step.
MAX_CELLS = 2**24


class Undelivered(Exception):
    """Says which data does not arrive."""


@dataclass(frozen=True, eq=False)
class Transfers:
    """Data that moves in one step, with an entry for each transfer. Senders send what they held before the step."""

    src: Ints
    dst: Ints
    # Rows of (block, number of blocks in the buffer), or in an exchange of (origin, target).
    part: Ints
    adds: NDArray[np.bool_]

    @classmethod
    def joined(cls, parts: list["Transfers"]) -> "Transfers":
        none = np.zeros(0, dtype=np.int64)
        parts = [cls(none, none, none.reshape(0, 2), none.astype(bool)), *parts]
        return cls(*(np.concatenate([getattr(each, name) for each in parts]) for name in cls.__dataclass_fields__))

    def bounds(self) -> tuple[Floats, Floats]:
        """Where each block starts and ends, as shares of the buffer. Equal fractions divide to equal floats."""
        return self.part[:, 0] / self.part[:, 1], (self.part[:, 0] + 1) / self.part[:, 1]

    def block_range(self, edges: Floats) -> tuple[Ints, Ints]:
        start, end = self.bounds()
        return np.searchsorted(edges, start), np.searchsorted(edges, end)


def block_edges(steps: list[Transfers], op: str, ranks: int) -> Floats:
    """Every place at which a step, or the operation's own shards, cut the buffer."""
    shards = ranks if op in ("all_gather", "reduce_scatter") else 1
    cuts = [np.unique(bound) for step in steps for bound in step.bounds()]
    return np.unique(np.concatenate([np.arange(shards + 1) / shards, *cuts]))


def check_buffers(steps: list[Transfers], op: str, ranks: int, root: int) -> None:
    """Each rank starts with a random 64-bit number in every block, so a wrong sum all but surely shows."""
    edges = block_edges(steps, op, ranks)
    blocks = len(edges) - 1
    _check_size(ranks * blocks)
    own = np.random.default_rng(0).integers(2**64, size=ranks, dtype=np.uint64) | np.uint64(1)
    held = np.repeat(own[:, None], blocks, axis=1)
    for step in steps:
        first, end = step.block_range(edges)
        widths = end - first
        _check_size(int(widths.sum()))
        row = np.repeat(np.arange(len(widths)), widths)
        block = np.arange(len(row)) + (end - np.cumsum(widths))[row]
        dst, copies, arriving = step.dst[row], ~step.adds[row], held[step.src[row], block]
        held[dst[copies], block[copies]] = 0
        np.add.at(held, (dst, block), arriving)

    everyone, shard_of = np.arange(ranks)[:, None], ((edges[:-1] + edges[1:]) / 2 * ranks).astype(np.int64)
    source = {"all_gather": shard_of, "broadcast": np.full(blocks, root)}.get(op)
    wrong = held != (own.sum() if source is None else own[source])
    if op in ("reduce", "reduce_scatter"):
        wrong &= everyone == (root if op == "reduce" else shard_of)
    if wrong.any():
        rank, block = np.unravel_index(wrong.argmax(), wrong.shape)
        wanted = np.ones(ranks) if source is None else np.arange(ranks) == source[block]
        found = _contributions(steps, float(edges[block]), int(rank), ranks)
        other = int(np.argmax(found != wanted))
        times = {0: "not at all", 1: "once"}
        raise Undelivered(
            f"from {edges[block]:.4g} to {edges[block + 1]:.4g} of its buffer, rank {rank} ends with rank {other}'s "
            f"data {times.get(found[other], f'{found[other]:g} times')}; "
            f"it should {'have that once' if wanted[other] else 'not have that'}"
        )


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise Undelivered(f"it cuts the buffer too finely to be checked ({cells:,} blocks); use fewer blocks")


def _contributions(steps: list[Transfers], place: float, rank: int, ranks: int) -> Floats:
    """How often each rank's data is in what `rank` ends with at this place of the buffer, traced backwards."""
    counts: Floats = (np.arange(ranks) == rank).astype(np.float64)
    for step in reversed(steps):
        start, end = step.bounds()
        here = (start <= place) & (place < end)
        sent = np.bincount(step.src[here], counts[step.dst[here]], ranks)
        counts[step.dst[here & ~step.adds]] = 0
        counts += sent
    return counts


def check_exchange(steps: list[Transfers], ranks: int) -> None:
    """Follows what each rank has for each other, which is in one place at a time."""
    holder = np.repeat(np.arange(ranks)[:, None], ranks, axis=1)
    for number, step in enumerate(steps, start=1):
        origin, target = step.part.T
        repeated = np.ones(len(origin), dtype=bool)
        repeated[np.unique(origin * ranks + target, return_index=True)[1]] = False
        if (wrong := repeated | (holder[origin, target] != step.src)).any():
            row = wrong.argmax()
            problem = "a second time" if repeated[row] else f"while rank {holder[origin[row], target[row]]} holds it"
            data = f"the data of rank {origin[row]} for rank {target[row]}"
            raise Undelivered(f"in step {number}, rank {step.src[row]} sends {data} {problem}")
        holder[origin, target] = step.dst
    if (astray := holder != np.arange(ranks)).any():
        start, goal = np.unravel_index(astray.argmax(), astray.shape)
        raise Undelivered(f"the data of rank {start} for rank {goal} ends on rank {holder[start, goal]}; send it on")
