"""Every implementation against float32, on awkward shapes. Without a GPU, Triton's interpreter runs ours."""

import pytest
import torch

from fabricsim.compute.ops import Op
from fabricsim_kernels.capture.trials import TOLERANCE, reference, relative_error
from fabricsim_kernels.layer import decode, plain, rowwise
from fabricsim_kernels.operands import PAGE, in_float32, make_operands, with_own_weights
from fabricsim_kernels.registry import IMPLEMENTATIONS, Unsupported

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

SHAPES = [
    ("norm", (1, 16)),
    ("norm", (3, 1536)),
    ("add_norm", (2, 2880)),
    ("swiglu", (3, 1040)),
    ("quantize", (2, 1100)),
    ("gather", (5, 48)),
    ("sample", (3, 9001)),
    ("weighted_sum", (3, 5, 1040)),
    ("rope", (1, 1, 1, 64)),
    ("rope", (67, 14, 2, 80)),
    ("route", (1, 8, 2)),
    ("route", (37, 24, 6)),
    ("grouped_gemm", (5, 5, 80, 368)),
    ("grouped_gemm", (3, 60, 144, 48)),
    ("grouped_gemm", (3, 150, 144, 144)),
    ("grouped_gemm", (2, 300, 272, 144)),
    ("decode_attention", (1, 1, 1, 4, 4, 64)),
    ("decode_attention", (2, 3, 333, 10, 2, 80)),
    ("decode_attention", (1, 4, 65, 24, 1, 128)),
    ("gemm", (1, 48, 80)),
    ("batched_gemm", (3, 1, 32, 48)),
    ("mla_decode", (3, 2, 131, 16, 512, 64)),
    ("sparse_mla_decode", (3, 131, 12, 512, 64)),
    ("index_scores", (2, 3, 333, 5, 128)),
    ("top_k", (3, 1100, 70)),
    ("convolve", (3, 600, 4)),
    ("state_update", (3, 2, 48, 80, 4)),
    ("prefill_attention", (2, 37, 150, 4, 2, 128, 128)),
    ("prefill_attention", (1, 1, 1, 2, 2, 192, 128)),
]
PRECISIONS = dict.fromkeys(("route", "sample", "weighted_sum", "batched_gemm"), ("bf16",))
PRECISIONS |= dict.fromkeys(("top_k", "convolve", "state_update"), ("bf16",))
PRECISIONS |= dict.fromkeys(("sparse_mla_decode", "index_scores"), ("fp8",))
CASES = [
    pytest.param(Op(kind, shape, precision), name, id=f"{name}-{kind}-{precision}-{'x'.join(map(str, shape))}")
    for kind, shape in SHAPES
    for precision in PRECISIONS.get(kind, ("bf16", "fp8"))
    for name in IMPLEMENTATIONS[kind]
    if ON_GPU or name == "triton" or (name == "torch" and (precision == "bf16" or kind in PRECISIONS))
    if (name != "torch-flash" or shape[-1] == shape[-2]) and name != "block-scaled"
]
IN_BLOCKS = [(kind, (3, 384)) for kind in ("norm", "add_norm", "swiglu", "quantize", "gather")]
IN_BLOCKS += [("gemm", (5, 144, 384)), ("grouped_gemm", (3, 150, 272, 256))]
CASES += [
    pytest.param(Op(kind, shape, "fp8-block"), "block-scaled", id=f"block-scaled-{kind}")
    for kind, shape in (IN_BLOCKS if ON_GPU else [])
]
CASES += [pytest.param(Op("rope_attention", (2, 150, 4, 2, 128), "fp8"), "prefill-fp8", id="rope_attention")] * ON_GPU


def for_device(operands):
    """The interpreter computes wrongly in BF16, so there FP16 stands in."""
    if ON_GPU:
        return operands

    def swap(operand):
        if isinstance(operand, torch.Tensor) and operand.dtype == torch.bfloat16:
            return operand.half()
        return torch.float16 if operand is torch.bfloat16 else operand

    return tuple(map(swap, operands))


