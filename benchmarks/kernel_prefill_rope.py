"""From the QKV product to attention's result, causal, with RoPE and the write to an FP8 cache: BF16 against FP8.

The exit status is 1 if FP8 with the rounding folded into RoPE loses to BF16 at 2,048 tokens or more.
"""

import sys
from functools import partial

import torch
from kernel_timing import check, median_us, require_hopper

from fabricsim_kernels import prefill
from fabricsim_kernels.layer import plain, rowwise

SIZE, PAGE, WINS_FROM = 128, 64, 2048
LENGTHS = (512, 1024, 2048, 4096, 8192)
# Prompts, heads and KV heads: Llama 70B at TP8, Llama 8B, Llama 70B whole, and no grouping.
LAYOUTS = [(1, 8, 1), (4, 8, 1), (1, 32, 8), (1, 64, 8), (4, 16, 16)]


def roped(qkv, rotation, slots, keys, values):
    """Attention gets keys and values that are already in BF16 elsewhere, so this path is timed at its best."""
    (batch, tokens, _, _), kv_heads = qkv.shape, keys.shape[1]
    q, _, _ = rowwise.rope(qkv.flatten(0, 1), rotation, slots, keys, values)
    return q.unflatten(0, (batch, tokens)), qkv[:, :, -2 * kv_heads : -kv_heads], qkv[:, :, -kv_heads:]


PATHS = {
    "BF16": lambda *inputs: prefill.attention_hopper(*roped(*inputs)),
    "FP8 apart": lambda *inputs: prefill.attention_fp8(prefill.quantize(*roped(*inputs))),
    "FP8 folded": lambda *inputs: prefill.attention_fp8(prefill.rope_and_quantize(*inputs)),
    "RoPE alone": roped,
    "folded alone": prefill.rope_and_quantize,
}


def operands(batch, tokens, heads, kv_heads):
    """The angles are zero, so that every path has the same right answer. They take as long as any others."""
    qkv = torch.randn(batch, tokens, heads + 2 * kv_heads, SIZE, device="cuda").bfloat16()
    rotation = (torch.arange(SIZE, device="cuda") < SIZE // 2).float().repeat(batch * tokens, 1)
    caches = (qkv.new_empty((batch * tokens // PAGE, kv_heads, PAGE, SIZE), dtype=plain.FP8) for _ in range(2))
    return qkv, rotation, torch.arange(batch * tokens, device="cuda"), *caches


def outlier_errors():
    """As in kernel_prefill.py: one entry in 1,000 gains a normal term of deviation 10."""
    qkv, *rest = operands(4, 4096, 16, 16)
    qkv += 10 * torch.randn_like(qkv) * (torch.rand(qkv.shape, device="cuda") < 0.001)
    expected = prefill.reference(*roped(qkv, *rest))
    return {name: check(name, PATHS[name](qkv, *rest), expected, 0.15) for name in ("FP8 apart", "FP8 folded")}


def main():
    require_hopper()
    print("Relative error with outliers:", ", ".join(f"{name} {error:.4f}" for name, error in outlier_errors().items()))
    lost = False
    for batch, heads, kv_heads in LAYOUTS:
        for tokens in LENGTHS:
            inputs = operands(batch, tokens, heads, kv_heads)
            check("FP8 folded", PATHS["FP8 folded"](*inputs), PATHS["BF16"](*inputs).float(), 0.07)
            times_us = median_us({name: [partial(path, *inputs)] * 8 for name, path in PATHS.items()}, 3, 2)
            gain = times_us["BF16"] / times_us["FP8 folded"]
            lost |= tokens >= WINS_FROM and gain < 1
            times = ", ".join(f"{name} {us:.1f}" for name, us in times_us.items())
            print(f"{batch} x {tokens}, {heads} and {kv_heads} heads: {times}; BF16 over folded {gain:.2f}")
    return int(lost)


if __name__ == "__main__":
    sys.exit(main())
