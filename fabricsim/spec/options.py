"""How a scenario is run, as opposed to what it is."""

from dataclasses import dataclass
from numbers import Integral

from fabricsim.spec.errors import InputError, suggest

FIDELITIES = ("fast", "packet")


@dataclass(frozen=True)
class RunOptions:
    # None: the default for the kind of workload.
    fidelity: str | None = None
    seed: int = 0
    audit: bool = False
    # Keeps `fast` to its tables, so that they can be checked on runs that it would send through the packet core.
    tables_only: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.fidelity, str):
            object.__setattr__(self, "fidelity", self.fidelity.lower())
        if self.fidelity not in (None, *FIDELITIES):
            raise InputError(f"--fidelity: '{self.fidelity}' is not a choice; {suggest(self.fidelity, FIDELITIES)}")
        if not isinstance(self.seed, Integral) or not 0 <= int(self.seed) < 2**63:
            raise InputError(f"--seed: {self.seed!r} is out of range; give a whole number from 0 up")
        # One of NumPy's integers could not be written as JSON.
        object.__setattr__(self, "seed", int(self.seed))
