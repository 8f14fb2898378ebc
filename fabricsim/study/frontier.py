"""Each topology's trade between tokens/s/GPU and tokens/s/user, over parallel layouts and loads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fabricsim.compute.model import load_model
from fabricsim.interruption import interrupted
from fabricsim.results.frontier import Design, Frontier, token_costs
from fabricsim.results.metrics import THROUGHPUT, measure
from fabricsim.spec.errors import InputError, suggest
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Overrides, Scenario
from fabricsim.spec.serving import Pool, Serving
from fabricsim.study.batch import Batch, shortened
from fabricsim.study.jobs import Outcome, RunJob
from fabricsim.study.pruning import Found, breaks_a_bound, why_dropped

CONCURRENCY = (1, 4, 16, 64, 256, 1024, 4096)
# Loads run in waves of up to so many users a GPU. The heavy ones take longest, and the lighter tell which are needed.
WAVES = (16, 64, 256)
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


class _Point(NamedTuple):
    topology: str
    pool: Pool
    users: int
    job: RunJob


class _Search:
    def __init__(self, points: Sequence[_Point], prices: dict[str, Any], powers: dict[str, Any]) -> None:
        self._points, self._prices, self._powers = points, prices, powers
        # By each point's place.
        self.found, self.skipped, self.dropped = dict[int, Found](), dict[int, str](), dict[int, str]()

    @property
    def settled(self) -> int:
        return len(self.found) + len(self.skipped) + len(self.dropped)

    def _note(self, place: int, run: Outcome) -> None:
        name, pool, users, _ = self._points[place]
        if isinstance(run, Exception) or not (tpot_s := measure(run, "serving.tpot_s.mean")):
            self.skipped[place] = (
                f"{name}, {_name(pool)}: {run if isinstance(run, Exception) else 'no request decodes'}"
            )
            return
        per_gpu, ttft_s = measure(run, THROUGHPUT) / pool.gpus, measure(run, "serving.ttft_s.p50")
        costs = token_costs(per_gpu, self._prices[name], self._powers[name])
        self.found[place] = Found(
            Design(name, _name(pool), pool.gpus, users, 1 / tpot_s, per_gpu, ttft_s, **costs), run
        )

    def _drops(self, place: int) -> bool:
        name, pool, users, _ = self._points[place]
        own = {at: found for at, found in sorted(self.found.items()) if found.design.topology == name}
        lighter = [found for at, found in own.items() if self._points[at].pool == pool]
        if reason := why_dropped(users, lighter, [found.design for found in own.values()]):
            self.dropped[place] = f"{name}, {_name(pool)}, {users:,} users: {reason}"
        return reason is not None

    def run(self, batch: Batch, in_waves: bool) -> None:
        """A wave depends only on the whole of those before it, and so not on how many run at once."""
        waves: dict[int, list[int]] = {}
        for place, point in enumerate(self._points):
            number = sum(point.users > most * point.pool.gpus for most in WAVES) if in_waves else 0
            waves.setdefault(number, []).append(place)
        for _, wave in sorted(waves.items()):
            self._run_all(batch, [place for place in wave if not self._drops(place)])
        if self.dropped and self._breaks_a_bound():
            # The bounds do not hold for this workload, so they say nothing of the loads that were dropped.
            places, self.dropped = list(self.dropped), {}
            self._run_all(batch, places)

    def _breaks_a_bound(self) -> bool:
        layouts: dict[tuple[str, str], list[Found]] = {}
        for _, found in sorted(self.found.items()):
            layouts.setdefault((found.design.topology, found.design.layout), []).append(found)
        return any(map(breaks_a_bound, layouts.values()))

    def _run_all(self, batch: Batch, places: Sequence[int]) -> None:
        ran = batch.run_until_ctrl_c([self._points[place].job for place in places]) if places else {}
        for number, outcome in ran.items():
            self._note(places[number], outcome)
        if len(ran) < len(places):
            raise KeyboardInterrupt

    def result(self, workload: str) -> Frontier:
        found, owners = [each for _, each in sorted(self.found.items())], dict[str, dict[str, None]]()
        for design, run in found:
            # Idle GPUs would hold the other replicas.
            for warning in (each for each in run["warnings"] if not each.endswith("GPUs are idle")):
                owners.setdefault(warning, {})[design.topology] = None
        warnings = [f"{', '.join(of)}: {each}" if len(of) < len(self._prices) else each for each, of in owners.items()]
        skipped, dropped = ([why for _, why in sorted(each.items())] for each in (self.skipped, self.dropped))
        designs = [each.design for each in found]
        return Frontier(workload, designs, list(dict.fromkeys(skipped)), shortened(warnings), dropped=dropped)


def frontier(
    loaders: Sequence[Callable[[Overrides], Scenario]],
    layouts: Sequence[Overrides] | None,
    concurrency: Sequence[int] | None,
    price: PerTopology,
    watts: PerTopology,
    options: RunOptions,
    batch: Batch,
    exhaustive: bool,
) -> Frontier:
    """Replicas are alike, so one stands for them all. A layout that does not fit is skipped.

    Loads that the user names all run.
    """
    bases = [load({}) for load in loaders]
    names = [base.topology.name for base in bases]
    if not names or len(set(names)) < len(names):
        raise InputError("a frontier needs one topology or more, each with a `name` of its own")
    prices, powers = _each(price, names, "--price"), _each(watts, names, "--watts")
    for name in names:
        token_costs(1, prices[name], powers[name])
    points = []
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
                if concurrency or pool.dp <= users <= WAVES[-1] * pool.gpus:
                    users = _serving(scenario).requests.concurrency or 0
                    points.append(_Point(base.topology.name, pool, users, RunJob(scenario, options)))
    search = _Search(points, prices, powers)
    try:
        search.run(batch, in_waves=not (exhaustive or concurrency))
    except KeyboardInterrupt:
        if not search.found:
            raise
        raise interrupted(search.result(bases[0].workload.name), search.settled, len(points), "designs") from None
    found = search.result(bases[0].workload.name)
    if not found.designs:
        reason = search.skipped[max(search.skipped)] if search.skipped else "give `layouts`"
        raise InputError(f"no layout can serve this workload; {reason}")
    idle = [f"no layout runs on {name}" for name in names if name not in found.topologies]
    return replace(found, warnings=found.warnings + idle)
