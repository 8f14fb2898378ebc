"""Overlap, as it follows from dependencies."""

import pytest

DEEP = {"layers": 40}


def prompts(count, tokens):
    return {"count": count, "prompt_tokens": tokens, "output_tokens": 1}


def network_s(result):
    return result.breakdown_s["library"] + result.breakdown_s["wire"]


@pytest.mark.parametrize("rate", ["3200 Gb/s", "10 Gb/s"])
def test_two_micro_batches_take_the_longer_of_their_kernels_and_their_collectives(serve, rate):
    keys = {"shape": DEEP, "library": "ideal", "set": {"fabric.link.rate": rate}}
    half = serve(parallel={"tp": 2}, requests=prompts(1, 256), **keys)
    both = serve(parallel={"tp": 2, "micro_batches": 2}, requests=prompts(1, 512), **keys)
    assert both.time_s == pytest.approx(max(both.breakdown_s["compute"], 2 * network_s(half)), rel=0.04)


def test_a_phase_hides_only_the_collective_beside_it(serve):
    """Attention is longer than this MLP. The collectives fit under their sum, but not under the MLP."""
    keys = {"library": "ideal", "parallel": {"tp": 2, "micro_batches": 2}, "set": {"fabric.link.rate": "340 Gb/s"}}
    shallow, deep = (
        serve(shape={"layers": layers, "width": 16}, requests=prompts(1, 512), timeline_ranks=[0], **keys)
        for layers in (10, 50)
    )
    ops = deep.table("ops").assign(took_s=lambda ops: ops.end_s - ops.start_s).groupby("name").took_s.median()
    assert ops["mlp"] < ops["all_reduce"] < (ops["mlp"] + ops["attention"]) / 2
    # Of a layer's four collectives, two have only an MLP to hide behind.
    assert network_s(deep) - network_s(shallow) == pytest.approx(40 * 2 * (ops["all_reduce"] - ops["mlp"]), rel=0.01)


@pytest.mark.parametrize(("lengths", "split"), [((512, 512), True), ((511, 511), False), ((512, 40), False)])
def test_a_step_is_split_only_if_every_rank_reaches_the_engines_threshold(serve, write, lengths, split):
    requests = {"file": write("r.csv", "prompt_tokens,output_tokens\n" + "".join(f"{each},1\n" for each in lengths))}
    requests |= dict.fromkeys(("count", "prompt_tokens", "output_tokens"))
    one, two = (
        serve("moe", parallel={"ep": 2, "micro_batches": n}, engine={"extends": "vllm"}, requests=requests)
        for n in (1, 2)
    )
    assert (one.time_s != two.time_s) == split


def test_shared_experts_run_beside_the_dispatch(serve):
    keys = {"parallel": {"ep": 4}, "requests": prompts(4, 512), "timeline_ranks": [0]}
    beside, before = (serve("moe", engine={"overlap_shared_experts": each}, **keys) for each in (True, False))
    shared = beside.table("ops").query("name == 'shared expert'")
    assert len(shared) == 3
    assert before.time_s - beside.time_s == pytest.approx((shared.end_s - shared.start_s).sum(), rel=1e-3)


@pytest.mark.parametrize(("model", "parallel"), [("dense", {"tp": 4}), ("moe", {"ep": 4})])
def test_tiles_hide_the_network_and_read_the_weights_once(serve, model, parallel):
    keys = {"shape": DEEP, "parallel": parallel, "library": "ideal", "set": {"fabric.link.rate": "1600 Gb/s"}}
    plain, tiled = (serve(model, overlap=each, requests=prompts(4, 512), **keys) for each in ("none", "tile"))
    assert tiled.breakdown_s["compute"] == pytest.approx(plain.breakdown_s["compute"], rel=1e-6)
    assert plain.time_s - tiled.time_s > 0.8 * network_s(plain)
    assert tiled.network.payload_bytes == pytest.approx(plain.network.payload_bytes, rel=1e-3)


def test_a_batch_below_two_tiles_is_not_cut(serve):
    plain, tiled = (serve(parallel={"tp": 4}, overlap=each, requests=prompts(1, 127)) for each in ("none", "tile"))
    assert plain.time_s == tiled.time_s
