"""The workload file of `kind: serving`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fabricsim.spec import presets
from fabricsim.spec.algorithm import RequestedAlgorithm
from fabricsim.spec.base import KeyProblem, Spec
from fabricsim.spec.errors import suggest
from fabricsim.spec.experts import ExpertSettings
from fabricsim.spec.library import Library
from fabricsim.spec.link import Delay
from fabricsim.spec.offload import Offload
from fabricsim.spec.ranks import Ranks
from fabricsim.spec.strategy import MAX_CALLS, MAX_TOKENS, Strategy, Tokens, most_calls, nested
from fabricsim.spec.units import Count, Index, Number, Probability, Size, Time, parse_quantity

MAX_REQUESTS = 5_000_000

_PER_HOUR = {"/s": 3600, "/min": 60, "/h": 1}


def parse_per_s(value: object) -> float:
    try:
        per_s = float(parse_quantity(value, _PER_HOUR, "20 /s")) / 3600
    except ValueError:
        per_s = 0
    if per_s < 1e-4:
        raise ValueError(f"'{value}' is not a rate of requests; write one such as '20/s', '90/min' or '5/h'")
    return per_s


Format = Literal["bf16", "fp8", "fp4"]


class Precisions(Spec):
    # `fp4` is the model's own kind of FP4, and `auto` is as the checkpoint has them.
    weights: Literal[Format, "nvfp4", "mxfp4", "int4", "auto"] = "bf16"
    # By default as the weights, but no narrower than fp8. `auto` is bf16 unless the checkpoint asks for less.
    cache: Literal[Format, "auto"] | None = None
    # Tokens sent to experts. Sums always travel as bf16.
    traffic: Format | None = None


# The keys of an engine that may differ by accelerator, and the keys that say how.
_BY_ACCELERATOR = {
    "step_tokens": "step_tokens_on",
    "graph_tokens": "graph_tokens_on",
    "collective_gap_ps": "collective_gap_on",
}


class Engine(Spec):
    """A serving framework: how it batches, and what its host costs. Its file may also name a `library`."""

    name: str = "custom"
    # The framework whose kernels it runs, as operator tables name it. By default, the fastest that are known.
    operators: str | None = None
    # The last release that it stands for, if not the newest, and until when that was used. `validate` chooses by them.
    last_version: str | None = Field(default=None, pattern=r"^\d+(\.\d+)*$")
    last_month: str | None = Field(default=None, pattern=r"^\d{4}-\d\d$")
    # Limits of one step on one data-parallel rank.
    step_tokens: Tokens = 8192
    sequences: Count = Field(default=1024, le=2**16)
    # Another `step_tokens` on accelerators that are like these presets.
    step_tokens_on: dict[str, Tokens] = Field(default_factory=dict, max_length=64)
    # `step_tokens` is for all of a replica's data-parallel ranks together.
    divide_step_tokens: bool = False
    chunked_prefill: bool = True
    # False: decoding pauses while any prompt is prefilled.
    mixed_steps: bool = True
    # The next step is planned while one runs, so a call that arrives meanwhile misses it.
    schedule_ahead: bool = False
    # Admit a request only when its whole output fits, so that none is ever preempted.
    reserve_output: bool = False
    prefix_cache: bool = True
    # When a prefill pool sends a cache: after the whole prompt, after each step's chunk of it, or after each layer.
    cache_transfer: Literal["whole", "chunk", "layer"] = "whole"
    block_tokens: Count = Field(default=16, le=4096)
    # Of the GPU's memory, for weights, activations and cache.
    memory_share: Probability = Field(default=0.9, gt=0)
    # False: every step is launched kernel by kernel.
    graphs: bool = True
    # A step with prefill runs from a graph up to this many tokens on a rank.
    graph_tokens: Index = 512
    # The same on accelerators that are like these presets.
    graph_tokens_on: dict[str, Index] = Field(default_factory=dict, max_length=64)
    # The batches that have graphs, going on in steps of the last difference, up to `graph_sequences` on a rank.
    graph_sizes: tuple[Tokens, ...] = Field(default=(1,), min_length=1, max_length=4096)
    graph_sequences: Count | None = None
    # False: a batch of another size is launched kernel by kernel.
    pad_to_graph: bool = True
    # In a graph, every data-parallel rank runs as many tokens as the fullest.
    pad_ranks: bool = False
    step_time_ps: Delay = 0
    sequence_time_ps: Delay = 0
    # In each step, for the hosts of data-parallel ranks to agree on its sizes.
    rank_sync_time_ps: Delay = 0
    # For each kernel: the gap before it, and the small kernels that a framework adds.
    kernel_gap_ps: Delay = 0
    # For each all-reduce, dispatch and combine of a layer: the small kernels around it that were not yet fused into it.
    collective_gap_ps: Delay = 0
    collective_gap_on: dict[str, Delay] = Field(default_factory=dict, max_length=64)
    # To launch one kernel outside a graph. The GPU works meanwhile, so only the excess shows.
    launch_time_ps: Delay = 0
    # From a call's arrival to the scheduler: for HTTP, and to tokenise each token of its context.
    request_time_ps: Delay = 0
    token_time_ps: Delay = 0
    # The framework's kernel times over the calibration's: on prompts, and of experts whose weights the GPU must unpack.
    prefill_factor: Number = Field(default=1.0, ge=0.1, le=10)
    unpack_factor: Number = Field(default=1.0, ge=0.1, le=10)
    # Of the GPU, held by a collective while kernels run beside it.
    collective_share: Probability = Field(default=0.0, le=0.9)
    # A step is split in two only if every rank has this many tokens: a rank that decodes, and one with prompts.
    micro_batch_decode_tokens: Index = 0
    micro_batch_prefill_tokens: Index = 0
    # Shared experts run while the dispatch is under way, and not before it.
    overlap_shared_experts: bool = True
    # Where there is no dispatch, they run beside the routed experts in a graph of up to this many tokens.
    side_stream_tokens: Index = 0
    # Up to this many GPUs of one server, experts get tokens by an all-gather and return them by a reduce-scatter.
    all_gather_gpus: Index = 0
    # The largest all-reduce that takes in the norm after it, on 2, 4, 8... GPUs.
    fused_norm_bytes: tuple[Size, ...] = Field(default=(), max_length=16)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if list(self.graph_sizes) != sorted(set(self.graph_sizes)):
            raise KeyProblem("graph_sizes", "must rise, as in [1, 2, 4, 8, 16]")
        for key in _BY_ACCELERATOR.values():
            if unknown := getattr(self, key).keys() - set(known := presets.preset_names("accelerator")):
                raise KeyProblem(key, f"'{min(unknown)}' is not an accelerator; {suggest(min(unknown), known)}")
        return self

    def on(self, like: str, host_gpus: int | None = None) -> Self:
        """As it runs on an accelerator that is like this preset, in servers of so many."""
        own = {name: values[like] for name, key in _BY_ACCELERATOR.items() if like in (values := getattr(self, key))}
        own["all_gather_gpus"] = min(self.all_gather_gpus, host_gpus or self.all_gather_gpus)
        return self.model_copy(update=own)

    def rank_step_tokens(self, dp: int) -> int:
        return max(1, self.step_tokens // dp) if self.divide_step_tokens else self.step_tokens


class Pool(Spec):
    """Identical replicas. Each has max(tp, ep) x pp GPUs; with ep above tp, attention is data-parallel."""

    tp: Count = Field(default=1, le=8192)
    pp: Count = Field(default=1, le=1024)
    ep: Count = Field(default=1, le=8192)
    replicas: Count = Field(default=1, le=8192)
    # With 2, one half of the batch computes while the other communicates.
    micro_batches: Count = Field(default=1, le=2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if max(self.tp, self.ep) % min(self.tp, self.ep):
            raise KeyProblem("ep", f"one of tp ({self.tp}) and ep ({self.ep}) must divide the other")
        return self

    @property
    def stage_gpus(self) -> int:
        return max(self.tp, self.ep)

    @property
    def dp(self) -> int:
        """Data-parallel attention ranks of a replica."""
        return self.stage_gpus // self.tp

    @property
    def replica_gpus(self) -> int:
        return self.stage_gpus * self.pp

    @property
    def gpus(self) -> int:
        return self.replica_gpus * self.replicas


class Lengths(Spec):
    """`{mean}` is fixed, `{min, max}` uniform, and `{mean, cv}` log-normal, clipped to `min` and `max`."""

    mean: Tokens | None = None
    cv: Number = Field(default=0.0, le=10)
    min: Tokens = 1
    max: Tokens | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mean is None and (self.max is None or self.cv):
            raise KeyProblem("mean", "missing; give a number, {min: 512, max: 1024} or {mean: 1024, cv: 0.5}")
        if not self.min <= (self.mean or self.min) <= (self.max or MAX_TOKENS):
            raise KeyProblem("min", "min, mean and max must be in that order")
        return self


class Requests(Spec):
    count: Count | None = Field(default=None, le=MAX_REQUESTS)
    prompt_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    # The start of every prompt, such as a system prompt.
    shared_tokens: Index = Field(default=0, le=MAX_TOKENS)
    file: Path | None = None
    # What the file leaves open: its own title for any of ours, the tokens that one of its `hash_ids` names, and
    # whether a turn's length has the conversation so far included, or is added to it.
    columns: dict[str, str] = Field(default_factory=dict, max_length=64)
    block_tokens: Count | None = Field(default=None, le=MAX_TOKENS)
    history: Literal["included", "added"] | None = None
    # A closed loop: this many users, each asking again when answered.
    concurrency: Count | None = None
    rate: Annotated[float, BeforeValidator(parse_per_s)] | None = None
    # Deviation over mean of the gaps between arrivals: 0 is steady, 1 Poisson, more is bursty.
    burstiness: Number = Field(default=1.0, le=30)
    rate_scale: Number = Field(default=1.0, ge=1e-3, le=1e9)
    # The first requests, which run but are left out of the latency figures.
    warmup: Index = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("prompt_tokens", "output_tokens") if self.file else ():
            if getattr(self, key) is not None:
                raise KeyProblem(key, "the `file` gives the lengths; remove one of the two")
        for key in () if self.file else ("count", "prompt_tokens", "output_tokens"):
            if getattr(self, key) is None:
                raise KeyProblem(key, "missing; add this key, or a `file` of requests")
        for key in () if self.file else ("columns", "block_tokens", "history"):
            if getattr(self, key):
                raise KeyProblem(key, "goes with a `file` of requests; add one, or remove this")
        if self.concurrency and self.rate:
            raise KeyProblem("rate", "give `concurrency` or `rate`, not both")
        return self


class Stragglers(Spec):
    # Deviation over mean of a GPU's time between two collectives.
    jitter: Number = Field(default=0.0, le=1)
    gpus: tuple[Index, ...] = ()
    slowdown: Number = Field(default=1.2, ge=1, le=100)


class Targets(Spec):
    """A request counts towards goodput if it meets all that are given."""

    ttft_ps: Time | None = None
    tpot_ps: Time | None = None
    latency_ps: Time | None = None
    # The longest gap between two of its outputs.
    itl_ps: Time | None = None


class Serving(ExpertSettings):
    name: str
    kind: Literal["serving"]
    model: Path
    precision: Precisions = Field(default_factory=Precisions)
    kernels: Literal["unfused", "fused", "megakernel"] = "fused"
    # Kernel times; by default, the shipped ones of the preset that the accelerator is like.
    calibration: Path | None = None
    engine: Engine
    library: Library
    algorithm: RequestedAlgorithm = "auto"
    parallel: Pool = Field(default_factory=Pool)
    # A pool that only prefills; `parallel` then only decodes.
    prefill: Pool | None = None
    # What KV caches cross. `auto` is the scale-up fabric inside a domain, and the scale-out network between two.
    cache_network: Literal["auto", "scale-up", "scale-out"] = "auto"
    offload: Offload | None = None
    router: Literal["least-loaded", "round-robin", "prefix"] = "least-loaded"
    requests: Requests
    strategy: Strategy | None = None
    # `tile`: a collective and the kernels around it run chunk by chunk.
    overlap: Literal["none", "tile"] = "none"
    stragglers: Stragglers = Field(default_factory=Stragglers)
    targets: Targets = Field(default_factory=Targets)
    # How long a replica is out after it loses a GPU or data. By default for good, or 90 s under `failures`.
    restart_ps: Time | None = None
    # How often a request that was under way on it goes on elsewhere, before it fails.
    retries: Index = Field(default=0, le=1000)
    # Whether idle GPUs take the place of those that it has lost.
    spares: bool = True
    # The GPUs whose ops go into the `ops` table.
    timeline_ranks: Ranks | None = None

    @property
    def store_ports(self) -> int:
        return self.offload.ports or self.parallel.tp if self.offload and self.offload.to == "store" else 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (calls := most_calls(self.strategy)) > MAX_CALLS:
            raise KeyProblem(
                "strategy", f"can make {calls:,} calls a request, past the limit of {MAX_CALLS:,}; shrink it"
            )
        for key, pool in (("parallel", self.parallel), ("prefill", self.prefill)):
            if pool and pool.micro_batches > 1 and self.overlap == "tile":
                raise KeyProblem("overlap", f"tiles take the place of micro-batches; set {key}.micro_batches to 1")
        seen: set[str] = set()
        for key, strategy in nested(self.strategy):
            if strategy.kind in seen & {"speculative", "test-time-training"}:
                raise KeyProblem(f"{key}.kind", f"'{strategy.kind}' cannot be inside itself; keep one")
            seen.add(strategy.kind)
            if strategy.kind == "test-time-training" and self.parallel.replicas % strategy.replicas:
                raise KeyProblem(f"{key}.replicas", f"must divide parallel.replicas, {self.parallel.replicas}")
        return self
