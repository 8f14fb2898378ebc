"""Sending a context's cache and state from one data-parallel rank to another, whole or while it is prefilled.

Layer by layer, a step's layers but the last are sent from its start, and not paced over it.
"""

from collections.abc import Callable, Generator
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.runtime.serving.cache import Context
from fabricsim.runtime.serving.guard import VOID
from fabricsim.runtime.serving.memory import Footprint
from fabricsim.spec.units import ceil_div

if TYPE_CHECKING:
    from fabricsim.runtime.serving.replica import Replica
    from fabricsim.runtime.serving.scheduler import Rank

_Process = Generator[simpy.Event, Any, None]
# It gives whether all the data came.
Copying = Generator[simpy.Event, Any, bool]


class Outside(NamedTuple):
    """Host memory or a store, as the source of one sequence's cache. It lends as a Rank does, but pins nothing."""

    # That of the sequence.
    replica: "Replica"
    lend: Callable[[list[Context]], list[Context]]
    read: Callable[[int], Copying]
    # Whether it can give more than so many of a chain's tokens. Asked once, when the sequence is admitted.
    has_more: Callable[[list[Context], int], bool]

    def release_lent(self, chain: list[Context]) -> None:
        pass


def context_bytes(footprint: Footprint, tokens: int, held: int) -> int:
    """What a rank's GPUs need of a context, if they have the cache of its first `held` tokens."""
    return sum(
        shard.tp * (shard.cache_bytes(tokens, stage, held) + shard.state_bytes(stage))
        for shard in footprint.cached
        for stage in range(shard.pp)
    )


def _token_bytes(footprint: Footprint) -> float:
    """Of the layers that keep every token. Windows and states are final only when the prompt is."""
    return sum(shard.tp * shard.token_bytes(stage) for shard in footprint.cached for stage in range(shard.pp))


def send_between(replica: "Replica", senders: tuple[int, ...], receivers: tuple[int, ...], total_bytes: int) -> Copying:
    """Every GPU gets its own share; the wider side's GPUs take turns."""
    width, pairs = sorted((len(senders), len(receivers)))
    scale_out = replica.pipeline.target.workload.cache_network == "scale-out"
    for first in range(0, pairs, width):
        places = range(first, min(pairs, first + width))
        gpus = tuple(side[place % len(side)] for side in (senders, receivers) for place in places)
        operation = Operation("send_recv", gpus, ceil_div(total_bytes, pairs), traffic_class="kv", scale_out=scale_out)
        if VOID in (yield replica.ledger.start(operation)).values():
            return False
    return True


def send(source: "Rank | Outside", to: "Rank", total_bytes: int) -> Copying:
    """One transfer from a rank at a time. Data lost between ranks stops their replicas, which the caller sees."""
    if isinstance(source, Outside):
        return (yield from source.read(total_bytes))
    with source.sending.request() as turn:
        yield turn
        yield from send_between(source.replica, source.gpus, to.gpus, total_bytes)
    return True


def send_in_pieces(source: "Rank", to: "Rank", progress: simpy.Store, tokens: int, held: int) -> _Process:
    """As each step of the prefill starts and ends, `progress` gets the tokens it reaches and whether it has ended."""
    footprint, by_layer = to.replica.footprint, source.engine.cache_transfer == "layer"
    total_bytes, token_bytes = context_bytes(footprint, tokens, held), _token_bytes(footprint)
    sent_bytes, reached, has_ended = 0, 0, False
    while not (reached == tokens and has_ended):
        reached, has_ended = yield progress.get()
        ready_bytes = total_bytes if reached == tokens else ceil(max(0, reached - held) * token_bytes)
        if not has_ended:
            last_layer_bytes = ceil_div(ready_bytes - sent_bytes, footprint.shard.model.layers)
            ready_bytes = ready_bytes - last_layer_bytes if by_layer else 0
        if ready_bytes > sent_bytes:
            yield from send(source, to, ready_bytes - sent_bytes)
            sent_bytes = ready_bytes
