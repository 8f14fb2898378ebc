"""The one seeded draw of expert load, from which kernel times and traffic both follow.

Omits: which rank a row comes from, and tokens that an engine drops or pads.
Copies of an expert share its rows at random.
"""

import copy
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabricsim.compute.routing.balancing import NO_SLOT, place_by_load, place_in_order, slots_per_rank, weight_moves
from fabricsim.compute.routing.counts import read_counts
from fabricsim.compute.routing.noise import Reals, mix, step_noise
from fabricsim.compute.routing.popularity import Popularity, lognormal_popularity
from fabricsim.compute.routing.reads import ReadTable
from fabricsim.compute.routing.rows import RankTree, group_dispersion
from fabricsim.spec.experts import DEFAULT_DRIFT, DEFAULT_REBALANCE_STEPS, DEFAULT_WINDOW_STEPS, ExpertSettings

__all__ = ["NEVER", "ExpertLoad", "Router", "slots_per_rank"]

NEVER = 2**62


class ExpertLoad(NamedTuple):
    # [steps, layers, ranks]: the token copies that each rank computes. A step's layer sums to tokens * top_k.
    rows: NDArray[np.int64]
    # [steps, layers, ranks]: how many of the rank's slots get at least one row.
    experts_read: NDArray[np.int64]


class _Slots:
    """A placement, arranged for looking up each slot's chance of a token's pick."""

    def __init__(self, placement: NDArray[np.int64], experts: int) -> None:
        self.experts = np.ascontiguousarray(placement.transpose(1, 2, 0))
        exists = self.experts != NO_SLOT
        self._index = np.where(exists, self.experts, 0) + experts * np.arange(len(placement))
        copies = np.bincount(self._index[exists])
        self._shares = np.where(exists, 1 / copies[self._index], 0).astype(np.float32)
        self.of_rank = exists[:, :, 0].sum(axis=1)

    def chances(self, expert_chances: Reals) -> Reals:
        """[ranks, slots, layers] from [layers, experts]."""
        return expert_chances.take(self._index) * self._shares


class _PeriodTables(NamedTuple):
    """What holds from one rebalancing to the next."""

    slots: _Slots
    tree: RankTree
    dispersions: Reals
    reads: ReadTable


