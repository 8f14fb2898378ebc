"""A trace's kernels on another accelerator."""

import pytest

import fabricsim as fs

GEMV = {"op": "gemm", "shape": {"m": 1, "n": 16384, "k": 16384, "precision": "bf16"}}
GEMM = {"op": "gemm", "shape": {"m": 8192, "n": 8192, "k": 8192, "precision": "bf16"}}
FASTER_MEMORY = {"extends": "h100-sxm", "name": "mine", "memory_bandwidth": "6.7 TB/s"}


@pytest.fixture
def replay(write):
    def run(kernel, accelerator, source="h100-sxm", **keys):
        ops = [{"kind": "kernel", "time_ns": 202_000, **kernel}]
        trace = {"format": 1, "ranks": 1, "programs": [{"ranks": "0", "blocks": [{"ops": ops}]}]}
        path = write("t.trace.json", trace | {"source": {"accelerator": source}})
        workload = {"kind": "replay", "trace": path, "scale_kernels": True} | keys
        return fs.run("hgx-h100", workload, set={"accelerator": accelerator})

    return run


def test_only_the_limit_that_binds_a_kernel_speeds_it_up(replay):
    assert replay(GEMV, FASTER_MEMORY).time_s == pytest.approx(101e-6, rel=0.05)
    assert replay(GEMM, FASTER_MEMORY).time_s == pytest.approx(202e-6, rel=0.01)
    assert replay(GEMM, "h100-sxm").time_s == replay(GEMM, "gb200", scale_kernels=False).time_s == 202e-6


@pytest.mark.parametrize("kernel", [{"name": "nvjet"}, {"op": "gemm", "shape": {"m": 1, "n": "many"}}])
def test_a_kernel_without_a_shape_takes_the_lesser_gain_and_keeps_its_launch_and_gap(replay, kernel):
    result = replay(kernel | {"gap_ns": 50_000}, FASTER_MEMORY | {"bf16": "3956 TFLOP/s"})
    assert result.time_s == pytest.approx((50 + 2 + 100) * 1e-6)
    assert any("100% of the time have no shape" in warning for warning in result.warnings)


def test_a_trace_must_say_what_it_ran_on(replay):
    with pytest.raises(fs.InputError, match="scale_kernels: the trace names no accelerator preset"):
        replay({}, "h100-sxm", source=None)
    slower = replay({}, "h100-sxm", source=None, recorded_on="h200-sxm")
    assert slower.time_s == pytest.approx((2 + 200 * 4.8 / 3.35) * 1e-6)


def test_a_captured_step_gains_less_than_the_datasheet_promises():
    own, scaled = (fs.run("gb200-nvl72", "llama-70b-decode", set={"scale_kernels": each}) for each in (False, True))
    # The trace is of an H200, and mostly waits for memory.
    assert 1.1 < own.breakdown_s["compute"] / scaled.breakdown_s["compute"] < 8 / 4.8
    assert not any("no shape" in warning for warning in scaled.warnings)
