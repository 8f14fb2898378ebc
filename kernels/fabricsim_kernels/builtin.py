"""Registers the implementations that ship: plain PyTorch, PyTorch's libraries, and our own kernels."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fabricsim.compute.fusion import FUSED_KINDS, MEGAKERNEL_KINDS
from fabricsim.compute.ops import DIMENSIONS
from fabricsim_kernels import blockscaled, hopper, prefill
from fabricsim_kernels.layer import decode, delta, experts, plain, rowwise
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel import ops as megakernel
from fabricsim_kernels.mla import indexer
from fabricsim_kernels.mla.decode import MlaDecode
from fabricsim_kernels.mla.fp8 import Fp8MlaDecode
from fabricsim_kernels.registry import Unsupported, register, registered

_EARLIER = registered()

for _kind in (kind for kind in DIMENSIONS if kind not in FUSED_KINDS):
    register(_kind, "torch", "unfused")(getattr(plain, _kind))
    for _module in (rowwise, experts, decode):
        if hasattr(_module, _kind):
            register(_kind, "triton")(getattr(_module, _kind))


def _need_hopper(x: Tensor) -> None:
    if obstacle := hopper.missing(x.device):
        raise Unsupported(obstacle)


def _block(kind: str, x: Tensor, *others: Any) -> Any:
    _need_hopper(x)
    return getattr(megakernel, kind)(x, *others)


for _kind in MEGAKERNEL_KINDS:
    register(_kind, "decode-megakernel", "megakernel", scales="both")(partial(_block, _kind))


def _rounding_in_blocks(kind: str, x: Tensor, *others: Any) -> Any:
    """The last operand is the result's type, which here is always FP8."""
    _need_hopper(x)
    return getattr(blockscaled, kind)(x, *others[:-1])


def _product_in_blocks(kind: str, x: Tensor, weight: Tensor, x_scales: Tensor, scales: Tensor, *groups: Any) -> Any:
    _need_hopper(x)
    operands = blockscaled.Activations(x, x_scales), blockscaled.Weights(weight, scales)
    return getattr(blockscaled, kind)(*operands, *groups[:1])


for _kind in ("norm", "add_norm", "swiglu", "quantize", "gather"):
    register(_kind, "block-scaled", scales="block")(partial(_rounding_in_blocks, _kind))
for _kind in ("gemm", "grouped_gemm"):
    register(_kind, "block-scaled", scales="block")(partial(_product_in_blocks, _kind))


@register("grouped_gemm", "torch-grouped", "unfused")
def _torch_grouped(
    x: Tensor, weight: Tensor, x_scale: Tensor | None, weight_scale: Tensor | None, ends: Tensor, rows: tuple[int, ...]
) -> Tensor:
    if x_scale is None or weight_scale is None:
        return torch._grouped_mm(x, weight.mT, ends)
    scales = x_scale.repeat(len(x)), weight_scale.repeat(weight.shape[:2])
    return torch._scaled_grouped_mm(x, weight.mT, *scales, ends, out_dtype=torch.bfloat16, use_fast_accum=True)


# A plan is made once for all layers. CUDA graphs hold its buffers, so it must outlive a step's few plans.
_mla_plan = lru_cache(maxsize=64)(MlaDecode)
_fp8_mla_plan = lru_cache(maxsize=64)(Fp8MlaDecode)


def _mla(
    scheduler: str, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, host_lengths: tuple[int, ...], rank: int
) -> Tensor:
    _, new_tokens, heads, size = q.shape
    if (cache.dtype == FP8) != (scheduler == "fp8"):
        raise Unsupported
    if (rank, size) != (512, 576) or new_tokens > 4:
        raise Unsupported("it takes a cache of 512 + 64 values, and up to 4 new tokens")
    if scheduler != "split":
        _need_hopper(q)
    if scheduler == "fp8":
        return _fp8_mla_plan(host_lengths, heads, new_tokens, q.device)(q, cache, table, size**-0.5)
    return _mla_plan(host_lengths, heads, new_tokens, scheduler, q.device)(q, cache, table, size**-0.5)


register("mla_decode", "mla-split")(partial(_mla, "split"))
register("mla_decode", "mla-fp8")(partial(_mla, "fp8"))
register("mla_decode", "mla-megakernel", "megakernel")(partial(_mla, "backward"))


@register("sparse_mla_decode", "mla-fp8")
def _sparse_mla(q: Tensor, cache: Tensor, slots: Tensor, rank: int) -> Tensor:
    tokens, _, heads, size = q.shape
    if (cache.dtype, rank, size) != (FP8, 512, 576):
        raise Unsupported("it takes an FP8 cache of 512 + 64 values")
    _need_hopper(q)
    return _fp8_mla_plan((slots.shape[1],) * tokens, heads, 1, q.device, sparse=True)(q, cache, slots, size**-0.5)


@register("index_scores", "triton")
def _index_scores(*operands: Any) -> Tensor:
    return indexer.score(*operands[:-1])[..., : operands[-1]]


@register("top_k", "radix-select")
def _top_k(scores: Tensor, page_table: Tensor, lengths: Tensor, count: int) -> Tensor:
    _need_hopper(scores)
    return indexer.choose(scores, page_table, lengths, count)


@register("convolve", "triton")
def _convolve(x: Tensor, weight: Tensor, history: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    return delta.convolve(x, weight, history, slots), history


@register("state_update", "triton")
def _state_update(
    v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    return delta.gated_delta(q, k, v, log_decay, beta, state, slots), state


@register("prefill_attention", "torch-flash")
def _torch_flash(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    if q.shape[-1] != v.shape[-1]:
        raise Unsupported
    # Unlike the public call, this aligns the causal mask with the last key.
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    return flash(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)[0].transpose(1, 2)


@register("prefill_attention", "cudnn")
def _cudnn(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    if q.shape[1] != k.shape[1] or q.shape[1] % 1024:
        # It builds a plan for each shape, which would take most of a calibration's time.
        raise Unsupported
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        operands = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


@register("prefill_attention", "prefill")
def _prefill(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    return prefill.attention(q, k, v)


@register("prefill_attention", "prefill-fp8")
def _prefill_fp8(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    if (dtype, q.shape[-1], v.shape[-1]) != (FP8, 128, 128):
        raise Unsupported
    _need_hopper(q)
    return prefill.attention_fp8(prefill.quantize(q, k, v))


@register("rope_attention", "prefill-fp8")
def _rope_attention(qkv: Tensor, rotation: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    _need_hopper(qkv)
    return prefill.attention_fp8(prefill.rope_and_quantize(qkv, rotation, slots, keys, values)), keys, values


SHIPPED = [each for each in registered() if each not in _EARLIER]
