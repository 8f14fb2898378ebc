"""Each operation's profile, read from the tables."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fabricsim.collectives.choice import Choice
from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.exchanges import Exchange, Placement
from fabricsim.network.fast.microbenchmark import Sample
from fabricsim.network.fast.profile import UNCERTAIN_SHARE, Profile
from fabricsim.network.fast.tables import SamplePoint, Tables

_SIZED_TIMES = ("floor_ps", "tail_ps", "library_ps", "estimate_ps", "issue_ps", "moving_ps")


class Profiles:
    def __init__(self, tables: Tables) -> None:
        self.tables, self._link_groups = tables, tables.benchmark.link_groups
        self.of = functools.lru_cache(8192)(self._of)
        placement = functools.cache(functools.partial(Placement, tables))
        self.exchange = functools.lru_cache(4096)(lambda operation: Exchange(placement(operation.gpus), operation))

    def _of(self, operation: Operation, exact: bool) -> Profile:
        tables, gpus = self.tables, operation.gpus
        if (canonical := tables.canonical(gpus)) != gpus:
            found = self.of(replace(operation, gpus=canonical), exact)
            return found._replace(loads=self._link_groups.moved(found.loads, canonical, gpus))
        uneven = operation.routing is not None or operation.bytes_between is not None
        if exact or len(gpus) == 1:
            point = tables.own_point(operation)
            return self._sampled(point.choice, point, point.sample, uneven)
        if operation.name == "send_recv" and not uneven and (between := self._between_sizes(operation)):
            return between
        if uneven:
            return self.exchange(operation).as_planned()
        choice = tables.choose(operation)
        table = tables.even(operation)
        samples, weights = table.weights(np.array(float(operation.size_bytes)))
        sample = Sample.blend(samples, weights.tolist())
        found = self._sampled(choice, table.nearest(operation.size_bytes), sample, uneven=False)
        # The further sample point may have met a timeout that the nearer one did not.
        points = map(table.point, table.sizes(operation.size_bytes, operation.size_bytes))
        blended_ps = weights @ [point.uncertain_share * point.sample.time_ps for point in points]
        return found._replace(uncertain_ps=np.maximum(found.uncertain_ps, blended_ps))

    def _between_sizes(self, operation: Operation) -> Profile | None:
        """Transfers come in every size, and between two powers of two under one choice, all is linear."""
        low_bytes = 1 << operation.size_bytes.bit_length() >> 1
        if operation.size_bytes == low_bytes:
            return None
        ends = [replace(operation, size_bytes=size_bytes) for size_bytes in (low_bytes, 2 * low_bytes)]
        first, last = map(self.tables.choose, ends)
        if (first.key, first.launch_ps, first.limit) != (last.key, last.launch_ps, last.limit):
            return None
        low, high, share = self.of(ends[0], False), self.of(ends[1], False), operation.size_bytes / low_bytes - 1

        def blend(name: str, at_low: object = low, at_high: object = high) -> Any:
            return (value := getattr(at_low, name)) + share * (getattr(at_high, name) - value)

        choice = replace(first, **{name: round(blend(name, first, last)) for name in _SIZED_TIMES})
        point = high.point if share >= 2**0.5 - 1 else low.point
        totals = np.rint(blend("counts")), blend("loads"), blend("uncertain_ps")
        return Profile(choice, point, blend("time_ps"), blend("after_ps"), None, *totals)

    def _sampled(self, choice: Choice, point: SamplePoint, sample: Sample, uneven: bool) -> Profile:
        after_ps, ports_ps = sample.finish_ps[None, None], None
        if uneven:
            sending_ps, receiving_ps = point.port_times.times_ps
            after_ps, ports_ps = after_ps - np.maximum(receiving_ps, sending_ps.max()), (sending_ps, receiving_ps)
        deep = not point.runs_whole and self.tables.queues.is_deep(point.port_times, point.fan).any()
        uncertain_ps = np.array([sample.time_ps * (point.uncertain_share + (UNCERTAIN_SHARE if deep else 0))])
        totals = np.rint(sample.counts)[None], np.array([[sample.group_bytes, sample.group_frames]])
        time_ps = np.full((1, 1, 1), sample.finish_ps.max())
        return Profile(choice, point, time_ps, after_ps, ports_ps, *totals, uncertain_ps)
