"""Requests in JSON as a table of text: one to an object, an agent's session to an object, or a benchmark's lists."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fabricsim.files.bench_results import BenchResult, is_bench_result
from fabricsim.files.columns import Account, Choice, Titles
from fabricsim.files.csv_files import CsvFile
from fabricsim.runtime.serving.request_blocks import Hashes, hashes_in
from fabricsim.spec.errors import InputError
from fabricsim.spec.serving import MAX_REQUESTS

Record = dict[str, Any]

LENGTHS = ("prompt_tokens", "output_tokens")
MAX_AGENT_DEPTH = 16
MAX_KEYS = 1024

_INNER = ("requests", "sub_requests", "turns", "data")
_OF_SESSIONS = {"session_id", "conversation_id", "hash_id_scope", "api_time", "think_time", "delay", "t"}
_TEXTS = {"conversations", "messages", "prompt", "text", "text_input"}
# Times are saved to a tenth of a second or better.
_ROUNDING_S = 0.1
# Calls of one agent that are under way together.
_MAX_OVERLAP = 256
_PLAIN = {int, float, str}


class Records(NamedTuple):
    table: CsvFile
    hashes: Hashes
    # The rate and burstiness of a benchmark that saved no times.
    pace: tuple[float, float] | None


def _inner_key(record: Record) -> str | None:
    """The key of its list of requests, if it holds one."""
    for key in _INNER:
        if isinstance(inner := record.get(key), list) and (not inner or isinstance(inner[0], dict)):
            return key
    return None


def _is_session(record: Record, key: str) -> bool:
    """A file may also wrap requests that have nothing to do with each other in one object."""
    keys = (name for each in (record, *record[key][:2]) if isinstance(each, dict) for name in each)
    return key not in ("requests", "data") or not _OF_SESSIONS.isdisjoint(keys)


def _number(record: Record, key: str) -> float | None:
    value = record.get(key)
    return float(value) if isinstance(value, int | float) and abs(value) < 2**63 else None


def _shared_keys(record: Record, key: str, place: str) -> Record:
    if not all(isinstance(each, dict) for each in record[key]):
        raise InputError(f"{place}: {key}: expected a list of objects, one for each request")
    return {title: value for title, value in record.items() if title not in (key, "id", "hash_id_scope")}


def _session(
    record: Record, key: str, place: str, name: str, caller: str | None = None, depth: int = 0
) -> Iterator[Record]:
    """Its requests, each with the session's own keys, the request that it follows, and the subagents that it awaits.

    In Weka's traces a subagent is a session inside the list, and `t` and `api_time` show which calls overlapped.
    """
    if depth > MAX_AGENT_DEPTH:
        raise InputError(f"{place}: agents nest deeper than the limit of {MAX_AGENT_DEPTH}; check the file")
    own = _shared_keys(record, key, place)
    # A subagent's times count from its own start in some traces, and from the session's in others.
    start_s, times_s = _number(record, "t") or 0, [_number(each, "t") for each in record[key]]
    offset_s = start_s if any(each is not None and each < start_s for each in times_s) else 0
    # When each of its calls ended, and the last call of each subagent that nothing awaits yet.
    ends_s, subagents_s = dict[str, float](), dict[str, float]()
    for number, (request, time_s) in enumerate(zip(record[key], times_s, strict=True)):
        turn, request = f"{name}.{number}", own | request | ({} if time_s is None else {"t": time_s + offset_s})
        by_s = math.inf if time_s is None else time_s + offset_s + _ROUNDING_S
        parent = next((each for each in islice(reversed(ends_s), _MAX_OVERLAP) if ends_s[each] <= by_s), caller)
        if inner := _inner_key(request):
            calls = list(_session(request, inner, place, turn, parent, depth + 1))
            subagents_s |= {str(call["turn_id"]): _end_s(call) for call in calls[-1:]}
            yield from calls
            continue
        awaited = [each for each in islice(reversed(subagents_s), _MAX_OVERLAP) if subagents_s[each] <= by_s]
        for each in awaited:
            del subagents_s[each]
        yield {"turn_id": turn, "parent": parent} | ({"waits_for": " ".join(awaited)} if awaited else {}) | request
        ends_s[turn] = _end_s(request)


def _end_s(request: Record) -> float:
    return (_number(request, "t") or 0) + (_number(request, "api_time") or 0)


def _bench_requests(path: Path, result: BenchResult, account: Account) -> Iterator[Record]:
    account.notes.append(f"{path.name}: a result of `vllm bench serve`, of which the requests are read")
    if result.max_concurrency:
        fix = f"--set requests.concurrency={result.max_concurrency} repeats that"
        account.warnings.append(f"{path.name}: it ran as a closed loop of {result.max_concurrency:,} users; {fix}")
    if not result.input_lens:
        fix = "run it with --save-detailed for each request's own"
        account.warnings.append(f"{path.name}: holds only totals, so all requests have the mean lengths; {fix}")
    for number, (prompt, output) in enumerate(result.lengths(MAX_REQUESTS, str(path))):
        start = {"start_times": result.start_times[number]} if result.start_times else {}
        yield {"input_lens": prompt, "output_lens": output} | start


def read_records(path: Path, records: Iterable[tuple[Path, int, Record]], titles: Titles, account: Account) -> Records:
    """`records` come with their file, which is `path` or one in that folder, and their line."""
    table, pace = _Table(path, titles), None
    for number, (file, line, record) in enumerate(records):
        place, scope = f"{file}:{line}", None
        if table.is_whole or (is_bench_result(record) and number):
            raise InputError(f"{place}: holds more than one result of a benchmark; keep the one to repeat")
        if is_bench_result(record):
            result, table.is_whole = BenchResult.of(place, record), True
            requests: Iterator[Record] = _bench_requests(path, result, account)
            if (pace := None if result.start_times else result.pace) and not result.max_concurrency:
                account.notes.append(f"{path.name}: it saved no times, so they are drawn at its {pace[0]:g} a second")
        elif (key := _inner_key(record)) and not _is_session(record, key):
            requests = map(_shared_keys(record, key, place).__or__, record[key])
        elif key:
            requests = _session(record, key, place, str(number))
            # Each session numbers its blocks from the start, unless it says otherwise.
            scope = (
                None if record.get("hash_id_scope", "local" if "block_size" in record else "") != "local" else number
            )
        else:
            requests = iter([record])
        for request in requests:
            # An OpenAI-style answer holds its lengths in `usage`.
            usage = request.pop("usage") if isinstance(request.get("usage"), dict) else None
            table.add(place, line, usage | request if usage else request, scope)
    titles.check_found(str(path), list(table.keys))
    return Records(table.finished(), table.hashes, pace)


class _Table:
    """Objects need not all have the same keys: the first turn of a conversation has no delay."""

    def __init__(self, path: Path, titles: Titles) -> None:
        self._titles, self._table = titles, CsvFile(str(path), ",", {}, {}, advice=titles.advice)
        self._choices: dict[tuple[str, ...], dict[str, str]] = {}
        self.keys: dict[str, bool] = {}
        self.hashes: Hashes = []
        self.is_whole = False

    def _keys_by_column(self, place: str, keys: tuple[str, ...]) -> dict[str, str]:
        table, found = self._table, dict[str, str]()
        choices: list[Choice | None] = self._titles.choose(table.label, keys)
        for key, choice in zip(keys, choices, strict=True):
            self.keys.setdefault(key, False)
            if choice and found.setdefault(choice.column, key) == key:
                self.keys[key] = True
                if choice.column not in table.cells:
                    table.cells[choice.column] = [""] * len(table.lines)
                    table.titles[choice.column], table.spelled[choice.column] = choice.title, key
                elif (
                    choice.column in ("arrival", "delay", "pause") and key.lower() != table.title(choice.column).lower()
                ):
                    problem = f"has '{key}' where earlier ones have '{table.title(choice.column)}'; use one title"
                    raise InputError(f"{place}: {problem}")
        if len(self.keys) > MAX_KEYS:
            raise InputError(f"{place}: passes the limit of {MAX_KEYS:,} different keys; check the file")
        for column in (each for each in LENGTHS if each not in found):
            self._titles.check_found(place, keys)
            if texts := sorted(_TEXTS.intersection(keys)):
                fix = f"count its tokens with the model's tokenizer, and add them as '{column}'"
                raise InputError(f"{place}: holds text in '{texts[0]}', which is not read; {fix}")
            raise InputError(f"{place}: no key '{table.title(column)}'; add it, or {table.advice}")
        return found

    def add(self, place: str, line: int, record: Record, scope: int | None) -> None:
        table = self._table
        if (keys := tuple(record)) not in self._choices:
            self._choices[keys] = self._keys_by_column(place, keys)
        by_column, names = self._choices[keys], list[Hashable]()
        for column, cells in table.cells.items():
            value = record[by_column[column]] if column in by_column else None
            if column == "hashes":
                names, value = list(self._names(place, value)), None
            cells.append("" if value is None else str(value))
        # Blocks are shared only after equal prefixes, so the first keeps a session's apart.
        if names and scope is not None:
            names[0] = (scope, names[0])
        table.lines.append(line)
        self.hashes.append(names)
        if len(table.lines) > MAX_REQUESTS:
            raise InputError(
                f"{table.label}: holds more than the limit of {MAX_REQUESTS:,} requests; give a part of it"
            )

    def _names(self, place: str, value: object) -> Sequence[Hashable]:
        if isinstance(value, str) and value.startswith("["):
            return hashes_in(value)
        if not isinstance(names := value or [], list) or not _PLAIN.issuperset(map(type, names)):
            raise InputError(f"{place}: {self._table.title('hashes')}: expected a list of numbers")
        return names

    def finished(self) -> CsvFile:
        self._table.unused = [key for key, is_used in self.keys.items() if not is_used]
        return self._table
