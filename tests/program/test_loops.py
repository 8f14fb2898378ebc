"""The compiled loops, against their definitions and against the interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest

from fabricsim.compute.kernel_times import Interpolated
from fabricsim.loops.finish import finish_even, finish_uneven
from fabricsim.loops.knots import interpolate
from fabricsim.loops.steps import sum_timings
from fabricsim.packet.native.loops import compiled


@pytest.mark.parametrize("spread_ps", [1, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("members", [2, 7, 64])
def test_a_receiver_drains_its_senders_in_the_order_in_which_they_come(members, spread_ps):
    random = np.random.default_rng([members, spread_ps])
    arrivals_ps, sending_ps, receiving_ps = (random.integers(most, size=members) for most in (spread_ps, 10**4, 10**6))
    finish_ps, bins = np.empty(members, np.int64), np.empty((2, members + 1), np.int64)
    compiled(finish_uneven)(arrivals_ps, np.array([50]), 0, sending_ps, receiving_ps, bins, finish_ps)
    start_ps = (np.sort(arrivals_ps) - receiving_ps.max() // members * np.arange(members)).max()
    assert finish_ps.tolist() == (np.maximum((arrivals_ps + sending_ps).max(), start_ps + receiving_ps) + 50).tolist()


@pytest.mark.parametrize(
    "wrong",
    [np.zeros(4), np.zeros((2, 2), np.int64), np.zeros(8, np.int64)[::2], np.zeros(4, ">i8"), [0] * 4, np.int64(0)],
)
def test_an_array_that_compiled_code_would_misread_is_refused(wrong):
    with pytest.raises(TypeError, match="finish_even: `arrivals_ps` must be"):
        compiled(finish_even)(wrong, np.zeros(1, np.int64), 0, np.zeros(4, np.int64))


def test_numbers_lists_and_the_count_of_arguments_are_checked_too():
    counts, loads, uncertain_ps = np.ones((1, 2)), np.ones((1, 2, 3)), np.ones(1)
    right = [[counts], [loads], [uncertain_ps], 1, 4, np.zeros(2), np.zeros((2, 3))]
    assert compiled(sum_timings)(*right) == 4.0
    for place, wrong in ((0, (counts,)), (1, [loads, counts]), (4, 4.0), (4, 2**63)):
        with pytest.raises(TypeError, match="sum_timings: `"):
            compiled(sum_timings)(*right[:place], wrong, *right[place + 1 :])
    with pytest.raises(TypeError, match="takes 7 arguments"):
        compiled(sum_timings)(*right[1:])


def test_a_knot_beside_a_negative_time_is_looked_up_too():
    """A megakernel can make what attention adds negative."""
    table, times_ps = Interpolated(lambda count, size: -count * size), np.empty(1)
    for size in (1040, 1100, 1160):
        table.look_up(interpolate, np.array([3]), np.array([size]), times_ps)
        assert times_ps[0] == pytest.approx(-3 * size)


def test_the_interpreter_gives_the_same_run(write):
    """It also checks every index, which compiled code does not."""
    model = {"layers": 6, "hidden": 512, "heads": 4, "kv_heads": 4, "head_size": 128, "width": 512, "vocabulary": 512}
    model["experts"] = {"count": 16, "top_k": 2, "width": 256, "shared_width": 256, "dense_layers": 4}
    workload = {"kind": "serving", "model": write("model.yaml", model), "skew": 1, "timeline_ranks": 0}
    workload |= {"parallel": {"tp": 2, "ep": 4}, "engine": {"extends": "vllm", "graph_tokens": 0}}
    workload["requests"] = {"count": 3, "prompt_tokens": 9, "output_tokens": 5}
    program = (
        "import sys; from fabricsim.runtime.simulate import *; from fabricsim.spec.scenario import load_scenario;"
        "result = simulate(load_scenario('hgx-h100', sys.argv[1]), RunOptions(tables_only=True));"
        "print(result.time_s, *result.breakdown_s.values())"
    )
    command, found = [sys.executable, "-c", program, write("w.yaml", workload)], []
    for interpreted in "01":
        settings = os.environ | {"NUMBA_DISABLE_JIT": interpreted}
        printed = subprocess.run(command, env=settings, capture_output=True, text=True, check=True).stdout
        found.append([float(each) for each in printed.split()])
    assert found[0] == pytest.approx(found[1], rel=1e-6)
