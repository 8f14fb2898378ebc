"""The evaluator: a Program's times as a max-plus pass over arrays, for a fabric that nothing disturbs.

The state is when each stream and each id became ready, on each rank. Delaying all of it by some time delays all that
follows by the same, so a block need not be run repeat by repeat: like repeats are skipped once the state repeats, and
unlike ones run side by side until each starts from the state that the one before left.
"""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fabricsim.network.interface import Timing
from fabricsim.program.program import HOST, Block, Collective, Groups, Kernel, Program, Times
from fabricsim.topology.plane import Ints

# Beyond this many, running the repeats in turn is quicker.
_MOST_PASSES = 8

_State = dict[Hashable, Ints]
Timings = Mapping[Collective, Timing]


class OpTimes(NamedTuple):
    """Each is [draws, repeats, ranks]."""

    # When its stream was free, which is before any other input and the gap; later by any wait for the host alone.
    free_ps: Ints
    start_ps: Ints
    end_ps: Ints


class BlockTimes(NamedTuple):
    """Repeat `n` has the times of repeat `source[n]` in `ops`, later by `shift_ps[:, n]`."""

    block: Block
    ops: list[OpTimes]
    source: Ints
    shift_ps: Ints


@lru_cache(maxsize=1024)
def _columns(groups: Groups, ranks: int) -> Ints | None:
    """None if the groups are simply all the ranks in order."""
    columns = np.array(groups)
    return None if np.array_equal(columns.ravel(), np.arange(ranks)) else columns


def by_member(op: Collective, by_rank: Ints) -> Ints:
    """[..., ranks] as [..., groups, members]."""
    columns = _columns(op.groups, by_rank.shape[-1])
    return by_rank.reshape(*by_rank.shape[:-1], len(op.groups), -1) if columns is None else by_rank[..., columns]


def by_rank(op: Collective, members: Ints, others: Ints) -> Ints:
    """The inverse of `by_member`. Ranks that are in no group take `others`."""
    if (columns := _columns(op.groups, others.shape[-1])) is None:
        return members.reshape(others.shape)
    result = others.copy()
    result[..., columns] = members
    return result


def _of_repeats(times_ps: Times, repeats: slice) -> Times:
    return times_ps if isinstance(times_ps, int) or times_ps.shape[1] == 1 else times_ps[:, repeats]


def _run_once(block: Block, timings: Timings, state: _State, repeats: slice) -> tuple[_State, list[OpTimes]]:
    state, found = dict(state), []
    for op in block.ops:
        free_ps = start_ps = state["stream", op.stream]
        for name in op.after:
            if name != HOST:
                start_ps = np.maximum(start_ps, state[name])
        if HOST in op.after:
            launch_ps = np.maximum(0, state[HOST] - start_ps)
            free_ps, start_ps = free_ps + launch_ps, start_ps + launch_ps
        if not isinstance(op.gap_ps, int) or op.gap_ps:
            start_ps = start_ps + _of_repeats(op.gap_ps, repeats)
        if isinstance(op, Kernel):
            time_ps = _of_repeats(op.time_ps, repeats)
            end_ps = start_ps + time_ps
            if op.beside:
                shared_ps = np.minimum(np.maximum(state[op.beside] - start_ps, 0), time_ps / (1 - op.share))
                end_ps += (op.share * shared_ps).astype(np.int64)
        else:
            end_ps = by_rank(op, timings[op].finish_ps(by_member(op, start_ps), repeats), start_ps)
        state["stream", op.stream] = end_ps
        if op.id:
            state[op.id] = end_ps
        found.append(OpTimes(free_ps, start_ps, end_ps))
    return state, found


def _carried(block: Block, state: _State) -> _State:
    """The part of the state that the block's next repeat depends on.

    No op but the host's starts before the first op's stream is free, so earlier times are raised to that.
    """
    carried, written, floor_ps = {}, set[Hashable](), state["stream", block.ops[0].stream]
    for op in block.ops:
        for key in (("stream", op.stream), getattr(op, "beside", None), *op.after):
            if key and key not in written and key not in carried:
                is_own = state[key] is floor_ps or key in (HOST, ("stream", HOST))
                carried[key] = state[key] if is_own else np.maximum(state[key], floor_ps)
        written |= {("stream", op.stream), op.id}
    return carried


