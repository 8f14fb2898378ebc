"""The decode megakernel against a kernel for each op and against torch.compile, all under CUDA graphs.

    python benchmarks/kernel_megakernel.py [--no-compile]

It fails if one request misses its share of the card's copy rate, or its speed-up.
"""

import sys
from functools import partial
from itertools import cycle, islice

import torch
from torch.nn import functional

import fabricsim as fs
from fabricsim.api.gpu import open_gpu
from fabricsim.compute.fusion import fuse
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, step_blocks
from fabricsim_kernels.capture.steps import Chooser, Step
from fabricsim_kernels.capture.trials import TOLERANCE, reference, relative_error, try_op
from fabricsim_kernels.layer import plain
from fabricsim_kernels.megakernel.blocks import Requests, add_attention, add_mlp
from fabricsim_kernels.megakernel.program import Program
from fabricsim_kernels.megakernel.projections import Matrix, Stream
from fabricsim_kernels.operands import make_operands, with_own_weights
from fabricsim_kernels.registry import IMPLEMENTATIONS

# Model, tp, precision; and for one request, the share of the copy rate and the speed-up to reach.
MODELS = (("llama-3.1-70b", 8, "fp8", 0.60, 1.5), ("llama-3.1-8b", 1, "bf16", 0.85, 1.0))
# Requests, and the tokens of each.
BATCHES = ((1, 1024), (1, 32768), (4, 1024), (8, 1024), (16, 1024))
SECONDS = 0.3


def copy_rate_Bps(gpu):
    """Bytes read and written."""
    source = torch.randint(256, (2**31,), dtype=torch.uint8, device=gpu.device)
    return 2 * source.nbytes / gpu.steady_time_ns(partial(torch.empty_like(source).copy_, source), SECONDS) * 1e9


def layer_operands(gpu, ops, layers):
    """Layers take turns on eight sets of weights, which are many times L2."""
    first = [make_operands(op, gpu.device) for op in ops]
    return list(islice(cycle([[with_own_weights(operands) for operands in first] for _ in range(8)]), layers))


def one_launch(layers):
    x, residual, *_, rotation, _, _, table, lengths = layers[0][0]
    program, stream = Program(len(x), x.device, plain.NORM_EPSILON), Stream(x, residual)
    for attention, mlp in layers:
        weights = attention[2], Matrix(*attention[3:5]), Matrix(*attention[5:7])
        stream = add_attention(program, stream, *weights, *attention[8:10], Requests(rotation, table, lengths))
        stream = add_mlp(program, stream, mlp[2], Matrix(*mlp[3:5]), Matrix(*mlp[5:7]))
    return program.run


def linear(x, weight, scale):
    """For one token, Inductor makes this a reduction that widens the weights as it reads them."""
    out = functional.linear(x, weight.to(x.dtype))
    return out if scale is None else out * scale.to(x.dtype)


def torch_attention(x, residual, gain, qkv, qkv_scale, out, out_scale, rotation, keys, values, last):
    """One request with its cache in one piece, [1, key heads, context, head size] in BF16, which suits PyTorch best."""
    normed, total = plain.add_norm(x, residual, gain, x.dtype)
    kv_heads, size = keys.shape[1], keys.shape[3]
    heads = linear(normed, qkv, qkv_scale).view(1, -1, 1, size)
    (cos, sin), (low, high) = rotation.chunk(2, dim=-1), heads[:, :-kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)
    keys[:, :, last], values[:, :, last] = rotated[:, -kv_heads:], heads[:, -kv_heads:]
    attended = functional.scaled_dot_product_attention(rotated[:, :-kv_heads], keys, values, enable_gqa=True)
    return linear(attended.reshape(1, -1), out, out_scale), total


def torch_mlp(x, residual, gain, up, up_scale, down, down_scale):
    normed, total = plain.add_norm(x, residual, gain, x.dtype)
    return linear(plain.swiglu(linear(normed, up, up_scale), x.dtype), down, down_scale), total


