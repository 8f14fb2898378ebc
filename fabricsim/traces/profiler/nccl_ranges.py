"""The NVTX ranges that NCCL puts round its calls, which say what each of its kernels carries."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fabricsim.traces.recording import TRANSFERS, Communication, whole_number

GROUP_START, GROUP_END = "ncclGroupStart", "ncclGroupEnd"
OPS = {"ncclAllReduce": "all_reduce", "ncclAllGather": "all_gather", "ncclReduceScatter": "reduce_scatter"}
OPS |= {"ncclAlltoAll": "all_to_all", "ncclBroadcast": "broadcast", "ncclReduce": "reduce"}
OPS |= {"ncclSend": "send", "ncclRecv": "recv"}
# NCCL gives one rank's share of these.
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all")


class Range(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    payload: Mapping[str, Any]


def _facts(call: Range) -> Communication:
    op, payload = OPS[call.name], call.payload
    facts, size = Communication(op), whole_number(payload.get("Message size [bytes]"))
    if size is not None:
        facts.dtype, facts.whole, facts.shard = ("int8", None, size) if op in _SHARDED else ("int8", size, None)
    facts.peer = whole_number(payload.get("Peer rank", payload.get("Root")))
    if (communicator := payload.get("NCCL communicator ID")) is not None:
        facts.process_group = str(communicator)
    return facts


def _one_launch(calls: list[Communication]) -> list[Communication]:
    """A send to every member and a receive from each is an all-to-all, and like collectives are one of their sum."""
    first, ops = calls[0], {each.op for each in calls}
    if any((each.whole, each.shard) == (None, None) for each in calls):
        return [Communication(first.op)] if len(ops) == 1 and first.op not in TRANSFERS else []
    if len({each.process_group for each in calls}) > 1:
        return calls
    sent, received = ({each.peer: each.whole or 0 for each in calls if each.op == op} for op in TRANSFERS)
    members = len(calls) // 2
    if members > 1 and sent.keys() == received.keys() == set(range(members)):
        splits = tuple(sent[peer] for peer in range(members))
        return [Communication("all_to_all", sum(splits), None, "int8", first.process_group, splits=splits)]
    if len(ops) == 1 and first.op not in TRANSFERS and len({each.peer for each in calls}) == 1:
        total = sum(each.whole or each.shard or 0 for each in calls)
        first.whole, first.shard = (None, total) if first.op in _SHARDED else (total, None)
        return [first]
    return calls


def _groups(ranges: Iterable[Range]) -> Iterator[tuple[Range, list[Communication]]]:
    """Each call that launches, with those whose work it launches: itself, or all of its group's."""
    depth, calls = 0, list[Communication]()
    for each in sorted(ranges, key=lambda each: each.start_ns):
        if each.name in OPS:
            calls.append(_facts(each))
        depth = max(0, depth + (each.name == GROUP_START) - (each.name == GROUP_END))
        if calls and not depth:
            yield each, calls
            calls = []


def carried(
    ranges: Iterable[Range], launches: Sequence[tuple[int, Hashable]]
) -> Iterator[tuple[Hashable, list[Communication]]]:
    """What each kernel carries. `launches` are one thread's of NCCL's kernels, each with its time, in order."""
    for launcher, calls in _groups(ranges):
        first = bisect_left(launches, launcher.start_ns, key=lambda each: each[0])
        kernels = [
            key for _, key in launches[first : bisect_right(launches, launcher.end_ns, key=lambda each: each[0])]
        ]
        # A call that a CUDA graph captures launches nothing, and a thread that drives several GPUs one kernel on each.
        if len(kernels) == 1:
            yield kernels[0], _one_launch(calls)
        elif len(kernels) == len(calls) and len({(call.op, call.whole, call.shard) for call in calls}) == 1:
            yield from ((key, _one_launch([call])) for key, call in zip(kernels, calls, strict=True))
