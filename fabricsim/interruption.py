"""Ctrl-C: putting it off to a safe moment, and carrying out what was finished."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the `result` so far."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


@contextmanager
def on_first_ctrl_c(respond: Callable[[], object]) -> Iterator[None]:
    """The first Ctrl-C calls `respond`, and a second interrupts as usual. A program's own handler is left alone."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        respond()

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@contextmanager
def partial_result(change: Callable[[Any], Any]) -> Iterator[None]:
    """Passes the result so far through `change` on its way out."""
    try:
        yield
    except Interrupted as stop:
        stop.result = change(stop.result)
        raise
