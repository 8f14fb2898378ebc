"""A name alone never changes a time."""

import pytest

import fabricsim as fs
from fabricsim.spec.presets import preset_names
from fabricsim.spec.scenario import load_system
from fabricsim.spec.stand_ins import like, preset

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
    assert renamed.to_dict()["accelerator"] == {"name": "mine", "like": "gb200"}


def _like(accelerator):
    return like(load_system("hgx-h100", {"accelerator": accelerator}).topology.accelerator)


@pytest.mark.parametrize("name", preset_names("accelerator"))
def test_a_presets_numbers_alone_lead_to_its_own_stand_in(name):
    assert like(preset(name).model_copy(update={"name": "h200-sxm", "like": None})) == _like(name)
    assert preset(_like(name)).like == _like(name)


def test_like_outweighs_the_numbers_and_stays_through_a_sweep():
    assert _like(GB200 | {"like": "H100-SXM"}) == "h100-sxm"
    assert _like({"extends": "h100-sxm"} | GB200) == "h100-sxm"
    assert (_like({"name": "mine", "memory_bandwidth": "8 TB/s"}), _like(GB200)) == ("h100-sxm", "gb200")
    assert _like(GB200 | {"like": "b300"}) == "gb300"
    with pytest.raises(fs.InputError, match=r"accelerator\.like: 'gb20' is not .* did you mean 'gb200'"):
        _like(GB200 | {"like": "gb20"})


def test_like_chooses_both_kernels_and_library_costs():
    short = {"gpus": 8, "requests.count": 2, "requests.output_tokens": 8}
    said, nearest = (
        fs.run("gb200-nvl72", "llama-70b-chat", set=short | {"accelerator": GB200 | each})
        for each in ({"like": "h100-sxm"}, {})
    )
    assert all(said.breakdown_s[part] != nearest.breakdown_s[part] for part in ("compute", "library"))
    assert any("scaled by datasheet from" in warning and "H100" in warning for warning in said.warnings)
