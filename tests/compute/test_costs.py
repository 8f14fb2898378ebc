import json
from functools import cache
from statistics import median

import pytest

from fabricsim import InputError
from fabricsim.compute import grid
from fabricsim.compute.block_scales import with_block_scales
from fabricsim.compute.calibration import (
    Calibration,
    load_calibration,
    save_calibration,
    shipped_names,
)
from fabricsim.compute.costs import StepCosts
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.scoring import score_steps
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, Exchange, step_blocks
from fabricsim.compute.timing import OpTimes
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.resolve import resolve


def accelerator(name):
    return validate(Accelerator, resolve("accelerator", name))


def items(shard, batch, kind):
    return [(b.repeat, item) for b in step_blocks(shard, batch) for _, item in b.items if isinstance(item, kind)]


def flops(shard, batch, word):
    return sum(repeat * op.work()[0] for repeat, op in items(shard, batch, Op) if word in op.kind)


@pytest.mark.parametrize(
    ("name", "tp", "ep"), [("llama-3.1-70b", 8, 1), ("mixtral-8x7b", 8, 2), ("deepseek-v3", 1, 64)]
)
def test_a_token_costs_two_flops_for_each_active_weight(name, tp, ep):
    model = load_model(name)
    shard, looked_up = Shard(model, tp, 1, ep), model.vocabulary * model.hidden
    per_token = flops(shard, Batch(64, 6400, 2), "gemm") * tp / 128
    # Every GPU repeats the router.
    assert per_token == pytest.approx(2 * (model.active_parameters - looked_up), rel=2e-3)


def test_chunks_of_a_prompt_attend_as_much_as_the_whole():
    shard = Shard(load_model("llama-3.1-8b"))
    whole = flops(shard, Batch(chunks=((0, 3000),)), "attention")
    assert whole == 32 * 4 * 32 * 128 * 3000 * 3001 / 2
    assert flops(shard, Batch(chunks=((0, 2500), (2500, 500))), "attention") == pytest.approx(whole, rel=1e-3)


def test_a_window_bounds_attention():
    shard = Shard(load_model("gpt-oss-120b"))
    assert flops(shard, Batch(2, 20_000), "attention") == 18 * 2 * 4 * 64 * 64 * (10_000 + 128)
    pairs = flops(shard, Batch(chunks=((0, 4096),)), "attention") / (18 * 4 * 64 * 64)
    assert pairs == pytest.approx(4096 * 4097 / 2 + 4096 * 128, rel=0.01)


def test_collectives_follow_the_layout():
    model, batch = load_model("deepseek-v3"), Batch(16, 16_000)

    def counts(**layout):
        totals = {}
        for repeat, exchange in items(Shard(model, traffic="fp8", **layout), batch, Exchange):
            totals[exchange] = totals.get(exchange, 0) + repeat
        return totals

    hidden, logits = ("all_reduce", "tp", 16 * 14336, 0), ("all_gather", "tp", 16 * 2 * 129280, 0)
    assert counts() == {}
    assert counts(tp=8, ep=8) == {hidden: 2 * 61 + 1, logits: 1}
    assert counts(ep=64) == {("dispatch", "ep", 7392, 16): 58, ("combine", "ep", 14336, 16): 58}
    assert counts(tp=4, ep=64)["dispatch", "ep", 7392, 4] == 58


def test_only_experts_with_tokens_are_read():
    shard = Shard(load_model("deepseek-v3"), tp=8)
    groups = [
        {op.shape[0] for _, op in items(shard, Batch(n, 100 * n), Op) if op.kind == "grouped_gemm"}
        for n in (1, 32, 999)
    ]
    assert groups == [{8}, {round(256 * (1 - (31 / 32) ** 32))}, {256}]


def roofline_ns(op, bandwidth=3000, rate=8e5):
    """A made-up GPU with a sharp corner, which the fitted curve has to find."""
    flops, traffic_bytes = op.work()
    return 3000 + max(traffic_bytes / bandwidth, flops / rate)


@pytest.fixture(scope="module")
def made_up():
    ops = [op for op in grid.grid() if (op.kind, op.precision) == ("gemm", "bf16")]
    return {
        "format": 1,
        "gpu": "Made up",
        "datasheet": {"name": "h100-sxm", "memory_bandwidth_Bps": 3.35e12, "bf16_flops": 989e12, "fp8_flops": 1979e12},
        "implementations": {"slow": "unfused", "quick": "fused"},
        "measurements": [
            {"op": "gemm", "shape": op.shape, "time_ns": {"slow": 2 * roofline_ns(op), "quick": roofline_ns(op)}}
            for op in ops
        ],
    }


GEMMS = [Op("gemm", shape) for shape in ((3, 5000, 7000), (90, 900, 3000), (5000, 9000, 6000))]


