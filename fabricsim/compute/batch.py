"""What a replica runs in one step, and what comes of building its Program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fabricsim.compute.attention.base import Chunks
from fabricsim.loops.kernels import OWN, STRAGGLERS
from fabricsim.program.form import OPEN, FilledForm, Form
from fabricsim.program.program import Block, Kernel
from fabricsim.topology.plane import Floats, Ints


class Step(NamedTuple):
    """An entry for each data-parallel rank."""

    sequences: Ints
    # More than `sequences` when drafts are verified.
    decode_tokens: Ints
    # Summed over the sequences.
    context: Ints
    chunks: Mapping[int, Chunks]

    @property
    def tokens(self) -> Ints:
        tokens = self.decode_tokens.copy()
        for rank, chunks in self.chunks.items():
            tokens[rank] += sum(new for _, new in chunks)
        return tokens


class Draws(NamedTuple):
    """Which of a replica's steps a Program stands for. Every sequence grows by a token in each."""

    first: int
    steps: int
    # Whether the host launches kernel by kernel.
    eager: bool


@lru_cache(maxsize=256)
def _lone_kernel(ranks: int, name: str) -> Form:
    return Form(ranks, [Block([Kernel(name=name, time_ps=OPEN)])])


@dataclass(slots=True)
class StepBlocks:
    filled: FilledForm
    # Of the fullest rank, without routed experts.
    kernels: int
    # A column for each draw, and the rows of `loops/kernels.py`.
    parts_ps: Floats
    # [draws, layers]: the busiest GPU's rows over the mean.
    imbalance: list[Floats]
    # What the slowest host takes to launch its kernels, outside a graph.
    launches_ps: int = 0
    # Whether a rank with too few tokens kept the others from splitting the step into micro-batches.
    vetoed: bool = False

    @classmethod
    def without_kernels(cls, filled: FilledForm) -> "StepBlocks":
        return cls(filled, 0, np.zeros((STRAGGLERS + 1, 1)), [])

    def followed_by(self, others: Sequence["StepBlocks"]) -> "StepBlocks":
        """Its own imbalance stands, since the others may be another model's."""
        for other in others:
            self.filled = self.filled.followed_by(other.filled)
            self.kernels += other.kernels
            self.parts_ps += other.parts_ps
            self.launches_ps += other.launches_ps
        return self

    def add_kernel(self, name: str, time_ps: int) -> None:
        form = _lone_kernel(self.filled.form.ranks, name)
        self.filled = self.filled.followed_by(FilledForm(form, [np.full((1, 1, 1), time_ps, np.int64)], []))
        self.parts_ps[OWN] += time_ps
