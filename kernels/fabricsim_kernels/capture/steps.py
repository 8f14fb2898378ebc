"""Running one GPU's part of a step, with every layer in turn and without its collectives."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, cycle
from math import ceil
from statistics import fmean
from typing import Any, NamedTuple, get_args

import torch

from fabricsim.compute.block_scales import with_block_scales
from fabricsim.compute.fusion import MEGAKERNEL_KINDS, fuse
from fabricsim.compute.ops import DIMENSIONS, KernelSet, Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Block
from fabricsim.spec.errors import InputError, suggest
from fabricsim_kernels.capture.gpu import Gpu, Run
from fabricsim_kernels.capture.trials import try_op
from fabricsim_kernels.operands import Operands, make_operands, weight_bytes, with_own_weights
from fabricsim_kernels.registry import IMPLEMENTATIONS, Implementation

# An op's block, and its place there.
Place = tuple[int, int]
_RECENT = 3
_TRIAL_LAYERS = 8
_TRIAL_S = 0.02
_SHORTEST_KERNEL_NS = 1000


class OpTime(NamedTuple):
    time_ns: float
    gap_ns: float


class _Launch(NamedTuple):
    run: Callable[..., Any]
    x: torch.Tensor
    others: list[Any]
    # Which of the recent outputs stands in for x, and its new shape if it needs one.
    source: int | None
    shape: torch.Size | None


def _first(result: Any) -> Any:
    """An op's main output, without its scales."""
    return _first(result[0]) if isinstance(result, tuple) else result


def _without_stamps(laps_ns: list[float], total_ns: float) -> list[float]:
    """Reading the clock adds the same to every op. The bounds keep a drift of the clock rate from counting as that."""
    stamp_ns = max(0, min((sum(laps_ns) - total_ns) / len(laps_ns), min(laps_ns) - _SHORTEST_KERNEL_NS))
    return [lap_ns - stamp_ns for lap_ns in laps_ns]


class Chooser:
    """Picks each op's fastest correct implementation in a kernel set, or the one that `use` names for its kind."""

    def __init__(self, gpu: Gpu, kernels: KernelSet, use: Mapping[str, str] | None = None) -> None:
        self.gpu, self.use = gpu, dict(use or {})
        self._sets = get_args(KernelSet)[: get_args(KernelSet).index(kernels) + 1]
        self._chosen: dict[Op, Implementation] = {}
        self._failures: dict[Op, list[str]] = {}
        # Of the routed experts' rows.
        self.expert_shares: tuple[float, ...] = ()
        # What each chosen implementation took alone.
        self.alone_ns: dict[Op, float] = {}
        # What fell back, and why.
        self.notes: list[str] = []
        for kind, name in self.use.items():
            if kind not in DIMENSIONS:
                raise InputError(f"--use: '{kind}' is not an op; {suggest(kind, DIMENSIONS)}")
            if name not in IMPLEMENTATIONS[kind]:
                raise InputError(
                    f"--use: {kind} has no implementation '{name}'; {suggest(name, IMPLEMENTATIONS[kind])}"
                )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _can_run(self, op: Op) -> bool:
        """Chooses for `op`, if anything can run it."""
        if op not in self._failures:
            known = IMPLEMENTATIONS[op.kind]
            in_sets = [implementation for implementation in known.values() if implementation.kernels in self._sets]
            allowed = [known[self.use[op.kind]]] if op.kind in self.use else in_sets
            trial = try_op(self.gpu, op, allowed, self.expert_shares)
            if trial.time_ns:
                self.alone_ns[op], name = min((time_ns, name) for name, time_ns in trial.time_ns.items())
                self._chosen[op] = known[name]
            self._failures[op] = [f"{op.kind} cannot use '{name}': {reason}" for name, reason in trial.failures.items()]
            for failure in self._failures[op]:
                self.note(failure)
        return op in self._chosen

    def choose(self, op: Op) -> Implementation:
        if not self._can_run(op):
            raise InputError(f"nothing can run {op}: " + ("; ".join(self._failures[op]) or "drop --use"))
        return self._chosen[op]

    def _with_block_scales(self, block: Block) -> Block:
        """All of a layer's ops or none, since each product must get the scales that it expects."""
        scaled = tuple(with_block_scales(block.items))
        ops = [op for _, op in scaled if isinstance(op, Op) and op.precision == "fp8-block"]
        if missing := next((op for op in ops if not self._can_run(op)), None):
            self.note(f"no allowed {missing.kind} takes block scales, so FP8 has one scale for each tensor")
        return block if missing else block._replace(items=scaled)

    def _may_fuse(self, kinds: Collection[str], op: Op, parts: Sequence[Op]) -> bool:
        if op.kind in self.use:
            return True
        if any(part.kind in self.use for part in parts):
            return False
        if op.kind in MEGAKERNEL_KINDS:
            return op.kind in kinds and self._can_run(op)
        # Prefill's ops are long enough to be judged alone, and in a layer the clock's drift would hide the gain.
        return all(map(self._can_run, (op, *parts))) and self.alone_ns[op] < sum(self.alone_ns[p] for p in parts)

    def _fastest_form(self, shard: Shard, block: Block) -> Block:
        """Forms are timed as a few layers, since ops that are timed alone hide what it costs to change kernels."""
        subsets = (kinds for count in range(3) for kinds in combinations(MEGAKERNEL_KINDS, count))
        forms = list(dict.fromkeys(fuse(shard, block, partial(self._may_fuse, kinds)) for kinds in subsets))
        if len(forms) == 1:
            return forms[0]
        return min(forms, key=lambda form: Step([form._replace(repeat=_TRIAL_LAYERS)], self).time_ns(_TRIAL_S))

    def scale(self, shard: Shard, block: Block) -> Block:
        return self._with_block_scales(block) if shard.model.block_scales else block

    def fuse(self, shard: Shard, blocks: Iterable[Block]) -> list[Block]:
        """With the model's scales, and one op in place of a run of them wherever that makes the layer faster."""
        return [self._fastest_form(shard, self.scale(shard, block)) for block in blocks]


