"""The flows of a `traffic` workload, and those of each pattern."""

from typing import NamedTuple

import numpy as np

from fabricsim.topology.plane import Ints

MAX_FLOWS = 2**24


class Flows(NamedTuple):
    src: Ints
    dst: Ints
    size_bytes: Ints
    start_ps: Ints
    # Each flow's place in `classes`.
    traffic_class: Ints
    classes: tuple[str, ...] = ("default",)
    # What the reader took a file to mean, and what it did not use.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        """How many send or receive."""
        return int(np.count_nonzero(np.bincount(np.concatenate([self.src, self.dst]))))

    @property
    def sections(self) -> dict[str, list[str]]:
        return {"read_as": list(self.notes)} if self.notes else {}


def pattern_flows(pattern: str, ranks: int, size_bytes: int, seed: int, receivers: int = 1) -> Flows:
    everyone = np.arange(ranks)
    match pattern:
        case "pair":
            src, dst = everyone[:1], everyone[-1:]
        case "incast":
            src, dst = everyone[receivers:], everyone[receivers:] % receivers
        case "permutation":
            # One random cycle, so that nobody sends to itself.
            cycle = np.random.default_rng(seed).permutation(ranks)
            src, dst = everyone, np.roll(cycle, -1)[np.argsort(cycle)]
        case _:
            src, dst = np.nonzero(~np.eye(ranks, dtype=bool))
    sizes, zeros = (np.broadcast_to(np.int64(value), len(src)) for value in (size_bytes, 0))
    return Flows(src, dst, sizes, zeros, zeros)
