"""Every kernel figure on this GPU: ours against FlashInfer, the layer's fused kernels against plain PyTorch, and
a calibration's error on whole steps.

    pip install flashinfer-python==0.6.6
    python benchmarks/kernels.py [mla] [prefill] [megakernel] [deepseek] [layer] [steps]
"""

import sys
from importlib import import_module

import fabricsim as fs
from fabricsim.api.gpu import open_gpu
from fabricsim.compute.ops import Op

# From the decode steps of Llama 3.1 70B at TP8, Llama 3.1 8B and DeepSeek-V3, and from prefill.
LAYER_OPS = (
    Op("decode_attention", (64, 1, 4096, 8, 1, 128)),
    Op("decode_attention", (128, 1, 4096, 32, 8, 128), "fp8"),
    Op("add_norm", (64, 8192), "fp8"),
    Op("add_norm", (8192, 8192), "fp8"),
    Op("rope", (64, 8, 1, 128), "fp8"),
    Op("swiglu", (8192, 3584), "fp8"),
    Op("route", (128, 256, 8)),
    Op("grouped_gemm", (32, 512, 4096, 7168), "fp8"),
    Op("grouped_gemm", (8, 32768, 4096, 7168), "fp8"),
)


def layer():
    from fabricsim_kernels.capture.trials import try_op
    from fabricsim_kernels.registry import IMPLEMENTATIONS

    gpu = open_gpu()
    print(f"{gpu.name}; times in us")
    for op in LAYER_OPS:
        time_ns, failures = try_op(gpu, op, IMPLEMENTATIONS[op.kind].values())
        flops, traffic_bytes = op.work()
        times = ", ".join(f"{name} {ns / 1000:.1f}" for name, ns in time_ns.items())
        best_ns = min(time_ns.values())
        print(f"{op}: {times}; {traffic_bytes / best_ns / 1000:.2f} TB/s, {flops / best_ns / 1000:.0f} TFLOP/s")
        for name, reason in failures.items():
            print(f"  {name}: {reason}")


def steps():
    result = fs.calibrate()
    print(result)
    return result.to_dict()["median_error"] > 0.05 or result.to_dict()["worst_error"] > 0.12


PARTS = {
    "mla": lambda: import_module("kernel_mla").main(),
    "prefill": lambda: import_module("kernel_prefill").main(),
    "megakernel": lambda: import_module("kernel_megakernel").main(),
    "deepseek": lambda: import_module("kernel_megakernel_deepseek").main(),
    "layer": layer,
    "steps": steps,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= PARTS.keys():
        sys.exit(__doc__)
    try:
        open_gpu()
        sys.exit(any([PARTS[name]() for name in names]))  # noqa: C419  # every part runs, whatever the others miss
    except fs.InputError as error:
        sys.exit(f"error: {error}")
