"""What a replica runs in one step, and what comes of building its Program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabricsim.compute.attention.base import Chunks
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


@dataclass
class StepBlocks:
    """Times have an entry for each draw."""

    blocks: list[Block]
    # Of the fullest rank, without routed experts.
    kernels: int
    own_ps: Floats
    # Over the layers: the routed experts of each one's busiest GPU, what that exceeds the mean GPU by, and what
    # stragglers add.
    experts_ps: Floats
    hot_ps: Floats
    straggler_ps: Floats
    # [draws, layers]: the busiest GPU's rows over the mean.
    imbalance: list[Floats]
    # Whether a rank with too few tokens kept the others from splitting the step into micro-batches.
    vetoed: bool = False

    @classmethod
    def empty(cls, draws: int) -> "StepBlocks":
        own_ps, experts_ps, hot_ps, straggler_ps = np.zeros((4, draws))
        return cls([], 0, own_ps, experts_ps, hot_ps, straggler_ps, [])

    def followed_by(self, others: Sequence["StepBlocks"]) -> "StepBlocks":
        """Its own imbalance stands, since the others may be another model's."""
        for other in others:
            self.blocks += other.blocks
            self.kernels += other.kernels
            for name in ("own_ps", "experts_ps", "hot_ps", "straggler_ps"):
                setattr(self, name, getattr(self, name) + getattr(other, name))
        return self

    def add_kernel(self, name: str, time_ps: int) -> None:
        self.blocks.append(Block([Kernel(name=name, time_ps=time_ps)]))
        self.own_ps = self.own_ps + time_ps
