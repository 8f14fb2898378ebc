"""What an operation on one group takes and sends when it has the fabric to itself."""

from typing import NamedTuple

from fabricsim.collectives.choice import Choice
from fabricsim.network.fast.tables import SamplePoint
from fabricsim.topology.plane import Floats, Ints

# The share of an operation's time on the wire that may be wrong where queues, or links unlike the rest, decide it.
UNCERTAIN_SHARE = 0.4


class Profile(NamedTuple):
    """Times broadcast to [draws, repeats, members], from after the launch. Totals are of each draw's mean repeat."""

    choice: Choice
    # The one that is most like it.
    point: SamplePoint
    # Until the last has finished, with all members arriving together.
    time_ps: Floats
    # As in a Timing. Ports count on the network that is busier.
    after_ps: Floats
    ports_ps: tuple[Ints, Ints] | None
    counts: Floats
    # [draws, bytes or frames, link groups]
    loads: Floats
    uncertain_ps: Floats