def _varies(op: Kernel | Collective, timings: Timings) -> bool:
    if isinstance(op, Collective):
        return timings[op].varies
    return not isinstance(op.time_ps, int) and op.time_ps.shape[1] > 1


def _period_ps(block: Block, before: _State, after: _State, times: list[OpTimes]) -> dict[Hashable, Ints] | None:
    """How far each part of the state moves in every further repeat, if this one shows that.

    A host that keeps ahead of the GPU, and gains on it, moves at a pace of its own.
    """
    before, after = _carried(block, before), _carried(block, after)
    moved_ps = {key: after[key] - before[key] for key in before}
    of_host = {HOST, ("stream", HOST)}
    period_ps = next(each for key, each in moved_ps.items() if key not in of_host)[..., :1]
    unlike = {key for key, each in moved_ps.items() if (each != period_ps).any()}
    if not unlike <= of_host or any((moved_ps[key] > period_ps).any() for key in unlike):
        return None
    launched_ps = before.get(("stream", HOST), period_ps)
    for op, each in zip(block.ops, times, strict=True) if unlike else ():
        if op.stream == HOST:
            launched_ps = each.end_ps
        elif unlike.intersection(op.after) and (each.start_ps - op.gap_ps <= launched_ps).any():
            return None
    return moved_ps


def _in_turn(block: Block, timings: Timings, state: _State, alike: bool) -> tuple[_State, BlockTimes]:
    runs, period_ps = list[list[OpTimes]](), np.zeros((1, 1), np.int64)
    while len(runs) < block.repeat:
        before, (state, times) = state, _run_once(block, timings, state, slice(len(runs), len(runs) + 1))
        runs.append(times)
        if alike and len(runs) < block.repeat and (moved_ps := _period_ps(block, before, state, times)):
            period_ps = moved_ps["stream", block.ops[0].stream][..., 0]
            left = block.repeat - len(runs)
            state = {key: each + left * moved_ps.get(key, period_ps[..., None]) for key, each in state.items()}
            break
    ops = runs[0]
    if len(runs) > 1:
        ops = [OpTimes(*np.concatenate(each, axis=2)) for each in zip(*runs, strict=True)]
    source = np.minimum(np.arange(block.repeat), len(runs) - 1)
    return state, BlockTimes(block, ops, source, period_ps * (np.arange(block.repeat) - source))


def _side_by_side(block: Block, timings: Timings, first: _State) -> tuple[_State, BlockTimes] | None:
    """Every repeat from a guess at its state, until each guess is what the repeat before left, but for a shift."""
    clock, first = ("stream", block.ops[0].stream), _carried(block, first)
    guess = {key: np.repeat(each, block.repeat, axis=1) for key, each in first.items()}
    for _ in range(_MOST_PASSES):
        state, times = _run_once(block, timings, guess, slice(None))
        left = _carried(block, state)
        late_ps = left[clock][:, :-1, :1] - guess[clock][:, 1:, :1]
        if all((left[key][:, :-1] - late_ps == guess[key][:, 1:]).all() for key in guess):
            shift_ps = np.zeros(guess[clock].shape[:2], np.int64)
            np.cumsum(late_ps[..., 0], axis=1, out=shift_ps[:, 1:])
            state = {key: each[:, -1:] + shift_ps[:, -1:, None] for key, each in state.items()}
            return state, BlockTimes(block, times, np.arange(block.repeat), shift_ps)
        guess = {key: np.concatenate([first[key], left[key][:, :-1]], axis=1) for key in guess}
    return None


def evaluate(program: Program, timings: Timings) -> tuple[Ints, list[BlockTimes]]:
    """How long each draw takes, and the times of its ops from its start."""
    (part,), zeros = program.parts, np.zeros((len(program.chances), 1, program.ranks), np.int64)
    state: _State = {}
    found = []
    for block in (block for block in part.blocks if block.ops):
        keys = (
            key for op in block.ops for key in (("stream", op.stream), op.id, getattr(op, "beside", None), *op.after)
        )
        used = {key: state.get(key, zeros) for key in keys if key}
        alike = not any(_varies(op, timings) for op in block.ops)
        # A host that launches ahead remembers every repeat before, so no guess would settle.
        settles = not alike and block.repeat > 3 and ("stream", HOST) not in used
        used, times = (settles and _side_by_side(block, timings, used)) or _in_turn(block, timings, used, alike)
        state |= used
        found.append(times)
    return np.max([zeros, *state.values()], axis=(0, 2, 3)), found
