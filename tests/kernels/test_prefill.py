import pytest
import torch

from fabricsim_kernels import hopper, prefill
from fabricsim_kernels.prefill import cuda, fp8

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter has no BF16
needs_hopper = pytest.mark.skipif(bool(hopper.missing()), reason=hopper.missing() or "")

# Batch, queries, keys, heads, KV heads.
SMALL = [(1, 1, 1, 1, 1), (2, 37, 37, 4, 2), (1, 1, 200, 2, 1), (1, 131, 260, 1, 1)]
# The last two give every SM several tiles, of one block and of many.
LARGE = [(1, 128, 128, 2, 2), (1, 384, 384, 3, 1), (2, 193, 5000, 8, 1), (300, 5, 5, 4, 2), (3, 2111, 2111, 12, 4)]


def inputs(batch, q_len, kv_len, heads, kv_heads, sizes=(128, 128), outliers=False):
    torch.manual_seed(q_len + kv_len)
    shapes = [(q_len, heads, sizes[0]), (kv_len, kv_heads, sizes[0]), (kv_len, kv_heads, sizes[1])]
    drawn = [torch.randn(batch, *shape, device=DEVICE) for shape in shapes]
    return [(x + outliers * 10 * torch.randn_like(x) * (torch.rand_like(x) < 0.001)).to(HALF) for x in drawn]


def error(out, expected):
    return float((out - expected).norm() / expected.norm())