@pytest.mark.parametrize("op", GEMMS)
def test_times_between_measurements_and_on_other_accelerators(made_up, op):
    def time_ns(name, kernels="fused", op=op):
        return OpTimes(Calibration(**made_up), accelerator(name), kernels).time_ps(op) / 1000

    assert time_ns("h100-sxm") == time_ns("h100-sxm", "megakernel") == pytest.approx(roofline_ns(op), rel=0.03)
    assert time_ns("h100-sxm", "unfused") == pytest.approx(2 * roofline_ns(op), rel=0.03)
    fp4, bandwidth = op._replace(precision="fp4"), 3000 * 7.7 / 3.35
    assert time_ns("b200") == pytest.approx(roofline_ns(op, bandwidth, 8e5 * 2250 / 989), rel=0.06)
    assert time_ns("b200", op=fp4) == pytest.approx(roofline_ns(fp4, bandwidth, 8e5 * 9000 / 989), rel=0.06)
    assert time_ns("h100-sxm", op=fp4) == pytest.approx(roofline_ns(fp4), rel=0.06)


def test_steps_under_load_set_the_slowdown(made_up):
    loads = [
        {"kernels": "fused", "alone_ns": 1000, "arithmetic_ns": part, "time_ns": 1030 + 0.2 * part}
        for part in (10, 300, 800) * 6
    ]
    times = OpTimes(Calibration(**made_up, loads=loads), accelerator("h100-sxm"), "fused")
    for op in GEMMS:
        assert times.time_ps(op) / 1000 == pytest.approx(1.03 * roofline_ns(op) + 0.2 * op.work()[0] / 989e3, rel=0.03)


def test_warnings_say_what_was_not_measured():
    def warnings(name, weights="bf16", context=1000):
        costs = StepCosts(Shard(load_model("llama-3.1-8b"), weights=weights), accelerator(name))
        costs.step(Batch(1, context))
        return " ".join(costs.warnings)

    assert warnings("h200-sxm") == ""
    assert warnings("b200", "fp4") == ""
    assert "on b300 are scaled by datasheet from GB300" in warnings("b300")
    assert "no table has bf16 decode_attention on MI355X-class: times are scaled from NVIDIA H200" in warnings("mi355x")
    assert "FP4 kernel times are scaled" in warnings("h200-sxm", "fp4")
    assert "no FP8 arithmetic" in warnings("a100-sxm", "fp8")
    assert "decode_attention times are extrapolated: `context`" in warnings("h200-sxm", context=10**6)


@pytest.mark.parametrize("name", ["gpt-oss-120b", "deepseek-v3"])
def test_the_cached_parts_add_up_to_the_ops(name):
    shard, batch = Shard(load_model(name), 2, 1, 8, "fp8", "fp8"), Batch(7, 9000, 2, ((100, 300),))
    times = OpTimes(load_calibration("h200-sxm"), accelerator("h200-sxm"), "fused")
    ops = [
        (b.repeat, with_block_scales(b.items) if shard.model.block_scales else b.items)
        for b in step_blocks(shard, batch)
    ]
    total_ps = sum(repeat * times.time_ps(op) for repeat, each in ops for _, op in each if isinstance(op, Op))
    assert StepCosts(shard, accelerator("h200-sxm")).compute_ps(batch) == total_ps


@cache
def step_errors(name):
    calibration = load_calibration(name)
    assert {step.model for step in calibration.steps if step.blind} - set(grid.FITTED_MODELS)
    scores = score_steps(calibration.model_copy(update={"steps": ()}), accelerator(name), calibration.steps)
    return sorted(abs(score.error) for score in scores)


@pytest.mark.parametrize("name", [name for name in shipped_names() if load_calibration(name).steps])
def test_shipped_calibrations_predict_steps_that_they_did_not_fit(name):
    errors = step_errors(name)
    assert len(errors) >= 100 and median(errors) <= 0.05 and errors[int(0.98 * len(errors))] <= 0.12


MISSED = pytest.mark.xfail(reason="two steps are 12.1% and 12.4% off", strict=True)


@pytest.mark.parametrize("name", ["h100-sxm", pytest.param("h200-sxm", marks=MISSED)])
def test_no_step_is_more_than_twelve_percent_off(name):
    assert step_errors(name)[-1] <= 0.12


def test_a_calibration_survives_saving(made_up, tmp_path):
    save_calibration(Calibration(**made_up), tmp_path / "c.json")
    assert load_calibration(tmp_path / "c.json") == Calibration(**made_up)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "upgrade fabricsim"),
        ({"measurements": [{"op": "gem", "shape": [1], "time_ns": {}}]}, "measurements.0.op: .*did you mean 'gemm'"),
        ({"measurements": [{"op": "gemm", "shape": [1], "time_ns": {}}]}, "must list m, n, k"),
        ({"implementations": {}}, "not in `implementations`"),
        ({}, "has no gather; finish `fabricsim calibrate`"),
    ],
)
def test_bad_calibrations(made_up, write, change, message):
    path = write("c.json", json.dumps(made_up | change))
    with pytest.raises(InputError, match=message):
        StepCosts(Shard(load_model("llama-3.1-8b")), accelerator("h100-sxm"), "fused", path).step(Batch(1, 1))
