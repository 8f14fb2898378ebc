"""Graphs and their padding, token budgets, the exchange with experts, and kernels that an engine fuses or overlaps."""

import numpy as np
import pytest

from fabricsim.compute.graphs import padded
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.sources import op_times
from fabricsim.spec.errors import InputError
from fabricsim.spec.scenario import load_scenario
from fabricsim.spec.serving import Engine
from fabricsim.spec.stand_ins import preset

# The models are 1,024 wide, and have 4 layers.
TOKEN_BYTES = 2048


def users(count, prompt_tokens=1):
    return {"count": count, "prompt_tokens": prompt_tokens, "output_tokens": 3}


def sizes(result, op):
    table = result.table("message_sizes")
    return set(table[table.op == op].mean_bytes)


def decode_step(result):
    return result.table("timeline").query("kind == 'decode'").iloc[-1]


def test_batches_round_up_to_a_graph():
    tokens, engine = np.array([0, 1, 3, 9, 16, 17, 100]), Engine(graph_sizes=(1, 2, 4, 8, 16))
    assert padded(engine, tokens).tolist() == [0, 1, 4, 16, 16, 24, 104]
    assert padded(engine.model_copy(update={"pad_ranks": True}), tokens).tolist() == [104] * 7


def test_a_rank_that_runs_only_padding_sums_it_and_gathers_no_logits(serve):
    keys = {"parallel": {"tp": 2, "ep": 4}, "requests": users(1)}
    plain, with_padding = (serve("moe", engine={"pad_ranks": pads}, **keys).table("message_sizes") for pads in (0, 1))
    counts = [each.groupby("op")["count"].sum() for each in (plain, with_padding)]
    assert counts[1]["all_reduce"] == 2 * counts[0]["all_reduce"]
    # In each of three steps, a rank gathers the tokens of three layers with experts.
    assert counts[1]["all_gather"] == counts[0]["all_gather"] + 3 * 3


def test_padding_is_summed_and_is_not_served(serve):
    result = serve(parallel={"tp": 2}, requests=users(5), engine={"graph_sizes": [4, 8]})
    assert sizes(result, "all_reduce") == {8 * TOKEN_BYTES}
    assert result.sections["serving"]["output_tokens"] == 15


@pytest.mark.parametrize(
    ("keys", "eager"),
    [
        ({"graph_sequences": 5}, False),
        ({"graph_sequences": 4}, True),
        ({"pad_to_graph": False, "graph_sizes": [1, 5]}, False),
        ({"pad_to_graph": False, "graph_sizes": [4, 8]}, True),
    ],
)
def test_a_batch_without_a_graph_waits_for_the_host(serve, keys, eager):
    step = decode_step(serve(requests=users(5), engine=keys | {"launch_time": "1 ms"}))
    assert ((step.end_s - step.start_s) / step.steps >= step.kernels * 1e-3 - 1e-12) == eager


@pytest.mark.parametrize(
    ("changes", "eager"),
    [({}, True), ({"accelerator": "b300"}, False), ({"accelerator": "b300", "engine.graph_tokens": 512}, True)],
)
def test_vllm_has_graphs_for_longer_prompts_on_blackwell(serve, changes, eager):
    engine = {"extends": "vllm", "step_tokens": 1024, "launch_time": "10 ms"}
    step = serve(requests=users(1, 1000), engine=engine, set=changes).table("timeline").iloc[0]
    assert (step.end_s - step.start_s > step.kernels * 9e-3) == eager


def test_graph_sizes_must_rise(serve):
    with pytest.raises(InputError, match=r"engine\.graph_sizes: must rise"):
        serve(engine={"graph_sizes": [4, 4]})


@pytest.mark.parametrize(("divide", "chunk"), [(False, 512), (True, 128)])
def test_ranks_may_share_one_budget_of_tokens(serve, divide, chunk):
    result = serve("moe", parallel={"ep": 4}, requests=users(1, 600), engine={"divide_step_tokens": divide})
    assert result.tables["timeline"]["prefill_tokens"].max() == chunk


