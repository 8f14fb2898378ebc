"""Each kind of attention does the arithmetic, and moves the bytes, that its definition gives."""

import pytest

from fabricsim.compute.attention.base import Share
from fabricsim.compute.attention.grouped import Grouped
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, Exchange, attention_ops, step_blocks

TODAY = ["deepseek-v3.2", "deepseek-v4-pro", "qwen3.5-397b-a17b", "kimi-k3", "nemotron-3-super", "gemma-4-31b"]
TODAY += ["minimax-m3"]


def work(name, label, batch, **layout):
    """FLOPs and bytes of each op that sees the context, in the first layer with that label."""
    kinds = Shard(load_model(name), cache="fp8", **layout).stages[0]
    attention = next(kind.attention for kind in kinds if kind.attention.kind.label == label)
    return {name: op.work() for name, op in attention_ops(attention, batch)}


@pytest.mark.parametrize("name", TODAY)
def test_a_token_costs_two_flops_for_each_active_weight(name):
    model = load_model(name)
    blocks = step_blocks(Shard(model), Batch(64, 6400))
    ops = [(block.repeat, op) for block in blocks for _, op in block.items if isinstance(op, Op) and "gemm" in op.kind]
    looked_up = 0 if model.tied_embeddings else model.vocabulary * model.hidden
    flops = sum(repeat * op.work()[0] for repeat, op in ops)
    assert flops / 64 == pytest.approx(2 * (model.active_parameters - looked_up), rel=3e-3)


def test_sparse_attention_scores_everything_and_reads_its_choice():
    ops = work("deepseek-v3.2", "sparse", Batch(4, 4 * 100_000))
    assert ops["index scores"] == pytest.approx((2 * 4 * 100_000 * 64 * 128, 4 * 100_000 * (132 + 4)), rel=0.01)
    assert ops["attention"][0] == 2 * 4 * 2048 * 128 * (576 + 512)


@pytest.mark.parametrize("chunks", [((0, 16_000),), ((0, 9000), (9000, 6990), (15_990, 10))])
def test_a_sparse_prompt_grows_with_its_square_only_in_the_indexer(chunks):
    parts = [work("deepseek-v3.2", "sparse", Batch(chunks=(chunk,))) for chunk in chunks]
    scores, attention = (sum(part[name][0] for part in parts) for name in ("index scores", "prefill attention"))
    assert scores == pytest.approx(16_000**2 * 64 * 128, rel=0.01)
    assert attention == pytest.approx(2 * sum(min(n, 2048) for n in range(16_001)) * 128 * (576 + 512), rel=0.01)


def test_a_short_prompt_needs_no_indexer():
    batch = Batch(chunks=((0, 2000),))
    assert work("deepseek-v3.2", "sparse", batch) == work("deepseek-v3", "", batch)


@pytest.mark.parametrize(("label", "entries"), [("compressed 1:4", 128 + 1024), ("compressed 1:128", 128 + 500)])
def test_compressed_attention_reads_its_window_and_its_entries(label, entries):
    decode = work("deepseek-v4-pro", label, Batch(1, 64_000), tp=16)["attention"]
    assert decode[1] == pytest.approx(584 * entries, rel=0.04)
    prefill = work("deepseek-v4-pro", label, Batch(chunks=((63_500, 1000),)))["prefill attention"]
    assert prefill[0] == pytest.approx(4 * 1000 * entries * 128 * 512, rel=0.01)


def test_block_sparse_attention_reads_sixteen_blocks():
    ops = work("minimax-m3", "block-sparse", Batch(1, 500_000), tp=4)
    assert ops["attention"][0] == 4 * 2048 * 16 * 128
    assert ops["index scores"][1] == pytest.approx(500_000 * (132 + 4), rel=0.01)


def test_a_state_is_read_and_written_whatever_the_context():
    short, long = (work("qwen3.5-397b-a17b", "state", Batch(10, context), tp=2) for context in (100, 10**6))
    assert short == long
    assert short["state update"][1] == pytest.approx(10 * 2 * 32 * 128 * 128 * 4, rel=0.03)
    first, later = (work("qwen3.5-397b-a17b", "state", Batch(chunks=((past, 4096),))) for past in (0, 10**5))
    assert first == later


def test_a_token_sees_only_its_own_chunk():
    attention, share = Grouped(heads=1, kv_heads=1, head_size=1, chunk=1000), Share(hidden=1)
    ((_, op),) = attention.prefill(share, ((700, 4000),))
    assert op.work()[0] == pytest.approx(4 * sum(n % 1000 + 1 for n in range(700, 4700)), rel=0.01)
    seen = [op.sizes["context"] for context in (900, 50_000) for _, op in attention.decode(share, 8, 1, context)]
    assert seen == [900, 500]
    assert [attention.kept(share).cache_bytes(tokens) for tokens in (900, 1000, 2300)] == [3600, 4000, 1200]


def test_tensor_parallelism_splits_states_but_not_latents():
    whole, split = (Shard(load_model("kimi-k3"), tp=tp, pp=4) for tp in (1, 8))
    for stage in range(4):
        assert 8 * split.state_bytes(stage) == whole.state_bytes(stage) > 0
        assert split.cache_bytes(100, stage) == whole.cache_bytes(100, stage) > 0


def test_narrow_experts_get_narrow_tokens():
    blocks = step_blocks(Shard(load_model("nemotron-3-super"), ep=64), Batch(8, 800))
    exchanges = [(block.repeat, each) for block in blocks for _, each in block.items if isinstance(each, Exchange)]
    assert {each.size_bytes for _, each in exchanges} == {2 * 1024}
    assert sum(repeat for repeat, _ in exchanges) == 2 * 40


def test_a_pipeline_hands_over_every_residual():
    assert Shard(load_model("deepseek-v4-pro"), pp=2).handover_bytes(1) == 4 * 2 * 7168
    kimi = Shard(load_model("kimi-k3"), pp=3)
    assert [kimi.handover_bytes(1, stage) // (2 * 7168) for stage in range(2)] == [1 + 3, 1 + 6]
