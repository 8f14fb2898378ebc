import numpy as np
import pytest

import fabricsim as fs
from fabricsim.api.serving_score import score_serving
from fabricsim.spec.errors import InputError
from fabricsim.study.serving_names import model_of
from fabricsim.study.serving_rows import read_rows
from fabricsim.study.serving_score import over_rounds, scenario_of

HEADER = "system,model,precision,framework,mode,tp,attention_dp,moe_tp,ep,isl,osl,concurrency,ttft_ms,tpot_ms\n"


def test_errors_are_medians_by_group_without_queued_rows(write, tmp_path):
    requests = {"count": 3, "concurrency": 1, "prompt_tokens": 64, "output_tokens": 8}
    workload = {"kind": "serving", "model": "llama-3.1-8b", "engine": "sglang", "requests": requests}
    alone = fs.run("hgx-h100", workload).sections["serving"]
    ttft_ms, tpot_ms = (alone[name]["mean"] * 1e3 for name in ("ttft_s", "tpot_s"))
    row = "hgx-h100,meta-llama/Llama-3.1-8B-Instruct,,sglang,aggregated,1,,,,64,8,1,{},{}\n"
    text = row.format(ttft_ms / 1.5, tpot_ms / 1.1) + row.format(20_000, tpot_ms / 0.8) + row.format("", tpot_ms / 3)
    score = score_serving(write("s.csv", HEADER + text + row.replace("8B", "9B").format(1, 1)))
    (group,) = score.groups
    assert (group["rows"], group["generation"], group["architecture"]) == (3, "Hopper", "dense")
    assert (group["tpot_error"], group["ttft_error"]) == pytest.approx((0.2, 0.5))
    assert "s.csv:5: 1 rows left out: no preset for" in score.warnings[0]
    score.save(tmp_path / "out")
    assert repr(fs.load(tmp_path / "out")) == repr(score)


@pytest.mark.parametrize(
    ("columns", "tp", "ep"),
    [("8,1,8,1", 8, 1), ("1,8,1,8", 1, 8), ("64,1,8,8", 8, 8), ("1,64,8,8", 1, 8), ("4,,2,2", 4, 2)],
)
def test_a_rows_layout(write, tmp_path, columns, tp, ep):
    write("s.csv", HEADER + f"hgx-h200,deepseek-ai/DeepSeek-R1,fp8,trtllm,aggregated,{columns},10,10,4,1,1\n")
    workload = next(read_rows(tmp_path / "s.csv")).scenario()[1]
    assert (workload["model"], workload["parallel"]["tp"], workload["parallel"]["ep"]) == ("deepseek-v3", tp, ep)


def scenario(write, tmp_path, **columns):
    row = {"system": "hgx-h200", "model": "llama-3.1-8b", "tpot_ms": 1, "isl": 1000, "osl": 10, "concurrency": 4}
    row |= columns
    write("s.csv", ",".join(row) + "\n" + ",".join(map(str, row.values())))
    return scenario_of(next(read_rows(tmp_path / "s.csv")))


def test_columns_describe_a_run_and_notes_do_not(write, tmp_path):
    def workload(**columns):
        return scenario(write, tmp_path, **columns).workload

    assert workload(upstream_id="dsr1_h200").requests.prompt_tokens.mean == 1000
    assert workload(range_ratio=0.5).requests.prompt_tokens.min == 500
    assert workload(mode="prefill_only", note="50% of input served from cache").requests.shared_tokens == 0
    assert workload(mode="prefill_only", cached_share=0.25).requests.shared_tokens == 250
    changed = workload(set="precision.cache=fp8; engine.step_tokens = 64")
    assert (changed.precision.cache, changed.engine.step_tokens) == ("fp8", 64)
    drafts = workload(speculative="MTP", draft_tokens=2, acceptance=0.9).strategy
    assert (drafts.draft_tokens, drafts.acceptance, workload(speculative="none").strategy) == (2, 0.9, None)


