"""MLA decode: plan a step once on the CPU, then run it for every layer."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fabricsim.spec.errors import InputError
from fabricsim_kernels import hopper
from fabricsim_kernels.mla.schedule import (
    KEY_SIZE,
    PAGE_TOKENS,
    ROW_VECTORS,
    VALUE_SIZE,
    Costs,
    Instruction,
    Partial,
    Reduction,
    Schedule,
    inputs_of,
)
from fabricsim_kernels.mla.schedulers import schedule

SOURCE = Path(__file__).with_name("decode.cu")
HALT = (0,) * 8
_PARTIAL, _REDUCTION = 1, 2
_INTERPRETER_SMS = 8
_MEMORY_EFFICIENCY = 0.92


def encode(instruction: Instruction, lengths: Sequence[int]) -> tuple[int, ...]:
    """The fields of `Instruction` in problem.cuh."""
    if isinstance(instruction, Partial):
        request, pages, target = instruction
        return _PARTIAL, request, pages.start, pages.stop, target, lengths[request], 0, 0
    request, vectors, target, inputs = instruction
    return _REDUCTION, request, vectors.start, vectors.stop, target, 0, inputs.start, len(inputs)


def padded(lists: list[list[tuple[int, ...]]], end: tuple[int, ...], device: torch.device | str) -> torch.Tensor:
    depth = max(map(len, lists)) + 1
    return torch.tensor([items + [end] * (depth - len(items)) for items in lists], dtype=torch.int32, device=device)


def memory_bytes_per_us(device: torch.device | str) -> float:
    gpu = torch.cuda.get_device_properties(device)
    if not hasattr(gpu, "memory_bus_width"):
        return Costs.memory_bytes_per_us
    peak_bytes_per_us: float = 2 * gpu.memory_clock_rate / 1000 * gpu.memory_bus_width / 8
    return _MEMORY_EFFICIENCY * peak_bytes_per_us


def _rows_spanned(wave: list[Instruction]) -> int:
    slices = [each.vectors for each in wave if isinstance(each, Reduction)]
    return max((part[-1] // ROW_VECTORS - part[0] // ROW_VECTORS + 1 for part in slices), default=0)


def require(name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        found = f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
        raise InputError(f"{name} is {found}, but this call needs {list(shape)} {dtype} on {device}")
    if not tensor.is_contiguous() or (dtype.is_floating_point and tensor.data_ptr() % 16):
        raise InputError(f"{name} must be contiguous and aligned to 16 bytes: pass {name}.contiguous().clone()")


class MlaDecode:
    """Attention of each request's last `new_tokens` tokens over its context, in the absorbed form of MLA.

    `scheduler` is `backward` or `static` for the megakernel, or `split` for split-KV with a combine kernel.
    Hopper's kernels take BF16. Otherwise the Triton ones run, and `fallback` says why.
    A call may be captured in a CUDA graph. Calls share scratch memory, so they must not overlap on several streams.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        heads: int,
        new_tokens: int = 1,
        scheduler: str = "backward",
        device: torch.device | str = "cuda",
        *,
        dtype: torch.dtype = torch.bfloat16,
        backend: str | None = None,
        costs: Costs | None = None,
    ) -> None:
        on_gpu = torch.device(device).type == "cuda"
        if not (torch.cuda.is_available() if on_gpu else os.environ.get("TRITON_INTERPRET") == "1"):
            raise InputError("MLA decode needs a GPU, or device='cpu' with TRITON_INTERPRET=1")
        if backend not in (None, "cuda", "triton"):
            raise InputError(f"there is no backend '{backend}': use cuda or triton")
        obstacle = hopper.missing(device) or (None if dtype == torch.bfloat16 else f"{dtype} is not BF16")
        if obstacle and backend == "cuda":
            raise InputError(f"MLA decode cannot use backend 'cuda', since {obstacle}: use triton")
        self.backend = backend or ("triton" if obstacle else "cuda")
        self.fallback = None if backend else obstacle
        if self.fallback:
            warnings.warn(f"MLA decode falls back to its slower Triton kernels, since {obstacle}", stacklevel=2)

        sms = hopper.usable_sms(device) if on_gpu else _INTERPRETER_SMS
        if on_gpu and not costs:
            costs = Costs(memory_bytes_per_us=memory_bytes_per_us(device))
        self.schedule = schedule(lengths, heads, new_tokens, scheduler, sms=sms, costs=costs)
        batch, slots = self.schedule.batch, max(self.schedule.slots, 1)
        self._table_width = max(batch.pages)
        self._partials = torch.empty(batch.tiles, slots, batch.tile_rows, VALUE_SIZE, dtype=dtype, device=device)
        self._log_sums = torch.empty(batch.tiles, batch.tile_rows, slots, dtype=torch.float32, device=device)
        self._device = self._partials.device
        if self.backend == "cuda":
            self._prepare_programs()
        else:
            self._waves = [(self._table(wave), _rows_spanned(wave)) for wave in self.schedule.waves()]

    def _table(self, instructions: list[Instruction]) -> torch.Tensor:
        rows = [encode(instruction, self.schedule.batch.lengths) for instruction in instructions]
        return torch.tensor(rows, dtype=torch.int32, device=self._device)

    def _prepare_programs(self) -> None:
        plan = self.schedule
        programs: list[list[tuple[int, ...]]] = [[] for _ in range(plan.workers)]
        loads: list[list[tuple[int, ...]]] = [[] for _ in programs]
        combines: list[Instruction] = []
        for worker, instruction, _, _ in plan.steps:
            if isinstance(instruction, Partial):
                loads[worker] += [(instruction.request, page) for page in (-1, *instruction.pages)]
            elif not plan.fused:
                combines.append(instruction)
                continue
            programs[worker].append(encode(instruction, plan.batch.lengths))
        self._programs, self._loads = padded(programs, HALT, self._device), padded(loads, (-1, -1), self._device)
        self._combines = self._table(combines)
        tiles, slots = self._partials.shape[:2]
        self._flags = self._programs.new_zeros(tiles, slots) if plan.fused else None
        self._launches = self._programs.new_zeros(len(programs) * tiles)
        self._library = hopper.load(SOURCE)

    def __call__(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        page_table: torch.Tensor,
        scale: float,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """q is [batch, new_tokens, heads, 576], cache [pages, 64, 576], and page_table [batch, any] in int32."""
        return self._run(q, cache, page_table, scale, out)

    def measure(self, q: torch.Tensor, cache: torch.Tensor, page_table: torch.Tensor, scale: float) -> Schedule:
        """Runs the megakernel once, and returns the schedule with the times that the GPU's own clock recorded."""
        if self.backend != "cuda" or not self.schedule.fused:
            raise InputError("only the megakernel records times: use backend 'cuda' and scheduler backward or static")
        times_ns = q.new_zeros(*self._programs.shape[:2], self.schedule.batch.tiles, dtype=torch.int64)
        self._run(q, cache, page_table, scale, None, times_ns)
        marks_us = [iter(row) for row in ((times_ns.amax(2) - times_ns[:, 0].min()) / 1000).tolist()]
        free_us = [next(marks) for marks in marks_us]
        written_us: dict[int, float] = {}
        steps = []
        for step in self.schedule.steps:
            start_us = max([free_us[step.worker], *(written_us[slot] for slot in inputs_of(step.instruction))])
            free_us[step.worker] = written_us[step.instruction.target] = next(marks_us[step.worker])
            steps.append(step._replace(start_us=start_us, end_us=free_us[step.worker]))
        return replace(self.schedule, steps=steps)

    def _run(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        page_table: torch.Tensor,
        scale: float,
        out: torch.Tensor | None,
        times_ns: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch, dtype = self.schedule.batch, self._partials.dtype
        shape = (len(batch.lengths), batch.new_tokens, batch.heads)
        out = self._partials.new_empty(*shape, VALUE_SIZE) if out is None else out
        width = max(page_table.shape[-1], self._table_width)
        require("q", q, (*shape, KEY_SIZE), dtype, self._device)
        require("cache", cache, (len(cache), PAGE_TOKENS, KEY_SIZE), dtype, self._device)
        require("page_table", page_table, (shape[0], width), torch.int32, self._device)
        require("out", out, (*shape, VALUE_SIZE), dtype, self._device)
        if not 0 < scale < math.inf:
            raise InputError(f"scale is {scale}: use a positive number, such as 1 / sqrt(192)")
        scale_log2 = scale * math.log2(math.e)
        if self.backend == "triton":
            from fabricsim_kernels.mla.portable import run_waves

            run_waves(self._waves, q, cache, page_table, out, self._partials, self._log_sums, scale_log2)
            return out
        # The fields of `Sizes` in problem.cuh.
        sizes = (*shape, len(cache), width, self._partials.shape[1], *self._programs.shape[:2])
        sizes += (self._loads.shape[1], len(self._combines))
        plan = (self._programs, self._loads, self._combines)
        scratch = (self._partials, self._log_sums, self._flags, self._launches, times_ns)
        hopper.launch(self._library, "mla_decode", q, cache, page_table, out, *plan, *scratch, sizes, scale_log2)
        return out
