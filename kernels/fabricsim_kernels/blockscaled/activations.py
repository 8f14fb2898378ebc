"""The kernels that come before a GEMM, each with the rounding to block-scaled FP8 folded in."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from fabricsim_kernels import hopper
from fabricsim_kernels.blockscaled.definition import BLOCK, LEAST_PEAK, Activations, check_width
from fabricsim_kernels.layer.plain import FP8, FP8_MAX, NORM_EPSILON

_BLOCK, _LEAST_PEAK, _FP8_MAX = map(tl.constexpr, (BLOCK, LEAST_PEAK, FP8_MAX))
_ROWS = 16


@triton.jit
def _store(blocks, values, scales, inside):
    """Each row of `blocks` is one block, and the pointers are to its first value and its scale."""
    scale = tl.maximum(tl.max(tl.abs(blocks), 1), _LEAST_PEAK) * (1 / _FP8_MAX)
    tl.store(scales, scale, inside)
    rounded = (blocks * (1 / scale)[:, None]).to(tl.float8e4nv)
    tl.store(values[:, None] + tl.arange(0, _BLOCK)[None, :], rounded, inside[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x, sources, values, scales, tokens, stride, width, GATED: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        gdc_launch_dependents()  # the GEMM sets itself up meanwhile
    block = tl.program_id(0) % (width // _BLOCK)
    rows = (tl.program_id(0) // (width // _BLOCK)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = rows < tokens
    taken = rows if sources is None else tl.load(sources + rows, inside, 0).to(tl.int64)
    source = x + taken[:, None] * stride + block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    blocks = tl.load(source, inside[:, None], 0).to(tl.float32)
    if GATED:
        blocks *= tl.sigmoid(blocks) * tl.load(source + width, inside[:, None], 0).to(tl.float32)
    _store(blocks, values + rows * width + block * _BLOCK, scales + block * tokens + rows, inside)


@triton.jit(do_not_specialize=["tokens"])
def _norm(
    x, residual, weight, total, values, scales, tokens, width, epsilon, BLOCKS: tl.constexpr, EARLY: tl.constexpr
):
    if EARLY:
        gdc_launch_dependents()
    token, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    inside, columns = block * _BLOCK < width, block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    row = tl.load(x + token * width + columns, inside[:, None], 0).to(tl.float32)
    gains = tl.load(weight + columns, inside[:, None], 0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + token * width + columns, inside[:, None], 0).to(tl.float32)
        tl.store(total + token * width + columns, row, inside[:, None])
    row *= tl.rsqrt(tl.sum(row * row) / width + epsilon) * gains
    _store(row, values + token * width + block * _BLOCK, scales + block * tokens + token, inside)


def _empty(x: Tensor, parts: int = 1, sources: Tensor | None = None) -> Activations:
    if x.ndim != 2 or x.shape[1] % parts or x.stride(1) != 1:
        found = f"got {list(x.shape)} with strides {x.stride()}"
        raise ValueError(f"x must be [tokens, {parts} x width] with each row contiguous; {found}")
    tokens, width = len(x if sources is None else sources), x.shape[1] // parts
    check_width(width)
    scales = x.new_empty((width // BLOCK, tokens), dtype=torch.float32)
    return Activations(x.new_empty((tokens, width), dtype=FP8), scales)


def _launch_quantize(x: Tensor, gated: bool, sources: Tensor | None = None) -> Activations:
    out = _empty(x, 1 + gated, sources)
    tokens, width = out.values.shape
    grid, early = (triton.cdiv(tokens, _ROWS) * len(out.scales),), not hopper.missing(x.device)
    with torch.cuda.device_of(x):
        _quantize[grid](x, sources, *out, tokens, x.stride(0), width, gated, _ROWS, early, num_warps=2)
    return out


def quantize(x: Tensor) -> Activations:
    return _launch_quantize(x, gated=False)


def gather(x: Tensor, sources: Tensor) -> Activations:
    """The rows `sources` of x."""
    return _launch_quantize(x, gated=False, sources=sources.contiguous())


def swiglu(x: Tensor) -> Activations:
    """x is [tokens, 2 * width], gates first."""
    return _launch_quantize(x, gated=True)


def _launch_norm(x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[Activations, Tensor]:
    out = _empty(x)
    if weight.shape != x.shape[1:] or (residual is not None and residual.shape != x.shape):
        raise ValueError(f"x is {list(x.shape)}: the residual must be the same, and the weight [{x.shape[1]}]")
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    total, blocks = x if residual is None else torch.empty_like(x), triton.next_power_of_2(len(out.scales))
    with torch.cuda.device_of(x):
        _norm[(len(x),)](
            *(x, residual, weight.contiguous(), total, *out, *x.shape, NORM_EPSILON, blocks),
            not hopper.missing(x.device),
            num_warps=min(16, max(1, blocks // 8)),
        )
    return out, total


def norm(x: Tensor, weight: Tensor) -> Activations:
    return _launch_norm(x, None, weight)[0]


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Activations, Tensor]:
    """The normalised sum, and the sum."""
    return _launch_norm(x, residual, weight)
