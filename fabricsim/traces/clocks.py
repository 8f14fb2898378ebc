"""What the files' clocks say: which collectives are the same on each rank, and when each rank began."""

from collections.abc import Sequence
from itertools import takewhile

from fabricsim.spec.units import PS_PER_NS, format_time
from fabricsim.traces.format import MAX_TIME_NS
from fabricsim.traces.job import RecordedJob
from fabricsim.traces.recording import TRANSFERS, Communication, Recording

# The members of a collective finish about this close together, or within its own time.
_TOGETHER_NS = 20_000
# Some members of these finish before others have come.
_UNSYNCHRONISED = ("broadcast", "reduce", *TRANSFERS)


def _meet(row: Sequence[Communication]) -> bool:
    """Whether by the clocks these are one collective: all had begun before any finished, and they ended together."""
    spans = [facts.span_ns for facts in row if facts.span_ns]
    if len(spans) < len(row) or len({facts.op for facts in row}) > 1:
        return False
    starts, ends = zip(*spans, strict=True)
    close_ns = max(_TOGETHER_NS, min(end - start for start, end in spans))
    return row[0].op in _UNSYNCHRONISED or bool(max(starts) <= min(ends) and max(ends) - min(ends) <= close_ns)


def unshared_heads(queues: list[list[Communication]]) -> list[int]:
    """How many of each rank's collectives ran before the last rank's recording began."""
    none, firsts = [0] * len(queues), [queue[0] for queue in queues if queue]
    # Layers repeat, so a clock that is off can look like a shift. Lists of one length are taken to be the same.
    if (
        len(set(map(len, queues))) == 1
        or len(firsts) < len(queues)
        or _meet(firsts)
        or not all(facts.span_ns for facts in firsts)
    ):
        return none
    begun_ns = max(facts.span_ns[0] for facts in firsts if facts.span_ns)
    counts = [len(list(takewhile(lambda each: each.span_ns and each.span_ns[1] < begun_ns, queue))) for queue in queues]
    rests = [queue[count:] for queue, count in zip(queues, counts, strict=True)]
    rows = list(zip(*rests, strict=False))
    return counts if any(row[0].op not in _UNSYNCHRONISED for row in rows) and all(map(_meet, rows)) else none


def _first_shared(job: RecordedJob) -> list[Communication] | None:
    """The first collective in which all recorded ranks wait for each other."""
    row: list[Communication] = []
    for recording in job.recordings.values():
        for facts in recording.communications.values():
            fits = (facts.members, facts.tag) == (row[0].members, row[0].tag) if row else True
            if fits and facts.op not in _UNSYNCHRONISED and job.recordings.keys() <= set(facts.members or ()):
                row.append(facts)
                break
        else:
            return None
    return row if all(facts.span_ns for facts in row) else None


def _delay(recording: Recording, offset_ns: int) -> None:
    started = set()
    for place, stream in enumerate(recording.streams):
        if stream not in started and place not in recording.after:
            recording.gaps_ns[place] = min(recording.gaps_ns[place] + offset_ns, MAX_TIME_NS)
        started.add(stream)


def offset_starts(job: RecordedJob, host_gaps: bool) -> None:
    """A rank that began later starts with a host gap."""
    recordings = list(job.recordings.values())
    starts_ns = [each.start_ns for each in recordings if each.start_ns is not None]
    if len(starts_ns) < len(recordings) or len(set(starts_ns)) == 1:
        return
    row, basis = _first_shared(job), "by the files' clocks"
    first_end_ns = min((each.start_ns or 0) + (each.span_ns or 0) for each in recordings)
    if row and not _meet(row):
        starts_ns = [start - (facts.span_ns or (0, 0))[1] for start, facts in zip(starts_ns, row, strict=True)]
        basis = "by the end of their first collective, since the files' clocks disagree"
    elif not row and max(starts_ns) > first_end_ns:
        basis = ""
    offsets_ns = [start - min(starts_ns) for start in starts_ns]
    late = list(job.recordings)[offsets_ns.index(max(offsets_ns))]
    note = f"rank {late} starts {format_time(max(offsets_ns) * PS_PER_NS, 4)} after the first"
    if not basis:
        note += " by the files' clocks, when another has ended; they may not agree, so every rank starts at 0"
    elif not host_gaps:
        note += f", {basis}; --no-host-gaps starts every rank at 0"
    else:
        note += f", {basis}; replay keeps each rank's offset as a host gap"
        for recording, offset_ns in zip(recordings, offsets_ns, strict=True):
            _delay(recording, offset_ns)
    job.notes[note] = 1
