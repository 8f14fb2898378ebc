"""Capture and calibration on a stand-in GPU."""

import json
import os

import numpy as np
import pytest
import torch
from kernels_stand_in import HOST_NS, KERNEL_NS, StandIn

from fabricsim.api import gpu as api
from fabricsim.compute import grid
from fabricsim.compute.calibration import load_calibration
from fabricsim.compute.fusion import FUSED_KINDS, fuse
from fabricsim.compute.grid import HeldOut
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, step_blocks
from fabricsim.traces.files import load_trace
from fabricsim_kernels.capture import calibrate, fused_grid, process, trials
from fabricsim_kernels.layer import plain
from fabricsim_kernels.operands import USUAL_SKEW, make_operands
from fabricsim_kernels.registry import IMPLEMENTATIONS, Unsupported, register

DENSE = {"layers": 4, "hidden": 64, "heads": 4, "kv_heads": 2, "head_size": 16, "width": 96, "vocabulary": 320}
MOE = DENSE | {
    "experts": {"count": 8, "top_k": 2, "width": 32, "shared_width": 32, "dense_layers": 1},
    "latent": {"query_rank": 32, "kv_rank": 32, "rope_size": 16, "value_size": 16},
}
SMALL = ("--batch", 3, "--context", 70)


@pytest.fixture
def gpu(monkeypatch):
    gpu = StandIn()
    monkeypatch.setattr(api, "open_gpu", lambda: gpu)
    monkeypatch.setattr(trials, "_CALLS", (2, 2))
    monkeypatch.setattr(grid, "blind_steps", list)
    monkeypatch.setattr(process, "used_device", lambda: None)
    for kind in IMPLEMENTATIONS:
        monkeypatch.setitem(IMPLEMENTATIONS, kind, {})
        if kind not in FUSED_KINDS:
            register(kind, "torch", "unfused")(gpu.kernel(getattr(plain, kind), KERNEL_NS))
    return gpu


@pytest.fixture
def capture(gpu, cli, write, tmp_path):
    def run(model, *arguments):
        status, _, error = cli("capture", write("model.yaml", model), "-o", tmp_path / "t.json", *SMALL, *arguments)
        assert status == 0, error
        return load_trace(tmp_path / "t.json")

    return run


def ops_of(trace, kind="kernel"):
    return [op for program in trace.programs for block in program.blocks for op in block.ops if op.kind == kind]


def test_a_captured_trace_replays_with_its_kernel_times(capture, cli, write):
    trace = capture(DENSE, "--tp", 2)
    assert {(op.time_ns, op.gap_ns) for op in ops_of(trace)} == {(KERNEL_NS, 0)}
    assert [block.repeat for block in trace.programs[0].blocks] == [1, 4, 1]
    assert [op.bytes for op in ops_of(trace, "collective")] == [3 * 64 * 2] * 3 + [3 * 320 * 2]
    workload = write("replay.yaml", {"kind": "replay", "trace": "t.json"})
    result = json.loads(cli("run", "hgx-h100", workload, "--json")[1])
    assert result["breakdown_s"]["compute"] == pytest.approx((1 + 4 * 9 + 3) * KERNEL_NS / 1e9)


def test_eager_mode_records_the_hosts_gaps(capture):
    trace = capture(DENSE, "--mode", "eager", "--pp", 2)
    assert {(op.time_ns, op.gap_ns) for op in ops_of(trace)} == {(KERNEL_NS, HOST_NS)}
    assert "notes" not in trace.source.details


def test_a_process_that_has_used_the_gpu_captures_in_another(write, tmp_path, monkeypatch):
    def open_gpu():
        gpu = StandIn()
        gpu.name, gpu.steady_time_ns = str(os.getpid()), lambda run, seconds: 40 * KERNEL_NS
        return gpu

    monkeypatch.setattr(api, "open_gpu", open_gpu)
    monkeypatch.setattr(process, "used_device", lambda: 0)
    trace = api.capture(write("model.yaml", DENSE), tmp_path / "t.json", batch=3, context=70, kernels="unfused").trace
    assert int(trace.source.gpu) != os.getpid()
    assert [op.time_ns for op in ops_of(trace)] == [KERNEL_NS] * (1 + 9 + 3)