@pytest.mark.parametrize(
    ("system", "fabric", "framing", "rate_Bps"),
    [
        ("hgx-b200", "", "infiniband", 50e9),
        ("hgx-b200", "nvlink+roce", "rocev2", 50e9),
        ("hgx-b300", "NVLink+RoCE", "rocev2", 100e9),
        ("mi355x", "xgmi+ib", "infiniband", 50e9),
    ],
)
def test_servers_are_joined_as_the_row_says(write, tmp_path, system, fabric, framing, rate_Bps):
    scale_out = scenario(write, tmp_path, system=system, fabric=fabric, workers=16).topology.scale_out
    assert (scale_out.framing.name, scale_out.link.rate_Bps) == (framing, rate_Bps)


def test_statistics_weigh_the_steady_round_eight_times():
    times_s = np.array([30, 20, 2, 4, 1, np.nan])
    assert over_rounds(times_s) == pytest.approx((30 + 20 + 8 * 2 + 8 * 4 + 1) / 19)
    assert (over_rounds(times_s, "median"), over_rounds(times_s, "p99")) == pytest.approx((4, 28.2))


def test_medians_tails_and_speculation_are_scored(write):
    """One user's requests are all alike, so the ratio of the tail to the median is 1; every draft is accepted."""
    header = (
        "system,model,isl,osl,concurrency,framework,tpot_stat,tpot_ms,tpot_p50_ms,tpot_p99_ms,speculative,acceptance\n"
    )
    row = "hgx-h100,llama-3.1-8b,64,33,1,sglang,median,1000,10,13,{}\n"
    score = score_serving(write("s.csv", header + row.format("none,") + row.format("mtp,1") + row.format("mtp,")))
    drafted, plain = score.groups
    assert (plain["tpot_tail_gap"], plain["tpot_bias"]) == pytest.approx((0.3, -1), abs=0.02)
    assert (drafted["speculative"], drafted["rows"]) == ("mtp", 2)
    assert 2 < score.rows[0]["predicted_tpot_s"] / score.rows[1]["predicted_tpot_s"] < 4
    assert "s.csv:4: 1 speculative rows give no `acceptance`" in score.warnings[0]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [("speculative", "eagle", "is not a choice"), ("acceptance", 80, "is above 1"), ("set", "fp8", "is not such as")],
)
def test_cells_that_would_be_misread_are_refused(write, tmp_path, column, cell, message):
    with pytest.raises(InputError, match=f"s.csv:2: {column}: '{cell}' {message}"):
        scenario(write, tmp_path, **{column: cell})


@pytest.mark.parametrize(
    ("model", "mode", "load"),
    [
        ("deepseek-ai/DeepSeek-R1", "aggregated", (0.8, None)),
        ("deepseek-ai/DeepSeek-V3", "prefill_only", (0.8, "auto")),
        ("mixtral-8x7b", "aggregated", (0.8, None)),
        ("meta-llama/Llama-3.1-8B", "prefill_only", (None, None)),
    ],
)
def test_experts_are_skewed_and_only_large_deployments_balance(write, tmp_path, model, mode, load):
    write("s.csv", HEADER + f"hgx-h200,{model},fp8,sglang,{mode},1,8,1,8,10,10,4,1,1\n")
    workload = next(read_rows(tmp_path / "s.csv")).scenario()[1]
    assert (workload.get("skew"), workload.get("redundant_experts")) == load


def test_a_bad_cell_names_its_line(write):
    with pytest.raises(InputError, match=r"s\.csv:2: tpot_ms: 'fast' is not a number"):
        score_serving(write("s.csv", HEADER + "hgx-h100,llama-3.1-8b,,vllm,,1,,,,8,8,1,,fast\n"))


