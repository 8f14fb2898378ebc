"""Overlap, as it follows from dependencies."""

import itertools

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


def test_an_unsplit_step_draws_a_warning_if_only_some_rank_was_short_of_tokens(serve):
    keys = {"parallel": {"ep": 2, "micro_batches": 2}, "engine": {"extends": "vllm"}}
    runs = (serve("moe", requests=prompts(*each), **keys) for each in ((1, 512), (2, 512), (2, 100)))
    assert [any("not split" in each for each in run.warnings) for run in runs] == [True, False, False]


def test_tiles_hide_an_all_reduce_and_cost_what_kernels_of_their_size_do(serve):
    keys = {"shape": DEEP | {"hidden": 8192, "width": 32768}, "parallel": {"tp": 4}, "library": "ideal"}
    keys["set"] = {"fabric.link.rate": "1000 Gb/s"}
    plain, tiled = (serve(overlap=each, requests=prompts(1, 512), **keys) for each in ("none", "tile"))
    half = serve(requests=prompts(1, 256), **keys)
    assert tiled.breakdown_s["compute"] == pytest.approx(2 * half.breakdown_s["compute"], rel=0.03)
    assert network_s(tiled) < 0.5 * network_s(plain) and tiled.time_s < plain.time_s
    assert tiled.network.payload_bytes == pytest.approx(plain.network.payload_bytes, rel=1e-3)


@pytest.mark.parametrize("rate", ["1600 Gb/s", "20 Gb/s"])
def test_tiles_hide_an_expert_exchange_behind_the_routed_experts_alone(serve, rate):
    keys = {"shape": DEEP | {"experts": {"count": 8, "top_k": 2, "width": 4096}}, "parallel": {"ep": 4}}
    keys |= {"library": "ideal", "set": {"fabric.link.rate": rate}, "requests": prompts(4, 512)}
    # Rows that arrive in their places leave both runs the same kernels.
    keys["algorithm"] = "direct"
    plain, tiled = (serve("moe", overlap=each, **keys) for each in ("none", "tile"))
    assert tiled.breakdown_s["compute"] == pytest.approx(plain.breakdown_s["compute"], rel=1e-6)
    most_s = min(network_s(plain), plain.tables["timeline"]["experts_s"].sum())
    # The tables are good to a few percent.
    assert 0.5 * most_s < plain.time_s - tiled.time_s < most_s + 0.03 * plain.time_s
    assert tiled.network.payload_bytes == pytest.approx(plain.network.payload_bytes, rel=1e-3)


def test_a_longer_prompt_is_never_quicker_for_being_cut_into_more_tiles(serve):
    keys = {"parallel": {"tp": 4}, "overlap": "tile", "set": {"fabric.link.rate": "100 Gb/s"}}
    times_s = [serve(requests=prompts(1, tokens), **keys).time_s for tokens in (1, 2, 63, 64, 127, 128, 255, 256)]
    assert all(longer > 0.99 * shorter for shorter, longer in itertools.pairwise(times_s))
