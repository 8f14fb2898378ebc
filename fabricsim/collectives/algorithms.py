"""Each built-in algorithm as phases, for a buffer of any size.

A reduce-scatter mirrors an all-gather, a reduce mirrors a broadcast, and most all-reduces are one of each.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fabricsim.collectives.group import Group
from fabricsim.collectives.patterns import Buffer
from fabricsim.collectives.plan import Ints, Phase


@dataclass(frozen=True, eq=False)
class Schedule:
    phases: list[Phase]
    # Its phases keep different links busy, so chunks that follow each other overlap.
    pipelined: bool = False
    # The member whose shard each block is, where that matters; -1 for an empty block.
    owners: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    # What a member copies to itself.
    own_share: float = 0.0


def _in_domains(buffer: Buffer, group: Group, per_rail: int, algorithm: str, reduces: bool) -> list[Phase]:
    """In each domain, members share the blocks of the rails that they serve, or gather the sums of those."""
    served = np.bincount(group.rails.ravel())
    first, end = group.own_rails * per_rail, (group.own_rails + served) * per_rail
    domains = sorted((members for members in group.domains if len(members) > 1), key=len, reverse=True)
    phases = []
    if algorithm == "in-switch":
        phases = [buffer.through_switches(each, each, first[each], end[each], "gather") for each in domains]
    else:
        for count in dict.fromkeys(map(len, domains)):
            rows = np.array([members for members in domains if len(members) == count])
            if algorithm == "tree":
                phases.append(buffer.ring(rows, first[rows], end[rows], reduces))
            else:
                src = rows[:, :, None]
                phases.append(buffer.send(src, rows[:, None, :], first[src], end[src]))
    if reduces and algorithm != "tree":
        phases = [phase.backwards() for phase in phases]
    return [replace(phase, beside=number > 0) for number, phase in enumerate(phases)]


def _mirrored(phases: list[Phase]) -> list[Phase]:
    return [phase.backwards() for phase in reversed(phases)]


def _shards(group: Group, algorithm: str, reduces: bool, padded: bool = False) -> Schedule:
    """All-gather, or reduce-scatter. `padded` lets a member own a block on every rail that it serves."""
    everyone = np.arange(group.size)
    if algorithm == "ring":
        rings = group.rings()
        block = rings * len(rings) + np.arange(len(rings))[:, None]
        phase = Buffer(np.ones(rings.size)).ring(rings, block, block + 1, reduces)
        return Schedule([phase], owners=np.repeat(everyone, len(rings)))
    if algorithm == "direct":
        src = everyone[:, None]
        phase = Buffer(np.ones(group.size)).send(src, everyone, src, src + 1)
        return Schedule([phase.backwards() if reduces else phase], owners=everyone)
    rails = group.rails
    owned = (group.own_rails[rails] == np.arange(len(rails))[:, None]) | padded
    buffer, block = Buffer(owned.ravel()), np.arange(rails.size).reshape(*rails.shape, 1)
    across = buffer.send(rails[:, :, None], rails[:, None, :], block, block + 1)
    inside = _in_domains(buffer, group, len(group.domains), algorithm, reduces)
    phases = [*inside, across.backwards()] if reduces else [across, *inside]
    return Schedule(phases, len(group.domains) > 1, np.where(owned, rails, -1).ravel())


def _all_reduce(group: Group, algorithm: str) -> Schedule:
    everyone, one_domain = np.arange(group.size), len(group.domains) == 1
    if algorithm == "one-shot":
        return Schedule([replace(Buffer([1]).send(everyone[:, None], everyone, 0, 1), reduces=True)])
    if algorithm == "in-switch" and one_domain:
        return Schedule([Buffer([1]).through_switches(everyone, everyone, 0, 1)])
    if algorithm in ("tree", "in-switch"):
        rows = everyone[None] if one_domain else group.rails
        buffer = Buffer(np.ones(2 * len(rows)))
        down = buffer.down_trees(rows)
        before, after = ([] if one_domain else _in_domains(buffer, group, 2, algorithm, way) for way in (True, False))
        return Schedule([*before, *_mirrored(down), *down, *after], pipelined=True)
    algorithm = "direct" if algorithm == "two-shot" else algorithm
    first, second = (_shards(group, algorithm, reduces, padded=True) for reduces in (True, False))
    return Schedule(first.phases + second.phases, first.pipelined)


def _rooted(group: Group, algorithm: str, root: int, reduces: bool) -> Schedule:
    """Broadcast, or reduce."""
    everyone, one_domain = np.arange(group.size), len(group.domains) == 1
    others, source = np.delete(everyone, root), np.array([root])
    if algorithm == "direct":
        phases = [Buffer([1]).send(root, others, 0, 1)]
    elif algorithm == "ring":
        chains = np.array([np.roll(ring, -int(np.argmax(ring == root))) for ring in group.rings()])
        phases = Buffer(np.ones(len(chains))).chain(chains)
    elif algorithm == "tree" and one_domain:
        phases = Buffer([1, 1]).down_trees(others[None], source)
    elif algorithm == "in-switch" and one_domain:
        phase = Buffer([1]).through_switches(source, others, 0, 1)
        return Schedule([Buffer([1]).through_switches(everyone, source, 0, 1) if reduces else phase])
    else:
        # The root deals its buffer to the rails, trees carry it along them, and each domain puts it together.
        group = Group((0,) * group.size) if algorithm == "two-shot" else group
        rails, root_domain = group.rails, group.domain_of[root]
        buffer, block = Buffer(np.ones(2 * len(rails))), 2 * np.arange(len(rails))
        deal = buffer.send(root, rails[:, root_domain], block, block + 2)
        along = buffer.down_trees(np.delete(rails, root_domain, axis=1), rails[:, root_domain])
        inside = _in_domains(buffer, group, 2, algorithm, reduces)
        phases = [*inside, *_mirrored(along), deal.backwards(reduces=False)] if reduces else [deal, *along, *inside]
        return Schedule(phases, pipelined=len(group.domains) > 1)
    return Schedule(_mirrored(phases) if reduces else phases, pipelined=len(phases) > 1)


def schedule(name: str, algorithm: str, group: Group, root: int) -> Schedule:
    """For every operation but the exchanges."""
    everyone = np.arange(group.size)
    match name:
        case "all_reduce" | "barrier":
            return _all_reduce(group, algorithm)
        case "all_gather" | "reduce_scatter":
            return _shards(group, algorithm, reduces=name == "reduce_scatter")
        case "broadcast" | "reduce":
            return _rooted(group, algorithm, root, reduces=name == "reduce")
        case "scatter" | "gather":
            phase = Buffer(np.ones(group.size)).send(root, everyone, everyone, everyone + 1)
            return Schedule([phase.backwards(reduces=False) if name == "gather" else phase], owners=everyone)
        case "shift":
            return Schedule([Buffer([1]).send(everyone, np.roll(everyone, -1), 0, 1)])
    half = group.size // 2
    return Schedule([Buffer([1]).send(everyone[:half], everyone[half : 2 * half], 0, 1)])