@pytest.mark.parametrize(
    ("columns", "engine"),
    [
        ({"framework": "vllm"}, "vllm"),
        ({"framework": "vllm", "version": "0.9.2"}, "vllm-2025"),
        ({"framework": "vllm", "version": "0.13.0", "date": "2026-03-01"}, "vllm-2025"),
        ({"framework": "vllm", "version": "0.14.0", "date": "2025-12-30"}, "vllm"),
        ({"framework": "sglang", "version": "v0.5.6-cu129"}, "sglang-2025"),
        ({"framework": "sglang", "version": "v0.5.12"}, "sglang-0.5"),
        ({"framework": "dynamo-sglang", "date": "2026-07-01"}, "sglang"),
        ({"framework": "TensorRT-LLM", "version": "1.3.0rc1"}, "trtllm"),
        ({"framework": "trtllm", "version": "nightly", "date": "29.10.2025"}, "trtllm-2025"),
        ({"framework": "trtllm", "version": "0.8.1", "date": "2026-02-01", "mode": "disaggregated"}, "trtllm"),
    ],
)
def test_a_row_runs_under_the_preset_of_its_release(write, tmp_path, columns, engine):
    assert scenario(write, tmp_path, **columns).workload.engine.name == engine


@pytest.mark.parametrize(
    ("name", "precision", "model", "weights"),
    [
        ("Qwen/Qwen3-32B-FP8", "", "qwen3-32b", "fp8"),
        ("google/gemma-4-31B-it", "", "gemma-4-31b", "auto"),
        ("nvidia/Gemma-4-31B-IT-NVFP4", "", "gemma-4-31b-nvfp4", "nvfp4"),
        ("nvidia/DeepSeek-R1-0528-FP4-v2", "fp4", "deepseek-v3-nvfp4", "fp4"),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "FP8", "deepseek-v3.2", "fp8"),
        ("deepseek-ai/DeepSeek-V4-Pro", "fp8", "deepseek-v4-pro", "auto"),
        ("sgl-project/DeepSeek-V4-Flash-FP8", "fp8", "deepseek-v4-flash", "fp8"),
        ("moonshotai/Kimi-K2-Thinking", "int4", "kimi-k2.5", "int4"),
        ("moonshotai/Kimi-K2.5", "fp4", "kimi-k2.5", "nvfp4"),
        ("moonshotai/Kimi-K2-Instruct-0905", "", "kimi-k2", "auto"),
        ("MiniMaxAI/MiniMax-M3-MXFP8", "mxfp8", "minimax-m3", "fp8"),
        ("Qwen/Qwen3-235B-A22B-Thinking-2507", "fp16", "qwen3-235b-a22b", "bf16"),
        ("amd/Llama-3.3-70B-Instruct-FP8-KV", "", "llama-3.1-70b", "fp8"),
    ],
)
def test_a_checkpoints_name_gives_its_shape_and_precision(write, tmp_path, name, precision, model, weights):
    workload = scenario(write, tmp_path, model=name, precision=precision).workload
    assert (workload.model.stem, workload.precision.weights) == (model, weights)


def test_a_quantised_checkpoints_own_config_comes_before_the_preset_of_its_shape(write, tmp_path):
    own, plain = write("Qwen--Qwen3-32B-FP8.json", "{}"), write("acme--Mine.json", "{}")
    assert model_of("Qwen/Qwen3-32B-FP8", "", tmp_path) == own
    assert model_of("acme/Mine-Instruct-FP8", "", tmp_path) == plain


def test_sglangs_flags_count_tp_over_all_attention_ranks(write, tmp_path):
    pool = scenario(write, tmp_path, model="deepseek-v3", tp=8, attention_dp=4, gpus=8).workload.parallel
    assert (pool.tp, pool.dp) == (2, 4)


def test_rows_that_are_not_run_as_they_say_are_named(write):
    rows = "".join(f"hgx-h100,llama-3.1-8b,{each},8,2,1,5\n" for each in ("vllm,1", "atom,1", "vllm,4"))
    warnings = score_serving(
        write("s.csv", "system,model,framework,gpus,isl,osl,concurrency,tpot_ms\n" + rows)
    ).warnings
    assert [each.split(";")[0] for each in warnings] == [
        "s.csv:3: framework 'atom' has no preset, so its rows run as vllm",
        "s.csv:4: 1 rows ran on other than their `gpus`, this one on 1 and not 4",
    ]
