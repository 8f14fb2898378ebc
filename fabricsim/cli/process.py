"""What the command does to its whole process. A program that imports the package gets none of it."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def prepare() -> None:
    # Imports make many objects and little garbage.
    gc.set_threshold(200_000)
    # OpenBLAS's threads spin while numpy loads, and our matrices are too small for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Pydantic would read the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would give a pipe or a file its old code page, which lacks a table's rule and most users' text.
        is_legacy = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
        sys.stdout.reconfigure(encoding="utf-8" if is_legacy else None, errors="replace")


@contextmanager
def quick_exit() -> Iterator[None]:
    """Ends the process without taking every module apart, which is a good part of a short run.

    Threads are still joined, and exit handlers that were registered inside still run. Files that were left open are
    not flushed, so no code of the user's may run inside.
    """
    status: object = None

    def leave() -> None:
        # Python's own exit reports output that cannot be written.
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()
            if isinstance(status, int):
                os._exit(status)

    atexit.register(leave)
    try:
        yield
    except SystemExit as stop:
        status = stop.code
        raise
