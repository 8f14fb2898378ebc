"""Block-scaled FP8 GEMMs on DeepSeek-V3's shapes, against cuBLASLt and against published H100 times.

    python benchmarks/kernel_blockscaled.py OPERATORS

OPERATORS is a folder with gemm.csv and moe_wide_sglang.csv; docs/kernels/blockscaled.md gives their columns.
The exit status is 1 if a GEMM misses the target.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from kernel_timing import check, cold_copies, median_us, require_hopper

from fabricsim_kernels import blockscaled, hopper
from fabricsim_kernels.blockscaled import products
from fabricsim_kernels.layer import experts, plain

HIDDEN, WIDTH, EXPERTS, TOP_K = 7168, 2048, 256, 8
RANKS = (512, 1536)  # of the latent and of the queries
TARGET = 0.9
MAX_ERROR = 4e-3
TIMING = {"rounds": 3, "replays": 2}
# GPUs that share the experts, and the tokens of them all.
EXPERT_CASES = [(8, 256), (16, 2048), (32, 128), (32, 4096), (64, 8192), (128, 4096), (256, 4096), (256, 32768)]
# Experts of a GPU, and the mean rows of each.
UNEVEN_CASES = [(32, 4), (32, 32), (8, 128), (8, 1024), (8, 4096)]


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_weights(*shape):
    *groups, n, k = shape
    scales = (0.5 + torch.rand(*groups, -(-n // 128), k // 128, device="cuda")) / (100 * k**0.5)
    return blockscaled.Weights(normal(*shape).mul_(100).clamp_(-448, 448).to(plain.FP8), scales)


def cold_weights(*shape):
    return [random_weights(*shape) for _ in range(cold_copies(int(np.prod(shape))))]


def linear(x, weight):
    return blockscaled.gemm(blockscaled.quantize(x), weight)


def kernel_linear(x, weight):
    tile = products.choose_tile(len(x), len(weight.values), 1, hopper.usable_sms())
    return blockscaled.gemm(blockscaled.quantize(x), weight, tile=tile)


def cublas_linear(x, weight):
    return products.library_gemm(blockscaled.quantize(x), weight)


def dense(operators):
    """From BF16 input, as the published times are. Each shape is held to the fastest framework's."""
    table = pd.read_csv(operators / "gemm.csv").query("gpu.str.contains('H100') and dtype == 'fp8_block'")
    table = table[(table.n == HIDDEN) | (table.k == HIDDEN) | table.k.isin(RANKS)]
    rows = []
    for (n, k), published in table.groupby(["n", "k"]):
        weights = cold_weights(n, k)
        for m, published_us in published.groupby("m").time_us.min().items():
            x = normal(m, k)
            forms = {"ours": linear}
            if products.suits_library(m, n, k):
                forms["kernel"] = kernel_linear
            elif not (m % 4 or k % 512):
                forms["cublas"] = cublas_linear
            expected = blockscaled.reference(blockscaled.quantize(x[-256:]), weights[0])
            for name, form in forms.items():
                check(f"{name} on {m} x {n} x {k}", form(x, weights[0])[-256:], expected, MAX_ERROR)
            # Short calls are repeated, so that launching the graph counts for little.
            turns = weights * -(-16 // len(weights)) if m <= 1024 else weights[:2]
            times_us = median_us({name: [partial(form, x, w) for w in turns] for name, form in forms.items()}, **TIMING)
            rows.append({"n": n, "k": k, "m": m, "published": published_us, **times_us})
    return pd.DataFrame(rows)


def ends_of(rows):
    return torch.tensor(np.cumsum(rows), dtype=torch.int32, device="cuda")


def expert_mlp(x, up, down, ends):
    return blockscaled.grouped_gemm(blockscaled.swiglu(blockscaled.grouped_gemm(x, up, ends)), down, ends)


def even_experts(operators):
    table = pd.read_csv(operators / "moe_wide_sglang.csv").query(
        "gpu.str.contains('H100') and distribution == 'uniform'"
    )
    for ep, tokens in EXPERT_CASES:
        groups, rows = EXPERTS // ep, tokens * TOP_K // EXPERTS
        x, ends = blockscaled.quantize(normal(groups * rows, HIDDEN)), ends_of([rows] * groups)
        layers = zip(cold_weights(groups, 2 * WIDTH, HIDDEN), cold_weights(groups, HIDDEN, WIDTH), strict=False)
        ours_us = median_us({"ours": [partial(expert_mlp, x, *layer, ends) for layer in layers]}, **TIMING)["ours"]
        published_us = table[(table.ep == ep) & (table.tokens == tokens)].time_us.min()
        print(f"{groups} x {rows} rows: {ours_us:.1f}, published {published_us:.1f}, {published_us / ours_us:.2f}")


def uneven_experts():
    """The gate and up projection under loads that fall as 1 / rank, beside the kernel with per-tensor scales."""
    one = torch.ones((), device="cuda")
    for groups, mean_rows in UNEVEN_CASES:
        random, shares = np.random.default_rng(0), 1 / np.arange(1, groups + 1)
        rows = random.multinomial(groups * mean_rows, random.permutation(shares) / shares.sum())
        x, weight = blockscaled.quantize(normal(rows.sum(), HIDDEN)), random_weights(groups, 2 * WIDTH, HIDDEN)
        calls = {
            "uneven": partial(blockscaled.grouped_gemm, x, weight, ends := ends_of(rows)),
            "even": partial(blockscaled.grouped_gemm, x, weight, ends_of([mean_rows] * groups)),
            "per-tensor": partial(experts.grouped_gemm, x.values, weight.values, one, one, ends, ()),
        }
        check("the grouped GEMM", calls["uneven"](), blockscaled.reference(x, weight, ends), MAX_ERROR)
        times_us = median_us({name: [call] * 2 for name, call in calls.items()}, **TIMING)
        times = ", ".join(f"{name} {time_us:.1f}" for name, time_us in times_us.items())
        print(f"{groups} experts of {rows.min()} to {rows.max()} rows, mean {mean_rows}: {times}")


def main(operators):
    require_hopper()
    times = dense(operators)
    # `gemm` is one of the two, and the other was timed beside it.
    times["over_cublas"] = times.cublas.fillna(times.ours.where(times.kernel.notna())) / times.kernel.fillna(times.ours)
    times["speed"] = times.published / times.ours
    for column, title in (
        ("ours", "Time"),
        ("speed", "Published time over ours"),
        ("over_cublas", "cuBLASLt's over our kernel's"),
    ):
        print(f"{title}\n{times.pivot_table(column, ['n', 'k'], 'm').round(2).to_string()}")
    missed = int((times.speed < TARGET).sum())
    print(f"Median {times.speed.median():.2f}, least {times.speed.min():.2f}; {missed} of {len(times)} under {TARGET}")
    even_experts(operators)
    uneven_experts()
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
