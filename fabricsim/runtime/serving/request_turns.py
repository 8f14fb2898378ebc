"""Conversations in a file of requests: which turn waits for which, for how long, and what its prompt holds."""

from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from fabricsim.files.columns import Account, plain_title
from fabricsim.files.csv_files import CsvFile
from fabricsim.runtime.serving.cache import Ints
from fabricsim.runtime.serving.request_blocks import Hashes, hashes_in
from fabricsim.runtime.serving.request_times import waits_s
from fabricsim.spec.errors import InputError
from fabricsim.spec.strategy import MAX_TOKENS

MAX_WAIT_S = 60 * 86400

# What files write for a request that belongs to no conversation, or has no parent.
_NOBODY = {"", "-1", "-1.0", "none", "null", "nan", "n/a", "na", "-"}
_MOST = 0.9


@dataclass(frozen=True)
class Turns:
    # For each request, the earlier one that it waits for, or -1; and how long after that one's end it is sent.
    after: Ints
    delay_s: np.ndarray
    # With the conversation so far, where the file gives only the new tokens.
    prompt_tokens: Ints
    # Whether its prompt starts with the prompt and the answer of that one.
    continues: np.ndarray
    # The further requests that some wait for, as an agent does for its subagents.
    also_after: dict[int, list[int]]


def _names(table: CsvFile, column: str) -> list[str | None]:
    return table.parse(column, lambda cell: None if cell.lower() in _NOBODY else cell)


def _sessions(table: CsvFile) -> list[str | None]:
    # With no parents, a `chat_id` can only name a conversation.
    is_chat = plain_title(table.titles.get("turn_id", "")) == "chatid" and not table.cells.keys() & {
        "session",
        "parent",
    }
    return _names(table, "turn_id" if is_chat else "session")


def fill_times(table: CsvFile) -> None:
    """A later turn needs no time of its own, and then takes that of the one before."""
    cells, latest = table.cells["arrival"], dict[str | None, str]()
    for row, session in enumerate(_sessions(table) if "" in cells else ()):
        cells[row] = cells[row] or latest.get(session, "")
        if session:
            latest[session] = cells[row]


def _earlier(table: CsvFile, rows: Ints, account: Account) -> Ints:
    sessions, ids, parents = _sessions(table), _names(table, "turn_id"), _names(table, "parent")
    by_parent = "parent" in table.cells and "turn_id" in table.cells
    after, places, orphans = np.full(len(rows), -1), dict[object, int](), 0
    for place, row in enumerate(rows.tolist()):
        if by_parent and ids[row]:
            after[place] = places.get((sessions[row], parents[row]), -1)
            orphans += bool(parents[row] and after[place] < 0)
            places[sessions[row], ids[row]] = place
        elif sessions[row]:
            after[place], places[sessions[row]] = places.get(sessions[row], -1), place
    if orphans:
        problem = f"{orphans:,} requests have a {table.title('parent')} that is not among the earlier ones"
        account.warnings.append(f"{PurePath(table.label).name}: {problem}, and wait for none")
    return after


def _awaited(table: CsvFile, rows: Ints, after: Ints, account: Account) -> dict[int, list[int]]:
    """Only within one conversation: a closed loop may not start another before this one ends."""
    if "waits_for" not in table.cells:
        return {}
    sessions, ids, strays = _sessions(table), _names(table, "turn_id"), 0
    found, places, firsts = dict[int, list[int]](), dict[object, int](), list[int]()
    for place, (row, before) in enumerate(zip(rows.tolist(), after.tolist(), strict=True)):
        firsts.append(place if before < 0 else firsts[before])
        for name in hashes_in(table.cells["waits_for"][row]):
            if (other := places.get((sessions[row], name))) is not None and firsts[other] == firsts[place]:
                found.setdefault(place, []).append(other)
            else:
                strays += 1
        places[sessions[row], ids[row]] = place
    name = PurePath(table.label).name
    account.notes += [f"{name}: {len(found):,} turns also wait for others, such as subagents"] * bool(found)
    if strays:
        account.warnings.append(
            f"{name}: {strays:,} waits are for no earlier turn of their conversation, and are dropped"
        )
    return found


def turns_of(
    table: CsvFile,
    rows: Ints,
    prompts: Ints,
    outputs: Ints,
    hashes: Hashes | None,
    history: str | None,
    units: dict[str, str],
    account: Account,
) -> Turns | None:
    """`rows` are the table's in order of arrival, as are the lengths. Adds the units of the waits to `units`."""
    name, waits = PurePath(table.label).name, [each for each in ("delay", "pause") if each in table.cells]
    has_names = table.cells.keys() & {"session", "turn_id"}
    after = _earlier(table, rows, account) if has_names else np.full(len(rows), -1)
    later = np.flatnonzero(after >= 0)
    idle = [each for each in (*waits, "waits_for") if each in table.cells]
    unused = [table.title(each) for each in idle] + ["requests.history"] * bool(history) if not len(later) else []
    unused += [table.title("parent")] if "parent" in table.cells and "turn_id" not in table.cells else []
    if unused:
        fix = "name each conversation in a column session_id, or each turn in turn_id and parent"
        account.warnings.append(f"{name}: not used, as no turn is known to follow by it: {', '.join(unused)}; {fix}")
    if not len(later):
        return None
    delay_s, before = np.zeros(len(rows)), after[later]
    for column in waits:
        values_s, units[column] = waits_s(table, column, account)
        for row in np.flatnonzero(values_s > MAX_WAIT_S)[:1]:
            raise table.error(row, column, "passes the limit of 60 days; check its unit")
        delay_s[later] += values_s[rows[later if column == "delay" else before]]
        if column == "delay" and (firsts := np.count_nonzero(values_s[rows[after < 0]])):
            account.notes.append(f"{name}: the {table.title(column)} of {firsts:,} first turns is not used")
    grows = prompts[later] >= prompts[before]
    if hashes:
        grows |= [bool(hashes[a]) and hashes[a][:1] == hashes[b][:1] for a, b in zip(later, before, strict=True)]
    if not history:
        # AIPerf's form, with `delay`, counts only what a turn adds. A log of what a server saw has whole prompts.
        is_aiperfs = "delay" in table.cells and "think" not in table.title("delay").lower()
        history = "added" if is_aiperfs and grows.mean() < _MOST else "included"
        if history == "included" and (grows.mean() < 0.5 or (is_aiperfs and not hashes)):
            doubt = "each turn's length was read as its whole prompt; if it is only what the turn adds"
            account.warnings.append(f"{name}: {doubt}, --set requests.history=added, or =included to confirm it")
    continues = np.zeros(len(rows), bool)
    if history == "added":
        prompts = prompts.copy()
        for turn, earlier in zip(later.tolist(), before.tolist(), strict=True):
            prompts[turn] += prompts[earlier] + outputs[earlier]
            if prompts[turn] > MAX_TOKENS:
                problem = f"with the turns before it, passes the limit of {MAX_TOKENS:,} tokens"
                raise InputError(f"{table.label}:{table.lines[rows[turn]]}: {problem}; --set requests.history=included")
        continues[later] = True
    else:
        unnamed = np.array([not (hashes and hashes[turn]) for turn in later])
        continues[later] = unnamed & (prompts[later] >= prompts[before] + outputs[before])
    lengths = "what a turn adds to its conversation" if history == "added" else "a turn's whole prompt"
    account.notes.append(
        f"{name}: {len(later):,} turns wait for the end of an earlier one; {table.title('prompt_tokens')} is {lengths}"
    )
    return Turns(after, delay_s, prompts, continues, _awaited(table, rows, after, account))
