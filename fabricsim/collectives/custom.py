"""A user's algorithm: what its function is handed, and the way from the steps that it yields to a Schedule."""

from collections.abc import Generator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fabricsim.collectives.algorithms import Schedule
from fabricsim.collectives.delivery import Transfers, Undelivered, block_edges, check_buffers, check_exchange
from fabricsim.collectives.exchanges import EXCHANGES
from fabricsim.collectives.group import MAX_DENSE_MEMBERS, Group
from fabricsim.collectives.patterns import Buffer, merged
from fabricsim.spec.algorithm import CustomAlgorithm
from fabricsim.spec.errors import InputError

# These stop a function that never ends. A ring of 2,048 ranks takes a quarter of the first and half of the second.
MAX_STEPS, MAX_TRANSFERS = 2**14, 2**24
MAX_BLOCKS = 2**16


class Collective:
    """One operation on one group. Ranks are places in the group, and arrays of them broadcast as in NumPy."""

    def __init__(self, name: str, op: str, group: Group, root: int) -> None:
        self.op, self.ranks, self.root = op, group.size, root
        self.domains: list[list[int]] = [members.tolist() for members in group.domains]
        self._name = name

    def copy(self, src: ArrayLike, dst: ArrayLike, block: ArrayLike = 0, of: ArrayLike = 1) -> Transfers:
        """`dst` replaces block `block` of its buffer, cut into `of` equal blocks, with that of `src`."""
        return self._blocks("copy", src, dst, block, of)

    def add(self, src: ArrayLike, dst: ArrayLike, block: ArrayLike = 0, of: ArrayLike = 1) -> Transfers:
        """As `copy`, but `dst` adds what arrives to what it holds."""
        return self._blocks("add", src, dst, block, of)

    def send(
        self, src: ArrayLike, dst: ArrayLike, origin: ArrayLike | None = None, target: ArrayLike | None = None
    ) -> Transfers:
        """In an exchange, `src` hands `dst` the data that `origin` (by default `src`) has for `target` (`dst`)."""
        if self.op not in EXCHANGES:
            raise self.error("send() moves the data of an exchange; use copy() or add()")
        origin, target = src if origin is None else origin, dst if target is None else target
        named = {"src": src, "dst": dst, "origin": origin, "target": target}
        return self._transfers("send", [self._numbers(name, value, 0, self.ranks - 1) for name, value in named.items()])

    def error(self, problem: str) -> InputError:
        return InputError(f"algorithm: '{self._name}', for {self.op} on {self.ranks} ranks: {problem}")

    def _blocks(self, call: str, src: ArrayLike, dst: ArrayLike, block: ArrayLike, of: ArrayLike) -> Transfers:
        if self.op in EXCHANGES:
            raise self.error(f"{call}() moves blocks of one shared buffer, which an exchange lacks; use send()")
        ends = [self._numbers(name, value, 0, self.ranks - 1) for name, value in (("src", src), ("dst", dst))]
        blocks = [self._numbers("block", block, 0, MAX_BLOCKS - 1), self._numbers("of", of, 1, MAX_BLOCKS)]
        transfers = self._transfers(call, [*ends, *blocks])
        if len(outside := transfers.part[transfers.part[:, 0] >= transfers.part[:, 1]]):
            past, count = outside[0]
            raise self.error(f"there is no block {past} of {count}; number them from 0 to {count - 1}")
        return transfers

    def _numbers(self, name: str, value: ArrayLike, least: int, most: int) -> np.ndarray:
        numbers = np.asarray(value)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise self.error(f"`{name}` must be a whole number or an array of them, not {str(value)[:60]}")
        if len(outside := numbers[(numbers < least) | (numbers > most)]):
            raise self.error(f"`{name}` is {outside[0]}; give {least} to {most}")
        return numbers.astype(np.int64)

    def _transfers(self, call: str, columns: list[np.ndarray]) -> Transfers:
        try:
            columns = list(np.broadcast_arrays(*columns))
        except ValueError:
            shapes = ", ".join(str(column.shape) for column in columns)
            raise self.error(f"the arguments of {call}() have shapes {shapes}, which do not broadcast") from None
        if columns[0].size > MAX_TRANSFERS:
            raise self.error(f"it passes the limit of {MAX_TRANSFERS:,} transfers; move fewer, larger blocks")
        rows = np.stack([column.ravel() for column in columns], axis=1)
        rows = rows[rows[:, 0] != rows[:, 1]]
        return Transfers(rows[:, 0], rows[:, 1], rows[:, 2:], np.full(len(rows), call == "add"))


def _as_step(collective: Collective, yielded: Any) -> Transfers:
    parts = list(yielded) if isinstance(yielded, list | tuple | Generator) else [yielded]
    for part in parts:
        if not isinstance(part, Transfers):
            raise collective.error(f"it yielded {repr(part)[:60]}; yield copy(), add() or send(), or a list of them")
    return Transfers.joined(parts)


def _run(own: CustomAlgorithm, collective: Collective) -> list[Transfers]:
    generator = own.function(collective)
    if not isinstance(generator, Generator):
        raise collective.error("the function must be a generator, as in `yield collective.add(src, dst)`")
    steps, transfers = [], 0
    for count, yielded in enumerate(generator, start=1):
        step = _as_step(collective, yielded)
        steps.append(step)
        transfers += len(step.src)
        if count > MAX_STEPS or transfers > MAX_TRANSFERS:
            limits = f"{MAX_STEPS:,} steps or {MAX_TRANSFERS:,} transfers"
            raise collective.error(f"it passes the limit of {limits}; check that it ends")
    return steps


@lru_cache(maxsize=16)
def _checked_steps(own: CustomAlgorithm, op: str, group: Group, root: int) -> list[Transfers]:
    """Empty if the function yields nothing, which is how it declines a group."""
    collective = Collective(own.name, op, group, root)
    if op in EXCHANGES and group.size > MAX_DENSE_MEMBERS:
        raise collective.error(f"an exchange has data for every pair; use at most {MAX_DENSE_MEMBERS} ranks")
    steps = _run(own, collective)
    try:
        if steps and op in EXCHANGES:
            check_exchange(steps, group.size)
        elif steps:
            check_buffers(steps, op, group.size, root)
    except Undelivered as problem:
        raise collective.error(str(problem)) from None
    return steps


@lru_cache(maxsize=4096)
def fits(own: CustomAlgorithm, op: str, group: Group, root: int) -> bool:
    return bool(_checked_steps(own, op, group, root))


def buffer_schedule(own: CustomAlgorithm, op: str, group: Group, root: int) -> Schedule:
    steps = _checked_steps(own, op, group, root)
    edges = block_edges(steps, op, group.size)
    buffer = Buffer(np.diff(edges))
    phases = [
        replace(buffer.send(step.src, step.dst, *step.block_range(edges)), reduces=bool(step.adds.any()))
        for step in steps
    ]
    return Schedule(phases, own.pipelined)


def exchange_schedule(own: CustomAlgorithm, op: str, group: Group, direct: Schedule) -> Schedule:
    """The messages of the `direct` exchange, each taking the way that the algorithm gives it."""
    (messages,) = direct.phases
    shares = np.zeros((group.size, group.size))
    shares[messages.src, messages.dst] = messages.share
    phases = [
        merged(step.src, step.dst, shares[step.part[:, 0], step.part[:, 1]])
        for step in _checked_steps(own, op, group, 0)
    ]
    return Schedule(phases, own.pipelined, own_share=direct.own_share)
