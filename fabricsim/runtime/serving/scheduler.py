"""One data-parallel rank's queue: first come, first served, as far as its cache allows."""

from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.runtime.serving.cache import Cache, Context
from fabricsim.runtime.serving.calls import Call

if TYPE_CHECKING:
    from fabricsim.runtime.serving.replica import Replica


class Rank:
    def __init__(self, replica: "Replica", lane: int) -> None:
        self.replica, self.lane, self.env, self.engine = replica, lane, replica.env, replica.engine
        self.paging, tp = replica.footprint.paging, replica.pool.tp
        self.gpus = tuple(gpu for stage in replica.stages for gpu in stage[lane * tp : (lane + 1) * tp])
        self.cache = Cache(self.paging, replica.free, lane, self.engine.prefix_cache)
        self.waiting: deque[Call] = deque()
        self.prefilling: deque[Call] = deque()
        # Sent whole by the prefill pool, and ready to decode.
        self.received: deque[Call] = deque()
        self.admitted = 0
        self._sending = simpy.Resource(self.env)
        # Contexts that have blocks here but are still on their way.
        self._arriving: dict[Context, simpy.Event] = {}

    def submit(self, call: Call) -> None:
        call.queued_ps = self.replica.last_queued_ps = int(self.env.now)
        self._enqueue(call, self.waiting)

    def _enqueue(self, call: Call, queue: deque[Call]) -> None:
        queue.append(call)
        self.replica.pending[self] = None
        self.replica.wake()

    def take_chunks(self, budget: int, room: int, planned_ps: int) -> list[tuple[Call, int, int]]:
        """Prefill for one step, of at most `room` calls: each with its tokens already cached and those to add.

        Calls that came after `planned_ps` wait. A context counts as cached once it is scheduled, since whoever shares
        it is scheduled later.
        """
        chunks: list[tuple[Call, int, int]] = []
        while budget > 0 and len(chunks) < room and (self.prefilling or self._admit(planned_ps)):
            if not self.prefilling:
                continue
            call = self.prefilling[0]
            new = call.length - call.computed
            if self.engine.chunked_prefill:
                new = min(new, budget)
            elif new > budget and chunks:
                break
            # A context that is all cached still needs one position's logits.
            chunks.append((call, min(call.computed, call.length - 1), max(1, new)))
            call.computed += new
            call.request.prefill_tokens += new
            budget -= max(1, new)
            if call.computed == call.length:
                self.prefilling.popleft()
        return chunks

    def _admit(self, planned_ps: int) -> bool:
        if not self.waiting or self.admitted >= self.engine.sequences or self.waiting[0].queued_ps > planned_ps:
            return False
        call, cache = self.waiting[0], self.cache
        chain = call.context.chain()
        found, shared_blocks = cache.find(chain)
        blocks = self.paging.blocks(call.end if self.engine.reserve_output else call.length + 1)
        own_blocks = blocks - self.paging.whole_blocks(call.context.tokens)
        if shared_blocks + own_blocks > cache.free[self.lane]:
            return False
        self.waiting.popleft()
        self.admitted += 1
        cache.pin(chain)
        cache.free[self.lane] -= own_blocks
        call.chain, call.computed, call.blocks, call.admitted_ps = chain, found, blocks, int(self.env.now)
        if call.request.queue_ps is None:
            call.request.queue_ps = call.admitted_ps - call.queued_ps
        if call.first_token_ps is None and not call.handed_over:
            call.request.cached_tokens += found
        awaited = [self._arriving[each] for each in chain if each in self._arriving] if self._arriving else []
        if call.source or awaited:
            arrived = self.env.process(self._receive(call, awaited[-1:]))
            self._arriving |= {each: arrived for each in chain if each.tokens > found}
        else:
            self.prefilling.append(call)
        return True

    def _receive(self, call: Call, awaited: list[simpy.Event]) -> Generator[simpy.Event, Any, None]:
        found, source, call.source = call.computed, call.source, None
        lent = call.chain if call.handed_over else source.lend(call.chain) if source else []
        if source and lent and lent[-1].tokens > found:
            yield from source.send(self, lent[-1].tokens - found)
            call.request.moved_tokens += lent[-1].tokens - found
            call.computed = lent[-1].tokens
        yield self.env.all_of(awaited)
        if source:
            source.cache.release(lent)
            source.replica.wake()
        for context in call.chain:
            if context.tokens > found:
                del self._arriving[context]
        self._enqueue(call, self.received if call.handed_over else self.prefilling)
        call.handed_over = False

    def lend(self, chain: list[Context]) -> list[Context]:
        """Pin as much of the chain as is here."""
        found = self.cache.find(chain)[0]
        here = [each for each in chain if each.tokens <= found and each not in self._arriving]
        if not here or self.cache.find(here)[1] > self.cache.free[self.lane]:
            return []
        self.cache.pin(here)
        return here

    def send(self, to: "Rank", tokens: int) -> Generator[simpy.Event, Any, None]:
        """One context at a time. Every GPU there gets its own share; the wider side's GPUs take turns."""
        shard = to.replica.footprint.shard
        total_bytes = shard.tp * sum(shard.cache_bytes(tokens, stage) for stage in range(shard.pp))
        width, pairs = sorted((len(self.gpus), len(to.gpus)))
        with self._sending.request() as turn:
            yield turn
            for first in range(0, pairs, width):
                places = range(first, min(pairs, first + width))
                gpus = tuple(side[place % len(side)] for side in (self.gpus, to.gpus) for place in places)
                operation = Operation("send_recv", gpus, -(-total_bytes // pairs), traffic_class="kv")
                yield self.replica.ledger.start(operation)

    def leave(self, call: Call) -> None:
        """Free the call's blocks. All that it has written becomes its context, which stays cached if there is room."""
        cache, before = self.cache, call.context
        self.admitted -= 1
        cache.evict()
        cache.free[self.lane] += call.blocks - self.paging.whole_blocks(before.tokens)
        if self.replica.prefills_only:
            return
        call.context = before.extend(call.length - before.tokens)
        written = [call.context] * (call.context is not before)
        cache.pin(written)
        cache.release(call.chain + written)

    def preempt(self, call: Call) -> None:
        self.leave(call)
        call.request.preemptions += 1
        self.waiting.appendleft(call)
        self.replica.pending[self] = None
