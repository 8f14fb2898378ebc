"""Options that commands share, and how a result leaves the program."""

import os
import sys
from collections.abc import Callable, Sequence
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
JobsOption = Annotated[int | None, typer.Option(metavar="N", help="Cores to use. Default: every core.")]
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


def deliver(
    work: Callable[[], "View"],
    out: Path | None,
    as_json: bool,
    tables: Sequence[str] = (),
    files: Callable[[], list[str]] = list,
) -> None:
    """Check that `out` has room for the `tables` and other `files`, do the work, and print and save its result."""
    from fabricsim.api.views import View
    from fabricsim.cli.saving import table_files
    from fabricsim.files.held import never_reading
    from fabricsim.files.paths import home_expanded
    from fabricsim.files.writing import check_writable
    from fabricsim.report.folder import check_names, owned_files

    owned = []
    if out := out and home_expanded(out):
        check_writable(out)
        check_names(out, table_files(*tables) + files(), owned := owned_files(out))
    try:
        with never_reading(owned):
            view = work()
    except KeyboardInterrupt as stop:
        if isinstance(so_far := getattr(stop, "result", None), View):
            print("interrupted: the results so far follow, marked partial", file=sys.stderr)
            _print_and_save(so_far, out, as_json)
        else:
            print("interrupted before there was a result", file=sys.stderr)
        raise typer.Exit(130) from None
    _print_and_save(view, out, as_json)


def _print_and_save(view: "View", out: Path | None, as_json: bool) -> None:
    from fabricsim.report import files

    try:
        emit(files.as_json(view.to_dict()) if as_json else repr(view))
    finally:
        # A reader that stops early, as `head` does, must not cost the saved result.
        if out:
            print(f"report: {view.save(out)}", file=sys.stderr)


def emit(text: str) -> None:
    """Print, and fail with a message where standard output is a full disk."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python would try again to write what is left as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise InputError(f"standard output: cannot be written ({error.strerror}); send it elsewhere") from None
