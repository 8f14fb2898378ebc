"""Eager capture against the wall clock, on one request of Llama 3.1 8B.

    python benchmarks/capture_eager.py

It fails if the trace's kernels and gaps miss the time of the same launches by more than 12%.
"""

import sys
from statistics import median
from time import perf_counter

import torch

import fabricsim as fs
from fabricsim.api.gpu import open_gpu
from fabricsim.compute.model import load_model
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, step_blocks
from fabricsim_kernels.capture.model import capture_step
from fabricsim_kernels.capture.steps import Chooser, Step


def wall_times_ms(run, repeats=60):
    times_ms = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start_s = perf_counter()
        run()
        torch.cuda.synchronize()
        times_ms.append(1000 * (perf_counter() - start_s))
    return times_ms


def report(name, times_ms):
    print(f"{name}: median {median(times_ms):.1f}, from {min(times_ms):.1f} to {max(times_ms):.1f}")
    return median(times_ms)


def main():
    gpu, shard, batch = open_gpu(), Shard(load_model("llama-3.1-8b")), Batch(1, 1024)
    print(f"{gpu.name}; times in ms")
    step = Step(step_blocks(shard, batch), Chooser(gpu, "fused"))
    wall_ms = report("wall clock", wall_times_ms(step.run))
    blocks = capture_step(gpu, shard, batch, "fused", graph=False).programs[0].blocks
    kernels_ms = sum(block.repeat * op.time_ns for block in blocks for op in block.ops) / 1e6
    gaps_ms = sum(block.repeat * op.gap_ns for block in blocks for op in block.ops) / 1e6
    error = (kernels_ms + gaps_ms) / wall_ms - 1
    print(f"captured: {kernels_ms:.1f} of kernels and {gaps_ms:.1f} of gaps, {error:+.1%}")
    report("wall clock, after the capture", wall_times_ms(step.run))
    return abs(error) > 0.12


if __name__ == "__main__":
    try:
        sys.exit(main())
    except fs.InputError as error:
        sys.exit(f"error: {error}")
