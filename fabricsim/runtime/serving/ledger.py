"""Where the GPUs' time went, and what they sent."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.compute.attention.base import new_tokens_of
from fabricsim.compute.batch import Step, StepBlocks
from fabricsim.compute.step_program import StepBuilder
from fabricsim.loops.kernels import EXPERTS
from fabricsim.loops.steps import split_steps
from fabricsim.network.interface import Network, Usage, arrive_together
from fabricsim.packet.native.loops import compiled
from fabricsim.program.breakdown import Timeline
from fabricsim.program.form import FilledForm
from fabricsim.program.program import Program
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
        steps, self.end_ps = len(run.ends_ps), run.ends_ps.item(-1)
        length_ps, host_ps = self.end_ps - run.start_ps, run.parts_ps["host"] / steps
        for part, time_ps in run.parts_ps.items():
            self.parts_ps[part] += program.ranks * time_ps
        self._count(built.filled, steps)
        if kind in ("decode", "mixed", "prefill"):
            for ratios in built.imbalance:
                self.imbalance.add(ratios[:steps].ravel(), 1)
            self.typical[track.partition(" ")[0]].add(program, builder.stages, length_ps)
        if built.vetoed:
            self.vetoed_ps += program.ranks * length_ps
        sequences, prefill_tokens = max(step.sequences.tolist()) if step else 0, 0
        if step and step.chunks and (prefill_tokens := max(map(new_tokens_of, step.chunks.values()))):
            self.prefill_steps += 1
            self.launch_bound_steps += built.launches_ps > _LAUNCH_BOUND_SHARE * length_ps
        network_ps, totals_ps = np.empty(steps), np.empty(EXPERTS + 1)
        compiled(split_steps)(run.start_ps, run.ends_ps, built.parts_ps, host_ps, network_ps, totals_ps)
        if kind in ("decode", "mixed"):
            self.gaps.network_ps[builder, stage].add(network_ps, 1)
        if len(self.timeline) < MAX_TIMELINE_ROWS:
            own_ps, experts_ps = totals_ps.tolist()
            times_ps = (own_ps + experts_ps) / steps, experts_ps / steps, host_ps, run.start_ps, self.end_ps
            self.timeline.append(Span(track, kind, steps, sequences, prefill_tokens, built.kernels, *times_ps))
        if self._chosen:
            self._keep_ops(builder.stages[stage], run)
        self._kinds[kind] += 1
        if self._kinds[kind].bit_count() == 1:
            self.samples[kind] = Sampled(f"{kind} step", program, run.start_ps)
        self.progress.show(self.end_ps / PS_PER_S)
        times = run.start_ps, run.ends_ps, run.alone_ps, built.parts_ps, host_ps
        return StageRun(kind, *times, run.frame_errors, builder, stage, step)

    def _count(self, filled: FilledForm, steps: int) -> None:
        for traffic, repeats in zip(filled.traffic, filled.form.repeats, strict=True):
            for each in traffic.operations:
                self.examples[each.name, len(each.gpus)] = each
                size_bytes = round(each.rough_bytes / len(each.gpus)) if each.bytes_between else each.size_bytes
                if each.routing and (tokens := traffic.tokens) is not None:
                    size_bytes = round(size_bytes * each.routing.top_k * sum(tokens.tolist()) / len(tokens))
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
