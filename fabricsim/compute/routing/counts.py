"""Reads `expert_load`: the tokens that an engine counted for each expert of each layer."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fabricsim.files.columns import Account, Titles, plain_title, some
from fabricsim.files.csv_files import CsvFile, read_csv
from fabricsim.files.json_files import read_json
from fabricsim.files.text import read_text
from fabricsim.spec.errors import InputError

Counts = NDArray[np.float64]

MAX_BYTES, MAX_COUNTS = 256 * 2**20, 2**24

_EXPERT_TITLE = re.compile(r"(?:e|expert)?(\d{1,6})")
_LAYER_TITLES = ("layer", "layerid", "layeridx", "layerindex")
# Of a table with a row for each expert of each layer.
_TITLES = dict.fromkeys(("expert", "expertid", "expertidx", "expertindex", "logicalexpertid"), "expert")
_TITLES |= dict.fromkeys(("count", "counts", "tokens", "numtokens", "tokencount", "load"), "count") | {"layer": "layer"}
_JSON_EXPECTED = "SGLang's record, with `logical_count`, or a CSV file of `layer,e0,e1,...`"


def _column_of(title: str) -> str | None:
    plain = plain_title(title)
    if match := _EXPERT_TITLE.fullmatch(plain):
        return f"e{int(match[1])}"
    return "layer" if plain in _LAYER_TITLES else None


def _wrong_width(label: str, found: int, experts: int) -> InputError:
    return InputError(
        f"{label}: has counts for {found} experts, and the model has {experts}; "
        "give this model's counts, by expert and not by slot"
    )


def _by_column(table: CsvFile, experts: int) -> Counts:
    """A row for each layer, and a column for each expert."""
    columns, place = [f"e{expert}" for expert in range(experts)], f"{table.label}:{table.lines[0]}"
    if not (found := sum(column not in _TITLES.values() for column in table.cells)):
        raise InputError(
            f"{place}: no counts; name the columns 'layer,e0,e1,...' or 'layer,expert,count', or {table.advice}"
        )
    if found != experts:
        raise _wrong_width(place, found, experts)
    if missing := [column for column in columns if column not in table.titles]:
        raise InputError(f"{place}: no column '{missing[0]}'; number the experts 0 to {experts - 1}")
    return np.transpose([table.numbers(column) for column in columns])


def _from_csv(path: Path, text: str, experts: int, columns: Mapping[str, str], account: Account) -> Counts:
    titles = Titles(
        _column_of, lambda title: _TITLES.get(plain_title(title)), columns, "--set expert_load_columns.{}={}"
    )
    table = read_csv(str(path), text, ("layer",), titles)
    if not table.lines:
        raise InputError(f"{path}: has a header and no rows; add a row of counts for each layer")
    layers, layer_of_row = np.unique(table.counts("layer"), return_inverse=True)
    if len(layers) * experts > MAX_COUNTS:
        raise InputError(f"{path}: {len(layers):,} layers pass the limit of {MAX_COUNTS:,} counts; check that column")
    counts, each = (
        np.zeros((len(layers), experts)),
        [column for column in table.cells if column not in _TITLES.values()],
    )
    if not each and {"expert", "count"} <= table.cells.keys():
        if max(expert_of_row := table.counts("expert")) >= experts:
            raise _wrong_width(str(path), max(expert_of_row) + 1, experts)
        np.add.at(counts, (layer_of_row, np.array(expert_of_row)), table.numbers("count"))
        account.add(table.account())
        distinct = len(set(zip(layer_of_row.tolist(), expert_of_row, strict=True)))
        if distinct < counts.size:
            account.warnings.append(
                f"{path}: lists {distinct:,} of its layers' {counts.size:,} experts; the rest get 0"
            )
    else:
        np.add.at(counts, layer_of_row, _by_column(table, experts))
        account.warnings += table.account(ignored=("expert", "count")).warnings
        span = f"{table.title('e0')} to {table.title(f'e{experts - 1}')}"
        account.notes.append(
            f"{path.name}: {len(table.lines):,} rows; {table.title('layer')} as layer, {span} as experts"
        )
        distinct = len(layers)
    if len(layer_of_row) > distinct:
        account.warnings.append(
            f"{path}: has {len(layer_of_row):,} rows for {len(layers)} layers, so each layer's rows were added up. "
            "If they are separate recordings, their sum is more even than they are; keep the rows of one"
        )
    return counts


def _from_json(path: Path, experts: int, account: Account) -> Counts:
    record = read_json(path, MAX_BYTES, _JSON_EXPECTED)
    if "logical_count" not in record:
        raise InputError(f"{path}: logical_count: missing; give {_JSON_EXPECTED}")
    label = f"{path}: logical_count"
    try:
        counts = np.array(record["logical_count"])
    except ValueError:
        raise InputError(f"{label}: its lists differ in length; give every layer {experts} counts") from None
    if counts.ndim not in (2, 3) or counts.dtype.kind not in "iuf":
        raise InputError(f"{label}: must be lists of numbers, as [layers][experts] or [steps][layers][experts]")
    if counts.shape[-1] != experts:
        raise _wrong_width(label, counts.shape[-1], experts)
    if counts.min() < 0:
        place = "".join(f"[{index}]" for index in np.argwhere(counts < 0)[0])
        raise InputError(f"{label}{place}: is negative; give a count from 0 up")
    shape = " by ".join(
        f"{size:,} {name}"
        for size, name in zip(counts.shape, ("steps", "layers", "experts")[-counts.ndim :], strict=True)
    )
    others = some(key for key in record if key != "logical_count") or "none"
    account.notes.append(f"{path.name}: logical_count as {shape}; not used: {others}")
    return np.asarray(counts.reshape(-1, *counts.shape[-2:]).sum(axis=0, dtype=np.float64))


def _fit_to_layers(path: Path, counts: Counts, layers: int, warnings: list[str]) -> Counts:
    # Engines record zeros for dense layers.
    counts = counts[counts.any(axis=1)]
    if not len(counts):
        raise InputError(f"{path}: every count is 0; record while the engine serves requests")
    found = f"{path}: has counts for {len(counts)} layers of experts, and the model has {layers}"
    if len(counts) < layers:
        warnings.append(f"{found}; each was repeated over its share of the depth")
        return counts[np.arange(layers) * len(counts) // layers]
    if len(counts) > layers:
        warnings.append(f"{found}; the first {layers} were used")
    return counts[:layers]


def read_counts(
    path: Path, layers: int, experts: int, top_k: int, columns: Mapping[str, str] | None = None
) -> tuple[Counts, Account]:
    """[layers, experts], and a warning for each liberty taken with the file."""
    account = Account()
    if path.suffix in (".pt", ".safetensors"):
        raise InputError(f"{path}: tensor files are not read; save the counts as JSON, as docs/experts.md shows")
    text = read_text(path, MAX_BYTES)
    is_json = ".json" in path.suffixes or re.match(r"\s*(\{|\[\s*[\[{])", text)
    counts = _from_json(path, experts, account) if is_json else _from_csv(path, text, experts, columns or {}, account)
    if is_json and columns:
        account.warnings.append(f"{path.name}: is not a table, so expert_load_columns is not used")
    counts = _fit_to_layers(path, counts, layers, account.warnings)
    if counts.max() > 2**63:
        raise InputError(f"{path}: {counts.max():g} is too large to be a count of tokens; check the file")
    counts = counts / counts.max(axis=1, keepdims=True)
    # Rounded shares may be a little over.
    if counts.sum(axis=1).min() < 0.99 * top_k:
        account.warnings.append(
            f"{path}: an expert has over 1/{top_k} of a layer's count, which top-{top_k} routing cannot give; "
            "it gets every token, and the rest goes to the others. Check that the counts are of this model"
        )
    return counts, account
