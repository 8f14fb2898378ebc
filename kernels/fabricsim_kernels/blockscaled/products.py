"""Gives a block-scaled GEMM to cuBLASLt, or chooses its tile and launches the Hopper kernel in gemm.cu."""

import functools
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim_kernels import hopper
from fabricsim_kernels.blockscaled.definition import BLOCK, Activations, Weights, check_operands

SOURCE = Path(__file__).with_name("gemm.cu")


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # blocks of 128 in a stage

    @property
    def defines(self) -> dict[str, int]:
        return {"TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns, "DEPTH": self.depth}


# Roughly what 128 of depth takes each tile when memory keeps up, on an H200.
BLOCK_US = {
    Tile(64, 16, 4): 0.15,
    Tile(64, 32, 4): 0.165,
    Tile(64, 64, 2): 0.19,
    Tile(64, 128, 2): 0.28,
    Tile(128, 64, 1): 0.275,
    Tile(128, 128, 1): 0.43,
    Tile(128, 256, 1): 0.78,
}
# From this depth, cuBLASLt is up to a tenth faster on so many results, and on so many rows and columns.
_LIBRARY_DEPTH, _LIBRARY_RESULTS, _LIBRARY_ROWS, _LIBRARY_COLUMNS = 4096, 1536 * 1024, 256, 4096


@functools.lru_cache(maxsize=4096)
def choose_tile(m: int, n: int, groups: int, sms: int) -> Tile:
    """The tile whose waves end first."""

    def time_us(tile: Tile) -> float:
        # The loads are known only on the GPU. Uneven groups leave half of their last tiles empty, on average.
        row_tiles = ceil(m / tile.rows) if groups == 1 else max(min(m, groups), m / tile.rows + groups / 2)
        return ceil(row_tiles * ceil(n / tile.columns) / sms) * BLOCK_US[tile]

    return min(BLOCK_US, key=time_us)


def suits_library(m: int, n: int, k: int) -> bool:
    """cuBLASLt needs the rows of both scales aligned to 16 bytes."""
    is_large = m * n >= _LIBRARY_RESULTS or (m >= _LIBRARY_ROWS and n >= _LIBRARY_COLUMNS)
    return k >= _LIBRARY_DEPTH and is_large and not (m % 4 or n % BLOCK or k % (4 * BLOCK))


def library_gemm(x: Activations, weight: Weights) -> Tensor:
    return torch._scaled_mm(x.values, weight.values.T, x.scales.T, weight.scales.T, out_dtype=torch.bfloat16)


def _multiply(x: Activations, weight: Weights, ends: Tensor | None, tile: Tile | None) -> Tensor:
    check_operands(x, weight, ends)
    if reason := hopper.missing(x.values.device):
        raise ValueError(f"the block-scaled GEMM cannot run: {reason}")
    (m, k), n, groups = x.values.shape, weight.values.shape[-2], 1 if ends is None else len(ends)
    if ends is None and tile is None and suits_library(m, n, k):
        return library_gemm(x, weight)
    out = x.values.new_empty((m, n), dtype=torch.bfloat16)
    if m:
        sms = hopper.usable_sms(out.device)
        library = hopper.load(SOURCE, **(tile or choose_tile(m, n, groups, sms)).defines)
        hopper.launch(library, "multiply", *x, *weight, ends, out, m, n, k, groups, sms)
    return out


def gemm(x: Activations, weight: Weights, *, tile: Tile | None = None) -> Tensor:
    """x [m, k] times the transpose of weight [n, k], in BF16. A `tile` forces our own kernel."""
    return _multiply(x, weight, None, tile)


def grouped_gemm(x: Activations, weight: Weights, ends: Tensor, *, tile: Tile | None = None) -> Tensor:
    """x [m, k] is sorted by group, weight is [groups, n, k], and `ends` is the running sum of the groups' rows.

    Only the GPU reads `ends`, so a CUDA graph holds for any routing. Rows after the last group's are not written.
    """
    return _multiply(x, weight, ends, tile)
