"""A list of instructions with their dependencies, and the launch that runs it."""

import struct
from enum import IntEnum, IntFlag
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fabricsim_kernels import hopper
from fabricsim_kernels.megakernel.schedule import Shares

SOURCE = Path(__file__).with_name("kernel.cu")
# A program is the kernel's argument. A short one launches sooner, and CUDA allows 32 KB.
CAPACITIES = (8, 16, 504)


class Kind(IntEnum):
    NORM = 0
    PROJECT = 1
    ATTEND = 2
    MERGE = 3
    ATTEND_LATENTS = 4
    ROUTE = 5


class Flag(IntFlag):
    """As in program.cuh."""

    NONE = 0
    SIGNALS = 1
    FP8 = 2
    FP16_OUT = 4
    GATED = 8
    BLOCK_SCALES = 16
    FP16_IN = 32
    FLOAT_OUT = 64
    BY_HEAD = 128
    SKIPS_ROPE = 256
    EACH_EXPERT = 512
    ALL_EXPERTS = 1024
    ADDS = 2048
    BACKWARDS = 4096


class Instruction(NamedTuple):
    name: str
    kind: Kind
    flags: Flag
    shares: Shares
    # What the counter reads once all earlier instructions are done.
    after: int
    columns: int
    # The input, the output, and up to three more. None for the first two is the SM's own panel.
    tensors: tuple[Tensor | None, ...]


class Attention(NamedTuple):
    """What all layers' attention shares."""

    rotation: Tensor | None = None
    page_table: Tensor | None = None
    lengths: Tensor | None = None
    log_sums: Tensor | None = None
    # New tokens, heads, key heads, head size, the page table's width, and splits.
    sizes: tuple[int, ...] = (0,) * 6


class Latent(NamedTuple):
    """What MLA reads beside its absorbed queries."""

    queries: Tensor | None = None
    latents: Tensor | None = None
    head_size: int = 0
    score_scale: float = 0


class Routing(NamedTuple):
    experts: int = 0
    top_k: int = 0
    groups: int = 0
    top_groups: int = 0
    first_expert: int = 0
    own_experts: int = 0
    gate_scale: float = 0


@cache
def _counters(device: torch.device) -> Tensor:
    """Every launch leaves them at zero."""
    return torch.zeros(64, dtype=torch.int32, device=device)


def _addresses(tensors: tuple[Tensor | None, ...], count: int) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + [0] * (count - len(tensors))


class Program:
    """Each instruction reads what the one before wrote, so one counter of finished workers orders them all.

    A launch needs every SM, so programs must not overlap on several streams.
    """

    def __init__(self, tokens: int, device: torch.device, epsilon: float) -> None:
        self.tokens, self.device, self.epsilon = tokens, device, epsilon
        self.sms = hopper.usable_sms(device)
        self.instructions: list[Instruction] = []
        self.attention, self.latent, self.routing = Attention(), Latent(), Routing()
        self._buffers: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}
        self._signals = 0

    def buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Layers share it, which keeps it in L2."""
        if (key := (name, shape, dtype)) not in self._buffers:
            self._buffers[key] = torch.empty(shape, dtype=dtype, device=self.device)
        return self._buffers[key]

    def add(
        self,
        name: str,
        kind: Kind,
        flags: Flag,
        shares: Shares,
        columns: int,
        *tensors: Tensor | None,
        waits: bool = True,
    ) -> None:
        """Without `waits`, it runs straight after the last, and must have all of that one's SMs to signal for both."""
        if waits and self.instructions and (last := self.instructions[-1]).tensors[1] is not None:
            self.instructions[-1] = last._replace(flags=last.flags | Flag.SIGNALS)
            self._signals += last.shares.workers
        self.instructions.append(Instruction(name, kind, flags, shares, self._signals, columns, tensors))

    def words(self, times_ns: Tensor | None = None) -> tuple[int, ...]:
        """`Program` of program.cuh."""
        head = (*_addresses((_counters(self.device), times_ns), 2), len(self.instructions), self.tokens, self.epsilon)
        parts = [struct.pack("2Q2ifi4Q6i", *head, self.sms, *_addresses(self.attention[:4], 4), *self.attention.sizes)]
        parts.append(struct.pack("2Qif6hf", *_addresses(self.latent[:2], 2), *self.latent[2:], *self.routing))
        for _, kind, flags, (workers, units, share), after, columns, tensors in self.instructions:
            parts.append(
                struct.pack("5Q2h5i", *_addresses(tensors, 5), kind, flags, workers, after, columns, units, share)
            )
        return tuple(memoryview(b"".join(parts)).cast("q"))

    def run(self, times_ns: Tensor | None = None) -> None:
        """A CUDA graph may capture it, once any program has run outside one."""
        is_full = any(each.flags >= Flag.BLOCK_SCALES for each in self.instructions)
        # A model's blocks share a build, whose code then stays in the GPU's caches.
        capacity = next((n for n in CAPACITIES[is_full:] if n >= len(self.instructions)), CAPACITIES[-1])
        library = hopper.load(SOURCE, OCTETS=1 if self.tokens <= 8 else 2, CAPACITY=capacity, FULL=is_full)
        words = self.words(times_ns)
        hopper.launch(library, "run_program", _counters(self.device), words, len(words))

    def measure(self) -> Tensor:
        """Runs it, and returns [SM, instruction, 3] in µs: when each was reached, had its input, and was done.

        An SM that has no part in an instruction has NaN there.
        """
        times_ns = torch.zeros(self.sms, len(self.instructions), 3, dtype=torch.int64, device=self.device)
        self.run(times_ns)
        return ((times_ns - times_ns[times_ns > 0].min()) / 1000).masked_fill(times_ns == 0, torch.nan)
