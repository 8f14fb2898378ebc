"""From the recordings of some ranks to a job of all: who copies whom, and which collectives match."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path

from fabricsim.spec.errors import InputError
from fabricsim.spec.topology import MAX_GPUS
from fabricsim.traces.clocks import unshared_heads
from fabricsim.traces.job import Group, RecordedJob, settle
from fabricsim.traces.recording import TRANSFERS, Communication, Recording, Supplied


class Disagreement(InputError):
    """Two ranks of a group reach different collectives."""


def rank_in_name(path: Path) -> int | None:
    patterns = (r"rank[-_]?(\d{1,6})", r"\btp-(\d{1,6})", r"(?<!\d)(\d{1,6})(\.[a-z]+)*$")
    return next((int(match[1]) for pattern in patterns if (match := re.search(pattern, path.name.lower()))), None)


def _one_file_per_rank(recording: Recording, other: Recording) -> InputError:
    """The first word of one name that the other lacks picks out one replica, stage or run."""
    words, others = (
        re.findall(r"[A-Za-z]+-?\d+|[A-Za-z]+|\d+(?:\.\d+)?", each.path.name) for each in (other, recording)
    )
    word = next((word for word, its in zip(words, others, strict=False) if word != its), None)
    pattern = f", with a pattern such as '*{word}*'" if word and word not in recording.path.name else ""
    return InputError(
        f"{recording.path}: is rank {recording.rank}, as {other.path} is; give one file per rank{pattern}"
    )


def _by_rank(recordings: list[Recording], supplied: Supplied) -> dict[int, Recording]:
    """A file's rank is the one it states, else the number in its name, else its place among the files."""
    named = [rank_in_name(recording.path) for recording in recordings]
    limit = supplied.ranks or max(len(recordings), *(recording.world_size or 0 for recording in recordings))
    usable = len(set(named)) == len(named) and all(rank is not None and rank < limit for rank in named)
    by_rank: dict[int, Recording] = {}
    for place, recording in enumerate(recordings):
        if recording.rank is None:
            recording.rank = (named[place] or 0) if usable else place
            if not usable and len(recordings) > 1:
                order = "name and device" if recording.label else "name"
                recording.notes[
                    f"the files do not state their ranks, so they are ranks 0, 1, ... in order of {order}"
                ] = 1
        if other := by_rank.get(recording.rank):
            raise _one_file_per_rank(recording, other)
        by_rank[recording.rank] = recording
    return dict(sorted(by_rank.items()))


def _count_ranks(by_rank: dict[int, Recording], supplied: Supplied, notes: Counter[str]) -> int:
    stated = {recording.world_size: recording.path for recording in by_rank.values() if recording.world_size}
    if len(stated) > 1:
        (size, path), (other_size, other) = list(stated.items())[:2]
        raise InputError(f"{other}: is from a job of {other_size} ranks, but {path} from one of {size}; give one job")
    path = by_rank[max(by_rank)].path
    if stated and supplied.ranks not in (None, *stated):
        raise InputError(f"--ranks: {path} is from a job of {next(iter(stated))} ranks; leave this option out")
    communications = [each for recording in by_rank.values() for each in recording.communications.values()]
    least = max([max(by_rank) + 1, *(each.group_size or 0 for each in communications)])
    least = max([least, *(max(members) + 1 for members in {each.members for each in communications} if members)])
    ranks = next(iter(stated), supplied.ranks or max(least, supplied.group_size or 0))
    if not least <= ranks <= MAX_GPUS:
        problem = f"the limit is {MAX_GPUS}" if ranks > MAX_GPUS else f"its ranks and groups need {least}"
        raise InputError(f"{path}: a job of {ranks} ranks, but {problem}; check the files and --ranks")
    if communications and not stated and not supplied.ranks and len({each.path for each in by_rank.values()}) == 1:
        alone = ", where collectives cost nothing" if ranks == 1 else ""
        notes[f"the job's size is not recorded, so it is taken as {ranks}{alone}; set it with --ranks"] = 1
    return ranks


