"""Prefill attention: a Hopper kernel after FlashAttention-3 in BF16 and FP8, a portable one, and their reference.

Tensors are [batch, tokens, heads, head size]. Under the causal mask the queries are the last tokens of the keys.
"""

import warnings

import torch

from fabricsim_kernels.prefill.cuda import attention_fp8, attention_hopper, obstacle
from fabricsim_kernels.prefill.definition import reference
from fabricsim_kernels.prefill.fp8 import Quantized, quantize
from fabricsim_kernels.prefill.portable import attention_triton
from fabricsim_kernels.prefill.rope import rope_and_quantize

__all__ = [
    "Quantized",
    "attention",
    "attention_fp8",
    "attention_hopper",
    "attention_triton",
    "quantize",
    "reference",
    "rope_and_quantize",
]


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = True, scale: float | None = None
) -> torch.Tensor:
    """The Hopper kernel where it can run; elsewhere the portable one, with a warning that says why."""
    if reason := obstacle(q, v):
        warnings.warn(f"prefill attention falls back to its portable Triton kernel: {reason}", stacklevel=2)
        return attention_triton(q, k, v, causal, scale)
    return attention_hopper(q, k, v, causal, scale)
