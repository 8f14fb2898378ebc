"""Saying who waits for what when a run cannot finish."""

import numpy as np

from fabricsim.packet.core import state
from fabricsim.packet.hardware import Hardware
from fabricsim.packet.memory import Memory
from fabricsim.spec.units import format_bytes, format_time
from fabricsim.topology.plane import Ints

_SHOWN = 4


def _some(lines: list[str], total: int) -> list[str]:
    return [*lines, f"... and {total - len(lines):,} more"] if total > len(lines) else lines


def _end(gpu: int) -> str:
    return f"GPU {gpu}" if gpu >= 0 else "a switch"


def _cut_off(hardware: Hardware, memory: Memory) -> str:
    """Name the end that has lost its links, where it is only one."""
    message = memory.core.messages[memory.core.pieces[memory.core.parked.head].message]
    network = hardware.wiring.networks[message.fabric]
    up = memory["links"]["down"][network.links].reshape(network.planes, -1) == 0
    for gpu in (message.dst, message.src):
        if gpu >= 0 and not up[:, network.plane.tail == gpu].any():
            return f"GPU {gpu} (gpu{gpu}) is cut off: all its links are down"
    if message.link >= 0:
        link = hardware.wiring.link_name(message.link)
        return f"an in-switch tree lost link {link}, and no other plane has it up; choose another algorithm"
    return f"GPU {message.dst} (gpu{message.dst}) is cut off from GPU {message.src}: no path is left"


def _cause(hardware: Hardware, memory: Memory) -> str:
    core, wiring = memory.core, hardware.wiring
    if core.status == state.DATA_LOST:
        network = wiring.locate(core.culprit)[0].name
        fix = f"set {network}.transport to go-back-n or selective"
        if core.stats[core.culprit].drops:
            what, fix = "overflowed the buffer at the end of", f"{fix}, or use flow control"
        else:
            what = "was lost on"
            if core.fabrics[core.links[core.culprit].fabric].link_retry:
                fix += f"; link retry gave up, after {network}.link_retry.max_replays or when routes left the link"
            elif not core.links[core.culprit].down:
                fix += ", or turn on link_retry"
        return f"a packet {what} link {wiring.link_name(core.culprit)} and nothing resends it; {fix}"
    if core.status == state.GAVE_UP:
        connection = core.connections[core.culprit]
        losses = memory["stats"]["lost_frames"] + memory["stats"]["drops"]
        blame = "no packet was lost, so raise transport.timeout"
        if losses.any():
            blame = f"most losses are on link {wiring.link_name(int(losses.argmax()))}"
        ends = f"{_end(connection.src)} gave up on {_end(connection.dst)}"
        return f"{ends} after {connection.retries} retries in a row; {blame}"
    return _cut_off(hardware, memory) if core.parked.head else "nothing can move"


def name_stall(hardware: Hardware, memory: Memory) -> str:
    return f"the fabric stalled at {format_time(memory.core.now_ps)}: {_cause(hardware, memory)}"


def describe_stall(hardware: Hardware, memory: Memory, unfinished: Ints) -> str:
    """`unfinished` are the messages that have started and not arrived."""
    lines = [name_stall(hardware, memory)]
    waits = [
        f"{_end(message['dst'])} waits for {format_bytes(message['left_bytes'])} from {_end(message['src'])}"
        for message in memory["messages"][unfinished[:_SHOWN]]
    ]
    lines += _some(waits, len(unfinished))
    down = np.flatnonzero(memory["links"]["down"])
    lines += _some([f"link {hardware.wiring.link_name(link)} is down" for link in down[:_SHOWN]], len(down))
    if memory.core.status == state.DRAINED:
        blocked = np.flatnonzero(memory["vcs"]["blocked"]) >> hardware.vc_shift
        names = [hardware.wiring.link_name(link) for link in blocked[:_SHOWN]]
        lines += _some([f"link {name} waits for buffer at its far end" for name in names], len(blocked))
    return "\n  ".join(lines)
