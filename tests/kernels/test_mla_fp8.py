import math

import pytest
import torch
from kernel_checks import DEVICE, FP8, GPU, assert_replays_agree, needs_hopper, normal, worst_row_error

from fabricsim import InputError
from fabricsim_kernels.mla import indexer
from fabricsim_kernels.mla.fp8 import Fp8MlaDecode, rounded_queries
from fabricsim_kernels.mla.reference import mla_reference, random_batch

SCALE, CACHE_SCALE = 192**-0.5, 0.02
AWKWARD = [
    ([1], 16, 1),
    ([4, 63, 64, 65, 66, 67, 257, 513, 1000], 16, 4),
    ([3, 100_001] + [7] * 150, 16, 3),
    ([2, 129, 9000], 5, 2),
    ([700, 31, 4000], 24, 1),
    ([3, 258, 5000], 40, 3),
    ([1 + 37 * request for request in range(140)], 128, 1),
]


def hostile_batch(lengths, heads, new_tokens):
    """Whatever the kernel must not use is NaN or out of range."""
    torch.manual_seed(0)
    q, cache, page_table = random_batch(lengths, heads, new_tokens)
    page_table = torch.nn.functional.pad(page_table, (0, 3))
    for pages, length in zip(page_table, lengths, strict=True):
        last = (length - 1) // 64
        cache[pages[last], length - 64 * last :] = math.nan
        pages[last + 1 :] = 2**30
    return q, (cache / CACHE_SCALE).to(FP8), page_table


def test_queries_round_to_four_bits_whatever_their_size():
    q = torch.tensor([[1.0, 17 / 32 + 0.001, -0.3], [3e6, 0, 1e6], [0, 0, 0]])
    assert rounded_queries(q).tolist() == [[1, 18 / 32, -10 / 32], [11 * 2**18, 0, 15 * 2**16], [0, 0, 0]]


@needs_hopper
@pytest.mark.parametrize(("lengths", "heads", "new_tokens"), AWKWARD)
def test_dense_decode_matches_the_reference(lengths, heads, new_tokens):
    op, (q, cache, table) = Fp8MlaDecode(lengths, heads, new_tokens), hostile_batch(lengths, heads, new_tokens)
    keys, spoiled = cache.float() * CACHE_SCALE, q.new_full((*q.shape[:3], 512), math.nan)
    # The tensor cores keep about 14 bits of a sum of FP8 products, so whole numbers give exact scores. Those are then
    # spread over hundreds of powers of two, and the running maximum must keep up.
    whole_q, whole_keys = q.round(), keys.round()
    out = op(whole_q, whole_keys.to(FP8), table, 2.0, out=spoiled.clone())
    assert worst_row_error(out, mla_reference(whole_q, whole_keys, table, lengths, 2.0)) < 0.006
    out = op(q, cache, table, SCALE, CACHE_SCALE, spoiled)
    assert worst_row_error(out, mla_reference(rounded_queries(q), keys, table, lengths, SCALE)) < 0.012
    # Queries round by 2.7% RMS, and so does a score, whose deviation here is the root of 3.
    exact = mla_reference(q, keys, table, lengths, SCALE)
    assert (out - exact).norm() / exact.norm() < 0.027 * 3**0.5 * 1.2


@needs_hopper
def test_the_mean_of_values_survives_a_long_context():
    q, cache, table = random_batch([65536], 16)
    q, cache = q / 8, (cache + 1).to(FP8)
    out = Fp8MlaDecode([65536] * 132, 16)(q.repeat(132, 1, 1, 1), cache, table.repeat(132, 1), SCALE)
    assert worst_row_error(out[-1:], mla_reference(q, cache.float(), table, [65536], SCALE)) < 0.006


def chosen_reference(q, cache, slots, counts):
    keys = cache.flatten(0, 1).float()
    chosen = (keys[row[:count]] for row, count in zip(slots, counts, strict=True))
    return torch.stack(
        [(own @ k.T * SCALE).softmax(-1) @ k[:, :512] for own, k in zip(rounded_queries(q), chosen, strict=True)]
    )


