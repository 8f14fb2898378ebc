"""`schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def schema(
    kind: Annotated[str | None, typer.Argument(help="topology, workload or a part; default: the first two.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: print it.")] = None,
) -> None:
    """Write the JSON Schema that gives an editor completion and checks for YAML files."""
    from fabricsim.files.writing import write_atomically
    from fabricsim.spec.schema import json_schema

    text = json.dumps(json_schema(kind), indent=1)
    if output:
        write_atomically(output, text + "\n")
    else:
        print(text)


COMMANDS = {"schema": schema}
