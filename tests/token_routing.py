"""Routers for tests, and their reference: tokens routed one at a time, as a model's gate does it."""

import numpy as np

from fabricsim.compute.routing.router import Router
from fabricsim.spec.experts import ExpertSettings

# Experts, top k, groups and top groups.
DEEPSEEK, QWEN, MIXTRAL = (256, 8, 8, 4), (128, 8, 1, 1), (8, 2, 1, 1)


def route_tokens(log_weights, tokens, top_k, groups, top_groups, random):
    """[tokens, top_k] of experts. As in DeepSeek-V3, a group's score is the sum of its two best."""
    scores = (log_weights + random.gumbel(size=(tokens, len(log_weights)))).astype(np.float32)
    if top_groups < groups:
        by_group = scores.reshape(tokens, groups, -1)
        group_scores = np.sort(by_group, axis=2)[:, :, -2:].sum(axis=2)
        by_group[group_scores < np.sort(group_scores, axis=1)[:, [-top_groups]]] = -np.inf
    return np.argpartition(-scores, top_k - 1, axis=1)[:, :top_k]


def count_on_ranks(picks, placement, tokens, steps, random):
    """Rows and slots read, each [steps, ranks], of batches drawn from `picks`. A row goes to any copy of its expert."""
    experts = placement.ravel()
    slots = np.argsort(experts, kind="stable")[(experts < 0).sum() :]
    copies = np.bincount(experts[slots])
    first_copy = np.cumsum(copies) - copies
    chosen = picks[random.integers(len(picks), size=(steps, tokens))].reshape(steps, -1)
    slot = slots[first_copy[chosen] + random.integers(copies[chosen])] + np.arange(steps)[:, None] * experts.size
    counts = np.bincount(slot.ravel(), minlength=steps * experts.size).reshape(steps, *placement.shape)
    return counts.sum(axis=2), (counts > 0).sum(axis=2)


def make_router(ranks=8, *, model=DEEPSEEK, layers=4, domain=1024, seed=0, stream=0, **settings):
    domain_of_rank = tuple(rank // domain for rank in range(ranks))
    keys = dict(zip(("experts", "top_k", "groups", "top_groups"), model, strict=True))
    return Router(
        ExpertSettings(**settings), **keys, layers=layers, domain_of_rank=domain_of_rank, seed=seed, stream=stream
    )


def counts_csv(counts, first_layer=0):
    header = ["layer", *(f"e{expert}" for expert in range(len(counts[0])))]
    rows = [[layer, *row] for layer, row in enumerate(counts, first_layer)]
    return "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])