def compiled(ops, layers):
    def unpaged(*operands):
        *others, keys, values, table, lengths = operands
        caches = (
            cache.bfloat16()[table[0]].transpose(0, 1).flatten(1, 2)[None].contiguous() for cache in (keys, values)
        )
        return *others, *caches, lengths.long() - 1

    options = {"coordinate_descent_tuning": True}
    blocks = [
        torch.compile(block, fullgraph=True, dynamic=False, options=options) for block in (torch_attention, torch_mlp)
    ]
    ready = [(unpaged(*attention), mlp) for attention, mlp in layers]
    for op, block, operands, paged in zip(ops, blocks, ready[0], layers[0], strict=True):
        assert relative_error(block(*operands), reference(op, paged)[:2]) < TOLERANCE[op.precision]

    def run():
        stream = ready[0][0][:2]
        for layer in ready:
            for block, operands in zip(blocks, layer, strict=True):
                stream = block(*stream, *operands[2:])

    return run


def layer_times_us(gpu, shard, batch, with_compile):
    def time_us(run):
        run()
        return gpu.steady_time_ns(gpu.graph(run), SECONDS) / block.repeat / 1000

    block = step_blocks(shard, batch)[1]
    fused, chooser = fuse(shard, block, lambda op, parts: True), Chooser(gpu, "megakernel")
    ops = [op for _, op in fused.items if isinstance(op, Op)]
    # Both steps check each of their kernels against float32.
    times = {"a kernel for each op": time_us(Step([block], chooser).run)}
    times["a launch for each block"] = time_us(Step([fused], chooser).run)
    layers = layer_operands(gpu, ops, block.repeat)
    if shard.tp == 1:
        times["one launch"] = time_us(one_launch(layers))
    if with_compile:
        times["torch.compile"] = time_us(compiled(ops, layers))
    return times


def main(with_compile=True):
    gpu, missed = open_gpu(), False
    rate_Bps = copy_rate_Bps(gpu)
    print(f"{gpu.name}, {gpu.software}; a copy reaches {rate_Bps / 1e12:.2f} TB/s; us a layer")
    for name, tp, precision, wanted_share, wanted_speed_up in MODELS:
        shard = Shard(load_model(name), tp, weights=precision, cache=precision)
        columns = 2 * (shard.heads + shard.kv_heads) * shard.model.head_size + 3 * shard.width
        floor_us = columns * shard.model.hidden * (1 if precision == "fp8" else 2) / rate_Bps * 1e6
        print(f"{name}, TP{tp}, {precision}: its weights take {floor_us:.1f} at that rate")
        for requests, context in BATCHES:
            is_target = (requests, context) == BATCHES[0]
            times = layer_times_us(gpu, shard, Batch(requests, requests * context), with_compile and is_target)
            print(
                f"  {requests} x {context}: "
                + ", ".join(f"{form} {us:.1f} ({floor_us / us:.0%})" for form, us in times.items())
            )
            if is_target:
                ours_us = times.get("one launch", times["a launch for each block"])
                share, speed_up = floor_us / ours_us, times["a kernel for each op"] / ours_us
                print(f"    {share:.1%} (target {wanted_share:.0%}), speed-up {speed_up:.2f} ({wanted_speed_up})")
                missed |= share < wanted_share or speed_up < wanted_speed_up
    for tokens in (1, 64):
        time_ns = try_op(gpu, Op("sample", (tokens, 128256)), IMPLEMENTATIONS["sample"].values()).time_ns
        print(f"sampling {tokens} x 128256: " + ", ".join(f"{name} {ns / 1000:.1f}" for name, ns in time_ns.items()))
    return missed


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--no-compile"]):
        sys.exit(__doc__)
    try:
        sys.exit(main(not sys.argv[1:]))
    except fs.InputError as error:
        sys.exit(f"error: {error}")
