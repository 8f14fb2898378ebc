"""Launches the Hopper kernel in attention.cu."""

from pathlib import Path

import torch

from fabricsim_kernels import hopper
from fabricsim_kernels.prefill.definition import check_tensors, checked_scale
from fabricsim_kernels.prefill.fp8 import BLOCK_KEYS, Quantized

SOURCE = Path(__file__).with_name("attention.cu")
# Keys in a block, by the head sizes of keys and values.
BF16_BLOCK_KEYS = {(64, 64): 192, (128, 128): 128, (192, 128): 128}
SECTION_BYTES = 2**25  # of keys and values in use at once, so that they stay in the 50 MiB of L2


def obstacle(q: torch.Tensor, v: torch.Tensor) -> str | None:
    """Why the BF16 kernel cannot take these tensors, or None when it can."""
    if q.dtype != torch.bfloat16:
        return f"the Hopper kernel takes bfloat16, not {q.dtype}"
    if (sizes := (q.shape[-1], v.shape[-1])) not in BF16_BLOCK_KEYS:
        return f"the Hopper kernel takes key and value head sizes {list(BF16_BLOCK_KEYS)}, not {sizes}"
    return hopper.missing(q.device)


def attention_hopper(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = True, scale: float | None = None
) -> torch.Tensor:
    check_tensors(q, k, v)
    if reason := obstacle(q, v):
        raise ValueError(f"{reason}; use attention(), which falls back")
    q, k, v = map(_aligned, (q, k, v))
    return _attend(q, k, v, None, None, causal, scale, v.shape[3], BF16_BLOCK_KEYS[q.shape[3], v.shape[3]])


def attention_fp8(inputs: Quantized, causal: bool = True, scale: float | None = None) -> torch.Tensor:
    """Attention with both products in FP8, on what `quantize` returns. The result is BF16."""
    if reason := hopper.missing(inputs.q.device):
        raise ValueError(f"FP8 attention cannot run: {reason}; use attention(), which falls back")
    return _attend(*inputs, causal, scale, inputs.q.shape[3], BLOCK_KEYS)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """The tensor itself if the copy engine can read it, which takes rows aligned to 16 bytes; otherwise a copy."""
    readable = x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in x.stride()[:3])
    return x if readable else x.new_empty(x.shape).copy_(x)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_scales: torch.Tensor | None,
    kv_scales: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    v_size: int,
    block_keys: int,
) -> torch.Tensor:
    scale = checked_scale(q, k, causal, scale)
    batch, q_len, heads, qk_size = q.shape
    library = hopper.load(SOURCE, HEAD_QK=qk_size, HEAD_V=v_size, BLOCK_KEYS=block_keys, FP8=q_scales is not None)
    out = q.new_empty((batch, q_len, heads, v_size), dtype=torch.bfloat16)
    counter = q.new_empty(1, dtype=torch.int32)
    strides = (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
    sizes = (batch, q_len, k.shape[1], heads, k.shape[2])
    sms = hopper.usable_sms(q.device)
    tensors = (q, k, v, q_scales, kv_scales, out, counter)
    hopper.launch(library, "attend", *tensors, strides, *sizes, causal, scale, sms, SECTION_BYTES)
    return out
