"""`convert`."""

from pathlib import Path
from typing import Annotated

import typer

from fabricsim.cli.common import JsonOption, emit


def convert(
    file: Annotated[Path, typer.Argument(help="A topology of SimAI, ASTRA-sim or htsim.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: print it.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Convert another simulator's topology to our YAML, and say what was assumed."""
    from fabricsim.api import conversion
    from fabricsim.report import files

    found = conversion.convert(file, output)
    emit(files.as_json(found.to_dict()) if as_json else repr(found))


COMMANDS = {"convert": convert}
