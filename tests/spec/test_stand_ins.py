"""A name alone never changes a time."""

import pytest

import fabricsim as fs

GB200 = {"memory": "185 GiB", "memory_bandwidth": "8 TB/s", "bf16": "2500 TFLOP/s", "fp8": "5000 TFLOP/s"}
GB200["fp4"] = "10000 TFLOP/s"


@pytest.mark.parametrize("workload", ["llama-70b-decode", "llama-70b-chat"])
def test_an_accelerator_under_another_name_takes_as_long_and_names_its_stand_in(workload):
    short = {"gpus": 8} | ({"requests.count": 2, "requests.output_tokens": 8} if "chat" in workload else {})
    known, renamed, hopper = (
        fs.run("gb200-nvl72", workload, set=short | {"accelerator": each})
        for each in ("gb200", GB200 | {"name": "mine"}, "h100-sxm")
    )
    assert renamed.breakdown_s == known.breakdown_s
    assert renamed.breakdown_s["library"] != hopper.breakdown_s["library"]
    assert any("on mine are those on gb200" in warning for warning in renamed.warnings)
