"""Where the GPUs' time went, and what they sent."""

from collections import Counter
from typing import NamedTuple

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.interface import Network, Steps
from fabricsim.runtime.serving.progress import Progress
from fabricsim.runtime.serving.steps import Cost
from fabricsim.spec.serving import Pool
from fabricsim.spec.units import PS_PER_S

MAX_TIMELINE_ROWS = 20_000


class Span(NamedTuple):
    """A run of like steps on one pipeline stage."""

    stream: str
    kind: str
    steps: int
    # Of each step, on its fullest rank. The routed experts' time is part of the compute.
    sequences: int
    prefill_tokens: int
    kernels: int
    compute_ps: int
    experts_ps: int
    host_ps: int
    start_ps: int
    end_ps: int


class Ledger:
    """Times are summed over GPUs."""

    def __init__(self, env: simpy.Environment, network: Network, progress: Progress) -> None:
        self.env, self.network, self.progress = env, network, progress
        self.parts_ps = dict.fromkeys(("compute", "library", "wire", "host"), 0.0)
        # While a replica has a step under way.
        self.occupied_ps = 0
        self.steps = self.end_ps = 0
        # Steps with prompts, counted for each stage, and those in which the GPU waited for kernels to be launched.
        self.prefill_steps = self.launch_bound_steps = 0
        # Verify steps, counted for each sequence, and the draft tokens that stood.
        self.verified = self.accepted = 0
        # By name, GPUs, bytes for each GPU and traffic class.
        self.operations = Counter[tuple[str, int, int, str]]()
        # Of the tensor-parallel groups that ran beside the one that was simulated.
        self.more_payload_bytes = self.more_wire_bytes = 0
        self.timeline: list[Span] = []

    def _count(self, operation: Operation, count: int) -> None:
        routing = operation.routing
        size_bytes = operation.size_bytes * (routing.tokens * routing.top_k if routing else 1)
        self.operations[operation.name, len(operation.gpus), size_bytes, operation.traffic_class] += count

    def start(self, operation: Operation) -> simpy.Event:
        self._count(operation, 1)
        return self.network.start(operation)

    def record(self, pool: Pool, cost: Cost, host_ps: int, slowed_ps: int, steps: Steps) -> int:
        """`slowed_ps` is what collectives cost the kernels beside them. Returns the slowest GPU's kernel time."""
        ran, gpus, parts_ps = len(steps.ends_ps), pool.stage_gpus, self.parts_ps
        compute_ps = int(cost.slowest_ps[:ran].sum())
        self.prefill_steps += cost.prefill_tokens > 0
        parts_ps["compute"] += gpus * cost.busy * compute_ps
        parts_ps["library"] += gpus * (steps.library_ps + slowed_ps * ran)
        parts_ps["wire"] += gpus * steps.wire_ps
        parts_ps["host"] += gpus * host_ps * ran
        for operation, count in cost.work:
            self._count(operation, count * ran)
            if cost.groups > 1 and len(operation.gpus) <= pool.tp:
                more, each = round((cost.groups - 1) * count * ran), self.network.cost(operation)
                self._count(operation, more)
                self.more_payload_bytes += more * each.payload_bytes
                self.more_wire_bytes += more * each.wire_bytes
        return compute_ps

    def mark(self, span: Span) -> None:
        self.end_ps = span.end_ps
        self.progress.show(self.end_ps / PS_PER_S)
        if len(self.timeline) < MAX_TIMELINE_ROWS:
            self.timeline.append(span)
