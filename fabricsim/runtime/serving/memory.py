"""What each GPU of a pool holds, how much room that leaves for the cache, and which layouts fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, gcd
from pathlib import Path
from typing import get_args

from fabricsim.compute.kernel_times import KernelTimes
from fabricsim.compute.model import Model, load_model
from fabricsim.compute.ops import Fp4Format
from fabricsim.compute.shard import Shard
from fabricsim.runtime.serving.paging import Paging, common_paging
from fabricsim.runtime.serving.requests import RequestLoad
from fabricsim.spec.base import KeyProblem
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.serving import Format, Pool, Serving
from fabricsim.spec.strategy import BestOfN, Speculative, Training, nested

# BF16 weight and gradient; FP32 master copy and Adam's two moments.
TRAINING_BYTES_PER_PARAMETER = 16


@dataclass(frozen=True)
class Trained:
    """The parameters that one GPU trains, by who else holds them."""

    # Every GPU of the stage.
    common: int
    # The same place in each data-parallel rank.
    sharded: int
    # Only the same place in other replicas.
    experts: int

    @property
    def parameters(self) -> int:
        return self.common + self.sharded + self.experts


def trained(shard: Shard, training: Training) -> Trained:
    model, layers = shard.model, ceil(shard.model.layers / shard.pp)
    if training.weights == "all":
        whole = Shard(model, shard.tp, shard.pp, shard.ep)
        routed = sum(count for kind, count in whole.stages[-1].items() if kind.experts)
        experts = routed * whole.experts * whole.expert_parameters
        return Trained(0, whole.weight_bytes(shard.pp - 1) // 2 - experts, experts)
    # Two thin factors for each attention and dense MLP matrix. The one on the hidden side is not split.
    matrices, columns = 4, 2 * (shard.heads + shard.kv_heads) * model.head_size
    if not model.experts:
        matrices, columns = matrices + model.mlp_matrices, columns + model.mlp_matrices * shard.width
    return Trained(layers * training.rank * matrices * model.hidden, layers * training.rank * columns, 0)


@dataclass(frozen=True)
class Footprint:
    """One pool's models as sharded, and the memory of its fullest GPU."""

    shard: Shard
    draft: Shard | None
    verifiers: dict[Model, Shard]
    paging: Paging
    parts_bytes: dict[str, int]
    usable_bytes: int
    block_bytes: int

    @property
    def blocks(self) -> int:
        """Of each data-parallel rank."""
        return (self.usable_bytes - sum(self.parts_bytes.values())) // self.block_bytes

    @property
    def cached(self) -> list[Shard]:
        """The models that keep a request's context."""
        return [self.shard, self.draft] if self.draft else [self.shard]

    def holds(self, tokens: int) -> bool:
        return self.paging.blocks(tokens) <= self.blocks

    def shortfall(self, tokens: int) -> str:
        kept = "state and cache" if self.paging.state_blocks else "cache"
        parts = self.parts_bytes | {f"{kept} for {tokens:,} tokens": self.paging.blocks(tokens) * self.block_bytes}
        terms = " + ".join(f"{name} {size / 1e9:.2f} GB" for name, size in parts.items())
        return f"{terms} = {sum(parts.values()) / 1e9:.2f} GB a GPU, of {self.usable_bytes / 1e9:.2f} GB usable"


