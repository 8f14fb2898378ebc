"""The ranks in one file, which profilers and merging scripts tell apart only by `pid`."""

import re
from collections import Counter, defaultdict
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fabricsim.spec.errors import InputError
from fabricsim.traces.profiler.events import Events

# A label before the process's or device's own number, as in SGLang's "[TP01] 4711".
_LABEL = re.compile(r"\[[^\]]*\]|rank[ _-]?\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(rank|[tpd]p)[ _-]?(\d{1,6})", re.IGNORECASE)
# So many of a GPU's kernels are looked for among each process's launches.
_SAMPLE = 64


class Share(NamedTuple):
    """One rank's events. `label` is empty if the file holds no other rank."""

    label: str
    rank: int | None
    events: Events


def _joined(parts: list[Events]) -> Events:
    whole, *others = sorted(parts, key=lambda part: -len(part.names)) or [Events()]
    for other in others:
        whole.extend(other)
    return whole


def _owner(gpu: Events, launched: dict[str, set[int]], taken: set[str]) -> str:
    """The process that launched most of a GPU's kernels. Like ranks have like ids, and then the file's order holds."""
    ids = set(gpu.gpu[5 :: 7 * max(1, len(gpu.names) // _SAMPLE)])
    return max(launched, key=lambda pid: (len(ids & launched[pid]), pid not in taken))


def _runs_collectives_twice(events: Events) -> bool:
    """One stream cannot run a kernel twice at once, but two ranks whose events were mixed do in every collective."""
    gpu, twice = events.gpu, 0
    spans = sorted(
        ((events.names[op], *gpu[7 * op + 1 : 7 * op + 3]), gpu[7 * op + 3], gpu[7 * op + 4])
        for op in events.communications
    )
    for (lane, start, end), (next_lane, next_start, next_end) in pairwise(spans):
        twice += lane == next_lane and 2 * (min(end, next_end) - next_start) > min(end - start, next_end - next_start)
    return 4 * twice > len(spans)


def _check_one_rank_each(path: Path, by_pid: dict[str, Events], notes: Counter[str]) -> None:
    """Files that were joined as they are give the GPUs of different servers one `pid`."""
    gpus, hosts = [each for each in by_pid.values() if each.names], sum(bool(each.launches) for each in by_pid.values())
    fix = "give each rank's own file"
    if not any(map(_runs_collectives_twice, gpus)):
        if hosts > len(gpus) > 0:
            where = "one GPU" if len(gpus) == 1 else f"{len(gpus)} GPUs"
            notes[f"{hosts} processes launch kernels on {where}, each taken as one rank; if they are ranks, {fix}"] = 1
    elif hosts > len(gpus):
        raise InputError(f"{path}: the kernels of {hosts} ranks are mixed under {len(gpus)} values of `pid`; {fix}")
    else:
        notes[f"a stream runs collectives two at a time; if the file mixes ranks under one `pid`, {fix}"] = 1


def _by_process(by_pid: dict[str, Events], notes: Counter[str]) -> dict[str, Events]:
    """Each GPU that takes part in the job, with the host's events for it."""
    gpus = [pid for pid, events in by_pid.items() if events.names]
    hosts = [pid for pid, events in by_pid.items() if events.launches]
    if len(gpus) > 1 and len(hosts) > 1:
        launched = {pid: set(np.asarray(by_pid[pid].launches)[::3].tolist()) for pid in hosts}
        owned: dict[str, list[Events]] = {}
        for pid in gpus:
            owner = pid if pid in launched else _owner(by_pid[pid], launched, set(owned))
            owned.setdefault(owner, [] if owner in gpus else [by_pid[owner]]).append(by_pid[pid])
        return {f"pid {pid}": _joined(parts) for pid, parts in owned.items()}
    communicating = [pid for pid in gpus if by_pid[pid].communications]
    if len(communicating) > 1 and not any(events.calls for events in by_pid.values()):
        if idle := len(gpus) - len(communicating):
            notes[f"GPUs that run no collective ({idle} of {len(gpus)}) are left out"] = 1
        host = _joined([events for pid, events in by_pid.items() if pid not in gpus])
        return {f"pid {pid}": _joined([by_pid[pid], deepcopy(host)]) for pid in communicating}
    return {"": _joined(list(by_pid.values()))}


def _ranks_in(labels: list[str], world_size: int | None, notes: Counter[str]) -> dict[str, int] | None:
    """The rank that each label states. SGLang numbers its ranks by stage, then by TP; other replicas are other jobs."""
    numbers = {label: {key.lower(): int(number) for key, number in _NUMBER.findall(label)} for label in labels}
    if all("rank" in each for each in numbers.values()):
        ranks = {label: each["rank"] for label, each in numbers.items()}
        return ranks if len(set(ranks.values())) == len(ranks) else None
    if not all("tp" in each for each in numbers.values()):
        return None
    stages = 1 + max(each.get("pp", 0) for each in numbers.values())
    width = max((world_size or 0) // stages, 1 + max(each["tp"] for each in numbers.values()))
    firsts: dict[int, str] = {}
    for label, each in sorted(numbers.items(), key=lambda item: item[1].get("dp", 0)):
        firsts.setdefault(each.get("pp", 0) * width + each["tp"], label)
    if len(firsts) < len(labels):
        notes[f"only the first replica is imported, which has {len(firsts)} of the file's {len(labels)} GPUs"] = 1
    return {label: rank for rank, label in firsts.items()}


def split_ranks(path: Path, by_pid: dict[str, Events], world_size: int | None, notes: Counter[str]) -> list[Share]:
    _check_one_rank_each(path, by_pid, notes)
    labelled: dict[str, dict[str, Events]] = defaultdict(dict)
    for pid, events in by_pid.items():
        labelled[match[0] if (match := _LABEL.search(pid)) else ""][pid] = events
    working = {label: parts for label, parts in labelled.items() if any(each.names for each in parts.values())}
    if working and "" not in working and (ranks := _ranks_in(list(working), world_size, notes)):
        return [Share(label, rank, _joined(list(working[label].values()))) for label, rank in ranks.items()]
    shares = [
        Share(pid or label, None, events)
        for label, parts in (working if working.keys() - {""} else {"": by_pid}).items()
        for pid, events in _by_process(parts, notes).items()
    ]
    if (communicating := [share for share in shares if share.events.communications]) and communicating != shares:
        notes[
            f"processes that run no collective ({len(shares) - len(communicating)} of {len(shares)}) are left out"
        ] = 1
        shares = communicating
    if len(shares) == 1:
        return [Share("", None, shares[0].events)]
    # Devices of the same number are on different servers, and keep the order of the file.
    devices = [share.events.gpu[1] for share in shares]
    return sorted(shares, key=lambda share: share.events.gpu[1]) if len(set(devices)) == len(devices) else shares
