"""MLA decode against FlashInfer 0.6.6 (backend fa3), both timed in one run. Needs a Hopper GPU, nvcc and FlashInfer.

Each kernel runs over eight caches in turn within one CUDA graph, so that L2 does not help. The graphs take turns, so
that all see the same clocks. Times are medians. The exit status is 1 if a target is missed.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from kernel_timing import median_us

from fabricsim_kernels import hopper
from fabricsim_kernels.mla.decode import MlaDecode
from fabricsim_kernels.mla.reference import mla_reference, random_batch
from fabricsim_kernels.mla.schedule import KEY_SIZE, PAGE_TOKENS, VALUE_SIZE, ceil_div
from fabricsim_kernels.mla.schedulers import SCHEDULERS

CACHES = 8
SCALE = 192**-0.5
MAX_ERROR = 1e-2

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Call = Callable[[], torch.Tensor]


class Case(NamedTuple):
    name: str
    lengths: list[int]
    new_tokens: int
    heads: int
    target: float  # FlashInfer's time over the megakernel's


CASES = [
    Case("4641, 45118, 1730, 1696", [4641, 45118, 1730, 1696], 4, 16, 1.2),
    Case("1 x 65536", [65536], 1, 16, 1.2),
    Case("64 x 512", [512] * 64, 4, 16, 1.0),
    Case("132 x 4096", [4096] * 132, 4, 16, 0.9),
    Case("128 x 8192", [8192] * 128, 1, 16, 0.9),
    Case("128 x 4096", [4096] * 128, 1, 128, 0.9),
]


def flashinfer_calls(case: Case, inputs: list[Inputs]) -> list[Call]:
    """FlashInfer gets its own layout, with the latent and RoPE parts in separate contiguous tensors."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    def integers(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [part.contiguous() for part in tensor.split(VALUE_SIZE, dim=-1)]

    pages = [ceil_div(length, PAGE_TOKENS) for length in case.lengths]
    wrapper = BatchMLAPagedAttentionWrapper(torch.empty(128 << 20, dtype=torch.uint8, device="cuda"), backend="fa3")
    wrapper.plan(
        qo_indptr=integers([request * case.new_tokens for request in range(len(pages) + 1)]),
        kv_indptr=integers([0, *pages]).cumsum(0, dtype=torch.int32),
        kv_indices=torch.cat([row[:count] for row, count in zip(inputs[0][2], pages, strict=True)]),
        kv_len_arr=integers(case.lengths),
        num_heads=case.heads,
        head_dim_ckv=VALUE_SIZE,
        head_dim_kpe=KEY_SIZE - VALUE_SIZE,
        page_size=PAGE_TOKENS,
        causal=case.new_tokens > 1,
        sm_scale=SCALE,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )
    return [partial(wrapper.run, *parts(q.flatten(0, 1)), *parts(cache)) for q, cache, _ in inputs]


def run_case(case: Case) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's time in microseconds, and its relative error against float32."""
    q, cache, page_table = random_batch(case.lengths, case.heads, case.new_tokens)
    inputs = [(torch.randn_like(q), torch.randn_like(cache), page_table) for _ in range(CACHES)]
    plan = partial(MlaDecode, case.lengths, case.heads, case.new_tokens)
    ours = {name: plan(name, backend="cuda") for name in SCHEDULERS} | {"triton": plan("split", backend="triton")}
    contenders = {"flashinfer": flashinfer_calls(case, inputs)}
    contenders |= {name: [partial(op, *each, SCALE) for each in inputs] for name, op in ours.items()}
    expected = mla_reference(*inputs[0], case.lengths, SCALE).flatten()
    errors = {
        name: float(calls[0]().flatten().float().dist(expected) / expected.norm()) for name, calls in contenders.items()
    }
    if not all(error < MAX_ERROR for error in errors.values()):
        raise SystemExit(f"wrong results on {case.name}: relative errors {errors}")
    return median_us(contenders), errors


def main() -> int:
    if reason := hopper.missing() or (None if find_spec("flashinfer") else "flashinfer-python is not installed"):
        raise SystemExit(f"this benchmark cannot run: {reason}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in us")
    names = ["flashinfer", *SCHEDULERS, "triton"]
    columns = ["tokens", "heads", *names, "speed-up", "target", "TB/s", "TFLOP/s", "error", "peer error"]
    print(f"{'contexts':24}" + "".join(f"{column:>11}" for column in columns))
    missed = False
    for case in CASES:
        times_us, errors = run_case(case)
        rows, tokens, ours_us = case.heads * case.new_tokens, sum(case.lengths), times_us["backward"]
        moved_bytes = 2 * (KEY_SIZE * tokens + (KEY_SIZE + VALUE_SIZE) * rows * len(case.lengths))
        flops = 2 * rows * tokens * (KEY_SIZE + VALUE_SIZE)
        speed_up = times_us["flashinfer"] / ours_us
        missed |= speed_up < case.target
        cells = [case.new_tokens, case.heads, *(f"{times_us[name]:.1f}" for name in names), f"{speed_up:.2f}"]
        cells += [case.target, f"{moved_bytes / ours_us / 1e6:.2f}", f"{flops / ours_us / 1e6:.0f}"]
        cells += [f"{errors[name]:.4f}" for name in ("backward", "flashinfer")]
        print(f"{case.name:24}" + "".join(f"{cell:>11}" for cell in cells), flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
