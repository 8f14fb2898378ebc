import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricsim.compute.attention.base import Kept
from fabricsim.loops import decoding as loop
from fabricsim.packet.native.loops import compiled
from fabricsim.runtime.serving.cache import Cache, Context
from fabricsim.runtime.serving.paging import Paging, common_paging


def make(blocks, paging=None):
    return Cache(paging or Paging(block_tokens=10, page_blocks=1), np.array([blocks]), 0, keeps_idle=True)


def use(cache, context):
    cache.pin(context.chain())
    cache.release(context.chain())


def test_the_oldest_context_goes_first_and_from_its_end():
    cache, root = make(10), Context(20)
    old, new = root.extend(40), root.extend(30)
    use(cache, old)
    use(cache, new)
    use(cache, Context(30))
    assert [cache.find(each.chain())[0] for each in (old, new)] == [40, 50]


def test_a_window_bounds_its_layers_blocks():
    paging = Paging.in_bytes(16, [(Kept(1 / 16), 2), (Kept(0, 1, 32), 3)], states=1)
    assert [paging.blocks(tokens) for tokens in (1, 17, 1600)] == [2 + 48, 4 + 96, 200 + 3 * 48]
    batch, free = np.zeros((3, 9), np.int64), np.full(3, 400)
    batch[:, loop.RANK], batch[:, loop.LENGTH], batch[:, loop.END] = range(3), (1, 17, 1600), 2000
    assert compiled(loop.book_blocks)(batch, 1, paging.table(), loop.IF_FREE, free, np.empty(3, np.int64)) == 0
    assert batch[:, loop.BLOCKS].tolist() == (400 - free).tolist() == [50, 100, 344]


def test_a_state_resumes_only_where_it_was_saved_and_until_its_room_is_needed():
    cache, root = make(12, Paging(block_tokens=10, page_blocks=1, state_blocks=5)), Context(20)
    turn = root.extend(30)
    use(cache, turn)
    cache.save_state(turn)

    def reuse(context):
        found = cache.find(context.chain())[0]
        return found, cache.resumable(context.chain(), found)

    assert (reuse(turn.extend(5)), reuse(root.extend(5))) == ((50, 50), (20, 0))
    use(cache, Context(30))
    assert reuse(turn.extend(5)) == (40, 0)


def test_no_stage_of_a_pipeline_can_overflow():
    stages, rooms_bytes = [Paging(1, 10, (), 100), Paging(1, 2, (), 900)], [10_000, 20_000]
    fullest, paging, block_bytes = common_paging(stages, rooms_bytes, tokens=500)
    for tokens in (1, 40, 500):
        sequences = rooms_bytes[fullest] // block_bytes // paging.blocks(tokens)
        assert sequences
        assert all(sequences * each.blocks(tokens) <= room for each, room in zip(stages, rooms_bytes, strict=True))


@pytest.mark.parametrize(
    "paging", [Paging(4, 2), Paging(4, 1, ((3, 2),)), Paging(4, 0, ((3, 2),)), Paging(4, 1, (), 5)]
)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 30), st.booleans()), max_size=60))
def test_blocks_are_conserved(paging, moves):
    cache, contexts, held = make(40, paging), [Context(3), Context(9)], []
    for parent, tokens, releases in moves:
        contexts.append(contexts[parent % len(contexts)].extend(tokens))
        if cache.find(chain := contexts[-1].chain())[1] <= cache.free[0]:
            cache.pin(chain)
            cache.save_state(chain[-1])
            held.append(chain)
        if releases and held:
            cache.release(held.pop(parent % len(held)))
        cache.evict()
        pinned = {context for chain in held for context in chain}
        used = sum(paging.whole_blocks(each.tokens) - paging.whole_blocks(each.start) for each in pinned)
        assert 0 <= cache.idle_blocks <= cache.free[0] == 40 - used
        assert all(cache.find(chain)[0] == chain[-1].tokens for chain in held)
