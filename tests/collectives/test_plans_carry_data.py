"""Symbolic data through every Plan. A block is a number that counts each rank's contributions to it."""

import numpy as np
import pytest
from collective_runs import ALGORITHMS_OF

from fabricsim.collectives.choice import schedule_of
from fabricsim.collectives.experts import tokens_to
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import ExpertRouting, Operation
from fabricsim.collectives.planner import make_plan
from fabricsim.spec.library import Library
from fabricsim.spec.scenario import load_system

RANKS = (1, 2, 3, 6, 24, 72, 73)
SYSTEMS = {
    "one domain": load_system("sue-256").topology,
    "servers": load_system("hgx-h100", {"gpus": 256}).topology,
    "racks": load_system("gb200-nvl72", {"gpus": 144}).topology,
    "meshes": load_system("mi300x", {"gpus": 256}).topology,
}
# Also out of order, and with another number of members in each server.
PLACEMENTS = [tuple(range(ranks)) for ranks in RANKS] + [(17, 3, 40, 16, 2, 1, 80, 18, 19)]


def carry(plan, blocks):
    """What each member holds at the end, by block and contributor. Each contributor is a digit in base 4."""
    held = np.repeat(np.array([4**rank for rank in range(plan.members)], dtype=object)[:, None], blocks, axis=1)
    for phase in plan.phases:
        rows = phase.blocks.copy()
        for _ in range(phase.repeat):
            before = held.copy()
            if phase.switched:
                total = np.zeros(blocks, dtype=object)
                for src, _, first, end in rows[rows[:, 1] < 0]:
                    total[first:end] += before[src, first:end]
                if phase.split != "scatter":
                    held[phase.dst] = total
                for _, dst, first, end in rows[rows[:, 0] < 0]:
                    held[dst, first:end] = before[phase.src, first:end].sum(axis=0)
                continue
            assert set(map(tuple, rows[:, :2].tolist())) == set(zip(phase.src, phase.dst, strict=True))
            for src, dst, first, end in rows.tolist():
                held[dst, first:end] = before[src, first:end] + (held[dst, first:end] if phase.reduces else 0)
            if phase.repeat > 1:
                rows[:, 2:] = np.roll(rows[:, 2:].reshape(-1, phase.repeat + 1, 2), 1, axis=1).reshape(-1, 2)
    return held


def cases(*names):
    return [(name, algorithm) for name in names for algorithm in ALGORITHMS_OF[name]]


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(
    ("name", "algorithm"), cases("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
)
def test_each_rank_ends_with_the_right_contributions(system, name, algorithm):
    topology = SYSTEMS[system]
    for gpus in PLACEMENTS:
        if system == "racks" and algorithm == "ring" and len(gpus) == 73:
            gpus = tuple(range(66, 73))
        ranks, root = len(gpus), len(gpus) // 3
        operation = Operation(name, gpus, 2**20, algorithm, root)
        plan = make_plan(operation, Library(), topology)
        assert plan.algorithm == algorithm or (system, algorithm) == ("meshes", "in-switch")
        owners = (
            schedule_of(operation, plan.algorithm, Group.of(gpus, topology)).owners if ranks > 1 else np.zeros(1, int)
        )
        blocks = max([1, len(owners), *(phase.blocks[:, 3].max() for phase in plan.phases)])
        held, everyone = carry(plan, blocks), sum(4**rank for rank in range(ranks))
        used = np.flatnonzero(owners >= 0)
        match name:
            case "all_reduce":
                assert (held == everyone).all()
            case "broadcast":
                assert (held == 4**root).all()
            case "reduce":
                assert (held[root] == everyone).all()
            case "all_gather":
                assert (held[:, used] == [4 ** int(owner) for owner in owners[used]]).all()
            case "reduce_scatter":
                assert (held[owners[used], used] == everyone).all()
        if name in ("all_gather", "reduce_scatter"):
            assert set(np.bincount(owners[used], minlength=ranks)) == {len(used) // ranks}


def matrix(phase, ranks):
    sizes = np.zeros((ranks, ranks), dtype=np.int64)
    sizes[phase.src, phase.dst] = phase.size_bytes
    return sizes


@pytest.mark.parametrize("gpus", PLACEMENTS[1:])
@pytest.mark.parametrize(("name", "algorithm"), cases("all_to_all", "dispatch", "combine"))
def test_recorded_bytes_reach_their_rank(gpus, name, algorithm):
    ranks, domains = len(gpus), np.array(gpus) // 8
    wanted = np.random.default_rng(ranks).integers(0, 4, (ranks, ranks)) * 16
    operation = Operation(name, gpus, algorithm=algorithm, bytes_between=tuple(map(tuple, wanted.tolist())))
    plan = make_plan(operation, Library(), SYSTEMS["servers"])
    hops = [matrix(phase, ranks) * plan.chunks for phase in plan.phases]
    if algorithm not in ("hierarchical", "normal") or len(set(domains)) == 1:
        assert (hops[0] == wanted - np.diag(wanted.diagonal())).all()
        return
    if name == "combine":
        wanted, hops = wanted.T, [hop.T for hop in reversed(hops)]
    # Follow every pair's bytes: over the one message that its sender has for that domain, then inside it.
    across, inside = hops
    first = plan.phases[-1].backwards() if name == "combine" else plan.phases[0]
    for src in range(ranks):
        for dst in range(ranks):
            via = src
            if domains[src] != domains[dst]:
                (via,) = [each for each in first.dst[first.src == src] if domains[each] == domains[dst]]
                across[src, via] -= wanted[src, dst]
            inside[via, dst] -= wanted[src, dst] * (via != dst)
    assert not across.any()
    assert not inside.any()


@pytest.mark.parametrize("ranks", RANKS[1:])
@pytest.mark.parametrize("algorithm", ALGORITHMS_OF["dispatch"])
def test_combine_returns_what_dispatch_sent(ranks, algorithm):
    routing = ExpertRouting(16, 8, 256, skew=1.0, seed=3)
    plans = [
        make_plan(Operation(name, tuple(range(ranks)), 64, algorithm, routing=routing), Library(), SYSTEMS["servers"])
        for name in ("dispatch", "combine")
    ]
    out, back = (sum(matrix(phase, ranks) for phase in plan.phases) * plan.chunks for plan in plans)
    assert out.any()
    assert (out == back.T).all()
    if algorithm in ("low-latency", "direct"):
        kept = tokens_to(routing, np.arange(ranks), once=False).diagonal()
        assert (out.sum(axis=1) == (16 * 8 - kept) * 64).all()


@pytest.mark.parametrize("ranks", RANKS[1:])
def test_scatter_and_gather_move_each_ranks_own_block(ranks):
    def held(name):
        return carry(make_plan(Operation(name, tuple(range(ranks)), 99, root=1), Library(), SYSTEMS["servers"]), ranks)

    assert held("scatter").diagonal().tolist() == [4**1] * ranks
    assert held("gather")[1].tolist() == [4**rank for rank in range(ranks)]


@pytest.mark.parametrize("ranks", RANKS)
def test_transfers_pair_ranks_up(ranks):
    def pairs(name):
        plan = make_plan(Operation(name, tuple(range(ranks)), 5), Library(), SYSTEMS["servers"])
        return list(zip(*(column.tolist() for column in plan.traffic()), strict=True))

    assert pairs("send_recv") == [(rank, rank + ranks // 2, 5) for rank in range(ranks // 2)]
    assert pairs("shift") == [(rank, (rank + 1) % ranks, 5) for rank in range(ranks) if ranks > 1]
