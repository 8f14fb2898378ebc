"""What the kernel benchmarks share: timing in CUDA graphs, and errors against float32."""

import functools
import statistics
from itertools import pairwise

import torch

from fabricsim_kernels import hopper


def require_hopper():
    if reason := hopper.missing():
        raise SystemExit(f"this benchmark cannot run: {reason}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in us", flush=True)


def relative_error(out, expected):
    return float((out.float() - expected).norm() / expected.norm())


def check(name, out, expected, most):
    error = relative_error(out, expected)
    if not error < most:
        raise SystemExit(f"{name} is wrong: relative error {error:.3g}")
    return error


def cold_copies(size_bytes, most=64):
    """How many operands of this size must take turns for L2 to have lost each by its next turn."""
    return min(most, max(2, -(-2 * torch.cuda.get_device_properties().L2_cache_size // size_bytes)))


def graph_of(calls):
    """`torch.cuda.graph` would collect garbage and empty the allocator each time, which outlasts the timing."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # builds the kernel, and any library's workspace for this stream
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


@functools.cache
def _capture_stream():
    return torch.cuda.Stream()


def median_us(contenders, rounds=7, replays=5):
    """Each contender's median time for one of its calls. They take turns, so that all see the same clocks."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()  # finished graphs return their memory only on request
    graphs = {name: graph_of(calls) for name, calls in contenders.items()}
    times_us = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
            for mark in marks:  # the first replay warms up, and keeps the GPU busy while the rest are queued
                graph.replay()
                mark.record()
            torch.cuda.synchronize()
            times_us[name] += [start.elapsed_time(end) * 1000 / len(contenders[name]) for start, end in pairwise(marks)]
    return {name: statistics.median(times) for name, times in times_us.items()}
