"""A workload starts on a network that it does not own, so that several can share one."""

from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import simpy
from simpy.core import StopSimulation

from fabricsim.interruption import Interrupted, on_first_ctrl_c
from fabricsim.network.cost import CostEstimator
from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fidelity import run_on_network
from fabricsim.network.interface import Network
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.packet.forecast import warn_if_long
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Columns, NetworkTotals, Result
from fabricsim.runtime.audit import Sampled, audited
from fabricsim.spec.library import Library
from fabricsim.spec.options import RunOptions
from fabricsim.spec.scenario import Scenario
from fabricsim.topology.plane import Ints


class NetworkReport(NamedTuple):
    """What `Network.finish` returns."""

    totals: NetworkTotals
    tables: dict[str, Columns]
    warnings: list[str]


class Started(Protocol):
    """One run of a job. All but `done` are for when SimPy has run out of events."""

    @property
    def done(self) -> simpy.Event: ...

    @property
    def end_ps(self) -> int: ...

    @property
    def busy_ps(self) -> Ints:
        """How long each GPU of the topology worked for it."""

    @property
    def samples(self) -> list[Sampled]:
        """Steps for the audit."""

    def result(self, report: NetworkReport) -> Result:
        """Its `time_s` counts from its start. The times in its tables are on the network's clock."""


@runtime_checkable
class Stoppable(Protocol):
    """A run that has something to show before its end."""

    def cut_short(self) -> bool:
        """Make `Started` speak only of what has finished. False if nothing has."""


class Job(Protocol):
    """A workload that is ready to start, any number of times."""

    @property
    def scenario(self) -> Scenario: ...

    @property
    def library(self) -> Library: ...

    @property
    def ranks(self) -> int: ...

    @property
    def needs(self) -> int:
        """Places on the fabric: its ranks', and a store's."""

    @property
    def rough_totals(self) -> tuple[float, float, float]:
        """About its operations, messages and bytes."""

    @property
    def is_repeatable(self) -> bool:
        """False if running it may have effects of its own."""

    def start(self, env: simpy.Environment, network: Network, gpus: tuple[int, ...]) -> Started:
        """Now. `gpus` are those that it may use, in the order of its ranks."""


def run_to_the_end(env: simpy.Environment) -> bool:
    """False after Ctrl-C, which waits for the present event so that the records are whole."""
    stop = env.event()
    stop.callbacks.append(StopSimulation.callback)
    with on_first_ctrl_c(stop.succeed):
        env.run()
    return not stop.triggered


def report_so_far(network: Network, end_ps: int, busy_ps: Ints) -> NetworkReport:
    """Of a network that may still have packets under way."""
    counted = network.counted(end_ps) if isinstance(network, PacketNetwork) else network.finish(end_ps, busy_ps)
    return NetworkReport(*counted)


def _interrupted(started: Started, network: Network) -> KeyboardInterrupt:
    if not (isinstance(started, Stoppable) and started.cut_short()):
        return KeyboardInterrupt()
    return Interrupted(started.result(report_so_far(network, started.end_ps, started.busy_ps)))


def run_job(job: Job, hardware: Hardware, options: RunOptions) -> Result:
    """With the fabric to itself."""
    samples: list[Sampled] = []

    def run(env: simpy.Environment, network: Network) -> Result:
        started = job.start(env, network, tuple(range(hardware.topology.gpus)))
        if not run_to_the_end(env):
            raise _interrupted(started, network)
        report = NetworkReport(*network.finish(started.end_ps, started.busy_ps))
        samples[:] = started.samples
        return started.result(report)

    if options.fidelity == "packet":
        warn_if_long(hardware, job.rough_totals[2])
    if not job.is_repeatable:
        options = replace(options, tables_only=True)
    schedule = FaultSchedule(hardware, job.library)
    result = run_on_network(schedule, options, CostEstimator(hardware).rough_hops(*job.rough_totals), run)
    try:
        return audited(result, schedule, samples) if options.audit and options.fidelity != "packet" else result
    except KeyboardInterrupt:
        warnings = ["partial: the run is whole, and its audit was interrupted", *result.warnings]
        raise Interrupted(replace(result, sections=result.sections | {"partial": True}, warnings=warnings)) from None