class Step:
    def __init__(self, blocks: list[Block], chooser: Chooser) -> None:
        self.gpu = gpu = chooser.gpu
        self._calls: list[tuple[Place, Implementation, Operands]] = []
        for number, block in enumerate(blocks):
            ops = {(number, index): op for index, (_, op) in enumerate(block.items) if isinstance(op, Op)}
            chosen = {place: chooser.choose(op) for place, op in ops.items()}
            first = {place: make_operands(op, gpu.device, chooser.expert_shares) for place, op in ops.items()}
            # Layers take turns on enough sets of weights that none is still in L2 when its turn comes again.
            sets = ceil(8 * gpu.cache_bytes / max(1, sum(map(weight_bytes, first.values()))))
            layers = [first]
            for _ in range(min(block.repeat, sets) - 1):
                layers.append({place: with_own_weights(operands) for place, operands in first.items()})
            for _, layer in zip(range(block.repeat), cycle(layers)):
                self._calls += [(place, chosen[place], operands) for place, operands in layer.items()]
        self._launches = list(self._connect())

    def _connect(self) -> Iterator[_Launch]:
        """Runs the step once. An op will work on the latest output of its size, where there is one."""
        recent: deque[torch.Tensor] = deque(maxlen=_RECENT)
        for _, implementation, (x, *others) in self._calls:
            sizes = [(out.numel(), out.dtype) if out.is_contiguous() else None for out in recent]
            source = sizes.index((x.numel(), x.dtype)) if (x.numel(), x.dtype) in sizes else None
            shape = None if source is None or recent[source].shape == x.shape else x.shape
            yield _Launch(implementation.run, x, others, source, shape)
            result = implementation.run(x, *others)
            recent.appendleft(_first(result))

    def run(self, after_each: Run | None = None) -> None:
        """In eager mode this loop's own time counts as the host's, so all searching is done beforehand."""
        recent: deque[torch.Tensor] = deque(maxlen=_RECENT)
        for run, x, others, source, shape in self._launches:
            if source is not None:
                x = recent[source] if shape is None else recent[source].view(shape)
            result = run(x, *others)
            recent.appendleft(_first(result))
            if after_each:
                after_each()

    def time_ns(self, seconds: float, graph: bool = True) -> float:
        return self.gpu.steady_time_ns(self.gpu.graph(self.run) if graph else self.run, seconds)

    def op_times(self, seconds: float, graph: bool) -> dict[Place, OpTime]:
        """Each op's mean over the layers. The step is timed whole, and the ops' own times only divide that."""
        total_ns, graph_ns = self.time_ns(seconds, graph), None if graph else self.time_ns(seconds)
        laps_ns = _without_stamps(self.gpu.lap_times_ns(self.run), graph_ns or total_ns)
        waits_ns = [0.0] * len(laps_ns)
        if not graph:
            # The GPU waits for an op that takes the host longer to launch than itself to run.
            waits_ns = [max(0, host - lap) for host, lap in zip(self.gpu.host_times_ns(self.run), laps_ns, strict=True)]
        busy_ns = min(total_ns, graph_ns) if graph_ns and any(waits_ns) else total_ns
        busy_scale, idle_scale = busy_ns / sum(laps_ns), (total_ns - busy_ns) / (sum(waits_ns) or 1)
        samples: dict[Place, list[tuple[float, float]]] = defaultdict(list)
        for (place, _, _), lap_ns, wait_ns in zip(self._calls, laps_ns, waits_ns, strict=True):
            samples[place].append((lap_ns * busy_scale, wait_ns * idle_scale))
        return {place: OpTime(*map(fmean, zip(*times, strict=True))) for place, times in samples.items()}