@pytest.mark.parametrize(("pad_ranks", "tokens"), [(False, 5), (True, 8)])
def test_a_small_group_gathers_every_token_on_every_gpu(serve, pad_ranks, tokens):
    """Five users on four ranks leave one rank with two."""
    keys = {"parallel": {"ep": 4}, "requests": users(5)}
    gathered = serve("moe", engine={"all_gather_gpus": 4, "pad_ranks": pad_ranks}, **keys)
    assert sizes(gathered, "all_gather") == sizes(gathered, "reduce_scatter") == {tokens * TOKEN_BYTES}
    assert not sizes(gathered, "dispatch")
    assert sizes(serve("moe", engine={"all_gather_gpus": 2}, **keys), "dispatch")
    assert sizes(serve("moe", engine={"all_gather_gpus": 4}, set={"host": 2}, **keys), "dispatch")


@pytest.mark.parametrize(("tp", "limits", "norms"), [(2, ["8 KiB"], 8), (2, ["7 KiB"], 0), (4, ["1 MiB"], 0)])
def test_an_all_reduce_within_its_limit_takes_in_the_norm(serve, tp, limits, norms):
    plain, fused = (
        decode_step(serve(parallel={"tp": tp}, requests=users(4), engine={"fused_norm": each})) for each in ([], limits)
    )
    norm_s = op_times(preset("h100-sxm")).time_ps(Op("add_norm", (4, 1024))) / 1e12
    assert plain.kernels - fused.kernels == norms
    assert plain.compute_s - fused.compute_s == pytest.approx(norms * norm_s, abs=1e-12)


def test_a_side_stream_hides_the_shared_expert_of_a_small_batch(serve, workload):
    plain, small, hidden = (
        decode_step(serve("moe", requests=users(4), engine={"side_stream_tokens": each})) for each in (0, 3, 4)
    )
    width, times = load_model(workload("moe")["model"]).experts.shared_width, op_times(preset("h100-sxm"))
    ops = Op("gemm", (4, 2 * width, 1024)), Op("swiglu", (4, width)), Op("gemm", (4, 1024, width))
    assert small.compute_s == plain.compute_s
    assert plain.compute_s - hidden.compute_s == pytest.approx(3 * sum(map(times.time_ps, ops)) / 1e12)


@pytest.mark.parametrize(
    ("parallel", "syncs", "collectives"),
    [({}, 0, 0), ({"tp": 2}, 0, 2 * 4), ({"ep": 2}, 1, 2 * 3), ({"tp": 2, "ep": 4}, 1, 2 + 3 * 3)],
)
def test_host_times_of_ranks_and_of_collectives(serve, parallel, syncs, collectives):
    """One layer is dense, and three have experts."""

    def tpot_s(**engine):
        return serve("moe", parallel=parallel, requests=users(4), engine=engine).sections["serving"]["tpot_s"]["mean"]

    assert tpot_s(rank_sync_time="1 ms") - tpot_s() == pytest.approx(syncs * 1e-3, abs=2e-5)
    assert tpot_s(collective_gap="1 ms") - tpot_s() == pytest.approx(collectives * 1e-3, abs=2e-5)


def test_an_engine_takes_its_values_for_the_accelerator():
    engine = load_scenario("hgx-h100", "llama-70b-chat", {"engine": "vllm-2025"}).workload.engine
    hopper, blackwell = engine.on("h100-sxm"), engine.on("b200")
    assert (hopper.step_tokens, blackwell.step_tokens) == (8192, 16384)
    assert hopper.collective_gap_ps > blackwell.collective_gap_ps == 0


def test_tokens_that_arrive_once_for_a_gpu_are_copied_to_rows_and_summed(serve):
    """Each of 2 GPUs has about 256 rows in each of 3 layers, so the ops are within a few percent of these."""

    def experts_s(algorithm, **keys):
        requests = {"count": 2, "prompt_tokens": 128, "output_tokens": 1}
        result = serve("moe", parallel={"ep": 2}, requests=requests, library="custom", algorithm=algorithm, **keys)
        return result.table("timeline").experts_s.iloc[0]

    times = op_times(preset("h100-sxm"))
    layer_ps = times.time_ps(Op("gather", (256, 1024))) + times.time_ps(Op("weighted_sum", (256, 1, 1024)))
    assert experts_s("one-sided") - experts_s("low-latency") == pytest.approx(3 * layer_ps / 1e12, rel=0.05)
    assert experts_s("one-sided", overlap="tile") == pytest.approx(experts_s("low-latency"))
