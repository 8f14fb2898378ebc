import pytest
import torch
from kernel_checks import DEVICE, FP8, assert_replays_agree, needs_hopper, normal, worst_row_error

from fabricsim_kernels import blockscaled
from fabricsim_kernels.blockscaled import products
from fabricsim_kernels.layer import plain

TILES = list(products.BLOCK_US)
# Half a unit in the last of e4m3's three bits of mantissa.
ROUNDING = 2**-4


def uneven(*shape):
    """Every 128 of a row has its own size, so a scale in the wrong place shows."""
    sizes = torch.exp2(4 * torch.rand(*shape[:-1], shape[-1] // 128, device=DEVICE) - 2)
    return normal(*shape) * sizes.repeat_interleave(128, -1).to(normal(1).dtype)


def operands(m, *shape):
    torch.manual_seed(m)
    weight = blockscaled.quantize_weights(normal(*shape))
    weight.scales.mul_(torch.exp2(4 * torch.rand_like(weight.scales)))
    return blockscaled.quantize(uneven(m, shape[-1])), weight


def ends_of(rows):
    return torch.tensor(rows, device=DEVICE).cumsum(0).int()


def assert_rounds_to(out, exact):
    peaks = exact.unflatten(1, (-1, 128)).abs().amax(2)
    torch.testing.assert_close(out.scales.T * 448, peaks, rtol=1e-4, atol=1e-11)
    torch.testing.assert_close(out.widened(), exact, rtol=1.01 * ROUNDING, atol=float(peaks.max()) / 448 * 2**-9)


@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (19, 384)])
def test_each_kernel_before_a_gemm_rounds_its_result_block_by_block(tokens, width):
    x, residual, gains = uneven(tokens, 2 * width), normal(tokens, width), normal(width)
    x[0, :128] = 0
    half, wide = x[:, width:], torch.float32
    assert_rounds_to(blockscaled.quantize(x[:, :width]), x[:, :width].float())
    assert_rounds_to(blockscaled.swiglu(x), plain.swiglu(x.float(), wide))
    assert_rounds_to(blockscaled.norm(half, gains), plain.norm(half.float(), gains.float(), wide))
    out, total = blockscaled.add_norm(half, residual, gains)
    assert_rounds_to(out, plain.add_norm(half.float(), residual.float(), gains.float(), wide)[0])
    torch.testing.assert_close(total, half + residual)


def test_weights_get_a_scale_for_each_block_and_the_last_may_be_short():
    weight = normal(2, 200, 256).float()
    weight[1, 128:, :128] *= 1000
    rounded = blockscaled.quantize_weights(weight)
    assert rounded.scales.shape == (2, 2, 2)
    assert float(rounded.scales[1, 1, 0]) == pytest.approx(float(weight.abs().max()) / 448)
    assert worst_row_error(rounded.widened(), weight) < ROUNDING


def test_the_reference_scales_each_block_of_depth():
    x = blockscaled.Activations(torch.ones(2, 256).to(FP8), torch.tensor([[1.0, 2], [3, 4]]))
    weight = blockscaled.Weights(torch.ones(136, 256).to(FP8), torch.tensor([[1.0, 10], [100, 1000]]))
    assert (blockscaled.reference(x, weight)[:, 127:129] / 128).tolist() == [[31, 3100], [42, 4200]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, w: (x._replace(scales=x.scales.T), w), r"x.scales is \[3, 2\] .* must be \[2, 3\]"),
        (lambda x, w: (x._replace(values=x.values.float()), w), "x.values is .*float32"),
        (lambda x, w: (x, w._replace(values=w.values[:12])), "multiple of 8"),
        (lambda x, w: (x, w._replace(values=w.values[:, :128])), r"must be \[16, 256\]"),
        (lambda x, w: (x, w._replace(values=w.values.T.contiguous().T)), "weight.values must be contiguous"),
        (lambda x, w: (x._replace(values=x.values[:, :100]), w), "multiple of 128"),
        (lambda x, w: (x, w._replace(values=w.values[None])), r"weight \[n, k\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        blockscaled.gemm(*spoil(*operands(3, 16, 256)))


@needs_hopper
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_gemm_on_awkward_shapes(tile):
    for shape in (1, 8, 128), (3, 576, 7168), (65, 200, 384), (257, 2112, 4352), (4999, 3080, 256):
        x, weight = operands(*shape)
        assert worst_row_error(blockscaled.gemm(x, weight, tile=tile), blockscaled.reference(x, weight)) < 0.004, shape


@needs_hopper
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_grouped_gemm_under_uneven_loads(tile):
    many = [(7 * group) % 11 * (group % 3) if group // 32 != 2 else 0 for group in range(257)]
    for rows, n, k in ([0, 0, 1], 8, 128), ([5, 0, 2300, 1, 129, 0], 520, 1152), (many, 136, 256):
        x, weight = operands(sum(rows) + 3, len(rows), n, k)  # three rows are in no group
        out = blockscaled.grouped_gemm(x, weight, ends_of(rows), tile=tile)
        assert worst_row_error(out[:-3], blockscaled.reference(x, weight, ends_of(rows))) < 0.004, rows


@needs_hopper
@pytest.mark.parametrize(
    ("shape", "by_library"), [((1028, 1664, 4608), True), ((1027, 1664, 4096), False), ((1028, 1600, 4096), False)]
)
def test_large_products_go_to_the_library_where_it_can_take_them(shape, by_library):
    x, weight = operands(*shape)
    assert products.suits_library(*shape) == by_library
    assert worst_row_error(blockscaled.gemm(x, weight), blockscaled.reference(x, weight)) < 0.004
    assert_replays_agree(lambda: [blockscaled.gemm(x, weight)])


@needs_hopper
def test_a_long_sum_of_positive_products_loses_nothing():
    x, weight = blockscaled.quantize(normal(8, 32768).abs()), blockscaled.quantize_weights(normal(64, 32768).abs())
    assert worst_row_error(blockscaled.gemm(x, weight), blockscaled.reference(x, weight)) < 0.004


@needs_hopper
def test_one_graph_holds_for_any_routing():
    (x, weight), ends = operands(700, 4, 256, 512), ends_of([175] * 4)
    blockscaled.grouped_gemm(x, weight, ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = blockscaled.grouped_gemm(x, weight, ends)
    ends.copy_(ends_of([0, 697, 0, 3]))
    graph.replay()
    assert worst_row_error(out, blockscaled.reference(x, weight, ends)) < 0.004


@needs_hopper
def test_a_thousand_graph_replays_give_the_same_bits():
    # The inputs take turns in the same memory, so a GEMM that began before its rounding ended would read the other's.
    inputs, (_, weight), ends = uneven(2, 1500, 1024), operands(1, 3, 2048, 1024), ends_of([1, 1200, 299])
    first = blockscaled.Weights(weight.values[0], weight.scales[0])

    def run():
        dense = [blockscaled.gemm(blockscaled.quantize(x[:m]), first) for m in (5, 1500) for x in inputs]
        return dense + [blockscaled.grouped_gemm(blockscaled.quantize(x), weight, ends) for x in inputs]

    assert_replays_agree(run)
