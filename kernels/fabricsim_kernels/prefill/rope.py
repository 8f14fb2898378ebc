"""Launches rope.cu: RoPE, the cache write and the rounding for FP8 attention, in one pass."""

from pathlib import Path

import torch
from torch import Tensor

from fabricsim_kernels import hopper
from fabricsim_kernels.prefill import fp8

SOURCE = Path(__file__).with_name("rope.cu")


def rope_and_quantize(qkv: Tensor, rotation: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> fp8.Quantized:
    """The inputs of `attention_fp8` for whole prompts, whose keys and values it also adds to the caches at `slots`.

    qkv is [batch, tokens, heads + 2 * KV heads, 128], rotation [batch * tokens, 128] with the cosines first, and each
    cache [pages, KV heads, page, 128] in BF16 or e4m3.
    """
    if (qkv.ndim, keys.ndim) != (4, 4) or not qkv.numel() or not keys.numel():
        raise ValueError(f"qkv and keys need four dimensions, none empty; got {list(qkv.shape)} and {list(keys.shape)}")
    (batch, length, all_heads, _), (pages, kv_heads, page, _) = qkv.shape, keys.shape
    heads, size, fp8_cache = all_heads - 2 * kv_heads, fp8.HEAD_SIZE, keys.dtype == torch.float8_e4m3fn
    if heads < 1 or heads % kv_heads:
        raise ValueError(
            f"qkv has {all_heads} heads: it needs {kv_heads} of keys and of values, and a multiple of queries"
        )
    cache = [pages, kv_heads, page, size], keys.dtype if fp8_cache else torch.bfloat16
    for name, tensor, shape, dtype in (
        ("qkv", qkv, [batch, length, all_heads, size], torch.bfloat16),
        ("rotation", rotation, [batch * length, size], torch.float32),
        ("slots", slots, [batch * length], torch.int64),
        ("keys", keys, *cache),
        ("values", values, *cache),
    ):
        if (list(tensor.shape), tensor.dtype, tensor.device) != (shape, dtype, qkv.device):
            found = f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
            raise ValueError(f"{name} is {found}, but must be {shape} {dtype} on {qkv.device}")
        if not tensor.is_contiguous() or (dtype.is_floating_point and tensor.data_ptr() % 16):
            raise ValueError(f"{name} must be contiguous and aligned to 16 bytes")
    if reason := hopper.missing(qkv.device):
        raise ValueError(f"FP8 attention cannot run: {reason}; use attention(), which falls back")
    out = fp8.empty(qkv, batch, length, length, heads, kv_heads)
    library, sizes = hopper.load(SOURCE, FP8_CACHE=fp8_cache), (batch, length, heads, kv_heads, page)
    hopper.launch(library, "prepare", qkv, rotation, slots, keys, values, *out, *sizes)
    return out
