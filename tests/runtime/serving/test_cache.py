import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricsim.runtime.serving.cache import Cache, Context, Paging


def make(blocks, paging=None):
    return Cache(paging or Paging(block_tokens=10, full_layers=1), np.array([blocks]), 0, keeps_idle=True)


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
    paging = Paging(block_tokens=16, full_layers=2, window_layers=3, window_tokens=32)
    assert [paging.blocks(tokens) for tokens in (1, 17, 1600)] == [5, 10, 200 + 3 * 3]
    assert paging.blocks_of_each(np.array([1, 17, 1600])).tolist() == [5, 10, 209]


@pytest.mark.parametrize("paging", [Paging(4, 2), Paging(4, 1, 2, 8), Paging(4, 0, 2, 8)])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 30), st.booleans()), max_size=60))
def test_blocks_are_conserved(paging, moves):
    cache, contexts, held = make(40, paging), [Context(3), Context(9)], []
    for parent, tokens, releases in moves:
        contexts.append(contexts[parent % len(contexts)].extend(tokens))
        if cache.find(chain := contexts[-1].chain())[1] <= cache.free[0]:
            cache.pin(chain)
            held.append(chain)
        if releases and held:
            cache.release(held.pop(parent % len(held)))
        cache.evict()
        pinned = {context for chain in held for context in chain}
        used = sum(paging.whole_blocks(each.tokens) - paging.whole_blocks(each.start) for each in pinned)
        assert 0 <= cache.idle_blocks <= cache.free[0] == 40 - used
        assert all(cache.find(chain)[0] == chain[-1].tokens for chain in held)
