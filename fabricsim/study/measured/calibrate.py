"""A library profile fitted to a user's own measurements, as a file."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from fabricsim.files.ownership import sealed
from fabricsim.files.writing import write_output
from fabricsim.results.validation import Score, Validation
from fabricsim.spec.base import file_key, validate
from fabricsim.spec.describe import format_value
from fabricsim.spec.errors import InputError
from fabricsim.spec.library import Library, Protocol
from fabricsim.spec.options import RunOptions
from fabricsim.spec.resolve import FORMAT, resolve
from fabricsim.spec.stand_ins import library_accelerator
from fabricsim.spec.units import format_bytes, format_time
from fabricsim.study.measured import score
from fabricsim.study.measured.cases import Cases
from fabricsim.study.measured.fit import FittedValue, fit, fitted_values_of
from fabricsim.study.measured.identity import doubts


def spell(attribute: str, value: Any) -> Any:
    """A value as a file spells it, to the three digits that a fit can know."""
    if attribute.endswith("_Bps"):
        return f"{format_bytes(float(f'{value:.3g}'))}/s"
    if attribute.endswith("_ps"):
        return format_time(float(f"{value:.3g}"))
    if attribute == "buffer_bytes":
        return format_bytes(float(f"{value:.3g}"))
    if attribute.endswith("_bytes"):
        return format_value(attribute, value)
    return float(f"{value:.3g}") if isinstance(value, float) else list(value) if isinstance(value, tuple) else value


def _document(library: Library, fitted: list[FittedValue], source: str) -> dict[str, Any]:
    """Whole rather than extending a preset, so that it gives the same times whatever becomes of that."""
    protocols = {
        name: {
            file_key(key): spell(key, value) for key, value in protocol if value != Protocol.model_fields[key].default
        }
        for name, protocol in library.protocols.items()
    }
    sources = dict.fromkeys(["launch", "protocols"], f"assumed: as in {library.name}")
    sources |= {f"protocols.{each.protocol}.{file_key(each.attribute)}": source for each in fitted}
    return {"format": FORMAT, "launch": format_time(library.launch_ps), "protocols": protocols, "sources": sources}


def _only(values: Collection[str], what: str, option: str) -> None:
    if len(values) > 1:
        raise InputError(f"these files hold several {what} ({', '.join(values)}); give those of one, or {option}")


def calibrate(cases: Cases, output: Path, options: RunOptions) -> Validation:
    """Fits the values that the measurements bear on, writes the profile, and scores what it wrote."""
    _only({case.library.name: 0 for case in cases.found}, "libraries", "--library")
    _only({case.system.topology.accelerator.name: 0 for case in cases.found}, "kinds of GPU", "--topology")
    start = cases.found[0].library.on(
        library_accelerator(cases.found[0].library, cases.found[0].system.topology.accelerator)
    )
    parameters = fitted_values_of(start, start.protocols)
    if not parameters:
        raise InputError(f"--library: {start.name} has no values to fit; start from one that has, such as nccl")
    predictions = score.predict(cases.found, options)
    if doubted := doubts(cases, predictions):
        raise InputError(f"nothing is fitted to a system that is not known. {doubted[0]}")
    before = Score.of(predictions)
    best = fit(cases.found, start, parameters, lambda tried: [row.predicted_s for row in score.predict(tried, options)])
    values = {each: [spell(each.attribute, each.of(library)) for library in (start, best)] for each in parameters}
    moved = [each for each, (old, new) in values.items() if old != new]

    document = _document(best, moved, f"fitted: to {before.rows} measurements on {cases.found[0].system.topology.name}")
    heading = (
        f"# {start.name}, calibrated. Use it with --library, or in a topology as `libraries: {{{start.name}: FILE}}`.\n"
    )
    body = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=120)
    write_output(output, sealed(heading + body), "library")
    written = validate(Library, resolve("library", output))
    after = score.validate(replace(cases, found=[replace(case, library=written) for case in cases.found]), (), options)
    changes = {f"{each.protocol}.{file_key(each.attribute)}": values[each] for each in moved}
    return replace(after, fitted={"file": str(output), "values": changes, "median_error_before": before.median})
