"""Files of requests, as services, benchmarks and other simulators write them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fabricsim.files.columns import Account, Titles, plain_title, some
from fabricsim.files.csv_files import CsvFile, read_csv
from fabricsim.files.held import held, json_files_in
from fabricsim.files.json_files import json_objects, starts_as_json
from fabricsim.files.paths import is_folder
from fabricsim.files.text import read_text
from fabricsim.runtime.serving.cache import Ints
from fabricsim.runtime.serving.request_blocks import USUAL_BLOCK_TOKENS, Hashes, block_tokens_of, hashes_in
from fabricsim.runtime.serving.request_records import LENGTHS, Record, read_records
from fabricsim.runtime.serving.request_times import arrivals_s, drop_false_times, time_column
from fabricsim.runtime.serving.request_turns import Turns, fill_times, turns_of
from fabricsim.spec.errors import InputError
from fabricsim.spec.serving import MAX_REQUESTS
from fabricsim.spec.strategy import MAX_TOKENS

MAX_FILE_BYTES = 2**30


def _by_title(titles: dict[str, str]) -> dict[str, str]:
    return {title: column for column, words in titles.items() for title in words.split()}


_COLUMNS = _by_title(
    {
        "prompt_tokens": "prompttokens contexttokens numprefilltokens inputlength inputtokens requesttokens isl",
        "output_tokens": "outputtokens generatedtokens numdecodetokens outputlength responsetokens osl"
        " completiontokens",
        "hashes": "hashids",
    }
)
_SECOND_CHOICES = _by_title(
    {
        "prompt_tokens": "in inputtoks inputlen inputlens promptlen promptlength numinputtokens numprompttokens"
        " promptsize",
        "output_tokens": "out outputtoks outputlen outputlens responselength numoutputtokens tokensize",
        "hashes": "hashes blockhashes blockhashids",
        "block_tokens": "blocksize blocktokens",
        "session": "session sessionid conversation conversationid convid",
        "turn_id": "turnid chatid",
        "parent": "parent parentid parentchatid",
        "waits_for": "waitsfor",
    }
)


@dataclass(frozen=True)
class Rows:
    """In order of arrival, and each turn of a conversation after the one before."""

    prompt_tokens: Ints
    output_tokens: Ints
    arrival_s: np.ndarray | None = None
    hashes: Hashes | None = None
    block_tokens: int = USUAL_BLOCK_TOKENS
    turns: Turns | None = None
    # The rate and burstiness of a benchmark that saved no times.
    pace: tuple[float, float] | None = None
    account: Account = field(default_factory=Account)


def _column_of(title: str) -> str | None:
    return time_column(title, clear=True) or _COLUMNS.get(plain_title(title))


def _second_choice(title: str) -> str | None:
    return time_column(title, clear=False) or _SECOND_CHOICES.get(plain_title(title))


def _records(path: Path, text: str) -> Iterator[tuple[Path, int, Record]]:
    return ((path, line, record) for line, record in json_objects(path, text, "give one request to a line"))


def _folder_records(folder: Path) -> Iterator[tuple[Path, int, Record]]:
    for path in json_files_in(folder):
        yield from _records(path, read_text(path, MAX_FILE_BYTES))


def read_requests(
    path: Path, columns: Mapping[str, str] | None = None, block_tokens: int | None = None, history: str | None = None
) -> Rows:
    """The arguments are the keys of `requests` that say what a file leaves open."""
    text = None if is_folder(held(path)) else read_text(path, MAX_FILE_BYTES, MAX_REQUESTS)
    titles = Titles(_column_of, _second_choice, columns or {}, "--set requests.columns.{}={}")
    found, pace = Account(), None
    is_json = text is None or starts_as_json(text)
    if text is None or is_json:
        records = _folder_records(path) if text is None else _records(path, text)
        table, hashes, pace = read_records(path, records, titles, found)
    else:
        table = read_csv(str(path), text, LENGTHS, titles)
        drop_false_times(table)
        hashes = list(map(hashes_in, table.cells.get("hashes", ())))
    if is_folder(path) and (others := sorted({*path.iterdir()} - {*json_files_in(path)})):
        found.warnings.append(
            f"{path.name}: only its .json and .jsonl files are read, not {some(p.name for p in others)}"
        )
    lengths, kept = _lengths(path, table, found)
    units, arrival_s = dict[str, str](), None
    if any(table.cells.get("arrival", ())):
        fill_times(table)
        times_s, units["arrival"] = arrivals_s(table, is_json, found)
        kept = kept[np.argsort(times_s[kept], kind="stable")]
        arrival_s = times_s[kept] - times_s[kept[0]]
    for column in ("arrival", "hashes"):
        if column in table.cells and not any(hashes if column == "hashes" else table.cells[column]):
            found.warnings.append(f"{path.name}: {table.title(column)} is empty in every row")
    prompts, outputs = lengths[:, kept]
    ordered = [hashes[row] for row in kept] if any(hashes) else None
    if ordered:
        block_tokens = block_tokens_of(table, kept, prompts, ordered, block_tokens, found)
        units["hashes"] = f"blocks of {block_tokens:,} tokens"
    elif block_tokens:
        found.warnings.append(f"{path.name}: has no hash_ids, so requests.block_tokens is not used")
    turns = turns_of(table, kept, prompts, outputs, ordered, history, units, found)
    account = table.account(units, () if ordered else ("block_tokens",))
    account.add(found)
    return Rows(prompts, outputs, arrival_s, ordered, block_tokens or USUAL_BLOCK_TOKENS, turns, pace, account)


def _lengths(path: Path, table: CsvFile, account: Account) -> tuple[Ints, Ints]:
    """Prompts over outputs, and the rows that are requests."""
    if not 0 < len(table.lines) <= MAX_REQUESTS:
        raise InputError(f"{path}: holds {len(table.lines):,} requests; give from 1 to {MAX_REQUESTS:,}")
    lengths = np.array([table.counts(column) for column in LENGTHS], dtype=np.int64)
    for column, row in np.argwhere(lengths > MAX_TOKENS)[:1]:
        raise table.error(row, LENGTHS[column], f"passes the limit of {MAX_TOKENS:,} tokens; check the column")
    # Services log failed requests with no tokens.
    kept = np.flatnonzero(lengths.all(axis=0))
    if not len(kept):
        raise InputError(f"{path}: no request has both prompt and output tokens; check the columns")
    if empty := len(table.lines) - len(kept):
        account.warnings.append(f"{path.name}: left out {empty:,} requests with no prompt or no output tokens")
    if len(kept) > 2 and (lengths[:, :-1].sum(axis=1) == lengths[:, -1]).all():
        problem = "its lengths are the sums of all the others; remove it if it is a row of totals"
        account.warnings.append(f"{path.name}:{table.lines[-1]}: {problem}")
    return lengths, kept
