"""Making and freeing pieces of messages."""

from fabricsim.packet.core.pools import give_back, take
from fabricsim.packet.core.state import PACKED, Core


def message_number(marked: int) -> int:
    """A complemented number marks the packet that opens a write, where that one is longer."""
    return ~marked if marked < 0 else marked


def new_piece(core: Core, message: int, size_bytes: int) -> int:
    number = take(core, core.piece_pool, core.pieces)
    core.pieces[number].message = message
    core.pieces[number].left_bytes = size_bytes
    if core.timed:
        core.issues[number].end_ps = core.now_ps
        core.issues[number].interval_ps = 0
    return number


def drop_piece(core: Core, number: int) -> int:
    """Returns the bytes that it still held."""
    size_bytes = core.pieces[number].left_bytes
    core.pieces[number].left_bytes = 0
    give_back(core.piece_pool, core.pieces, number)
    return size_bytes


def forget_pieces(core: Core, content: int) -> None:
    """Free what a frame held, if it was packed."""
    number = max(0, content - PACKED)
    while number:
        following = core.pieces[number].next
        drop_piece(core, number)
        number = following