@needs_hopper
@pytest.mark.parametrize(("counts", "heads"), [([1], 16), ([2048, 65, 3, 700], 20), ([2048, 130] * 70, 128)])
def test_sparse_decode_reads_only_the_chosen_tokens(counts, heads):
    q, cache = normal(len(counts), 1, heads, 576), normal(100, 64, 576)
    cache[0] = math.nan
    slots = torch.randint(64, 6400, (len(counts), 2048), dtype=torch.int32, device=DEVICE)
    slots[torch.arange(2048, device=DEVICE) >= torch.tensor(counts, device=DEVICE)[:, None]] = 2**30
    out = Fp8MlaDecode(counts, heads, sparse=True)(q, cache.to(FP8), slots, SCALE)
    assert worst_row_error(out, chosen_reference(q, cache.to(FP8), slots, counts)) < 0.008


def index_inputs(lengths, new_tokens, heads):
    torch.manual_seed(0)
    width = -(-max(lengths) // 64) + 1
    table = torch.randperm(len(lengths) * width, dtype=torch.int32, device=DEVICE).view(-1, width)
    keys, key_scales = normal(table.numel(), 64, 128, dtype=FP8), 0.5 + torch.rand(table.numel(), 64, device=DEVICE)
    q, weights = (
        normal(len(lengths), new_tokens, heads, 128, dtype=FP8),
        normal(len(lengths), new_tokens, heads).float(),
    )
    return q, weights, keys, key_scales, table, table.new_tensor(lengths)


@pytest.mark.parametrize(("lengths", "new_tokens", "heads"), [([2, 65, 300], 2, 5), ([9000 if GPU else 64], 1, 64)])
def test_the_indexer_scores_what_each_token_sees(lengths, new_tokens, heads):
    inputs = index_inputs(lengths, new_tokens, heads)
    expected = indexer.reference(*inputs)
    seen = expected > -math.inf
    assert seen.sum(2).tolist() == [list(range(length - new_tokens + 1, length + 1)) for length in lengths]
    torch.testing.assert_close(
        indexer.score(*inputs)[seen], expected[seen], rtol=0, atol=2e-3 * float(expected[seen].std())
    )


@needs_hopper
@pytest.mark.parametrize("top_k", [1, 100, 2048])
@pytest.mark.parametrize("ties", [False, True])
def test_the_indexer_chooses_the_best_and_the_earlier_of_equals(top_k, ties):
    lengths = [2, 101, 2049, 2050, 70_001]
    *_, table, on_gpu = index_inputs(lengths, 2, 1)
    scores = torch.randn(5, 2, table.shape[1] * 64, device=DEVICE)
    scores = scores.round() + 0.5 if ties else scores
    for row, slots in enumerate(indexer.choose(scores, table, on_gpu, top_k)):
        seen = scores[row // 2, row % 2, : lengths[row // 2] - 1 + row % 2]
        best = seen.argsort(descending=True, stable=True)[:top_k].sort().values
        assert slots.tolist() == (table[row // 2, best // 64] * 64 + best % 64).tolist() + [-1] * (top_k - len(best))


@needs_hopper
@pytest.mark.parametrize("heads", [16, 128])
def test_a_thousand_graph_replays_give_the_same_bits(heads):
    lengths = [4641, 15118, 1730, 1696]
    *index, table, on_gpu = index_inputs(lengths, 1, 64)
    cache, queries = normal(table.numel(), 64, 576, dtype=FP8), normal(2, 4, 1, heads, 576)
    counts = [min(length, 2048) for length in lengths]
    dense, sparse = Fp8MlaDecode(lengths, heads), Fp8MlaDecode(counts, heads, sparse=True)

    def run():
        # Two queries take turns, so a merge that ran early would take the other's partial results.
        slots = indexer.choose(indexer.score(*index, table, on_gpu), table, on_gpu, 2048)
        return (
            slots,
            *(sparse(q, cache, slots, SCALE) for q in queries),
            *(dense(q, cache, table, SCALE) for q in queries),
        )

    slots, out, *_ = run()
    assert worst_row_error(out, chosen_reference(queries[0], cache, slots, counts)) < 0.008
    assert_replays_agree(run)


def test_what_cannot_run_is_refused():
    with pytest.raises(InputError, match="a length of its own"):
        Fp8MlaDecode([100], 16, 2, sparse=True)
    with pytest.raises(InputError, match="no CUDA GPU: use a BF16 cache"):
        Fp8MlaDecode([100], 16, device="cpu")
    q, weights, *rest = index_inputs([5], 1, 4)
    with pytest.raises(InputError, match=r"weights is \[1, 1, 3\] .* needs \[1, 1, 4\]"):
        indexer.score(q, weights[..., :3], *rest)
