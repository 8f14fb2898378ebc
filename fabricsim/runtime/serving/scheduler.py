"""One data-parallel rank's queue: first come, first served, as far as its cache allows."""

from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import simpy

from fabricsim.runtime.serving.cache import Cache, Context
from fabricsim.runtime.serving.sequences import Sequence
from fabricsim.runtime.serving.transfers import Outside, context_bytes, send, send_in_pieces

if TYPE_CHECKING:
    from fabricsim.runtime.serving.replica import Replica


class Rank:
    def __init__(self, replica: "Replica", number: int) -> None:
        self.replica, self.number, self.env, self.engine = replica, number, replica.env, replica.engine
        self.paging, tp = replica.footprint.paging, replica.pool.tp
        self.gpus = tuple(gpu for stage in replica.stages for gpu in stage[number * tp : (number + 1) * tp])
        self.cache = Cache(self.paging, replica.free, number, self.engine.prefix_cache)
        self.waiting: deque[Sequence] = deque()
        self.prefilling: deque[Sequence] = deque()
        # Sent whole by the prefill pool, and ready to decode.
        self.received: deque[Sequence] = deque()
        self.admitted = 0
        self.sending = simpy.Resource(self.env)
        # Contexts that have blocks here but are still on their way.
        self._arriving: dict[Context, simpy.Event] = {}

    def submit(self, sequence: Sequence) -> None:
        sequence.queued_ps = self.replica.last_queued_ps = int(self.env.now)
        self.replica.accept(sequence)
        self._enqueue(sequence, self.waiting)

    def _enqueue(self, sequence: Sequence, queue: deque[Sequence]) -> None:
        queue.append(sequence)
        self.replica.pending[self] = None
        self.replica.wake(for_call=queue is self.waiting)

    def take_chunks(self, budget: int, room: int, planned_ps: int) -> list[tuple[Sequence, int, int]]:
        """Prefill for one step, of at most `room` sequences: each with its tokens already cached and those to add.

        Sequences that came after `planned_ps` wait. A context counts as cached once it is scheduled, since whoever
        shares it is scheduled later.
        """
        chunks: list[tuple[Sequence, int, int]] = []
        while budget > 0 and len(chunks) < room and (self.prefilling or self._admit(planned_ps)):
            if not self.prefilling:
                continue
            sequence = self.prefilling[0]
            new = sequence.length - sequence.computed
            if self.engine.chunked_prefill:
                new = min(new, budget)
            elif new > budget and chunks:
                break
            # A context that is all cached still needs one position's logits.
            chunks.append((sequence, min(sequence.computed, sequence.length - 1), max(1, new)))
            sequence.computed += new
            sequence.request.prefill_tokens += new
            budget -= max(1, new)
            if sequence.computed == sequence.length:
                self.prefilling.popleft()
        return chunks

    def _admit(self, planned_ps: int) -> bool:
        if not self.waiting or self.admitted >= self.engine.sequences or self.waiting[0].queued_ps > planned_ps:
            return False
        sequence, cache = self.waiting[0], self.cache
        chain = sequence.context.chain()
        found, shared_blocks = cache.find(chain)
        resumed = cache.resumable(chain, found)
        blocks = self.paging.blocks(sequence.end if self.engine.reserve_output else sequence.length + 1)
        own_blocks = blocks - self.paging.whole_blocks(sequence.context.tokens)
        if shared_blocks + own_blocks > cache.free[self.number]:
            return False
        self.waiting.popleft()
        self.admitted += 1
        cache.pin(chain)
        cache.free[self.number] -= own_blocks
        sequence.chain, sequence.computed, sequence.blocks = chain, resumed, blocks
        sequence.admitted_ps = int(self.env.now)
        if isinstance(sequence.source, Outside) and not sequence.source.has_more(chain, resumed):
            sequence.source = None
        if self.paging.state_blocks:
            # Its state is saved where it leaves what others have cached, unless it is sent past there, and at its end.
            if not (sequence.source or sequence.handed_over) and (
                shared := [each for each in chain if each.tokens <= found]
            ):
                cache.save_state(shared[-1])
            cache.save_state(chain[-1])
        if sequence.request.queue_ps is None and not sequence.handed_over:
            sequence.request.queue_ps = sequence.admitted_ps - sequence.queued_ps + sequence.waited_ps
        if sequence.first_token_ps is None and not sequence.handed_over:
            sequence.request.cached_tokens += resumed
        awaited = [self._arriving[each] for each in chain if each in self._arriving] if self._arriving else []
        if sequence.source or sequence.handed_over or awaited:
            arrived = self.env.process(self._receive(sequence, found, awaited[-1:]))
            self._arriving |= {each: arrived for each in chain if each.tokens > found}
        else:
            self.prefilling.append(sequence)
        return True

    def _receive(self, sequence: Sequence, found: int, awaited: list[simpy.Event]) -> Generator[simpy.Event, Any, None]:
        source, sequence.source = sequence.source, None
        lent = sequence.chain if sequence.handed_over else source.lend(sequence.chain) if source else []
        tokens = lent[-1].tokens if lent else 0
        held, is_needed = min(found, tokens), tokens > sequence.computed
        if sequence.start_prefill:
            source, prefill = sequence.start_prefill()
            sequence.start_prefill, prefill.waited_ps = None, sequence.admitted_ps - sequence.queued_ps
            if is_needed:
                prefill.progress = simpy.Store(self.env)
                yield from send_in_pieces(source, self, prefill.progress, tokens, held)
            yield prefill.done
        elif source and is_needed:
            is_needed = yield from send(source, self, context_bytes(self.replica.footprint, tokens, held))
        if is_needed:
            sequence.request.moved_tokens += tokens - held
            sequence.computed = tokens
        yield self.env.all_of(awaited)
        if source:
            source.release_lent(lent)
        for context in sequence.chain:
            if context.tokens > found:
                del self._arriving[context]
        if source and source.replica.stopped and (is_needed or sequence.handed_over):
            return self.replica.drop(sequence, self.number, source.replica.stopped)
        self._enqueue(sequence, self.received if sequence.handed_over else self.prefilling)
        sequence.handed_over = False

    def lend(self, chain: list[Context]) -> list[Context]:
        """Pin as much of the chain as is here, and the state at its end."""
        cache = self.cache
        here = [each for each in chain if each not in self._arriving]
        tokens = cache.resumable(here, cache.find(chain)[0])
        here = [each for each in here if each.tokens <= tokens]
        if not here or self.replica.stopped or cache.find(here)[1] + self.paging.state_blocks > cache.free[self.number]:
            return []
        cache.pin(here)
        cache.free[self.number] -= self.paging.state_blocks
        return here

    def release_lent(self, chain: list[Context]) -> None:
        """Also for a prefilled context, which is kept with its state until it has been sent."""
        if self.replica.stopped:
            return
        self.cache.release(chain)
        if chain:
            self.cache.free[self.number] += self.paging.state_blocks
        self.replica.wake()

    def leave(self, sequence: Sequence) -> None:
        """Free the sequence's blocks. What it has written joins its context, which stays cached if there is room."""
        cache, before = self.cache, sequence.context
        self.admitted -= 1
        cache.evict()
        cache.free[self.number] += sequence.blocks - self.paging.whole_blocks(before.tokens)
        if self.replica.prefills_only:
            cache.free[self.number] -= self.paging.state_blocks
            return
        sequence.context = before.extend(sequence.length - before.tokens)
        written = [] if sequence.context is before else [sequence.context]
        cache.pin(written)
        cache.save_state(sequence.context)
        cache.release(sequence.chain + written)

    def preempt(self, sequence: Sequence) -> None:
        self.leave(sequence)
        sequence.request.preemptions += 1
        self.waiting.appendleft(sequence)
        self.replica.pending[self] = None
