"""The decode step of a fixed-state layer, against a copy of its state and against plain PyTorch."""

from functools import partial

import torch
from kernel_timing import check, cold_copies, median_us, require_hopper

from fabricsim_kernels.layer import delta

SIZE, TAPS = 128, 4
# Requests, key heads and heads: Qwen3.5-397B whole and at TP8.
CASES = [(1, 16, 64), (16, 16, 64), (128, 16, 64), (1, 2, 8), (128, 2, 8)]


def run_case(requests, key_heads, heads):
    widths = [key_heads * SIZE, key_heads * SIZE, heads * SIZE]
    x, weight = (torch.randn(rows, sum(widths), dtype=torch.bfloat16, device="cuda") for rows in (requests, TAPS))
    q, k, v = (part.unflatten(1, (-1, SIZE)) for part in x.split(widths, 1))
    log_decay, beta = -torch.rand(requests, heads, device="cuda"), torch.rand(requests, heads, device="cuda")
    layers = cold_copies(4 * requests * heads * SIZE**2, 256)
    states = torch.randn(layers, requests, heads, SIZE, SIZE, device="cuda")
    histories, spare = x.new_zeros(layers, requests, TAPS - 1, sum(widths)), torch.empty_like(states)
    slots, inputs = torch.arange(requests, device="cuda"), (q, k, v, log_decay, beta)
    expected, _ = delta.reference(*inputs, states[0])
    check("the delta rule", delta.gated_delta(*inputs, states[0], slots), expected, 4e-3)
    contenders = {
        "delta rule": [partial(delta.gated_delta, *inputs, state, slots) for state in states],
        "convolution": [partial(delta.convolve, x, weight, history, slots) for history in histories] * 16,
        "copy": [partial(torch.neg, state, out=to) for to, state in zip(spare, states, strict=True)],
        "PyTorch": [partial(delta.reference, *inputs, state) for state in states[:16]],
    }
    times_us = median_us(contenders, rounds=3, replays=3)
    times = ", ".join(f"{name} {us:.1f}" for name, us in times_us.items())
    print(
        f"{requests} requests, {heads} heads: {times}; {2 * states[0].nbytes / times_us['delta rule'] / 1e6:.2f} TB/s"
    )


def main():
    require_hopper()
    for case in CASES:
        run_case(*case)


if __name__ == "__main__":
    main()
