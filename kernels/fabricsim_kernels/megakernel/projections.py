"""Norms and projections as instructions, and the checks of their operands."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim.compute.block_scales import BLOCK
from fabricsim.compute.fusion import MAX_HIDDEN, MAX_TOKENS
from fabricsim.spec.errors import InputError
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.megakernel import schedule
from fabricsim_kernels.megakernel.program import Flag, Kind, Program
from fabricsim_kernels.megakernel.schedule import HALF_TILE, Shares, deal

BF16 = (torch.bfloat16,)


class Matrix(NamedTuple):
    """[outputs, inputs], in BF16, or in FP8 with float32 scales: one, or one for each 128 x 128 weights.

    Experts add a first dimension to the weights and to block scales.
    """

    weight: Tensor
    scale: Tensor | None = None

    @property
    def flags(self) -> Flag:
        in_blocks = Flag.BLOCK_SCALES if self.scale is not None and self.scale.dim() else Flag.NONE
        return Flag.FP8 | in_blocks if self.weight.dtype == FP8 else Flag.NONE

    @property
    def feeding(self) -> Flag:
        """For the instruction that makes its input."""
        return Flag.FP16_OUT if self.weight.dtype == FP8 else Flag.NONE

    def deal(self, units: int, sms: int) -> Shares:
        return deal(units, sms, HALF_TILE if self.flags & Flag.BLOCK_SCALES else 1)


class Stream(NamedTuple):
    """The hidden state is their sum. A block's output stays apart until the next norm, since a collective sums it."""

    x: Tensor
    residual: Tensor | None = None


def require(
    program: Program, name: str, tensor: Tensor, shape: tuple[int, ...], types: tuple[torch.dtype, ...]
) -> None:
    if tensor.shape != shape or tensor.dtype not in types or tensor.device != program.device:
        found, wanted = f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}", " or ".join(map(str, types))
        raise InputError(f"{name} is {found}, but must be {list(shape)} {wanted} on {program.device}")
    if not tensor.is_contiguous() or (tensor.itemsize < 4 and tensor.data_ptr() % 16):
        raise InputError(f"{name} must be contiguous and aligned to 16 bytes: pass a .contiguous().clone() of it")


def check_matrix(program: Program, name: str, matrix: Matrix, *shape: int) -> None:
    *experts, outputs, inputs = shape
    in_blocks = matrix.scale is not None and matrix.scale.dim() > 0
    require(program, name, matrix.weight, shape, (FP8,) if in_blocks else (torch.bfloat16, FP8))
    if inputs % (multiple := BLOCK if in_blocks else 16) or not inputs:
        raise InputError(f"{name} has {inputs} columns; pad them to a multiple of {multiple}")
    if matrix.scale is not None:
        blocks = (*experts, ceil(outputs / BLOCK), inputs // BLOCK) if in_blocks else ()
        require(program, f"the scale of {name}", matrix.scale, blocks, (torch.float32,))


def project(program: Program, name: str, x: Tensor | None, matrix: Matrix, flags: Flag = Flag.NONE) -> Tensor:
    rows, columns = matrix.weight.shape
    units = rows // 2 if flags & Flag.GATED else rows
    out = program.buffer(name, program.tokens, units)
    program.add(name, Kind.PROJECT, flags | matrix.flags, matrix.deal(units, program.sms), columns, x, out, *matrix)
    return out


def norm(
    program: Program, name: str, stream: Stream, gain: Tensor, flags: Flag, readers: int, total: Tensor | None = None
) -> Tensor | None:
    """Of the first columns of `stream`. None if it is in the panel of each of the SMs that read it."""
    tokens, width = program.tokens, len(gain)
    require(program, f"the gain before {name}", gain, (width,), BF16)
    if width > MAX_HIDDEN:
        raise InputError(f"the megakernel takes norms of up to {MAX_HIDDEN} values, not {width}")
    normed = None if schedule.repeats_norm(tokens, width) else program.buffer("normed", tokens, width)
    shares = Shares(readers if normed is None else deal(tokens, program.sms).workers, stream.x.shape[1], 1)
    program.add(f"{name} norm", Kind.NORM, flags, shares, width, stream.x, normed, stream.residual, gain, total)
    return normed


def add_norm(
    program: Program, name: str, stream: Stream, gain: Tensor, flags: Flag, readers: int
) -> tuple[Tensor | None, Tensor]:
    """As `norm`, and the sum of the stream."""
    tokens, hidden = program.tokens, len(gain)
    if not 1 <= tokens <= MAX_TOKENS:
        raise InputError(f"the megakernel takes 1 to {MAX_TOKENS} tokens, not {tokens}")
    for part, tensor in zip(Stream._fields, stream, strict=True):
        if tensor is not None:
            require(program, part, tensor, (tokens, hidden), BF16)
    # Other SMs still read the old sum while one writes the new.
    totals = (program.buffer(f"total {number}", tokens, hidden) for number in range(2))
    total = next(buffer for buffer in totals if buffer is not stream.residual)
    return norm(program, name, stream, gain, flags, readers, total), total


def norm_and_project(
    program: Program, name: str, stream: Stream, gain: Tensor, matrix: Matrix, outputs: int, flags: Flag = Flag.NONE
) -> Stream:
    """The projection, and the sum of the stream."""
    check_matrix(program, name, matrix, outputs * (2 if flags & Flag.GATED else 1), len(gain))
    normed, total = add_norm(program, name, stream, gain, matrix.feeding, matrix.deal(outputs, program.sms).workers)
    return Stream(project(program, name, normed, matrix, flags), total)
