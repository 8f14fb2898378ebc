import pytest
import torch
from kernel_checks import DEVICE, FP8, assert_replays_agree, needs_hopper, normal, worst_row_error

from fabricsim_kernels import prefill
from fabricsim_kernels.layer import plain


def operands(batch, tokens, heads, kv_heads, cache_type=FP8):
    torch.manual_seed(tokens)
    pages, angles = -(-batch * tokens // 48) + 1, 7 * torch.rand(batch * tokens, 64, device=DEVICE)
    caches = (torch.zeros(pages, kv_heads, 48, 128, device=DEVICE).to(cache_type) for _ in range(2))
    slots = torch.randperm(pages * 48, device=DEVICE)[: batch * tokens]
    qkv = normal(batch, tokens, heads + 2 * kv_heads, 128, dtype=torch.bfloat16)
    return qkv, torch.cat([angles.cos(), angles.sin()], 1), slots, *caches


def exact_rope(qkv, rotation, slots, keys, values):
    """Queries, keys and values in float32, then both caches."""
    q, *caches = plain.rope(qkv.flatten(0, 1).float(), rotation, slots, keys.float(), values.float())
    k, v = (cache[slots // 48, :, slots % 48] for cache in caches)
    return [x.unflatten(0, qkv.shape[:2]) for x in (q, k, v)], caches


def error(out, expected):
    return float((out.float() - expected).norm() / expected.norm())


@needs_hopper
@pytest.mark.parametrize("cache_type", [FP8, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 37, 4, 2), (1, 131, 3, 3), (3, 1111, 12, 4)])
def test_it_fills_the_caches_and_feeds_attention(shape, cache_type):
    inputs = operands(*shape, cache_type)
    inputs[0][:, 128:256, -shape[3] :] *= 5
    inputs[0][:, 256:384] = 0
    roped, caches = exact_rope(*inputs)
    out = prefill.attention_fp8(prefill.rope_and_quantize(*inputs))
    for written, expected in zip(inputs[3:], caches, strict=True):
        torch.testing.assert_close(written.float(), expected, rtol=0.55 * torch.finfo(cache_type).eps, atol=2e-3)
    # Queries, keys, values and weights each round by about 3%.
    assert error(out, prefill.reference(*roped)) < 0.06
    assert worst_row_error(out, prefill.reference(*roped)) < 0.2


@needs_hopper
def test_it_is_as_accurate_as_rounding_apart():
    qkv, *rest = operands(2, 2048, 8, 4)
    qkv += 10 * torch.randn_like(qkv) * (torch.rand(qkv.shape, device=DEVICE) < 0.001)
    roped, _ = exact_rope(qkv, *rest)
    folded, apart = prefill.rope_and_quantize(qkv, *rest), prefill.quantize(*(x.bfloat16() for x in roped))
    expected = prefill.reference(*roped)
    assert error(prefill.attention_fp8(folded), expected) < 1.1 * error(prefill.attention_fp8(apart), expected)


@needs_hopper
def test_a_thousand_graph_replays_give_the_same_bits():
    inputs = operands(2, 700, 8, 2)
    assert_replays_agree(lambda: [prefill.attention_fp8(prefill.rope_and_quantize(*inputs))])


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda qkv: qkv[0], "four dimensions"),
        (0, lambda qkv: qkv[:, :, :7], "qkv has 7 heads"),
        (1, lambda rotation: rotation[:3], r"rotation is \[3, 128\] .* must be \[5, 128\]"),
        (2, lambda slots: slots.int(), "must be .* torch.int64"),
        (4, lambda values: values.bfloat16(), "values is .*bfloat16"),
    ],
)
def test_bad_inputs_are_refused(place, spoil, message):
    inputs = list(operands(1, 5, 4, 2))
    inputs[place] = spoil(inputs[place])
    with pytest.raises(ValueError, match=message):
        prefill.rope_and_quantize(*inputs)