class Router:
    """`layers` are those with experts. Popularity comes from `seed`; `stream` changes only each step's chance."""

    def __init__(
        self,
        settings: ExpertSettings,
        *,
        experts: int,
        top_k: int,
        groups: int,
        top_groups: int,
        layers: int,
        domain_of_rank: tuple[int, ...],
        seed: int,
        stream: int = 0,
    ) -> None:
        self._settings, self._domain_of_rank, self._ranks = settings, domain_of_rank, len(domain_of_rank)
        self._experts, self._top_k, self._groups, self._layers = experts, top_k, groups, layers
        self._group_dispersion = group_dispersion(experts, top_k, groups, top_groups)
        self._seed = int(seed) % 2**64
        self._key = mix(mix(0, self._seed), stream)
        self._spare_slots = settings.spare_slots(experts, self._ranks)
        self.slots = slots_per_rank(experts, self._spare_slots, self._ranks)
        # What a file of counts was taken to mean, and any doubts.
        self.notes, self.warnings = list[str](), list[str]()
        self._popularity = self._load_popularity()

        period = settings.rebalance_steps or DEFAULT_REBALANCE_STEPS
        self._window_steps = settings.rebalance_window_steps or min(period, DEFAULT_WINDOW_STEPS)
        has_choice = self._ranks > 1 and (self._ranks != experts or self._spare_slots > 0)
        # A load that does not drift gives the same placement every time.
        self._period_steps = period if settings.balances_experts and has_choice and self._popularity.drift else NEVER
        if settings.balances_experts and settings.redundant_experts != "auto" and not has_choice:
            self.warnings.append(
                "experts are not balanced: one rank holds them all; raise `ep`"
                if self._ranks == 1
                else f"experts are not balanced: {experts} of them on as many ranks have no other placement; "
                "add `redundant_experts`"
            )

        self._placement = lru_cache(maxsize=4)(self._place)
        self._tables = lru_cache(maxsize=4)(self._tabulate)
        self._splits = lru_cache(maxsize=16)(self._split)

    def draw(self, first_step: int, steps: int, tokens: int, micro_batch: int = 0) -> ExpertLoad:
        """`tokens` are those of all ranks together. A step's draw does not depend on what else is or was drawn."""
        shape = (steps, self._layers, self._ranks)
        if not tokens or not self._layers:
            return ExpertLoad(np.zeros(shape, np.int64), np.zeros(shape, np.int64))
        load = ExpertLoad(np.empty(shape, np.int64), np.empty(shape, np.int64))
        key = mix(self._key, micro_batch)
        for chunk in self._chunks(int(first_step), int(first_step + steps)):
            period = chunk.start // self._period_steps
            _, tree, _, reads = self._tables(period)
            left_shares, variances = self._splits(period, self._popularity.epoch_of(chunk.start))
            noise = step_noise(key, chunk, (tree.splits + self._ranks) * self._layers)
            rows, read = (each[chunk.start - first_step : chunk.stop - first_step] for each in load)
            tree.draw(int(tokens), left_shares, variances, noise, rows)
            reads.draw(int(tokens), rows, noise.skipping(tree.splits * self._layers), read)
        return load

    def with_stream(self, stream: int) -> "Router":
        """Another replica's router. It shares this one's placements and tables, which are then worked out once."""
        router = copy.copy(self)
        router._key = mix(mix(0, self._seed), stream)
        return router

    def steps_to_rebalance(self, step: int) -> int:
        """How many steps, from `step` on, keep its placement."""
        return self._period_steps - step % self._period_steps

    def moves(self, step: int, layers: slice = slice(None)) -> NDArray[np.int64] | None:
        """[from rank, to rank]: how many times one layer's weights of one expert are sent just before `step`."""
        period, steps_past = divmod(int(step), self._period_steps)
        if steps_past or period < 1 or not self._layers:
            return None
        before, after = self._placement(period - 1)[layers], self._placement(period)[layers]
        return weight_moves(before, after, self._experts, self._domain_of_rank)

    def placement(self, step: int) -> NDArray[np.int64]:
        """[layers, ranks, slots]: each slot's expert, or -1 where a rank has fewer slots."""
        return self._placement(step // self._period_steps).copy()

    def chances(self, step: int) -> Reals:
        """[layers, experts]: a token's chance of picking each expert."""
        return self._popularity.chances(self._popularity.epoch_of(step))

    def _load_popularity(self) -> Popularity:
        settings = self._settings
        drift = DEFAULT_DRIFT if settings.expert_drift is None else settings.expert_drift
        lasting: Reals
        if settings.expert_load is None:
            drift = min(drift, settings.skew)
            deviation = math.sqrt(settings.skew**2 - drift**2)
            lasting = lognormal_popularity(deviation, self._layers, self._experts, self._groups, self._seed)
        else:
            shape = self._layers, self._experts, self._top_k
            lasting, account = read_counts(settings.expert_load, *shape, settings.expert_load_columns)
            self.notes, self.warnings = account.notes, account.warnings
        return Popularity(lasting, self._top_k, drift, settings.expert_drift_steps, self._seed)

    def _chunks(self, step: int, end: int) -> Iterator[range]:
        """Runs of steps that share a placement and a popularity."""
        epoch_steps = self._popularity.epoch_steps if self._popularity.drift else NEVER
        while step < end:
            steps = min(end - step, self.steps_to_rebalance(step), epoch_steps - step % epoch_steps)
            yield range(step, step + steps)
            step += steps

    def _place(self, period: int) -> NDArray[np.int64]:
        if not self._settings.balances_experts:
            return place_in_order(self._layers, self._experts, self._ranks)
        load = self._popularity.mean_chances(period * self._period_steps - self._window_steps, self._window_steps)
        return place_by_load(load, self._spare_slots, self._groups, self._domain_of_rank)

    def _tabulate(self, period: int) -> _PeriodTables:
        slots = _Slots(self._placement(period), self._experts)
        chances = slots.chances(self.chances(period * self._period_steps))
        group_picks = np.zeros((self._ranks, self._groups, self._layers))
        if self._group_dispersion:
            rank, layer = np.arange(self._ranks)[:, None, None], np.arange(self._layers)
            np.add.at(group_picks, (rank, slots.experts * self._groups // self._experts, layer), chances)
        tree = RankTree(slots.of_rank, self._top_k)
        dispersions = tree.dispersions(chances, group_picks, self._group_dispersion)
        return _PeriodTables(slots, tree, dispersions, ReadTable(chances, slots.of_rank, self._top_k))

    def _split(self, period: int, epoch: int) -> tuple[Reals, Reals]:
        """For each node of the tree, the share of its rows that go left, and the variance that one row adds."""
        slots, tree, dispersions, _ = self._tables(period)
        left = tree.left_shares(slots.chances(self._popularity.chances(epoch)).sum(axis=1))
        return left, left * (1 - left) * dispersions
