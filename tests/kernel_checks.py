"""What the tests of GPU kernels share."""

import pytest
import torch

from fabricsim_kernels import hopper

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter has no BF16
FP8 = torch.float8_e4m3fn
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(bool(hopper.missing()), reason="needs a Hopper GPU and nvcc")


def normal(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def worst_row_error(out, expected):
    assert out.shape == expected.shape
    return float(((out.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def assert_replays_agree(run):
    """`run` returns tensors. They are spoiled before each of 1,000 replays, and must come back bit for bit."""
    first = [out.clone().view(torch.uint8) for out in run()]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [out.view(torch.uint8) for out in run()]
    differing = torch.zeros((), dtype=torch.bool, device=DEVICE)
    for _ in range(1000):
        for out in outs:
            out.fill_(255)
        graph.replay()
        for out, expected in zip(outs, first, strict=True):
            differing |= (out != expected).any()
    assert not differing
