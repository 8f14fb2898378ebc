"""What a group of GPUs does together, as a small hashable value."""

from dataclasses import dataclass

from fabricsim.spec.algorithm import RequestedAlgorithm


@dataclass(frozen=True)
class ExpertRouting:
    """Enough to draw the same routing again: `tokens` on each rank, each to `top_k` of `experts`."""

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
    # The router's draw, in place of `skew`: each rank's tokens, of which `tokens` is the most, and its experts' rows.
    rank_tokens: tuple[int, ...] = ()
    rank_rows: tuple[int, ...] = ()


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
    # A `send_recv` that takes the scale-out network even inside a scale-up domain.
    scale_out: bool = False

    def __hash__(self) -> int:
        """Of a few fields, since every step looks its operations up and a group may be large."""
        gpus, routing = self.gpus, self.routing
        return hash((self.name, gpus[:1], gpus[-1:], self.size_bytes, routing, self.bytes_between))

    @property
    def rough_bytes(self) -> float:
        """About what all its members send together."""
        if self.bytes_between is not None:
            return sum(map(sum, self.bytes_between))
        if routing := self.routing:
            return self.size_bytes * routing.top_k * (sum(routing.rank_tokens) or routing.tokens * len(self.gpus))
        return self.size_bytes * len(self.gpus) * {"all_reduce": 2, "send_recv": 0.5}.get(self.name, 1)
