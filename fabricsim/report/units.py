"""The unit in which a table or figure shows a metric."""

import math
from dataclasses import dataclass

from fabricsim.results.metrics import is_time

_SPELLINGS = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "gpu": "GPU", "kv": "KV"}


def time_unit(time_s: float, least: float = 10) -> tuple[str, float]:
    """The largest unit of which `time_s` is at least `least`, and how many of it make a second."""
    return next(((name, scale) for name, scale in (("s", 1.0), ("ms", 1e3)) if time_s * scale >= least), ("us", 1e6))


@dataclass(frozen=True)
class Unit:
    # The metric in words, with its unit.
    title: str
    scale: float
    decimals: int

    def text(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None else f"{value * self.scale:{sign}z,.{self.decimals}f}"


def unit_of(metric: str, typical: float) -> Unit:
    """The unit that shows `typical` to four digits."""
    words, scale = metric.removeprefix("serving.").replace(".", "_").split("_"), 1.0
    if is_time(metric):
        name, scale = ("ms", 1e3) if 1e-3 <= typical < 10 else time_unit(typical)
        words = [word for word in words if word != "s"] + [f"({name})"]
    title = " ".join(_SPELLINGS.get(word, word) for word in words).replace(" per s", "/s").replace("/s per ", "/s/")
    decimals = 3 - math.floor(math.log10(abs(typical * scale) or 1))
    return Unit(title, scale, 0 if isinstance(typical, int) else min(9, max(0, decimals)))
