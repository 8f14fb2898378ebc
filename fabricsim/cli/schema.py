"""`schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fabricsim.cli.common import emit


def schema(
    kind: Annotated[str | None, typer.Argument(help="topology, workload or a part; default: the first two.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: print it.")] = None,
) -> None:
    """Write the JSON Schema that gives an editor completion and checks for YAML files."""
    from fabricsim.files.writing import write_output
    from fabricsim.spec.schema import json_schema

    text = json.dumps(json_schema(kind), indent=1)
    if output:
        write_output(output, text + "\n", "schema")
    else:
        emit(text)


COMMANDS = {"schema": schema}
