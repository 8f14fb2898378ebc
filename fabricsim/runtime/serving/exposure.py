"""The chance that links which die at a random moment take data of a replica with them.

Until routes leave a dead link, it loses every frame that is sent on it. So the chance is the share of moments at which
that window meets an operation's time on the wire, if the operation puts a stripe on one of the links.
Left out: transfers between replicas.
"""

import functools
from typing import NamedTuple

import numpy as np
import simpy

from fabricsim.network.fast.faults import FaultSchedule
from fabricsim.network.fast.network import FastNetwork
from fabricsim.packet.core.transport import MOST_DOUBLINGS
from fabricsim.packet.hardware import Hardware
from fabricsim.program.evaluate import Evaluation
from fabricsim.program.form import filled_form
from fabricsim.program.program import Collective, Program
from fabricsim.program.runner import series_of
from fabricsim.runtime.serving.step_samples import StepSamples
from fabricsim.spec.topology import Fault
from fabricsim.topology.plane import Floats, Ints

_MOMENTS, _RANKS = 2**14, 16


def fatal_window_ps(hardware: Hardware, fault: Fault) -> int:
    """For how long after this fault a frame that is sent on its links is lost for good."""
    if fault.kind != "down" or fault.crash:
        return 0
    fabric = hardware.sizings[list(hardware.topology.fabrics).index(fault.network)].fabric
    detection_ps = hardware.as_noticed(fault).detection_ps
    blind_ps = min(detection_ps, fault.duration_ps or detection_ps)
    if fabric.transport:
        doublings = [min(tries, MOST_DOUBLINGS) * fabric.probes for tries in range(fabric.max_retries + 1)]
        return max(0, blind_ps - sum(fabric.timeout_ps << each for each in doublings))
    # Link retry keeps its frames through a flap that is never noticed.
    is_noticed = (fault.duration_ps or detection_ps + 1) > detection_ps
    return blind_ps if is_noticed or not fabric.link_retry else 0


class _OnWire(NamedTuple):
    """A step's operations, with an entry for each time that some of its members send."""

    length_ps: int
    starts_ps: Floats
    ends_ps: Floats
    # Each one's row of `frames`, which has its frames on each link group.
    rows: Ints
    frames: Floats


class Exposure:
    def __init__(self, schedule: FaultSchedule, samples: StepSamples, busy_share: float) -> None:
        """`busy_share` is how many of a replica's stages work at a time, on average."""
        self._schedule, self._samples, self._busy_share = schedule, samples, busy_share
        self._network = FastNetwork(simpy.Environment(), schedule, 0)
        self._steps = functools.lru_cache(256)(self._steps_on)
        # What a frame on its link group adds to a link's stripes. An answer goes back along the cable of its store.
        groups, fabrics = schedule.link_groups, [sizing.fabric for sizing in schedule.hardware.sizings]
        frames = [max(1, each.stripe_bytes / each.format.payload_bytes) * (1 + each.responds) for each in fabrics]
        self._stripes = schedule.epoch_at(-1).link_share / np.array(frames)[groups.network[groups.of_link]]

    def _on_wire(self, program: Program) -> _OnWire:
        filled = filled_form(program.parts[0])
        timings = [self._network.fault_free_timing(series) for series in series_of(filled, program.chances)]
        evaluation, rows = Evaluation(filled, timings, 1), dict[Collective, int]()
        timeline = evaluation.timeline(0, 0)
        places = [
            (at, rows.setdefault(op, len(rows))) for at, op in enumerate(timeline.ops) if isinstance(op, Collective)
        ]
        ran, row = np.array(places, np.int64).reshape(-1, 2).T
        profiles = [each.profiles[0] for each in timings]
        ends_ps = timeline.ends_ps[ran] - np.array([each.choice.tail_ps for each in profiles], float)[row]
        starts_ps = ends_ps - np.array([each.time_ps.mean() for each in profiles], float)[row]
        # A member that comes early sends its part early, unless it has to hear from the others first.
        ranks = np.unique(np.linspace(0, program.ranks - 1, _RANKS).astype(int)).tolist()
        arrivals_ps = np.array([evaluation.timeline(rank, 0).starts_ps[ran] for rank in ranks])
        waits = np.array(
            [each.choice.protocol.handshake or each.choice.protocol.direction == "pull" for each in profiles]
        )
        early_ps = np.unique(np.where(waits[row], 0, arrivals_ps.max(axis=0) - arrivals_ps), axis=0)
        frames = np.array([each.loads[0, 1] / each.repeats for each in timings]) / len(early_ps)
        spans_ps = (starts_ps - early_ps).ravel(), (ends_ps - early_ps).ravel()
        return _OnWire(int(evaluation.ends_ps[0]), *spans_ps, np.tile(row, len(early_ps)), frames)

    def _steps_on(self, gpus: tuple[int, ...]) -> list[tuple[_OnWire, float]]:
        return [(self._on_wire(program), share) for program, share in self._samples.on(gpus) if program.collectives]

    def chance(self, gpus: tuple[int, ...], links: Ints, window_ps: int) -> float:
        """For the replica on these GPUs, and these directed links."""
        groups, chance = self._schedule.link_groups, 0.0
        stripes = np.bincount(groups.of_link[links], self._stripes[links], groups.count)
        for step, share in self._steps(gpus):
            hazards = -np.log1p(-np.minimum(1 - 1e-12, step.frames @ stripes))[step.rows]
            # Steps follow each other, so a window that outlasts one meets the next.
            laps, rest_ps = np.divmod(step.ends_ps - step.starts_ps + window_ps, step.length_ps)
            first, last = (
                (each % step.length_ps * _MOMENTS / step.length_ps).astype(np.intp)
                for each in (step.ends_ps - rest_ps, step.ends_ps)
            )
            changes = np.bincount(first, hazards, _MOMENTS) - np.bincount(last, hazards, _MOMENTS)
            met = changes.cumsum() + hazards @ (laps + (first > last))
            chance -= share * float(np.expm1(-np.maximum(0, met)).mean())
        return min(1.0, chance * self._busy_share)
