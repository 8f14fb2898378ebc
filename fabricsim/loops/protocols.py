"""What a library's protocol adds to an operation's time on the wire. Times are [draws, repeats, groups, members]."""

import numpy as np

from fabricsim.loops.arrays import Floats4, Ints2, Ints4
from fabricsim.loops.finish import latest

# The columns of `choices`, which has a row for each group's Choice.
LAUNCH_PS, FLOOR_PS, TAIL_PS, LIBRARY_PS, ISSUE_PS, MOVING_PS = range(6)
# Of uneven traffic: members send when they come; or to those that have come; or load once all have flagged.
PUSH, HANDSHAKE, PULL = range(3)


def add_protocol(
    choices: Ints2,
    is_paced: int,
    manner: int,
    time_ps: Floats4,
    wire_after_ps: Floats4,
    sending_ps: Ints4,
    receiving_ps: Ints4,
    after_ps: Ints4,
    floor_ps: Ints4,
    library_ps: Ints4,
) -> float:
    """Fills the last three, and after a handshake changes `sending_ps`, which is empty if traffic is even.

    Returns the mean of the first draw's `time_ps`, in the group where that is longest.
    """
    draws, repeats, groups, members = after_ps.shape
    longest_ps = 0.0
    for group in range(groups):
        choice, ends_ps = choices[group], choices[group, LAUNCH_PS] + choices[group, TAIL_PS]
        floor_ps[0, 0, group, 0], total_ps = ends_ps + choice[FLOOR_PS], 0.0
        for draw in range(draws):
            for repeat in range(repeats):
                wire_ps, own_ps = wire_after_ps[draw, repeat, group], after_ps[draw, repeat, group]
                for member in range(members):
                    own_ps[member] = ends_ps + int(np.rint(wire_ps[member if len(wire_ps) > 1 else 0]))
                moving_ps = choice[MOVING_PS]
                if sending_ps.size and (is_paced or manner != PUSH):
                    sent_ps, received_ps = sending_ps[draw, repeat, group], receiving_ps[draw, repeat, group]
                    sender_ps = latest(sent_ps)
                    moving_ps = max(sender_ps, latest(received_ps))
                    # All then wait for the busiest sender. With a handshake, so much is left to the rule for finishes.
                    for member in range(members if manner != PUSH else 0):
                        own_ps[member] += max(received_ps[member], sender_ps) - (
                            moving_ps if manner == HANDSHAKE else 0
                        )
                    for member in range(members if manner == HANDSHAKE else 0):
                        sent_ps[member] = max(sent_ps[member], received_ps[member])
                # Copies that outlast the wire are the library's time, and so are the wire's waits for a pacing kernel.
                copying_ps = max(0.0, choice[FLOOR_PS] - time_ps[draw, repeat, group, 0])
                copying_ps = max(copying_ps, float(choice[ISSUE_PS] - moving_ps)) if is_paced else copying_ps
                library_ps[draw, repeat, group, 0] = choice[LIBRARY_PS] + int(np.rint(copying_ps))
                total_ps += 0.0 if draw else time_ps[draw, repeat, group, 0]
        longest_ps = max(longest_ps, total_ps / repeats)
    return longest_ps
