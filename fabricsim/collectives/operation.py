"""What a group of GPUs does together, as a small hashable value."""

from dataclasses import dataclass

from fabricsim.spec.algorithm import RequestedAlgorithm


@dataclass(frozen=True)
class ExpertRouting:
    """Enough to draw the same routing again: `tokens` per rank, each to `top_k` of `experts`."""

    tokens: int
    top_k: int
    experts: int
    # Standard deviation of the logarithm of expert popularity.
    skew: float = 0.0
    seed: int = 0
    # No chance at all: a token goes to as many different ranks as it can, and every rank gets the same.
    balanced: bool = False
    # A token's experts lie in at most `top_groups` of `groups` equal groups.
    groups: int = 1
    top_groups: int = 1
    # When above `tokens`, the first rank has this many and the others fewer, so that the mean stays.
    peak_tokens: int = 0


@dataclass(frozen=True)
class Operation:
    """`name` is one of a library's operations, `barrier`, `scatter`, `gather`, or `shift` (each sends to the next).

    In a `send_recv` the first half of `gpus` send, each to its match in the second half.
    """

    name: str
    gpus: tuple[int, ...]
    # As in nccl-tests; with `routing`, the size of one token.
    size_bytes: int = 0
    algorithm: RequestedAlgorithm = "auto"
    root: int = 0
    routing: ExpertRouting | None = None
    # Uneven traffic that was recorded: a row per sender, a column per receiver.
    bytes_between: tuple[tuple[int, ...], ...] | None = None
    traffic_class: str = "collective"
