"""Each topology's trade between tokens/s/GPU and tokens/s/user, over parallel layouts and loads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fabricsim.compute.model import load_model
from fabricsim.interruption import interrupted
from fabricsim.results.frontier import Design, Frontier, token_costs
from fabricsim.results.metrics import THROUGHPUT, measure
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, Scenario
from fabricsim.spec.serving import Pool, Serving
from fabricsim.study.batch import Batch, shortened
from fabricsim.study.jobs import RunJob

CONCURRENCY = (1, 4, 16, 64, 256, 1024, 4096)
MAX_USERS_PER_GPU = 256
# Each user asks this many times, so that later prompts meet running decodes.
ROUNDS = 2

# One figure for every topology, or one for each by name.
PerTopology = float | Mapping[str, float] | None


def _serving(scenario: Scenario) -> Serving:
    if not isinstance(scenario.workload, Serving):
        raise scenario.workload_document.error("kind", "a frontier needs a workload of `kind: serving`")
    return scenario.workload


def _layouts(scenario: Scenario) -> list[dict[str, int]]:
    gpus, experts = scenario.topology.gpus, load_model(_serving(scenario).model).experts
    if experts is None:
        found = [{"tp": tp} for tp in (1, 2, 4, 8, 16, 32)] + [{"tp": 8, "pp": 2}]
    else:
        found = [{"tp": tp, "ep": tp} for tp in (1, 2, 4, 8, 16)]
        sizes = {min(size, gpus, experts.count) for size in (8, 16, 32, 64, 128, 256)}
        found += [{"tp": 1, "ep": ep} for ep in sorted(sizes) if ep > 1]
    return [layout for layout in found if Pool.model_validate(layout).gpus <= gpus]


def _name(pool: Pool) -> str:
    sizes = {"tp": pool.tp, "ep": pool.ep, "pp": pool.pp, "micro-batches": pool.micro_batches}
    return " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "tp1"


def _each(given: PerTopology, names: list[str], option: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    for name in given.keys() - set(names):
        raise InputError(f"{option}: '{name}' is not among the topologies; {suggest(name, names)}")
    return {name: given.get(name) for name in names}


def frontier(
    loaders: Sequence[Callable[[Overrides], Scenario]],
    layouts: Sequence[Overrides] | None,
    concurrency: Sequence[int] | None,
    price: PerTopology,
    watts: PerTopology,
    options: RunOptions,
    batch: Batch,
) -> Frontier:
    """Replicas are alike, so one stands for them all. A layout that does not fit is skipped."""
    bases = [load({}) for load in loaders]
    names = [base.topology.name for base in bases]
    if not names or len(set(names)) < len(names):
        raise InputError("a frontier needs one topology or more, each with a `name` of its own")
    prices, powers = _each(price, names, "--price"), _each(watts, names, "--watts")
    for name in names:
        token_costs(1, prices[name], powers[name])
    scenarios = []
    for load, base in zip(loaders, bases, strict=True):
        requests = _serving(base).requests
        for layout in layouts or _layouts(base):
            for users in concurrency or CONCURRENCY:
                changes = {"parallel": None, "prefill": None} | {
                    f"parallel.{key}": size for key, size in layout.items()
                }
                changes |= {"requests.rate": None, "requests.concurrency": users, "requests.count": users * ROUNDS}
                scenario = load(changes | ({"requests.warmup": 0} if requests.warmup else {}))
                pool = _serving(scenario).parallel
                if concurrency or pool.dp <= users <= MAX_USERS_PER_GPU * pool.gpus:
                    scenarios.append(scenario)
    designs, skipped = [], []
    owners: dict[str, dict[str, None]] = {}
    ran = batch.run_until_ctrl_c([RunJob(one, options) for one in scenarios])
    for scenario, run in ((scenarios[place], outcome) for place, outcome in ran.items()):
        name, pool = scenario.topology.name, _serving(scenario).parallel
        users = _serving(scenario).requests.concurrency or 0
        if isinstance(run, Exception) or not (tpot_s := measure(run, "serving.tpot_s.mean")):
            skipped.append(f"{name}, {_name(pool)}: {run if isinstance(run, Exception) else 'no request decodes'}")
            continue
        for warning in run["warnings"]:
            # Idle GPUs would hold the other replicas.
            if not warning.endswith("GPUs are idle"):
                owners.setdefault(warning, {})[name] = None
        per_gpu, ttft_s = measure(run, THROUGHPUT) / pool.gpus, measure(run, "serving.ttft_s.p50")
        costs = token_costs(per_gpu, prices[name], powers[name])
        designs.append(Design(name, _name(pool), pool.gpus, users, 1 / tpot_s, per_gpu, ttft_s, **costs))
    if not designs and len(ran) < len(scenarios):
        raise KeyboardInterrupt
    if not designs:
        raise InputError(f"no layout can serve this workload; {skipped[-1] if skipped else 'give `layouts`'}")
    warnings = shortened(
        [f"{', '.join(of)}: {warning}" if len(of) < len(names) else warning for warning, of in owners.items()]
    )
    if len(ran) < len(scenarios):
        so_far = Frontier(bases[0].workload.name, designs, list(dict.fromkeys(skipped)), warnings)
        raise interrupted(so_far, len(ran), len(scenarios), "designs")
    warnings += [f"no layout runs on {name}" for name in names if all(one.topology != name for one in designs)]
    return Frontier(bases[0].workload.name, designs, list(dict.fromkeys(skipped)), warnings)
