"""The ways a run ends badly. The command line shows none as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, option or argument is wrong. The message says where and how to fix it. Exit status 2."""


class SimulationError(RuntimeError):
    """The simulated system stalled or failed. The message says who waits for what. Exit status 3."""


class InstallationError(RuntimeError):
    """This machine cannot compile or load the packet core. The message gives the way out. Exit status 1."""


class PastTheClock(InputError, SimulationError):
    """A limit on inputs that shows only as they run. Exit status 2."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The fix for a name that is not among `choices`: the nearest one, or else all of them."""
    names = list(choices)
    close = get_close_matches(str(word).lower(), names, n=1)
    if close:
        return f"did you mean '{close[0]}'?"
    return "use one of: " + ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
