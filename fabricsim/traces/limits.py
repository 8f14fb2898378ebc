"""How large a trace may be. A replay's memory follows its ops, and its time its collectives."""

MAX_FILE_BYTES = 2**30
# The most ops in all programs, and the most run over all ranks. Ranks that share a program share its kernels' cost.
MAX_OPS, MAX_STEPS = 10_000_000, 500_000_000
MAX_COMMUNICATION_OPS = 20_000_000


def too_long_to_replay(ops: int, steps: int, communication_ops: int) -> str | None:
    """The limit that a trace of these counts passes, if any."""
    for count, what, limit in (
        (ops, "ops in its programs", MAX_OPS),
        (steps, "ops over all ranks", MAX_STEPS),
        (communication_ops, "collectives and transfers over all ranks", MAX_COMMUNICATION_OPS),
    ):
        if count > limit:
            return f"runs {count:,} {what}, past the limit of {limit:,} for a replay"
    return None
