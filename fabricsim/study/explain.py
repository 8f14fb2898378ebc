"""The gap between two topologies, split among groups of their differences by Shapley value.

A group's share is its effect averaged over the orders in which the groups could be changed.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fabricsim.interruption import interrupted
from fabricsim.results.metrics import default_metric, measure
from fabricsim.results.verdicts import Explanation
from fabricsim.spec.describe import flatten
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.topology import Topology
from fabricsim.study.batch import Batch, run_warnings, succeeded
from fabricsim.study.jobs import RunJob

ENDPOINT, HEADERS, LAYOUT = "endpoint", "headers", "layout and bandwidth"
# The attributes of a fabric in each group. Those that only work together share one: go-back-N needs ordered
# routing, PFC its buffer, and a fabric with no transport its link retry. Layout has all that is not listed.
GROUPS = {
    ENDPOINT: ["endpoint"],
    HEADERS: ["framing"],
    "link retry and flow control": [
        *("link_retry", "flow_control", "transport", "routing", "classes", "switch.buffer_bytes"),
        *("steering", "dirty_above"),
        *("link.frame_loss", "link.ber", "link.fec", "link.interleave", "link.burst", "link.relock_ps"),
    ],
    "switch latency": ["switch.latency_ps", "switch.forwarding"],
    LAYOUT: [],
    "in-switch reduction": ["switch.reduction", "switch.reduction_rate_Bps"],
}

Changed = frozenset[str]


def _graft(onto: Any, donor: Any, path: Sequence[str]) -> Any:
    if not path:
        return donor
    return onto.model_copy(update={path[0]: _graft(getattr(onto, path[0]), getattr(donor, path[0]), path[1:])})


def _hybrid(start: Scenario, end: Scenario, changed: Changed) -> Scenario:
    """`start` with the `changed` groups of `end`. A network that only one of them has is part of its layout."""
    base = end if LAYOUT in changed else start
    topology = base.topology
    for network in start.topology.fabrics.keys() & end.topology.fabrics.keys():
        for group, paths in GROUPS.items():
            for path in paths:
                donor = end if group in changed else start
                topology = _graft(topology, donor.topology, [network, *path.split(".")])
    return replace(base, system=replace(base.system, topology=topology))


def _differences(start: Topology, end: Topology) -> dict[str, list[str]]:
    before, after = flatten(start), flatten(end)
    idle = ("domain", "scale_out") if start.domains == end.domains == 1 else ()
    keys = [key for key in before | after if key.partition(".")[0] not in ("name", "caveat", "workload", *idle)]
    return {key: [before.get(key, "-"), after.get(key, "-")] for key in keys if before.get(key) != after.get(key)}


def _orders(groups: Sequence[str], start: Topology, end: Topology) -> list[tuple[str, ...]]:
    """Where access differs too, headers change while it is `dma`.

    Nobody sends 128 B stores in RoCE frames. Passing through that fabric would blame the endpoint for a
    huge loss, and credit the headers with undoing it.
    """
    orders = list(itertools.permutations(groups))
    access = start.fabric.endpoint.access
    if HEADERS not in groups or access == end.fabric.endpoint.access:
        return orders
    return [order for order in orders if (order.index(HEADERS) < order.index(ENDPOINT)) == (access == "dma")]


def _steps(order: Sequence[str]) -> list[Changed]:
    return [frozenset(order[:length]) for length in range(len(order) + 1)]


def shapley(orders: Sequence[Sequence[str]], value_of: Callable[[Changed], float]) -> dict[str, float]:
    shares = dict.fromkeys(orders[0], 0.0)
    for order in orders:
        for group, (before, after) in zip(order, itertools.pairwise(_steps(order)), strict=True):
            shares[group] += (value_of(after) - value_of(before)) / len(orders)
    return shares


def explain(start: Scenario, end: Scenario, metric: str | None, options: RunOptions, batch: Batch) -> Explanation:
    alone = {group: _hybrid(start, end, frozenset([group])).topology for group in GROUPS}
    differences = {group: keys for group in GROUPS if (keys := _differences(start.topology, alone[group]))}
    # The two ends come first, so that a bad metric or scenario shows before the many runs between them.
    ends = [succeeded(outcome) for outcome in batch.run([RunJob(start, options), RunJob(end, options)])]
    metric = metric or default_metric(ends[0])
    first, last = (measure(run, metric) for run in ends)
    values = {frozenset(differences): last, frozenset[str](): first}
    orders = _orders(list(differences), start.topology, end.topology)
    between = list(dict.fromkeys(step for order in orders for step in _steps(order) if step not in values))
    failures = []
    outcomes = batch.run_until_ctrl_c([RunJob(_hybrid(start, end, step), options) for step in between])
    for step, outcome in ((between[place], outcome) for place, outcome in outcomes.items()):
        if isinstance(outcome, Exception):
            failures.append(f"changing only {' and '.join(sorted(step))} fails: {outcome}")
        else:
            values[step] = measure(outcome, metric)
    usable = [order for order in orders if all(step in values for step in _steps(order))]
    if not usable and len(outcomes) < len(between):
        raise KeyboardInterrupt
    if not usable:
        raise SimulationError(f"no order of changes leads from one topology to the other; {failures[0]}")
    warnings = run_warnings(ends)
    if failures:
        warnings.append(f"the shares average {len(usable)} of {len(orders)} orders of change, since {failures[0]}")
    if start.topology.accelerator != end.topology.accelerator:
        warnings.append(f"the accelerators differ, and that is counted under '{LAYOUT}'")
    shares = shapley(usable, values.__getitem__)
    names = [start.topology.name, end.topology.name]
    shares = {group: shares[group] for group in differences}
    found = Explanation(start.workload.name, names, metric, first, last, shares, differences, warnings)
    if len(outcomes) < len(between):
        raise interrupted(found, len(usable), len(orders), "orders of change, and the shares depend on the order")
    return found
