"""What a collective's kernel costs the kernels beside it, by the SMs that it holds and the rate at which it copies.

python benchmarks/kernel_interference.py measure points.csv    # on a Hopper GPU, in a minute
python benchmarks/kernel_interference.py fit [points.csv]      # anywhere; by default the points that ship
"""

import random
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from kernel_timing import cold_copies, graph_of, median_us, require_hopper

from fabricsim_kernels import blockscaled, hopper, prefill
from fabricsim_kernels.layer import decode, plain
from fabricsim_kernels.mla.decode import MlaDecode
from fabricsim_kernels.mla.reference import random_batch

SOURCE = Path(__file__).with_suffix(".cu")
POINTS = Path(__file__).with_suffix(".csv")
SMS = (4, 8, 12, 16, 20, 24, 32)
FLAT_OUT = 10_000
RATES_GBPS = (0, 50, 150, 400, FLAT_OUT)  # copied: each byte is read once and written once
ROUNDS = 7
BURST_US = 2500
COPY_BYTES = 2**29
MEMORY_BOUND = 0.7  # of the copy rate, reached alone


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


# Each of these gives the bytes that one call must move, and what plans the calls for the SMs that are left.
def gemm(m, n, k, dtype):
    x, scale = normal(m, k, dtype=dtype), torch.ones((), device="cuda") if dtype == plain.FP8 else None
    weights = [normal(n, k, dtype=dtype) for _ in range(cold_copies(n * k * dtype.itemsize))]
    calls = [partial(plain.gemm, x, weight, scale, scale) for weight in weights]
    return x.nbytes + weights[0].nbytes + 2 * m * n, lambda: calls