def test_own_kernels_keep_a_capture_in_a_used_process_and_a_note_says_so(capture, monkeypatch):
    monkeypatch.setattr(process, "used_device", lambda: 0)
    assert "has used the GPU" in capture(DENSE).source.details["notes"][0]


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_experts_and_pipeline_stages(capture, phase):
    trace = capture(MOE, "--tp", 2, "--ep", 4, "--pp", 2, "--phase", phase)
    assert trace.groups["ep"] == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert [(op.kind, op.peer) for op in ops_of(trace, "send") + ops_of(trace, "recv")] == [("send", 4), ("recv", -4)]
    dispatch = next(op for op in ops_of(trace, "collective") if op.op == "dispatch")
    assert (dispatch.experts.tokens, dispatch.experts.token_bytes) == ({"decode": 2, "prefill": 105}[phase], 128)


def test_the_fastest_correct_kernel_of_the_set_wins_unless_told(gpu, capture):
    def needs_more(x, dtype):
        raise Unsupported("it needs a newer GPU")

    register("swiglu", "mine")(gpu.kernel(plain.swiglu, 3000))
    register("swiglu", "persistent", "megakernel")(gpu.kernel(plain.swiglu, 2000))
    register("swiglu", "wrong")(gpu.kernel(lambda x, dtype: plain.swiglu(x, dtype) * 1.1, 1))
    register("swiglu", "newer")(needs_more)

    def chosen(*arguments):
        trace = capture(DENSE, *arguments)
        return next((op.implementation, op.time_ns) for op in ops_of(trace) if op.op == "swiglu")

    assert chosen() == ("persistent", 2000)
    assert chosen("--kernels", "fused") == ("mine", 3000)
    assert chosen("--kernels", "unfused") == chosen("--use", "swiglu=torch") == ("torch", KERNEL_NS)
    notes = "\n".join(capture(DENSE, "--precision", "fp8").source.details["notes"])
    assert all(text in notes for text in ("'wrong': its result is wrong", "needs a newer GPU", "so BF16 ones ran"))


def test_timing_one_kernel_does_not_change_the_state_that_the_next_is_checked_on(gpu):
    register("state_update", "mine")(gpu.kernel(plain.state_update, 1000))
    trial = trials.try_op(gpu, Op("state_update", (4, 4, 32, 32, 4)), IMPLEMENTATIONS["state_update"].values())
    assert trial == ({"torch": KERNEL_NS, "mine": 1000}, {})


def add_megakernels(gpu, attention_ns, mlp_ns):
    for kind, time_ns in zip(FUSED_KINDS[:2], (attention_ns, mlp_ns), strict=True):
        register(kind, "persistent", "megakernel")(gpu.kernel(getattr(plain, kind), time_ns))


def test_a_megakernel_replaces_the_ops_between_two_collectives_where_it_is_faster(gpu, capture):
    def layer(model, *arguments):
        return [op.op for op in capture(model, "--tp", 2, *arguments).programs[0].blocks[1].ops]

    # Attention has five ops and the MLP four.
    add_megakernels(gpu, 4.5 * KERNEL_NS, 4.5 * KERNEL_NS)
    model = DENSE | {"head_size": 64}
    attention = ["add_norm", "gemm", "rope", "decode_attention", "gemm", "all_reduce"]
    mlp = ["add_norm", "gemm", "swiglu", "gemm", "all_reduce"]
    assert layer(model) == ["attention_block", "all_reduce", *mlp]
    assert layer(model, "--use", "mlp_block=persistent") == ["attention_block", "all_reduce", "mlp_block", "all_reduce"]
    for arguments in (("--kernels", "fused"), ("--batch", 17), ("--use", "rope=torch")):
        assert layer(model, *arguments) == attention + mlp
    assert layer(DENSE) == attention + mlp


def test_a_megakernel_is_judged_in_a_layer_and_not_alone(gpu, capture, monkeypatch):
    add_megakernels(gpu, KERNEL_NS, 4.5 * KERNEL_NS)
    last, launch = [None], gpu.launch

    def launch_with_cold_code(name, time_ns):
        launch(name, time_ns + KERNEL_NS * (name != last[0] and name != "mark"))
        last[0] = name

    monkeypatch.setattr(gpu, "launch", launch_with_cold_code)
    # Alone, the MLP's four ops take 4 against 4.5. In a layer, they take 8 against 5.5.
    assert [op.op for op in capture(DENSE).programs[0].blocks[1].ops][-1] == "mlp_block"


