"""What every fidelity offers. A network knows operations, never steps. SimPy's clock is integer picoseconds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import simpy

from fabricsim.collectives.operation import Operation
from fabricsim.network.flows import FlowSet, Load
from fabricsim.packet.hardware import Hardware
from fabricsim.results.result import Columns, NetworkTotals
from fabricsim.spec.errors import SimulationError
from fabricsim.spec.library import Library
from fabricsim.spec.topology import Topology
from fabricsim.topology.plane import Floats, Ints

# Is told the GPUs of an operation whose data is lost for good, and why.
OnLoss = Callable[[tuple[int, ...], str], None]


class Usage(NamedTuple):
    """What a caller knows of how an operation is used. Only the fast fidelity needs it."""

    # True if it is worth a packet run of its own; False if it comes in many sizes, which are interpolated.
    exact: bool = True
    # How long its GPUs are usually silent after it, or None for good. Their next packets reveal a tail loss.
    silence_ps: int | None = None


class Series(NamedTuple):
    """Like operations, side by side on disjoint groups and `repeats` times over, in each of several draws."""

    operations: tuple[Operation, ...]
    repeats: int
    usage: Usage
    # For each draw, a number that decides its link errors.
    chances: Ints
    # For experts: each member's tokens, and its rows as [draws, repeats, groups, members].
    tokens: Ints | None = None
    rows: Ints | None = None
    # Whether the last repeat is followed by nothing like it, which would reveal its tail losses.
    ends_in_silence: bool = False


class Call(Protocol):
    """One run of an operation."""

    @property
    def algorithm(self) -> str: ...

    @property
    def library_ps(self) -> int:
        """A member's time in software rather than on the wire. It is final once every member has finished."""

    def arrive(self, member: int) -> simpy.Event:
        """The member at this place in the group joins now. The event fires when it has finished."""

    def watch(self, on_loss: OnLoss) -> None:
        """If its data is lost for good, it never finishes and `on_loss` is told. Unwatched, that ends the run."""

    def cancel(self) -> None:
        """No more members will come, and nobody waits for it any longer."""


class Timing(Protocol):
    """A Series alone on the fabric, as the inputs of `loops/finish.py`.

    Times are contiguous, and broadcast to [draws, repeats, groups, members].
    """

    @property
    def algorithms(self) -> list[str]:
        """Of each group."""

    @property
    def after_ps(self) -> Ints:
        """From the last arrival; for uneven traffic, from when the member's data would have passed at line rate."""

    @property
    def floor_ps(self) -> Ints:
        """Of each group, from the last arrival: the launch, the copies and the tail."""

    @property
    def library_ps(self) -> Ints:
        """Of each group."""

    @property
    def ports_ps(self) -> tuple[Ints, Ints] | None:
        """Of uneven traffic: what every member sends, and receives, at line rate."""

    @property
    def frame_errors(self) -> Floats:
        """In each draw."""


class FatalDraw(SimulationError):
    """From `Network.timing`: in this draw a link loses data that nothing resends. `timing` holds for those before."""

    def __init__(self, message: str, draw: int = 0, timing: Timing | None = None) -> None:
        super().__init__(message)
        self.draw, self.timing = draw, timing

    def __reduce__(self) -> tuple[type[SimulationError], tuple[Any, ...]]:
        return SimulationError, self.args


# The length of the first draw, if its Series had these Timings.
LengthWith = Callable[[Sequence[Timing]], int]


class Occupancy(Protocol):
    """The draws of some Timings, played one after another on the links that they use."""

    @property
    def done(self) -> simpy.Event: ...

    @property
    def ends_ps(self) -> Ints:
        """Once done: when each draw that was played ended, from the start."""

    def stop(self, more: int = 0) -> None:
        """Make the draw under way the last, or so many `more` after it."""


class Network(Protocol):
    fidelity: str

    @property
    def hardware(self) -> Hardware: ...

    @property
    def frame_errors(self) -> float:
        """So far."""

    def open(self, operation: Operation, usage: Usage) -> Call: ...

    def timing(self, series: Series) -> Timing | None:
        """On the fabric as it is now. None where no arithmetic can tell."""

    def occupy(self, timings: Sequence[Timing], ends_ps: Ints, length_with: LengthWith) -> Occupancy | None:
        """Play as many of the draws as no fault disturbs; None if that is not even the first.

        Alone they would end at `ends_ps` from now. `length_with` tells how much of a delay shows in a draw.
        """

    def finish(self, time_ps: int, busy_ps: int | Ints) -> tuple[NetworkTotals, dict[str, Columns], list[str]]:
        """Totals, tables and warnings of a run in which each GPU worked for `busy_ps`. Raises if the fabric stalled."""

    def sections(self) -> dict[str, Any]:
        """What the fidelity adds to the run's JSON. Call after `finish`."""


class SharedNetwork(Network, Protocol):
    """What a mix needs besides."""

    @property
    def payload_bytes(self) -> int:
        """So far, of this job alone."""

    def for_job(self, library: Library, traffic_class: str | None, job: int) -> "SharedNetwork":
        """The same fabric, as a job with this library sees it. Its operations take the class, if one is given.

        Jobs that share GPUs have different numbers, which gives each its own connections.
        """

    def send(self, flows: FlowSet) -> simpy.Event:
        """Their starts count from now. The event gives their Delivery."""

    def offer(self, load: Load, duration_ps: float, until: simpy.Event) -> simpy.Event:
        """Flows start from now, for that long or until the event. Gives their Delivery."""


def class_of(operation: Operation, job_class: str | None, topology: Topology) -> str:
    """A job's class stands in for an operation's own, but for that of KV transfers where the topology lists it."""
    own = operation.traffic_class
    keeps_own = own == "kv" and any(own in fabric.classes for fabric in topology.fabrics.values())
    return own if keeps_own or not job_class else job_class


def arrive_together(env: simpy.Environment, call: Call, members: int) -> simpy.Event:
    """The event fires when the last has finished."""
    return env.all_of([call.arrive(member) for member in range(members)])