def worst_row_error(out, expected):
    assert out.shape == expected.shape
    return float(((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def dequantize(quantized):
    q, k, v, q_scales, kv_scales = (x.float() for x in quantized)
    length = k.shape[1]
    tokens = torch.arange(length)
    k_scales = kv_scales[:, :, tokens // fp8.BLOCK_KEYS, tokens % fp8.KEY_GROUPS]
    v_scales = kv_scales[:, :, tokens // fp8.BLOCK_KEYS, fp8.KEY_GROUPS]
    # The keys behind the 16 columns of an FP8 operand built from accumulators (PTX manual, wgmma's fragments).
    keys = torch.tensor([0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15])
    v = v[..., keys.argsort()].mT.flatten(2, 3)[:, :, :length].transpose(1, 2)
    assert (v[..., fp8.HEAD_SIZE :] == 1).all()
    pairs = (q, q_scales[..., : q.shape[1]]), (k, k_scales), (v[..., : fp8.HEAD_SIZE], v_scales)
    return [x * scales.mT[..., None] for x, scales in pairs]


@pytest.mark.parametrize("causal", [False, True])
def test_reference_agrees_with_pytorch(causal, monkeypatch):
    monkeypatch.setattr("fabricsim_kernels.prefill.definition._SCORES_AT_ONCE", 2000)
    q, k, v = inputs(2, 19, 30, 4, 2, (24, 16))
    mask = torch.ones(19, 30, dtype=torch.bool, device=DEVICE).tril(11 if causal else 30)
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
    assert worst_row_error(prefill.reference(q, k, v, causal), expected) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("shape", "sizes"), [*((shape, (128, 128)) for shape in SMALL), (SMALL[1], (192, 80))])
def test_portable_kernel(shape, sizes, causal):
    q, k, v = inputs(*shape, sizes)
    assert worst_row_error(prefill.attention_triton(q, k, v, causal), prefill.reference(q, k, v, causal)) < 0.01


def test_fallback_says_why():
    q, k, v = inputs(1, 9, 5, 2, 1, (32, 32))
    with pytest.warns(UserWarning, match="falls back.*Hopper kernel takes"):
        out = prefill.attention(q, k, v, causal=False, scale=0.3)
    assert worst_row_error(out, prefill.reference(q, k, v, False, 0.3)) < 0.01


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v: (q[0], k, v), "must be .batch, tokens"),
        (lambda q, k, v: (q[:, :0], k, v), "not empty"),
        (lambda q, k, v: (q, k, v[:, :3]), "k must match v"),
        (lambda q, k, v: (q[:, :, :3], k, v), "multiple of the KV heads"),
        (lambda q, k, v: (q, k.float(), v), "one type and device"),
        (lambda q, k, v: (q, k[:, :3], v[:, :3]), "a key for each query"),
        (lambda q, k, v: (q, k, v, True, 0.0), "scale must be positive"),
    ],
)
def test_bad_inputs_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        prefill.attention_triton(*spoil(*inputs(1, 4, 4, 4, 2)))


def test_quantizing_keeps_scores_and_values():
    q, k, v = inputs(2, 70, fp8.BLOCK_KEYS + 21, 2, 1)
    v[:, fp8.BLOCK_KEYS :] *= 1e-3
    q8, k8, v8 = dequantize(prefill.quantize(q, k, v))
    # Three bits of mantissa round by 2.7% RMS; a product of two such numbers by 3.8%.
    assert worst_row_error(v8, v.float()) < 0.045
    scores = (torch.einsum("bqhd,bkd->bqhk", a.float(), b[:, :, 0].float()) for a, b in ((q8, k8), (q, k)))
    assert error(*scores) < 0.045


def test_searching_for_scales_beats_filling_the_range():
    q, k, v = inputs(1, 128, 128, 1, 1, outliers=True)
    exact = q.float() @ fp8._rotation(q.device, torch.float32) / fp8.HEAD_SIZE**0.5
    scale = exact.abs().amax(-1, keepdim=True) / 448
    filled = (exact / scale).to(torch.float8_e4m3fn).float() * scale
    # A row's RMS error varies by about 9% with its scale, so the best of eight is well under the mean.
    assert error(dequantize(prefill.quantize(q, k, v))[0], exact) < 0.95 * error(filled, exact)


def test_rotation_halves_the_error_that_outlier_channels_put_in_scores():
    q, k, v = inputs(1, 64, 64, 1, 1)
    q[..., 5] *= 40
    k[..., 5] *= 40
    q8, k8, _ = dequantize(prefill.quantize(q, k, v))
    plain = [(x.float() * (448 / x.abs().max().float())).to(torch.float8_e4m3fn).float() for x in (q, k)]
    plain = [x8 * x.abs().max().float() / 448 for x8, x in zip(plain, (q, k), strict=True)]
    rotated, unrotated, exact = (a[0, :, 0].float() @ b[0, :, 0].float().T for a, b in ((q8, k8), plain, (q, k)))
    assert error(rotated, exact) < error(unrotated, exact) / 2


@pytest.mark.skipif(not hopper.nvcc(), reason="needs nvcc")
@pytest.mark.parametrize(("keys", "is_fp8"), [(cuda.BF16_BLOCK_KEYS[128, 128], False), (fp8.BLOCK_KEYS, True)])
def test_hopper_kernel_builds_with_its_products_asynchronous(keys, is_fp8, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = hopper.build(cuda.SOURCE, HEAD_QK=128, HEAD_V=128, BLOCK_KEYS=keys, FP8=is_fp8)
    report = library.with_suffix(".log").read_text()
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report


@needs_hopper
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", cuda.BF16_BLOCK_KEYS)
@pytest.mark.parametrize("shape", SMALL + LARGE)
def test_hopper_kernel(shape, sizes, causal):
    q, k, v = inputs(*shape, sizes, outliers=True)
    assert worst_row_error(prefill.attention_hopper(q, k, v, causal), prefill.reference(q, k, v, causal)) < 0.01


@needs_hopper
def test_hopper_kernel_reads_views():
    q, k, v = inputs(2, 300, 1, 12, 1)[0].split([8, 2, 2], 2)
    heads_first = q.transpose(1, 2).contiguous().transpose(1, 2)
    misaligned = torch.cat([k, k], 3)[..., 1:129]
    for views in [(q, k, v), (heads_first, misaligned, v[:1].expand_as(v)), (q, k[:, :70], v[:, :70])]:
        assert worst_row_error(prefill.attention(*views, False, 0.2), prefill.reference(*views, False, 0.2)) < 0.01


@needs_hopper
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", SMALL + LARGE)
def test_fp8_kernel(shape, causal):
    q, k, v = inputs(*shape)
    v[:, fp8.BLOCK_KEYS : 2 * fp8.BLOCK_KEYS] = 0
    v[:, 2 * fp8.BLOCK_KEYS : 3 * fp8.BLOCK_KEYS] *= 5
    quantized = prefill.quantize(q, k, v)
    out = prefill.attention_fp8(quantized, causal)
    # Against its own rounded inputs, only the rounding of the weights is left.
    assert worst_row_error(out, prefill.reference(*dequantize(quantized), causal)) < 0.07
    assert error(out, prefill.reference(q, k, v, causal)) < 0.07


@needs_hopper
def test_fp8_kernel_keeps_the_mean_of_values_over_a_long_context():
    q, k, v = inputs(1, 128, 65536, 2, 2)
    out = prefill.attention_fp8(prefill.quantize(q, k, v + 1), causal=False)
    assert error(out, prefill.reference(q, k, v + 1, causal=False)) < 0.01


@needs_hopper
@pytest.mark.parametrize("attend", [prefill.attention, lambda *qkv: prefill.attention_fp8(prefill.quantize(*qkv))])
def test_graph_replays_give_the_same_answer(attend):
    q, k, v = inputs(*LARGE[-1])
    expected = attend(q, k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(q, k, v)
    for _ in range(1000):
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected)