def test_calibration_predicts_steps_with_megakernels(gpu, cli, write, tmp_path, monkeypatch):
    add_megakernels(gpu, 2 * KERNEL_NS, 3 * KERNEL_NS)
    model = write("model.yaml", DENSE | {"head_size": 64})
    shard = Shard(load_model(model))
    blocks = [block for n in (1, 2, 8) for block in step_blocks(shard, Batch(n, n * 40))]
    fused = [op for block in blocks for _, op in fuse(shard, block, lambda *_: True).items if op.kind in FUSED_KINDS]
    monkeypatch.setattr(grid, "grid", lambda: list(dict.fromkeys(op for block in blocks for _, op in block.items)))
    monkeypatch.setattr(fused_grid, "extended", lambda ops: ops + fused)
    monkeypatch.setattr(grid, "loads", list)
    monkeypatch.setattr(grid, "HELD_OUT", [HeldOut(model, 1, 1, "bf16", Batch(5, 250))])
    monkeypatch.setattr(fused_grid, "HELD_OUT", [HeldOut(model, 1, 1, "bf16", Batch(5, 250), "megakernel")])
    steps = json.loads(cli("calibrate", "-o", tmp_path / "c.json", "--json")[1])["steps"]
    for step, layer_kernels in zip(steps, (9, 5), strict=True):
        assert step["measured_s"] == pytest.approx((1 + 16 * layer_kernels + 3) * KERNEL_NS / 1e9)
        assert step["predicted_s"] == pytest.approx(step["measured_s"], rel=0.02)


def test_experts_get_the_busiest_gpus_load(capture, write):
    def experts_up(*arguments):
        trace = capture(MOE, "--ep", 4, "--batch", 50, *arguments)
        return next(op.shape for op in ops_of(trace) if op.name == "experts up"), trace.source.details

    # 200 tokens pick two experts each. In the recording, all of them pick the first GPU's.
    assert (experts_up()[0]["groups"], experts_up()[0]["m"]) == (2, 100)
    counts = write("load.csv", "layer," + ",".join(f"e{n}" for n in range(8)) + "\n0,9,9,0,0,0,0,0,0\n")
    shape, details = experts_up("--expert-load", counts)
    assert (shape["m"], details["busiest_gpu"]) == (400, {"rows": 400, "experts_read": 2})
    skewed, balanced = (experts_up("--skew", 1, *more)[0]["m"] for more in ((), ("--redundant-experts", 4)))
    assert 100 < balanced < skewed < 400


def test_rows_fall_on_a_gpus_experts_by_their_shares():
    op = Op("grouped_gemm", (3, 9003, 16, 16))
    assert make_operands(op, torch.device("cpu"), (0.7, 0.2, 0.1))[-1] == pytest.approx((6301, 1801, 901), rel=0.1)
    rows = make_operands(Op("grouped_gemm", (64, 64000, 16, 16)), torch.device("cpu"))[-1]
    assert np.log(rows).std() == pytest.approx(USUAL_SKEW, rel=0.05)


def test_a_model_with_block_scales_gets_them_in_all_of_a_layer_or_in_none(gpu, capture):
    def precisions(*arguments):
        trace = capture(model, "--precision", "fp8", *arguments)
        used = {op.shape["precision"] for op in trace.programs[0].blocks[1].ops if op.op in kinds}
        return used, "".join(trace.source.details.get("notes", []))

    gpu.has_fp8, kinds = True, ("gemm", "add_norm", "swiglu", "quantize")
    model = DENSE | {"hidden": 128, "head_size": 32, "width": 256, "block_scales": True}
    for kind in kinds:
        register(kind, "blocks", scales="block")(gpu.kernel(getattr(plain, kind), KERNEL_NS))
    assert precisions() == ({"fp8-block"}, "")
    used, notes = precisions("--use", "swiglu=torch")
    assert used == {"fp8"} and "no allowed swiglu takes block scales" in notes


