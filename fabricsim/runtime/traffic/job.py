"""A `traffic` workload as one job of a mix."""

from collections.abc import Generator
from typing import Any

import numpy as np
import simpy

from fabricsim.network.flows import Delivery
from fabricsim.network.interface import SharedNetwork
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Result
from fabricsim.runtime.audit import Sampled
from fabricsim.runtime.job import NetworkReport
from fabricsim.runtime.traffic import placed
from fabricsim.spec.library import Library
from fabricsim.spec.scenario import Scenario
from fabricsim.spec.units import PS_PER_S
from fabricsim.spec.workload import Traffic
from fabricsim.topology.plane import Ints


class TrafficJob:
    is_repeatable = True

    def __init__(
        self,
        scenario: Scenario,
        workload: Traffic,
        hardware: Hardware,
        seed: int,
        ranks: int,
        traffic_class: str | None,
    ) -> None:
        self.scenario, self.workload, self.hardware, self.seed = scenario, workload, hardware, seed
        self.library, self.flows = Library(), placed.flows_of(workload, ranks, seed)
        names = tuple(traffic_class or name if name == "default" else name for name in self.flows.classes)
        self.flows = self.flows._replace(classes=names)
        self.ranks = self.flows.ranks if workload.file else ranks

    def rough_totals_over(self, gpus: tuple[int, ...], time_ps: float) -> tuple[float, float, float]:
        """`time_ps` is how long a load with no duration would go on."""
        flows, times = self.flows, 1.0
        if self.workload.load:
            (choices,) = placed.flow_sets(flows, self.workload, gpus)
            gap_ps = placed.load_of(choices, self.workload, self.hardware, self.seed).mean_gap_ps
            times = (self.workload.duration_ps or time_ps) / gap_ps / len(flows.src)
        return 1, times * len(flows.src), times * flows.size_bytes.sum(dtype=float)

    def start(
        self, env: simpy.Environment, network: SharedNetwork, gpus: tuple[int, ...], until: simpy.Event
    ) -> "_Sending":
        """No flow of a load starts after `until`."""
        return _Sending(self, env, network, gpus, until)


class _Sending:
    def __init__(
        self, job: TrafficJob, env: simpy.Environment, network: SharedNetwork, gpus: tuple[int, ...], until: simpy.Event
    ) -> None:
        self._job, self._network, self._start_ps, workload = job, network, int(env.now), job.workload
        sets, self.samples = placed.flow_sets(job.flows, workload, gpus), list[Sampled]()
        self._gpus = np.array(gpus)[np.union1d(job.flows.src, job.flows.dst)]
        if workload.load:
            load = placed.load_of(sets[0], workload, job.hardware, job.seed)
            sends = [network.offer(load, workload.duration_ps or np.inf, until)]
        else:
            sends = list(map(network.send, sets))
        self._deliveries: list[Delivery] = []
        self.done = env.process(self._gather(sends))

    def _gather(self, sends: list[simpy.Event]) -> Generator[simpy.Event, Any, None]:
        for each in sends:
            self._deliveries.append((yield each))

    @property
    def end_ps(self) -> int:
        return max((int(each.finish_ps.max(initial=self._start_ps)) for each in self._deliveries), default=0)

    @property
    def busy_ps(self) -> Ints:
        return np.isin(np.arange(self._job.hardware.topology.gpus), self._gpus) * max(0, self.end_ps - self._start_ps)

    def result(self, report: NetworkReport) -> Result:
        job, deliveries, time_s = self._job, self._deliveries, (self.end_ps - self._start_ps) / PS_PER_S
        table = placed.messages_table(deliveries, job.flows)
        sections = {"ranks": job.ranks, "messages": placed.messages_section(deliveries, table)}
        return Result(
            topology=job.scenario.topology.name,
            workload=job.workload.name,
            fidelity=self._network.fidelity,
            seed=job.seed,
            time_s=time_s,
            breakdown_s={"compute": 0.0, "library": 0.0, "wire": time_s, "waiting": 0.0},
            network=report.totals,
            warnings=[*job.flows.warnings, *report.warnings, *placed.flow_warnings(deliveries, job.hardware)],
            sections=sections | job.flows.sections | self._network.sections(),
            tables=report.tables | {"messages": table},
        )
