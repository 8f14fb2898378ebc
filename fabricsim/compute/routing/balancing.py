"""Which expert each slot of each rank holds: in order, or by load as DeepSeek's balancer (EPLB) does it.

A placement is [layers, ranks, slots of the fullest rank] of expert numbers. All layers are worked on at once.
"""

import math

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Loads = NDArray[np.floating]

# Where a rank has fewer slots than the fullest.
NO_SLOT = -1


def slots_per_rank(experts: int, redundant: int, ranks: int) -> int:
    """On the fullest rank."""
    return math.ceil((experts + redundant) / ranks)


def _even_split(slots: int, ranks: int) -> Ints:
    return np.bincount(np.arange(slots) * ranks // slots, minlength=ranks)


def place_in_order(layers: int, experts: int, ranks: int) -> Ints:
    """More ranks than experts hold copies of them."""
    slots = max(experts, ranks)
    room = _even_split(slots, ranks)
    placement = np.full((layers, ranks, room.max()), NO_SLOT)
    placement[:, np.arange(room.max()) < room[:, None]] = np.arange(slots) * experts // slots
    return placement


def _replicate(load: Loads, slots: int) -> tuple[Ints, Loads]:
    """Each slot's expert and load. A spare slot goes to the expert with the most load for each copy."""
    layers, experts = load.shape
    each, copies, load_per_copy = np.arange(layers), np.ones_like(load), load.copy()
    expert_of_slot = np.tile(np.arange(slots), (layers, 1))
    for slot in range(experts, slots):
        expert_of_slot[:, slot] = hottest = load_per_copy.argmax(axis=1)
        copies[each, hottest] += 1
        load_per_copy[each, hottest] = load[each, hottest] / copies[each, hottest]
    return expert_of_slot, np.take_along_axis(load_per_copy, expert_of_slot, axis=1)


def _pack(items: Ints, load: Loads, room: Ints) -> Ints:
    """[layers, bins, places] of `items`. Heaviest first, each goes to the lightest bin that has room."""
    if room.max() == 1:
        return items[:, :, None]
    layers, each = len(items), np.arange(len(items))
    packed = np.full((layers, len(room), room.max()), NO_SLOT)
    bin_load, used = np.zeros((layers, len(room))), np.zeros((layers, len(room)), np.int64)
    for item in np.argsort(-load, axis=1, kind="stable").T:
        lightest = bin_load.argmin(axis=1)
        place = used[each, lightest]
        packed[each, lightest, place] = items[each, item]
        used[each, lightest] = place + 1
        bin_load[each, lightest] += np.where(place + 1 == room[lightest], np.inf, load[each, item])
    return packed


def balanced_domains(slots: int, groups: int, domain_of_rank: tuple[int, ...]) -> int:
    """How many domains get whole groups of experts; 1 if the groups or the slots cannot be shared out equally."""
    sizes = np.unique(domain_of_rank, return_counts=True)[1]
    if groups % len(sizes) or slots % len(sizes) or sizes.min() < sizes.max():
        return 1
    return len(sizes)


def place_by_load(load: Loads, redundant: int, groups: int, domain_of_rank: tuple[int, ...]) -> Ints:
    """Groups are packed onto domains, and each domain then copies and packs its own experts."""
    (layers, experts), ranks = load.shape, len(domain_of_rank)
    slots = max(experts + redundant, ranks)
    domains = balanced_domains(slots, groups, domain_of_rank)
    members = np.tile(np.arange(experts), (layers, 1))
    if domains > 1:
        group_load = load.reshape(layers, groups, -1).sum(axis=2)
        packed = _pack(members[:, :groups], group_load, _even_split(groups, domains))
        members = np.arange(experts).reshape(groups, -1)[packed].reshape(layers, experts)
    # From here on a row is one domain of one layer.
    member_load = np.take_along_axis(load, members, axis=1).reshape(layers * domains, -1)
    member_of_slot, slot_load = _replicate(member_load, slots // domains)
    expert_of_slot = np.take_along_axis(members.reshape(layers * domains, -1), member_of_slot, axis=1)
    placement = _pack(expert_of_slot, slot_load, _even_split(slots // domains, ranks // domains))
    placement = placement.reshape(layers, ranks, -1)
    if domains > 1:
        return placement[:, np.argsort(np.argsort(domain_of_rank, kind="stable"))]
    return placement


def _holdings(placement: Ints, experts: int) -> Ints:
    """One sorted number for each (layer, expert, rank) that the placement has."""
    layer, rank, slot = np.nonzero(placement != NO_SLOT)
    return np.unique((layer * experts + placement[layer, rank, slot]) * placement.shape[1] + rank)


def weight_moves(before: Ints, after: Ints, experts: int, domain_of_rank: tuple[int, ...]) -> Ints:
    """[from rank, to rank]: how many experts' weights are sent, over all layers.

    A rank receives only what it lacks, and once. Holders take turns to send: those in its own domain, if there are any.
    """
    ranks = len(domain_of_rank)
    domain = np.unique(domain_of_rank, return_inverse=True)[1]
    held = _holdings(before, experts)
    weights, holder = np.divmod(held, ranks)
    wanted, receiver = np.divmod(np.setdiff1d(_holdings(after, experts), held, assume_unique=True), ranks)
    # Sorted by weights and then by domain, both the near holders and all holders are a range.
    places = weights * ranks + domain[holder]
    order = np.argsort(places, kind="stable")
    places, holder = places[order], holder[order]
    bounds = np.array([[0], [1]])
    near = np.searchsorted(places, wanted * ranks + domain[receiver] + bounds)
    anywhere = np.searchsorted(places, (wanted + bounds) * ranks)
    first, end = np.where(near[1] > near[0], near, anywhere)
    sender = holder[first + np.arange(len(wanted)) % (end - first)]
    return np.bincount(sender * ranks + receiver, minlength=ranks * ranks).reshape(ranks, ranks)
