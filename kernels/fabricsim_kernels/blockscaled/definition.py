"""The operands of a block-scaled GEMM, and what it computes."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.block_scales import BLOCK as BLOCK
from fabricsim_kernels.layer.plain import FP8, FP8_MAX, widened

LEAST_PEAK = 1e-12  # so that a block of zeros has a scale


class Activations(NamedTuple):
    values: Tensor  # [m, k], e4m3
    scales: Tensor  # [k / 128, m], float32

    def widened(self) -> Tensor:
        return self.values.float() * self.scales.T.repeat_interleave(BLOCK, 1)


class Weights(NamedTuple):
    """A checkpoint's `weight` and `weight_scale_inv`. Experts add a first dimension to both."""

    values: Tensor  # [n, k], e4m3
    scales: Tensor  # [n / 128 rounded up, k / 128], float32

    def widened(self) -> Tensor:
        return widened(*self)


def check_width(width: int) -> None:
    if width <= 0 or width % BLOCK:
        raise ValueError(f"block scales need a width that is a multiple of {BLOCK}; got {width}")


def quantize_weights(weight: Tensor) -> Weights:
    """In plain PyTorch, since it is done once."""
    n, k = weight.shape[-2:]
    check_width(k)
    blocks = torch.nn.functional.pad(weight.float(), (0, 0, 0, -n % BLOCK))
    blocks = blocks.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=LEAST_PEAK) / FP8_MAX
    values = (blocks / scales).flatten(-2).flatten(-3, -2)[..., :n, :]
    return Weights(values.to(FP8).contiguous(), scales[..., 0, :, 0].contiguous())


def check_operands(x: Activations, weight: Weights, ends: Tensor | None) -> None:
    if x.values.ndim != 2 or weight.values.ndim != (2 if ends is None else 3) or not weight.values.numel():
        found = f"got {list(x.values.shape)} and {list(weight.values.shape)}"
        raise ValueError(f"x must be [m, k], and weight [n, k] or with `ends` [groups, n, k]; {found}")
    (m, k), (*groups, n, _) = x.values.shape, weight.values.shape
    check_width(k)
    if n % 8:
        raise ValueError(f"weight has {n} rows: pad it to a multiple of 8")
    needs = [
        ("x.values", x.values, [m, k], FP8),
        ("x.scales", x.scales, [k // BLOCK, m], torch.float32),
        ("weight.values", weight.values, [*groups, n, k], FP8),
        ("weight.scales", weight.scales, [*groups, -(-n // BLOCK), k // BLOCK], torch.float32),
        *([] if ends is None else [("ends", ends, groups, torch.int32)]),
    ]
    for name, tensor, shape, dtype in needs:
        if (list(tensor.shape), tensor.dtype, tensor.device) != (shape, dtype, x.values.device):
            found = f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
            raise ValueError(f"{name} is {found}, but must be {shape} {dtype} on {x.values.device}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous: pass {name}.contiguous()")


def reference(x: Activations, weight: Weights, ends: Tensor | None = None) -> Tensor:
    """The product in float32. With `ends`, it has as many rows as the groups do."""
    check_operands(x, weight, ends)
    wide = x.widened()
    if ends is None:
        return wide @ weight.widened().T
    groups = zip(pairwise([0, *ends.tolist()]), weight.values, weight.scales, strict=True)
    return torch.cat([wide[start:end] @ Weights(*own).widened().T for (start, end), *own in groups])
