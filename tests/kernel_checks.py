"""What the tests of GPU kernels share."""

import pytest
import torch

from fabricsim_kernels import hopper
from fabricsim_kernels.capture.trials import reference, relative_error
from fabricsim_kernels.megakernel import ops
from fabricsim_kernels.operands import PAGE, make_operands, with_own_weights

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


def block_tolerance(op, roundings):
    """Each rounding to BF16 costs 0.002. The reference does not round new entries to FP8, which costs 0.027."""
    return 0.04 if op.sizes.get("cache_bytes") == 1 else 0.002 * roundings


def block_error(op):
    """Of the megakernel, against float32."""
    torch.manual_seed(0)
    operands = make_operands(op, torch.device(DEVICE, 0))
    error = relative_error(getattr(ops, op.kind)(*with_own_weights(operands)), reference(op, operands))
    print(f"error of {op}: {error:.4f}")
    return error


def decode(decoder, tokens, new_tokens, cache_dtype=torch.bfloat16):
    requests, length = tokens.shape
    table = torch.randperm(requests * -(-length // PAGE), dtype=torch.int32, device=DEVICE).view(requests, -1)
    cache = decoder.empty_cache(table.numel(), cache_dtype)
    cache.view(torch.uint8).fill_(0xFF)
    steps = [
        decoder(tokens[:, end - new_tokens : end], cache, table, table.new_full((requests,), end))
        for end in range(new_tokens, length + 1, new_tokens)
    ]
    return torch.cat(steps, dim=1)


def in_bf16(model):
    """`model.bfloat16()` would also round RoPE's frequencies, which loading a model in BF16 does not."""
    for weight in model.parameters():
        weight.data = weight.bfloat16()
    return model


def assert_decoder_replays_agree(decoder, dtype, requests):
    """Two inputs take turns, so that a read which came too early finds the other's values."""
    table = torch.arange(requests * 12, dtype=torch.int32, device=DEVICE).view(requests, -1)
    cache = decoder.empty_cache(table.numel()).normal_().to(dtype)
    inputs, lengths = torch.randint(1000, (2, requests, 1), device=DEVICE), table.new_full((requests,), 750)
    expected = [decoder(tokens, cache, table, lengths) for tokens in inputs]
    assert not torch.equal(*expected)
    graph, tokens, differences = torch.cuda.CUDAGraph(), inputs[0].clone(), 0
    with torch.cuda.graph(graph):
        logits = decoder(tokens, cache, table, lengths)
    for replay in range(1000):
        tokens.copy_(inputs[replay % 2])
        graph.replay()
        differences += (logits != expected[replay % 2]).sum()
    assert differences == 0
