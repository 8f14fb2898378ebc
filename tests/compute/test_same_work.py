"""Sparse and fixed-state layers take measured times where a calibration has them."""

from statistics import median

import pytest

from fabricsim.compute.calibration import shipped
from fabricsim.compute.costs import StepCosts
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.same_work import OPTIONAL_KINDS, same_work
from fabricsim.compute.shard import Shard
from fabricsim.compute.sources import op_times
from fabricsim.compute.step import Batch
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.resolve import resolve

H200, B200 = (validate(Accelerator, resolve("accelerator", name)) for name in ("h200-sxm", "b200"))
SPARSE = Op("sparse_mla_decode", (64, 2048, 128, 512, 64), "fp8")


def with_rows(rows):
    return shipped("h200-sxm").model_copy(update={"measurements": tuple(rows), "loads": ()})


@pytest.mark.parametrize("kind", OPTIONAL_KINDS)
def test_shapes_that_are_left_out_are_predicted(kind):
    rows = [row for row in shipped("h200-sxm").measurements if row.op == kind]
    times = op_times(H200, calibration=with_rows(row for number, row in enumerate(rows) if number % 4))
    assert median(abs(times.time_ps(row.key) / 1000 / min(row.time_ns.values()) - 1) for row in rows[::4]) < 0.08


@pytest.mark.parametrize("op", [SPARSE, Op("index_scores", (4, 1, 100_000, 64, 128), "fp8")], ids=str)
def test_what_stands_in_has_the_same_work(op):
    assert same_work(op).work() == pytest.approx(op.work(), rel=0.07)


@pytest.mark.parametrize("model", ["deepseek-v3.2", "qwen3.5-397b-a17b"])
def test_a_calibration_without_them_still_times_a_step_and_says_how(model):
    older = with_rows(row for row in shipped("h200-sxm").measurements if row.op not in OPTIONAL_KINDS)
    shard = Shard(load_model(model), 8, 1, 8, "fp8", "fp8", "fp8")
    costs = [StepCosts(shard, H200, calibration=calibration) for calibration in (older, None)]
    assert costs[0].compute_ps(Batch(32, 32 * 8000)) == pytest.approx(
        costs[1].compute_ps(Batch(32, 32 * 8000)), rel=0.2
    )
    assert ["stand in" in " ".join(each.warnings) for each in costs] == [True, False]


def test_a_card_known_by_tables_keeps_its_dense_kernel_and_pays_what_gathering_costs_ours():
    ours, theirs = (times.time_ps(SPARSE) / times.time_ps(same_work(SPARSE)) for times in map(op_times, (H200, B200)))
    assert theirs == pytest.approx(ours, rel=0.1) and ours > 1