def test_mla_and_experts_are_a_launch_each(gpu, capture):
    for kind in ("latent_block", "experts_block"):
        register(kind, "persistent", "megakernel")(gpu.kernel(getattr(plain, kind), KERNEL_NS))
    model = MOE | {"latent": MOE["latent"] | {"kv_rank": 512, "rope_size": 64}}

    def layer(ep):
        return [op.op for op in capture(model, "--tp", 2, "--ep", ep).programs[0].blocks[2].ops]

    assert layer(2) == ["latent_block", "all_reduce", "experts_block", "all_reduce"]
    # A dispatch lies between the router and the experts.
    assert layer(4)[:3] == ["latent_block", "all_reduce", "add_norm"]


def test_a_plugin_registers_a_kernel(capture, write):
    plugin = "from fabricsim_kernels.registry import IMPLEMENTATIONS, register\n"
    plugin += "register('sample', 'mine')(IMPLEMENTATIONS['sample']['torch'].run)"
    trace = capture(DENSE, "--plugin", write("mine.py", plugin), "--use", "sample=mine")
    assert ops_of(trace)[-1].implementation == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--tp", 3), "tp: 3 does not divide the 32 heads"),
        (("--ep", 2), "has no experts"),
        (("--skew", 1), "skew: llama-3.1-8b has no experts"),
        (("deepseek-v3", "--redundant-experts", "many"), "redundant_experts: must be `auto`"),
        (("--phase", "prefil"), "did you mean 'prefill'"),
        (("--batch", 0), "batch: must"),
        (("--new-tokens", 5000), "new_tokens: is more than the context"),
        (("--use", "gem=torch"), "did you mean 'gemm'"),
        (("--use", "gemm=fast"), "has no implementation 'fast'"),
        (("--plugin", "absent.py"), "no such file"),
        (("-o", "."), "is a folder"),
    ],
)
def test_bad_options(gpu, cli, arguments, message):
    status, _, error = cli("capture", *arguments)
    assert (status, message in error, error.count("\n")) == (2, True, 1)


@pytest.mark.parametrize("command", ["capture", "calibrate"])
def test_says_in_one_line_what_is_missing(cli, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, error = cli(command)
    assert (status, "needs a GPU" in error, error.count("\n")) == (2, True, 1)
    monkeypatch.setattr(api, "find_spec", lambda name: None)
    status, _, error = cli(command)
    assert (status, "fabricsim[gpu]" in error, error.count("\n")) == (2, True, 1)


def test_calibration_skips_what_does_not_fit_resumes_and_scores(gpu, cli, write, tmp_path, monkeypatch):
    model = write("model.yaml", DENSE)
    batches = [Batch(requests, requests * 40) for requests in (1, 2, 8)]
    blocks = [block for batch in batches for block in step_blocks(Shard(load_model(model)), batch)]
    ops = list(dict.fromkeys(op for block in blocks for _, op in block.items))
    huge, tried = Op("gemm", (1, 2**20, 2**20)), []

    def try_op(gpu, op, implementations):
        tried.append(op)
        if len(tried) == 10:
            raise KeyboardInterrupt
        if op == huge:
            raise torch.OutOfMemoryError
        return trials.try_op(gpu, op, implementations)

    monkeypatch.setattr(calibrate, "try_op", try_op)
    monkeypatch.setattr(grid, "grid", lambda: [huge, *ops])
    monkeypatch.setattr(grid, "loads", lambda: [(Shard(load_model(model)), batches[0], "fused")])
    monkeypatch.setattr(grid, "HELD_OUT", [HeldOut(model, 1, 1, "bf16", Batch(5, 250))])
    monkeypatch.setattr(fused_grid, "extended", list)
    monkeypatch.setattr(fused_grid, "HELD_OUT", [])
    path = tmp_path / "c.json"
    assert cli("calibrate", "-o", path)[0] != 0
    assert len(load_calibration(path).measurements) == 9
    status, out, error = cli("calibrate", "-o", path, "--json")
    assert (status, len(tried), "1 shapes were skipped" in error) == (0, len(ops) + 2, True)
    (step,) = json.loads(out)["steps"]
    assert step["measured_s"] == pytest.approx((1 + 16 * 9 + 3) * KERNEL_NS / 1e9)
    assert step["predicted_s"] == pytest.approx(step["measured_s"], rel=0.02)
    gpu.name = "Another"
    status, _, error = cli("calibrate", "-o", path)
    assert (status, "gpu: differs" in error) == (2, True)
