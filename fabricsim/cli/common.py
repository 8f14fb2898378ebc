"""Options that commands share, and how a result leaves the program."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricsim.spec.errors import InputError

if TYPE_CHECKING:
    from fabricsim.api.views import View

TopologyArgument = Annotated[str, typer.Argument(help="A topology preset or file.")]
WorkloadArgument = Annotated[str, typer.Argument(help="A workload preset or file.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of either file. Repeatable.")
]
FidelityOption = Annotated[
    str | None, typer.Option(metavar="fast|packet", help="Reuse cached packet runs (default), or follow every packet.")
]
AuditOption = Annotated[bool, typer.Option("--audit", help="Check a fast run's steps and operations in packets.")]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same output.")]
OutOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Write an HTML report, JSON and CSV here.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def parse_settings(settings: list[str] | None, option: str = "--set") -> dict[str, str]:
    values: dict[str, str] = {}
    for setting in settings or []:
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not (key and equals and value):
            raise InputError(f"{option} {setting}: write KEY=VALUE, as in {option} fabric.switch.latency=400ns")
        values.pop(key, None)
        values[key] = value
    return values


def deliver(work: Callable[[], "View"], out: Path | None, as_json: bool) -> None:
    """Check that `out` can be written, do the work, and print and save its result."""
    from fabricsim.files.writing import check_writable
    from fabricsim.report import files

    if out:
        check_writable(out)
    view = work()
    try:
        print(files.as_json(view.to_dict()) if as_json else repr(view))
    finally:
        # A reader that stops early, as `head` does, must not cost the saved result.
        if out:
            print(f"report: {view.save(out)}", file=sys.stderr)