@pytest.mark.parametrize(("op", "name"), CASES)
def test_matches_float32(op, name):
    torch.manual_seed(0)
    operands = for_device(make_operands(op, DEVICE))
    try:
        result = IMPLEMENTATIONS[op.kind][name].run(*with_own_weights(operands))
    except Unsupported as reason:
        pytest.skip(f"the kernel does not take this op: {reason}")
    assert relative_error(result, reference(op, operands)) < TOLERANCE[op.precision]


def test_decode_takes_one_huge_request_among_tiny_ones_and_ignores_unwritten_slots():
    lengths = [2, 1500, 64, 65]
    q, keys, values, table, _ = for_device(make_operands(Op("decode_attention", (4, 2, 1500, 4, 1, 64)), DEVICE))
    expected = []
    for request, length in enumerate(lengths):
        k, v = (cache[table[request].long(), 0].flatten(0, 1)[:length].float() for cache in (keys, values))
        mask = torch.ones(2, length, dtype=torch.bool, device=DEVICE).tril(length - 2)
        rows = q[request].transpose(0, 1).float()
        expected.append(torch.nn.functional.scaled_dot_product_attention(rows, k, v, mask).transpose(0, 1))
    operands = q, keys, values, table, torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    assert relative_error(plain.decode_attention(*in_float32(operands)), torch.stack(expected)) < 1e-3
    for request, length in enumerate(lengths):
        for cache in (keys, values):
            cache[table[request, length // PAGE], :, length % PAGE :] = torch.nan
    assert relative_error(decode.decode_attention(*operands), torch.stack(expected)) < 0.01


@pytest.mark.parametrize("programs", [70, 140, 278, 420, 1000])
def test_a_long_fp8_context_is_split_into_waves_that_are_nearly_full(programs):
    length = decode.pages_of_a_split(programs, 4096, True)
    waves = -(-programs * -(-4096 // length) // 396)
    assert programs * 4096 / (waves * 396 * length) > 0.8


def test_sampling_takes_the_first_of_equals_and_counts_nan_as_largest():
    logits = -torch.rand(5, 9001, device=DEVICE) - 1
    logits[0, [8999, 4100]] = -0.5
    logits[1, 7], logits[1, 5000] = -0.0, 0.0
    logits[2] = -torch.inf
    logits[3, 3], logits[3, 9000] = torch.inf, torch.nan
    logits[4, 9000] = -0.99
    assert rowwise.sample(*for_device([logits.bfloat16()])).tolist() == [4100, 7, 0, 9000, 9000]


def test_grouped_gemm_skips_experts_without_tokens():
    x, weight, *_ = for_device(make_operands(Op("grouped_gemm", (4, 21, 32, 64)), DEVICE))
    ends = torch.tensor([0, 20, 20, 21], dtype=torch.int32, device=DEVICE)
    expected = torch.cat([x[:20].float() @ weight[1].float().T, x[20:].float() @ weight[3].float().T])
    result = IMPLEMENTATIONS["grouped_gemm"]["triton"].run(x, weight, None, None, ends, ())
    assert relative_error(result, expected) < 0.01


def test_routing_gathering_and_summing_make_a_mixture_of_experts():
    logits, x, gains = torch.randn(9, 6), torch.randn(9, 16), torch.arange(1.0, 7)
    weights, places, ends = plain.route(logits, 2)
    sources = places.flatten().argsort().int() // 2
    rows = plain.gather(x, sources, torch.float32) * gains.repeat_interleave(ends.diff(prepend=ends[:1] * 0))[:, None]
    best, experts = logits.topk(2)
    expected = x * (best.softmax(-1) * gains[experts]).sum(-1, keepdim=True)
    assert torch.allclose(plain.weighted_sum(rows, places, weights), expected, atol=1e-5)


def test_the_prefill_reference_is_causal_from_the_last_key():
    q, k, v, _ = in_float32(make_operands(Op("prefill_attention", (2, 5, 9, 4, 2, 16, 8)), torch.device("cpu")))
    mask = torch.ones(5, 9, dtype=torch.bool).tril(4)
    operands = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*operands, mask, enable_gqa=True).transpose(1, 2)
    assert torch.allclose(plain.prefill_attention(q, k, v, torch.float32), expected, atol=1e-5)
