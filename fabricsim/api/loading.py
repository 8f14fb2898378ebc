"""Reading a saved result again."""

from importlib import import_module
from pathlib import Path
from typing import Any

from fabricsim.files.json_files import read_stored
from fabricsim.files.paths import home_expanded, is_file, is_folder
from fabricsim.results.result import FORMAT, Columns
from fabricsim.spec.errors import InputError

MAX_FILE_BYTES = 2**30
MAX_TABLE_CELLS = 2**28

# Each kind of result is known by a key of its JSON: the first of these that it has.
VIEWS = {
    "breakdown_s": "views.Result",
    "runs": "views.Comparison",
    "points": "study_views.Sweep",
    "serving_groups": "serving_score.ServingScore",
    "shares": "study_views.Explanation",
    "probes": "study_views.BreakEven",
    "designs": "study_views.Frontier",
    "inputs": "study_views.Sensitivity",
    "predictions": "validation.Validation",
    "copy_time_s": "traces.ImportedTrace",
    "rows": "collectives.Bandwidth",
}
_EXPECTED = "a folder written by --out or save(), or a file of --json output"


def _read_table(folder: Path, name: str) -> Columns:
    from pyarrow import ArrowException, parquet

    path = folder / f"{name}.parquet"
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{folder / 'tables.json'}: tables: '{name}' lies outside the folder; remove it")
    try:
        file = parquet.ParquetFile(path)
        # A few kilobytes of Parquet can stand for billions of rows.
        if file.metadata.num_rows * file.metadata.num_columns > MAX_TABLE_CELLS:
            raise InputError(f"{path}: passes the limit of {MAX_TABLE_CELLS:,} cells; load result.json alone")
        table = file.read()
    except (OSError, ArrowException) as error:
        raise InputError(f"{path}: cannot be read ({error}); load result.json alone to do without tables") from None
    return {name: table[name].to_numpy() for name in table.column_names}


def load(path: str | Path) -> Any:
    """The result in a folder that `save` or `--out` wrote. A JSON file alone loads too, without its tables."""
    path = home_expanded(path)
    file = path / "result.json" if is_folder(path) else path
    data = read_stored(file, MAX_FILE_BYTES, FORMAT, _EXPECTED)
    home = next((home for key, home in VIEWS.items() if key in data), None)
    if home is None:
        raise InputError(f"{file}: not a fabricsim result; give {_EXPECTED}")
    module, _, name = home.partition(".")
    try:
        view = getattr(import_module(f"fabricsim.api.{module}"), name).from_dict(data)
        if is_file(index := path / "tables.json"):
            names = read_stored(index, MAX_FILE_BYTES, FORMAT, _EXPECTED)["tables"]
            view._restore_tables({name: _read_table(path, name) for name in names})
        # A value of the wrong type should fail here, and not when the result is first shown.
        view._summary()
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{file}: not a whole result ({type(error).__name__}: {error}); save it again") from None
    return view