def experts(groups, rows, n, k):
    x = blockscaled.quantize(normal(groups * rows, k))
    weight = blockscaled.Weights(normal(groups, n, k, dtype=plain.FP8), torch.rand(groups, n // 128, k // 128).cuda())
    loads = np.random.default_rng(0).multinomial(groups * rows, np.full(groups, 1 / groups))
    call = partial(blockscaled.grouped_gemm, x, weight, torch.tensor(loads.cumsum(), dtype=torch.int32).cuda())
    return x.values.nbytes + weight.values.nbytes + 2 * groups * rows * n, lambda: [call]


def prefill_attention(batch, tokens, heads):
    q, k, v = (normal(batch, tokens, heads, size) for size in (192, 192, 128))
    return q.nbytes + k.nbytes + 2 * v.nbytes, lambda: [partial(prefill.attention_hopper, q, k, v)]


def gqa_decode(batch, context, heads, kv_heads):
    table = torch.randperm(batch * context // 64, dtype=torch.int32).view(batch, -1).cuda()
    keys, values = (normal(table.numel(), kv_heads, 64, 128) for _ in range(2))
    lengths = table.new_full((batch,), context)
    call = partial(decode.decode_attention, normal(batch, 1, heads, 128), keys, values, table, lengths)
    return 2 * keys.nbytes, lambda: [call]


def mla_decode(batch, context, heads):
    q, cache, table = random_batch([context] * batch, heads)
    return cache.nbytes, lambda: [partial(MlaDecode([context] * batch, heads, 1, "split"), q, cache, table, 0.07)]


KERNELS = {
    "gemm bf16 64x28672x8192": partial(gemm, 64, 28672, 8192, torch.bfloat16),
    "gemm fp8 128x7168x16384": partial(gemm, 128, 7168, 16384, plain.FP8),
    "gemm bf16 4096x28672x8192": partial(gemm, 4096, 28672, 8192, torch.bfloat16),
    "gemm bf16 4096x8192x3584": partial(gemm, 4096, 8192, 3584, torch.bfloat16),
    "gemm fp8 8192x7168x16384": partial(gemm, 8192, 7168, 16384, plain.FP8),
    "prefill attention 1x4096x128": partial(prefill_attention, 1, 4096, 128),
    "gqa decode 64x4096": partial(gqa_decode, 64, 4096, 32, 8),
    "mla decode 96x4096x16": partial(mla_decode, 96, 4096, 16),
    "mla decode 96x4096x128": partial(mla_decode, 96, 4096, 128),
    "experts 16x32x4096x7168": partial(experts, 16, 32, 4096, 7168),
    "experts 8x2048x4096x7168": partial(experts, 8, 2048, 4096, 7168),
}


class Copier:
    def __init__(self):
        self.library, self.stream = hopper.load(SOURCE), torch.cuda.Stream(priority=-1)
        self.buffers = normal(2, COPY_BYTES // 2)

    def beside(self, graph, sms=0, paired=True, rate_gbps=0, record=None):
        """Queues one replay, with the copier running from before its start to after its end. Returns its two events."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        main = torch.cuda.current_stream()
        if sms:
            self.stream.wait_stream(main)
            with torch.cuda.stream(self.stream):
                hopper.launch(
                    self.library, "start_copying", *self.buffers, record, COPY_BYTES, sms, paired, float(rate_gbps)
                )
            hopper.launch(self.library, "await_copying", record, sms)
        start.record()
        graph.replay()
        end.record()
        if sms:
            hopper.launch(self.library, "stop_copying", record)
            main.wait_stream(self.stream)
        return start, end


def measure_kernel(copier, name):
    """A row for each point. Every repeat is divided by a run alone just before it, and points go in random order."""
    moved_bytes, plan = KERNELS[name]()
    plans = {}
    for sms in (0, *SMS):
        torch._C._set_sm_carveout_experimental(sms or None)
        calls = plan()
        if not sms:
            repeats = max(1, round(BURST_US / len(calls) / median_us({name: calls}, 1, 2)[name]))
        plans[sms] = graph_of(calls * repeats), calls
    torch._C._set_sm_carveout_experimental(None)
    points = [*product([True], [True, False], SMS, RATES_GBPS), *product([False], [True, False], [20], [150])]
    # The first round warms the card up.
    order = [point for _ in range(1 + ROUNDS) for point in random.sample(points, len(points))]
    records, events = torch.zeros(len(order), 5, dtype=torch.int64, device="cuda"), []
    for (paired, told, sms, rate_gbps), record in zip(order, records, strict=True):
        alone = copier.beside(plans[0][0])
        events.append((alone, copier.beside(plans[sms * told][0], sms, paired, rate_gbps, record)))
        if len(events) == 1 and int(record[3]) > 20 * BURST_US * 1000:
            raise SystemExit(f"{name} did not run beside the copier")
    torch.cuda.synchronize()
    runs = pd.DataFrame(order, columns=["paired", "told", "sms", "asked_gbps"])
    alone_us, beside_us = np.array([[start.elapsed_time(end) * 1000 for start, end in pair] for pair in events]).T
    _, _, copied_bytes, elapsed_ns, cycles = records.T.cpu().numpy()
    runs = runs.assign(alone_us=alone_us / (repeats * len(calls)), slowdown=beside_us / alone_us)
    runs = runs.assign(copied_gbps=copied_bytes / elapsed_ns, clock_ghz=cycles / elapsed_ns)
    groups = runs[len(points) :].groupby(["paired", "told", "sms", "asked_gbps"])
    rows = groups.median().assign(low=groups.slowdown.quantile(0.25), high=groups.slowdown.quantile(0.75))
    return rows.reset_index().assign(kernel=name, moved_bytes=moved_bytes)


def measure(path):
    require_hopper()
    torch.backends.cuda.preferred_blas_library("cublaslt")  # plain cuBLAS ignores the carve-out
    copier, tables = Copier(), []
    copy_us = median_us({"copy": [partial(torch.neg, copier.buffers[0], out=copier.buffers[1])] * 4})["copy"]
    card = {
        "gpu": torch.cuda.get_device_name(),
        "all_sms": hopper.usable_sms(),
        "memory_gbps": 2 * COPY_BYTES / copy_us / 1e3,
    }
    for name in KERNELS:
        tables.append(measure_kernel(copier, name).assign(**card))
        pd.concat(tables).round(3).to_csv(path, index=False)
        torch.cuda.empty_cache()


def law(points, byte_cost=2.0):
    """The slowdown. A kernel loses the SMs, or if it is bound by memory, `byte_cost` bytes for each that is copied."""
    lost = np.where(
        points.memory_bound, byte_cost * points.copied_gbps / points.memory_gbps, points.sms / points.all_sms
    )
    return 1 / (1 - lost)


def errors(points, predicted):
    error = (predicted / points.slowdown - 1).abs()
    return f"median {error.median():.1%}, 90th percentile {error.quantile(0.9):.1%}, worst {error.max():.1%}"


def fit_byte_cost(points):
    costs = np.arange(1, 5, 0.05)
    return costs[np.argmin([np.abs(np.log(law(points, cost) / points.slowdown)).sum() for cost in costs])]


def fit(path=POINTS):
    every = pd.read_csv(path)
    every["memory_bound"] = every.moved_bytes / every.alone_us / 1e3 > MEMORY_BOUND * every.memory_gbps
    spread = (every.high - every.low) / every.slowdown
    print(f"{every.gpu[0]}, copy rate {every.memory_gbps[0]:.0f} GB/s, {len(every)} points")
    print(f"Interquartile range of a point: median {spread.median():.1%}, 90th percentile {spread.quantile(0.9):.1%}")
    print("Slowdown beside 20 SMs that copy 150 GB/s")
    at_20 = every.query("sms == 20 and asked_gbps == 150")
    print(at_20.pivot_table("slowdown", ["memory_bound", "kernel"], ["paired", "told"]).round(2).to_string())

    # A tuned engine tells a kernel of the missing SMs only where that helps.
    paired = every[every.paired]
    points = paired.loc[paired.groupby(["kernel", "sms", "asked_gbps"]).slowdown.idxmin()]
    compute, memory = points[~points.memory_bound], points[points.memory_bound]
    print("\nThe law's error, with nothing fitted")
    for name, group in [("bound by compute", compute), ("bound by memory", memory), *points.groupby("kernel")]:
        print(f"  {name} ({len(group)} points): {errors(group, law(group))}")
    left_out = pd.concat(
        pd.Series(law(group, fit_byte_cost(memory[memory.kernel != name])), group.index)
        for name, group in memory.groupby("kernel")
    )
    print(
        f"With a byte's cost fitted ({fit_byte_cost(memory):.2f}), on each kernel left out: {errors(memory, left_out)}"
    )
    flat_out = memory[memory.asked_gbps == FLAT_OUT]
    by_sms = flat_out.all_sms / (flat_out.all_sms - flat_out.sms)
    print(f"By SMs alone, on kernels bound by memory beside a copier flat out: {errors(flat_out, by_sms)}")

    print("\nShare of the GPU that is lost, the median over kernels; columns are the rate asked for")
    for name, group in ("compute", compute), ("memory", memory):
        shares = (1 - 1 / group.pivot_table("slowdown", "sms", "asked_gbps", "median")).round(3)
        shares["flat out, GB/s"] = group[group.asked_gbps == FLAT_OUT].groupby("sms").copied_gbps.median().round()
        print(f"Bound by {name}\n{shares.to_string()}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path]:
            measure(path)
            fit(path)
        case ["fit", *paths] if len(paths) < 2:
            fit(*paths)
        case _:
            sys.exit(__doc__)
