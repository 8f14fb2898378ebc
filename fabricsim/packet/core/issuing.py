"""When a kernel's stores or loads reach their port: evenly over the message's time, to all its peers and ports at once.

Left out: bursts within that time, such as a token's stores coming together.
"""

from fabricsim.packet.core.framing import ceil_div, round_up
from fabricsim.packet.core.state import Core, Fabric, Message

# Its multiples spread evenly between 0 and 1.
GOLDEN = 0.6180339887498949
# A long piece is issued in at least this many grains, so that the last one adds little to its time.
GRAINS = 64


def plan_issue(core: Core, fabric: Fabric, message: Message, number: int, link: int) -> None:
    left_ps = message.start_ps + fabric.endpoint_ps + message.issue_ps - core.now_ps
    unit_bytes = fabric.format.command_data_bytes
    size_bytes = round_up(core.pieces[number].left_bytes, unit_bytes)
    if left_ps <= 0 or size_bytes == 0:
        return
    issue = core.issues[number]
    issue.grain_bytes = max(1, min(size_bytes // GRAINS, fabric.grain_bytes) // unit_bytes) * unit_bytes
    issue.interval_ps = max(1, int(left_ps * (issue.grain_bytes / size_bytes) + 0.5))
    # Pieces are out of step with each other, or every port would get all its stores in one instant.
    lead = (message.src + message.dst + link // fabric.plane_links) * GOLDEN % 1
    issue.end_ps = core.now_ps + left_ps - int(lead * issue.interval_ps)


def issued_bytes(core: Core, number: int, unit_bytes: int) -> int:
    """How much of the piece waits at the port now."""
    left_bytes = core.pieces[number].left_bytes
    if not core.timed or core.issues[number].interval_ps == 0 or core.issues[number].end_ps <= core.now_ps:
        return left_bytes
    issue = core.issues[number]
    to_come_bytes = ceil_div(issue.end_ps - core.now_ps, issue.interval_ps) * issue.grain_bytes
    return max(0, round_up(left_bytes, unit_bytes) - to_come_bytes)


def issued_ps(core: Core, number: int, unit_bytes: int, commands: int) -> int:
    """When this many of the piece's commands will have come."""
    issue = core.issues[number]
    if issue.interval_ps == 0:
        return issue.end_ps
    after_bytes = max(0, round_up(core.pieces[number].left_bytes, unit_bytes) - commands * unit_bytes)
    return issue.end_ps - after_bytes // issue.grain_bytes * issue.interval_ps
