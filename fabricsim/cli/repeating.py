"""`repeat`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fabricsim.cli.common import FidelityOption, JobsOption, JsonOption, OutOption, SetOption, deliver, parse_settings
from fabricsim.spec.errors import InputError

if TYPE_CHECKING:
    from fabricsim.api.views import View


def repeat(
    result: Annotated[Path, typer.Argument(help="A folder written by --out, or a file of --json output.")],
    force: Annotated[bool, typer.Option("--force", help="Go on though its files have changed.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where a command that writes a file writes it."),
    ] = None,
    settings: SetOption = None,
    fidelity: FidelityOption = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Default: the result's own.")] = None,
    jobs: JobsOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run again what a result records, and say whether it comes out the same."""
    from fabricsim.api import repeating

    given = {"set": parse_settings(settings) or None, "fidelity": fidelity, "seed": seed, "jobs": jobs}
    changes: dict[str, Any] = {key: value for key, value in (given | {"output": output}).items() if value is not None}

    def work() -> "View":
        again: View = repeating.repeat(result, force=force, **changes)
        if out and not hasattr(again, "save"):
            raise InputError("--out: this kind of result has no report; use --json")
        return again

    deliver(work, out, as_json)


COMMANDS = {"repeat": repeat}
