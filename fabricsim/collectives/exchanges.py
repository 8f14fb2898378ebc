"""All-to-all, even or not, and expert dispatch and combine."""

from dataclasses import replace

import numpy as np

from fabricsim.collectives.algorithms import Schedule
from fabricsim.collectives.experts import copies_of_rows, copies_per_token, tokens_to
from fabricsim.collectives.group import Group
from fabricsim.collectives.operation import ExpertRouting
from fabricsim.collectives.patterns import exchange
from fabricsim.collectives.plan import Floats, Ints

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
    """The totals of `of_experts` without its schedule, for many draws of `rows` at once: what each member sends, and
    receives. The first axis is the network, the fabric first, and the last is the members.
    """
    copies, total = copies_of_rows(routing, rows, algorithm in ONCE_PER_RANK), tokens.sum()
    if len(group.domains) == 1:
        sent, received = (copies.sum(axis=-1, keepdims=True) - copies)[None], copies[None]
        # In place, since these arrays are large and this runs at every step.
        sent *= tokens.astype(np.float64)
        received *= (total - tokens).astype(np.float64)
        return (received, sent) if name == "combine" else (sent, received)
    domains, in_domain = group.domain_ids, group.domain_ids[:, None] == np.arange(len(group.domains))
    inside = (copies @ in_domain)[..., domains]
    if algorithm in _FORWARDED:
        crossing = copies_of_rows(routing, rows @ in_domain, once=True)
        # The tokens that a member hands on in its domain: its own, and those that land on it.
        handed = np.bincount(group.rails[group.own_rails].ravel(), np.repeat(tokens, len(group.domains)), group.size)
        own = crossing[..., domains]
        sent = np.stack([handed * (inside - copies), tokens * (crossing.sum(axis=-1, keepdims=True) - own)])
        received = np.stack([copies * (total - handed), own * (handed - tokens)])
    else:
        near = (tokens @ in_domain)[domains]
        sent = tokens * np.stack([inside - copies, copies.sum(axis=-1, keepdims=True) - inside])
        received = np.stack([copies * (near - tokens), copies * (total - near)])
    return (received, sent) if name == "combine" else (sent, received)


def of_record(name: str, bytes_between: Floats, algorithm: str, group: Group) -> Schedule:
    """A combine that is forwarded retraces the dispatch that it answers."""
    if name == "combine":
        return _returned(of_shares(bytes_between.T, algorithm, group))
    return of_shares(bytes_between, algorithm, group)


def _returned(dispatch: Schedule) -> Schedule:
    return replace(dispatch, phases=[phase.backwards() for phase in reversed(dispatch.phases)])
