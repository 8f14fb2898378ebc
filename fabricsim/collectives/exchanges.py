"""All-to-all, even or not, and expert dispatch and combine."""

from dataclasses import replace

import numpy as np

from fabricsim.collectives.algorithms import Schedule
from fabricsim.collectives.experts import copies_per_token, reach_table, tokens_to
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import ExpertRouting
from fabricsim.collectives.patterns import exchange
from fabricsim.collectives.plan import Floats, Ints
from fabricsim.loops.ports import expert_amounts
from fabricsim.packet.native.loops import compiled

EXCHANGES = ("all_to_all", "dispatch", "combine")
_FORWARDED = ("hierarchical", "normal")
ONCE_PER_RANK = ("one-sided", "two-sided", "normal")


def is_forwarded(algorithm: str, group: Group) -> bool:
    """Whether data crosses the scale-out network once for each domain, and is handed on inside it."""
    return algorithm in _FORWARDED and len(group.domains) > 1


def of_shares(shares: Floats, algorithm: str, group: Group, to_domains: Floats | None = None) -> Schedule:
    """`shares` has a row per sender. Where they are forwarded, `to_domains` may cross the network in their place."""
    own_share = float(shares.diagonal().max())
    if not is_forwarded(algorithm, group):
        return Schedule([exchange(shares)], own_share=own_share)
    # Data crosses on its sender's rail, and the member that it lands on hands it on inside the domain.
    everyone = np.arange(group.size)
    landings = group.rails[group.own_rails]
    if to_domains is None:
        to_domains = np.stack([shares[:, members].sum(axis=1) for members in group.domains], axis=1)
    across, inside, on_rail = np.zeros_like(shares), np.zeros_like(shares), np.zeros(shares.shape, dtype=bool)
    across[everyone[:, None], landings], on_rail[everyone[:, None], landings] = to_domains, True
    np.add.at(inside, (landings[:, group.domain_ids], everyone), shares)
    phases = [exchange(across, on_rail), exchange(inside, group.domain_ids[:, None] == group.domain_ids)]
    return Schedule(phases, pipelined=True, own_share=own_share)


def of_experts(name: str, routing: ExpertRouting, algorithm: str, group: Group, drawn: bool) -> Schedule:
    """In tokens, as `drawn`; or else what one token on each rank is expected to send."""

    def copies(place_of_rank: np.ndarray, once: bool) -> Floats:
        if drawn:
            return tokens_to(routing, place_of_rank, once).astype(np.float64)
        return np.tile(copies_per_token(routing, place_of_rank, once), (group.size, 1))

    to_ranks = copies(np.arange(group.size), algorithm in ONCE_PER_RANK)
    found = of_shares(to_ranks, algorithm, group, copies(group.domain_ids, True) if algorithm in _FORWARDED else None)
    return _returned(found) if name == "combine" else found


def expert_copies(
    name: str, routing: ExpertRouting, algorithm: str, group: Group, tokens: Ints, rows: Ints
) -> tuple[Floats, Floats]:
    """The totals of `of_experts` without its schedule: what each member sends, and receives.

    `rows` are [draws, repeats, members]. The totals have an axis before those, for the fabric and any network beyond.
    """
    domains, total, forwarded = len(group.domains), sum(tokens.tolist()), is_forwarded(algorithm, group)
    if domains == 1:
        weights = [tokens, total - tokens]
    elif forwarded:
        # The tokens that a member hands on in its domain: its own, and those that land on it.
        handed = np.bincount(group.rails[group.own_rails].ravel(), tokens.repeat(domains), group.size)
        weights = [handed, total - handed, tokens, handed - tokens]
    else:
        near = np.bincount(group.domain_ids, tokens)[group.domain_ids]
        weights = [tokens, near - tokens, tokens, total - near]
    tables = reach_table(routing, group.size, algorithm in ONCE_PER_RANK), reach_table(routing, domains, forwarded)
    room = np.empty(domains, np.int64), np.empty((3, group.size))
    sent, received = np.empty((2, min(2, domains), *rows.shape))
    places = group.domain_ids, np.array(weights, np.float64)
    compiled(expert_amounts)(np.ascontiguousarray(rows), routing.top_k, *tables, *places, *room, sent, received)
    return (received, sent) if name == "combine" else (sent, received)


def of_record(name: str, bytes_between: Floats, algorithm: str, group: Group) -> Schedule:
    """A combine that is forwarded retraces the dispatch that it answers."""
    if name == "combine":
        return _returned(of_shares(bytes_between.T, algorithm, group))
    return of_shares(bytes_between, algorithm, group)


def _returned(dispatch: Schedule) -> Schedule:
    return replace(dispatch, phases=[phase.backwards() for phase in reversed(dispatch.phases)])