def _match_collectives(job: RecordedJob) -> None:
    """Every member of a group must reach the same collectives. Profilers start and stop at different points."""
    source_of = {rank: source for source, ranks in job.copies.items() for rank in ranks}
    queues: dict[tuple[str | None, int | None], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, recording in job.recordings.items():
        for place, facts in recording.communications.items():
            if facts.op not in TRANSFERS:
                queues[job.group_names[facts.members or ()], facts.tag][rank].append(place)
    for (name, _), places in queues.items():
        groups = job.groups[name] if name else [tuple(range(job.ranks))]
        grouped = {rank for group in groups for rank in group}
        for source in places:
            if stray := [rank for rank in job.copies[source] if rank not in grouped]:
                problem = f"its groups follow no pattern, so rank {stray[0]} cannot copy it"
                raise InputError(f"{job.recordings[source].path}: {problem}; give every rank's file")
        source_groups = {tuple(sorted({source_of[rank] for rank in group})) for group in groups}
        for sources in sorted(each for each in source_groups if len(each) > 1):
            heads = unshared_heads([[job.recordings[r].communications[at] for at in places[r]] for r in sources])
            for rank, count in zip(sources, heads, strict=True):
                for place in places[rank][:count]:
                    job.recordings[rank].keep_recorded_time(place, "another rank's file begins after it")
                del places[rank][:count]
        # Cutting one rank's tail can shorten another group that it is in.
        while uneven := [each for each in sorted(source_groups) if len({len(places[rank]) for rank in each}) > 1]:
            shortest = min(len(places[rank]) for rank in uneven[0])
            for rank in uneven[0]:
                while len(places[rank]) > shortest:
                    job.recordings[rank].keep_recorded_time(places[rank].pop(), "another rank's file ends before it")
        for sources in sorted(source_groups):
            for row in zip(*(places[rank] for rank in sources), strict=True):
                _match_row([(job.recordings[rank], place) for rank, place in zip(sources, row, strict=True)])


def _match_row(row: list[tuple[Recording, int]]) -> None:
    first, *others = [recording.communications[place] for recording, place in row]
    for (recording, _), facts in zip(row[1:], others, strict=True):
        if facts.op != first.op:
            problem = f"has {facts.op} where {row[0][0].path} has {first.op}"
            raise Disagreement(f"{recording.path}: {problem}; profile the same steps on each rank, or import one file")
    if first.op == "all_to_all" and any(facts.size_bytes != first.size_bytes for facts in others):
        for facts in (first, *others):
            facts.splits = facts.splits or (1,) * len(facts.members or ())


def peer_of(job: RecordedJob, source: int, facts: Communication, rank: int) -> int:
    """A copy's peer lies as far from it as the recorded rank's did, round the ring."""
    return ((facts.peer or 0) - source + rank) % job.ranks


def _match_transfers(job: RecordedJob) -> None:
    """Each send needs its receive. Those without one are dropped from the end, until all that are left meet."""
    while True:
        ends: dict[Hashable, tuple[list[tuple[int, int]], ...]] = defaultdict(lambda: ([], []))
        for source, recording in job.recordings.items():
            for place, facts in recording.communications.items():
                for rank in job.copies[source] if facts.op in TRANSFERS else ():
                    peer, receives = peer_of(job, source, facts, rank), facts.op == "recv"
                    ends[(peer, rank) if receives else (rank, peer), facts.tag or 0][receives].append((source, place))
        lonely = {end for sends, receives in ends.values() for end in sends[len(receives) :] + receives[len(sends) :]}
        if not lonely:
            return
        for source, place in sorted(lonely):
            job.recordings[source].keep_recorded_time(place, "no file holds its other end; give a file of each stage")


def assemble(recordings: list[Recording], supplied: Supplied) -> RecordedJob:
    notes: Counter[str] = Counter()
    by_rank = _by_rank(recordings, supplied)
    job = RecordedJob(_count_ranks(by_rank, supplied, notes), by_rank, notes=notes)
    recorded = list(by_rank)
    for rank in range(job.ranks):
        job.copies[recorded[max(bisect_right(recorded, rank) - 1, 0)]].append(rank)
    users: dict[str, Group] = {}
    if len(by_rank) < job.ranks:
        model = f"rank {recorded[0]}" if len(recorded) == 1 else "the nearest lower rank that has one"
        notes[f"ranks without a file ({job.ranks - len(recorded)} of {job.ranks}) run the ops of {model}"] = 1
    else:
        # With every file at hand, a named group is the ranks that name it.
        for rank, recording in by_rank.items():
            for name in {facts.process_group for facts in recording.communications.values()} - {None}:
                users[str(name)] = (*users.get(str(name), ()), rank)
    for rank in by_rank:
        settle(job, rank, supplied, users)
    _match_collectives(job)
    _match_transfers(job)
    return job