class Tenants:
    """The models of a workload, and whatever else takes memory."""

    def __init__(self, scenario: Scenario, workload: Serving, load: RequestLoad) -> None:
        self.scenario, self.workload = scenario, workload
        # Those that the job may use, in the order of its ranks.
        self.gpus = tuple(range(scenario.topology.gpus))
        # Of each pool's models, kept for a job that starts again.
        self.kernel_times: dict[tuple[str, Shard], KernelTimes] = {}
        self.model = self._load(workload.model)
        strategies = [strategy for _, strategy in nested(workload.strategy)]
        self.speculation = next((each for each in strategies if isinstance(each, Speculative)), None)
        self.training = next((each for each in strategies if isinstance(each, Training)), None)
        self.draft = None
        if self.speculation:
            path = self.speculation.draft_model
            self.draft = self._load(path) if path else self.model.draft()
        paths = [each.verifier_model for each in strategies if isinstance(each, BestOfN) and each.verifier_model]
        self.verifiers = {path: self._load(path) for path in paths}
        self.longest_prompt = max(request.prompt_tokens for request in load.requests)
        lengths = [request.prompt_tokens + request.answer_tokens for request in load.requests]
        self.shortest_tokens, self.longest_tokens = min(lengths), max(lengths)

    def _load(self, path: Path) -> Model:
        model, weights = load_model(path), self.workload.precision.weights
        return model.model_copy(update={"fp4": weights}) if weights in get_args(Fp4Format) else model

    def _shard(self, model: Model, tp: int, pp: int, ep: int) -> Shard:
        precision = self.workload.precision
        weights = model.checkpoint.weights if precision.weights == "auto" else precision.weights
        narrow: Format = "bf16" if weights == "bf16" else "fp8"
        cache = precision.cache or ("auto" if precision.weights == "auto" else narrow)
        formats: tuple[Format, Format, Format] = (
            weights if weights in ("bf16", "fp8") else "fp4",
            model.checkpoint.cache if cache == "auto" else cache,
            precision.traffic or narrow,
        )
        spare = (
            self.workload.spare_slots(model.experts.count, ep) if model.experts and self.shares_experts(model) else 0
        )
        return Shard(model, tp, pp, ep, *formats, spare)

    def shares_experts(self, model: Model) -> bool:
        """Whether the workload's expert load and spare slots are this model's too."""
        return bool(model.experts and self.model.experts and model.experts.count == self.model.experts.count)

    def _beside(self, model: Model, pool: Pool) -> Shard:
        """A second model lives on the last stage's GPUs."""
        if model.experts:
            return self._shard(model, pool.tp, 1, pool.ep)
        return self._shard(model, gcd(pool.tp, *model.head_counts), 1, 1)

    def footprint(self, pool: Pool, decodes: bool = True) -> Footprint:
        """Raises KeyProblem if the model cannot be split that way."""
        model, engine = self.model, self.workload.engine
        shard = self._shard(model, pool.tp, pool.pp, pool.ep)
        # A prefill pool also fills the draft's cache.
        draft = self._beside(self.draft, pool) if self.draft else None
        if draft and self.speculation and not self.speculation.draft_model:
            draft = replace(draft, predicts_ahead=True)
        verifiers = {each: self._beside(each, pool) for each in self.verifiers.values() if decodes}
        usable_bytes = int(self.scenario.topology.accelerator.memory_bytes * engine.memory_share)
        # A few BF16 copies of the residual stream, and the widest MLP's three intermediates.
        routed = min(model.experts.top_k, shard.experts) * shard.expert_width if model.experts else 0
        width = max(shard.width, routed, *(kind.width for kinds in shard.stages for kind in kinds))
        residuals = 4 * model.hidden + shard.handover_bytes(1, pool.pp - 1)
        # Any draft token may be the last to stand, so each has a state of its own.
        states = 1 + (self.speculation.draft_tokens if self.speculation and decodes else 0)
        stages, pagings = [], []
        for stage in range(pool.pp):
            parts = {"weights": shard.weight_bytes(stage)}
            parts["activations"] = 2 * engine.rank_step_tokens(shard.dp) * (residuals + 3 * width)
            kept = shard.kept[stage]
            if stage == pool.pp - 1:
                if draft:
                    parts["draft model"], kept = draft.weight_bytes(), kept + draft.kept[0]
                    if draft.predicts_ahead and stage and not model.tied_embeddings:
                        # The embeddings that it would borrow are on the first stage.
                        parts["draft model"] += 2 * draft.vocabulary * model.hidden
                if verifiers:
                    parts["verifier"] = sum(each.weight_bytes() for each in verifiers.values())
            if self.training and decodes:
                parts["training"] = self._training_bytes(shard, self.training)
            stages.append(parts)
            pagings.append(Paging.in_bytes(engine.block_tokens, kept, states))
        rooms_bytes = [usable_bytes - sum(parts.values()) for parts in stages]
        fullest, paging, block_bytes = common_paging(pagings, rooms_bytes, self.longest_tokens)
        return Footprint(shard, draft, verifiers, paging, stages[fullest], usable_bytes, block_bytes)

    def _training_bytes(self, shard: Shard, training: Training) -> int:
        """Only each layer's input is kept; the backward pass computes the rest again."""
        tokens = ceil((training.tokens or self.longest_prompt) / training.replicas / shard.dp)
        kept_bytes = 2 * tokens * self.model.hidden * ceil(self.model.layers / shard.pp)
        return training.slots * trained(shard, training).parameters * TRAINING_BYTES_PER_PARAMETER + kept_bytes

    def layouts(self, gpus: int, decodes: bool = True) -> Iterator[Pool]:
        """Single replicas, of powers of two up to `gpus`, that hold the longest request. The smallest come first."""
        powers = [2**power for power in range(gpus.bit_length())]
        for size in powers:
            for pp in (pp for pp in powers if pp <= size):
                stage = size // pp
                splits = [(stage, 1)]
                if self.model.experts and 1 < stage <= self.model.experts.count:
                    splits += [(tp, stage) for tp in reversed(powers) if tp <= stage]
                for pool in (Pool(tp=tp, pp=pp, ep=ep) for tp, ep in splits):
                    try:
                        if self.footprint(pool, decodes).holds(self.longest_tokens):
                            yield pool
                    except KeyProblem:
                        continue

    def checked_footprint(self, key: str, pool: Pool) -> Footprint:
        """Refuses a layout on which no request could run."""
        error, gpus = self.scenario.workload_document.error, self.scenario.topology.gpus
        try:
            footprint = self.footprint(pool, decodes=key == "parallel")
        except KeyProblem as problem:
            raise error(f"{key}.{problem.key}", str(problem)) from None
        if footprint.holds(self.shortest_tokens):
            return footprint
        fix = "no layout fits, so shorten the requests or lower `precision`"
        if fit := next(self.layouts(max(gpus, 1024), decodes=key == "parallel"), None):
            fix = f"{{tp: {fit.tp}, pp: {fit.pp}, ep: {fit.ep}}} would fit"
            if fit.gpus > gpus:
                fix += f", on {fit.gpus} GPUs"
        if pool.ep > 1 and self.workload.redundant_experts not in (0, "auto"):
            fix += "; or lower `redundant_experts`, whose weights count too"
        raise error(key, f"does not fit in memory: {footprint.shortfall(self.shortest_tokens)}; {fix}")


def layouts_that_fit(scenario: Scenario) -> list[dict[str, int]]:
    """Values for `parallel` whose memory holds the longest request, each with as many replicas as there is room for."""
    workload = scenario.workload
    if not isinstance(workload, Serving):
        raise scenario.workload_document.error("kind", "only `serving` has parallel layouts")
    gpus = max(0, scenario.topology.gpus - (workload.prefill.gpus if workload.prefill else 0))
    tenants = Tenants(scenario, workload, RequestLoad(workload.requests, scenario.workload_document, seed=0))
    return [{"tp": p.tp, "pp": p.pp, "ep": p.ep, "replicas": gpus // p.gpus} for p in tenants.layouts(gpus)]
