"""The experts of the busiest GPU, which every other waits for at the end of a layer."""

from typing import NamedTuple

import numpy as np

from fabricsim.compute.routing.balancing import NO_SLOT
from fabricsim.compute.routing.router import Router
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Block, expert_ops
from fabricsim.spec.experts import ExpertSettings

_STEPS = 16
# On Hopper, multiplying about this many rows takes as long as reading an expert's weights.
_ROWS_PER_READ = 256


class BusiestLoad(NamedTuple):
    """Means over the layers and a few steps."""

    rows: int
    experts_read: int
    # Of those rows, for each of those experts, the most popular first.
    shares: tuple[float, ...]
    warnings: list[str]

    def put_into(self, shard: Shard, block: Block) -> Block:
        if not (block.layer and block.layer.experts):
            return block
        ops = dict(expert_ops(shard, block.layer.experts, self.rows, self.experts_read))
        return block._replace(items=tuple((name, ops.get(name, item)) for name, item in block.items))


def busiest_load(shard: Shard, settings: ExpertSettings, tokens: int) -> BusiestLoad:
    """`tokens` are those of all ranks together. The router is the one that a replay draws its traffic from."""
    model, moe = shard.model, shard.model.experts
    assert moe
    layers = model.expert_layers
    shape = {"experts": moe.count, "top_k": moe.top_k, "groups": moe.groups, "top_groups": moe.top_groups}
    router = Router(settings, layers=layers, domain_of_rank=(0,) * shard.ep, seed=0, **shape)
    load = router.draw(0, _STEPS, tokens)
    busiest = (load.experts_read + load.rows / _ROWS_PER_READ).argmax(axis=2, keepdims=True)
    rows, read = (max(1, round(np.take_along_axis(each, busiest, 2).mean())) for each in load)
    slots = []
    for placement, chances, rank in zip(router.placement(0), router.chances(0), busiest[0, :, 0], strict=True):
        copies = np.bincount(placement[placement != NO_SLOT], minlength=moe.count)
        own = np.where(placement[rank] == NO_SLOT, 0, (chances / copies)[placement[rank]])
        slots.append(np.sort(own / own.sum())[::-1][:read])
    shares = np.mean(slots, axis=0)
    return BusiestLoad(rows, read, tuple((shares / shares.sum()).tolist()), router.warnings)
