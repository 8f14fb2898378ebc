"""The router's draw, and what it means for traffic. `compute/routing/` makes the tables, and explains them."""

import math

import numpy as np

from fabricsim.loops.arrays import Floats1, Floats2, Ints1, Ints2, Ints3, Singles1, Singles2, Singles4

POINTS_PER_OCTAVE = 3
# Up to here it matters how many tokens a rank's rows came from.
_FEW_TOKENS = 16
# What rounding up or down at random adds to a variance.
_ROUNDING_VARIANCE = 1 / 6


def _whole_number(mean: float, variance: float, low: float, high: float, normal: float, uniform: float) -> float:
    """From `low` to `high`. The noise is cut off equally on both sides, since cutting one tail would shift the mean."""
    room = max(min(mean - low, high - mean), 0.0)
    offset = max(-room, min(room, math.sqrt(max(variance - _ROUNDING_VARIANCE, 0.0)) * normal))
    return min(high, max(low, np.floor(mean + offset + uniform)))


def draw_rows(
    tokens: int,
    top_k: int,
    left_shares: Singles2,
    variances: Singles2,
    halves: Ints2,
    most_per_token: Floats1,
    leaf_of_rank: Ints1,
    normal: Singles1,
    uniform: Singles1,
    offsets: Ints2,
    nodes: Floats2,
    rows: Ints3,
) -> None:
    """Fills [steps, layers, ranks]. Each step's noise starts at its `offsets`, and `nodes` is room to work in."""
    steps, layers, ranks = rows.shape
    for step in range(steps):
        nodes[0].fill(tokens * top_k)
        for split in range(len(halves)):
            whole, left, right = nodes[split], nodes[halves[split, 0]], nodes[halves[split, 1]]
            most_left, most_right = most_per_token[halves[split, 0]] * tokens, most_per_token[halves[split, 1]] * tokens
            first = split * layers
            normals, uniforms = normal[offsets[step, 0] + first :], uniform[offsets[step, 1] + first :]
            for layer in range(layers):
                total = whole[layer]
                mean, variance = total * left_shares[split, layer], total * variances[split, layer]
                low, high = max(total - most_right, 0.0), min(total, most_left)
                left[layer] = _whole_number(mean, variance, low, high, normals[layer], uniforms[layer])
                right[layer] = total - left[layer]
        for layer in range(layers):
            for rank in range(ranks):
                rows[step, layer, rank] = nodes[leaf_of_rank[rank], layer]


def draw_reads(
    tokens: int,
    rows: Ints3,
    slots: Ints1,
    all_read_from: Singles2,
    picks: Singles2,
    table: Singles4,
    normal: Singles1,
    uniform: Singles1,
    offsets: Ints2,
    reads: Ints3,
) -> None:
    """Fills the slots read, shaped as `rows`. `table` is [points, layers, ranks, intercept, slope or variance]."""
    steps, layers, ranks = rows.shape
    most_rows = 2.0 ** ((len(table) - 1) / POINTS_PER_OCTAVE)
    for step in range(steps):
        for layer in range(layers):
            normals, uniforms = normal[offsets[step, 0] + layer * ranks :], uniform[offsets[step, 1] + layer * ranks :]
            for rank in range(ranks):
                own = rows[step, layer, rank]
                if own >= all_read_from[layer, rank]:
                    reads[step, layer, rank] = slots[rank]
                    continue
                # A slot gets at most one row from each token.
                low, high = float(math.ceil(own / tokens)), float(min(own, slots[rank]))
                if low >= high:
                    reads[step, layer, rank] = high
                    continue
                within = min(float(own), most_rows)
                point = table[int(math.log2(within) * POINTS_PER_OCTAVE), layer, rank]
                mean = point[0] + point[1] * within
                if tokens <= _FEW_TOKENS:
                    # The table takes these rows to come from as many tokens as they usually would; fewer collide less.
                    usual_tokens = max(within / picks[layer, rank], 1.5)
                    mean = within - (within - mean) * ((1 - 1 / tokens) / (1 - 1 / usual_tokens))
                reads[step, layer, rank] = _whole_number(mean, point[2], low, high, normals[rank], uniforms[rank])


def copies_to(rows: Ints1, top_k: int, reach_per_copy: Floats1, copies: Floats1) -> float:
    """Fills the copies that a token sends to each place, given the places' rows, and returns their sum.

    With a table, which is by the square root of a place's share of the rows, it sends at most one.
    """
    points, total_rows, total = len(reach_per_copy) - 1, 0, 0.0
    for place in range(len(rows)):
        total_rows += rows[place]
    per_row = 1 / max(1, total_rows)
    for place in range(len(rows)):
        share = rows[place] * per_row
        own = share * top_k
        copies[place] = min(1.0, own * reach_per_copy[int(math.sqrt(share) * points)]) if points > 0 else own
        total += copies[place]
    return total
