"""Building the cluster, offering it the requests, and gathering the result."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import simpy

from fabricsim.network.fidelity import make_network
from fabricsim.packet.forecast import warn_if_long
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Columns, Result
from fabricsim.runtime.serving import summary
from fabricsim.runtime.serving.cluster import Fleet
from fabricsim.runtime.serving.ledger import Ledger
from fabricsim.runtime.serving.memory import Tenants
from fabricsim.runtime.serving.placement import place
from fabricsim.runtime.serving.progress import Progress
from fabricsim.runtime.serving.requests import Load, Request
from fabricsim.runtime.serving.strategies import answerers
from fabricsim.runtime.serving.task import Service, Task
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.serving import Serving
from fabricsim.spec.units import PS_PER_S

HOST_BOUND_SHARE = 0.45

_Process = Generator[simpy.Event, Any, None]


def _offer(service: Service, load: Load, workload: Serving, progress: Progress) -> None:
    env, strategies = service.env, answerers(workload.strategy)

    def serve(request: Request) -> _Process:
        request.arrival_ps = int(env.now)
        yield Task(service, request, strategies).answer(load.prompt(request), request.answer_tokens)
        request.finish_ps = int(env.now)
        progress.finished += 1

    def user(requests: Iterator[Request]) -> _Process:
        for request in requests:
            yield from serve(request)

    def arrivals() -> _Process:
        for request in load.requests:
            if request.arrival_ps > env.now:
                yield env.timeout(request.arrival_ps - env.now)
            env.process(serve(request))

    if workload.requests.concurrency:
        requests = iter(load.requests)
        for _ in range(min(workload.requests.concurrency, len(load.requests))):
            env.process(user(requests))
    else:
        env.process(arrivals())


def _check_finished(load: Load, fleets: list[Fleet]) -> None:
    if stuck := [request.index for request in load.requests if request.finish_ps is None]:
        raise SimulationError(f"request {stuck[0]} and {len(stuck) - 1} more wait for an event that nothing will cause")
    for replica in (replica for fleet in fleets for replica in fleet.replicas):
        if (replica.free != replica.footprint.blocks).any():
            raise SimulationError(f"{replica.executor.name} lost cache blocks, which is a fault in fabricsim")


def _warnings(service: Service, table: Columns, figures: dict[str, Any]) -> Iterator[str]:
    model, requests = service.tenants.model, len(table["request"])
    if figures["rejected"]:
        fleets = [fleet for fleet in (service.decode, service.prefill) if fleet]
        shortfall = min((fleet.footprint for fleet in fleets), key=lambda each: each.blocks).shortfall(service.longest)
        problem = f"{figures['rejected']:,} of {requests:,} requests can never fit in memory"
        if not figures["completed"]:
            raise service.tenants.scenario.workload_document.error("parallel", f"{problem}: {shortfall}; add GPUs")
        yield f"{problem}, and were rejected; the longest needs {shortfall}"
    if figures["overloaded"]:
        offered = f"{(requests - 1) / table['arrival_s'][-1]:.3g} requests arrive a second"
        yield (
            f"the load is beyond capacity: {offered} and {figures['requests_per_s']:.3g} are served, "
            "so the queue and TTFT grow as long as the run lasts"
        )
    if figures["preemptions"]:
        yield f"the KV cache ran out {figures['preemptions']:,} times, and a request had to be prefilled again"
    ledger = service.decode.replicas[0].ledger
    if (share := ledger.parts_ps["host"] / max(1, sum(ledger.parts_ps.values()))) > HOST_BOUND_SHARE:
        yield f"the host takes {share:.0%} of the steps' time, which masks the fabric; `engine: ideal` leaves it out"
    if (share := ledger.launch_bound_steps / max(1, ledger.prefill_steps)) > HOST_BOUND_SHARE:
        yield (
            f"{share:.0%} of the steps with prompts wait for the host to launch their kernels, so neither kernels "
            "nor fabric show in them; `engine.graphs` with a higher `engine.graph_tokens` avoids that"
        )
    if model.positions and service.longest > model.positions:
        yield f"contexts reach {service.longest:,} tokens, past the {model.positions:,} positions of {model.name}"


def _rough_bytes(load: Load, tenants: Tenants, workload: Serving) -> float:
    """About what the plain answers send: in each layer, two all-reduces and a trip to the experts and back."""
    model, pool = tenants.model, workload.parallel
    copies = 4 * (pool.tp - 1) + (2 * model.experts.top_k if model.experts and pool.ep > 1 else 0)
    tokens = sum(request.prompt_tokens + request.answer_tokens for request in load.requests)
    return 2.0 * model.hidden * model.layers * copies * tokens


def run(scenario: Scenario, workload: Serving, hardware: Hardware, options: RunOptions) -> Result:
    load = Load(workload.requests, scenario.workload_document, options.seed)
    tenants = Tenants(scenario, workload, load)
    pools = {"parallel": workload.parallel} | ({"prefill": workload.prefill} if workload.prefill else {})
    footprints = [tenants.checked_footprint(key, pool) for key, pool in pools.items()]
    placed, warnings = place(scenario, workload, list(pools.values()))
    env = simpy.Environment()
    ledger = Ledger(env, make_network(env, hardware, workload.library, options), Progress(len(load.requests)))
    names = ("decode", "prefill") if workload.prefill else ("replica",)
    parts = zip(names, pools.values(), footprints, placed, strict=True)
    fleets = [Fleet(*each, tenants, ledger, options.seed) for each in parts]
    service = Service(env, tenants, fleets[0], fleets[1] if workload.prefill else None, options.seed)
    _offer(service, load, workload, ledger.progress)
    if options.fidelity == "packet":
        warn_if_long(hardware, _rough_bytes(load, tenants, workload))
    env.run()

    time_ps = max(ledger.end_ps, *(request.finish_ps or 0 for request in load.requests))
    totals, tables, network_warnings = ledger.network.finish(time_ps)
    _check_finished(load, fleets)
    gpus = sum(pool.gpus for pool in pools.values())
    table = summary.request_table(load.requests, workload)
    figures = summary.serving_section(table, workload, ledger, time_ps / PS_PER_S, gpus)
    figures["memory"] = summary.memory_section(fleets[0])
    warnings += [*load.warnings, *_warnings(service, table, figures), *network_warnings]
    warnings += [note for fleet in fleets for kernels in fleet.kernels.values() for note in kernels.costs.warnings]
    return Result(
        topology=scenario.topology.name,
        workload=workload.name,
        fidelity=ledger.network.fidelity,
        seed=options.seed,
        time_s=time_ps / PS_PER_S,
        breakdown_s=summary.breakdown_s(ledger, time_ps, gpus),
        network=replace(
            totals,
            payload_bytes=totals.payload_bytes + ledger.more_payload_bytes,
            delivered_bytes=totals.delivered_bytes + ledger.more_payload_bytes,
            wire_bytes=totals.wire_bytes + ledger.more_wire_bytes,
        ),
        warnings=list(dict.fromkeys(warnings)),
        sections={"ranks": gpus, "library": workload.library.name, "serving": figures} | ledger.network.sections(),
        tables=tables
        | {"requests": table, "message_sizes": summary.size_table(ledger), "timeline": summary.timeline_table(ledger)},
    )
