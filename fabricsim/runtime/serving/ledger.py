"""Where the GPUs' time went, and what they sent."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.compute.batch import Step, StepBlocks
from fabricsim.compute.step_program import StepBuilder
from fabricsim.network.interface import Network, Usage, arrive_together
from fabricsim.program.breakdown import Timeline
from fabricsim.program.program import HOST, Kernel, Program
from fabricsim.program.runner import Run
from fabricsim.results.histogram import Histogram
from fabricsim.runtime.audit import Sampled
from fabricsim.runtime.serving.gaps import Gaps, StageRun
from fabricsim.runtime.serving.progress import Progress
from fabricsim.runtime.serving.step_samples import StepSamples
from fabricsim.spec.serving import Serving
from fabricsim.spec.units import PS_PER_S

MAX_TIMELINE_ROWS, MAX_OP_ROWS = 20_000, 100_000
# Of a step's time. The rest is the last kernels, which follow the last launch.
_LAUNCH_BOUND_SHARE = 0.85


class Span(NamedTuple):
    """A run of like steps on one pipeline stage."""

    stream: str
    kind: str
    steps: int
    # Of each step, on its fullest rank. The routed experts' time, on each layer's busiest GPU, is part of the compute.
    sequences: int
    prefill_tokens: int
    kernels: int
    compute_ps: float
    experts_ps: float
    host_ps: float
    start_ps: int
    end_ps: int


def _is_launch_bound(built: StepBlocks, run: Run) -> bool:
    launches_ps = sum(
        block.repeat * float(np.max(op.time_ps))
        for block in built.blocks
        for op in block.ops
        if isinstance(op, Kernel) and op.stream == HOST
    )
    return launches_ps > _LAUNCH_BOUND_SHARE * int(run.ends_ps[0] - run.start_ps)


class Ledger:
    """Times are summed over GPUs."""

    def __init__(self, env: simpy.Environment, network: Network, workload: Serving, progress: Progress) -> None:
        self.env, self.network, self.progress = env, network, progress
        self.parts_ps = dict.fromkeys(("compute", "library", "wire", "host"), 0.0)
        self.steps = self.end_ps = 0
        # Steps with prompts, counted for each stage, and those in which the GPU waited for kernels to be launched.
        self.prefill_steps = self.launch_bound_steps = 0
        # The time of steps that one rank kept from being split into micro-batches.
        self.vetoed_ps = 0
        # Verify steps, counted for each sequence, and the draft tokens that stood.
        self.verified = self.accepted = 0
        # By name, GPUs, bytes for each GPU and traffic class.
        self.operations = Counter[tuple[str, int, int, str]]()
        # One of each name and number of GPUs.
        self.examples: dict[tuple[str, int], Operation] = {}
        self.gaps, self.imbalance = Gaps(), Histogram()
        self.timeline: list[Span] = []
        # Of the chosen GPUs: each step's ops, with the GPU and the step's start.
        self.ops: list[tuple[int, int, Timeline]] = []
        self._chosen, self._op_rows = list(dict.fromkeys(workload.timeline_ranks or ())), 0
        # The start of the first step that did not fit.
        self.ops_cut_ps: int | None = None
        # For the audit, of each kind of step: how many there were, and one from the later half of the run.
        self._kinds, self.samples = Counter[str](), dict[str, Sampled]()
        # By pool, whose name starts that of each track.
        self.typical = defaultdict[str, StepSamples](StepSamples)

    def start(self, operation: Operation) -> simpy.Event:
        """A transfer outside any step."""
        self.operations[operation.name, len(operation.gpus), operation.size_bytes, operation.traffic_class] += 1
        return arrive_together(self.env, self.network.open(operation, Usage(exact=False)), len(operation.gpus))

    def record(
        self,
        track: str,
        kind: str,
        builder: StepBuilder,
        stage: int,
        step: Step | None,
        built: StepBlocks,
        program: Program,
        run: Run,
    ) -> StageRun:
        steps, self.end_ps = len(run.ends_ps), int(run.ends_ps[-1])
        for part, time_ps in run.parts_ps.items():
            self.parts_ps[part] += program.ranks * time_ps
        self._count(program, steps)
        for ratios in built.imbalance if kind in ("decode", "mixed", "prefill") else ():
            self.imbalance.add(ratios[:steps].ravel(), 1)
        if kind in ("decode", "mixed", "prefill"):
            self.typical[track.partition(" ")[0]].add(program, builder.stages, self.end_ps - run.start_ps)
        if built.vetoed:
            self.vetoed_ps += program.ranks * (self.end_ps - run.start_ps)
        sequences = prefill_tokens = 0
        if step:
            sequences, prefill_tokens = int(step.sequences.max()), int((step.tokens - step.decode_tokens).max())
        if prefill_tokens:
            self.prefill_steps += 1
            self.launch_bound_steps += _is_launch_bound(built, run)
        host_ps, experts_ps = run.parts_ps["host"] / steps, built.experts_ps[:steps]
        kernels_ps = built.own_ps[:steps] + experts_ps
        if len(self.timeline) < MAX_TIMELINE_ROWS:
            times_ps = kernels_ps.sum() / steps, experts_ps.sum() / steps, host_ps, run.start_ps, self.end_ps
            self.timeline.append(Span(track, kind, steps, sequences, prefill_tokens, built.kernels, *times_ps))
        self._keep_ops(builder.stages[stage], run)
        self._kinds[kind] += 1
        if self._kinds[kind].bit_count() == 1:
            self.samples[kind] = Sampled(f"{kind} step", program, run.start_ps)
        self.progress.show(self.end_ps / PS_PER_S)
        times = kernels_ps + host_ps, built.hot_ps[:steps], built.straggler_ps[:steps], run.frame_errors
        found = StageRun(kind, run.start_ps, run.ends_ps, *times, run.contention_ps, builder, stage, step)
        self.gaps.note(found)
        return found

    def _count(self, program: Program, steps: int) -> None:
        for op, repeats in program.collectives:
            for each in op.operations:
                self.examples[each.name, len(each.gpus)] = each
                size_bytes = round(each.rough_bytes / len(each.gpus)) if each.bytes_between else each.size_bytes
                if each.routing and op.tokens is not None:
                    size_bytes = round(size_bytes * each.routing.top_k * int(op.tokens.sum()) / len(op.tokens))
                self.operations[each.name, len(each.gpus), size_bytes, each.traffic_class] += repeats * steps

    def _keep_ops(self, gpus: tuple[int, ...], run: Run) -> None:
        if not (chosen := [gpu for gpu in self._chosen if gpu in gpus]):
            return
        for draw, start_ps in enumerate([run.start_ps, *run.ends_ps[:-1].tolist()]):
            if self._op_rows >= MAX_OP_ROWS:
                self.ops_cut_ps = min(start_ps, self.ops_cut_ps or start_ps)
                return
            for gpu in chosen:
                self.ops.append((gpu, start_ps, run.schedule.timeline(gpus.index(gpu), draw)))
                self._op_rows += len(self.ops[-1][2].ops)
