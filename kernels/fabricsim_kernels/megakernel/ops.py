"""A launch for each block, with the arguments and results of the functions in `layer/plain.py`."""

from torch import Tensor

from fabricsim_kernels.layer.plain import NORM_EPSILON
from fabricsim_kernels.megakernel.blocks import Matrix, Requests, Stream, add_attention, add_mlp
from fabricsim_kernels.megakernel.program import Program


def attention_block(
    x: Tensor, residual: Tensor, gain: Tensor, qkv: Tensor, qkv_scale: Tensor | None, out: Tensor,
    out_scale: Tensor | None, rotation: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, lengths: Tensor,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    program, requests = Program(len(x), x.device, NORM_EPSILON), Requests(rotation, page_table, lengths)
    matrices = Matrix(qkv, qkv_scale), Matrix(out, out_scale)
    stream = add_attention(program, Stream(x, residual), gain, *matrices, keys, values, requests)
    program.run()
    return *stream, keys, values


def mlp_block(
    x: Tensor, residual: Tensor, gain: Tensor, up: Tensor, up_scale: Tensor | None, down: Tensor,
    down_scale: Tensor | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    program = Program(len(x), x.device, NORM_EPSILON)
    stream = add_mlp(program, Stream(x, residual), gain, Matrix(up, up_scale), Matrix(down, down_scale))
    program.run()
    return tuple(stream)
