"""A trace as a Program. Kernels keep their recorded times, and the router draws the traffic of experts."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache

import numpy as np

from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.network.interface import Usage
from fabricsim.program.program import Block, Collective, Groups, Kernel, Part, Program
from fabricsim.spec.algorithm import RequestedAlgorithm
from fabricsim.spec.units import PS_PER_NS
from fabricsim.topology.plane import Ints
from fabricsim.traces import format

# Up to this many different even operations, and this many runs of uneven ones, each gets a packet run of its own.
_EXACT_EVEN, _EXACT_UNEVEN = 128, 16
# Dispatches beyond this many are taken to be further steps of the same layers.
_MOST_LAYERS = 128
# The evaluator holds the times of this many ops over all ranks.
_MOST_EVALUATED = 2_000_000
_EVERYONE_WAITS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "dispatch", "combine")

# For some experts on these ranks, with so many layers: a function from (step, tokens, group) to [layers, members].
RowsOf = Callable[[format.Experts, tuple[int, ...], int], Callable[[int, int, int], Ints]]


def _is_uneven(op: format.Op) -> bool:
    return isinstance(op, format.Collective) and bool(op.experts or op.bytes_to)


class _Converter:
    def __init__(
        self, trace: format.Trace, algorithm: RequestedAlgorithm, rows_of: RowsOf, gpus: Sequence[int]
    ) -> None:
        self._algorithm, self._rows_of, self._gpus = algorithm, rows_of, gpus
        self._all_groups: dict[str | None, Groups] = {None: (tuple(range(trace.ranks)),)}
        self._all_groups |= trace.groups.items()
        self._groups, self._pairs, self._operations = cache(self._present), cache(self._peers), cache(self._on)
        ops = [(op, block.repeat) for program in trace.programs for block in program.blocks for op in block.ops]
        communication = [(op, repeat) for op, repeat in ops if not isinstance(op, format.Kernel)]
        sizes = {(getattr(op, "op", None), getattr(op, "group", None), op.bytes) for op, _ in communication}
        uneven = sum(repeat for op, repeat in communication if _is_uneven(op)) / len(trace.programs)
        count = sum(repeat for _, repeat in communication)
        busy_ns = sum(repeat * (op.gap_ns + getattr(op, "time_ns", 0)) for op, repeat in ops)
        silence_ps = round(busy_ns * PS_PER_NS / count) if count > len(trace.programs) else None
        self._usages = Usage(len(sizes) <= _EXACT_EVEN, silence_ps), Usage(uneven <= _EXACT_UNEVEN, silence_ps)

    def _present(self, name: str | None, ranks: tuple[int, ...]) -> Groups:
        own = set(ranks)
        return tuple(group for group in self._all_groups[name] if own.intersection(group))

    @staticmethod
    def _peers(kind: str, peer: int, relative: bool, ranks: tuple[int, ...]) -> Groups:
        pairs = ((rank, rank + peer if relative else peer) for rank in ranks)
        return tuple(pair if kind == "send" else pair[::-1] for pair in pairs)

    def _on(
        self, groups: Groups, name: str, size_bytes: int, root: int, routing: ExpertRouting | None
    ) -> tuple[Operation, ...]:
        algorithm = "auto" if name == "send_recv" else self._algorithm
        placed = (tuple(self._gpus[rank] for rank in group) for group in groups)
        return tuple(Operation(name, gpus, size_bytes, algorithm, root, routing) for gpus in placed)

    def _op(self, op: format.Op, ranks: tuple[int, ...]) -> Kernel | Collective:
        found: Kernel | Collective
        if isinstance(op, format.Kernel):
            found = Kernel(time_ps=round(op.time_ns * PS_PER_NS))
        elif isinstance(op, format.Transfer):
            groups = self._pairs(op.kind, op.peer, op.relative, ranks)
            operations = self._operations(groups, "send_recv", op.bytes, 0, None)
            found = Collective(
                operations=operations, groups=groups, usage=self._usages[0], channel=op.tag, kind=op.kind
            )
        else:
            groups, size_bytes, routing = self._groups(op.group, ranks), op.bytes, None
            if (moe := op.experts) and not op.bytes_to:
                routing = ExpertRouting(
                    moe.tokens, moe.top_k, moe.count, groups=moe.groups, top_groups=moe.usable_groups
                )
                size_bytes = moe.token_bytes
            operations, usage = (
                self._operations(groups, op.op, size_bytes, op.root, routing),
                self._usages[_is_uneven(op)],
            )
            found = Collective(
                operations=operations, groups=groups, usage=usage, channel=(op.group, op.tag), bytes_to=op.bytes_to
            )
        found.name, found.stream, found.id, found.after = op.name, op.stream, op.id, op.after
        found.gap_ps = round(op.gap_ns * PS_PER_NS)
        return found

    def part(self, program: format.Program) -> Part:
        blocks = [Block([self._op(op, program.ranks) for op in block.ops], block.repeat) for block in program.blocks]
        self._route(program, blocks)
        return Part(program.ranks, blocks)

    def _route(self, program: format.Program, blocks: list[Block]) -> None:
        """Each dispatch is a layer with a load of its own. A combine returns the latest dispatch on its channel."""
        routed = [
            [
                (op, made)
                for op, made in zip(block.ops, own.ops, strict=True)
                if isinstance(op, format.Collective) and op.experts and isinstance(made, Collective)
            ]
            for block, own in zip(program.blocks, blocks, strict=True)
        ]
        per_repeat = [Counter(made.channel for op, made in pairs if op.op != "combine") for pairs in routed]
        total: Counter[Hashable] = Counter()
        for block, counts in zip(blocks, per_repeat, strict=True):
            total.update({channel: count * block.repeat for channel, count in counts.items()})
        before: Counter[Hashable] = Counter()
        for block, pairs, counts in zip(blocks, routed, per_repeat, strict=True):
            for op, made in pairs:
                before[made.channel] += op.op != "combine"
                turns = np.maximum(0, before[made.channel] - 1 + counts[made.channel] * np.arange(block.repeat))
                if op.experts and not op.bytes_to:
                    self._draw(op.experts, op.group, made, turns, max(1, min(total[made.channel], _MOST_LAYERS)))
            before.update({channel: count * (block.repeat - 1) for channel, count in counts.items()})

    def _draw(self, moe: format.Experts, name: str | None, op: Collective, turns: Ints, layers: int) -> None:
        """Groups with fewer members than others leave the last columns unused."""
        width = max(map(len, op.groups))
        op.tokens, op.rows = np.full(width, moe.tokens), np.zeros((1, len(turns), len(op.groups), width), np.int64)
        for place, group in enumerate(op.groups):
            rows = lru_cache(1)(self._rows_of(moe, group, layers))
            number = self._all_groups[name].index(group)
            for repeat, turn in enumerate(turns.tolist()):
                op.rows[0, repeat, place, : len(group)] = rows(turn // layers, moe.tokens * len(group), number)[
                    turn % layers
                ]


def _is_evaluable(trace: format.Trace, parts: list[Part]) -> bool:
    ops = [op for block in parts[0].blocks for op in block.ops]
    if len(parts) > 1 or len({op.stream for op in ops}) > 1 or trace.steps > _MOST_EVALUATED:
        return False
    return all(
        op.operations[0].name in _EVERYONE_WAITS
        and len({len(group) for group in op.groups}) == 1 < len(op.groups[0])
        and not (op.bytes_to or (op.rows is not None and op.usage.exact))
        for op in ops
        if isinstance(op, Collective)
    )


def program_of(
    trace: format.Trace, label: str, algorithm: RequestedAlgorithm, rows_of: RowsOf, seed: int, gpus: Sequence[int]
) -> Program:
    """`gpus` has each rank's."""
    parts = list(map(_Converter(trace, algorithm, rows_of, gpus).part, trace.programs))
    chances = np.random.default_rng([seed, 2]).integers(2**62, size=1)
    return Program(trace.ranks, parts, chances, _is_evaluable(trace, parts), label)
