"""Megakernels, block scales and folded RoPE in a step's costs, against what an H200 measured."""

import pytest

import fabricsim as fs
from fabricsim.compute.calibration import shipped
from fabricsim.compute.costs import StepCosts
from fabricsim.compute.fusion import MEGAKERNEL_KINDS, fuse
from fabricsim.compute.megakernel_stages import stage_flops
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import DIMENSIONS, Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.sources import op_times
from fabricsim.compute.step import Batch, step_blocks
from fabricsim.spec import presets
from fabricsim.spec.accelerator import Accelerator
from fabricsim.spec.base import validate
from fabricsim.spec.resolve import resolve
from fabricsim.traces.files import load_trace

TRACES = presets.ROOT / "workloads" / "traces"
H100, H200 = (validate(Accelerator, resolve("accelerator", name)) for name in ("h100-sxm", "h200-sxm"))


def kernels_of(name):
    trace = load_trace(TRACES / f"{name}.trace.json")
    blocks = trace.programs[0].blocks
    return trace, [(block.repeat, op) for block in blocks for op in block.ops if op.kind == "kernel"]


@pytest.mark.parametrize("name", ["decode", "prefill", "one-request", "one-request-fused"])
def test_the_calibration_predicts_steps_captured_under_the_busiest_gpus_load(name):
    trace, kernels = kernels_of(f"deepseek-v3-{name}")
    times, predicted_ps = op_times(H200, trace.source.details["kernels"]), 0
    for repeat, kernel in kernels:
        shape = tuple(kernel.shape[size] for size in DIMENSIONS[kernel.op])
        predicted_ps += repeat * times.time_ps(Op(kernel.op, shape, kernel.shape["precision"]))
    assert predicted_ps / 1000 == pytest.approx(sum(repeat * kernel.time_ns for repeat, kernel in kernels), rel=0.12)


@pytest.mark.parametrize(("kernels", "trace"), [("megakernel", "one-request"), ("fused", "one-request-fused")])
def test_serving_one_request_takes_as_long_as_replaying_its_captured_step(write, kernels, trace):
    requests = {"concurrency": 1, "count": 1, "prompt_tokens": 4096, "output_tokens": 16}
    workload = {"kind": "serving", "model": "deepseek-v3", "parallel": {"tp": 8, "ep": 8}, "precision": "fp8"}
    workload |= {"engine": "ideal", "kernels": kernels, "skew": 0.8, "requests": requests}
    served = fs.run("hgx-h200", write("one.yaml", workload), set={"gpus": 8}).to_dict()
    replayed = fs.run("hgx-h200", f"deepseek-v3-{trace}", set={"gpus": 8}).to_dict()
    assert served["serving"]["tpot_s"]["mean"] == pytest.approx(replayed["time_s"], rel=0.12)


def fused_kinds(shard, batch):
    layers = (fuse(shard, block, lambda *_: True) for block in step_blocks(shard, batch) if block.layer)
    return {op.kind for layer in layers for _, op in layer.items if isinstance(op, Op)}


def test_only_what_the_kernels_compute_is_fused():
    def fp8(model):
        return Shard(load_model(model), 8, 1, 1, "fp8", "fp8", "fp8")

    assert fused_kinds(fp8("deepseek-v3"), Batch(2, 9000)) == {"latent_block", "mlp_block", "experts_block"}
    assert "latent_block" not in fused_kinds(fp8("glm-5"), Batch(2, 9000))
    assert "rope_attention" in fused_kinds(fp8("llama-3.1-70b"), Batch(chunks=((0, 4096),)))
    for batch in (Batch(chunks=((512, 4096),)), Batch(2, 9000, chunks=((0, 4096),))):
        assert "rope_attention" not in fused_kinds(fp8("llama-3.1-70b"), batch)


def test_full_stages_do_the_arithmetic_of_eight_tokens():
    """Each SM has 16 rows of the down projection and 64 gated units, in rows of whole stages."""
    hidden, width = 132 * 16 * 16, 132 * 8 * 128
    op = Op("mlp_block", (8, hidden, width))
    assert stage_flops(op) == op.work()[0]
    assert stage_flops(Op("mlp_block", (8, hidden + 16, width))) > 1.02 * op.work()[0]


def test_a_calibration_without_megakernel_times_says_so():
    shard, whole = Shard(load_model("llama-3.1-8b")), shipped("h100-sxm")
    rows = tuple(row for row in whole.measurements if row.op not in MEGAKERNEL_KINDS)
    older = whole.model_copy(update={"measurements": rows})
    assert "no megakernel times" in StepCosts(shard, H100, "megakernel", older).warnings[0]
    assert not StepCosts(shard, H100, "megakernel").warnings + StepCosts(shard, H200, "megakernel").warnings


def test_experts_stay_apart_where_their_load_would_make_the_megakernel_slower(write):
    requests = {"concurrency": 16, "count": 16, "prompt_tokens": 16, "output_tokens": 30}
    workload = {"kind": "serving", "model": "deepseek-v3", "parallel": {"tp": 8}, "precision": "fp8"}
    path = write("few.yaml", workload | {"engine": "trtllm", "requests": requests})
    fused, megakernel = (
        fs.run("hgx-h200", path, set={"gpus": 8, "kernels": kernels}).to_dict()["serving"]["tpot_s"]["mean"]
        for kernels in ("fused", "megakernel")
    )
    assert megakernel <= fused
