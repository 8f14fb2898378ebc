"""DeepSeek-V3's layer of MLA and experts in the decode megakernel, against a kernel for each op, under CUDA graphs.

    python benchmarks/kernel_megakernel_deepseek.py

The weights are block-scaled FP8, and the experts have the busiest GPU's load. It fails if one request gains nothing
where the whole layer is fused. With a dispatch in it, the last two forms are the same.
"""

import sys

from kernel_megakernel import SECONDS, copy_rate_Bps

import fabricsim as fs
from fabricsim.api.gpu import open_gpu
from fabricsim.compute.fusion import fuse
from fabricsim.compute.model import load_model
from fabricsim.compute.ops import Op
from fabricsim.compute.shard import Shard
from fabricsim.compute.step import Batch, step_blocks
from fabricsim.spec.experts import ExpertSettings
from fabricsim_kernels.capture.expert_load import busiest_load
from fabricsim_kernels.capture.steps import Chooser, Step
from fabricsim_kernels.operands import USUAL_SKEW

# tp, ep, the cache's precision, requests, and the tokens of each.
CASES = (
    (8, 8, "bf16", 1, 4096),
    (8, 8, "fp8", 1, 4096),
    (8, 8, "fp8", 1, 32768),
    (8, 8, "fp8", 4, 4096),
    (8, 8, "fp8", 16, 4096),
    (8, 1, "fp8", 1, 4096),
    (8, 1, "fp8", 16, 4096),
    (1, 64, "fp8", 1, 4096),
    (1, 64, "fp8", 16, 4096),
)
LAYERS = 16


def layer_forms(chooser, shard, batch):
    """The layer op by op, with its attention in one launch, and with its experts in one too."""
    load = busiest_load(shard, ExpertSettings(skew=USUAL_SKEW), batch.tokens * shard.dp)
    layer = chooser.scale(shard, load.put_into(shard, step_blocks(shard, batch)[-2]))._replace(repeat=LAYERS)
    attention = fuse(shard, layer, lambda op, parts: op.kind == "latent_block")
    return load, [layer, attention, fuse(shard, layer, lambda op, parts: True)]


def main():
    gpu, missed = open_gpu(), False
    rate_Bps = copy_rate_Bps(gpu)
    print(f"{gpu.name}, {gpu.software}; a copy reaches {rate_Bps / 1e12:.2f} TB/s; us a layer")
    for tp, ep, cache, requests, context in CASES:
        shard, chooser = Shard(load_model("deepseek-v3"), tp, 1, ep, "fp8", cache, "fp8"), Chooser(gpu, "megakernel")
        load, forms = layer_forms(chooser, shard, Batch(requests, requests * context))
        # Each step checks its kernels against float32.
        times_us = [Step([form], chooser).time_ns(SECONDS) / LAYERS / 1000 for form in forms]
        floor_us = sum(op.work()[1] for _, op in forms[-1].items if isinstance(op, Op)) / rate_Bps * 1e6
        names = "a kernel for each op", "MLA in one launch", "the experts too"
        times = ", ".join(f"{name} {us:.1f} ({floor_us / us:.0%})" for name, us in zip(names, times_us, strict=True))
        print(f"TP{tp} EP{ep}, {requests} x {context} in {cache}, {load.experts_read} experts read: {times}")
        missed |= requests == shard.dp == 1 and times_us[-1] >= times_us[0]
    return missed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except fs.InputError as error:
        sys.exit(f"error: {error}")
