"""What was run, as a part of a title and as a table."""

import json
from textwrap import shorten
from typing import Any

from fabricsim.report.tables import Table
from fabricsim.results.inputs import Inputs

_TITLE_CHARACTERS, _CELL_CHARACTERS, _MOST_FILES = 120, 240, 8


def _text(value: Any) -> str:
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return ", ".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _settings(inputs: Inputs) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in inputs.get("set", {}).items()]


def titled(title: str, inputs: Inputs) -> str:
    """A changed preset must not pass for the preset."""
    if not (settings := _settings(inputs)):
        return title
    if len(text := ", ".join(settings)) > _TITLE_CHARACTERS:
        text = "1 key changed" if len(settings) == 1 else f"{len(settings)} keys changed"
    return f"{title}, with {text}"


def inputs_tables(inputs: Inputs, version: str) -> list[Table]:
    """Long values are cut, and arguments that were left out are not shown. The JSON has them all."""
    if "call" not in inputs:
        return []
    rows = [["call", f"{inputs['call']}, in fabricsim {version}"]]
    for key, value in inputs.items():
        if key == "set":
            rows += [["set", setting] for setting in _settings(inputs)]
        elif key == "accelerators":
            gpus = {name: _text(each) for name, each in value.items()}
            alike = len(set(gpus.values())) == 1
            rows += [["GPU", text] for text in {gpu if alike else f"{gpu} in {n}": 0 for n, gpu in gpus.items()}]
        elif key == "files":
            files = list(value)
            more = [f"and {len(files) - _MOST_FILES:,} more"] * (len(files) > _MOST_FILES)
            rows += [["file", text] for text in files[:_MOST_FILES] + more]
        elif (
            key != "call"
            and not (key == "topologies" and "topology" in inputs)
            and value not in (None, [], {})
            and value is not False
        ):
            rows.append([key, _text(value)])
    cells = [[key, shorten(text, _CELL_CHARACTERS) if len(text) > _CELL_CHARACTERS else text] for key, text in rows]
    return [Table("What was run", ["input", "value"], cells, numeric=False)]
