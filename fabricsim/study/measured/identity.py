"""Whether a log is of the system that stands for it. A fit to another would book the difference to the library."""

from collections.abc import Sequence
from itertools import islice
from statistics import median

from fabricsim.results.validation import Prediction
from fabricsim.spec import presets
from fabricsim.study.measured.cases import Case, Cases
from fabricsim.study.measured.runs import system_of

# From this size a time is the links'. No library or tuning puts it this many times off, but a missing NVSwitch does.
LARGE_BYTES = 2**24
FAR_OFF = 2.5


def _other_cards(case: Case, preset: str) -> list[str]:
    """Those that the preset does not have. A GH200 and a GB200 have the GPU of an H200 and of a B200."""
    own = case.system.topology.accelerator.name
    return [
        card
        for card in case.series.cards
        if not system_of(card) or not any(chip in card.lower() for chip in (own.split("-")[0], preset.split("-")[-1]))
    ]


def doubts(cases: Cases, predictions: Sequence[Prediction]) -> list[str]:
    """Each with the option that settles it. `predictions` are those of the cases in turn."""
    found, rows = [], iter(predictions)
    is_as_shipped = all(key.startswith("library") for key in cases.overrides or {})
    is_inferred = cases.topology is None and is_as_shipped
    preset = cases.topology if cases.topology in presets.preset_names("topology") and is_as_shipped else None
    for case in cases.found:
        series, name = case.series, case.system.topology.name
        large = [
            row.measured_s / row.predicted_s for row in islice(rows, len(series.points)) if row.bytes >= LARGE_BYTES
        ]
        if series.doubt:
            found.append(f"{series.place}: {series.doubt}")
        elif preset and (others := _other_cards(case, str(preset))):
            problem = f"it ran on {others[0][:60]}, which {name} does not have"
            found.append(f"{series.place}: {problem}; describe the system in a file for --topology, or with --set")
        elif series.cards and large and is_inferred and not 1 / FAR_OFF < (ratio := median(large)) < FAR_OFF:
            problem = f"its large sizes take {ratio:.2g} times as long as on {name}, which only its cards suggest"
            found.append(f"{series.place}: {problem}; name the system with --topology")
    return found
