"""MLA decode from an FP8 cache: over each request's whole context, or over the tokens that an indexer chose."""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fabricsim.spec.errors import InputError
from fabricsim_kernels import hopper
from fabricsim_kernels.layer.plain import FP8
from fabricsim_kernels.mla.decode import HALT, encode, memory_bytes_per_us, padded, require
from fabricsim_kernels.mla.schedule import KEY_SIZE, PAGE_TOKENS, VALUE_SIZE, Costs, Partial
from fabricsim_kernels.mla.schedulers import schedule

SOURCE = Path(__file__).with_name("fp8.cu")
_PAGE_US = 1.4


def rounded_queries(q: Tensor) -> Tensor:
    """The queries as the kernel multiplies them: in e4m3, with a power of two for each row that puts it under 256."""
    scale = torch.exp2(torch.frexp(q.float().abs().amax(-1, keepdim=True).clamp(min=1e-12)).exponent - 8.0)
    return (q / scale).to(FP8).float() * scale


class Fp8MlaDecode:
    """As `MlaDecode` with the `split` scheduler, for a cache of e4m3 with one scale. It needs a Hopper GPU and nvcc.

    With `sparse`, a request's table names `lengths[request]` tokens in place of pages, each as page * 64 + place.
    Every new token then has its own choice, so it counts as a request.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        heads: int,
        new_tokens: int = 1,
        device: torch.device | str = "cuda",
        *,
        sparse: bool = False,
    ) -> None:
        if sparse and new_tokens != 1:
            raise InputError(f"new_tokens is {new_tokens}: in sparse MLA, give each new token a length of its own")
        if obstacle := hopper.missing(device):
            raise InputError(f"MLA decode from an FP8 cache cannot run, since {obstacle}: use a BF16 cache")
        # `Costs` counts two bytes for each value of a page.
        costs = Costs(page_us=_PAGE_US, memory_bytes_per_us=2 * memory_bytes_per_us(device))
        self.schedule = plan = schedule(lengths, heads, new_tokens, "split", sms=hopper.usable_sms(device), costs=costs)
        batch, slots = plan.batch, max(plan.slots, 1)
        programs: list[list[tuple[int, ...]]] = [[] for _ in range(plan.workers)]
        combines: list[tuple[int, ...]] = []
        for worker, instruction, _, _ in plan.steps:
            (programs[worker] if isinstance(instruction, Partial) else combines).append(
                encode(instruction, batch.lengths)
            )
        self._programs = padded(programs, HALT, device)
        self._combines = self._programs.new_tensor(combines)
        self._partials = torch.empty(
            batch.tiles, slots, batch.tile_rows, VALUE_SIZE, dtype=torch.bfloat16, device=device
        )
        self._log_sums = torch.empty(batch.tiles, batch.tile_rows, slots, dtype=torch.float32, device=device)
        self._table_width = max(batch.lengths if sparse else batch.pages)
        self._library = hopper.load(SOURCE, ROWS=next(n for n in (16, 32, 64) if n >= batch.tile_rows), SPARSE=sparse)

    def __call__(
        self, q: Tensor, cache: Tensor, table: Tensor, scale: float, cache_scale: float = 1.0, out: Tensor | None = None
    ) -> Tensor:
        """q is [batch, new_tokens, heads, 576] in BF16, and the keys are `cache_scale` times cache [pages, 64, 576]."""
        batch, device = self.schedule.batch, self._partials.device
        shape, width = (len(batch.lengths), batch.new_tokens, batch.heads), max(table.shape[-1], self._table_width)
        out = self._partials.new_empty(*shape, VALUE_SIZE) if out is None else out
        require("q", q, (*shape, KEY_SIZE), torch.bfloat16, device)
        require("cache", cache, (len(cache), PAGE_TOKENS, KEY_SIZE), FP8, device)
        require("table", table, (shape[0], width), torch.int32, device)
        require("out", out, (*shape, VALUE_SIZE), torch.bfloat16, device)
        for name, value in ("scale", scale), ("cache_scale", cache_scale):
            if not 0 < value < math.inf:
                raise InputError(f"{name} is {value}: use a positive number")
        # The fields of `Sizes` in problem.cuh.
        sizes = (*shape, len(cache), width, self._partials.shape[1], *self._programs.shape[:2], 0, len(self._combines))
        tensors = (q, cache, table, out, self._programs, self._combines, self._partials, self._log_sums)
        hopper.launch(self._library, "mla_decode_fp8", *tensors, sizes, scale * math.log2(math.e), float(cache_scale))
        return out
