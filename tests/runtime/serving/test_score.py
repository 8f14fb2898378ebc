import pytest

import fabricsim as fs
from fabricsim.api.serving_score import score_serving
from fabricsim.spec.errors import InputError
from fabricsim.study.serving_rows import read_rows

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


@pytest.mark.parametrize(
    ("cells", "prompt_tokens"),
    [
        (",", 1000),
        ("0.5,", {"min": 500, "max": 1000}),
        (",dsr1_h200", {"min": 800, "max": 1000}),
        ("1,dsr1_h200", 1000),
    ],
)
def test_lengths_vary_as_the_benchmark_varied_them(write, tmp_path, cells, prompt_tokens):
    header = "system,model,tpot_ms,isl,osl,concurrency,range_ratio,upstream_id\n"
    write("s.csv", header + f"hgx-h200,llama-3.1-8b,1,1000,10,4,{cells}\n")
    assert next(read_rows(tmp_path / "s.csv")).scenario()[1]["requests"]["prompt_tokens"] == prompt_tokens


@pytest.mark.parametrize(
    ("model", "mode", "load"),
    [
        ("deepseek-ai/DeepSeek-R1", "aggregated", (0.8, None)),
        ("deepseek-ai/DeepSeek-V3", "prefill_only", (0.8, "auto")),
        ("meta-llama/Llama-3.1-8B", "prefill_only", (None, None)),
    ],
)
def test_deepseek_is_skewed_and_only_its_large_deployments_balance(write, tmp_path, model, mode, load):
    write("s.csv", HEADER + f"hgx-h200,{model},fp8,sglang,{mode},1,8,1,8,10,10,4,1,1\n")
    workload = next(read_rows(tmp_path / "s.csv")).scenario()[1]
    assert (workload.get("skew"), workload.get("redundant_experts")) == load


def test_a_bad_cell_names_its_line(write):
    with pytest.raises(InputError, match=r"s\.csv:2: tpot_ms: 'fast' is not a number"):
        score_serving(write("s.csv", HEADER + "hgx-h100,llama-3.1-8b,,vllm,,1,,,,8,8,1,,fast\n"))
