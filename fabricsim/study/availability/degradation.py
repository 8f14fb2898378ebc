"""What failed links and switches do to a replica that keeps running, from its steps on the damaged fabric."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.network.packet_network import PacketNetwork
from fabricsim.packet.hardware import Hardware
from fabricsim.program.runner import Runner
from fabricsim.runtime.serving.exposure import Exposure
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.library import Library
from fabricsim.spec.options import RunOptions
from fabricsim.spec.topology import Fault
from fabricsim.study.availability.episodes import Episode

# Of each sampled step, with its share of the time.
_Lengths = list[tuple[int, float]]


class Example(NamedTuple):
    """A replica, and faults on links that it uses."""

    pool: int
    gpus: tuple[int, ...]
    faults: tuple[Fault, ...]
    # In place of faults: the GPUs that it had before.
    moved_from: tuple[int, ...] = ()


def _ratio(after: _Lengths, before: _Lengths) -> float:
    pairs = zip(after, before, strict=True)
    return max(1.0, sum(share * after_ps / before_ps for (after_ps, share), (before_ps, _) in pairs))


class Degradation:
    def __init__(self, hardware: Hardware, library: Library, base: Episode, options: RunOptions) -> None:
        self._hardware, self._library, self._base, self._options = hardware, library, base, options
        self._healthy = FaultSchedule(hardware, library)
        self._exposure = functools.cache(
            lambda pool: Exposure(self._healthy, base.samples[pool], base.busy_shares[pool])
        )
        self._healthy_ps = functools.cache(functools.partial(self._lengths_ps, self._healthy))

    def _lengths_ps(self, schedule: FaultSchedule, pool: int, gpus: tuple[int, ...]) -> _Lengths:
        env, seed, found = simpy.Environment(1), self._options.seed, []
        in_packets = self._options.fidelity == "packet"
        network = (
            PacketNetwork(env, schedule.hardware, self._library, seed)
            if in_packets
            else FastNetwork(env, schedule, seed)
        )
        for program, share in self._base.samples[pool].on(gpus):
            if (run := Runner(env, network).run_alone(program)) is None:
                raise SimulationError("a step cannot finish")
            found.append((int(run.ends_ps[0]) - run.start_ps, share))
        return found

    def slowdown(self, example: Example) -> float:
        """Once routes have settled. Infinite if its steps cannot finish."""
        if example.moved_from:
            return _ratio(
                self._healthy_ps(example.pool, example.gpus), self._healthy_ps(example.pool, example.moved_from)
            )
        system = self._hardware.system
        faults = tuple(
            each.model_copy(update={"at_ps": 0, "duration_ps": None, "detection_ps": 0}) for each in example.faults
        )
        damaged = Hardware(replace(system, topology=system.topology.model_copy(update={"faults": faults})))
        healthy = self._healthy_ps(example.pool, example.gpus)
        try:
            return _ratio(self._lengths_ps(FaultSchedule(damaged, self._library), example.pool, example.gpus), healthy)
        except SimulationError:
            return math.inf

    def chance(self, example: Example, window_ps: int) -> float:
        """That the replica loses data."""
        links = np.concatenate([self._hardware.wiring.links_of(fault) for fault in example.faults])
        return self._exposure(example.pool).chance(example.gpus, links, window_ps)
